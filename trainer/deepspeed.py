"""DeepSpeed's engine: ZeRO stages 0 to 3, offload, and pipelines."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from . import deepspeed_internals as internals
from .allocator import release_large_tensors
from .base import Trainer
from .batching import MicroBatch
from .blocks import BlockOrder, outside_blocks
from .deepspeed_config import EngineSettings
from .deepspeed_pipeline import Pipeline
from .errors import TrainerError, notify
from .evaluation import every_rank_reads
from .layout import require_divisor
from .optimizers import require_elementwise
from .precision import DTYPES
from .shards import Shard, StepModule, norm_over_ranks, take_initial_weights
from .world import World, join, launched_ranks


class DeepSpeedTrainer(Trainer):
    backend = "deepspeed"

    def _join(self) -> World:
        config, stages = self.config, self.config.pipeline_parallel
        self._settings = EngineSettings(config)
        if stages > 1 and not (
            self._overrides("pipeline_layers") and self._overrides("pipeline_loss")
        ):
            raise TrainerError(
                f"{type(self).__name__} does not define pipeline_layers and pipeline_loss, so it "
                "cannot be split. The nearest layout that works is --pipeline_parallel 1."
            )
        require_divisor("pipeline_parallel", stages, {"ranks": launched_ranks()})
        world = join(config.timeout)
        if self._settings.stage > 0:
            release_large_tensors(world.device)
        self._deepspeed = internals.import_deepspeed(world)
        if config.half_weights:
            accelerator = self._deepspeed.get_accelerator()
            if not getattr(accelerator, f"is_{config.precision}_supported")():
                raise TrainerError(
                    f"DeepSpeed cannot hold {config.precision} weights on this device. "
                    "Drop --half_weights, or choose another --precision."
                )
        data_size = world.size // stages
        return dataclasses.replace(world, data_rank=world.rank % data_size, data_size=data_size)

    def _shards_model(self) -> bool:
        return self._settings.stage == 3 or self.config.pipeline_parallel > 1

    def _wrap(self, blocks: list[nn.Module]) -> dict[str, Shard]:
        stage, settings = self._settings.stage, self._settings.for_engine(self.world)
        try:
            self._deepspeed.runtime.zero.config.DeepSpeedZeroConfig(**settings["zero_optimization"])
        except ValueError as error:
            raise TrainerError(
                f"DeepSpeed refuses {self.config.deepspeed_config}: {error}"
            ) from None
        if stage > 0:
            require_elementwise(self.optimizer, f"ZeRO-{stage}")
        self._blocks = blocks
        self._pipeline = None
        if self.config.pipeline_parallel > 1:
            if self.config.mode == "train":
                notify(
                    "Notice: a pipeline does not call training_step. pipeline_loss gives the loss."
                )
            self._pipeline = Pipeline(self.model, self.pipeline_layers(self.model), self.world)
            self._engine = self._pipeline.start(self._deepspeed, self.optimizer, settings)
            shards = {name: self._pipeline.locate(p) for name, p in self.model.named_parameters()}
        else:
            shards = self._start_engine(blocks if stage >= 2 else [], settings)
        self.optimizer = internals.inner_optimizer(self._engine)
        self._block_order = BlockOrder(blocks if stage >= 2 else [], self.world)
        return shards

    def _start_engine(self, blocks: list[nn.Module], settings: dict[str, Any]) -> dict[str, Shard]:
        shapes = {name: tuple(p.shape) for name, p in self.model.named_parameters()}
        self._zeros: list[torch.Tensor] = []
        zeros = self._zeros if self._settings.stage > 0 else None
        root = _Unit(outside_blocks(self.model, blocks), zeros)
        units = [_Unit(list(block.parameters()), zeros) for block in blocks]
        for block, unit in zip(blocks, units, strict=True):
            block.forward = partial(unit, block.forward)
        # One unit at a time, so that no device ever holds the whole model.
        for unit in [*units, root]:
            take_initial_weights(unit.parameters(), self.world)
            if self.config.half_weights:
                unit.to(DTYPES[self.config.precision])
            if self._settings.stage == 3:
                self._deepspeed.zero.Init(
                    module=unit, config_dict_or_path=settings, mem_efficient_linear=False
                )
        for number, unit in enumerate(units):
            root.add_module(f"block_{number}", unit)
        self._engine = self._deepspeed.initialize(
            model=root, optimizer=self.optimizer, config=settings
        )[0]
        return {
            name: internals.locate(self._engine, parameter, shapes[name], self.world)
            for name, parameter in self.model.named_parameters()
        }

    def _accumulate(self, micro_batches: list[MicroBatch], total_weight: float) -> None:
        pipeline = self._pipeline
        if pipeline is None:
            super()._accumulate(micro_batches, total_weight)
            return

        def run_stage(micro: MicroBatch, hidden: Any) -> torch.Tensor:
            layers = partial(pipeline.stage.apply_layers, hidden)
            if not pipeline.is_last:
                return self._run_on(layers, micro).contiguous()
            return self._weighted_loss(
                lambda b: self.pipeline_loss(layers(b), b), micro, total_weight
            )

        pipeline.run(micro_batches, run_stage)

    def _forward_backward(self, compute_loss: Callable[[], torch.Tensor], is_last: bool) -> None:
        self._engine.set_gradient_accumulation_boundary(is_last)
        loss = self._engine(lambda: sum(self._zeros, start=compute_loss()))
        self._zeros.clear()
        self._block_order.end_forward()
        self._engine.backward(loss, scale_wrt_gas=False)

    def _update(self, allowed: bool) -> float:
        if self._settings.stage > 0:
            step = self._step_optimizer
            return internals.step_zero(self._engine, step, self.loss_scaler.scale, allowed)
        return super()._update(allowed)

    def _gradient_norm(self, gradients: list[torch.Tensor]) -> float:
        if self._pipeline:
            return norm_over_ranks(self.trained_shards, gradients, self.world)
        return super()._gradient_norm(gradients)

    def _step_optimizer(self) -> None:
        if self._pipeline:
            internals.step_pipeline(self._engine)
        else:
            self._engine.step()

    def _publish_weights(self) -> None:
        internals.publish_weights(self._engine)

    def _count_votes(self) -> list[bool]:
        self._block_order.is_first_step = False
        return [total > 0 for total in self._block_order.sum_and_check(self._votes())]

    def _with_weights(self, work: Callable[[], Any]) -> Any:
        work = partial(super()._with_weights, work)
        if self._pipeline:
            with self._pipeline.lending_weights(self._blocks):
                return work()
        internals.forget_call_order(self._engine)
        result = StepModule.call(self._engine, work)
        internals.forget_call_order(self._engine)
        return result

    def _readers(self) -> World:
        return every_rank_reads(self.world)


class _Unit(nn.Module):
    """What the engine is shown in place of a block, or of the rest of the model: its parameters.

    Shown the model itself, ZeRO-3 would gather each small submodule apart, and need all ranks to
    call the same ones. This way it sees the units that FSDP sees.
    """

    def __init__(self, parameters: list[nn.Parameter], zeros: list[torch.Tensor] | None) -> None:
        super().__init__()
        for number, parameter in enumerate(parameters):
            self.register_parameter(f"parameter_{number}", parameter)
        self.trained = [parameter for parameter in parameters if parameter.requires_grad]
        self.zeros = zeros

    def forward(self, work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.zeros is not None and self.trained and torch.is_grad_enabled():
            self.zeros.append(_ZeroGradients.apply(*self.trained))
        return work(*args, **kwargs)


class _ZeroGradients(torch.autograd.Function):
    """A zero to add to the loss, which gives each of a unit's parameters a zero gradient.

    ZeRO pairs the ranks' gradients by their order of arrival. This node is made before the unit
    runs, so it is the last to run backward: used or not, they then arrive in one fixed order.
    """

    @staticmethod
    def forward(ctx: Any, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.layouts = [(parameter.shape, parameter.dtype) for parameter in parameters]
        return parameters[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
        zeros = {
            dtype: gradient.new_zeros((), dtype=dtype) for dtype in {d for _, d in ctx.layouts}
        }
        return tuple(zeros[dtype].expand(shape) for shape, dtype in ctx.layouts)
