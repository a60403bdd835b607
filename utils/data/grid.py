"""Find the table in a grid of cells, as a CSV file or a sheet gives it."""

import re
import unicodedata
from collections import Counter
from pathlib import Path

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
_FILE_NAME = re.compile(r"\w\.[A-Za-z]\w{2,3}$")
_TOTAL = r"((grand |sub-?)?tota+l[se]?|sum(me|a)?|gesamt):?"


def plain_name(name: object) -> str:
    """A column's name without what differs between two savings of one file."""
    normal = unicodedata.normalize("NFKC", str(name))
    return re.sub(r"[\s_\ufeff\u200b]+", " ", normal).strip().casefold()


def is_value(cell: str) -> bool:
    """Whether it is a number or a date, rather than a name or a text."""
    return bool(_NUMERIC.fullmatch(cell) or (re.search(r"\d", cell) and match_date(cell)))


def _holds_values(column: np.ndarray) -> bool:
    filled = [cell for cell in column if cell.lower() not in GAPS]
    return bool(filled) and all(map(is_value, filled))


def find_table(
    path: Path,
    cells: pd.DataFrame,
    expected: set[str],
    options: ReadOptions,
    notes: list[str],
    keep_empty_rows: bool,
    layout: list[int],
) -> pd.DataFrame:
    """The rows below the title and above the footnotes, under their columns' names.

    `cells` has stripped text by line number, and None past a line's end. An empty `layout` is
    filled with the places of the columns of a table without a header, for numbering a later file's.
    """
    cells = cells.loc[(options.skip_rows or 0) + 1 :]
    widths, cells = cells.count(axis=1), cells.fillna("")
    is_filled = (cells != "").to_numpy()
    is_row = is_filled.any(axis=1)
    if not is_row.any():
        raise DataError(f"{path} is empty: it has no rows of data.")
    rows, is_filled, lines = cells[is_row], is_filled[is_row], cells.index[is_row]
    grid = rows.head(1000).to_numpy(object)  # The top of a table is enough to find its header.

    first, has_header = _find_first_row(path, grid, expected, options)
    above, start, names = first, first, [str(number) for number in range(grid.shape[1])]
    if has_header:
        above, start, names = _read_header(grid, first, expected)
        inputs = [c for c, name in enumerate(grid[first]) if plain_name(name) in expected]
        if keep_empty_rows and start > first + 1 and (grid[first + 1, inputs] != "").any():
            start = first + 1  # A prediction for a row of units is better than none for an input.
        if start - above > 1 or not expected & set(map(plain_name, names)):
            place = " to ".join(dict.fromkeys(map(str, lines[[above, start - 1]])))
            notes.append(f"took line {place} as the header: {', '.join(names):.80} (--header)")
    else:
        notes.append("no header, so the columns are called 0, 1, 2 ... (--header)")
    if above:
        notes.append(LeftOut(f"left out {above} rows above the table (--skip_rows)"))
    if options.skip_footer is None:
        end = _find_end(rows, start, [plain_name(name) in expected for name in names])
    else:
        end = max(start, len(rows) - max(0, options.skip_footer))
    if end < len(rows):
        footer = f'from line {lines[end]} ("{"".join(rows.iloc[end]):.30}"; --skip_footer)'
        notes.append(LeftOut(f"left out {len(rows) - end} rows of totals or notes, {footer}"))

    frame, width = rows.iloc[start:end], widths[lines[first]]
    if (too_long := is_filled[start:end, width:].any(axis=1)).any():
        raise DataError(
            f"{path}, line {frame.index[too_long][0]}, has more fields than the {width} on "
            f"line {lines[first]}. Quote the field, or set --delimiter or --skip_rows."
        )
    used = np.flatnonzero(is_filled[first : max(end, first + 1)].any(axis=0))
    if not has_header:
        used = _numbered_columns(used, width, expected, layout)
    if len(short := frame.index[widths[is_row].iloc[start:end] <= used[-1]]):
        notes.append(f"{len(short)} rows end early, the first on line {short[0]}")
    names = [str(names[c] or f"unnamed {n}") if has_header else str(n) for n, c in enumerate(used)]
    counts = Counter(map(plain_name, names))
    if twice := [name for name in names if counts[plain_name(name)] > 1]:
        raise DataError(
            f'{path}, line {lines[first]}: two columns are called "{twice[0]}". Rename one.'
        )

    begin_alike = frame[frame.iloc[:, used[0]] == grid[first, used[0]]]
    if has_header and (is_repeat := (begin_alike.to_numpy() == grid[first]).all(axis=1)).any():
        notes.append(LeftOut(f"left out {is_repeat.sum()} repeats of the header"))
        frame = frame.drop(begin_alike.index[is_repeat])
    labels = frame.iloc[:, used[0]]
    if len(totals := labels[labels.str.fullmatch(_TOTAL, case=False)]):
        place = f"the first on line {totals.index[0]}"
        notes.append(f'rows called "{totals.iloc[0]}" are kept as data, {place}')
    blank = widths[~is_row]
    if keep_empty_rows or width == 1:  # A table of one column writes a gap as "".
        inside = blank.loc[lines[max(first, start - 1)] : lines[end - 1]]
        gaps = inside.index[inside >= width]
        frame, blank = cells.loc[frame.index.union(gaps)], blank.drop(gaps)
    if len(blank):
        notes.append(LeftOut(f"left out {len(blank)} blank rows"))
    return frame.iloc[:, used].set_axis(names, axis=1)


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
    counts = (grid != "").sum(axis=1)
    numbered = {name for name in expected if name.isdigit() and int(name) < grid.shape[1]}
    top = range(1 if options.skip_rows is not None else min(100, len(grid)))
    wide = [row for row in top if counts[row] > int(np.median(counts)) / 2] or [0]
    matches = {row: len((expected - numbered) & set(map(plain_name, grid[row]))) for row in wide}
    for row in sorted(filter(matches.get, wide), key=lambda row: (-matches[row], -counts[row])):
        is_among_data = row and counts[row - 1] == counts[row] and _recurs(grid[row:])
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
        has_header = not (is_data or are_numbered or _recurs(grid[first:]))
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
        if any(all(map(_FILE_NAME.search, pair)) for pair in grid[row : row + 2].T):
            break  # These are clips, whose transcripts may well be "one" and then "2".
        has_enough_below = len(grid) - (row + 1) >= row - first
        if has_enough_below and any(_holds_values(grid[row + 1 : row + 100, c]) for c in words):
            start = row + 1
    names, plain = list(grid[first]), list(map(plain_name, grid[first]))
    counts, has_data = Counter(plain), (grid[start:] != "").any(axis=0)
    is_vague = [(counts[n] > 1 or not n) and has_data[c] for c, n in enumerate(plain)]
    repeats = any(count > 1 for name, count in counts.items() if name)
    above = first
    while above > max(0, first - 2):
        row = grid[above - 1]
        is_title = (row != "").sum() == 1 and (row[0] or not repeats)
        if is_title or any(is_value(cell) and not cell.isdigit() for cell in row):
            break
        above -= 1

    levels = grid[above:start].copy()
    for column in range(1, len(names)):  # A group's name stands over its first column only.
        is_empty = levels[:-1, column] == ""
        levels[:-1, column][is_empty] = levels[:-1, column - 1][is_empty]
    joined = [" ".join(dict.fromkeys(filter(None, column))) for column in levels.T]
    found = [len(expected & set(map(plain_name, each))) for each in (joined, names)]
    if found[0] > found[1] or (any(is_vague) and not found[1] and (repeats or start > first + 1)):
        return above, start, joined
    is_partly_named = above == first - 1 and not repeats and not grid[above, is_vague].all()
    if is_partly_named or not any(is_vague):
        return first, start, names
    return above, start, np.where(is_vague, joined, names).tolist()


def _find_end(rows: pd.DataFrame, start: int, is_input: list[bool]) -> int:
    """Where totals and footnotes begin. Text in a column that the task reads is data."""
    is_wide = (rows.iloc[max(0, start - 1) : start + 9] != "").any().sum() > 2
    is_apart = np.diff(rows.index, prepend=0) > 1
    end = len(rows)
    while end > start + 1 and rows.shape[1] > 1:
        row = rows.iloc[end - 1].tolist()
        filled = [c for c, cell in enumerate(row) if cell]
        totals = [c for c in filled if re.fullmatch(_TOTAL, plain_name(row[c]))]
        column = (totals or filled)[0]
        cell, earlier = row[column], rows.iloc[start : end - 1, column]
        if is_value(cell) or cell.lower() in GAPS:
            break
        if earlier.head(100).map(is_value).mean() > 0.5:  # It is text under numbers or dates.
            is_note = bool(totals) or not any(map(is_value, row))
        else:
            is_new = len(rows) - end < 20 and (earlier != cell).all()
            may_be = not is_input[column] or (is_wide and is_apart[max(start, end - 5) : end].any())
            is_note = bool(is_new and may_be and (totals or (is_wide and len(filled) == 1)))
        if not is_note:
            break
        end -= 1
    return end
