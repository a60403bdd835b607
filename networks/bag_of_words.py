"""A text classifier that needs no download: a bag of hashed words and word pairs."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.nn import functional as F


class BagOfWords(nn.Module):
    MAX_WIDTH = 32

    def __init__(self, classes: int, buckets: int) -> None:
        super().__init__()
        self.scores = nn.Parameter(torch.zeros(buckets, min(classes, self.MAX_WIDTH)))
        self.importance = nn.Parameter(torch.ones(buckets), requires_grad=False)
        # With many classes, a score for each in every bucket would be too large.
        self.head = (
            nn.Identity() if classes <= self.MAX_WIDTH else nn.Linear(self.MAX_WIDTH, classes)
        )

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        """Hashes of words, (batch, length) -> logits, (batch, classes)"""
        terms, counts = self._terms(input_ids, attention_mask)
        weights = F.normalize(self.importance[terms] * counts, dim=1).to(self.scores.dtype)
        return self.head(
            F.embedding_bag(terms, self.scores, mode="sum", per_sample_weights=weights)
        )

    def weigh_terms(self, batches: Iterable[dict[str, torch.Tensor]]) -> None:
        """Weigh a term by how much its frequency differs between classes, as in naive Bayes."""
        seen = torch.ones_like(self.scores)
        for batch in batches:
            terms, counts = self._terms(batch["input_ids"], batch["attention_mask"])
            if batch["label"].dim() == 2:  # several labels: a text counts for each
                texts, labels = batch["label"].nonzero().T
                terms, counts = terms[texts], counts[texts]
            else:
                labels = batch["label"]
            classes = (labels % seen.shape[1])[:, None].expand_as(terms)
            seen.index_put_((terms, classes), counts.float(), accumulate=True)
        self.importance.copy_((seen / seen.sum(0)).log().std(1))

    def _terms(self, words: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each word's and pair's bucket, and whether it counts: a term does once in a text."""
        pairs = words[:, :-1] * 1_000_003 + words[:, 1:]
        is_real = torch.cat([mask, mask[:, 1:]], 1).bool()
        terms = (
            (torch.cat([words, pairs], 1) % len(self.scores))
            .masked_fill(~is_real, -1)
            .sort()
            .values
        )
        return terms.clamp(min=0), terms != F.pad(terms, (1, -1), value=-1)
