"""Does each weight that a tensor-parallel plan leaves whole get its whole gradient?

One that is used between a colwise layer and a rowwise one gets, on each rank, only the part from
that rank's features. The outputs are right all the same.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.graph import get_gradient_edge

from ..data.batching import MicroBatch
from ..engines.base import Engine
from ..engines.tensor_parallel import TensorSplit
from ..errors import AuditError
from ..model.passes import Pass
from .split_outputs import Samples, differ, sample_of


class SplitGradientsAudit:
    def __init__(self, engine: Engine, split: TensorSplit) -> None:
        self._engine, self._split = engine, split
        self._hooks = ExitStack()
        self._accumulators: list[Any] = []
        """A hook lasts only as long as its node."""
        self._unreduced: Samples = {}

    def before_pass(self, this_pass: Pass) -> None:
        # The engine averages the gradients of whole parameters, which would hide a difference.
        for name, shard in self._engine.shards.items():
            if not shard.is_piece and shard.parameter.requires_grad:
                with torch.enable_grad():
                    accumulator = get_gradient_edge(shard.parameter).node
                self._accumulators.append(accumulator)
                self._hooks.enter_context(accumulator.register_prehook(partial(self._add, name)))

    def before_micro_batch(self, micro: MicroBatch) -> None:
        pass

    def after_pass(self, this_pass: Pass) -> None:
        """The ranks of a group must agree on the gradient of every weight that is not split."""
        own = self._gradients_of_unsplit_weights()
        self._hooks.close()
        self._accumulators, self._unreduced = [], {}
        if not own:
            return
        means = torch.cat(list(own.values())) / self._split.group.size()
        dist.all_reduce(means, group=self._split.group)
        # A gradient that is truly zero consists of rounding errors, in which GPUs may differ.
        noise = 1e-6 * float(means.norm())
        pairs = zip(own.items(), means.split([len(each) for each in own.values()]), strict=True)
        config = self._engine.config
        different = [name for (name, found), mean in pairs if differ(found, mean, config, noise)]
        if self._engine.world.any(bool(different)):
            name = next(names[-1] for names in self._engine.world.all_gather(different) if names)
            raise AuditError(
                f"--tensor_parallel changes the gradient of {name}: each rank gets only the "
                "part from its own features. If its module acts on each head or feature by "
                'itself, let tensor_parallel_plan name that module as "headwise". The nearest '
                "layout that works is --tensor_parallel 1."
            )

    def _add(self, name: str, gradients: tuple[torch.Tensor | None, ...]) -> None:
        if gradients[0] is not None:
            self._unreduced[name] = sample_of(gradients[0]) + self._unreduced.get(name, 0)

    def _gradients_of_unsplit_weights(self) -> Samples:
        split_layers = {*self._split.layers("colwise"), *self._split.layers("rowwise")}
        samples = {}
        for name, shard in self._engine.shards.items():
            gradient = shard.gradient()
            if gradient is None or name.rpartition(".")[0] in split_layers:
                continue
            sample = sample_of(gradient)
            if not shard.is_piece:
                sample = self._unreduced.get(name, torch.zeros_like(sample))
            samples[name] = sample.to(self._engine.world.device)
        return samples
