"""The runs of check mode. Each is an ordinary `fit()` of the user's trainer, with a recorder."""

import importlib.util
import json
import os
import traceback
from collections.abc import Sequence
from pathlib import Path

from ...callbacks import Callback
from ...distributed.groups import launched_ranks
from ...errors import AuditError, TrainerError
from ...metrics.loggers import without_curves
from ...trainer import Trainer
from ...trainers import CPUTrainer, DDPTrainer, DeepSpeedTrainer, FSDPTrainer
from .changes import AddRounding, FreezeBatchNorm, SeedEachSample, TurnOffDropout
from .draws import DATASET, DrawWatcher
from .processes import CURRENT_RUN, REQUESTED_RUNS
from .record import Record, Recorder
from .settings import (
    DETERMINISTIC,
    STEPS,
    WHOLE_BATCHES,
    Settings,
    config_for_run,
    syncs_batch_norm,
)

_ON_TWO_RANKS: dict[str, tuple[type[Trainer], Settings]] = {
    "ddp": (DDPTrainer, {}),
    "fsdp": (FSDPTrainer, {}),
    "zero0": (DeepSpeedTrainer, {"zero_stage": 0}),
    "zero1": (DeepSpeedTrainer, {"zero_stage": 1}),
    "zero2": (DeepSpeedTrainer, {"zero_stage": 2}),
    "zero3": (DeepSpeedTrainer, {"zero_stage": 3}),
    "ddp-deterministic": (DDPTrainer, DETERMINISTIC),
    "fsdp-deterministic": (FSDPTrainer, DETERMINISTIC),
}
DETERMINISTIC_RUNS = {"ddp-deterministic": "DDP", "fsdp-deterministic": "FSDP"}
"""The title of each, by the name of its run."""


def installed_backends() -> dict[str, str]:
    """The title of each, by the name of its run."""
    backends = {"ddp": "DDP", "fsdp": "FSDP"}
    if importlib.util.find_spec("deepspeed"):
        for stage in range(4):
            backends[f"zero{stage}"] = f"DeepSpeed ZeRO-{stage}"
    return backends


class Runs:
    """Each run makes a new trainer of the user's class, and saves a record under its name."""

    def __init__(self, users_trainer: Trainer, folder: Path) -> None:
        self.users_class = type(users_trainer)
        self.users_config = users_trainer.config
        self.folder = folder

    def make_all(self) -> None:
        if launched_ranks() > 1:
            self.on_two_ranks(json.loads((self.folder / REQUESTED_RUNS).read_text()))
        else:
            self.in_one_process()

    def on_two_ranks(self, names: list[str]) -> None:
        has_batch_norm = bool(Record.load(self.folder, "whole").batch_norms)
        for name in names:
            backend, changes = _ON_TWO_RANKS[name]
            callbacks = []
            if (
                has_batch_norm
                and syncs_batch_norm(self.users_config)
                and name not in DETERMINISTIC_RUNS
            ):
                # These are compared with one process on whole batches.
                changes = {**changes, "micro_batch_size": None}
                callbacks = _without_random_numbers()
            self._run(name, changes, callbacks, backend)

    def in_one_process(self) -> None:
        first = self._run("one", {})
        if first.refusal:
            raise TrainerError(first.refusal)
        self._run("again", {})
        self._run("audited", {"per_micro_batch_loss": self.users_config.per_micro_batch_loss})
        self._run("deterministic", DETERMINISTIC)
        self._run("rounded", {}, [AddRounding()])
        self._run("resumed", {"stop_at_step": STEPS - 1})
        self._run("resumed", {})
        whole = self._run_on_whole_batches("whole")

        # Random numbers and BatchNorm make micro-batches differ from whole batches even in a sound
        # program. That would hide a real fault, so compare the two again without them.
        if whole.has_noise:
            self._run("noiseless", {}, _without_noise())
            self._run_on_whole_batches("whole-noiseless", _without_noise())
        if whole.batch_norms:
            self._run_on_whole_batches("whole-batch-norm", _without_random_numbers())
        if whole.batch_norms and not syncs_batch_norm(self.users_config):
            self._run("batch-norm", {}, _without_random_numbers())

    def _run(
        self,
        name: str,
        changes: Settings,
        callbacks: Sequence[Callback] = (),
        backend: type[Trainer] = CPUTrainer,
    ) -> Record:
        record = Record.load(self.folder, name)  # A resumed run adds to the record of its start.
        trainer = self._new_trainer(name, backend, changes)
        try:
            _fit(trainer, [Recorder(record), *callbacks])
            record.is_per_micro_batch = trainer.has_per_micro_batch_loss()
        except AuditError as error:
            record.fault = str(error)
        except TrainerError as error:
            record.refusal = str(error)
        if os.environ.get("RANK", "0") == "0":
            record.save(self.folder, name)
        return record

    def _run_on_whole_batches(self, name: str, callbacks: Sequence[Callback] = ()) -> Record:
        """A reference for micro-batches. It also notes which parts draw random numbers."""
        record = Record()
        trainer = self._new_trainer(name, CPUTrainer, WHOLE_BATCHES)
        watcher = DrawWatcher(record.draws)
        watcher.wrap_methods(trainer)
        try:
            _fit(trainer, [Recorder(record), *callbacks, watcher])
        except Exception as error:
            # The program has run in micro-batches, so this is no fault of it: a whole batch may
            # not fit into memory, for example. Only the rows that need this run go unchecked.
            record.refusal = traceback.format_exception_only(error)[-1].strip()
        for callback in callbacks:
            if isinstance(callback, SeedEachSample) and callback.has_applied:
                record.draws.discard(DATASET)
        record.save(self.folder, name)
        return record

    def _new_trainer(self, name: str, backend: type[Trainer], changes: Settings) -> Trainer:
        (self.folder / CURRENT_RUN).write_text(name)
        config = config_for_run(self.users_config, self.folder / name, changes)
        return _join(self.users_class, backend)(config)


def _join(users_class: type[Trainer], backend: type[Trainer]) -> type[Trainer]:
    """The user's class on another backend.

    The backend cannot simply be one more base class, as the user's class may derive from it
    already, behind another backend.
    """
    attributes = {"backend": backend.backend, "engine_class": backend.engine_class}
    return type(users_class.__name__, (users_class,), attributes)


def _fit(trainer: Trainer, callbacks: list[Callback]) -> None:
    """Train with these callbacks after the user's own, and without any logger."""
    build_users_callbacks = trainer.build_callbacks
    vars(trainer).update(
        build_callbacks=lambda: [*build_users_callbacks(), *callbacks],
        build_loggers=lambda: [],
    )
    with without_curves():
        trainer.fit()


def _without_random_numbers() -> list[Callback]:
    return [TurnOffDropout(), SeedEachSample()]


def _without_noise() -> list[Callback]:
    return [*_without_random_numbers(), FreezeBatchNorm()]
