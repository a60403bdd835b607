"""LoRA through peft: its settings, the layers to adapt, an adapter's folder, and the export."""

import dataclasses
import json
import re
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from networks.lean import make_lora_lean
from trainer import (
    TrainerError,
    empty_parameters,
    notice,
    require_at_least,
    require_extra,
    setting,
    warn,
)
from trainer.model.blocks import path_matches
from utils.data.options import DataError

from . import generation
from .hugging_face import PretrainedModel

_WEIGHTS = "adapter_model.safetensors"
QUANTIZATION_FILE = "base_quantization.txt"
"""In an adapter's folder: the value of --quantize that it was trained with."""
_FLAGS = {
    "r": "lora_rank",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "target_modules": "lora_targets",
}
"""peft's name for each setting that has a flag."""


@dataclass
class LoraFlags:
    """To go before a `HuggingFaceConfig` among a config's bases."""

    lora_rank: int = setting(0, describes_weights=True)
    """Train adapters of this rank and freeze the rest. 0: train the whole model."""
    lora_alpha: float | None = setting(None, describes_weights=True)
    """LoRA's scale. Unset: twice the rank."""
    lora_dropout: float = 0.0
    """Dropout on the adapters' inputs."""
    lora_targets: list[str] = setting(default_factory=list, describes_weights=True)
    """Names of the layers to adapt, such as q_proj. Unset: every linear layer but the output."""
    lora_options: dict[str, Any] = setting(default_factory=dict, describes_weights=True)
    """More of peft's LoraConfig, such as '{use_dora: true}' or '{use_rslora: true}'."""
    merge_lora: bool = setting(False, shapes_export=True)
    """Export a whole model with the adapters merged in, not the adapters alone."""

    def __post_init__(self: Any) -> None:
        super().__post_init__()  # type: ignore[misc]
        require_at_least(self, 0, "lora_rank lora_dropout")
        if adapter := read_adapter(self.pretrained_model):
            self.lora_rank = self.lora_rank or adapter["r"]
        others = (self.lora_alpha, self.lora_dropout, self.lora_targets, self.lora_options)
        if not self.lora_rank and (any(others) or self.merge_lora):
            raise TrainerError("The LoRA settings have no effect without a --lora_rank.")


@dataclass
class Lora:
    """A task's adapters. Without a --lora_rank there are none, and the whole model is trained."""

    config: Any
    """A `HuggingFaceConfig` with `LoraFlags`."""
    peft_task_type: str | None
    frozen_part: Callable[[Any], nn.Module | None] = lambda model: None
    """Finds a part of the model that gets no adapters, whatever --lora_targets names."""

    @property
    def is_on(self) -> bool:
        return self.config.lora_rank > 0

    @property
    def base_model_name(self) -> str:
        """--pretrained_model or, if that is an adapter's folder, the adapter's base."""
        adapter = read_adapter(self.config.pretrained_model)
        return adapter["base_model_name_or_path"] if adapter else self.config.pretrained_model

    def adapt(self, model: Any, is_main_rank: bool) -> Any:
        """The model to train: frozen, and with its adapters."""
        if not self.is_on:
            return model
        require_extra("hf", "peft")
        model = self._add_adapters(model)
        exports_adapter = self.config.mode == "train" and not self.config.merge_lora
        if is_main_rank and exports_adapter:
            _check_export_reloads(model)
            changes = [f"{name} {value}" for name, value in self.config.model_config.items()]
            if changes:
                notice(
                    f"an adapter cannot hold --model_config. If {', '.join(changes)} changes the "
                    "model's outputs, the export will be refused: add --merge_lora."
                )
        if self.config.tensor_parallel == 1:  # A split layer works only if it is called.
            make_lora_lean(model)
        return model

    def base_parameters(self, model: nn.Module) -> list[str]:
        """The frozen ones, which come from the base and so are in no checkpoint."""
        if not self.is_on:
            return []
        return [name for name, parameter in model.named_parameters() if not parameter.requires_grad]

    def export(self, pretrained: PretrainedModel, weights: Path, folder: Path) -> None:
        """Write the adapter, or a whole model if it is merged or there is no adapter."""
        if not self.is_on:
            pretrained.export(weights, folder)
            return
        if self.config.merge_lora:
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
                model = self._add_adapters(pretrained.new_for_merging(Path(scratch)))
                model.load_state_dict(load_file(weights), strict=False)
                pretrained.save(model.merge_and_unload(), folder)
        else:
            with empty_parameters():  # An adapter needs no base in memory.
                plain = dataclasses.replace(pretrained, is_quantized=False).new(with_weights=False)
                model = self._add_adapters(plain)
            model.load_state_dict(load_file(weights), strict=False, assign=True)
            self._export_adapter(model, pretrained.files.name, folder)
            if pretrained.is_quantized:
                (folder / QUANTIZATION_FILE).write_text(f"{self.config.quantize}\n")
        pretrained.tokenizer.save_pretrained(folder)

    def load_export(self, pretrained: PretrainedModel, folder: Path) -> Any:
        """An adapter goes on its base as that is published, without this run's --model_config."""
        adapter = read_adapter(str(folder))
        if not adapter:
            return pretrained.load_export(folder)
        from peft import PeftModel

        try:
            name = adapter["base_model_name_or_path"]
            base = pretrained.load_as_published(name, in_4_bits=pretrained.is_quantized)
        except DataError as error:
            warn(f"the adapter's export has not been audited, as its base is gone. {error}")
            return None
        if len(pretrained.tokenizer) > base.get_input_embeddings().num_embeddings:
            base.resize_token_embeddings(len(pretrained.tokenizer))
        if pretrained.is_quantized:
            _check_runs_in_4_bits(base)
        return PeftModel.from_pretrained(base, str(folder), torch_device="cpu")

    def _add_adapters(self, model: Any) -> Any:
        return _add_adapters(model, self.config, self.peft_task_type, self.frozen_part(model))

    def _export_adapter(self, model: Any, base_name: str, folder: Path) -> None:
        if Path(base_name).is_dir():
            base_name = str(Path(base_name).resolve())
        model.peft_config["default"].base_model_name_or_path = base_name
        # The model card takes the base's name from these two.
        model.config.name_or_path = model.get_base_model().name_or_path = base_name
        _save_adapter(model, folder, _trains_embeddings(self.config))
        generation.save(model.generation_config, folder)


