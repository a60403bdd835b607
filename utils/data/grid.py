"""Find the table in a grid of cells, as a CSV file or a sheet gives it."""

import re
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .dates import match_date
from .options import DataError, ReadOptions
from .report import LeftOut

GAPS = {
    *("", "na", "n/a", "n.a.", "nan", "nat", "null", "none", "nil", "missing", "<na>", "\\n"),
    *("-", "--", "–", "—", "?", ".", "#n/a", "#div/0!", "#value!", "#num!", "#ref!"),
}
_NUMERIC = re.compile(r"[-+−$€£(]?\.?\d[\d\s.,:/'TZ+eE%€)-]*")
_TOTAL = re.compile(r"((grand |sub-?)?tota+l[se]?|sum(me|a)?|gesamt):?")


def plain_name(name: Any) -> str:
    """A column's name without what differs between two savings of one file."""
    return (
        re.sub(r"[\s_\ufeff\u200b]+", " ", unicodedata.normalize("NFKC", str(name)))
        .strip()
        .casefold()
    )


def is_value(cell: str) -> bool:
    """Whether it is a number or a date, rather than a name or a text."""
    return bool(_NUMERIC.fullmatch(cell) or (re.search(r"\d", cell) and match_date(cell)))


def _holds_values(column: np.ndarray) -> bool:
    filled = [cell for cell in column if cell.lower() not in GAPS]
    return bool(filled) and all(map(is_value, filled))


class StoredNumber(str):
    """The text of a cell that a workbook holds as a number. Its decimal sign is a point."""


def find_table(
    path: Path,
    cells: pd.DataFrame,
    expected: set[str],
    options: ReadOptions,
    notes: list[str],
    keep_empty_rows: bool = False,
    layout: list[int] | None = None,
) -> pd.DataFrame:
    """The rows below the title and above the footnotes, under their columns' names.

    Its index has the lines. `layout` has the places of a table's columns, if it has no header. An
    empty list is filled with them, and a later file's columns are then numbered in the same way.
    """
    cells = cells[cells.index > (options.skip_rows or 0)]
    # Most columns repeat their values, so each distinct text is handled once.
    codes, distinct = pd.concat([column for _, column in cells.items()]).factorize()
    texts = np.array([*map(str.strip, distinct.tolist()), ""], object)
    codes = codes.reshape(cells.shape[::-1]).T
    is_present, is_filled = codes >= 0, (texts != "")[codes]
    is_row = is_filled.any(axis=1)
    if not is_row.any():
        raise DataError(f"{path} is empty: it has no rows of data.")
    rows = slice(None) if is_row.all() else is_row  # A slice copies nothing.
    codes, is_filled, lines = codes[rows], is_filled[rows], cells.index[rows]
    grid, widths = texts[codes], is_present.sum(axis=1)[is_row]

    first, has_header = _find_first_row(path, grid, expected, options)
    above, start, names = first, first, [str(number) for number in range(grid.shape[1])]
    if has_header:
        above, start, names = _read_header(grid, first, expected)
        inputs = [c for c, name in enumerate(grid[first]) if plain_name(name) in expected]
        if keep_empty_rows and start > first + 1 and (grid[first + 1, inputs] != "").any():
            start = first + 1  # better a prediction for a row of units than none for an input
        if start - above > 1 or not expected & set(map(plain_name, names)):
            place = " to ".join(dict.fromkeys(map(str, lines[[above, start - 1]])))
            notes.append(f"took line {place} as the header: {', '.join(names):.80} (--header)")
    else:
        notes.append("no header, so the columns are called 0, 1, 2 ... (--header)")
    if above:
        notes.append(LeftOut(f"left out {above} rows above the table (--skip_rows)"))
    if options.skip_footer is None:
        is_input = [plain_name(name) in expected for name in names]
        end = _find_end(grid, start, is_input, np.diff(lines, prepend=0) > 1)
    else:
        end = max(start, len(grid) - max(0, options.skip_footer))
    if end < len(grid):
        footer = (
            f"left out {len(grid) - end} rows of totals or notes, from line {lines[end]} "
            f'("{"".join(grid[end]):.30}"; --skip_footer)'
        )
        notes.append(LeftOut(footer))

    width = widths[first]
    if (too_long := is_filled[start:end, width:].any(axis=1)).any():
        raise DataError(
            f"{path}, line {lines[start + too_long.argmax()]}, has more fields than the {width} on "
            f"line {lines[first]}. Quote the field, or set --delimiter or --skip_rows."
        )
    used = np.flatnonzero(is_filled[first:end].any(axis=0))
    if not has_header:
        used = _numbered_columns(used, width, expected, [] if layout is None else layout)
    if (is_short := widths[start:end] <= used[-1]).any():
        line = lines[start + is_short.argmax()]
        notes.append(f"{is_short.sum()} rows end early, the first on line {line}")
    names = [(names[c] or f"unnamed {n}") if has_header else str(n) for n, c in enumerate(used)]
    counts = Counter(map(plain_name, names))
    if twice := [name for name in names if counts[plain_name(name)] > 1]:
        raise DataError(
            f'{path}, line {lines[first]}: two columns are called "{twice[0]}". Rename one.'
        )

    is_repeat = (grid[start:end, used[0]] == grid[first, used[0]]) & has_header
    is_repeat[is_repeat] = (grid[start:end][is_repeat] == grid[first]).all(axis=1)
    if is_repeat.any():
        notes.append(LeftOut(f"left out {is_repeat.sum()} repeats of the header"))
    kept = start + np.flatnonzero(~is_repeat)
    strings = pd.Series(texts, dtype=str).array
    columns = {name: strings.take(codes[kept, c]) for name, c in zip(names, used, strict=True)}
    frame = pd.DataFrame(columns, lines[kept])
    if cells.attrs.get("has_stored_numbers"):
        originals = cells.loc[frame.index].iloc[:, used].set_axis(names, axis=1)
        frame = originals.where(originals.map(lambda cell: type(cell) is StoredNumber), frame)
    frame.attrs = {"is_stripped": not cells.attrs}  # This saves `Table.text` its work.
    labels = frame.iloc[:, 0]
    if totals := [cell for cell in labels.unique().tolist() if _TOTAL.fullmatch(cell.lower())]:
        line = labels.isin(totals).idxmax()
        notes.append(f'rows called "{totals[0]}" are kept as data, the first on line {line}')
    blank = cells.index[~is_row]
    if keep_empty_rows or width == 1:  # "" is how a table of one column writes a gap
        has_fields = is_present[~is_row].sum(axis=1) >= width
        is_gap = has_fields & (blank > lines[max(first, start - 1)]) & (blank < lines[end - 1])
        frame, blank = (
            frame.reindex(frame.index.union(blank[is_gap]), fill_value=""),
            blank[~is_gap],
        )
    if len(blank):
        notes.append(LeftOut(f"left out {len(blank)} blank rows"))
    return frame


