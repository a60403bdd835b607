"""DeepSpeed partitions, gathers and reduces. The optimizer then steps our shards, as elsewhere."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ...config import TrainConfig
from ...data.batching import MicroBatch
from ...distributed.groups import new_groups_with
from ...distributed.world import World
from ...errors import TrainerError
from ...messages import notice
from ...model.attached import wrapper_of
from ...model.containers import map_tensors, tensors_in
from ...model.layout import Splitting
from ...model.passes import Objective
from ...model.precision import DTYPES
from ...model.shards import (
    Shard,
    StepModule,
    average_gradients,
    odd_types,
    replicated_shard,
    take_initial_weights,
)
from ...torch_internals import CALL_WITH_HOOKS
from ..allocator import release_large_tensors
from ..base import Engine, Reducer, T
from ..ordered import cannot_be_deterministic
from ..sharded import ShardedEngine, Unit
from . import internals
from .pipeline import Pipeline
from .settings import EngineSettings


class DeepSpeedEngine(ShardedEngine):
    @classmethod
    def check_settings(cls, config: TrainConfig, splitting: Splitting) -> None:
        stages = config.pipeline_parallel
        if stages > 1 and not (splitting.pipeline_layers and splitting.pipeline_loss):
            raise TrainerError(
                f"{splitting.task_name} does not define pipeline_layers and pipeline_loss, so it "
                "cannot be split. The nearest layout that works is --pipeline_parallel 1."
            )
        if stages > 1 and splitting.has_own_train_batch and config.mode == "train":
            raise TrainerError(
                f"A pipeline runs only the default train_batch, and {splitting.task_name} has its "
                "own. The nearest layout that works is --pipeline_parallel 1."
            )

    def __init__(
        self, config: TrainConfig, world: World, reducer: Reducer, splitting: Splitting
    ) -> None:
        super().__init__(config, world, reducer, splitting)
        self._settings = EngineSettings(config)
        self.zero_stage = self._settings.stage
        self.shards_model = self.zero_stage == 3 or config.pipeline_parallel > 1
        if reducer.is_ordered and self.zero_stage > 0:
            raise cannot_be_deterministic(
                f"ZeRO-{self.zero_stage}",
                "it lays out the weights and adds up the gradients by itself. Use fsdp_train.py",
            )
        release_large_tensors(world.device)
        self._deepspeed = internals.import_deepspeed(world)
        if config.half_weights:
            accelerator = self._deepspeed.get_accelerator()
            if not getattr(accelerator, f"is_{config.precision}_supported")():
                raise TrainerError(
                    f"DeepSpeed cannot hold {config.precision} weights on this device. "
                    "Drop --half_weights, or choose another --precision."
                )

    def place_model(self, model: nn.Module, blocks: list[nn.Module]) -> dict[str, Shard]:
        settings = self._settings.for_engine(self.world.data_size, self.world.device)
        try:
            self._deepspeed.runtime.zero.config.DeepSpeedZeroConfig(**settings["zero_optimization"])
        except ValueError as error:
            raise TrainerError(
                f"DeepSpeed refuses {self.config.deepspeed_config}: {error}"
            ) from None
        self._pipeline: Pipeline | None = None
        self._data_group = None
        self._running: Unit | None = None
        self._is_holding_gradients = False
        self._users_of_buffer = math.inf
        self.usage.before_each = self._refuse_stray_gradient if self.zero_stage >= 2 else None
        with new_groups_with(self.config.timeout):
            if self.config.pipeline_parallel > 1:
                shards = self._start_pipeline(model, blocks, settings)
            else:
                shards = self._start_zero(model, blocks if self.zero_stage >= 2 else [], settings)
        if self.zero_stage > 0:
            # ZeRO reduces only what was trainable as it started.
            self.unmanaged |= {name for name, shard in shards.items() if not shard.was_trainable}
        return shards

    def backward_micro_batches(self, objective: Objective, micro_batches: list[MicroBatch]) -> None:
        if self._pipeline:
            self._pipeline.run(objective, micro_batches, self)
        else:
            internals.let_gathers_wait_for_writes(self._engine)
            super().backward_micro_batches(objective, micro_batches)

    def backward_micro_batch(self, compute_loss: Callable[[], torch.Tensor], is_last: bool) -> None:
        if self.reducer.is_ordered:
            # Under ZeRO-0 the model is whole, so DeepSpeed can be left out of the pass.
            Engine.backward_micro_batch(self, compute_loss, is_last)
            return
        self._engine.set_gradient_accumulation_boundary(is_last)
        loss = self._engine(partial(self.root_forward, compute_loss))
        try:
            self._engine.backward(loss.requires_grad_(), scale_wrt_gas=False)
        except AssertionError as error:
            is_repeated = max(self.usage.arrivals.values(), default=0) > 1
            if is_repeated or "already been reduced" in str(error):
                raise self.usage.repeated_gradient(
                    f"ZeRO-{self.zero_stage}", self.latest_name
                ) from None
            raise

    def reduce_gradients(self) -> None:
        if self.reducer.is_ordered:
            self.reducer.finish()
        else:
            super().reduce_gradients()

    def take_reduced_gradients(self) -> None:
        internals.release_parameters(self._engine)
        reduced = internals.reduced_gradients(self._engine)
        self._is_holding_gradients = True
        for name, shard in self.shards.items():
            is_here = not isinstance(shard, internals.AbsentShard)
            if name in self.unmanaged and shard.parameter.requires_grad and is_here:
                self._average_unmanaged(shard)
            elif isinstance(shard, internals.FlatShard) and shard.parameter.requires_grad:
                shard.set_gradient(reduced(shard))

    def copy_masters_to_model(self) -> None:
        super().copy_masters_to_model()
        internals.gather_updated_weights(self._engine)

    def clear_gradients(self) -> None:
        super().clear_gradients()
        if self._is_holding_gradients:
            self._reset_zero()

    def call_model(self, work: Callable[[], T]) -> T:
        if self._pipeline:
            with self._pipeline.sharing_weights():
                return work()
        internals.forget_call_order(self._engine)
        internals.let_gathers_wait_for_writes(self._engine)
        result = StepModule.call(self._engine, partial(self.root_call, work))
        internals.forget_call_order(self._engine)
        return result

    @contextmanager
    def whole_weights(self, shards: list[Shard]) -> Iterator[None]:
        with super().whole_weights(shards):
            yield
        # Inside an `eval_loop`, the next gather comes before any other wait.
        internals.let_gathers_wait_for_writes(self._engine)

    def _start_zero(
        self, model: nn.Module, blocks: list[nn.Module], settings: dict[str, Any]
    ) -> dict[str, Shard]:
        config, built = self.config, dict(model.named_parameters())
        shapes = {name: tuple(parameter.shape) for name, parameter in built.items()}
        self.unmanaged = odd_types(model) | {name for name, p in built.items() if not p.numel()}
        take_initial_weights((p for n, p in built.items() if n in self.unmanaged), self.world)
        units = self.make_units(model, blocks, self.unmanaged)
        *modules, root = (_UnitModule(list(unit.parameters().values())) for unit in units)
        for block, unit, module in zip(blocks, units, modules, strict=False):
            # The block's hooks may use its weights too, so they must run inside the unit.
            for way in (CALL_WITH_HOOKS, "forward"):
                call = getattr(block, way)
                setattr(block, way, wrapper_of(call, partial(self._run_block, unit, module, call)))
        # One unit at a time, so that no device ever holds the whole model.
        for module in [*modules, root]:
            take_initial_weights(module.parameters(), self.world)
            if config.half_weights:
                module.to(DTYPES[config.precision])
            if self.zero_stage == 3:
                self._deepspeed.zero.Init(
                    module=module, config_dict_or_path=settings, mem_efficient_linear=False
                )
        for number, module in enumerate(modules):
            root.add_module(f"block_{number}", module)
        self._engine = internals.initialize(self._deepspeed, root, root, settings)
        shards = {
            name: Shard(parameter, parameter, self.world.is_main)
            if name in self.unmanaged
            else internals.locate(self._engine, parameter, shapes[name], self.world)
            or replicated_shard(parameter, config, self.world)
            for name, parameter in built.items()
        }
        self.watch_blocks(blocks, shards)
        return shards

    def _start_pipeline(
        self, model: nn.Module, blocks: list[nn.Module], settings: dict[str, Any]
    ) -> dict[str, Shard]:
        assert self.splitting.pipeline_layers
        if self.config.mode == "train":
            notice("a pipeline does not call training_step. pipeline_loss gives the loss.")
        self.make_units(model, [], set())
        self._pipeline = Pipeline(model, blocks, self.splitting.pipeline_layers(model), self.world)
        self._engine = self._pipeline.start(self._deepspeed, settings)
        self._data_group = self._engine.grid.get_data_parallel_group()
        return {name: self._pipeline.locate(p) for name, p in model.named_parameters()}

    def _run_block(
        self, unit: Unit, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self.is_bypassed() or unit is self._running:
            return call(*args, **kwargs)
        found = []

        # ZeRO-3 must replace each tensor that the block returns, in whatever container. Also the
        # zero, or it would not gather a block whose result the loss leaves unused.
        def work(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
            had_zero = unit in self.zeros
            output = self.run_unit(unit, call, *args, **kwargs)
            result = (output, None if had_zero else self.zeros.get(unit))
            found.append((result, tensors := tensors_in(result)))
            return list(tensors)

        self.enter_block(self.units.index(unit) + 1)
        outer, self._running = self._running, unit
        try:
            hooked = module(work, *args, **kwargs)
        finally:
            self._running = outer
            self.leave_block()
        result, tensors = found.pop()
        replacements = dict(zip(map(id, tensors), hooked, strict=True))
        output, zero = map_tensors(result, lambda tensor: replacements.get(id(tensor), tensor))
        if zero is not None:
            self.zeros[unit] = zero
        return output

    def _average_unmanaged(self, shard: Shard) -> None:
        parameter = shard.parameter
        shard.follow_model()
        if not isinstance(shard, internals.FlatShard):
            average_gradients([parameter], self._data_group)
            return
        whole = nn.Parameter(parameter.new_zeros(shard.shape))
        whole.grad, parameter.grad = parameter.grad, None
        average_gradients([whole], self._data_group)
        shard.set_gradient(shard.select(whole.grad).clone())  # type: ignore[arg-type]

    def follow_weights(self) -> None:
        """A weight that has moved is copied back, over memory that nobody may still count on."""
        flat = {k: s for k, s in self.shards.items() if isinstance(s, internals.WholeInModelShard)}
        first, moved = next(iter(flat.values()), None), [k for k in flat if flat[k].has_moved]
        if first and moved and first.users_of_buffer() + len(moved) > self._users_of_buffer:
            raise TrainerError(
                f"{moved[0]} was given other `.data` while its old data is kept, and "
                f"ZeRO-{self.zero_stage} would write over that. Keep a `.clone()`, or use "
                "ddp_train.py."
            )
        super().follow_weights()
        self._users_of_buffer = first.users_of_buffer() if first else 0

    def _refuse_stray_gradient(self, name: str, _: Any) -> None:
        if not self.is_in_pass:
            raise TrainerError(
                f"A backward() outside the step reaches {name}, and ZeRO-{self.zero_stage} would "
                "take it for the step's. Use torch.autograd.grad, or fsdp_train.py."
            )

    def _reset_zero(self) -> None:
        internals.forget_gradients(self._engine)
        self._is_holding_gradients = False


class _UnitModule(nn.Module):
    """What DeepSpeed is shown in place of a block, or of the rest of the model: its parameters.

    Shown the model itself, ZeRO-3 would gather each small submodule apart, and need all ranks to
    call the same ones. This way it sees the units that FSDP sees.
    """

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        for number, parameter in enumerate(parameters):
            self.register_parameter(f"parameter_{number}", parameter)

    def forward(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return work(*args, **kwargs)
