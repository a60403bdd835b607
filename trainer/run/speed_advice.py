"""Say once, at start-up, what would make a run on a GPU much faster."""

import math
from collections.abc import Mapping

from ..config import TrainConfig, chosen_names
from ..data.sources import SampledSource, TrainingData
from ..distributed.world import World
from ..messages import notice
from ..metrics.window import MetricWindow
from ..model.shards import Shard

_WORTH_COMPILING = 20_000_000
"""Parameters. A smaller model's step is bound by the host, compiled or not."""
_LONG_RUN = 200
"""Steps, over which compiling pays for its start."""


def report_unused_speed(
    config: TrainConfig,
    world: World,
    shards: Mapping[str, Shard],
    data: TrainingData,
    window: MetricWindow,
    has_own_step: bool,
) -> None:
    """It gives no advice on a setting that the user has chosen, in either direction."""
    chosen, remedies = chosen_names(config), []
    if config.precision == "fp32" and not chosen & {"precision", "tf32"}:
        remedies.append("--precision auto")

    assert isinstance(config.micro_batch_size, int)
    accumulates = config.global_batch_size > config.micro_batch_size * world.data_size
    is_indexed = isinstance(data.source, SampledSource)
    may_search = is_indexed and not (config.deterministic or has_own_step)
    if accumulates and may_search and not chosen & {"micro_batch_size", "micro_batch_tokens"}:
        remedies.append("--micro_batch_size auto")

    is_large = sum(math.prod(shard.shape) for shard in shards.values()) >= _WORTH_COMPILING
    is_long = (data.total_steps or math.inf) >= _LONG_RUN
    wants_compiling = config.fp8 or (is_large and is_long)
    if wants_compiling and not config.compile and "compile" not in chosen:
        remedies.append("--compile")

    if remedies:
        notice(f"this run leaves much of the GPU's speed unused. Try {', '.join(remedies)}.")
    if window.flops_per_token and not window.peak_flops:
        notice("this GPU's peak is not known, so train/mfu needs --peak_flops.")