def _numbered_columns(
    filled: np.ndarray, width: int, expected: set[str], layout: list[int]
) -> np.ndarray:
    """A column that is empty in this file keeps its number, or the others would be mixed up."""
    has_gaps = bool(layout) and layout[-1] >= len(layout)
    lacks_columns = len(filled) < len(layout) and set(filled) <= set(layout)
    if lacks_columns or (has_gaps and width > layout[-1]):
        return np.array([place for place in layout if place < width])
    is_missed = any(name.isdigit() and len(filled) <= int(name) < width for name in expected)
    used = np.arange(width) if is_missed or len(filled) < len(layout) else filled
    layout[:] = layout or used.tolist()
    return used


def _find_first_row(
    path: Path, grid: np.ndarray, expected: set[str], options: ReadOptions
) -> tuple[int, bool]:
    """The header or else the first row of data, and whether it is a header."""
    counts = (grid[:1000] != "").sum(axis=1)
    numbered = {name for name in expected if name.isdigit() and int(name) < grid.shape[1]}
    top = range(1 if options.skip_rows is not None else min(100, len(grid)))
    wide = [row for row in top if counts[row] > int(np.median(counts)) / 2] or [0]
    matches = {row: len((expected - numbered) & set(map(plain_name, grid[row]))) for row in wide}
    for row in sorted(filter(matches.get, wide), key=lambda row: (-matches[row], -counts[row])):
        is_among_data = row and counts[row - 1] == counts[row] and _recurs(grid[row:1000])
        if not is_among_data:
            return row, options.header is not False

    first, has_header = wide[0], options.header
    if has_header is None:
        cells = [cell for cell in grid[first] if cell]
        is_numbering = cells == [str(number) for number in range(len(cells))]
        below = list(grid[first + 1 : first + 9].flat)
        is_unlike = not all(map(str.isdigit if len(cells) > 2 else is_value, filter(None, below)))
        if is_numbering and is_unlike and len(cells) > 1:  # as pandas names columns
            problem = f'"{", ".join(cells):.20}" may be names or data'
            raise DataError(f"{path}: {problem}. Set --header true or false.")
        # Names are short, are not numbers or dates, and do not come again in their column.
        is_data = any(is_value(cell) or len(cell.split()) > 8 for cell in cells)
        are_numbered = expected and all(map(str.isdigit, expected)) and "text" not in cells
        has_header = not (is_data or are_numbered or _recurs(grid[first:1000]))
    while not has_header and first and _holds_values(grid[first - 1]):
        first -= 1  # a row with many gaps is no title
    return first, has_header


