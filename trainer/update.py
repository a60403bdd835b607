"""The update: take the gradient's norm, clip, and step the optimizer unless something is amiss.

Every backend, precision and optimizer goes through `Updater.apply`. It takes and returns
tensors, so a GPU can run the update right behind the backward pass, without waiting for the host.
"""

import math
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from .config import TrainConfig
from .distributed.world import World
from .engines.base import Engine
from .errors import TrainerError
from .messages import warn
from .model.precision import LossScaler
from .model.shards import Shard
from .optim.masters import Masters
from .optim.optimizers import step_optimizer
from .torch_internals import fused_adam_kernel, fused_adamw_kernel

NormFunction = Callable[[list[Shard], World, list[torch.Tensor]], torch.Tensor]


def global_norm(shards: list[Shard], world: World, losses: list[torch.Tensor]) -> torch.Tensor:
    """The norm of all ranks' gradients. If any rank's loss is not finite, it is NaN on all."""
    # Where several ranks hold the same piece of a gradient, only the first of them counts it.
    gradients = _gradients_of([shard for shard in shards if shard.is_primary])
    # The values of a sparse gradient have its norm once its repeated indices are added up.
    values = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    parts = list(torch._foreach_norm(values)) if values else []
    # A loss can be infinite although its gradient is finite. This is then NaN, and otherwise zero.
    parts += [loss - loss for loss in losses]
    if parts:
        parts = [part if part.device == world.device else part.to(world.device) for part in parts]
        norm = torch.linalg.vector_norm(torch.stack(parts))
    else:
        norm = torch.zeros((), device=world.device)

    if world.size == 1:
        return norm
    square = norm.double().square()
    dist.all_reduce(square)
    return square.sqrt()


class DeviceNumbers:
    """Numbers that change from step to step, each in a tensor that stays in its place.

    A captured step would keep a Python number for ever, but it reads a tensor anew each time.
    """

    def __init__(self, device: torch.device) -> None:
        # A GPU's fused optimizer takes its rate only in fp32.
        dtype = torch.float64 if device.type == "cpu" else torch.float32
        self._new_tensor = partial(torch.empty, (), dtype=dtype, device=device)
        self._held: dict[Hashable, tuple[float, torch.Tensor]] = {}

    def of(self, key: Hashable, number: float) -> torch.Tensor:
        """This runs no operation if the key's tensor already holds the number."""
        held, tensor = self._held.get(key) or (None, self._new_tensor())
        if held != number:
            self._held[key] = (number, tensor.fill_(number))
        return tensor


