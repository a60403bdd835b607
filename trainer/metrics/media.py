"""Pictures, tables and pages: each becomes a file in the run's folder, and goes to the loggers."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..data.predictions import written_to
from ..errors import TrainerError
from ..store.atomic import replacing
from .loggers import RunFolder

FOLDER = "logged"
Step = int | str
"""Outside training, the mode stands in for the step."""


class Item(NamedTuple):
    method: str
    """Of a logger."""
    name: str
    value: Any
    step: Step


class Media:
    """Only rank 0 writes. What is logged before the loggers start waits for them."""

    def __init__(self) -> None:
        self._is_muted = False
        self._send: Callable[[Item], None] | None = None
        self._unsent: list[Item] = []

    def log(self, write: Callable[..., Item], folder: RunFolder, *args: Any) -> None:
        if self._is_muted:
            return
        if folder.info and not folder.info.get(FOLDER):
            _refuse_others_files(folder.path / FOLDER)
            folder.update_info(**{FOLDER: True})  # so that --overwrite knows it for the run's
        item = write(folder.path, *args)
        self._unsent += [item] if folder.info else []  # only a training has loggers
        self.send_to(self._send)

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Around a trial, which must log nothing."""
        self._is_muted = True
        try:
            yield
        finally:
            self._is_muted = False

    def send_to(self, send: Callable[[Item], None] | None) -> None:
        self._send = send
        while send and self._unsent:
            send(self._unsent.pop(0))


def write_image(folder: Path, name: str, step: Step, image: Any) -> Item:
    save = _saver(image)
    with replacing(path := _place(folder, name, step, "png")) as unfinished:
        save(unfinished, format="png")
    return Item("log_image", name, path, step)


def write_table(folder: Path, name: str, step: Step, table: Any) -> Item:
    columns = _columns(table)
    list(written_to(_place(folder, name, step, "csv"), [columns]))
    return Item("log_table", name, columns, step)


def write_text(folder: Path, name: str, step: Step, text: str) -> Item:
    if not isinstance(text, str):
        raise TrainerError(f"log_text takes a string, not {type(text).__name__}.")
    with replacing(_place(folder, name, step, "txt")) as unfinished:
        unfinished.write_text(text, "utf-8", "backslashreplace")
    return Item("log_text", name, text, step)


def write_html(folder: Path, name: str, step: Step, page: str) -> Item:
    if not isinstance(page, str):
        raise TrainerError(f"log_html takes a string, not {type(page).__name__}.")
    with replacing(_place(folder, name, step, "html")) as unfinished:
        unfinished.write_text(page, "utf-8", "xmlcharrefreplace")
    return Item("log_html", name, page, step)


def write_histograms(folder: Path, name: str, step: Step, named: Mapping[str, Any]) -> Item:
    found = {k: v if isinstance(v, tuple) else histogram_of(v) for k, v in named.items()}
    rows = [
        {"name": key, "from": low, "to": high, "count": count}
        for key, (counts, edges) in found.items()
        for count, low, high in zip(counts, edges[:-1], edges[1:], strict=True)
    ]
    write_table(folder, name, step, rows)
    return Item("log_histograms", name, found, step)


def histogram_of(values: Any, bins: int = 32) -> tuple[np.ndarray, np.ndarray]:
    """The counts and edges of the finite ones. Of complex ones, their sizes."""
    values = torch.as_tensor(values).detach().to_dense()
    values = (values.abs() if values.is_complex() else values).float().cpu().numpy()
    return np.histogram(values[np.isfinite(values)].astype(np.float64), bins)


def forget_after(folder: RunFolder, step: int) -> None:
    """A resumed run takes the later steps again."""
    if not folder.info.get(FOLDER):
        return
    for path in (folder.path / FOLDER).rglob("step-*"):
        if (found := re.fullmatch(r"step-(\d+)\.(png|csv|txt|html)", path.name)) and int(
            found[1]
        ) > step:
            path.unlink()


