"""Fine-tuning, through real transformers and peft."""

import csv
import datetime
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from harness import difference, on_ranks, series, weights
from networks.causal_lm import target_logits
from tasks.finetune import Finetune, answers_match
from tiny_models import TEMPLATE, labelled_tokens, make_model, write_records, write_sums
from toy import build, call, fit
from utils.data.chat_template import ChatTemplate
from utils.data.conversations import read_conversations
from utils.data.options import ReadOptions
from utils.data.packing import PadExamples
from utils.data.ragged import Ragged
from utils.data.tables import read_table


def settings_for(kind, **changes):
    model = make_model(kind, kind)
    return {
        "pretrained_model": model,
        "train_data": write_sums(),
        "eval_data": write_sums("eval.jsonl", 5),
        "global_batch_size": 5,
        "micro_batch_size": 2,
        "optimizer": "sgd",
        "learning_rate": 0.1,
        "warmup": 0,
        "max_length": 64,
        **changes,
    }


def exported_loss(folder, data):
    """The held-out loss, from the export alone, by transformers' own loss."""
    import peft

    is_adapter = Path(folder, "adapter_config.json").exists()
    auto = peft.AutoPeftModelForCausalLM if is_adapter else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(folder).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    total = count = 0
    for record in map(json.loads, Path(data).read_text().splitlines()):
        asked = record["question"] + "\n"
        if tokenizer.chat_template:
            asked = f"<user>{record['question']}</s>\n<assistant>"
        prompt, answer = (
            tokenizer(text)["input_ids"] for text in (asked, record["answer"] + "</s>")
        )
        labels = torch.tensor([[-100] * len(prompt) + answer])
        total += model(torch.tensor([prompt + answer]), labels=labels).loss.item() * len(answer)
        count += len(answer)
    return total / count


RECOMPUTED_LORA = {"lora_rank": 2, "lora_dropout": 0.1, "activation_checkpointing": True}


@pytest.mark.parametrize(
    ("lora", "kind"),
    [
        ({}, "llama"),
        pytest.param({}, "gpt2", marks=pytest.mark.slow),
        pytest.param({}, "opt", marks=pytest.mark.sweep),
        pytest.param(RECOMPUTED_LORA, "llama", marks=pytest.mark.gpu),
        pytest.param(RECOMPUTED_LORA, "gpt2", marks=pytest.mark.sweep),
        pytest.param(RECOMPUTED_LORA, "opt", marks=pytest.mark.slow),
    ],
)
def test_same_step_resume_across_backends_and_export(kind, lora):
    settings = settings_for(kind, global_batch_size=3, optimizer_args={"momentum": 0.5}, **lora)
    fit("cpu", 1, "one", Finetune, **settings).ok()
    for step, backend in enumerate(["fsdp", "ddp", "zero2"], 1):
        fit(backend, 2, "many", Finetune, stop_at_step=step, **settings).ok()
    fit("zero3", 2, "many", Finetune, **settings).ok()
    assert difference("one", "many") < 1e-5
    assert all("lora_" in name for name in weights("many")) == bool(lora)
    loss = on_ranks(1, exported_loss, "many/export", "eval.jsonl").ok().results[0]
    assert loss == pytest.approx(series("many", "eval/loss")[-1], abs=1e-5)


@pytest.mark.parametrize(
    "options",
    [{}, {"lora_rank": 2}, {"lora_rank": 2, "merge_lora": True, "lora_targets": ["q_proj"]}],
)
def test_added_tokens_survive_the_export(options):
    settings = settings_for("llama", added_tokens=["####"], **options)
    fit("cpu", 1, "one", Finetune, **settings).ok()
    fit("zero3", 2, "run", Finetune, **settings).ok()
    assert difference("one", "run") < 1e-5
    assert transformers.AutoTokenizer.from_pretrained("run/export")("####")["input_ids"] == [257]
    loss = on_ranks(1, exported_loss, "run/export", "eval.jsonl").ok().results[0]
    assert loss == pytest.approx(series("run", "eval/loss")[-1], abs=1e-5)