@dataclass
class Updater:
    """Updates the parameters of one optimizer."""

    name: str
    """The optimizer's key in the dict that `build_optimizer` returned, or "" for a single one."""
    masters: Masters
    engine: Engine
    loss_scaler: LossScaler
    config: TrainConfig
    numbers: DeviceNumbers
    norm_function: NormFunction = global_norm
    is_one_of_several: bool = False

    def apply(self, losses: list[torch.Tensor]) -> torch.Tensor:
        """Returns the gradient's norm before clipping. If it is not finite, nothing has changed.

        `losses` are those of this rank's micro-batches.
        """
        shards, gradients, norm = self.measure(losses)
        max_norm = self.config.max_grad_norm
        kinds = {(gradient.device, gradient.dtype) for gradient in gradients}

        # This is the only fork. A fused kernel can clip and skip by itself, if all gradients are
        # where the norm is. For any other optimizer, the host has to read the norm and decide.
        if kinds == {(norm.device, torch.float32)} and self.masters.is_fused_adam():
            skip = (norm - norm).nan_to_num_(nan=1.0).float()  # 0 for a finite norm, or else 1.
            divisor = (norm + 1e-6).div_(max_norm).clamp_(min=1.0).float() if max_norm else None
            with self._with_masters(shards):
                step_fused_adam(self.masters.optimizer, self.rates(), divisor, skip)
        elif math.isfinite(norm_on_host := norm.item()):
            if max_norm and norm_on_host + 1e-6 > max_norm:
                torch._foreach_mul_(gradients, max_norm / (norm_on_host + 1e-6))
            with self._with_masters(shards):
                step_optimizer(self.masters.optimizer)
        self.engine.copy_masters_to_model()
        return norm

    def prepare(self) -> None:
        """Before a pass: send the device what the update will need."""
        if self.masters.is_fused_adam():
            self.rates()

    def rates(self) -> list[torch.Tensor]:
        """Each group's learning rate, on the device."""
        rates = []
        for place, group in enumerate(self.masters.optimizer.param_groups):
            rate = group["lr"]
            if not (torch.is_tensor(rate) and rate.device == self.engine.world.device):
                rate = self.numbers.of((self.name, place), float(rate))
            rates.append(rate)
        return rates

    def measure(
        self, losses: list[torch.Tensor]
    ) -> tuple[list[Shard], list[torch.Tensor], torch.Tensor]:
        """The shards that have a gradient, their masters' gradients, and the norm of those."""
        shards = self._take_gradients()
        gradients = _gradients_of(shards)
        if self.config.half_weights and self.loss_scaler.enabled and gradients:
            # Gradients in fp16 keep the loss scale until they have reached the fp32 masters.
            torch._foreach_mul_(gradients, 1 / self.loss_scaler.scale)
        return shards, gradients, self.norm_function(shards, self.engine.world, losses)

    def _take_gradients(self) -> list[Shard]:
        """Hand the gradients to the masters. Returns the shards that have one."""
        shards = []
        for shard in self.masters.held:
            gradient = shard.gradient()
            if gradient is None:
                continue
            if not shard.was_trainable:
                # It is frozen, but a callback has given it a gradient, which a plain loop applies.
                shard.unfreeze()
            master = shard.master
            if not gradient.is_sparse and gradient.stride() != master.stride():
                # A fused kernel pairs up elements by their place in memory. Autograd gives each
                # gradient its weight's strides, but one that a user's code has set may have others.
                master.grad = torch.empty_like(master).copy_(gradient)
            elif master is not shard.parameter:
                master.grad = gradient.to(master)
            shards.append(shard)
        if not shards:
            self._report_no_gradient()
        return shards

    def _with_masters(self, shards: list[Shard]) -> AbstractContextManager:
        """Inside, the optimizer holds the masters in place of the model's parameters."""
        if self.masters.are_the_parameters:
            return nullcontext()
        return self.masters.in_the_optimizer(shards)

    def _report_no_gradient(self) -> None:
        which = f"the optimizer {self.name}" if self.name else "the optimizer"
        message = (
            f"The loss gave no gradient to any parameter in {which}. Look for a detach(), an "
            "item() or a no_grad() between the model and the loss, and for frozen weights."
        )
        # One of several optimizers may have no part in some batches.
        if not self.is_one_of_several:
            raise TrainerError(message)
        warn(message, once=True)


@torch.no_grad()
def step_fused_adam(
    optimizer: Optimizer,
    rates: list[torch.Tensor],
    divisor: torch.Tensor | None,
    skip: torch.Tensor,
) -> None:
    """Divide the gradients by `divisor` and step. Where `skip` is 1, nothing changes.

    All of the optimizer's parameters must have one type and one device. `optimizer.step()` with
    GradScaler's attributes gives the same bits, but its way to the kernel takes a tenth of a small
    model's whole training step.
    """
    is_applied = 1 - skip
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        weights = [weight for weight in group["params"] if weight.grad is not None]
        if not weights:
            continue
        states = [optimizer.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=weight.device)
                state["exp_avg"] = torch.zeros_like(weight)
                state["exp_avg_sq"] = torch.zeros_like(weight)
            elif state["exp_avg"].stride() != weight.stride():
                # The kernel ignores strides, and a user's code has given the weight other ones.
                for kind in ("exp_avg", "exp_avg_sq"):
                    state[kind] = torch.empty_like(weight).copy_(state[kind])

        steps = [state["step"] for state in states]
        # Without `alpha`, torch would read the tensor as a number, and so wait for the device.
        torch._foreach_add_(steps, is_applied, alpha=1)
        kernel = fused_adamw_kernel if group["decoupled_weight_decay"] else fused_adam_kernel
        kernel(
            weights,
            [weight.grad for weight in weights],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            steps,
            lr=rate,
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=group["maximize"],
            grad_scale=divisor,
            found_inf=skip,
        )


def _gradients_of(shards: list[Shard]) -> list[torch.Tensor]:
    return [shard.master.grad for shard in shards if shard.master.grad is not None]
