"""The choices of a wide program, and which of them make it unsound."""

import random

from ..choices import Choices, words
from .losses import NEEDS_LOSS_WEIGHT, NO_LOSS_WEIGHT_HELPS, SOUND, WITH_DENOMINATOR

_TABLE = {  # For each name: the share of programs that make this choice, and its options.
    "loss": (0.9, [*SOUND, *WITH_DENOMINATOR, *NEEDS_LOSS_WEIGHT, *NO_LOSS_WEIGHT_HELPS]),
    "loss_weight": (0.35, ["given"]),
    "collator": (0.35, ["drops_rows", "adds_rows", "changes_samples", "pads_further", "dataclass"]),
    "sampler": (0.35, ["own_generator", "uneven", "weighted", "distributed", "sliced_by_rank"]),
    "data": (
        0.55,
        [
            *("getitems", "curriculum", "set_epoch", "unseeded_field", "subset_by_rank"),
            *("stream", "stateful_stream", "unseeded_stream", "stream_by_rank"),
        ],
    ),
    "workers": (0.15, ["1", "2"]),
    "norm": (0.2, ["batch"]),
    "noise": (
        0.25,
        ["dropout", "functional_dropout", "drop_path", "augmentation", "own_generators", "bf16"],
    ),
    "optimizer": (0.5, ["adamw", "schedule_free", "schedule_free_sgd", "no_rate", "eight_bit"]),
    "clip": (0.25, ["tight"]),
    "micro_batch": (0.6, ["1", "2", "3"]),
    "stop": (0.25, ["1", "2", "3"]),
}
OPTIONS = {name: options for name, (_, options) in _TABLE.items()}
_SPLIT_BY_RANK = {"distributed", "sliced_by_rank", "subset_by_rank", "stream_by_rank"}


def draw(seed: int) -> Choices:
    chance = random.Random(f"wide {seed}")
    while True:
        choices = {
            name: chance.choice(options)
            for name, (share, options) in _TABLE.items()
            if chance.random() < share
        }
        if _can_be_judged(choices):
            return choices


def parse(text: str) -> Choices:
    choices = dict(word.partition("=")[::2] for word in text.split())
    for name, option in choices.items():
        if option not in OPTIONS.get(name, ()):
            known = ", ".join(OPTIONS.get(name, OPTIONS))
            raise ValueError(f"{name}={option}: choose from {known}")
    return choices


def command(choices: Choices, backend: str) -> str:
    return f"python -m benchmarks.programs --wide {backend} {words(choices)}"


def is_split_by_rank(choices: Choices) -> bool:
    return bool(_SPLIT_BY_RANK & set(choices.values()))


def has_sound_loss(choices: Choices) -> bool:
    """Whether it is a mean over what the trainer is told, or can see, that it counts."""
    loss = choices.get("loss", "squared")
    if loss in NO_LOSS_WEIGHT_HELPS:
        return False
    if "loss_weight" in choices or loss in WITH_DENOMINATOR:
        return True
    return loss in SOUND and choices.get("collator") not in ("drops_rows", "adds_rows")


def has_noise(choices: Choices) -> bool:
    """Whether even a sound program departs from the plain loop, as the README's limits say."""
    return "noise" in choices or {"norm", "micro_batch"} <= choices.keys()


def _can_be_judged(choices: Choices) -> bool:
    if "stream" in choices.get("data", "") and "sampler" in choices:
        return False  # A stream has no indices.
    if choices.get("collator") == "drops_rows" and choices.get("micro_batch") == "1":
        return False  # The collator would be left without a row.
    if choices.get("collator") == "drops_rows" and "sampler" in choices:
        return False  # Here too.
    if has_noise(choices):
        return has_sound_loss(choices) and not is_split_by_rank(choices)
    return True
