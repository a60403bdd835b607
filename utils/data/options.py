"""The settings that decide how a file is read, and the error for one that cannot be."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Protocol


class DataError(ValueError):
    """Bad input. The message names the file, the place in it, and the remedy."""


class SharedCache(Protocol):
    """Where other machines find finished entries of the cache."""

    def fetch(self, name: str, folder: Path) -> bool: ...

    def publish(self, folder: Path) -> None: ...


@dataclass
class ReadOptions:
    """All are worked out from the file when unset. A file that is ambiguous asks for one."""

    encoding: str | None = None
    """The text encoding. Unset: UTF-8, UTF-16 or Windows-1252, whichever fits."""
    delimiter: str | None = None
    """What separates the fields, such as ';' or 'tab'."""
    multiline: bool | None = field(default=None, kw_only=True)
    """Whether a quoted field may hold line breaks."""
    header: bool | None = None
    """Whether the table has a row of names. Without one, the columns are called 0, 1, 2 ..."""
    skip_rows: int | None = None
    """How many rows stand above the table, such as a title."""
    skip_footer: int | None = field(default=None, kw_only=True)
    """How many rows stand below the table, such as a total. Blank ones do not count."""
    sheet: str | None = None
    """The sheet of an xlsx workbook."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal sign: is 1,234 a thousand or about one?"""
    day_first: bool | None = None
    """Whether 01/02/2024 is the first of February."""
    date_order: Literal["dmy", "mdy", "ymd"] | None = field(default=None, kw_only=True)
    """The order of day, month and year in a date such as 23-01-31. It overrides `day_first`."""
    missing_values: list[str] = field(default_factory=list)
    """Values that stand for a gap, such as -999. In numbers, NA, null and the like always do."""
    legacy_reading: bool = field(default=False, kw_only=True)
    """Read files as release 1.1 did. A run that it stored has this, so as to keep its data."""
    cache_dir: str | None = None
    """For prepared data; a store's URL shares it. Unset: SAMESTEP_CACHE, cache/ or ~/.cache."""

    def shared_cache(self) -> SharedCache | None:
        """A task's config has one, if `cache_dir` is in a store."""
        return None


def reading_settings(options: ReadOptions) -> dict[str, Any]:
    """The options that can change what is read."""
    names = [field.name for field in fields(ReadOptions) if field.name != "cache_dir"]
    return {name: getattr(options, name) for name in names}
