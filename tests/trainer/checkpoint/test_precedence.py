"""Flags, then files, then the checkpoint's own settings, then the defaults."""

import copy
import enum
import inspect
import pickle
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest
import torch

from harness import difference, saved_steps
from tiny import Config, Tiny, command, files, launch
from trainer import CPUTrainer, TrainConfig, TrainerError, setting
from trainer.cli import build_trainer
from trainer.config import better_direction, chosen_names, traits_of
from trainer.run.settings import merge_settings


def test_the_order_of_precedence(capsys):
    command("--output_dir run --alpha 2 --log_every 7 --max_bad_steps 7 --stop_at_step 1")
    Path("a.yaml").write_text("log_every: 8\nmax_bad_steps: 8\n")
    command("--output_dir run --log_every 9 -c a.yaml")
    stored = Path("run/config.yaml").read_text().splitlines()
    assert {"log_every: 9", "max_bad_steps: 8", "alpha: 2.0", "seed: 0"} <= set(stored)
    assert "Settings from the checkpoint: alpha 2.0." in capsys.readouterr().out


@pytest.mark.parametrize(
    "resume",
    [
        launch,
        lambda: command("--output_dir run"),
        lambda: Tiny(replace(Config(), output_dir="run", save_every=1, max_epochs=2)).fit(),
    ],
)
def test_a_resume_keeps_the_checkpoints_that_were_to_be_kept(resume):
    launch(keep_last=0, save_every=1, max_epochs=2, stop_at_step=4)
    resume()
    assert saved_steps("run") == [1, 2, 3, 4, 5, 6]


def test_an_explicit_value_counts_even_if_it_is_the_default():
    trained = launch(alpha=2, keep_last=0, save_every=1)["eval/loss"]
    assert launch("evaluate")["eval/loss"] == trained != launch("evaluate", alpha=1.0)["eval/loss"]
    launch(max_epochs=2, keep_last=2)
    assert saved_steps("run") == [5, 6]


class Colour(enum.Enum):
    red = 1
    blue = 2


@dataclass
class Rich(Config):
    colour: Colour = Colour.red
    place: Path | None = None
    shape: tuple[int, int] = (1, 1)
    table: dict[int, float] = field(default_factory=dict)
    label: str | None = None
    rate: float | None = None

    def __post_init__(self):
        self.rate = self.rate or 0.1


def test_saved_settings_come_back_in_their_own_types():
    task = type("Task", (Tiny,), {"config_class": Rich})
    values = dict(colour=Colour.blue, place=Path("a"), shape=(2, 3), table={4: 0.5})
    values |= dict(label="1.10", rate=0.7)
    launch(task=task, **values)
    again = task(Rich(output_dir="run"))
    again.evaluate()
    assert {name: getattr(again.config, name) for name in values} == values


def test_a_default_that_is_edited_in_the_program_takes_effect():
    @dataclass
    class Longer(Config):
        max_epochs: int | None = 2

    launch()
    launch(task=type("Task", (Tiny,), {"config_class": Longer}))
    assert saved_steps("run") == [3, 6]


def test_one_limit_replaces_the_other():
    launch(max_epochs=1)
    command("--output_dir run --max_steps 5")
    assert saved_steps("run") == [3, 5]


@pytest.mark.parametrize("start", ["init_from", "resume_from"])
def test_the_training_command_evaluates_its_own_result(start):
    base = launch("fit", "base")["eval/loss"]
    line = f"--{start} base --output_dir run --max_epochs 2"
    trained = command(line)["eval/loss"]
    assert command(f"{line} --mode eval", "evaluate")["eval/loss"] == trained != base
    assert launch("evaluate", **{start: "./base"})["eval/loss"] == trained
    assert launch("evaluate", init_from="base/model.safetensors")["eval/loss"] == base


