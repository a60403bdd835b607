"""A cross-entropy's denominator is what torch has divided it by."""

import pytest
import torch
from torch.nn import functional as F

from trainer.losses.denominators import denominator_of


@pytest.mark.quick
@pytest.mark.oldest
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
@pytest.mark.parametrize("weight", [None, torch.tensor([1.0, 2.0, 5.0])])
def test_with_either_type_of_labels(dtype, weight):
    logits, labels = torch.randn(3, 3, requires_grad=True), torch.tensor([2, 2, 0], dtype=dtype)
    mean = F.cross_entropy(logits, labels, weight)
    total = F.cross_entropy(logits, labels, weight, reduction="sum")
    assert denominator_of(mean).item() == pytest.approx((total / mean).item())
