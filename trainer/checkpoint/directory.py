"""A run's checkpoints/, on a disk or in a store. Both follow the same three rules.

1. A checkpoint is what its manifest lists, and the manifest is written last.
2. A file that a manifest lists is never changed. A second save of a step, after its evaluation,
   adds what differs under names that are not in use, and then replaces the manifest.
3. `.partial-step-N` marks that a launch is writing or removing step N. Only under this mark are
   files deleted for being unlisted. Without it, a checkpoint that lacks its manifest is damaged.
"""

import os
import re
import shutil
import time
from pathlib import Path
from typing import Any

from ..messages import notice, notify
from ..store import tree
from ..store.atomic import commit, sync
from ..store.path import Location
from .format import folder_name
from .manifest import MANIFEST, STATE, Files, described, listed_files, manifest_for

_MARK = ".partial-"
_WRITTEN_BY_A_SAVE = re.compile(r".+-\d{5}(\.\w{8})?\.safetensors|state(\.\w{8})?\.json")


def steps_in(root: Location) -> list[int]:
    """Of the whole checkpoints and the damaged ones, but not of a save that is under way."""
    names = tree.names_in(root)
    steps = []
    for name in filter(re.compile(r"step-\d+").fullmatch, names):
        if _MARK + name not in names or (root / name / MANIFEST).is_file():
            steps.append(int(name.removeprefix("step-")))
    return sorted(steps)


class CheckpointDirectory:
    """A save is `begin`, then `send` on every rank, then `commit`. Rank 0 calls all the others.

    This class is for a disk that all ranks share. There the mark is also the folder that the ranks
    write in, and a step's first save appears by renaming it.
    """

    def __init__(self, root: Any) -> None:
        self.root = root

    def steps(self) -> list[int]:
        return steps_in(self.root)

    def recover(self) -> None:
        """Clear what a killed launch has left under its marks."""
        for mark in tree.names_in(self.root):
            if not re.fullmatch(rf"{_MARK}step-\d+", mark):
                continue
            folder = self.root / mark.removeprefix(_MARK)
            if (folder / MANIFEST).is_file():
                self._remove_unlisted(folder)
            elif folder.exists():
                tree.remove(folder)
                notice(f"cleared {folder}, which a launch had not finished writing or removing.")
            tree.remove(self.root / mark)

    def set_aside(self, damaged: list[Location]) -> None:
        for path in damaged:
            aside = self.root / f"damaged-{path.name}-{time.time_ns()}"
            tree.move(self.root / path.name, aside)
            notify(f"Set aside as {aside}.")

    def begin(self, step: int) -> Files:
        """Returns the files of an earlier save of this step."""
        self._mark(step)
        return listed_files(self.root / folder_name(step))

    def send(self, step: int, written: Files, earlier: Files) -> Files:
        """Put this rank's staged files in place. Returns them under the names that they got."""
        sent = {}
        for name, entry in written.items():
            stored_name = _name_beside(name, entry, earlier)
            if stored_name not in earlier:  # An evaluation seldom changes a tensor.
                self._put(self.staging(step) / name, self._target(step, earlier) / stored_name)
            sent[stored_name] = entry
        return sent

    def commit(self, step: int, state: str, files: Files, earlier: Files) -> None:
        target, content = self._target(step, earlier), state.encode()
        entry = described(content)
        # The state ends up under its usual name, once no manifest lists the earlier one.
        for name in dict.fromkeys([_name_beside(STATE, entry, earlier), STATE]):
            tree.write(target / name, content)
            tree.write(target / MANIFEST, manifest_for({**files, name: entry}))
        if earlier:
            self._remove_unlisted(target)
        self._unmark(step, earlier)

    def staging(self, step: int) -> Path:
        """Where this rank writes its files."""
        return self._mark_of(step)

    def abandon(self, step: int) -> None:
        """On every rank: delete what it has staged."""
        shutil.rmtree(self.staging(step), ignore_errors=True)

    def remove(self, step: int) -> None:
        tree.remove(self.root / folder_name(step))

    def _remove_unlisted(self, folder: Location) -> None:
        listed = listed_files(folder)
        for name in tree.names_in(folder):
            if listed and name not in listed and _WRITTEN_BY_A_SAVE.fullmatch(name):
                tree.remove(folder / name)

    def _mark_of(self, step: int) -> Any:
        return self.root / (_MARK + folder_name(step))

    def _mark(self, step: int) -> None:
        self._mark_of(step).mkdir(parents=True, exist_ok=True)

    def _unmark(self, step: int, earlier: Files) -> None:
        if earlier:
            self.abandon(step)
        else:
            commit(self._mark_of(step), self.root / folder_name(step))

    def _target(self, step: int, earlier: Files) -> Any:
        return self.root / folder_name(step) if earlier else self._mark_of(step)

    def _put(self, staged: Path, target: Any) -> None:
        if staged != target:
            os.replace(staged, target)
            sync(target.parent)


def _name_beside(name: str, entry: dict[str, Any], earlier: Files) -> str:
    """The usual name, unless an earlier save of the step has other content under it."""
    if earlier.get(name, entry) == entry:
        return name
    stem, _, suffix = name.rpartition(".")
    return f"{stem}.{entry['sha256'][:8]}.{suffix}"
