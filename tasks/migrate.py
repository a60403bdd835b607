"""Bring the task state of an earlier format up to date. No other task file knows an old format."""

import datetime
from pathlib import Path
from typing import Any

from utils.data.label_sets import SINGLE

State = dict[str, Any]


def forecast_state(state: State) -> State:
    """Format 1 did not note how columns were written, and it split the future rows too.

    Such a run must go on splitting them, or it would resume on other training rows.
    """
    roles = {"formats": {}, **state["roles"]}
    return {"splits_future_rows": True, **state, "roles": roles}


def classify_state(state: State) -> State:
    """Format 1 had one label for each text. Neither it nor format 2 noted the file's layout."""
    return {"separator": SINGLE, "layout": [], **state}


def chat_date(output_dir: str | None) -> datetime.date | None:
    """The day on which the run in `output_dir` began, or None if there is no run yet.

    A format 1 run of chats has no task state, so `load_task_state` is never called for it. It
    wrote its copy of the tokenizer on its first day.
    """
    if not output_dir:
        return None
    tokenizer = Path(output_dir, "task", "tokenizer").expanduser()
    if not tokenizer.exists():
        return None
    return datetime.date.fromtimestamp(tokenizer.stat().st_mtime)
