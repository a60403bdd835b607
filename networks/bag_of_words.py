"""A text classifier that needs no download: a bag of hashed words and word pairs."""

import torch
from torch import nn
from torch.nn import functional as F


class BagOfWords(nn.Module):
    MAX_WIDTH = 32

    def __init__(self, classes: int, buckets: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.scores = nn.Parameter(torch.zeros(buckets, min(classes, self.MAX_WIDTH)))
        # With many classes, a score for each in every bucket would be too large.
        self.head = (
            nn.Identity() if classes <= self.MAX_WIDTH else nn.Linear(self.MAX_WIDTH, classes)
        )

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        """Hashes of words, (batch, length) -> logits, (batch, classes)"""
        pairs = input_ids[:, :-1] * 1_000_003 + input_ids[:, 1:]
        is_real = torch.cat([attention_mask, attention_mask[:, 1:]], 1).bool()
        terms = (torch.cat([input_ids, pairs], 1) % len(self.scores)).masked_fill(~is_real, -1)
        # A term counts once, however often it comes.
        terms = terms.sort(descending=True).values
        counts = ((terms >= 0) & (terms != F.pad(terms, (1, -1), value=-1))).to(self.scores.dtype)
        weights = self.dropout(F.normalize(counts, dim=1))
        bag = F.embedding_bag(
            terms.clamp(min=0), self.scores, mode="sum", per_sample_weights=weights
        )
        return self.head(bag)
