"""Records that hold tokens already, under the names that Hugging Face's tools give them."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from .options import DataError

TOKENS = "input_ids"
_IGNORED_LABEL = -100
_MASKS = ("completion_mask", "assistant_masks")


def tokens_in(record: Mapping[str, Any], column: str, place: str) -> np.ndarray:
    value = record[column]
    with suppress(ValueError):
        # A CSV file holds a list as text.
        array = np.asarray(json.loads(value) if isinstance(value, str) else value)
        if array.ndim == 1 and (array.dtype.kind in "iub" or not array.size):
            return array.astype(np.int64)
    raise DataError(f'{place}: "{column}" is not a list of whole numbers.')


def attended(record: Mapping[str, Any], column: str, place: str) -> np.ndarray:
    """Which tokens are no padding."""
    mask = _beside(record, column, "attention_mask", place)
    return np.ones(len(tokens_in(record, column, place)), bool) if mask is None else mask != 0


def example_in(record: Mapping[str, Any], place: str) -> tuple[np.ndarray, np.ndarray]:
    """Its tokens, and which of them are learnt. Without labels or a mask, all are."""
    tokens, is_real = tokens_in(record, TOKENS, place), attended(record, TOKENS, place)
    is_learnt = is_real.copy()
    for name in _MASKS:
        if (mask := _beside(record, TOKENS, name, place)) is not None:
            is_learnt &= mask != 0
    if (labels := _beside(record, TOKENS, "labels", place)) is not None:
        is_learnt &= labels != _IGNORED_LABEL
        if (labels != tokens)[is_learnt].any():
            raise DataError(
                f'{place}: each of "labels" must be -100 or the token at its own place in '
                f'"{TOKENS}". Do not shift them, as that is done here.'
            )
    return tokens[is_real], is_learnt[is_real]


def require_known(tokens: np.ndarray, vocabulary: int, place: str) -> None:
    unknown = tokens[(tokens < 0) | (tokens >= vocabulary)]
    if unknown.size:
        raise DataError(
            f"{place} has the token {unknown[0]}, but the tokenizer has only {vocabulary:,}. Use "
            "the tokenizer that these tokens were prepared with."
        )


def _beside(record: Mapping[str, Any], column: str, name: str, place: str) -> np.ndarray | None:
    """A list with a value for each token, if the record has it."""
    if not isinstance(record.get(name), list | str | np.ndarray):
        return None
    values = tokens_in(record, name, place)
    if len(values) != len(tokens_in(record, column, place)):
        raise DataError(f'{place}: "{name}" is not as long as "{column}".')
    return values
