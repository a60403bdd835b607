"""Pipelines, tensor parallelism and hybrid sharding take the same step as one process."""

from pathlib import Path

import pytest
import torch
from torch import nn

from families.tiny import save_tiny_model
from harness import difference, on_ranks, series, weights, with_marks
from tasks.finetune import Finetune
from tasks.pretrain import Pretrain
from tiny_models import make_model, write_sums, write_text
from toy import Toy, call, fit

LAYOUTS = {
    "pipeline 2": ("zero0", 2, {"pipeline_parallel": 2}),
    "pipeline 2 x data 2": ("zero1", 4, {"pipeline_parallel": 2, "activation_checkpointing": True}),
    "tensor 2": ("fsdp", 2, {"tensor_parallel": 2}),
    "tensor 2 x fsdp 2": ("fsdp", 4, {"tensor_parallel": 2, "activation_checkpointing": True}),
    "hybrid 2 x 2": ("fsdp", 4, {"shard_size": 2, "reshard_after_forward": False}),
}
UPDATE = dict(
    optimizer="sgd",
    optimizer_args={"momentum": 0.9},
    learning_rate=0.2,
    weight_decay=0.01,
    max_grad_norm=0.5,
    warmup=0,
    log_every=1,
    micro_batch_size=2,
    ema_decay=0.5,
)


def llama(**changes):
    """Ragged token weights, tied embeddings, and a last batch of one sample."""
    data = dict(train_data=write_sums(), eval_data=write_sums("eval.jsonl", 5), global_batch_size=5)
    return Finetune, dict(
        pretrained_model=make_model("llama", "llama", **changes), **data, **UPDATE
    )


def decoder():
    shape = dict(width=16, layers=2, context=8, global_batch_size=5, max_steps=3, eval_batch_size=8)
    return Pretrain, dict(train_data=write_text(), **shape, **UPDATE)


@pytest.mark.parametrize(
    "layout",
    with_marks(
        LAYOUTS,
        slow=["pipeline 2", "pipeline 2 x data 2", "hybrid 2 x 2"],
        sweep=["tensor 2 x fsdp 2"],
    ),
)
def test_a_llama_equals_one_process_and_its_checkpoints_cross_over(layout):
    (backend, ranks, split), (task, settings) = LAYOUTS[layout], llama()
    fit("cpu", 1, "one", task, save_every=1, keep_last=0, **settings).ok()
    fit(backend, ranks, "split", task, save_every=1, keep_last=0, **split, **settings).ok()
    fit("cpu", 1, "to one", task, resume_from="split/checkpoints/step-00000001", **settings).ok()
    fit(
        backend,
        ranks,
        "from one",
        task,
        resume_from="one/checkpoints/step-00000001",
        **split,
        **settings,
    ).ok()
    for run in ("split", "to one", "from one"):
        assert difference("one", run) < 1e-5
    for name in ("train/loss", "train/grad_norm", "eval/loss", "eval/ema/loss"):
        assert series("split", name) == pytest.approx(series("one", name), abs=1e-5)
    assert difference("one/export", "split/export") < 1e-5


@pytest.mark.parametrize("layout", with_marks(LAYOUTS, slow=["tensor 2 x fsdp 2"]))
def test_the_decoder_equals_one_process(layout):
    (backend, ranks, split), (task, settings) = LAYOUTS[layout], decoder()
    fit("cpu", 1, "one", task, **settings).ok()
    output = fit(backend, ranks, "split", task, **split, **settings).ok().output
    assert difference("one", "split") < 1e-5
    assert series("split", "eval/loss") == pytest.approx(series("one", "eval/loss"), abs=1e-5)
    assert ("pipeline_loss gives the loss" in output) == ("pipeline" in layout)


@pytest.mark.parametrize(
    "options", [{"lora_rank": 2}, {"packing": True, "max_length": 90, "attention": "eager"}]
)
def test_a_pipeline_with_adapters_or_packing(options):
    task, settings = llama(tie_word_embeddings=False)
    fit("cpu", 1, "one", task, **options, **settings).ok()
    fit("zero1", 2, "split", task, pipeline_parallel=2, **options, **settings).ok()
    assert difference("one", "split") < 1e-5


@pytest.mark.slow
def test_tensor_parallelism_with_adapters():
    task, settings = llama()
    settings |= dict(lora_rank=2, lora_targets=["q_proj", "o_proj", "down_proj"], max_epochs=2)
    # Its norms for queries and keys are headwise, and must stay frozen.
    save_tiny_model("qwen3", Path("qwen3"))
    settings |= dict(pretrained_model="qwen3")
    biased = settings | dict(lora_options={"lora_bias": True})
    fit("cpu", 1, "biased", task, **biased).ok()
    biases = [value for name, value in weights("biased").items() if "lora_B.default.bias" in name]
    assert biases and all(bias.any() for bias in biases)
    fit("cpu", 1, "one", task, **settings).ok()
    fit("fsdp", 2, "split", task, tensor_parallel=2, **settings).ok()
    assert difference("one", "split") < 1e-5
    dora = dict(tensor_parallel=2, lora_options={"use_dora": True})
    fit("fsdp", 2, "dora", task, **dora, **settings).refused("DoRA")


