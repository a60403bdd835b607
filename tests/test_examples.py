"""Each example runs for a few steps, and alike on any number of ranks."""

from pathlib import Path

import pytest
from PIL import Image

from harness import difference, run_script, series, weights


def on_one_and_two_ranks(example, *flags):
    for ranks in (1, 2):
        run_script(f"examples/{example}.py", f"--output_dir={ranks}", *flags, ranks=ranks).ok()
    return difference("1", "2")


@pytest.mark.gpu
def test_mean_teacher():
    assert on_one_and_two_ranks("mean_teacher", "--max_epochs=4", "--teacher_decay=0.8") < 1e-5
    assert series("2", "eval/teacher_accuracy")[-1] > 0.5


@pytest.mark.gpu
def test_gan():
    assert on_one_and_two_ranks("gan", "--max_steps=5") < 1e-5
    assert Image.open("2/logged/samples/step-00000005.png").size == (64, 64)


def test_contrastive():
    assert on_one_and_two_ranks("contrastive", "--max_steps=6", "--log_every=3") < 1e-4
    first, second = series("2", "train/loss")
    assert second < first and series("2", "eval/probe_accuracy")[-1] > 0.5


@pytest.mark.gpu
def test_staged_finetuning():
    run_script(
        "examples/staged_finetuning.py", "--pretrain", "--output_dir=0", "--max_steps=9"
    ).ok()
    flags = ["--init_from=0", "--epochs_per_stage=1", "--max_steps=20", "--optimizer=sgd"]
    assert on_one_and_two_ranks("staged_finetuning", *flags) < 1e-5
    base, tuned = weights("0"), weights("2")
    changed = {name[:8] for name in base if not base[name].equal(tuned[name])}
    assert changed == {"blocks.2", "head.wei", "head.bia"}


def test_tar_images():
    assert on_one_and_two_ranks("tar_images", "--max_epochs=2") < 1e-4
    assert series("2", "eval/accuracy")[-1] > 0.6


def test_search():
    pytest.importorskip("optuna")
    output = run_script("examples/search.py", "--trials=8", "--epochs=3").ok().output
    assert " 0 were pruned" not in output and "Best accuracy 0." in output
    assert len(list(Path("runs").glob("search-*/trial-*"))) == 8
