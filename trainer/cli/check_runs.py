"""The runs of `--mode check`: the user's trainer on each backend and in a plain loop, recorded."""

import copy
import json
import os
import traceback
from pathlib import Path
from typing import Any

from ..callbacks import Callback
from ..config import BACKEND_SETTINGS, TrainConfig
from ..distributed.world import launched_ranks
from ..errors import TrainerError
from ..metrics.loggers import LOGGERS
from ..task import Task
from .check_changes import AddRounding, FreezeBatchNorm, WholeBatches, WithoutNoise
from .check_plain import PlainLoop
from .check_record import Record, Recorder

STEPS = 3
LEFT_OUT = (*BACKEND_SETTINGS, "precision", "half_weights", "compile", "warmup", "num_workers")
LEFT_OUT += ("fp8", "tf32", "compile_mode")
LEFT_OUT += ("resume_from", "eval_at_start", "sync_batch_norm", "deterministic")
"""Settings that the runs put back to the library's defaults."""
_SHORT_RUN = {
    **{"mode": "train", "max_steps": STEPS, "max_epochs": None, "timeout": 120},
    **{"loggers": [], "profile_steps": [], "log_every": 1},
    **{"save_every": None, "keep_every": None, "save_every_epochs": 0},
    **{"eval_every": 0, "eval_batch_size": 4, "max_eval_batches": 3},
    **{"eval_every_epochs": None, "sanity_eval_batches": 0, "stop_after_minutes": None},
}
BITS = {"ddp-bits": "--deterministic, DDP", "fsdp-bits": "--deterministic, FSDP"}
_EXACT = {"deterministic": True, "log_layer_norms": False}
_UNSPLIT = {"micro_batch_tokens": None, "eval_batch_size": 12, "max_eval_batches": 1}


def run_cases(trainer: Task, scratch: Path) -> None:
    LOGGERS.clear()

    def run(name: str, backend: str, *callbacks: Callback, **changes: Any) -> Record:
        return _run(trainer, scratch, name, backend, callbacks, changes)

    if launched_ranks() > 1:
        for name in json.loads((scratch / "engines.json").read_bytes()):
            if name.startswith("zero"):
                run(name, "deepspeed", zero_stage=int(name[-1]))
            elif name in BITS:
                run(name, name.removesuffix("-bits"), **_EXACT)
            else:
                run(name, name)
        return
    if refusal := run("one", "cpu").refusal:
        raise TrainerError(refusal)
    run("again", "cpu")
    run("bits", "cpu", **_EXACT)
    run("rounded", "cpu", AddRounding())
    run("resumed", "cpu", stop_at_step=STEPS - 1)
    run("resumed", "cpu")
    run("whole", "cpu", WholeBatches(), **_UNSPLIT)
    plain = run("plain", "plain", **_UNSPLIT)
    if plain.draws or plain.batch_norms:
        run("quiet", "cpu", WithoutNoise(), FreezeBatchNorm())
        run("plain-quiet", "plain", WithoutNoise(), FreezeBatchNorm(), **_UNSPLIT)
    if plain.batch_norms:
        run("batch-norm", "cpu", WithoutNoise())
        run("plain-batch-norm", "plain", WithoutNoise(), **_UNSPLIT)


def _run(
    trainer: Task,
    scratch: Path,
    name: str,
    backend: str,
    callbacks: tuple[Callback, ...],
    changes: dict[str, Any],
) -> Record:
    (scratch / "running").write_text(name)
    config = copy.deepcopy(trainer.config)
    # At least two micro-batches, so that both ranks have work.
    half = -(-config.global_batch_size // 2)
    given = config.micro_batch_size
    config.micro_batch_size = min(given, half) if isinstance(given, int) else half
    config.output_dir = str(scratch / name)
    vars(config).update({setting: getattr(TrainConfig, setting) for setting in LEFT_OUT})
    vars(config).update(copy.deepcopy(_SHORT_RUN), **changes)
    record = Record.load(scratch, name)  # a resumed run adds to it
    owner = _trainer_for("cpu" if backend == "plain" else backend, type(trainer))

    class Checked(type(trainer)):  # type: ignore[misc]
        backend, engine_class = owner.backend, owner.engine_class

        def build_callbacks(self) -> list[Callback]:
            return [*super().build_callbacks(), Recorder(record), *callbacks]

        def build_loggers(self) -> list[Any]:
            return []

    try:
        (PlainLoop(Checked, config, record.draws) if backend == "plain" else Checked(config)).fit()
    except TrainerError as error:
        record.refusal = str(error)
    except Exception as error:
        if backend != "plain":
            raise
        # The library has run this program, which may use a part of the trainer that is not here.
        record.refusal = traceback.format_exception_only(error)[-1].strip()
    if any(isinstance(each, WithoutNoise) and each.seeds_each_sample for each in callbacks):
        record.draws.discard("the dataset")
    if os.environ.get("RANK", "0") == "0":
        record.save(scratch, name)
    return record


def _trainer_for(backend: str, users_class: type) -> Any:
    """The library's trainer for a backend. They are the first subclasses of `Trainer`."""
    base: Any = next(each for each in reversed(users_class.__mro__) if "engine_class" in vars(each))
    return next(each for each in base.__subclasses__() if vars(each).get("backend") == backend)
