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

if TYPE_CHECKING:
    from ..model.merged_writes import MergedWrites

MOST_COPIED_ELEMENTS = 2**25
MOST_COPIED_BESIDE_STATE = 2**20
"""For trained weights once the optimizer has made its state, whose room the copies could use."""


class ForwardWriteAudit:
    """An observer of the passes of audited steps."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.world = engine, engine.world
        self.merger: MergedWrites | None = None
        self.follows_unaudited_steps = False
        """If so, a write that is seen now may have begun earlier, when nothing merged it."""
        self.has_optimizer_state = False
        self.has_seen_a_split_pass = False
        self._has_seen_accumulation = False
        self.weights = {
            name: shard.parameter
            for name, shard in engine.shards.items()
            if shard.is_replicated and has_values(shard.parameter)
        }
        self._copies: dict[str, torch.Tensor] = {}
        self._checksums: dict[str, torch.Tensor] = {}
        self._gathered: list[tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]] = []
        """The checksums of gathered copies, before and after each use."""
        self._found: set[str] = set()
        self._latest_counts = False

        for name in self.weights:
            if any(getattr(module, "max_norm", None) for module, _ in engine.shards[name].owners):
                self._merging().names.add(name)

    def before_pass(self, this_pass: Pass) -> None:
        self.engine.around_gathered_weights = self._comparing_gathered
        if self.merger:
            self.merger.before_pass(this_pass)
        self.has_seen_a_split_pass |= this_pass.is_split
        self._has_seen_accumulation |= len(this_pass.micro_batches) > 1
        # An epoch's last batch may be too short to split, although those before it were split.
        if this_pass.is_split or self.follows_unaudited_steps:
            merged = self.merger.names if self.merger else set()
            others = {name: each for name, each in self.weights.items() if name not in merged}
            # A copy lets even the first write be merged. A checksum can only reveal it.
            self._copies = {
                name: others.pop(name).detach().clone() for name in self._to_copy(others)
            }
            self._checksums = checksums(others)

    def before_micro_batch(self, micro: MicroBatch) -> None:
        self._hand_over(self._written_since_copied())
        self._latest_counts = micro.weight > 0
        if self.merger:
            self.merger.before_micro_batch(micro)

    def after_pass(self, this_pass: Pass) -> None:
        self.engine.around_gathered_weights = None
        self._refuse_writes_to_gathered_copies()

        # A rank must take part in the merge even if only the others have written.
        self._hand_over(self.world.union(self._found | self._written_since_copied()))
        self._copies, self._found = {}, set()
        if self.merger:
            self.merger.after_pass(this_pass)

        before, self._checksums = self._checksums, {}
        after = checksums({name: self.weights[name] for name in before})
        if uncopied := self.world.union(changed(before, after)):
            run_again = this_pass.run_again if self._has_seen_accumulation else None
            self._merging().accept_without_copies(uncopied, run_again)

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

    def _to_copy(self, weights: Mapping[str, torch.Tensor]) -> list[str]:
        """Frozen weights come first, as they may be a teacher's, and then the smallest."""
        if self.follows_unaudited_steps:
            return []
        chosen, elements, trained_elements = [], 0, 0
        by_priority = sorted(weights.items(), key=lambda x: (x[1].requires_grad, x[1].numel()))
        for name, weight in by_priority:
            size = weight.numel()
            trained_size = size if weight.requires_grad and self.has_optimizer_state else 0
            fits = elements + size <= MOST_COPIED_ELEMENTS
            if fits and trained_elements + trained_size <= MOST_COPIED_BESIDE_STATE:
                chosen.append(name)
                elements += size
                trained_elements += trained_size
        return chosen

    def _written_since_copied(self) -> set[str]:
        return {
            name
            for name, copy in self._copies.items()
            if not torch.equal(self.weights[name].data, copy)
        }

    def _hand_over(self, names: set[str]) -> None:
        starts = {name: self._copies.pop(name) for name in names & self._copies.keys()}
        if starts:
            self._found |= starts.keys()
            self._merging().add(starts, self._latest_counts)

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
