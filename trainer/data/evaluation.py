"""One pass over a dataset, in which every sample is returned once and in order."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ..config import TrainConfig
from ..distributed.world import World
from ..errors import TrainerError
from .batching import Collator, Fetcher, GlobalBatch, load, split_batch, to_device
from .seeding import seed_generators
from .sources import StreamSource, lengths_of

Outputs = dict[str, Any]
"""Per-sample values by name: tensors with a row per sample, or lists."""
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
        before_batch: Callable[[], None] = lambda: None,
    ) -> None:
        self.dataset, self.config, self.world, self.split = dataset, config, world, split
        self.before_batch = before_batch
        self.fetcher = Fetcher(dataset, collate, config.seed, split)
        self.batch_size: Any = (
            config.eval_batch_size or config.micro_batch_size or config.global_batch_size
        )
        self.rows: list[list[int] | None] = []
        """For each batch handed out, its rows, or None for padding."""
        self.is_finished = False
        self.has_padding = False
        """Whether any rank has been handed a batch only to keep it in step with the others."""

    def _samples(self) -> Iterator[list[Any]]:
        limit = self.config.max_eval_batches if self.split == "eval" else None
        if self.fetcher.is_stream:
            source = StreamSource(self.dataset, self.batch_size, self.config.seed)
            return (batch for batch, _, _ in itertools.islice(source.batches(0, 0, None), limit))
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
            yield GlobalBatch(0, 0, one_per_rank, first_index=number * self.world.data_size)

    def __len__(self) -> int:
        if self.fetcher.is_stream:
            raise TypeError("The number of batches in a stream is not known.")
        return sum(1 for _ in self._rounds())

    def __iter__(self) -> Iterator[Any]:
        self.rows, self.is_finished = [], False
        world = self.world
        for group, batches in load(self._rounds(), self.fetcher, world, self.config.num_workers):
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
            yield to_device(batch, world.device)
        self.is_finished = True
        if not self.rows:
            raise TrainerError(f"The {self.split} dataset is empty: its stream yielded nothing.")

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


def check_rows(output: Outputs, samples: int) -> None:
    for name, value in output.items():
        if len(value) != samples:
            raise TrainerError(
                f'The output "{name}" has {len(value)} rows for a batch of {samples} samples. '
                "Return one value for each sample."
            )


def in_order(outputs: list[Outputs], places: np.ndarray) -> Outputs:
    """Join batches of outputs, and sort their rows by `places`."""
    order = np.argsort(places)
    return {
        name: value[torch.from_numpy(order)]
        if isinstance(value, torch.Tensor)
        else [value[row] for row in order]
        for name, value in concatenate(outputs).items()
    }


def concatenate(outputs: list[Outputs]) -> Outputs:
    """Join batches of outputs. Tensors of different widths become a list with one per sample."""
    if any(output.keys() != outputs[0].keys() for output in outputs):
        raise TrainerError("Every batch must return the same output names.")
    joined: Outputs = {}
    for name in outputs[0]:
        parts = [output[name] for output in outputs]
        if all(torch.is_tensor(part) and part.shape[1:] == parts[0].shape[1:] for part in parts):
            joined[name] = torch.cat(parts)
        else:
            joined[name] = [row for part in parts for row in part]
    return joined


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


def every_rank_reads(world: World) -> World:
    """The same world, with a share of the data for each of its ranks."""
    return dataclasses.replace(world, data_rank=world.rank, data_size=world.size)


def detached(output: Mapping[str, Any], device: torch.device) -> Outputs:
    if not isinstance(output, Mapping):
        raise TrainerError(
            f"A step must return a dict of per-sample values, not {type(output).__name__}."
        )
    kept: Outputs = {}
    for name, value in output.items():
        if isinstance(value, np.ndarray):
            value = torch.tensor(value) if value.dtype.kind in "biuf" else value.tolist()
        if isinstance(value, torch.Tensor) and value.ndim > 0:
            kept[name] = _copy(value, device)
        elif isinstance(value, list | tuple):
            kept[name] = [_copy(row, device) if torch.is_tensor(row) else row for row in value]
        else:
            raise TrainerError(
                f'The output "{name}" is one value for the whole batch. Return one for each '
                'sample (for a loss, reduction="none"), so that its mean is exact.'
            )
    return kept


def _copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    is_half = tensor.dtype in (torch.bfloat16, torch.float16)  # which NumPy and metrics mishandle
    return tensor.detach().to(device, torch.float32 if is_half else tensor.dtype, copy=True)