def test_adapters_refuse_another_base():
    settings = settings_for("llama", lora_rank=2)
    fit("cpu", 1, "run", Finetune, stop_at_step=1, **settings).ok()
    make_model("llama", "llama", seed=1)
    fit("fsdp", 2, "run", Finetune, **settings).refused("another base model")


class ShowsWhoLoads(Finetune):
    def build_model(self):
        model = super().build_model()
        print("holds weights:", any(not parameter.is_meta for parameter in model.parameters()))
        return model


@pytest.mark.parametrize("backend", ["fsdp", "zero3"])
def test_only_rank_0_loads_a_model_that_will_be_sharded(backend):
    outcome = fit(backend, 2, "run", ShowsWhoLoads, **settings_for("llama", max_steps=1)).ok()
    assert ["holds weights: True" in output for output in outcome.outputs] == [True, False]


@pytest.mark.slow
def test_a_model_overfits_two_samples_and_then_stops_on_every_backend():
    records = [{"prompt": "a", "response": "=1"}, {"prompt": "bcd", "response": "longer one"}]
    data = write_records("two.jsonl", records)
    settings = dict(
        pretrained_model=make_model("llama", "llama", hidden_size=32),
        predict_data=data,
        max_new_tokens=30,
    )
    fit(
        "cpu",
        1,
        "run",
        Finetune,
        train_data=data,
        eval_fraction=0,
        max_steps=120,
        learning_rate=0.01,
        save_every=0,
        **settings,
    ).ok()
    shutil.rmtree("llama")
    sampled = []
    for backend, ranks in [("cpu", 1), ("ddp", 2), ("fsdp", 3), ("zero3", 2)]:
        predict = dict(output_dir="run", eval_batch_size=1 if ranks > 1 else 2, **settings)
        outcome = on_ranks(ranks, call, "predict", backend, Finetune, **predict).ok()
        assert outcome.results[0]["prediction"] == ["=1", "longer one"]
        assert "exact_match 1" in outcome.output
        predict.update(temperature=3.0, eval_batch_size=1)
        sampled.append(
            on_ranks(ranks, call, "predict", backend, Finetune, **predict)
            .ok()
            .results[0]["prediction"]
        )
    assert all(each == sampled[0] != ["=1", "longer one"] for each in sampled)
    with open("run/predictions.csv", newline="") as file:
        assert [row["actual"] for row in csv.DictReader(file)] == ["'=1", "longer one"]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "opt"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_packed_samples_cannot_see_each_other(kind, attention):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        make_model(kind, kind), attn_implementation=attention
    )

    def last_three(*examples):
        tokens = torch.tensor(sum(examples, [])).numpy()
        positions = torch.cat([torch.arange(len(example)) for example in examples]).numpy()
        row = {"input_ids": tokens, "targets": tokens, "position_ids": positions}
        return target_logits(model, PadExamples(0, is_packed=len(examples) > 1)([row]))[-3:]

    assert torch.equal(last_three([1, 2], [7, 8, 9]), last_three([5, 6], [7, 8, 9]))
    assert torch.allclose(last_three([1, 2], [7, 8, 9]), last_three([7, 8, 9]), atol=1e-6)


@pytest.mark.parametrize(
    "option",
    [
        {"packing": True, "max_length": 128},
        {"micro_batch_tokens": 70},
        {"global_batch_tokens": 9999},
    ],
)
def test_packing_and_token_budgets_leave_the_update_alone(option):
    settings = settings_for("llama", global_batch_size=11, max_epochs=2)
    fit("cpu", 1, "plain", Finetune, **settings).ok()
    fit("ddp", 2, "run", Finetune, **{**settings, **option}).ok()
    assert difference("plain", "run") < 1e-5


