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
    checkpoint_activations(layer, [layer])
    layer(input=x).sum().backward()
    assert any(leaf is x for leaf in shown)
    assert layer.weight.grad.tolist() == [[2, 2, 2]]
