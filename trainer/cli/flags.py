"""Turn a command line and YAML files into a config."""

import argparse
import dataclasses
import difflib
import typing
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

from ..config import (
    BACKEND_SETTINGS,
    TrainConfig,
    default_settings,
    field_default,
    mark_given,
    mark_inherited,
)
from ..errors import TrainerError
from ..messages import notice
from ..run.settings import as_declared, inherited_values, peek_saved
from ..store.downloads import local_copy
from .yaml_files import alternatives, as_typed, checked_flags, list_item, read_settings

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
    """A command line and the files that it names. settings.py has their order of precedence."""

    def __init__(self, argv: Sequence[str]) -> None:
        first_look = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        first_look.error = _refuse  # type: ignore[method-assign]
        first_look.add_argument("-c", "--config", nargs="+", action="extend", default=[])
        first_look.add_argument("--local_rank", "--local-rank")  # added by some launchers
        # argparse would take an unknown `--name=a b` for one more file.
        words = [w.split("=", 1) if w.startswith("--") and " " in w else [w] for w in argv]
        launch, self.flags = first_look.parse_known_args(list(chain(*words)))
        self.files = [(path, read_settings(Path(local_copy(path)))) for path in launch.config]

    def peek(self, name: str) -> Any:
        """One setting, read before the config's class is known."""
        if (given := self._given(name)) is not None:
            return given
        saved = peek_saved(self._given)
        return saved.stored_settings.get(name) if saved else None

    def _given(self, name: str) -> Any:
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.error = _refuse  # type: ignore[method-assign]
        parser.add_argument(f"--{name}", nargs="?", const=True)
        values = [settings[name] for _, settings in self.files if name in settings]
        flag = getattr(parser.parse_known_args(self.flags)[0], name)
        value = flag if flag is not None else values[-1] if values else None
        if name == "overwrite":
            return str(value).lower() in ("true", "yes")
        return None if value in (None, "null") or isinstance(value, bool) else str(value)

    def parse(self, config_class: type[TrainConfig], backend: str) -> TrainConfig:
        hints = typing.get_type_hints(config_class)
        hints = {field.name: hints[field.name] for field in dataclasses.fields(config_class)}
        # A subclass that only changes the default may have declared it as `int | None`.
        hints["micro_batch_size"] |= typing.Literal["auto"]
        parser = _build_parser(config_class, hints, bool({"-h", "--help"} & set(self.flags)))
        values: dict[str, Any] = {}
        for path, settings in self.files:
            _refuse_unknown(settings, hints, f"in {path}")
            own = _without_other_backends(settings, backend, path)
            own = {name: as_typed(value, hints[name]) for name, value in own.items()}
            try:
                parsed = parser.parse_object(own, defaults=False)
            except argparse.ArgumentError as error:
                raise TrainerError(f"In {path}: {_brief(error)}") from None
            _add_layer(values, {name: parsed.get(name) for name in own})

        given = [flag[2:].partition("=")[0] for flag in self.flags if flag.startswith("--")]
        _refuse_unknown([name for name in given if name != "help"], hints, "on the command line")
        try:
            parsed = parser.parse_args(checked_flags(self.flags, hints), defaults=False)
        except argparse.ArgumentError as error:
            raise TrainerError(_brief(error)) from None
        _add_layer(values, {name: parsed.get(name) for name in given})

        # Handed to the constructor, as `__post_init__` may check a flag against a saved setting.
        inherited, defaults = {}, default_settings(config_class)
        if saved := peek_saved(lambda name: values.get(name, getattr(config_class, name))):
            mode = values.get("mode", config_class.mode)
            inherited = inherited_values(saved, config_class, values, mode, backend)
        arguments = {
            field.name: as_declared(config_class, field.name, inherited[field.name])
            for field in dataclasses.fields(config_class)
            if field.init and field.name in inherited
            if inherited[field.name] != defaults[field.name]
        }
        config = config_class(**arguments, **values)
        mark_given(config, values)
        mark_inherited(config, *(hints.keys() - values.keys()))
        return config


def _add_layer(values: dict[str, Any], layer: dict[str, Any]) -> None:
    """A direction belongs to the monitor that it was given with."""
    if values.get("monitor") and layer.get("monitor", values["monitor"]) != values["monitor"]:
        values.pop("monitor_mode", None)
    values.update(layer)


def run_of(weights: Path) -> Path:
    """The folder of the run that a checkpoint or a weights file belongs to."""
    weights = weights.expanduser()
    if weights.parent.name == "checkpoints" and weights.name.startswith("step-"):
        return weights.parent.parent
    return weights.parent if weights.is_file() else weights


def field_help(config_class: type) -> dict[str, str]:
    """The string under each field, from the class and its bases."""
    from docstring_parser import parse_from_object

    texts = {}
    for cls in reversed(config_class.__mro__[:-1]):
        try:
            params = parse_from_object(cls).params
        except (OSError, TypeError):  # a class without source, such as a merged one
            continue
        texts.update({param.arg_name: param.description for param in params if param.description})
    return texts


def _build_parser(config_class: type, hints: dict[str, Any], with_help: bool) -> Any:
    from jsonargparse import ArgumentParser

    parser = ArgumentParser(
        description="-c FILE [FILE ...] layers YAML files of these settings. Flags beat files.",
        usage="%(prog)s [-c FILE ...] [--setting VALUE ...]",
        allow_abbrev=False,
        exit_on_error=False,
    )
    texts = field_help(config_class) if with_help else {}
    for field in dataclasses.fields(config_class):
        hint = hints[field.name]
        options: dict[str, Any] = {"type": hint}
        if item := list_item(hint):
            options = {"type": item, "nargs": "*"}
        elif bool in alternatives(hint):
            options.update(nargs="?", const=True)
        if with_help:
            options.update(default=field_default(field), metavar="X")
            options.update(help=texts.get(field.name, " ").replace("%", "%%"))
        parser.add_argument(f"--{field.name}", **options)
    return parser


def _without_other_backends(settings: dict[str, Any], backend: str, path: str) -> dict[str, Any]:
    own = {}
    for name, value in settings.items():
        if backend in BACKEND_SETTINGS.get(name, (backend,)):
            own[name] = value
        elif value != getattr(TrainConfig, name):
            notice(f"`{name}: {value}` in {path} is not used by the {backend} backend.")
    return own


def _refuse_unknown(names: typing.Iterable[str], known: dict[str, Any], where: str) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            advice = f"Did you mean {close[0]}?" if close else "--help lists this task's settings."
            advice = next((v for k, v in _ELSEWHERE.items() if name in k.split()), advice)
            raise TrainerError(f"Unknown setting {name} {where}. {advice}")


def _brief(error: Exception) -> str:
    return " ".join(str(error).replace("Parser key", "Setting").split())


def _refuse(message: str) -> NoReturn:
    raise TrainerError(message)
