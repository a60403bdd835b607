"""A callback's reads, writes and freezing act as in one process, however the model is split."""

import warnings
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from torch import nn

import trainer
from harness import Job, weights, with_marks
from programs.compare import Network, Program
from toy import call
from trainer.engines.on_demand import GatherOnDemand

HALF = dict(precision="bf16", half_weights=True)
LAYOUTS = {
    "fsdp": ("fsdp", {}),
    "fsdp tensor": ("fsdp", dict(tensor_parallel=2)),
    "fsdp offload": ("fsdp-offload", {}),
    "zero3": ("zero3", {}),
    "zero2 offload": ("zero2-offload", {}),
    "zero3 offload": ("zero3-offload", {}),
    "zero0 pipeline": ("zero0", dict(pipeline_parallel=2)),
    "zero1 pipeline": ("zero1", dict(pipeline_parallel=2)),
    **{f"{backend} half": (backend, HALF) for backend in ("ddp", "fsdp", "zero2", "zero3")},
}


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 4), nn.Linear(4, 5)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def freezes(run, model):
    model.blocks[0].requires_grad_(run.step % 2 == 0)
    model.last.requires_grad_(run.step != 2)


def unfreezes(run, model):
    model.blocks[1].requires_grad_(True)


@torch.no_grad()
def writes(run, model):
    row = model.blocks[0].up.weight[1]  # it must stay a view while the others are gathered
    for parameter in model.parameters():
        parameter.data.clamp_(-0.3, 0.3)
    row.copy_(model.last.weight[0])
    model.first.bias.data = model.first.bias.data.flip(0)


@torch.no_grad()
def writes_in_whole_weights(run, model):
    with run.whole_weights(model.blocks[1], model.first):
        assert model.blocks[1].up.weight.dtype == torch.float32
        model.blocks[1].up.weight[2] = model.first.bias
        nn.init.constant_(model.blocks[1].down.bias, 0.1)


def reads_on_rank_0(run, model):
    if run.world.is_main:
        assert model.blocks[1].up.weight.detach().float().numpy(force=True).shape == (4, 5)
        assert sum(parameter.norm() for parameter in model.parameters()) > 0


def scores_in_whole_weights(run, model):
    """`eval_loop` does this one's work."""


ACTIONS = [freezes, unfreezes, writes, writes_in_whole_weights, reads_on_rank_0]
ACTIONS += [scores_in_whole_weights]


class Task(trainer.Trainer):
    action = None

    def build_dataset(self, split):
        return Program().samples(split)

    def build_model(self):
        model = Network(Wide)
        model.blocks[1].requires_grad_(self.action is not unfreezes)
        return model

    def build_callbacks(self):
        class Acts(trainer.Callback):
            def on_step_end(self, run, updated):
                run.action(run, run.model)

        return [*super().build_callbacks(), Acts()]

    def training_step(self, model, batch):
        return self.pipeline_loss(model(batch["x"]), batch)

    def eval_step(self, model, batch):
        return {"loss": (model(batch["x"]) - batch["y"]).square()}

    def eval_loop(self, model, batches):
        if self.action is not scores_in_whole_weights:
            return super().eval_loop(model, batches)
        with self.whole_weights(model.blocks[0], model.last):
            norm = (model.last.weight @ model.blocks[0].down.weight).norm().item()
            model.blocks[0].up.bias.mul_(0.5)
            model.last.weight.mul_(0.5)
        return {**super().eval_loop(model, batches), "norm": norm}

    def tensor_parallel_plan(self, model):
        return {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}

    def pipeline_layers(self, model):
        return [
            trainer.PipelineLayer(lambda _, batch: model.first(batch["x"]), model.first),
            *(trainer.PipelineLayer(lambda x, _, b=b: b(x), b) for b in model.blocks),
            trainer.PipelineLayer(lambda x, _: model.last(x)[:, 0], model.last),
        ]

    def pipeline_loss(self, output, batch):
        return (output - batch["y"]).square().mean()


def train_each(backend, flags, folder):
    warnings.simplefilter("ignore")
    GatherOnDemand.KEPT_BYTES = 0  # as in a model too large to be gathered all at once
    settings = dict(max_steps=4, global_batch_size=7, micro_batch_size=4, ema_decay=0.5, timeout=30)
    settings |= dict(optimizer="sgd", optimizer_args={"momentum": 0.5}, learning_rate=0.05)
    results = {}
    for action in ACTIONS:
        Task.action, path = staticmethod(action), str(Path(folder, action.__name__))
        try:
            metrics = call("fit", backend, Task, output_dir=path, **settings, **flags)
        except SystemExit as refusal:
            results[action.__name__] = str(refusal)
        else:
            scores = {name: value for name, value in metrics.items() if name.startswith("eval/")}
            results[action.__name__] = (weights(path), scores)
    return results


@cache
def outcomes(layout):
    backend, flags = LAYOUTS.get(layout, ("cpu", {}))
    with TemporaryDirectory() as folder:
        job = Job(1 if backend == "cpu" else 2, train_each, backend, flags, folder)
        return job.wait(200).ok().results[0]


@pytest.mark.parametrize("action", [action.__name__ for action in ACTIONS])
@pytest.mark.parametrize(
    "layout",
    with_marks(
        LAYOUTS,
        slow=["fsdp", "fsdp tensor", "zero0 pipeline", "fsdp half", "zero2 half"],
        sweep=["fsdp offload", "zero2 offload", "zero3 offload", "ddp half", "zero3 half"],
    ),
)
def test_acts_as_in_one_process(layout, action):
    found, expected = outcomes(layout)[action], outcomes("cpu")[action]
    if (layout, action) == ("fsdp half", "unfreezes"):
        assert "freeze it in a callback's on_start" in found
        return
    assert not isinstance(found, str), found
    tolerance = 2e-2 if "half" in layout else 1e-5
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_dtype=False)
