"""Whether a monitored metric is better when it is lower or when it is higher."""

import difflib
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


def directions_named_in(name: str) -> list[Literal["min", "max"]]:
    """Of each word that has one, in order."""
    words = re.finditer(rf"(?<![a-z])(?:(?P<falling>{_FALLING})|{_RISING})(?![a-z])", name.lower())
    return ["min" if word["falling"] else "max" for word in words]


def usual_direction(monitor: str) -> Literal["min", "max"] | None:
    """By the last telling word of the metric's name, as in dice_loss. None if that is unclear."""
    *groups, name = monitor.lower().split("/")
    # These end in a class's number, a source's name or an lm-eval filter.
    if groups and (name.isdigit() or groups[-1] == "loss" or groups[-3:-2] == ["lm_eval"]):
        name = groups[-1]
    if re.search("(?<![a-z])(neg|negative|false|inverse|minus)(?![a-z])", name):
        return None
    directions = directions_named_in(name)
    return directions[-1] if directions else None


def better_direction(config: TrainConfig) -> Literal["min", "max"]:
    """Without a monitor, a scheduler that needs one follows a loss."""
    return config.monitor_mode or direction_of(config.monitor or "loss", "--monitor_mode")


def direction_of(monitor: str, setting: str) -> Literal["min", "max"]:
    """`setting` is where the user can say it."""
    if direction := usual_direction(monitor):
        return direction
    group, slash, name = monitor.rpartition("/")
    known = filter(str.isalnum, f"{_FALLING}|{_RISING}".split("|"))
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=0.75)
    advice = f" Or did you mean {group}{slash}{close[0]}?" if close else ""
    raise TrainerError(
        f"The name of the monitor {monitor} does not say whether lower or higher is better. Set "
        f"{setting} to min or max.{advice}"
    )
