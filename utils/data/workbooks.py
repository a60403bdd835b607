"""A sheet of an xlsx workbook as a grid of text, as its CSV export would be."""

import io
import re
import zipfile
import zlib
from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import pandas as pd

from .grid import plain_name
from .limits import MAX_BYTES, MAX_CELLS, MAX_WORKBOOK_BYTES, require_shape, require_within
from .options import DataError, ReadOptions
from .text_files import open_bytes

_EXCEL_ROWS = 2**20
_MIDNIGHT = (timedelta(days=1), datetime(1900, 1, 1))
Rows = dict[int, dict[int, str]]
"""The filled cells, by row and column from 1."""


class StoredNumber(str):
    """The text of a cell that a workbook holds as a number. Its decimal sign is a point."""


def read_workbook(path: Path, options: ReadOptions, notes: list[str]) -> pd.DataFrame:
    """Every cell of the one sheet that holds a table, indexed by row number."""
    import openpyxl

    require_within(path, path.stat().st_size, MAX_WORKBOOK_BYTES, "bytes in a workbook")
    with open_bytes(path) as file:
        content = io.BytesIO(file.read())
    try:
        size = sum(member.file_size for member in zipfile.ZipFile(content).infolist())
        require_within(path, size, MAX_BYTES, "bytes when unpacked")
        book = openpyxl.load_workbook(content, read_only=True, data_only=True)
        sheets = {
            sheet.title: rows
            for sheet in book.worksheets
            if plain_name(options.sheet or sheet.title) == plain_name(sheet.title)
            if (rows := _filled_cells(path, sheet))
        }
    except DataError:
        raise
    except (ValueError, LookupError, SyntaxError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{path} is not a readable xlsx workbook ({error}).") from None
    # A cover or a note is no table.
    tables = [name for name, rows in sheets.items() if max(rows) > 1 < max(map(max, rows.values()))]
    if len(chosen := tables or list(sheets)) != 1:
        raise DataError(
            f"{path} has these sheets: {', '.join(book.sheetnames)}. Set --sheet to one with data."
        )
    if len(sheets) > 1:
        notes.append(f"read the sheet {chosen[0]}, of {', '.join(sheets)} (--sheet)")
    rows = sheets[chosen[0]]
    _fill_merged(book[chosen[0]], rows, notes)
    cells = pd.DataFrame(list(rows.values()), list(rows), dtype=object).sort_index(axis=1)
    return cells.reindex(range(1, max(rows) + 1)).where(pd.notna, "")


def _filled_cells(path: Path, sheet: Any) -> Rows:
    sheet.reset_dimensions()  # the stated ones are often wrong
    rows: Rows = {}
    width = walked = 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        walked += len(row)
        if number > _EXCEL_ROWS or walked > MAX_CELLS // 4:
            require_within(f"{path}, sheet {sheet.title},", walked, MAX_CELLS // 4, "cells")
            raise ValueError(f"a sheet has at most {_EXCEL_ROWS:,} rows")
        if filled := [cell for cell in row if cell.value is not None]:
            width = max(width, filled[-1].column)
            place = f"{path}, sheet {sheet.title}, which reaches to cell {filled[-1].coordinate},"
            require_shape(place, number, width)
            rows[number] = {cell.column: _as_text(cell) for cell in filled}
    return rows


def _as_text(cell: Any) -> str:
    value = cell.value
    if cell.data_type == "d" and value in _MIDNIGHT and "y" not in cell.number_format.lower():
        return "24:00:00"
    if cell.data_type != "n":
        return "" if cell.data_type == "e" else str(value).strip()
    if "%" in re.sub(r'"[^"]*"|[\\_*].', "", cell.number_format):  # not a literal sign
        return StoredNumber(f"{Decimal(f'{value:.15g}').scaleb(2):f}%")
    return StoredNumber(int(value) if float(value).is_integer() else value)


def _fill_merged(sheet: Any, rows: Rows, notes: list[str]) -> None:
    """Each cell of a merged range gets its value. A title, alone in its row, stays one cell."""
    from openpyxl.utils import range_boundaries

    # Only a workbook that is loaded whole lists them, and that makes an object of every cell.
    with sheet._get_source() as source:
        ranges = re.findall(rb"""mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""", source.read())
    last_row, last_column = max(rows), max(map(max, rows.values()))
    titles = {number for number, row in rows.items() if len(row) == 1}
    for left, top, right, bottom in (range_boundaries(each.decode()) for each in ranges):
        if value := rows.get(top, {}).get(left):
            columns = range(left, (left if top in titles else min(right, last_column)) + 1)
            for number in rows.keys() & range(top, min(bottom, last_row) + 1):
                rows[number].update(dict.fromkeys(columns, value))
    if ranges:
        notes.append(f"{len(ranges)} merged ranges give their value to each of their cells")
