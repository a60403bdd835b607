"""Numbers from a table's text. What could be read in two ways is refused."""

from functools import partial

import numpy as np
import pandas as pd

from .tables import Table, is_gap
from .workbooks import StoredNumber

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
    elif (numbers := _from_text(table, column, required)) is None:
        return None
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


def _from_text(table: Table, column: str, required: bool) -> np.ndarray | None:
    texts, places = table.distinct(column)
    digits, stored = _bare_digits(texts), _stored_numbers(table, column)
    is_written = np.isnan(stored)
    gaps = (is_gap(table, texts) | (digits == "-")).to_numpy(bool)  # An accountant writes "- €".
    fits = {style: (fit | gaps)[places] | ~is_written for style, fit in _fits(digits).items()}
    is_number = (fits["point"] | fits["comma"])[~gaps[places] | ~is_written]
    if not required and len(is_number) and is_number.mean() <= 0.5:
        return None
    if table.options.decimal:
        style: str = table.options.decimal
    elif not all(fit.all() for fit in fits.values()):
        style = max(fits, key=lambda style: fits[style].sum())
    else:
        is_doubtful = digits.str.contains(r"\d[.,]\d").to_numpy(bool)[places] & is_written
        style = _settle_style(table, column, is_doubtful) if is_doubtful.any() else "point"
    if not fits[style].all():
        remedy = "If it marks a gap, name it in --missing_values; otherwise mend it, or check"
        raise table.error(column, ~fits[style], f"is not a number. {remedy} --decimal.")
    if style == "comma":
        table.has_decimal_commas = True
        table.note("numbers have decimal commas (--decimal)")
    if not all(fit.all() for fit in fits.values()):
        table.formats[DECIMAL] = style
    thousands, sign = (",", ".") if style == "point" else (".", ",")
    digits = digits.str.replace(thousands, "").str.replace(sign, ".")
    return np.where(is_written, digits.mask(gaps).astype("float64").to_numpy()[places], stored)


def _fits(digits: pd.Series) -> dict[str, np.ndarray]:
    return {style: digits.str.fullmatch(form).to_numpy(bool) for style, form in _STYLES.items()}


def _bare_digits(text: pd.Series) -> pd.Series:
    """Without currency and percent signs or spaces between thousands, and with a plain minus."""
    if not text.str.contains(r"[^0-9.,eE+-]|\d-$").any():
        return text
    text = text.str.normalize("NFKC").str.replace("[$£¥%₠-₿]", "", regex=True)
    text = text.str.strip().str.replace("−", "-")
    for _ in range(2):
        text = text.str.replace("(\\d)[ '’](\\d{3})", r"\1\2", regex=True)
    text = text.str.replace(r"^([\d.,]+)-$", r"-\1", regex=True)
    return text.str.replace(r"^\((.*)\)$", r"-\1", regex=True)


def _styles_shown(table: Table) -> set[str]:
    """The decimal signs of those numbers in the table that can be read in only one way."""
    styles = set()
    for column in table.frame:
        written = table.text(column)[np.isnan(_stored_numbers(table, column))].head(10_000)
        fits = _fits(_bare_digits(written))
        if (fits["point"] | fits["comma"]).sum() > len(written) / 2:
            is_one_way = fits["point"] != fits["comma"]
            styles |= {style for style, fit in fits.items() if fit[is_one_way].any()}
    return styles


def _settle_style(table: Table, column: str, is_doubtful: np.ndarray) -> str:
    """1,234 and 1.234 fit both styles, so the other columns decide, or else the run does."""
    doubtful = table.text(column)[is_doubtful]
    styles = table.once("decimal styles", partial(_styles_shown, table))
    if len(styles) == 1:
        (style,), example = styles, doubtful.iloc[0]
        if ("." if style == "comma" else ",") in example:  # It is taken for thousands.
            guess = f"{example} is read with a decimal {style}, as other columns are"
            table.note(f"in {column}, {guess} (--decimal)")
        return style
    # Without a comma or a semicolon about, 1.100 is what a program writes for a plain number.
    may_be_local = table.delimiter == ";" or doubtful.str.contains(",").any()
    if may_be_local and DECIMAL in table.formats:
        table.note(f"{column} has a decimal {table.formats[DECIMAL]}, as in training (--decimal)")
        return table.formats[DECIMAL]
    if may_be_local or (table.delimiter and table.has_decimal_commas):
        problem = "can be read in two ways. Set --decimal point or comma."
        raise table.error(column, is_doubtful, problem)
    return "point"
