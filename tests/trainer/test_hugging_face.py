"""A script for Hugging Face's Trainer, ported in the plain way, works on its first run."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import trainer
from harness import on_ranks, series, weights
from toy import call, fit

transformers = pytest.importorskip("transformers")
from tiny_models import make_model  # noqa: E402

pytestmark = pytest.mark.oldest


def make_samples(count):
    generator = np.random.default_rng(count)
    lengths = generator.integers(3, 12, count)
    return [
        {
            "input_ids": (ids := generator.integers(1, 200, length).tolist()),
            "labels": [-100 if token % 5 == 0 else token % 3 for token in ids],
            "words": ["a"] * (length // 2),
            "weight": [0.5, 0.5],
        }
        for length in lengths
    ]


@dataclass
class Config(trainer.TrainConfig):
    change: str | None = None
    global_batch_size: int = 6
    micro_batch_size: int | None = 2
    eval_batch_size: int | None = 3
    learning_rate: float = 0.03


class Tagger(trainer.Trainer):
    config_class = Config

    def build_dataset(self, split):
        return make_samples(12 if split == "train" else 8)

    def build_collator(self):
        tokenizer = transformers.AutoTokenizer.from_pretrained("base", pad_token="</s>")
        return transformers.DataCollatorForTokenClassification(tokenizer)

    def build_model(self):
        model = load("base", num_labels=3)
        if self.config.change == "head":
            model.classifier = nn.Sequential(nn.Linear(16, 3))
        if self.config.change == "activation":
            model.roberta.encoder.layer[0].intermediate.intermediate_act_fn = nn.Sigmoid()
        if self.config.change == "lora without its head":
            import peft

            return peft.get_peft_model(model, peft.LoraConfig(r=2))
        if self.config.change == "lora":
            import peft

            return peft.get_peft_model(model, peft.LoraConfig(task_type="TOKEN_CLS", r=2))
        return model

    def training_step(self, model, batch):
        assert batch.pop("weight").sum(1).tolist() == [1] * len(batch["labels"])
        return model(**batch).loss

    def eval_step(self, model, batch):
        del batch["weight"]
        return {"logits": model(**batch).logits, "labels": batch["labels"]}

    def compute_metrics(self, outputs):
        logits, labels = outputs["logits"], outputs["labels"]
        is_tagged = (labels != -100) & (labels >= 0)
        in_numpy = np.argmax(logits, axis=2)[is_tagged] == np.asarray(labels)[is_tagged]
        in_torch = logits.argmax(-1)[is_tagged] == labels[is_tagged]
        by_rows = [(a.argmax(1) == b)[b != -100] for a, b in zip(logits, labels, strict=True)]
        assert in_numpy.tolist() == in_torch.tolist() == torch.cat(by_rows).tolist()
        return {"accuracy": in_torch.float().mean()}


def load(folder, **changes):
    return transformers.AutoModelForTokenClassification.from_pretrained(folder, **changes)


def scores_of(model):
    """Of one sample at a time, without any padding."""
    samples = make_samples(8)
    with torch.no_grad():
        logits = torch.cat(
            [model.eval()(torch.tensor([s["input_ids"]])).logits[0] for s in samples]
        )
    labels = torch.tensor([label for sample in samples for label in sample["labels"]])
    is_right = (logits.argmax(1) == labels)[labels != -100]
    return [nn.functional.cross_entropy(logits, labels).item(), is_right.float().mean().item()]


@pytest.mark.parametrize(
    ("backend", "change"), [("ddp", None), ("fsdp", None), ("fsdp", "lora"), ("zero3", None)]
)
def test_it_trains_scores_and_exports(backend, change):
    make_model("roberta", "base")
    output = fit(backend, 2, "run", Tagger, change=change).ok().output
    assert "the columns 'words'," in output and "Warning" not in output
    if change:
        import peft

        exported = peft.PeftModel.from_pretrained(load("base", num_labels=3), "run/export")
    else:
        exported = load("run/export")
        assert exported.config.architectures == ["RobertaForTokenClassification"]
    logged = series("run", "eval/loss") + series("run", "eval/accuracy")
    assert logged == pytest.approx(scores_of(exported), abs=1e-5)
    assert transformers.AutoTokenizer.from_pretrained("run/export").pad_token == "</s>"


@pytest.mark.parametrize("change", ["head", "activation", "lora without its head"])
def test_a_model_that_from_pretrained_would_not_give_back_gets_no_export(change):
    make_model("roberta", "base")
    output = fit("cpu", 1, "run", Tagger, change=change).ok().output
    assert "there is no export" in output and weights("run")
    assert not Path("run/export").exists()


class CallsTwice(Tagger):
    def eval_step(self, model, batch):
        model(input_ids=batch["input_ids"].flip(1), labels=batch["labels"])
        return super().eval_step(model, batch)


def test_two_losses_for_a_batch_give_no_eval_loss():
    make_model("roberta", "base")
    metrics = fit("cpu", 1, "run", CallsTwice).ok().results[0]
    assert "eval/accuracy" in metrics and "eval/loss" not in metrics


class Causal(Tagger):
    def build_model(self):
        return transformers.AutoModelForCausalLM.from_pretrained("base")

    def compute_metrics(self, outputs):
        return {}


def test_a_causal_models_loss_is_the_same_for_any_batch_size_and_its_tie_is_kept():
    make_model("llama", "base")
    fit("cpu", 1, "run", Causal).ok()
    whole = on_ranks(1, call, "evaluate", "cpu", Causal, output_dir="run", eval_batch_size=8)
    assert whole.ok().results[0]["eval/loss"] == pytest.approx(series("run", "eval/loss")[0])
    exported = transformers.AutoModelForCausalLM.from_pretrained("run/export")
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    assert exported.lm_head.weight.equal(weights("run")["lm_head.weight"])
