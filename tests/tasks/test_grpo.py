"""GRPO, beside a plain loop on the responses that it has sampled."""

import csv
import json
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from harness import difference, on_ranks, rows, series, weights, with_marks
from networks.attention import PADDED, use_attention
from networks.decoding import Decoding, continue_prompts, draw
from tasks import probes
from tasks.grpo import GRPO
from tiny_models import make_model, write_records, write_sums
from toy import call, fit

REWARDS = """
import json, os

def letters(prompt, response, **columns):
    with open("calls.jsonl", "a") as file:
        file.write(json.dumps([prompt, response, columns]) + "\\n")
    return 0.5 if prompt.startswith("0") else sum(map(str.isalpha, response))

def short(prompt, response, answer):
    return len(response) < len(answer)

def breaks(prompt, response, **columns):
    return 1 / 0 if prompt.startswith("3") else 0

def swapped(response, answer):
    return 0

def nothing(prompt, response):
    return None
"""


def settings_for(kind="llama", **changes):
    Path("rewards.py").write_text(REWARDS)
    model = make_model(kind, kind, initializer_range=0.3)
    # With many stop tokens, the responses end at different lengths.
    transformers.GenerationConfig(eos_token_id=list(range(30))).save_pretrained(model)
    return {
        "pretrained_model": model,
        "train_data": write_sums(count=5),
        "eval_fraction": 0,
        "reward": ["rewards.py:letters", "rewards.py:short"],
        "reward_weights": [1, 0.0],
        "group_size": 4,
        "max_new_tokens": 10,
        "temperature": 0.8,
        "global_batch_size": 5,
        "micro_batch_size": 2,
        "max_steps": 2,
        "optimizer": "sgd",
        "learning_rate": 0.05,
        "scheduler": "constant",
        "warmup": 0,
        "max_grad_norm": 0,
        "log_every": 1,
        **changes,
    }


class Recorded(GRPO):
    def sample_groups(self, questions, model):
        groups = super().sample_groups(questions, model)
        if self.world.is_main:
            pairs = zip(questions, groups, strict=True)
            found = [[q.tokens, [[r.tokens, r.scores["reward"]] for r in g]] for q, g in pairs]
            Path(f"sampled-{self.step}.json").write_text(json.dumps(found))
        return groups


def plain_loop(name, updates, kl_weight):
    model, reference = (transformers.AutoModelForCausalLM.from_pretrained(name) for _ in "ab")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    def log_shares(model, prompt, response):
        logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1] / 0.8
        return logits.log_softmax(-1)[range(len(response)), response]

    for step in (1, 2):
        samples = []
        for prompt, group in json.loads(Path(f"sampled-{step}.json").read_text()):
            rewards = torch.tensor([reward for _, reward in group])
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
            for (response, _), advantage in zip(group, advantages, strict=True):
                fixed = [log_shares(each, prompt, response).detach() for each in (model, reference)]
                samples.append((prompt, response, advantage, *fixed))
        for _ in range(updates):
            losses = []
            for prompt, response, advantage, old, first in samples:
                new = log_shares(model, prompt, response)
                ratio = (new - old).exp()
                gain = torch.min(ratio * advantage, ratio.clamp(0.95, 1.1) * advantage)
                losses.append(kl_weight * ((first - new).exp() - (first - new) - 1) * ratio - gain)
            optimizer.zero_grad()
            torch.cat(losses).mean().backward()
            optimizer.step()
    return {name: model.get_parameter(name) for name in weights("run")}


