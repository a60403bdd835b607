"""Load from the Hugging Face hub or a folder, with one clear message when that fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from .data.options import DataError


@contextmanager
def loading(name: str) -> Iterator[None]:
    from transformers.utils import logging

    logging.disable_progress_bar()
    try:
        yield
    except RuntimeError as error:
        if "ignore_mismatched_sizes" not in str(error):
            raise
        raise DataError(
            f"The weights of {name} have other shapes than its config. Check --model_config."
        ) from None
    except (OSError, ValueError, ImportError) as error:
        text = str(error).strip()
        if "trust_remote_code" in text:
            advice = (
                "It needs Python code from its own repository, which is never run here. Use an "
                "edition of it that transformers supports, or load it yourself in build_model."
            )
        elif "does not recognize this architecture" in text:
            advice = "This transformers does not know its type: pip install -U transformers"
        elif "Unrecognized configuration class" in text or "valid text configs" in text:
            advice = "It is another kind of model than this task trains."
        elif isinstance(error, ImportError):
            advice = "With these settings, it needs a package that is not installed."
        elif Path(name).is_dir() or not isinstance(error, OSError) or "safetensors" in text:
            advice = "It must be a whole model with safetensors weights; pickles are never loaded."
        elif "gated" in text.lower():
            advice = "It is gated: accept its terms on huggingface.co, then run `hf auth login`."
        else:
            advice = (
                "Check its spelling and the connection to huggingface.co. If it is gated or "
                "private, run `hf auth login`. A local folder works too."
            )
        raise DataError(f"Cannot load {name}. {advice} ({text.splitlines()[0]:.300})") from None


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    with loading(name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what a folder without one yields
        raise DataError(f"{name} has no tokenizer files.")
    return tokenizer


def load_config(name: str) -> Any:
    from transformers import AutoConfig

    with loading(name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        config.get_text_config()  # fails where there are several, as in a model of music
    return config


def load_model(
    auto_class: Any, name: str | None, config: Any, *, is_frozen: bool = False, **options: Any
) -> Any:
    """With the weights of `name`, or freshly initialised if that is None."""
    options |= {"dtype": torch.float32, "trust_remote_code": False}
    with loading(name or config.name_or_path):
        if name is None:
            return auto_class.from_config(config, **options)
        model, report = auto_class.from_pretrained(
            name, config=config, use_safetensors=True, output_loading_info=True, **options
        )
    # A new head is usual, and transformers warns of it. A new model is a mistake.
    if len(report["missing_keys"]) > len(model.state_dict()) / 2:
        raise DataError(
            f"{name} lacks most weights of a {type(model).__name__}, such as "
            f"{min(report['missing_keys'])}. Use a folder that was saved from that class."
        )
    if is_frozen and report["missing_keys"]:
        raise DataError(
            f"{name} lacks {min(report['missing_keys'])}, which would stay random under LoRA. "
            "Train the whole model, or check --model_config."
        )
    return model


def find_file(name: str, file: str) -> str | None:
    """The path of a file that a model may or may not have."""
    from transformers.utils import cached_file

    try:
        return cached_file(name, file)
    except OSError:
        return None


def load_generation_config(name: str) -> Any:
    """None if the model has no generation_config.json."""
    from transformers import GenerationConfig

    if not find_file(name, "generation_config.json"):
        return None
    with loading(name):
        return GenerationConfig.from_pretrained(name)
