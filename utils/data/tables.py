"""Read any supported file into a table of named columns, with its line numbers."""

import difflib
import io
import json
import re
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from .delimited import read_cells
from .grid import find_table, plain_name
from .options import DataError, ReadOptions
from .sources import resolve, suffix_of
from .text_files import detect_encoding, json_lines, open_bytes, open_text

MAX_BYTES = 2**30
MAX_WORKBOOK_BYTES = 2**26


@dataclass
class Table:
    source: str
    frame: pd.DataFrame
    """Its index is (file, line)."""
    options: ReadOptions
    notes: list[str] = field(default_factory=list)
    """What was worked out or left out, to tell the user."""
    delimiter: str | None = None
    has_decimal_commas: bool = False
    """Whether it, or the table that a run was trained on, has shown that it uses them."""

    def find(self, *names: str) -> str | None:
        """The column that bears the first of these names, in any case and spacing."""
        columns = {plain_name(column): column for column in self.frame}
        return next((columns[plain_name(n)] for n in names if plain_name(n) in columns), None)

    def column(self, name: str, flag: str) -> str:
        if (found := self.find(name)) is not None:
            return found
        close = difflib.get_close_matches(name, list(self.frame), n=1)
        raise DataError(
            f'{self.source} has no column "{name}" ({flag}). Its columns are: '
            f"{', '.join(self.frame)}.{f' Did you mean {close[0]}?' if close else ''}"
        )

    def text(self, column: str) -> pd.Series:
        """The column as stripped text. Only an absent cell is empty: "NA" stays "NA"."""
        values = self.frame[column]
        if values.dtype == object:
            values = values.map(lambda v: v if v is None or isinstance(v, str) else str(v))
        return values.astype("str").where(self.frame[column].notna(), "").str.strip()

    def keys(self, column: str) -> pd.Series:
        """The column as labels or categories. Look-alikes take their most common spelling."""
        text = self.text(column)
        text = text if all(map(str.isascii, text.unique())) else text.str.normalize("NFKC")
        spellings = (
            text.value_counts().sort_index().sort_values(ascending=False, kind="stable").index
        )
        usual = {key.casefold(): key for key in reversed(spellings)}
        merged = {key: usual[key.casefold()] for key in spellings if usual[key.casefold()] != key}
        note = f"in {column}, these differ from others only in letter case: {', '.join(merged)}"
        if merged and note not in self.notes:
            self.notes.append(note)
        return text.replace(merged) if merged else text

    def error(self, column: str, where: Any, problem: str) -> DataError:
        """An error about the first cell that the mask `where` marks."""
        row = int(pd.Series(where).to_numpy().argmax())
        file, line = self.frame.index[row]
        value = str(self.frame[column].iloc[row])[:60]
        return DataError(f'{file}, line {line}, column "{column}": {value!r} {problem}')

    def drop(self, where: Any, reason: str) -> None:
        where = pd.Series(where).to_numpy(dtype=bool)
        if where.any():
            line = self.frame.index[where.argmax()][1]
            self.notes.append(f"left out {where.sum()} rows {reason}, the first on line {line}")
            self.frame = self.frame[~where]
        if self.frame.empty:
            raise DataError(f"{self.source} has no usable rows: {'; '.join(self.notes)}.")


def read_table(source: str, options: ReadOptions, expected: Iterable[str | None] = ()) -> Table:
    """`expected` names columns that should be there, which helps to find the header."""
    paths = resolve(source, options)
    if sum(map(_unpacked_size, paths)) > MAX_BYTES:
        raise DataError(
            f"{source} holds more than the {MAX_BYTES >> 20} MiB that a table may, as it is read "
            "into memory. Use fewer rows or columns, or stream it with an IterableDataset."
        )
    table = Table(source, pd.DataFrame(), options)
    names = {plain_name(name) for name in expected if name and not name.isdigit()}
    frames: dict[str, pd.DataFrame] = {}
    for path in paths:
        frame = _read_file(path, table, names)
        first = next(iter(frames.values()), frame)
        spelling = {plain_name(column): column for column in first}
        if set(map(plain_name, frame)) != set(spelling):
            raise DataError(
                f"{path} has the columns {', '.join(frame)}, but {paths[0]} has {', '.join(first)}."
            )
        frames[source if len(paths) == 1 else str(path)] = frame.rename(
            columns=lambda column, spelling=spelling: spelling[plain_name(column)]
        )
    table.frame = pd.concat(frames)
    if table.frame.empty:
        raise DataError(f"{source} is empty: it has no rows of data.")
    return table


def _unpacked_size(path: Path) -> int:
    with open_bytes(path) as file:
        if not hasattr(file, "mtime"):
            return path.stat().st_size
        size = 0
        while size <= MAX_BYTES and (chunk := file.read(2**24)):
            size += len(chunk)
        return size


