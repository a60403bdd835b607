"""When the loop evaluates."""

import math

from .config import TrainConfig
from .data.batching import GlobalBatch


def evaluation_is_due(config: TrainConfig, batch: GlobalBatch, steps_into_epoch: int) -> bool:
    """`steps_into_epoch` counts this step, and is 0 again after an epoch's last."""
    if config.eval_every is not None and not config.eval_every_epochs:
        return config.eval_every > 0 and batch.step % config.eval_every == 0
    every = config.eval_every_epochs or 1
    if every == int(every):
        return batch.ends_epoch and (batch.epoch + 1) % every == 0
    assert batch.steps_in_epoch
    done = batch.steps_in_epoch if batch.ends_epoch else steps_into_epoch
    before, now = (
        math.floor((batch.epoch + steps / batch.steps_in_epoch) / every + 1e-9)
        for steps in (done - 1, done)
    )
    return now > before
