"""A local folder that stands for one in a store, on each machine of a job."""

import os
import secrets
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

from ..distributed.world import World
from .atomic import delete
from .downloads import announce, fetch
from .path import Stored, StorePath
from .scratch import scratch_for

Stamps = dict[str, tuple[int, ...]]
"""For each file's name, numbers that change when it is written. The first is its size."""
_CHUNK = 2**24


class Mirror:
    """Of the ranks that see the same `path`, one is the leader, which transfers the files."""

    def __init__(
        self, remote: StorePath, world: World, is_mirrored: Callable[[str], bool], job: str = ""
    ) -> None:
        """Only mirrors of one `job` share a folder: another may be in use by a training."""
        self.remote = remote
        self.world = world
        self._is_mirrored = is_mirrored
        self.job = world.on_main(lambda: job or secrets.token_hex(8))
        world.on_main(self._open)  # Rank 0 goes first, so that it is its machine's leader.
        self._machines = sum(world.on_every_rank(self._open))
        self._in_store: Stamps = {}
        self._shared: Stamps = {}
        self._pulled: Mapping[str, Stored] = {}

    def pull(self, files: Mapping[str, Stored], left_out: Collection[str] = ()) -> None:
        """On rank 0: make the folder hold these files, but leave the names in `left_out` alone."""
        self._clear(left_out)
        wanted = {
            name: each
            for name, each in files.items()
            if self._is_mirrored(name) and name.split("/")[0] not in left_out
        }
        announce(self.remote, wanted.values())
        for name in wanted:
            fetch(self.remote / name, self.path / name)
        self._in_store, self._pulled = self._stamps(), wanted

    def pull_changes(self, folder: str) -> None:
        """On rank 0: fetch what others have put into this folder of the store since `pull`."""
        for inner_name, stored in (self.remote / folder).files().items():
            name = f"{folder}/{inner_name}"
            if self._is_mirrored(name) and stored != self._pulled.get(name):
                fetch(self.remote / name, self.path / name)
                self._in_store[name] = _stamp(self.path / name)

    def push(self, only: str | None = None, last: str = "") -> None:
        """Send what has changed here since it came from the store, or last went there.

        `only` names the one file to send, and `last` the file to send after all the others.
        """
        now = self._stamps()
        if not self.is_leader:
            self._in_store = now  # Its leader sends them. This is for `rescue`.
            return
        names = now.keys() | self._in_store.keys() if only is None else {only}
        for name in sorted(names, key=lambda name: (name == last, name)):
            if name not in now and name in self._in_store:
                (self.remote / name).unlink()
                del self._in_store[name]
            elif now.get(name) != self._in_store.get(name):
                self._upload(name, now[name])

    def rescue(self, left_out: Collection[str]) -> None:
        """For a failing rank, which cannot wait for its leader: send its machine's new files."""
        for name, stamp in self._stamps().items():
            if stamp != self._in_store.get(name) and name.split("/")[0] not in left_out:
                self._upload(name, stamp)

    def _upload(self, name: str, stamp: tuple[int, ...]) -> None:
        with suppress(FileNotFoundError):  # A hook may delete a file at any time.
            (self.remote / name).upload(self.path / name)
        self._in_store[name] = stamp

    def unsent(self) -> list[str]:
        """Links are among them, as a store has none."""
        if not self.is_leader:
            return []
        now = self._stamps()
        changed = [name for name in now if now[name] != self._in_store.get(name)]
        links = [path for path in self.path.rglob("*") if path.is_symlink()]
        return sorted([*changed, *(path.relative_to(self.path).as_posix() for path in links)])

    def share(self, left_out: Collection[str]) -> None:
        """On every rank: give the other machines what has changed in rank 0's folder."""
        if self._machines > 1:
            self._send_changes(left_out)
        if not self.is_leader:
            self._in_store = self._stamps()

    def _send_changes(self, left_out: Collection[str]) -> None:
        world = self.world
        receives = self.is_leader and not world.is_main
        on_main = world.on_main(self._stamps)
        now = {name: on_main[name] for name in on_main if name.split("/")[0] not in left_out}
        for name in sorted(now.keys() | self._shared.keys()):
            if now.get(name) == self._shared.get(name):
                continue
            if receives:
                delete(self.path / name)
                self._in_store.pop(name, None)
            if name in now:
                self._send_from_main(self.path / name, now[name][0], receives)
                if receives:  # Rank 0 uploads this file, so this machine must not.
                    self._in_store[name] = _stamp(self.path / name)
        self._shared = now
        for name in world.on_main(self._empty_folders):
            if receives:
                (self.path / name).mkdir(parents=True, exist_ok=True)
        world.wait_for_all()  # The other ranks wait for their leader.

    def _send_from_main(self, path: Path, size: int, receives: bool) -> None:
        for start in range(0, max(size, 1), _CHUNK):
            chunk = None
            if self.world.is_main:
                with path.open("rb") as file:
                    chunk = os.pread(file.fileno(), _CHUNK, start)
            chunk = self.world.broadcast(chunk)
            if receives:
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("ab") as file:
                    file.write(chunk or b"")

    def _open(self) -> bool:
        """Make this machine's folder. Returns whether this rank is its leader."""
        self.scratch = scratch_for(self.job, self.remote)
        self.scratch.keep_until_exit()  # A program may use `output_dir` after `fit`.
        # Loggers name a run after its folder, so the name is the store's.
        self.path = self.scratch.path / "mirror" / self.remote.name
        self.path.mkdir(parents=True, exist_ok=True)
        # Only the first rank to try can make the link.
        leader = self.scratch.path / "leader"
        with suppress(FileExistsError):
            leader.symlink_to(str(self.world.rank))
        self.is_leader = os.readlink(leader) == str(self.world.rank)
        if self.is_leader and not self.world.is_main:
            self._clear()  # An earlier call of the same trainer may have left files.
        return self.is_leader

    def _clear(self, left_out: Collection[str] = ()) -> None:
        for path in self.path.iterdir():
            if path.name not in left_out:
                delete(path)

    def _empty_folders(self) -> list[str]:
        names = []
        for folder, subfolders, files in os.walk(self.path):
            if not subfolders and not files:
                names.append(str(Path(folder).relative_to(self.path)))
        return [name for name in names if self._is_mirrored(name)]

    def _stamps(self) -> Stamps:
        stamps = {}
        for folder, _, names in os.walk(self.path):
            for path in (Path(folder, name) for name in names):
                name = path.relative_to(self.path).as_posix()
                if self._is_mirrored(name) and not path.is_symlink():
                    with suppress(FileNotFoundError):
                        stamps[name] = _stamp(path)
        return stamps


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ino
