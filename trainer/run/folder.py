"""A run's folder and its life cycle. Only the holder of the lock moves it on.

claim       run.json exists: the folder is a run's, and so are the names in `OWN_NAMES`
begin       the launch has a step to take, and metrics.jsonl ends where its checkpoint does
note_saved  there is a checkpoint: config.yaml describes it, and an overwritten run is deleted
finish      model.safetensors and export/ hold the last step's weights
"""

import hashlib
import itertools
import json
import os
import platform
import re
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from ..checkpoint.directory import CheckpointDirectory
from ..config import TrainConfig, fill_in, stored_settings
from ..distributed.membership import is_restart
from ..distributed.world import World
from ..errors import TrainerError, hide_secrets
from ..messages import notice
from ..store.atomic import delete, replacing
from ..store.path import Location, locate
from ..version import __version__
from . import metrics_file, overwrite
from .folder_lock import folder_lock
from .overwrite import OWN_NAMES, holds_a_run, read_info

BASELINE_MARK = ".baseline"
_RESULTS = ("eval.json", "predictions.csv", "predictions.png")

Launch = dict[str, str | None]
"""What tells a launch from any other: its job's ids, and a digest of its command."""


class LateSettingError(TrainerError):
    """A wrong setting that shows only after some steps. It must not cost an overwritten run."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.location: Location = path
        """What outlasts the launch: `path` itself, or the folder in a store that it mirrors."""
        self.checkpoints = CheckpointDirectory(path / "checkpoints")
        self.info: dict[str, Any] = {}
        """The content of run.json."""
        self._unwritten_settings: dict[str, Any] | None = None
        self.keeps_old_run = False
        """Whether an overwritten run is kept past a save, as a `LateSettingError` may yet show."""

    @classmethod
    def claim(cls, config: TrainConfig, world: World, cleanup: ExitStack) -> "RunFolder":
        folder = cls.for_results(config, world)
        folder.lock(config, world, cleanup)
        return folder

    @classmethod
    def for_results(cls, config: TrainConfig, world: World) -> "RunFolder":
        path = world.on_main(lambda: str(_make_folder(config)))
        fill_in(config, output_dir=path)
        return cls(Path(path))

    def lock(self, config: TrainConfig, world: World, cleanup: ExitStack) -> None:
        """Take the folder for a training. All ranks call this, and rank 0 holds the lock."""
        launch = _this_launch(config)
        self.info = world.on_main(lambda: self._take(config, launch, cleanup))
        fill_in(config, overwrite=False)  # a later fit() continues the run that begins here
        if world.size > 1:
            self._check_shared(world)

    # All ranks call these three, which only a mirror has work for.

    def download(self) -> None:
        """Before an evaluation or a prediction."""

    def share(self) -> None:
        """Let every rank see what rank 0 has written."""

    def upload(self) -> None:
        """When the launch ends."""

    def begin(self, config: TrainConfig, step: int, awaits_evaluation: bool = False) -> None:
        """Describe this launch, and forget the metrics that it will log again."""
        self.update_info(
            command=list(map(hide_secrets, sys.argv)),
            versions=_versions(),
            git_commit=_git_commit(),
        )
        source = config.init_from or config.resume_from
        if source and "began_from" not in self.info:
            self.update_info(began_from=hide_secrets(str(locate(source).resolve())))
        older = [name for name in _RESULTS if (self.path / name).exists()]
        if older:
            notice(f"{' and '.join(older)} in {self.location} will describe earlier weights.")
        # Without output_dir, so that `-c config.yaml` starts a new run and does not touch this one.
        self._unwritten_settings = stored_settings(config) | {"output_dir": None}
        if not self.checkpoints.steps():
            self._write_settings()
            if any(self.read_metrics()):
                notice("the earlier attempt in this folder saved no checkpoint. Starting again.")
        metrics_file.truncate(self.path / "metrics.jsonl", step, awaits_evaluation)

    def forget_unsaved_extension(self, step: int) -> None:
        """The run ends at `step`, so later metrics are of weights that no longer exist."""
        if any(row["step"] > step for row in self.read_metrics()):
            notice(f"a launch went past step {step} and never saved. Its metrics are gone.")
            metrics_file.truncate(self.path / "metrics.jsonl", step, awaits_evaluation=False)

    def note_saved(self) -> None:
        self._write_settings()
        if not self.keeps_old_run:
            overwrite.drop_old_run(self.path)

    def note_early_results(self) -> None:
        """Mark results from before any training, which a training here moves to baseline/."""
        if not self._holds_a_run():
            (self.path / BASELINE_MARK).touch()

    def finish(self, marker: dict[str, Any], export: Callable[[Path], None]) -> None:
        """After model.safetensors. `marker` tells it from that of an earlier end of the run."""
        with replacing(self.path / "export") as folder:
            folder.mkdir()
            export(folder)
            if any(folder.iterdir()):
                self.update_info(exported=True)
            else:
                folder.rmdir()
        self.update_info(finished=marker)

    def clear_task_files(self) -> None:
        """Without a checkpoint, what a task left here is from an attempt that never got going."""
        delete(self.path / "task")

    def read_metrics(self) -> Iterator[dict[str, Any]]:
        return metrics_file.read_rows(self.path / "metrics.jsonl")

    def update_info(self, **fields: Any) -> None:
        self.info.update(fields)
        with replacing(self.path / "run.json") as path:
            path.write_text(json.dumps(self.info, indent=1))

    def _take(self, config: TrainConfig, launch: Launch, cleanup: ExitStack) -> dict[str, Any]:
        self._acquire(cleanup)
        self.info = read_info(self.path)
        if not self._holds_a_run():
            self._move_baseline()
            self._refuse_others_files()
            cleanup.callback(self._unclaim_if_never_begun)
        elif config.overwrite and not _restarts(self.info.get("launch"), launch):
            self._replace_run(config, launch, cleanup)
        elif self._has_only_final_weights():
            raise TrainerError(
                f"{self.location} holds a run's model.safetensors, but no checkpoint to continue "
                "from. Choose another --output_dir, or add --overwrite to replace that run."
            )
        elif not self.info:  # its run.json has been lost
            return {"id": secrets.token_hex(6)}
        if not self.info:
            self.update_info(id=secrets.token_hex(6), launch=launch, exported=False)
        return self.info

    def _acquire(self, cleanup: ExitStack) -> None:
        cleanup.enter_context(folder_lock(self.path))
        _recover(self.path)
        # Partial results are left alone, as an evaluation or a prediction may be writing them now.
        for name in ("model.safetensors", "export", "metrics.jsonl", "curves.png"):
            for leftover in self.path.glob(f".partial-*{name}"):
                delete(leftover)

    def _holds_a_run(self) -> bool:
        return holds_a_run(self.path)

    def _has_only_final_weights(self) -> bool:
        if not (self.path / "model.safetensors").exists():
            return False
        return not any(self.checkpoints.root.glob("*step-*[0-9]"))

    def _is_taken(self, name: str) -> bool:
        path = self.path / name
        return path.exists() and (path.is_file() or any(path.iterdir()))

    def _move_baseline(self) -> None:
        if not (self.path / BASELINE_MARK).exists():
            return
        for path in filter(Path.exists, (self.path / name for name in _RESULTS)):
            (self.path / "baseline").mkdir(exist_ok=True)
            path.replace(self.path / "baseline" / path.name)
            notice(f"{path.name}, from before this training, is now in baseline/.")
        (self.path / BASELINE_MARK).unlink()

    def _unclaim_if_never_begun(self) -> None:
        """Otherwise, what a user puts here before the next launch would count as the run's."""
        paths = overwrite.written_by_run(self.path)
        has_begun = "command" in self.info
        has_written_more = any(path.name not in ("task", "run.json") for path in paths)
        if not has_begun and not has_written_more:
            for path in paths:
                delete(path)

    def _refuse_others_files(self) -> None:
        if taken := list(filter(self._is_taken, OWN_NAMES)):
            raise TrainerError(
                f"{self.location} holds {', '.join(taken)}, but no run. A run writes to these "
                "names, and never replaces what is not its own. Move them, or choose another "
                "--output_dir."
            )

    def _replace_run(self, config: TrainConfig, launch: Launch, cleanup: ExitStack) -> None:
        for source in filter(None, (config.resume_from, config.init_from)):
            if f"{locate(source).resolve()}/".startswith(f"{self.location.resolve()}/"):
                raise TrainerError(f"--overwrite would delete {source}. Use another --output_dir.")
        if self.info.get("launch") == launch:
            # Otherwise, a restart would mistake the old run for the new one.
            self.update_info(launch=None)
        self._set_aside(cleanup)
        self.info = {}

    def _set_aside(self, cleanup: ExitStack) -> None:
        cleanup.enter_context(_unwinding_on_signals())
        cleanup.enter_context(self._restoring_old_run_on_failure())
        overwrite.set_aside(self.path)

    @contextmanager
    def _restoring_old_run_on_failure(self) -> Iterator[None]:
        try:
            yield
        except LateSettingError:
            if overwrite.restore_old_run(self.path):
                notice(f"--overwrite has been undone. The run in {self.path} is as it was.")
            raise
        finally:
            _recover(self.path)

    def _write_settings(self) -> None:
        if settings := self._unwritten_settings:
            with replacing(self.path / "config.yaml") as path:
                text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
                path.write_text(text, "utf-8")
        self._unwritten_settings = None

    def _check_shared(self, world: World) -> None:
        probe = self.path / f".probe-{world.on_main(lambda: secrets.token_hex(6))}"
        world.on_main(probe.touch)
        seen = world.on_every_rank(lambda: _appears(probe))
        world.on_main(probe.unlink)
        if not all(seen):
            raise TrainerError(
                f"Rank {seen.index(False)} does not see rank 0's {self.path}. All nodes must share "
                "the output folder: give an --output_dir on a shared file system, or a URL such as "
                "s3://bucket/run."
            )


