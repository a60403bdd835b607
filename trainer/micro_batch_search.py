"""`--micro_batch_size auto`: measure ever larger trial passes, and stop before memory runs out.

To catch the error instead would strand a sharded model's other ranks in a collective.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch

from .audits.model_audits import ModelAudits
from .config import TrainConfig
from .data.batching import Fetcher, GlobalBatch, LoadedBatch, load
from .data.loss_weights import LossWeight
from .data.sources import TrainingData
from .errors import TrainerError
from .messages import notice, notify
from .model.checksums import changed, checksums
from .model.sync_batch_norm import batch_norms_of
from .progress import Progress
from .run.memory import memory_of
from .run.process_state import keeping_process_state
from .step import ModelFunction, Step, StepTools

USABLE_SHARE = 0.85
"""The rest is for the allocator's holes, and for a batch that needs more than the trial's."""


def refuse_if_unsearchable(config: TrainConfig, has_own_step: bool, is_stream: bool) -> None:
    obstacles = {
        "--deterministic, whose bits depend on the size": config.deterministic,
        "--micro_batch_tokens, which bounds the memory already": config.micro_batch_tokens,
        "a train_batch of your own, which cannot be tried without its updates": has_own_step,
        "a stream, from which a trial would take samples": is_stream,
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise TrainerError(
                f"--micro_batch_size auto cannot go with {obstacle}. Give a number in place of "
                "auto."
            )


@dataclass(kw_only=True)
class MicroBatchSearch:
    tools: StepTools
    """With a window of metrics that nothing reads."""
    training_step: ModelFunction
    loss_weight: LossWeight | None
    data: TrainingData
    fetcher: Fetcher
    progress: Progress
    audits: ModelAudits

    def run(self) -> int:
        """All ranks call this, and get the same size."""
        world = self.tools.engine.world
        # Once every rank is built, none counts on memory that another is about to take.
        world.sum([0])
        memory, samples = memory_of(world), self._largest_samples()
        room = memory.room * USABLE_SHARE - self._bytes_to_come()

        def measure(size: int) -> float:
            memory.reset_peak()
            self._try_pass(np.resize(samples, size).tolist())
            return memory.peak()

        most = self._largest_useful_size()
        # BatchNorm cannot train on a single sample.
        least = min(most, 2 if batch_norms_of(self.tools.model) else 1)
        gradients = sum(shard.master.nbytes for shard in self.tools.masters[""].held)
        before = self._checksums()
        size = largest_that_fits(measure, room, gradients, least, most, world.max)
        if world.any(bool(changed(before, self._checksums()))):
            raise TrainerError(
                "The forward or backward pass writes to the weights, so --micro_batch_size auto "
                "cannot try it without a trace. Give a number."
            )

        if size == most:
            reason = "a rank's whole share of the batch"
        elif size == least:
            reason = "the smallest, as no larger one fits"
        else:
            reason = "the largest that fits"
        notify(f"Micro-batches of {size}: {reason}. A resumed run keeps that size.")
        if size < most and self.data.lengths is None:
            notice("if samples differ in size, give the dataset `lengths` to try the longest.")
        return size

    def _try_pass(self, indices: list[int]) -> None:
        """With two micro-batches, as the second finds the first one's gradients in memory."""
        config, engine, world = self.tools.config, self.tools.engine, self.tools.engine.world
        count = world.data_size * (config.pipeline_parallel + 1)
        batch = GlobalBatch(self.progress.step + 1, self.progress.epoch, [indices] * count)
        ((_, loaded),) = load([batch], self.fetcher, world, workers=0)
        own_part = LoadedBatch(batch, loaded, self.fetcher, world, self.loss_weight)
        # Each size would be compiled anew, and needs no more memory compiled than it does here.
        eager = torch.compiler.set_stance("force_eager") if config.compile else nullcontext()
        with keeping_process_state(), eager, self.audits.around_trial():
            Step(self.tools, own_part).backward(self.training_step)
        engine.discard_trial()
        self.tools.buffers.restore()

    def _largest_useful_size(self) -> int:
        config, lengths = self.tools.config, self.data.lengths
        samples = config.global_batch_size
        if config.global_batch_tokens and lengths is not None:
            samples = int(config.global_batch_tokens / max(1, np.median(lengths))) + 1
        return math.ceil(samples / self.tools.engine.world.data_size)

    def _largest_samples(self) -> np.ndarray:
        if self.data.lengths is not None and self.data.is_ragged:
            return np.argsort(self.data.lengths, kind="stable")[::-1]
        return np.arange(min(len(self.fetcher.dataset), 2**16))

    def _bytes_to_come(self) -> int:
        """The optimizer's state, which the first update makes, and a background save's copy."""
        masters, device = self.tools.masters[""], self.tools.engine.world.device
        optimizer = masters.optimizer
        moments = 2
        if isinstance(optimizer, torch.optim.SGD):
            moments = int(any(group["momentum"] for group in optimizer.param_groups))
        on_device = [shard for shard in masters.held if shard.master.device == device]
        without_state = [shard for shard in on_device if not optimizer.state.get(shard.parameter)]
        to_come = moments * sum(shard.master.nbytes for shard in without_state)
        if device.type == "cpu" and self.tools.config.background_save:
            to_come += (1 + moments) * sum(shard.master.nbytes for shard in on_device)
        return to_come

    def _checksums(self) -> dict[str, torch.Tensor]:
        engine = self.tools.engine
        with engine.in_shards(checks_structure=True):
            return checksums({name: shard.weight() for name, shard in engine.shards.items()})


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
        step = int(-over_ranks([-step])[0])  # The smallest that any rank allows.
        if step == 0:
            break
        last_size, last_need, size = size, need, size + step
    return size
