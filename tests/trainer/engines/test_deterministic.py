"""With --deterministic, the bits do not depend on the backend or on the number of ranks."""

import json
import math
import re
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import own_steps
from harness import Job, difference, on_ranks, rows
from toy import NOISY, Toy, build, call, fit, plain_loop
from trainer.distributed.world import World
from trainer.engines.ordered import exact_norm

OWN = dict(global_batch_size=7, micro_batch_size=2, max_steps=6, sampler="sequential", log_every=2)
OWN |= dict(max_grad_norm=0.8)


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.key, self.value = nn.Linear(5, 5), nn.Linear(5, 5)

    def forward(self, x, *, memory):
        return x + (x * self.key(memory)).tanh() * self.value(memory)


class SharesAMemory(own_steps.Way):
    """One tensor is used twice in each of several blocks, as an encoder's output is."""

    def build_model(self):
        return nn.ModuleList([nn.Linear(3, 5), Attends(), Attends(), Attends()])

    def training_step(self, model, batch):
        x = memory = model[0](batch["x"])
        for block in model[1:]:
            x = block(x, memory=memory)
        return (x.mean(1) - batch["y"]).square().mean()


class Draws(own_steps.Way):
    """In `train_batch` and for a metric. Its layers are those for which torch picks a kernel."""

    def build_dataset(self, split):
        return super().build_dataset("train")

    def build_model(self):
        image = [nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 4, 2, padding=1), nn.Flatten(2)]
        attention = nn.TransformerEncoderLayer(9, 3, 4, batch_first=True)
        model = nn.Sequential(own_steps.tower(3, 8), *image, attention, nn.Flatten())
        return model.to(memory_format=torch.channels_last)

    def eval_step(self, model, batch):
        return {"loss": (model(batch["x"])[:, 0] - batch["y"]).square()}

    def compute_metrics(self, outputs):
        return {"loss": outputs["loss"].mean() + torch.rand(())}

    def train_batch(self, step):
        for _ in range(2):
            share = torch.rand(())
            step.backward(lambda *given, s=share: s * self.eval_step(*given)["loss"].mean())
        step.update()


class AveragesThroughData(own_steps.TwoDenominators):
    def build_model(self):
        model = super().build_model()
        model.register_buffer("mean", torch.zeros(()), persistent=False)
        return model

    def training_step(self, model, batch):
        model.mean.data.lerp_(batch["y"].mean(), 0.1)
        return super().training_step(model, batch)


PROGRAMS = {
    "draws": (Draws, OWN),
    "noisy": (Toy, NOISY | dict(log_every=3, ema_decay=0.7, skip_loss_spikes=9)),
    "bf16": (Toy, NOISY | dict(precision="bf16", micro_batch_size=3)),
    "default size": (Toy, NOISY | dict(micro_batch_size=None)),
    "memory": (SharesAMemory, OWN),
    **{
        way.__name__: (way, OWN)
        for way in (own_steps.SimultaneousGan, own_steps.Contrastive, own_steps.TwoDenominators)
    },
}


def bits_of(run):
    """The last checkpoint's tensors and hash, and all that was logged but times and sizes."""
    last = max(Path(run, "checkpoints").iterdir())
    tensors = {
        (path.name.rpartition("-")[0], name): tensor.numpy().tobytes()
        for path in last.glob("*.safetensors")
        for name, tensor in load_file(path).items()
    }
    logged = [
        {name: value for name, value in row.items() if not re.search("second|wait|memory", name)}
        for row in rows(run, "step")
    ]
    return (
        tensors,
        logged,
        json.loads((last / "state.json").read_text())["deterministic"]["weights"],
    )


def train_each(backend, folder, stop=None):
    for name, (task, settings) in PROGRAMS.items():
        run = str(Path(folder, name))
        call(
            "fit", backend, task, output_dir=run, deterministic=True, stop_at_step=stop, **settings
        )
    return {name: bits_of(Path(folder, name)) for name in PROGRAMS}


@cache
def launch(backend, ranks):
    with TemporaryDirectory() as folder:
        return Job(ranks, train_each, backend, folder).wait(200)


