"""Unlike model families beside their own loss. `benchmarks/families.py` has all the others."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from transformers.modeling_flash_attention_utils import _is_packed_sequence

from families.checks import TOLERANCE, Checks, outcome_of
from families.tiny import save_tiny_model
from harness import difference, on_ranks, series
from networks.causal_lm import target_logits
from tasks.finetune import Finetune
from tiny_models import write_sums
from toy import call, fit
from utils.data.packing import PadExamples

MIXES = {"packing": "sees the one before it"}
FAMILIES = {
    "gemma3": {},  # multimodal, with sliding windows
    "mixtral": {},
    "llama4_text": {},
    "gpt_oss": {},
    "lfm2": MIXES,
    "qwen3_5": MIXES,
    "falcon_h1": MIXES,
    "jamba": MIXES,
    "mamba": {"packing": "--packing does not work"},
    "roberta": {"packing": "place in the row"},
    "bart": {"packing": "place in the row", "generation": "--eval_batch_size 1"},
    "laguna": {"lora": "--merge_lora"},
}
SGD = dict(optimizer="sgd", learning_rate=0.1, warmup=0, global_batch_size=5, eval_fraction=0.2)


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=() if kind in ("gemma3", "mixtral", "lfm2") else pytest.mark.slow)
        for kind in FAMILIES
    ],
)
def test_each_feature_is_exact_or_refused(kind, tmp_path):
    save_tiny_model(kind, tmp_path / "model")
    for name, outcome in Checks(tmp_path).outcomes().items():
        if words := FAMILIES[kind].get(name):
            assert str(outcome).startswith("refused") and words in outcome, (name, outcome)
        else:
            assert isinstance(outcome, float) and outcome < TOLERANCE, (name, outcome)


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("bert", {"is_decoder": False}, "{is_decoder: true}"),
        ("bamba", {"z_loss_coefficient": 0.1}, "z-loss"),
        ("rwkv", {}, "evaluating it rewrites"),
        ("llama4_text", {"attention_chunk_size": 32}, "within chunks of 32"),
    ],
)
def test_a_model_that_would_be_trained_wrongly_is_refused(kind, changes, words, tmp_path):
    save_tiny_model(kind, tmp_path / "model", **changes)
    assert words in outcome_of(Checks(tmp_path).packing)


def test_a_model_that_needs_remote_code_is_told_so(tmp_path):
    save_tiny_model("llama", tmp_path / "model")
    checks, path = Checks(tmp_path), tmp_path / "model" / "config.json"
    own_code = {"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | own_code))
    assert "needs Python code from its own repository" in outcome_of(checks.step)


def like_flash(module, query, key, value, attention_mask, position_ids=None, **_):
    """Finds packed examples by transformers' rule for flash attention, which needs a GPU."""
    sees = torch.ones(query.shape[2], query.shape[2], dtype=torch.bool).tril()
    if _is_packed_sequence(position_ids, len(query)):
        example = (position_ids[0] == 0).cumsum(0)
        sees &= example[:, None] == example
    output = torch.nn.functional.scaled_dot_product_attention(query, key, value, sees)
    return output.transpose(1, 2), None


def test_packed_rows_stay_apart_under_flash_attention(tmp_path):
    save_tiny_model("llama", tmp_path / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    tokens = torch.arange(10, 16)
    alone = torch.cat([model(half[None]).logits[0] for half in tokens.chunk(2)])
    transformers.AttentionInterface.register("like_flash", like_flash)
    model.config._attn_implementation = "like_flash"
    row = {"input_ids": tokens, "targets": tokens, "position_ids": torch.arange(6) % 3}
    batch = PadExamples(0, is_packed=True)([{k: v.numpy() for k, v in row.items()}] * 2)
    assert torch.allclose(target_logits(model, batch), alone.repeat(2, 1), atol=1e-5)


@pytest.mark.slow
def test_a_plan_that_changes_the_update_is_refused_with_its_cause():
    settings = dict(train_data=write_sums(), tensor_parallel=2, **SGD)
    causes = {"apertus": "gradient of model.layers.1.mlp.act_fn", "gemma3n_text": "mlp.down_proj"}
    for kind, cause in causes.items():
        save_tiny_model(kind, Path(kind))
        fit("fsdp", 2, f"{kind}-run", Finetune, pretrained_model=kind, **settings).refused(cause)

    # A wrong output matters in inference too.
    settings |= dict(pretrained_model="gemma3n_text", output_dir="whole", eval_data=write_sums())
    on_ranks(1, call, "fit", "cpu", Finetune, **settings | {"tensor_parallel": 1}).ok()
    on_ranks(2, call, "evaluate", "fsdp", Finetune, **settings).refused("mlp.down_proj")


@pytest.mark.slow
def test_a_language_model_that_no_automatic_class_loads_passes_the_export_audit(tmp_path):
    save_tiny_model("mllama", tmp_path / "model")
    assert Checks(tmp_path).export() < TOLERANCE


@pytest.mark.slow
def test_qwen3_splits_by_tensors():
    save_tiny_model("qwen3", Path("model"))
    settings = dict(pretrained_model="model", train_data=write_sums(), max_grad_norm=0.5, **SGD)
    fit("cpu", 1, "one", Finetune, **settings).ok()
    fit("fsdp", 2, "split", Finetune, tensor_parallel=2, **settings).ok()
    assert difference("one", "split") < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mixtral", {"activation_checkpointing": True}),
        ("mixtral", {"packing": True, "max_length": 40, "lora_rank": 2}),
        ("gemma3", {}),
        ("afmoe", {"weight_decay": 0.1}),  # Loading unfreezes a weight that is never used.
    ],
)
def test_experts_and_idle_towers_take_the_same_step_on_every_backend(kind, options):
    save_tiny_model(kind, Path("model"))
    settings = dict(pretrained_model="model", train_data=write_sums(), **SGD, **options)
    settings.update(max_steps=3, log_every=1)
    fit("cpu", 1, "one", Finetune, **settings).ok()
    for step, backend in enumerate(["fsdp", "zero3", "ddp"], 1):
        fit(backend, 2, "many", Finetune, stop_at_step=step, **settings).ok()
    assert difference("one", "many") < 1e-5
    assert len(series("many", "train/router_loss")) == (3 if kind == "mixtral" else 0)
