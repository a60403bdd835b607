"""The audits of what a program does to its model, as the loop and the checkpoints see them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import nn

from ..engines.base import Engine
from ..model.checksums import refuse_different_weights
from ..model.passes import PassObserver
from .buffer_writes import BufferWriteAudit
from .forward_writes import ForwardWriteAudit
from .split_outputs import SplitOutputsAudit


class ModelAudits:
    def __init__(self, task: object, model: nn.Module, engine: Engine) -> None:
        self._engine = engine
        self._weights = ForwardWriteAudit(engine)
        self._buffers = BufferWriteAudit(model, engine.world, engine.reducer.is_ordered)
        self._of_outputs = [SplitOutputsAudit(task, model, engine, each) for each in engine.splits]
        self._of_splits: list[PassObserver] = [*self._of_outputs]
        if engine.tensor_split:
            from .split_gradients import SplitGradientsAudit

            self._of_splits.append(SplitGradientsAudit(engine, engine.tensor_split))
        self._last_audited_step: int | None = None
        """It stays None in a run that splits no batch, where an unaudited write does no harm."""
        self.standing_observers: list[PassObserver] = []
        """Those that this program needs in the steps between the audits. For most, it is none."""
        self._choose_standing_observers()

    @contextmanager
    def auditing(self, step: int) -> Iterator[list[PassObserver]]:
        """Gives the observers for a step that is to be audited."""
        self._engine.needs_structure_check = True
        last = self._last_audited_step
        self._weights.follows_unaudited_steps = last is not None and step > last + 1
        yield [*self._of_splits, self._weights, self._buffers]
        self._last_audited_step = step if self._weights.has_seen_a_split_pass else None
        self._choose_standing_observers()

    def check_split_outputs(self, function: Callable[[nn.Module], object]) -> None:
        """For a launch that takes no step."""
        for audit in self._of_outputs:
            with self._engine.in_shards():
                audit.check(function)

    def around_evaluation(self) -> AbstractContextManager:
        merger = self._weights.merger
        return merger.around_evaluation() if merger else nullcontext()

    def around_trial(self) -> AbstractContextManager:
        """What a trial writes to the weights that are known to be written is undone."""
        merger = self._weights.merger
        return merger.undone() if merger else nullcontext()

    @contextmanager
    def around_save(self) -> Iterator[None]:
        """A checkpoint takes each weight from one rank, so it must not be a mixture of several."""
        with self._engine.in_shards(checks_structure=True):
            if self._engine.world.size > 1:
                refuse_different_weights(self._weights.weights, self._engine.world)
            yield

    def state_dict(self) -> dict[str, Any]:
        return {"last_step": self._last_audited_step, "forward_writes": self._weights.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._last_audited_step = state["last_step"]
        self._weights.load_state_dict(state["forward_writes"])
        self._choose_standing_observers()

    def _choose_standing_observers(self) -> None:
        self.standing_observers = []
        if self._weights.merger:
            self.standing_observers.append(self._weights.merger)
        if self._buffers.is_deterministic:
            self.standing_observers.append(self._buffers)
