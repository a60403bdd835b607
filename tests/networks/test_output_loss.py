"""The chunked loss equals torch's own on whole logits, in a fraction of their memory."""

import itertools
import weakref

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from networks import output_loss
from networks.output_loss import LogitTransform, OutputLoss

TRANSFORMS = [LogitTransform(), LogitTransform(0.25), LogitTransform(3.0, 5.0)]


def whole_losses(hidden, weight, bias, targets, transform):
    logits = F.linear(hidden, weight, bias).float() * transform.scale
    logits = transform.cap * torch.tanh(logits / transform.cap) if transform.cap else logits
    return F.cross_entropy(logits, targets, reduction="none")


def layer_inputs(tokens, width, vocabulary):
    torch.manual_seed(0)
    shapes = [(tokens, width), (vocabulary, width), (vocabulary,)]
    floats = [torch.randn(shape, requires_grad=True) for shape in shapes]
    return [*floats, torch.randint(vocabulary, (tokens,))]


@pytest.mark.quick
@pytest.mark.oldest
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_losses_and_gradients_equal_torchs(transform, dtype, monkeypatch):
    monkeypatch.setattr(output_loss, "_LEAST_LOGITS", 1)
    uses = [lambda x: x.sum() / 7, torch.mean, lambda x: x @ torch.linspace(0, 2, len(x))]
    for tokens, use, is_summed in itertools.product((1, 2, 19), uses, (True, False)):
        inputs = layer_inputs(tokens, 5, 11)
        with torch.autocast("cpu", dtype, enabled=bool(dtype)):
            found = OutputLoss(transform, is_summed)(*inputs)
            expected = whole_losses(*inputs, transform)
        torch.testing.assert_close(found, expected)
        tolerance = {"atol": 8 * torch.finfo(dtype).eps, "rtol": 0.03} if dtype else {}
        gradients = (torch.autograd.grad(use(each), inputs[:3]) for each in (found, expected))
        torch.testing.assert_close(*gradients, **tolerance)


@pytest.mark.quick
def test_a_frozen_layer_no_targets_and_a_second_backward_pass(monkeypatch):
    monkeypatch.setattr(output_loss, "_LEAST_LOGITS", 1)
    hidden, weight, _, targets = layer_inputs(6, 5, 11)
    loss = OutputLoss()(hidden, weight.detach(), None, targets).sum() * 3
    expected = 3 * whole_losses(hidden, weight, None, targets, LogitTransform()).sum()
    for _ in range(2):
        gradients = (torch.autograd.grad(x, hidden, retain_graph=True) for x in (loss, expected))
        torch.testing.assert_close(*gradients)
    OutputLoss()(hidden[:0], weight, None, targets[:0]).sum().backward()
    assert not weight.grad.any()


class PeakBytes(TorchDispatchMode):
    def __init__(self, known):
        super().__init__()
        self.known = {tensor.untyped_storage().data_ptr() for tensor in known}
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        storages = (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x))
        self.live.update(each for each in storages if each.data_ptr() not in self.known)
        self.peak = max(self.peak, sum(each.nbytes() for each in self.live))
        return result


@pytest.mark.parametrize("transform", [TRANSFORMS[0], TRANSFORMS[2]])
@pytest.mark.parametrize("use", ["sum", pytest.param("mean", marks=pytest.mark.slow), "evaluation"])
def test_it_holds_at_most_half_a_copy_of_the_logits(transform, use):
    inputs = layer_inputs(1024, 16, 49_152)
    with PeakBytes(inputs) as memory, torch.set_grad_enabled(use != "evaluation"):
        losses = OutputLoss(transform)(*inputs)
        if use != "evaluation":
            getattr(losses, use)().backward()
    assert 0.1 < memory.peak / (1024 * 49_152 * 4) <= 0.5


@pytest.mark.quick
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("least_logits", [1, 2**22])
def test_the_z_loss_at_a_temperature_equals_its_formula(transform, least_logits, monkeypatch):
    monkeypatch.setattr(output_loss, "_LEAST_LOGITS", least_logits)
    inputs = layer_inputs(19, 5, 11)
    logits = F.linear(*inputs[:3]) * transform.scale
    logits = (transform.cap * torch.tanh(logits / transform.cap) if transform.cap else logits) / 2
    expected = F.cross_entropy(logits, inputs[3], reduction="none")
    expected = expected + 0.1 * logits.logsumexp(-1) ** 2
    found = OutputLoss(transform.at(2), z_loss=0.1)(*inputs)
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(each.sum(), inputs[:3]) for each in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
