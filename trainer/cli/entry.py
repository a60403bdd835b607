"""What `Trainer.main()` does: pick the task, parse the flags, run a mode, and report failures."""

from __future__ import annotations

import copy
import dataclasses
import errno
import io
import os
import signal
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..audits.class_mistakes import check_config_class
from ..backends import backend_named_by
from ..config import TrainConfig
from ..config.limits import check_limits, refuse_empty
from ..distributed.membership import announce_failure, leave, leave_in_time
from ..errors import Interrupted, TrainerError
from ..messages import notice
from ..redaction import hide_secrets
from ..store.atomic import DISK_IS_FULL
from ..task import check_is_complete
from .flags import CommandLine

Trainer = Any
"""A subclass of trainer.py's `Trainer`, which hands itself to `main`."""

_OUT_OF_MEMORY = (
    "Out of memory. Try, in this order: a smaller --micro_batch_size or --eval_batch_size (the "
    "update stays the same), --activation_checkpointing, --precision bf16, fsdp_train.py or "
    "--zero_stage 3 on more ranks, --offload."
)
_LOST_RANK = (
    "Lost contact with another rank. If it printed an error, that is the cause. If it is only "
    "slow, raise --timeout. A rank also waits for ever when the others run different code: "
    "leave loops and call sharded blocks on all ranks alike. Run the same command to continue."
)


def build_trainer(
    trainer_class: type[Trainer],
    tasks: Mapping[str, type[Trainer]] | None,
    argv: Sequence[str] | None = None,
) -> Trainer:
    """The trainer that a command line describes."""
    command = CommandLine(sys.argv[1:] if argv is None else argv)
    name = command.task_name()
    if tasks:
        name = name or next(iter(tasks))
        if name not in tasks:
            raise TrainerError(f"There is no task {name}. Choose from: {', '.join(tasks)}.")
        trainer_class = _with_task(trainer_class, tasks[name])
    elif name and name != trainer_class.config_class.task:
        raise TrainerError(f"--task {name} has no effect: this script passes no tasks to main().")
    check_is_complete(trainer_class)
    check_config_class(trainer_class.config_class, warns=False)  # The run itself warns.
    config = command.parse(trainer_class.config_class, trainer_class.backend, name)
    # A saved run's task settings may have been set in Python, where they can hold anything.
    owner = type(config) if config.mode in ("train", "check") else TrainConfig
    refuse_empty(config, owner)
    check_limits(config, owner)
    scripts_backend = os.environ.get("SAMESTEP_BACKEND")
    if scripts_backend not in (None, "", trainer_class.backend) and config.mode != "check":
        notice(
            f"the base class picks the backend, and this one is {trainer_class.backend}. To take "
            "that of the launch script, derive from Trainer."
        )
    return trainer_class(config)


def main(trainer_class: type[Trainer], tasks: Mapping[str, type[Trainer]] | None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label must not crash an ASCII terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    expected: tuple[type[Exception], ...] = (TrainerError,)
    for owner in (trainer_class, *(tasks or {}).values()):
        expected += owner.input_errors
    try:
        trainer = build_trainer(trainer_class, tasks)
        if trainer.config.mode == "train":
            trainer.fit()
        elif trainer.config.mode == "eval":
            trainer.evaluate()
        elif trainer.config.mode == "predict":
            trainer.predict(keep=False)
        elif trainer.config.mode == "export":
            trainer.write_export()
        elif trainer.config.mode == "replay":
            from ..replay import replay

            replay(trainer, trainer.config.replay_step)
        else:
            from .check import check

            check(trainer)
    except Interrupted as stop:
        _exit(int(stop.code or 1))
    except Exception as error:
        if "debugpy" in sys.modules or "pdb" in sys.modules and sys.gettrace():
            raise  # the debugger stops at the line that failed
        _report(error, expected)
        announce_failure()
        _exit(1)
    leave()


def _with_task(script_class: type[Trainer], task: type[Trainer]) -> type[Trainer]:
    """Put the task behind the script's class, so that `super()` in the script reaches it."""
    if issubclass(task, script_class):  # a whole trainer already
        return task
    tasks_backend, scripts_backend = backend_named_by(task), backend_named_by(script_class)
    if tasks_backend and scripts_backend not in (None, "cpu", tasks_backend):
        notice(
            f"{task.__name__} runs on the {script_class.backend} backend, because "
            f"{script_class.__name__}.main is called. Its own base class is not used."
        )
    config_class = _joined_config(script_class.config_class, task.config_class)
    return type(task.__name__, (script_class, task), {"config_class": config_class})


def _joined_config(scripts: type[TrainConfig], tasks: type[TrainConfig]) -> type[TrainConfig]:
    """A config class with the flags of both. Where both declare one, the script's counts."""
    if issubclass(scripts, tasks):
        return scripts
    if scripts is TrainConfig:
        return tasks
    # By inheritance alone, the library's defaults in the script's class would hide the task's.
    fields = {field.name: field for field in dataclasses.fields(tasks)}
    for field in dataclasses.fields(scripts):
        if field is not TrainConfig.__dataclass_fields__.get(field.name):
            fields[field.name] = field
    declared = [(name, field.type, copy.copy(field)) for name, field in fields.items()]
    return dataclasses.make_dataclass("Config", declared, bases=(scripts, tasks))


def _report(error: Exception, expected: tuple[type[Exception], ...]) -> None:
    text = str(error)
    if isinstance(error, expected):
        message = text
        if os.environ.get("LOCAL_RANK", "0") != "0":
            # Most such errors strike every rank. If the first one reports it, the launcher ends
            # this one before it can repeat the message.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(2)
    elif isinstance(error, FileNotFoundError):
        place = traceback.extract_tb(error.__traceback__)[-1]
        message = f"{text} (at {place.filename}:{place.lineno})"
    elif isinstance(error, OSError) and error.errno in (*DISK_IS_FULL, errno.EROFS, errno.EACCES):
        place = traceback.extract_tb(error.__traceback__)[-1]
        message = (
            f"{text} (at {place.filename}:{place.lineno}). A run writes in --output_dir, and "
            "keeps data in --cache_dir or SAMESTEP_CACHE. Mend the folder, or name another."
        )
    elif "does not have a deterministic implementation" in text:
        message = f"torch has no deterministic kernel for {text.split()[0]}. See --deterministic."
    elif isinstance(error, torch.distributed.DistError) or "gloo/transport" in text:
        message = f"{_LOST_RANK}\n  ({text.splitlines()[0]})"
    else:
        print(hide_secrets("".join(traceback.format_exception(error))), end="", file=sys.stderr)
        if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate mem" in text):
            return
        message = _OUT_OF_MEMORY
    print(f"\nError: {hide_secrets(message)}", file=sys.stderr)


def _exit(code: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    leave_in_time()
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        os._exit(code)  # an orderly exit can wait for ranks that will never answer
    sys.exit(code)
