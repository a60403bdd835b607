"""Attention for a Hugging Face model that needs no mask: over padded rows, or without padding.

Left to itself, transformers reads the positions back from the device to choose a mask.
"""

import inspect
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .sequence_parts import Parts
from .token_batch import beside, on_host

try:
    from torch.nn.attention.varlen import varlen_attn

    _HAS_VARLEN = {"scale", "window_size"} <= inspect.signature(varlen_attn).parameters.keys()
except ImportError:  # before torch 2.10
    _HAS_VARLEN = False

PADDED, PADDING_FREE = "samestep_padded", "samestep_padding_free"


class Edges(NamedTuple):
    """Where the examples lie in a single row."""

    offsets: Tensor
    """Each one's start, and the row's end."""
    grid: Tensor
    """Their tokens' places, (examples, longest). What follows an example's end is never seen."""
    from_grid: Tensor


class Lengths(NamedTuple):
    """The same for a long row, where a grid of examples by the longest could be far larger."""

    offsets: Tensor
    on_host: np.ndarray


def use_attention(model: Any, name: str) -> None:
    """A call that brings a real mask, as generation does, still gets transformers' own sdpa."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register(name, _attend)
    AttentionMaskInterface.register(name, sdpa_mask)
    model.config.get_text_config()._attn_implementation = name


def no_mask(like: Tensor) -> Tensor:
    """transformers hands on a mask of four dimensions without looking at it."""
    return like.new_empty((1, 1, 0, 0), dtype=torch.bool)


def without_padding(
    batch: dict[str, Tensor], is_long: bool = False
) -> tuple[dict[str, Any], Tensor]:
    """The model's arguments for the batch as one row, and its targets' places in that row."""
    if "attention_mask" in batch:
        raise ValueError(
            "--padding_free and --context_parallel cannot apply a batch's attention_mask. Leave "
            "out either the flag or the mask."
        )
    targets = batch["targets"]
    has_target = on_host(targets) >= 0
    is_text = has_target[:, ::-1].cumsum(1)[:, ::-1] > 0  # padding follows the last target
    is_text[:, 0] = True
    columns = np.broadcast_to(np.arange(targets.shape[1]), targets.shape)
    positions = (on_host(batch["position_ids"]) if "position_ids" in batch else columns)[is_text]

    offsets = np.append(np.flatnonzero((positions == 0) | (columns[is_text] == 0)), len(positions))
    kept = beside(targets, np.flatnonzero(is_text))
    arguments = {
        "input_ids": batch["input_ids"].flatten().index_select(0, kept)[None],
        "position_ids": beside(targets, positions[None]),
        "attention_mask": no_mask(targets),
        "edges": (_lengths_of if is_long else _edges_of)(offsets.astype(np.int32), targets),
    }
    return arguments, beside(targets, np.flatnonzero(has_target[is_text]))


def _edges_of(offsets: np.ndarray, like: Tensor) -> Edges:
    lengths = np.diff(offsets)
    if len(lengths) == 1:  # torch.compile would make another graph for a size of 1
        lengths = np.append(lengths, 0)
    steps = np.arange(lengths.max())
    grid = np.minimum(offsets[: len(lengths), None] + steps, offsets[-1] - 1)
    parts = (offsets, grid, np.flatnonzero(steps < lengths[:, None]))
    return Edges(*(beside(like, part) for part in parts))


def _lengths_of(offsets: np.ndarray, like: Tensor) -> Lengths:
    return Lengths(beside(like, offsets), np.diff(offsets))


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    edges: Edges | Lengths | None = None,
    parts: Parts | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """(rows, heads, tokens, width) -> (rows, tokens, heads, width)"""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if edges is None:
        is_real = attention_mask is not None and attention_mask.numel() > 0
        mask = attention_mask if is_real else None
        if mask is not None and query.shape[2] == 1 and not module.training:
            # A group's heads act as one head's queries, which saves a copy of the whole cache.
            grouped = query.reshape(len(query), key.shape[1], -1, query.shape[-1])
            attended = F.scaled_dot_product_attention(
                grouped, key, value, mask[..., : key.shape[2]], scale=options.get("scaling")
            )
            return attended.reshape(len(query), 1, query.shape[1], -1), None
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    if special := [name for name in ("softcap", "s_aux") if options.get(name) is not None]:
        raise ValueError(f"its attention has a {special[0]}")

    attention = partial(
        _within_examples, edges, options.get("scaling"), options.get("dropout", 0.0)
    )
    heads = (query, key, value)
    mixed = attention(*heads) if parts is None else parts.attend(attention, *heads)
    return mixed.transpose(1, 2), None


def _within_examples(
    edges: Edges | Lengths,
    scale: float | None,
    dropout: float,
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> Tensor:
    """Causal attention in each example of a single row. All are (1, heads, tokens, width)."""
    groups = query.shape[1] // key.shape[1]
    if groups > 1:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    by_token = [part[0].transpose(0, 1) for part in (query, key, value)]
    causal = partial(F.scaled_dot_product_attention, dropout_p=dropout, is_causal=True, scale=scale)

    if has_varlen_kernel(query, value) and not dropout:
        query, key, value = (part.to(value.dtype) for part in by_token)  # rotary angles are in fp32
        offsets = edges.offsets
        longest = edges.grid.shape[1] if isinstance(edges, Edges) else int(edges.on_host.max())
        mixed: Any = varlen_attn(
            query, key, value, offsets, offsets, longest, longest, scale=scale, window_size=(-1, 0)
        )
    elif isinstance(edges, Lengths):
        examples = (part.split(edges.on_host.tolist(), 2) for part in (query, key, value))
        return torch.cat([causal(*example) for example in zip(*examples, strict=True)], 2)
    else:
        # Padded again, for attention alone.
        places, shape = edges.grid.flatten(), edges.grid.shape
        padded = (p.index_select(0, places).unflatten(0, shape).transpose(1, 2) for p in by_token)
        mixed = causal(*padded).transpose(1, 2).flatten(0, 1).index_select(0, edges.from_grid)
    return mixed.transpose(0, 1)[None]


def has_varlen_kernel(query: Tensor, value: Tensor) -> bool:
    """It is flash attention, whose backward pass is not deterministic."""
    width = value.shape[-1]
    return (
        _HAS_VARLEN
        and value.is_cuda
        and value.dtype in (torch.bfloat16, torch.float16)
        and query.shape[-1] == width <= 256
        and width % 8 == 0
        and torch.cuda.get_device_capability(value.device) >= (8, 0)
        and not torch.are_deterministic_algorithms_enabled()
    )
