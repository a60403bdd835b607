"""What a model's parameters must be like, and a check that they stay the same objects."""

import itertools

import torch
from torch import nn

from ..errors import TrainerError
from .shards import Shard, note_owners


def check_model(model: nn.Module) -> None:
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise TrainerError(
                f"{name} belongs to a lazy module, and has no shape yet. Give that module its "
                "sizes, or call the model once on a sample in build_model."
            )
    for name, parameter in model.named_parameters():
        if parameter.layout != torch.strided:
            raise TrainerError(
                f"{name} is a sparse parameter. Make its values the parameter, keep its indices "
                "in a buffer, and build the sparse tensor in the forward pass."
            )


def sharing_memory(parameters: dict[str, nn.Parameter]) -> list[tuple[str, str]]:
    """Pairs of distinct parameters whose memory overlaps."""
    spans = sorted(
        (p.data_ptr(), p.data_ptr() + p.nbytes, name)
        for name, p in parameters.items()
        if p.numel() and not p.is_meta
    )
    pairs = itertools.pairwise(spans)
    return [(first, second) for (_, end, first), (start, _, second) in pairs if start < end]


def refuse_separated(pairs: list[tuple[str, str]], shards: dict[str, Shard]) -> None:
    for names in pairs:
        pair = {name: shards[name] for name in names}
        is_kept = all(shard.master is shard.parameter for shard in pair.values())
        if not (is_kept and sharing_memory({name: s.parameter for name, s in pair.items()})):
            raise TrainerError(
                "{} and {} are two parameters that share memory, which they cannot do here. To tie "
                "them, assign the parameter itself, as in `b.weight = a.weight`, and transpose or "
                "slice it in the forward pass.".format(*names)
            )


class Structure:
    """The optimizer, the engine and the checkpoints know the parameters that the run began with."""

    def __init__(self, model: nn.Module, shards: dict[str, Shard], may_rename: bool) -> None:
        self.model, self.shards, self.may_rename = model, shards, may_rename
        self._whole = [(n, s.parameter, s.shape) for n, s in shards.items() if s.is_whole_in_model]
        self._names = {name: id(p) for name, p in model.named_parameters(remove_duplicate=False)}
        self._remember()

    def check(self) -> None:
        if self._members() != self._known:
            now = {name: id(p) for name, p in self.model.named_parameters(remove_duplicate=False)}
            changed = sorted(name for name, _ in now.items() ^ self._names.items())
            # Pruning keeps each parameter, but under another name.
            is_renaming = set(now.values()) == set(self._names.values())
            if changed and not (is_renaming and self.may_rename):
                raise _refusal(
                    changed[0], "was renamed" if is_renaming else "was replaced, added or removed"
                )
            note_owners(self.model, self.shards)
            self._remember()
        for name, parameter, shape in self._whole:
            if parameter.shape != shape:
                raise _refusal(name, "changed its shape")

    def _remember(self) -> None:
        modules = list(self.model.modules())
        self._tables = [table for m in modules for table in (m._parameters, m._modules)]
        self._known = self._members()
        # Keeping the modules alive means that no new object can get one of their ids.
        self._alive = modules

    def _members(self) -> list[int]:
        return [id(member) for table in self._tables for member in table.values()]


def _refusal(name: str, what: str) -> TrainerError:
    return TrainerError(
        f"The parameter {name} {what} during the run. Make every parameter in build_model, at its "
        "final size and frozen until it is needed; for pruning, call prune.identity there. To give "
        "one new values, copy them into it inside `with trainer.whole_weights(module):`."
    )