class Gated(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.up, self.down, self.between = nn.Linear(4, 8), nn.Linear(8, 4), between
        self.scale, self.act = nn.Parameter(torch.tensor(0.7)), nn.PReLU()
        self.norm = nn.LayerNorm(4)
        if between == "zeros":
            nn.init.zeros_(self.down.weight)

    def forward(self, inputs):
        wide = self.up(self.norm(inputs))
        ways = {
            "nothing": torch.tanh,
            "softmax": lambda wide: wide.softmax(-1),
            "scalar": lambda wide: (wide * self.scale).tanh(),
            "slope": self.act,
            "zeros": lambda wide: wide.softmax(-1),
            "bf16": lambda wide: nn.functional.rms_norm(wide + 3, wide.shape[-1:]),
            "penalty": torch.tanh,
            "headwise": torch.tanh,
        }
        self.penalty = wide.abs().mean() if self.between == "penalty" else 0
        return self.down(nn.functional.dropout(ways[self.between](wide), 0.1, self.training))


class OwnPlan(Toy):
    def build_model(self):
        return Gated(Path(self.config.output_dir).name)

    def build_dataset(self, split):
        return list(torch.randn(16, 3, 4)) if split == "train" else None

    def build_collator(self):
        return torch.stack

    def loss_weight(self, batch):
        return len(batch)

    def training_step(self, model, batch):
        return (model(batch) - batch).square().mean() + model.penalty

    def tensor_parallel_plan(self, model):
        plan = {"up": "colwise", "down": "rowwise"}
        return plan | {"norm": "headwise"} if model.between == "headwise" else plan


@pytest.mark.slow
def test_a_plan_of_ones_own_is_audited():
    assert "unchecked" not in fit("fsdp", 2, "nothing", OwnPlan, tensor_parallel=2).ok().output
    causes = {"softmax": "output of down", "scalar": "gradient of scale", "slope": "of act.weight"}
    causes |= {"zeros": "output of down", "bf16": "output of down", "penalty": "model's result"}
    causes |= {"headwise": "gradient of norm"}
    for between, cause in causes.items():
        precision = "bf16" if between == "bf16" else "fp32"
        fit("fsdp", 2, between, OwnPlan, tensor_parallel=2, precision=precision).refused(cause)


def test_split_models_generate_what_one_process_does():
    task, settings = llama()
    fit("cpu", 1, "run", task, **settings).ok()
    settings.update(output_dir="run", predict_data="eval.jsonl", max_new_tokens=4, temperature=1.0)
    expected = on_ranks(1, call, "predict", "cpu", task, **settings).ok().results[0]
    for backend, ranks, split in (LAYOUTS["pipeline 2"], LAYOUTS["tensor 2"]):
        assert (
            on_ranks(ranks, call, "predict", backend, task, **split, **settings).ok().results[0]
            == expected
        )


class FailsOnce(Pretrain):
    def pipeline_loss(self, output, batch):
        return super().pipeline_loss(output, batch)["loss"] * (
            float("nan") if self.step == 2 else 1
        )


@pytest.mark.parametrize("layout", ["pipeline 2", "pipeline 2 x data 2"])
def test_a_pipeline_drops_a_bad_step(layout):
    (backend, ranks, split), (_, settings) = LAYOUTS[layout], decoder()
    fit("cpu", 1, "one", FailsOnce, **settings).ok()
    assert (
        "step 2 was skipped"
        in fit(backend, ranks, "split", FailsOnce, **split, **settings).ok().output
    )
    assert difference("one", "split") < 1e-5


@pytest.mark.parametrize(
    ("backend", "ranks", "split", "words"),
    [
        ("fsdp", 2, {"tensor_parallel": 3}, ["2 ranks", "--tensor_parallel 2"]),
        ("fsdp", 4, {"tensor_parallel": 4}, ["2 key-value heads", "--tensor_parallel 2"]),
        ("fsdp", 3, {"shard_size": 2}, ["--shard_size 3"]),
        ("zero1", 3, {"pipeline_parallel": 3}, ["2 layers", "--pipeline_parallel 1"]),
        ("zero2", 2, {"pipeline_parallel": 2}, ["--zero_stage 1"]),
    ],
)
def test_an_impossible_layout_is_refused_before_the_weights_load(backend, ranks, split, words):
    task, settings = llama()
    Path("llama/model.safetensors").unlink()
    fit(backend, ranks, "run", task, **split, **settings).refused("nearest layout", *words)


def test_a_task_or_a_model_without_a_plan_is_refused():
    fit("fsdp", 2, "a", tensor_parallel=2).refused("no tensor_parallel_plan")
    fit("zero1", 2, "b", pipeline_parallel=2).refused("pipeline_layers")
    gpt2 = dict(pretrained_model=make_model("gpt2", "gpt2"), train_data=write_sums())
    fit("zero1", 2, "c", Finetune, pipeline_parallel=2, **gpt2).refused("no plan to split a gpt2")
