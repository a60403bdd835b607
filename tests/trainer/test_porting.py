"""What people who come from other trainers look for."""

import json
import re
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


class NeedsEverySample(Toy):
    def compute_metrics(self, outputs):
        self.best = min(getattr(self, "best", 9), len(outputs["loss"]))
        assert len(outputs["loss"]) > 2
        return {"best": self.best}


def test_the_evaluation_is_tried_by_default_and_whole_if_a_few_batches_do_not_do():
    assert train(NeedsEverySample, eval_batch_size=1)["eval/best"] > 2
    with pytest.raises(AssertionError):
        train(NeedsEverySample, "asked", eval_batch_size=1, sanity_eval_batches=2)
    mistyped = type("Mistyped", (Toy,), {"compute_metrics": lambda self, outputs: outputs["los"]})
    with pytest.raises(KeyError, match="los"):
        train(mistyped, "slip")
    assert rows("slip", "train/loss") == []


class ReadOnce(IterableDataset):
    def __init__(self):
        self.samples = iter(make_samples(9))

    def __iter__(self):
        return self.samples


def test_the_trial_takes_no_samples_from_a_stream_that_can_be_read_only_once():
    class Task(NeedsEverySample):
        def build_dataset(self, split):
            return ReadOnce() if split == "eval" else super().build_dataset(split)

    assert train(Task, eval_batch_size=2, max_epochs=1)["eval/best"] == 9


class LightningModule(nn.Module):
    """Stands in for Lightning's class, which benchmarks/ports.py tries."""

    global_step = 0

    def on_train_batch_end(self): ...

    def on_before_optimizer_step(self): ...

    def configure_optimizers(self): ...

    def training_step(self): ...

    def on_test_end(self): ...


class Lit(Net, LightningModule):
    def training_step(self, batch):
        return mean_loss(self, batch) * self.ramp

    @property
    def ramp(self):
        return self.global_step / 10

    def on_train_batch_end(self): ...

    def on_before_optimizer_step(self): ...

    def configure_optimizers(self): ...

    def on_test_end(self): ...


def test_a_lightning_module_is_refused_with_each_hook_that_would_never_run():
    class Unported(Toy):
        def build_model(self):
            return Lit()

        def training_step(self, model, batch):
            return model.training_step(batch)

    with pytest.raises(trainer.TrainerError) as refusal:
        train(Unported)
    assert "Nothing would call on_train_batch_end, on_before_optimizer_step." in str(refusal.value)
    assert "global_step would stay 0" in str(refusal.value)

    class CallsTheHook(trainer.Callback):
        def on_step_end(self, trainer, updated):
            trainer.model.on_train_batch_end()

    class Ported(Toy):
        def build_model(self):
            return type("Mended", (Lit,), {"on_before_optimizer_step": None})()

        def build_callbacks(self):
            return [CallsTheHook()]

    train(Ported, **IN_ORDER)
    assert difference("run", plain_loop()[0]) < 1e-5

    class HasAHelper(Ported):
        def training_step(self, model, batch):
            return ramp_of(model) * mean_loss(model, batch)

    class LosesItsScheduler(Ported):
        def build_model(self):
            model = super().build_model()
            type(model).configure_optimizers = lambda self: lr_scheduler.StepLR
            return model

    for task, cause in [(HasAHelper, "would stay 0"), (LosesItsScheduler, "would be lost")]:
        with pytest.raises(trainer.TrainerError, match=cause):
            train(task, task.__name__)


def ramp_of(module):
    return module.global_step / 10


def test_dotted_flags_set_one_key_over_a_flag_a_file_or_the_saved_run(monkeypatch):
    monkeypatch.setenv("SAMESTEP_BACKEND", "cpu")

    def arguments(*flags):
        return build_trainer(Toy, None, flags).config.optimizer_args

    Path("a.yaml").write_text("optimizer_args: {eps: 0.1, amsgrad: true}")
    assert arguments("--optimizer_args.eps", "1e-6", "-c", "a.yaml") == {
        "eps": 1e-6,
        "amsgrad": True,
    }
    nested = [
        "--optimizer_args.a.b=-1",
        "--optimizer_args",
        "{a: {c: x}}",
        "--optimizer_args.d",
        "1",
        "2",
    ]
    assert arguments(*nested) == {"a": {"b": -1, "c": "x"}, "d": [1, 2]}
    train(optimizer="adamw", optimizer_args={"amsgrad": True}, stop_at_step=1)
    assert arguments("--output_dir=run", "--optimizer_args.eps=0.5") == {
        "amsgrad": True,
        "eps": 0.5,
    }
    for flag, cause in [
        ("--seed.a=1", "not a mapping"),
        ("--optimiser_args.a=1", "Did you mean optimizer_args"),
        ("--optimizer_args.a", "needs a value"),
    ]:
        with pytest.raises(trainer.TrainerError, match=cause):
            arguments(flag)


def test_help_leads_with_the_programs_own_flags(capsys):
    def explained(*flags):
        with pytest.raises(SystemExit):
            build_trainer(Toy, None, flags)
        text = capsys.readouterr().out
        assert "--weight_decay" in text
        return re.findall(r"^  --(\w+)(?: \(default.*)?$", text, re.M)

    own = [
        n for n in Toy.config_class.__dataclass_fields__ if not hasattr(trainer.TrainConfig(), n)
    ]
    usual = explained("--help")
    assert usual[: len(own) + 1] == [*own, "output_dir"] and len(usual) <= len(own) + 13
    assert sorted(explained("--help", "all")) == sorted(Toy.config_class.__dataclass_fields__)


def test_a_trainer_takes_the_launchs_backend_unless_it_names_one(monkeypatch):
    named = type("Named", (Toy, trainer.DDPTrainer), {})
    assert Toy.backend == ("ddp" if torch.cuda.is_available() else "cpu")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert Toy.backend == "ddp"
    monkeypatch.setenv("SAMESTEP_BACKEND", "fsdp")
    assert Toy().engine_class().__name__ == "FSDPEngine" and named.backend == "ddp"