def results(backend, ranks):
    return launch(backend, ranks).ok().results[0]


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize(
    ("backend", "ranks"),
    [
        pytest.param("ddp", 3, marks=[pytest.mark.oldest, pytest.mark.slow]),
        pytest.param("fsdp", 2, marks=pytest.mark.oldest),
        pytest.param("ddp", 4, marks=pytest.mark.sweep),
        pytest.param("fsdp", 3, marks=pytest.mark.sweep),
        pytest.param("fsdp", 4, marks=pytest.mark.slow),
        pytest.param("zero0", 2, marks=pytest.mark.slow),
    ],
)
def test_the_bits_are_those_of_one_process(backend, ranks, program):
    found, expected = results(backend, ranks)[program], results("cpu", 1)[program]
    assert [key for key in expected[0] if found[0][key] != expected[0][key]] == []
    assert found == expected


@pytest.mark.slow
@pytest.mark.gpu
def test_a_resume_may_change_the_backend_and_the_ranks():
    on_ranks(3, train_each, "fsdp", "runs", 1).ok()
    on_ranks(2, train_each, "ddp", "runs", 5).ok()
    outcome = on_ranks(1, train_each, "fsdp", "runs").ok()
    assert outcome.results[0] == results("cpu", 1)
    assert f"Weights at step 8: {outcome.results[0]['noisy'][2]}" in outcome.output
    assert len({hashed for _, _, hashed in outcome.results[0].values()}) == len(PROGRAMS)


@pytest.mark.quick
def test_the_step_is_still_the_plain_loops():
    settings = dict(deterministic=True, micro_batch_size=3, sampler="sequential", max_epochs=2)
    fit("ddp", 2, "run", max_grad_norm=0.5, **settings).ok()
    expected, losses = plain_loop(clip=0.5)
    assert difference("run", expected) < 1e-5
    assert [row["train/loss"] for row in rows("run", "train/loss")] == pytest.approx(losses)


@pytest.mark.quick
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_the_norm_is_accurate_in_any_order(size):
    values = size * torch.randn(5000, generator=torch.Generator().manual_seed(0)) ** 5
    alone = World(torch.device("cpu"))
    valid = torch.tensor(True)
    norm = exact_norm([values], alone, valid).item()
    assert norm == pytest.approx(values.double().norm().item(), rel=1e-12)
    assert norm == exact_norm(list(values.flip(0).split(7)), alone, valid)
    assert exact_norm([values, torch.tensor([math.nan])], alone, valid).isnan()
    assert exact_norm([values], alone, ~valid).isnan()
    assert exact_norm([0 * values], alone, valid) == 0


class NotesThreads(Toy):
    def training_step(self, model, batch):
        assert torch.are_deterministic_algorithms_enabled()
        print("threads:", torch.get_num_threads())
        return super().training_step(model, batch)


def resume_on_other_threads():
    torch.set_num_threads(2)
    settings = dict(output_dir="run", deterministic=True)
    build("cpu", NotesThreads, micro_batch_size=4, stop_at_step=1, **settings).fit()
    torch.set_num_threads(1)
    build("cpu", NotesThreads, micro_batch_size=8, **settings).fit()
    assert torch.get_num_threads() == 1 and not torch.are_deterministic_algorithms_enabled()


def test_the_thread_count_is_restored_and_other_changes_are_named():
    output = on_ranks(1, resume_on_other_threads).ok().output
    assert set(re.findall(r"threads: (\d)", output)) == {"2"}
    assert "--micro_batch_size was 4 and is now 8, so the bits may differ" in output


class Penalises(Toy):
    def training_step(self, model, batch):
        return super().training_step(model, batch) + model.blocks[0].linear.weight.square().sum()


REFUSALS = {
    "with --half_weights": ("ddp", Toy, dict(precision="bf16", half_weights=True)),
    "with --tensor_parallel": ("fsdp", Toy, dict(tensor_parallel=2)),
    "with ZeRO-2": ("zero2", Toy, {}),
    "with the buffer 2.num_batches_tracked": (
        "ddp",
        own_steps.SyncsBatchNorm,
        dict(micro_batch_size=32),
    ),
    "with the buffer mean": ("ddp", AveragesThroughData, {}),
    "with blocks.0.linear.weight under FSDP": ("fsdp", Penalises, {}),
}


def try_each_refusal():
    for number, (words, (backend, task, own)) in enumerate(REFUSALS.items()):
        settings = dict(output_dir=str(number), deterministic=True, micro_batch_size=4) | own
        with pytest.raises(SystemExit, match=words):
            call("fit", backend, task, **settings)


def test_what_cannot_keep_the_promise_is_refused_by_name():
    on_ranks(2, try_each_refusal).ok()
