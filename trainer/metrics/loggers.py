"""Where rows of metrics go, besides the console and metrics.jsonl. They run on rank 0."""

import json
import netrc
import os
import shlex
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlparse

from ..errors import notify
from ..storage import replacing


class RunFolder(Protocol):
    """What a logger needs of the run's folder."""

    path: Path
    info: dict[str, Any]

    def read_metrics(self) -> list[dict[str, Any]]: ...


class Logger:
    def __init__(self, folder: RunFolder, settings: dict[str, Any], step: int) -> None:
        self.folder = folder

    def log(self, row: dict[str, Any]) -> None:
        raise NotImplementedError

    def close(self, failed: bool) -> None:
        raise NotImplementedError


class Curves(Logger):
    """curves.png: the training loss and each evaluation metric."""

    SECONDS_BETWEEN_DRAWINGS = 300

    def __init__(self, folder: RunFolder, settings: dict[str, Any], step: int) -> None:
        super().__init__(folder, settings, step)
        self._drawn_at = time.monotonic()

    def log(self, row: dict[str, Any]) -> None:
        if time.monotonic() - self._drawn_at > self.SECONDS_BETWEEN_DRAWINGS:
            self._draw()

    def close(self, failed: bool) -> None:
        if not failed:  # a failing job must end promptly
            self._draw()

    def _draw(self) -> None:
        from matplotlib.figure import Figure

        self._drawn_at = time.monotonic()
        series: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for row in self.folder.read_metrics():
            for name, value in row.items():
                if value is not None and (
                    name in ("train/loss", "train/lr") or name.startswith("eval/")
                ):
                    series[name].append((row["step"], value))
        names = sorted(series, key=lambda name: (name == "train/lr", name != "train/loss"))[:12]
        if not names:
            return
        columns = 2 if len(names) == 4 else min(3, len(names))
        rows = -(-len(names) // columns)
        figure = Figure(figsize=(4 * columns, 2.8 * rows))
        figure.subplots_adjust(
            0.8 / (4 * columns), 0.5 / (2.8 * rows), 0.98, 1 - 0.12 / rows, 0.3, 0.45
        )
        for number, name in enumerate(names, 1):
            axes = figure.add_subplot(rows, columns, number, xlabel="step")
            axes.plot(
                *zip(*series[name], strict=True), marker="." if len(series[name]) < 40 else ""
            )
            axes.set_title(name, parse_math=False)
            axes.grid(alpha=0.3)
        with replacing(self.folder.path / "curves.png") as path:
            figure.savefig(path, format="png", dpi=100)


class Wandb(Logger):
    """One wandb run for all of a run's launches. It never asks for a login."""

    def __init__(self, folder: RunFolder, settings: dict[str, Any], step: int) -> None:
        import wandb

        mode: Any = os.environ.get("WANDB_MODE", "online")
        if mode == "online" and not _is_logged_in():
            mode = "offline"
        self.run = wandb.init(
            project=settings["wandb_project"] or os.environ.get("WANDB_PROJECT", "samestep"),
            name=os.environ.get("WANDB_NAME", folder.path.resolve().name),
            id=folder.info["id"],
            resume="allow" if mode == "online" else None,
            dir=folder.path,
            mode=mode,
            settings=wandb.Settings(silent=True, console="off"),
        )
        described = {name: folder.info.get(name) for name in ("versions", "git_commit")}
        self.run.config.update({**settings, **described}, allow_val_change=True)
        # wandb drops a row whose own step goes back, as it does after a crash.
        self.run.define_metric("*", step_metric="step")
        if mode == "offline":
            files = shlex.quote(str(folder.path / "wandb"))
            notify(f"wandb is offline. To upload: wandb login && wandb sync {files}/offline-run-*")
        elif self.run.url:
            notify(f"wandb: {self.run.url}")

    def log(self, row: dict[str, Any]) -> None:
        self.run.log(row)

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


def _is_logged_in() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    server = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    with suppress(OSError, netrc.NetrcParseError):
        return server in netrc.netrc(os.environ.get("NETRC")).hosts
    return False


class TensorBoard(Logger):
    def __init__(self, folder: RunFolder, settings: dict[str, Any], step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(folder.path / "tensorboard", purge_step=step and step + 1)
        self.writer.add_text("config", f"```\n{json.dumps(settings, indent=1)}\n```", step)

    def log(self, row: dict[str, Any]) -> None:
        for name, value in row.items():
            if name != "step":
                self.writer.add_scalar(name, value, row["step"])

    def close(self, failed: bool) -> None:
        self.writer.close()


LOGGERS: dict[str, type[Logger]] = {"curves": Curves, "wandb": Wandb, "tensorboard": TensorBoard}
