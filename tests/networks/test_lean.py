"""The lean forms equal torch's and peft's own, in value and in gradient."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from networks.lean import make_lora_lean, token_cross_entropy


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cross_entropy_equals_torchs(dtype):
    torch.manual_seed(0)
    logits = (9 * torch.randn(7, 11)).to(dtype).requires_grad_()
    targets, weights = torch.randint(11, (7,)), torch.rand(7)
    found = token_cross_entropy(logits, targets)
    expected = F.cross_entropy(logits.float(), targets, reduction="none")
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(losses @ weights, logits) for losses in (found, expected))
    )


@pytest.mark.quick
def test_a_second_backward_pass_is_an_error_and_not_a_wrong_gradient():
    loss = token_cross_entropy(torch.randn(2, 3, requires_grad=True), torch.tensor([0, 2])).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_adapters_equal_pefts():
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    described = LoraConfig(
        r=2, lora_alpha=6, lora_dropout=0.3, target_modules=["0", "1"], init_lora_weights=False
    )
    theirs = get_peft_model(nn.Sequential(nn.Linear(5, 6), nn.Linear(6, 4, bias=False)), described)
    ours, inputs = copy.deepcopy(theirs), torch.randn(3, 7, 5)
    make_lora_lean(ours)

    def run(model):
        torch.manual_seed(1)
        outputs = model(inputs)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(outputs.square().sum(), trained)
        with model.disable_adapter():
            return outputs, gradients, model(inputs)

    assert "forward" in vars(ours.get_base_model()[0])
    torch.testing.assert_close(run(ours), run(theirs))
