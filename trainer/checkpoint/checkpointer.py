"""How the things that it is handed get into a checkpoint and out, and which checkpoints stay."""

import concurrent.futures
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

import torch

from .. import state_json
from ..config import TrainConfig
from ..distributed.world import World
from ..errors import TrainerError
from ..progress import Progress
from .directory import CheckpointDirectory
from .format import Checkpoint, folder_name
from .manifest import Files
from .model_state import ModelState
from .tensor_files import Layout, TensorFile
from .tensors import Collection, HostCopies, TensorState, assign_files, own_tensors, write_behind
from .weights_hash import digest_of, with_weights_hash


class Stateful(Protocol):
    """Its state goes into state.json. A `TensorState` also has files."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


class Checkpointer:
    def __init__(self, directory: CheckpointDirectory, config: TrainConfig, world: World) -> None:
        self._directory, self.root = directory, directory.root
        self.config, self.world = config, world
        self.saved_at = time.monotonic()
        self.has_failed = False
        """Whether a background save has failed. The next `save` or `wait` raises its error."""
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._host_copies = HostCopies()
        # Only the main thread may make a group, so the writer's is made here.
        self.world.group_without_timeout("save")

    def track(
        self,
        progress: Progress,
        parts: dict[str, Stateful],
        facts: Callable[[], dict[str, Any]],
        model: ModelState,
        around_save: Callable[[], AbstractContextManager],
        on_saved: Callable[[], None],
    ) -> None:
        """Each part is stored under its name, and restored in this order.

        `facts` are stored beside them, and read from a `Checkpoint` by whoever needs them.
        Inside `around_save`, every weight must be in its shard.
        Rank 0 calls `on_saved` after each save.
        """
        self.progress, self.parts = progress, {"progress": progress, **parts}
        self._facts, self._model, self._around_save = facts, model, around_save
        self._on_saved = on_saved

    def restore(self, checkpoint: Checkpoint) -> None:
        for name, part in self.parts.items():
            if name in checkpoint.state:  # A flag such as --deterministic may have added a part.
                part.load_state_dict(checkpoint.state[name])
            if isinstance(part, TensorState):
                part.load_tensors(checkpoint)

    def save(self, wait: bool) -> None:
        config, progress = self.config, self.progress
        self.wait()
        is_permanent = config.keep_every and progress.step % config.keep_every == 0
        if is_permanent and progress.step not in progress.permanent_steps:
            progress.permanent_steps.append(progress.step)
        with self._around_save():
            states = {name: part.state_dict() for name, part in self.parts.items()}
            state = state_json.dumps(self._facts() | states)
            collections: dict[str, Collection] = {}
            for part in self.parts.values():
                if isinstance(part, TensorState):
                    collections |= part.tensors()
            files = assign_files(collections, self.world.size)[self.world.rank]
            tensors = own_tensors(collections, files, self.world)
            spared = {progress.best_step, *progress.permanent_steps}
            write = partial(
                self._write, progress.step, state, files, spared, self._model.trained_names
            )
            if config.background_save and not wait:
                self._writing = self._writer.submit(write, self._host_copies.take(tensors))
                self._writing.add_done_callback(self._note_failure)
            else:
                write(tensors)
        self.saved_at = time.monotonic()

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

    def _note_failure(self, writing: Future[None]) -> None:
        self.has_failed = writing.exception() is not None

    def _write(
        self,
        step: int,
        state: str,
        layouts: dict[str, Layout],
        spared: set[int | None],
        trained_names: set[str],
        tensors: Iterable[tuple[str, torch.Tensor]],
    ) -> None:
        directory = self._directory
        names = {label: f"{label}-{self.world.rank:05d}.safetensors" for label in layouts}
        digests: dict[str, bytes] = {}

        def write_own_files(earlier: Files) -> tuple[Files, dict[str, bytes]]:
            folder = directory.staging(step)
            files = {label: TensorFile(folder / names[label], layouts[label]) for label in names}
            weight_names, not_finite = iter(layouts.get("model", ())), []

            def write(label: str, tensor: torch.Tensor) -> None:
                files[label].add(tensor)
                name = next(weight_names) if label == "model" else None
                if name in trained_names and not tensor.sum().isfinite():
                    not_finite.append(name)
                if name and self.config.deterministic:
                    digests[name] = digest_of(tensor)

            write_behind(tensors, write)
            written = {names[label]: file.finish() for label, file in files.items()}
            if not_finite:
                raise TrainerError(
                    f"the weight {not_finite[0]} is not finite; lower --learning_rate"
                )
            return directory.send(step, written, earlier), digests

        def finish(written: list[tuple[Files, dict[str, bytes]]], earlier: Files) -> None:
            files: Files = {}
            for ranks_files, ranks_digests in written:
                files |= ranks_files
                digests.update(ranks_digests)
            text = with_weights_hash(state, digests) if self.config.deterministic else state
            directory.commit(step, text, files, earlier)
            for old in directory.steps()[: -self.config.keep_last or 0]:
                if old not in spared:
                    directory.remove(old)
            self._on_saved()

        try:
            earlier = self.world.on_main(partial(directory.begin, step), "save")
            written = self.world.on_every_rank(partial(write_own_files, earlier), "save")
            self.world.on_main(partial(finish, written, earlier), "save")
        except (OSError, TrainerError) as error:
            directory.abandon(step)
            raise TrainerError(
                f"Could not save {self.root / folder_name(step)}: {str(error).rstrip('.')}. The "
                "earlier checkpoints are whole. Mend that, then run the same command to continue. "
                "The run can also be moved to another --output_dir."
            ) from None
