"""A run's folder in a store. `path` is its local mirror, and a lease takes the lock's place."""

import re
from contextlib import ExitStack, suppress
from pathlib import Path

from ..checkpoint.store_directory import StoreDirectory
from ..config import TrainConfig, fill_in
from ..distributed.world import World
from ..errors import Interrupted, TrainerError
from ..messages import warn
from ..store import s3, tree
from ..store.client import bucket_of, is_s3_url
from ..store.lease import Fence, Lease
from ..store.mirror import Mirror
from ..store.path import StorePath, locate
from ..store.scratch import local_root
from ..store.session import DEFAULT_TIMEOUT, current_or_new_session, current_session, store_session
from .contents import OWN_NAMES, holds_a_run
from .export_folder import Digests
from .folder import RunFolder, recover

_KEPT_OUT_OF_THE_MIRROR = re.compile(
    r"(\.lock|\.lease|\.rewound|\.replaced[^/]*|checkpoints/(damaged-)?step-[^/]*)(/|$)"
    r"|(.*/)?\.(partial|removing|earlier)-"
)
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
        if location.is_link:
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
        lease = world.on_main(lambda: self._lease.own)
        cleanup.enter_context(self._fence.requiring(lease))
        cleanup.push(self._upload_at_the_end)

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
            self._mirror.scratch.before_deleting.callback(
                _keep_unsent_files,
                self._mirror,
                "After writing in output_dir outside a run, call trainer.run_folder.upload() on "
                "every rank.",
            )
        self._has_uploaded = True

    def hand_over(self) -> str:
        """Send what the program has written since the last call. Returns the mirror's job."""
        if self._has_uploaded:  # A launch that failed has sent what it could.
            self.upload()
            self._mirror.scratch.before_deleting.pop_all()  # The next call warns for itself.
            self._has_uploaded = False
        return self._mirror.job

    def note_saved(self) -> None:
        super().note_saved()
        self._mirror.push(only="config.yaml")

    def _upload_at_the_end(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind in (None, Interrupted):
            self.upload()
            return
        # After a failure the other ranks may be anywhere, so each sends what it can see. It does
        # not wait for a store that is down, which may be the very failure.
        try:
            with store_session(timeout=0):
                if self._world.is_main:
                    self._unclaim_if_never_begun()
                if self._mirror.is_leader:
                    self._mirror.push(last="run.json")
                else:
                    self._mirror.rescue(left_out=OWN_NAMES)
        except TrainerError:
            _keep_unsent_files(self._mirror, "The store did not take them.")

    def _pull(self, left_out: tuple[str, ...] = ()) -> None:
        self._mirror.pull(self.location.files(), left_out)

    def _acquire(self, cleanup: ExitStack) -> None:
        if not self.location.is_dir() and self.location.is_file():
            raise TrainerError(f"{self.location} is a file. Choose another --output_dir.")
        self._lease = cleanup.enter_context(Lease(self.location))
        recover(self._locked_location)
        if is_s3_url(self.location.url) and holds_a_run(self.location):
            for name in ("checkpoints", "model.safetensors", "export"):
                s3.abort_uploads((self.location / name).url)
        self._pull()

    @property
    def _locked_location(self) -> StorePath:
        return self.location.guarded_by(self._lease.confirm)

    def _install_export(self, staged: Path) -> Digests:
        self._mirror.pull_changes("export")
        return super()._install_export(staged)

    def _holds_a_run(self) -> bool:
        return holds_a_run(self.path) or holds_a_run(self.location)

    def _is_taken(self, name: str) -> bool:
        return self.checkpoints.root.is_dir() if name == "checkpoints" else super()._is_taken(name)

    def _set_aside(self) -> None:
        self._mirror.push(only="run.json")
        super()._set_aside()
        self._pull()

    def _settle_overwrite(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind in (None, Interrupted):
            super()._settle_overwrite(kind)
            return
        # The launch's own error must show. If the store has failed, the next launch does this.
        with suppress(TrainerError), store_session(timeout=0):
            super()._settle_overwrite(kind)

    def _check_shared(self, world: World) -> None:
        """The ranks need no shared disk, as rank 0 sends its files to the other machines."""
        self.share()


def _keep_unsent_files(mirror: Mirror, advice: str) -> None:
    """The mirror goes with the process, so these move to a folder that stays."""
    names = [name for name in mirror.unsent() if not (mirror.path / name).is_symlink()]
    links = [name for name in mirror.unsent() if name not in names]
    if links := [name for name in links if not name.startswith("wandb/")]:
        warn(f"{', '.join(links[:5])} never reached {mirror.remote}, as a store has no links.")
    if not names:
        return
    kept = local_root() / "unsent" / f"{mirror.remote.name}-{mirror.job}"
    for name in names:
        tree.move(mirror.path / name, kept / name)
    warn(f"{', '.join(names[:5])} never reached {mirror.remote}. See {kept}. {advice}")


def _is_mirrored(name: str) -> bool:
    leaves_the_folder = any(part in ("", ".", "..") for part in name.split("/"))
    return not leaves_the_folder and not _KEPT_OUT_OF_THE_MIRROR.match(name)
