"""A ShardedStream gives the same batches anywhere, and shares out its work."""

import gzip
import io
import json
import os
import random
import tarfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import fsspec
import pyarrow
import pyarrow.parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import trainer
from harness import difference, on_ranks, series, with_marks
from toy import call, fit
from trainer import ShardedStream, read_shard
from trainer.data.sharded.source import ShardedSource
from trainer.distributed.devices import CPU
from trainer.distributed.world import World


def batches_of(stream, size, epoch=0, start=0, state=None, **settings):
    source = ShardedSource(stream, size, trainer.TrainConfig(**settings), World(CPU), True)
    for items, _, position in source.batches(epoch, start, state):
        yield [stream.sample_of(item.record, 0, epoch) for item in items], position and position()


@given(
    lengths=st.lists(st.integers(0, 9), min_size=1, max_size=14),
    size=st.integers(1, 7),
    shuffle=st.sampled_from([0, 3, 20, 500]),
    readers=st.integers(1, 4),
)
def test_a_resume_from_any_step_opens_only_shards_with_records_left(
    lengths, size, shuffle, readers
):
    opened = []

    def read(shard):
        opened.append(shard)
        return ((shard, number) for number in range(lengths[shard]))

    stream = ShardedStream(range(len(lengths)), read, shuffle=shuffle, readers=readers)
    whole = list(batches_of(stream, size))
    records = [record for batch, _ in whole for record in batch]
    assert sorted(records) == [(s, n) for s, length in enumerate(lengths) for n in range(length)]
    assert all(len(batch) == size for batch, _ in whole[:-1])
    assert sorted(opened) == list(range(len(lengths)))
    for done, (_, position) in enumerate(whole[:-1], 1):
        opened.clear()
        rest = [batch for batch, _ in batches_of(stream, size, 0, done, position)]
        assert rest == [batch for batch, _ in whole[done:]]
        assert {s for s in opened if lengths[s]} == {s for batch in rest for s, _ in batch}


def test_the_order_is_that_of_stored_runs_and_follows_seed_and_epoch():
    stream = ShardedStream(range(3), lambda shard: range(10 * shard, 10 * shard + 4), shuffle=9)
    first = [batch for batch, _ in batches_of(stream, 6)]
    assert first == [[10, 11, 20, 21, 0, 1], [12, 13, 22, 23, 2, 3]]
    assert first != [batch for batch, _ in batches_of(stream, 6, epoch=1)]
    assert first != [batch for batch, _ in batches_of(stream, 6, seed=1)]


def test_it_holds_no_more_than_its_buffer_and_a_few_batches():
    read = 0

    def counting(shard):
        nonlocal read
        for number in range(500):
            read += 1
            yield number

    stream = ShardedStream(range(20), counting, shuffle=200)
    for step, (_, position) in enumerate(batches_of(stream, 16), 1):
        assert read - 16 * step <= 200 + 3 * 16
        assert len(json.dumps(position)) < 1500


LENGTHS = [40, 3, 0, 57, 21, 30, 9, 44, 12, 35]


def note(kind, *values):
    with open(f"{kind}-{os.environ.get('RANK', 0)}.log", "a") as file:
        file.write("".join(f"{value}\n" for value in values))


def noted(kind, rank="*"):
    paths = list(Path().glob(f"{kind}-{rank}.log"))
    return [line for path in paths for line in path.read_text().splitlines()]


def forget_notes():
    for path in Path().glob("*.log"):
        path.unlink()


def read_numbers(shard):
    if Path(f"{shard}.broken").exists():
        raise OSError("bad block")
    for number in range(100 * shard, 100 * shard + LENGTHS[shard]):
        note("read", number)
        if number % 7 and random.random() < 0.9:
            yield number


def transform(number):
    note("transformed", number)
    target = number % 2 if number % 100 < 25 else -100
    return {"id": number, "x": torch.randn(3) + number % 2, "y": target}


@dataclass
class Config(trainer.TrainConfig):
    shards: int = len(LENGTHS)
    global_batch_size: int = 12
    optimizer: str = "sgd"
    learning_rate: float = 0.1


