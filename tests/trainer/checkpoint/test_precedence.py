"""Flags, then files, then the checkpoint's own settings, then the defaults."""

import enum
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

from harness import difference, saved_steps
from tiny import Config, Tiny, command, files, launch
from trainer import TrainConfig, TrainerError
from trainer.config import better_direction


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


def test_a_direction_stays_with_its_monitor(capsys):
    launch(monitor="eval/loss")
    assert "monitor_mode: null" in Path("run/config.yaml").read_text()
    Path("a.yaml").write_text("monitor: eval/loss\nmonitor_mode: max\n")
    command("-c a.yaml --monitor train/lr")
    assert "lower train/lr is assumed" in (output := capsys.readouterr().out)
    assert "--monitor_mode max" in output


@pytest.mark.quick
def test_the_usual_metrics_have_their_direction():
    rising = "rougeL rouge1 mAP mAP@50 mIoU IoU Dice pearson ndcg@10 PSNR reward top5_acc F1"
    falling = "loss mape rmse wer dice_loss reward_loss reward/loss perplexity unheard_of"
    for names, direction in ((rising, "max"), (falling, "min")):
        for name in names.split():
            assert better_direction(TrainConfig(monitor=f"eval/{name}")) == direction, name
