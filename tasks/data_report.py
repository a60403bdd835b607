"""Print a report on the data, with each line at its own level."""

from trainer import notice, notify, warn
from utils.data.report import LeftOut, Problem


def print_report(subject: str, summary: str, lines: list[str]) -> None:
    """`subject` is what was read, such as "train data". --quiet hides only the plain lines."""
    plain = [line for line in lines if not isinstance(line, LeftOut | Problem)]
    notify("\n  ".join([f"{subject}: {summary}", *plain]))
    for line in lines:
        if isinstance(line, LeftOut):
            notice(f"{subject}: {line}")
        elif isinstance(line, Problem):
            warn(line)
