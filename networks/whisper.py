"""Greedy decoding for Whisper that calls the model equally often on every rank."""

from collections.abc import Callable
from typing import Any

import torch


def transcribe(
    model: Any,
    encoded: Any,
    prompt: list[int],
    settings: Any,
    limit: int,
    on_any_rank: Callable[[bool], bool],
) -> list[list[int]]:
    """Up to `limit` tokens for each clip, ending with the end token unless they ran out.

    Whisper's `generate` repeats and splits clips as it sees fit, which would hang sharded ranks.
    """
    hidden, end = encoded.last_hidden_state, settings.eos_token_id
    tokens = torch.tensor([prompt] * len(hidden), device=hidden.device)
    is_open, cache = tokens.new_ones(len(tokens), dtype=torch.bool), dict[str, Any]()
    chosen: list[torch.Tensor] = []
    while len(chosen) < limit and on_any_rank(bool(is_open.any())):
        output = model(encoder_outputs=encoded, decoder_input_ids=tokens, use_cache=True, **cache)
        name = "cache" if "cache" in output else "past_key_values"  # by transformers' version
        logits, cache = output.logits[:, -1].float(), {name: output[name]}
        never = list(settings.suppress_tokens or ())
        never += [] if chosen else settings.begin_suppress_tokens or []
        logits[:, [token for token in never if token < logits.shape[1]]] = -torch.inf
        tokens = torch.where(is_open, logits.argmax(-1), end)[:, None]
        is_open &= tokens[:, 0] != end
        chosen.append(tokens)
    rows = torch.cat(chosen, 1).tolist()
    return [row[: row.index(end) + 1] if end in row else row for row in rows]
