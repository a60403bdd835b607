"""A user's hooks on parameters must see the whole batch's gradient, not one micro-batch's share."""

from typing import Any

import torch
from torch import nn

from .attached import do_nothing
from .shards import Shard
from .whole import WholeWeights

_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")


class GradientHooks:
    """Holds them back during the backward passes, and runs them once before the update."""

    def __init__(self, built: dict[str, nn.Parameter]) -> None:
        self._users = {key for p in built.values() for key in _keys(p)}
        self._engines: set[int] = set()
        self._tensors: list[tuple[Shard, nn.Parameter]] = []
        self._has_any = False
        self._held: list[tuple[dict[int, Any], dict[int, Any]]] = []

    def attach(self, shards: dict[str, Shard]) -> None:
        """Call this once the engine has added hooks of its own."""
        for shard in shards.values():
            tensors = {id(tensor): tensor for tensor in (shard.built, shard.parameter)}
            self._tensors += [(shard, tensor) for tensor in tensors.values()]
        self._engines = {key for _, p in self._tensors for key in _keys(p)} - self._users

    def hold(self) -> None:
        for _, tensor in self._tensors:
            for table in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks):
                if table and (hooks := self._users_in(table)):
                    self._has_any = True
                    self._held.append((table, hooks))
                    table.update(dict.fromkeys(hooks, do_nothing))

    def release(self) -> None:
        while self._held:
            table, hooks = self._held.pop()
            table.update({key: hook for key, hook in hooks.items() if key in table})

    def run(self, whole: WholeWeights) -> None:
        for shard, tensor in self._tensors if self._has_any else ():
            before = self._users_in(tensor._backward_hooks).values()
            after = self._users_in(tensor._post_accumulate_grad_hooks).values()
            if (before or after) and shard.gradient() is not None:
                with whole([shard]), torch.no_grad():
                    for hook in before:
                        if (replaced := hook(shard.whole.grad)) is not None:
                            shard.whole.grad = replaced
                    for hook in after:
                        hook(shard.whole)

    def _users_in(self, table: dict[int, Any] | None) -> dict[int, Any]:
        if not table:
            return {}
        return {k: h for k, h in table.items() if k not in self._engines}


def _keys(tensor: torch.Tensor) -> list[int]:
    return [key for name in _TABLES for key in getattr(tensor, name) or ()]
