"""Does each weight that a tensor-parallel plan leaves whole get its whole gradient?

One that is used between a colwise layer and a rowwise one gets, on each rank, only the part from
that rank's features. The outputs are right all the same. The plan can have those parts added up,
which is wrong in turn for a weight that every rank uses on all features.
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
from .split_outputs import IN_HALF_PRECISION, Samples, differ, sample_of

_OTHERWISE = "The nearest layout that works is --tensor_parallel 1."


class SplitGradientsAudit:
    def __init__(self, engine: Engine, split: TensorSplit) -> None:
        self._engine, self._split = engine, split
        self._hooks = ExitStack()
        self._accumulators: list[Any] = []
        """A hook lasts only as long as its node."""
        self._unreduced: Samples = {}
        self._headwise_inputs: Samples = {}

    def before_pass(self, this_pass: Pass) -> None:
        # torch would compile a block anew for a hook that comes and goes.
        headwise = {} if self._engine.config.compile else self._split.layers("headwise")
        for path, module in headwise.items():
            if any(parameter.requires_grad for parameter in module.parameters()):
                hook = partial(self._keep_input, path)
                self._hooks.enter_context(module.register_forward_pre_hook(hook, prepend=True))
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
        self._hooks.close()
        gradients, inputs = self._gradients_of_unsplit_weights(), self._headwise_inputs
        self._accumulators, self._unreduced, self._headwise_inputs = [], {}, {}

        tolerance = 1e-3 if self._engine.config.precision == "fp32" else IN_HALF_PRECISION
        if name := self._last_on_any_rank(self._differing_in_group(gradients, tolerance)):
            raise AuditError(
                f"--tensor_parallel changes the gradient of {name}: each rank gets only the part "
                "from its own features. If its module is a norm for each head, let "
                f'tensor_parallel_plan name that module as "headwise". {_OTHERWISE}'
            )
        differing = self._differing_in_group(inputs, tolerance=1e-6)
        alike = [path for path in inputs if path not in differing and inputs[path].any()]
        if path := self._last_on_any_rank(alike):
            raise AuditError(
                f"--tensor_parallel changes the gradient of {path}: it is named as headwise, but "
                f"every rank gives it the same input. Take it out of the plan. {_OTHERWISE}"
            )

    def _differing_in_group(self, own: Samples, tolerance: float) -> list[str]:
        if not own:
            return []
        means = torch.cat(list(own.values())) / self._split.group.size()
        dist.all_reduce(means, group=self._split.group)
        # A gradient that is truly zero consists of rounding errors, in which GPUs may differ.
        noise = 1e-6 * float(means.norm())
        pairs = zip(own.items(), means.split([len(each) for each in own.values()]), strict=True)
        return [name for (name, found), mean in pairs if differ(found, mean, tolerance, noise)]

    def _last_on_any_rank(self, names: list[str]) -> str | None:
        """A wrong gradient spreads to the layers before it, so the last is nearest the cause."""
        world = self._engine.world
        if not world.any(bool(names)):
            return None
        return next(each[-1] for each in world.all_gather(names) if each)

    def _keep_input(self, path: str, module: object, inputs: tuple[torch.Tensor, ...]) -> None:
        self._headwise_inputs[path] = sample_of(inputs[0])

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
