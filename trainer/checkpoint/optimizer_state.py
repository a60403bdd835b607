"""The optimizer's part of a checkpoint, keyed by parameter name so that any backend can load it."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import torch

from .. import state_json
from ..errors import TrainerError
from ..optim.masters import AllMasters, is_per_element
from .fingerprints import refuse
from .format import Checkpoint
from .optimizer_attributes import attributes_of, pack, unpack
from .tensor_subclasses import flattened, is_subclass, rebuild
from .tensors import Collection, TensorState, entry_of, whole_entry

_NOT_VALUES = ("params", "param_names", "lr")  # the schedule restores the rate


def stored_name(kind: str, optimizer: str) -> str:
    """Of what belongs to one optimizer: a key of state.json, and the start of files' names."""
    return f"{kind}-{optimizer}" if optimizer else kind


def check_same_optimizers(checkpoint: Checkpoint, optimizers: Mapping[str, Any]) -> None:
    saved = {
        key.partition("-")[2]: state["class"]
        for key, state in checkpoint.state.items()
        if key.partition("-")[0] == "optimizer"
    }
    built = {name: type(optimizer).__name__ for name, optimizer in optimizers.items()}
    if saved != built:
        before, now = (
            ", ".join(f"{kind} as {name}" if name else kind for name, kind in each.items())
            for each in (saved, built)
        )
        raise refuse(
            checkpoint,
            f"the optimizer was {before} and is now {now} (if the run changed it by itself, let "
            "build_optimizer return the later one)",
        )


