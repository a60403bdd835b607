"""What the tasks that can start from a Hugging Face model share."""

import copy
import shutil
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from trainer import (
    TrainerError,
    check_layout,
    empty_parameters,
    notice,
    require_extra,
)
from utils.pretrained import find_file, load_config, load_model, load_tokenizer

from .file_task import FileConfig, FileTask

_PROCESSOR_FILES = ("processor", "preprocessor", "video_preprocessor")


@dataclass
class HuggingFaceConfig(FileConfig):
    pretrained_model: str | None = None
    """A Hugging Face model's name or folder."""
    model_config: dict[str, Any] = field(default_factory=dict)
    """Changes to that model's config, such as '{attention_dropout: 0.0}'."""
    attention: str | None = None
    """Its attention implementation, such as sdpa, eager or flash_attention_2. Unset: its own."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.model_config or self.attention) and not self.pretrained_model:
            raise TrainerError("--model_config and --attention need a --pretrained_model.")


class HuggingFaceTask(FileTask):
    auto_class_name: str

    @property
    def base_model_name(self) -> str:
        """Where the config and the weights come from."""
        return self.config.pretrained_model

    def load_tokenizer(self, name: str) -> Any:
        require_extra("hf", "transformers")
        return load_tokenizer(self.kept("tokenizer") or name)

    @cached_property
    def model_config(self) -> Any:
        require_extra("hf", "transformers")
        described = load_config(self.kept("model_config") or self.base_model_name)
        parts = (described, described.get_text_config())  # two, in a multimodal model
        for name, value in self.config.model_config.items():
            if not any(hasattr(part, name) for part in parts):
                known = ", ".join({key: None for part in parts for key in part.to_diff_dict()})
                raise TrainerError(f"--model_config has {name}, but the model's are: {known}.")
            try:
                for part in parts:
                    if hasattr(part, name):
                        setattr(part, name, value)
            except Exception as error:  # a config's validators have errors of their own
                cause = str(error).strip().rpartition("\n")[2].strip()
                raise TrainerError(f"--model_config cannot set {name}: {cause}") from None
        return described

    def kept(self, name: str) -> str | None:
        """For inference, the run's own copy, which needs neither the hub nor the original."""
        if self.config.mode in ("eval", "predict") and (self.output_dir / "task" / name).is_dir():
            return str(self.output_dir / "task" / name)
        return None

    def build_pretrained(self, tokenizer: Any, with_weights: bool = True, **changes: Any) -> Any:
        """On a sharded backend only rank 0 loads it, and hands it out a block at a time."""
        config, described = self.config, self.model_config.get_text_config()
        if config.tensor_parallel > 1 or config.pipeline_parallel > 1:
            heads = getattr(described, "num_attention_heads", 1)
            key_heads = getattr(described, "num_key_value_heads", None) or heads
            layers = getattr(described, "num_hidden_layers", 1)
            check_layout(config, self.world.size, layers, [heads, key_heads])
        if config.mode == "train":
            self.keep_with_run(self.output_dir / "task" / "tokenizer", tokenizer.save_pretrained)
            self.keep_with_run(self.output_dir / "task" / "model_config", self.save_model_config)
        self.config_changes = changes
        with nullcontext() if self.needs_initial_weights else empty_parameters():
            return self.new_pretrained(tokenizer, with_weights and self.needs_initial_weights)

    def freezes_base(self) -> bool:
        return False

    def save_model_config(self, folder: Path) -> None:
        self.model_config.save_pretrained(folder)

    def new_pretrained(self, tokenizer: Any, with_weights: bool) -> Any:
        import transformers

        described = copy.deepcopy(self.model_config)
        described.update(self.config_changes)
        text = described.get_text_config()
        if not getattr(text, "vocab_size", None):
            raise TrainerError(f"A {described.model_type} model has no vocabulary of text.")
        vocabulary = max(text.vocab_size, len(tokenizer))
        if not with_weights:
            text.vocab_size = self.config_changes.get("vocab_size", vocabulary)
        options: dict[str, Any] = {"attn_implementation": self.config.attention}
        if with_weights and "id2label" in self.config_changes:  # its head may have other classes
            options["ignore_mismatched_sizes"] = True
        options["is_frozen"] = self.config.mode == "train" and self.freezes_base()
        name = self.base_model_name if with_weights else None
        model = load_model(getattr(transformers, self.auto_class_name), name, described, **options)
        if with_weights and vocabulary > model.config.get_text_config().vocab_size:
            model.resize_token_embeddings(vocabulary)
        return model

    def export_pretrained(self, tokenizer: Any, weights: Path, folder: Path) -> None:
        with empty_parameters():
            model = self.new_pretrained(tokenizer, with_weights=False)
        model.load_state_dict(load_file(weights), assign=True)
        model.tie_weights()
        self.save_whole_model(model, folder)
        tokenizer.save_pretrained(folder)

    def save_whole_model(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder)
        if type(model.config) is not type(self.model_config):
            notice(
                f"the export is a {type(model).__name__}: the language model of this "
                f"{self.model_config.model_type} model, without its other parts."
            )
        elif model.config.get_text_config() is not model.config:
            for kind in _PROCESSOR_FILES:  # for the images or sound that it still takes
                if path := find_file(self.base_model_name, f"{kind}_config.json"):
                    shutil.copyfile(path, folder / f"{kind}_config.json")
