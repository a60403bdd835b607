"""Does a model that is split over ranks compute what it would compute whole?

A split can be lifted for a moment, whether it is of the features or of the tokens. So the model
runs twice on the same input, and what the ranks put together must come out the same.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn

from ..config import TrainConfig
from ..data.batching import MicroBatch
from ..engines.base import Engine
from ..errors import AuditError
from ..messages import warn
from ..model.layout import ModelSplit
from ..model.passes import Pass
from ..run.process_state import keeping_process_state
from .no_trace import keeping_attributes, keeping_generators

_SAMPLED_VALUES = 4096
Samples = dict[str, torch.Tensor]


class SplitOutputsAudit:
    """It runs once in a launch. All ranks must call it together."""

    def __init__(self, task: object, model: nn.Module, engine: Engine, split: ModelSplit) -> None:
        self._task, self._model, self._engine, self._split = task, model, engine, split
        self._has_run = False

    def check(self, run_model: Callable[[], object]) -> None:
        self._has_run = True
        world, flag = self._engine.world, self._split.flag
        split = self._trial(run_model, nullcontext())
        whole = self._trial(run_model, self._split.lifted())
        if world.any(split is None or whole is None):
            warn(f"the outputs under {flag} go unchecked, as the model has failed in a trial.")
            return
        different = self._differing(split, whole)
        if not world.any(bool(different)):
            return
        if world.any(bool(self._differing(split, self._trial(run_model, nullcontext())))):
            warn(f"the outputs under {flag} go unchecked, as the model is random in eval mode.")
            return
        first = next(names[0] for names in world.all_gather(different) if names)
        raise AuditError(
            f"{flag} changes the output of {first}. {self._split.rule} The nearest layout that "
            f"works is {flag} 1."
        )

    def before_pass(self, this_pass: Pass) -> None:
        if not self._has_run:
            self.check(this_pass.run_again)

    def before_micro_batch(self, micro: MicroBatch) -> None:
        pass

    def after_pass(self, this_pass: Pass) -> None:
        pass

    def _trial(
        self, run_model: Callable[[], object], way: AbstractContextManager
    ) -> Samples | None:
        """A sample of the first output under each name, or None if the model cannot run."""
        outputs: Samples = {}

        def keep(name: str, output: torch.Tensor) -> None:
            outputs.setdefault(name, sample_of(output))

        owners = [self._task, *self._model.modules()]
        with (
            keeping_process_state(),
            keeping_generators(owners),
            keeping_attributes(owners),
            torch.compiler.set_stance("force_eager"),
            torch.no_grad(),
            way,
            self._split.showing_outputs(keep),
        ):
            for module in self._model.modules():
                module.training = False
            try:
                run_model()
            except (RuntimeError, ValueError, IndexError, AssertionError):
                return None
        return outputs

    def _differing(self, found: Samples | None, expected: Samples | None) -> list[str]:
        found, expected, config = found or {}, expected or {}, self._engine.config
        names = [name for name in found if name in expected]
        return [name for name in names if differ(found[name], expected[name], config)]


def sample_of(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor.detach().flatten()
    # An odd stride does not keep to one column of a matrix whose width is a power of two.
    stride = len(values) // _SAMPLED_VALUES | 1
    return values[::stride].real.to(torch.float32, copy=True)


def differ(
    found: torch.Tensor, expected: torch.Tensor, config: TrainConfig, noise: float = 0.0
) -> bool:
    """By more than rounding."""
    if found.shape != expected.shape:
        return True
    tolerance = 1e-3 if config.precision == "fp32" and not config.tf32 else 0.1
    return bool((found - expected).norm() > tolerance * expected.norm() + noise)