class Streams(trainer.Trainer):
    config_class = Config

    def build_dataset(self, split):
        if split == "train":
            return ShardedStream(range(self.config.shards), read_numbers, transform, shuffle=30)
        return ShardedStream([[1, 2, 3], [], [4], [5, 6, 7]], iter, lambda n: {"id": n})

    def build_model(self):
        return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))

    def loss_weight(self, batch):
        return (batch["y"] >= 0).sum()

    def training_step(self, model, batch):
        if not self.is_padding:
            rows = zip(*(batch[name].tolist() for name in ("id", "x", "y")), strict=True)
            note("trained", *(json.dumps([self.step, *row]) for row in rows))
        return nn.functional.cross_entropy(model(batch["x"]), batch["y"])

    def eval_step(self, model, batch):
        model(torch.zeros(1, 3))
        return {"id": batch["id"]}

    def compute_metrics(self, outputs):
        return {"ids": float("".join(map(str, outputs["id"].tolist())))}


def plain_loop():
    """Over the batches that the last run has noted."""
    rows = sorted(map(json.loads, noted("trained")))
    torch.manual_seed(0)
    model = Streams.build_model(None)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in sorted({row[0] for row in rows}):
        _, _, x, y = zip(*(row for row in rows if row[0] == step), strict=True)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(torch.tensor(x)), torch.tensor(y)).backward()
        optimizer.step()
    return model.state_dict()


LAYOUTS = [("ddp", 2, 2, None), ("fsdp", 3, 0, 1), ("zero3", 2, 1, 5), ("ddp", 3, 1, 12)]


@pytest.mark.parametrize("shards", [2, 10])
@pytest.mark.parametrize(
    ("backend", "ranks", "workers", "micro"),
    with_marks(LAYOUTS, slow=LAYOUTS[2:], oldest=LAYOUTS[:1]),
)
def test_the_run_is_the_same_on_any_layout_and_across_resumes(
    backend, ranks, workers, micro, shards
):
    settings = dict(shards=shards, max_epochs=2, eval_batch_size=2)
    fit("cpu", 1, "alone", Streams, **settings).ok()
    assert difference("alone", plain_loop()) < 1e-5
    layout = dict(num_workers=workers, micro_batch_size=micro)
    fit(backend, ranks, "moved", Streams, stop_at_step=2, **layout, **settings).ok()
    fit("cpu", 1, "moved", Streams, stop_at_step=4, num_workers=2).ok()
    fit(backend, ranks, "moved", Streams, **layout).ok()
    assert difference("alone", "moved") < 1e-5
    assert series("moved", "eval/ids") == series("alone", "eval/ids") == [1452637] * 2


def test_with_deterministic_the_bits_are_the_same():
    for ranks in (1, 3):
        fit("ddp", ranks, str(ranks), Streams, deterministic=True, micro_batch_size=3).ok()
    assert difference("1", "3") == 0


class HasAllTargets(Streams):
    def loss_weight(self, batch):
        batch["y"].clamp_(min=0)
        return len(batch["y"])


@pytest.mark.parametrize(("ranks", "workers"), [(2, 2), (4, 0)])
def test_each_record_is_read_once_and_transformed_once(ranks, workers):
    fit("ddp", ranks, "run", HasAllTargets, num_workers=workers).ok()
    assert len(noted("read")) == len(set(noted("read"))) == sum(LENGTHS)
    trained = Counter(str(json.loads(row)[1]) for row in noted("trained"))
    assert Counter(noted("transformed")) == trained and set(trained.values()) == {1}
    for kind in ("read", "transformed"):
        assert max(len(noted(kind, rank)) for rank in range(ranks)) < 1.7 * len(noted(kind)) / ranks


class HasLargeRecords(Streams):
    def build_dataset(self, split):
        def read(shard):
            return ((n, torch.full((2**15,), n)) for n in read_numbers(shard))

        def checked(record):
            assert (record[1] == record[0]).all()
            return transform(record[0])

        return ShardedStream(range(10), read, checked, shuffle=30) if split == "train" else None


def test_large_records_arrive_whole_through_shared_memory():
    fit("cpu", 1, "small", Streams).ok()
    fit("ddp", 2, "large", HasLargeRecords, num_workers=1, micro_batch_size=2).ok()
    assert difference("small", "large") < 1e-5


class SumsItsLoss(HasAllTargets):
    def training_step(self, model, batch):
        return super().training_step(model, batch) * len(batch["y"])


def test_the_loss_is_audited():
    fit("ddp", 2, "run", SumsItsLoss).refused("depends on how the batch is split")


class HasFewReaders(Streams):
    def build_dataset(self, split):
        return (
            ShardedStream(range(10), read_numbers, transform, readers=2)
            if split == "train"
            else None
        )


