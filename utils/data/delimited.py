"""CSV and its kin: find the delimiter and the quoting, and let pandas read the cells."""

import csv
import io
import itertools
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from .options import DataError

_DELIMITERS = "\t;|,"  # of two that fit equally the first wins, as a comma may be a decimal sign


def read_cells(path: Path, text: str, delimiter: str | None) -> tuple[pd.DataFrame, str]:
    """Every cell as text, indexed by line number, and the delimiter. An absent cell is None."""
    csv.field_size_limit(2**31 - 1)
    if declared := re.match(r'"?sep=(.)"?\n', text):  # Excel's own hint
        delimiter, text = delimiter or declared[1], text[declared.end() - 1 :]
    delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
    if delimiter is None:
        delimiter = "\t" if ".tsv" in path.suffixes and "\t" in text else _guess_delimiter(text)
    if len(delimiter) != 1:
        raise DataError(f"--delimiter takes one character or 'tab', not {delimiter!r}.")

    quoting: int = csv.QUOTE_MINIMAL
    lines, widths, problem = _measure(text, delimiter, quoting)
    if '"' in text:
        # Quotes are plain text if they break the table, and the table is whole without them.
        bare_lines, bare_widths, _ = _measure(text, delimiter, csv.QUOTE_NONE)
        table_widths = list(itertools.dropwhile(lambda width: width < 2, filter(None, bare_widths)))
        is_whole = len(set(table_widths)) == 1 or (problem and not table_widths)
        if is_whole and (problem or len(bare_lines) > len(lines)):
            quoting, lines, widths, problem = csv.QUOTE_NONE, bare_lines, bare_widths, None
    if problem:
        raise DataError(
            f"{path}, line {problem}: a quote is not closed, or stands inside a quoted field. "
            'Write a quote within a field as "", or check --delimiter.'
        )
    cells = pd.read_csv(
        io.BytesIO(text.encode()),
        sep=delimiter,
        names=range(max(widths)),
        index_col=False,
        dtype=str,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=delimiter != " ",
        quoting=quoting,
    )
    cells.index = lines
    for column in cells:
        if quoting == csv.QUOTE_NONE:
            is_quoted = cells[column].str.fullmatch(r'"(?:[^"]|"")*"')
            unquoted = cells[column].str[1:-1].str.replace('""', '"')
            cells[column] = cells[column].mask(is_quoted, unquoted)
        cells[column] = cells[column].where(np.asarray(widths) > column)
    return cells, delimiter


def _measure(text: str, delimiter: str, quoting: int) -> tuple[list[int], list[int], int | None]:
    """Each row's first line and number of fields, and the line at which the quoting fails."""
    # Spaces between a closing quote and the delimiter are harmless, but not to the strict reader.
    text = re.sub(f'" +(?=[{re.escape(delimiter)}\n])', '"', text)
    reader = csv.reader(
        io.StringIO(text),
        delimiter=delimiter,
        quoting=quoting,  # type: ignore[arg-type]
        strict=True,
        skipinitialspace=delimiter != " ",
    )
    lines, widths, line = [], [], 1
    try:
        for row in reader:
            lines.append(line)
            widths.append(len(row))
            line = reader.line_num + 1
    except csv.Error:
        return lines, widths, line
    return lines, widths, None


def _guess_delimiter(text: str) -> str:
    sample = text[: 2**18]

    def fit(delimiter: str) -> float:
        """The share of rows that it splits into the usual number of fields."""
        best = 0.0
        for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE):
            _, widths, _ = _measure(sample, delimiter, quoting)
            counts = Counter(filter(None, widths))
            usual = max((count for width, count in counts.items() if width > 1), default=0)
            best = max(best, usual / max(1, counts.total()))
        return best

    fits = {delimiter: fit(delimiter) for delimiter in _DELIMITERS}
    first_line = sample.lstrip().partition("\n")[0]
    best = max(fits, key=lambda delimiter: fits[delimiter])
    if fits[best] < 0.5 and best not in first_line:
        return "\x1f"  # one column
    return best
