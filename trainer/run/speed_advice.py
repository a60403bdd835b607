"""Say once, at start-up, what would make a run on a GPU much faster."""

import math
from collections.abc import Iterator

from ..config import chosen_names
from ..messages import notice
from ..old_run import Run

_WORTH_COMPILING = 20_000_000
"""Parameters. A smaller model's step is bound by the host, compiled or not."""
_LONG_RUN = 200
"""Steps, over which compiling pays for its start."""


def report_unused_speed(run: Run) -> None:
    if run.world.device.type != "cuda":
        return
    if remedies := list(_remedies(run)):
        notice(f"this run leaves much of the GPU's speed unused. Try {', '.join(remedies)}.")
    if run.metric_window.flops_per_token and not run.metric_window.peak_flops:
        notice("this GPU's peak is not known, so train/mfu needs --peak_flops.")


def _remedies(run: Run) -> Iterator[str]:
    """None for what the user has set, in either direction."""
    config, data, chosen = run.config, run.training_data, chosen_names(run.config)
    if config.precision == "fp32" and not chosen & {"precision", "tf32"}:
        yield "--precision auto"
    is_split = config.global_batch_size > config.micro_batch_size * run.world.data_size
    may_search = not (config.deterministic or run.has_own_step or run.train_fetcher.is_stream)
    if is_split and may_search and not chosen & {"micro_batch_size", "micro_batch_tokens"}:
        yield "--micro_batch_size auto"
    size = sum(math.prod(shard.shape) for shard in run.parameter_shards.values())
    is_worth_it = size >= _WORTH_COMPILING and (data.total_steps or math.inf) >= _LONG_RUN
    if (is_worth_it or config.fp8) and not config.compile and "compile" not in chosen:
        yield "--compile"
    is_padded = not getattr(config, "padding_free", True) and not getattr(config, "packing", False)
    if is_padded and "padding_free" not in chosen:
        yield "--padding_free"
