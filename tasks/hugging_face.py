"""A Hugging Face model as a part of a task: where its files are, and building and exporting it."""

import copy
import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import load_file

from trainer import TrainerError, check_layout, empty_parameters, notice, require_extra, setting
from trainer.engines.allocator import release_large_tensors
from utils.pretrained import (
    find_file,
    load_config,
    load_generation_config,
    load_model,
    load_tokenizer,
)

from .changed_base import refuse_other_config, refuse_other_tokens
from .data_cache import FileConfig
from .run_files import RunFiles

if TYPE_CHECKING:
    from transformers import (
        GenerationConfig,
        PretrainedConfig,
        PreTrainedModel,
        PreTrainedTokenizerBase,
    )

_PROCESSOR_FILES = ("processor", "preprocessor", "video_preprocessor")
PROBE_TEXT = "Is this 1 fine test? Yes, it is."
"""What an export and the trained model are compared on."""


@dataclass
class HuggingFaceConfig(FileConfig):
    pretrained_model: str | None = setting(None, describes_weights=True)
    """A Hugging Face model's name or folder."""
    model_config: dict[str, Any] = setting(default_factory=dict, describes_weights=True)
    """Changes to that model's config, such as '{attention_dropout: 0.0}'."""
    attention: str | None = None
    """Its attention implementation, such as sdpa, eager or flash_attention_2. Unset: its own."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.model_config or self.attention) and not self.pretrained_model:
            raise TrainerError("--model_config and --attention need a --pretrained_model.")


@dataclass
class _BuiltConfig:
    """The trained model's config, and a copy from before a task's own code could edit it."""

    live: "PretrainedConfig"
    original: "PretrainedConfig"

    def carry_edits_to(self, exported: "PretrainedConfig") -> None:
        configs = (self.live, self.original, exported)
        for live, original, target in (configs, [each.get_text_config() for each in configs]):
            for name, value in vars(live).items():
                is_edited = isinstance(value, int | float | str) and value != vars(original).get(
                    name
                )
                # The cache is turned off for training alone.
                if is_edited and name != "use_cache" and not name.startswith("_"):
                    setattr(target, name, value)


@dataclass
class ModelFiles:
    """A model's small files, which a task reads before it builds the model."""

    name: str
    """The model on the hub, or its folder."""
    config_changes: dict[str, Any]
    """From --model_config."""
    saved_folder: Path | None
    """The copies that came with the weights. Inference reads these, and needs no original."""
    is_training: bool
    """Training reads the originals, and refuses those that no longer fit the weights."""
    built: _BuiltConfig | None = field(default=None, init=False)
    _generation_configs: dict[str, "GenerationConfig | None"] = field(
        default_factory=dict, init=False
    )

    @classmethod
    def of(cls, name: str, config: HuggingFaceConfig, saved_folder: Path | None) -> "ModelFiles":
        return cls(name, config.model_config, saved_folder, is_training=config.mode == "train")

    def kept(self, name: str) -> str | None:
        """The weights' copy of "tokenizer" or "model_config", if that is to be used."""
        return None if self.is_training else self._saved(name)

    def _saved(self, name: str) -> str | None:
        if self.saved_folder and (self.saved_folder / name).is_dir():
            return str(self.saved_folder / name)
        return None

    @property
    def config_source(self) -> str:
        return self.kept("model_config") or self.name

    def load_tokenizer(self, name: str, added: Sequence[str] = ()) -> "PreTrainedTokenizerBase":
        require_extra("hf", "transformers")
        tokenizer = load_tokenizer(self.kept("tokenizer") or name)
        tokenizer.add_tokens(list(added))
        if self.is_training and (saved := self._saved("tokenizer")):
            refuse_other_tokens(load_tokenizer(saved), tokenizer, name)
        return tokenizer

    def load_generation_config(self, name: str) -> "GenerationConfig | None":
        """It is read only once, because the original may be gone by the time of the export."""
        if name not in self._generation_configs:
            self._generation_configs[name] = load_generation_config(name)
        return self._generation_configs[name]

    @cached_property
    def config(self) -> "PretrainedConfig":
        require_extra("hf", "transformers")
        described = self._with_changes(load_config(self.config_source))
        if self.is_training and (saved := self._saved("model_config")):
            refuse_other_config(self._with_changes(load_config(saved)), described, self.name)
        return described

    def _with_changes(self, described: "PretrainedConfig") -> "PretrainedConfig":
        parts = (described, described.get_text_config())  # two, in a multimodal model
        for name, value in self.config_changes.items():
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


