"""Corpora as large jobs have them: prepared tokens, Zstandard, ranges, mixtures, a shared cache."""

import json
import shutil
from collections import Counter
from pathlib import Path

import fsspec
import pandas as pd
import pyarrow
import pytest
import transformers
from test_finetune import settings_for
from test_pretrain import SMALL

from harness import difference, series
from tasks.finetune import Finetune
from tasks.pretrain import Pretrain
from tiny_models import write_records
from toy import build, fit
from trainer import TrainerError
from utils.data.options import DataError
from utils.data.tokenizers import Bytes

TEXTS = [f"the {n}th cat sat on {n * n} mats" for n in range(60)]


def pretrain(folder, source, **settings):
    settings = {**SMALL, "tokenizer": "bytes", "train_data": source, **settings}
    return build("cpu", Pretrain, output_dir=folder, **settings).fit()


def test_tokens_zstandard_and_ranges_give_the_run_that_plain_text_gives():
    pretrain("plain", write_records("all.jsonl", [{"text": text} for text in TEXTS]))
    store = fsspec.filesystem("memory")
    for number in range(3):
        lines = "".join(json.dumps({"text": t}) + "\n" for t in TEXTS[20 * number :][:20])
        packed = pyarrow.compress(lines.encode(), "zstd", asbytes=True)
        Path(f"part-{number + 8:03d}.jsonl.zst").write_bytes(packed)
        store.pipe(f"corpus/part-{number + 8:03d}.jsonl.zst", packed)
    Path("part-011.jsonl.zst").write_bytes(packed[:-9])
    tokens = [[*text.encode(), *Bytes().separator] for text in TEXTS]
    pd.DataFrame({"input_ids": tokens}).to_parquet("tokens.parquet")
    pd.DataFrame({"input_ids": tokens}).to_csv("tokens.csv", index=False)
    padded = [{"input_ids": [*t, 0], "attention_mask": [1] * len(t) + [0]} for t in tokens]
    shards = "part-{008..010}.jsonl.zst"
    sources = [shards, f"memory://corpus/{shards}", "tokens.parquet", "tokens.csv"]
    for number, source in enumerate([*sources, write_records("padded.jsonl", padded)]):
        pretrain(str(number), source)
        assert difference("plain", str(number)) == 0, source

    for source, words in {
        "part-{007..008}.jsonl.zst": "no data file at part-007",
        "part-011.jsonl.zst": "part-011.jsonl.zst cannot be read",
        write_records("large.jsonl", [{"input_ids": [1, 999]}]): "has the token 999",
        write_records("floats.jsonl", [{"input_ids": [0.5]}]): "not a list of whole numbers",
    }.items():
        with pytest.raises(DataError, match=words):
            pretrain("refused", source)
    with pytest.raises(DataError, match="Name their --tokenizer"):
        pretrain("refused", "tokens.parquet", tokenizer=None)


def test_fine_tuning_on_prepared_tokens_equals_that_on_their_chats():
    settings = settings_for("llama")
    build("cpu", Finetune, output_dir="chats", **settings).fit()
    tokenizer = transformers.AutoTokenizer.from_pretrained("llama")
    records = []
    for chat in map(json.loads, Path("sums.jsonl").read_text().splitlines()):
        prompt = tokenizer(f"<user>{chat['question']}</s>\n<assistant>")["input_ids"]
        answer = tokenizer(f"{chat['answer']}</s>")["input_ids"]
        records.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    settings["train_data"] = write_records("tokens.jsonl", records)
    build("cpu", Finetune, output_dir="tokens", **settings).fit()
    assert difference("chats", "tokens") == 0

    write_records("tokens.jsonl", [{"input_ids": [1, 2, 3], "labels": [2, 3, 4]}])
    with pytest.raises(DataError, match="line 1.*Do not shift"):
        build("cpu", Finetune, output_dir="shifted", **settings).fit()


def test_a_later_machine_finds_the_tokens_in_the_store(monkeypatch, capsys):
    source = write_records("all.jsonl", [{"text": text} for text in TEXTS])
    store, settings = fsspec.filesystem("memory"), dict(cache_dir="memory://tokens/cache")
    pretrain("first", source, **settings)
    shutil.rmtree("cache")
    with monkeypatch.context() as patch:
        patch.setattr(Bytes, "encode", None)
        pretrain("second", source, **settings)
    assert difference("first", "second") == 0 and not list(Path().glob("memory:*"))

    (path,) = store.glob("tokens/cache/corpus-*/tokens.bin")
    whole = store.cat(path)
    store.pipe(path, whole[::-1])
    shutil.rmtree("cache")
    pretrain("third", source, **settings)
    assert "tokens.bin fails its checksum" in capsys.readouterr().out
    assert difference("first", "third") == 0 and store.cat(path) == whole


class NotesItsExamples(Finetune):
    def training_step(self, model, batch):
        if not self.is_padding:
            with open("seen.txt", "a") as file:
                for row in batch["input_ids"]:
                    print(self.tokenizer.decode(row).partition("</s>")[0][6:], file=file)
        return super().training_step(model, batch)


def two_sources(**changes):
    columns = [{"question": f"a{n}", "answer": "yes"} for n in range(20)]
    turns = ([("user", f"b{n}"), ("assistant", "no")] for n in range(8))
    chats = [{"messages": [{"role": r, "content": c} for r, c in turn]} for turn in turns]
    sources = [write_records("a.jsonl", columns), write_records("b.jsonl", chats)]
    mixed = dict(train_data=None, sources=sources, global_batch_size=4)
    return settings_for("llama", **mixed, **changes)


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        ({}, (20, 8)),
        ({"source_weights": [1, 3]}, (7, 21)),
        ({"source_weights": [1, 1], "when_source_ends": "stop", "max_steps": 99}, (8, 8)),
    ],
)
def test_fine_tuning_mixes_its_sources_by_their_weights(settings, counts):
    build("cpu", NotesItsExamples, output_dir="run", **two_sources(**settings)).fit()
    seen = Counter(Path("seen.txt").read_text().split())
    for source, size, count in zip("ab", (20, 8), counts, strict=True):
        times = [seen[f"{source}{n}"] for n in range(size)]
        assert sum(times) == count and max(times) - min(times) <= 1


def test_a_mixed_run_resumes_anywhere_and_keeps_what_it_held_out():
    settings = two_sources(source_weights=[1, 2], eval_data=None, eval_fraction=0.25)
    build("cpu", Finetune, output_dir="whole", **settings).fit()
    fit("fsdp", 2, "run", Finetune, stop_at_step=2, **settings).ok()
    with pytest.raises(TrainerError, match="dataset has changed"):
        build("cpu", Finetune, output_dir="run", **settings | {"source_weights": [2, 1]}).fit()
    build("cpu", Finetune, output_dir="run").fit()
    assert difference("whole", "run") < 1e-5
    for name in ("a.jsonl", "b.jsonl"):
        Path(name).unlink()
    found = build("cpu", Finetune, output_dir="run").evaluate()
    assert found["eval/loss"] == pytest.approx(series("run", "eval/loss")[-1])


def test_pre_training_can_stop_when_a_source_runs_out():
    Path("short.txt").write_text("a" * 81)
    Path("long.txt").write_text("b" * 2000)
    mixed = dict(sources=["short.txt", "long.txt"], source_weights=[1, 1], when_source_ends="stop")
    sizes = dict(context=8, global_batch_size=4, micro_batch_size=4, eval_fraction=0, max_steps=99)
    pretrain("run", None, **mixed, **sizes)
    assert series("run", "step")[-1] == 5
