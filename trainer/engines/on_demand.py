"""Give a user's code a whole parameter when it touches one that is sharded at that moment.

Left alone it would get an empty tensor or a DTensor, and a write such as `weight[0] = 0` or a sum
over all parameters would go wrong without a word.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..distributed.world import World
from ..errors import TrainerError
from ..messages import warn
from ..model.checksums import refuse_different_weights
from ..model.shards import Shard
from ..model.whole import WholeWeights
from ..torch_internals import (
    ATTRIBUTES_WITHOUT_VALUES,
    current_function_mode,
    tree_leaves,
    tree_map_only,
    users_of_storage,
    users_of_tensor,
    without_function_mode,
)

_SIZES = {"shape", "size", "numel", "nelement", "dim", "ndim", "ndimension", "stride", "__len__"}
_NEED_NO_VALUES = {
    *("device", "dtype", "layout", "requires_grad", "requires_grad_", "is_leaf", "grad_fn"),
    *("is_cuda", "is_cpu", "is_meta", "is_sparse", "is_floating_point", "is_complex", "__hash__"),
    *("element_size", "itemsize", "register_hook", "register_post_accumulate_grad_hook"),
    *ATTRIBUTES_WITHOUT_VALUES,
}
_MAKERS = {"new", "new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"}


class _Substitution(TorchFunctionMode):
    """Runs each torch function with other tensors in place of the parameters that it is given."""

    def __init__(self, shards: dict[str, Shard]) -> None:
        super().__init__()
        self._shard_of = {id(p): s for s in shards.values() for p in (s.built, s.parameter)}

    def substitutes(self, shards: list[Shard], function: str) -> dict[Shard, torch.Tensor]:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves = [*args, *kwargs.values()]
        if any(isinstance(leaf, list | tuple | dict) for leaf in leaves):
            leaves = tree_leaves(leaves)
        touched = [shard for leaf in leaves if (shard := self._shard_of.get(id(leaf)))]
        if not touched:
            return func(*args, **kwargs)
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        if name in _SIZES:
            return func(torch.empty(touched[0].shape, device="meta"), *args[1:], **kwargs)
        if name in _MAKERS and id(args[0]) in self._shard_of:
            like = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
            return func(like, *args[1:], **kwargs)
        tensors = self.substitutes(touched, name)
        # A DTensor's own method would not return a Parameter.
        if name == "__deepcopy__":
            return copy.deepcopy(tensors[touched[0]])

        def substitute(tensor: torch.Tensor) -> torch.Tensor:
            shard = self._shard_of.get(id(tensor))
            return tensor if shard is None else tensors.get(shard, tensor)

        args, kwargs = tree_map_only(torch.Tensor, substitute, (args, kwargs))
        return func(*args, **kwargs)

    @property
    def is_active(self) -> bool:
        return current_function_mode() is self


class GatherOnDemand(_Substitution):
    """Between the passes, as in a callback. What is written to a weight or a gradient is kept.

    One rank alone may touch a parameter, to log it, say. It then asks the others for their pieces,
    and they answer until every rank is done.
    """

    KEPT_BYTES = 2**28
    """Past this, the whole tensors that nothing refers to any more are released."""

    def __init__(self, whole: WholeWeights, world: World) -> None:
        super().__init__(whole.shards)
        self._whole, self._world = whole, world
        self._shards = list(whole.shards.values())
        self._group = world.own_group("gather on demand", world.timeout)
        self._references: dict[Shard, int] = {}
        """Those gathered here, each with its count of references before any user had one."""
        self._kept: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        self._has_gathered = self._has_warned = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        if self.is_active:
            yield
            return
        with self:
            yield
        self._finish()

    @contextmanager
    def paused(self) -> Iterator[None]:
        if not self.is_active:
            yield
            return
        with without_function_mode():
            self._finish()
            yield

    def substitutes(self, shards: list[Shard], function: str) -> dict[Shard, torch.Tensor]:
        gathered = self._whole.gathered
        if function not in _NEED_NO_VALUES:
            for shard in shards:
                is_sharded = not shard.is_replicated or (function == "grad" and shard.is_piece)
                # Another rank may have asked for another parameter first.
                while is_sharded and shard not in gathered:
                    self._answer(self._shards.index(shard) + 1, spared=shards)
        # A hook goes on the parameter itself, as it must outlast the whole tensor.
        is_hook = function.startswith("register_")
        return {s: s.whole if s in gathered and not is_hook else s.parameter for s in shards}

    def _answer(self, own_request: int, spared: list[Shard]) -> bool:
        """Gather the parameter that any rank asks for. Returns whether one did."""
        request = int(self._world.max([own_request], self._group)[0])
        if request:
            self._has_gathered = True
            if sum(shard.whole.nbytes for shard in self._references) > self.KEPT_BYTES:
                unused = [s for s, count in self._references.items() if _references(s) <= count]
                self._release([shard for shard in unused if shard not in spared])
            shard = self._shards[request - 1]
            if self._whole.gather_one(shard):
                self._references[shard] = _references(shard)
        return bool(request)

    def _finish(self) -> None:
        while self._answer(0, spared=[]):
            pass
        if self._has_gathered:
            self._refuse_different_writes()
        self._check_kept_copies()
        self._release(list(self._references))

    def _refuse_different_writes(self) -> None:
        self._has_gathered = False
        weights = {name: s.whole for name, s in self._whole.shards.items() if s in self._references}
        refuse_different_weights(weights, self._world, self._group)

    def _check_kept_copies(self) -> None:
        """In a plain loop, a view that a callback keeps would go on being the weight."""
        for name, (weight, values) in list(self._kept.items()):
            if not torch.equal(weight, values):
                raise TrainerError(
                    f"A view of {name} from an earlier hook was written to, but here it is only a "
                    "copy. Keep the parameter itself, not its `.data` or a state dict's entry."
                )
            if not _has_views(weight):
                del self._kept[name]
        if not self._references:
            return
        for name, shard in self._whole.shards.items():
            is_copy = shard in self._references and not shard.is_whole_in_model
            if is_copy and _has_views(shard.whole):
                if not self._has_warned:
                    warn(
                        f"a callback keeps a view of {name}. Here that is a copy, which "
                        "does not follow the weight. Keep the parameter itself, or a clone."
                    )
                    self._has_warned = True
                self._kept[name] = (shard.whole.data, shard.whole.data.clone())

    def _release(self, shards: list[Shard]) -> None:
        self._whole.scatter(shards)
        for shard in shards:
            del self._references[shard]


def _has_views(tensor: torch.Tensor) -> bool:
    return users_of_storage(tensor) > users_of_storage(torch.empty(1))  # 1 or 2, by torch's version


def _references(shard: Shard) -> int:
    """To the whole weight and gradient, and to their memory, from Python or from a graph."""
    tensors = [shard.whole, *([] if shard.whole.grad is None else [shard.whole.grad])]
    in_memory = sum(map(users_of_storage, tensors))
    in_graphs = users_of_tensor(shard.whole)
    return in_memory + in_graphs + sum(map(sys.getrefcount, tensors[1:]))


class CopyOnDemand(_Substitution):
    """In a forward pass, outside the blocks: a block's weight is replaced by a whole copy."""

    def __init__(self, shards: dict[str, Shard], copy_of: Callable[[Shard], nn.Parameter]) -> None:
        super().__init__(shards)
        self._copy_of = copy_of

    def substitutes(self, shards: list[Shard], function: str) -> dict[Shard, torch.Tensor]:
        if function in _NEED_NO_VALUES:
            return {}
        return {shard: self._copy_of(shard) for shard in shards}
