"""A Hugging Face model's weights keep their meaning: in other runs, in exports and in answers."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from harness import difference, weights
from tasks.finetune import Finetune
from tasks.generation import Prompt, TextGenerator
from tasks.pretrain import Pretrain
from tiny_models import make_model, write_records, write_sums, write_text
from toy import build, fit
from trainer import TrainerError


def tuning(**changes):
    settings = dict(train_data=write_sums(), eval_data=write_sums("eval.jsonl", 5), max_length=64)
    return dict(settings, global_batch_size=4, learning_rate=0.01, max_steps=4) | changes


def run(method, folder, task=Finetune, **settings):
    return getattr(build("cpu", task, output_dir=folder, **settings), method)()


def edit_json(path, change):
    content = json.loads(Path(path).read_text())
    change(content)
    Path(path).write_text(json.dumps(content))


def swap_two_tokens(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["1"], vocabulary["s"] = vocabulary["s"], vocabulary["1"]


def test_weights_are_never_used_with_another_tokenizer_or_config():
    base = make_model("llama", "base")
    expected = run("fit", "run", pretrained_model=base, **tuning())["eval/loss"]
    edit_json("base/config.json", lambda config: config.update(rms_norm_eps=0.5))
    with pytest.raises(TrainerError, match="rms_norm_eps was 1e-06 and is now 0.5"):
        run("fit", "run", max_steps=8)
    edit_json("base/tokenizer.json", swap_two_tokens)
    with pytest.raises(TrainerError, match="another tokenizer"):
        run("fit", "next", init_from="run", **tuning())

    run("fit", "other", pretrained_model=base, **tuning())
    shutil.copytree("run/checkpoints/step-00000004", "alone")
    shutil.rmtree("base")
    for source in ("run", "run/model.safetensors", "alone"):
        found = run("evaluate", "other", init_from=source, eval_data="eval.jsonl")
        assert found["eval/loss"] == expected


@pytest.mark.parametrize("kind", ["lora", "heads"])
def test_training_from_weights_begins_where_they_ended(kind):
    if kind == "lora":
        task, data = Finetune, tuning()
        meaning = dict(pretrained_model=make_model("llama", "base"), lora_rank=2, lora_alpha=64)
    else:
        task, data = Pretrain, dict(train_data=write_text(), max_steps=4, learning_rate=0.02)
        meaning = dict(heads=2, width=16, layers=1, context=8)
    ended = run("fit", "first", task, **data, **meaning)["eval/loss"]
    run("fit", "second", task, **data, init_from="first", eval_at_start=True)
    began = json.loads(Path("second/metrics.jsonl").read_text().splitlines()[0])
    assert began["eval/loss"] == pytest.approx(ended, rel=1e-6)


def test_a_base_whose_config_claims_a_tie_that_its_weights_lack_is_refused():
    base = make_model("llama", "base", tie_word_embeddings=False)
    edit_json("base/config.json", lambda config: config.update(tie_word_embeddings=True))
    with pytest.raises(TrainerError, match="tie_word_embeddings: false"):
        run("fit", "run", pretrained_model=base, **tuning())
    run(
        "fit", "run", pretrained_model=base, model_config={"tie_word_embeddings": False}, **tuning()
    )
    with pytest.raises(TrainerError, match="differ, but the model ties them"):
        run("evaluate", "run", pretrained_model=base, model_config={"tie_word_embeddings": True})


class Unties(Finetune):
    def adapt(self, model):
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        return model


def test_an_output_layer_that_was_untied_is_exported():
    run("fit", "run", Unties, pretrained_model=make_model("llama", "base"), **tuning())
    exported = transformers.AutoModelForCausalLM.from_pretrained("run/export")
    assert difference(exported.state_dict(), weights("run")) == 0


class ChangesTheNorm(Finetune):
    def adapt(self, model):
        model.model.norm.variance_epsilon = 0.1
        return model


def test_an_export_with_other_logits_does_not_count():
    with pytest.raises(TrainerError, match="does not give the trained model's outputs"):
        run("fit", "run", ChangesTheNorm, pretrained_model=make_model("llama", "base"), **tuning())
    assert not Path("run/export").exists()
    run("fit", "run", ChangesTheNorm, audit_export=False)
    assert Path("run/export/config.json").exists()


def test_an_adapter_that_needs_another_config_must_be_merged():
    settings = tuning(lora_rank=2, model_config={"rms_norm_eps": 0.1})
    with pytest.raises(TrainerError, match="--merge_lora"):
        run("fit", "run", pretrained_model=make_model("llama", "base"), **settings)
    run("fit", "run", lora_rank=2, merge_lora=True)
    assert transformers.AutoConfig.from_pretrained("run/export").rms_norm_eps == 0.1


class ChecksItsWeights(Finetune):
    def fit(self):
        last = super().fit()["eval/loss"]
        assert self.run_evaluation()["eval/loss"] == last


@pytest.mark.parametrize(
    "backend",
    ["fsdp", *(pytest.param(name, marks=pytest.mark.slow) for name in ("zero2", "zero3"))],
)
def test_the_audit_of_the_best_average_leaves_a_sharded_model_with_its_last_weights(backend):
    choice = dict(
        eval_every=2, monitor="eval/loss", monitor_mode="max", ema_decay=0.9, use_ema=True
    )
    settings = tuning(pretrained_model=make_model("llama", "base"), **choice)
    fit(backend, 2, "run", ChecksItsWeights, **settings).ok()
    assert json.loads(Path("run/export/samestep.json").read_text()) == {"step": 2, "use_ema": True}


@pytest.mark.parametrize("task", [Finetune, Pretrain])
def test_a_sampled_answer_depends_on_its_row_and_the_seed_alone(task):
    prompts = ["1+1", "what is 22+22?", "1+1", "3", "so what"]
    if task is Finetune:
        settings = tuning(pretrained_model=make_model("llama", "base"))
    else:
        settings = dict(train_data=write_text(), max_steps=1, width=16, layers=1)
    run("fit", "run", task, **settings)
    data = write_records(
        "ask.jsonl", [{"question" if task is Finetune else "text": p} for p in prompts]
    )
    answers = []
    for size in (1, 2, 5):
        options = dict(predict_data=data, temperature=1.0, max_new_tokens=12, eval_batch_size=size)
        answers.append(run("predict", "run", task, **options)["prediction"])
    assert answers[0] == answers[1] == answers[2] and answers[0][0] != answers[0][2]


@pytest.mark.parametrize(
    "options",
    [
        {"min_length": 9},
        {"repetition_penalty": 5.0, "num_beams": 2},
        {"no_repeat_ngram_size": 1, "encoder_repetition_penalty": 1.5},
    ],
)
def test_rules_of_generation_see_no_padding(options):
    model = transformers.AutoModelForCausalLM.from_pretrained(make_model("llama", "base"))
    # The padding token also ends a text, and is made likely, so that each rule has work to do.
    bias = torch.zeros(257).index_fill(0, torch.tensor(0), 0.3)
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits + bias)
    prompts = [[5, 6], [7, 8, 9, 10, 11, 12, 13, 14], [15]]
    expected = []
    for prompt in prompts:
        row = model.generate(torch.tensor([prompt]), max_new_tokens=10, **options)[0].tolist()
        expected.append([*row[len(prompt) :], 0])
    assert generator(0.0, options).generate(model, prompts) == [r[: r.index(0)] for r in expected]


def test_sampling_by_row_has_the_distribution_of_transformers_own():
    model = transformers.AutoModelForCausalLM.from_pretrained(make_model("llama", "base"))
    options = {"top_k": 6, "top_p": 0.7, "min_new_tokens": 1}
    asked = dict(max_new_tokens=1, output_scores=True, return_dict_in_generate=True, do_sample=True)
    scores = model.generate(torch.tensor([[5]]), temperature=0.05, **asked, **options).scores[0][0]
    prompts = [Prompt([5], seed) for seed in range(3000)]
    drawn = torch.tensor(generator(0.05, options, 1).generate(model, prompts))[:, 0]
    shares = torch.bincount(drawn, minlength=257) / len(drawn)
    assert (shares - scores.softmax(0)).abs().max() < 0.03 and 1 < (shares > 0).sum() <= 6


def generator(temperature, options, count=10):
    return TextGenerator(
        max_new_tokens=count,
        temperature=temperature,
        options=options,
        stop_tokens=[0],
        tokenizer=None,
        device=torch.device("cpu"),
        has_other_ranks=False,
    )