def _refuse_others_files(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        if not re.fullmatch(r"(step-\d+|eval|predict)\.(png|csv|txt|html)", path.name):
            raise TrainerError(f"The run logs into {folder}, but {path} is not its own. Move it.")


def _place(folder: Path, name: str, step: Step, suffix: str) -> Path:
    parts = name.split("/") if isinstance(name, str) else [""]
    if any(not part.strip(".") or not part.isprintable() or len(part) > 60 for part in parts):
        raise TrainerError(f"Cannot log under the name {name!r:.80}. Use one such as eval/samples.")
    (parent := folder.joinpath(FOLDER, *parts)).mkdir(parents=True, exist_ok=True)
    return parent / (f"{step}.{suffix}" if isinstance(step, str) else f"step-{step:08d}.{suffix}")


def _saver(image: Any) -> Callable[..., Any]:
    from PIL import Image

    if hasattr(image, "savefig"):
        return image.savefig
    if isinstance(image, Image.Image) and image.mode[0] in "IF":  # more than 8 bits
        image = np.asarray(image, np.float64)
    if isinstance(image, Image.Image):
        return (image if image.mode in ("L", "RGB", "RGBA") else image.convert("RGB")).save
    return Image.fromarray(_pixels(image)).save


def _pixels(image: Any) -> np.ndarray:
    if isinstance(image, np.ndarray):
        image = torch.from_numpy(image.copy())
    if not isinstance(image, torch.Tensor) or not 2 <= image.ndim <= 4 or not image.numel():
        raise _bad_image(image)
    batch = image.detach().cpu()[(None,) * (4 - image.ndim)]
    if batch.shape[1] in (1, 3, 4):
        batch = batch.permute(0, 2, 3, 1)
    elif batch.shape[3] not in (1, 3, 4):
        raise _bad_image(image)
    if batch.dtype != torch.uint8:
        batch = batch.double().nan_to_num(0, 1, 0)
        if batch.min() < 0 or batch.max() > 1:
            batch = (batch - batch.min()) / (batch.max() - batch.min()).clamp(min=1e-12)
        batch = (255 * batch).round().byte()
    across = int(np.ceil(np.sqrt(len(batch))))
    blanks = batch.new_zeros(-len(batch) % across, *batch.shape[1:])
    rows = [torch.cat(tuple(row), 1) for row in torch.cat([batch, blanks]).split(across)]
    return torch.cat(rows).squeeze(2).numpy()


def _bad_image(image: Any) -> TrainerError:
    found = f"shape {tuple(image.shape)}" if hasattr(image, "shape") else type(image).__name__
    return TrainerError(
        "log_image takes a PIL image, a matplotlib figure, or an array of H x W, C x H x W or "
        f"N x C x H x W with 1, 3 or 4 channels, not one of {found}."
    )


def _columns(table: Any) -> dict[str, list[Any]]:
    if isinstance(table, list | tuple) and all(isinstance(row, Mapping) for row in table):
        names = dict.fromkeys(name for row in table for name in row)
        table = {name: [row.get(name) for row in table] for name in names}
    if hasattr(table, "reset_index") and (any(table.index.names) or table.index.dtype.kind != "i"):
        table = table.reset_index()  # its rows' labels
    try:
        columns = {str(name): _as_list(column) for name, column in table.items()}
    except (AttributeError, TypeError):
        raise TrainerError(
            "log_table takes a dict of columns, a list of dicts or a DataFrame."
        ) from None
    if len(lengths := {len(column) for column in columns.values()}) > 1:
        raise TrainerError(f"log_table needs columns of one length, not of {sorted(lengths)}.")
    return columns


def _as_list(column: Any) -> list[Any]:
    if isinstance(column, str):
        raise TypeError
    cells = column.tolist() if hasattr(column, "tolist") else column
    return [cell.tolist() if hasattr(cell, "tolist") else cell for cell in cells]
