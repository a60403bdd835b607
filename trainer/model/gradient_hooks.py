"""A user's hooks on parameters must see the whole batch's gradient, not one micro-batch's share."""

from typing import Any

import torch
from torch import nn

from ..errors import TrainerError
from .attached import do_nothing
from .shards import Shard
from .whole import WholeWeights

_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")


class GradientHooks:
    """Holds them back during the backward passes, and runs them on the reduced gradient."""

    def __init__(self, built: dict[str, nn.Parameter]) -> None:
        self._users = {key for p in built.values() for key in _keys(p)}
        self.came_with_model = bool(self._users)
        self._engines: set[int] = set()
        self._tensors: list[tuple[str, Shard, nn.Parameter]] = []
        self._due: set[str] = set()
        self._held: list[tuple[dict[int, Any], dict[int, Any]]] = []

    def attach(self, shards: dict[str, Shard]) -> None:
        """Call this once the engine has added hooks of its own."""
        for name, shard in shards.items():
            tensors = {id(tensor): tensor for tensor in (shard.built, shard.parameter)}
            self._tensors += [(name, shard, tensor) for tensor in tensors.values()]
        self._engines = {key for _, _, p in self._tensors for key in _keys(p)} - self._users

    def hold(self, is_plain: bool) -> set[str]:
        """Returns whose hooks now wait. In a plain loop's own backward pass, they need not."""
        for name, shard, tensor in self._tensors:
            tables: Any = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
            for table in tables:
                hooks = table and self._users_in(table)
                if hooks and not (is_plain and shard.master is shard.parameter):
                    self._due.add(name)
                    self._held.append((table, hooks))
                    table.update(dict.fromkeys(hooks, do_nothing))
        return self._due

    def release(self) -> None:
        while self._held:
            table, hooks = self._held.pop()
            table.update({key: hook for key, hook in hooks.items() if key in table})

    @property
    def are_due(self) -> bool:
        return bool(self._due)

    def run(self, whole: WholeWeights, repeated: set[str], earlier: dict[Shard, Any]) -> None:
        """On a pass's gradients. Those of `earlier` passes that this adds in are taken out.

        A plain loop would run the hooks of `repeated` on each of several parts of the gradient.
        """
        due, self._due = self._due, set()
        for name, shard, tensor in self._tensors:
            if name not in due or shard.gradient() is None or not self._has_users(tensor):
                continue
            before = (
                shard.assemble(earlier.pop(shard).to(shard.dtype)) if shard in earlier else None
            )
            with whole([shard]), torch.no_grad():
                total: Any = shard.whole.grad
                parts = [8 * total, -7 * total] if name in repeated else []
                in_parts = self._accumulate(tensor, shard.whole, before, parts)
                at_once = self._accumulate(tensor, shard.whole, before, [total])
                is_comparable = parts and at_once is not None
                if is_comparable and (in_parts - at_once).norm() > 1e-4 * at_once.norm():
                    raise TrainerError(
                        f"{name} gets several gradients in one pass, and its hook gives another "
                        "result on their sum. Pass use_reentrant=False to checkpoint, or edit the "
                        "gradient in a callback's before_update."
                    )

    def _accumulate(self, hooked: torch.Tensor, weight: Any, before: Any, parts: list[Any]) -> Any:
        """What autograd does with each gradient that arrives."""
        weight.grad = before
        for part in parts:
            for hook in self._users_in(hooked._backward_hooks).values():
                part = part if (replaced := hook(part)) is None else replaced
            weight.grad = part if weight.grad is None else weight.grad + part
            for hook in self._users_in(hooked._post_accumulate_grad_hooks).values():
                hook(weight)
        return weight.grad

    def _has_users(self, tensor: torch.Tensor) -> bool:
        return not self._engines.issuperset(_keys(tensor))

    def _users_in(self, table: dict[int, Any] | None) -> dict[int, Any]:
        if not table:
            return {}
        return {k: h for k, h in table.items() if k not in self._engines}


def _keys(tensor: torch.Tensor) -> list[int]:
    return [key for name in _TABLES for key in getattr(tensor, name) or ()]
