"""From what a loss function returns to a dict of scalars, with the loss under "loss"."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..data.batching import MicroBatch
from ..data.loss_weights import Term
from ..errors import TrainerError
from ..messages import warn
from ..metrics.window import Ratio

Scalars = dict[str, Any]


def as_scalars(returned: Any, micro: MicroBatch, may_omit_terms: bool) -> tuple[Scalars, bool]:
    """Also returns whether the global batch has any targets for this loss."""
    if not isinstance(returned, torch.Tensor) and hasattr(returned, "loss"):
        returned = _of_model_output(returned)
    scalars = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
    has_targets = True
    if micro.terms is not None:
        names = _returned_terms(scalars, micro.terms, may_omit_terms)
        has_targets = any(micro.terms[name].total for name in names)
        scalars = _with_terms_added_up(scalars, {name: micro.terms[name] for name in names}, micro)

    if not isinstance(scalars.get("loss"), torch.Tensor):
        raise TrainerError(
            'training_step must return the loss as a tensor, or a dict with one under "loss". '
            f"It returned {type(returned).__name__}."
        )
    for name, value in scalars.items():
        _require_one_number(name, value.total if isinstance(value, Ratio) else value)
    if scalars["loss"].ndim > 0:
        scalars["loss"] = scalars["loss"].reshape(())
    return scalars, has_targets


def _require_one_number(name: str, value: object) -> None:
    if isinstance(value, torch.Tensor):
        is_one_number = value.numel() == 1
    else:
        is_one_number = isinstance(value, int | float | np.number)
    if not is_one_number:
        raise TrainerError(
            f'training_step must return one number as "{name}", such as the batch\'s mean.'
        )


def _returned_terms(scalars: Scalars, terms: dict[str, Term], may_omit_terms: bool) -> list[str]:
    """A step of the user's own may have several loss functions, each with some of the terms."""
    names = [name for name in terms if name in scalars]
    missing = [name for name, term in terms.items() if term.weight and name not in scalars]
    if missing and not (names and may_omit_terms):
        raise TrainerError(
            f"loss_weight counts {', '.join(terms)}, so the loss must be a dict with a mean "
            f"under each of those names. It has no {missing[0]}."
        )
    if missing:
        for name in sorted(scalars.keys() - terms.keys() - {"loss"}):
            if getattr(scalars[name], "requires_grad", False):
                warn(
                    f"{name} is only logged, as loss_weight does not count it. It counts "
                    f"{missing[0]}, which this loss does not return.",
                    once=True,
                )
    if "loss" in scalars and "loss" not in terms:
        warn(
            'the "loss" that you return is not used, as the loss is the sum of '
            f"{', '.join(names)}. To give a term a factor, multiply that term.",
            once=True,
        )
    return names


def _with_terms_added_up(scalars: Scalars, terms: dict[str, Term], micro: MicroBatch) -> Scalars:
    logged = {name: value for name, value in scalars.items() if name not in terms}
    loss = torch.zeros(())
    for name, (weight, total) in terms.items():
        # The mean of a term that counts nothing is NaN, so that term is left out.
        if weight:
            loss = loss + scalars[name].float() * (weight / total)
            logged[name] = Ratio(scalars[name].detach().float() * weight, weight)
    # Each term has its share already, and the step will multiply by the micro-batch's again.
    logged["loss"] = loss * (micro.total_weight / (micro.weight or micro.total_weight))
    return logged


def _of_model_output(output: Any) -> Scalars:
    """Hugging Face's, which has the logits and more beside its losses."""
    if output.loss is None:
        raise TrainerError(f"The {type(output).__name__} has no loss. Pass `labels` to the model.")
    fields = output if isinstance(output, Mapping) else {"loss": output.loss}
    return {
        name: value
        for name, value in fields.items()
        if name == "loss" or isinstance(value, Ratio | float) or getattr(value, "ndim", 1) == 0
    }