def _recurs(rows: np.ndarray) -> bool:
    """Whether a cell of the first row comes again below it, other than in a copy of that row."""
    has_values = [any(map(is_value, row)) for row in rows[1:3]]
    is_same = rows[2 if has_values == [False, True] else 1 :] == rows[0]  # names of two rows
    return bool((is_same[~is_same.all(axis=1)] & (rows[0] != "")).any())


def _read_header(grid: np.ndarray, first: int, expected: set[str]) -> tuple[int, int, list[str]]:
    """The header's first row, the data's first row, and the names."""
    start = first + 1
    for row in range(first + 1, min(first + 4, len(grid) - 1)):  # units, or the names in groups
        words = [c for c, cell in enumerate(grid[row]) if cell.lower() not in GAPS]
        if grid.shape[1] == 1 or any(map(is_value, grid[row])) or (grid[row] == grid[first]).all():
            break
        if any(map(_are_file_names, grid[row : row + 2].T)):  # as beside the words "one" and "2"
            break
        has_enough_below = len(grid) - (row + 1) >= row - first
        if has_enough_below and any(_holds_values(grid[row + 1 : row + 100, c]) for c in words):
            start = row + 1
    names, plain = list(grid[first]), list(map(plain_name, grid[first]))
    counts, has_data = Counter(plain), (grid[start:1000] != "").any(axis=0)
    is_vague = [(counts[n] > 1 or not n) and has_data[c] for c, n in enumerate(plain)]
    repeats = any(count > 1 for name, count in counts.items() if name)
    above = first
    while above > max(0, first - 2):
        row = grid[above - 1]
        is_title = (row != "").sum() == 1 and (row[0] or not repeats)
        if is_title or any(is_value(cell) and not cell.isdigit() for cell in row):
            break
        above -= 1

    levels = (
        pd.DataFrame(grid[above:start]).where(lambda level: level != "", None).to_numpy(copy=True)
    )
    for level in levels[:-1]:  # a group's name stands over the first of its columns only
        for column in range(1, len(level)):
            level[column] = level[column - 1] if pd.isna(level[column]) else level[column]
    joined = [" ".join(dict.fromkeys(filter(pd.notna, column))) for column in levels.T]
    found = [len(expected & set(map(plain_name, each))) for each in (joined, names)]
    if found[0] > found[1] or (any(is_vague) and not found[1] and (repeats or start > first + 1)):
        return above, start, joined
    if not any(is_vague) or (
        above == first - 1 and not repeats and not grid[above, is_vague].all()
    ):
        return first, start, names
    return above, start, list(np.where(is_vague, joined, names).tolist())


def _are_file_names(cells: np.ndarray) -> bool:
    return all(re.search(r"\w\.[A-Za-z]\w{2,3}$", cell) for cell in cells)


def _find_end(grid: np.ndarray, start: int, is_input: list[bool], is_apart: np.ndarray) -> int:
    """Where totals and footnotes begin. Text in a column that the task reads is data."""
    end, is_wide = len(grid), (grid[max(0, start - 1) : start + 9] != "").any(axis=0).sum() > 2
    while end > start + 1 and grid.shape[1] > 1:
        row = grid[end - 1]
        filled = np.flatnonzero(row != "")
        column = next((c for c in filled if _TOTAL.fullmatch(plain_name(row[c]))), filled[0])
        cell, sample = row[column], grid[start : min(end - 1, start + 100), column]
        is_total = bool(_TOTAL.fullmatch(plain_name(cell)))
        if is_value(cell) or cell.lower() in GAPS:
            break
        if sum(map(is_value, sample)) > len(sample) / 2:  # text under numbers or dates
            is_note = is_total or not any(map(is_value, row))
        else:
            is_new = cell not in grid[start : end - 1, column] and len(grid) - end < 20
            may_be = not is_input[column] or (is_wide and is_apart[max(start, end - 5) : end].any())
            is_note = bool(is_new and may_be and (is_total or (is_wide and len(filled) == 1)))
        if not is_note:
            break
        end -= 1
    return end
