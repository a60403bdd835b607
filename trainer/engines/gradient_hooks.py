"""A user's hooks on parameters must see the whole batch's gradient, not one micro-batch's share."""

from collections.abc import Callable

import torch
from torch import nn

from ..errors import TrainerError
from ..model.attached import do_nothing
from ..model.shards import Shard
from ..model.whole import WholeWeights
from ..torch_internals import HookTable, gradient_hook_tables, without_torch_function


class GradientHooks:
    """Holds them back during the backward passes, and runs them on the reduced gradient."""

    def __init__(self, built: dict[str, nn.Parameter]) -> None:
        self._first_keys = {key for parameter in built.values() for key in _hook_keys(parameter)}
        self.came_with_model = bool(self._first_keys)
        self._engines_keys: set[int] = set()
        self._tensors: list[tuple[str, Shard, nn.Parameter]] = []
        """What a user may have put a hook on: each parameter as it was built, and as it is now."""
        self._due: set[str] = set()
        self._held: list[tuple[HookTable, HookTable]] = []
        """Each table from which hooks were taken, with those hooks."""

    def attach(self, shards: dict[str, Shard]) -> None:
        """Call this once the engine has added hooks of its own."""
        for name, shard in shards.items():
            self._tensors.append((name, shard, shard.built))
            if shard.parameter is not shard.built:
                self._tensors.append((name, shard, shard.parameter))
        keys = {key for _, _, tensor in self._tensors for key in _hook_keys(tensor)}
        self._engines_keys = keys - self._first_keys

    def hold(self) -> set[str]:
        """Switch the user's hooks off. Returns the names of the parameters whose hooks now wait."""
        # A sharded engine looks at each use of a parameter here, which would take a while.
        with without_torch_function():
            tables = [(name, gradient_hook_tables(tensor)) for name, _, tensor in self._tensors]
        for name, tensors_tables in tables:
            for table in tensors_tables:
                if table and (hooks := self._users_hooks(table)):
                    self._due.add(name)
                    self._held.append((table, hooks))
                    table.update(dict.fromkeys(hooks, do_nothing))
        return self._due

    def run(
        self,
        whole: WholeWeights,
        repeated: set[str],
        earlier: dict[Shard, torch.Tensor],
        seed: Callable[[], None],
    ) -> None:
        """Switch the hooks on again, and run them on the pass's gradients.

        A hook after accumulation must see the `earlier` passes' gradient too, so that is added in
        here and taken out of the dict. The parameters in `repeated` got their gradient in several
        parts. `seed` makes the hooks draw the same numbers on every rank.
        """
        while self._held:
            table, hooks = self._held.pop()
            table.update({key: hook for key, hook in hooks.items() if key in table})
        due, self._due = self._due, set()
        if not due:
            return
        seed()
        for name, shard, tensor in self._tensors:
            has_hooks = not self._engines_keys.issuperset(_hook_keys(tensor))
            if name not in due or not has_hooks or shard.gradient() is None:
                continue
            before = None
            if shard in earlier:
                before = shard.assemble(earlier.pop(shard).to(shard.dtype))
            with whole.gathering([shard]), torch.no_grad():
                self._run_on(name, tensor, shard.whole, before, is_repeated=name in repeated)

    def _run_on(
        self,
        name: str,
        hooked: torch.Tensor,
        weight: nn.Parameter,
        before: torch.Tensor | None,
        is_repeated: bool,
    ) -> None:
        total = weight.grad
        assert total is not None
        # A plain loop would run the hooks on each part of a repeated gradient, but only the sum is
        # known here. That gives the same result if the hooks are linear. Two large parts of
        # opposite sign, which add up to the total, show whether they are.
        in_parts = None
        if is_repeated:
            in_parts = self._accumulate(hooked, weight, before, [8 * total, -7 * total])
        at_once = self._accumulate(hooked, weight, before, [total])
        if in_parts is None or at_once is None:
            return
        if (in_parts - at_once).norm() > 1e-4 * at_once.norm():
            raise TrainerError(
                f"{name} gets several gradients in one pass, and its hook gives another result on "
                "their sum. Pass use_reentrant=False to checkpoint, or edit the gradient in a "
                "callback's before_update."
            )

    def _accumulate(
        self,
        hooked: torch.Tensor,
        weight: nn.Parameter,
        before: torch.Tensor | None,
        parts: list[torch.Tensor],
    ) -> torch.Tensor | None:
        """Do what autograd does with each gradient that arrives."""
        hooks_before, hooks_after = map(self._users_hooks, gradient_hook_tables(hooked))
        weight.grad = before
        for part in parts:
            for hook in hooks_before.values():
                if (replaced := hook(part)) is not None:
                    part = replaced
            weight.grad = part if weight.grad is None else weight.grad + part
            for hook in hooks_after.values():
                hook(weight)
        return weight.grad

    def _users_hooks(self, table: HookTable | None) -> HookTable:
        return {key: hook for key, hook in (table or {}).items() if key not in self._engines_keys}


def _hook_keys(tensor: torch.Tensor) -> list[int]:
    return [key for table in gradient_hook_tables(tensor) for key in table or ()]
