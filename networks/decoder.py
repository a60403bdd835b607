"""A compact decoder: rotary positions, RMSNorm, SDPA, a gated MLP and tied embeddings."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from .sequence_parts import Parts, Split


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.head_width, self.dropout = width // heads, dropout
        # Three layers and not one, so that tensor parallelism can split each by heads.
        self.query, self.key, self.value, self.out = (
            nn.Linear(width, width, bias=False) for _ in range(4)
        )

    def forward(
        self, hidden: torch.Tensor, turns: torch.Tensor, parts: Parts | None = None
    ) -> torch.Tensor:
        query, key, value = (
            layer(hidden).unflatten(-1, (-1, self.head_width))
            for layer in (self.query, self.key, self.value)
        )
        heads = [
            each.transpose(1, 2) for each in (_rotate(query, turns), _rotate(key, turns), value)
        ]
        dropout = self.dropout if self.training else 0.0
        attention = partial(F.scaled_dot_product_attention, dropout_p=dropout, is_causal=True)
        mixed = attention(*heads) if parts is None else parts.attend(attention, *heads)
        return self.out(mixed.transpose(1, 2).flatten(2))


def _rotate(heads: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    """Turn each pair of features by its position's angle, as one complex product."""
    pairs = heads.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # which has no kernels for complex numbers
        (x, y), (cos, sin) = pairs.unbind(-1), turns.unbind(-1)
        turned = torch.stack([x * cos - y * sin, x * sin + y * cos], -1)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turns))
    return turned.flatten(-2).type_as(heads)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        inner = 16 * round(width * 2.875 / 16)
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.attention = Attention(width, heads, dropout)
        self.gate, self.up = (
            nn.Linear(width, inner, bias=False),
            nn.Linear(width, inner, bias=False),
        )
        self.down = nn.Linear(inner, width, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, hidden: torch.Tensor, turns: torch.Tensor, parts: Parts | None = None
    ) -> torch.Tensor:
        hidden = hidden + self.dropout(self.attention(self.attention_norm(hidden), turns, parts))
        normed = self.mlp_norm(hidden)
        return hidden + self.dropout(self.down(F.silu(self.gate(normed)) * self.up(normed)))


class Decoder(nn.Module):
    turns: torch.Tensor
    sequence_split: Split | None = None

    def __init__(
        self,
        vocabulary: int,
        context: int,
        width: int = 128,
        layers: int = 4,
        heads: int = 4,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.context = context
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.RMSNorm(width, 1e-5)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=width**-0.5)

        speeds = 10_000 ** -torch.arange(0, 1, 2 * heads / width)
        angles = torch.arange(context)[:, None, None] * speeds
        self.register_buffer(
            "turns", torch.stack([angles.cos(), angles.sin()], -1), persistent=False
        )

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        """(batch, length) -> logits, (batch, length, vocabulary)"""
        length = input_ids.shape[1]
        turns, parts = self.turns[:length], None
        if split := self.sequence_split:
            input_ids, turns = split.own_part(input_ids), split.own_part(turns, dim=0)
            parts = Parts(split, length)
        hidden = self.embed(input_ids)
        for block in self.blocks:
            hidden = block(hidden, turns, parts)
        hidden = self.norm(hidden)
        return self.head(split.join(hidden, length) if split else hidden)

    def generate(
        self,
        prompts: list[list[int]],
        count: int,
        temperature: float,
        generators: Sequence[torch.Generator] = (),
    ) -> list[list[int]]:
        """`count` more tokens for each prompt. It never stops early, so ranks stay in step.

        With a generator for each prompt, no answer depends on the other prompts.
        """
        texts = [list(prompt) for prompt in prompts]
        for _ in range(count):
            recent = [torch.tensor(text[-self.context :]) for text in texts]
            padded = nn.utils.rnn.pad_sequence(recent, batch_first=True).to(self.turns.device)
            logits = self(padded)[range(len(texts)), [len(row) - 1 for row in recent]].float()
            if temperature > 0 and generators:
                chosen = sample_by_row(logits / temperature, generators)
            elif temperature > 0:
                chosen = torch.multinomial((logits / temperature).softmax(-1), 1)[:, 0]
            else:
                chosen = logits.argmax(-1)
            for text, token in zip(texts, chosen.tolist(), strict=True):
                text.append(token)
        return [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]


def sample_by_row(logits: torch.Tensor, generators: Sequence[torch.Generator]) -> torch.Tensor:
    """One token for each row, drawn from that row's own generator."""
    rows = zip(logits.softmax(-1), generators, strict=True)
    return torch.cat([torch.multinomial(row, 1, generator=generator) for row, generator in rows])
