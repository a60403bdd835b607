"""Train a run's steps again in a scratch folder, each with the settings that it had."""

import copy
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .. import build
from ..audits.dataset_identity import identify_samples
from ..callbacks import Callback
from ..checkpoint.fingerprints import change_of_dataset
from ..checkpoint.format import Checkpoint, folder_name
from ..config import TrainConfig, chosen_names, stored_settings, traits_of, with_setting
from ..config.origins import without_overrides
from ..distributed.world import World
from ..errors import NotDeterministic, TrainerError
from ..messages import messages_muted, notice, notify
from ..metrics.loggers import without_curves
from ..redaction import HIDDEN
from ..run.history import Phase
from ..run.inheritance import as_declared, is_same_value, values_in_older_runs
from ..store import tree
from ..store.path import Location, locate
from .past import Leg, Past, Row

Trainer = Any
"""A subclass of trainer.py's `Trainer`, which hands itself to this package."""

_PLACES_OF_DATA = {"train_data", "eval_data"}
"""The data may have moved."""
_FOR_ANY_REBUILD = {
    "mode": "train",
    "overwrite": False,
    "rewind_to": None,
    "replay_step": None,
    "stop_after_minutes": None,
    "loggers": [],
    "profile_steps": [],
}


@dataclass(kw_only=True)
class Rebuild:
    users_trainer: Trainer
    users_config: TrainConfig
    world: World
    past: Past
    scratch: Location
    """Each launch gets a folder in it, named after its last step."""
    changes: Mapping[str, Any] = field(default_factory=dict)
    """Settings that replace the run's."""
    callbacks: list[Callback] = field(default_factory=list)
    rows: dict[int, Row] = field(default_factory=dict)
    """What the launches have logged of training, by step."""
    start: int = 0
    is_deterministic: bool = True

    def run(self, needed: int, end_for: Callable[[int], int]) -> None:
        """From weights of at most step `needed`, to the step that `end_for` gives for those."""
        while True:
            self.start = self.past.start_for(needed)
            try:
                return self._from_start(needed, end_for(self.start))
            except NotDeterministic:
                raise
            except TrainerError as error:
                # A live run may have rotated the checkpoint away by now.
                path = self.past.checkpoints.pop(self.start, None)
                if not path or not (damage := Checkpoint(path).find_damage(self.world)):
                    raise TrainerError(
                        f"Cannot take the steps of {self.past.folder} again. {error}"
                    ) from error
                notice(f"{path} cannot be used: {damage}.")

    def _from_start(self, needed: int, end: int) -> None:
        checkpoint = self.past.checkpoints.get(self.start)
        steps, origin = needed - self.start, checkpoint or "the start"
        notify(f"Rebuilding the weights of step {needed} takes {steps} steps, from {origin}.")
        initial = self.past.initial_weights
        if not checkpoint and initial and not locate(initial).exists():
            raise TrainerError(
                f"It began from the weights in {initial}, which are gone. If they have moved, "
                "replay with --init_from and their new place."
            )
        legs = self.past.legs(self.start, end)
        if any(leg.phase.threads is None for leg in legs):
            notice("this run has no record of its earlier settings, so a checkpoint's are used.")
        self.rows, self.is_deterministic = {}, True
        self.world.on_main(lambda: tree.remove(self.scratch))
        begins_at = self.start
        for leg in legs:
            folder = self.scratch / str(leg.last_step)
            config = self._config_for(leg, legs[-1].phase, begins_at, checkpoint, folder)
            self.is_deterministic &= config.deterministic
            self._launch(config, leg, end)
            begins_at, checkpoint = (
                leg.last_step,
                folder / "checkpoints" / folder_name(leg.last_step),
            )

    def _config_for(
        self, leg: Leg, last: Phase, begins_at: int, checkpoint: Location | None, folder: Location
    ) -> TrainConfig:
        own: dict[str, Any] = {
            "output_dir": str(folder),
            "stop_at_step": leg.last_step,
            "resume_from": checkpoint and str(checkpoint),
            "init_from": None if checkpoint else self.past.initial_weights,
            "new_data": leg.phase.has_new_data and begins_at == leg.phase.after_step,
        }
        config = with_settings_of(leg.phase, self.users_config)
        for name in _PLACES_OF_DATA:
            # The user's path stands for the data of the last steps, and not for any earlier data.
            if leg.phase.settings.get(name) != last.settings.get(name):
                own[name] = leg.phase.settings.get(name)
        for name, value in {**_FOR_ANY_REBUILD, **self.changes, **own}.items():
            config = with_setting(config, name, value)
        return config

    def _launch(self, config: TrainConfig, leg: Leg, end: int) -> None:
        trainer = _copy_of(self.users_trainer, config)
        users_callbacks = trainer.build_callbacks
        with messages_muted() as say, without_curves():
            watcher = _Watcher(leg.phase, self.rows, lambda step: say(f"step {step}/{end}"))
            trainer.build_callbacks = lambda: [*users_callbacks(), *self.callbacks, watcher]
            trainer.build_loggers = lambda: []
            trainer.export = lambda weights, folder: None
            trainer.load_export = lambda folder: None
            threads = torch.get_num_threads()
            if config.deterministic and leg.phase.threads:
                torch.set_num_threads(leg.phase.threads)
            try:
                trainer.fit()
            finally:
                torch.set_num_threads(threads)
        if trainer.step != leg.last_step:
            raise TrainerError(f"With its settings, the run ends at step {trainer.step}.")


