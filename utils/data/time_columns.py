"""Find a table's time, whether it is one column, several, a counter or absent."""

import re
from functools import partial

import numpy as np
import pandas as pd

from .dates import MONTH_NAME, MONTHS, count_turns, with_century
from .grid import plain_name
from .options import DataError
from .tables import Table, is_gap
from .times import at_clock, compact_dates, date_text, read_times, times_from_numbers, written_kind
from .values import read_numbers

_PARTS = ("year", "month", "day", "hour", "minute", "second")
_PART_NAMES = {
    "year": ("year|yr|yyyy|(fiscal|calendar|iso) year|fy|date|jahr|año|année", 2200),
    "quarter": ("quarter|qtr|q|quartal|trimestre", 4),
    "month": ("month( (no|num|number))?|mon?|mnth|mth|mm|monat|mes|mois", 12),
    "week": ("(iso |epi )?week( (no|num|number|of year))?|weekofyear|wk|kw|woche", 53),
    "day": ("day( of (month|year))?|dayofyear|dom|doy|dd|dy|tag|día|jour", 366),
    "hour": ("(.* )?hour( .*)?|hrs?|hh?|he|hhmm|time|stunde|hora|heure", 240000),
    "minute": ("minute|min|mi|mn", 59),
    "second": ("second|sec|ss", 60),
}
"""Each part's usual names, and its highest value."""
_PART_VALUES = {
    "month": rf"(?:{MONTH_NAME})\.?|m\d\d",
    "quarter": r"q(?:tr|uarter)? ?0?[1-4]",
    "week": r"w(?:k|eek)? ?\d\d?",
    "half": r"[ap]\.? ?m\.?",
}
_TIME_NAMES = (
    r"(.* )?(date|datetime|timestamp|unix|unixtime)( .*)?|(unix )?time|ts|t|epoch|period|step"
)
_STAMP_NAMES = re.compile(
    r"stamp|epoch|unix|utc|created|updated|recorded|logged|\b(time|date|datetime|at|ts|t|dt|when)\b"
)
_CLOCK_NAMES = re.compile("(?i)time|hour|clock|zeit|hora|heure")
_WITH_CLOCK = r"(?i)[1-9]\d?:\d\d|\d ?[ap]m|T0*[1-9]\d\d"
_COUNTER_NAMES = r"no\.?|nr|#|id|row|row (id|number)|index|idx|unnamed:? \d+|index level 0"


def names_a_time(column: str) -> bool:
    words = "year|yr|quarter|month|week|day|hour|minute|period|interval|slot|datum|fecha|yyyymm"
    whole = f"{_TIME_NAMES}|{_PART_NAMES['year'][0]}|monat|mois|quartal|trimestre|woche"
    return re.fullmatch(rf"{whole}|(\w* ?)({words})", plain_name(column)) is not None


