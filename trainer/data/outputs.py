"""Per-sample outputs: copied from a batch, gathered from all ranks and put in order."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..distributed.devices import CPU
from ..errors import TrainerError
from .batching import LoadedBatch, MicroBatch, to_device

Outputs = dict[str, Any]
"""Per-sample values by name: tensors with a row per sample, or lists."""

_UNNAMED = "its only output"


def as_outputs(returned: Any) -> Any:
    """A function may return one tensor or list in place of a dict."""
    return {_UNNAMED: returned} if isinstance(returned, torch.Tensor | list) else returned


def gather_outputs(
    batch: LoadedBatch, own: list[MicroBatch], returned: list[Any]
) -> dict[int, Outputs]:
    """The outputs of every rank's micro-batches, by their index, on this rank's device."""

    def without_padding() -> dict[int, Outputs]:
        kept = {}
        for micro, outputs in zip(own, returned, strict=True):
            if micro.weight:
                kept[micro.index] = detached(as_outputs(outputs), CPU)
                check_rows(kept[micro.index], len(batch.global_batch.micro_batches[micro.index]))
        return kept

    by_index: dict[int, Outputs] = {}
    for share in batch.world.on_every_rank(without_padding):
        by_index |= share
    return to_device(dict(sorted(by_index.items())), batch.world.device)


def in_samplers_order(batch: LoadedBatch, outputs: dict[int, Outputs]) -> Any:
    """Join the micro-batches' outputs, and undo their sorting by length."""
    places = np.arange(batch.size)
    as_sampled = batch.global_batch.unsorted
    if as_sampled is not None and not batch.fetcher.is_stream:
        as_run = np.concatenate(batch.global_batch.micro_batches)
        places[np.argsort(as_run, kind="stable")] = np.argsort(as_sampled, kind="stable")
    joined = in_order(list(outputs.values()), places)
    return joined.get(_UNNAMED, joined)


def check_rows(output: Outputs, samples: int) -> None:
    for name, value in output.items():
        if len(value) != samples:
            raise TrainerError(
                f'The output "{name}" has {len(value)} rows for a batch of {samples} samples. '
                "Return one value for each sample."
            )


def in_order(outputs: list[Outputs], places: np.ndarray) -> Outputs:
    """Join batches of outputs, and sort their rows by `places`."""
    order = np.argsort(places)
    return {
        name: value[torch.from_numpy(order)]
        if isinstance(value, torch.Tensor)
        else [value[row] for row in order]
        for name, value in concatenate(outputs).items()
    }


def concatenate(outputs: list[Outputs]) -> Outputs:
    """Join batches of outputs. Tensors of different widths become a list with one per sample."""
    if any(output.keys() != outputs[0].keys() for output in outputs):
        raise TrainerError("Every batch must return the same output names.")
    joined: Outputs = {}
    for name in outputs[0]:
        parts = [output[name] for output in outputs]
        if all(torch.is_tensor(part) and part.shape[1:] == parts[0].shape[1:] for part in parts):
            joined[name] = torch.cat(parts)
        else:
            joined[name] = [row for part in parts for row in part]
    return joined


def detached(output: Mapping[str, Any], device: torch.device) -> Outputs:
    if not isinstance(output, Mapping):
        raise TrainerError(
            f"A step must return a dict of per-sample values, not {type(output).__name__}."
        )
    kept: Outputs = {}
    for name, value in output.items():
        if isinstance(value, np.ndarray):
            value = torch.tensor(value) if value.dtype.kind in "biuf" else value.tolist()
        if isinstance(value, torch.Tensor) and value.ndim > 0:
            kept[name] = _copy(value, device)
        elif isinstance(value, list | tuple):
            kept[name] = [_copy(row, device) if torch.is_tensor(row) else row for row in value]
        else:
            raise TrainerError(
                f'The output "{name}" is one value for the whole batch. Return one for each '
                'sample (for a loss, reduction="none"), so that its mean is exact.'
            )
    return kept


def _copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    # NumPy and the libraries of metrics mishandle half precision.
    is_half = tensor.dtype in (torch.bfloat16, torch.float16)
    return tensor.detach().to(device, torch.float32 if is_half else tensor.dtype, copy=True)
