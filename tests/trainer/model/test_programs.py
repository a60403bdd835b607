"""Ordinary PyTorch programs train as in a plain loop, across a stop, or are refused by name."""

import tempfile
import warnings
from functools import cache
from pathlib import Path

import pytest

from handwritten_programs import PROGRAMS
from harness import Job, with_marks
from programs.compare import BACKENDS, Program, in_a_plain_loop, judge
from trainer.metrics.loggers import LOGGERS


def judge_all(backend, folder):
    LOGGERS.pop("curves")
    warnings.simplefilter("ignore")
    # Batches of 7 in micro-batches of 3 leave ranks with two passes, with padding and with none.
    return {
        name: judge(make, backend, Path(folder, name), in_a_plain_loop(make()), micro_batch_size=3)
        for name, make in PROGRAMS.items()
    }


@cache
def verdicts(backend):
    """One launch for all the programs."""
    with tempfile.TemporaryDirectory() as folder:
        return Job(1 if backend == "cpu" else 2, judge_all, backend, folder).wait(300).ok().results


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize(
    "backend",
    with_marks(
        BACKENDS,
        oldest=["cpu", "ddp", "fsdp", "zero3"],
        slow=["zero2", "zero3"],
        sweep=["zero0", "zero1"],
    ),
)
def test_is_right_or_refused(backend, name):
    program = PROGRAMS[name]
    for on_one_rank in verdicts(backend):
        kind, detail = on_one_rank[name]
        if "safetensors>=0.7" in detail:
            pytest.skip("complex tensors need a newer safetensors")
        if backend in getattr(program, "refused_by", ()):
            assert kind == "refused" and program.words in detail, detail
        else:
            assert kind == "right", detail


@pytest.mark.quick
def test_the_comparison_sees_a_small_difference():
    expected = in_a_plain_loop(Program())
    expected.weights["last.bias"] += 1e-4
    assert judge(Program, "cpu", Path("run"), expected).kind == "wrong"
