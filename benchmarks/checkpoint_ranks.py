"""What a save at a stop and a resume cost each of 1, 2 and 4 ranks, beside release 1.1.

Each rank plays a machine of its own, with its own cache. A slow disk is played by a pause for each
byte that a rank writes, since the ranks here share one disk and few cores.
"""

import importlib
import os
import re
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Any

from tests.s3_gateway import Gateway
from tests.s3_server import INSTALL, WEED, S3Server

from .decoder_job import decoder_job
from .processes import on_ranks
from .report import Table

ROUNDS = 3
RELEASE = "f05684f"
SHAPE = {"vocabulary": 1024, "context": 16, "width": 384, "layers": 8, "heads": 4}
"""About 15M parameters, so 175 MB with AdamW's state."""
SLOW_DISK = 20 * 2**20
"""Bytes a second, for each rank."""


def import_library(folder: str | None) -> Any:
    """This one, or the release that has been unpacked under the name `released`."""
    if folder:
        sys.path.insert(0, folder)
    return importlib.import_module("released" if folder else "trainer")


def _bytes_read() -> int:
    return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])


def _job(library: Any, output_dir: str, callbacks: list[Any], **settings: Any) -> Any:
    settings |= {"global_batch_size": 4, "max_steps": 9, "output_dir": output_dir}
    return decoder_job("FSDP", SHAPE, 64, callbacks, library=library, **settings)


def _save(release: str | None, output_dir: str, environment: dict[str, str], slow: bool) -> float:
    os.environ.update(environment)
    library, times = import_library(release), []
    files = importlib.import_module(f"{library.__name__}.checkpoint.tensor_files")
    add = files.TensorFile.add

    def add_slowly(file: Any, tensor: Any) -> None:
        time.sleep(tensor.nbytes / SLOW_DISK)
        add(file, tensor)

    class Times(library.Callback):  # type: ignore[name-defined]
        def on_step_end(self, trainer: Any, updated: bool) -> None:
            times.append(time.perf_counter())

        def on_end(self, trainer: Any) -> None:
            times.append(time.perf_counter())

    files.TensorFile.add = add_slowly if slow else add
    _job(library, output_dir, [Times()], stop_at_step=1).fit()
    return times[1] - times[0]


def _resume(release: str | None, output_dir: str, environment: dict[str, str]) -> list[float]:
    """The seconds until the state is restored, and the bytes that this rank has read by then."""
    os.environ.update(environment, SAMESTEP_CACHE=f"machine-{os.environ.get('RANK')}")
    library, figures = import_library(release), []

    class Notes(library.Callback):  # type: ignore[name-defined]
        def on_start(self, trainer: Any) -> None:
            figures.extend([time.perf_counter() - began, _bytes_read() - read_before])

    job = _job(library, output_dir, [Notes()], stop_at_step=1)
    began, read_before = time.perf_counter(), _bytes_read()
    job.fit()
    return figures


def _one_round(ranks: int, release: str | None, server: S3Server) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        run, url = f"{folder}/run", f"s3://bucket/{Path(folder).name}"
        saving = max(on_ranks(ranks, 1, _save, release, run, {}, True))
        size = sum(path.stat().st_size for path in Path(run).glob("checkpoints/*/*"))
        from_disk = on_ranks(ranks, 1, _resume, release, run, {})
    on_ranks(ranks, 1, _save, release, url, server.environment, False)
    with Gateway(server) as gateway:
        environment = server.environment | {"AWS_ENDPOINT_URL": gateway.endpoint}
        from_store = on_ranks(ranks, 1, _resume, release, url, environment)
    seconds, read = map(max, zip(*from_disk, strict=True))
    return [saving, read / size, seconds, gateway.sent / size, max(from_store)[0]]


def unpack_release(folder: Path) -> str:
    archive = folder / "release.tar"
    command = ["git", "archive", "--prefix=released/", "-o", str(archive), f"{RELEASE}:trainer"]
    subprocess.run(command, check=True, cwd=Path(__file__).parent.parent)
    with tarfile.open(archive) as files:
        files.extractall(folder, filter="data")
    return str(folder)


def measure(data: Path, rounds: int) -> list[Table]:
    if not WEED:
        print(f"Skipping checkpoint_ranks, which needs SeaweedFS: {INSTALL}\n")
        return []
    names = ["Save on a slow disk, s", "Disk: a rank reads", "Disk: resume, s"]
    rows = [["Ranks", *names, "S3: all ranks fetch", "S3: resume, s"]]
    with tempfile.TemporaryDirectory() as folder, S3Server(Path(folder)) as server:
        releases = (None, unpack_release(Path(folder)))
        for ranks in (1, 2, 4):
            found = [[_one_round(ranks, each, server) for each in releases] for _ in range(rounds)]
            now, before = (
                map(statistics.median, zip(*one, strict=True)) for one in zip(*found, strict=True)
            )
            cells = [f"{new:.2f} ({old:.2f})" for new, old in zip(now, before, strict=True)]
            rows.append([str(ranks), *cells])
    return [{"title": "A checkpoint on several ranks (release 1.1 in brackets)", "rows": rows}]
