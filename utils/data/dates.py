"""The spellings of a date and of a clock, as explicit formats."""

import datetime
import re
from typing import NamedTuple

import numpy as np
import pandas as pd

MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
MONTH_NAME = (
    "jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?"
)
_CODES = {
    "%Y": r"(?P<year>\d{4})",
    "%C": r"(?P<year>(?:1[5-9]|2[01])\d\d)",  # where any four digits would also fit a product code
    "%y": r"'?(?P<year>\d\d)",
    "%m": r"(?P<month>\d\d?)",
    "%M": r"(?P<month>0[1-9]|1[0-2])",
    "%b": f"(?P<name>{MONTH_NAME})",
    "%d": r"(?P<day>\d\d?)(?:st|nd|rd|th)?(?: of)?",
    "%q": r"(?P<quarter>[1-4])",
    "%Q": r"q(?:tr|uarter)? ?(?P<quarter>[1-4])",
    "%W": r"w(?:k|eek)? ?(?P<week>\d\d?)",
    "-": r"(?:[./-] ?)",
    "~": r"[ ,./_:-]*",
}
_DAYS = ["%Y-%m-%d", "%Y %m %d", r"%C%M(?P<day>\d\d)", "%Y[年년]~%m[月월]~%d[日일]"]
_DAYS += ["%d~%b~%Y", "%b~%d~%Y", "%Y~%b~%d", "%d~%b~%y", r"%b~%d\b~%y"]
_DAYS += ["(?P<unordered>)%d-%m-%Y", "(?P<unordered>)%d-%m-%y"]
_PERIODS = [r"%C(?!\.)-%M", r"%C(?!\.)-(?P<month>\d)", "%M-%C", r"%m(?!\.)-%C", "%C~m%m", "%C~%b"]
_PERIODS += ["%b~%C", "%Y年%m月", "(?:fy ?)?%C~%Q", "%Q~(?:fy ?)?%C", "%qq~%C", "%Q~%y", "%qq~%y"]
_PERIODS += ["%C~%W", "%W~%C", "%b~%y", "%y~%b", "%M/%y"]
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_CLOCK = (
    r"(?P<hour>\d\d?)(?:[:.h]?(?P<minute>\d\d)(?:[:.]?(?P<second>\d\d(?:[.,]\d+)?))?)?"
    r" ?(?:(?P<half>[ap])\.?m\b\.?|h\b)? ?(?P<zone>z|[a-z]{1,4}t|utc|ut|msk|[a-z]+/[a-z_/]+)?"
    r" ?(?:(?P<sign>[+−-])(?P<hours>\d\d?)(?::?(?P<minutes>\d\d))?)?"
    r"(?: ?[(\[].*[)\]]|(?<=[+-]\d{4}) [a-z]{3,4})?"
)


def _compile(template: str, ending: str = "") -> re.Pattern[str]:
    pattern = re.sub("|".join(_CODES), lambda code: _CODES[code[0]], template)
    return re.compile(_WEEKDAY + pattern + ending, re.IGNORECASE)


_THEN_CLOCK = rf"\.?(?:(?:[ ,t_-]+| at |(?<=\d{{4}}):)(?P<clock>{_CLOCK}))?"
_FORMATS = [_compile(day, _THEN_CLOCK) for day in _DAYS] + [_compile(each) for each in _PERIODS]


class Fields(NamedTuple):
    """A value's parts. The defaults make no date."""

    year: int = 2000
    month: int = 0
    day: int = 1
    clock: str = "0"
    is_unordered: bool = False
    """Three numbers that are taken day first here, but may be in another order."""
    has_short_year: bool = False
    has_month_name: bool = False
    may_lack_year: bool = False
    """Jan-15 is a month of 2015, or a day of no year."""


