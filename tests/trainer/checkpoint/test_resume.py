"""Promise 2: the same command continues the run, anywhere."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from harness import ROOT, difference, on_ranks, rows, saved_steps, series, weights, with_marks
from toy import (
    BACKENDS,
    EVERYWHERE,
    FOUR,
    NOISY,
    Augmented,
    Toy,
    call,
    fit,
    make_samples,
    plain_loop,
)
from trainer import Callback


@pytest.mark.parametrize(
    ("backend", "ranks"),
    with_marks(
        [("cpu", 1), *((name, 3) for name in BACKENDS if name not in ("cpu", "zero1-offload"))],
        quick=[("cpu", 1)],
        slow=[("fsdp-offload", 3), ("zero2-offload", 3)],
        sweep=[("zero0", 3), ("zero3-offload", 3)],
        gpu=[("cpu", 1), ("ddp", 3), ("fsdp", 3), ("zero3", 3)],
    ),
)
@pytest.mark.oldest
def test_the_same_set_up_resumes_bit_for_bit(backend, ranks):
    settings = {
        **NOISY,
        "log_every": 2,
        "ema_decay": 0.5,
        "num_workers": int(backend in ("cpu", "ddp")),
    }
    fit(backend, ranks, "whole", **settings).ok()
    fit(backend, ranks, "parts", stop_at_step=3, **settings).ok()
    assert saved_steps("parts") == [3] and not Path("parts/model.safetensors").exists()
    assert not rows("parts", "eval/loss")
    fit(backend, ranks, "parts", **settings).ok()
    assert difference("whole", "parts") == 0
    assert series("parts", "step") == series("whole", "step")
    assert series("parts", "eval/ema/loss") == series("whole", "eval/ema/loss")
    assert series("parts", "train/loss") == pytest.approx(series("whole", "train/loss"), abs=1e-12)


@pytest.mark.gpu
@pytest.mark.quick
@pytest.mark.oldest
def test_one_run_is_handed_from_backend_to_backend_in_mid_epoch():
    settings = {**NOISY, "ema_decay": 0.5}  # its weight decay makes two parameter groups
    fit("cpu", 1, "whole", **settings).ok()
    for backend, ranks, step in [("ddp", 2, 1), ("zero3", 3, 3), ("fsdp", 2, 5), ("zero2", 3, 7)]:
        fit(backend, ranks, "parts", stop_at_step=step, **settings).ok()
    fit("cpu", 1, "parts", **settings).ok()
    assert difference("whole", "parts") < 1e-5
    for name in ("train/loss", "train/lr", "eval/ema/loss"):
        assert series("parts", name) == pytest.approx(series("whole", name), abs=1e-5)


@pytest.mark.parametrize("optimizer", ["adagrad", "nadam", "rmsprop", "asgd"])
@pytest.mark.oldest
def test_other_optimizers_cross_backends(optimizer):
    settings = dict(optimizer=optimizer, learning_rate=0.01, micro_batch_size=4)
    fit("cpu", 1, "whole", **settings).ok()
    fit("zero1", 2, "parts", stop_at_step=1, **settings).ok()
    fit("fsdp", 2, "parts", stop_at_step=2, **settings).ok()
    fit("zero3", 2, "parts", **settings).ok()
    assert difference("whole", "parts") < 1e-5


@pytest.mark.parametrize(
    ("backend", "ranks", "settings"),
    [
        ("cpu", 1, {"optimizer": "adafactor"}),
        ("cpu", 1, {"precision": "fp16"}),
        *((name, ranks, {"precision": "bf16", "half_weights": True}) for name, ranks in FOUR),
    ],
)
@pytest.mark.oldest
def test_masters_loss_scale_and_odd_state_resume_bit_for_bit(backend, ranks, settings):
    settings = {**NOISY, **settings}
    fit(backend, ranks, "whole", **settings).ok()
    fit(backend, ranks, "parts", stop_at_step=5, **settings).ok()
    fit(backend, ranks, "parts", **settings).ok()
    assert difference("whole", "parts") == 0


def test_an_unset_micro_batch_size_is_kept():
    fit("ddp", 2, "whole", dropout=0.3).ok()
    fit("ddp", 2, "parts", dropout=0.3, stop_at_step=2).ok()
    fit("cpu", 1, "parts", dropout=0.3).ok()
    assert difference("whole", "parts") < 1e-5


class Announcing(Augmented):
    def __getitem__(self, index):
        print(f"load {index}")
        return super().__getitem__(index)


class AnnouncesLoads(Toy):
    def build_dataset(self, split):
        return Announcing(make_samples(26)) if split == "train" else None


def test_skipping_to_the_position_loads_no_skipped_sample():
    fit("cpu", 1, "run", AnnouncesLoads, sampler="sequential", stop_at_step=2).ok()
    output = fit("cpu", 1, "run", AnnouncesLoads, sampler="sequential").ok().output
    loaded = [int(line[5:]) for line in output.splitlines() if line.startswith("load ")]
    # The dataset's identity takes one reading of a bounded number of samples.
    assert sorted(loaded[:26]) == list(range(26)) and sorted(loaded[26:]) == list(range(16, 26))


@pytest.mark.quick
def test_a_finished_run_says_so_and_can_be_extended():
    fit("cpu", 1, "run", sampler="sequential").ok()
    before = {path: path.stat().st_mtime_ns for path in Path("run").rglob("[!.]*")}
    assert "already finished" in fit("cpu", 1, "run", sampler="sequential").ok().output
    assert before == {path: path.stat().st_mtime_ns for path in Path("run").rglob("[!.]*")}
    fit("cpu", 1, "run", sampler="sequential", max_epochs=2).ok()
    assert difference("run", plain_loop(epochs=2)[0]) < 1e-5


def test_a_run_killed_before_its_final_weights_writes_them_next_time():
    fit("cpu", 1, "run").ok()
    expected = {name: tensor.clone() for name, tensor in weights("run").items()}
    Path("run/model.safetensors").unlink()
    fit("cpu", 1, "run").ok()
    assert difference("run", expected) == 0


@pytest.mark.parametrize(("backend", "ranks"), [("cpu", 1), ("zero2", 2)])
def test_a_new_learning_rate_takes_effect(backend, ranks):
    fit(backend, ranks, "run", scheduler="linear", stop_at_step=2).ok()
    output = fit(backend, ranks, "run", scheduler="linear", learning_rate=0.2).ok().output
    assert series("run", "train/lr") == pytest.approx([0.1, 0.075, 0.1, 0.05])
    assert "learning_rate 0.1 -> 0.2" in output


def test_resuming_from_another_run_and_starting_from_its_weights():
    fit("cpu", 1, "whole", keep_last=0, save_every=3, **NOISY).ok()
    source = "whole/checkpoints/step-00000003"
    fit("ddp", 2, "branch", resume_from=source, stop_at_step=5, **NOISY).ok()
    fit("ddp", 2, "branch", resume_from=source, **NOISY).ok()
    assert difference("whole", "branch") < 1e-5
    assert [row["step"] for row in rows("branch", "train/loss")] == [1, 2, 3, 4, 5, 6, 7, 8]
    fit("cpu", 1, "whole", resume_from=source, **NOISY).refused("did not begin with")
    fit("cpu", 1, "whole", resume_from=source, overwrite=True).refused("would delete")

    for number, start in enumerate(["whole", "whole/model.safetensors"]):
        fit("fsdp", 2, f"new{number}", init_from=start, learning_rate=0, seed=5).ok()
        assert difference("whole", f"new{number}") == 0
        assert series(f"new{number}", "step")[0] == 1


class OneLabelChanged(Toy):
    def build_dataset(self, split):
        samples = super().build_dataset(split)
        samples[5]["y"][0] += 1
        return samples


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"sampler": "sequential"}, "sampler was random"),
        ({"global_batch_size": 4}, "global_batch_size was 8"),
        ({"samples": 27}, "had 26 samples and has 27"),
        ({"task": OneLabelChanged}, "dataset has changed"),
        ({"width": 8}, "had shape"),
        ({"optimizer": "adamw"}, "optimizer was SGD"),
    ],
)
def test_a_change_that_breaks_the_run_is_refused_and_touches_nothing(change, words):
    fit("cpu", 1, "run", stop_at_step=2).ok()
    files = lambda: {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}  # noqa: E731
    before = files()
    fit("ddp", 2, "run", **change).refused(words, "--overwrite")
    assert files() == before


def test_nothing_is_overwritten_unasked():
    Path("run").mkdir()
    Path("run/notes.txt").write_text("mine")
    Path("run/model.safetensors").write_text("mine too")
    fit("cpu", 1, "run").refused("model.safetensors", "Move them")
    Path("run/model.safetensors").unlink()
    fit("cpu", 1, "run", overwrite=True).ok()
    fit("cpu", 1, "run", overwrite=True, seed=1).ok()
    assert series("run", "step") == [1, 2, 3, 4, 4]
    assert Path("run/notes.txt").read_text() == "mine"
    fit("ddp", 2, "run", overwrite=True, optimizer="mistyped").refused()
    assert "already finished" in fit("cpu", 1, "run", seed=1).ok().output


def test_a_flag_that_is_left_out_neither_ends_a_run_nor_loses_its_best():
    watching = dict(eval_every=1, save_every=1, monitor="eval/score", monitor_mode="min")
    fit("cpu", 1, "run", Scripted, max_epochs=2, stop_at_step=5, **watching).ok()
    fit("cpu", 1, "run", Scripted, stop_at_step=6).ok()
    assert saved_steps("run") == [3, 5, 6]
    fit("cpu", 1, "run", Scripted, monitor=None).ok()
    assert saved_steps("run") == [3, 7, 8]


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "truncated": lambda d: (d / "model-00000.safetensors").write_bytes(b"\0" * 9),
    "missing": lambda d: (d / "optimizer.exp_avg-00001.safetensors").unlink(),
    "flipped": lambda d: flip(d / "model-00001.safetensors", -3),
    "flipped state": lambda d: flip(d / "state.json", 200),
    "flipped version": lambda d: flip(d / "manifest.json", 21),
    "no manifest": lambda d: (d / "manifest.json").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside(damage):
    fit("ddp", 2, "run", save_every=3, **NOISY).ok()
    expected = {name: tensor.clone() for name, tensor in weights("run").items()}
    steps = series("run", "step")
    DAMAGE[damage](Path("run/checkpoints/step-00000008"))
    assert "step-00000008 is damaged" in fit("ddp", 2, "run", save_every=3, **NOISY).ok().output
    assert len(list(Path("run/checkpoints").glob("damaged-step-00000008-*"))) == 1
    assert saved_steps("run") == [6, 8] and series("run", "step") == steps
    assert difference("run", expected) == 0


def test_damage_with_nothing_to_fall_back_on_is_an_error():
    fit("ddp", 2, "run", save_every=1, stop_at_step=2, **NOISY).ok()
    DAMAGE["flipped"](Path("run/checkpoints/step-00000002"))
    fit("cpu", 1, "other", resume_from="run/checkpoints/step-00000002", **NOISY).refused("damaged")
    DAMAGE["missing"](Path("run/checkpoints/step-00000001"))
    for _ in range(2):
        fit("ddp", 2, "run", **NOISY).refused(
            "Every checkpoint", "fails its checksum", "is missing"
        )


class Scripted(Toy):
    scores = [5.0, float("nan"), 2.0, 3.0, 4.0, 2.5, 6.0, 1.0]

    def eval_loop(self, model, batches):
        return {"score": self.scores[self.step - 1]}


def test_rotation_spares_the_best_and_the_permanent():
    settings = dict(
        max_steps=7,
        eval_every=1,
        save_every=1,
        keep_every=4,
        monitor="eval/score",
        monitor_mode="min",
    )
    fit("cpu", 1, "run", Scripted, stop_at_step=5, **settings).ok()
    fit("ddp", 2, "run", Scripted, **settings).ok()
    assert saved_steps("run") == [3, 4, 6, 7]
    assert series("run", "eval/score")[1] is None
    assert "step-00000003" in on_ranks(1, call, "evaluate", "cpu", output_dir="run").ok().output


def test_saving_by_epoch_and_by_the_clock():
    fit("cpu", 1, "epochs", max_epochs=5, save_every_epochs=2, keep_last=0).ok()
    assert saved_steps("epochs") == [8, 16, 20]
    fit("ddp", 2, "clock", save_every_minutes=1e-9, keep_last=0).ok()
    assert saved_steps("clock") == [1, 2, 3, 4]


def test_patience_survives_a_resume():
    settings = dict(
        max_steps=8,
        eval_every=1,
        monitor="eval/score",
        monitor_mode="min",
        early_stopping_patience=3,
    )
    fit("cpu", 1, "run", Scripted, stop_at_step=5, **settings).ok()
    fit("ddp", 2, "run", Scripted, **settings).ok()
    assert series("run", "step")[-1] == 6 and Path("run/model.safetensors").exists()
    assert "already finished" in fit("cpu", 1, "run", Scripted, **settings).ok().output


class Counting(Callback):
    seen = ()

    def on_step_end(self, trainer, updated):
        self.seen += (trainer.step,)

    def on_end(self, trainer):
        print("seen", self.seen, trainer.remembered)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class Remembers(Toy):
    remembered = None

    def build_callbacks(self):
        return [*super().build_callbacks(), Counting()]

    def task_state(self):
        return {"labels": {1: "é"}, "limit": float("inf")}

    def load_task_state(self, state):
        self.remembered = state


def test_callback_and_task_state_come_back():
    fit("cpu", 1, "run", Remembers, stop_at_step=2).ok()
    output = fit("cpu", 1, "run", Remembers).ok().output
    assert "seen (1, 2, 3, 4) {'labels': {1: 'é'}, 'limit': inf}" in output


@pytest.mark.parametrize(("backend", "ranks"), EVERYWHERE)
@pytest.mark.oldest
def test_the_moving_average_is_evaluated_and_exported(backend, ranks):
    average = {name: tensor.clone() for name, tensor in plain_loop(epochs=0)[0].items()}

    def update(model):
        for name, tensor in model.state_dict().items():
            average[name] = 0.75 * average[name] + 0.25 * tensor

    plain_loop(after_step=update)
    settings = dict(
        ema_decay=0.75, ema_warmup=False, use_ema=True, sampler="sequential", max_epochs=2
    )
    fit(backend, ranks, "run", **settings).ok()
    assert difference("run", average) < 1e-5
    for source in ({"output_dir": "run", "use_ema": True}, {"init_from": "run/model.safetensors"}):
        scored = on_ranks(1, call, "evaluate", "cpu", **source).ok().results[0]
        assert scored["eval/loss"] == pytest.approx(series("run", "eval/ema/loss")[-1], abs=1e-5)


def test_a_checkpoint_is_safetensors_and_json_by_plain_names():
    fit("zero3", 2, "run", **NOISY).ok()
    files = list(Path("run/checkpoints/step-00000008").iterdir())
    assert {file.suffix for file in files} == {".json", ".safetensors"}
    parts = [load_file(file) for file in files if file.name.startswith("model-")]
    assert len(parts) == 2
    final = weights("run")
    assert torch.equal(final.pop("head.weight"), final["embed.weight"])
    assert difference(parts[0] | parts[1], final) == 0


class ZerosForRareLayers(Callback):
    """Format 1's release gave a zero gradient to each parameter that a step had left unused."""

    def before_update(self, trainer):
        for name, parameter in trainer.model.named_parameters():
            if "rare." in name and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)


