"""Let the user's optimizer step the masters: the tensors that stand for the parameters here."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from ..distributed.world import World
from ..errors import TrainerError
from ..messages import notice
from ..model.shards import Shard
from ..model.whole import WholeWeights
from ..torch_internals import GLOBAL_STEP_HOOK_TABLES, step_hook_tables
from .optimizers import by_name
from .schedulers import rates_of

_ELEMENTWISE = {
    *("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "ASGD"),
    *("Adagrad", "Adadelta", "FusedAdam", "DeepSpeedCPUAdam"),
}
COUNTERS = ("step", "mu_product", "eta", "mu")
"""torch's per-parameter scalars, which a scalar parameter's other state could be taken for."""


class Masters:
    """The optimizer holds the model's parameters, as in a plain loop, except while it steps.

    One that may look at whole tensors, such as LARS or Muon, is then shown whole ones.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        shards: dict[str, Shard],
        whole: WholeWeights,
        world: World,
    ) -> None:
        self.optimizer, self.shards, self.whole, self.world = optimizer, shards, whole, world
        self.steps_whole_tensors = False
        self._has_pieces = any(shard.is_piece for shard in shards.values())
        self.are_the_parameters = all(s.master is s.parameter for s in shards.values())
        """If so, the optimizer steps the model's own tensors, as in a plain loop."""
        self._name_of = {
            id(tensor): name
            for name, shard in shards.items()
            for tensor in (shard.built, shard.parameter, shard.master, shard.whole)
        }
        self.held: list[Shard] = []
        self._held_ids: list[int] = []
        self._take_over(optimizer)

    def tensor_for(self, shard: Shard) -> nn.Parameter:
        """What the optimizer steps for a parameter."""
        return shard.whole if self.steps_whole_tensors else shard.master

    def name_of(self, tensor: Any) -> str | None:
        return self._name_of.get(id(tensor))

    def names_in(self, group: dict[str, Any]) -> list[str]:
        return [self._name_of[id(tensor)] for tensor in group["params"]]

    def follow_optimizer(self, optimizer: Any = None) -> None:
        """Take in new groups and step hooks, or another optimizer in this one's place."""
        if optimizer not in (None, self.optimizer):
            self._take_over(optimizer)
        if self._has_pieces and not self.steps_whole_tensors:
            self._choose_tensors()
        if self._held_ids != [id(p) for g in self.optimizer.param_groups for p in g["params"]]:
            known = set(self.held)
            self._hold_parameters()
            for key in [key for key in self.optimizer.state if id(key) in self._name_of]:
                if self.shards[self._name_of[id(key)]] not in known:
                    self._place_initial_state(key)

    def is_fused_adam(self) -> bool:
        """Whether the optimizer's `step` would call that kernel once a group, and do no more."""
        optimizer = self.optimizer
        if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
            return False
        for group in optimizer.param_groups:
            if not group["fused"] or group["amsgrad"]:
                return False
        if any(GLOBAL_STEP_HOOK_TABLES) or not has_plain_step(optimizer):
            return False
        return not self.steps_whole_tensors

    @contextmanager
    def in_the_optimizer(self, with_gradients: list[Shard]) -> Iterator[None]:
        """Inside, the optimizer's groups and state hold what `tensor_for` gives."""
        gathered = []
        if self.steps_whole_tensors:
            gathered = [shard for shard in self.held if shard.was_trainable]
            # The masters' gradients are the ones that have been clipped, and are in fp32.
            for shard in with_gradients:
                shard.set_gradient(shard.master.grad)
        with self.whole.gathering(gathered):
            self._swap_in(self.tensor_for)
            yield
            self._swap_in(lambda shard: shard.parameter)

    def _swap_in(self, tensor_of: Callable[[Shard], nn.Parameter]) -> None:
        state = self.optimizer.state
        for group in self.optimizer.param_groups:
            for place, old in enumerate(group["params"]):
                shard = self.shards[self._name_of[id(old)]]
                new = group["params"][place] = tensor_of(shard)
                if new is not old and old in state:
                    state[new] = state.pop(old)
                    if old.dtype != new.dtype == shard.dtype:
                        _widen(state[new], old.dtype, new.dtype)

    def _take_over(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer, self.held, self._held_ids = optimizer, [], []
        self.steps_whole_tensors = False
        self.follow_optimizer()

    def _choose_tensors(self) -> None:
        if is_elementwise(self.optimizer):
            return
        notice(
            f"{type(self.optimizer).__name__} may look at whole tensors, so every rank "
            "steps the whole model and keeps all of its state. If it treats each element by "
            "itself, set `elementwise = True` on it, and it will be sharded."
        )
        self.steps_whole_tensors = True
        for shard in self.held:
            if state := self.optimizer.state.get(shard.parameter):
                self.optimizer.state[shard.parameter] = {
                    kind: shard.assemble(value) if is_per_element(shard, kind, value) else value
                    for kind, value in state.items()
                }

    def _hold_parameters(self) -> None:
        groups, names = self.optimizer.param_groups, []
        for group in groups:
            if any(id(tensor) not in self._name_of for tensor in group["params"]):
                raise TrainerError(
                    "The optimizer has gained a parameter that is not the model's. Make it in "
                    "build_model, frozen until it is needed."
                )
            names += self.names_in(group)
            group["params"][:] = [self.shards[n].parameter for n in self.names_in(group)]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise TrainerError(f"{twice} is in the optimizer twice. Give it to one group only.")
        self.held = [self.shards[name] for name in names]
        self._held_ids = [id(tensor) for group in groups for tensor in group["params"]]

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
        self.optimizer.state[shard.parameter] = state


class OptimizerOwner(Protocol):
    optimizer: Any
    """One, or a dict of them. A callback may put another in its place."""


class AllMasters(dict[str, Masters]):
    """For each optimizer by its name. No two may hold the same parameter."""

    def __init__(
        self,
        owner: OptimizerOwner,
        shards: dict[str, Shard],
        whole: WholeWeights,
        world: World,
    ) -> None:
        optimizers = by_name(owner.optimizer)
        super().__init__({k: Masters(v, shards, whole, world) for k, v in optimizers.items()})
        self._owner, self._shards = owner, shards
        self._held: list[list[Shard]] = []
        self._left_out: dict[str, Shard] = {}
        self._has_noticed: set[str] = set()
        self.follow_optimizers()

    def rates(self) -> dict[str, float | None]:
        """Of each optimizer's first group."""
        optimizers = by_name(self._owner.optimizer)
        return {name: rates_of(each)[0] for name, each in optimizers.items()}

    def outside(self, name: str) -> list[Shard]:
        """The shards that the named optimizer does not hold."""
        self.follow_optimizers()
        held = set(self[name].held)
        return [shard for shard in self._shards.values() if shard not in held]

    def follow_optimizers(self) -> None:
        """Take in what a user's code has done to them, and name what is trainable but left out."""
        built = self._owner.optimizer
        optimizers = built if isinstance(built, dict) else {"": built}
        if optimizers.keys() != self.keys():
            raise TrainerError("The optimizers' names cannot change during a run.")
        for name, masters in self.items():
            masters.follow_optimizer(optimizers[name])
        held = [masters.held for masters in self.values()]
        if held != self._held:
            self._held = held
            self._find_left_out()
        trainable = [name for name, s in self._left_out.items() if s.parameter.requires_grad]
        if names := [name for name in trainable if name not in self._has_noticed]:
            notice(f"not in the optimizer, and so not updated: {', '.join(names)}.")
            self._has_noticed.update(names)

    def _find_left_out(self) -> None:
        self._left_out, held = {}, {name: set(masters.held) for name, masters in self.items()}
        for parameter, shard in sorted(self._shards.items()):
            owners = [name for name in held if shard in held[name]]
            if len(owners) > 1:
                raise TrainerError(
                    f"The optimizers {owners[0]} and {owners[1]} both hold {parameter}. Give each "
                    "parameter to one only."
                )
            if not owners:
                self._left_out[parameter] = shard


def _widen(state: dict[str, Any], half: torch.dtype, full: torch.dtype) -> None:
    """`load_state_dict` casts state to its parameter's type, which is not the master's."""
    for kind, value in state.items():
        if isinstance(value, torch.Tensor) and value.dtype == half:
            state[kind] = value.to(full)


def is_per_element(shard: Shard, kind: str, value: Any) -> bool:
    """Whether this item of a parameter's optimizer state is a tensor, and not just a number."""
    if not isinstance(value, torch.Tensor):
        return False
    return value.ndim > 0 or (not shard.shape and kind not in COUNTERS)


def has_plain_step(optimizer: Optimizer) -> bool:
    """Whether `step` runs its class's method and nothing else: no hook, and no wrapper."""
    if any(step_hook_tables(optimizer)):
        return False
    # A scheduler wraps the class's own method, which is harmless.
    wrapper = vars(optimizer).get("step")
    return wrapper is None or getattr(wrapper, "__wrapped__", None) is type(optimizer).step


def is_elementwise(optimizer: Optimizer) -> bool:
    """Whether it is known to treat each element by itself, and so may step slices of tensors."""
    if "elementwise" in vars(optimizer):
        return bool(vars(optimizer)["elementwise"])
    if not has_plain_step(optimizer):
        return False
    if hasattr(optimizer, "elementwise"):
        return bool(optimizer.elementwise)
    step = inspect.unwrap(type(optimizer).step)
    return (
        step.__module__.startswith(("torch.optim.", "deepspeed."))
        and step.__qualname__.partition(".")[0] in _ELEMENTWISE
    )
