"""Programs whose result is wrong if the trainer fails to wait for a GPU. On a CPU they only run."""

import pytest
import torch
from torch import nn

import trainer
from harness import GPUS, difference, series
from toy import fit

WIDTH = 2048 if GPUS else 16


def keep_the_device_busy():
    if GPUS:
        torch.cuda._sleep(200_000_000)


class SlowSGD(torch.optim.SGD):
    elementwise = True

    def step(self, closure=None):
        keep_the_device_busy()
        return super().step(closure)


class RunsAhead(trainer.Trainer):
    def build_model(self):
        blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(4)]
        return nn.Sequential(*blocks)

    def build_dataset(self, split):
        return list(torch.randn(64, WIDTH, generator=torch.Generator().manual_seed(0)))

    def build_optimizer(self, model):
        return SlowSGD(model.parameters(), lr=WIDTH / 100)

    def training_step(self, model, batch):
        return nn.functional.mse_loss(model(batch), batch.tanh())

    def eval_loop(self, model, batches):
        def marked():
            for batch in batches:
                yield {"step": torch.full_like(model(batch), self.step)}
            keep_the_device_busy()

        gathered = self.gather(marked(), on_cpu=False)["step"]
        return {"stale": (gathered != self.step).sum().item()}


@pytest.mark.slow
@pytest.mark.gpu
def test_zero3_gathers_updated_weights_and_gather_returns_finished_copies():
    for backend in ("ddp", "zero3"):
        fit(backend, 2, backend, RunsAhead, global_batch_size=16, eval_every=2).ok()
        assert series(backend, "eval/stale") == [0, 0]
    assert difference("ddp", "zero3") < 1e-5
