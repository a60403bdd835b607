"""Numbers from a table's text. What could be read in two ways is refused."""

from functools import partial

import numpy as np
import pandas as pd

from .grid import StoredNumber
from .tables import Table, is_gap

DECIMAL = ""
"""The key of the decimal sign among a table's formats. No column has this name."""
_STYLES = {
    "point": r"[+-]?(?:(?:\d+|[1-9]\d{0,2}(?:,\d{2,3})*,\d{3})(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?",
    "comma": r"[+-]?(?:(?:\d+|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d*)?|,\d+)(?:[eE][+-]?\d+)?",
}


def read_numbers(table: Table, column: str, required: bool = False) -> np.ndarray | None:
    """The column as floats, with NaN for gaps. None if it is text, and numbers are not required."""
    numbers = table.once(("numbers", column), partial(_read_numbers, table, column, required))
    return _read_numbers(table, column, required) if numbers is None and required else numbers


def _read_numbers(table: Table, column: str, required: bool) -> np.ndarray | None:
    if pd.api.types.is_numeric_dtype(table.frame[column]):
        numbers = table.frame[column].to_numpy(np.float64, na_value=np.nan, copy=True)
    else:
        stored = _stored_numbers(table, column)
        is_stored = ~np.isnan(stored)
        written = _from_text(table, column, is_stored, required or is_stored.mean() > 0.5)
        if written is None:
            return None
        numbers = np.where(is_stored, stored, written)
    sentinels = pd.to_numeric(pd.Series(table.options.missing_values, dtype=str), errors="coerce")
    numbers[np.isin(numbers, sentinels.to_numpy(np.float64))] = np.nan
    if np.isinf(numbers).any():
        raise table.error(column, np.isinf(numbers), "is infinite. Name it in --missing_values.")
    return numbers


def _stored_numbers(table: Table, column: str) -> np.ndarray:
    """Those that JSON or a workbook holds as numbers, and NaN for the other cells."""
    cells = table.frame[column]
    if cells.dtype != object or table.options.legacy_reading:
        return np.full(len(cells), np.nan)
    kinds = (int, float, StoredNumber)
    return np.array([float(str(c).rstrip("%")) if type(c) in kinds else np.nan for c in cells])


def _from_text(
    table: Table, column: str, is_stored: np.ndarray, required: bool
) -> np.ndarray | None:
    distinct, codes = table.distinct(column)
    if is_stored.any():  # Those cells count as gaps here.
        codes, texts = table.text(column).mask(is_stored, "").factorize()
        distinct = pd.Series(texts)
    gaps, text = is_gap(table, distinct), _bare_digits(distinct)
    gaps |= text == "-"  # an accountant's "- €"
    fits = {
        style: (text.str.fullmatch(form) | gaps).to_numpy(bool)[codes]
        for style, form in _STYLES.items()
    }
    is_number = (fits["point"] | fits["comma"])[~gaps.to_numpy(bool)[codes] | is_stored]
    if not required and len(is_number) and is_number.mean() <= 0.5:
        return None
    has_two_readings = text.str.contains(r"\d[.,]\d").to_numpy(bool)[codes]
    style = _decimal_style(table, column, text, fits, has_two_readings)
    if not fits[style].all():
        raise table.error(
            column,
            ~fits[style],
            "is not a number. If it marks a gap, name it in --missing_values; otherwise mend "
            "it, or check --decimal.",
        )
    if style == "comma":
        table.has_decimal_commas = True
        table.note("numbers have decimal commas (--decimal)")
    if not all(fit.all() for fit in fits.values()):
        table.formats[DECIMAL] = style
    thousands, sign = (",", ".") if style == "point" else (".", ",")
    text = text.str.replace(thousands, "").str.replace(sign, ".")
    return text.mask(gaps).astype("float64").to_numpy()[codes]


def _bare_digits(text: pd.Series) -> pd.Series:
    """Without currency and percent signs or spaces between thousands, and with a plain minus."""
    if not text.str.contains(r"[^0-9.,eE+-]|\d-$").any():
        return text
    text = (
        text.str.normalize("NFKC")
        .str.replace("[$£¥%₠-₿]", "", regex=True)
        .str.strip()
        .str.replace("−", "-")
    )
    for _ in range(2):
        text = text.str.replace("(\\d)[ '’](\\d{3})", r"\1\2", regex=True)
    text = text.str.replace(r"^([\d.,]+)-$", r"-\1", regex=True)
    return text.str.replace(r"^\((.*)\)$", r"-\1", regex=True)


def _decimal_style(
    table: Table,
    column: str,
    text: pd.Series,
    fits: dict[str, np.ndarray],
    two_readings: np.ndarray,
) -> str:
    """`text` has the column's distinct values, and the masks are by row."""
    if table.options.decimal:
        return table.options.decimal
    if not (fits["point"].all() and fits["comma"].all()):
        return max(fits, key=lambda style: fits[style].sum())
    if not two_readings.any():
        return "point"
    # 1,234 and 1.234 fit both styles, so let the rest of the table decide.
    if table.decimal_styles is None:
        table.decimal_styles = set()
        for other in table.frame:
            is_written = np.isnan(_stored_numbers(table, other))
            sample = _bare_digits(table.text(other)[is_written].head(10_000))
            fit = {style: sample.str.fullmatch(form) for style, form in _STYLES.items()}
            if (is_number := fit["point"] | fit["comma"]).mean() > 0.5:
                one_way = is_number & (fit["point"] != fit["comma"])
                table.decimal_styles |= {style for style in fit if (fit[style] & one_way).any()}
    if len(table.decimal_styles) == 1:
        (style,), example = table.decimal_styles, table.text(column)[two_readings].iloc[0]
        if ("." if style == "comma" else ",") in example:  # so it is taken for thousands
            guess = f"{example} is read with a decimal {style}, as other columns are"
            table.note(f"in {column}, {guess} (--decimal)")
        return style
    # Then the run decides, unless 1.100 may be a program's plain number.
    if DECIMAL in table.formats and (table.delimiter == ";" or text.str.contains(",").any()):
        table.note(f"{column} has a decimal {table.formats[DECIMAL]}, as in training (--decimal)")
        return table.formats[DECIMAL]
    may_have_commas = table.delimiter == ";" or (table.delimiter and table.has_decimal_commas)
    if not (may_have_commas or text.str.contains(",").any()):
        return "point"
    raise table.error(
        column, two_readings, "can be read in two ways. Set --decimal point or comma."
    )
