"""A file past a limit is refused by name. benchmarks/limits.py times that at full size."""

import zipfile
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from utils.data import corpus, tables, text_files
from utils.data.options import DataError, ReadOptions

pytestmark = [pytest.mark.quick, pytest.mark.oldest]


def refused(name, words):
    with pytest.raises(DataError, match=f"{name}.*more than the limit of [0-9,]+ {words}"):
        tables.read_table(name, ReadOptions())


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("wide.csv", ",".join(["1"] * 20_000), "columns"),
        ("ragged.csv", "1,2\n" * 20_000 + "1," * 9_000, "cells"),
        ("deep.json", "[" * 100_000, "levels"),
        ("deep.jsonl", '{"a": 1}\n{"a": ' + "[" * 200 + "]" * 200 + "}", "levels"),
        ("sparse.jsonl", "".join(f'{{"{n}": 1}}\n' for n in range(10_001)), "columns"),
    ],
    ids=lambda value: value[:12],
)
def test_text_files(name, content, words):
    Path(name).write_text(content)
    refused(name, words)


def test_a_distant_cell():
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["ALL200000"] = 1
    book.save("a.xlsx")
    with pytest.raises(DataError, match="cell ALL200000.*cells"):
        tables.read_table("a.xlsx", ReadOptions())


@pytest.mark.parametrize("is_nested", [False, True])
def test_parquet_that_repeats_a_long_text(is_nested):
    texts = pyarrow.DictionaryArray.from_arrays([0] * 2000, ["x" * 2**20])
    column = pyarrow.ListArray.from_arrays([0, 2000], texts) if is_nested else texts
    pyarrow.parquet.write_table(
        pyarrow.table({"text": column}),
        "a.parquet",
        store_schema=False,
        dictionary_pagesize_limit=2**22,
    )
    refused("a.parquet", "bytes")


def test_long_lines_and_archives(monkeypatch):
    for module in (tables, text_files):
        monkeypatch.setattr(module, "MAX_LINE", 100)
    Path("a.jsonl").write_text('"short"\n"' + "long" * 26 + '"\n')
    with pytest.raises(DataError, match="line 2.*characters in a line"):
        list(corpus.read_pieces("a.jsonl", ReadOptions(), None))
    Path("a.csv").write_text("text\n" + "long" * 26 + "\nshort\n")
    refused("a.csv", "characters in a line")
    monkeypatch.setattr(tables, "MAX_ROWS", 2)
    refused("a.csv", "rows")
    monkeypatch.setattr("utils.data.sources.MAX_BYTES", 100)
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write("a.csv")
    refused("a.zip", "bytes")