def with_adapters_split(plan: dict[str, str], model: nn.Module) -> dict[str, str]:
    """A tensor-parallel plan for the layers' own paths, where some of them have adapters.

    Of an adapter's two matrices, the one on the split side is split as its layer is.
    """
    if not hasattr(model, "peft_config"):
        return plan
    adapted = {}
    for path, layer in model.named_modules():
        style = next((style for pattern, style in plan.items() if path_matches(path, pattern)), "")
        if style and not hasattr(layer, "lora_A"):
            adapted[path] = style
        elif style:
            if getattr(layer, "lora_variant", None):
                raise TrainerError(
                    "Only plain LoRA can be split, and no variant such as DoRA. The nearest layout "
                    "that works is --tensor_parallel 1, where FSDP shards the base."
                )
            matrix = "lora_B" if style == "colwise" else "lora_A"
            adapted[f"{path}.base_layer"] = adapted[f"{path}.{matrix}.default"] = style
    return adapted


def read_adapter(name: str | None) -> dict[str, Any] | None:
    """The adapter_config.json, if `name` is an adapter's folder."""
    path = Path(name or "", "adapter_config.json")
    if not name or not path.is_file():
        return None
    try:
        adapter = json.loads(path.read_bytes())
    except ValueError as error:
        raise TrainerError(f"{path} is not valid JSON: {error}.") from None
    if adapter.get("peft_type") != "LORA" or not adapter.get("base_model_name_or_path"):
        raise TrainerError(f'{path} must have the peft_type "LORA" and a base_model_name_or_path.')
    if not Path(name, _WEIGHTS).is_file():
        raise TrainerError(f"{name} has no {_WEIGHTS}; pickles are never loaded.")
    return adapter


