"""The module paths and names of samestep 1.0, and where each is now. All of them keep working."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

MODULES = {
    # The old path: the modules that now have its names. The first to have one counts.
    "allocator": ["backends.allocator"],
    "batching": ["data.batching", "data.loaded_batch"],
    "blocks": ["model.blocks", "_retired"],
    "buffers": ["model.buffers"],
    "check": ["cli.check"],
    "check_runs": ["cli.check_runs"],
    "checkpoint_format": ["checkpoint.format"],
    "checkpoint_search": ["checkpoint.search"],
    "checkpoints": ["_retired"],
    "cpu": ["trainers"],
    "ddp": ["trainers"],
    "deepspeed": ["trainers"],
    "deepspeed_config": ["backends.deepspeed.settings"],
    "deepspeed_internals": ["backends.deepspeed.internals", "_retired"],
    "deepspeed_pipeline": ["backends.deepspeed.pipeline"],
    "evaluation": ["data.evaluation"],
    "fingerprints": ["checkpoint.fingerprints"],
    "flags": ["cli.flags"],
    "fsdp": ["trainers"],
    "inference": ["_retired", "evaluator", "data.predictions"],
    "layout": ["model.layout"],
    "loggers": ["metrics.loggers"],
    "optimizers": ["optim.optimizers", "_retired"],
    "precision": ["model.precision"],
    "reporting": ["_retired", "metrics.reporter"],
    "run_folder": ["checkpoint.run_folder"],
    "samplers": ["data.samplers"],
    "scaffold": ["cli.scaffold"],
    "schedulers": ["optim.schedulers"],
    "seeding": ["data.seeding"],
    "shards": ["_retired", "model.shards"],
    "sources": ["data.sources"],
    "startup": ["_retired"],
    "state_json": ["checkpoint.state_json"],
    "tensor_files": ["checkpoint.tensor_files", "storage"],
    "tensor_state": ["checkpoint.tensors", "_retired"],
    "unread": ["flag_use"],
    "window": ["metrics.window"],
}
NAMES = {
    "batching.Plan": "GlobalBatch",
    "batching.cut": "split_batch",
    "batching.deal": "assign_to_rank",
    "batching.weigh": "weighted_micro_batches",
    "evaluation.Pass": "EvalBatches",
    "sources.GlobalBatch": "Samples",
    "tensor_files.sync_folder": "sync",
    "tensor_state.deal_files": "assign_files",
}
ATTRIBUTES = {
    "cuts": "micro_batches",
    "is_filler": "is_padding",
    "plans": "global_batches",
    "publish": "copy_master_to_model",
}


class ReleasedNames:
    """A base for the classes that have one of the renamed `ATTRIBUTES`."""

    __slots__ = ()

    if not TYPE_CHECKING:  # or a misspelt attribute would pass the type check

        def __getattr__(self, name: str) -> Any:
            return object.__getattribute__(self, ATTRIBUTES.get(name, name))


def install() -> None:
    sys.meta_path.append(_OldPaths())


def released_module(name: str) -> ModuleType:
    if name not in MODULES:
        raise AttributeError(f"module {__package__!r} has no attribute {name!r}")
    return import_module(f".{name}", __package__)


class _OldPaths(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, name = fullname.rpartition(".")
        return ModuleSpec(fullname, self) if package == __package__ and name in MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        old_path = module.__name__.rpartition(".")[2]
        for path in reversed(MODULES[old_path]):
            names = vars(import_module(f".{path}", __package__))
            vars(module).update({k: v for k, v in names.items() if not k.startswith("__")})
        for old, new in NAMES.items():
            if old.startswith(f"{old_path}."):
                setattr(module, old.partition(".")[2], getattr(module, new))