@pytest.mark.quick
@pytest.mark.parametrize(
    ("kind", "record", "learned"),
    [
        ("gpt2", {"Prompt": "hi", "Completion": "yo"}, "yo</s>"),
        ("llama", {"instruction": "add", "input": "1 2", "output": "3é"}, "3é</s>"),
        ("llama", {"instruction": "add", "instances": [{"input": "1 2", "output": "3"}]}, "3</s>"),
        (
            "llama",
            {
                "messages": [
                    {"role": r, "content": c}
                    for r, c in zip(["system", *["user", "assistant"] * 2], "sabcd", strict=True)
                ]
            },
            "b</s>d</s>",
        ),
    ],
)
def test_the_loss_is_on_the_responses_and_their_closing_token(kind, record, learned):
    tokenizer = transformers.AutoTokenizer.from_pretrained(make_model(kind, kind))
    table = read_table(write_records("one.jsonl", [record]), ReadOptions())
    ((_, place, conversation),) = read_conversations(table, None, None, needs_response=True)
    tokens, is_response = ChatTemplate(tokenizer).encode_example(conversation, place)
    assert (
        tokenizer.decode([t for t, keep in zip(tokens, is_response, strict=True) if keep])
        == learned
    )


def test_responses_that_are_cut_off_are_counted(capsys):
    settings = settings_for("gpt2", eval_data=None)
    build("cpu", Finetune, **{**settings, "max_length": 5}).prepare_data()
    assert (
        "left out 4 examples whose response begins after --max_length 5" in capsys.readouterr().out
    )
    fit("ddp", 2, "run", Finetune, **{**settings, "max_length": 2}).refused(
        "No example has a response"
    )


def test_a_model_that_cannot_be_loaded_gets_one_clear_message():
    fit("cpu", 1, "a", Finetune, pretrained_model="no/such-model", train_data=write_sums()).refused(
        "Cannot load no/such-model", "spelling", "gated"
    )
    settings = settings_for("gpt2")
    Path("gpt2/model.safetensors").rename("gpt2/pytorch_model.bin")
    fit("fsdp", 2, "b", Finetune, **settings).refused("pickles are never loaded")
    fit(
        "cpu", 1, "c", Finetune, **settings_for("opt", lora_rank=1, lora_targets=["q_proj", "typo"])
    ).refused("typo is no layer")


def test_each_response_can_be_an_example_and_the_first_is_shown(capsys):
    messages = [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate("abcd")]
    settings = settings_for("llama", train_data=write_records("a.jsonl", [{"messages": messages}]))
    folder = build("cpu", Finetune, example_per_response=True, **settings).prepare("train")[0]
    assert [(row >= 0).sum() for row in map(Ragged(folder, "targets").__getitem__, (0, 1))] == [
        2,
        2,
    ]
    build("cpu", Finetune, **settings).prepare_data()
    assert "<assistant>[[b</s>]]\\n<user>c</s>\\n<assistant>[[d</s>]]" in capsys.readouterr().out


class Tomorrow(Finetune):
    def first_day(self):
        return datetime.date.today() + datetime.timedelta(days=1)


