"""A picture of the metrics of one run or of several, with spikes and dropped steps marked."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..store.atomic import replacing
from .thinning import Point, ThinnedSeries

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_OF_TRAINING = ("train/loss", "train/grad_norm", "train/lr")
_WORST_OF = {"train/loss": "train/worst_loss", "train/grad_norm": "train/worst_grad_norm"}
_DROPPED = "train/last_dropped_step"
_MOST_PANELS, _MOST_LABELS = 12, 5
_FIRST_STEPS = 10
"""A loss begins high, which is no spike."""

Series = dict[str, ThinnedSeries]


def draw_curves(runs: Mapping[str, Iterable[dict[str, Any]]], path: Path) -> bool:
    """`runs` has each one's rows under its label. Returns whether there was anything to draw."""
    from matplotlib.figure import Figure

    series = {label: _series_of(rows) for label, rows in runs.items()}
    found = dict.fromkeys(name for each in series.values() for name in each if _has_a_panel(name))
    names = sorted(found, key=lambda name: (name != "train/loss", name in _OF_TRAINING))
    names = names[:_MOST_PANELS]
    if not names:
        return False
    columns = 2 if len(names) == 4 else min(3, len(names))
    rows = -(-len(names) // columns)
    figure = Figure(figsize=(4 * columns, 2.8 * rows))
    figure.subplots_adjust(
        0.8 / (4 * columns), 0.5 / (2.8 * rows), 0.98, 1 - 0.12 / rows, 0.3, 0.45
    )
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, number, xlabel="step")
        for index, (label, own) in enumerate(series.items()):
            _draw_panel(axes, own, name, label if len(runs) > 1 else None, f"C{index}")
        axes.set_title(name, parse_math=False)
        axes.grid(alpha=0.3)
        if number == 1 and axes.get_legend_handles_labels()[0]:
            for text in axes.legend(fontsize="small").get_texts():
                text.set_parse_math(False)
    with replacing(path) as unfinished:
        figure.savefig(unfinished, format="png", dpi=100)
    return True


def spikes_among(worst: list[Point]) -> list[Point]:
    """The points that rise far more above their neighbours than the points around them do.

    Medians keep a falling curve, and a few other spikes nearby, from hiding a spike.
    """
    values = [value for _, value in worst]
    if len(values) < 2:
        return []
    usual = [statistics.median(_around(values, place, 2)) for place in range(len(values))]
    deviations = [abs(value - level) for value, level in zip(values, usual, strict=True)]
    spikes = []
    for place, (step, value) in enumerate(worst):
        noise = statistics.median(_around(deviations, place, 15))
        stands_out = value - usual[place] > max(6 * noise, 0.05 * abs(usual[place]))
        has_risen = place == 0 or value > min(values[max(0, place - 2) : place])
        if step > _FIRST_STEPS and stands_out and has_risen:
            spikes.append((step, value))
    return spikes


def _around(values: list[float], place: int, reach: int) -> list[float]:
    return values[max(0, place - reach) : place] + values[place + 1 : place + 1 + reach]


def _has_a_panel(name: str) -> bool:
    return name in _OF_TRAINING or name.startswith("eval/")


def _series_of(rows: Iterable[dict[str, Any]]) -> Series:
    series: Series = defaultdict(ThinnedSeries)
    for row in rows:
        for name, value in row.items():
            if value is None:
                continue
            if _has_a_panel(name) or name == _DROPPED:
                series[name].add(row["step"], value)
            elif name in _WORST_OF.values():
                series[name].add(row[f"{name}_step"], value)
    return series


def _draw_panel(axes: "Axes", series: Series, name: str, label: str | None, color: str) -> None:
    points = series[name].points()
    if not points:
        return
    marker = "." if len(points) < 40 else ""
    axes.plot(*zip(*points, strict=True), marker=marker, color=color, label=label)
    if name not in _WORST_OF:
        return
    # With several runs, a mark has its run's colour, and the legend names only the runs.
    mark_color = color if label else "C3"
    if spikes := spikes_among(series[_WORST_OF[name]].points()):
        steps, values = zip(*spikes, strict=True)
        axes.plot(steps, values, "^", color=mark_color, label=None if label else "spike")
    for spike in sorted(spikes, key=lambda point: -point[1])[:_MOST_LABELS]:
        axes.annotate(f" {spike[0]}", spike, color=mark_color, fontsize="small")
    if dropped := [step for _, step in series[_DROPPED].points()]:
        axes.vlines(
            dropped,
            ymin=0,
            ymax=1,
            transform=axes.get_xaxis_transform(),
            colors=mark_color,
            linestyles=":",
            label="" if label else "dropped",
        )
