"""DPO teaches SmolLM2-135M to prefer kind sentences about films (Kotzias et al. 2015)."""

import json
from pathlib import Path
from typing import Any

from tasks.preference import Preference, PreferenceConfig
from trainer import CPUTrainer

from .processes import on_ranks
from .report import Table

NEEDS = ["imdb_sentences.tsv"]
MODEL, MOST_WORDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 20


def measure(data: Path, rounds: int) -> list[Table]:
    return [{"title": "DPO on SmolLM2-135M: held-out pairs", "rows": on_ranks(1, 1, _run, data)[0]}]


def _run(data: Path) -> list[list[Any]]:
    lines = [line.rpartition("\t") for line in (data / NEEDS[0]).read_text().split("\n")]
    # Paired by length, so that the shorter response is not the better one.
    kind, unkind = (
        sorted((text.strip() for text, _, label in lines if label.strip() == wanted), key=len)
        for wanted in "10"
    )
    pairs = [
        {"prompt": "A film review:", "chosen": chosen, "rejected": rejected}
        for chosen, rejected in zip(kind, unkind, strict=False)
        if len(chosen.split()) <= MOST_WORDS
    ]
    Path("pairs.json").write_text(json.dumps(pairs))
    config = PreferenceConfig(
        pretrained_model=MODEL,
        train_data="pairs.json",
        output_dir="run",
        chat_template="none",
        lora_rank=16,
        learning_rate=3e-4,
        global_batch_size=16,
        micro_batch_size=8,
        eval_fraction=0.25,
        eval_every=9,
        eval_at_start=True,
    )
    type("Job", (Preference, CPUTrainer), {})(config).fit()
    logged = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    names = ["step", "eval/accuracy", "eval/margin", "eval/loss"]
    rows = [[round(row[name], 3) for name in names] for row in logged if "eval/loss" in row]
    return [[f"{names[0]} ({len(pairs)} pairs in all)", *names[1:]], *rows]
