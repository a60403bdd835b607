"""What people who come from other trainers look for."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import IterableDataset

import trainer
from harness import difference, on_ranks, rows, saved_steps, series, weights
from toy import NOISY, Net, Toy, build, collate, fit, make_samples, mean_loss, plain_loop
from trainer.cli import build_trainer
from trainer.metrics.loggers import LOGGERS

pytestmark = pytest.mark.quick
IN_ORDER = dict(sampler="sequential", max_epochs=2)


@pytest.fixture(autouse=True)
def without_curves(monkeypatch):
    monkeypatch.delitem(LOGGERS, "curves", raising=False)


def train(task=Toy, output_dir="run", **settings):
    return build("cpu", task, output_dir=output_dir, **settings).fit()


def losses(state, samples):
    model = Net()
    model.load_state_dict(state)
    return Toy.eval_step(None, model, collate(samples))["loss"].detach()


def test_evaluate_and_predict_take_a_dataset_also_before_training():
    made, samples = build("cpu", output_dir="run", overwrite=True, **IN_ORDER), make_samples(5, 9)
    torch.manual_seed(0)
    initial = losses(Net().state_dict(), samples)
    assert made.evaluate(samples) == pytest.approx({"eval/loss": initial.mean().item()})
    assert torch.allclose(made.predict(samples)["loss"], initial)
    assert made.evaluate()["eval/loss"] > made.fit()["eval/loss"]
    assert difference("run", plain_loop()[0]) < 1e-5

    own, trained = made.evaluate(), losses(weights("run"), samples)
    for each in (made, build("cpu", output_dir="run")):
        scores = each.evaluate(dataset={"test": samples})
        assert scores == pytest.approx({"eval/test/loss": trained.mean().item()})
        assert torch.allclose(each.predict(dataset=samples)["loss"], trained)
    assert json.loads(Path("run/eval.json").read_text()) == {"step": 8, **own}
    assert own == made.evaluate()
    with pytest.raises(trainer.TrainerError, match="no checkpoint"):
        build("cpu", output_dir="mistyped", mode="eval").evaluate()


class ReadsItsFlags(Toy):
    def build_dataset(self, split):
        return make_samples(int(getattr(self.config, f"{split}_data") or 8))


def test_a_path_stands_for_the_flag_in_that_call_alone():
    made = build("cpu", ReadsItsFlags, output_dir="run")
    made.fit()
    assert [len(made.predict(*given)["loss"]) for given in (["3"], [])] == [3, 8]


class BestAtStepFour(Toy):
    def compute_metrics(self, outputs):
        return {"loss": abs(self.step - 4)}

    def export(self, weights, folder):
        (folder / "copy.safetensors").write_bytes(weights.read_bytes())


def test_the_best_weights_can_be_the_final_ones():
    settings = dict(monitor="eval/loss", eval_every=1, early_stopping_patience=2, **IN_ORDER)
    result = fit("fsdp", 2, "run", BestAtStepFour, use_best=True, **settings).ok().results[0]
    assert (result["best/step"], result["best/value"], result["eval/loss"]) == (4, 0, 2)
    assert difference("run", plain_loop(epochs=1)[0]) < 1e-5
    files = [Path("run", name) for name in ("model.safetensors", "export/copy.safetensors")]
    assert files[0].read_bytes() == files[1].read_bytes()
    train(BestAtStepFour, use_best=False)
    assert difference("run", plain_loop(skip=(7, 8))[0]) < 1e-5


class EvaluationLeavesTraces(Toy):
    def build_model(self):
        model = super().build_model()
        model.extra = nn.Embedding(11, 3, max_norm=0.5)
        model.register_buffer("seen", torch.zeros(()))
        return model

    def eval_step(self, model, batch):
        if self.step == 0:
            model.seen += model.extra(batch["x"]).sum() + torch.rand(())
        return super().eval_step(model, batch)


def test_the_trial_evaluation_shows_a_slip_at_once_and_changes_nothing():
    for count in (0, 2):
        train(EvaluationLeavesTraces, str(count), sanity_eval_batches=count, **NOISY)
    assert difference("0", "2") == 0 and rows("0", "eval/loss") == rows("2", "eval/loss")
    mistyped = type("Mistyped", (Toy,), {"eval_step": lambda self, model, batch: batch["lable"]})
    with pytest.raises(KeyError, match="lable"):
        train(mistyped, "slip", sanity_eval_batches=1)
    assert rows("slip", "train/loss") == []


def test_a_time_limit_saves_and_the_same_command_goes_on():
    assert "Continue with" in fit("ddp", 2, "run", stop_after_minutes=1e-9, **IN_ORDER).ok().output
    assert saved_steps("run") == [1]
    train(stop_after_minutes=10)
    assert difference("run", plain_loop()[0]) < 1e-5


@pytest.mark.parametrize(
    ("every", "steps"), [(2, [8, 12]), (0.5, [2, 4, 6, 8, 10, 12]), (1.5, [6, 12]), (0.1, None)]
)
def test_evaluating_by_epochs(every, steps):
    for stop in (3, None):
        train(max_epochs=3, eval_every_epochs=every, stop_at_step=stop)
    assert [row["step"] for row in rows("run", "eval/loss")] == (steps or [*range(1, 13)])


class NotesEpochs(trainer.Callback):
    def on_epoch_end(self, run):
        run.ends.append((run.epoch, run.step))


def test_the_epoch_end_hook():
    task = type("Task", (Toy,), {"ends": [], "build_callbacks": lambda self: [NotesEpochs()]})
    train(task, max_steps=9)
    assert task.ends == [(0, 4), (1, 8)]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(make_samples(26))


class Streams(Toy):
    def build_dataset(self, split):
        return Stream() if split == "train" else None


@pytest.mark.parametrize("task", [Toy, Streams])
def test_drop_last(task):
    train(task, drop_last=True, **IN_ORDER)
    assert difference("run", plain_loop(samples=make_samples(24))[0]) < 1e-5


def test_overfitting_one_batch_also_across_a_resume():
    for stop in (3, None):
        train(overfit_batches=1, stop_at_step=stop, **IN_ORDER)
    assert difference("run", plain_loop(epochs=8, samples=make_samples(8))[0]) < 1e-5


def test_quiet_leaves_only_notices_and_warnings(capsys):
    train(quiet=True, keep_every=100)
    assert (
        capsys.readouterr().out
        == "Notice: --keep_every has no effect, as the run ends at step 4.\n"
    )
    trainer.notify("afterwards")
    assert capsys.readouterr().out == "afterwards\n"


class ReturnsAnOutput(Toy):
    def training_step(self, model, batch):
        from transformers.modeling_outputs import MoeCausalLMOutputWithPast

        loss = mean_loss(model, batch)
        return MoeCausalLMOutputWithPast(loss, 2 * loss, model(batch), hidden_states=(loss,))


def test_a_hugging_face_output_is_a_loss():
    train(ReturnsAnOutput, **IN_ORDER)
    assert difference("run", plain_loop()[0]) < 1e-5
    assert series("run", "train/aux_loss") == pytest.approx([2 * each for each in plain_loop()[1]])


class HasLightningsKeys(Toy):
    def build_scheduler(self, optimizer, total_steps):
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"scheduler": scheduler, "monitor": "val", "strict": False, "name": "rate"}


def test_lightnings_scheduler_keys(capsys):
    train(HasLightningsKeys, **IN_ORDER)
    assert series("run", "train/rate") == 8 * [0.1]
    assert capsys.readouterr().out.count("The monitor val is not logged") == 1


@pytest.mark.parametrize(
    ("flag", "hint"),
    [("--lr", "--learning_rate"), ("--gradient_accumulation_steps", "--micro_batch_size")],
)
def test_another_trainers_flag_gets_a_hint(flag, hint):
    with pytest.raises(trainer.TrainerError, match=hint):
        build_trainer(type("Mine", (Toy, trainer.CPUTrainer), {}), None, [flag, "2"])


def process_groups_after_each_run(backend):
    counts = []
    for number in range(2):
        build(backend, output_dir=str(number), max_steps=1).fit()
        counts.append(len(torch.distributed.distributed_c10d._world.pg_map))
    return counts


@pytest.mark.parametrize("backend", ["fsdp", "zero2"])
def test_a_sweep_piles_up_no_process_groups(backend):
    first, second = on_ranks(2, process_groups_after_each_run, backend).ok().results[0]
    assert second == first