def test_a_finished_run_keeps_its_export_and_takes_no_other_settings():
    first = launch(alpha=2)
    before = files()
    assert launch() == command("--output_dir run --log_every 5") == first
    with pytest.raises(TrainerError, match="alpha 2 -> 3.*own --output_dir"):
        launch(alpha=3)
    with pytest.raises(TrainerError, match="alpha 2 -> 1"):
        Tiny(replace(Config(output_dir="run"), alpha=1.0)).fit()
    assert files() == before


def test_the_first_command_does_not_finish_a_half_done_extension():
    launch(max_epochs=1)
    launch(max_epochs=3, stop_at_step=5)
    with pytest.raises(TrainerError, match="max_epochs was 3 and is now 1"):
        launch(max_epochs=1)
    launch()
    launch("fit", "whole", max_epochs=3)
    assert difference("run", "whole") == 0


def test_weights_that_are_copied_elsewhere_bring_their_settings():
    trained = launch(alpha=2)["eval/loss"]
    shutil.copytree("run/checkpoints/step-00000003", "copy")
    shutil.copy("run/model.safetensors", "copy.safetensors")
    shutil.rmtree("run")
    for source in ("copy", "copy.safetensors"):
        assert launch("evaluate", None, init_from=source)["eval/loss"] == trained
        assert command(f"--mode eval --init_from {source}", "evaluate")["eval/loss"] == trained


def test_each_checkpoint_is_evaluated_with_its_own_settings():
    first = launch(alpha=2)["eval/loss"]
    launch(alpha=3, max_epochs=2)
    assert launch("evaluate", init_from="run/checkpoints/step-00000003")["eval/loss"] == first
    Path("run/checkpoints/step-00000006/model-00000.safetensors").write_text("damaged")
    assert command("--mode eval --output_dir run", "evaluate")["eval/loss"] == first


def test_what_would_leave_out_samples_is_not_inherited(capsys):
    trained = launch(max_eval_batches=1, skip_rows=1)["eval/loss"]
    assert command("--output_dir run --mode eval", "evaluate")["eval/loss"] != trained
    assert "--max_eval_batches 1 is not applied" in capsys.readouterr().out
    assert len(launch("predict", predict_data="new.csv")["loss"]) == 6
    assert "--skip_rows 1 is not applied" in capsys.readouterr().out


def test_a_direction_stays_with_its_monitor():
    launch(monitor="eval/loss")
    assert "monitor_mode: null" in Path("run/config.yaml").read_text()
    Path("a.yaml").write_text("monitor: eval/loss\nmonitor_mode: max\n")
    with pytest.raises(TrainerError, match="train/lr does not say"):
        command("-c a.yaml --monitor train/lr")


@pytest.mark.quick
def test_the_usual_metrics_have_their_direction():
    rising = "rougeL rouge1 mAP mAP@50 mIoU IoU Dice pearson ndcg@10 PSNR reward top5_acc F1"
    rising += " error_detection_f1 accuracy/0 lm_eval/gsm8k/exact_match/strict"
    falling = "loss mape rmse wer dice_loss reward_loss reward/loss perplexity loss/web"
    for name in ("neg_log_likelihood", "neg_loss", "false_match_rate", "success/steps"):
        with pytest.raises(TrainerError, match="does not say"):
            better_direction(TrainConfig(monitor=f"eval/{name}"))
    for names, direction in ((rising, "max"), (falling, "min")):
        for name in names.split():
            assert better_direction(TrainConfig(monitor=f"eval/{name}")) == direction, name


def merged(config, mode="train"):
    return merge_settings(config, mode, "cpu", torch.device("cpu"), has_trained=False)


@pytest.mark.quick
def test_a_merge_leaves_its_argument_alone_and_takes_back_an_earlier_merge():
    launch(output_dir="base", alpha=2)
    config = Config(init_from="base", precision="auto", debug=True, num_workers=2)
    before = copy.deepcopy(config)
    scoring = merged(config, "eval")
    assert config == before and chosen_names(config) == chosen_names(before)
    assert (scoring.alpha, scoring.precision, scoring.num_workers) == (2, "fp32", 0)
    assert chosen_names(scoring) == {"init_from", "precision", "debug", "num_workers"}

    scoring.debug, scoring.max_epochs = False, 5
    training = merged(scoring)
    assert (training.alpha, training.num_workers, training.max_epochs) == (1, 2, 5)


