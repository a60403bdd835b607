"""From what a loss function returns to a dict of scalars, with the loss under "loss"."""

from collections.abc import Mapping
from typing import Any

import torch

from ..data.batching import MicroBatch
from ..errors import TrainerError
from ..messages import warn
from ..metrics.window import Ratio


def as_scalars(
    result: Any, micro: MicroBatch, total_weight: float, may_omit_terms: bool = False
) -> tuple[Any, bool]:
    """Also returns whether the global batch has any targets for this loss."""
    if not isinstance(result, torch.Tensor) and hasattr(result, "loss"):
        result = _of_model_output(result, micro)
    if micro.terms is None:
        return result, True

    returned = result if isinstance(result, Mapping) else {"loss": result}
    names = [name for name in micro.terms if name in returned]
    missing = [name for name, term in micro.terms.items() if term.weight and name not in returned]
    if missing and not (names and may_omit_terms):
        raise TrainerError(
            f"loss_weight counts {', '.join(micro.terms)}, so the loss must be a dict with a mean "
            f"under each of those names. It has no {missing[0]}."
        )
    for name, value in returned.items() if missing else ():
        if name not in (*micro.terms, "loss") and getattr(value, "requires_grad", False):
            warn(
                f"{name} is only logged, as loss_weight does not count it. It counts "
                f"{missing[0]}, which this loss does not return.",
                once=True,
            )
    if "loss" in returned and "loss" not in micro.terms:
        warn(
            'the "loss" that you return is not used, as the loss is the sum of '
            f"{', '.join(names)}. To give a term a factor, multiply that term.",
            once=True,
        )
    scalars, loss = {k: v for k, v in returned.items() if k not in names}, torch.zeros(())
    for name in names:
        weight, total = micro.terms[name]
        if weight:  # or else its mean is NaN
            loss = loss + returned[name].float() * (weight / total)
            scalars[name] = Ratio(returned[name].detach().float() * weight, weight)
    # As one mean over all that the terms count, which is how every other loss comes.
    scalars["loss"] = loss * (total_weight / (micro.weight or total_weight))
    return scalars, any(micro.terms[name].total for name in names)


def _of_model_output(output: Any, micro: MicroBatch) -> dict[str, Any]:
    """Hugging Face's, which has the logits and more beside its losses."""
    if output.loss is None:
        raise TrainerError(f"The {type(output).__name__} has no loss. Pass `labels` to the model.")
    if getattr(getattr(output, "logits", None), "ndim", 0) > 2 and micro.counts_samples:
        warn(
            "this loss looks like a mean over tokens. Unless every sample has as many, "
            "return their number from loss_weight, or the update depends on the micro-batches.",
            once=True,
        )
    fields = output if isinstance(output, Mapping) else {"loss": output.loss}
    return {
        name: value
        for name, value in fields.items()
        if name == "loss" or isinstance(value, Ratio | float) or getattr(value, "ndim", 1) == 0
    }
