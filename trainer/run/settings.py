"""The one merge of a launch's settings. The first of these that has a value counts:

1. the command line, or from Python the config's arguments
2. the -c files, a later one before an earlier one
3. the checkpoint that is being continued, evaluated or predicted with
4. the default

cli/flags.py reads the first two. A launch then calls `merge_settings` before the ranks meet,
`check_settings` once they have verified the weights, and `fill_in` for what depends on the ranks.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from typing import Any

import torch

from ..checkpoint.fingerprints import refuse
from ..checkpoint.format import Checkpoint
from ..checkpoint.weights_file import settings_beside
from ..config import TrainConfig, chosen_names, default_settings, stored_settings, traits_of
from ..config import fill_in as fill_in
from ..config.directions import usual_direction
from ..config.origins import become, launch_of, note_launch, override, withdraw, without_overrides
from ..config.stored import as_stored
from ..config.validation import validate
from ..distributed.membership import failing_together
from ..errors import TrainerError
from ..messages import notice, notify, warn
from ..redaction import HIDDEN
from ..store.client import StoreError
from ..store.path import Location, locate
from .branches import FOR_NEW_DATA, SETTINGS_OF_THE_DATA, refuse_late_skips, takes_new_data
from .contents import read_info
from .cooldown import cooldown_settings, report_cooldown
from .find_weights import branch_point, is_same_path, peek_checkpoint, peek_weights
from .folder import needs_recovery
from .history import phase_of_step, phases_of
from .inheritance import InitialSettings, Saved, inherited_values, is_same_value, would_drop_samples
from .micro_batch_size import known_micro_batch_size

Lookup = Callable[[str], Any]
"""From a setting's name to its value. The command line needs some before there is a config."""

_SECONDS_IN_A_DAY = 24 * 3600.0


def merge_settings(
    config: TrainConfig, mode: str, backend: str, device: torch.device, has_trained: bool
) -> TrainConfig:
    """A new, validated config for this launch. `config` may be the result of an earlier merge.

    The saved settings are read without verifying their checkpoint: they choose the engine, and
    only the engine's ranks can verify it.
    """
    own = without_overrides(config)
    withdraw(own, {"mode": mode})
    if has_trained and mode != "train":
        # These were for the training, whose own result is now to be used.
        spent = dict.fromkeys(["stop_at_step", "init_from", "resume_from", "rewind_to"])
        withdraw(own, spent | {"overwrite": False})
    return _merge(own, _peek_inherited(lookup_in(own), type(own)), backend, device)


def lookup_in(config: TrainConfig) -> Lookup:
    """A `use_best` that was only inherited must not pick the checkpoint that is inherited from."""

    def lookup(name: str) -> Any:
        if name == "use_best" and name not in chosen_names(config):
            return None
        return getattr(config, name)

    return lookup


def check_settings(config: TrainConfig, weights: Saved | None) -> None:
    """Refuse what a resume may not change, and say what was inherited.

    `weights` are the verified ones that are resumed, evaluated or predicted with. A training that
    starts afresh has None, and one from `init_from` has `InitialSettings`.
    """
    _follow_verified_weights(config, weights)
    if weights is None:
        return
    _report_inherited(config, weights)
    if config.mode != "train":
        _report_inference_settings(config, weights)
    elif isinstance(weights, Checkpoint):
        _refuse_fixed_changes(config, weights)
        if config.scheduler == "cooldown":
            report_cooldown(config)


def inherited_arguments(
    config_class: type[TrainConfig], given: Mapping[str, Any], backend: str
) -> dict[str, Any]:
    """What the merge will inherit, for a constructor whose `__post_init__` needs to see it."""

    def lookup(name: str) -> Any:
        return given.get(name, getattr(config_class, name))

    saved = _peek_inherited(lookup, config_class)
    if saved is None:
        return {}
    parameters = {field.name for field in fields(config_class) if field.init}
    defaults = default_settings(config_class)
    defaults = {name: value for name, value in defaults.items() if name in parameters}
    return inherited_values(saved, config_class, defaults, given, lookup("mode"), backend)


def changes_since(
    stored: Mapping[str, Any], config: TrainConfig, ignored: Collection[str] | None = None
) -> list[str]:
    """By default, only of the settings that have a part in a run's result."""
    if ignored is None:
        ignored = _without_part_in_result(config)
    stored = as_stored(type(config), dict(stored))  # An earlier release hid less.
    changes = []
    for name, value in stored_settings(config).items():
        if name not in stored or name in ignored or HIDDEN in (stored[name], value):
            continue
        if not is_same_value(stored[name], value):
            changes.append(f"{name} {stored[name]} -> {value}")
    return changes


