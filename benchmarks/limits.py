"""How reading a table grows with its rows and columns, and how soon a file too large is refused."""

import gzip
import resource
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

from utils.data.corpus import read_pieces
from utils.data.options import DataError, ReadOptions
from utils.data.series import assign_roles, tidy
from utils.data.tables import read_table

from .processes import on_ranks, peak_memory_mb
from .report import Table

ROUNDS = 2
MEMORY_CAP = 4 * 10**9
GROWTH = {  # the file's kind, and its rows and columns before and after
    "CSV, rows": ("csv", (5_000, 8), (50_000, 8)),
    "CSV, columns": ("csv", (2_000, 8), (2_000, 80)),
    "CSV, many columns": ("csv", (100, 40), (100, 400)),
    "JSON Lines, rows": ("jsonl", (3_000, 8), (30_000, 8)),
    "Parquet, rows": ("parquet", (5_000, 8), (50_000, 8)),
    "xlsx, rows": ("xlsx", (500, 8), (5_000, 8)),
}


def _seconds_to_read(folder: Path, kind: str, shape: tuple[int, int], rounds: int) -> float:
    """Numbers such as 1.234 fit both decimal signs, which is the slowest case."""
    frame = pd.DataFrame(np.random.RandomState(0).uniform(1, 9, shape).round(3)).add_prefix("c")
    frame["date"] = pd.date_range("2000", periods=len(frame), freq="h").strftime("%d/%m/%Y %H:%M")
    path = folder / f"table.{kind}"
    writers = {"csv": frame.to_csv, "parquet": frame.to_parquet, "xlsx": frame.to_excel}
    if kind in writers:
        writers[kind](path, index=False)
    else:
        frame.to_json(path, orient="records", lines=True)
    seconds = []
    for _ in range(rounds):
        start = time.process_time()
        table = read_table(str(path), ReadOptions(day_first=True), ["c0"])
        tidy(table, assign_roles(table, "c0", [], [], None))
        seconds.append(time.process_time() - start)
    return min(seconds)


def _write_oversized(folder: Path) -> dict[str, str]:
    import openpyxl
    import pyarrow.parquet

    zeros = pyarrow.table({"y": np.zeros(10**7, np.int8)})
    with pyarrow.parquet.ParquetWriter(folder / "rows.parquet", zeros.schema) as writer:
        for _ in range(20):
            writer.write_table(zeros)
    texts = pyarrow.table({"text": pyarrow.DictionaryArray.from_arrays([0] * 10**5, ["x" * 10**5])})
    pyarrow.parquet.write_table(texts, folder / "text.parquet", store_schema=False)
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = 1
    book.save(folder / "cell.xlsx")
    for name, piece in {"bytes.csv.gz": b"1,2\n", "line.jsonl.gz": b"long"}.items():
        (folder / name).write_bytes(gzip.compress(piece * 2**22) * 300)  # gzip files concatenate
    (folder / "rows.csv.gz").write_bytes(gzip.compress(b"1,2\n" * 2**22) * 60)
    (folder / "cells.csv.gz").write_bytes(gzip.compress((b"1," * 999 + b"1\n") * 1000) * 110)
    with (
        zipfile.ZipFile(
            folder / "bytes.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1
        ) as archive,
        archive.open("a.csv", "w") as member,
    ):
        for _ in range(65):
            member.write(b"1,2\n" * 2**22)
    (folder / "deep.json").write_text("[" * 10**6)
    (folder / "wide.csv").write_text(",".join(map(str, range(20_000))))
    return {
        "rows.parquet": "Parquet, 200 million rows",
        "text.parquet": "Parquet, one text repeated to 10 GB",
        "cell.xlsx": "xlsx, one distant cell",
        "bytes.csv.gz": "gzip, 5 GB unpacked",
        "bytes.zip": "zip, 1.1 GB unpacked",
        "rows.csv.gz": "CSV, 250 million rows in 1 GB",
        "cells.csv.gz": "CSV, 110 million cells",
        "wide.csv": "CSV, 20,000 columns",
        "line.jsonl.gz": "corpus, a line of 5 GB",
        "deep.json": "JSON, a million levels",
    }


def _refuse(path: Path) -> tuple[str, float, float]:
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    peak_memory_mb()
    before, start = peak_memory_mb(), time.process_time()
    try:
        if ".jsonl" in path.suffixes:
            list(read_pieces(str(path), ReadOptions(), None))
        else:
            read_table(str(path), ReadOptions())
    except DataError as error:
        limit = str(error).partition("limit of ")[2].partition(". ")[0]
        return limit, time.process_time() - start, peak_memory_mb() - before
    raise AssertionError(f"{path.name} was not refused")


def measure(data: Path, rounds: int) -> list[Table]:
    growth = [["ten times the", "from", "CPU s", "then", "ratio"]]
    refusals = [["file", "limit", "CPU s", "peak MB"]]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, (kind, *shapes) in GROWTH.items():
            small, large = (_seconds_to_read(folder, kind, shape, rounds) for shape in shapes)
            size = " x ".join(f"{count:,}" for count in shapes[0])
            growth.append([name, size, f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}"])
        for name, description in _write_oversized(folder).items():
            limit, seconds, megabytes = on_ranks(1, 1, _refuse, folder / name)[0]
            refusals.append([description, limit, f"{seconds:.1f}", f"{megabytes:.0f}"])
    return [
        {"title": "Growth", "rows": growth},
        {"title": "Refusals under a 4 GB cap", "rows": refusals},
    ]
