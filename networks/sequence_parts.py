"""What a network needs in order to run on one rank's part of each sequence."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


class Split(Protocol):
    """The trainer's `SequenceSplit`, which describes these methods."""

    def own_part(self, whole: Tensor, dim: int = 1) -> Tensor: ...

    def join(self, part: Tensor, length: int, dim: int = 1) -> Tensor: ...

    def attend(
        self, attention: Attention, query: Tensor, key: Tensor, value: Tensor, length: int
    ) -> Tensor: ...


@dataclass(frozen=True)
class Parts:
    """One call's sequences. Each block takes it as an argument, so a recomputed one has it too."""

    split: Split
    length: int
    """Of the whole sequences."""

    def attend(self, attention: Attention, *query_key_value: Tensor) -> Tensor:
        query, key, value = query_key_value
        return self.split.attend(attention, query, key, value, self.length)
