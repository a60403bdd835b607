"""--deterministic: the same bits on any number of ranks.

A sum of floats depends on its order. So the micro-batches' gradients and logged values are added in
the order of their indices, whichever rank made them, and the norm is added up in integers.
"""

import hashlib
import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..config import TrainConfig
from ..data.batching import WHOLE_BATCH, MicroBatch, assign_to_rank
from ..distributed.world import World
from ..errors import TrainerError
from ..messages import notice, notify, warn
from ..metrics.window import MetricWindow
from ..model.attached import Hook
from ..model.buffers import Buffers, noting_changed_buffers
from ..model.shards import Shard, sparse_parameters
from .base import Engine, Forward, Optimizers, Status

_REFUSED = {
    "half_weights": "the backends hold gradients in different types. --precision alone works",
    "offload": "the update would run on another device",
    "tensor_parallel": "a split layer adds up its products in another order",
    "pipeline_parallel": "DeepSpeed adds up a pipeline's gradients by itself",
    "shard_size": "FSDP adds up the groups' gradients by itself",
    "sync_batch_norm": "its statistics depend on the number of ranks",
    "log_layer_norms": "those norms depend on the sharding",
}
_SMALL = 2**14
"""Tensors of fewer elements are joined, since an operation on each would cost more than a copy."""


def deterministic(engine_class: type[Engine]) -> type[Engine]:
    """The same backend, with its sums in a fixed order."""
    mixin = _OverShards if engine_class.shards_model else _OverReplicas
    return type(engine_class.__name__, (mixin, engine_class), {})


class DeterministicEngine(Engine):
    sums_gradients, can_queue_update = True, False

    def join(self) -> World:
        for name, reason in _REFUSED.items():
            if getattr(self.config, name) != getattr(TrainConfig, name):
                raise _refusal(f"--{name}", reason)
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.set_deterministic_debug_mode("error")
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.backends.cudnn.benchmark = False
        torch.backends.mha.set_fastpath_enabled(False)  # under FSDP, torch would not take it
        self.index = 0
        """Of the micro-batch in hand."""
        self._changed_buffers: set[str] = set()
        return super().join()  # type: ignore[safe-super]

    def start(
        self, model: nn.Module, blocks: list[nn.Module], optimizers: Optimizers
    ) -> dict[str, Shard]:
        for name in sparse_parameters(model):
            raise _refusal(name, "its gradients are sparse. Drop sparse=True")
        for optimizer in optimizers.values():
            for group in (optimizer.defaults, *optimizer.param_groups):
                if group.get("fused"):  # such a kernel rounds a tensor's last elements otherwise
                    group["fused"] = None
        for weight in model.parameters():  # FSDP's strides, by which a convolution picks a kernel
            weight.data = weight.data.reshape(-1).view(weight.shape)
        self.model, self.block_count = model, len(blocks)
        shards = super().start(model, blocks, optimizers)
        self._replicated = [shard.parameter for shard in shards.values() if not shard.is_piece]
        return shards

    @property
    def whole_batch_share(self) -> float:
        return 1.0  # and only rank 0's gradient counts

    def counts_here(self) -> bool:
        return not self.is_padding and (self.index != WHOLE_BATCH or self.world.is_main)

    def add_in_order(self, total: torch.Tensor, gradient: torch.Tensor) -> None:
        """Add this rank's slice of each rank's flat `gradient` to `total`."""
        ranks = self.world.size
        slices = gradient if self.counts_here() else gradient.zero_()
        if ranks > 1:
            dist.all_to_all_single(slices := torch.empty_like(gradient), gradient)
        count = max(0, self.index) + 1
        for rank in sorted(range(ranks), key=lambda rank: assign_to_rank(count, rank, ranks)[-1]):
            total += slices.view(ranks, -1)[rank]

    def backward_passes(
        self, loss_fn: Callable[[Any], Any], micro_batches: list[MicroBatch], forward: Forward
    ) -> None:
        sums = _ReplicatedSums(self._replicated, self.world)
        for micro in micro_batches:
            self.index = micro.index
            self.backward_one(partial(forward, partial(self._watched, micro, loss_fn), micro, True))
            sums.take_gradients(self.add_in_order, self.counts_here())
            self.writes.after_micro_batch(counts=micro.weight > 0)
        sums.finish()
        self._refuse_changed_buffers()

    def forward_passes(
        self, micro_batches: list[MicroBatch], forward: Callable[[MicroBatch], Any], is_split: bool
    ) -> tuple[list[Any], bool]:
        def watched(micro: MicroBatch) -> Any:
            return self._watched(micro, forward, micro)

        return super().forward_passes(micro_batches, watched, is_split)

    def backward_one(self, compute_loss: Callable[[], torch.Tensor]) -> None:
        Engine.backward_micro_batch(self, compute_loss, is_last=False)

    def norm_over_ranks(self, stepped: list[Shard]) -> float:
        own, world = [], self.world
        for shard in stepped:
            if (gradient := shard.master.grad) is not None:  # the ranks share out a whole one
                flat = _as_real(gradient)
                own.append(flat if shard.is_piece else flat.tensor_split(world.size)[world.rank])
        return exact_norm([piece for piece in own if piece.numel()], world)

    def _watched(self, micro: MicroBatch, function: Callable[[Any], Any], argument: Any) -> Any:
        if micro.index == WHOLE_BATCH or not micro.weight:
            return function(argument)
        with noting_changed_buffers(self.model, self._changed_buffers):
            return function(argument)

    def _refuse_changed_buffers(self) -> None:
        if any(self.world.max([bool(self._changed_buffers)])):
            name = min(set().union(*self.world.all_gather(self._changed_buffers)))
            raise _refusal(
                f"the buffer {name}",
                "each rank changes it by its own micro-batches. For BatchNorm, use GroupNorm or "
                "put it in eval mode. Change any other buffer in a callback",
            )


