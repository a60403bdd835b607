"""Let a user's code see whole weights and gradients, however they are sharded or rounded."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from ..errors import TrainerError
from .shards import Shard


class WholeWeights:
    """Every rank must make the same calls, as each gathers or scatters tensors."""

    def __init__(self, shards: dict[str, Shard]) -> None:
        self.shards = shards
        self.gathered: dict[Shard, torch.Tensor] = {}
        """Those that are whole now, each with what its `whole` tensor holds at other times."""
        self.pause_gathering: Callable[[], AbstractContextManager] = nullcontext
        """Keeps the library's own work from being taken for a user's touch of a parameter."""
        self.gathers_on_demand = False
        """An engine that gathers whatever a user's code touches sets this, and the above."""
        self._displaced: dict[Shard, nn.Parameter] = {}
        self._shards_in: dict[nn.Module, list[Shard]] = {}
        for shard in shards.values():
            for module, _ in shard.owners:
                self._shards_in.setdefault(module, []).append(shard)

    def of_modules(self, modules: Iterable[nn.Module], recurse: bool = True) -> list[Shard]:
        parts = (part for module in modules for part in (module.modules() if recurse else [module]))
        return [shard for part in parts for shard in self._shards_in.get(part, ())]

    @contextmanager
    def gathering(self, shards: Iterable[Shard]) -> Iterator[None]:
        """Inside, the model holds these whole. What is written to them is kept."""
        wanted = list(shards)
        with self.pause_gathering():
            added = self._gather_into_model(wanted)
        try:
            yield
        except Exception:
            self.scatter(added)
            raise
        with self.pause_gathering():
            self.scatter(added)

    @contextmanager
    def scattered(self) -> Iterator[None]:
        """For the library's own work, which expects every weight to be in its shard."""
        with self.pause_gathering():
            gathered = list(self.gathered)
            self.scatter(gathered)
            yield
            self._gather_into_model(gathered)

    def gather_one(self, shard: Shard) -> bool:
        """Fill `shard.whole`. If this rank has it already, only help the others: return False."""
        is_new, whole = shard not in self.gathered, shard.whole
        if is_new:
            shard.follow_model()
        else:
            _store(shard)
        is_in_place = whole is shard.parameter and shard.is_replicated
        weight = whole.data if is_in_place else shard.assemble(shard.weight())
        if not shard.is_whole_in_model:
            # On a single rank, assembling gives the shard's own memory, which must not be shared.
            weight = weight.clone()
        if (gradient := shard.gradient()) is not None:
            gradient = shard.assemble(gradient.to(shard.dtype))
        if is_new:
            self.gathered[shard] = whole.data
            whole.grad, whole.data = None, weight
            whole.requires_grad_(shard.parameter.requires_grad).grad = gradient
        return is_new

    def scatter(self, shards: Iterable[Shard]) -> None:
        """Keep what was written to these, and put them back."""
        for shard in shards:
            contents_before, weight = self.gathered.pop(shard), shard.whole.data
            _store(shard)
            if shard.whole is not shard.master:
                shard.whole.grad, shard.whole.data = None, contents_before
            held = self._displaced.pop(shard, _held_by_model(shard))
            _install(shard, held)
            # In an evaluation, the engine has a gathered copy in use.
            if type(held) is nn.Parameter and not shard.is_whole_in_model and held.numel():
                held.data.copy_(weight)
            shard.follow_model()

    def _gather_into_model(self, shards: list[Shard]) -> list[Shard]:
        added = []
        for shard in shards:
            if shard not in self.gathered and shard.master is not shard.parameter:
                self.gather_one(shard)
                self._displaced[shard] = _held_by_model(shard)
                _install(shard, shard.whole)
                added.append(shard)
        return added


def _store(shard: Shard) -> None:
    weight, gradient = shard.whole.data, shard.whole.grad
    shard.parameter.requires_grad_(shard.whole.requires_grad)
    if weight.shape == shard.shape:
        shard.write(weight)
    elif weight.numel():  # DeepSpeed's GatheredParameters leaves none, having stored it itself
        raise TrainerError(f"A weight of shape {shard.shape} cannot take on {tuple(weight.shape)}.")
    shard.set_gradient(None if gradient is None else shard.select(gradient).clone())


def _held_by_model(shard: Shard) -> Any:
    module, name = shard.owners[0]
    return module._parameters.get(name, shard.parameter)


def _install(shard: Shard, parameter: nn.Parameter) -> None:
    for module, name in shard.owners:
        if module._parameters.get(name, parameter) is not parameter:
            setattr(module, name, parameter)
