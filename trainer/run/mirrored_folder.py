"""A run's folder in a store. `path` is its local mirror, and a lease takes the lock's place."""

from contextlib import ExitStack

from ..checkpoint.store_reading import replaced_files, steps_in
from ..checkpoint.store_writing import StoreDirectory
from ..config import TrainConfig, fill_in
from ..distributed.world import World
from ..errors import Interrupted, TrainerError
from ..messages import warn
from ..store.atomic import delete
from ..store.client import bucket_of
from ..store.downloads import is_visible
from ..store.lease import Fence, Lease
from ..store.mirror import Mirror
from ..store.path import StorePath, locate
from ..store.session import DEFAULT_TIMEOUT, current_or_new_session, current_session
from .folder import BASELINE_MARK, RunFolder
from .overwrite import holds_a_run, own_files

_LARGE = ("model.safetensors", "export", "wandb")
"""Only the training's rank 0 has a use for these."""


def folder_for(config: TrainConfig, world: World, previous: RunFolder | None) -> RunFolder:
    """The folder that `output_dir` names. `previous` is that of the same trainer's last call."""
    job = previous.hand_over() if isinstance(previous, MirroredFolder) else ""
    place = locate(config.output_dir or "")
    if isinstance(place, StorePath):
        fill_in(config, output_dir=place.url)
        return MirroredFolder(place, world, job)
    if config.output_dir:
        fill_in(config, output_dir=str(place))
    return RunFolder.for_results(config, world)


class MirroredFolder(RunFolder):
    location: StorePath
    checkpoints: StoreDirectory
    _lease: Lease

    def __init__(self, location: StorePath, world: World, job: str) -> None:
        if location.url.startswith(("http:", "https:")):
            raise TrainerError(
                "--output_dir takes a store's URL, such as s3://bucket/run, not http."
            )
        self._world = world
        session = current_session()
        self._store_timeout = session.timeout if session else DEFAULT_TIMEOUT
        self._fence = Fence()
        # The mirror and the checkpoints make all their paths from this one, so the fence sees
        # each of their writes.
        self._mirror = Mirror(location.guarded_by(self._fence.check), world, _is_mirrored, job)
        super().__init__(self._mirror.path)
        self.location = location
        self.checkpoints = StoreDirectory(self._mirror, lambda: self._lease.confirm())
        self._has_uploaded = False

    def lock(self, config: TrainConfig, world: World, cleanup: ExitStack) -> None:
        super().lock(config, world, cleanup)
        self.checkpoints.old_run = world.on_main(lambda: self.checkpoints.old_run)
        lease = world.on_main(lambda: self._lease.own)
        cleanup.enter_context(self._fence.requiring(lease))
        cleanup.push(self._upload_unless_failed)

    def download(self) -> None:
        self._world.on_main(lambda: self._pull(_LARGE))
        self.share()

    def share(self) -> None:
        self._mirror.share(left_out=_LARGE)

    def upload(self) -> None:
        # A program may also call this after the run, whose timeout then still applies.
        with current_or_new_session(self._store_timeout) as session:
            session.answered.add(bucket_of(self.location.url))
            self._world.on_every_rank(lambda: self._mirror.push(last="run.json"))
        if not self._has_uploaded:
            self._mirror.scratch.before_deleting.callback(_warn_of_unsent_files, self._mirror)
        self._has_uploaded = True

    def hand_over(self) -> str:
        """Send what the program has written since the last call. Returns the mirror's job."""
        if self._has_uploaded:  # After a failure, the store stays as the last save left it.
            self.upload()
            self._mirror.scratch.before_deleting.pop_all()  # The next call warns for itself.
            self._has_uploaded = False
        return self._mirror.job

    def note_saved(self) -> None:
        super().note_saved()
        self._mirror.push(only="config.yaml")

    def _upload_unless_failed(self, kind: type[BaseException] | None, *_: object) -> None:
        """After a failure, the store stays as the last save left it."""
        if kind in (None, Interrupted) and self._world.on_main(self.checkpoints.steps):
            self.upload()

    def _pull(self, left_out: tuple[str, ...] = ()) -> None:
        old = replaced_files(self.checkpoints.root) or []
        files = self.location.files()
        self._mirror.pull({name: files[name] for name in files.keys() - old}, left_out)

    def _acquire(self, cleanup: ExitStack) -> None:
        if self.location.is_file():
            raise TrainerError(f"{self.location} is a file. Choose another --output_dir.")
        self._lease = cleanup.enter_context(Lease(self.location))
        if holds_a_run(self.location):
            self.checkpoints.recover()
        self._pull()

    def _holds_a_run(self) -> bool:
        return holds_a_run(self.path) or bool(steps_in(self.checkpoints.root))

    def _is_taken(self, name: str) -> bool:
        return self.checkpoints.root.is_dir() if name == "checkpoints" else super()._is_taken(name)

    def _set_aside(self, cleanup: ExitStack) -> None:
        self._mirror.push(only="run.json")
        paths = own_files(self.path)
        own = tuple(f"{path.name}/" for path in paths)
        own += ("checkpoints/step-", "checkpoints/damaged-step-")
        old = [name for name in self.location.files() if f"{name}/".startswith(own)]
        self.checkpoints.old_run = old
        self._mirror.forget(set(old))
        for path in paths:
            delete(path)

    def _check_shared(self, world: World) -> None:
        """The ranks need no shared disk, as rank 0 sends its files to the other machines."""
        self.share()


def _warn_of_unsent_files(mirror: Mirror) -> None:
    names = [name for name in mirror.unsent() if not name.startswith("wandb/")]
    if names:
        warn(
            f"{', '.join(names[:5])} never reached {mirror.remote}. After writing in "
            "output_dir outside a run, call trainer.run_folder.upload() on every rank."
        )


def _is_mirrored(name: str) -> bool:
    is_checkpoint = name.startswith(("checkpoints/step-", "checkpoints/damaged-step-"))
    return name == BASELINE_MARK or (is_visible(name) and not is_checkpoint)