def recognise_time(
    table: Table, spared: set[str], choose: bool = True
) -> tuple[list[str], list[str]]:
    """The columns to take the time from, and all that tell the time or merely count the rows."""
    kinds: dict[str, list[str]] = {"date": [], "clock": [], "stamp": [], "counter": [], "": []}
    for column in table.frame:
        if column not in spared:
            kinds[_kind_of(table, column)].append(column)
    dates, clocks, stamps, counters, rest = kinds.values()
    # Under its own name a part always counts. Under another, only if it tells rows apart.
    certain = [column for part in _PARTS for column in rest if plain_name(column) == part]
    parts: dict[str | None, str] = {}
    for column in certain + stamps + counters + rest:
        parts.setdefault(_part_of(table, column), column)

    def is_measurement(columns: list[str], unit: str, found: str) -> bool:
        """Whether it only looks like a part of the clock, as `min` does beside no hour."""
        if unit not in _PARTS[3:]:
            return False
        coarser = parts.get(_PARTS[_PARTS.index(unit) - 1])
        is_adrift = unit != "hour" and coarser not in columns
        return is_adrift or _has_simpler_key(table, columns, found)

    def refined(columns: list[str], *units: str) -> list[str]:
        for unit in units:
            found = clocks[0] if unit == "hour" and clocks else parts.get(unit)
            if found is None or found in columns:
                continue
            is_named = found in certain or (found in clocks and _CLOCK_NAMES.search(found))
            if not is_named and is_measurement(columns, unit, found):
                continue
            if found not in certain + clocks and not _tells_apart(table, columns, found):
                continue
            if unit == "day" and "month" in parts:
                is_of_year = _plain_numbers(table, found).max() > 31
                columns = [columns[0]] if is_of_year else [columns[0], parts["month"]]
            columns = [*columns, found]
            if found in clocks:
                break
        return columns

    candidates = []
    for column in dates:
        has_clock = table.text(column).str.contains(_WITH_CLOCK).any()
        candidates.append([column] if has_clock else refined([column], *_PARTS[3:]))
    if year := parts.get("year"):
        ways = [refined([year], *units) for units in (_PARTS[1:], ["week"], ["quarter"])]
        candidates += [way for way in ways if len(way) > 1] or [[year]] * (year in certain)
    for column in stamps:
        if not any(column in candidate for candidate in candidates):
            numbers = _plain_numbers(table, column)
            is_day = numbers.max() < 1e8 and compact_dates(numbers) is not None
            is_coarse = is_day and numbers.duplicated().any()
            columns = refined([column], *_PARTS[3:]) if is_coarse else [column, *clocks[:1]]
            candidates.append(columns)
    if not candidates:  # an hour or a month by itself is an ordinary feature
        return [], clocks + counters
    if not choose:
        return [], dates + clocks + certain + stamps + counters
    chosen = _choose(table, candidates)
    if len(chosen) == 1 and chosen[0] in dates:  # 2024-01-01 beside a quarter stands for the year
        day = parts.get("day")
        if day is not None and day not in certain and _plain_numbers(table, day).max() < 28:
            del parts["day"]  # it fills no month, so it may number the series
        finer = (parts[unit] for unit in ("week", "month", "quarter", "day") if unit in parts)
        chosen = next(([*chosen, c] for c in finer if _tells_apart(table, chosen, c)), chosen)
    if "half" in parts and not table.options.legacy_reading:
        time = read_time(table.scratch_copy(), chosen)
        is_of_12_hours = time.dtype.kind == "M" and time.dt.hour.max() <= 12
        if is_of_12_hours and (time.dt.hour.any() or _tells_apart(table, chosen, parts["half"])):
            chosen = [*chosen, parts["half"]]
    return chosen, dates + clocks + certain + stamps + counters + chosen


def _plain_numbers(table: Table, column: str) -> pd.Series:
    texts, places = table.distinct(column)
    return pd.Series(pd.to_numeric(texts, errors="coerce").to_numpy(float)[places], copy=False)


def _kind_of(table: Table, column: str) -> str:
    if kind := written_kind(table, column):
        return kind
    values = _plain_numbers(table, column)
    name, numbers, steps = plain_name(column), values.to_numpy(), np.diff(values)
    if len(steps) < 2 or np.isnan(numbers).mean() > 0.5:
        return ""
    is_named = names_a_time(column)
    if (is_named or values.min() > 1e7) and compact_dates(values) is not None:
        return "stamp"
    if name in _PARTS and not (name != "year" and (steps < 0).all()):
        return ""
    never_turns = max((steps >= 0).mean(), (steps <= 0).mean()) > 0.9 and steps.any()
    is_unix = never_turns and _is_unix_time(table, column, values)
    is_stamp = re.fullmatch(_TIME_NAMES, name) and (never_turns or "date" in name)
    if is_unix or is_stamp or (is_named and (steps < 0).all()):
        return "stamp"
    is_numbered = re.fullmatch(_COUNTER_NAMES, name) and len(np.unique(numbers)) == len(numbers)
    return "counter" if is_numbered or (steps == 1).all() or (steps == -1).all() else ""


