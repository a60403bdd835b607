"""Where a setting's value comes from. The first of these that has one counts:

1. the command line, or from Python the config's arguments
2. the -c files, a later one before an earlier one
3. the checkpoint that is being continued, evaluated or predicted with
4. the default

cli/flags.py reads the first two. This module has the third.
"""

import contextlib
import re
import typing
from collections.abc import Callable, Collection
from typing import Any

from ..checkpoint.format import settings_beside
from ..config import (
    BACKEND_SETTINGS,
    MACHINE_SETTINGS,
    TrainConfig,
    chosen_names,
    default_settings,
    mark_inherited,
    stored_settings,
)
from ..distributed.world import failing_together
from ..errors import TrainerError
from ..messages import notice, notify, warn
from ..store.client import StoreError
from ..store.path import Location, locate
from .find_weights import Weights, is_same_path, peek_weights
from .overwrite import needs_recovery, read_info

EXPORT_SETTINGS = ("use_ema", "use_best", "merge_lora")
"""They shape the final files alone, so a finished run may be given new ones."""

_NO_PART_IN_RESULT = (
    *(*MACHINE_SETTINGS, *EXPORT_SETTINGS, "micro_batch_size", "eval_batch_size", "blocks"),
    *("activation_checkpointing", "compile", "compile_backend", "log_every", "log_layer_norms"),
    *("save_every", "save_every_epochs", "save_every_minutes", "background_save", "keep_last"),
    *("keep_every", "wandb_project", "init_from", "resume_from", "predict_data", "cache_dir"),
    *("run_name", "run_group", "run_tags", "sanity_eval_batches", "compile_mode", "padding_free"),
    *("histogram_every", "token_page", "token_page_baseline", "lm_eval_tasks", "lm_eval_every"),
    *("lm_eval_limit", "lm_eval_fewshot", "lm_eval_include_path"),
    *("train_data", "max_epochs", "max_steps"),  # these have checks of their own
)
_WORKED_OUT = ("output_dir", "task", "micro_batch_size")
_ALTERNATIVES = (
    ("max_epochs", "max_steps"),
    ("save_every", "save_every_epochs"),
    ("eval_every", "eval_every_epochs"),
    ("init_from", "resume_from"),
)
"""To give one of a pair is to replace both."""
_QUALIFIERS = {
    "monitor_mode": "monitor",
    "optimizer_args": "optimizer",
    "scheduler_args": "scheduler",
}
"""Each lapses when the setting that it qualifies is changed."""

Lookup = Callable[[str], Any]


def weights_source(setting: Lookup) -> Location | None:
    """What eval and predict modes open: the run in `output_dir`, unless other weights are named."""
    named, folder = setting("init_from") or setting("resume_from"), setting("output_dir")
    if named and folder:
        # A training command names the weights that it began from, and not its result.
        own = peek_weights(locate(folder), prefer_best=False)
        began = own.stored_settings if own else settings_beside(locate(folder))
        sources = [began.get("init_from"), began.get("resume_from")]
        sources += [read_info(locate(folder)).get("began_from")]  # from any directory
        if any(is_same_path(named, source) for source in filter(None, sources)):
            named = None
    return locate(named or folder) if named or folder else None


@failing_together(StoreError)
def is_untrained(config: TrainConfig) -> bool:
    """Whether these are the settings of a training that has saved nothing yet."""
    if config.mode != "train" or config.init_from or config.resume_from:
        return False
    folder = locate(config.output_dir or "")
    has_weights = any(folder.glob("checkpoints/*step-*")) or peek_weights(folder, True)
    return config.overwrite or not (config.output_dir and (has_weights or needs_recovery(folder)))


@failing_together(StoreError)
def peek_saved(setting: Lookup) -> Weights | None:
    """The weights whose settings this launch inherits, before any rank has verified them."""
    if setting("mode") in ("eval", "predict"):
        source = weights_source(setting)
        return peek_weights(source, prefer_best=True) if source else None
    if setting("mode") == "check":
        return None
    sources = [None if setting("overwrite") else setting("output_dir"), setting("resume_from")]
    found = (peek_weights(locate(each), False) for each in sources if each)
    return next(filter(None, found), None)


