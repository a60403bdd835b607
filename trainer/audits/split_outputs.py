"""Does a model that is split over ranks compute what it would compute whole?

A split can be lifted for a moment, whether it is of the features or of the tokens. So the model
runs twice on the same input. Its result, and all that the ranks put together, must be the same.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from copy import deepcopy

import torch
from torch import nn

from ..data.batching import WHOLE_BATCH, MicroBatch
from ..engines.base import Engine
from ..errors import AuditError
from ..messages import warn
from ..model.layout import ModelSplit
from ..model.passes import Pass
from ..model.precision import allow_tf32, autocast_for
from ..run.process_state import keeping_process_state
from .no_trace import keeping_attributes, keeping_generators

_AUDITED_PASSES = 3
"""One is too few: behind a layer that begins as zeros, every output is the same."""
_IN_FP32, IN_HALF_PRECISION = 1e-4, 0.1
"""The share of a tensor's norm that rounding may account for."""
_SAMPLED_VALUES = 4096
Samples = dict[str, torch.Tensor]


class SplitOutputsAudit:
    """All ranks must call it together."""

    def __init__(self, task: object, model: nn.Module, engine: Engine, split: ModelSplit) -> None:
        self._task, self._model, self._engine, self._split = task, model, engine, split
        self._passes_left = _AUDITED_PASSES
        self._failure = ""
        """Why the model could not run in a trial, on this rank."""

    def check(self, function: Callable[[nn.Module], object]) -> None:
        """`function` runs the model, and what it returns is compared too."""
        world, flag = self._engine.world, self._split.flag
        whole = self._trial(function, self._split.lifted())
        split = self._trial(function, nullcontext())
        if world.any(bool(self._failure)):
            self._give_up(max(world.all_gather(self._failure), key=len))
            return
        different = self._differing(split, whole)
        if not world.any(bool(different)):
            return
        if world.any(bool(self._differing(split, self._trial(function, nullcontext())))):
            self._give_up("The model is random in eval mode.")
            return
        first = next(names[0] for names in world.all_gather(different) if names)
        raise AuditError(
            f"{flag} changes {first}. {self._split.rule} The nearest layout that works is {flag} 1."
        )

    def before_pass(self, this_pass: Pass) -> None:
        # A replay's function keeps notes on each call, and the pass before it has run the model.
        if self._passes_left <= 0 or this_pass.is_replay:
            return
        self._passes_left -= 1
        engine, batch = self._engine, this_pass.micro_batches[-1].batch
        # To the user's code and to the engine, these are repeats that must not count.
        engine.micro_batch = MicroBatch(None, WHOLE_BATCH, weight=0, total_weight=0, share=0)
        # A step may take fields out of its batch, or write to them.
        self.check(lambda model: this_pass.function(model, engine.place_batch(deepcopy(batch))))

    def before_micro_batch(self, micro: MicroBatch) -> None:
        pass

    def after_pass(self, this_pass: Pass) -> None:
        pass

    def _trial(
        self, function: Callable[[nn.Module], object], way: AbstractContextManager
    ) -> Samples:
        """A sample of the first output under each name."""
        engine, outputs = self._engine, Samples()

        def keep(name: str, output: torch.Tensor) -> None:
            outputs.setdefault(name, sample_of(output))

        def run() -> None:
            try:
                with ExitStack() as afterwards:
                    # If only some ranks run out of memory, this ends the trial on all of them.
                    afterwards.callback(engine.check_same_calls)
                    result = function(self._model)
            except Exception as error:  # A fault of the program shows in its own step.
                self._failure = f"{type(error).__name__}: {error!s:.200}"
                return
            result = result.get("loss") if isinstance(result, Mapping) else result
            if isinstance(result, torch.Tensor):
                keep("the model's result", result)

        owners = [self._task, *self._model.modules()]
        precision = engine.config.precision if engine.config.half_weights else "fp32"
        with (
            keeping_process_state(),
            keeping_generators(owners),
            keeping_attributes(owners),
            torch.compiler.set_stance("force_eager"),
            torch.no_grad(),
            autocast_for(precision, engine.world.device)(),
            way,
            self._split.showing_outputs(keep),
        ):
            allow_tf32(False)
            for module in self._model.modules():
                module.training = False
            engine.call_model(run)
        return outputs

    def _differing(self, found: Samples, expected: Samples) -> list[str]:
        tolerance = IN_HALF_PRECISION if self._engine.config.half_weights else _IN_FP32
        names = [name for name in found if name in expected]
        return [name for name in names if differ(found[name], expected[name], tolerance)]

    def _give_up(self, reason: str) -> None:
        self._passes_left = 0
        warn(f"the outputs under {self._split.flag} go unchecked. {reason}")


def sample_of(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor.detach().flatten()
    # An odd stride does not keep to one column of a matrix whose width is a power of two.
    stride = len(values) // _SAMPLED_VALUES | 1
    return values[::stride].real.to(torch.float32, copy=True)


def differ(
    found: torch.Tensor, expected: torch.Tensor, tolerance: float, noise: float = 0.0
) -> bool:
    if found.shape != expected.shape:
        return True
    return bool((found - expected).norm() > tolerance * expected.norm() + noise)
