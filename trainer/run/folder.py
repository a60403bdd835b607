"""A run's folder and its life cycle. Only the holder of the lock moves it on.

claim       run.json exists: the folder is a run's, and so are the names in `OWN_NAMES`
begin       the launch has a step to take, and metrics.jsonl ends where its checkpoint does
note_saved  there is a checkpoint, and config.yaml describes it
finish      model.safetensors and export/ hold the run's result, and an overwritten run may go
"""

import itertools
import json
import os
import secrets
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from ..checkpoint.directory import CheckpointDirectory
from ..checkpoint.tensor_files import TensorFile
from ..config import TrainConfig, fill_in, stored_settings
from ..distributed.membership import is_restart
from ..distributed.world import World
from ..errors import TrainerError
from ..messages import notice
from ..redaction import hide_secrets
from ..store import tree
from ..store.atomic import delete, repair, replacing
from ..store.lease import Lease
from ..store.path import Location, locate
from . import metrics_file, overwrite
from .contents import OWN_NAMES, RESULTS, holds_a_run, read_info, written_by_run
from .export_folder import Digests, exported_files, install_export
from .folder_lock import folder_lock
from .launches import Launch, description_of, restarts, this_launch
from .migrate_folder import migrate_folder, needs_migration

BASELINE_MARK = ".baseline"


class LateSettingError(TrainerError):
    """A wrong setting that shows only after some steps. It undoes this launch's --overwrite."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.location: Any = path
        """What outlasts the launch: `path` itself, or the folder in a store that it mirrors."""
        self.checkpoints = CheckpointDirectory(path / "checkpoints")
        self.info: dict[str, Any] = {}
        """The content of run.json."""
        self._unwritten_settings: dict[str, Any] | None = None
        self._has_overwritten = False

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
        launch = this_launch(config)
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
        self._outdate_final_files()
        self.update_info(**description_of(config))
        source = config.init_from or config.resume_from
        if source and "began_from" not in self.info:
            self.update_info(began_from=hide_secrets(str(locate(source).resolve())))
        self._report_older_results()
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

    def require_writable(self) -> None:
        """Before an evaluation or a prediction, so that its work is not done in vain."""
        try:
            with tempfile.TemporaryFile(dir=self.path):
                pass
        except OSError as error:
            raise TrainerError(
                f"Cannot write in {self.path}: {error.strerror}. Name the run with --init_from, "
                "and give another --output_dir for the results."
            ) from None

    def note_early_results(self) -> None:
        """Mark results from before any training, which a training here moves to baseline/."""
        if not self._holds_a_run():
            (self.path / BASELINE_MARK).touch()

    def has_final_files(self, step: int, settings: dict[str, Any]) -> bool:
        """Whether they are those of a run that ended at `step` with these export settings."""
        last = self.info.get("finished")
        if not last or last["step"] != step or last.get("is_outdated"):
            return False
        if any(last["settings"].get(name, False) != value for name, value in settings.items()):
            return False
        return (self.path / "model.safetensors").exists()

    def finish(
        self, weights: TensorFile, export: Callable[[Path], None], ending: dict[str, Any]
    ) -> None:
        """Make `weights` model.safetensors, and let `export` fill a folder from that."""
        if not self.info.get("finished", {"is_outdated": True}).get("is_outdated"):
            self._report_older_results()  # A launch that trains has said so as it began.
        self._outdate_final_files()
        with replacing(self.path / "model.safetensors") as unfinished:
            weights.finish()
            weights.path.rename(unfinished)
        self.update_info(export_files=self.replace_export(export), finished=ending)

    def replace_export(self, export: Callable[[Path], None]) -> Digests:
        """`export` fills a folder. The earlier export goes even if it writes nothing."""
        with replacing(self.path / "export") as staged:
            staged.mkdir()
            export(staged)
            return self._install_export(staged)

    def _install_export(self, staged: Path) -> Digests:
        folder = self.path / "export"
        earlier = exported_files(read_info(self.path), folder)
        if not any(staged.iterdir()):
            if not earlier:
                staged.rmdir()
                return {}
            notice("export/ was of earlier weights, and is removed.")
        tree.require_writable(folder)
        return install_export(staged, folder, earlier)

    def _report_older_results(self) -> None:
        older = [name for name in ("eval.json", "predictions.csv") if (self.path / name).exists()]
        if older:
            notice(f"{' and '.join(older)} in {self.location} will describe earlier weights.")

    def _outdate_final_files(self) -> None:
        if "finished" in self.info:
            self.update_info(finished={**self.info["finished"], "is_outdated": True})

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
        if overwrite.old_runs(self.location) or config.overwrite:
            cleanup.enter_context(_unwinding_on_signals())
            cleanup.push(self._settle_overwrite)
        left_in_export = {}
        if not self._holds_a_run():
            self._move_baseline()
            self._refuse_others_files()
            cleanup.callback(self._unclaim_if_never_begun)
        elif config.overwrite and not restarts(self.info.get("launch"), launch):
            old_info = self.info
            self._replace_run(config, launch)
            # What the user has edited stays, but must not be taken for a part of the next export.
            left_in_export = exported_files(old_info, self.path / "export")
        elif self._has_only_final_weights():
            raise TrainerError(
                f"{self.location} holds a run's model.safetensors, but no checkpoint to continue "
                "from. Choose another --output_dir, or add --overwrite to replace that run."
            )
        elif not self.info:  # its run.json has been lost
            return {"id": secrets.token_hex(6)}
        if not self.info:
            self.update_info(id=secrets.token_hex(6), launch=launch, export_files=left_in_export)
        return self.info

    def _acquire(self, cleanup: ExitStack) -> None:
        cleanup.enter_context(folder_lock(self.path))
        recover(self.path)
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
        for path in filter(Path.exists, (self.path / name for name in RESULTS)):
            (self.path / "baseline").mkdir(exist_ok=True)
            path.replace(self.path / "baseline" / path.name)
            notice(f"{path.name}, from before this training, is now in baseline/.")
        (self.path / BASELINE_MARK).unlink()

    def _unclaim_if_never_begun(self) -> None:
        """Otherwise, what a user puts here before the next launch would count as the run's."""
        names = written_by_run(self.path)
        has_begun = "command" in self.info or self.checkpoints.steps()
        if not has_begun and set(names) <= {"task", "run.json"}:
            for name in names:
                delete(self.path / name)

    def _refuse_others_files(self) -> None:
        if taken := list(filter(self._is_taken, OWN_NAMES)):
            raise TrainerError(
                f"{self.location} holds {', '.join(taken)}, but no run. A run writes to these "
                "names, and never replaces what is not its own. Move them, or choose another "
                "--output_dir."
            )

    def _replace_run(self, config: TrainConfig, launch: Launch) -> None:
        for source in filter(None, (config.resume_from, config.init_from)):
            if f"{locate(source).resolve()}/".startswith(f"{self.location.resolve()}/"):
                raise TrainerError(f"--overwrite would delete {source}. Use another --output_dir.")
        if self.info.get("launch") == launch:
            # Otherwise, a restart would mistake the old run for the new one.
            self.update_info(launch=None)
        self._set_aside()
        self._has_overwritten, self.info = True, {}

    @property
    def _locked_location(self) -> Location:
        """`location`, for changes that only the holder of the lock may make."""
        return self.location

    def _set_aside(self) -> None:
        overwrite.set_aside(self._locked_location)

    def _settle_overwrite(self, kind: type[BaseException] | None, *_: object) -> None:
        """When the launch ends. This has the form of a context's exit."""
        folder = self._locked_location
        if self._has_overwritten and kind and issubclass(kind, LateSettingError):
            overwrite.restore_old_run(folder)
            notice(f"--overwrite has been undone. The run in {folder} is as it was.")
            return
        recover(folder)
        if waiting := overwrite.old_runs(folder):
            notice(
                f"what --overwrite replaced is kept in {', '.join(map(str, waiting))} until this "
                "run is complete. Each is a run's folder: to keep one, move it elsewhere."
            )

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


