"""Let an inspection see the weights that the run will leave as its result."""

from contextlib import AbstractContextManager, nullcontext

from trainer import MovingAverage, Trainer


def with_result_weights(trainer: Trainer) -> AbstractContextManager:
    """The moving average under --use_ema. Eval mode has loaded it into the model already."""
    if trainer.config.use_ema and trainer.config.mode == "train":
        for callback in trainer.callbacks:
            if isinstance(callback, MovingAverage):
                return callback.in_model(trainer)
    return nullcontext()