@pytest.mark.quick
def test_an_assignment_counts_as_chosen_and_what_post_init_works_out_does_not():
    config = Rich("task", seed=0)
    config.alpha = 3
    config.table[1] = 0.5
    for each in (config, copy.copy(config), pickle.loads(pickle.dumps(config))):
        assert each.rate == 0.1 and chosen_names(each) == {"task", "seed", "alpha", "table"}
    assert list(inspect.signature(Rich).parameters)[:2] == ["task", "mode"]
    assert vars(config).keys() == Rich.__dataclass_fields__.keys()


@pytest.mark.quick
def test_one_trainer_overwrites_once_and_is_then_extended():
    launch(alpha=2)
    job = Tiny(Config(output_dir="run", overwrite=True, keep_last=0))
    job.fit()
    job.evaluate()
    job.config.max_epochs = 2
    job.fit()
    assert saved_steps("run") == [3, 6] and job.config.alpha == 1
    job.config.overwrite, job.config.max_epochs = True, 1
    job.fit()
    assert saved_steps("run") == [3]


@dataclass
class Marked(Config):
    note: str = setting("", changes_result=False)
    fold: int = setting(0, may_change_on_resume=False)
    token: str = setting("", is_inherited=False, changes_result=False)
    buckets: int = setting(1, backends=("ddp",))


@dataclass
class OtherDefaults(Marked):
    note: str = "other"
    fold: int = setting(1, kw_only=True)


@pytest.mark.quick
def test_a_users_field_says_how_a_run_treats_it():
    task = type("Task", (Tiny,), {"config_class": OtherDefaults})
    first = launch(task=task, token="secret", fold=2)
    assert launch(task=task, note="new", log_every=2) == first
    again = merged(OtherDefaults(output_dir="run"))
    assert (again.fold, again.token) == (2, "")
    with pytest.raises(TrainerError, match="fold was 2 and is now 3"):
        launch(task=task, fold=3, max_epochs=2)
    with pytest.raises(TrainerError, match="--buckets has no effect on the cpu backend"):
        launch(task=task, buckets=2)


@pytest.mark.quick
def test_a_scripts_config_joined_to_a_tasks_keeps_the_traits_of_both():
    @dataclass
    class Scripts(TrainConfig):
        colour: str = setting("red", shapes_export=True)
        log_every: int = 3

    script = type("Script", (CPUTrainer,), {"config_class": Scripts})
    task = type("Task", (Tiny,), {"config_class": OtherDefaults})
    traits = traits_of(type(build_trainer(script, {"task": task}, []).config))
    assert traits["colour"].shapes_export and not traits["fold"].may_change_on_resume
    assert not traits["log_every"].changes_result and not traits["note"].changes_result


@pytest.mark.quick
def test_a_damaged_checkpoints_settings_are_not_resumed_with():
    launch(alpha=2, keep_last=0)
    launch(alpha=3, max_epochs=2, weight_decay=0.5, stop_at_step=5)
    Path("run/checkpoints/step-00000005/model-00000.safetensors").write_text("damaged")
    launch(max_epochs=2)
    launch("fit", "whole", alpha=2, max_epochs=2)
    assert difference("run", "whole") == 0


@pytest.mark.quick
def test_a_launch_that_began_with_a_damaged_checkpoints_precision_stops():
    trained = launch()["eval/loss"]
    launch(max_epochs=2, precision="bf16")
    Path("run/checkpoints/step-00000006/model-00000.safetensors").write_text("damaged")
    with pytest.raises(TrainerError, match="Add --precision fp32"):
        launch("evaluate")
    assert launch("evaluate", precision="fp32")["eval/loss"] == trained
