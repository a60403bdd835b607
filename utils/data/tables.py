"""Read any supported file into a table of named columns, with its line numbers."""

import difflib
import re
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from .delimited import read_aligned, read_cells
from .grid import GAPS, find_table, plain_name
from .limits import MAX_BYTES, MAX_LINE, MAX_ROWS, require_shape, require_within
from .options import DataError, ReadOptions
from .records import read_json, read_parquet
from .report import LeftOut
from .sources import resolve, suffix_of
from .text_files import open_bytes, open_text, unpacked_size
from .workbooks import read_workbook

T = TypeVar("T")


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
    formats: dict[str, str] = field(default_factory=dict)
    """How columns turned out to be written. A run's own settle what a later file leaves open."""
    _results: dict[Hashable, Any] = field(default_factory=dict)
    layout: list[int] = field(default_factory=list)
    """Without a header: where in a line each of its columns stands."""

    def note(self, line: str) -> None:
        if line not in self.notes:
            self.notes.append(line)

    def scratch_copy(self) -> "Table":
        """For trying a reading that may not be kept."""
        return replace(self, notes=[], formats=dict(self.formats), _results={})

    def find(self, *names: str) -> str | None:
        """The column that bears the first of these names, in any case and spacing."""
        if names and names[0] in self.frame:
            return names[0]
        columns = {plain_name(column): column for column in self.frame}
        return next((columns[plain_name(n)] for n in names if plain_name(n) in columns), None)

    def column(self, name: str, flag: str) -> str:
        if (found := self.find(name)) is not None:
            return found
        close = difflib.get_close_matches(name, list(self.frame), n=1)
        advice = f" Did you mean {close[0]}?" if close else ""
        if not close and any(note.endswith("(--header)") for note in self.notes):
            advice = " If those are wrong, set --header or --skip_rows."
        raise DataError(
            f'{self.source} has no column "{name}" ({flag}). Its columns are: '
            f"{', '.join(self.frame)}.{advice}"
        )

    def columns(self, names: str | None, flag: str) -> list[str]:
        """`names` is one column's, or several with commas between them."""
        listed = [] if not names else [names] if self.find(names) else names.split(",")
        return [self.column(name, flag) for name in listed]

    def note_unused(self, used: Collection[str | None]) -> None:
        if unused := [column for column in self.frame if column not in used]:
            self.note(f"columns that are not used: {', '.join(unused)}")

    def text(self, column: str) -> pd.Series:
        """The column as stripped text. Only an absent cell is empty: "NA" stays "NA"."""
        values = self.frame[column]
        if values.attrs.get("is_stripped"):
            return values
        try:
            if values.dtype == object:
                values = values.map(lambda v: v if v is None or type(v) is str else str(v))
            return values.astype("str").where(self.frame[column].notna(), "").str.strip()
        except UnicodeEncodeError as error:  # JSON can escape half of an emoji
            where = [value == error.object for value in values]
            raise self.error(column, where, "has half of a character. Mend it.") from None

    def once(self, key: Hashable, work: Callable[[], T]) -> T:
        """The result of `work`, which is kept while the table's rows and decimal sign stay."""
        key = (key, len(self.frame), self.has_decimal_commas)
        if key not in self._results:
            self._results[key] = work()
        return self._results[key]

    def distinct(self, column: str) -> tuple[pd.Series, np.ndarray]:
        """The column's different texts, which are often few, and each row's place among them."""
        places, texts = self.once(("distinct", column), self.text(column).factorize)
        return pd.Series(texts), places

    def keys(self, column: str) -> pd.Series:
        """The column as labels or categories. Look-alikes take their most common spelling."""
        text = self.text(column)
        text = text if all(map(str.isascii, text.unique())) else text.str.normalize("NFKC")
        counts = text.value_counts().sort_index()
        spellings = counts.sort_values(ascending=False, kind="stable").index
        usual = {key.casefold(): key for key in reversed(spellings)}
        merged = {key: usual[key.casefold()] for key in spellings if usual[key.casefold()] != key}
        if not merged:
            return text
        self.note(f"in {column}, these differ from others only in letter case: {', '.join(merged)}")
        return text.map(lambda key: merged.get(key, key))

    def question(self, problem: str) -> DataError:
        return DataError(f"{self.source}: {problem}")

    def error(self, column: str, where: ArrayLike, problem: str) -> DataError:
        """An error about the first cell that the mask `where` marks."""
        row = int(np.argmax(where))
        file, line = self.frame.index[row]
        value = str(self.frame[column].iloc[row])[:60]
        return DataError(f'{file}, line {line}, column "{column}": {value!r} {problem}')

    def drop(self, where: ArrayLike, reason: str) -> None:
        where = np.asarray(where, bool)
        if where.any():
            place = f"the first on line {self.frame.index[where.argmax()][1]}"
            self.notes.append(LeftOut(f"left out {where.sum()} rows {reason}, {place}"))
            self.frame = self.frame[~where]
        if self.frame.empty:
            raise DataError(f"{self.source} has no usable rows: {'; '.join(self.notes)}.")


