"""Every private name of torch that the library uses, in one place.

When a new release of torch breaks the library, look here first. Two kinds of name are used freely
elsewhere, because torch documents them and much other code depends on them: the `_foreach_*`
operations, and a module's `_parameters`, `_buffers` and `_modules`.
"""

import ctypes
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.process import BaseProcess
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.autograd.graph import Node
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from torch.utils.data._utils.signal_handling import _remove_worker_pids

__all__ = ["tree_flatten", "tree_leaves", "tree_map_only", "tree_unflatten"]

HookTable = dict[int, Callable[..., Any]]


# Tensors

flatten_tensors = _flatten_dense_tensors
unflatten_tensors = _unflatten_dense_tensors
current_function_mode = _get_current_function_mode
without_function_mode = _pop_mode_temporarily
without_torch_function = torch._C.DisableTorchFunction

ATTRIBUTES_WITHOUT_VALUES = ("_backward_hooks", "_post_accumulate_grad_hooks", "_version", "_base")
"""Private attributes of a tensor that can be read without its values."""


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, outside autograd. A plain tensor is returned as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def users_of_storage(tensor: torch.Tensor) -> int:
    """A count that rises by one for each tensor that shares this one's memory."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def users_of_tensor(tensor: torch.Tensor) -> int:
    """A count that rises by one for each autograd graph that has saved this tensor."""
    return tensor._use_count()  # type: ignore[attr-defined]


# Autograd

gradient_hook_tables = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
"""Of a tensor: the hooks before its gradient is accumulated, and those after. Each may be None."""

reduction_of = attrgetter("_saved_reduction")
class_weights_of = attrgetter("_saved_weight")
"""These two are of the node of an `nll_loss`, in which `cross_entropy` also ends."""


def labels_of(node: Any) -> tuple[torch.Tensor, int]:
    """Of such a node, with the label that it ignores. autograd returns that without its sign."""
    return node._saved_target, ctypes.c_int64(node._saved_ignore_index).value


def next_backward_priority() -> int:
    """Autograd numbers its nodes as they are made, and runs those with higher numbers first."""
    with torch.enable_grad():
        node = torch.zeros((), requires_grad=True).clone().grad_fn
    assert node is not None
    return node._sequence_nr()


def set_backward_priority(node: Node, priority: int) -> None:
    node._set_sequence_nr(priority)  # type: ignore[attr-defined]


# Modules

BatchNorm = _BatchNorm
NormWithStatistics = _NormBase
SpectralNormParametrization = _SpectralNorm

CALL_WITH_HOOKS = "_call_impl"
"""The method of a module that runs its hooks around `forward`."""

MANAGED_BY_FSDP = "_is_fsdp_managed_module"
"""FSDP sets this attribute on modules, and transformers reads it."""

unsaved_buffer_names = attrgetter("_non_persistent_buffers_set")
forward_hook_tables = attrgetter("_forward_pre_hooks", "_forward_hooks")
state_dict_hook_tables = attrgetter(
    "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"
)


def call_also_after_an_error(module: nn.Module, key: int) -> None:
    """As if the forward hook with this key had been registered with `always_call`."""
    module._forward_hooks_always_called[key] = True


def compile_modes() -> list[str]:
    from torch._inductor import list_mode_options

    return list(list_mode_options())


# Optimizers

step_hook_tables = attrgetter("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
GLOBAL_STEP_HOOK_TABLES = (_global_optimizer_pre_hooks, _global_optimizer_post_hooks)
fused_adam_kernel = torch._fused_adam_
fused_adamw_kernel = torch._fused_adamw_


def mark_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Keep a scheduler from warning that it is stepped before the optimizer."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


# Process groups and DDP


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def process_groups() -> set[dist.ProcessGroup]:
    return set(dist.distributed_c10d._world.pg_map)


def set_group_timeout(group: dist.ProcessGroup, seconds: float) -> None:
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds), group)


def broadcast_from_rank_0(tensors: list[torch.Tensor]) -> None:
    """In a few large messages, however many tensors there are."""
    dist._broadcast_coalesced(dist.group.WORLD, tensors, 2**28, 0)  # type: ignore[arg-type]


def check_ddp_has_finished(ddp: nn.parallel.DistributedDataParallel) -> None:
    ddp._check_reducer_finalized()


def remove_ddp_hooks(ddp: nn.parallel.DistributedDataParallel) -> None:
    ddp._remove_autograd_hooks()


# DataLoader


def release_workers(loader_iterator: Any) -> list[BaseProcess]:
    """The worker processes, which may from now on be killed without torch raising an error."""
    if loader_iterator._worker_pids_set:
        _remove_worker_pids(id(loader_iterator))
        loader_iterator._worker_pids_set = False
    return loader_iterator._workers


def shut_down_workers(loader_iterator: Any) -> None:
    loader_iterator._shutdown_workers()


def new_shared_bytes(size: int) -> torch.Tensor:
    """As the default collator makes its batches. `share_memory_` would fill and copy them first."""
    return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(size))


def register_gradient_hooks_again(parameter: Any) -> None:
    """After `swap_tensors`, a parameter lists its hooks, but autograd no longer calls them."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(parameter, name):
            setattr(parameter, name, hooks)
