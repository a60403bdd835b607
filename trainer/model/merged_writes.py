"""For weights that the forward pass writes, as `Embedding(max_norm=...)` or a momentum teacher do.

A plain loop runs one forward pass a step, where we run one for each micro-batch, on several ranks.
So each of ours starts from the same weights, and what they write is merged afterwards.

Only a program that makes such writes imports this module: audits/forward_writes.py finds them.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch.autograd.graph import get_gradient_edge

from ..data.batching import MicroBatch
from ..distributed.world import World
from ..errors import TrainerError
from .passes import Pass
from .shards import Shard


class MergedWrites:
    """An observer of passes, for weights that every rank holds whole."""

    def __init__(self, shards: Mapping[str, Shard], world: World) -> None:
        self.shards, self.world = shards, world
        self.names: set[str] = set()
        """The weights that are known to be written."""
        self._start: dict[str, torch.Tensor] = {}
        """Their values before the pass."""
        self._written: dict[str, torch.Tensor] = {}
        """Their values with all that this rank's micro-batches have written so far."""
        self._conflicts: set[str] = set()
        self._read: dict[str, torch.Tensor] = {}
        """The elements that the latest micro-batch has used, as far as its gradient shows."""
        self._read_unwritten: dict[str, torch.Tensor] = {}
        """A plain loop would have read these elements after the other micro-batches' writes."""
        self._read_hooks = ExitStack()
        self._latest_has_weight = False
        self._latest_pass_wrote = False

    def add(self, starts: Mapping[str, torch.Tensor], latest_has_weight: bool) -> None:
        """Take over more weights in the middle of a pass, given their values before it."""
        self.names |= starts.keys()
        self._start |= starts
        self._latest_has_weight = latest_has_weight

    def before_pass(self, this_pass: Pass) -> None:
        # One micro-batch on one rank is the plain loop's forward pass already.
        if this_pass.is_split:
            self._start = self._copies()
            self._watch_reads()

    def before_micro_batch(self, micro: MicroBatch) -> None:
        self._collect_writes()
        self._latest_has_weight = micro.weight > 0

    def after_pass(self, this_pass: Pass) -> None:
        if not this_pass.is_split:
            return
        written = self._merge()
        if this_pass.is_replay and self._latest_pass_wrote and written:
            raise TrainerError(
                f"encode writes to {min(written)}, and step.backward_joint calls it twice. Write "
                "it in train_batch, before that call."
            )
        self._latest_pass_wrote = bool(written)

    def accept_without_copies(self, names: set[str], run_again: Callable[[], None] | None) -> None:
        """For weights that the pass has written although their earlier values were not kept.

        That is right only if all ranks have written the same, and if `run_again` changes
        nothing. A run with one micro-batch on each rank repeats no forward pass, and gives None.
        """
        self.names |= names
        self._latest_pass_wrote = True
        after_pass = self._copies()
        if run_again:
            run_again()
        conflicts = set()
        for name, own in after_pass.items():
            on_rank_0 = own.clone()
            if self.world.size > 1:
                dist.broadcast(on_rank_0, src=0)
            if name in names and not (_agree(own, on_rank_0) and _agree(own, self._weight(name))):
                conflicts.add(name)
            self._weight(name).copy_(on_rank_0)
        if first := min(self.world.union(conflicts), default=None):
            raise TrainerError(
                f"The forward pass writes to {first}, once for each micro-batch and rank. Those "
                "writes cannot be merged, as they began after the launch's first steps or the "
                "weight is too large for the audit to copy. Write it in a callback's on_step_end, "
                "or train on one rank with --micro_batch_size equal to --global_batch_size."
            )

    @contextmanager
    def around_evaluation(self) -> Iterator[None]:
        """Each rank evaluates other samples, and so may write other rows."""
        self._start = self._copies() if self.world.size > 1 else {}
        self._latest_has_weight = True
        yield
        self._merge()

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Around a trial, which must leave no trace."""
        before = self._copies()
        try:
            yield
        finally:
            for name, values in before.items():
                self._weight(name).copy_(values)

    def _weight(self, name: str) -> torch.Tensor:
        return self.shards[name].parameter.data

    def _copies(self) -> dict[str, torch.Tensor]:
        return {name: self._weight(name).clone() for name in sorted(self.names)}

    def _collect_writes(self) -> None:
        """Note what the latest micro-batch has written, and put the weights back for the next."""
        for name, start in self._start.items():
            weight = self._weight(name)
            read = self._read.pop(name, None)
            if read is not None and self._latest_has_weight:
                self._read_unwritten[name] |= read & (weight == start)
            if weight.shape != start.shape or _is_unchanged(weight, start):
                continue
            if self._latest_has_weight:
                earlier = self._written.get(name, start)
                written_twice = (weight != start) & (earlier != start)
                if not _agree(weight[written_twice], earlier[written_twice]):
                    self._conflicts.add(name)
                self._written[name] = torch.where(weight != start, weight, earlier)
            weight.copy_(start)

    def _merge(self) -> set[str]:
        """Give every rank all that any has written. Returns the names of the written weights."""
        self._collect_writes()
        self._read_hooks.close()
        written = self.world.union(set(self._written))
        for name in sorted(written):
            self._weight(name).copy_(self._merged(name))
        self._start, self._written, self._read_unwritten = {}, {}, {}
        if written:
            _refuse(self.world.union(self._conflicts))
        return written

    def _merged(self, name: str) -> torch.Tensor:
        start = self._start[name]
        merged = own = self._written.get(name, start)
        is_written_here = own != start
        if self.world.size > 1:
            # Each element comes from the last rank that has written it.
            writer = torch.where(is_written_here, self.world.rank, -1)
            dist.all_reduce(writer, dist.ReduceOp.MAX)
            merged = torch.where(writer == self.world.rank, own, 0)
            dist.all_reduce(merged)
            merged = torch.where(writer >= 0, merged, start)

        if not _agree(own[is_written_here], merged[is_written_here]):
            self._conflicts.add(name)
        read = self._read_unwritten.get(name)
        if read is not None and not _agree(start[read], merged[read]):
            self._conflicts.add(name)
        return merged

    def _watch_reads(self) -> None:
        for name in self.names:
            shard = self.shards[name]
            weight = shard.parameter
            if weight.requires_grad:
                self._read_unwritten[name] = torch.zeros_like(weight, dtype=torch.bool)
                # The hook lasts only as long as something refers to its node.
                node = get_gradient_edge(weight).node
                handle = node.register_prehook(partial(self._note_read, name))
                self._read_hooks.callback(_remove_hook, handle, node)
            elif _is_tied_to_a_full_reader(shard):
                self._read_unwritten[name] = torch.ones_like(weight, dtype=torch.bool)

    def _note_read(self, name: str, gradients: tuple[torch.Tensor | None]) -> None:
        if gradients[0] is not None:
            self._read[name] = (gradients[0].to_dense() != 0) | self._read.get(name, False)


def _is_tied_to_a_full_reader(shard: Shard) -> bool:
    """A frozen table has no gradient to show its reads, but a layer tied to it reads every row."""
    renormalises = [bool(getattr(module, "max_norm", None)) for module, _ in shard.owners]
    return any(renormalises) and not all(renormalises)


def _remove_hook(handle: torch.utils.hooks.RemovableHandle, node: object) -> None:
    handle.remove()


def _is_unchanged(weight: torch.Tensor, start: torch.Tensor) -> bool:
    return torch.allclose(weight, start, rtol=0, atol=0, equal_nan=True)


def _agree(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-6, atol=1e-7)


def _refuse(conflicts: Iterable[str]) -> None:
    if name := min(conflicts, default=None):
        raise TrainerError(
            f"The forward pass writes to {name}, and the result depends on how the batch is "
            "split. Write it in a callback's on_step_end, or train on one rank with "
            "--micro_batch_size equal to --global_batch_size."
        )
