"""Promise 3: every sample once, in order."""

import csv
from pathlib import Path

import pytest
import torch
from torch import nn

import trainer
from harness import on_ranks, series, weights
from toy import ENGINES, FOUR, Augmented, Toy, call, fit, make_samples
from trainer.data.predictions import as_cell


class OneWrong(Toy):
    def eval_step(self, model, batch):
        model(batch)
        return {"accuracy": (batch["id"] != 6).float()}


@pytest.mark.parametrize(
    ("backend", "ranks"),
    [
        ("ddp", 1),
        ("ddp", 2),
        pytest.param("ddp", 3, marks=pytest.mark.quick),
        ("fsdp", 3),
        ("zero3", 3),
    ],
)
def test_seven_samples_with_one_wrong_give_six_sevenths(backend, ranks):
    fit(backend, ranks, "run", OneWrong, max_steps=1, eval_batch_size=2).ok()
    assert series("run", "eval/accuracy") == [6 / 7]


class NamedSets(Toy):
    def build_dataset(self, split):
        if split == "eval":
            return {"single": make_samples(1), "sorted": Augmented(make_samples(9))}
        return make_samples(9)

    def eval_loop(self, model, batches):
        outputs = self.gather(self.describe(model, batch) for batch in batches)
        samples = make_samples(len(outputs["id"]))
        assert outputs["id"].tolist() == list(range(len(samples)))
        assert outputs["name"] == [f"sample {sample['id']}" for sample in samples]
        for padded, sample in zip(outputs["padded"], samples, strict=True):
            assert torch.equal(padded[: len(sample["x"])], sample["x"])
        assert isinstance(outputs["padded"], list) == (len(samples) > 2)
        return {"count": len(samples)}

    def describe(self, model, batch):
        model(batch)
        assert not model.training and not torch.is_grad_enabled()
        return {
            "id": batch["id"],
            "padded": batch["x"],
            "name": [f"sample {n}" for n in batch["id"].tolist()],
        }


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero3"])
def test_gather_restores_order_over_ragged_outputs_and_one_sample_on_three_ranks(engine):
    fit(engine, 3, "run", NamedSets, eval_batch_size=2).ok()
    assert (series("run", "eval/single/count"), series("run", "eval/sorted/count")) == ([1], [9])


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_cap_counts_batches_over_all_ranks(ranks):
    fit("ddp", ranks, "run", NamedSets, eval_batch_size=2, max_eval_batches=3).ok()
    assert series("run", "eval/sorted/count") == [6]


class WithBatchNorm(trainer.Trainer):
    x = torch.randn(17, 3, generator=torch.Generator().manual_seed(0)) + 2

    def build_model(self):
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))

    def build_dataset(self, split):
        return list(self.x)

    def training_step(self, model, batch):
        return model(batch * (float("nan") if self.step == 2 else 1)).square().mean()

    def eval_step(self, model, batch):
        return {"output": model(batch)[:, 0]}


@pytest.mark.parametrize("engine", ENGINES)
def test_with_batch_norm_the_logged_metric_is_that_of_the_saved_weights(engine):
    # The last batch is one sample, which leaves two ranks with padding. Step 2 is NaN.
    settings = dict(global_batch_size=8, max_epochs=2, activation_checkpointing=engine == "ddp")
    fit(engine, 3, "run", WithBatchNorm, **settings).ok()
    model = WithBatchNorm.build_model(None).eval()
    model.load_state_dict(weights("run"))
    assert series("run", "eval/output")[-1] == pytest.approx(
        model(WithBatchNorm.x).mean().item(), abs=1e-6
    )
    assert model[1].num_batches_tracked == 3


class Predicts(Toy):
    def predict_step(self, model, batch):
        text = [f'=SUM({n}),\n"é"' for n in batch["id"].tolist()]
        return {"id": batch["id"], "text": text, "scores": model(batch)[:, 0, :2]}