def test_a_run_whose_template_has_the_date_resumes_tomorrow():
    Path("dated.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + TEMPLATE)
    settings = settings_for("llama", chat_template="dated.jinja")
    build("cpu", Finetune, output_dir="run", stop_at_step=1, **settings).fit()
    for name in ("run", "new"):
        build("cpu", Tomorrow, output_dir=name, **settings).fit()
    assert difference("run", "new") > 0


def test_generation_settings_reach_every_rank_and_the_export():
    Path("own.jinja").write_text(TEMPLATE.replace("</s>", "<|end|>"))
    settings = settings_for("llama", chat_template="own.jinja", added_tokens=["<|end|>"])
    own = {"eos_token_id": [5, 0], "repetition_penalty": 5.0, "top_p": 0.9}
    Path("llama/generation_config.json").write_text(json.dumps(own))
    build("cpu", Finetune, output_dir="run", **settings).fit()
    exported = transformers.AutoModelForCausalLM.from_pretrained("run/export").generation_config
    assert (exported.eos_token_id, exported.repetition_penalty) == ([5, 0, 257], 5.0)

    shutil.rmtree("llama")
    predict = dict(output_dir="run", predict_data="eval.jsonl", max_new_tokens=4)

    def predicted(**options):
        return build("cpu", Finetune, **predict, **options).predict()["prediction"]

    greedy = predicted()
    sharded = on_ranks(2, call, "predict", "fsdp", Finetune, **predict).ok()
    assert sharded.results[0]["prediction"] == greedy and "repetition_penalty" in sharded.output
    assert predicted(generation_options={"repetition_penalty": 1.0}) != greedy
    narrow = predicted(temperature=2.0, generation_options={"top_p": 1e-6})
    assert narrow == greedy != predicted(temperature=2.0)
    with pytest.raises(ValueError, match="Set --temperature"):
        predicted(generation_options={"top_p": 0.5})


class LosesItsOriginal(Finetune):
    def export(self, weights, folder):
        shutil.rmtree("llama")
        super().export(weights, folder)


def test_the_export_keeps_the_generation_settings_of_an_original_that_is_gone():
    settings = settings_for("llama", max_steps=1)
    Path("llama/generation_config.json").write_text(json.dumps({"repetition_penalty": 5.0}))
    build("cpu", LosesItsOriginal, output_dir="run", **settings).fit()
    exported = json.loads(Path("run/export/generation_config.json").read_text())
    assert exported["repetition_penalty"] == 5.0


def test_training_goes_on_from_an_adapters_folder():
    options = {"lora_options": {"use_dora": True, "use_rslora": True}, "added_tokens": ["####"]}
    build("cpu", Finetune, output_dir="a", **settings_for("llama", lora_rank=2, **options)).fit()
    adapter = json.loads(Path("a/export/adapter_config.json").read_text())
    assert options["lora_options"].items() <= adapter.items()
    settings = settings_for("llama", pretrained_model="a/export", eval_at_start=True)
    fit("fsdp", 2, "b", Finetune, **settings).ok()
    first, last = series("b", "eval/loss")
    assert last < first == pytest.approx(series("a", "eval/loss")[-1], abs=1e-5)
    assert exported_loss("b/export", "eval.jsonl") == pytest.approx(last, abs=1e-5)
    with pytest.raises(ValueError, match="whose r is 2, not 3"):
        build("cpu", Finetune, output_dir="c", lora_rank=3, **settings).fit()


@pytest.mark.quick
def test_exact_match_compares_the_final_number():
    assert answers_match("2 and 3\n#### 1,200.0 apples 7", "so\n#### 1200")
    assert answers_match("first 5, then 72.", "#### 72")
    assert not answers_match("72 then #### 7", "#### 72") and not answers_match("none", "#### 72")


@pytest.mark.quick
def test_exact_match_takes_no_markdown_heading_for_a_final_number():
    assert answers_match("#### Steps\nStir.", "#### Steps\nStir.")
    assert not answers_match("#### 1. Burn it", "#### 1. Stir it")


@pytest.mark.quick
def test_a_closing_that_cannot_stop_generation_is_named():
    Path("own.jinja").write_text(TEMPLATE.replace("</s>", "<|end|>"))
    settings = settings_for("llama", chat_template="own.jinja")
    for added in ([], ["<|end|>"]):
        _, entry = build("cpu", Finetune, added_tokens=added, **settings).prepare("train")
        assert any("--added_tokens" in line for line in entry["report"]) == (not added)


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_an_adapter_is_not_merged_into_tied_embeddings(target):
    settings = settings_for("llama", lora_rank=2, lora_targets=[target], merge_lora=True)
    with pytest.raises(ValueError, match="Leave out --merge_lora"):
        build("cpu", Finetune, output_dir="run", **settings).fit()


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_the_export_has_both_trained_embeddings_where_one_is_adapted(target):
    untied = make_model("llama", "untied", tie_word_embeddings=False)
    options = dict(lora_rank=2, lora_targets=[target], added_tokens=["####"])
    for name, start in (("a", untied), ("b", "a/export")):
        settings = settings_for("llama", pretrained_model=start, learning_rate=1.0, **options)
        build("cpu", Finetune, output_dir=name, **settings).fit()
        last = series(name, "eval/loss")[-1]
        assert exported_loss(f"{name}/export", "eval.jsonl") == pytest.approx(last, abs=1e-5)


@pytest.mark.quick
def test_exact_match_leaves_the_reasoning_out():
    assert answers_match("<think>\n\n</think>\n\nParis", "Paris")
    assert answers_match("#### 5? No.</think>#### 7", "<think>Hm.</think>#### 7")
    assert not answers_match("<think>Paris</think>Rome", "<think>Paris</think>Paris")


def test_a_change_to_the_config_that_an_adapter_cannot_hold_is_named(capsys):
    settings = settings_for("llama", lora_rank=2, model_config={"rms_norm_eps": 0.1})
    for merge in (False, True):
        build(
            "cpu", Finetune, output_dir="run", merge_lora=merge, audit_export=merge, **settings
        ).fit()
        assert ("rms_norm_eps 0.1 changes" in capsys.readouterr().out) != merge


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"lora_bias": True}, "cannot be merged"),
        ({"alora_invocation_tokens": [5]}, "cannot be merged"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "cannot be merged"),
        ({"modules_to_save": ["norm", "typo"]}, "modules_to_save typo is no layer"),
    ],
)
def test_lora_options_that_cannot_be_honoured_are_refused_before_training(options, words):
    settings = settings_for("llama", lora_rank=2, lora_options=options, merge_lora=True)
    with pytest.raises(ValueError, match=words):
        build("cpu", Finetune, output_dir="run", **settings).fit()
    assert not list(Path("run").glob("checkpoints/*"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"chat_template": "absent.jinja"}, "--chat_template takes"),
        ({"chat_template": TEMPLATE.replace("/", "") * 3}, "--chat_template takes"),
        ({"model_config": {"rms_norm_eps": "small"}}, "--model_config cannot set rms_norm_eps"),
    ],
)
def test_a_bad_template_file_or_config_value_is_named(options, words):
    with pytest.raises(ValueError, match=words):
        build("cpu", Finetune, output_dir="run", **settings_for("llama", **options)).fit()


