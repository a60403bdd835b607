"""Times from a table's text. A reading stands if it fits the whole column, and no rival does."""

import re
import zoneinfo
from typing import Literal

import numpy as np
import pandas as pd

from .dates import count_turns, days_in_order, match_date, parse_clock, parse_dates
from .grid import plain_name
from .tables import Table, is_gap

_ISO = r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:?\d\d)?)?"
_CLOCK_START = re.compile(r"(?i)\d\d?(:\d\d|h\d\d$|(\.\d\d)? ?[ap]\.?m\b)")
_ZONE_HOURS = {
    **dict.fromkeys(["", "Z", "UT", "UTC", "GMT", "WET"], 0),
    **{"WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "MSK": 3, "JST": 9, "KST": 9},
    **{"EDT": -4, "EST": -5, "CDT": -5, "MDT": -6, "MST": -7, "PDT": -7, "PST": -8, "HST": -10},
    **{"AKDT": -8, "AKST": -9, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13, "SGT": 8, "HKT": 8},
}
_COMPACT = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}


def date_text(table: Table, column: str) -> pd.Series:
    """The column's text. Dates such as 31012024 or 012024 get slashes, as numbers would missort."""
    text = table.text(column)
    is_named = re.search(r"\b(date|month)\b", plain_name(column))
    if not is_named or table.formats.get(column) == "number":
        return text
    if not text.head(10_000).str.fullmatch(r"\d{5,8}").any():
        return text
    gaps, numbers = is_gap(table, text), pd.to_numeric(text, errors="coerce").astype("float64")
    parts = text.str.extract(r"^(\d\d?)??(\d\d|^\d)((?:19|20)\d\d)$")
    if (parts[2].notna() | gaps).all():
        slashed = ((parts[0] + "/").fillna("") + parts[1] + "/" + parts[2]).fillna("")
        return slashed if compact_dates(numbers) is None else text
    if (text.str.fullmatch(r"\d{5,6}") | gaps).all():
        slashed = text.str.replace(r"^(\d\d?)(\d\d)(\d\d)$", r"\1/\2/\3", regex=True)
        if f"{column} digits" in table.formats or _runs_better(slashed[~gaps], numbers[~gaps]):
            table.formats[f"{column} digits"] = "year last"
            return slashed
    return text


def _runs_better(dates: pd.Series, numbers: pd.Series) -> bool:
    fields, turns = parse_dates(dates), count_turns(numbers.to_numpy())
    readings = (days_in_order(fields, order) for order in ("dmy", "mdy"))
    return any(not np.isnat(days).any() and count_turns(days) < turns / 2 for days in readings)


def written_kind(table: Table, column: str) -> Literal["date", "clock"] | None:
    """What most of the column's first values are, if they are dates or times of day."""
    is_named = re.search("(?i)date|month|quarter|period", column)
    if pd.api.types.is_numeric_dtype(table.frame[column]) and not is_named:
        return None
    text = date_text(table, column).head(200)
    values = text[~is_gap(table, text)].tolist()
    if any(re.fullmatch(r"\d\d?\.00\.\d\d", value) for value in values):  # There is no month 00.
        return "clock"
    shortest = 4 if is_named else 6  # Otherwise 07/10 may be a score.
    dates = [v for v in values if len(v) >= shortest and not v.isdigit() and match_date(v)]
    if len(dates) > len(values) / 2:
        return "date"
    clocks = [value for value in values if len(value) < 40 and _CLOCK_START.match(value)]
    return "clock" if len(clocks) > len(values) / 2 else None


def read_times(table: Table, column: str, text: pd.Series) -> pd.Series:
    """Dates, with or without a time of day. Those with an offset or a zone are moved to UTC."""
    gaps = is_gap(table, text)
    if (text.str.fullmatch(_ISO) | gaps).all():  # far faster
        times = pd.to_datetime(text.mask(gaps), format="ISO8601", errors="coerce", utc=True)
        if (times.isna() == gaps).all():
            return times.dt.tz_localize(None)
    fields = parse_dates(text.mask(gaps, ""))
    days = _choose_order(table, column, fields, gaps.to_numpy())
    times = at_clock(table, column, pd.Series(days, text.index), fields["clock"])
    if fields["has_short_year"].any():
        first, last = times.min().year, times.max().year
        table.note(f"the two-digit years in {column} are taken to run from {first} to {last}")
    # A run's fingerprint depends on the unit, so it is the one that pandas would give these dates.
    if not fields["has_month_name"].any() and times.dropna().dt.year.between(1678, 2261).all():
        times = times.dt.as_unit(pd.to_datetime(["2000-01-01"]).unit)
    return times


