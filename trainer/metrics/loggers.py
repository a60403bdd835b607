"""Where rows of metrics go, besides the console and metrics.jsonl. They run on rank 0."""

import html
import json
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from .curves import draw_curves
from .wandb_run import record_settings, start_run


class RunFolder(Protocol):
    """What a logger needs of the run's folder."""

    path: Path
    location: Any
    info: dict[str, Any]

    def read_metrics(self) -> Iterable[dict[str, Any]]: ...

    def update_info(self, **fields: Any) -> None: ...


class Logger:
    """Subclass this, override what you need, and return one from `build_loggers`."""

    def __init__(
        self, folder: Any = None, settings: dict[str, Any] | None = None, step: int = 0
    ) -> None:
        """Those that --loggers names are given the run's folder, its settings and its step."""
        self.folder: RunFolder = folder

    def log(self, row: dict[str, Any]) -> None:
        """`step`, `epoch` and the metrics."""

    def log_image(self, name: str, path: Path, step: int) -> None:
        """`path` is a PNG file."""

    def log_table(self, name: str, columns: dict[str, list[Any]], step: int) -> None:
        """The columns are of one length."""

    def log_text(self, name: str, text: str, step: int) -> None:
        """Plain text, not markup."""

    def log_html(self, name: str, page: str, step: int) -> None:
        """A whole page."""

    def log_histograms(self, name: str, histograms: dict[str, Any], step: int) -> None:
        """Each is a pair of counts and edges, as `numpy.histogram` gives."""

    def close(self, failed: bool) -> None:
        """When the launch ends."""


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
        self._drawn_at = time.monotonic()
        draw_curves({"": self.folder.read_metrics()}, self.folder.path / "curves.png")


class Wandb(Logger):
    """One wandb run for all of a run's launches, or the one that the caller has open."""

    def __init__(self, folder: RunFolder, settings: dict[str, Any], step: int) -> None:
        import wandb

        self.is_borrowed = wandb.run is not None
        self.run: Any = wandb.run or start_run(
            folder.path, folder.location, folder.info["id"], settings
        )
        described = {name: folder.info.get(name) for name in ("versions", "git_commit")}
        record_settings(self.run, {**settings, **described}, self.is_borrowed)
        self._names = {"step"}

    def log(self, row: dict[str, Any]) -> None:
        # wandb drops a row whose own step goes back, as it does after a crash. The axis is set name
        # by name, so that the caller's metrics keep theirs.
        for name in row.keys() - self._names:
            self.run.define_metric(name, step_metric="step")
            self._names.add(name)
        self.run.log(row)

    def log_image(self, name: str, path: Path, step: int) -> None:
        import wandb

        self.log({"step": step, name: wandb.Image(str(path))})

    def log_table(self, name: str, columns: dict[str, list[Any]], step: int) -> None:
        import wandb

        rows = [list(row) for row in zip(*columns.values(), strict=True)]
        table = wandb.Table(list(columns), rows, allow_mixed_types=True)
        self.log({"step": step, name: table})

    def log_text(self, name: str, text: str, step: int) -> None:
        import wandb

        self.log({"step": step, name: wandb.Html(_preformatted(text))})

    def log_html(self, name: str, page: str, step: int) -> None:
        import wandb

        self.log({"step": step, name: wandb.Html(page, inject=False)})

    def log_histograms(self, name: str, histograms: dict[str, Any], step: int) -> None:
        import wandb

        row = {f"{name}/{k}": wandb.Histogram(np_histogram=v) for k, v in histograms.items()}
        self.log({"step": step, **row})

    def close(self, failed: bool) -> None:
        if not self.is_borrowed:
            self.run.finish(exit_code=int(failed))


class TensorBoard(Logger):
    def __init__(self, folder: RunFolder, settings: dict[str, Any], step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(folder.path / "tensorboard", purge_step=step and step + 1)
        self.writer.add_text("config", f"```\n{json.dumps(settings, indent=1)}\n```", step)

    def log(self, row: dict[str, Any]) -> None:
        for name, value in row.items():
            if name != "step":
                self.writer.add_scalar(name, value, row["step"])

    def log_image(self, name: str, path: Path, step: int) -> None:
        from PIL import Image

        with Image.open(path) as image:
            self.writer.add_image(name, np.array(image.convert("RGB")), step, dataformats="HWC")

    def log_table(self, name: str, columns: dict[str, list[Any]], step: int) -> None:
        rows = [columns, *zip(*columns.values(), strict=True)]
        cells = ("".join(f"<td>{html.escape(str(cell))}</td>" for cell in row) for row in rows)
        self.writer.add_text(name, f"<table><tr>{'</tr><tr>'.join(cells)}</tr></table>", step)

    def log_text(self, name: str, text: str, step: int) -> None:
        self.writer.add_text(name, _preformatted(text), step)

    def log_histograms(self, name: str, histograms: dict[str, Any], step: int) -> None:
        for key, pair in histograms.items():
            counts, edges = map(np.asarray, pair)
            middles = (edges[:-1] + edges[1:]) / 2
            count, total, squares = (float(counts @ middles**power) for power in (0, 1, 2))
            self.writer.add_histogram_raw(
                f"{name}/{key}",
                edges[0],
                edges[-1],
                count,
                total,
                squares,
                edges[1:].tolist(),
                counts.tolist(),
                step,
            )

    def close(self, failed: bool) -> None:
        self.writer.close()


def _preformatted(text: str) -> str:
    return f"<pre>{html.escape(text)}</pre>"


LOGGERS: dict[str, type[Logger]] = {"curves": Curves, "wandb": Wandb, "tensorboard": TensorBoard}


@contextmanager
def without_curves() -> Iterator[None]:
    """No setting turns curves.png off, and drawing it takes longer than a small run's steps."""
    curves = LOGGERS.pop("curves", None)
    try:
        yield
    finally:
        if curves is not None:
            LOGGERS["curves"] = curves
