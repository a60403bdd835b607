"""`--micro_batch_size auto`: measure ever larger trial passes, and stop before memory runs out.

To catch the error instead would strand a sharded model's other ranks in a collective.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from ..callbacks import Hooks
from ..data.batching import GlobalBatch, load
from ..data.loaded_batch import LoadedBatch
from ..errors import TrainerError
from ..messages import notice, notify
from ..metrics.window import MetricWindow
from ..model.sync_batch_norm import batch_norms_of
from ..model.writes import changed, checksums, has_values
from ..old_run import Run
from ..step import Step
from .memory import memory_of
from .process_state import keeping_process_state

USABLE_SHARE = 0.85
"""The rest is for the allocator's holes, and for a batch that needs more than the trial's."""


def refuse_if_unsearchable(run: Run) -> None:
    config = run.config
    reasons = {
        "--deterministic, whose bits depend on the size": config.deterministic,
        "--micro_batch_tokens, which bounds the memory already": config.micro_batch_tokens,
        "a train_batch of your own, which cannot be tried without its updates": run.has_own_step,
        "a stream, from which a trial would take samples": run.train_fetcher.is_stream,
    }
    if reason := next((reason for reason, holds in reasons.items() if holds), None):
        raise TrainerError(
            f"--micro_batch_size auto cannot go with {reason}. Give a number in place of auto."
        )


def find_micro_batch_size(run: Run, training_step: Any, loss_weight: Any) -> int:
    """All ranks call this, and get the same size."""
    run.world.sum([0])  # all are built, so none counts on memory that another is about to take
    memory, most, samples = memory_of(run.world), _most_of_use(run), _largest_samples(run)
    room = memory.room * USABLE_SHARE - _bytes_to_come(run)

    def measure(size: int) -> float:
        memory.reset_peak()
        _try_pass(run, training_step, loss_weight, np.resize(samples, size).tolist())
        return memory.peak()

    least = min(most, 2 if batch_norms_of(run.model) else 1)  # which cannot train on one row
    gradients = sum(shard.master.nbytes for shard in run.engine.masters[""].held)
    before = _weights_in_brief(run)
    size = largest_that_fits(measure, room, gradients, least, most, run.world.max)
    if run.world.max([bool(changed(before, _weights_in_brief(run)))])[0]:
        raise TrainerError(
            "The forward or backward pass writes to the weights, so --micro_batch_size auto cannot "
            "try it without a trace. Give a number."
        )
    reason = "a rank's whole share of the batch" if size == most else "the largest that fits"
    reason = "the smallest, as no larger one fits" if size == least < most else reason
    notify(f"Micro-batches of {size}: {reason}. A resumed run keeps that size.")
    if size < most and run.training_data.lengths is None:
        notice("if samples differ in size, give the dataset `lengths` to try the longest.")
    return size


def largest_that_fits(
    measure: Callable[[int], float],
    room: float,
    fixed: float,
    size: int,
    most: int,
    over_ranks: Callable[[list[float]], list[float]],
) -> int:
    """`measure` gives a size's need, of which `fixed` is known not to grow with the size."""
    last_size, last_need = 0, fixed
    while size < most:
        need = measure(size)
        # The steeper of two slopes, as a short step's is noisy and the need may grow ever faster.
        slope = max((need - last_need) / (size - last_size), (need - fixed) / size, 1.0)
        spare = max(0.0, room - need) / slope
        step = min(size, most - size, int(spare / 2 + 0.4))  # half the way, as a slope can rise
        if not (step := int(-over_ranks([-step])[0])):
            break
        last_size, last_need, size = size, need, size + step
    return size


def _try_pass(run: Run, training_step: Any, loss_weight: Any, indices: list[int]) -> None:
    """With two micro-batches, as the second finds the first one's gradients in memory."""
    config, window = run.config, run.metric_window
    count = run.world.data_size * (config.pipeline_parallel + 1)
    batch = GlobalBatch(run.step + 1, run.epoch, [indices] * count)
    ((_, loaded),) = load([batch], run.train_fetcher, run.world, workers=0)
    on_rank = LoadedBatch(batch, loaded, loss_weight, run.train_fetcher, run.world)
    run.metric_window, run.media.is_muted = MetricWindow(run.world, None, None), True
    # Each size would be compiled anew, and needs no more memory compiled than it does here.
    eager = torch.compiler.set_stance("force_eager") if config.compile else nullcontext()
    with keeping_process_state(), eager, run.engine.trial():
        Step(run, Hooks(None, list, run.engine.between_passes), on_rank).backward(training_step)
    run.model_buffers.restore()
    run.metric_window, run.media.is_muted = window, False


def _most_of_use(run: Run) -> int:
    config, lengths = run.config, run.training_data.lengths
    samples = config.global_batch_size
    if config.global_batch_tokens and lengths is not None:
        samples = int(config.global_batch_tokens / max(1, np.median(lengths))) + 1
    return -(-samples // run.world.data_size)


def _largest_samples(run: Run) -> np.ndarray:
    data: Any = run.training_data
    if data.is_ragged:
        return np.argsort(data.lengths, kind="stable")[::-1]
    return np.arange(min(len(run.train_fetcher.dataset), 2**16))


def _bytes_to_come(run: Run) -> int:
    """The optimizer's state, which the first update makes, and a background save's copy."""
    optimizer, device = run.optimizer, run.world.device
    moments = 2
    if isinstance(optimizer, torch.optim.SGD):
        moments = int(any(group["momentum"] for group in optimizer.param_groups))
    here = [shard for shard in run.engine.masters[""].held if shard.master.device == device]
    weights = sum(shard.master.nbytes for shard in here)
    stateless = sum(s.master.nbytes for s in here if not optimizer.state.get(s.parameter))
    is_copied = device.type == "cpu" and run.config.background_save
    return moments * stateless + is_copied * (1 + moments) * weights


def _weights_in_brief(run: Run) -> torch.Tensor:
    with run.engine.at_rest():
        weights = (shard.weight() for shard in run.parameter_shards.values())
        return torch.tensor([checksums([each]).item() for each in weights if has_values(each)])