def is_gap(table: Table, text: pd.Series) -> pd.Series:
    return text.str.lower().isin(GAPS) | text.isin(table.options.missing_values)


def read_table(
    source: str,
    options: ReadOptions,
    expected: Iterable[str | None] = (),
    keep_empty_rows: bool = False,
    layout: Iterable[int] = (),
) -> Table:
    """`expected` names columns that should be there, which helps to find the header.

    With `keep_empty_rows`, a row of empty fields between others is an input too. `layout` is that
    of the table which a run was trained on.
    """
    paths = resolve(source, options)
    require_within(source, sum(map(unpacked_size, paths)), MAX_BYTES, "bytes when unpacked")
    table = Table(source, pd.DataFrame(), options, layout=list(layout))
    names, rows = {plain_name(name) for name in expected if name}, 0
    frames: dict[str, pd.DataFrame] = {}
    for path in paths:
        frame = _read_file(path, table, names, keep_empty_rows)
        rows += len(frame)
        require_shape(source, rows, frame.shape[1])
        first = next(iter(frames.values()), frame)
        spelling = {plain_name(column): column for column in first}
        if set(map(plain_name, frame)) != set(spelling):
            raise DataError(
                f"{path} has the columns {', '.join(frame)}, but {paths[0]} has {', '.join(first)}."
            )
        frame.columns = [spelling[plain_name(column)] for column in frame]
        frames[source if len(paths) == 1 else str(path)] = frame
    table.frame, table.notes = pd.concat(frames), list(dict.fromkeys(table.notes))
    if table.frame.empty:
        raise DataError(f"{source} is empty: it has no rows of data.")
    return table


def _read_file(path: Path, table: Table, expected: set[str], keep_empty_rows: bool) -> pd.DataFrame:
    options, notes, suffix = table.options, table.notes, suffix_of(path)
    with open_bytes(path) as file:
        magic = file.read(4)
    if magic == b"PAR1":
        return read_parquet(path)
    if magic == b"PK\x03\x04":
        cells = read_workbook(path, options, notes)
        return find_table(path, cells, expected, options, notes, keep_empty_rows, table.layout)

    text = _read_text(path, options, notes)
    is_json = suffix not in (".csv", ".tsv") and re.match(r'\s*(\[\s*)?\{\s*"', text)
    if is_json or suffix in (".json", ".jsonl", ".ndjson"):
        return read_json(path, text)
    require_within(path, _longest_line(text), MAX_LINE, "characters in a line")

    may_be_aligned = not (options.delimiter or expected & {"text", "prompt"})
    is_lines = suffix == ".txt" and not options.delimiter and not _is_a_table(text, expected)
    cells = read_aligned(path, text, options, notes) if may_be_aligned else None
    if cells is None and is_lines:
        lines = pd.Series(text.split("\n"), name="text")
        return lines.set_axis(lines.index + 1)[lambda line: line.str.strip() != ""].to_frame()
    if cells is None:
        cells, table.delimiter = read_cells(path, text, options, notes)
    cells.attrs["is_stripped"] = True  # This saves `Table.text` its work.
    return find_table(path, cells, expected, options, notes, keep_empty_rows, table.layout)


def _read_text(path: Path, options: ReadOptions, notes: list[str]) -> str:
    blocks, rows = [], 0
    with open_text(path, options.encoding, notes) as file:
        while block := file.read(2**24):  # so that too many rows are refused before they are held
            rows += block.count("\n")
            require_within(path, rows, MAX_ROWS, "rows")
            blocks.append(block.replace("\ufeff", "").replace("\0", ""))
    text = "".join(blocks).rstrip("\x1a")
    if not text or text.isspace():
        raise DataError(f"{path} is empty.")
    return text


def _longest_line(text: str) -> int:
    """Exact only for a line that is over the limit, which must cover one of these places."""
    places = range(0, len(text), MAX_LINE)
    ends = ((text.rfind("\n", 0, place), text.find("\n", place)) for place in places)
    return max((end if end >= 0 else len(text)) - start - 1 for start, end in ends)


def _is_a_table(text: str, expected: set[str]) -> bool:
    """Prose has commas too, so a .txt file needs tabs, or a header that names a known column."""
    lines = [line for line in text[: 2**16].split("\n") if line.strip()]
    lines = [line for line in lines if not line.startswith("# ")][:20] or [""]
    has_tabs = sum("\t" in line.strip() for line in lines) > len(lines) / 2
    names = {plain_name(cell.strip('" ')) for cell in re.split("[,;|]", lines[0])}
    return has_tabs or any(not name.isdigit() for name in expected & names)
