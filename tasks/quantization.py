"""QLoRA's base: loading it in 4 bits, and restoring it for a merge, never whole in memory."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from networks.nf4 import NF4Linear, packed_from
from trainer import TrainerError, empty_parameters


def loading_options(plain: Any) -> dict[str, Any]:
    """For `from_pretrained`, which then quantizes each of the model's weights as it reads it."""
    output = plain.get_output_embeddings()
    settings = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        llm_int8_skip_modules=[path for path, layer in plain.named_modules() if layer is output],
    )
    return {"quantization_config": settings, "device_map": "cpu"}


def use_nf4_layers(model: Any) -> None:
    """In a model whose parameters are empty, replace each linear layer but the output layer."""
    layers = {
        path: layer
        for path, layer in model.named_modules()
        if type(layer) in (nn.Linear, Conv1D) and layer is not model.get_output_embeddings()
    }
    _refuse_little_saving(model, list(layers.values()))
    for path, layer in layers.items():
        inputs, outputs = (layer.weight if isinstance(layer, Conv1D) else layer.weight.T).shape
        with empty_parameters():
            model.set_submodule(path, NF4Linear(inputs, outputs, has_bias=layer.bias is not None))


def take_weights(model: Any, loaded: Any) -> None:
    """From a model that was loaded with `loading_options`, which is left without its weights."""
    state = {}
    for path, layer in model.named_modules():
        if isinstance(layer, NF4Linear):
            source = loaded.get_submodule(path)
            state[f"{path}.packed"] = packed_from(source)
            source.weight = source.quant_state = None
    state |= dict(loaded.named_parameters(remove_duplicate=False))
    state |= {name: each for name, each in loaded.named_buffers() if name in model.state_dict()}
    model.load_state_dict(state, assign=True)
    model.train(loaded.training)


def dequantized(quantized: Any, new_plain_model: Callable[[], Any], scratch: Path) -> Any:
    """The same function as a plain model. Its large weights are maps of files in `scratch`."""
    with empty_parameters():
        plain = new_plain_model()
    state = quantized.state_dict(keep_vars=True)
    for path, layer in quantized.named_modules():
        if isinstance(layer, NF4Linear):
            is_transposed = isinstance(plain.get_submodule(path), Conv1D)
            weight = layer.weight.T if is_transposed else layer.weight
            mapped = torch.from_file(str(scratch / path), shared=True, size=weight.numel())
            state[f"{path}.weight"] = mapped.view(weight.shape).copy_(weight)
            del state[f"{path}.packed"]
    plain.load_state_dict(state, assign=True)
    return plain


def _refuse_little_saving(model: Any, quantized: list[Any]) -> None:
    embeddings = [layer for layer in model.modules() if isinstance(layer, nn.Embedding)]
    accounted_for = nn.ModuleList([*quantized, *embeddings, model.get_output_embeddings()])
    known = set(accounted_for.parameters())
    others = {name: p.numel() for name, p in model.named_parameters() if p not in known}
    if sum(others.values()) > sum(layer.weight.numel() for layer in quantized):
        raise TrainerError(
            f"--quantize would leave most of this {model.config.model_type} model in fp32, as "
            f"bitsandbytes takes only linear layers, and not {max(others, key=others.__getitem__)}."
            " Leave it out, and let FSDP shard the base."
        )
