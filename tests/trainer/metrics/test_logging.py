import json
import os
import pty
import termios
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from harness import on_ranks, rows, series
from toy import FOUR, Net, Toy, call, collate, fit, make_samples, mean_loss, plain_loop
from trainer import Ratio
from trainer.metrics.loggers import LOGGERS, Curves, Logger
from trainer.metrics.thinning import ThinnedSeries


def wandb_records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    # A header of 7 bytes, then fragments with 7 each: a checksum, a length and a kind.
    data, at, pending = Path(path).read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def without_a_login(**settings):
    del os.environ["WANDB_MODE"]
    os.environ.pop("WANDB_API_KEY", None)
    os.environ.update(HOME=os.getcwd(), NETRC="absent", WANDB_BASE_URL="http://127.0.0.1:9")
    call("fit", "ddp", output_dir="run", loggers=["wandb", "tensorboard"], **settings)


def test_wandb_and_tensorboard_get_one_run_with_the_same_history():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert on_ranks(2, without_a_login, stop_at_step=2).ok().output.count("wandb sync") == 1
    on_ranks(2, without_a_login).ok()
    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert len(files) == 2 and len({file.name for file in files}) == 1
    records = [record for file in files for record in wandb_records(file)]
    history = [
        {
            item.key or item.nested_key[0]: json.loads(item.value_json)
            for item in record.history.item
        }
        for record in records
    ]
    logged = [(row["step"], row["train/loss"]) for row in history if "train/loss" in row]
    assert logged == [(row["step"], row["train/loss"]) for row in rows("run", "train/loss")]
    assert {"learning_rate", "versions", "git_commit"} <= {
        item.key for r in records for item in r.config.update
    }
    events = EventAccumulator("run/tensorboard").Reload().Scalars("train/loss")
    assert [event.value for event in events] == pytest.approx(series("run", "train/loss"))


@pytest.mark.quick
def test_a_thinned_curve_keeps_its_ends_and_spikes():
    curve, values = ThinnedSeries(), [1 / step for step in range(1, 20_001)]
    values[7777], values[12345] = 9, -9
    for step, value in enumerate(values):
        curve.add(step, value)
        if step == 999:
            assert curve.points() == list(enumerate(values[:1000]))
    points = curve.points()
    assert {(0, 1), (7777, 9), (12345, -9), (19999, values[-1])} <= set(points)
    assert points == sorted(points) and len(points) <= 2002


def peak_memory_of_drawing(count):
    history = ({"step": step, "train/loss": 1 / step} for step in range(1, count))
    tracemalloc.start()
    Curves(SimpleNamespace(path=Path(), read_metrics=lambda: history), {}, 0).close(failed=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@pytest.mark.slow
def test_drawing_takes_no_more_memory_for_a_longer_run():
    _, short, long = map(peak_memory_of_drawing, (10, 10_000, 100_000))
    assert long < 1.5 * short


class Broken(Logger):
    def log(self, row):
        raise ConnectionError("no network")


def with_a_broken_logger():
    LOGGERS["wandb"] = Broken
    call("fit", "cpu", output_dir="run", loggers=["wandb"])


@pytest.mark.quick
def test_a_logger_that_fails_warns_once_and_training_goes_on():
    assert on_ranks(1, with_a_broken_logger).ok().output.count("no network") == 1
    assert len(rows("run", "train/loss")) == 4


class LogsMore(Toy):
    def training_step(self, model, batch):
        ids = batch["id"]
        return {"loss": mean_loss(model, batch), "two": 2, "id": Ratio(ids.sum(), len(ids))}

    def flops_per_token(self, model):
        return 10


@pytest.mark.quick
def test_a_row_is_the_weighted_mean_over_ranks_and_steps():
    fit("ddp", 3, "run", LogsMore, sampler="sequential", log_every=3).ok()
    samples, losses = make_samples(26), plain_loop()[1]
    tokens = [sum(len(sample["y"]) for sample in samples[at : at + 8]) for at in (0, 8, 16)]
    first, last = rows("run", "train/loss")
    assert first["train/loss"] == pytest.approx(
        sum(map(float.__mul__, losses, map(float, tokens))) / sum(tokens)
    )
    assert (first["step"], first["epoch"], first["train/two"], first["train/id"]) == (3, 0, 2, 11.5)
    assert (last["step"], last["train/loss"]) == (4, pytest.approx(losses[3]))


def test_throughput_padding_and_a_profile():
    fit("cpu", 1, "run", LogsMore, augment=True, sampler="sequential", profile_steps=[2, 3]).ok()
    row, lengths = rows("run", "train/loss")[0], [len(s["x"]) for s in make_samples(8)]
    assert row["train/padding_share"] == pytest.approx(1 - sum(lengths) / (8 * max(lengths)))
    assert row["train/tokens_per_second"] == pytest.approx(
        row["train/samples_per_second"] * sum(lengths) / 8
    )
    assert row["train/flops_per_second"] == pytest.approx(10 * row["train/tokens_per_second"])
    assert 0 < row["train/data_wait_share"] < 1 and row["train/peak_memory_mb"] > 0
    events = json.loads(Path("run/profile/rank-0.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "Optimizer.step#SGD.step" for event in events) == 2


@pytest.mark.parametrize(("backend", "ranks"), [*FOUR, ("zero1", 3)])
def test_layer_norms_are_those_before_clipping(backend, ranks):
    settings = dict(
        sampler="sequential", max_steps=1, max_grad_norm=0.1, learning_rate=0, weight_decay=0.1
    )
    fit(backend, ranks, "run", log_layer_norms=True, **settings).ok()
    torch.manual_seed(0)
    model = Net()
    mean_loss(model, collate(make_samples(8))).backward()
    (row,) = rows("run", "train/loss")
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            assert row[f"grad_norm/{name}"] == pytest.approx(parameter.grad.norm().item(), rel=1e-4)
            assert row[f"weight_norm/{name}"] == pytest.approx(parameter.norm().item(), rel=1e-4)


def run_on_a_terminal():
    reader, writer = pty.openpty()
    termios.tcsetwinsize(writer, (24, 120))
    os.dup2(writer, 2)
    call("fit", "cpu", output_dir="run")
    return os.read(reader, 10_000).decode()


def test_a_terminal_gets_a_bar_and_a_file_gets_lines():
    assert "4/4 [" in on_ranks(1, run_on_a_terminal).ok().results[0]
    output = fit("ddp", 2, "lines").ok().outputs[0]
    assert "\r" not in output and "step 4/4  epoch 0  train/loss" in output
    assert (
        "8 samples, in micro-batches of 4: 1 on each of 2" in output
        and "450 (394 trained)" in output
    )
