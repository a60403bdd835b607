"""Drive the decoder here and Hugging Face's causal models in one way: whole, or layer by layer."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from .attention import PADDED, PADDING_FREE, no_mask, without_padding
from .decoder import Decoder
from .output_loss import OutputLoss
from .sequence_parts import Parts, Split
from .token_batch import present_targets, target_places

LLAMA_FAMILY = ("llama", "mistral", "qwen2", "qwen3")
TENSOR_STYLES = {
    "colwise": "colwise",
    "rowwise": "rowwise",
    "replicated_with_grad_allreduce": "headwise",
}
"""Hugging Face's ways to split a layer, each with its name here."""
_INPUTS = ("input_ids", "position_ids", "attention_mask")
FOR_MODEL = "for_model/"
"""It begins the keys of a batch's further inputs to the model, such as its pictures."""
Batch = dict[str, torch.Tensor]
Link = tuple[Callable[[Any, Batch], torch.Tensor], list[nn.Module]]
"""A function of (hidden, batch), and the modules that it uses."""


def target_logits(model: Any, batch: Batch) -> torch.Tensor:
    """Logits at the positions that have a target, (targets, vocabulary).

    With a large vocabulary, the output layer is much of the work and most of the memory.
    """
    return logits_and_router_loss(model, batch)[0]


