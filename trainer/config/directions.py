"""Whether a monitored metric is better when it is lower or when it is higher."""

import re
from typing import Literal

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
    return config.monitor_mode or usual_direction(config.monitor or "") or "min"
