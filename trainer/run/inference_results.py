"""eval.json and predictions.json, which say what weights a result is of."""

import json
import math
from typing import Any

from ..config import TrainConfig, stored_settings
from ..redaction import hide_secrets
from ..store.atomic import replacing
from .find_weights import Weights
from .folder import RunFolder


def write_evaluation(
    folder: RunFolder, config: TrainConfig, weights: Weights | None, metrics: dict[str, float]
) -> None:
    """evaluations.jsonl gets a row too, so that the next evaluation loses nothing."""
    label = _label(folder, config, weights)
    # JSON has no NaN.
    scores = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
    with replacing(folder.path / "eval.json") as path:
        path.write_text(json.dumps(label | scores) + "\n")
    data = {"eval_data": stored_settings(config)["eval_data"]}
    with (folder.path / "evaluations.jsonl").open("a") as file:
        file.write(json.dumps(label | data | scores) + "\n")


def label_predictions(folder: RunFolder, config: TrainConfig, weights: Weights | None) -> None:
    data = {"predict_data": stored_settings(config)["predict_data"]}
    with replacing(folder.path / "predictions.json") as path:
        path.write_text(json.dumps(_label(folder, config, weights) | data) + "\n")


def _label(folder: RunFolder, config: TrainConfig, weights: Weights | None) -> dict[str, Any]:
    """A baseline has no weights, and another program's file has no step."""
    label: dict[str, Any] = {"step": weights.step if weights else 0}
    if config.use_ema:
        label["use_ema"] = True
    if weights and weights.run_folder.resolve() != folder.location.resolve():
        label["weights"] = hide_secrets(str(weights.path))
    return label
