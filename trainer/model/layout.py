"""How ranks split a model, and the refusal of a split that cannot work."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from ..config import TrainConfig
from ..distributed.mesh import require_divisor
from ..distributed.sequence_split import SequenceSplit


class PipelineLayer(nn.Module):
    """A link in a pipeline: `function(hidden, batch)` and the modules whose weights it uses.

    `hidden` is the tensor that the layer before returned, or None in the first layer.
    """

    def __init__(self, function: Callable[[Any, Any], Any], *modules: nn.Module) -> None:
        super().__init__()
        self.function = function
        self.used = nn.ModuleList(modules)

    def forward(self, hidden: Any, batch: Any) -> Any:
        return self.function(hidden, batch)


class Splitting(NamedTuple):
    """A task's ways to split its model. Those that it does not define are None."""

    task_name: str
    tensor_parallel_plan: Callable[[Any], Any] | None = None
    split_sequences: Callable[[Any, SequenceSplit], None] | None = None
    pipeline_layers: Callable[[Any], list[PipelineLayer]] | None = None
    pipeline_loss: Callable[[Any, Any], Any] | None = None
    has_own_train_batch: bool = False


class ModelSplit(Protocol):
    """What an audit needs of the split of a model's layers, or of its sequences."""

    flag: str
    rule: str
    """What a model must keep to, in whole sentences."""

    def lifted(self) -> AbstractContextManager:
        """Inside, and without gradients, every rank computes what one process would."""

    def showing_outputs(self, show: Callable[[str, Tensor], None]) -> AbstractContextManager:
        """Inside, `show` gets each result that the ranks put together, with a name."""


def check_layout(config: TrainConfig, ranks: int, layers: int, heads: list[int]) -> None:
    """Call this in `build_model`, before the weights load. `heads`: of queries, and of keys."""
    require_divisor(
        "pipeline_parallel", config.pipeline_parallel, {"layers": layers, "ranks": ranks}
    )
    counts = dict(zip(("attention heads", "key-value heads"), heads, strict=False))
    require_divisor("tensor_parallel", config.tensor_parallel, {**counts, "ranks": ranks})
    # Key-value heads need not divide, as they can be repeated.
    split = config.tensor_parallel
    on_a_rank = "attention heads" if split == 1 else "attention heads that --tensor_parallel leaves"
    left = {on_a_rank: heads[0] // split, "ranks": ranks // split} if heads else {}
    require_divisor("context_parallel", config.context_parallel, left)
