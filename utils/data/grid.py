"""Find the table in a grid of cells, as a CSV file or a sheet gives it."""

import re
import unicodedata
from pathlib import Path
from typing import Any

import pandas as pd

from .options import DataError, ReadOptions

_LOOKS_LIKE_A_VALUE = re.compile(r"[-+−$€£(]?\.?\d[\d\s.,:/'TZ+eE%)-]*")


def plain_name(name: Any) -> str:
    """A column's name without what differs between two savings of one file."""
    return (
        re.sub(r"[\s_\ufeff\u200b]+", " ", unicodedata.normalize("NFKC", str(name)))
        .strip()
        .casefold()
    )


def find_table(
    path: Path, cells: pd.DataFrame, expected: set[str], options: ReadOptions, notes: list[str]
) -> pd.DataFrame:
    """The rows below the title and above the footnotes, under their columns' names."""
    cells = cells.iloc[options.skip_rows or 0 :].apply(lambda column: column.str.strip())
    is_filled = cells.fillna("") != ""
    has_content = is_filled.any(axis=1)
    if blank := int((~has_content).sum()):
        notes.append(f"left out {blank} blank rows")
    cells, counts = cells[has_content], is_filled.sum(axis=1)[has_content].to_numpy()
    if cells.empty:
        raise DataError(f"{path} is empty: it has no rows of data.")

    usual = int(pd.Series(counts[:1000]).median())
    top = [[plain_name(cell) for cell in row] for row in cells.head(50).fillna("").to_numpy()]
    wide = [row for row in range(len(top)) if counts[row] > usual / 2] or [0]
    named = [row for row in wide if expected & set(top[row])]
    first = 0 if options.skip_rows is not None else (named or wide)[0]
    if first:
        notes.append(f"left out {first} rows above the table (--skip_rows)")
    end = len(cells)
    while counts[first] > 2 and end > first + 2 and counts[end - 1] == 1 and len(cells) - end < 5:
        if _LOOKS_LIKE_A_VALUE.fullmatch("".join(cells.iloc[end - 1].fillna(""))):
            break
        end -= 1
    if counts[first] > 2 and re.fullmatch(
        r"((grand )?tota+l[se]?|sum(me|a)?|gesamt):?", plain_name(cells.iat[end - 1, 0])
    ):
        end -= 1
    if end < len(cells):
        notes.append(
            f"left out {len(cells) - end} rows of totals or notes, from line {cells.index[end]}"
        )
    cells = cells.iloc[first:end]

    width = int(cells.iloc[0].notna().sum())
    if (too_long := (cells.iloc[:, width:].fillna("") != "").any(axis=1)).any():
        raise DataError(
            f"{path}, line {too_long.idxmax()}, has more fields than the {width} on line "
            f"{cells.index[0]}. Quote the field, or set --delimiter or --skip_rows."
        )
    cells = cells.loc[:, (cells.fillna("") != "").any()]
    if (is_short := cells.isna().any(axis=1)).any():
        notes.append(f"{is_short.sum()} rows end early, the first on line {is_short.idxmax()}")
    cells = cells.fillna("")

    has_header = options.header
    if has_header is None:
        has_header = first in named or _looks_like_a_header(cells)
    if not has_header:
        notes.append("no header, so the columns are called 0, 1, 2 ... (--header)")
        return cells.set_axis([str(number) for number in range(cells.shape[1])], axis=1)
    names = [name or f"unnamed {number}" for number, name in enumerate(cells.iloc[0])]
    plain = [plain_name(name) for name in names]
    if twice := [name for name, key in zip(names, plain, strict=True) if plain.count(key) > 1]:
        raise DataError(
            f'{path}, line {cells.index[0]}: two columns are called "{twice[0]}". Rename one.'
        )
    is_header = (cells == cells.iloc[0]).all(axis=1)
    if is_header.sum() > 1:
        notes.append(f"left out {is_header.sum() - 1} repeats of the header")
    return cells[~is_header].set_axis(names, axis=1)


def _looks_like_a_header(cells: pd.DataFrame) -> bool:
    """Names are short, are not numbers or dates, and do not come again in their column."""
    first, below = cells.iloc[0], cells.iloc[1:1000]
    below = below[~(below == first).all(axis=1)]
    return not any(
        _LOOKS_LIKE_A_VALUE.fullmatch(name)
        or len(name.split()) > 8
        or (name and (below[column] == name).any())
        for column, name in first.items()
    )
