"""A task whose Hugging Face model may be trained through LoRA's adapters, and exported so."""

from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import nn

from networks.lean import make_lora_lean
from trainer import empty_parameters, notice, require_extra

from . import generation, lora
from .hugging_face import HuggingFaceTask


class AdaptedTask(HuggingFaceTask):
    """Its config has `LoraFlags`."""

    tokenizer: Any
    peft_task_type: str | None = "CAUSAL_LM"

    @cached_property
    def base_model_name(self) -> str:
        adapter = lora.read_adapter(self.config.pretrained_model)
        return adapter["base_model_name_or_path"] if adapter else self.config.pretrained_model

    def needs_pretrained_weights(self) -> bool:
        return self.config.mode == "train" or self.config.lora_rank > 0

    def freezes_base(self) -> bool:
        return self.config.lora_rank > 0

    def adapt(self, model: Any) -> Any:
        config = self.config
        if config.lora_rank:
            require_extra("hf", "peft")
            model = self.add_adapters(model)
            if self.world.is_main and config.mode == "train" and not config.merge_lora:
                lora.check_export_reloads(model)
            make_lora_lean(model)
        return model

    def add_adapters(self, model: Any) -> Any:
        has_weights = not any(parameter.is_meta for parameter in model.parameters())
        return lora.add_adapters(model, self.config, has_weights, self.peft_task_type)

    def base_parameters(self, model: nn.Module) -> list[str]:
        frozen = [
            name for name, parameter in model.named_parameters() if not parameter.requires_grad
        ]
        return frozen if self.config.lora_rank else []

    def export(self, weights: Path, folder: Path) -> None:
        config = self.config
        if not config.lora_rank:
            self.export_pretrained(self.tokenizer, weights, folder)
            return
        # Adapters alone need no base in memory.
        with nullcontext() if config.merge_lora else empty_parameters():
            model = self.add_adapters(self.new_pretrained(self.tokenizer, config.merge_lora))
        model.load_state_dict(load_file(weights), strict=False, assign=not config.merge_lora)
        if config.merge_lora:
            self.save_whole_model(model.merge_and_unload(), folder)
        else:
            base = Path(self.base_model_name)
            base_name = str(base.resolve()) if base.is_dir() else self.base_model_name
            model.peft_config["default"].base_model_name_or_path = base_name
            lora.save_adapter(model, folder, lora.trains_embeddings(config))
            generation.save(model.generation_config, folder)
            if changes := ", ".join(f"{k} {v}" for k, v in config.model_config.items()):
                notice(
                    f"an adapter cannot hold --model_config. Set {changes} again wherever "
                    "the export is loaded, or add --merge_lora for a whole model with its config."
                )
        self.tokenizer.save_pretrained(folder)
