"""Tables whose files name their own columns: JSON and Parquet."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from .dates import match_date
from .grid import plain_name
from .limits import MAX_BYTES, MAX_CELLS, require_shape, require_within
from .options import DataError
from .sources import suffix_of
from .text_files import json_lines, open_bytes, parse_json


@contextmanager
def parquet_errors(path: Path) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"{path} is not a whole Parquet file: {error}") from None


def read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow.parquet

    with open_bytes(path) as file, parquet_errors(path):
        content = io.BytesIO(file.read())
        _require_small(path, content)
        arrow = pyarrow.parquet.read_table(content)
    frame = arrow.to_pandas(ignore_metadata=True)
    for column in arrow.schema:
        if pyarrow.types.is_nested(column.type):
            frame[column.name] = pd.Series(arrow[column.name].to_pylist(), dtype=object)
    return frame.set_axis(range(1, len(frame) + 1))


def _require_small(path: Path, content: io.BytesIO) -> None:
    """Parquet stores a repeated value once, so its stated sizes say too little."""
    from pyarrow.parquet import ParquetFile

    layout = ParquetFile(content).metadata
    require_shape(path, layout.num_rows, layout.num_columns)
    cells = size = 0
    for number in range(layout.num_row_groups):
        group, texts = layout.row_group(number), []
        for position, chunk in enumerate(map(group.column, range(layout.num_columns))):
            fixed_size = max(0, layout.schema.column(position).length) * chunk.num_values
            cells += chunk.num_values
            size += max(chunk.total_uncompressed_size, fixed_size)
            if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
                texts.append(chunk.path_in_schema)
        require_within(path, cells, MAX_CELLS, "cells")
        require_within(path, size, MAX_BYTES, "bytes when unpacked")
        file = ParquetFile(content, metadata=layout, read_dictionary=texts)
        columns = file.read_row_group(number, texts).columns
        size += sum(_repeated_bytes(array) for column in columns for array in column.chunks)
        require_within(path, size, MAX_BYTES, "bytes when unpacked")


def _repeated_bytes(array: Any) -> int:
    import pyarrow.compute

    if pyarrow.types.is_dictionary(array.type):
        lengths = pyarrow.compute.binary_length(array.dictionary)
        return max(0, (lengths.take(array.indices).sum().as_py() or 0) - array.dictionary.nbytes)
    if pyarrow.types.is_struct(array.type):
        return sum(map(_repeated_bytes, array.flatten()))
    return _repeated_bytes(array.values) if pyarrow.types.is_nested(array.type) else 0


def read_json(path: Path, text: str) -> pd.DataFrame:
    """JSON Lines, a list of records, an object around one such list, or an object of columns."""
    numbered: Sequence[tuple[int, Any]]
    require_within(path, text.count(","), MAX_CELLS, "cells")
    try:
        whole = parse_json(path, text)
    except DataError as error:
        if suffix_of(path) == ".json" and not str(error).endswith("Extra data."):
            raise
        numbered = list(json_lines(path, text.split("\n")))
    else:
        if isinstance(whole, dict) and suffix_of(path) == ".json":
            whole = _records_in(path, whole)
        numbered = list(enumerate(whole if isinstance(whole, list) else [whole], 1))
    spellings: dict[str, str] = {}
    records = []
    for number, record in numbered:
        if not isinstance(record, dict | str):
            raise DataError(f"{path}, record {number}: expected an object with named fields.")
        fields = record.items() if isinstance(record, dict) else [("text", record)]
        records.append({spellings.setdefault(plain_name(k), k.strip()): v for k, v in fields})
        if len(records[-1]) < len(fields):
            raise DataError(f"{path}, record {number}: two fields have the same name. Rename one.")
    require_shape(path, len(records), len(spellings))
    return pd.DataFrame(records, index=[number for number, _ in numbered], dtype=object)


def _records_in(path: Path, whole: dict[str, Any]) -> Any:
    if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list):
        records = [dict(zip(whole["columns"], row, strict=False)) for row in whole["data"]]
        return _with_dates(records, whole.get("index"))
    lists = [value for value in whole.values() if isinstance(value, list) and value]
    of_records = [value for value in lists if isinstance(value[0], dict)]
    if len(of_records) == 1 and "messages" not in whole:
        return of_records[0]
    sizes = {len(value) if isinstance(value, list | dict) else None for value in whole.values()}
    if len(sizes) == 1 and None not in sizes and not of_records:
        keys = {key for value in whole.values() if isinstance(value, dict) for key in value}
        require_shape(path, len(keys), len(whole))
        frame = pd.DataFrame(whole, dtype=object)
        return _with_dates(frame.to_dict("records"), frame.index.tolist())
    return whole


def _with_dates(records: list[dict[str, Any]], index: Any) -> list[dict[str, Any]]:
    """pandas writes an index of dates as text, or as Unix time in milliseconds."""
    if not isinstance(index, list) or len(index) != len(records):
        return records
    if all(re.fullmatch(r"\d{12}0", key) or match_date(key) for key in map(str, index[:200])):
        return [{"index": key, **record} for key, record in zip(index, records, strict=True)]
    return records
