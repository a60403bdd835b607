"""Turn a command line and YAML files into a config."""

import argparse
import dataclasses
import difflib
import sys
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ..config import TrainConfig, field_default, traits_of
from ..config.origins import forget_choice
from ..config.validation import unset_value
from ..errors import TrainerError
from ..messages import notice
from ..redaction import HIDDEN
from ..run.settings import inherited_arguments, peek_saved
from ..store.downloads import local_copy
from .dotted_flags import merged, split_off_dotted
from .help import help_text
from .yaml_files import SettingsFile, alternatives, checked_flags, list_item

if TYPE_CHECKING:
    from jsonargparse import ArgumentParser

_ELSEWHERE = {
    "lr": "Use --learning_rate.",
    "gradient_accumulation_steps accumulate_grad_batches": "Give --global_batch_size and "
    "--micro_batch_size: the accumulation follows from them.",
    "batch_size per_device_train_batch_size": "Use --global_batch_size for a step over all ranks, "
    "and --micro_batch_size for a forward pass.",
    "epochs num_epochs num_train_epochs": "Use --max_epochs.",
    "gradient_clip_val": "Use --max_grad_norm.",
    "max_time max_minutes": "Use --stop_after_minutes.",
    "num_sanity_val_steps": "Use --sanity_eval_batches.",
    "val_check_interval check_val_every_n_epoch eval_steps": "Use --eval_every for steps, or "
    "--eval_every_epochs.",
    "load_best_model_at_end": "Use --use_best, with a --monitor.",
}
"""Other trainers' names, with the advice for each."""


class CommandLine:
    """A command line and the files that it names. run/settings.py has the order of precedence."""

    def __init__(self, argv: Sequence[str]) -> None:
        parser = _PartialParser()
        parser.add_argument("-c", "--config", nargs="+", action="extend", default=[])
        parser.add_argument("--local_rank", "--local-rank")  # added by some launchers
        parser.add_argument("-h", "--help", nargs="?", const="usual")
        words = []
        for word in argv:
            # argparse would take an unknown `--name=a b` for one more file.
            words += word.split("=", 1) if word.startswith("--") and " " in word else [word]
        launch, flags = parser.parse_known_args(words)
        self._help: str | None = launch.help
        self.flags, self._dotted = split_off_dotted(flags)
        self.files = [SettingsFile(Path(local_copy(path)), path) for path in launch.config]

    def task_name(self) -> str | None:
        """The given task, or else the saved run's. It decides the config's class."""
        name = self._peek("task")
        if isinstance(name, str):
            return name
        saved = peek_saved(self._peek)
        return saved.stored_settings.get("task") if saved else None

    def parse(
        self, config_class: type[TrainConfig], backend: str, task: str | None = None
    ) -> TrainConfig:
        hints = typing.get_type_hints(config_class)
        hints = {field.name: hints[field.name] for field in dataclasses.fields(config_class)}
        # A subclass that only changes the default may have declared it as `int | None`.
        hints["micro_batch_size"] |= typing.Literal["auto"]
        if self._help:
            print(help_text(config_class, hints, is_whole=self._help == "all"))
            sys.exit()
        parser = _build_parser(hints)

        given: dict[str, Any] = {}
        for file in self.files:
            _refuse_unknown(file.names, hints, f"in {file.shown_as}")
            values = {name: file.value(name, hints[name]) for name in file.names}
            values = _without_other_backends(values, config_class, backend, file.shown_as)
            _add_layer(given, _parse_values(parser, values, file.shown_as))
        _add_layer(given, _parse_flags(parser, self.flags, hints))
        # A stored command or config.yaml has this in place of a secret.
        given = {name: value for name, value in given.items() if value != HIDDEN}
        if task:
            given["task"] = task

        # `__post_init__` may check a flag against a saved setting, so it must see both.
        inherited = inherited_arguments(config_class, given, backend)
        for flag in self._dotted:
            _refuse_unknown([flag.name], hints, "on the command line")
            default = field_default(config_class.__dataclass_fields__[flag.name])
            earlier = given.get(flag.name, inherited.pop(flag.name, default))
            parsed = _parse_flags(parser, [flag.as_whole_flag(hints[flag.name])], hints)
            given[flag.name] = merged(earlier or {}, parsed[flag.name], depth=len(flag.keys))
        config = config_class(**inherited, **given)
        forget_choice(config, inherited)
        return config

    def _peek(self, name: str) -> str | bool | None:
        """One of the settings that say which run is meant, before the config's class is known."""
        parser = _PartialParser()
        parser.add_argument(f"--{name}", nargs="?", const=True)
        value = getattr(parser.parse_known_args(self.flags)[0], name)
        if value is None:
            value = self._peek_in_files(name)
        if name == "overwrite":
            return str(value).lower() in ("true", "yes", "on")
        if value is True or value == "null":  # True is a flag without a value
            return None
        return value

    def _peek_in_files(self, name: str) -> str | None:
        for file in reversed(self.files):
            if name in file.names:
                value = file.value(name, str)
                if not isinstance(value, str | None):
                    raise TrainerError(
                        f"In {file.shown_as}: {name} takes one name, not a list or a mapping."
                    )
                return value
        return None


