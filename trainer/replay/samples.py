"""The loss and the gradient's norm of each sample of one step, at the weights before that step."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..audits.no_trace import keeping_attributes, reading_without_trace
from ..callbacks import Callback
from ..data.batching import Fetcher, GlobalBatch, LoadedBatch, load
from ..data.sharded.readers import name_of
from ..data.sharded.records import Record
from ..engines.base import Engine
from ..losses.denominators import Denominators, Estimates
from ..metrics.window import MetricWindow
from ..model.shards import Shard
from ..model.sync_batch_norm import batch_norms_of
from ..redaction import hide_secrets
from ..step import ModelFunction, Step

Trainer = Any
Sample = dict[str, Any]


class SampleScores(Callback):
    """Just before the step is taken, `train_batch` runs on each of its samples alone."""

    def __init__(self, step: int) -> None:
        self._step = step
        self.samples: list[Sample] = []
        self.remarks: dict[str, None] = {}

    def on_start(self, trainer: Trainer) -> None:
        self.on_step_end(trainer, updated=False)
        trainer.train_batch = partial(self._score_and_train, trainer, trainer.train_batch)

    def on_step_end(self, trainer: Trainer, updated: bool) -> None:
        self._batches_before = trainer.progress.batches_in_epoch

    def _score_and_train(
        self, trainer: Trainer, train_batch: Callable[[Step], None], step: Step
    ) -> None:
        if trainer.step == self._step:
            engine = step._tools.engine
            with engine.outside_users_code(), self._as_a_trial(trainer):
                with engine.in_shards():
                    weights = {s: s.weight().to("cpu", copy=True) for s in engine.shards.values()}
                self.samples = []
                for place, samples in self._read(trainer, step._batch):
                    self.samples.append(place | self._score(trainer, train_batch, step, samples))
                    _put_back(weights, engine)
            step._tools.buffers.remember()
        train_batch(step)

    @contextmanager
    def _as_a_trial(self, trainer: Trainer) -> Iterator[None]:
        batch_norms = batch_norms_of(trainer.model).values()
        for module in batch_norms:
            module.training = False
            self.remarks["BatchNorm used its running statistics for the single samples."] = None
        with keeping_attributes([trainer]), reading_without_trace(trainer.training_data.dataset):
            yield
        for module in batch_norms:
            module.training = True

    def _read(self, trainer: Trainer, batch: LoadedBatch) -> Iterator[tuple[Sample, Any]]:
        """Each sample's place, and what the collator needs for a batch of that sample alone."""
        whole, fetcher = batch.global_batch, batch.fetcher
        position = self._batches_before * trainer.config.global_batch_size
        for number, items in enumerate(_on_every_rank(batch)):
            # With the micro-batch's own seed, each sample is augmented as it was in the step.
            samples = fetcher.read_seeded(whole.step, whole.epoch, number, items)
            is_collated = not (isinstance(samples, list) and len(samples) == len(items))
            for row, item in enumerate(items):
                place = {"index": position if fetcher.is_stream else item}
                if isinstance(item, Record):
                    shard = trainer.training_data.dataset.shards[item.shard]
                    place = {"index": item.number, "shard": hide_secrets(name_of(shard))}
                yield place, fetcher.read(whole.epoch, [item]) if is_collated else [samples[row]]
                position += 1

    def _score(
        self, trainer: Trainer, train_batch: Callable[[Step], None], step: Step, samples: Any
    ) -> Sample:
        whole, world = step._batch.global_batch, trainer.world
        fetcher = Fetcher(
            _OneSample(samples), step._batch.fetcher.collate, trainer.config.seed, "replay"
        )
        alone = GlobalBatch(whole.step, whole.epoch, [[0]], micro_batch_size=whole.micro_batch_size)
        text = trainer.sample_text(fetcher.fetch(whole.step, whole.epoch, 0, [0]))
        scores: Sample = {"loss": None, "grad_norm": None, "text": text or _strings_in(samples)}

        ((_, loaded),) = load([alone], fetcher, world, workers=0)
        batch = LoadedBatch(alone, loaded, fetcher, world, step._batch.loss_weight)
        step_class: Any = type("MeasuringStep", (_Measures, type(step)), {})
        trial = step_class(replace(step._tools, window=MetricWindow(world)), batch)
        trial.measured = []
        try:
            trial.run(train_batch)
        except _CouplesSamples:
            self.remarks["the loss is one of the whole batch, so no sample has its own."] = None
            trial.measured = []
        step._tools.engine.discard_trial()
        step._tools.buffers.restore()
        if trial.measured:
            losses, norms = zip(*trial.measured, strict=True)
            scores |= {"loss": sum(losses), "grad_norm": math.hypot(*norms)}
        return scores


def _put_back(weights: dict[Shard, torch.Tensor], engine: Engine) -> None:
    """A step may write to the weights by itself, as it does to a teacher that is an average."""
    with engine.in_shards():
        for shard, weight in weights.items():
            shard.weight().copy_(weight)
            if (twin := shard.model_copy()) is not None:
                twin.copy_(weight)


class _CouplesSamples(Exception):
    pass


class _Measures(Step):
    """Where a step would update the weights, this one notes the loss and the gradient's norm."""

    measured: list[tuple[float, float]]

    def backward_joint(
        self, encode: ModelFunction, loss_fn: ModelFunction, optimizer: str | None = None
    ) -> None:
        raise _CouplesSamples

    def _denominators(self) -> Denominators | None:
        """They tell a sample without targets from one whose loss is NaN."""
        if self._batch.loss_weight is not None:
            return None
        count = len(self._batch.global_batch.micro_batches)
        return Denominators(Estimates(is_fp16=False), 0, count, self._batch.size, self._batch.world)

    def _ask_callbacks(self, name: str) -> str | None:
        return None

    def _apply(self, name: str, losses: list[torch.Tensor]) -> str | None:
        with self._tools.engine.in_shards():
            norm = self._tools.window.read_with(self._tools.updaters[name].measure(losses)[2])
        total, weight = self._tools.window.step_loss_sums(name)
        if weight:
            self.measured.append((float(total / weight), norm))
        return "it is only measured"


class _OneSample:
    def __init__(self, samples: Any) -> None:
        self._samples = samples

    def __getitems__(self, indices: list[int]) -> Any:
        return copy.deepcopy(self._samples)  # A collator may change what it is given.


def _on_every_rank(batch: LoadedBatch) -> list[list[Any]]:
    """Of a ShardedStream's micro-batches, a rank has only its own."""
    parts = list(batch.global_batch.micro_batches)
    if batch.global_batch.held_by_all is None:
        return parts
    own = {n: [r.for_another_rank() for r in part] for n, part in enumerate(parts) if all(part)}
    for share in batch.world.all_gather(own):
        for number, records in share.items():
            parts[number] = records
    return parts


def _strings_in(samples: Any) -> str | None:
    sample = samples[0] if isinstance(samples, list) else None
    if isinstance(sample, Mapping):
        sample = list(sample.values())
    fields = sample if isinstance(sample, tuple | list) else [sample]
    return "\n".join(field for field in fields if isinstance(field, str)) or None
