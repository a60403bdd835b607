"""`--scheduler cooldown`: from a checkpoint's rate down to the floor, and then the run ends."""

from typing import Any

from ..checkpoint.format import Checkpoint
from ..config import TrainConfig
from ..errors import TrainerError
from ..messages import notice
from .inheritance import Saved


def cooldown_settings(config: TrainConfig, saved: Saved | None) -> dict[str, Any]:
    """Its start goes among the settings, so that a resumed cool-down is the same one."""
    steps = config.scheduler_args.get("steps")
    if type(steps) is not int or steps < 1:
        raise TrainerError("--scheduler cooldown needs its length: --scheduler_args '{steps: 200}'")
    if not isinstance(saved, Checkpoint):
        raise TrainerError(
            "--scheduler cooldown branches from a checkpoint, and found none. Give --resume_from, "
            "and a new --output_dir. To end a new run with a cool-down, use --scheduler wsd."
        )
    start = _start(saved, steps)
    if start["from_rate"] <= config.min_learning_rate:
        raise TrainerError(
            f"The rate at step {start['from_step']} is {start['from_rate']:.3g}, so there is "
            "nothing to cool down. Branch from an earlier checkpoint, such as --keep_every keeps."
        )
    return {
        "scheduler_args": config.scheduler_args | start,
        "max_steps": start["from_step"] + steps,
        "max_epochs": None,
    }


def report_cooldown(config: TrainConfig) -> None:
    rate, step = config.scheduler_args["from_rate"], config.scheduler_args["from_step"]
    notice(
        f"the rate cools down from {rate:.3g} at step {step}, and the run ends at "
        f"step {config.max_steps}, whatever --learning_rate, --max_steps and --max_epochs say."
    )


def _start(checkpoint: Checkpoint, steps: int) -> dict[str, Any]:
    arguments = checkpoint.settings["scheduler_args"]
    if checkpoint.settings["scheduler"] == "cooldown" and arguments["steps"] == steps:
        return {name: arguments[name] for name in ("from_step", "from_update", "from_rate")}
    if "schedule" not in checkpoint.state:
        raise TrainerError("--scheduler cooldown is for a run with one optimizer.")
    progress = checkpoint.state["progress"]
    return {
        "from_step": progress["step"],
        "from_update": progress["step"] - progress["skipped_steps"],
        "from_rate": checkpoint.state["schedule"]["rates"][0],
    }
