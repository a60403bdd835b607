"""How much a file may hold. A small file can unpack into more than any memory."""

from .options import DataError

MAX_BYTES = 2**30
MAX_WORKBOOK_BYTES = 2**26
MAX_ROWS = 20_000_000
MAX_COLUMNS = 10_000
MAX_CELLS = 100_000_000
MAX_LINE = 2**25
MAX_DEPTH = 100


def require_within(place: object, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise DataError(
            f"{place} has more than the limit of {limit:,} {unit}. Make it smaller, stream it "
            "with an IterableDataset, or raise the limit in utils/data/limits.py."
        )


def require_shape(place: object, rows: int, columns: int) -> None:
    require_within(place, columns, MAX_COLUMNS, "columns")
    require_within(place, rows, MAX_ROWS, "rows")
    require_within(place, rows * columns, MAX_CELLS, "cells")
