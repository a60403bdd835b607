"""Weights that the forward pass writes to, as `Embedding(max_norm=...)` or a momentum teacher do.

A plain loop runs one forward pass a step, and we run one for each micro-batch, on several ranks.
So each is started from the same weights, and what they write is merged. That takes a copy, which
is kept only of weights that have been seen to change; a launch's first steps look at the others.
"""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._utils import _flatten_dense_tensors
from torch.autograd.graph import get_gradient_edge

from ..distributed.world import World
from ..errors import TrainerError
from .shards import Shard

_FIRST_STEPS = 10  # more than one, as a teacher that begins as its student's copy changes later
_FIRST_ELEMENTS = 2**25
_SMALL_ELEMENTS = 2**16


def checksums(weights: Iterable[torch.Tensor]) -> torch.Tensor:
    """Their norms: a cheap way to notice most writes, which `.data` hides from all else."""
    with torch.no_grad():
        plain = [getattr(weight, "_local_tensor", weight) for weight in weights]
        if not plain:
            return torch.zeros(0)
        is_half = all(weight.dtype.itemsize == 2 for weight in plain)
        return torch.stack(torch._foreach_norm(plain, 2, torch.float32 if is_half else None))


def compares_exactly(step_of_launch: int) -> bool:
    """A norm misses some writes, such as a change of sign. A copy is too dear for every step."""
    return step_of_launch <= _FIRST_STEPS or step_of_launch % 100 == 0


def refuse_different_weights(weights: dict[str, Any], world: World, group: Any = None) -> None:
    """For those that every rank holds whole."""
    weights = {name: weight for name, weight in weights.items() if has_values(weight)}
    own = dict(zip(weights, checksums(weights.values()).tolist(), strict=True))
    first, *others = world.all_gather(own, group)
    for name, norm in first.items():
        if any(abs(other.get(name, norm) - norm) > 1e-4 * norm for other in others):
            raise TrainerError(
                f"The ranks hold different values of {name}. A callback that writes to a weight "
                "must write the same on every rank, not only where `is_main`."
            )