@pytest.mark.parametrize("workers", [0, 1])
def test_a_damaged_shard_is_named_and_costs_no_step(workers):
    fit("cpu", 1, "whole", HasFewReaders).ok()
    Path("8.broken").touch()
    outcome = fit("ddp", 2, "run", HasFewReaders, num_workers=workers).refused()
    assert all("shard 8: after 0 records, OSError: bad block" in each for each in outcome.outputs)
    Path("8.broken").unlink()
    assert "resuming" in fit("ddp", 3, "run", HasFewReaders).ok().output
    assert difference("whole", "run") < 1e-5


class ReadsFiles(Streams):
    def build_dataset(self, split):
        return ShardedStream("*.jsonl", read_shard, transform) if split == "train" else None


def test_a_shard_that_is_gone_or_shorter_is_named_at_a_resume():
    for name in "abc":
        Path(f"{name}.jsonl").write_text("".join(f"{n}\n" for n in range(20)))
    fit("cpu", 1, "run", ReadsFiles, stop_at_step=2).ok()
    Path("b.jsonl").unlink()
    fit("cpu", 1, "run", ReadsFiles).refused("no longer has the shard b.jsonl")
    Path("b.jsonl").write_text("0\n1\n")
    fit("cpu", 1, "run", ReadsFiles).refused("b.jsonl: it has another number of records")


class OfDatasets(Streams):
    def build_dataset(self, split):
        import datasets

        table = datasets.Dataset.from_dict({"id": list(range(50))})
        stream = table.to_iterable_dataset(num_shards=5).filter(lambda row: row["id"] % 5)
        stream = stream.shuffle(seed=3 if self.config.seed == 0 else None, buffer_size=9)
        stream = stream.map(lambda row: {"x": [row["id"] / 50] * 3, "y": row["id"] % 2})
        return (
            ShardedStream.of(stream.with_format("torch"), shuffle=8) if split == "train" else None
        )


@pytest.mark.oldest
def test_a_stream_of_datasets_is_shared_by_its_shards():
    pytest.importorskip("datasets")
    fit("cpu", 1, "whole", OfDatasets, max_epochs=2).ok()
    forget_notes()
    fit("ddp", 2, "run", OfDatasets, max_epochs=2, num_workers=2, stop_at_step=2).ok()
    fit("cpu", 1, "run", OfDatasets).ok()
    ids = Counter(json.loads(row)[1] for row in noted("trained"))
    assert ids == {n: 2 for n in range(50) if n % 5} and difference("whole", "run") < 1e-5
    fit("ddp", 3, "unseeded", OfDatasets, seed=1).refused("built different train datasets")


@pytest.mark.oldest
@pytest.mark.slow
def test_a_stream_of_datasets_keeps_its_rows_and_is_known_by_its_files():
    datasets = pytest.importorskip("datasets")

    def stream_of(*names):
        for name in names:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(parquet_of([{"id": n} for n in range(9)]))
        return datasets.load_dataset("parquet", data_files=names, split="train", streaming=True)

    stream = stream_of("a/0.parquet", "a/1.parquet")
    for selected in (stream.take(3), stream.skip(3), datasets.interleave_datasets([stream] * 2)):
        with pytest.raises(trainer.TrainerError, match="would select other rows"):
            ShardedStream.of(selected.map(dict))
    moved, other = stream_of("b/0.parquet", "b/1.parquet"), stream_of("a/0.parquet", "a/2.parquet")
    fingerprints = [ShardedStream.of(each).fingerprint for each in (stream, moved, other)]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]

    # An evaluation may begin to read the same object in the middle of an epoch.
    sharded = ShardedStream.of(stream.shuffle(seed=0, buffer_size=9))
    plan = sharded.plan(0, 3)
    alone = list(plan.read(0))
    assert list(sharded.plan(0, 0).read(0)) != alone == list(plan.read(0))


def test_shards_are_told_apart_by_their_folders_too():
    lists = [
        ["x/en/0.tar", "x/de/0.tar"],
        ["y/en/0.tar", "y/de/0.tar"],
        ["x/de/0.tar", "x/en/0.tar"],
    ]
    first, moved, reordered = (ShardedStream(shards).fingerprint for shards in lists)
    assert first == moved != reordered


def test_a_view_of_a_tensor_arrives_whole():
    table = torch.arange(12.0).view(3, 4)
    views = [table[:1, 2], table[:0, 2], table[:, 1], table.T, table[1, 1]]
    found = list(ShardedStream([0], lambda shard: views))
    assert [each.tolist() for each in found] == [each.tolist() for each in views]


