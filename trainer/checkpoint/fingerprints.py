"""Tell whether a run that is being resumed is still the same run."""

import hashlib
import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset

from ..data.sample_summary import changed_fields
from ..errors import TrainerError
from .format import Checkpoint

_ITEMS, _ELEMENTS = 1024, 2**22  # of a longer list or array, an even spread is hashed


def refuse(checkpoint: Checkpoint, change: str, other_remedy: str = "") -> TrainerError:
    return TrainerError(
        f"Cannot resume from {checkpoint.path}: {change}. To continue, undo the change (the run's "
        "config.yaml works with -c). To start afresh, use another --output_dir or add --overwrite. "
        f"To start from these weights, use another --output_dir with --init_from {checkpoint.path}."
        + (f" {other_remedy}." if other_remedy else "")
    )


def change_of_dataset(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    """Compares as much as both fingerprints have. audits/dataset_identity.py makes the fields."""
    if before["samples"] != now["samples"]:
        return f"had {before['samples']} samples and has {now['samples']}"
    gone = sorted(set(before.get("shards", ())) - set(now.get("shards", ())))
    if gone and now.get("shards"):
        return f"no longer has the shard {gone[0]}"
    if "fields" in before and now.get("is_declared"):
        return None  # It has been given a `fingerprint`, which is the user's word from here on.
    way_out = " (if that does not matter, give it a `fingerprint` string)" * ("fields" in before)
    if before["sha256"] != now["sha256"]:
        return "has changed, in its data or in how it is prepared" + way_out
    if fields := changed_fields(before.get("fields", {}), now.get("fields", {})):
        return f"has changed, as it has other values in {fields[0]}{way_out}"
    return None


def fingerprint_dataset(dataset: Any, train_data: str | None) -> dict[str, Any]:
    """Describe a dataset without loading a sample: by its `fingerprint`, or the data it holds."""
    digest = hashlib.sha256()
    _feed(digest, dataset)
    if not hasattr(dataset, "fingerprint") and train_data and Path(train_data).is_file():
        with open(train_data, "rb") as file:
            digest.update(file.read(2**26))
        digest.update(str(Path(train_data).stat().st_size).encode())
    samples = len(dataset) if hasattr(dataset, "__len__") else None
    return {"samples": samples, "sha256": digest.hexdigest()}


def fingerprint_tensors(tensors: Iterable[torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        spread = tensor.detach().reshape(-1)[:: max(1, tensor.numel() // 4096)]
        _feed(
            digest, [tuple(tensor.shape), spread.bfloat16()]
        )  # the same, in whatever type it loads
    return digest.hexdigest()


def _feed(digest: Any, value: Any, depth: int = 0) -> None:
    if depth > 6:
        return
    parts: Iterable[Any] = ()
    if isinstance(value, torch.Tensor | np.ndarray):
        parts = _feed_array(digest, value)
    elif isinstance(value, str | bytes | int | float | np.generic):
        digest.update(str(value).encode(errors="replace"))
    elif isinstance(getattr(value, "fingerprint", None), str):
        digest.update(value.fingerprint.encode())
    elif isinstance(value, list | tuple):
        parts = [len(value), *value[:: max(1, len(value) // (_ITEMS if depth < 2 else 16))]]
    elif isinstance(value, Mapping):
        parts = itertools.islice(value.values(), _ITEMS)
    elif isinstance(value, ConcatDataset):
        parts = value.datasets
    elif depth == 0 or isinstance(value, Dataset):
        # Not its numbers and strings, which may be paths or counters. A stream's lists may be too.
        kinds = (torch.Tensor, np.ndarray, Dataset, list, tuple)
        held = vars(value).values() if hasattr(value, "__dict__") else ()
        parts = (
            [] if isinstance(value, IterableDataset) else [v for v in held if isinstance(v, kinds)]
        )
    for part in parts:
        _feed(digest, part, depth + 1)


def _feed_array(digest: Any, array: torch.Tensor | np.ndarray) -> Iterable[Any]:
    """Returns the elements, if they are objects that have yet to be hashed."""
    if isinstance(array, torch.Tensor):
        array = array.detach().cpu()
        if array.layout != torch.strided:
            sparse = array.to_sparse_coo().coalesce()
            return [sparse.indices(), sparse.values()]
        array = (array.float() if array.dtype == torch.bfloat16 else array).numpy()
    if array.size > _ELEMENTS:
        array = array[:: array.size // _ELEMENTS + 1]
    if array.dtype == object:
        return [array.tolist()]
    digest.update(array.tobytes())
    return ()
