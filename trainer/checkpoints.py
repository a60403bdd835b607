"""A run's checkpoints: when to save, what goes in, which to keep, and putting it all back."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import shutil
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from . import state_json
from .checkpoint_format import Checkpoint, WeightsFile, folder_name, list_steps, remove, seal
from .config import stored_settings
from .errors import TrainerError
from .fingerprints import fingerprint_tensors, refuse
from .progress import Progress
from .tensor_files import Layout, TensorFile
from .tensor_state import (
    Collection,
    HostCopies,
    deal_files,
    entry_of,
    layout_of,
    own_tensors,
    read_optimizer,
    whole_entry,
    write_optimizer,
)

if TYPE_CHECKING:
    from .base import Trainer
    from .batching import Plan


class Checkpoints:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.config, self.world = trainer, trainer.config, trainer.world
        self.root = trainer.output_dir / "checkpoints"
        self.dataset_fingerprint: dict[str, Any] = {}
        self.base_fingerprint: str | None = None
        self.aliases: dict[str, str] = {}
        """Every saved name of a parameter, with the first name of that same parameter."""
        self._saved_at = time.monotonic()
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._host_copies = HostCopies()
        self.world.patient_group("save")  # made here, as only the main thread may make a group

    # Saving

    def is_due(self, plan: Plan) -> bool:
        config, progress = self.config, self.trainer.progress
        epochs = config.save_every_epochs
        if epochs is None:
            epochs = int(config.save_every is None)
        return (
            any(
                every and plan.step % every == 0 for every in (config.save_every, config.keep_every)
            )
            or (plan.ends_epoch and epochs > 0 and progress.epoch % epochs == 0)
            or progress.best_step == plan.step
        )

    def is_overdue(self) -> bool:
        """Rank 0's clock decides. A failed write also calls for a save, which then reports it."""
        if self._writing and self._writing.done() and self._writing.exception():
            return True
        seconds = self.config.save_every_minutes * 60
        return self.world.is_main and 0 < seconds < time.monotonic() - self._saved_at

    def save(self, wait: bool) -> None:
        trainer, config, progress = self.trainer, self.config, self.trainer.progress
        self.wait()
        if config.keep_every and progress.step % config.keep_every == 0:
            progress.permanent_steps.append(progress.step)
        collections, scalars = read_optimizer(
            trainer.optimizer, trainer.parameter_shards, self.world
        )
        collections = {"model": self._weights(), **collections}
        for callback in trainer.callbacks:
            for label, pieces in callback.weight_copies().items():
                shards = trainer.parameter_shards
                collections[label] = {name: entry_of(shards[name], pieces[name]) for name in pieces}
        state = state_json.dumps(self._state(scalars))
        files = deal_files(collections, self.world.size)[self.world.rank]
        tensors: Iterable[tuple[str, torch.Tensor]] = own_tensors(collections, files)
        write = partial(
            self._write,
            progress.step,
            state,
            files,
            {progress.best_step, *progress.permanent_steps},
        )
        if config.background_save and not wait:
            self._writing = self._writer.submit(write, self._host_copies.take(tensors))
        else:
            write(tensors)
        self._saved_at = time.monotonic()

    def wait(self) -> None:
        """Let a background save finish, and raise its failure, which is the same on every rank."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        """After a crash, still let a save that is under way finish."""
        if self._writing:
            concurrent.futures.wait([self._writing], timeout=60)
        self._writer.shutdown(wait=False)
        self._host_copies.release()

    def _weights(self) -> Collection:
        shards = self.trainer.parameter_shards
        weights = {
            name: entry_of(shards[name], shards[name].weight()) for name in self.aliases.values()
        }
        buffers = self.trainer.model_buffers.named()
        return weights | {name: whole_entry(buffer) for name, buffer in buffers.items()}

    def _state(self, optimizer_scalars: dict[str, Any]) -> dict[str, Any]:
        trainer = self.trainer
        return {
            "settings": stored_settings(self.config),
            "dataset": self.dataset_fingerprint,
            "progress": dataclasses.asdict(trainer.progress),
            "optimizer": {"class": type(trainer.optimizer).__name__, "scalars": optimizer_scalars},
            "schedule": trainer.lr_schedule.state_dict(),
            "loss_scale": trainer.loss_scaler.state_dict(),
            "window": trainer.metric_window.state_dict(),
            "callbacks": {
                key: callback.state_dict() for key, callback in self._callbacks().items()
            },
            "task": trainer.task_state(),
            "tied": {alias: name for alias, name in self.aliases.items() if alias != name},
            "base_fingerprint": self.base_fingerprint,
            "run_id": trainer.run_folder.info["id"],
        }

    def _write(
        self,
        step: int,
        state: str,
        layouts: dict[str, Layout],
        spared: set[int | None],
        tensors: Iterable[tuple[str, torch.Tensor]],
    ) -> None:
        destination = self.root / folder_name(step)
        unfinished = self.root / f".partial-{destination.name}"
        names = {label: f"{label}-{self.world.rank:05d}.safetensors" for label in layouts}

        def write_own_files() -> dict[str, Any]:
            files = {
                label: TensorFile(unfinished / names[label], layouts[label]) for label in names
            }
            weight_names, not_finite = iter(layouts.get("model", ())), []
            for label, tensor in tensors:
                files[label].add(tensor)
                name = next(weight_names) if label == "model" else None
                if name in self._trained_names and not tensor.sum().isfinite():
                    not_finite.append(name)
            written = {names[label]: file.finish() for label, file in files.items()}
            if not_finite:
                raise TrainerError(
                    f"the weight {not_finite[0]} is not finite; lower --learning_rate"
                )
            return written

        def finish(written: list[dict[str, Any]]) -> None:
            seal(
                unfinished, destination, state, {k: v for part in written for k, v in part.items()}
            )
            for old in list_steps(self.root)[: -self.config.keep_last or 0]:
                if old not in spared:
                    remove(self.root / folder_name(old))

        try:
            self.world.on_main(partial(unfinished.mkdir, parents=True, exist_ok=True), "save")
            written = self.world.on_every_rank(write_own_files, "save")
            self.world.on_main(partial(finish, written), "save")
        except (OSError, TrainerError) as error:
            shutil.rmtree(unfinished, ignore_errors=True)
            raise TrainerError(
                f"Could not save {destination}: {error}. The earlier checkpoints are whole. Mend "
                "that, then run the same command to continue."
            ) from None

    def write_final_weights(self) -> None:
        """model.safetensors and the task's export. Does nothing if they are already there."""
        trainer, folder = self.trainer, self.trainer.run_folder
        marker = {"step": trainer.progress.step, "settings": stored_settings(self.config)}
        path = folder.path / "model.safetensors"
        if self.world.on_main(lambda: folder.info.get("finished") == marker and path.exists()):
            return
        if trainer.progress.skipped_steps == trainer.progress.step:
            raise TrainerError("Every step was skipped, so the weights are untrained.")
        weights = self._weights()
        copies = {k: v for each in trainer.callbacks for k, v in each.weight_copies().items()}
        for name, piece in copies["ema"].items() if self.config.use_ema else ():
            weights[name] = entry_of(trainer.parameter_shards[name], piece)
        # Under each of its names, so that `load_state_dict` takes the file as it is.
        weights |= {alias: weights[name] for alias, name in self.aliases.items()}
        layout, unfinished = layout_of(weights), path.with_suffix(".partial")
        stored = {"task": trainer.task_state(), "base_fingerprint": self.base_fingerprint}
        metadata = {"samestep": state_json.dumps(stored)}
        file = TensorFile(unfinished, layout, metadata) if self.world.is_main else None
        for name in layout:
            tensor = weights[name].assemble()
            if file:
                file.add(tensor)

        def finish() -> None:
            assert file
            file.finish()
            unfinished.replace(path)
            folder.write_export(partial(trainer.export, path))
            folder.update_info(finished=marker)

        self.world.on_main(finish)

    # Loading

    def describe_model(self, weights: Checkpoint | WeightsFile | None) -> None:
        """Note the plain model's names, and refuse weights that do not fit it."""
        model = self.trainer.model
        if extra := [name for name in model.state_dict() if name.endswith("_extra_state")]:
            raise TrainerError(f"Checkpoints cannot hold {extra[0]}. Use a buffer or task_state.")
        base = {name: model.get_parameter(name) for name in self.trainer.base_parameters(model)}
        if base:
            self.base_fingerprint = self.world.on_main(lambda: fingerprint_tensors(base.values()))
        left_out = set(base.values())
        first_names = {parameter: name for name, parameter in model.named_parameters()}
        self._trained_names = {name for p, name in first_names.items() if p.requires_grad}
        self.aliases = {
            alias: first_names[parameter]
            for alias, parameter in model.named_parameters(remove_duplicate=False)
            if parameter not in left_out
        }
        if weights is None:
            return
        if weights.base_fingerprint not in (None, self.base_fingerprint):
            raise TrainerError(
                f"{weights.path} holds changes to another base model than the one that was just "
                "loaded. Use the base that the run's config.yaml names, in the same revision."
            )
        saved = weights.shapes("model")
        every = {k: tuple(v.shape) for k, v in model.state_dict().items() if torch.is_tensor(v)}
        needed = set(self.aliases.values()) | (set(every) & set(dict(model.named_buffers())))
        found = {self.aliases.get(name, name) for name in saved}
        differences = [
            *(f"{name} is not in the checkpoint" for name in sorted(needed - found)),
            *(f"the model has no {name}" for name in saved if name not in every),
            *(
                f"{name} had shape {list(shape)} and now has {list(every[name])}"
                for name, shape in saved.items()
                if every.get(name, shape) != shape
            ),
        ]
        if differences:
            raise TrainerError(
                f"The model's shape does not fit {weights.path}: {'; '.join(differences[:4])}. "
                "Use the settings in the run's config.yaml, or start afresh with another "
                "--output_dir or --overwrite."
            )

    def load_weights(self, weights: Checkpoint | WeightsFile, collection: str) -> None:
        trainer, buffers = self.trainer, self.trainer.model_buffers.named()
        for name in weights.shapes(collection):
            whole = weights.read(collection, name)
            if name in buffers:
                buffers[name].copy_(whole)
            elif name in self.aliases:
                shard = trainer.parameter_shards[self.aliases[name]]
                shard.weight().copy_(shard.select(whole))
        trainer._publish_weights()

    def restore(self, checkpoint: Checkpoint) -> None:
        """Everything but the weights and the task's state, which are needed earlier."""
        trainer, state, config = self.trainer, checkpoint.state, self.config
        before, now = state["optimizer"]["class"], type(trainer.optimizer).__name__
        if before != now:
            raise refuse(checkpoint, f"the optimizer was {before} and is now {now}")
        write_optimizer(trainer.optimizer, trainer.parameter_shards, checkpoint)
        progress = trainer.progress = Progress(**state["progress"])
        trainer.step, trainer.epoch = progress.step, progress.epoch
        monitor = ("monitor", "monitor_mode")
        if any(checkpoint.settings[name] != getattr(config, name) for name in monitor) or (
            progress.best_step and not (self.root / folder_name(progress.best_step)).is_dir()
        ):
            progress.permanent_steps += [progress.best_step] if progress.best_step else []
            progress.best_step = progress.best_value = None
        trainer.lr_schedule.load_state_dict(state["schedule"])
        trainer.loss_scaler.load_state_dict(state["loss_scale"])
        trainer.metric_window.load_state_dict(state["window"])
        for key, callback in self._callbacks().items():
            if key in state["callbacks"]:
                callback.load_state_dict(state["callbacks"][key])
            for label, pieces in callback.weight_copies().items():
                for name in checkpoint.shapes(label):
                    shard = trainer.parameter_shards[name]
                    piece = shard.select(checkpoint.read(label, name))
                    pieces[name] = torch.empty_like(shard.weight()).copy_(piece)

    def _callbacks(self) -> dict[str, Any]:
        """Keyed by class and count, so that adding a callback does not shift the others' state."""
        seen: Counter[str] = Counter()
        keyed = {}
        for callback in self.trainer.callbacks:
            name = type(callback).__name__
            seen[name] += 1
            keyed[name if seen[name] == 1 else f"{name}.{seen[name]}"] = callback
        return keyed