def _add_adapters(
    model: Any, config: Any, task_type: str | None, frozen_part: nn.Module | None
) -> Any:
    """New ones, or those in the folder `config.pretrained_model`."""
    from peft import LoraConfig, get_peft_model

    adapter = read_adapter(config.pretrained_model)
    has_weights = not any(parameter.is_meta for parameter in model.parameters())
    try:
        if adapter:
            _check_flags_agree(adapter, config)
            described = LoraConfig.from_pretrained(config.pretrained_model)
            described.inference_mode, described.task_type = False, task_type
            described.lora_dropout = config.lora_dropout or described.lora_dropout
        else:
            described = LoraConfig(task_type=task_type, **_options(model, config))
            if frozen_part is not None and config.lora_targets and not described.exclude_modules:
                path = next(path for path, part in model.named_modules() if part is frozen_part)
                described.exclude_modules = re.escape(path) + r"\..*"
        if described.init_lora_weights not in (True, False, "gaussian", "orthogonal"):
            raise TrainerError(
                f"init_lora_weights {described.init_lora_weights} needs data or changes the base "
                "model, which checkpoints do not hold. Use true, gaussian or orthogonal."
            )
        # The probe cannot see this, as new adapters change nothing yet.
        starts_at_tokens = getattr(described, "alora_invocation_tokens", None)
        if starts_at_tokens and getattr(config, "packing", False):
            raise TrainerError(
                "peft looks for alora_invocation_tokens once in a row, and not in each of its "
                "examples. Leave out --packing."
            )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right by itself
            model = get_peft_model(model, described)
    except TrainerError:
        raise
    except (ValueError, TypeError, AttributeError, NotImplementedError) as error:
        raise TrainerError(
            f"peft cannot adapt this {model.config.model_type} model: {error!s:.300} "
            "Change --lora_targets or --lora_options, or train the whole model."
        ) from None
    if config.merge_lora:
        _check_can_merge(model, described)
    if _trains_embeddings(config):
        model.get_input_embeddings().requires_grad_(True)
        model.get_output_embeddings().requires_grad_(True)
    if adapter and has_weights:
        _load_adapter(model, Path(config.pretrained_model, _WEIGHTS))
    return model


def _check_runs_in_4_bits(base: Any) -> None:
    """A model that reads a layer's weight by itself, as Mamba does, gets bitsandbytes' bytes."""
    try:
        with torch.no_grad():
            base(input_ids=torch.ones(1, 2, dtype=torch.long), use_cache=False)
    except RuntimeError as error:
        raise TrainerError(
            f"transformers cannot run this {base.config.model_type} model in 4 bits, so its "
            "adapter could not be used. Repeat the command with --merge_lora, which only writes "
            f"the export. ({error!s:.80})"
        ) from None


def _check_can_merge(model: Any, described: Any) -> None:
    adapted = [layer.base_layer for layer in model.modules() if hasattr(layer, "lora_A")]
    unmergeable = ["alora_invocation_tokens", "layer_replication"]
    if any(getattr(layer, "bias", None) is None for layer in adapted):
        unmergeable.append("lora_bias")
    for name in unmergeable:
        if getattr(described, name, None):
            raise TrainerError(
                f"Adapters with {name} cannot be merged into this model. Leave out --merge_lora."
            )
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    if any(hasattr(layer, "lora_A") for layer in layers) and layers[0].weight is layers[1].weight:
        raise TrainerError(
            "The embeddings and the output layer share their weights, so an adapter that is merged "
            "into one would change the other. Leave out --merge_lora, or adapt other layers."
        )


def _trains_embeddings(config: Any) -> bool:
    """With added tokens, or from an adapter that has whole embeddings of its own."""
    adapter = read_adapter(config.pretrained_model)
    if (added := getattr(config, "added_tokens", None)) or not adapter:
        return bool(added)
    with safe_open(Path(config.pretrained_model, _WEIGHTS), "pt") as file:
        names = list(file.keys())
    saved_by_peft = ("lora_", "trainable_tokens", *(adapter.get("modules_to_save") or ()))
    return any(n.endswith(".weight") and not any(s in n for s in saved_by_peft) for n in names)


def _options(model: Any, config: Any) -> dict[str, Any]:
    from peft import LoraConfig

    known = {field.name for field in dataclasses.fields(LoraConfig)} - {*_FLAGS, "task_type"}
    for name in config.lora_options:
        if name in _FLAGS:
            raise TrainerError(f"--lora_options cannot set {name}. Use --{_FLAGS[name]}.")
        if name not in known:
            raise TrainerError(f"--lora_options has {name}. There are: {', '.join(sorted(known))}.")
    paths = [f".{path}" for path, _ in model.named_modules()]
    whole = config.lora_options.get("modules_to_save") or ()
    wanted = [("--lora_targets", target, f".{target}") for target in config.lora_targets]
    wanted += [("modules_to_save", name, str(name)) for name in whole]
    for flag, target, ending in wanted:  # peft passes over those that match nothing
        if not any(path.endswith(ending) for path in paths):
            names = sorted({path.rpartition(".")[2] for path in paths if not path[-1].isdigit()})
            raise TrainerError(f"{flag} {target} is no layer. There are:{', '.join(names)[1:]}.")
    for path, _ in model.named_parameters():
        if path.endswith(".packed") and any(f".{name}." in f".{path}" for name in whole):
            raise TrainerError(f"modules_to_save cannot train {path}, which is in 4 bits.")
    return {
        "r": config.lora_rank,
        "lora_alpha": config.lora_alpha or 2 * config.lora_rank,
        "lora_dropout": config.lora_dropout,
        "target_modules": config.lora_targets or _default_targets(model, config),
        **config.lora_options,
    }