def with_settings_of(phase: Phase, users: TrainConfig) -> TrainConfig:
    """The user's config still gives what suits this machine, and what was too secret to store."""
    config, traits = without_overrides(users), traits_of(type(users))
    current = stored_settings(config)
    settings = stored_settings(TrainConfig()) | values_in_older_runs(type(users)) | phase.settings
    if phase.follows_ranks and settings["sync_batch_norm"]:
        settings["micro_batch_size"] = None  # BatchNorm needs one micro-batch on each rank.
    kept = {"sanity_eval_batches", *(chosen_names(config) & left_to_the_user(config))}
    for name, value in settings.items():
        if name not in current or name in kept or traits[name].is_per_machine:
            continue
        if is_same_value(value, current[name]) or HIDDEN in repr(value):
            config = with_setting(config, name, getattr(config, name))
        else:
            config = with_setting(config, name, as_declared(type(config), name, value))
    return config


def left_to_the_user(config: TrainConfig) -> set[str]:
    """The settings that may be given another value than the run's, as another machine may need."""
    names = {"cache_dir", "blocks", "activation_checkpointing", "compile"}
    if not config.deterministic:
        names.add("deterministic")
    if config.mode == "replay":
        names |= {"micro_batch_size", "init_from"}
    if not config.new_data:
        names |= _PLACES_OF_DATA
    return names


def _copy_of(users: Trainer, config: TrainConfig) -> Trainer:
    """It has all that the user has put on the object. What a step could change is copied too."""
    trainer = copy.copy(users)
    attributes = vars(trainer)
    memo: dict[int, Any] = {}
    if "parameter_shards" in attributes:  # An earlier call has built this model.
        del attributes["model"]
    for name, value in attributes.items():
        if isinstance(value, nn.Module):
            attributes[name] = copy.deepcopy(value, memo)
        elif isinstance(value, list | dict | set | deque):
            attributes[name] = copy.copy(value)
    trainer.config = config
    return trainer


class _Watcher(Callback):
    def __init__(self, phase: Phase, rows: dict[int, Row], show: Callable[[int], None]) -> None:
        self._phase, self._rows, self._show = phase, rows, show

    def on_start(self, trainer: Trainer) -> None:
        recorded, dataset = self._phase.dataset, trainer.training_data.dataset
        if not recorded:
            return
        found = build.fingerprint_of_train_dataset(trainer, dataset)
        found |= trainer.world.on_main(lambda: identify_samples(dataset, recorded, seconds=1))
        if change := change_of_dataset(recorded, found):
            raise TrainerError(
                f"The train dataset {change}. This needs the data that those steps were trained "
                "on. Without that, a branch can only begin at a step that has a checkpoint."
            )

    def on_log(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        if "train/loss" in metrics:
            self._rows[trainer.step] = dict(metrics)
            if trainer.reporter.bar is None:
                self._show(trainer.step)
