"""Audits run in a launch's first steps and before a save, and find what the step does not watch."""

import pytest
import torch

from harness import difference, saved_steps, weights
from toy import Toy, build, fit
from trainer.model.checksums import checksum

SETTINGS = dict(sampler="sequential", micro_batch_size=2, save_every=0, eval_every=0, max_steps=16)


class WritesLate(Toy):
    def training_step(self, model, batch):
        if self.step >= 13:
            model.embed.weight.data.add_(batch["id"].sum() / 100)
        return super().training_step(model, batch)


@pytest.mark.parametrize(("backend", "ranks"), [("cpu", 1), ("ddp", 2), ("fsdp", 2)])
def test_a_write_that_begins_between_audits_is_refused_before_any_save(backend, ranks):
    """The last batch, which is the audited one, is too short to be split."""
    outcome = fit(backend, ranks, "run", WritesLate, **SETTINGS)
    outcome.refused("The forward pass writes to embed.weight")
    assert saved_steps("run") == []


class WritesAfterTheLastBlock(Toy):
    def training_step(self, model, batch):
        loss = super().training_step(model, batch)
        model.blocks[-1].linear.bias.data.mul_(0.5)
        return loss


def test_a_write_to_a_block_that_is_still_gathered_is_refused():
    outcome = fit("fsdp", 2, "run", WritesAfterTheLastBlock, **SETTINGS)
    outcome.refused("The forward pass writes to blocks.1.linear.bias")


class Decays(Toy):
    def training_step(self, model, batch):
        model.frozen.weight.data.mul_(0.95)
        return super().training_step(model, batch)


def test_a_write_that_an_audit_has_found_is_merged_in_every_later_step():
    unsplit = SETTINGS | {"micro_batch_size": 8}
    build("cpu", Decays, output_dir="whole", **unsplit).fit()
    build("cpu", Decays, output_dir="run", **unsplit, stop_at_step=2).fit()
    fit("ddp", 2, "run", Decays, **SETTINGS).ok()
    assert difference("run", "whole") < 1e-5


class DecaysALargeWeight(Toy):
    def build_model(self):
        model = super().build_model()
        model.large = torch.nn.Parameter(torch.ones(1100, 1000))
        model.not_a_number = torch.nn.Parameter(torch.tensor([torch.nan]), requires_grad=False)
        return model

    def training_step(self, model, batch):
        if self.step >= 2:
            model.large.data.mul_(0.5)
        return super().training_step(model, batch)


def test_the_first_write_to_a_large_weight_is_merged_too():
    build("cpu", DecaysALargeWeight, output_dir="run", **SETTINGS | {"max_steps": 3}).fit()
    assert weights("run")["large"].unique().tolist() == [0.25]


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_a_checksum_notices_writes_that_keep_the_norm(dtype):
    weight = torch.randn(6, 4, generator=torch.Generator().manual_seed(0)).to(dtype)
    nudged = weight.clone()
    nudged.view(torch.uint8)[2, 0] ^= 1
    assert torch.equal(checksum(weight), checksum(weight.clone()))
    for written in (-weight, weight.flip(0), weight.flip(1), nudged):
        assert not torch.equal(checksum(weight), checksum(written))
