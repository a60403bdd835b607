"""Whether a long program can be judged at all. Nothing here is the library's."""

from typing import Any

import torch

from .choices import Choices
from .compare import TOLERANCE, in_a_plain_loop
from .generated import Generated

LARGEST_ROUNDING = TOLERANCE / 10
LARGEST_EVAL_LOSS = 20.0  # an untrained model has about 5


class Reordered(Generated):
    """The same batches with their samples reversed, which changes nothing but the rounding."""

    def collate(self, samples: list[Any]) -> Any:
        return super().collate(samples[::-1])


def is_stable(choices: Choices) -> bool:
    """It does not diverge, and rounding stays far below the tolerance."""
    plain = in_a_plain_loop(Generated(choices))
    if not plain.eval_loss < LARGEST_EVAL_LOSS:  # also if it is NaN
        return False
    reordered = in_a_plain_loop(Reordered(choices))
    return all(
        torch.allclose(weight, reordered.weights[name], rtol=0, atol=LARGEST_ROUNDING)
        for name, weight in plain.weights.items()
    )
