"""The reward functions that --reward names: those built in, and those in a user's file."""

import inspect
import math
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from trainer import TrainerError
from utils.data.cache import file_digest
from utils.data.questions import Question

from .finetune import answers_match


@dataclass
class Reward:
    name: str
    weight: float
    function: Callable[[Question, str], Any]
    digest: str = ""
    """Of its file."""

    def __call__(self, question: Question, response: str) -> float:
        sample = f"{question.place}, with the response {response[:200]!r}"
        try:
            value = self.function(question, response)
        except Exception as error:  # A user's code may raise anything.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise TrainerError(
                f"The reward {self.name} failed on {sample}. {type(error).__name__}: {error} "
                f"(raised in {frame.filename}, line {frame.lineno})"
            ) from error
        is_one_number = hasattr(value, "__float__") and not getattr(value, "ndim", 0)
        if not is_one_number or not math.isfinite(value):
            raise TrainerError(
                f"The reward {self.name} returned {value!r:.80} for {sample}. It must return a "
                "finite number."
            )
        return float(value)


def load_rewards(names: list[str], weights: list[float], response_format: str) -> list[Reward]:
    built_in: dict[str, Callable[[Question, str], Any]] = {
        "exact_match": _exact_match,
        "format": partial(_has_format, response_format),
    }
    files: dict[str, ModuleType] = {}
    rewards = []
    for given, weight in zip(names, weights or [1.0] * len(names), strict=True):
        file, _, name = given.rpartition(":")
        if given in built_in:
            rewards.append(Reward(given, weight, built_in[given]))
            continue
        if not file:
            raise TrainerError(
                f"--reward takes exact_match, format or FILE.py:FUNCTION, not {given}."
            )
        if not Path(file).is_file():
            raise TrainerError(f"--reward {given}: there is no {file} (from {Path.cwd()}).")
        if file not in files:
            files[file] = _import(Path(file))
        if not callable(function := getattr(files[file], name, None)):
            raise TrainerError(f"--reward {given}: {file} has no function {name}.")
        _check_signature(function, given)
        scorer = partial(_call_with_columns, function)
        rewards.append(Reward(name, weight, scorer, file_digest(Path(file))))
    if len({reward.name for reward in rewards}) < len(rewards):
        raise TrainerError("Two of the functions in --reward have the same name. Rename one.")
    return rewards


def _import(file: Path) -> ModuleType:
    """It can import the modules beside it, and can hand its functions to a pool of processes."""
    if (folder := str(file.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    name = f"_rewards_in_{file.stem}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file.resolve())
    exec(compile(file.read_bytes(), module.__file__, "exec"), vars(module))
    return module


def _check_signature(function: Callable[..., Any], given: str) -> None:
    signature = inspect.signature(function)
    first = next(iter(signature.parameters), "")
    kinds = (parameter.kind for parameter in signature.parameters.values())
    takes_two = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds) >= 2
    if not takes_two or first in ("response", "completion", "completions", "prompts"):
        raise TrainerError(
            f"--reward {given} takes {signature}. A reward is called for each response, as "
            "function(prompt, response, **columns)."
        )


def _call_with_columns(function: Callable[..., Any], question: Question, response: str) -> Any:
    columns = dict(question.columns)
    if "response" in columns:
        columns["reference_response"] = columns.pop("response")
    parameters = list(inspect.signature(function).parameters.values())
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    names = [parameter.name for parameter in parameters]
    wanted = {name for name in columns if takes_all or name in names} - set(names[:2])
    return function(question.prompt, response, **{name: columns[name] for name in wanted})


def _exact_match(question: Question, response: str) -> bool:
    return answers_match(response, question.answer)


def _has_format(pattern: str, question: Question, response: str) -> bool:
    return re.fullmatch(pattern, response.strip(), re.DOTALL) is not None
