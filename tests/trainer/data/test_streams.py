"""An IterableDataset keeps the same promises as an indexed one."""

import itertools
import random
import shutil

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

import trainer
from harness import difference, series
from tiny import Tiny, launch
from toy import FOUR, Toy, fit, plain_loop
from trainer.data.streams import EpochReader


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
    reads = [int(line[5:]) for line in output.splitlines() if line.startswith("read ")]
    # A state is from the last sample before the batch that audits it.
    jumps = {now for before, now in itertools.pairwise(reads) if now not in (1, before + 1)}
    assert jumps == ({{2: 16, 4: 24}[stop]} if task is Seeks else set())


def test_what_a_stream_cannot_do_is_refused():
    fit("ddp", 2, "a", Streams, samples=0).refused("empty")
    fit("cpu", 1, "b", Streams, scheduler="cosine").refused("--max_steps")
    fit("cpu", 1, "c", Streams, sampler="bucket").refused("its own order")


class Numbers(IterableDataset):
    """0 to 39, in the order that `order` gives. Its state is only how far it has come."""

    at = epoch = 0

    def order(self):
        return range(40)

    def __iter__(self):
        order = list(self.order())
        while self.at < len(order):
            self.at += 1
            yield self.sample(order[self.at - 1])
        self.at = 0

    def sample(self, number):
        return {"id": number}

    def set_epoch(self, epoch):
        self.epoch = epoch

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class ShufflesWithTheGlobalGenerator(Numbers):
    def order(self):
        return torch.randperm(40).tolist()

    def sample(self, number):
        return {"id": number, "noise": random.random()}


class ShufflesWithItsOwnGenerator(Numbers):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def order(self):
        return self.generator.permutation(40).tolist()


class CountsItsEpochsAtTheirEnd(IterableDataset):
    passes = 0

    def __iter__(self):
        yield from ({"id": (n + 7 * self.passes) % 40} for n in range(40))
        self.passes += 1


class ForgetsItsBuffer(Numbers):
    def __init__(self):
        self.buffer = []

    def __iter__(self):
        for sample in super().__iter__():
            self.buffer.append(sample)
            if len(self.buffer) > 5:
                yield self.buffer.pop(random.randrange(5))
        while self.buffer:
            yield self.buffer.pop()


class AugmentsWithoutASeed(Numbers):
    def sample(self, number):
        return {"id": number, "noise": np.random.default_rng().random()}


def shuffled_by_datasets():
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"id": list(range(40))})
    return table.to_iterable_dataset(num_shards=4).shuffle(seed=3, buffer_size=8)


def ids_seen(make_stream, stops, callbacks=(), **settings):
    seen = []

    class Task(Tiny):
        def build_dataset(self, split):
            self.stream = make_stream() if split == "train" else self.stream
            return self.stream if split == "train" else None

        def build_callbacks(self):
            return list(callbacks)

        def training_step(self, model, batch):
            seen.extend(batch["id"].tolist())
            return model(batch["id"][:, None] / 40).square().mean()

    shutil.rmtree("run", ignore_errors=True)
    for stop in [*stops, None]:
        launch(task=Task, stop_at_step=stop, max_epochs=3, **settings)
    return seen


@pytest.mark.oldest
@pytest.mark.parametrize("size", [3, 8])
@pytest.mark.parametrize(
    "make_stream",
    [
        ShufflesWithTheGlobalGenerator,
        ShufflesWithItsOwnGenerator,
        CountsItsEpochsAtTheirEnd,
        ForgetsItsBuffer,
        AugmentsWithoutASeed,
        shuffled_by_datasets,
    ],
)
def test_a_stream_whose_state_is_incomplete_resumes_exactly(make_stream, size, capsys):
    in_an_epoch = -(-40 // size)
    stops = [1, 3, in_an_epoch - 1, in_an_epoch, in_an_epoch + 3, 2 * in_an_epoch]
    unbroken = ids_seen(make_stream, [], global_batch_size=size)
    assert sorted(unbroken) == sorted(3 * list(range(40)))
    assert ids_seen(make_stream, stops, global_batch_size=size) == unbroken
    has_whole_state = make_stream in (ShufflesWithTheGlobalGenerator, AugmentsWithoutASeed)
    output = capsys.readouterr().out
    # Whether a state of `datasets` is tried at all depends on that library's version.
    if make_stream not in (CountsItsEpochsAtTheirEnd, shuffled_by_datasets):
        assert ("did not come back" in output) != has_whole_state
    assert "Warning" not in output


class KeepsItsLoadedState(IterableDataset):
    """As a wrapper of a datasets stream does, if it does not pass set_epoch on."""

    start = at = 0

    def __iter__(self):
        for self.at in range(self.start + 1, 41):  # noqa: B020
            yield {"id": self.at - 1, "noise": np.random.default_rng().random()}

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


class HasASetInItsState(Numbers):
    def state_dict(self):
        return {"at": self.at, "seen": {1, 2}}


@pytest.mark.parametrize("make_stream", [KeepsItsLoadedState, HasASetInItsState])
@pytest.mark.parametrize("stop", [3, 5])
def test_a_state_that_is_of_no_use_is_passed_over(make_stream, stop):
    assert ids_seen(make_stream, [stop], global_batch_size=8) == 3 * list(range(40))


@pytest.mark.parametrize("stop", [5, 7])
@pytest.mark.parametrize("make_stream", [CountsItsEpochsAtTheirEnd, ShufflesWithItsOwnGenerator])
def test_a_checkpoint_without_a_summary_resumes_exactly(make_stream, stop, monkeypatch):
    unbroken = ids_seen(make_stream, [], global_batch_size=8)
    monkeypatch.setattr(EpochReader, "position", lambda self: None)
    assert ids_seen(make_stream, [stop], global_batch_size=8) == unbroken


class ShufflesWithoutASeed(Numbers):
    def order(self):
        return np.random.default_rng().permutation(40).tolist()


def test_a_stream_that_cannot_come_back_to_its_place_is_refused():
    with pytest.raises(trainer.TrainerError, match="seed its generator"):
        ids_seen(ShufflesWithoutASeed, [4])
    shifts = iter([0, 1])

    def changes_between_launches():
        stream, shift = Numbers(), next(shifts)
        stream.order = lambda: range(shift, 40 + shift)
        return stream

    with pytest.raises(trainer.TrainerError, match="data has changed"):
        ids_seen(changes_between_launches, [4])


class Curriculum(trainer.Callback):
    def on_start(self, trainer):
        trainer.stream.level = trainer.progress.epoch

    on_epoch_end = on_start


class HasLevels(Numbers):
    def sample(self, number):
        return {"id": number + 100 * self.level}


def test_a_stream_that_a_callback_steers_between_epochs_resumes(capsys):
    unbroken = ids_seen(HasLevels, [], [Curriculum()])
    assert ids_seen(HasLevels, [10, 14], [Curriculum()]) == unbroken and max(unbroken) == 239
    assert "Warning" not in capsys.readouterr().out
