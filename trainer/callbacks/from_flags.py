"""The callbacks that the settings ask for."""

from ..config import TrainConfig, better_direction
from . import Callback
from .early_stopping import EarlyStopping
from .histograms import Histograms
from .moving_average import MovingAverage


def callbacks_from_flags(config: TrainConfig) -> list[Callback]:
    callbacks: list[Callback] = []
    if config.skip_loss_spikes:
        from .loss_spikes import SkipLossSpikes

        callbacks.append(SkipLossSpikes(config.skip_loss_spikes))
    if config.ema_decay:
        callbacks.append(MovingAverage(config.ema_decay))
    if config.log_layer_norms:
        from .layer_norms import LayerNorms

        callbacks.append(LayerNorms())
    if config.profile_steps:
        from .profiler import Profiler

        callbacks.append(Profiler(*config.profile_steps))
    if config.early_stopping_patience and config.monitor:
        direction = better_direction(config)
        callbacks.append(EarlyStopping(config.monitor, config.early_stopping_patience, direction))
    if config.histogram_every:
        callbacks.append(Histograms(config.histogram_every))
    return callbacks