@pytest.mark.parametrize(
    ("backend", "kind", "updates", "kl_weight"),
    with_marks(
        [("fsdp", "llama", 2, 0.1), ("ddp", "llama", 1, 0), ("zero3", "gpt2", 2, 0.1)],
        slow=[("zero3", "gpt2", 2, 0.1)],
        gpu=[("fsdp", "llama", 2, 0.1)],
    ),
)
def test_it_takes_a_plain_loops_steps_and_scores_each_response_once(
    backend, kind, updates, kl_weight
):
    options = dict(updates_per_batch=updates, kl_weight=kl_weight)
    settings = settings_for(kind, clip_range=0.05, clip_range_high=0.1, **options)
    fit(backend, 2, "run", Recorded, **settings).ok()
    assert difference(plain_loop(kind, updates, kl_weight), "run") < 1e-5

    calls = [json.loads(line) for line in Path("calls.jsonl").read_text().splitlines()]
    assert len(calls) == 2 * 5 * 4
    assert all(
        prompt == columns["question"] and "answer" in columns for prompt, _, columns in calls
    )
    sampled = [
        each for _, group in json.loads(Path("sampled-2.json").read_text()) for each in group
    ]
    row = rows("run", "train/reward")[-1]
    assert row["train/reward"] == pytest.approx(sum(reward for _, reward in sampled) / 20)
    assert row["train/response_length"] == pytest.approx(sum(len(t) for t, _ in sampled) / 20)
    assert row["train/tied_share"] >= 0.19 and 0 < row["train/unfinished_share"] < 1
    if kl_weight:
        assert row["train/kl"] > 0 and row["train/clipped_share"] > 0
    assert "response" in Path("run/logged/train/responses/step-00000002.csv").read_text()


def test_the_same_bits_on_any_ranks_and_across_a_resume():
    changes = dict(deterministic=True, lora_rank=2, kl_weight=0.1, max_steps=3, learning_rate=0.5)
    settings = settings_for(eval_data="sums.jsonl", eval_batch_size=2, **changes)
    fit("cpu", 1, "one", GRPO, **settings).ok()
    fit("fsdp", 3, "many", GRPO, stop_at_step=2, **settings).ok()
    fit("ddp", 2, "many", GRPO, **settings).ok()
    assert difference("one", "many") == 0
    for name in ("train/reward", "train/kl", "eval/reward"):
        assert series("one", name) == series("many", name)
    assert series("one", "train/kl")[0] == 0 < series("one", "train/kl")[-1]
    assert all("lora_" in name for name in weights("one"))


@pytest.mark.slow
def test_a_quantized_base_and_prediction_with_the_same_sampler():
    settings = settings_for(lora_rank=2, quantize="nf4", kl_weight=0.1)
    fit("cpu", 1, "one", GRPO, **settings).ok()
    fit("fsdp", 2, "many", GRPO, **settings).ok()
    assert difference("one", "many") < 1e-5
    options = dict(
        output_dir="many", eval_data="sums.jsonl", predict_data="sums.jsonl", temperature=0
    )
    on_ranks(1, call, "evaluate", "cpu", GRPO, **options).ok()
    predicted = on_ranks(2, call, "predict", "fsdp", GRPO, eval_batch_size=2, **options).ok()
    with open("many/logged/eval/responses/eval.csv", encoding="utf-8-sig", newline="") as file:
        evaluated = [row["response"].lstrip("'") for row in csv.DictReader(file)]
    assert [text.lstrip("'") for text in predicted.results[0]["prediction"]] == evaluated


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "own"),
    [("bloom", {}), ("gpt_neo", dict(attention_types=[[["global", "local"], 1]], window_size=36))],
)
def test_a_model_that_the_shortcuts_do_not_fit_takes_a_plain_loops_steps(kind, own):
    settings = settings_for(clip_range=0.05, clip_range_high=0.1)
    layers = {"n_layer": 2, "n_head": 4} if kind == "bloom" else {"num_layers": 2, "num_heads": 4}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=257, hidden_size=16, **layers, **own
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("llama")
    transformers.GenerationConfig(do_sample=True, min_p=0.999).save_pretrained("llama")
    fit("fsdp", 2, "run", Recorded, **settings).ok()
    assert max(series("run", "train/tied_share")) < 1
    assert difference(plain_loop("llama", 1, 0), "run") < 1e-5


