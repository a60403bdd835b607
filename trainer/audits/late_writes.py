"""The audit that `on_end` leaves the weights alone, as the run's files are written by then."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..checkpoint.model_state import ModelState
from ..errors import AuditError
from ..model.checksums import changed, checksums


@contextmanager
def refusing_writes(model: ModelState) -> Iterator[None]:
    before, members = checksums(_tensors_of(model)), _members_of(model)
    yield
    now = _members_of(model)
    written = {name for name in members | now if members.get(name) is not now.get(name)}
    written = written or changed(before, checksums(_tensors_of(model)))
    if names := model.buffers.world.union({key.partition(" ")[0] for key in written}):
        raise AuditError(
            f"on_end changed {min(names)}. The checkpoint and the final files were written before "
            "that, and hold the weights without the change. Make it in the last on_step_end, or "
            "in a copy of the model."
        )


def _members_of(model: ModelState) -> dict[str, object]:
    """Moving or casting a model keeps its parameters' objects, but not its buffers'."""
    parameters = dict(model.model.named_parameters(remove_duplicate=False))
    return {**parameters, **dict.fromkeys(model.buffers.named(), True)}


def _tensors_of(model: ModelState) -> dict[str, torch.Tensor]:
    """A tensor that is only moved or cast gets another key, and so is not compared."""
    named = [(name, "buffer", buffer) for name, buffer in model.buffers.named().items()]
    for name, shard in model.shards.items():
        named.append((name, "master", shard.weight()))
        if (copy := shard.model_copy()) is not None:
            named.append((name, "copy", copy))
    return {
        f"{name} {kind} {tensor.device} {tensor.dtype}": tensor
        for name, kind, tensor in named
        if tensor.layout == torch.strided
    }