class _OverReplicas(DeterministicEngine):
    """Every rank has every gradient, so the backend's own reduction is simply left out."""

    def join(self) -> World:
        world = super().join()
        if stage := getattr(self, "zero_stage", 0):
            raise _refusal(
                f"ZeRO-{stage}",
                "it lays out the weights and adds up the gradients by itself. Use fsdp_train.py",
            )
        return world

    def place_model(self, model: nn.Module, blocks: list[nn.Module]) -> dict[str, Shard]:
        for block in blocks:
            block.register_forward_pre_hook(Hook(_join_gradients), prepend=True, with_kwargs=True)
        return super().place_model(model, blocks)  # type: ignore[safe-super]

    def reduce_gradients(self, own: Status) -> Status:
        return self.exchange_status(own)


class _OverShards(DeterministicEngine):
    """FSDP still lays out each block's gradients, and hands them to `_ReduceScatter`."""

    def place_model(self, model: nn.Module, blocks: list[nn.Module]) -> dict[str, Shard]:
        shards, engine = super().place_model(model, blocks), self  # type: ignore[safe-super]
        self._reducers = []
        for module, names in engine.fsdp_modules():  # type: ignore[attr-defined]
            self._reducers.append(_ReduceScatter(self, [shards[name].parameter for name in names]))
            module.set_custom_reduce_scatter(self._reducers[-1])
            module.set_force_sum_reduction_for_comms(True)
            module.set_gradient_divide_factor(1.0)
        return shards

    def backward_one(self, compute_loss: Callable[[], torch.Tensor]) -> None:
        self.backward_micro_batch(compute_loss, is_last=False)

    def take_reduced_gradients(self) -> None:
        for reducer in self._reducers:
            reducer.total = None
        if names := self.used_outside_blocks():  # type: ignore[attr-defined]
            raise _refusal(
                f"{names[0]} under FSDP", "the step uses it outside its block. Use --blocks none"
            )
        for shard in self.shards.values() if self.world.size == 1 else ():
            if (gradient := shard.gradient()) is not None:
                gradient += 0.0  # FSDP has added these by itself, and may have kept a -0.0