def test_a_rewards_failure_names_the_sample_on_every_rank():
    settings = settings_for(reward_weights=[])
    outcome = fit("ddp", 2, "run", GRPO, **settings | {"reward": ["rewards.py:breaks"]})
    outcome.refused("sums.jsonl, line 4", "ZeroDivisionError", "rewards.py, line")
    fit("cpu", 1, "run", GRPO, **settings | {"reward": ["rewards.py:nothing"]}).refused("None")
    fit("cpu", 1, "run", GRPO, **settings | {"reward": ["rewards.py:a"]}).refused("no function a")
    outcome = fit("cpu", 1, "run", GRPO, **settings | {"reward": ["rewards.py:swapped"]})
    outcome.refused("function(prompt, response, **columns)")


def test_the_built_in_rewards():
    records = [{"prompt": "a", "answer": "#### 4"}, {"prompt": "b", "answer": "x"}]
    changes = dict(reward=["exact_match", "format"], reward_weights=[1, 0.5], max_steps=1)
    settings = settings_for(train_data=write_records("two.jsonl", records), **changes)
    fit("cpu", 1, "run", SaysFour, response_format=r"It is \d", **settings).ok()
    row = rows("run", "train/reward")[0]
    assert (row["train/reward/exact_match"], row["train/reward/format"]) == (0.5, 1)
    assert row["train/reward"] == 1


class SaysFour(GRPO):
    def decode(self, tokens):
        return "It is 4"


def tiny(kind):
    name = make_model(kind, kind, initializer_range=0.3)
    return transformers.AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_decoding_gives_generates_greedy_tokens_and_drops_the_rows_that_end(kind):
    model, stops = tiny(kind), list(range(0, 257, 25))
    assert probes.find_shortcuts(model) == probes.Shortcuts(True, True)
    prompts = [list(range(40 + n, 43 + 3 * n)) for n in (*range(9), 2, 2)]
    settings = dict(max_new_tokens=70, do_sample=False, eos_token_id=stops, pad_token_id=0)
    expected = [
        model.generate(torch.tensor([p]), **settings)[0, len(p) :].tolist() for p in prompts
    ]
    if kind == "llama":
        use_attention(model, PADDED)
    sizes = []
    model.get_input_embeddings().register_forward_hook(lambda _, x, __: sizes.append(len(x[0])))

    def greedy(logits, uniforms):
        return logits.argmax(-1, keepdim=True)

    assert continue_prompts(model, prompts, torch.zeros(11, 70), stops, greedy) == expected
    assert sizes[0] == 9 and sizes[-1] < sizes[1]


def test_draws_follow_the_distribution():
    shares = torch.tensor([0.0, 0.5, 0.0, 0.125, 0.375, 0.0])
    uniforms = torch.arange(800, dtype=torch.float64)[:, None] / 800 + 1e-6
    counts = draw(shares.log().expand(800, -1), uniforms)[:, 0].bincount(minlength=6)
    assert counts.tolist() == (800 * shares).tolist()


class Trace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        described = [a.shape if torch.is_tensor(a) else a for a in args if not isinstance(a, list)]
        self.calls.append((str(function), described))
        return function(*args, **kwargs or {})


def test_a_decoding_step_can_be_captured():
    model = tiny("llama")
    use_attention(model, PADDED)
    decoding = Decoding(model, [[5, 6, 7], [8]], torch.rand(2, 9).double(), [0], draw)
    decoding.add_room(8)
    places = {k: v.data_ptr() for k, v in vars(decoding).items() if torch.is_tensor(v)}
    traces = []
    for _ in range(3):
        with Trace() as trace:
            decoding.step()
        traces.append(trace.calls)
    assert traces[0] == traces[1] == traces[2]
    assert not [name for name, _ in traces[0] if "_local_scalar" in name or "nonzero" in name]
    assert places == {name: getattr(decoding, name).data_ptr() for name in places}
