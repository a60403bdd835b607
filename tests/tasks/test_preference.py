"""DPO beside a plain loop that holds a second model, and the GRPO example."""

import copy
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn import functional as F

from harness import ROOT, difference, on_ranks, run_script, series, weights
from tasks.preference import Preference
from tiny_models import make_model, write_records
from toy import build, call, fit

PAIRS = [
    {"prompt": f"{n}+{n}" + "?" * (n % 3), "chosen": f"so {2 * n}", "rejected": "no " * n + "idea"}
    for n in range(10)
]
BETA, RATE = 0.2, 0.05


def settings_for(**changes):
    return {
        "pretrained_model": make_model("llama", "llama"),
        "train_data": write_records("pairs.jsonl", PAIRS[:7]),
        "eval_data": write_records("eval.jsonl", PAIRS[7:9]),
        **dict(optimizer="sgd", learning_rate=RATE, scheduler="constant", warmup=0, beta=BETA),
        **dict(global_batch_size=5, sampler="sequential", max_epochs=2, max_grad_norm=0),
        **changes,
    }


def margins(model, reference, pairs):
    tokenizer = transformers.AutoTokenizer.from_pretrained("llama")

    def reward(prompt, response):
        texts = (f"<user>{prompt}</s>\n<assistant>", f"{response}</s>")
        asked, said = (tokenizer(text)["input_ids"] for text in texts)
        tokens, labels = torch.tensor([asked + said]), torch.tensor([[-100] * len(asked) + said])
        own, before = (each(tokens, labels=labels).loss * len(said) for each in (model, reference))
        return BETA * (before.detach() - own)

    return torch.stack(
        [reward(p["prompt"], p["chosen"]) - reward(p["prompt"], p["rejected"]) for p in pairs]
    )


def plain_loop():
    model = transformers.AutoModelForCausalLM.from_pretrained("llama")
    reference, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), RATE)
    for batch in [PAIRS[:5], PAIRS[5:7]] * 2:
        optimizer.zero_grad()
        (-F.logsigmoid(margins(model, reference, batch))).mean().backward()
        optimizer.step()
    return model, reference


def test_a_run_across_backends_equals_the_plain_loop():
    settings = settings_for()
    for step, backend in enumerate(["fsdp", "zero3"], 1):
        fit(backend, 2, "run", Preference, stop_at_step=step, **settings).ok()
    build("cpu", Preference, output_dir="run", **settings).fit()
    model, reference = plain_loop()
    assert difference("run", model.state_dict()) < 1e-5 < difference("run", reference.state_dict())
    held_out = margins(model, reference, PAIRS[7:9])
    assert series("run", "eval/margin")[-1] == pytest.approx(held_out.mean().item(), abs=1e-4)
    assert series("run", "eval/accuracy")[-1] == (held_out > 0).float().mean()

    new = dict(output_dir="run", eval_data=write_records("new.jsonl", PAIRS[8:]))
    metrics = on_ranks(2, call, "evaluate", "fsdp", Preference, **new).ok().results[1]
    expected = margins(model, reference, PAIRS[8:]).mean().item()
    assert metrics["eval/margin"] == pytest.approx(expected, abs=1e-4)


def test_the_reference_is_the_model_that_the_run_starts_from():
    settings = settings_for(lora_rank=2, learning_rate=1.0, log_every=1, eval_at_start=True)
    build("cpu", Preference, output_dir="first", **settings).fit()
    assert series("first", "eval/margin")[-1] > 0.1
    for name, start in (("init_from", "first"), ("pretrained_model", "first/export")):
        build("cpu", Preference, output_dir=name, **settings | {name: start}).fit()
        assert series(name, "train/margin")[0] == pytest.approx(0, abs=1e-5)
        assert series(name, "eval/accuracy")[0] == 0.5
    assert difference("init_from", "pretrained_model") < 1e-6
    new = write_records("new.jsonl", PAIRS[8:])
    with pytest.raises(ValueError, match="cannot be scored now"):
        build("cpu", Preference, output_dir="init_from", eval_data=new).evaluate()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("ddp", {"lora_rank": 2}),
        ("fsdp", {"lora_rank": 2, "lora_options": {"use_dora": True}}),
        ("zero3", {"lora_rank": 2, "activation_checkpointing": True}),
        ("zero2", {}),
        ("zero1", {"pipeline_parallel": 2}),
        ("fsdp", {"tensor_parallel": 2}),
    ],
)
def test_every_backend_takes_the_same_step(backend, options):
    settings = settings_for(**{k: v for k, v in options.items() if "lora" in k})
    build("cpu", Preference, output_dir="one", **settings).fit()
    fit(backend, 2, "run", Preference, **settings | options).ok()
    assert difference("one", "run") < 1e-5
    assert all("lora_" in name for name in weights("run")) == ("lora_rank" in options)


def test_prompts_are_read_from_pairs_of_whole_chats():
    def whole(pair, side):
        said = {"user": pair["prompt"], "assistant": pair[side]}
        return [{"role": role, "content": text} for role, text in said.items()]

    chats = [{side: whole(pair, side) for side in ("chosen", "rejected")} for pair in PAIRS[:2]]
    build("cpu", Preference, output_dir="run", **settings_for(max_epochs=1)).fit()

    def predicted(records):
        data = write_records("predict.jsonl", records)
        run = build("cpu", Preference, output_dir="run", predict_data=data, max_new_tokens=2)
        return run.predict()

    assert predicted(chats)["prompt"] == predicted(PAIRS[:2])["prompt"] == ["0+0", "1+1?"]
    with pytest.raises(ValueError, match=r"set --prompt_column\. "):
        predicted([{"other": "a"}])


def run_grpo(backend, ranks, *flags):
    code = (ROOT / "examples/grpo.py").read_text().replace("DDPTrainer", f"{backend}Trainer")
    Path("grpo.py").write_text(code)
    run_script(Path("grpo.py").resolve(), *flags, ranks=ranks).ok()


@pytest.mark.slow
def test_grpo_raises_the_reward_and_continues_under_another_backend():
    run_grpo("CPU", 1, "--output_dir=one", "--stop_at_step=4", "--log_every=1")
    run_grpo("FSDP", 2, "--output_dir=run", "--stop_at_step=2", "--log_every=1")
    run_grpo("DeepSpeed", 2, "--output_dir=run", "--stop_at_step=4", "--zero_stage=3")
    assert series("run", "train/reward") == pytest.approx(series("one", "train/reward"))
    run_grpo("DDP", 1, "--output_dir=run", "--stop_at_step=100")
    assert series("run", "train/reward")[0] < 0.2 and series("run", "eval/reward")[-1] > 0.5
