import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from trainer.model.blocks import checkpoint_activations


def test_recomputation_sees_tensors_passed_by_keyword(monkeypatch):
    """torch replays dropout only on the devices of the tensors that it is shown."""
    shown = []

    def device_type(*args):
        shown.extend(tree_leaves(args))
        return "cpu"

    monkeypatch.setattr("torch.utils.checkpoint._infer_device_type", device_type)
    layer, x = nn.Linear(3, 1), torch.ones(2, 3)
    checkpoint_activations(layer, [layer], share=1)
    layer(input=x).sum().backward()
    assert any(leaf is x for leaf in shown)
    assert layer.weight.grad.tolist() == [[2, 2, 2]]


@pytest.mark.parametrize(("share", "recomputed"), [(1, 25), (0.28, 7), (0.5, 13), (0.001, 1)])
def test_a_share_of_the_blocks_is_recomputed_from_the_first_on(share, recomputed):
    model, calls = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2)) for _ in range(25))), []
    for number, block in enumerate(model):
        block[0].register_forward_pre_hook(lambda *_, number=number: calls.append(number))
    checkpoint_activations(model, list(model), share)
    model(torch.ones(1, 2)).sum().backward()
    assert calls == [*range(25), *reversed(range(recomputed))]
