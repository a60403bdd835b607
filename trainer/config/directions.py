"""Whether a monitored metric is better when it is lower or when it is higher."""

import re
from typing import Literal

from ..errors import TrainerError
from .train_config import TrainConfig

_FALLING = (
    "loss|error|err|perplexity|ppl|nll|bpb|bpc|bits|mse|rmse|rmsle|mae|mape|smape|mase|crps|wer|cer|"
    "eer|fid|kid|lpips|ece|brier|kl|distance"
)
_RISING = (
    "accuracy|acc|f1|fbeta|auc|auroc|auprc|ap|map|precision|recall|sensitivity|specificity|"
    "m?iou|jaccard|dice|(sacre)?bleu|rouge[a-z]*|meteor|chrf|cider|bertscore|r2|match|em|mcc|"
    "matthews|kappa|pearsonr?|spearmanr?|kendall|corr|correlation|ndcg|mrr|hits?|psnr|ssim|snr|"
    "sdr|pesq|stoi|rewards?|returns?|success|win|likelihood"
)


def usual_direction(monitor: str) -> Literal["min", "max"] | None:
    """By the metric's own name, or else by its set's. None for a name that says nothing."""
    for part in reversed(monitor.lower().split("/")):
        if re.search(rf"(?<![a-z])({_FALLING})(?![a-z])", part):
            return "min"
        if re.search(rf"(?<![a-z])({_RISING})(?![a-z])", part):
            return "max"
    return None


def better_direction(config: TrainConfig) -> Literal["min", "max"]:
    """Without a monitor, a scheduler that needs one follows a loss."""
    return config.monitor_mode or direction_of(config.monitor or "loss", "--monitor_mode")


def direction_of(monitor: str, setting: str) -> Literal["min", "max"]:
    """`setting` is where the user can say it."""
    if direction := usual_direction(monitor):
        return direction
    raise TrainerError(
        f"The name of the monitor {monitor} does not say whether lower or higher is better. Set "
        f"{setting} to min or max. If you meant a metric such as eval/loss, check the spelling."
    )