def joined_if_small(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """One copy of a small model's tensors costs less than an operation on each."""
    is_small = 0 < sum(map(torch.Tensor.numel, tensors)) <= _SMALL_ELEMENTS
    if is_small and len({(tensor.dtype, tensor.device) for tensor in tensors}) == 1:
        return [_flatten_dense_tensors(tensors)]
    return tensors


def has_values(weight: torch.Tensor) -> bool:
    return weight.is_floating_point() or weight.is_complex()


def changed(before: torch.Tensor, after: torch.Tensor) -> list[int]:
    """The places at which two lists of checksums differ."""
    if torch.equal(before, after):
        return []
    return ((before != after) & before.isfinite()).nonzero().flatten().tolist()


class ForwardWrites:
    """For the weights that are whole on every rank."""

    def __init__(self, shards: dict[str, Shard], world: World) -> None:
        self.world = world
        self.weights = {
            name: shard.parameter
            for name, shard in shards.items()
            if shard.is_whole_in_model and shard.is_on_every_rank and has_values(shard.parameter)
        }
        self.watched = {
            name
            for name in self.weights
            if any(getattr(module, "max_norm", None) for module, _ in shards[name].owners)
        }
        self._steps, self._names = 0, list(self.weights)
        self.latest: set[str] = set()
        """Those that the last pass has written."""
        self._plain: list[torch.Tensor] = list(self.weights.values())
        is_joined = len(self._plain) > 1 and len(joined_if_small(self._plain)) == 1
        sizes = (weight.numel() for weight in self._plain)
        self._ends = list(itertools.accumulate(sizes)) if is_joined else None
        """Where each weight ends in a small model's summary, which is simply all its values."""
        self._start: dict[str, torch.Tensor] = {}
        self._written: dict[str, torch.Tensor] = {}
        self._shards = shards
        self._read: dict[str, torch.Tensor] = {}
        """The elements that the micro-batch in hand has used, as far as its gradient shows."""
        self._read_unwritten: dict[str, torch.Tensor] = {}
        """A plain loop would have read these after the other micro-batches' writes."""
        self._hooks: list[tuple[Any, Any]] = []
        self._conflicts: set[str] = set()
        self._unwatched: list[str] = []
        self._before: torch.Tensor | None = None
        self.checksums: list[tuple[torch.Tensor, torch.Tensor]] = []
        """Those before and after the last pass, if it was split."""

    def begin(self, is_split: bool) -> None:
        """A step of one micro-batch on one rank is the plain loop's already."""
        self._start, self._written, self._before, self.latest = {}, {}, None, set()
        if is_split:
            self._steps += 1
            looks_at_all = compares_exactly(self._steps)
            self._copy(self.watched | self._smallest() if looks_at_all else self.watched)
            self._before = self._summary() if self._plain else None
            self._watch_reads()

    def after_micro_batch(self, counts: bool) -> None:
        for name, start in self._start.items():
            weight, read = self.weights[name].data, self._read.pop(name, None)
            if read is not None and counts:
                self._read_unwritten[name] |= read & (weight == start)
            if weight.shape == start.shape and not torch.equal(weight, start):
                if counts:
                    self._note(name, weight, start)
                weight.copy_(start)

    @property
    def has_copies(self) -> bool:
        """If so, a write has been undone after its micro-batch, and the checksums miss it."""
        return bool(self._start)

    def end(self) -> None:
        while self._hooks:
            self._hooks.pop()[1].remove()
        self.checksums = [] if self._before is None else [(self._before, self._summary())]

    def were_made(self) -> bool:
        """Whether this rank has written any weight. This waits for the device."""
        places = [place for pair in self.checksums for place in changed(*pair)]
        if places and self._ends is not None:
            places = sorted({bisect.bisect(self._ends, place) for place in places})
        self._unwatched = [self._names[place] for place in places]
        return bool(self._written or self._unwatched)

    def merge(self, micro_batches: int, forward_again: Callable[[], Any]) -> None:
        """Give every rank all that was written, or refuse if that is not one result."""
        reports = self.world.all_gather((set(self._written), set(self._unwatched), self._conflicts))
        written, unwatched, conflicts = (set().union(*part) for part in zip(*reports, strict=True))
        self.latest = written | unwatched
        self.watched |= self.latest
        if unwatched:
            conflicts |= self._depend_on_the_split(sorted(unwatched), micro_batches, forward_again)
        for name in sorted(written):
            start, merged = self._start[name], self._merged(name)
            if merged is None:
                conflicts.add(name)
            self.weights[name].data.copy_(start if merged is None else merged)
        self._start, self._written = {}, {}
        if conflicts:
            raise TrainerError(
                f"The forward pass writes to {min(conflicts)}, and the result depends on how the "
                "batch is split. Write it in a callback's on_step_end, or train on one rank with "
                "--micro_batch_size equal to --global_batch_size."
            )

    @contextmanager
    def on_any_rank(self) -> Iterator[None]:
        """For an evaluation, in which each rank sees other samples."""
        if self.world.size == 1 or not self.watched:
            yield
            return
        self._written, self._unwatched, self._read_unwritten = {}, [], {}
        self._copy(self.watched)
        yield
        self.after_micro_batch(counts=True)
        self.merge(1, lambda: None)

    @contextmanager
    def undone(self) -> Iterator[None]:
        """For a trial, which must leave no trace in the weights that are known to be written."""
        before = {name: self.weights[name].detach().clone() for name in self.watched}
        steps = self._steps
        yield
        self._steps = steps
        for name, values in before.items():
            self.weights[name].data.copy_(values)

    def state_dict(self) -> list[str]:
        if self.world.size > 1:  # before a mixture of the ranks' weights is saved
            refuse_different_weights(self.weights, self.world)
        return sorted(self.watched)

    def load_state_dict(self, state: list[str]) -> None:
        self.watched |= self.weights.keys() & state

    @torch.no_grad()
    def _summary(self) -> torch.Tensor:
        return _flatten_dense_tensors(self._plain) if self._ends else checksums(self._plain)

    def _copy(self, names: Iterable[str]) -> None:
        self._start = {name: self.weights[name].detach().clone() for name in names}

    def _watch_reads(self) -> None:
        self._read_unwritten = {}
        for name in self.watched:
            weight, owners = self.weights[name], self._shards[name].owners
            if weight.requires_grad:
                self._read_unwritten[name] = torch.zeros_like(weight, dtype=torch.bool)
                node = get_gradient_edge(weight).node
                self._hooks.append((node, node.register_prehook(partial(self._note_read, name))))
            elif len({bool(getattr(module, "max_norm", None)) for module, _ in owners}) > 1:
                # A frozen table gives no sign, but the layer that it is tied to reads every row.
                self._read_unwritten[name] = torch.ones_like(weight, dtype=torch.bool)

    def _note_read(self, name: str, gradients: Any) -> None:
        if gradients[0] is not None:
            self._read[name] = (gradients[0].to_dense() != 0) | self._read.get(name, False)

    def _smallest(self) -> set[str]:
        chosen, room = set(), _FIRST_ELEMENTS
        for name in sorted(self.weights, key=lambda name: _likeliest_first(self.weights[name])):
            if self.weights[name].numel() <= room:
                chosen.add(name)
                room -= self.weights[name].numel()
        return chosen

    def _note(self, name: str, weight: torch.Tensor, start: torch.Tensor) -> None:
        earlier = self._written.get(name, start)
        if not _agree(weight, earlier, (weight != start) & (earlier != start)):
            self._conflicts.add(name)
        self._written[name] = torch.where(weight != start, weight, earlier)

    def _merged(self, name: str) -> torch.Tensor | None:
        start = self._start[name]
        own = self._written.get(name, start)
        if self.world.size == 1:
            return None if self._was_read_too_early(name, own) else own
        # Each element comes from the last rank that wrote it.
        writer = torch.where(own != start, self.world.rank, -1)
        dist.all_reduce(writer, dist.ReduceOp.MAX)
        merged = torch.where(writer == self.world.rank, own, 0)
        dist.all_reduce(merged)
        merged = torch.where(writer >= 0, merged, start)
        is_wrong = not _agree(own, merged, own != start) or self._was_read_too_early(name, merged)
        return None if self.world.max([is_wrong])[0] else merged

    def _was_read_too_early(self, name: str, merged: torch.Tensor) -> bool:
        read = self._read_unwritten.get(name)
        return read is not None and not _agree(self._start[name], merged, read)

    def _depend_on_the_split(
        self, names: list[str], micro_batches: int, forward_again: Callable[[], Any]
    ) -> set[str]:
        """Without a copy, a write is right only if all ranks made it and a repeat is harmless."""
        after = {name: self.weights[name].detach().clone() for name in names}
        if micro_batches > 1:
            forward_again()
        differing = set()
        for name, own in after.items():
            first = own.clone()
            if self.world.size > 1:
                dist.broadcast(first, src=0)
            everywhere = torch.ones_like(own, dtype=torch.bool)
            if not (
                _agree(own, first, everywhere) and _agree(own, self.weights[name].data, everywhere)
            ):
                differing.add(name)
            self.weights[name].data.copy_(first)
        for name, start in self._start.items():
            self.weights[name].data.copy_(start)
        return set().union(*self.world.all_gather(differing))


def _likeliest_first(weight: torch.Tensor) -> tuple[bool, int]:
    """A frozen weight may be a teacher's."""
    return weight.requires_grad, weight.numel()


def _agree(first: torch.Tensor, second: torch.Tensor, where: torch.Tensor) -> bool:
    return torch.allclose(first[where], second[where], rtol=1e-6, atol=1e-7)