class _ReplicatedSums:
    """For the parameters that every rank holds whole. Each rank adds up a slice of them."""

    def __init__(self, parameters: list[nn.Parameter], world: World) -> None:
        self.world, self.used = world, set[nn.Parameter]()
        self.by_type: dict[torch.dtype, list[nn.Parameter]] = {}
        for parameter in parameters:
            if parameter.requires_grad and parameter.numel():
                self.by_type.setdefault(parameter.dtype, []).append(parameter)
        self.totals = {
            dtype: group[0].new_zeros(-(-sum(map(torch.numel, group)) // world.size))
            for dtype, group in self.by_type.items()
        }

    def take_gradients(self, add: Callable[[Any, Any], None], counts: bool) -> None:
        for dtype, group in self.by_type.items():
            parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in group]
            total = self.totals[dtype]
            rest = total.new_zeros(len(total) * self.world.size - sum(map(torch.numel, parts)))
            add(_as_real(total), _as_real(_flatten_dense_tensors([*parts, rest])))
            for parameter in group:
                self.used |= {parameter} if counts and parameter.grad is not None else set()
                parameter.grad = None

    def finish(self) -> None:
        for dtype, group in self.by_type.items():
            whole = own = self.totals[dtype]
            if self.world.size > 1:
                whole = own.new_empty(self.world.size, len(own))
                dist.all_gather(list(map(_as_real, whole)), _as_real(own))
            gradients = _unflatten_dense_tensors(whole.view(-1), group)
            used = self.world.max([parameter in self.used for parameter in group])
            for parameter, gradient, is_used in zip(group, gradients, used, strict=True):
                parameter.grad = gradient if is_used else None


class _ReduceScatter:
    """One unit's, in the form that FSDP asks for. Its output is the sum of all rounds so far."""

    def __init__(self, engine: DeterministicEngine, parameters: list[nn.Parameter]) -> None:
        self.engine, self.parameters = engine, parameters
        self.total: torch.Tensor | None = None

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: Any) -> None:
        self.total = (
            output_tensor.zero_() if self.total is None else output_tensor.copy_(self.total)
        )
        self.engine.add_in_order(self.total, input_tensor)
        for parameter in self.parameters:  # or FSDP would add the earlier rounds again
            parameter.grad = None


def _join_gradients(block: nn.Module, args: Any, kwargs: Any) -> Any:
    """FSDP adds up what a block gives back for an input before any other use's. So must all."""
    leaves, layout = tree_flatten((args, tuple(kwargs.values())), lambda x: type(x) is not tuple)
    places = [place for place, x in enumerate(leaves) if torch.is_tensor(x) and x.requires_grad]
    if not (places and torch.is_grad_enabled()):
        return None
    for place, same in zip(places, _Identity.apply(*(leaves[p] for p in places)), strict=True):
        leaves[place] = same
    args, values = tree_unflatten(leaves, layout)
    return args, dict(zip(kwargs, values, strict=True))


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return gradients


def exact_norm(pieces: list[torch.Tensor], world: World) -> float:
    """Of flat tensors. Each square is rounded to 62 bits below the largest, so no order matters."""
    flat = [part for piece in pieces if len(piece) >= _SMALL for part in piece.split(2**20)]
    if small := [piece for piece in pieces if len(piece) < _SMALL]:
        flat += torch.cat(small).split(2**20)
    largest = torch.stack([part.abs().max() for part in flat]).max().item() if flat else 0.0
    (largest,) = world.max([largest if math.isfinite(largest) else math.inf])
    if largest in (0, math.inf):
        return largest
    scale = 2.0 ** (31 - math.frexp(largest)[1])
    halves = torch.zeros(2, dtype=torch.int64, device=world.device)
    for part in flat:
        squares = part.to(torch.float64, copy=True).mul_(scale).square_().long()
        low = (squares & (2**31 - 1)).sum()
        halves += torch.stack([squares.bitwise_right_shift_(31).sum() + (low >> 31), low % 2**31])
    high, low = halves.tolist()
    digits = world.sum([high >> 31, high % 2**31, low])  # each small enough for an exact float64
    return math.sqrt(sum(int(d) << 31 * (2 - place) for place, d in enumerate(digits))) / scale


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)