def inherited_values(
    saved: Weights, config_class: type, chosen: dict[str, Any], mode: str, backend: str
) -> dict[str, Any]:
    """The saved value of each setting that is left open, as plain JSON values."""
    stored, defaults = saved.stored_settings, default_settings(config_class)
    skipped = {*chosen, "output_dir", "loggers", "profile_steps"}
    skipped |= {name for name, owners in BACKEND_SETTINGS.items() if backend not in owners}
    for pair in _ALTERNATIVES:
        skipped |= set(pair) if chosen.keys() & set(pair) else set()
    for name, owner in _QUALIFIERS.items():
        if stored.get(owner) and chosen.get(owner, stored[owner]) != stored[owner]:
            skipped.add(name)
    if mode == "train":  # the builder keeps the micro-batch size
        skipped |= {*MACHINE_SETTINGS, "micro_batch_size"}
        # To edit a default in the program is to change the setting.
        skipped |= {name for name in saved.left_at_default if stored[name] != defaults.get(name)}
    else:
        skipped |= {"init_from", "resume_from", *_for_training_only(stored, chosen, mode)}
    return {k: value for k, value in stored.items() if k in defaults and k not in skipped}


def inherit(config: TrainConfig, saved: Weights, backend: str) -> None:
    """Give each setting that the user did not choose its saved value."""
    now = stored_settings(config)
    chosen = {name: now.get(name) for name in chosen_names(config)}
    for name, value in inherited_values(saved, type(config), chosen, config.mode, backend).items():
        if not _is_same(value, now[name]):
            setattr(config, name, as_declared(type(config), name, value))
            mark_inherited(config, name)


def report_inherited(config: TrainConfig, saved: Weights) -> None:
    stored, now, chosen = saved.stored_settings, stored_settings(config), chosen_names(config)
    defaults = default_settings(type(config))
    if not stored:
        notice(f"{saved.path} stores no settings, so those not given have their defaults.")
    names = [k for k in now if k in stored and k not in chosen and k not in _WORKED_OUT]
    if kept := [f"{k} {now[k]}" for k in names if stored[k] == now[k] != defaults[k]]:
        notify(f"Settings from the checkpoint: {', '.join(kept)}. A flag overrides each.")
    for name in (k for k in names if re.search(r"://\S*[?:]HIDDEN", str(getattr(config, k)))):
        warn(f"the secret in --{name} was not stored. If it is needed, give it again.")
    if config.mode == "train":
        return
    for name in _for_training_only(stored, {k: now.get(k) for k in chosen}, config.mode):
        if stored.get(name) and name not in chosen:
            notice(f"the run's --{name} {stored[name]} is not applied here, unless given.")
    if config.mode == "eval" and config.max_eval_batches:
        notice(f"--max_eval_batches {config.max_eval_batches} limits this evaluation.")
    ignored = (*_NO_PART_IN_RESULT, "eval_data", "max_eval_batches", "skip_rows")
    if changes := changes_since(stored, config, ignored):
        notice(f"these weights were trained with other settings: {', '.join(changes)}.")


def changes_since(
    stored: dict[str, Any], config: TrainConfig, ignored: Collection[str] = _NO_PART_IN_RESULT
) -> list[str]:
    """By default, only of the settings that have a part in a run's result."""
    return [
        f"{name} {stored[name]} -> {value}"
        for name, value in stored_settings(config).items()
        if name in stored and name not in ignored and not _is_same(stored[name], value)
    ]


def as_declared(config_class: type, name: str, value: Any) -> Any:
    """From JSON back to the field's own type, such as a tuple, a Path or an Enum."""
    if value is None or isinstance(value, int | float):
        return value
    from jsonargparse import ArgumentError, ArgumentParser

    parser = ArgumentParser(exit_on_error=False)
    with contextlib.suppress(ArgumentError, NameError, TypeError, ValueError):
        parser.add_argument("--value", type=typing.get_type_hints(config_class)[name])
        return parser.parse_object({"value": value}).value
    raise TrainerError(f"The checkpoint's {name}, {value}, cannot be read back. Give it again.")


def _for_training_only(stored: dict[str, Any], chosen: dict[str, Any], mode: str) -> list[str]:
    """The settings that would leave out samples of this evaluation or prediction."""
    data = chosen.get(f"{mode}_data")
    known = [stored.get(f"{split}_data") for split in ("train", "eval", "predict")]
    is_new_file = data and not any(is_same_path(data, each) for each in known)
    return ["max_eval_batches"] * (mode == "eval") + ["skip_rows"] * bool(is_new_file)


def _is_same(first: Any, second: Any) -> bool:
    """An object is stored as text, with an address that differs from launch to launch."""
    texts = {re.sub(r" at 0x\w+", "", repr(each)) for each in (first, second)}
    return first == second or len(texts) == 1
