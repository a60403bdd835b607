"""What a step, a save and a resume cost one rank of 2, 4 and 8, beside release 1.1.

These are counts, so they hold although the ranks share a few cores.
"""

import importlib
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tests.traffic import Collectives, bytes_received, sockets

from .checkpoint_ranks import SHAPE, import_library, unpack_release
from .decoder_job import decoder_job
from .processes import on_ranks, peak_memory_mb
from .report import Table

STEADY_STEP = 13
"""The audits of a launch's first steps are over by then."""
COLUMNS = ["Host messages", "Device collectives", "MB received", "Sockets", "Peak MB"]
Figures = dict[str, list[float]]


@contextmanager
def _counting(figures: Figures, name: str) -> Iterator[None]:
    before = bytes_received()
    peak_memory_mb()
    with Collectives() as mode:
        yield
    received = (bytes_received() - before) / 2**20
    counts = mode.counts["host"], mode.counts["device"]
    figures[name] = [*counts, received, len(sockets()), peak_memory_mb()]


def _launch(release: str | None, folder: str, ranks: int, settings: dict[str, Any]) -> Figures:
    """A first launch counts a step and its save. A second counts all up to its restored state."""
    library, figures, counted = import_library(release), Figures(), ExitStack()
    is_resume = Path(folder, "checkpoints").exists()
    saver = importlib.import_module(f"{library.__name__}.checkpoint.checkpointer").Checkpointer
    stream = importlib.import_module(f"{library.__name__}.metrics.window").MetricWindow
    save, begin_step = saver.save, stream.begin_step
    steps: list[None] = []

    def counted_save(*args: Any, **kwargs: Any) -> None:
        with _counting(figures, "save"):
            save(*args, **kwargs)

    def counted_step(*args: Any, **kwargs: Any) -> None:
        # A callback would mark the steps more simply, but it sends a message of its own.
        counted.close()
        steps.append(None)
        if len(steps) == STEADY_STEP:
            counted.enter_context(_counting(figures, "step"))
        begin_step(*args, **kwargs)

    saver.save, stream.begin_step = counted_save, counted_step
    settings |= {"global_batch_size": ranks, "micro_batch_size": 1, "log_every": 100}
    settings |= {"output_dir": folder, "max_steps": 99, "background_save": False}
    settings["stop_at_step"] = STEADY_STEP + 2 + is_resume
    job = decoder_job("FSDP", SHAPE, 800, [], library=library, **settings)
    if is_resume:
        counted.enter_context(_counting(figures, "resume"))
    job.fit()
    return {"resume": figures["resume"]} if is_resume else figures


def _most_of_any_rank(release: str | None, ranks: int) -> Figures:
    found: list[Figures] = []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            found += on_ranks(ranks, 1, _launch, release, f"{folder}/usual", ranks, {})
        hashed = on_ranks(ranks, 1, _launch, release, f"{folder}/d", ranks, {"deterministic": True})
    found += [{"save with --deterministic": each["save"]} for each in hashed]
    names = dict.fromkeys(name for each in found for name in each)
    return {
        name: list(map(max, zip(*(each[name] for each in found if name in each), strict=True)))
        for name in names
    }


def measure(data: Path, rounds: int) -> list[Table]:
    rows = [["Work", "Ranks", *COLUMNS]]
    with tempfile.TemporaryDirectory() as folder:
        release = unpack_release(Path(folder))
        for ranks in (2, 4, 8):
            now, before = _most_of_any_rank(None, ranks), _most_of_any_rank(release, ranks)
            for name in now:
                pairs = zip(now[name], before[name], strict=True)
                rows.append([name, str(ranks), *(f"{new:.0f} ({old:.0f})" for new, old in pairs)])
    rows[1:] = sorted(rows[1:], key=lambda row: row[0])
    return [{"title": "One rank of many, under FSDP (release 1.1 in brackets)", "rows": rows}]