class _PartialParser(argparse.ArgumentParser):
    """Picks a few flags out of a command line."""

    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise TrainerError(message)


def _parse_flags(
    parser: "ArgumentParser", flags: list[str], hints: dict[str, Any]
) -> dict[str, Any]:
    names = [flag[2:].partition("=")[0] for flag in flags if flag.startswith("--")]
    _refuse_unknown(names, hints, "on the command line")
    try:
        parsed = parser.parse_args(checked_flags(flags, hints), defaults=False)
    except argparse.ArgumentError as error:
        raise TrainerError(_brief(error)) from None
    return {name: parsed.get(name) for name in names}


def _parse_values(parser: "ArgumentParser", values: dict[str, Any], path: str) -> dict[str, Any]:
    try:
        parsed = parser.parse_object(values, defaults=False)
    except argparse.ArgumentError as error:
        raise TrainerError(f"In {path}: {_brief(error)}") from None
    return {name: parsed.get(name) for name in values}


def _add_layer(values: dict[str, Any], layer: dict[str, Any]) -> None:
    """A direction belongs to the monitor that it was given with."""
    if values.get("monitor") and layer.get("monitor", values["monitor"]) != values["monitor"]:
        values.pop("monitor_mode", None)
    values.update(layer)


def _build_parser(hints: dict[str, Any]) -> "ArgumentParser":
    from jsonargparse import ArgumentParser

    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name, hint in hints.items():
        options: dict[str, Any] = {"type": hint}
        if item := list_item(hint):
            options = {"type": item, "nargs": "*"}
        elif bool in alternatives(hint):
            options.update(nargs="?", const=True)
        parser.add_argument(f"--{name}", **options)
    return parser


def _without_other_backends(
    values: dict[str, Any], config_class: type[TrainConfig], backend: str, path: str
) -> dict[str, Any]:
    """One file may serve several backends, so another backend's setting is no error in it."""
    traits = traits_of(config_class)
    own = {}
    for name, value in values.items():
        if not traits[name].backends or backend in traits[name].backends:
            own[name] = value
        elif value != unset_value(config_class, name):
            notice(f"`{name}: {value}` in {path} is not used by the {backend} backend.")
    return own


def _refuse_unknown(names: Sequence[str], known: dict[str, Any], where: str) -> None:
    for name in names:
        if name not in known:
            raise TrainerError(f"Unknown setting {name} {where}. {_advice(name, known)}")


def _advice(unknown: str, known: dict[str, Any]) -> str:
    for names, advice in _ELSEWHERE.items():
        if unknown in names.split():
            return advice
    close = difflib.get_close_matches(unknown, known, n=1)
    return f"Did you mean {close[0]}?" if close else "--help lists this task's settings."


def _brief(error: Exception) -> str:
    return " ".join(str(error).replace("Parser key", "Setting").split())