def test_generation_ends_at_a_stop_string():
    build("cpu", Finetune, output_dir="run", **settings_for("llama")).fit()
    predict = dict(output_dir="run", predict_data="eval.jsonl", max_new_tokens=4)
    forced = {"sequence_bias": [[[65], 100.0]]}  # the token of "a"
    for options, text in ((forced, "aaaa"), (forced | {"stop_strings": ["aa"]}, "aa")):
        run = build("cpu", Finetune, generation_options=options, **predict)
        assert set(run.predict()["prediction"]) == {text}


def test_adapters_that_start_at_a_token_are_not_packed():
    settings = settings_for("llama", lora_rank=2, lora_options={"alora_invocation_tokens": [5]})
    with pytest.raises(ValueError, match="Leave out --packing"):
        build("cpu", Finetune, output_dir="run", packing=True, **settings).fit()


def test_adapters_on_a_base_that_lacks_weights_are_refused():
    """Those would be random and frozen, and the export would draw them anew."""
    settings = settings_for("llama", lora_rank=2, model_config={"num_hidden_layers": 3})
    with pytest.raises(ValueError, match=r"lacks model\.layers\.\d"):
        build("cpu", Finetune, output_dir="run", **settings).fit()


def test_a_config_that_does_not_fit_the_weights_is_named():
    settings = settings_for("llama", model_config={"intermediate_size": 7})
    with pytest.raises(ValueError, match="have other shapes"):
        build("cpu", Finetune, output_dir="run", **settings).fit()


def test_the_z_loss_is_trained_on_and_not_evaluated():
    changes = dict(z_loss=0.5, max_steps=1, learning_rate=0, global_batch_size=11)
    settings = settings_for("llama", **changes) | {"eval_data": "sums.jsonl"}
    fit("cpu", 1, "run", Finetune, **settings).ok()
    model = transformers.AutoModelForCausalLM.from_pretrained("llama")
    examples = labelled_tokens("llama", "sums.jsonl")
    logits = torch.cat([model(x).logits[:, :-1][y[:, 1:] >= 0] for x, y in examples])
    added = series("run", "train/loss")[0] - series("run", "eval/loss")[0]
    assert added == pytest.approx(0.5 * logits.logsumexp(-1).square().mean().item(), rel=1e-5)
