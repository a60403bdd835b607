"""Let the user's optimizer step the masters: the tensors that stand for the parameters here."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..errors import TrainerError, notify
from ..optim.optimizers import is_elementwise, step_optimizer
from ..world import World
from .shards import Shard
from .whole import WholeWeights

COUNTERS = ("step", "mu_product", "eta", "mu")
"""torch's per-parameter scalars, which a scalar parameter's other state could be taken for."""


class Masters:
    """An optimizer that may look at whole tensors, such as LARS or Muon, is shown whole ones."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        shards: dict[str, Shard],
        whole: WholeWeights,
        world: World,
    ) -> None:
        self.optimizer, self.shards, self.whole, self.world = optimizer, shards, whole, world
        self.steps_whole_tensors = False
        self.unused_get_zeros = False
        """For a run begun under that rule. Otherwise a parameter without a gradient rests."""
        self.stepped: list[Shard] = []
        """Those whose masters have a gradient now."""
        self._has_pieces = any(shard.is_piece for shard in shards.values())
        self._name_of = {
            id(tensor): name
            for name, shard in shards.items()
            for tensor in (shard.built, shard.parameter, shard.master, shard.whole)
        }
        self._held: list[Shard] = []
        self._held_ids: list[int] = []
        self._left_out: dict[str, Shard] = {}
        self._has_noticed: set[str] = set()
        self._choose_tensors()
        for built in [key for key in optimizer.state if id(key) in self._name_of]:
            self._place_initial_state(built)
        self.follow_optimizer()

    def tensor_for(self, shard: Shard) -> nn.Parameter:
        """What the optimizer holds for a parameter, and keys its state by."""
        return shard.whole if self.steps_whole_tensors else shard.master

    def names_in(self, group: dict[str, Any]) -> list[str]:
        return [self._name_of[id(tensor)] for tensor in group["params"]]

    def follow_optimizer(self) -> None:
        """Take in new groups and step hooks, and name what is trainable but left out."""
        groups = self.optimizer.param_groups
        if self._choose_tensors() or self._held_ids != [id(p) for g in groups for p in g["params"]]:
            self._hold_own_tensors()
            for key in [key for key in self.optimizer.state if id(key) in self._name_of]:
                if key is not self.tensor_for(self.shards[self._name_of[id(key)]]):
                    self._place_initial_state(key)
        trainable = [name for name, s in self._left_out.items() if s.parameter.requires_grad]
        if names := [name for name in trainable if name not in self._has_noticed]:
            notify(f"Notice: not in the optimizer, and so not updated: {', '.join(names)}.")
            self._has_noticed.update(names)

    def take_gradients(self) -> list[Shard]:
        self.follow_optimizer()
        self.stepped = []
        for shard in self._held:
            gradient = shard.gradient()
            if gradient is None and self.unused_get_zeros and shard.parameter.requires_grad:
                gradient = self._zeros_for(shard)
            if gradient is not None:
                if not shard.was_trainable:  # frozen, but a callback has given it a gradient
                    shard.unfreeze()
                if shard.master is not shard.parameter:
                    shard.master.grad = gradient.to(shard.master)
                self.stepped.append(shard)
        return self.stepped

    def step(self) -> None:
        if not self.steps_whole_tensors:
            step_optimizer(self.optimizer)
            return
        for shard in self.stepped:  # as they are now: clipped, and in fp32
            shard.set_gradient(shard.master.grad)
        with self.whole(shard for shard in self._held if shard.was_trainable):
            step_optimizer(self.optimizer)

    def _choose_tensors(self) -> bool:
        """Returns whether the optimizer must now be moved from pieces to whole tensors."""
        if self.steps_whole_tensors or not self._has_pieces or is_elementwise(self.optimizer):
            return False
        notify(
            f"Notice: {type(self.optimizer).__name__} may look at whole tensors, so every rank "
            "steps the whole model and keeps all of its state. If it treats each element by "
            "itself, set `elementwise = True` on it, and it will be sharded."
        )
        self.steps_whole_tensors = True
        for shard in self._held:
            if state := self.optimizer.state.pop(shard.master, None):
                self.optimizer.state[shard.whole] = {
                    kind: shard.assemble(value) if is_per_element(shard, kind, value) else value
                    for kind, value in state.items()
                }
        return True

    def _hold_own_tensors(self) -> None:
        groups, names = self.optimizer.param_groups, []
        for group in groups:
            if any(id(tensor) not in self._name_of for tensor in group["params"]):
                raise TrainerError(
                    "The optimizer has gained a parameter that is not the model's. Make it in "
                    "build_model, frozen until it is needed."
                )
            names += self.names_in(group)
            group["params"][:] = [self.tensor_for(self.shards[n]) for n in self.names_in(group)]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise TrainerError(f"{twice} is in the optimizer twice. Give it to one group only.")
        self._held = [self.shards[name] for name in names]
        self._held_ids = [id(tensor) for group in groups for tensor in group["params"]]
        self._left_out = {name: self.shards[name] for name in self.shards.keys() - set(names)}
        self._left_out = dict(sorted(self._left_out.items()))

    def _place_initial_state(self, built: torch.Tensor) -> None:
        """Some optimizers make state as they gain a group, from rank 0's weights or from none."""
        shard, state = self.shards[self._name_of[id(built)]], self.optimizer.state.pop(built)
        tensor = self.tensor_for(shard)
        for kind, value in state.items():
            if not is_per_element(shard, kind, value):
                continue
            device = self.world.device
            value = torch.empty_like(value, device=device) if value.is_meta else value.to(device)
            if self.world.size > 1:
                dist.broadcast(value := value.detach().contiguous(), src=0)
            if shard.is_piece and not self.steps_whole_tensors:
                value = shard.select(value).to(tensor.device, copy=True)
            state[kind] = value
        self.optimizer.state[tensor] = state | self.optimizer.state[tensor]  # a checkpoint's wins

    def _zeros_for(self, shard: Shard) -> torch.Tensor | None:
        if "zeros" not in self._has_noticed:
            notify(
                "Notice: in this run, begun by samestep 1.0, a parameter that a step leaves unused "
                "gets a zero gradient, so momentum and decay move it. In a new run it rests."
            )
            self._has_noticed.add("zeros")
        shard.set_gradient(torch.zeros_like(shard.master))
        return shard.gradient()


def is_per_element(shard: Shard, kind: str, value: Any) -> bool:
    """Whether this item of a parameter's optimizer state is a tensor, and not just a number."""
    if not isinstance(value, torch.Tensor):
        return False
    return value.ndim > 0 or (not shard.shape and kind not in COUNTERS)