def _is_unix_time(table: Table, column: str, values: pd.Series) -> bool:
    """A population may grow through the same range, but not by the clock's steps."""
    units = [unit for unit in (1, 1e3) if 1e9 < values.min() / unit < 2.2e9]
    if not units or table.options.legacy_reading or _STAMP_NAMES.search(plain_name(column)):
        return bool(units)
    steps = np.diff(np.unique(values.dropna())) / units[0]
    is_even = (steps == np.median(steps)).mean() > 0.6
    is_clocklike = (steps % 30 == 0).mean() > 0.9 or (is_even and 60 % np.median(steps) == 0)
    is_shared_by_series = (values.value_counts() > 1).all() and len(steps) > len(values) / 20
    if not (is_clocklike or is_shared_by_series):
        table.note(f"{column} is taken for a measurement, and not for Unix time (--time_column)")
    return bool(is_clocklike or is_shared_by_series)


def _part_of(table: Table, column: str) -> str | None:
    """Which part of a date the column holds, by its values (Q1, M03, May) or its name and range."""
    name, text = plain_name(column), table.distinct(column)[0]
    text = text[~is_gap(table, text)]
    for part, spelling in _PART_VALUES.items():
        if len(text) and all(re.fullmatch(spelling, v, re.IGNORECASE) for v in text):
            return part
    for part, (names, highest) in _PART_NAMES.items():
        if re.fullmatch(names, name):
            numbers = pd.to_numeric(text, errors="coerce")
            fits = numbers.between(1000 if part == "year" else 0, highest) & (numbers % 1 == 0)
            if part == "hour":
                fits &= numbers.max() <= 24 or _clock_digits(text, numbers) > 0
            return part if name in _PARTS or (len(text) and fits.all()) else None
    return None


