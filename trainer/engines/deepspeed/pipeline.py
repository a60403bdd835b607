"""Pipeline parallelism: each stage holds a run of layers, under DeepSpeed's pipeline engine."""

import io
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ...data.batching import MicroBatch
from ...distributed.mesh import require_divisor
from ...distributed.world import World
from ...errors import TrainerError
from ...model.blocks import outside_blocks
from ...model.layout import PipelineLayer
from ...model.passes import Objective
from ...model.shards import Shard, odd_types, take_initial_weights
from ..sharded import ShardedEngine
from . import internals


class Stage(nn.Module):
    """Every stage has the micro-batch at hand, so only the hidden state is sent on."""

    def __init__(self, layers: list[PipelineLayer], is_first: bool) -> None:
        super().__init__()
        self.layers, self.is_first = nn.ModuleList(layers), is_first
        self.runs: Iterator[Callable[[Any], Any]] = iter(())

    def forward(self, hidden: torch.Tensor) -> Any:
        return next(self.runs)(None if self.is_first else hidden)

    def apply_layers(self, hidden: Any, batch: Any) -> Any:
        for layer in self.layers:
            hidden = layer(hidden, batch)
        return hidden


class Pipeline:
    def __init__(
        self, model: nn.Module, blocks: list[nn.Module], layers: list[PipelineLayer], world: World
    ) -> None:
        self.model, self.blocks, self.world = model, blocks, world
        count = world.mesh.size("pipeline")
        self.number = world.mesh.index("pipeline")
        self.is_last = self.number == count - 1
        inner = len(layers) - 2
        require_divisor("pipeline_parallel", count, {"layers": max(1, inner), "ranks": world.size})
        edges = [0, *(1 + inner // count * stage for stage in range(1, count)), len(layers)]
        self.stages = [Stage(layers[a:b], is_first=a == 0) for a, b in itertools.pairwise(edges)]
        self.stage = self.stages[self.number]
        self.shapes = {parameter: tuple(parameter.shape) for parameter in model.parameters()}
        self.owners: dict[nn.Parameter, list[int]] = {parameter: [] for parameter in self.shapes}
        for number, stage in enumerate(self.stages):
            for parameter in stage.parameters():
                self.owners[parameter].append(number)
        if left_out := [name for name, p in model.named_parameters() if not self.owners[p]]:
            raise TrainerError(
                f"pipeline_layers leaves out these parameters: {', '.join(left_out)}."
            )
        if set(model.state_dict()) & set(dict(model.named_buffers())):
            raise TrainerError(
                "A pipeline cannot keep saved buffers, such as BatchNorm's, in step. "
                "The nearest layout that works is --pipeline_parallel 1."
            )
        if odd := odd_types(model):
            raise TrainerError(
                f"A pipeline needs weights of one real type, and {min(odd)} has another. "
                "The nearest layout that works is --pipeline_parallel 1."
            )

    def start(self, deepspeed: ModuleType, settings: dict[str, Any]) -> Any:
        for parameter, owners in self.owners.items():
            take_initial_weights([parameter], self.world)
            if self.number not in owners:
                parameter.data = parameter.data.new_empty(0)
        self._own = {
            n: p for n, p in self.model.named_parameters() if self.number in self.owners[p]
        }
        # ZeRO needs something to partition, also on a stage that is all frozen.
        self.stage.spare = nn.Parameter(torch.zeros(1, device=self.world.device))
        with redirect_stdout(io.StringIO()):
            module = deepspeed.PipelineModule(
                self.stages, len(self.stages), partition_method="uniform", dynamic_shape=True
            )
        self._tied = []
        for parameter, owners in self.owners.items():
            if len(owners) > 1:
                lanes = [
                    [self._rank(s, lane) for s in owners] for lane in range(self.world.data_size)
                ]
                group, _ = dist.new_subgroups_by_enumeration(lanes)
                if self.number in owners:
                    self._tied.append((parameter, group))
        self.engine = internals.initialize(deepspeed, module, self.stage, settings)
        internals.take_over_pipeline(self.engine, self._reduce_tied)
        return self.engine

    def locate(self, parameter: nn.Parameter) -> Shard:
        owners, shape, world = self.owners[parameter], self.shapes[parameter], self.world
        if self.number not in owners:
            return internals.AbsentShard(parameter, shape, world)
        is_first = self.number == owners[0]
        shard = internals.locate(self.engine, parameter, shape, world, is_first)
        if shard is None:
            flat, is_primary = parameter.data.view(-1), is_first and world.data_rank == 0
            shard = internals.WholeInModelShard(parameter, shape, flat, 0, world, is_primary)
        shard.is_on_every_rank = False
        return shard

    def run(
        self, objective: Objective, micro_batches: list[MicroBatch], owner: ShardedEngine
    ) -> None:
        pipeline_loss = owner.splitting.pipeline_loss
        assert pipeline_loss is not None

        def run_stage(micro: MicroBatch, hidden: Any) -> torch.Tensor:
            def layers(model: nn.Module, batch: Any) -> Any:
                output = self.stage.apply_layers(hidden, batch)
                return pipeline_loss(output, batch) if self.is_last else output

            output = objective.forward(layers, micro)
            owner.hold_gradient_hooks()
            if self.is_last:
                return objective.weigh(output, micro)
            # DeepSpeed sends a gradient back for it, also if this stage is all frozen.
            return output.contiguous().requires_grad_()

        owner.usage.passes_interleave = True
        for name, parameter in self._own.items():
            owner.usage.watch(name, parameter)
        self.stage.runs = (partial(run_stage, micro) for micro in micro_batches)
        self.engine.micro_batches = len(micro_batches)
        unused = torch.zeros(1, dtype=torch.long)
        with owner.showing_to_audit(self._own):
            self.engine.train_batch(itertools.repeat((unused, unused)))
        self.stage.spare.grad = None

    @contextmanager
    def sharing_weights(self) -> Iterator[None]:
        """Let every stage call the whole model, by sending it each block's weights in turn."""
        outer = outside_blocks(self.model, self.blocks)
        hooks = []
        for block in self.blocks:
            own = list(block.parameters())
            hooks.append(block.register_forward_pre_hook(partial(self._gather, own)))
            hooks.append(block.register_forward_hook(partial(self._release, own)))
        self._gather(outer)
        try:
            yield
        finally:
            self._release(outer)
            for hook in hooks:
                hook.remove()

    def _gather(self, parameters: list[nn.Parameter], *_: Any) -> None:
        for parameter in parameters:
            owners = self.owners[parameter]
            if self.number not in owners:
                parameter.data = parameter.data.new_empty(self.shapes[parameter])
            source = self._rank(owners[0], self.world.data_rank)
            dist.broadcast(parameter.data, source, self.engine.grid.get_pipe_parallel_group())

    def _release(self, parameters: list[nn.Parameter], *_: Any) -> None:
        for parameter in parameters:
            if self.number not in self.owners[parameter]:
                parameter.data = parameter.data.new_empty(0)

    def _reduce_tied(self) -> None:
        for parameter in self.stage.parameters():
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        for parameter, group in self._tied:
            if parameter.requires_grad:
                dist.all_reduce(parameter.grad, group=group)

    def _rank(self, stage: int, data_rank: int) -> int:
        return stage * self.world.data_size + data_rank