class OptimizerState(TensorState):
    def __init__(self, all_masters: AllMasters, name: str) -> None:
        self._all_masters = all_masters
        self.masters = all_masters[name]
        self.shards = self.masters.shards
        self._built_optimizer, self._built_members = self.optimizer, self._members()
        self.was_replaced = False
        self.label = stored_name("optimizer", name)
        self._files: list[torch.Tensor] = []
        self._built = [_encoded(values) for values in self._running_values()]
        self._saved_groups: list[dict[str, Any]] = []
        self._saved_members: dict[int, list[str]] = {}
        self._waiting: dict[str, dict[str, Any]] = {}
        """The saved state of their parameters, kept apart from any that a new group is given."""

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.masters.optimizer

    def tensors(self) -> dict[str, Collection]:
        """After `state_dict`, which numbers the tensors that it finds in attributes."""
        collections: dict[str, Collection] = {}
        for place, tensor in enumerate(self._files):
            collections.setdefault(f"{self.label}_attributes", {})[str(place)] = whole_entry(tensor)
        for name, shard in self.shards.items():
            for kind, value in self._state_of(name).items():
                if is_per_element(shard, kind, value):
                    # Whole state may have any shape, as Adafactor's does.
                    entry = entry_of(shard, value) if self._is_sharded(name) else whole_entry(value)
                    collections.setdefault(f"{self.label}.{kind}", {})[name] = entry
        return collections

    def state_dict(self) -> dict[str, Any]:
        self._all_masters.follow_optimizers()
        self.was_replaced |= self.optimizer is not self._built_optimizer
        scalars = {
            name: {
                kind: value.cpu().clone() if isinstance(value, torch.Tensor) else value
                for kind, value in self._state_of(name).items()
                if not is_per_element(shard, kind, value)
            }
            for name, shard in self.shards.items()
        }
        # Only what has changed since it was built, so that a new setting still takes effect.
        attributes, *groups = (
            {
                key: values[key]
                for key, text in _encoded(values).items()
                if built.get(key) != text or '"$file"' in text or '"$optimizer"' in text
            }
            for values, built in zip(self._running_values(), self._built, strict=False)
        )
        has_pieces = any(map(self._is_sharded, self.shards))
        if has_pieces and any(tensor.ndim for tensor in self._files):
            raise TrainerError(
                f"{type(self.optimizer).__name__} keeps tensors outside its `state`, which cannot "
                "be saved while they are sharded. Move them there, or drop `elementwise = True`."
            )
        groups = [] if self.was_replaced else groups
        members = self._members()[: len(groups)]
        added = [
            {**group, "params": self.masters.names_in(group)}
            for group in self.optimizer.param_groups[len(groups) :]
        ]
        return {
            "class": type(self.optimizer).__name__,
            "scalars": {name: values for name, values in scalars.items() if values},
            "shared": {k: v for k, v in self.optimizer.state.items() if isinstance(k, str)},
            "attributes": attributes,
            "groups": groups,
            "added_groups": added,
            "members": {n: new for n, new in enumerate(members) if new != self._built_members[n]},
            "was_replaced": self.was_replaced,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        optimizer = self.optimizer
        counts_on_device = optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
        for name, scalars in state["scalars"].items():
            tensor = self.masters.tensor_for(self.shards[name])
            device = tensor.device if counts_on_device else "cpu"
            for kind, value in scalars.items():
                is_tensor = isinstance(value, torch.Tensor)
                value = value.to(device, copy=True) if is_tensor else value
                optimizer.state[self.shards[name].parameter][kind] = value
        optimizer.state.update(state["shared"])
        for group, values in zip(optimizer.param_groups, state["groups"], strict=False):
            group.update(values)
        self._saved_groups = state["added_groups"]
        self._saved_members = state["members"]
        self.was_replaced = state["was_replaced"]

    def load_tensors(self, checkpoint: Checkpoint) -> None:
        for collection in checkpoint.collections():
            group, _, kind = collection.partition(".")
            if group != self.label:
                continue
            for name, value in checkpoint.read_all(collection):
                shard = self.shards[name]
                tensor = self.masters.tensor_for(shard)
                value = value if self.masters.steps_whole_tensors else shard.select(value)
                self.optimizer.state[shard.parameter][kind] = value.to(tensor.device, copy=True)
        for shard in self.shards.values():
            rebuild(self.optimizer.state.get(shard.parameter, {}))

        def file(place: int, is_on_cpu: bool) -> torch.Tensor:
            tensor = checkpoint.read(f"{self.label}_attributes", str(place))
            return tensor.to("cpu" if is_on_cpu else self.masters.world.device, copy=True)

        def parameter(name: str) -> torch.Tensor:
            return self.masters.tensor_for(self.shards[name])

        attributes = checkpoint.state[self.label]["attributes"]
        unpack(attributes, vars(self.optimizer), parameter, file)
        late = [*(group["params"] for group in self._saved_groups), *self._saved_members.values()]
        for name in chain(*late):
            if state := self.optimizer.state.pop(self.shards[name].parameter, None):
                self._waiting[name] = state

    def restore_added_groups(self) -> None:
        """After the callbacks have started, as one of them may add these again by itself."""
        self._all_masters.follow_optimizers()
        if self.was_replaced:
            self.optimizer.param_groups.clear()
        for number, names in self._saved_members.items():
            parameters = [self.shards[name].parameter for name in names]
            self.optimizer.param_groups[number]["params"][:] = parameters
        groups = {tuple(self.masters.names_in(g)): g for g in self.optimizer.param_groups}
        for saved in self._saved_groups:
            values = {key: value for key, value in saved.items() if key != "params"}
            if group := groups.get(tuple(saved["params"])):
                group.update(values)
            else:
                tensors = [self.shards[name].parameter for name in saved["params"]]
                self.optimizer.param_groups.append({**values, "params": tensors})
        self.masters.follow_optimizer()
        for name, state in self._waiting.items():
            self.optimizer.state[self.shards[name].parameter] = state

    def _members(self) -> list[list[str]]:
        return [self.masters.names_in(group) for group in self.optimizer.param_groups]

    def _state_of(self, name: str) -> dict[str, Any]:
        state = self.optimizer.state.get(self.shards[name].parameter, {})
        if self._is_sharded(name) and any(map(is_subclass, state.values())):
            raise TrainerError(
                f"{type(self.optimizer).__name__} keeps its state in a tensor subclass, which "
                "cannot be saved while it is sharded. Drop `elementwise = True`."
            )
        return flattened(state)

    def _is_sharded(self, name: str) -> bool:
        return self.shards[name].is_piece and not self.masters.steps_whole_tensors

    def _running_values(self) -> list[dict[str, Any]]:
        """Where else optimizers keep state: in attributes of their own, and in each group."""
        self._files = []
        attributes = pack(attributes_of(self.optimizer), self.masters.name_of, self._files)
        groups = self.optimizer.param_groups
        return [attributes, *({k: v for k, v in g.items() if k not in _NOT_VALUES} for g in groups)]


def _encoded(values: dict[str, Any]) -> dict[str, str]:
    """As text, which can be compared. What JSON cannot hold, such as a function, is no state."""
    texts = {}
    for key, value in values.items():
        with suppress(TrainerError):
            texts[key] = state_json.dumps(value)
    return texts
