"""Slips that Python accepts are named."""

import re
from dataclasses import dataclass

import pytest
import torch

from harness import series
from tasks import TASKS
from toy import Config, Toy, build, fit, make_samples
from trainer import Callback, TrainerError
from trainer.audits.class_mistakes import check_config_class, check_hook_names
from trainer.task import Task


class Undecorated(Config):
    learning_rate: float = 0.5


@dataclass
class Unannotated(Config):
    learning_rate = 0.5


@pytest.mark.quick
@pytest.mark.parametrize(
    ("config_class", "words"),
    [(Undecorated, "Put @dataclass"), (Unannotated, "`learning_rate: float = 0.5`")],
)
def test_a_default_that_would_be_ignored_is_refused(config_class, words):
    with pytest.raises(TrainerError, match=words):
        build("cpu", type("Mine", (Toy,), {"config_class": config_class})).fit()


class Ported(Callback):
    def on_train_batch_end(self, *_): ...


@dataclass
class WithAConstant(Config):
    hidden = 3


class Misspelt(Toy):
    config_class = WithAConstant

    def build_optimiser(self, model): ...

    def configure_optimizers(self): ...

    def validation_step(self, model, batch): ...

    def on_step_end(self, trainer, updated): ...

    def compute_loss(self, model, batch):
        return super().training_step(model, batch)

    def training_step(self, model, batch):
        return self.compute_loss(model, batch)

    def build_callbacks(self):
        return [Ported()]


@pytest.mark.quick
def test_a_misspelt_or_ported_hook_is_named_with_the_right_one(capsys):
    build("cpu", Misspelt, max_steps=1).fit()
    output = capsys.readouterr().out
    assert dict(re.findall(r"nothing calls \w+\.(\w+)\. The hook is named (.*)\.", output)) == {
        "build_optimiser": "build_optimizer",
        "configure_optimizers": "build_optimizer",
        "validation_step": "eval_step",
        "on_step_end": "on_step_end, in a Callback",
        "on_train_batch_end": "on_step_end",
    }
    assert "WithAConstant.hidden is no flag" in output


@pytest.mark.quick
def test_the_shipped_tasks_get_no_warning(capsys):
    for task in TASKS.values():
        check_config_class(task.config_class)
        check_hook_names(task, Task, Callback)
    assert capsys.readouterr().out == ""


@pytest.mark.quick
def test_a_dataset_is_not_taken_for_keep():
    class Predicts(Toy):
        def predict_step(self, model, batch):
            return {"id": batch["id"]}

    assert build("cpu", Predicts).predict(make_samples(3))["id"].tolist() == [0, 1, 2]


class CountsByItself(Toy):
    def counts(self, batch):
        return True

    def eval_loop(self, model, batches):
        seen = torch.tensor(sum(len(model(batch)) * self.counts(batch) for batch in batches))
        torch.distributed.all_reduce(seen)
        return {"seen": seen}


class LeavesOutPadding(CountsByItself):
    def counts(self, batch):
        return not self.is_padding


class HoldsATorchmetric(Toy):
    def build_model(self):
        from torchmetrics import SumMetric

        self.seen = SumMetric()
        return super().build_model()

    def eval_loop(self, model, batches):
        self.seen.reset()
        for batch in batches:
            self.seen.update(len(model(batch)))
        return {"seen": self.seen.compute()}


def test_a_torchmetric_does_not_count_a_repeated_batch():
    pytest.importorskip("torchmetrics")
    output = fit("fsdp", 2, "run", HoldsATorchmetric, eval_batch_size=3).ok().output
    assert series("run", "eval/seen") == [7] and "Warning" not in output


def test_a_metric_with_its_own_state_is_warned_of_and_can_be_exact():
    # 7 samples in batches of 3 leave the second rank without a batch in the last round.
    output = fit("fsdp", 2, "wrong", CountsByItself, eval_batch_size=3).ok().output
    assert series("wrong", "eval/seen") == [8] and "self.is_padding" in output
    output = fit("fsdp", 2, "exact", LeavesOutPadding, eval_batch_size=3).ok().output
    assert series("exact", "eval/seen") == [7] and "Warning" not in output
