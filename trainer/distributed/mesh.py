"""The ranks as a grid with named axes. Each axis is one way to share out the work."""

import math
from dataclasses import dataclass, field, replace

from ..config import TrainConfig
from ..errors import TrainerError

AXES = ("pipeline", "replicate", "shard", "context", "tensor")
"""From the outermost to the innermost, along which neighbouring ranks lie.

pipeline   ranks hold different layers, and run the same micro-batches
replicate  ranks hold the same weights, and run different micro-batches
shard      ranks run different micro-batches, and an engine may shard the weights over them
context    ranks run different parts of the same sequences, and the weights are sharded over them
tensor     ranks hold different parts of each layer, and run the same micro-batches
"""


@dataclass(frozen=True)
class Mesh:
    rank: int = 0
    sizes: dict[str, int] = field(default_factory=dict)
    """By axis. One that is left out has the size 1."""
    batch_axes: tuple[str, ...] = ("replicate", "shard")
    """Those over which a batch's micro-batches are shared out, and its gradients added up."""

    def size(self, *axes: str) -> int:
        """The number of ranks along these axes together."""
        return math.prod(self.sizes.get(axis, 1) for axis in axes)

    def index(self, *axes: str) -> int:
        """This rank's place among the ranks along these axes."""
        index = 0
        for axis in axes:
            stride = self.size(*AXES[AXES.index(axis) + 1 :])
            index = index * self.size(axis) + self.rank // stride % self.size(axis)
        return index

    def lanes(self, axis: str) -> tuple[tuple[int, ...], ...]:
        """All ranks, in groups whose places differ only along this axis."""
        stride = self.size(*AXES[AXES.index(axis) + 1 :])
        ranks = range(self.size(*AXES))
        firsts = [rank for rank in ranks if replace(self, rank=rank).index(axis) == 0]
        return tuple(tuple(ranks[first::stride][: self.size(axis)]) for first in firsts)

    def for_evaluation(self) -> "Mesh":
        """Every pipeline stage runs the whole model then, and so takes batches of its own."""
        return replace(self, batch_axes=("pipeline", *self.batch_axes))


def mesh_from_settings(config: TrainConfig, rank: int, ranks_on_each_node: list[int]) -> Mesh:
    """`ranks_on_each_node` has an entry for each rank: the number of ranks on its node."""
    ranks = len(ranks_on_each_node)
    require_divisor("pipeline_parallel", config.pipeline_parallel, {"ranks": ranks})
    require_divisor("tensor_parallel", config.tensor_parallel, {"ranks": ranks})
    what_is_left = "ranks" if config.tensor_parallel == 1 else "groups of --tensor_parallel ranks"
    require_divisor(
        "context_parallel", config.context_parallel, {what_is_left: ranks // config.tensor_parallel}
    )
    ranks_for_a_sample = config.context_parallel * config.tensor_parallel
    data_ranks = ranks // (config.pipeline_parallel * ranks_for_a_sample)

    if config.shard_size is None:
        shard_size = data_ranks
    elif config.shard_size == "node":
        if len(set(ranks_on_each_node)) > 1:
            raise TrainerError("--shard_size node needs the same NPROC on every node.")
        shard_size = max(1, ranks_on_each_node[0] // ranks_for_a_sample)
    else:
        shard_size = config.shard_size
    require_divisor("shard_size", shard_size, {"data-parallel ranks": data_ranks})

    sizes = {
        "pipeline": config.pipeline_parallel,
        "replicate": data_ranks // shard_size,
        "shard": shard_size,
        "context": config.context_parallel,
        "tensor": config.tensor_parallel,
    }
    return Mesh(rank, sizes)


def require_divisor(flag: str, value: int, counts: dict[str, int]) -> None:
    """Refuse a setting that does not divide all of `counts`, and name the nearest that does."""
    for what, count in counts.items():
        if value < 1 or count % value:
            common = math.gcd(*counts.values())
            divisors = [number for number in range(common, 0, -1) if common % number == 0]
            nearest = min(divisors, key=lambda number: abs(number - value))
            raise TrainerError(
                f"--{flag} {value} does not divide the {count} {what}. "
                f"The nearest layout that works is --{flag} {nearest}."
            )