@pytest.mark.parametrize(("backend", "ranks"), FOUR)
def test_predictions_come_once_and_in_order(backend, ranks):
    trained = fit("cpu", 1, "run", Predicts).ok().results[0]
    settings = dict(output_dir="run", eval_batch_size=3)
    returned = on_ranks(ranks, call, "predict", backend, Predicts, **settings).ok().results[-1]
    with open("run/predictions.csv", newline="", encoding="utf-8-sig") as file:
        written = list(csv.DictReader(file))
    assert [int(row["id"]) for row in written] == returned["id"].tolist() == list(range(7))
    assert written[2]["text"] == '\'=SUM(2),\n"é"' and returned["scores"].shape == (7, 2)
    evaluated = on_ranks(ranks, call, "evaluate", backend, Predicts, **settings).ok().results[-1]
    assert evaluated["eval/loss"] == pytest.approx(trained["eval/loss"], abs=1e-5)


def test_one_object_trains_evaluates_and_predicts_from_python():
    from toy import build

    mine = build("cpu", Predicts, overwrite=True)
    assert mine.fit()["eval/loss"] == mine.evaluate()["eval/loss"]
    assert (
        len(mine.predict()["id"]) == 7 and Path(mine.output_dir, "curves.png").stat().st_size > 5000
    )


@pytest.mark.quick
@pytest.mark.parametrize(
    ("value", "cell"),
    [
        (-1.5, "-1.5"),
        ("-1", "-1"),
        ("-1+A1", "'-1+A1"),
        (" @x", "' @x"),
        ("+1", "+1"),
        ("+1+A1", "'+1+A1"),
        (None, ""),
        (torch.tensor([1, 2]), "[1, 2]"),
    ],
)
def test_text_stays_text_in_a_spreadsheet(value, cell):
    assert as_cell(value) == cell


class BatchMean(Toy):
    def eval_step(self, model, batch):
        return {"loss": self.training_step(model, batch)}


class LeavesEarly(Toy):
    def eval_loop(self, model, batches):
        return self.gather([self.eval_step(model, next(iter(batches)))])


class ForgetsToGather(Toy):
    def eval_loop(self, model, batches):
        return {"ids": sum(batch["id"].sum() for batch in batches)}


def test_mistakes_in_evaluation_are_named():
    fit("ddp", 2, "a", BatchMean).refused("one value for the whole batch")
    fit("ddp", 2, "b", LeavesEarly, eval_batch_size=1).refused("exactly one output for each batch")
    assert "differs between ranks" in fit("ddp", 2, "c", ForgetsToGather).ok().output
    assert "this is a baseline" in on_ranks(1, call, "evaluate", "cpu").ok().output


class FrozenNorm(WithBatchNorm):
    def build_model(self):
        model = super().build_model()
        model[1].requires_grad_(False).eval()
        return model


def test_a_frozen_part_stays_in_eval_mode():
    fit("cpu", 1, "run", FrozenNorm, max_epochs=3).ok()
    assert weights("run")["1.num_batches_tracked"] == 0


def test_the_best_accuracy_is_the_highest():
    output = fit("cpu", 1, "run", OneWrong, monitor="eval/accuracy").ok().output
    assert "best by  max eval/accuracy" in output


class RunsOverOtherSamples(trainer.Callback):
    def on_start(self, trainer):
        def step(model, batch):
            assert not model.training and not torch.is_grad_enabled()
            model(batch)
            return {"id": batch["id"], "batch_size": [len(batch["id"])] * len(batch["id"])}

        outputs = trainer.run_over(Augmented(make_samples(11)), step, batch_size=4)
        assert outputs["id"].tolist() == list(range(11))
        assert sorted(outputs["batch_size"]) == [3] * 3 + [4] * 8
        assert trainer.model.training and trainer.config.max_eval_batches == 1
        print("ran over all")


class WithOtherSamples(Toy):
    def build_callbacks(self):
        return [RunsOverOtherSamples()]


@pytest.mark.parametrize(("backend", "ranks"), [("cpu", 1), ("fsdp", 2)])
def test_run_over_gives_every_rank_all_samples_in_order(backend, ranks):
    outcome = fit(backend, ranks, "run", WithOtherSamples, max_steps=1, max_eval_batches=1).ok()
    assert all("ran over all" in output for output in outcome.outputs)
