"""Queue the update behind the backward pass, so that a GPU never idles while the host decides.

The device clips, and holds the update back if anything is amiss. The host then reads one tensor.
A step that was held back has changed nothing, and goes the ordinary way, which finds the cause.
"""

from typing import Any

import torch

from .callbacks import Callback, MovingAverage
from .old_run import Run
from .optim.fused import is_fused_adamw


def may_queue_update(run: Run) -> bool:
    """All ranks must come to the same answer, so this looks only at how the run is set up."""
    config = run.config
    has_scaled_gradients = config.half_weights and run.loss_scaler.enabled
    return (
        run.engine.can_queue_update
        and is_fused_adamw(run.optimizer)
        and not (run.has_own_step or config.offload or has_scaled_gradients)
    )


def decides_on_update(callback: Any) -> bool:
    """Whether its `before_update` may look at the gradients, or drop the update."""
    function = getattr(callback.before_update, "__func__", None)
    return function not in (Callback.before_update, MovingAverage.before_update)


def queue_update(run: Run) -> float | None:
    """Returns the gradient's norm if the update was applied."""
    engine, window, device = run.engine, run.metric_window, run.world.device
    stepped, masters = engine.take_gradients(run.optimizers, ""), engine.masters[""]
    is_possible = masters.can_skip_on_device()
    signs = [(before != after).any() for before, after in engine.checksums_of_weights()]
    if losses := window.unchecked_losses:
        signs.append(
            ~torch.stack([loss.to(device).reshape(()) for loss in losses]).isfinite().all()
        )
    if not (is_possible and signs):
        signs.append(torch.full((), not is_possible, device=device))
    norm = engine.norm_on_device(stepped, is_void=torch.stack(signs).any())
    if not is_possible:
        return None

    skips = ~norm.isfinite()
    if limit := run.config.max_grad_norm:
        clip = (torch.full_like(norm, limit) / (norm + 1e-6)).clamp_(max=1.0)
        gradients: Any = [shard.master.grad for shard in stepped]
        torch._foreach_mul_(gradients, clip.masked_fill_(skips, 1.0).float())
    with engine.whole.suspended():
        masters.step(skips.float())
        value, was_skipped = window.read_with(norm, skips)
        if was_skipped:
            return None
        engine.copy_masters_to_model()
    return value
