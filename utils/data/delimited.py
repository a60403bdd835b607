"""CSV and its kin, as a grid of text. The csv module splits the fields."""

import csv
import io
import itertools
import re
import sys
from collections import Counter
from pathlib import Path

import pandas as pd

from .grid import is_value
from .limits import MAX_CELLS, MAX_LINE, require_shape, require_within
from .options import DataError, ReadOptions
from .report import LeftOut

_DELIMITERS = "\t;|,"  # of two that fit equally the first wins, as a comma may be a decimal sign
_ONE_COLUMN = "\x1f"
Rows = dict[int, tuple[str, ...]]
"""The fields of each row, by its first line."""


def read_cells(
    path: Path, text: str, options: ReadOptions, notes: list[str]
) -> tuple[pd.DataFrame, str]:
    """Every cell as text, indexed by line number, and the delimiter. An absent cell is None."""
    delimiter, multiline = options.delimiter, options.multiline
    if declared := re.match(r'"?sep=(.)"?\n', text):  # Excel's own hint
        delimiter, text = delimiter or declared[1], text[declared.end() - 1 :]
    delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
    if delimiter is None:
        delimiter = "\t" if ".tsv" in path.suffixes and "\t" in text else _guess_delimiter(text)
        notes += [f"fields are separated by {delimiter} (--delimiter)"] * (delimiter in ";|")
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise DataError(f"--delimiter takes one character or 'tab', not {delimiter!r}.")
    if (plain := _read_plain(path, text, delimiter)) is not None:
        return plain, delimiter

    require_within(path, text.count(delimiter) + text.count("\n"), MAX_CELLS, "cells")
    rows, odd_lines = _split(text, delimiter, multiline is not False)
    if multiline is None and len(rows) < text.rstrip("\n").count("\n") + 1:
        # A stray quote that opens and one that closes may have swallowed the rows between them.
        single, single_odd_lines = _split(text, delimiter, False)
        is_doubtful = odd_lines or delimiter == "\t" or not _is_whole(rows)
        if _is_whole(single) and (is_doubtful or _are_rows(single, rows)):
            rows, odd_lines = single, single_odd_lines

    is_quoted = re.match(r'".*\n"', text) is not None
    if delimiter != "," or is_quoted:  # Otherwise, 1,5 may be one number.
        rows = _with_row_names(rows, is_quoted)
    width = _usual_width(rows)[0]
    comments = [n for n, row in rows.items() if row and row[0][:1] == "#" and len(row) != width]
    _leave_out(rows, comments if width > 1 else [], notes)
    for line in odd_lines:
        if line in rows and len(rows[line]) != width:
            raise DataError(
                f"{path}, line {line}: a quote is not closed, or stands inside a quoted field. "
                'Write a quote within a field as "", or check --delimiter.'
            )
    if odd_lines:
        notes.append(
            f"in {len(odd_lines)} fields an odd quote is text, the first on line {odd_lines[0]} "
            "(--multiline)"
        )
    return _as_grid(path, rows), delimiter


def _read_plain(path: Path, text: str, delimiter: str) -> pd.DataFrame | None:
    """By pyarrow, which is far faster. None unless each line is a full row, without quotes."""
    import pyarrow.csv

    width = text.count(delimiter, 0, text.find("\n")) + 1
    if width == 1 or '"' in text or delimiter == " " or not delimiter.isascii():
        return None
    lines = text.count("\n") + (not text.endswith("\n"))
    require_shape(path, lines, width)
    names = list(map(str, range(width)))
    try:
        cells = pyarrow.csv.read_csv(
            io.BytesIO(text.encode()),
            pyarrow.csv.ReadOptions(column_names=names),
            pyarrow.csv.ParseOptions(delimiter=delimiter),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, "large_string")),
        ).to_pandas()
    except pyarrow.ArrowInvalid:
        return None
    if len(cells) < lines:  # It has passed over blank lines, so the line numbers are lost.
        return None
    if not text.isascii() or any(space in text for space in " \t\v\f\x1c\x1d\x1e\x1f"):
        cells = cells.apply(lambda column: column.str.strip())
    return cells.set_axis(cells.index + 1)