# Which weights the settings come from


@failing_together(StoreError)
def peek_saved(setting: Lookup) -> Saved | None:
    """The weights whose settings this launch inherits, before any rank has verified them."""
    if setting("mode") == "check":
        return None
    if setting("mode") == "replay":
        return _recorded_settings(setting("output_dir"), setting("replay_step"))
    if setting("mode") in ("eval", "predict", "export"):
        source = weights_source(setting)
        return peek_weights(source, setting("use_best")) if source else None
    if setting("output_dir") and not setting("overwrite"):
        own = peek_checkpoint(locate(setting("output_dir")))
        if own:
            return own
    if not setting("resume_from"):
        return None
    found = peek_checkpoint(branch_point(setting))
    if not found and setting("rewind_to") is not None:  # It has yet to be rebuilt.
        return _recorded_settings(setting("resume_from"), setting("rewind_to"))
    return found


def _recorded_settings(run: str | None, step: Any) -> InitialSettings | None:
    """`step` may still be a command line's text."""
    phases = phases_of(locate(run)) if run else []
    if not (run and phases and str(step).isdigit()):
        return None
    settings = phase_of_step(phases, int(step)).settings
    return InitialSettings(locate(run), settings | {"init_from": None})


@failing_together(StoreError)
def _peek_inherited(setting: Lookup, config_class: type[TrainConfig]) -> Saved | None:
    saved = peek_saved(setting)
    if saved or not setting("init_from"):
        return saved
    initial = peek_weights(locate(setting("init_from")))
    return InitialSettings.of(initial, config_class) if initial else None


def weights_source(setting: Lookup) -> Location | None:
    """For a mode that does not train: the run in `output_dir`, unless others are named."""
    named = setting("init_from") or setting("resume_from")
    if not setting("output_dir"):
        return locate(named) if named else None
    folder = locate(setting("output_dir"))
    # A training command names the weights that it began from, and not its result.
    if named and not _began_from(folder, named):
        return locate(named)
    return folder


@failing_together(StoreError)
def is_untrained(config: TrainConfig) -> bool:
    """Whether these are the settings of a training that has saved nothing yet."""
    if config.mode != "train" or config.init_from or config.resume_from:
        return False
    if config.overwrite or not config.output_dir:
        return True
    folder = locate(config.output_dir)
    if any(folder.glob("checkpoints/*step-*")) or peek_weights(folder):
        return False
    return not needs_recovery(folder)


def _began_from(folder: Location, weights: str) -> bool:
    own = peek_checkpoint(folder)
    settings = own.stored_settings if own else settings_beside(folder)
    sources = [
        settings.get("init_from"),
        settings.get("resume_from"),
        read_info(folder).get("began_from"),  # an absolute path, which holds in any directory
    ]
    return any(is_same_path(weights, source) for source in sources)


# Merging


def _merge(
    config: TrainConfig, saved: Saved | None, backend: str, device: torch.device
) -> TrainConfig:
    merged = without_overrides(config)
    note_launch(merged, backend, device)
    if saved:
        current, chosen = stored_settings(merged), _chosen_values(merged)
        inherited = inherited_values(saved, type(merged), current, chosen, merged.mode, backend)
        override(merged, inherited)
        override(merged, _direction_of_the_saved_monitor(merged, saved))
    if merged.precision == "auto":
        override(merged, _precision_settings(merged, device))
    if merged.debug:
        loggers = [name for name in merged.loggers if name != "wandb"]
        override(merged, {"num_workers": 0, "timeout": _SECONDS_IN_A_DAY, "loggers": loggers})
    validate(merged, backend)

    if merged.scheduler == "cooldown" and merged.mode == "train":
        override(merged, cooldown_settings(merged, saved))
    if merged.mode == "train" or merged.micro_batch_size == "auto":
        override(merged, {"micro_batch_size": known_micro_batch_size(merged, saved)})
    return merged


def _direction_of_the_saved_monitor(config: TrainConfig, saved: Saved) -> dict[str, Any]:
    """A run knows its monitor's direction, also if a file of settings leaves that unset."""
    stored, monitor = saved.stored_settings, config.monitor
    if not monitor or config.monitor_mode or usual_direction(monitor):
        return {}
    return {"monitor_mode": stored.get("monitor_mode")} if stored.get("monitor") == monitor else {}