def match_date(value: str) -> re.Match[str] | None:
    if len(value) > 80:
        return None
    value = " ".join(value.split())
    if ":" in value:  # the clock goes last: "Jan 5 10:00:00 2024", "10:00 5/1/2024"
        value = re.sub(r"^(.*\D \d\d?) (\d\d?:\d\d.*) (\d{4})$", r"\1 \3 \2", value)
        value = re.sub(r"(?i)^(\d\d?:[\d:]+(?: ?[ap]m)?),? (.*)", r"\2 \1", value)
    return next(filter(None, (each.fullmatch(value) for each in _FORMATS)), None)


def parse_dates(text: pd.Series) -> pd.DataFrame:
    """A row of `Fields` for each value."""
    codes, values = pd.factorize(text)
    return pd.DataFrame(map(_fields_of, values.tolist())).take(codes)


def _fields_of(value: str) -> Fields:
    if not (found := match_date(value)):
        return Fields()
    parts = found.groupdict()
    year, day, name = int(parts["year"]), int(parts.get("day", 1)), parts.get("name")
    if "week" in parts:
        try:
            monday = datetime.date.fromisocalendar(year, int(parts["week"]), 1)
        except ValueError:
            return Fields()
        return Fields(monday.year, monday.month, monday.day)
    if "quarter" in parts:
        month = 3 * int(parts["quarter"]) - 2
    else:
        month = MONTHS.index(name[:3].lower()) + 1 if name else int(parts["month"])
    clock, is_short = parts.get("clock") or "0", len(parts["year"]) == 2
    may_lack_year = is_short and not {"day", "quarter"} & parts.keys()
    is_unordered = "unordered" in parts
    return Fields(year, month, day, clock, is_unordered, is_short, bool(name), may_lack_year)


def parse_clock(value: str) -> tuple[int, str] | None:
    """Microseconds since midnight, less the offset from UTC, and the zone's name."""
    if not (found := re.fullmatch(_CLOCK, " ".join(value.split()), re.IGNORECASE)):
        return None
    hour, minute = int(found["hour"]), int(found["minute"] or 0)
    second = float((found["second"] or "0").replace(",", "."))
    if found["half"] and hour <= 12:
        hour = hour % 12 + 12 * (found["half"] in "pP")
    seconds = 3600 * hour + 60 * minute + second
    offset_hours, offset_minutes = int(found["hours"] or 0), int(found["minutes"] or 0)
    if minute > 59 or second >= 61 or seconds > 86400 or offset_hours > 14:
        return None
    seconds -= (3600 * offset_hours + 60 * offset_minutes) * (1 if found["sign"] == "+" else -1)
    return round(seconds * 1e6), "" if found["sign"] else found["zone"] or ""


def days_in_order(fields: pd.DataFrame, order: str) -> np.ndarray:
    """The dates, if three numbers are read as "dmy", "mdy" or "ymd". NaT where there is none."""
    year, month, day = (fields[name].to_numpy(copy=True) for name in ("year", "month", "day"))
    is_unordered, is_short = fields["is_unordered"].to_numpy(), fields["has_short_year"].to_numpy()
    if other := {"mdy": "month", "ymd": "year"}.get(order):
        swapped = month if other == "month" else year
        day[is_unordered], swapped[is_unordered] = swapped[is_unordered], day[is_unordered]
    if is_short.any():
        year[is_short] = with_century(year[is_short])
    months = (12 * (year - 1970) + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1)
    is_real = (month >= 1) & (month <= 12) & (days.astype(months.dtype) == months)
    return np.where(is_real, days, np.datetime64("NaT", "D"))


def with_century(years: np.ndarray) -> np.ndarray:
    """Two-digit years run on from the end of their widest gap, so that 68 never follows 69."""
    known = np.unique(years[years >= 0])
    first = known[np.diff(known, prepend=known[-1] - 100).argmax()]
    century = 2000 if first == known[0] < 50 and known[-1] < 69 else 1900
    return years + century + 100 * (years < first)


def count_turns(times: np.ndarray) -> int:
    """How many steps run against the direction of the others."""
    earlier, later = times[:-1], times[1:]
    return int(min((later > earlier).sum(), (later < earlier).sum()))
