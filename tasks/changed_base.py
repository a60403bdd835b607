"""Refuse to train saved weights on with a tokenizer or a config other than the ones they had."""

import json
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from trainer import TrainerError
from utils.pretrained import load_config

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase

_WITHOUT_EFFECT = {"transformers_version", "architectures", "dtype", "torch_dtype", "use_cache"}


def refuse_other_tokens(
    saved: "PreTrainedTokenizerBase", now: "PreTrainedTokenizerBase", name: str
) -> None:
    """Either may have more tokens at its end, as a run can add some."""
    before = {number: token for token, number in saved.get_vocab().items()}
    for token, number in sorted(now.get_vocab().items(), key=lambda pair: pair[1]):
        if before.get(number, token) != token:
            raise TrainerError(
                f"The saved weights were trained with another tokenizer than that of {name}: token "
                f"{number} was {before[number]!r} and is now {token!r}. Theirs is in "
                f"{saved.name_or_path}. Name a model that has that one, such as the run's export."
            )


def refuse_other_config(saved: "PretrainedConfig", now: "PretrainedConfig", name: str) -> None:
    before, after = _values_of(saved), _values_of(now)
    for key in sorted(before.keys() & after.keys()):
        if before[key] != after[key]:
            setting = key.rpartition("/")[2]
            raise TrainerError(
                f"The config of {name} has changed since the saved weights were trained: {key} "
                f"was {before[key]} and is now {after[key]}. Restore it, or say which you mean, as "
                f"in --model_config '{{{setting}: {json.dumps(before[key])}}}'."
            )


def _values_of(config: "PretrainedConfig") -> dict[str, Any]:
    """After a way through a file, as loading derives some values from others."""
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        return dict(_settings_in(load_config(folder), ""))


def _settings_in(config: "PretrainedConfig", prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in config.to_dict().items():
        part = getattr(config, key, None) if isinstance(value, dict) else None
        if part is not None and hasattr(part, "to_diff_dict"):
            yield from _settings_in(part, f"{prefix}{key}/")
        elif not key.startswith("_") and key not in _WITHOUT_EFFECT:
            yield prefix + key, value