def _default_targets(model: Any, config: Any) -> str | list[str]:
    """Every linear layer that can take an adapter. Unless asked, only in the language model."""
    from transformers.pytorch_utils import Conv1D

    is_multimodal = model.config.get_text_config() is not model.config
    is_partial = is_multimodal and not getattr(config, "train_vision_tower", False)
    adapted = set((model.get_decoder() if is_partial else model).modules())
    layers = {
        path: layer
        for path, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer is not model.get_output_embeddings()
    }
    unfit = {
        path
        for path, layer in layers.items()
        if layer in adapted and not (_is_plain(layer) and _peft_allows(model, path))
    }
    if unfit:
        names = ", ".join(sorted({path.rpartition(".")[2] for path in unfit}))
        notice(f"LoRA leaves out {names}, which cannot take adapters in this model.")
    fit = [path for path, layer in layers.items() if layer in adapted and path not in unfit]
    return "all-linear" if len(fit) == len(layers) else fit


def _is_plain(layer: nn.Module) -> bool:
    """A router may derive from nn.Linear, and return more than the product."""
    is_quantized = type(layer).__name__ == "NF4Linear"  # Importing it would need bitsandbytes.
    if is_quantized or not isinstance(layer, nn.Linear) or type(layer).forward is nn.Linear.forward:
        return True
    zeros = {name: torch.zeros(parameter.shape) for name, parameter in layer.named_parameters()}
    try:
        with torch.random.fork_rng(devices=[]):
            output = torch.func.functional_call(layer, zeros, torch.zeros(2, layer.in_features))
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False
    return torch.is_tensor(output) and output.shape == (2, layer.out_features)


def _peft_allows(model: Any, path: str) -> bool:
    """It refuses the layers whose weights Mamba's kernels read, but "all-linear" picks them."""
    from peft import LoraConfig
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(LoraConfig(), model, path.rpartition(".")[2])
    except ValueError:
        return False
    return True


def _check_flags_agree(adapter: dict[str, Any], config: Any) -> None:
    given = {name: getattr(config, flag) for name, flag in _FLAGS.items() if name != "lora_dropout"}
    for name, value in ({k: v for k, v in given.items() if v} | config.lora_options).items():
        own = adapter.get(name)
        both_lists = isinstance(own, list) and isinstance(value, list)
        if own != value and not (both_lists and set(own or ()) == set(value)):
            raise TrainerError(
                f"Training goes on with the adapter in {config.pretrained_model}, whose {name} is "
                f"{own}, not {value}. Leave that setting out, or start from a whole model, such as "
                "--merge_lora exports."
            )


def _save_adapter(model: Any, folder: Path, with_embeddings: bool) -> None:
    model.save_pretrained(folder, save_embedding_layers=with_embeddings)
    # If just one of the embeddings and the output layer has an adapter, peft drops the other.
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    plain = [layer for layer in layers if not hasattr(layer, "base_layer")]
    if with_embeddings and len(plain) == 1:
        path = next(path for path, layer in model.named_modules() if layer is plain[0])
        whole = {k: v.detach() for k, v in plain[0].named_parameters(path, recurse=False)}
        save_file(whole | load_file(folder / _WEIGHTS), folder / _WEIGHTS, {"format": "pt"})


def _check_export_reloads(model: Any) -> None:
    """In some families peft renames an adapter as it saves or loads it, and then loses it."""
    from peft import get_peft_model_state_dict

    if lost := _misfits(model, get_peft_model_state_dict(model, save_embedding_layers=False)):
        raise TrainerError(
            f"peft would not find {lost[0]} again in this model's exported adapter. Add "
            "--merge_lora to export a whole model, or name other layers with --lora_targets."
        )


def _misfits(model: Any, weights: dict[str, torch.Tensor]) -> list[str]:
    """Load an adapter. Returns the weights that are missing from it, or have no place."""
    from peft import set_peft_model_state_dict

    try:
        result = set_peft_model_state_dict(model, weights)
    except RuntimeError as error:
        return [str(error).splitlines()[-1].strip()]
    return [*(name for name in result.missing_keys if "lora_" in name), *result.unexpected_keys]


def _load_adapter(model: Any, path: Path) -> None:
    if misfits := _misfits(model, load_file(path)):
        raise TrainerError(
            f"{path} does not fit its base model: {misfits[0]}. Check base_model_name_or_path in "
            "adapter_config.json."
        )
