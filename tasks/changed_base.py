"""Refuse to train saved weights on with a tokenizer or a config other than the ones they had."""

import json
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from trainer import TrainerError, notice
from utils.pretrained import load_config

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase

_PROBE = "Naïve  Test of 1234 tokens.\n"
_WITHOUT_EFFECT = {"transformers_version", "architectures", "dtype", "torch_dtype", "use_cache"}


def refuse_other_tokens(
    saved: "PreTrainedTokenizerBase", now: "PreTrainedTokenizerBase", name: str
) -> None:
    """Either may have more tokens at its end, as a run can add some."""
    if change := _change_between(saved, now):
        raise TrainerError(
            f"The saved weights were trained with another tokenizer than that of {name}: {change}. "
            f"Theirs is in {saved.name_or_path}. Give a --pretrained_model with that tokenizer, "
            "such as the run's export/, and the same --added_tokens."
        )
    if saved.chat_template and now.chat_template and saved.chat_template != now.chat_template:
        notice(f"the saved weights were trained with another chat template than that of {name}.")


def _change_between(saved: "PreTrainedTokenizerBase", now: "PreTrainedTokenizerBase") -> str | None:
    before = {number: token for token, number in saved.get_vocab().items()}
    for token, number in sorted(now.get_vocab().items(), key=lambda pair: pair[1]):
        if before.get(number, token) != token:
            return f"token {number} was {before[number]!r} and is now {token!r}"
    # An added token may well split a text in another way.
    if len(now) == len(saved) and saved(_PROBE)["input_ids"] != now(_PROBE)["input_ids"]:
        return "it splits a text into other tokens"
    return None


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
