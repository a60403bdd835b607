"""The settings of check mode's runs: the user's own, cut down to a few steps on the CPU."""

import copy
import math
from collections.abc import Mapping
from pathlib import Path

from ...config import BACKEND_SETTINGS, UNSPLIT, TrainConfig

Settings = Mapping[str, object]

STEPS = 3
_EVAL_BATCH_SIZE = 4
_EVAL_BATCHES = 3  # An odd number, so that one of two ranks runs out of batches.

UNCHECKED_SETTINGS = (
    "precision",
    "half_weights",
    "fp8",
    "tf32",
    "compile",
    "compile_mode",
    "warmup",
    "num_workers",
    "resume_from",
    "eval_at_start",
    "sync_batch_norm",
    "deterministic",
    *BACKEND_SETTINGS,
)
"""The runs put these back to the library's defaults."""

_SHORT_RUN: Settings = {
    "mode": "train",
    "overwrite": False,
    "max_steps": STEPS,
    "max_epochs": None,
    "stop_at_step": None,
    "stop_after_minutes": None,
    "timeout": 120,
    # The runs are compared with each other, which shows more than an audit's refusal would.
    "per_micro_batch_loss": True,
    # Log every step, to no service.
    "log_every": 1,
    "loggers": [],
    "profile_steps": [],
    # Save and evaluate only at the end.
    "save_every": None,
    "save_every_epochs": 0,
    "keep_every": None,
    "eval_every": 0,
    "eval_every_epochs": None,
    "sanity_eval_batches": 0,
    "eval_batch_size": _EVAL_BATCH_SIZE,
    "max_eval_batches": _EVAL_BATCHES,
}

WHOLE_BATCHES: Settings = {
    "micro_batch_size": UNSPLIT,
    "micro_batch_tokens": None,
    "eval_batch_size": _EVAL_BATCH_SIZE * _EVAL_BATCHES,
    "max_eval_batches": 1,
}
"""One forward pass for each training batch, and one for all of the evaluation's samples."""

DETERMINISTIC: Settings = {"deterministic": True, "log_layer_norms": False}


def config_for_run(users_config: TrainConfig, output_dir: Path, changes: Settings) -> TrainConfig:
    """A new config. `changes` are what sets this run apart from the others."""
    settings = {
        **{name: getattr(TrainConfig, name) for name in UNCHECKED_SETTINGS},
        **_SHORT_RUN,
        "micro_batch_size": _micro_batch_size(users_config),
        "output_dir": str(output_dir),
        **changes,
    }
    config = copy.deepcopy(users_config)
    for name, value in settings.items():
        setattr(config, name, copy.copy(value))
    return config


def syncs_batch_norm(config: TrainConfig) -> bool:
    """Whether the user's own run would give BatchNorm the whole batch, on any number of ranks."""
    chooses_split = config.micro_batch_size or config.micro_batch_tokens or config.deterministic
    return not chooses_split and config.sync_batch_norm is not False


def _micro_batch_size(config: TrainConfig) -> int:
    """At most half of a batch, so that every batch is split and both ranks have work."""
    half = math.ceil(config.global_batch_size / 2)
    if isinstance(config.micro_batch_size, int):
        return min(config.micro_batch_size, half)
    return half
