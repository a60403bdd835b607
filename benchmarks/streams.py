"""A decode-bound job on a ShardedStream, beside a DataLoader with split_dataset_by_node.

Both read the same JPEG pictures from Parquet shards, and train the same small model under DDP.
A second table shows how well each order mixes a corpus that is sorted by class.
"""

import io
import itertools
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
import torch
import torch.distributed as dist
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import trainer
from trainer import ShardedStream, read_shard

from .processes import Clock, on_ranks
from .report import Table, alternate

ROUNDS = 7
RANKS, WORKERS, BATCH, BUFFER = 2, 2, 64, 256
SHARDS, IN_A_SHARD, FIRST_STEP, LAST_STEP = 16, 512, 15, 75
"""The shards outlast the timed steps, so that no contender has stopped reading ahead by then."""


def _write_shards(folder: Path) -> list[str]:
    generator, pictures = np.random.default_rng(0), []
    for _ in range(32):
        coarse = Image.fromarray(generator.integers(0, 256, (60, 80, 3), np.uint8))
        coarse.resize((500, 375)).save(file := io.BytesIO(), "jpeg", quality=85)
        pictures.append(file.getvalue())
    rows = {"jpg": pictures * (IN_A_SHARD // 32), "label": [n % 10 for n in range(IN_A_SHARD)]}
    paths = [str(folder / f"{number:02d}.parquet") for number in range(SHARDS)]
    for path in paths:
        table = pyarrow.table(rows)
        pyarrow.parquet.write_table(table, path, row_group_size=64, use_dictionary=False)
    return paths


def _decode(record: dict[str, Any]) -> dict[str, Any]:
    picture = Image.open(io.BytesIO(record["jpg"])).resize((224, 224))
    return {"pixels": torch.from_numpy(np.array(picture)), "label": record["label"]}


def _model() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(14 * 14 * 3, 10))


def _loss(model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return F.cross_entropy(model(batch["pixels"][:, ::16, ::16] / 255), batch["label"])


def _stream_of(paths: list[str]) -> Any:
    import datasets

    return datasets.IterableDataset.from_parquet(paths)


def _plain(paths: list[str]) -> float:
    from datasets.distributed import split_dataset_by_node

    dist.init_process_group("gloo")
    # With this buffer in each worker, the job holds as many records as samestep's does.
    stream = _stream_of(paths).shuffle(seed=0, buffer_size=BUFFER // RANKS // WORKERS)
    stream = split_dataset_by_node(stream, dist.get_rank(), RANKS).map(
        _decode, remove_columns="jpg"
    )
    model, clock = nn.parallel.DistributedDataParallel(_model()), Clock(FIRST_STEP, LAST_STEP)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    loader = DataLoader(stream, BATCH // RANKS, num_workers=WORKERS, multiprocessing_context="fork")
    for batch in itertools.islice(loader, LAST_STEP):
        _loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        clock.tick()
    return clock.seconds


def _ours(paths: list[str], kind: str) -> float:
    torch.multiprocessing.set_start_method("fork", force=True)
    clock = Clock(FIRST_STEP, LAST_STEP)

    class Job(trainer.DDPTrainer):
        def build_dataset(self, split: str) -> ShardedStream | None:
            if split != "train":
                return None
            if kind == "files":
                return ShardedStream(paths, read_shard, _decode, shuffle=BUFFER)
            if kind == "transform":
                return ShardedStream.of(_stream_of(paths), _decode, shuffle=BUFFER)
            decoding = _stream_of(paths).map(_decode, remove_columns="jpg")
            return ShardedStream.of(decoding, shuffle=BUFFER)

        def build_model(self) -> nn.Module:
            return _model()

        def build_callbacks(self) -> list[trainer.Callback]:
            return [clock]

        def training_step(self, model: Any, batch: Any) -> torch.Tensor:
            return _loss(model, batch)

    # It is stopped and not finished, so that it too reads ahead through the last timed step.
    settings = trainer.TrainConfig(global_batch_size=BATCH, num_workers=WORKERS)
    settings.stop_at_step = LAST_STEP
    Job(settings).fit()
    return clock.seconds


def _samples_a_second(function: Any, *args: Any) -> float:
    return BATCH * (LAST_STEP - FIRST_STEP) / max(on_ranks(RANKS, 1, function, *args))


def _mixing(name: str, order: Iterable[int], count: int, per_class: int) -> list[str]:
    """For batches of 256, and for the records that were neighbours in the corpus."""
    ids = np.fromiter(order, np.int64)
    assert len(set(ids.tolist())) == len(ids) == count
    batches = ids[: count // 256 * 256].reshape(-1, 256)
    classes = np.mean([len(set((batch // per_class).tolist())) for batch in batches])
    places = np.argsort(ids)
    together = np.mean(places[1:] // 256 == places[:-1] // 256)
    return [name, f"{classes:.1f}", f"{together:.1%}", f"{np.median(np.abs(np.diff(places))):,.0f}"]


def _mixing_table() -> Table:
    import datasets

    shards, length, per_class, buffer = 256, 1000, 256, 10_000
    count = shards * length
    row = partial(_mixing, count=count, per_class=per_class)
    ranges = [range(start, start + length) for start in range(0, count, length)]
    table = datasets.Dataset.from_dict({"id": np.arange(count)})
    theirs = table.to_iterable_dataset(num_shards=shards).shuffle(seed=0, buffer_size=buffer)
    rows = [
        ["Order", "Classes in a batch", "Neighbours in one batch", "Their median distance"],
        row("A full shuffle", np.random.default_rng(0).permutation(count).tolist()),
        row(f"`datasets`, a buffer of {buffer:,}", (each["id"] for each in theirs)),
    ]
    for size in (0, buffer, 10 * buffer):
        rows.append(row(f"samestep, `shuffle={size}`", ShardedStream(ranges, iter, shuffle=size)))
    return {"title": "How well a stream is mixed", "rows": rows}


def measure(data: Path, rounds: int) -> list[Table]:
    trainer.require_extra("hf", "datasets")
    with tempfile.TemporaryDirectory() as folder:
        paths = _write_shards(Path(folder))
        ours = partial(_samples_a_second, _ours, paths)
        contenders = {
            "DataLoader with split_dataset_by_node": partial(_samples_a_second, _plain, paths),
            "samestep, ShardedStream(paths, read_shard, decode)": partial(ours, "files"),
            "samestep, ShardedStream.of(stream, decode)": partial(ours, "transform"),
            "samestep, ShardedStream.of(stream.map(decode))": partial(ours, "map"),
        }
        speeds = alternate(contenders, rounds)
    # The chart takes lower for better, so it is given times.
    times = {name: [1000 / speed for speed in each] for name, each in speeds.items()}
    timing = {"title": "A decode-bound stream", "unit": "ms a sample", "rounds": times}
    return [timing, _mixing_table()]
