"""Does a model whose layers are split over ranks still take one process's step?

Between a colwise layer and a rowwise one, each rank has only some of the features. That goes wrong
in two ways, whatever the model. Code in between may combine features, as a mean over them does,
which changes the outputs. Or it may use a weight that is not split, which then gets only a part of
its gradient on each rank.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import get_gradient_edge

from ..data.batching import MicroBatch
from ..engines.base import Engine
from ..engines.tensor_parallel import TensorSplit
from ..errors import AuditError
from ..messages import warn
from ..model.passes import Pass
from ..run.process_state import keeping_process_state
from .no_trace import keeping_attributes, keeping_generators

_SAMPLED_VALUES = 4096
_REMEDY = "The nearest layout that works is --tensor_parallel 1."
Samples = dict[str, torch.Tensor]


class SplitLayersAudit:
    def __init__(self, task: object, model: nn.Module, engine: Engine, split: TensorSplit) -> None:
        self._task, self._model, self._engine, self._split = task, model, engine, split
        config = engine.config
        self._tolerance = 1e-3 if config.precision == "fp32" and not config.tf32 else 0.1
        self._has_checked_outputs = False
        self._hooks = ExitStack()
        self._accumulators: list[Any] = []
        self._unreduced: Samples = {}

    # The outputs

    def check_outputs(self, run_model: Callable[[], object]) -> None:
        """Run the model with the features split, and with them whole. All ranks must call this."""
        self._has_checked_outputs = True
        world = self._engine.world
        split = self._trial(run_model, nullcontext())
        whole = self._trial(run_model, self._split.whole_between_layers())
        if world.any(split is None or whole is None):
            warn("the tensor-parallel plan goes unchecked, as the model failed in its trial.")
            return
        different = self._differing(split or {}, whole or {})
        if not world.any(bool(different)):
            return
        again = self._trial(run_model, nullcontext())
        if world.any(bool(self._differing(split or {}, again or {}))):
            warn("the tensor-parallel plan goes unchecked, as the model is random in eval mode.")
            return
        first = next(paths[0] for paths in world.all_gather(different) if paths)
        raise AuditError(
            f"Splitting the layers changes the output of {first}. The code before that layer must "
            "treat each feature or head by itself, and take their number from the tensor's shape. "
            f"A mean or a norm over all of them cannot be split. {_REMEDY}"
        )

    def _trial(
        self, run_model: Callable[[], object], way: AbstractContextManager
    ) -> Samples | None:
        """A sample of each rowwise layer's first output, or None if the model cannot run."""
        outputs: Samples = {}

        def keep(path: str, layer: nn.Module, inputs: object, output: torch.Tensor) -> None:
            outputs.setdefault(path, _sample_of(output))

        owners = [self._task, *self._model.modules()]
        with (
            keeping_process_state(),
            keeping_generators(owners),
            keeping_attributes(owners),
            torch.compiler.set_stance("force_eager"),
            torch.no_grad(),
            ExitStack() as hooks,
            way,
        ):
            for module in self._model.modules():
                module.training = False
            for path, layer in self._split.layers("rowwise").items():
                hooks.enter_context(layer.register_forward_hook(partial(keep, path)))
            try:
                run_model()
            except (RuntimeError, ValueError, IndexError, AssertionError):
                return None
        return outputs

    def _differing(self, found: Samples, expected: Samples) -> list[str]:
        return [
            name
            for name, values in found.items()
            if name in expected and self._differ(values, expected[name])
        ]

    def _differ(self, found: torch.Tensor, expected: torch.Tensor, noise: float = 0.0) -> bool:
        if found.shape != expected.shape:
            return True
        return bool((found - expected).norm() > self._tolerance * expected.norm() + noise)

    # The gradients

    def before_pass(self, this_pass: Pass) -> None:
        if not self._has_checked_outputs:
            self.check_outputs(this_pass.run_again)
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
        different = [name for (name, found), mean in pairs if self._differ(found, mean, noise)]
        if self._engine.world.any(bool(different)):
            name = next(names[-1] for names in self._engine.world.all_gather(different) if names)
            raise AuditError(
                f"Splitting the layers changes the gradient of {name}: each rank gets only the "
                "part from its own features. If its module acts on each head or feature by "
                f'itself, let tensor_parallel_plan name that module as "headwise". {_REMEDY}'
            )

    def _add(self, name: str, gradients: tuple[torch.Tensor | None, ...]) -> None:
        if gradients[0] is not None:
            self._unreduced[name] = _sample_of(gradients[0]) + self._unreduced.get(name, 0)

    def _gradients_of_unsplit_weights(self) -> Samples:
        split_layers = {*self._split.layers("colwise"), *self._split.layers("rowwise")}
        samples = {}
        for name, shard in self._engine.shards.items():
            gradient = shard.gradient()
            if gradient is None or name.rpartition(".")[0] in split_layers:
                continue
            sample = _sample_of(gradient)
            if not shard.is_piece:
                sample = self._unreduced.get(name, torch.zeros_like(sample))
            samples[name] = sample.to(self._engine.world.device)
        return samples


def _sample_of(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor.detach().flatten()
    # An odd stride does not keep to one column of a matrix whose width is a power of two.
    stride = len(values) // _SAMPLED_VALUES | 1
    return values[::stride].real.to(torch.float32, copy=True)