def _read_file(path: Path, table: Table, expected: set[str]) -> pd.DataFrame:
    options, suffix = table.options, suffix_of(path)
    with open_bytes(path) as file:
        magic = file.read(4)
    if magic == b"PAR1":
        return _read_parquet(path)
    if magic == b"PK\x03\x04":
        return find_table(path, _read_workbook(path, options), expected, options, table.notes)

    encoding = options.encoding or detect_encoding(path)
    if encoding == "cp1252" and not options.encoding:
        table.notes.append("not UTF-8, so read as Windows-1252 (--encoding)")
    with open_text(path, encoding) as file:
        text = file.read().replace("\ufeff", "").replace("\0", "").rstrip("\x1a")
    if not text.strip():
        raise DataError(f"{path} is empty.")
    is_json = suffix not in (".csv", ".tsv") and re.match(r'\s*(\[\s*)?\{\s*"', text)
    if is_json or suffix in (".json", ".jsonl", ".ndjson"):
        return _read_json(path, text)
    if suffix == ".txt" and not options.delimiter and not _is_a_table(text, expected):
        lines = pd.Series(text.split("\n"))
        return pd.DataFrame(
            {"text": lines.set_axis(lines.index + 1)[lambda line: line.str.strip() != ""]}
        )
    cells, table.delimiter = read_cells(path, text, options.delimiter)
    return find_table(path, cells, expected, options, table.notes)


def _is_a_table(text: str, expected: set[str]) -> bool:
    """Prose has commas too, so a .txt file needs tabs, or a header that names a known column."""
    lines = [line for line in text[: 2**16].split("\n")[:20] if line.strip()]
    has_tabs = sum("\t" in line.strip() for line in lines) > len(lines) / 2
    return has_tabs or bool(
        expected & {plain_name(c.strip('" ')) for c in re.split("[,;|]", lines[0])}
    )


def _read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow.parquet

    try:
        with open_bytes(path) as file:
            arrow = pyarrow.parquet.read_table(io.BytesIO(file.read()))
    except pyarrow.ArrowException as error:
        raise DataError(f"{path} is not a whole Parquet file: {error}") from None
    frame = arrow.to_pandas(ignore_metadata=True)
    for column in arrow.schema:
        if pyarrow.types.is_nested(column.type):
            frame[column.name] = pd.Series(arrow[column.name].to_pylist(), dtype=object)
    return frame.set_axis(range(1, len(frame) + 1))


def _read_workbook(path: Path, options: ReadOptions) -> pd.DataFrame:
    if path.stat().st_size > MAX_WORKBOOK_BYTES:
        raise DataError(
            f"{path} is over {MAX_WORKBOOK_BYTES >> 20} MiB. Save it as CSV or Parquet."
        )
    try:
        with open_bytes(path) as file:
            sheets = pd.read_excel(
                io.BytesIO(file.read()),
                None,
                header=None,
                dtype=str,
                na_filter=False,
                engine="openpyxl",
            )
    except (ValueError, KeyError, zipfile.BadZipFile) as error:
        raise DataError(f"{path} is not a readable xlsx workbook ({error}).") from None
    filled = {name: sheet for name, sheet in sheets.items() if not sheet.empty}
    if options.sheet:
        chosen = [
            sheet for name, sheet in filled.items() if plain_name(name) == plain_name(options.sheet)
        ]
    else:  # a cover or a note is no table
        chosen = [sheet for sheet in filled.values() if min(sheet.shape) > 1] or list(
            filled.values()
        )
    if len(chosen) != 1:
        raise DataError(
            f"{path} has data in these sheets: {', '.join(filled)}. Set --sheet to one."
        )
    return chosen[0].set_axis(chosen[0].index + 1)


def _read_json(path: Path, text: str) -> pd.DataFrame:
    """JSON Lines, a list of records, an object around one such list, or an object of columns."""
    numbered: Sequence[tuple[int, Any]]
    try:
        whole = json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        if suffix_of(path) == ".json" and error.msg != "Extra data":
            raise DataError(
                f"{path}, line {error.lineno}, is not valid JSON: {error.msg}."
            ) from None
        numbered = list(json_lines(path, text.split("\n")))
    else:
        if isinstance(whole, dict) and suffix_of(path) == ".json":
            whole = _records_in(whole)
        numbered = list(enumerate(whole if isinstance(whole, list) else [whole], 1))
    spellings: dict[str, str] = {}
    records = []
    for number, record in numbered:
        if not isinstance(record, dict | str):
            raise DataError(f"{path}, record {number}: expected an object with named fields.")
        fields = record.items() if isinstance(record, dict) else [("text", record)]
        records.append({spellings.setdefault(plain_name(k), k.strip()): v for k, v in fields})
    return pd.DataFrame(records, index=[number for number, _ in numbered], dtype=object)


def _records_in(whole: dict[str, Any]) -> Any:
    if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list):
        return [dict(zip(whole["columns"], row, strict=False)) for row in whole["data"]]
    lists = [value for value in whole.values() if isinstance(value, list) and value]
    of_records = [value for value in lists if isinstance(value[0], dict)]
    if len(of_records) == 1 and "messages" not in whole:
        return of_records[0]
    sizes = {len(value) if isinstance(value, list | dict) else None for value in whole.values()}
    if len(sizes) == 1 and None not in sizes and not of_records:
        return pd.DataFrame(whole, dtype=object).to_dict("records")
    return whole
