"""Helpers of samestep 1.0 that the library no longer uses, for programs that still import them.

Only `_compat.py` leads here. Read the builder and the engines in their place.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils import get_total_norm

from . import monitors, summary
from .backends.deepspeed import internals
from .backends.sharded import CallOrder
from .build import Builder
from .checkpoint.checkpointer import Checkpointer
from .checkpoint.optimizer_state import OptimizerState
from .errors import TrainerError
from .metrics import reporter
from .model import shards as current_shards
from .model.masters import Masters
from .model.whole import WholeWeights
from .optim.optimizers import is_elementwise
from .world import World

# What was handed the whole trainer


def _builder(trainer: Any) -> Builder:
    return trainer._Trainer__builder()


def start_training(trainer: Any, cleanup: ExitStack) -> bool:
    return _builder(trainer).for_training(cleanup)


def join_world(trainer: Any, mode: str) -> None:
    _builder(trainer).join(mode)


def prepare_task(trainer: Any, weights: Any) -> None:
    _builder(trainer).prepare_task(weights)


def build_dataset(trainer: Any, split: str) -> Any:
    return _builder(trainer).build_dataset(split)


def build_eval_sets(trainer: Any) -> dict[str, Any]:
    return _builder(trainer).build_eval_sets()


def build_model(trainer: Any, weights: Any, for_training: bool) -> None:
    _builder(trainer).build_model(weights, for_training)


def check_monitors(trainer: Any, metrics: dict[str, float]) -> None:
    monitors.check_monitors(trainer._Trainer__run, metrics)


def evaluate(trainer: Any) -> dict[str, float]:
    return trainer.evaluate()


def predict(trainer: Any, keep: bool) -> Any:
    return trainer.predict(keep)


def print_summary(trainer: Any, checkpoint: Any) -> None:
    summary.print_summary(trainer, type(trainer).__name__, trainer.backend, checkpoint)


class Checkpoints(Checkpointer):
    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer.run_folder.checkpoints, trainer.config, trainer.world)


class Reporter(reporter.Reporter):
    def __init__(self, trainer: Any) -> None:
        total = trainer.training_data.total_steps
        super().__init__(trainer.config, trainer.world, trainer.run_folder, trainer.step, total)


# Optimizers and shards


def require_elementwise(optimizer: Any, backend: str) -> None:
    if not is_elementwise(optimizer):
        raise TrainerError(f"{type(optimizer).__name__} would give wrong updates under {backend}.")


def release_parameters(optimizer: Any, model: nn.Module) -> list[list[str]]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    held = [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]
    hold_parameters(optimizer, held, {})
    optimizer.state.clear()
    return held


def hold_parameters(optimizer: Any, held: list[list[str]], tensors: dict[str, Any]) -> None:
    for group, names in zip(optimizer.param_groups, held, strict=True):
        group["params"] = [tensors[name] for name in names if name in tensors]


def hold_masters(optimizer: Any, held: list[list[str]], shards: dict[str, Any]) -> None:
    hold_parameters(optimizer, held, {name: shard.master for name, shard in shards.items()})


def replicate(model: nn.Module, optimizer: Any, config: Any, world: World) -> dict[str, Any]:
    shards = current_shards.replicate(model, config, world)
    Masters(optimizer, shards, WholeWeights(shards), world)
    return shards


def norm_over_ranks(shards: list[Any], gradients: list[torch.Tensor], world: World) -> float:
    own = [gradient for shard, gradient in zip(shards, gradients, strict=True) if shard.is_primary]
    return world.sum([get_total_norm(own).item() ** 2])[0] ** 0.5


def _optimizer_state(optimizer: Any, shards: dict[str, Any]) -> OptimizerState:
    alone = World(torch.device("cpu"))
    state, optimizer.state = optimizer.state, {}  # it is in its place already
    masters = Masters(optimizer, shards, WholeWeights(shards), alone)
    optimizer.state = state
    return OptimizerState(masters)


def read_optimizer(optimizer: Any, shards: dict[str, Any], world: World) -> tuple[Any, Any]:
    state = _optimizer_state(optimizer, shards)
    return state.tensors(), state.state_dict()["scalars"]


def write_optimizer(optimizer: Any, shards: dict[str, Any], checkpoint: Any) -> None:
    state = _optimizer_state(optimizer, shards)
    state.load_state_dict(checkpoint.state["optimizer"])
    state.load_tensors(checkpoint)


class BlockOrder:
    def __init__(self, blocks: list[nn.Module], world: World) -> None:
        self.order, self.is_first_step = CallOrder(world), bool(blocks)
        for number, block in enumerate(blocks, 1):
            block.register_forward_pre_hook(partial(self._note, number), prepend=True)

    def end_forward(self) -> None:
        self._note(0)

    def sum_and_check(self, votes: list[float]) -> list[float]:
        self.order.exchange()
        return self.order.world.sum(votes)

    def _note(self, number: int, *_: Any) -> None:
        if torch.is_grad_enabled():
            self.order.checks_each_call = self.is_first_step
            self.order.note(number)


# For a DeepSpeed engine that steps its own optimizer


def inner_optimizer(engine: Any) -> torch.optim.Optimizer:
    return engine.optimizer.optimizer if engine.zero_optimization() else engine.optimizer


def step_zero(engine: Any, step: Callable[[], None], loss_scale: float, allowed: bool) -> float:
    zero = engine.optimizer
    if not allowed:
        internals.forget_gradients(engine)
        return math.inf
    zero.loss_scaler.cur_scale = loss_scale
    step()
    zero.loss_scaler.cur_scale = 1.0
    return math.inf if zero.overflow else float(zero._global_grad_norm)


def publish_weights(engine: Any) -> None:
    internals.release_parameters(engine)
    if engine.zero_optimization_stage() == 3:
        for group in range(len(engine.optimizer.fp16_groups)):
            engine.optimizer._reassign_or_swap_out_partitioned_parameters(group)
    internals.gather_updated_weights(engine)


def step_pipeline(engine: Any) -> None:
    engine._exec_optimizer_step()


def count_once(parameter: Any) -> None:
    parameter.ds_pipe_replicated = True