def _precision_settings(config: TrainConfig, device: torch.device) -> dict[str, Any]:
    if device.type == "cpu":
        if config.half_weights:
            notice(
                "on a CPU, --precision auto is fp32, so --half_weights has no effect.", once=True
            )
        return {"precision": "fp32", "half_weights": False}
    # NVIDIA's GPUs before Ampere only emulate bf16.
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8:
        return {"precision": "fp16"}
    return {"precision": "bf16"}


def _chosen_values(config: TrainConfig) -> dict[str, Any]:
    settings = stored_settings(config)
    return {name: settings.get(name) for name in chosen_names(config)}


# Checking against the verified weights


def _follow_verified_weights(config: TrainConfig, weights: Saved | None) -> None:
    """Weights must get their own settings, and not those of another checkpoint.

    Usually this changes nothing. But the checkpoint that the merge read may have proved damaged,
    or a live run may have saved a newer one since.
    """
    verified = _merge(config, weights, *launch_of(config))
    used, wanted = stored_settings(config), stored_settings(verified)
    for name, traits in traits_of(type(config)).items():
        if traits.builds_engine and used.get(name) != wanted.get(name):
            raise TrainerError(
                f"This launch took {name} {used[name]} from a checkpoint that it then could not "
                f"use, and the ranks have already started with it. Add --{name} {wanted[name]}."
            )
    become(config, verified)


def _refuse_fixed_changes(config: TrainConfig, checkpoint: Checkpoint) -> None:
    before, now = as_stored(type(config), checkpoint.settings), stored_settings(config)
    changes = {}
    for name, traits in traits_of(type(config)).items():
        if traits.may_change_on_resume or name not in before or name not in now:
            continue
        if name in SETTINGS_OF_THE_DATA and takes_new_data(config, checkpoint):
            continue
        if not is_same_value(before[name], now[name]):
            changes[name] = f"{name} was {before[name]} and is now {now[name]}"
    if changes:
        remedy = FOR_NEW_DATA if changes.keys() <= set(SETTINGS_OF_THE_DATA) else ""
        raise refuse(checkpoint, "; ".join(changes.values()), remedy)
    refuse_late_skips(config, checkpoint)


def _report_inherited(config: TrainConfig, saved: Saved) -> None:
    stored, now = saved.stored_settings, stored_settings(config)
    if not stored and config.mode != "train":
        notice(f"{saved.path} stores no settings, so those not given have their defaults.")
    # The run's summary shows these three, wherever they came from.
    unlisted = chosen_names(config) | {"output_dir", "task", "micro_batch_size"}
    names = [name for name in now if name in stored and name not in unlisted]
    defaults = default_settings(type(config))
    kept = [f"{name} {now[name]}" for name in names if stored[name] == now[name] != defaults[name]]
    if kept:
        notify(f"Settings from the checkpoint: {', '.join(kept)}. A flag overrides each.")
    for name in names:
        if stored[name] == HIDDEN:
            warn(
                f"--{name} was not stored, as it may be a secret, and now has its default. Give it "
                "again if it is needed, or declare it with is_secret=False."
            )
        elif HIDDEN in str(getattr(config, name)):
            warn(f"the secret in --{name} was not stored. If it is needed, give it again.")


def _report_inference_settings(config: TrainConfig, saved: Saved) -> None:
    stored, chosen = saved.stored_settings, _chosen_values(config)
    for name in would_drop_samples(saved, type(config), chosen, config.mode):
        if stored.get(name) and name not in chosen:
            notice(f"the run's --{name} {stored[name]} is not applied here, unless given.")
    if config.mode == "eval" and config.max_eval_batches:
        notice(f"--max_eval_batches {config.max_eval_batches} limits this evaluation.")

    # To score other samples is what these modes are for.
    ignored = _without_part_in_result(config) | {"eval_data", "max_eval_batches"}
    ignored |= {name for name, traits in traits_of(type(config)).items() if traits.describes_file}
    changes = changes_since(stored, config, ignored)
    if changes:
        notice(f"these weights were trained with other settings: {', '.join(changes)}.")


def _without_part_in_result(config: TrainConfig) -> set[str]:
    return {name for name, traits in traits_of(type(config)).items() if not traits.changes_result}