@dataclass(kw_only=True)
class PretrainedModel:
    """Makes a task's model, in the same way for the run and for its export."""

    config: HuggingFaceConfig
    files: ModelFiles
    auto_class_name: str
    """The class of transformers that picks the architecture, such as AutoModelForCausalLM."""
    tokenizer: "PreTrainedTokenizerBase"
    changes: dict[str, Any] = field(default_factory=dict)
    """What the task sets in the model's config, such as its labels."""
    is_frozen: bool = False
    """Whether only adapters are trained, so that a weight which is missing would stay random."""
    is_quantized: bool = False
    """Whether its linear layers are held in 4 bits."""

    def build(
        self, run_files: RunFiles, world_size: int, needs_initial_weights: bool, with_weights: bool
    ) -> "PreTrainedModel":
        """The run's model. On a sharded backend only rank 0 `needs_initial_weights`."""
        self._check_layout(world_size)
        if self.config.mode == "train":
            run_files.keep("tokenizer", self.tokenizer.save_pretrained)
            run_files.keep("model_config", self.save_config)
        with nullcontext() if needs_initial_weights else empty_parameters():
            model = self.new(with_weights and needs_initial_weights)
        self.files.built = _BuiltConfig(model.config, copy.deepcopy(model.config))
        if with_weights and needs_initial_weights and not self.is_frozen:
            self._refuse_false_tie(model)
        return model

    def new(self, with_weights: bool) -> "PreTrainedModel":
        """With the pretrained weights, or else with random ones."""
        described = copy.deepcopy(self.files.config)
        described.update(self.changes)
        text = described.get_text_config()
        if not getattr(text, "vocab_size", None):
            raise TrainerError(f"A {described.model_type} model has no vocabulary of text.")
        vocabulary = max(text.vocab_size, len(self.tokenizer))
        if not with_weights:
            text.vocab_size = self.changes.get("vocab_size", vocabulary)
        options: dict[str, Any] = {"attn_implementation": self.config.attention}
        if with_weights and "id2label" in self.changes:  # its head may have other classes
            options["ignore_mismatched_sizes"] = True
        options["is_frozen"] = self.config.mode == "train" and self.is_frozen
        name = self.files.name if with_weights else None
        model = self._load(name, described, options)
        if with_weights and vocabulary > model.config.get_text_config().vocab_size:
            model.resize_token_embeddings(vocabulary)
        return model

    def _load(
        self, name: str | None, described: "PretrainedConfig", options: dict[str, Any]
    ) -> "PreTrainedModel":
        if not self.is_quantized:
            return load_model(self._auto_class, name, described, **options)
        require_extra("quantize", "bitsandbytes")
        from . import quantization

        if hasattr(described, "quantization_config"):
            raise TrainerError(
                f"{self.files.name} is quantized already. Name the model that it was made from: "
                "--quantize converts each weight as it is read."
            )
        # Otherwise the holes that the fp32 weights leave in the heap add up to the whole model.
        release_large_tensors(torch.device("cpu"))
        with empty_parameters():
            model = load_model(self._auto_class, None, copy.deepcopy(described), **options)
        options = options | quantization.loading_options(model)
        quantization.use_nf4_layers(model)
        if name:
            loaded = load_model(self._auto_class, name, described, **options)
            quantization.take_weights(model, loaded)
        return model

    @property
    def _auto_class(self) -> Any:
        import transformers

        return getattr(transformers, self.auto_class_name)

    def new_for_merging(self, scratch: Path) -> "PreTrainedModel":
        """With the weights that training has used, in plain layers. It may map files in there."""
        model = self.new(with_weights=True)
        if not self.is_quantized:
            return model
        from .quantization import dequantized

        return dequantized(model, lambda: replace(self, is_quantized=False).new(False), scratch)

    def export(self, weights: Path, folder: Path) -> None:
        """From a file with all the model's weights to a folder that transformers loads."""
        with empty_parameters():
            model = self.new(with_weights=False)
        was_tied = _is_tied(model)
        model.load_state_dict(load_file(weights), assign=True)
        if was_tied and not torch.equal(*_embedding_weights(model)):  # build_model has untied them
            model.config.tie_word_embeddings = False
            model.config.get_text_config().tie_word_embeddings = False
        else:
            model.tie_weights()
        self.save(model, folder)
        self.tokenizer.save_pretrained(folder)

    def load_export(self, folder: Path) -> "PreTrainedModel | None":
        """None if a task's own `export` has written another format."""
        import transformers

        if not (folder / "config.json").is_file():
            return None
        # The language model of a larger one may have a class that no automatic one picks.
        named = load_config(str(folder)).architectures or []
        own_class = next(
            (name for name in named if hasattr(transformers, name)), self.auto_class_name
        )
        return replace(self, auto_class_name=own_class).load_as_published(str(folder))

    def load_as_published(self, name: str, in_4_bits: bool = False) -> "PreTrainedModel":
        # A kernel that was chosen for a GPU would not run on the CPU.
        attention = "eager" if self.config.attention == "eager" else None
        options: dict[str, Any] = {"attn_implementation": attention}
        if in_4_bits:
            from .quantization import loading_options

            with empty_parameters():
                options |= loading_options(load_model(self._auto_class, None, load_config(name)))
        model = load_model(self._auto_class, name, load_config(name), **options)
        for layer in model.modules():
            # With this on, bitsandbytes computes in bf16, which an audit would take for a fault.
            if hasattr(layer, "support_avx512bf16_for_cpu"):
                layer.support_avx512bf16_for_cpu = False
        return model

    def save(self, model: "PreTrainedModel", folder: Path) -> None:
        if self.files.built:
            self.files.built.carry_edits_to(model.config)
        model.save_pretrained(folder)
        if type(model.config) is not type(self.files.config):
            notice(
                f"the export is a {type(model).__name__}: the language model of this "
                f"{self.files.config.model_type} model, without its other parts."
            )
        elif model.config.get_text_config() is not model.config:
            for kind in _PROCESSOR_FILES:  # for the images or sound that it still takes
                if path := find_file(self.files.name, f"{kind}_config.json"):
                    shutil.copyfile(path, folder / f"{kind}_config.json")

    def save_config(self, folder: Path) -> None:
        """Write what `ModelFiles` reads back for inference, apart from the tokenizer."""
        self.files.config.save_pretrained(folder)

    def _refuse_false_tie(self, model: "PreTrainedModel") -> None:
        """transformers leaves differing weights untied, but any model from the config is tied."""
        if _is_tied(model) or not getattr(model.config, "tie_word_embeddings", False):
            return
        with empty_parameters(), torch.random.fork_rng(devices=[]):
            from_config = self.new(with_weights=False)
        if _is_tied(from_config):
            raise TrainerError(
                f"The config of {self.files.name} ties its output layer to its embeddings, but "
                "their weights differ. Add --model_config '{tie_word_embeddings: false}'."
            )

    def _check_layout(self, world_size: int) -> None:
        config = self.config
        if config.tensor_parallel == config.context_parallel == config.pipeline_parallel == 1:
            return
        described = self.files.config.get_text_config()
        heads = getattr(described, "num_attention_heads", 1)
        key_heads = getattr(described, "num_key_value_heads", None) or heads
        layers = getattr(described, "num_hidden_layers", 1)
        check_layout(self.config, world_size, layers, [heads, key_heads])


def _embedding_weights(model: "PreTrainedModel") -> list[torch.Tensor]:
    """Of the input and the output layer, if the model has both."""
    if (output := model.get_output_embeddings()) is None:
        return []
    layers = (model.get_input_embeddings(), output)
    return [
        layer.weight for layer in layers if isinstance(getattr(layer, "weight", 0), torch.Tensor)
    ]


def _is_tied(model: "PreTrainedModel") -> bool:
    weights = _embedding_weights(model)
    return len(weights) == 2 and weights[0] is weights[1]