def _choose_order(table: Table, column: str, fields: pd.DataFrame, gaps: np.ndarray) -> np.ndarray:
    options = table.options
    given = options.date_order or {True: "dmy", False: "mdy", None: None}[options.day_first]
    orders = [given] if given else ["dmy", "mdy", "ymd"]
    readings = {order: days_in_order(fields, order) for order in orders}
    unread = {order: np.isnat(days) & ~gaps for order, days in readings.items()}
    fits = {order: days[~gaps] for order, days in readings.items() if not unread[order].any()}
    if not fits:
        problem = "is not a date like the others. Mend it, or check --time_column and --date_order."
        raise table.error(column, min(unread.values(), key=np.sum), problem)
    settled = given or table.formats.get(column)
    if not settled and fields["may_lack_year"].any() and fields["year"][~gaps].between(1, 31).all():
        as_days = (100 * fields["month"] + fields["year"]).to_numpy()[~gaps]
        if count_turns(as_days) < count_turns(fits["dmy"]) or fields["month"][~gaps].nunique() == 1:
            remedy = "Add the year; if it is one, set --date_order mdy."
            raise table.error(column, ~gaps, f"may be a day without a year. {remedy}")

    example = table.text(column)[fields["is_unordered"].to_numpy()].head(1).tolist()
    if settled in fits:
        fits = {settled: fits[settled]}
    elif example:
        if "." in example[0][:3] and "dmy" in fits:  # nobody writes the month first with dots
            fits.pop("mdy", None)
        fits = _settle_year_first(fits, has_dashes="-" in example[0][:3])
    order, *rivals = fits
    for rival in rivals:
        if (differs := (readings[order] != readings[rival]) & ~gaps).any():
            remedy = "--date_order" if "ymd" in fits else "--day_first true or false"
            raise table.error(column, differs, f"may be {' or '.join(fits)}. Set {remedy}.")
    if example:
        table.note(f"dates such as {example[0]} in {column} are read as {order} (--date_order)")
    if not rivals or fields["may_lack_year"].any():
        table.formats[column] = order
    return readings[order]


def _settle_year_first(fits: dict[str, np.ndarray], has_dashes: bool) -> dict[str, np.ndarray]:
    """Nearly any 23-01-31 is a date both ways, but only the right way keeps the rows in order."""
    year_last = {order: days for order, days in fits.items() if order != "ymd"}
    if "ymd" not in fits or not year_last:
        return fits
    first = count_turns(fits["ymd"]), np.ptp(fits["ymd"])
    last = min((count_turns(days), np.ptp(days)) for days in year_last.values())
    is_shuffled = min(first[0], last[0]) > len(fits["ymd"]) / 5
    if is_shuffled or first == last:
        return fits if has_dashes else year_last
    if first[0] < last[0]:
        return {"ymd": fits["ymd"]}
    return year_last if last < first else fits


def at_clock(table: Table, column: str, days: pd.Series, clocks: pd.Series) -> pd.Series:
    """The days at these times of day, in UTC where a time has an offset or a zone."""
    places, texts = clocks.factorize()
    found = [parse_clock(text) for text in texts.tolist()]
    if None in found:
        problem = "is not a date or a time of day that exists. Mend it, or check --time_column."
        raise table.error(column, places == found.index(None), problem)
    microseconds, zones = (np.array(each)[places] for each in zip(*found, strict=True))
    times = days + microseconds.astype("timedelta64[us]")
    names = {zone for _, zone in filter(None, found)} - {""}
    hours = _ZONE_HOURS | ({"CST": -6} if "CDT" in names else {})  # or else it may be China's
    for name in sorted(names):
        if name.upper() in hours:
            moved = times - np.timedelta64(hours[name.upper()], "h")
        elif "/" in name and name in zoneinfo.available_timezones():
            is_summer = np.ones(len(times), bool)  # of the hour that comes twice
            moved = times.dt.tz_localize(name, is_summer, "shift_forward").dt.tz_convert(None)
        elif len(names) == 1:
            table.note(f"{name} may be several zones, so the times in {column} stay local")
            return times
        else:
            problem = "has an unknown time zone. Write its offset, such as +05:30."
            raise table.error(column, zones == name, problem)
        times = times.mask(zones == name, moved)
    return times


def compact_dates(numbers: pd.Series) -> pd.Series | None:
    """Such as 202401, 20240131 or 2024013123, if all are. Unix times that fit lie after 2030."""
    known = numbers.dropna()
    if known.empty or not 1e5 < known.min() <= known.max() < 1e14 or (known % 1).any():
        return None
    low, high = str(int(known.min())), str(int(known.max()))
    earliest = "1800" if len(low) <= 8 else "1900"
    if len(low) != len(high) or len(low) not in _COMPACT or not earliest <= low <= high < "2200":
        return None
    text = numbers.astype("Int64").astype(str)
    is_midnight = text.str.fullmatch(r"\d{8}240*").fillna(False).astype(bool)  # 24:00
    text = text.mask(is_midnight, text.str[:8] + "0" * (len(low) - 8))
    dates = pd.to_datetime(text, format=_COMPACT[len(low)], errors="coerce")
    dates = dates.mask(is_midnight, dates + np.timedelta64(1, "D"))
    return dates if dates.count() == len(known) else None


def times_from_numbers(table: Table, column: str, numbers: pd.Series) -> pd.Series:
    """Compact dates, Unix times or a spreadsheet's day counts, or else the plain numbers."""
    low, high = numbers.min(), numbers.max()
    if table.formats.get(column) == "number":
        return numbers
    if (dates := compact_dates(numbers)) is not None:
        return dates
    for unit, per_second in (("s", 1), ("ms", 1e3), ("us", 1e6), ("ns", 1e9)):
        if low / per_second > 3e8 and high / per_second < 4e9:
            table.note(f"{column} is read as Unix time, in {unit}")
            return pd.to_datetime(numbers, unit=unit)
    if low > 20000 and high < 70000 and re.search("(?i)date|time|day", column):
        table.note(f"{column} is read as a spreadsheet's count of days")
        return pd.to_datetime(numbers, unit="D", origin="1899-12-30").dt.round("s")
    table.formats[column] = "number"
    return numbers
