"""An IterableDataset keeps the same promises as an indexed one."""

import random

import pytest
from torch.utils.data import IterableDataset

from harness import difference, series
from toy import FOUR, Toy, fit, plain_loop


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class NoisyStream(Stream):
    position = start = epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        start, self.start = self.start, 0
        for self.position in range(start + 1, len(self.samples) + 1):  # noqa: B020
            print(f"read {self.position}")
            yield {**self.samples[self.position - 1], "noise": random.random() + self.epoch}


class StatefulStream(NoisyStream):
    def state_dict(self):
        return {"position": self.position, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.start, self.epoch = state["position"], state["epoch"]


class Streams(Toy):
    stream_class = Stream

    def build_dataset(self, split):
        samples = super().build_dataset(split)
        return self.stream_class(samples) if split == "train" else Stream(samples)


class Replays(Streams):
    stream_class = NoisyStream


class Seeks(Streams):
    stream_class = StatefulStream


@pytest.mark.parametrize(("backend", "ranks"), [*FOUR, ("ddp", 3)])
def test_a_stream_equals_a_plain_loop(backend, ranks):
    fit(backend, ranks, "run", Streams, max_epochs=2, num_workers=2 * (backend == "ddp")).ok()
    assert difference("run", plain_loop()[0]) < 1e-5
    fit("cpu", 1, "indexed", sampler="sequential", max_epochs=2).ok()
    assert series("run", "eval/loss") == pytest.approx(series("indexed", "eval/loss"), abs=1e-5)


@pytest.mark.parametrize("task", [Replays, Seeks])
@pytest.mark.parametrize("stop", [2, 4])
def test_a_stream_resumes_exactly(task, stop):
    settings = dict(max_steps=7, num_workers=1)
    fit("ddp", 2, "whole", task, **settings).ok()
    fit("ddp", 2, "parts", task, stop_at_step=stop, **settings).ok()
    output = fit("ddp", 2, "parts", task, **settings).ok().outputs[0]
    assert difference("whole", "parts") == 0
    first_read = next(line for line in output.splitlines() if line.startswith("read"))
    assert first_read == ("read 17" if (task, stop) == (Seeks, 2) else "read 1")


def test_what_a_stream_cannot_do_is_refused():
    fit("ddp", 2, "a", Streams, samples=0).refused("empty")
    fit("cpu", 1, "b", Streams, scheduler="cosine").refused("--max_steps")
    fit("cpu", 1, "c", Streams, sampler="bucket").refused("its own order")