def test_a_shard_that_would_lose_records_is_refused():
    Path("empty.jsonl.gz").touch()
    with tarfile.open("links.tar", "w") as archive:
        link = tarfile.TarInfo("2.cls")
        link.type, link.linkname = tarfile.LNKTYPE, "1.cls"
        archive.addfile(link)
    for name, cause in [("empty.jsonl.gz", "it has no bytes"), ("links.tar", "2.cls is a link")]:
        with pytest.raises(trainer.TrainerError, match=cause):
            list(ShardedStream(name))


def test_predictions_come_once_in_the_streams_order():
    fit("cpu", 1, "run", Streams, max_steps=1).ok()
    settings = dict(output_dir="run", eval_batch_size=2, num_workers=1)
    found = on_ranks(3, call, "predict", "fsdp", Streams, **settings).ok().results[0]["id"]
    assert found.tolist() == [each["id"] for each in Streams.build_dataset(None, "predict")]


def tar_of(records):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for record in records:
            for name in (f"a.b/._{record['__key__'][4:]}.cls", *list(record)[1:]):
                content = record.get(name, b"of macOS")
                member = tarfile.TarInfo(name if "/" in name else f"{record['__key__']}.{name}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def parquet_of(records):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file, row_group_size=7)
    return file.getvalue()


def lines_of(records, encoding="utf-8-sig"):
    return "".join(json.dumps(each, ensure_ascii=False) + "\r\n" for each in records).encode(
        encoding
    )


def zstandard(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


PICTURES = [{"__key__": f"a.b/{n}", "seg.png": os.urandom(600), "cls": b"1"} for n in range(20)]
TEXTS = [{"text": f"é猫\u2028{n}", "ids": [n]} for n in range(20)]
FILES = {
    "tar": (PICTURES, tar_of(PICTURES)),
    "tar.gz": (PICTURES, gzip.compress(tar_of(PICTURES))),
    "tar.zst": (PICTURES, zstandard(tar_of(PICTURES))),
    "parquet": (TEXTS, parquet_of(TEXTS)),
    "jsonl": (TEXTS, lines_of(TEXTS)),
    "json": (TEXTS, json.dumps(TEXTS).encode()),
    "json.zst": (TEXTS, b"\x50\x2a\x4d\x18" + bytes(4) + zstandard(lines_of(TEXTS))),
    "ndjson": (TEXTS, lines_of(TEXTS, "utf-16")),
    "jsonl.zst": (TEXTS, zstandard(lines_of(TEXTS[:9])) + zstandard(lines_of(TEXTS[9:], "utf-8"))),
}


@pytest.mark.oldest
@pytest.mark.parametrize("folder", [".", "memory://shards"])
@pytest.mark.parametrize("suffix", FILES)
def test_each_format_is_read_whole_or_refused(folder, suffix):
    (records, content), filesystem = FILES[suffix], fsspec.core.url_to_fs(folder)[0]
    for number in (9, 10):
        filesystem.pipe_file(f"{folder}/{number:02d}.{suffix}", content)
    for pattern in ("{09..10}", "[01]?"):
        stream = ShardedStream(f"{folder}/{pattern}.{suffix}")
        assert list(stream) == [record for record in records for _ in range(2)]
    with pytest.raises(trainer.TrainerError, match=f"11.{suffix}: after 0 records, FileNotFound"):
        list(ShardedStream(f"{folder}/{{09..11}}.{suffix}"))
    for end in {3 * 3584, 3 * 3584 + 700} if suffix == "tar" else {len(content) // 2 + 7}:
        filesystem.pipe_file(f"{folder}/10.{suffix}", content[:end])
        with pytest.raises(trainer.TrainerError, match=f"Cannot read the shard .*10.{suffix}"):
            list(stream)


class ReadsABucket(Streams):
    def build_dataset(self, split):
        shards = f"{self.config.train_data}/{{0..2}}.jsonl"
        return ShardedStream(shards, transform=transform, shuffle=9) if split == "train" else None


@pytest.mark.slow
def test_workers_read_shards_from_a_real_store(bucket):
    for shard in range(3):
        Path(f"{shard}.jsonl").write_bytes(
            content := lines_of(range(100 * shard, 100 * shard + 20))
        )
        bucket.write(f"{shard}.jsonl", content)
    fit("cpu", 1, "disk", ReadsABucket, train_data=".").ok()
    fit("ddp", 2, f"{bucket.url}/run", ReadsABucket, train_data=bucket.url, num_workers=2).ok()
    assert difference("disk", bucket.copy() / "run") < 1e-5
