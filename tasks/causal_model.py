"""A pretrained causal model, which carries its generation settings into the run and the export."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from . import generation
from .hugging_face import PretrainedModel

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedModel


@dataclass(kw_only=True)
class CausalModel(PretrainedModel):
    stop_tokens: list[int]
    """The task's, which join the model's own."""

    @property
    def generation_config(self) -> "GenerationConfig | None":
        """Read by every rank, and not only by those that load the weights."""
        if "vocab_size" in self.changes:  # its tokens are another tokenizer's
            return None
        if kept := self.files.kept("model_config"):
            return self.files.load_generation_config(kept)
        # An adapter's folder may have settings of its own, which go before its base's.
        names = dict.fromkeys([self.config.pretrained_model or self.files.name, self.files.name])
        found = next(filter(None, map(self.files.load_generation_config, names)), None)
        return None if generation.adds_nothing(found, self.files.config) else found

    def new(self, with_weights: bool) -> "PreTrainedModel":
        from transformers import GenerationConfig

        model = super().new(with_weights)
        settings = copy.deepcopy(self.generation_config)
        settings = settings or GenerationConfig.from_model_config(model.config)
        stops = generation.all_stop_tokens(self.generation_config, model.config, self.stop_tokens)
        if stops:
            settings.eos_token_id = stops if len(stops) > 1 else stops[0]
        settings._from_model_config = False  # or loading would make it anew from config.json
        model.generation_config = settings
        return model

    def save(self, model: "PreTrainedModel", folder: Path) -> None:
        # transformers refuses to save many published settings, so it is given empty ones.
        settings = model.generation_config
        model.generation_config = type(settings)()
        super().save(model, folder)
        generation.save(settings, folder)

    def save_config(self, folder: Path) -> None:
        super().save_config(folder)
        if self.generation_config:
            generation.save(self.generation_config, folder)
