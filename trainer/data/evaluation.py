"""One pass over a dataset, in which every sample is returned once and in order."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from ..config import TrainConfig
from ..distributed.world import World
from ..errors import TrainerError
from .batching import Collator, Fetcher, GlobalBatch, load, split_batch, to_device
from .outputs import Outputs, check_rows, detached, in_order
from .seeding import seed_generators
from .source import Source
from .sources import lengths_of, source_of_stream

MOST_CLASSES = 1000


class EvalBatches:
    """Iterates this rank's batches, and remembers which rows of the dataset each one holds.

    The batches themselves are the same on any number of ranks, so the results are too.
    """

    def __init__(
        self,
        dataset: Any,
        collate: Collator,
        config: TrainConfig,
        world: World,
        split: str,
        place_batch: Callable[[Any], Any],
        before_batch: Callable[[], None],
        after_batch: Callable[[], None],
        around_padding: Callable[[], AbstractContextManager],
        batch_size: int,
        most_batches: int | None,
    ) -> None:
        self.dataset, self.config, self.world, self.split = dataset, config, world, split
        self.before_batch, self.after_batch = before_batch, after_batch
        self.place_batch, self.around_padding = place_batch, around_padding
        self.checking: Callable[[Iterator[GlobalBatch]], Iterator[GlobalBatch]] = iter
        """An audit may set this, to see all ranks' batches before they are loaded."""
        self.fetcher = Fetcher(dataset, collate, config.seed, split)
        self.batch_size, self.most_batches = batch_size, most_batches
        self._source: Source | None = None
        if self.fetcher.is_stream:
            self._source = source_of_stream(dataset, batch_size, config, world, is_training=False)
        self.rows: list[list[int] | None] = []
        """For each batch handed out, its rows, or None for padding."""
        self.is_finished = False
        self.has_padding = False
        """Whether any rank has been handed a batch only to keep it in step with the others."""

    def _samples(self) -> Iterator[list[Any]]:
        limit = self.most_batches
        if self._source:
            batches = self._source.batches(0, 0, None)
            return (batch for batch, _, _ in itertools.islice(batches, limit))
        count = min(len(self.dataset), limit * self.batch_size if limit else len(self.dataset))
        # Predictions are written as they come, so only an evaluation is sorted by length.
        lengths = lengths_of(self.dataset) if self.split == "eval" else None
        return iter(
            split_batch(
                list(range(count)), self.batch_size, lengths, self.config.micro_batch_tokens
            )
        )

    def _rounds(self) -> Iterator[GlobalBatch]:
        samples = self._samples()
        for number in itertools.count():
            one_per_rank = list(itertools.islice(samples, self.world.data_size))
            if not one_per_rank:
                return
            batch = GlobalBatch(0, 0, one_per_rank, first_index=number * self.world.data_size)
            if self._source:
                self._source.deliver(batch)
            yield batch

    def __len__(self) -> int:
        if self.fetcher.is_stream:
            raise TypeError("The number of batches in a stream is not known.")
        return sum(1 for _ in self._rounds())

    def __iter__(self) -> Iterator[Any]:
        self.rows, self.is_finished = [], False
        world, rounds = self.world, self.checking(self._rounds())
        for group, batches in load(rounds, self.fetcher, world, self.config.num_workers):
            self.before_batch()
            number = group.first_index + world.data_rank
            self.has_padding |= len(group.micro_batches) < world.data_size
            if number in batches:
                batch, rows = batches[number], group.micro_batches[world.data_rank]
                if self.fetcher.is_stream:
                    rows = [number * self.batch_size + row for row in range(len(rows))]
                self.rows.append(rows)
            else:
                batch = self.fetcher.fetch(0, 0, number, group.micro_batches[-1])
                self.rows.append(None)
            seed_generators(self.config.seed, self.split, "step", number, device=world.device)
            with nullcontext() if number in batches else self.around_padding():
                yield self.place_batch(batch)
            self.after_batch()
        self.is_finished = True
        if not self.rows:
            raise TrainerError(f"The {self.split} dataset is empty: its stream yielded nothing.")

    def is_at_padding(self) -> bool:
        return self.rows[-1:] == [None]

    def gather(self, outputs: Iterable[Mapping[str, Any]], on_cpu: bool) -> Outputs:
        device = torch.device("cpu") if on_cpu else self.world.device
        # Copied at once, so that a slice does not keep a whole batch of logits alive.
        kept = [detached(output, device) for output in outputs]
        if len(kept) != len(self.rows) or not self.is_finished:
            raise TrainerError(
                f"self.gather takes exactly one output for each batch, but got {len(kept)} "
                f"after {len(self.rows)} batches. To evaluate fewer, set --max_eval_batches."
            )
        # Each rank has drawn for other batches, and a metric may draw next.
        seed_generators(self.config.seed, self.split, "metrics", device=self.world.device)
        return to_device(self._merge(list(zip(self.rows, kept, strict=True))), device)

    def gather_latest(self, output: Mapping[str, Any]) -> Outputs:
        """All ranks' outputs for the batch that each has just been handed."""
        self.after_batch()
        return self._merge([(self.rows[-1], detached(output, torch.device("cpu")))])

    def _merge(self, own: list[tuple[list[int] | None, Outputs]]) -> Outputs:
        real = [(rows, output) for rows, output in own if rows is not None]
        for rows, output in real:
            check_rows(output, len(rows))
        shares = self.world.all_gather(to_device(real, torch.device("cpu")))
        # Ranks that split one model return the same batches.
        batches = {rows[0]: (rows, output) for share in shares for rows, output in share}.values()
        places = np.concatenate([rows for rows, _ in batches])
        return in_order([output for _, output in batches], places)


def mean_of_each(outputs: Outputs) -> dict[str, float]:
    means = {}
    for name, value in outputs.items():
        try:
            if not isinstance(value, torch.Tensor):
                rows = [torch.as_tensor(row, dtype=torch.float64).flatten() for row in value]
                value = torch.cat(rows)
        except (TypeError, ValueError, RuntimeError):
            raise TrainerError(
                f'The output "{name}" is not numeric, so it has no mean. Override compute_metrics.'
            ) from None
        means[name] = value.double().mean().item()
    return means


def as_metrics(result: Any, prefix: str) -> dict[str, float]:
    """A value for each class, say, becomes `name/0`, `name/1` and so on."""
    metrics: dict[str, float] = {}
    try:
        for name, value in result.items():
            name = prefix + name.removeprefix("eval/")
            values = value.tolist() if hasattr(value, "tolist") else value
            if isinstance(values, list) and 1 < len(values) <= MOST_CLASSES:
                metrics |= {f"{name}/{number}": float(each) for number, each in enumerate(values)}
            else:
                metrics[name] = float(value)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise TrainerError(
            "eval_loop and compute_metrics must return a dict of numbers, or of vectors of at most "
            f"{MOST_CLASSES:,}, not {result!r:.200}"
        ) from None
    return metrics
