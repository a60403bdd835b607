"""What check mode prints: the table, what it could not check, and the conclusion."""

from ...config import TrainConfig
from ...errors import TrainerError
from ...messages import notify
from .settings import STEPS, UNCHECKED_SETTINGS
from .verdicts import Row, Verdict

_COLUMNS = {"gradients": ("gradient",), "weights": ("weight", "buffer"), "metrics": ("metric",)}
"""The kinds of gap that each column shows."""


def print_table(rows: dict[str, Row]) -> None:
    headings = "".join(f"{heading:>10}" for heading in _COLUMNS)
    notify(f"\n{'run':32}{headings}  (largest differences)")
    for title, row in rows.items():
        cells = "".join(_cell(row, kinds) for kinds in _COLUMNS.values())
        outcome = f"{row.verdict}: {row.detail}" if row.detail else row.verdict
        notify(f"{title:32}{cells}  {outcome}")


def _cell(row: Row, kinds: tuple[str, ...]) -> str:
    sizes = [gap.size for gap in row.gaps if gap.kind in kinds]
    return f"{max(sizes):10.1e}" if sizes else " " * 10


def print_not_checked(config: TrainConfig, draws: set[str], has_deepspeed: bool) -> None:
    notify("\nNot checked:")
    notify(f"  GPUs, more than 2 ranks, and whatever happens after step {STEPS}")
    flags = []
    for name in UNCHECKED_SETTINGS:
        if getattr(config, name) != getattr(TrainConfig, name):
            flags.append(f"--{name}")
    if flags:
        notify(f"  {', '.join(flags)}: the runs use the defaults")
    if not has_deepspeed:
        notify("  DeepSpeed, which is not installed")
    if draws:
        notify(
            f"  the random numbers of {' and '.join(sorted(draws))} across micro-batch sizes: "
            "that row turns dropout off, and seeds each sample by its index"
        )


def conclude(rows: dict[str, Row], ran_as_written: bool) -> None:
    """Raises if a row has found a fault.

    `ran_as_written` is false if a row had to turn off dropout, augmentation or BatchNorm.
    """
    faults = [title for title, row in rows.items() if row.cause]
    if faults:
        # Name a mistake before a known limit, which the user may have accepted.
        mistakes = [title for title in faults if rows[title].verdict != Verdict.KNOWN_LIMIT]
        title = (mistakes or faults)[0]
        label = "Likely cause" if mistakes else "Known limit"
        raise TrainerError(
            f"{len(faults)} of {len(rows)} runs differ. The first: {title}, {rows[title].detail}.\n"
            f"{label}: {rows[title].cause}"
        )
    matching = sum(row.verdict == Verdict.SAME for row in rows.values())
    if matching == len(rows) and ran_as_written:
        notify("\nEvery run took the same steps.")
    else:
        notify(f"\n{matching} of {len(rows)} rows match. See above for what was not checked.")
