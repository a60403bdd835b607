"""The model's part of a checkpoint: weights and buffers by their names, and what is frozen."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import safetensors
import torch
from torch import nn
from torch.torch_version import TorchVersion

from ..distributed.world import World
from ..errors import TrainerError
from ..messages import warn
from ..model.buffers import Buffers
from ..model.checksums import checksum, has_values
from ..model.modes import modes_of, set_modes
from ..model.shards import Shard
from ..model.structure import sharing_memory
from .fingerprints import fingerprint_tensors
from .format import Checkpoint
from .tensor_files import TYPE_NAMES
from .tensors import Collection, TensorState, entry_of, whole_entry
from .weights_file import WeightsFile

_MOST_SPARSE_ELEMENTS = 2**28


class ModelNames:
    """Taken from the plain model, before an engine has changed it."""

    def __init__(self, model: nn.Module, base_names: Iterable[str], world: World) -> None:
        state = model.state_dict()
        if extra := [name for name in state if name.endswith("_extra_state")]:
            raise TrainerError(f"Checkpoints cannot hold {extra[0]}. Use a buffer or task_state.")
        self.shapes = {k: tuple(v.shape) for k, v in state.items() if torch.is_tensor(v)}
        for name in self.shapes:
            _check_storable(name, state[name])
        base = [model.get_parameter(name) for name in base_names]
        self.base_fingerprint = world.on_main(lambda: fingerprint_tensors(base)) if base else None
        first_names, left_out = {p: name for name, p in model.named_parameters()}, set(base)
        self.aliases = {
            alias: first_names[parameter]
            for alias, parameter in model.named_parameters(remove_duplicate=False)
            if parameter not in left_out
        }
        """Every saved name of a parameter, with the first name of that same parameter."""
        self.buffers = set(self.shapes) & set(dict(model.named_buffers()))

    def check_fits(self, weights: Checkpoint | WeightsFile) -> None:
        if weights.base_fingerprint not in (None, self.base_fingerprint):
            raise TrainerError(
                f"{weights.path} holds changes to another base model than the one that was just "
                "loaded. Use the base that the run's config.yaml names, in the same revision."
            )
        free = set(weights.changed_buffers)
        saved = {k: shape for k, shape in weights.shapes("model").items() if k not in free}
        needed = (set(self.aliases.values()) | self.buffers) - free
        found = {self.aliases.get(name, name) for name in saved}
        differences = [
            *(f"{name} is not in the checkpoint" for name in sorted(needed - found)),
            *(f"the model has no {name}" for name in saved if name not in self.shapes),
            *(
                f"{name} had shape {list(shape)} and now has {list(self.shapes[name])}"
                for name, shape in saved.items()
                if self.shapes.get(name, shape) != shape
            ),
        ]
        if differences:
            raise TrainerError(
                f"The model's shape does not fit {weights.path}: {'; '.join(differences[:4])}. "
                "Use the settings in the run's config.yaml, or start afresh with another "
                "--output_dir or --overwrite."
            )


class ModelState(TensorState):
    def __init__(
        self, model: nn.Module, names: ModelNames, shards: dict[str, Shard], buffers: Buffers
    ) -> None:
        self.model, self.names, self.shards, self.buffers = model, names, shards, buffers
        self._built_trainable = {name: shard.was_trainable for name, shard in shards.items()}
        self._built_modes = modes_of(model)
        self._set_at_start: list[str] = []
        """The parameters that `on_start` has frozen or unfrozen, in this launch or an earlier."""

    @contextmanager
    def starting(self) -> Iterator[None]:
        """What `on_start` did as the run began must not undo, on a resume, what came later."""
        before = {name: shard.parameter.requires_grad for name, shard in self.shards.items()}
        yield
        for name, shard in self.shards.items():
            if name in self._set_at_start:
                shard.parameter.requires_grad_(before[name])
            elif shard.parameter.requires_grad != before[name]:
                self._set_at_start.append(name)

    @property
    def trained_names(self) -> set[str]:
        return {name for name, shard in self.shards.items() if shard.was_trainable}

    def current_names(self) -> dict[str, str]:
        """Each name that a saved parameter has now, with the one that checkpoints know it by."""
        first = {id(self.shards[name].parameter): name for name in self.names.aliases.values()}
        named = self.model.named_parameters(remove_duplicate=False)
        return {alias: first[id(parameter)] for alias, parameter in named if id(parameter) in first}

    def tensors(self) -> dict[str, Collection]:
        saved = dict.fromkeys(self.names.aliases.values())
        if lost := sorted(self.trained_names - saved.keys()):
            raise TrainerError(
                f"{lost[0]} has been unfrozen, but base_parameters leaves it out of checkpoints. "
                "Name there only what stays frozen."
            )
        weights = {name: entry_of(self.shards[name], self.shards[name].weight()) for name in saved}
        buffers = self.buffers.named()
        for name, buffer in buffers.items():
            _check_storable(name, buffer)
        return {"model": weights | {name: whole_entry(b) for name, b in buffers.items()}}

    def load_weights(self, weights: Checkpoint | WeightsFile, collection: str = "model") -> None:
        renamed = weights.state["model"]["renamed"] if isinstance(weights, Checkpoint) else []
        if renamed:
            raise TrainerError(
                f"{weights.path} was saved while {renamed[0]} went by another name, as under "
                "pruning, and build_model does not rebuild that. Use a checkpoint from before or "
                "after. In a new run, call prune.identity in build_model."
            )
        saved, aliases = weights.shapes(collection), self.names.aliases
        buffers = {*self.buffers.named(), *weights.changed_buffers}
        wanted = [name for name in saved if name in buffers or name in aliases]
        ties = _TieCheck(weights, [name for name in wanted if name not in buffers], aliases)
        for name, tensor in weights.read_all(collection, wanted):
            if name in buffers:
                self.buffers.set(name, tensor)
            else:
                ties.check(name, tensor)
                self.shards[aliases[name]].write(tensor)
        if collection == "model":
            for name in set(weights.changed_buffers) - set(saved):
                self.buffers.set(name, None)

    def load_average(self, weights: Checkpoint | WeightsFile) -> None:
        """For --use_ema, after `load_weights`. A single file holds only one of the two."""
        if isinstance(weights, Checkpoint):
            if not weights.shapes("ema"):
                raise TrainerError(f"--use_ema: {weights.path} was trained without --ema_decay.")
            self.load_weights(weights, "ema")
        elif weights.stored_settings.get("use_ema") is False:
            raise TrainerError(
                f"--use_ema: {weights.path} holds the plain weights. Give the run's folder."
            )

    def state_dict(self) -> dict[str, Any]:
        """Only what the run has changed, so that an edit of `build_model` still takes effect."""
        built = self._built_trainable
        return {
            "set_at_start": self._set_at_start,
            "unfrozen": [name for name in built if self.shards[name].was_trainable > built[name]],
            "frozen": [
                name
                for name, shard in self.shards.items()
                if shard.was_trainable and not shard.parameter.requires_grad
            ],
            "modes": dict(sorted(modes_of(self.model).items() - self._built_modes.items())),
            "renamed": sorted(self.names.aliases.keys() - self.current_names().keys()),
            "changed_buffers": self.buffers.changed_since_start(),
            "sharing_memory": self._sharing_memory(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._set_at_start = list(state["set_at_start"])
        if state["sharing_memory"] is not None:
            self._follow_sharing(state["sharing_memory"])
        for name in state["unfrozen"]:
            self.shards[name].parameter.requires_grad_(True)
            self.shards[name].follow_model()
        for name in state["frozen"]:
            self.shards[name].parameter.requires_grad_(False)
        set_modes(self.model, self._built_modes | state["modes"])

    def _sharing_memory(self) -> list[list[str]]:
        plain = {name: s.parameter for name, s in self.shards.items() if type(s) is Shard}
        return sorted(map(sorted, sharing_memory(plain)))

    def _follow_sharing(self, saved: list[list[str]]) -> None:
        """Giving a parameter other `.data` parts it from those that it shared memory with."""
        built = self._sharing_memory()
        for name in (name for pair in built if pair not in saved for name in pair):
            self.shards[name].parameter.data = self.shards[name].parameter.data.clone()
        for first, second in (pair for pair in saved if pair not in built):
            warn(
                f"{first} and {second} shared memory when they were saved, and now each "
                "has its own. To tie them, assign the parameter itself in build_model."
            )


class _TieCheck:
    """Weights that were trained apart must not be loaded into one tied parameter."""

    def __init__(
        self, weights: Checkpoint | WeightsFile, names: list[str], aliases: dict[str, str]
    ) -> None:
        self._path, self._aliases = weights.path, aliases
        self._times_stored = Counter(aliases[name] for name in names)
        self._first: dict[str, tuple[str, torch.Tensor]] = {}

    def check(self, name: str, tensor: torch.Tensor) -> None:
        parameter = self._aliases[name]
        if self._times_stored[parameter] == 1 or not has_values(tensor):
            return
        own = checksum(tensor)
        other_name, other = self._first.setdefault(parameter, (name, own))
        if not torch.equal(own, other):
            raise TrainerError(
                f"In {self._path}, {other_name} and {name} differ, but the model ties them into "
                "one parameter. Build the model without that tie, as it was trained."
            )


def _check_storable(name: str, tensor: torch.Tensor) -> None:
    if tensor.dtype not in TYPE_NAMES:
        kinds = ", ".join(str(dtype).removeprefix("torch.") for dtype in TYPE_NAMES)
        raise TrainerError(f"Checkpoints cannot hold {name}, of {tensor.dtype}. They take {kinds}.")
    if tensor.is_complex() and TorchVersion(safetensors.__version__) < "0.7":
        raise TrainerError(f"{name} is complex. To save it: pip install 'safetensors>=0.7'")
    if tensor.layout != torch.strided and tensor.numel() > _MOST_SPARSE_ELEMENTS:
        raise TrainerError(
            f"Checkpoints would hold the sparse {name} as a dense tensor, and it is too large. "
            "Register it with persistent=False, or keep its indices and values as two buffers."
        )
