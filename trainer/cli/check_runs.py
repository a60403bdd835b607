"""The runs of `--mode check`: the user's trainer on another backend, with its steps recorded."""

import copy
import itertools
import json
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.overrides import TorchFunctionMode

from ..callbacks import Callback
from ..checkpoint.fingerprints import fingerprint_dataset
from ..config import BACKEND_SETTINGS, TrainConfig
from ..data.seeding import seed_generators
from ..metrics.loggers import LOGGERS
from ..optim.optimizers import optimizer_from_flags
from ..world import launched_ranks

STEPS = 3
Trainer = Any
_ENGINES = {
    "cpu": ("cpu", "CPUEngine"),
    "ddp": ("ddp", "DDPEngine"),
    "fsdp": ("fsdp", "FSDPEngine"),
    "deepspeed": ("deepspeed.engine", "DeepSpeedEngine"),
}


def run_cases(trainer: Trainer, scratch: Path) -> None:
    LOGGERS.clear()
    config = trainer.config
    # At least two micro-batches, so that both ranks have work.
    micro_size = min(
        config.micro_batch_size or config.global_batch_size, -(-config.global_batch_size // 2)
    )

    def run(name: str, backend: str = "cpu", **changes: Any) -> None:
        (scratch / "running").write_text(name)
        _run(trainer, backend, scratch / name, {"micro_batch_size": micro_size, **changes})

    # Adam would hide a wrong scale of the gradient, and blow rounding up where it is near zero.
    plain: dict[str, Any] = {"optimizer": "sgd", "optimizer_args": {}, "learning_rate": 0.05}
    plain |= {"max_grad_norm": 1.0, "min_learning_rate": 0.0, "scheduler_args": {}}
    if launched_ranks() > 1:
        for name in json.loads((scratch / "engines.json").read_bytes()):
            if name.startswith("zero"):
                run(name, "deepspeed", zero_stage=int(name[-1]), **plain)
            else:
                run(name, name, **plain)
        return
    run("one", **plain)
    run("again", **plain)
    run("no-dropout", **plain)
    run("other-size", **plain, micro_batch_size=micro_size // 2 or config.global_batch_size)
    run("unbroken")
    run("resumed", stop_at_step=STEPS - 1)
    run("resumed")


def _run(trainer: Trainer, engine: str, folder: Path, changes: dict[str, Any]) -> None:
    config = copy.deepcopy(trainer.config)
    unrelated = ["resume_from", "monitor", "early_stopping_patience", "save_every", "keep_every"]
    unrelated += ["precision", "half_weights", "compile", "eval_at_start", "num_workers"]
    vars(config).update(
        {name: getattr(TrainConfig, name) for name in (*BACKEND_SETTINGS, *unrelated)}
    )
    vars(config).update(
        output_dir=str(folder), max_steps=STEPS, max_epochs=None, warmup=0, timeout=120
    )
    vars(config).update(
        loggers=[], profile_steps=[], log_every=1, eval_every=0, save_every_epochs=0
    )
    vars(config).update(changes)
    is_quiet = folder.name in ("no-dropout", "other-size")
    # The same twelve samples, in batches of either size.
    config.eval_batch_size, config.max_eval_batches = (
        (3, 4) if folder.name == "other-size" else (4, 3)
    )
    recorder = _Recorder(folder)

    class Checked(type(trainer)):  # type: ignore[misc]
        backend = engine

        def engine_class(self) -> Any:
            module, name = _ENGINES[engine]
            return getattr(import_module(f"..backends.{module}", __package__), name)

        def build_callbacks(self) -> list[Callback]:
            return [*super().build_callbacks(), recorder]

        def build_optimizer(self, model: Any) -> Any:
            if "optimizer" in changes:
                return optimizer_from_flags(model, self.config)
            return super().build_optimizer(model)

        def build_scheduler(self, optimizer: Any, total_steps: int | None) -> Any:
            return (
                None if "optimizer" in changes else super().build_scheduler(optimizer, total_steps)
            )

        def training_step(self, model: Any, batch: Any) -> Any:
            recorder.note_batch(self, batch)
            before = torch.get_rng_state()
            result = super().training_step(model, batch)
            recorder.facts["draws_in_step"] |= not torch.equal(before, torch.get_rng_state())
            return result

    recorder.turns_noise_off = is_quiet
    with _WithoutDropout() if is_quiet else nullcontext():
        Checked(config).fit()


class _WithoutDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("dropout", "dropout1d", "dropout2d", "dropout3d"):
            return args[0]
        return func(*args, **(kwargs or {}))


class _Recorder(Callback):
    """Keeps a spread of each tensor after each step, the metrics, and the batches' hashes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.turns_noise_off = False
        self.tensors: dict[str, torch.Tensor] = {}
        self.facts: dict[str, Any] = {"metrics": {}, "batches": [], "draws_in_step": False}
        if folder.with_suffix(".json").exists():  # the run is being resumed
            self.tensors = {
                k: v.clone() for k, v in load_file(folder.with_suffix(".safetensors")).items()
            }
            self.facts = json.loads(folder.with_suffix(".json").read_bytes())
        self._batches: list[str] = []

    def on_start(self, trainer: Trainer) -> None:
        modules = list(trainer.model.modules())
        self.facts["has_batch_norm"] = any(
            isinstance(m, nn.modules.batchnorm._BatchNorm) for m in modules
        )
        if self.turns_noise_off:
            for module in modules:
                for name, value in vars(module).items():
                    is_rate = "dropout" in name or (
                        name == "p" and "Dropout" in type(module).__name__
                    )
                    if is_rate and isinstance(value, float):
                        setattr(module, name, 0.0)
            fetcher = trainer.train_fetcher
            if not (fetcher.is_stream or hasattr(fetcher.dataset, "__getitems__")):
                fetcher.dataset = _SeededBySample(fetcher.dataset)
        if trainer.step == 0:
            self.on_step_end(trainer, True)

    def note_batch(self, trainer: Trainer, batch: Any) -> None:
        if not trainer.model_buffers.is_padding:
            self._batches.append(f"{trainer.step} {fingerprint_dataset(batch, None)['sha256']}")

    def on_step_end(self, trainer: Trainer, updated: bool) -> None:
        shards = {
            name: s for name, s in trainer.parameter_shards.items() if s.parameter.requires_grad
        }
        wholes = ((name, shard.assemble(shard.weight())) for name, shard in shards.items())
        buffers = trainer.model_buffers.named()
        for name, whole in itertools.chain(wholes, buffers.items()):
            spread = whole.reshape(-1)[:: max(1, whole.numel() // 2**16)]
            self.tensors[f"{trainer.step}/{name}"] = spread.float().clone().contiguous()
        batches = [each for share in trainer.world.all_gather(self._batches) for each in share]
        self.facts.update(names=[*shards, *buffers], steps=trainer.step)
        self.facts["batches"], self._batches = sorted(self.facts["batches"] + batches), []

    def on_log(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            if name.startswith("eval/") or name in ("train/loss", "train/grad_norm"):
                self.facts["metrics"][f"step {trainer.step}, {name}"] = value

    def on_end(self, trainer: Trainer) -> None:
        if trainer.world.is_main:
            save_file(self.tensors, self.folder.with_suffix(".safetensors"))
            self.folder.with_suffix(".json").write_text(json.dumps(self.facts))


class _SeededBySample:
    """Augmentation is seeded by micro-batch, which would make two sizes differ for no fault."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, index: int) -> Any:
        seed_generators("check", index)
        return self.dataset[index]
