"""The worked examples. `--task` picks one, and the first is the default."""

from trainer import Trainer

from .classify import Classify
from .finetune import Finetune
from .forecast import Forecast
from .grpo import GRPO
from .preference import Preference
from .pretrain import Pretrain
from .speech import Speech

TASKS: dict[str, type[Trainer]] = {
    "forecast": Forecast,
    "classify": Classify,
    "pretrain": Pretrain,
    "finetune": Finetune,
    "preference": Preference,
    "grpo": GRPO,
    "speech": Speech,
}
