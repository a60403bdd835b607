"""torch.compile, with its options checked."""

from collections.abc import Callable
from typing import Any

import torch

from ..config import TrainConfig
from ..errors import TrainerError
from ..torch_internals import compile_modes


def compiled(
    function: Callable[..., Any], config: TrainConfig, dynamic: bool | None = None
) -> Callable[..., Any]:
    """`function` under `--compile` and its options, or else unchanged. For a loss of your own.

    With `dynamic`, one graph serves all shapes from the start.
    """
    if not config.compile:
        return function
    return compile_function(function, config.compile_backend, config.compile_mode, dynamic)


def compile_function(
    function: Callable[..., Any], backend: str, mode: str | None, dynamic: bool | None
) -> Callable[..., Any]:
    if backend not in torch.compiler.list_backends(exclude_tags=()):
        raise TrainerError(f"torch.compile has no --compile_backend {backend}. Try inductor.")
    if mode and backend != "inductor":
        raise TrainerError(f"--compile_mode is inductor's, and has no effect on {backend}.")
    if mode and mode not in compile_modes():
        modes = ", ".join(compile_modes())
        raise TrainerError(f"There is no --compile_mode {mode}. There are: {modes}.")
    return torch.compile(function, backend=backend, mode=mode, dynamic=dynamic)
