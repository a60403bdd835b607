"""The lines of a report on the data. A line's type says whether --quiet still shows it.

A plain string only tells what was read. The two types here are strings too, so all the lines of a
report share one list.
"""

from typing import Any


class LeftOut(str):
    """A line about data that goes unused. It is shown as a notice."""


class Problem(str):
    """A line about something that makes the results doubtful. It is shown as a warning."""


_TYPES = {"LeftOut": LeftOut, "Problem": Problem}
_TYPE_KEY = "__line_type__"


def lines_to_json(value: Any) -> Any:
    """`value`, with each such line as an object, because JSON would drop the line's type."""
    if isinstance(value, LeftOut | Problem):
        return {_TYPE_KEY: type(value).__name__, "text": str(value)}
    if isinstance(value, dict):
        return {key: lines_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [lines_to_json(item) for item in value]
    return value


def line_from_json(value: dict[str, Any]) -> Any:
    """The `object_hook` that undoes `lines_to_json`."""
    if _TYPE_KEY in value:
        return _TYPES[value[_TYPE_KEY]](value["text"])
    return value
