"""Flags such as `--optimizer_args.eps 1e-6`, which set one key of a mapping and keep the others."""

import json
import typing
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import TrainerError
from ..redaction import HIDDEN
from .yaml_files import alternatives


@dataclass
class DottedFlag:
    name: str
    keys: list[str]
    value: str

    def as_whole_flag(self, hint: Any) -> str:
        """Its value is a mapping in YAML, with this one key."""
        if not any(dict in (each, typing.get_origin(each)) for each in alternatives(hint)):
            raise TrainerError(f"--{self.name} is not a mapping, so it has no key {self.keys[0]}.")
        lines = [f"{' ' * depth}{json.dumps(key)}:" for depth, key in enumerate(self.keys)]
        return f"--{self.name}=" + "\n".join(lines) + f" {self.value}"


def split_off_dotted(words: Sequence[str]) -> tuple[list[str], list[DottedFlag]]:
    others, dotted, rest = [], [], deque(words)
    while rest:
        word = rest.popleft()
        flag, equals, value = word.partition("=")
        if not (flag.startswith("--") and "." in flag):
            others.append(word)
            continue
        values = [value] if equals else []
        while rest and not rest[0].startswith("--"):
            values.append(rest.popleft())
        if not values:
            raise TrainerError(f"{flag} needs a value.")
        value = values[0] if len(values) == 1 else f"[{', '.join(values)}]"
        name, *keys = flag.removeprefix("--").split(".")
        if value != HIDDEN:  # A stored command has that in place of a secret.
            dotted.append(DottedFlag(name, keys, value))
    return others, dotted


def merged(earlier: Any, later: Any, depth: int) -> Any:
    """`later` has one key on each of `depth` levels."""
    if not depth or not isinstance(earlier, Mapping):
        return later
    ((key, value),) = later.items()
    return {**earlier, key: merged(earlier.get(key), value, depth - 1)}
