"""Pictures of predictions. Names and labels are drawn as plain text, never as formulas."""

from pathlib import Path

import numpy as np
import pandas as pd


def plot_forecast(actual: pd.Series, predicted: pd.Series, name: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.8), layout="constrained")
    over_time, scatter = figure.subplots(1, 2, width_ratios=(2.4, 1))
    recent = slice(-200, None)
    over_time.plot(actual.iloc[recent], label="actual", color="0.3")
    over_time.plot(predicted.iloc[recent], label="predicted", color="tab:orange")
    over_time.set(title="The last predictions", xlabel="row of predictions.csv")
    over_time.set_ylabel(name, parse_math=False)
    over_time.legend()
    scatter.plot(actual, predicted, ".", markersize=3, alpha=0.4, color="tab:orange")
    scatter.axline((predicted.mean(), predicted.mean()), slope=1, color="0.3", linewidth=1)
    scatter.set(title="All predictions", xlabel="actual", ylabel="predicted")
    figure.savefig(path, dpi=100)


def plot_confusion(actual: pd.Series, predicted: pd.Series, path: Path) -> None:
    from matplotlib.figure import Figure
    from sklearn.metrics import confusion_matrix

    names = sorted(pd.concat([actual, predicted]).value_counts().index[:30])
    counts = confusion_matrix(actual, predicted, labels=names)
    side = 3.5 + 0.3 * len(names)
    figure = Figure(figsize=(side, side), layout="constrained")
    axes = figure.subplots()
    axes.imshow(counts, cmap="Blues", vmin=0)
    shown = [name[:24] for name in names]
    axes.set_xticks(range(len(names)), shown, rotation=45, ha="right", parse_math=False)
    axes.set_yticks(range(len(names)), shown, parse_math=False)
    axes.set(title="Confusion matrix", xlabel="predicted", ylabel="actual")
    for (row, column), count in np.ndenumerate(counts):
        color = "white" if count > counts.max() / 2 else "black"
        axes.text(column, row, str(count), ha="center", va="center", color=color)
    figure.savefig(path, dpi=100)
