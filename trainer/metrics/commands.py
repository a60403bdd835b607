"""The commands that a message offers, made from the one that started this launch."""

import os
import shlex
import sys
from collections.abc import Callable

from ..config import TrainConfig, chosen_names, stored_command, traits_of


def continue_command(config: TrainConfig) -> str:
    words = _this_command(config, lambda name: name not in ("overwrite", "stop_at_step"))
    # Dropping a flag does not undo a setting that a file or the program makes.
    has_files = any(word.partition("=")[0] in ("-c", "--config") for word in sys.argv[1:])
    remark = ""
    for name, off in (("overwrite", "false"), ("stop_at_step", "null")):
        is_given = name in chosen_names(config)
        if getattr(type(config), name) or (is_given and has_files):
            words.append(f"--{name}={off}")
        elif is_given and not any(word.startswith(f"--{name}") for word in sys.argv[1:]):
            remark += f"  # first take {name} out of the program's config"
    return shlex.join(words) + remark


def replay_command(config: TrainConfig, step: int) -> str:
    """The run has its own settings, so only those that suit this machine are repeated."""
    of_machine = {name for name, traits in traits_of(type(config)).items() if traits.is_per_machine}
    words = _this_command(config, of_machine.__contains__)
    return shlex.join([*words, "--mode", "replay", "--replay_step", str(step)])


def _this_command(config: TrainConfig, keeps_flag: Callable[[str], bool]) -> list[str]:
    """It ends with the run's --output_dir, whether or not that was given."""
    words = [sys.executable, sys.argv[0]]
    if script := os.environ.get("SAMESTEP_SCRIPT"):
        settings = [
            f"{name}={os.environ[name]}" for name in ("NPROC", "ENTRY") if name in os.environ
        ]
        words = [*(["env", *settings] if settings else []), "sh", script]
    elif "TORCHELASTIC_RUN_ID" in os.environ:
        words = ["torchrun", f"--nproc-per-node={os.environ['LOCAL_WORLD_SIZE']}", sys.argv[0]]
    is_kept = True
    for word in stored_command(config)[1:]:
        if word.startswith("-") and not word[1:2].isdigit():
            name = word.partition("=")[0].lstrip("-")
            is_kept = name != "output_dir" and keeps_flag(name)
        if is_kept:
            words.append(word)
    return [*words, "--output_dir", str(config.output_dir)]