def _with_row_names(rows: Rows, is_quoted: bool) -> Rows:
    """R writes a name before each row, and nothing above those names in the header."""
    filled = [line for line, row in rows.items() if row]
    if len(filled) < 3:
        return rows
    header, *body = (rows[line] for line in filled)
    if any(len(row) != len(header) + 1 for row in body) or any(map(is_value, header)):
        return rows
    names = {row[0] for row in body if row[0].isdigit() or not is_value(row[0]) or is_quoted}
    are_names = len(names) == len(body) and any(row[-1] for row in body)
    return rows | {filled[0]: ("", *header)} if are_names and len(header) > 1 else rows


def _split(text: str, delimiter: str, multiline: bool) -> tuple[Rows, list[int]]:
    """The rows, and the lines with a quote that is text but is not written as CSV asks."""
    text, odd_lines = _escape_odd_quotes(text, delimiter, multiline) if '"' in text else (text, [])
    csv.field_size_limit(max(MAX_LINE, len(text)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != " ")
    rows, line = {}, 1
    for row in reader:
        rows[line], line = tuple(map(sys.intern, row)), reader.line_num + 1
    return rows, odd_lines


def _escape_odd_quotes(text: str, delimiter: str, multiline: bool) -> tuple[str, list[int]]:
    """CSV readers drop such a quote from the user's text, or let it swallow the next rows."""
    odd_lines: list[int] = []
    counted = 0

    def requote(field: re.Match[str]) -> str:
        nonlocal counted
        if field["right"]:
            return field[0]
        odd_lines.append(text.count("\n", counted, field.start()) + (odd_lines or [1])[-1])
        counted = field.start()
        content = field["inner"].replace('""', '"') if field["inner"] else field["bare"]
        return '"' + content.replace('"', '""') + '"'

    end = re.escape(delimiter) + r"\n"
    inside = '[^"]*' if multiline else r'[^"\n]*'
    closing, lone = rf'"(?= *(?:[{end}]|\Z))', rf'(?<![{end}])"(?! *(?:[{end}]|\Z))'
    kinds = (
        rf'(?P<right>"{inside}(?:""{inside})*{closing})',  # "6"", long"
        rf'"(?![^{end}]*{closing})(?P<inner>[^"\n]*(?:{lone}[^"\n]*)+){closing}',  # "6" x, y"
        rf'(?P<bare>"[^{end}]*)',  # "Good" film
    )
    return re.sub(rf"(?<![^{end}]) *(?:{'|'.join(kinds)})", requote, text), odd_lines


def _widths(rows: Rows) -> list[int]:
    filled = [row for row in rows.values() if row]
    return [len(row) for row in filled if row[0][:2] != "# "] or list(map(len, filled))


def _is_whole(rows: Rows) -> bool:
    return len(set(itertools.dropwhile(lambda width: width < 2, _widths(rows)))) == 1


def _are_rows(single: Rows, rows: Rows) -> bool:
    """Whether the lines inside quotes have a column of numbers, or of the other rows' labels."""
    inside = [row for line, row in single.items() if row and row != rows.get(line)]
    seen = {cell for row in rows.values() for cell in row}
    columns = zip(*inside, strict=False)
    return any(all(cell in seen or is_value(cell) for cell in column) for column in columns)


def _usual_width(rows: Rows) -> tuple[int, float]:
    """The commonest number of fields above one, and the share of the rows that have it."""
    counts = Counter(_widths(rows))
    width = max(counts.keys() - {1}, key=lambda width: (counts[width], width), default=1)
    return width, counts[width] / counts.total() if width > 1 else 0


def _guess_delimiter(text: str) -> str:
    sample = re.sub(r"\A(?:#.*\n|\n)+(?=.*\n.)", "", text[: 2**18])
    first_line = sample.lstrip().partition("\n")[0]
    candidates = [delimiter for delimiter in _DELIMITERS if delimiter in sample]
    if len(candidates) == 1 and candidates[0] in first_line:
        return candidates[0]
    fits = {
        delimiter: max(_usual_width(_split(sample, delimiter, way)[0])[1] for way in (True, False))
        for delimiter in candidates
    }
    best = max(fits, key=lambda delimiter: fits[delimiter], default=_ONE_COLUMN)
    return best if best in first_line or fits.get(best, 0) >= 0.5 else _ONE_COLUMN


def read_aligned(
    path: Path, text: str, options: ReadOptions, notes: list[str]
) -> pd.DataFrame | None:
    """Columns that spaces set apart. None unless there are several, with many numbers in them."""
    if not _may_be_aligned(text):
        return None
    lines = dict(enumerate(text.split("\n"), 1))
    lines = {n: line for n, line in lines.items() if line.strip() and n > (options.skip_rows or 0)}
    comments = [n for n, line in lines.items() if re.match(r" *[#%]|[-= ]+$", line)]
    head = [n for n in itertools.islice(lines, 20) if n not in comments][:6]
    for last, line in itertools.pairwise(head):  # a title ends at a blank line before the names
        if last + 1 not in lines and not any(map(is_value, lines[line].split())):
            comments = sorted({*comments, *head[: head.index(line)]})
    rows = _split_at_spaces(path, {n: lines[n] for n in sorted(lines.keys() - set(comments))})
    width = _usual_width(rows)[0]
    if width < 2 or not any(map(is_value, rows[max(rows)])):
        return None
    first = min(rows)
    if any(map(is_value, rows[first])):  # numpy.savetxt writes names and units as comments
        for line in range(first - 1, first - 3, -1):
            names = tuple(lines.get(line, "").lstrip("#% ").split())
            if len(names) != width or any(map(is_value, names)):
                break
            rows = {line: names, **rows}
            comments.remove(line)
    _leave_out(rows, comments, notes)
    notes.append("columns are set apart by spaces (--delimiter)")
    return _as_grid(path, rows)


def _may_be_aligned(text: str) -> bool:
    sample = re.sub(r"(?m)^ *#.*", "", text[: 2**16]).strip()
    words = sample.split()[-500:]
    if " " not in sample or sum(map(is_value, words)) <= len(words) / 5:
        return False
    # Commas within the values are no delimiter, if the header has none and spaces do the work.
    is_padded = sample.count("  ") > sample.count("\n") and not re.search(r"\A.*,|, | ,", sample)
    return _guess_delimiter(text) in (_ONE_COLUMN, "," * is_padded)


def _split_at_spaces(path: Path, lines: dict[int, str]) -> Rows:
    """At each run of spaces if that fits every line, or else where all lines have a space."""
    longest = max(map(len, lines.values()), default=0)
    require_shape(path, len(lines), len(next(iter(lines.values()), "").split()))
    csv.field_size_limit(max(MAX_LINE, longest))
    fields = csv.reader(map(str.strip, lines.values()), delimiter=" ", skipinitialspace=True)
    is_quoted = all(line.startswith('"') for line in lines.values())
    rows = _with_row_names(dict(zip(lines, map(tuple, fields), strict=False)), is_quoted)
    if _usual_width(rows)[1] == 1 and len(rows) == len(lines):
        return rows
    is_padded = ["  " in line.strip() for line in lines.values()]
    if not any(is_padded[:1]) and sum(is_padded) <= len(lines) / 2:
        return {}
    require_shape(path, len(lines), longest)
    content = io.StringIO("\n".join(lines.values()))
    cells = pd.read_fwf(content, infer_nrows=len(lines), header=None, dtype=str, na_filter=False)
    return dict(zip(lines, map(tuple, cells.to_numpy()), strict=True))


def _leave_out(rows: Rows, comments: list[int], notes: list[str]) -> None:
    for line in comments:
        rows.pop(line, None)
    if comments:
        notes.append(
            LeftOut(f"left out {len(comments)} comment lines, the first on line {comments[0]}")
        )


def _as_grid(path: Path, rows: Rows) -> pd.DataFrame:
    width = max(map(len, rows.values()), default=0)
    require_shape(path, len(rows), width)
    padded = [(*map(str.strip, row), *[None] * (width - len(row))) for row in rows.values()]
    return pd.DataFrame(padded, list(rows), dtype=str)
