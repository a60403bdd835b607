"""Drive the decoder here and Hugging Face's causal models in one way: whole, or layer by layer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from .decoder import Decoder

LLAMA_FAMILY = ("llama", "mistral", "qwen2")
Batch = dict[str, torch.Tensor]
Link = tuple[Callable[[Any, Batch], torch.Tensor], list[nn.Module]]
"""A function of (hidden, batch), and the modules that it uses."""


def target_logits(model: Any, batch: Batch) -> torch.Tensor:
    """Logits at the positions that have a target, (targets, vocabulary).

    With a large vocabulary, the output layer is much of the work and most of the memory.
    """
    has_target = batch["targets"] >= 0
    if isinstance(model, Decoder):
        head, run = model.head, partial(model, batch["input_ids"])
    else:
        head = model.get_output_embeddings()
        positions = batch.get("position_ids")
        run = partial(
            model,
            input_ids=batch["input_ids"],
            position_ids=positions,
            attention_mask=_packed_mask(model, positions, head.weight.dtype),
            use_cache=False,
        )
    # A hook, so that whatever the model does after its output layer still happens.
    with head.register_forward_pre_hook(lambda _, inputs: inputs[0][has_target][None]):
        output = run()
    return getattr(output, "logits", output).squeeze(0)  # indexing would copy the gradient


def attention_mask(position_ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """An additive mask under which a token sees only the earlier tokens of its own example."""
    example = (position_ids == 0).cumsum(-1)
    sees = (example[:, :, None] == example[:, None, :]).tril()
    return torch.zeros_like(sees, dtype=dtype).masked_fill_(~sees, torch.finfo(dtype).min)[:, None]


def _packed_mask(
    model: Any, positions: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor | None:
    # Flash attention finds the examples' edges in the positions themselves.
    if positions is None or "flash" in model.config._attn_implementation:
        return None
    return attention_mask(positions, dtype)


def split_into_layers(model: Any) -> list[Link]:
    """The embedding, each block, and the output layer, which gives what `target_logits` gives."""
    if isinstance(model, Decoder):
        embed, blocks, norm, head = model.embed, model.blocks, model.norm, model.head

        def run(block: nn.Module, hidden: torch.Tensor, batch: Batch) -> torch.Tensor:
            return block(hidden, model.turns[: hidden.shape[1]])

    else:
        body, head = model.get_decoder(), model.get_output_embeddings()
        embed, blocks, norm = body.embed_tokens, body.layers, body.norm

        def run(block: nn.Module, hidden: torch.Tensor, batch: Batch) -> torch.Tensor:
            in_order = torch.arange(hidden.shape[1], device=hidden.device)[None]
            positions = batch.get("position_ids", in_order)
            needs_mask = "position_ids" in batch or model.config._attn_implementation == "eager"
            return block(
                hidden,
                attention_mask=_packed_mask(model, positions if needs_mask else None, hidden.dtype),
                position_ids=positions,
                position_embeddings=body.rotary_emb(hidden, positions),
            )

    return [
        (lambda _, batch: embed(batch["input_ids"]), [embed]),
        *((partial(run, block), [block]) for block in blocks),
        (lambda hidden, batch: head(norm(hidden[batch["targets"] >= 0])), [norm, head]),
    ]


def split_of_linear_layers(model: Any) -> dict[str, str]:
    """For tensor parallelism: a Hugging Face model's own plan, or the decoder's."""
    if isinstance(model, Decoder):
        widening = ("attention.query", "attention.key", "attention.value", "gate", "up")
        return {
            **{f"blocks.*.{name}": "colwise" for name in widening},
            **{f"blocks.*.{name}": "rowwise" for name in ("attention.out", "down")},
        }
    plan = model.config.base_model_tp_plan
    return {f"{model.base_model_prefix}.{path}": style for path, style in plan.items()}
