"""Alternating rounds, paired ratios, and their tables and chart."""

import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

Table = dict[str, Any]
"""A "title", and either "rows" of text or "rounds": each contender's values, the baseline first."""


def alternate(contenders: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[Any]]:
    """Run each once a round, turning the order round, so that a slow spell hits them all."""
    values: dict[str, list[Any]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in reversed(values) if number % 2 else values:
            values[name].append(contenders[name]())
    return values


def ratios(table: Table) -> dict[str, list[float]]:
    baseline = next(iter(table["rounds"].values()))
    return {
        name: [value / base for value, base in zip(values, baseline, strict=True)]
        for name, values in table["rounds"].items()
    }


def format_table(table: Table) -> str:
    rows = table.get("rows")
    if rows is None:
        rows = [["", f"median, {table['unit']}", "paired ratio", "lowest to highest"]]
        for name, paired in ratios(table).items():
            median = statistics.median(table["rounds"][name])
            spread = f"{min(paired):.2f} to {max(paired):.2f}"
            rows.append([name, f"{median:.4g}", f"{statistics.median(paired):.2f}", spread])
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in rows]
    lines.insert(1, "|" + "---|" * len(rows[0]))
    return "\n".join([table["title"], "", *lines, ""])


def draw_chart(tables: list[Table], path: Path) -> None:
    from matplotlib.figure import Figure

    if not tables:
        return
    heights = [len(table["rounds"]) + 1.5 for table in tables]
    figure = Figure(figsize=(8, 0.27 * sum(heights) + 0.6), layout="constrained")
    grid = figure.subplots(len(tables), squeeze=False, sharex=True, height_ratios=heights)
    for axes, table in zip(grid[:, 0], tables, strict=True):
        for name, paired in ratios(table).items():
            median = statistics.median(paired)
            spread = [[median - min(paired)], [max(paired) - median]]
            axes.barh(
                name, median, xerr=spread, color="tab:orange" if "samestep" in name else "0.75"
            )
            axes.text(max(paired), name, f" {median:.2f}", va="center", fontsize=8)
        axes.axvline(1, color="0.3", linewidth=0.8)
        axes.set_title(table["title"], loc="left", fontsize=10)
        axes.invert_yaxis()
        axes.tick_params(labelsize=8)
    grid[-1, 0].set_xlabel("ratio to the first row: lower is better")
    figure.savefig(path, dpi=100)
