"""Optimizers by import path, Muon beside torch's own, and the Sophia example beside its paper."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainer
from examples.sophia import Digits
from harness import difference, on_ranks, series
from toy import Net, collate, fit, make_samples, mean_loss, plain_loop
from trainer import TrainConfig, TrainerError
from trainer.optim.muon import hidden_matrices
from trainer.optim.optimizers import optimizer_from_flags

IN_ORDER = dict(sampler="sequential", max_epochs=2)


class SignDescent(torch.optim.Optimizer):
    def __init__(self, params, lr, size):
        super().__init__(params, {"lr": lr, "size": size})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                weight -= group["lr"] * (weight.grad / group["size"]).tanh()


def test_any_class_by_its_import_path():
    own = dict(optimizer=f"{__name__}.SignDescent", optimizer_args={"size": 2})
    fit("cpu", 1, "run", **own, **IN_ORDER).ok()
    expected, _ = plain_loop(make_optimizer=partial(SignDescent, lr=0.1, size=2))
    assert difference("run", expected) < 1e-5
    for path, words in (("nowhere.Adam", "No module"), ("torch.nn:Linear", "no subclass")):
        with pytest.raises(TrainerError, match=words):
            optimizer_from_flags(Net(), TrainConfig(optimizer=path))


@pytest.mark.quick
def test_muon_leaves_out_embeddings_and_the_output_layer_unless_it_is_torchs():
    model = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 4, False), nn.Linear(4, 2, False))
    assert hidden_matrices(model) == {model[1].weight}
    kinds = [
        type(optimizer_from_flags(model, TrainConfig(optimizer=n))) for n in ("muon", "muon_adamw")
    ]
    assert kinds[0] is torch.optim.Muon and kinds[1].__name__ == "MuonWithAdamW"


def torchs_muon_and_adamw():
    torch.manual_seed(0)
    model, samples = Net(), make_samples(26)
    outer = ("embed.weight",)
    hidden = [p for name, p in model.named_parameters() if p.ndim == 2 and name not in outer]
    flat = [p for p in model.parameters() if p.ndim < 2]
    rest = [{"params": [model.embed.weight]}, {"params": flat, "weight_decay": 0}]
    optimizers = [
        torch.optim.Muon(hidden, 0.01, 0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, 0.01, weight_decay=0.1),
    ]
    with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
        for start in range(0, 26, 8):
            model.zero_grad()
            mean_loss(model, collate(samples[start : start + 8])).backward()
            for optimizer in optimizers:
                optimizer.step()
    return model.state_dict()


@pytest.mark.gpu
def test_muon_equals_torchs_in_fp32_in_a_run_across_backends():
    settings = dict(optimizer="muon", learning_rate=0.01, weight_decay=0.1, sampler="sequential")
    for step, (backend, ranks) in enumerate([("fsdp", 2), ("zero3", 2), ("cpu", 1)], 1):
        fit(backend, ranks, "run", stop_at_step=step, **settings).ok()
    fit("fsdp", 2, "run", **settings).ok()
    assert difference("run", torchs_muon_and_adamw()) < 1e-5


def drawn(shares, images):
    """A draw that each image brings with it, so that a whole batch can repeat it."""
    return (shares.cumsum(1) < (images.sum(1, keepdim=True) * 0.37 % 1)).sum(1).clamp(max=9)


class OnFSDP(trainer.FSDPTrainer, Digits):
    def draw_labels(self, shares, batch):
        return drawn(shares, batch[0])


class OnZeRO(trainer.DeepSpeedTrainer, Digits):
    draw_labels = OnFSDP.draw_labels


def fit_sophia(task, **settings):
    task(task.config_class(output_dir="run", **settings)).fit()


def the_papers_algorithm_3(steps, every, size=400, rate=2e-3, decay=0.1, gamma=0.05):
    torch.manual_seed(0)
    model, samples = Digits.build_model(None), Digits.build_dataset(None, "train")
    thetas, losses = list(model.parameters()), []
    m, h = ([torch.zeros_like(theta) for theta in thetas] for _ in range(2))
    for t in range(1, steps + 1):
        x, y = torch.utils.data.default_collate(samples[(t - 1) % 4 * size :][:size])
        losses.append(F.cross_entropy(model(x), y))
        g = torch.autograd.grad(losses[-1], thetas)
        m = [0.96 * old + 0.04 * new for old, new in zip(m, g, strict=True)]
        if t % every == 1:
            labels = drawn(model(x).softmax(-1), x)
            g_hat = torch.autograd.grad(F.cross_entropy(model(x), labels), thetas)
            h = [0.99 * old + 0.01 * len(x) * new * new for old, new in zip(h, g_hat, strict=True)]
        for theta, mean, curvature in zip(thetas, m, h, strict=True):
            theta.data -= rate * decay * theta.data
            theta.data -= rate * (mean / (gamma * curvature).clamp(min=1e-12)).clamp(-1, 1)
    return model.state_dict(), [loss.item() for loss in losses]


def test_sophia_follows_its_paper_across_backends():
    settings = dict(sampler="sequential", global_batch_size=400, micro_batch_size=100, gamma=50.0)
    settings |= dict(max_steps=6, hessian_every=3, log_every=1)  # step 4 is a short batch
    on_ranks(2, fit_sophia, OnFSDP, stop_at_step=2, **settings).ok()
    on_ranks(2, fit_sophia, OnZeRO, **settings).ok()
    expected, losses = the_papers_algorithm_3(6, every=3, gamma=50.0)
    assert difference("run", expected) < 1e-5
    assert series("run", "train/loss") == pytest.approx(losses, abs=1e-5)
