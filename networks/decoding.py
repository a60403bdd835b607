"""Sample from a Hugging Face causal model, with a cache of keys and values in fixed tensors.

Equal prompts are computed once, and rows that have ended are dropped. Between two such changes,
`Decoding.step` works in place on tensors of fixed shapes and reads nothing from the device, so a
CUDA graph can capture it.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache

from .causal_lm import additive_mask
from .lean import for_few_rows

Choice = Callable[[Tensor, Tensor], Tensor]
"""From logits, (rows, vocabulary), and uniform random numbers, (rows, 1), to tokens, (rows, 1)."""

_LEAST_GROWTH = 32
_STEPS_BETWEEN_READS = 8
"""On a device that runs ahead of the host. A CPU's results can be read at no cost."""


def draw(logits: Tensor, uniforms: Tensor) -> Tensor:
    """Sample by the inverse of each row's distribution. Sums of integers have no rounding."""
    totals = (logits.float().softmax(-1) * 2**50).long().cumsum(-1)
    return torch.searchsorted(totals, (uniforms * totals[:, -1:]).long(), right=True)


def continue_prompts(
    model: Any,
    prompts: Sequence[Sequence[int]],
    uniforms: Tensor,
    stop_tokens: list[int],
    choose: Choice,
) -> list[list[int]]:
    """As many tokens for each prompt as `uniforms` has columns, or up to and with a stop token."""
    decoding = Decoding(model, prompts, uniforms, stop_tokens, choose)
    with for_few_rows(model) if uniforms.is_cpu else nullcontext():
        _decode(decoding, limit=uniforms.shape[1])
    return [up_to_stop(row, stop_tokens) for row in decoding.tokens.tolist()]


def _decode(decoding: "Decoding", limit: int) -> None:
    steps_between_reads = 1 if decoding.tokens.is_cpu else _STEPS_BETWEEN_READS
    for count in range(1, limit):
        if count % steps_between_reads == 0:
            ended, rows = int(decoding.has_ended.sum()), len(decoding.rows)
            if ended == rows:
                break
            # Dropping copies the cache, so it waits until that pays.
            if ended >= rows / 8:
                decoding.keep_rows((~decoding.has_ended).nonzero()[:, 0])
        if decoding.room < count:
            decoding.add_room(min(max(_LEAST_GROWTH, count // 4), limit - count))
        decoding.step()


def up_to_stop(tokens: list[int], stop_tokens: list[int]) -> list[int]:
    ends = (place + 1 for place, token in enumerate(tokens) if token in stop_tokens)
    return tokens[: next(ends, None)]


class Decoding:
    """Making it runs the prompts, and chooses each row's first token."""

    def __init__(
        self,
        model: Any,
        prompts: Sequence[Sequence[int]],
        uniforms: Tensor,
        stop_tokens: list[int],
        choose: Choice,
    ) -> None:
        self._model, self._uniforms, self._choose = model, uniforms, choose
        device = uniforms.device
        self._stops = torch.tensor(stop_tokens, dtype=torch.long, device=device)
        self._cache = _SlotCache()
        arguments = inspect.signature(type(model.get_decoder()).forward).parameters
        self._cache_argument = "cache" if "cache" in arguments else "past_key_values"
        """Its name depends on the version of transformers."""
        numbers = {prompt: n for n, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        prompt_of_row = torch.tensor([numbers[tuple(each)] for each in prompts], device=device)
        logits, is_text = self._run_prompts(list(numbers), device)

        self._cache.change(lambda held: held.index_select(0, prompt_of_row))
        self._cache.slot = torch.tensor([is_text.shape[1]], device=device)
        self._mask = additive_mask(is_text[prompt_of_row, None, None], model)
        self._position = is_text.sum(1, keepdim=True)[prompt_of_row]
        self._count = torch.zeros(1, dtype=torch.long, device=device)
        self._latest = torch.zeros_like(self._position)
        self.room = 0
        """For so many new tokens in the cache."""
        self.rows = torch.arange(len(prompts), device=device)
        """Those that are still being computed."""
        self.has_ended = torch.zeros_like(self.rows, dtype=torch.bool)
        self.tokens = torch.zeros_like(uniforms, dtype=torch.long)
        self._append(logits[prompt_of_row])

    def step(self) -> None:
        """Add a token to each row."""
        self._mask.index_fill_(3, self._cache.slot, 0)
        self._append(self._last_logits(self._latest, self._position, self._mask))
        self._cache.slot += 1
        self._position += 1

    def keep_rows(self, kept: Tensor) -> None:
        self._cache.change(lambda held: held.index_select(0, kept))
        self._mask, self._position = self._mask[kept], self._position[kept]
        self._latest, self.has_ended = self._latest[kept], self.has_ended[kept]
        self.rows = self.rows[kept]

    def add_room(self, tokens: int) -> None:
        self._cache.change(lambda held: F.pad(held, (0, 0, 0, tokens)))
        self._mask = F.pad(self._mask, (0, tokens), value=torch.finfo(self._mask.dtype).min)
        self.room += tokens

    def _run_prompts(
        self, prompts: list[tuple[int, ...]], device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """They are padded on the left. Returns the next logits, and which places hold text."""
        tokens = pad_sequence(list(map(torch.tensor, prompts)), True, -1, "left").to(device)
        is_text, itself = tokens >= 0, torch.eye(tokens.shape[1], dtype=torch.bool, device=device)
        # Padding sees itself, as attention to nothing gives NaN.
        sees = (is_text[:, None] | itself).tril()[:, None]
        positions = (is_text.cumsum(1) - 1).clamp(min=0)
        mask = additive_mask(sees, self._model)
        return self._last_logits(tokens.clamp(min=0), positions, mask), is_text

    def _last_logits(self, tokens: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        return self._model(
            input_ids=tokens,
            position_ids=positions,
            attention_mask=mask,
            use_cache=True,
            logits_to_keep=1,
            **{self._cache_argument: self._cache},
        ).logits[:, -1]

    def _append(self, logits: Tensor) -> None:
        self._latest.copy_(self._choose(logits, self._uniforms[self.rows, self._count, None]))
        self.tokens[self.rows, self._count] = self._latest[:, 0]
        self.has_ended |= (self._latest == self._stops).any(1)
        self._count += 1


class _SlotCache(Cache):
    """Each layer's keys and values, (rows, heads, slots, width). The mask hides the empty slots."""

    def __init__(self) -> None:
        super().__init__(layers=[])
        self._held: dict[int, list[Tensor]] = {}
        self.slot = torch.zeros(1, dtype=torch.long)
        """Where the next token goes."""

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        new = [keys.to(values.dtype), values]  # Under autocast, rotary angles make keys fp32.
        if layer_idx not in self._held:
            self._held[layer_idx] = new
            return new
        pairs = zip(self._held[layer_idx], new, strict=True)
        return [held.index_copy_(2, self.slot, each) for held, each in pairs]

    def change(self, function: Callable[[Tensor], Tensor]) -> None:
        """A layer at a time, so that the cache is never held twice."""
        for layer, pair in self._held.items():
            self._held[layer] = list(map(function, pair))
