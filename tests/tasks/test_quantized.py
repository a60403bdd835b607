"""QLoRA and the 8-bit optimizer, beside a plain loop on bitsandbytes' own layers and peft."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from harness import difference, on_ranks, weights, with_marks
from tasks.finetune import Finetune, FinetuneConfig
from tasks.preference import Preference
from tiny_models import labelled_tokens, make_model, write_records, write_sums
from toy import call, fit

pytest.importorskip("bitsandbytes")
IN_4_BITS = dict(load_in_4bit=True, bnb_4bit_quant_type="nf4")


def settings_for(kind="llama", **changes):
    shape = {"hidden_size": 64} | ({"intermediate_size": 128} if kind == "llama" else {})
    model = make_model(kind, kind, dtype=torch.bfloat16, **shape)
    return {
        "pretrained_model": model,
        "train_data": write_sums(count=6),
        "eval_data": write_sums("eval.jsonl", 2),
        "quantize": "nf4",
        "lora_rank": 2,
        "global_batch_size": 6,
        "max_steps": 3,
        "eval_every": 1,
        "optimizer": "sgd",
        "learning_rate": 0.5,
        "scheduler": "constant",
        "warmup": 0,
        "max_grad_norm": 0,
        **changes,
    }


def quantized(name):
    options = transformers.BitsAndBytesConfig(**IN_4_BITS)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, quantization_config=options, dtype=torch.float32, device_map="cpu"
    )
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False
    return model


def plain_loop(name, start):
    import peft

    adapters = peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear")
    model = peft.get_peft_model(quantized(name), adapters).train()
    model.load_state_dict(start, strict=False)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.5)
    examples = labelled_tokens(name, "sums.jsonl")
    counts = [(labels >= 0).sum() for _, labels in examples]
    for _ in range(3):
        optimizer.zero_grad()
        for (tokens, labels), count in zip(examples, counts, strict=True):
            (model(tokens, labels=labels).loss * count / sum(counts)).backward()
        optimizer.step()
    return {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}


def exported_logits(folder, is_adapter):
    auto = transformers.AutoModelForCausalLM
    model = quantized(folder) if is_adapter else auto.from_pretrained(folder)
    return model(torch.arange(9)[None]).logits.detach()


@pytest.mark.gpu
def test_every_backend_takes_a_plain_peft_loops_steps_and_both_exports_agree():
    settings = settings_for()
    fit("cpu", 1, "start", Finetune, **settings | {"learning_rate": 0, "max_steps": 1}).ok()
    for step, backend in enumerate(["fsdp", "ddp", "cpu"], 1):
        fit(backend, 1 + (backend != "cpu"), "run", Finetune, stop_at_step=step, **settings).ok()
    expected = on_ranks(1, plain_loop, "llama", weights("start")).ok().results[0]
    assert difference("start", "run") > 1e-2
    assert difference(expected, "run") < 1e-5

    assert FinetuneConfig(pretrained_model="run/export").quantize == "nf4"
    adapted = on_ranks(1, exported_logits, "run/export", True).ok().results[0]
    fit("cpu", 1, "run", Finetune, merge_lora=True, **settings).ok()
    assert "quantization_config" not in json.loads(Path("run/export/config.json").read_text())
    merged = on_ranks(1, exported_logits, "run/export", False).ok().results[0]
    assert (merged - adapted).abs().max() < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("backend", with_marks(["zero2", "zero3"], sweep=["zero2"]))
def test_zero_with_gpt2s_layers_and_recomputation(backend):
    settings = settings_for("gpt2", merge_lora=True, activation_checkpointing=True)
    fit("cpu", 1, "one", Finetune, **settings).ok()
    fit(backend, 2, "many", Finetune, **settings).ok()
    assert difference("one", "many") < 1e-5


@pytest.mark.slow
def test_preferences_half_weights_and_prediction():
    pairs = [{"prompt": f"{n}?", "chosen": "yes", "rejected": "no" * n} for n in range(1, 7)]
    data = write_records("pairs.jsonl", pairs)
    settings = settings_for(train_data=data, eval_data=data)
    fit("cpu", 1, "one", Preference, **settings).ok()
    fit("fsdp", 2, "many", Preference, **settings).ok()
    assert difference("one", "many") < 1e-5
    fit("fsdp", 2, "half", Preference, precision="bf16", half_weights=True, **settings).ok()
    assert difference("one", "half") < 0.05
    options = dict(output_dir="one", predict_data=data, max_new_tokens=3)
    assert (
        len(on_ranks(2, call, "predict", "fsdp", Preference, **options).ok().results[0]["row"]) == 6
    )


def test_the_8_bit_optimizer_resumes_to_the_bit_and_takes_the_same_step_when_sharded():
    changes = dict(quantize=None, lora_rank=0, optimizer="adamw_8bit", learning_rate=1e-3)
    settings = settings_for(**changes, deterministic=True, max_steps=2)
    fit("cpu", 1, "one", Finetune, **settings).ok()
    fit("fsdp", 2, "many", Finetune, stop_at_step=1, **settings).ok()
    fit("ddp", 2, "many", Finetune, **settings).ok()
    assert difference("one", "many") == 0
    stored = Path("one/checkpoints/step-00000002")
    size_of = {
        kind: sum(f.stat().st_size for f in stored.glob(f"{kind}*"))
        for kind in ("model", "optimizer")
    }
    assert size_of["optimizer"] < size_of["model"]  # AdamW's state is twice the model.


def test_what_cannot_be_quantized_is_refused():
    settings = settings_for()
    fit("cpu", 1, "run", Finetune, **settings | {"lora_rank": 0}).refused("--lora_rank")
    config = transformers.MixtralConfig(
        vocab_size=257, hidden_size=32, intermediate_size=64, num_hidden_layers=1
    )
    config.update(dict(num_attention_heads=4, num_key_value_heads=4))
    config.save_pretrained("llama")
    fit("cpu", 1, "run", Finetune, **settings).refused("most of this mixtral model in fp32")
