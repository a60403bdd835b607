"""A run's folder: claiming it, and the small files that describe the run."""

import fcntl
import itertools
import json
import os
import platform
import secrets
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import yaml

from ..config import TrainConfig, stored_settings
from ..errors import TrainerError, notify
from ..storage import delete, replacing
from ..version import __version__
from ..world import World, is_restart

_OWN_NAMES = (
    *("checkpoints", "model.safetensors", "export", "task", "metrics.jsonl", "curves.png"),
    *("predictions.csv", "predictions.png", "eval.json", "tensorboard", "wandb", "profile"),
    *("config.yaml", "run.json"),
)
"""All that a run writes. `--overwrite` deletes these, and nothing else."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.info: dict[str, Any] = {}
        """The content of run.json."""

    @classmethod
    def claim(cls, config: TrainConfig, world: World, cleanup: ExitStack) -> "RunFolder":
        """Lock the folder for training, on behalf of all ranks."""
        folder = cls.for_results(config, world)
        folder.info = world.on_main(lambda: folder._take(config, cleanup))
        config.overwrite = False
        if world.size > 1:
            folder._check_shared(world)
        return folder

    @classmethod
    def for_results(cls, config: TrainConfig, world: World) -> "RunFolder":
        config.output_dir = world.on_main(lambda: str(_make_folder(config)))
        return cls(Path(config.output_dir))

    def _take(self, config: TrainConfig, cleanup: ExitStack) -> dict[str, Any]:
        try:
            lock = cleanup.enter_context((self.path / ".lock").open("w"))
        except OSError as error:
            raise TrainerError(f"Cannot write in {self.path}: {error.strerror}.") from None
        try:
            # Unlike flock, this lock is not inherited by loader workers, which may outlive a kill.
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise TrainerError(
                f"Another run is using {self.path} now. End it, or choose another --output_dir."
            ) from None
        except OSError as error:
            notify(
                f"Warning: cannot lock {self.path} ({error.strerror}). Start no second run in it."
            )

        if config.overwrite and not is_restart():
            for source in filter(None, (config.resume_from, config.init_from)):
                if Path(source).resolve().is_relative_to(self.path.resolve()):
                    raise TrainerError(
                        f"--overwrite would delete {source}. Use another --output_dir."
                    )
            self._set_aside(cleanup)
        has_checkpoints = any((self.path / "checkpoints").glob("*step-*[0-9]"))
        if info := _read_info(self.path):
            if has_checkpoints or not (self.path / "model.safetensors").exists():
                return info
        elif any((self.path / "checkpoints").glob("step-*/manifest.json")):
            return {"id": secrets.token_hex(6)}
        if taken := [name for name in _OWN_NAMES if (self.path / name).exists()]:
            raise TrainerError(
                f"{self.path} holds {', '.join(taken)}, but no checkpoint to continue from. "
                "Choose another --output_dir, or add --overwrite to replace them."
            )
        self.update_info(id=secrets.token_hex(6), launch=_launch_id())
        return self.info

    def _set_aside(self, cleanup: ExitStack) -> None:
        """The old run goes only when the new one begins, so a mistyped command costs nothing."""
        aside = self.path / ".replaced"

        def move(source: Path, destination: Path) -> None:
            for name in _OWN_NAMES if aside.exists() else ():
                delete(destination / name)
                if (source / name).exists():
                    (source / name).rename(destination / name)

        aside.mkdir(exist_ok=True)
        move(self.path, aside)
        cleanup.callback(delete, aside)
        cleanup.callback(move, aside, self.path)

    def _check_shared(self, world: World) -> None:
        probe = self.path / f".probe-{world.on_main(lambda: secrets.token_hex(6))}"
        world.on_main(probe.touch)
        seen = world.on_every_rank(lambda: _appears(probe))
        world.on_main(probe.unlink)
        if not all(seen):
            raise TrainerError(
                f"Rank {seen.index(False)} does not see rank 0's {self.path}. All nodes must share "
                "the output folder: give an --output_dir on a shared file system."
            )

    def clear_task_files(self) -> None:
        """Without a checkpoint, what a task left here is from an attempt that never got going."""
        delete(self.path / "task")

    def begin(self, config: TrainConfig, step: int) -> None:
        """Describe this launch, and forget the metrics of steps that will be taken again."""
        delete(self.path / ".replaced")
        with replacing(self.path / "config.yaml") as path:
            settings = stored_settings(config)
            # Left out, so that `-c config.yaml` starts a new run and does not touch this one.
            settings["output_dir"] = None
            path.write_text(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), "utf-8")
        self.update_info(command=sys.argv, versions=_versions(), git_commit=_git_commit())
        rows = self.read_metrics()
        if rows and step == 0:
            notify(
                "Notice: the earlier attempt in this folder saved no checkpoint. Starting again."
            )
        with replacing(self.path / "metrics.jsonl") as path:
            path.write_text(
                "".join(json.dumps(row) + "\n" for row in rows if 0 < step >= row["step"])
            )

    def read_metrics(self) -> list[dict[str, Any]]:
        rows = []
        path = self.path / "metrics.jsonl"
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError):  # a kill can tear the last line
                rows.append(json.loads(line))
        return rows

    def update_info(self, **fields: Any) -> None:
        self.info.update(fields)
        with replacing(self.path / "run.json") as path:
            path.write_text(json.dumps(self.info, indent=1))

    def write_export(self, export: Callable[[Path], None]) -> None:
        with replacing(self.path / "export") as folder:
            folder.mkdir()
            export(folder)
            if not any(folder.iterdir()):
                folder.rmdir()


def _make_folder(config: TrainConfig) -> Path:
    try:
        if config.output_dir:
            path = Path(config.output_dir).expanduser()
            path.mkdir(parents=True, exist_ok=True)
            return path
        for path in sorted(Path("runs").glob("*"), reverse=True) if is_restart() else ():
            if _read_info(path).get("launch") == _launch_id():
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


def _read_info(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        info = json.loads((folder / "run.json").read_bytes())
        if isinstance(info, dict) and "id" in info:
            return info
    return {}


def _launch_id() -> str | None:
    return os.environ.get("SLURM_JOB_ID") or os.environ.get("TORCHELASTIC_RUN_ID")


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
