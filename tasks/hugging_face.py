"""What the tasks that can start from a Hugging Face model share."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from trainer import TrainerError, check_layout, empty_parameters, require_extra
from utils.pretrained import load_config, load_model, load_tokenizer

from .file_task import FileConfig, FileTask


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

    def load_tokenizer(self, name: str) -> Any:
        require_extra("hf", "transformers")
        return load_tokenizer(self.kept("tokenizer") or name)

    @cached_property
    def model_config(self) -> Any:
        require_extra("hf", "transformers")
        described = load_config(self.kept("model_config") or self.config.pretrained_model)
        for name, value in self.config.model_config.items():
            if not hasattr(described, name):
                known = ", ".join(described.to_diff_dict())
                raise TrainerError(f"--model_config has {name}, but the model's are: {known}.")
            setattr(described, name, value)
        return described

    def kept(self, name: str) -> str | None:
        """For inference, the run's own copy, which needs neither the hub nor the original."""
        if self.config.mode in ("eval", "predict") and (self.output_dir / "task" / name).is_dir():
            return str(self.output_dir / "task" / name)
        return None

    def build_pretrained(self, tokenizer: Any, with_weights: bool = True, **changes: Any) -> Any:
        """On a sharded backend only rank 0 loads it, and hands it out a block at a time."""
        config, described = self.config, self.model_config
        heads = getattr(described, "num_attention_heads", 1)
        key_heads = getattr(described, "num_key_value_heads", None) or heads
        check_layout(
            config, self.world.size, getattr(described, "num_hidden_layers", 1), [heads, key_heads]
        )
        if config.mode == "train":
            self.keep_with_run(self.output_dir / "task" / "tokenizer", tokenizer.save_pretrained)
            self.keep_with_run(self.output_dir / "task" / "model_config", described.save_pretrained)
        self.config_changes = changes
        with nullcontext() if self.needs_initial_weights else empty_parameters():
            return self.new_pretrained(tokenizer, with_weights and self.needs_initial_weights)

    def new_pretrained(self, tokenizer: Any, with_weights: bool) -> Any:
        import transformers

        described = copy.deepcopy(self.model_config)
        described.update(self.config_changes)
        vocabulary = max(described.vocab_size, len(tokenizer))
        if not with_weights:
            described.vocab_size = self.config_changes.get("vocab_size", vocabulary)
        options: dict[str, Any] = {"attn_implementation": self.config.attention}
        if with_weights and "id2label" in self.config_changes:  # its head may have other classes
            options["ignore_mismatched_sizes"] = True
        name = self.config.pretrained_model if with_weights else None
        model = load_model(getattr(transformers, self.auto_class_name), name, described, **options)
        if with_weights and vocabulary > model.config.vocab_size:
            model.resize_token_embeddings(vocabulary)
        return model

    def export_pretrained(self, tokenizer: Any, weights: Path, folder: Path) -> None:
        with empty_parameters():
            model = self.new_pretrained(tokenizer, with_weights=False)
        model.load_state_dict(load_file(weights), assign=True)
        model.tie_weights()
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
