"""The audit that a forward pass leaves the weights alone.

Where it does not, the audit switches on model/merged_writes.py for the rest of the run. A weight of
which the pass has only a gathered copy cannot be written at all, and that is refused.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from ..data.batching import MicroBatch
from ..engines.base import Engine
from ..errors import TrainerError
from ..model.checksums import changed, checksums, has_values
from ..model.passes import Pass
from .weight_copies import WeightCopies

if TYPE_CHECKING:
    from ..model.merged_writes import MergedWrites


class ForwardWriteAudit:
    """An observer of the passes of audited steps."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.world = engine, engine.world
        self.merger: MergedWrites | None = None
        self.follows_unaudited_steps = False
        """If so, a write that is seen now may have begun earlier, when nothing merged it."""
        self.has_seen_a_split_pass = False
        self._has_seen_accumulation = False
        self.weights = {
            name: shard.parameter
            for name, shard in engine.shards.items()
            if shard.is_replicated and has_values(shard.parameter)
        }
        self._checksums: dict[str, torch.Tensor] = {}
        """From before the pass, of the weights that are not yet known to be written."""
        self._copies = WeightCopies({})
        self._gathered: list[tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]] = []
        """The checksums of gathered copies, before and after each use."""
        self._found: set[str] = set()
        """Those that this pass has written on this rank, and that the merger has taken over."""
        self._has_run_a_micro_batch = False
        self._latest_has_weight = False

        for name in self.weights:
            if any(getattr(module, "max_norm", None) for module, _ in engine.shards[name].owners):
                self._merging().names.add(name)

    def before_pass(self, this_pass: Pass) -> None:
        self.engine.around_gathered_weights = self._comparing_gathered
        if self.merger:
            self.merger.before_pass(this_pass)
        self.has_seen_a_split_pass |= this_pass.is_split
        self._has_seen_accumulation |= len(this_pass.micro_batches) > 1

        merged = self.merger.names if self.merger else set()
        others = {name: weight for name, weight in self.weights.items() if name not in merged}
        self._checksums = checksums(others)
        # A checksum can only reveal a write. With a copy, even the first write can be merged.
        may_merge = this_pass.is_split and not self.follows_unaudited_steps
        self._copies = WeightCopies(others if may_merge else {})

    def before_micro_batch(self, micro: MicroBatch) -> None:
        if self._has_run_a_micro_batch:
            self._hand_over(self._changed(self._copies.names()))
        self._has_run_a_micro_batch = True
        self._latest_has_weight = micro.weight > 0
        if self.merger:
            self.merger.before_micro_batch(micro)

    def after_pass(self, this_pass: Pass) -> None:
        self.engine.around_gathered_weights = None
        self._refuse_writes_to_gathered_copies()

        # A rank must take part in the merge even if only the others have written.
        written = self.world.union(self._found | self._changed(set(self._checksums)))
        # One rank may lack a copy that the others have, if its disk is full.
        uncopied = self.world.union(written - self._copies.names()) if written else set()
        self._hand_over(written - uncopied)
        self._copies.close()
        self._found, self._has_run_a_micro_batch = set(), False
        if self.merger:
            self.merger.after_pass(this_pass)

        if not uncopied:
            return
        # An epoch's last batch may be too short to split, although those before it were split.
        if this_pass.is_split or self.follows_unaudited_steps:
            run_again = this_pass.run_again if self._has_seen_accumulation else None
            self._merging().accept_without_copies(uncopied, run_again)
        else:
            # This pass was the plain loop's own, but a later launch may split its batches.
            self._merging().names.update(uncopied)

    def state_dict(self) -> list[str]:
        return sorted(self.merger.names) if self.merger else []

    def load_state_dict(self, names: list[str]) -> None:
        for name in self.weights.keys() & names:
            self._merging().names.add(name)

    def _merging(self) -> MergedWrites:
        if self.merger is None:
            from ..model.merged_writes import MergedWrites

            self.merger = MergedWrites(self.engine.shards, self.world)
        return self.merger

    def _changed(self, names: set[str]) -> set[str]:
        before = {name: self._checksums[name] for name in names - self._found}
        return changed(before, checksums({name: self.weights[name] for name in before}))

    def _hand_over(self, names: set[str]) -> None:
        starts = {name: self._copies.read(name, self.world.device) for name in names - self._found}
        if starts:
            self._found |= starts.keys()
            self._merging().add(starts, self._latest_has_weight)

    @contextmanager
    def _comparing_gathered(self, weights: Mapping[str, torch.Tensor]) -> Iterator[None]:
        before = checksums(weights)
        yield
        self._gathered.append((before, checksums(weights)))

    def _refuse_writes_to_gathered_copies(self) -> None:
        if not self.engine.shards_model:
            return
        written: set[str] = set()
        while self._gathered:
            written |= changed(*self._gathered.pop())
        written = self.world.union(written)
        for name in self.engine.shards:
            if name in written:
                raise TrainerError(
                    f"The forward pass writes to {name}, but it has only a copy of a sharded "
                    "weight. Write it in a callback's on_step_end, or use ddp_train.py or "
                    "--zero_stage 2."
                )