def recover(folder: Location) -> None:
    """Under the folder's lock: put right what a killed launch left half done."""
    if isinstance(folder, Path):
        repair(folder)
        repair(folder / "checkpoints")
    migrate_folder(folder)
    CheckpointDirectory(folder / "checkpoints").recover()
    if overwrite.settle(folder):
        notice(
            f"a launch with --overwrite ended before its first checkpoint, so the earlier "
            f"run in {folder} is back."
        )


def needs_recovery(folder: Location) -> bool:
    """Whether a reader would miss a run that is there."""
    return overwrite.hides_its_run(folder) or needs_migration(folder)


def recover_if_abandoned(folder: Location) -> None:
    """Before a run is read."""
    if not needs_recovery(folder):
        return
    # The lock is refused if the launch is still alive, and then that launch finishes the work.
    with suppress(TrainerError):
        if isinstance(folder, Path):
            with folder_lock(folder) as is_locked:
                if is_locked:
                    recover(folder)
        else:
            with Lease(folder) as lease:
                recover(folder.guarded_by(lease.confirm))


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


def _make_folder(config: TrainConfig) -> Path:
    try:
        if config.output_dir:
            path = Path(config.output_dir).expanduser()
            path.mkdir(parents=True, exist_ok=True)
            return path
        if is_restart():
            for path in sorted(Path("runs").glob("*"), reverse=True):
                if restarts(read_info(path).get("launch"), this_launch(config)):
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
        raise TrainerError(
            f"Cannot make the folder {error.filename}: {error.strerror}. Choose another "
            "--output_dir."
        ) from None


def _appears(path: Path) -> bool:
    for _ in range(50):  # a network file system may take a moment
        if path.parent.is_dir() and path.name in os.listdir(path.parent):
            return True
        time.sleep(0.1)
    return False
