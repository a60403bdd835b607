"""Report what would make a score look better than the model is."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import pandas as pd

from .report import Problem


def shared_rows(training: pd.DataFrame, evaluation: pd.DataFrame, what: str) -> list[str]:
    """How many of the evaluation's rows the training data has too, column for column."""
    seen, rows = (pd.util.hash_pandas_object(each, index=False) for each in (training, evaluation))
    return warn_of_shared(rows.isin(seen).sum(), len(rows), what)


def warn_of_shared(count: int, total: int, what: str) -> list[str]:
    warning = Problem(
        f"{count} of {total} {what} are also in the training data, so the scores will "
        "be too good. Remove these duplicates."
    )
    return [warning] if count else []


def revealing_features(rows: pd.DataFrame, names: list[str]) -> list[str]:
    """Features that move exactly as the target does, in their own row or a row ahead of it."""
    changes = rows.groupby("series")[[f"n{number}" for number in range(len(names))]].diff()
    ahead = changes["n0"].groupby(rows["series"]).shift(-1).to_numpy()
    now = changes["n0"].to_numpy()
    notes: list[str] = []
    for number, name in enumerate(names[1:], 1):
        change = changes[f"n{number}"].to_numpy()
        if _agree(change, now):
            problem = f"is a copy of {names[0]}, and tells the model nothing new"
        elif _agree(change, ahead) or _agree(rows[f"n{number}"].to_numpy(), ahead):
            problem = f"gives away the next {names[0]}, so the scores will be too good"
        else:
            continue
        notes.append(Problem(f"{name} {problem}. Leave it out with --feature_columns."))
    return notes


def _agree(one: np.ndarray, other: np.ndarray) -> bool:
    is_known = ~np.isnan(one + other)
    one, other = one[is_known], other[is_known]
    varies = len(one) >= 10 and one.std() > 0 and other.std() > 0
    return bool(varies and abs(np.corrcoef(one, other)[0, 1]) > 0.999)


def revealing_words(texts: Iterable[str], labels: Iterable[str]) -> list[str]:
    """Whether every label has a word that nearly all of its texts have, and nearly no others."""
    words: dict[str, Counter[str]] = {}
    sizes, everywhere = Counter[str](), Counter[str]()
    for text, label in zip(texts, labels, strict=True):
        found = {word.strip(".,:;!?()[]\"'") for word in text.lower().split()}
        words.setdefault(label, Counter()).update(found)
        everywhere.update(found)
        sizes[label] += 1
    telling = []
    for label, size in sizes.items():
        if size >= 5:
            own = words[label]
            marks = [w for w in own if own[w] >= 0.95 * max(size, everywhere[w])]
            if not marks:
                return []
            telling.append(f'"{min(marks)}" for {label}')
    if len(telling) < 2:
        return []
    return [
        Problem(f"the text gives the label away: {', '.join(telling[:4])}. Check --text_column.")
    ]
