"""Plant corrupt documents in Tiny Shakespeare, find them from the run's folder, and branch off.

The commands are those of docs/loss-spikes.md. Only the report knows where the documents are.
"""

import csv
import json
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from trainer.metrics.curves import spikes_among

from .report import Table

NEEDS = ["tiny_shakespeare.txt"]
ROOT = Path(__file__).parent.parent
STEPS, LENGTH = 600, 200
ALPHABETS = ["$&3-!?", "QXZJVK", "jqxzvk"]
"""One for each document. All are in the clean text too, so the vocabulary stays the same."""


def _with_corrupt_documents(text: str) -> tuple[str, list[str]]:
    generator = random.Random(0)
    documents = ["".join(generator.choices(alphabet, k=LENGTH)) for alphabet in ALPHABETS]
    for document in documents:
        start = generator.randrange(int(0.85 * len(text)))  # The end is held out.
        text = text[:start] + document + text[start + LENGTH :]
    return text, documents


def _launch(folder: Path, *flags: object) -> None:
    command = [sys.executable, ROOT / "cpu_train.py", "--task", "pretrain", "--output_dir", folder]
    subprocess.run([str(word) for word in (*command, *flags)], check=True)


def _train(folder: Path, text: str, seed: int) -> None:
    path = folder.with_suffix(".txt")
    path.write_text(text)
    flags = ["--train_data", path, "--cache_dir", folder.parent / "cache", "--seed", seed]
    flags += ["--max_steps", STEPS, "--log_every", 10, "--save_every", 100, "--keep_every", 100]
    _launch(folder, *flags, "--eval_every", 200)


def _rows(folder: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def _spikes(folder: Path) -> list[int]:
    """The steps that curves.png marks."""
    steps = set()
    for name in ("train/worst_loss", "train/worst_grad_norm"):
        worst = [(int(row[f"{name}_step"]), row[name]) for row in _rows(folder) if name in row]
        steps |= {step for step, _ in spikes_among(worst)}
    return sorted(steps)


def _held_out_loss(folder: Path) -> str:
    return f"{[row['eval/loss'] for row in _rows(folder) if 'eval/loss' in row][-1]:.4f}"


def _worst_sample(folder: Path, step: int) -> tuple[dict[str, str], dict[str, str]]:
    """And the second worst."""
    _launch(folder, "--mode", "replay", "--replay_step", step)
    with (folder / "replay" / f"step-{step}" / "samples.csv").open(encoding="utf-8-sig") as file:
        first, second, *_ = csv.DictReader(file)
    return first, second


def _source_of(text: str, documents: list[str]) -> str:
    pieces = [text[start : start + 12] for start in range(len(text) - 11)]
    for number, document in enumerate(documents, 1):
        if any(piece in document for piece in pieces):
            return f"document {number}"
    return "clean text"


def measure(data: Path, rounds: int) -> list[Table]:
    clean = (data / NEEDS[0]).read_text()
    corrupt, documents = _with_corrupt_documents(clean)
    with tempfile.TemporaryDirectory() as scratch:
        run, branch = Path(scratch, "corrupt"), Path(scratch, "branch")
        _train(run, corrupt, seed=0)
        shutil.copy(run / "curves.png", ROOT / "docs/images/spikes.png")

        steps = _spikes(run)
        found = [["Marked step", "Its worst sample", "Its loss", "The next one's"]]
        for step in steps:
            worst, second = _worst_sample(run, step)
            losses = [f"{float(sample['loss']):.2f}" for sample in (worst, second)]
            found.append([str(step), _source_of(worst["text"], documents), *losses])
        _launch(branch, "--resume_from", run, "--rewind_to", steps[0] - 1, "--skip_steps", *steps)

        runs = {"corrupt": run, "its branch": branch}
        for seed in range(3):
            runs[f"clean, seed {seed}"] = Path(scratch, f"clean-{seed}")
            _train(runs[f"clean, seed {seed}"], clean, seed)
        results = [["Run", "Held-out loss", "Marked spikes"]]
        for name, folder in runs.items():
            results.append([name, _held_out_loss(folder), str(len(_spikes(folder)))])
    return [
        {"title": "The samples behind the spikes", "rows": found},
        {"title": f"After {STEPS} steps", "rows": results},
    ]