def _clock_digits(text: pd.Series, numbers: pd.Series) -> int:
    """4 if these hours are written as 0130, 6 if as 013000, and otherwise 0."""
    digits = 6 if numbers.max() > 2400 or text.str.fullmatch(r"\d{6}").all() else 4
    is_clock = (numbers % 100 < 60) & (numbers // 100 % 100 < 60) & (numbers <= 240000)
    is_long = numbers.max() >= 100 or text.str.fullmatch(r"0\d{3,5}").any()
    return digits if is_long and (is_clock | numbers.isna()).all() else 0


def _tells_apart(table: Table, columns: list[str], another: str) -> bool:
    cells = pd.DataFrame({column: table.text(column) for column in [*columns, another]})
    return cells.duplicated().sum() < cells.duplicated(columns).sum()


def _has_simpler_key(table: Table, columns: list[str], part: str) -> bool:
    """Whether a column of fewer values tells all rows apart, as a city does beside its sunrise."""
    times = pd.DataFrame({column: table.text(column) for column in columns})
    fewest, most = times.value_counts().max(), table.text(part).nunique()
    return 1 < fewest < most and any(
        fewest == key.nunique() and not pd.concat([times, key], axis=1).duplicated().any()
        for key in (table.text(column) for column in table.frame if column not in columns)
    )


def _choose(table: Table, candidates: list[list[str]]) -> list[str]:
    """The rows' own time runs in order and in even steps. That of an edit or a birth does not."""
    if len(candidates) == 1:
        return candidates[0]
    times = {}
    for columns in candidates:
        try:
            times[tuple(columns)] = read_time(table.scratch_copy(), columns)
        except DataError as error:
            # A mistyped date must not hand the role to a lesser column.
            if columns == candidates[0] and names_a_time(columns[0]):
                raise
            table.note(f"not the time: {error}")
    if not times:
        return candidates[0]

    def merit(time: pd.Series) -> int:
        steps = np.diff(np.unique(time.dropna()).astype(float))
        if not len(steps) or time.isna().mean() > 0.5:
            return -1
        is_even = np.isclose(steps, np.median(steps), rtol=0.15, atol=0).mean() > 0.6
        return int(is_even) + (count_turns(time.to_numpy()) <= len(time) / 5)

    merits = {columns: merit(time) for columns, time in times.items()}
    best = [columns for columns in times if merits[columns] == max(merits.values())]
    finest = max(best, key=lambda columns: times[columns].nunique())
    order = np.argsort(times[finest].dropna().to_numpy(), kind="stable")
    is_known = times[finest].notna().to_numpy()
    rivals = [c for c in best if c == finest or count_turns(times[c].to_numpy()[is_known][order])]
    turns = {columns: count_turns(times[columns].to_numpy()) for columns in rivals}
    if min(turns.values()) <= len(table.frame) / 5:
        rivals = [columns for columns in rivals if turns[columns] == min(turns.values())]
    rivals = [c for c in rivals if re.fullmatch("date|time(stamp)?", plain_name(c[0]))] or rivals
    if len(rivals) > 1:
        choices = " or ".join(" ".join(columns) for columns in rivals)
        raise table.question(f"the time may be {choices}. Set --time_column.")
    table.note(f"of several possible times, {' '.join(rivals[0])} fits best (--time_column)")
    return list(rivals[0])


def read_time(table: Table, columns: list[str]) -> pd.Series:
    """Timestamps, or plain numbers where the column only orders the rows."""
    return table.once(("time", *columns), partial(_read_time, table, columns))


def _read_time(table: Table, columns: list[str]) -> pd.Series:
    first, *others = columns
    if others and _part_of(table, others[-1]) == "half":
        return _in_half_of_day(table, others[-1], read_time(table, columns[:-1]))
    is_date = written_kind(table, first) == "date"
    numbers = None if is_date else read_numbers(table, first)
    if numbers is None:
        time = read_times(table, first, date_text(table, first))
    elif np.nanmax(numbers, initial=0) < 1e4 and (others or plain_name(first) == "year"):
        return _from_parts(table, columns)
    else:
        time = times_from_numbers(table, first, pd.Series(numbers, table.frame.index))
    if others and time.dtype.kind != "M":
        raise table.question(f'"{first}" is not a date, so no time of day can follow it.')
    for column in others:
        time = _add_part(table, column, _part_of(table, column) or "hour", time)
    return time


def _in_half_of_day(table: Table, column: str, time: pd.Series) -> pd.Series:
    """The column holds AM or PM."""
    half = table.text(column).str[:1].str.lower()
    hours = half.map({"a": 0, "p": 12}).astype("float64") - 12 * (time.dt.hour >= 12)
    return time + hours.to_numpy().astype("timedelta64[h]")


def _from_parts(table: Table, columns: list[str]) -> pd.Series:
    named = {_part_of(table, c) or part: c for part, c in zip(_PARTS, columns, strict=False)}
    if "year" not in named:
        raise table.question("give --time_column as year, month, day, hour, in that order.")
    parts = pd.DataFrame({"month": 1, "day": 1}, table.frame.index)
    for part in ("year", "month", "day") if "month" in named else ("year",):
        if part in named:
            last = named.pop(part)
            parts[part] = _part_numbers(table, last, part)
    if parts["year"].dropna().between(0, 99).all() and parts["year"].count():
        parts["year"] = with_century(parts["year"].to_numpy())
        table.note(f"the two-digit years are taken to begin in {parts['year'].min():.0f}")
    if (first := _first_month(table, columns[0], parts)) > 1:
        table.note(f"each year begins in month {first}, and is taken to end in the next one")
        parts["year"] += parts["month"] < first
    is_whole = parts.notna().all(axis=1)
    time = pd.to_datetime(parts.fillna(1), errors="coerce")
    if (invalid := time.isna() & is_whole).any():
        raise table.error(last, invalid, f"does not make a date with {', '.join(columns)}.")
    for part, column in named.items():
        time = _add_part(table, column, part, time).dt.as_unit(time.dt.unit)
    return time.where(is_whole)


def _first_month(table: Table, column: str, parts: pd.DataFrame) -> int:
    """A fiscal year's number changes between two other months than December and January."""
    years, months = parts["year"].diff(), parts["month"].diff()
    is_next = (months.abs() % 10 == 1) & (years.abs() <= 1)  # 1, or 11 from December
    turns_year = is_next & (years != 0)
    firsts = (parts["month"] - months.clip(upper=0))[turns_year].unique()
    is_fiscal = len(firsts) == 1 and (years == months)[turns_year].all()
    if is_fiscal and is_next[months != 0].mean() > 0.8:
        table.formats.setdefault(f"{column} begins", f"{firsts[0]:.0f}")
    return int(table.formats.get(f"{column} begins", 1))


def _part_numbers(table: Table, column: str, part: str) -> np.ndarray:
    texts, places = table.distinct(column)
    if part not in _PART_VALUES or not texts.str.lower().str.fullmatch(_PART_VALUES[part]).any():
        return np.asarray(read_numbers(table, column, required=True))
    months = texts.str.lower().str[:3].map(dict(zip(MONTHS, range(1, 13), strict=True)))
    digits = texts.str.extract(r"^[A-Za-z ]*(\d\d?)$")[0]
    numbers = months.astype("float64").fillna(digits.astype("float64"))
    if (unread := (numbers.isna() & ~is_gap(table, texts)).take(places)).any():
        raise table.error(column, unread, f"is not a {part}. Mend it, or check --time_column.")
    return numbers.to_numpy()[places]


def _add_part(table: Table, column: str, part: str, time: pd.Series) -> pd.Series:
    if written_kind(table, column) == "clock":
        # 10:00-11:00 is the hour from ten, and has no offset.
        clocks = table.text(column).str.replace(r"^(\d+:\d\d) ?[-–] ?\d+:\d\d$", r"\1", regex=True)
        gaps = is_gap(table, clocks)
        return at_clock(table, column, time.mask(gaps), clocks.mask(gaps, "0"))
    numbers = pd.Series(_part_numbers(table, column, part), time.index)
    if part == "hour":
        digits = _clock_digits(table.distinct(column)[0], numbers.drop_duplicates())
        if digits := digits or int(table.formats.get(column, 0)):
            table.formats[column] = str(digits)
            table.note(f"{column} is read as {'HHMMSS'[:digits]}")
            clock = numbers * 10 ** (6 - digits)
            part, numbers = "second", clock // 10000 * 3600 + clock // 100 % 100 * 60 + clock % 100
    if part in _PARTS[3:]:
        return time + pd.to_timedelta(numbers.to_numpy(), part).to_numpy()

    starts = time.dt.is_month_start if part == "day" else time.dt.is_year_start
    fits = starts & numbers.between(int(part != "week"), _PART_NAMES[part][1])
    if (invalid := ~fits & time.notna() & numbers.notna()).any():
        raise table.error(column, invalid, f"is no {part} of the time before it (--time_column).")
    if part in ("month", "quarter"):
        months = (numbers.fillna(1).to_numpy(int) - 1) * (3 if part == "quarter" else 1)
        later = (time.to_numpy("datetime64[M]") + months).astype(time.dtype)
        return pd.Series(later, time.index).where(numbers.notna())
    days = numbers - 1 if part == "day" else _days_to_week(table, column, time, numbers)
    return time + days.to_numpy().astype("timedelta64[D]")


def _days_to_week(table: Table, column: str, years: pd.Series, weeks: pd.Series) -> pd.Series:
    """From the first of January to the Monday of an ISO week, if the weeks can be those."""
    days = 7 * (weeks - 1) + 3 - (years.dt.day_of_week + 3) % 7
    is_iso = ~((weeks == 0) | (days + 3 >= 365 + years.dt.is_leap_year)).any()
    if is_iso and column not in table.formats:
        return days
    table.formats[column] = "from January"
    table.note(f"{column} has no ISO weeks, so they are counted from the first of January")
    return (7 * weeks - 6).clip(0, 364)
