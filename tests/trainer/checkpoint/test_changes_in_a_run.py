"""What a run or its caller changes on the way is still so at the next launch."""

from collections import deque
from pathlib import Path

import pytest
import torch

import trainer
from harness import difference, saved_steps
from toy import Toy, build
from trainer import TrainerError
from trainer.metrics.loggers import LOGGERS

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def without_curves(monkeypatch):
    monkeypatch.delitem(LOGGERS, "curves", raising=False)


def with_callback(**hooks):
    callback = type("Mine", (trainer.Callback,), {k: staticmethod(v) for k, v in hooks.items()})
    return type("Task", (Toy,), {"build_callbacks": lambda self: [callback()]})


def fit(folder, task=Toy, **settings):
    return build("cpu", task, output_dir=folder, **settings).fit()


def replace_optimizer(trainer, updated):
    if trainer.step == 2:
        trainer.optimizer = torch.optim.SGD(trainer.model.blocks.parameters(), 0.01, momentum=0.9)


class Remembers(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, 0.1)
        self.history = deque([1.0], 3)

    def step(self):
        self.history.append(self.history[-1] / 2)
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                weight.grad *= sum(self.history)
        super().step()


CHANGES = {
    "frozen at the start, and unfrozen later": with_callback(
        on_start=lambda t: t.model.blocks.requires_grad_(False),
        on_step_end=lambda t, _: t.step == 2 and t.model.blocks.requires_grad_(True),
    ),
    "another optimizer": with_callback(on_step_end=replace_optimizer),
    "a deque": type("Task", (Toy,), {"build_optimizer": lambda _, m: Remembers(m.parameters())}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_resume_ends_where_an_unbroken_run_does(change):
    fit("unbroken", CHANGES[change], max_steps=6, scheduler="cosine")
    for stop in (2, 4, None):
        fit("run", CHANGES[change], max_steps=6, scheduler="cosine", stop_at_step=stop)
    assert difference("run", "unbroken") == 0


def test_a_run_that_a_callback_finished_stays_finished_until_it_is_extended():
    task = with_callback(on_epoch_end=lambda t: setattr(t, "is_finishing", True))
    assert fit("run", task, max_epochs=5) == fit("run", task, max_epochs=5)
    assert saved_steps("run") == [4]
    fit("run", task, max_epochs=6)
    assert saved_steps("run")[-1] == 8


def test_an_overwrite_is_undone_by_a_wrong_monitor_after_several_saves():
    fit("first")
    fit("run")
    with pytest.raises(TrainerError, match="monitor eval/los is not logged"):
        fit("run", overwrite=True, monitor="eval/los", monitor_mode="min", save_every=1, seed=1)
    assert difference("run", "first") == 0


def test_a_failed_start_does_not_claim_what_is_put_there_later():
    with pytest.raises(ZeroDivisionError):
        fit("run", type("Task", (Toy,), {"build_dataset": lambda *_: 1 / 0}))
    Path("run/config.yaml").write_text("mine")
    with pytest.raises(TrainerError, match="holds config.yaml, but no run"):
        fit("run")


def test_a_run_does_not_log_among_a_users_files():
    Path("run/logged").mkdir(parents=True)
    Path("run/logged/mine.txt").write_text("mine")
    with pytest.raises(TrainerError, match="mine.txt is not its own"):
        fit("run", with_callback(on_epoch_end=lambda t: t.log_text("note", "text")))


def test_other_weights_are_scored_and_then_trained(monkeypatch):
    base = fit("base", learning_rate=0.02)
    job = build("cpu", output_dir="run", init_from="base")
    assert job.evaluate()["eval/loss"] == pytest.approx(base["eval/loss"])
    tuned = job.fit()
    assert Path("run/baseline/eval.json").exists() and not Path("run/eval.json").exists()
    assert tuned["eval/loss"] == fit("direct", init_from="base")["eval/loss"]
    monkeypatch.chdir("direct")
    elsewhere = build("cpu", output_dir="../run", init_from="../base", mode="eval").evaluate()
    assert elsewhere["eval/loss"] == pytest.approx(tuned["eval/loss"])


def test_a_setting_that_is_assigned_its_default_again_is_not_inherited():
    job = build("cpu", output_dir="run", weight_decay=0.5)
    config = job.config
    job.fit()
    config.weight_decay = type(config).weight_decay
    with pytest.raises(TrainerError, match="weight_decay 0.5 ->"):
        type(job)(config).fit()


def test_a_finished_run_is_not_reported_for_another_folder_of_data():
    task = type("Task", (Toy,), {"prepare_data": lambda self: self.config.train_data})
    fit("run", task, train_data="fold-1")
    with pytest.raises(TrainerError, match="train_data fold-1 -> fold-2"):
        fit("run", task, train_data="fold-2")


def test_the_average_logs_under_its_own_name_and_is_not_taken_from_plain_weights():
    class Notes(Toy):
        def compute_metrics(self, outputs):
            metrics = super().compute_metrics(outputs)
            self.log_text("score", str(metrics))
            return metrics

    fit("run", Notes, ema_decay=0.5)
    assert len({path.read_text() for path in Path("run/logged").rglob("*.txt")}) == 2
    with pytest.raises(TrainerError, match="holds the plain weights"):
        build("cpu", init_from="run/model.safetensors", use_ema=True).evaluate()