class AsInFormat1(Toy):
    """Keeps the old rule for the layers that affect the others, so the stored result applies."""

    def build_callbacks(self):
        return [*super().build_callbacks(), ZerosForRareLayers()]


@pytest.mark.parametrize(
    ("backend", "ranks"), [pytest.param("cpu", 1, marks=pytest.mark.quick), ("zero3", 2)]
)
@pytest.mark.oldest
def test_a_run_in_format_1_still_opens(backend, ranks):
    stored = ROOT / "tests/data/format-1"
    shutil.copytree(stored / "run", "run")
    settings = json.loads((stored / "settings.json").read_text())
    assert "zero gradient" in fit(backend, ranks, "run", AsInFormat1, **settings).ok().output

    at_the_stop = {}
    for file in stored.glob("run/checkpoints/step-00000003/model-*.safetensors"):
        at_the_stop |= load_file(file)
    unused = {name: at_the_stop[name] for name in ("unused.weight", "unused.bias")}
    final = weights("run")
    assert difference({name: final[name] for name in unused}, unused) == 0
    assert difference(final, load_file(stored / "expected.safetensors") | unused) < 1e-5
    assert [row["step"] for row in rows("run", "train/loss")] == [2, 4, 6, 8]


def test_a_newer_format_is_not_mistaken_for_damage():
    fit("cpu", 1, "run", stop_at_step=1).ok()
    manifest = {"format_version": 99, "files": {}}
    manifest["sha256"] = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
    Path("run/checkpoints/step-00000001/manifest.json").write_text(json.dumps(manifest))
    fit("cpu", 1, "run").refused("format version 99", "Upgrade")


def test_background_saves_that_reuse_their_memory_equal_direct_ones():
    def tensor_files(folder, background):
        fit("fsdp", 2, folder, save_every=1, keep_last=0, background_save=background, **NOISY).ok()
        paths = Path(folder).glob("checkpoints/*/*.safetensors")
        return {path.relative_to(folder): path.read_bytes() for path in paths}

    direct = tensor_files("direct", False)
    assert len(saved_steps("direct")) == 8 and tensor_files("background", True) == direct