def recover_if_abandoned(folder: Location) -> None:
    """Before a run is read: put right what a killed launch left half done."""
    if not isinstance(folder, Path) or not overwrite.needs_recovery(folder):
        return
    # The lock is refused if the launch is still alive, and then that launch finishes the work.
    with suppress(TrainerError), folder_lock(folder) as is_locked:
        if is_locked:
            _recover(folder)


def _recover(folder: Path) -> None:
    if overwrite.recover(folder):
        notice(
            f"a launch with --overwrite ended before its first checkpoint, so the earlier "
            f"run in {folder} is back."
        )


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Until the loop handles signals, one would end the process with the old run still hidden."""
    with ExitStack() as undo:
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
            is_main = threading.current_thread() is threading.main_thread()
            if is_main and signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda received, _: sys.exit(128 + received))
                undo.callback(signal.signal, number, signal.SIG_DFL)
        yield


def _this_launch(config: TrainConfig) -> Launch:
    """One job may start many runs, so its id alone does not tell which is being restarted."""
    settings = stored_settings(config) | {"output_dir": None, "overwrite": config.overwrite}
    command = re.sub(r" at 0x\w+", "", json.dumps([sys.argv, settings]))  # an object's address
    return {
        "slurm": os.environ.get("SLURM_JOB_ID"),
        "torchrun": os.environ.get("TORCHELASTIC_RUN_ID"),
        "command": hashlib.sha256(command.encode()).hexdigest(),
    }


def _restarts(earlier: object, launch: Launch) -> bool:
    """Whether `launch` is the `earlier` one, started again by a launcher or a scheduler."""
    if not is_restart() or not isinstance(earlier, dict):
        return False
    is_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"  # under a new torchrun
    names = ("slurm", "command") if is_requeued else launch
    return all(earlier.get(name) == launch[name] for name in names)


def _make_folder(config: TrainConfig) -> Path:
    try:
        if config.output_dir:
            path = Path(config.output_dir).expanduser()
            path.mkdir(parents=True, exist_ok=True)
            return path
        if is_restart():
            for path in sorted(Path("runs").glob("*"), reverse=True):
                if _restarts(read_info(path).get("launch"), _this_launch(config)):
                    return path
        name = f"{config.task or Path(sys.argv[0]).stem}-{time.strftime('%Y%m%d-%H%M%S')}"
        for attempt in itertools.count(1):
            path = Path("runs", name if attempt == 1 else f"{name}-{attempt}")
            path.parent.mkdir(exist_ok=True)
            with suppress(FileExistsError):
                path.mkdir()
                break
        return path
    except OSError as error:
        raise TrainerError(f"Cannot make the folder {error.filename}: {error.strerror}.") from None


def _appears(path: Path) -> bool:
    for _ in range(50):  # a network file system may take a moment
        if path.parent.is_dir() and path.name in os.listdir(path.parent):
            return True
        time.sleep(0.1)
    return False


def _versions() -> dict[str, str]:
    versions = {"samestep": __version__, "python": platform.python_version()}
    for name in ("torch", "numpy", "deepspeed", "transformers", "peft"):
        if sys.modules.get(name):
            versions[name] = str(sys.modules[name].__version__)
    return versions


def _git_commit() -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with suppress(OSError, subprocess.SubprocessError):
        project = Path(sys.argv[0]).resolve().parent
        found = subprocess.run(command, cwd=project, capture_output=True, text=True, timeout=5)
        return found.stdout.strip() or None
    return None
