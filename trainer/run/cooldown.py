"""`--scheduler cooldown`: from a checkpoint's rate down to the floor, and then the run ends."""

from ..checkpoint.format import Checkpoint
from ..config import TrainConfig
from ..errors import TrainerError
from ..messages import notice

_START = ("from_step", "from_update", "from_rate")


def begin_cooldown(config: TrainConfig, checkpoint: Checkpoint | None) -> None:
    """Put where it begins among its settings, so that a resumed cool-down is the same one."""
    steps = config.scheduler_args.get("steps")
    if type(steps) is not int or steps < 1:
        raise TrainerError("--scheduler cooldown needs its length: --scheduler_args '{steps: 200}'")
    if checkpoint is None:
        raise TrainerError(
            "--scheduler cooldown branches from a checkpoint. Give --resume_from, and a new "
            "--output_dir. To end a new run with a cool-down, use --scheduler wsd."
        )
    saved = checkpoint.settings["scheduler_args"]
    if checkpoint.settings["scheduler"] == "cooldown" and saved["steps"] == steps:
        start = [saved[name] for name in _START]
    elif "schedule" in checkpoint.state:
        step, skipped = (checkpoint.state["progress"][name] for name in ("step", "skipped_steps"))
        start = [step, step - skipped, checkpoint.state["schedule"]["rates"][0]]
    else:
        raise TrainerError("--scheduler cooldown is for a run with one optimizer.")
    if start[2] <= config.min_learning_rate:
        raise TrainerError(
            f"The rate at step {start[0]} is {start[2]:.3g}, so there is nothing to cool down. "
            "Branch from an earlier checkpoint, such as --keep_every keeps."
        )
    config.scheduler_args = {**config.scheduler_args, **dict(zip(_START, start, strict=True))}
    config.max_steps, config.max_epochs = start[0] + steps, None
    notice(
        f"the rate cools down from {start[2]:.3g} at step {start[0]}, and the run ends at "
        f"step {config.max_steps}, whatever --learning_rate, --max_steps and --max_epochs say."
    )
