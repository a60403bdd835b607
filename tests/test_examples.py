"""Each example runs for a few steps, and alike on any number of ranks."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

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


@pytest.mark.slow
def test_tar_images():
    assert on_one_and_two_ranks("tar_images", "--max_epochs=2") < 1e-4
    assert series("2", "eval/accuracy")[-1] > 0.6


def test_flow_matching():
    assert on_one_and_two_ranks("flow_matching", "--max_epochs=2", "--eval_every_epochs=1") < 1e-4
    first, second = series("2", "eval/loss")
    assert second < first and series("2", "eval/ema/loss")
    assert len(list(Path("2/logged").rglob("step-00000024.png"))) == 2


def test_distillation():
    run_script("examples/distillation.py", "--output_dir=0", "--max_epochs=2").ok()
    flags = ["--teacher=0/model.safetensors", "--max_epochs=3"]
    assert on_one_and_two_ranks("distillation", *flags) < 1e-4
    assert series("2", "eval/accuracy")[-1] > 0.8
    assert load_file("2/export/student.safetensors")["0.weight"].shape == (16, 64)


def make_encoder():
    transformers = pytest.importorskip("transformers")
    from tiny_models import make_model

    make_model("roberta", "base", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    tokenizer = transformers.AutoTokenizer.from_pretrained("base", pad_token="</s>", mask_token="#")
    tokenizer.save_pretrained("base")
    return "--pretrained_model=base"


def test_masked_lm():
    Path("text.txt").write_text("".join(f"a {'cat' * (n % 4)} sat\n" for n in range(100)))
    flags = [make_encoder(), "--train_data=text.txt", "--max_epochs=2", "--optimizer=sgd"]
    assert on_one_and_two_ranks("masked_lm", *flags, "--learning_rate=0.1") < 1e-5
    first, second = series("2", "eval/loss")
    assert second < first and Path("2/export/tokenizer.json").exists()


def test_the_port_from_hugging_face():
    pytest.importorskip("datasets")
    words = [["Ada", "left", "Rome"][: 1 + n % 3] + ["now"] * (n % 5) for n in range(20)]
    records = [{"tokens": each, "ner_tags": [int(w == "Ada") for w in each]} for each in words]
    Path("tags.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = [make_encoder(), "--train_data=tags.jsonl", "--eval_data=tags.jsonl", "--optimizer=sgd"]
    assert on_one_and_two_ranks("port_from_hugging_face", *flags, "--learning_rate=1") < 1e-5
    assert series("2", "eval/loss")[-1] < 1 and series("2", "eval/accuracy")[-1] > 0.7
    assert Path("2/export/config.json").exists()


def test_the_port_from_lightning_equals_the_originals_loop():
    from examples.port_from_lightning import Autoencoder, load_split

    run_script("examples/port_from_lightning.py", "--output_dir=run", "--sampler=sequential").ok()
    torch.manual_seed(0)
    model, batches = Autoencoder(), torch.stack(load_split("train")).split(50)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    for step, batch in enumerate(3 * batches):
        optimizer.param_groups[0]["lr"] = 0.5 * 0.5 ** (step // len(batches))
        restored, code = model(batch)
        ((restored - batch).square().mean() + 0.1 * min(1, step / 50) * code.mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        model.decoder.weight.data /= model.decoder.weight.data.norm(dim=0)
    assert difference("run", model.state_dict()) < 1e-5


def test_search():
    pytest.importorskip("optuna")
    output = run_script("examples/search.py", "--trials=8", "--epochs=3").ok().output
    assert " 0 were pruned" not in output and "Best accuracy 0." in output
    assert len(list(Path("runs").glob("search-*/trial-*"))) == 8