class OrderedWindow(MetricWindow):
    """Rank 0 adds up all the ranks' values."""

    def __init__(self, engine: Any, *args: Any) -> None:
        super().__init__(*args)
        self._engine = engine
        self._recorded: list[tuple[int, int, list[Any]]] = []
        """For each micro-batch: its pass, its index and its values."""

    def begin_step(self, batch: Any) -> None:
        super().begin_step(batch)
        self._recorded = []

    def record(self, result: Any, weight: float) -> torch.Tensor:
        loss, latest = super().record(result, weight), self.passes[-1]
        if self._engine.counts_here():
            self._recorded.append((len(self.passes) - 1, self._engine.index, latest.values))
        latest.values = []
        return loss

    def step_loss(self, optimizer: str = "") -> float:
        self._collect()
        return super().step_loss(optimizer)

    def keep_step(self, gradient_norm: float, optimizer: str = "") -> None:
        self._collect()
        super().keep_step(gradient_norm, optimizer)

    def _collect(self) -> None:
        recorded, self._recorded = self._recorded, []
        own = [
            (number, index, [(name, float(a), float(b), c) for name, a, b, c in values])
            for number, index, values in recorded
        ]
        everyones = sorted(each for share in self.world.all_gather(own) for each in share)
        for number, _, values in everyones if self.world.is_main else ():
            self.passes[number].values += values


class Conditions:
    """A checkpoint's record of what else the bits depend on, and of its weights' hash."""

    def __init__(self, engine: Any, buffers: Buffers, step: Callable[[], int]) -> None:
        self.engine, self.buffers, self.step = engine, buffers, step

    def state_dict(self) -> dict[str, Any]:
        digest = hashlib.sha256()
        for _, shard in sorted(self.engine.shards.items()):
            digest.update(_bytes_of(shard.assemble(shard.weight())))
        for _, buffer in sorted(self.buffers.named().items()):
            digest.update(_bytes_of(buffer.detach().to_dense()))
        notify(f"Weights at step {self.step()}: {digest.hexdigest()[:12]}")
        return {"weights": digest.hexdigest()[:12], **self._now()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["threads"] != torch.get_num_threads():
            notice(f"using {state['threads']} threads on each rank, as this run has so far.")
            torch.set_num_threads(state["threads"])
        for name, now in self._now().items():
            if state.get(name, now) != now:
                warn(
                    f"{name} was {state[name]} and is now {now}, so the bits may differ "
                    "from those of an unbroken run."
                )

    def _now(self) -> dict[str, Any]:
        config, device = self.engine.config, self.engine.world.device
        kind = torch.backends.cpu.get_cpu_capability()
        settings = ("micro_batch_size", "micro_batch_tokens", "eval_batch_size", "precision")
        return {
            "threads": torch.get_num_threads(),
            "the device": torch.cuda.get_device_name(device) if device.type == "cuda" else kind,
            "torch": str(torch.__version__),
            "the number of blocks": self.engine.block_count,
            **{f"--{name}": getattr(config, name) for name in (*settings, "compile")},
        }


def _bytes_of(tensor: torch.Tensor) -> Any:
    return tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


def _refusal(what: str, reason: str) -> TrainerError:
    return TrainerError(f"--deterministic cannot keep its promise with {what}: {reason}.")
