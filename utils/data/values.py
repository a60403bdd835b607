"""Numbers and times from a table's text. What could be read in two ways is refused."""

import re
import warnings

import numpy as np
import pandas as pd

from .tables import Table

_GAPS = {
    *("", "na", "n/a", "n.a.", "nan", "nat", "null", "none", "nil", "missing", "<na>", "\\n"),
    *("-", "--", "–", "—", "?", ".", "#n/a", "#div/0!", "#value!", "#num!", "#ref!"),
}
_STYLES = {
    "point": r"[+-]?(?:(?:\d+|[1-9]\d{0,2}(?:,\d{2,3})*,\d{3})(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?",
    "comma": r"[+-]?(?:(?:\d+|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d*)?|,\d+)(?:[eE][+-]?\d+)?",
}
_DAY_AND_MONTH = r"^(\d{1,2})([./-])(\d{1,2})[./-](\d{4}|\d{2})\b"
_MONTH_NAME = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = (
    rf"(?i)(?:\d{{4}}[./-]\d{{1,2}}[./-]\d{{1,2}}|\d{{4}}-(?:\d\d|Q[1-4])$|{_DAY_AND_MONTH[1:]}|\d{{8}}T\d"
    rf"|(?:[a-z]+,? )?(?:\d{{1,2}}\w*[ ./-]+)?{_MONTH_NAME}[ .,/-]+\d)"
)
_CLOCK = r"(?i)\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?\s*(?:[ap]m)?"


def is_gap(table: Table, text: pd.Series) -> pd.Series:
    return text.str.lower().isin(_GAPS) | text.isin(table.options.missing_values)


def read_numbers(table: Table, column: str, required: bool = False) -> np.ndarray | None:
    """The column as floats, with NaN for gaps. None if it is text, and numbers are not required."""
    if pd.api.types.is_numeric_dtype(table.frame[column]):
        numbers = table.frame[column].to_numpy(np.float64, na_value=np.nan, copy=True)
    else:
        text = table.text(column)
        gaps, text = is_gap(table, text), _bare_digits(text)
        gaps |= text == "-"  # an accountant's "- €"
        fits = {style: text.str.fullmatch(form) | gaps for style, form in _STYLES.items()}
        if not required and (fits["point"] | fits["comma"])[~gaps].mean() <= 0.5:
            return None
        style = _decimal_style(table, column, text, fits)
        if not fits[style].all():
            raise table.error(
                column,
                ~fits[style],
                "is not a number. If it marks a gap, name it in --missing_values; otherwise mend "
                "it, or check --decimal.",
            )
        table.has_decimal_commas |= style == "comma"
        thousands, sign = (",", ".") if style == "point" else (".", ",")
        text = text.str.replace(thousands, "").str.replace(sign, ".")
        numbers = text.mask(gaps).astype("float64").to_numpy(copy=True)
    sentinels = pd.to_numeric(pd.Series(table.options.missing_values, dtype=str), errors="coerce")
    numbers[np.isin(numbers, sentinels.to_numpy(np.float64))] = np.nan
    if np.isinf(numbers).any():
        raise table.error(column, np.isinf(numbers), "is infinite. Name it in --missing_values.")
    return numbers


def _bare_digits(text: pd.Series) -> pd.Series:
    """Without currency and percent signs, spaces between thousands, and accountants' brackets."""
    if not text.str.contains(r"[^\d.,eE+-]").any():
        return text
    text = (
        text.str.normalize("NFKC")
        .str.replace("[$€£¥%]", "", regex=True)
        .str.strip()
        .str.replace("−", "-")
    )
    for _ in range(2):
        text = text.str.replace("(\\d)[ '’](\\d{3})", r"\1\2", regex=True)
    return text.str.replace(r"^\((.*)\)$", r"-\1", regex=True)


def _decimal_style(table: Table, column: str, text: pd.Series, fits: dict[str, pd.Series]) -> str:
    if table.options.decimal:
        return table.options.decimal
    if not (fits["point"].all() and fits["comma"].all()):
        return max(fits, key=lambda style: fits[style].sum())
    two_readings = text.str.contains(r"\d[.,]\d")
    if not two_readings.any():
        return "point"
    # 1,234 and 1.234 fit both styles, so let the rest of the table decide.
    shown = set()
    for other in table.frame:
        sample = _bare_digits(table.text(other).head(10_000))
        point, comma = (sample.str.fullmatch(form) for form in _STYLES.values())
        if (point | comma).mean() > 0.5:
            shown |= {"point"} if (point & ~comma).any() else set()
            shown |= {"comma"} if (comma & ~point).any() else set()
    if len(shown) == 1:
        return shown.pop()
    may_have_commas = table.delimiter == ";" or (table.delimiter and table.has_decimal_commas)
    if not (may_have_commas or text.str.contains(",").any()):
        return "point"
    raise table.error(
        column, two_readings, "can be read in two ways. Set --decimal point or comma."
    )


def looks_like(table: Table, column: str, kind: str) -> bool:
    """Whether most of the column's first values are a "date" or a "clock" time."""
    if pd.api.types.is_numeric_dtype(table.frame[column]):
        return False
    text = table.text(column).head(200)
    test = re.compile(_DATE).match if kind == "date" else re.compile(_CLOCK).fullmatch
    found = [bool(test(value)) for value in text[~is_gap(table, text)]]
    return sum(found) > len(found) / 2


def read_times(table: Table, column: str, text: pd.Series) -> pd.Series:
    """Dates, with or without a time of day. Those with an offset are moved to UTC."""
    gaps = is_gap(table, text)
    text = _year_first(table, column, text.mask(gaps))
    times = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for spelling in (None, "mixed"):  # one format for all is far faster, if there is one
            if (rest := times.isna() & text.str.match(_DATE)).any():
                parsed = pd.to_datetime(
                    text.where(rest), format=spelling, errors="coerce", utc=True
                )
                times = times.dt.as_unit("us").fillna(parsed.dt.as_unit("us"))
    if (unread := times.isna() & ~gaps).any():
        raise table.error(
            column, unread, "is not a date. Mend it, or check --time_column and --day_first."
        )
    return times.dt.tz_localize(None)


def _year_first(table: Table, column: str, text: pd.Series) -> pd.Series:
    if not text.str.match(_DAY_AND_MONTH).any():
        return text
    parts = text.str.extract(_DAY_AND_MONTH + "(.*)")
    first, second = parts[0].astype("float64"), parts[2].astype("float64")
    day_first = table.options.day_first
    if day_first is None:
        if (first > 12).any() and (second > 12).any():
            raise table.error(
                column, second > 12, "has the month first, but other rows have the day."
            )
        day_first = not (second > 12).any()
        is_settled = (first > 12).any() or (second > 12).any() or (parts[1] == ".").any()
        if not is_settled and (unsure := first.notna() & (first != second)).any():
            raise table.error(
                column,
                unsure,
                "may have the day or the month first. Set --day_first true or false.",
            )
    day, month = (parts[0], parts[2]) if day_first else (parts[2], parts[0])
    century = pd.Series(np.where(parts[3].astype("float64") < 69, "20", "19"), parts.index)
    year = parts[3].mask(parts[3].str.len() == 2, century + parts[3])
    rewritten = year + "-" + month.str.zfill(2) + "-" + day.str.zfill(2) + parts[4]
    # A month of 13 would be swapped back by the lenient parser.
    if (month.astype("float64") > 12).any():
        raise table.error(
            column, month.astype("float64") > 12, "has no such month. Check --day_first."
        )
    return rewritten.fillna(text)
