"""Local copies of what a store holds, fetched once for all the ranks of a machine."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from ..errors import TrainerError
from ..messages import notify
from .atomic import delete, replacing
from .path import Stored, StorePath, locate
from .scratch import digest, kept_scratch_for, local_root, locked

_copies: dict[str, str] = {}
"""By source. Without it, the data could change between two looks by one launch."""


def local_copy(source: str | Path, cache_dir: str | Path | None = None) -> str:
    """A local path for a store's file, folder or glob. Any other `source` is returned as it is.

    The copy is kept, and a later launch fetches only what has changed.
    """
    source = str(source)
    if re.match("(?i)https?://", source) or not re.match(r"[\w+.:-]{2,}:/", source):
        return source
    if source not in _copies:
        place, root = locate(source), Path(cache_dir).expanduser() if cache_dir else local_root()
        _copies[source] = str(place) if isinstance(place, Path) else _refreshed(place, root)
    return _copies[source]


def copy_in_use(source: str) -> str:
    """What `local_copy` has returned in this launch, or else `source`."""
    return _copies.get(str(source), source)


def forget_copies() -> None:
    _copies.clear()


def temporary_copy(file: StorePath) -> Path:
    """It lasts as long as this process."""
    path = kept_scratch_for(file, file.stat()).path / "file"
    with locked(path.with_suffix(".lock")):
        if not path.exists():
            fetch(file, path)
    return path


def fetch(file: StorePath, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as unfinished:
        if not file.download(unfinished):
            raise TrainerError(f"{file} was deleted while it was being read. Try again.")


def announce(source: StorePath, files: Iterable[Stored]) -> None:
    if (size := sum(file.size for file in files)) > 10**8:
        notify(f"Fetching {size / 10**6:,.0f} MB from {source}.")


def is_visible(name: str) -> bool:
    """Which also keeps a name such as ../x from leaving its folder."""
    return all(part and not part.startswith(".") for part in name.split("/"))


def _refreshed(place: StorePath, root: Path) -> str:
    base, pattern, wanted = _matches(place)
    if not wanted:
        raise TrainerError(f"There is no data file at {place}.")
    entry = root / f"store-{digest(place.url)}"
    folder, record = entry / "files" / base.name, entry / "versions.json"
    with locked(entry / ".lock"):
        known = json.loads(record.read_bytes()) if record.exists() else {}
        for path in [path for path in folder.rglob("*") if path.is_file()]:
            name = path.relative_to(folder).as_posix()
            if name not in wanted or known.get(name) != [path.stat().st_size, wanted[name].version]:
                delete(path)
        with replacing(record) as unfinished:  # now, so that a killed download is continued
            unfinished.write_text(json.dumps(wanted))
        missing = {name: each for name, each in wanted.items() if not (folder / name).exists()}
        announce(place, missing.values())
        for name in missing:
            fetch(base / name, folder / name)
    return str(folder / pattern)


def _matches(place: StorePath) -> tuple[StorePath, str, dict[str, Stored]]:
    """A folder, `place` as seen from there, and the files in it that `place` stands for."""
    from fsspec.utils import glob_translate

    if file := place.stat():
        return place.parent, place.name, {place.name: file}
    base, pattern, files = place, "", place.files()
    if not files and (found := re.fullmatch(r"(\w+://[^*?[]+)/([^/]*[*?[].*)", place.url)):
        base, pattern = StorePath(found[1]), found[2]
        matching = re.compile(glob_translate(pattern))
        files = {name: each for name, each in base.files().items() if matching.match(name)}
    return base, pattern, {name: each for name, each in files.items() if is_visible(name)}