def logits_and_router_loss(model: Any, batch: Batch) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`target_logits`, and the weighted balancing loss if the model's config asks for one."""
    run, shape, at_targets = _prepare_call(model, batch)
    head, selected = output_layer(model), []

    def select(_: nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor | None:
        if inputs[0].shape[:-1] != shape:
            return None
        selected.append(True)
        return at_targets(inputs[0])[None]

    # A hook, so that whatever the model does after its output layer still happens.
    with nullcontext() if head is None else head.register_forward_pre_hook(select):
        output = run()
    logits = getattr(output, "logits", output)
    logits = logits.squeeze(0) if selected else at_targets(logits)  # [0] would copy the gradient
    return logits, _router_loss(model, output)


def losses_and_router_loss(
    model: Any, batch: Batch, loss: OutputLoss
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Each target's loss, without the logits. For a model that `has_plain_output_layer`."""
    run, _, at_targets = _prepare_call(model, batch)
    head, hidden = output_layer(model), []

    def take(_: nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
        hidden.append(at_targets(inputs[0]))
        return inputs[0][:1, :1].detach()

    with head.register_forward_pre_hook(take):
        output = run()
    targets = present_targets(batch["targets"])
    if split := sequence_split_of(model):
        # Each rank takes as many targets, wherever they lie. The sum comes only after the join.
        own_hidden, own_targets = split.own_part(hidden[0], 0), split.own_part(targets, 0)
        own = replace(loss, is_summed=False)(own_hidden, head.weight, head.bias, own_targets)
        losses = split.join(own, len(targets), 0)
    else:
        losses = loss(hidden[0], head.weight, head.bias, targets)
    return losses, _router_loss(model, output)


def sequence_split_of(model: Any) -> Split | None:
    return vars(model).get("sequence_split")


def output_layer(model: Any) -> Any:
    return model.head if isinstance(model, Decoder) else model.get_output_embeddings()


def has_plain_output_layer(model: Any) -> bool:
    """Whether it is a linear layer, and nobody has attached anything that would miss the logits."""
    head = output_layer(model)
    return type(head) is nn.Linear and not any(
        "forward" in vars(module)
        or module._forward_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        for module in (model, _without_adapters(model), head)
    )


def numbers_of(model: Any) -> list[tuple[str, Any]]:
    """The settings in which a Hugging Face model may keep its logits' scale or cap."""
    owners = (_without_adapters(model), model.config, model.config.get_text_config())
    return [
        (name, value)
        for owner in owners
        for name, value in vars(owner).items()
        if type(value) in (int, float) and not name.endswith("_id")
    ]


def _without_adapters(model: Any) -> Any:
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


class _Call(NamedTuple):
    run: Callable[[], Any]
    """The forward pass."""
    shape: torch.Size
    """Of the tokens that reach its output layer."""
    at_targets: Callable[[torch.Tensor], torch.Tensor]
    """From a row for each of those tokens to a row for each target."""


def _prepare_call(model: Any, batch: Batch) -> _Call:
    if isinstance(model, Decoder):
        tokens, places = batch["input_ids"], target_places(batch["targets"])
        return _Call(partial(model, tokens), tokens.shape, partial(_at, places))
    if split := sequence_split_of(model):
        return _call_on_own_part(model, batch, split)
    if model.config.get_text_config()._attn_implementation == PADDING_FREE:
        inputs, places = without_padding(batch)
    else:
        batch = _as_the_model_needs(model, batch)
        inputs = {name: batch[name] for name in _INPUTS if name in batch}
        inputs |= {k.removeprefix(FOR_MODEL): v for k, v in batch.items() if FOR_MODEL in k}
        places = target_places(batch["targets"])
    run = partial(model, **inputs, use_cache=False)
    return _Call(run, inputs["input_ids"].shape, partial(_at, places))


def _call_on_own_part(model: Any, batch: Batch, split: Split) -> _Call:
    """The examples are joined into one row, so that no rank is left with a part of the padding."""
    inputs, places = without_padding(batch, is_long=True)
    length = inputs["input_ids"].shape[1]
    for name in ("input_ids", "position_ids"):
        inputs[name] = split.own_part(inputs[name])
    run = partial(model, **inputs, parts=Parts(split, length), use_cache=False)
    return _Call(run, inputs["input_ids"].shape, lambda own: _at(places, split.join(own, length)))


def _at(places: torch.Tensor, by_token: torch.Tensor) -> torch.Tensor:
    rows = by_token.flatten(0, 1)
    return rows if len(places) == len(rows) else rows.index_select(0, places)


def _router_loss(model: Any, output: Any) -> torch.Tensor | None:
    balance = getattr(output, "aux_loss", None)
    return router_loss_weight(model) * balance if torch.is_tensor(balance) else None


def router_loss_weight(model: Any) -> float:
    """By how much a mixture of experts multiplies its balancing loss, once that is turned on."""
    names = ("router_aux_loss_coef", "aux_loss_coef")
    owners = (model, model.config.get_text_config())
    return next((getattr(o, name) for o in owners for name in names if hasattr(o, name)), 0.0)


def balances_experts(config: Any) -> bool:
    return bool(getattr(config.get_text_config(), "output_router_logits", False))


def turn_off_dropout(model: nn.Module) -> bool:
    """In its layers, and in the rates that they pass to attention. Returns whether it had any."""
    had_any = False
    for module in model.modules():
        for name, rate in list(vars(module).items()):
            is_rate = name.endswith("dropout") or (name == "p" and isinstance(module, nn.Dropout))
            if is_rate and isinstance(rate, float) and rate:
                setattr(module, name, 0.0)
                had_any = True
    return had_any


def attention_span(config: Any) -> int | None:
    """How many tokens some layers see at most, if there is a limit."""
    return getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)


def _as_the_model_needs(model: Any, batch: Batch) -> Batch:
    """With what keeps packed examples apart, and padding out of the router's statistics."""
    config = model.config.get_text_config()
    if balances_experts(config):
        return _whole_examples(batch)
    if "position_ids" not in batch:
        needs_none = config._attn_implementation == PADDED and "attention_mask" not in batch
        return {**batch, "attention_mask": no_mask(batch["targets"])} if needs_none else batch
    if "attention_mask" in batch and batch["attention_mask"].ndim == 4:
        return {**batch, "attention_mask": additive_mask(batch["attention_mask"], model)}
    if _uses_flash(model):
        return _in_one_row(batch)
    # Without a mask, transformers makes each layer's from the positions, with that layer's window.
    if attention_span(config):
        return batch
    dtype = model.get_input_embeddings().weight.dtype
    return {**batch, "attention_mask": attention_mask(batch["position_ids"], dtype)}


def _uses_flash(model: Any) -> bool:
    return "flash" in model.config.get_text_config()._attn_implementation


def _in_one_row(batch: Batch) -> Batch:
    """Flash attention finds the examples' edges in the positions, but only in a single row."""
    return batch | {name: batch[name].reshape(1, -1) for name in ("input_ids", "position_ids")}


def _whole_examples(batch: Batch) -> Batch:
    """Each with its last token, which is no input otherwise, as the router's loss counts it."""
    targets, is_packed = batch["targets"], "position_ids" in batch
    in_order = torch.arange(targets.shape[1], device=targets.device).expand_as(targets)
    is_text = (targets >= 0).flip(1).cumsum(1).flip(1) > 0  # padding follows the last target
    starts = (batch.get("position_ids", in_order)[is_text] == 0).nonzero()[1:, 0].tolist()
    examples = [
        {
            "input_ids": torch.cat([tokens, wanted[-1:]]),
            "targets": nn.functional.pad(wanted, (0, 1), value=-100),
            "position_ids": torch.arange(len(tokens) + 1, device=tokens.device),
            "attention_mask": tokens.new_ones(len(tokens) + 1),
        }
        for tokens, wanted in zip(
            *(rows[is_text].tensor_split(starts) for rows in (batch["input_ids"], targets)),
            strict=True,
        )
    ]
    if is_packed:  # a mask for padding would hide the edges, so there must be no padding
        names = ("input_ids", "targets", "position_ids")
        return {name: torch.cat([each[name] for each in examples])[None] for name in names}
    return {
        name: pad_sequence([each[name] for each in examples], True, fill)
        for name, fill in (("input_ids", 0), ("targets", -100), ("attention_mask", 0))
    }


def attention_mask(position_ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """An additive mask under which a token sees only the earlier tokens of its own example."""
    example = (position_ids == 0).cumsum(-1)
    sees = (example[:, :, None] == example[:, None, :]).tril()
    return torch.zeros_like(sees, dtype=dtype).masked_fill_(~sees, torch.finfo(dtype).min)[:, None]


def additive_mask(sees: torch.Tensor, model: Any) -> torch.Tensor:
    """From a boolean mask to the kind that both sdpa and eager attention take."""
    if sees.is_floating_point():
        return sees
    dtype = model.get_input_embeddings().weight.dtype
    return torch.zeros_like(sees, dtype=dtype).masked_fill_(~sees, torch.finfo(dtype).min)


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
            mask, shape = None, hidden.shape
            if needs_mask and _uses_flash(model):
                hidden, positions = hidden.flatten(0, 1)[None], _in_one_row(batch)["position_ids"]
            elif needs_mask:
                mask = attention_mask(positions, hidden.dtype)
            return block(
                hidden,
                attention_mask=mask,
                position_ids=positions,
                position_embeddings=body.rotary_emb(hidden, positions),
            ).view(shape)

    return [
        (lambda _, batch: embed(batch["input_ids"]), [embed]),
        *((partial(run, block), [block]) for block in blocks),
        (
            lambda hidden, batch: head(norm(_at(target_places(batch["targets"]), hidden))),
            [norm, head],
        ),
    ]


def split_of_linear_layers(model: Any) -> dict[str, str]:
    """For tensor parallelism: a Hugging Face model's own plan, or the decoder's."""
    if isinstance(model, Decoder):
        widening = ("attention.query", "attention.key", "attention.value", "gate", "up")
        return {
            **{f"blocks.*.{name}": "colwise" for name in widening},
            **{f"blocks.*.{name}": "rowwise" for name in ("attention.out", "down")},
        }
    base = _without_adapters(model)
    prefix = next(path for path, module in model.named_modules() if module is base.base_model)
    plan = base.config.base_model_tp_plan
    return {f"{prefix}.{path}": TENSOR_STYLES[style] for path, style in plan.items()}
