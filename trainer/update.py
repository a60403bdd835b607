"""The update: take the gradient's norm, clip, and step the optimizer unless something is amiss.

Every backend, precision and optimizer goes through `Updater.apply`. It takes a tensor and returns
one, so a GPU can run the update right behind the backward pass, without waiting for the host.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from .config import TrainConfig
from .distributed.world import World
from .engines.base import Engine
from .errors import TrainerError
from .messages import warn
from .model.precision import LossScaler
from .model.shards import Shard
from .optim.masters import Masters
from .optim.optimizers import explain_missing_closure

NormFunction = Callable[[list[Shard], World, torch.Tensor], torch.Tensor]


def global_norm(shards: list[Shard], world: World, loss_is_finite: torch.Tensor) -> torch.Tensor:
    """The norm of all ranks' gradients, in float64. If a loss is not finite, it is NaN on all."""
    # Where several ranks hold the same piece of a gradient, only the first of them counts it.
    gradients = _gradients_of([shard for shard in shards if shard.is_primary])
    # The values of a sparse gradient have its norm once its repeated indices are added up.
    values = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    norm = torch.zeros((), device=world.device)
    if values:
        norms = [each.to(world.device) for each in torch._foreach_norm(values)]
        norm = torch.linalg.vector_norm(torch.stack(norms))
    norm = torch.where(loss_is_finite, norm.double(), math.nan)
    if world.size > 1:
        dist.all_reduce(norm.square_())
        norm.sqrt_()
    return norm


@dataclass
class Updater:
    """Updates the parameters of one optimizer."""

    name: str
    """The optimizer's key in the dict that `build_optimizer` returned, or "" for a single one."""
    masters: Masters
    engine: Engine
    loss_scaler: LossScaler
    config: TrainConfig
    norm_function: NormFunction = global_norm
    is_one_of_several: bool = False

    def apply(self, loss_is_finite: torch.Tensor) -> torch.Tensor:
        """Returns the gradient's norm before clipping. If it is not finite, nothing has changed."""
        shards = self._take_gradients()
        gradients = _gradients_of(shards)
        if self.config.half_weights and self.loss_scaler.enabled and gradients:
            # Gradients in fp16 keep the loss scale until they have reached the fp32 masters.
            torch._foreach_mul_(gradients, 1 / self.loss_scaler.scale)

        norm = self.norm_function(shards, self.engine.world, loss_is_finite)
        if any(gradient.device != norm.device for gradient in gradients):
            # An offloaded optimizer runs on the host, which therefore needs the norm itself.
            norm = norm.cpu()
        skip = ~norm.isfinite()
        if self.config.max_grad_norm:
            _clip(gradients, norm, self.config.max_grad_norm)

        optimizer = self.masters.optimizer
        if self.masters.can_skip_on_device():
            # This is how torch's GradScaler tells a fused kernel to change nothing.
            vars(optimizer)["found_inf"] = skip.float()
            self._step_optimizer(shards)
            del vars(optimizer)["found_inf"]
        elif not skip:
            self._step_optimizer(shards)
        self.engine.copy_masters_to_model()
        return norm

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
            if shard.master is not shard.parameter:
                shard.master.grad = gradient.to(shard.master)
            shards.append(shard)
        if not shards:
            self._report_no_gradient()
        return shards

    def _step_optimizer(self, shards: list[Shard]) -> None:
        optimizer = self.masters.optimizer
        try:
            if self.masters.are_the_parameters:
                optimizer.step()
            else:
                with self.masters.in_the_optimizer(shards):
                    optimizer.step()
        except Exception as error:
            explain_missing_closure(optimizer, error)
            raise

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


def _gradients_of(shards: list[Shard]) -> list[torch.Tensor]:
    return [shard.master.grad for shard in shards if shard.master.grad is not None]


def _clip(gradients: list[torch.Tensor], norm: torch.Tensor, max_norm: float) -> None:
    """By the rule of torch's `clip_grad_norm_`."""
    factor = (torch.full_like(norm, max_norm) / (norm + 1e-6)).clamp_(max=1.0)
    alike = defaultdict(list)
    for gradient in gradients:
        alike[gradient.device, gradient.dtype].append(gradient)
    for (device, dtype), group in alike.items():
        torch._foreach_mul_(group, factor.to(device, dtype.to_real()))
