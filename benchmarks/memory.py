"""Peak memory per rank, above what the process holds before it builds a model."""

import tempfile
from pathlib import Path
from typing import Any

from networks.decoder import Decoder
from trainer import Callback, empty_parameters

from .decoder_job import LARGE, decoder_job
from .processes import can_run, cores_for, on_ranks, peak_memory_mb
from .report import Table

# Bytes per parameter that each rank holds whole, and that the ranks share: weights 4, gradients 4,
# AdamW 8.
ARITHMETIC = {
    "DDP": (16, 0),
    "FSDP": (0, 16),
    "ZeRO-0": (16, 0),
    "ZeRO-1": (8, 8),
    "ZeRO-2": (4, 12),
    "ZeRO-3": (0, 16),
}


class _Phases(Callback):
    def __init__(self) -> None:
        self.peaks: dict[str, float] = {}

    def on_start(self, trainer: Any) -> None:
        self.peaks["start"] = peak_memory_mb()

    def on_step_end(self, trainer: Any, updated: bool) -> None:
        self.peaks["step"] = max(self.peaks.get("step", 0), peak_memory_mb())


def peaks_of_step(backend: str, ranks: int, step: int, own: dict[str, Any]) -> dict[str, float]:
    if "ZeRO" in backend:
        import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401  # or the import would count
    phases = _Phases()
    settings: dict[str, Any] = {"global_batch_size": 2 * ranks, **own}
    job = decoder_job(
        backend, LARGE, 100, [phases], output_dir="run", stop_at_step=step, keep_last=1, **settings
    )
    peak_memory_mb()
    before = peak_memory_mb()
    job.fit()
    return {
        name: peak - before for name, peak in {**phases.peaks, "save": peak_memory_mb()}.items()
    }


def _long_run() -> list[float]:
    peaks = []

    class Samples(Callback):
        def on_step_end(self, trainer: Any, updated: bool) -> None:
            if trainer.step % 10_000 == 0:
                peaks.append(peak_memory_mb())

    shape = {"vocabulary": 8, "context": 2, "width": 16, "layers": 0, "heads": 1}
    decoder_job("DDP", shape, 4000, [Samples()], global_batch_size=4, max_steps=100_000).fit()
    return peaks


def measure(data: Path, rounds: int) -> list[Table]:
    with empty_parameters():
        parameters = sum(parameter.numel() for parameter in Decoder(**LARGE).parameters())
    rows: list[list[Any]] = [
        ["", "ranks", "calculated", "step", "step, recomputing", "saving", "loading"]
    ]
    for backend, (whole, shared) in ARITHMETIC.items():
        for ranks in filter(can_run, (1, 2, 4)):
            # Later launches resume, so their one step has the optimizer's state to hold.
            with tempfile.TemporaryDirectory() as scratch:
                _, plain, recomputing = (
                    on_ranks(
                        ranks,
                        cores_for(ranks),
                        peaks_of_step,
                        backend,
                        ranks,
                        step,
                        {"activation_checkpointing": step == 3},
                        folder=Path(scratch),
                    )
                    for step in (1, 2, 3)
                )
            phases = ((plain, "step"), (recomputing, "step"), (plain, "save"), (plain, "start"))
            peaks = [max(rank[phase] for rank in results) for results, phase in phases]
            calculated = parameters * (whole + shared / ranks) / 2**20
            rows.append([backend, ranks, *(f"{value:.0f}" for value in (calculated, *peaks))])
            print(rows[-1], flush=True)
    peaks = on_ranks(1, 1, _long_run)[0]
    return [
        {"title": f"Peak MB per rank, {parameters:,} parameters", "rows": rows},
        {
            "title": "Peak MB in each 10,000 steps",
            "rows": [[f"{n}0,000" for n in range(1, 11)], [f"{peak:.0f}" for peak in peaks]],
        },
    ]
