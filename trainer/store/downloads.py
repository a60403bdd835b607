"""Local copies of what a store holds, fetched once for all the ranks of a machine."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import TrainerError
from ..messages import notify
from .atomic import CannotWrite, delete, replacing
from .path import Stored, StorePath, locate
from .patterns import names_matching, split_at_glob
from .scratch import digest, local_root, locked, scratch_for
from .session import current_or_new_session, current_session


def local_copy(source: str | Path, cache_dir: str | Path | None = None) -> str:
    """A local path for a store's file, folder or glob. Any other `source` is returned as it is.

    The copy is kept, and a later run fetches only what has changed. Within one run, the store is
    asked once.
    """
    source = str(source)
    is_link = re.match("(?i)https?://", source)
    has_protocol = re.match(r"[\w+.:-]{2,}:/", source)
    if is_link or not has_protocol:
        return source
    place = locate(source)
    root = Path(cache_dir).expanduser() if cache_dir else local_root()
    with current_or_new_session() as session:
        if source not in session.copies:
            session.copies[source] = (
                str(place) if isinstance(place, Path) else _refresh(place, root)
            )
        return session.copies[source]


def copy_in_use(source: str) -> str:
    """What `local_copy` has returned in this run, or else `source`."""
    session = current_session()
    return session.copies.get(str(source), source) if session else source


def temporary_copy(file: StorePath) -> Path:
    """A local copy that lasts as long as the run."""
    scratch = scratch_for(file, file.stat())
    if session := current_session():
        session.scratch.add(scratch)
    else:
        # A run is about to use the file whose settings are being read, and need not fetch it again.
        scratch.keep_until_exit()
    path = scratch.path / "file"
    with locked(path.with_suffix(".lock")):
        if not path.exists():
            fetch(file, path)
    return path


def fetch(file: StorePath, path: Path) -> None:
    with writing_a_copy_in(path.parent), replacing(path) as unfinished:
        try:
            file.download(unfinished)
        except FileNotFoundError:
            raise TrainerError(f"{file} changed while it was being read. Try again.") from None


@contextmanager
def writing_a_copy_in(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except (CannotWrite, PermissionError) as error:
        raise TrainerError(
            f"{str(error).rstrip('.')}. Copies of a store's files are kept there. Make room, or "
            "name another folder in SAMESTEP_CACHE, or for data in --cache_dir."
        ) from None


def announce(source: StorePath, files: Iterable[Stored]) -> None:
    size = sum(file.size for file in files)
    if size > 10**8:
        notify(f"Fetching {size / 10**6:,.0f} MB from {source}.")


def is_visible(name: str) -> bool:
    """Whether no part is hidden. This also keeps a name such as ../x from leaving its folder."""
    return all(part and not part.startswith(".") for part in name.split("/"))


def _refresh(place: StorePath, root: Path) -> str:
    """Bring the cached copy of `place` up to date, and return its path."""
    base, pattern, wanted = _matches(place)
    if not wanted:
        raise TrainerError(f"There is no data file at {place}.")
    entry = root / f"store-{digest(place.url)}"
    folder = entry / "files" / base.name
    record = entry / "versions.json"
    with locked(entry / ".lock"):
        known = json.loads(record.read_bytes()) if record.exists() else {}
        for path in [path for path in folder.rglob("*") if path.is_file()]:
            name = path.relative_to(folder).as_posix()
            size = path.stat().st_size
            is_current = name in wanted and known.get(name) == [size, wanted[name].version]
            if not is_current:
                delete(path)
        # The record is written first, so that the next launch continues a killed download.
        with replacing(record) as unfinished:
            unfinished.write_text(json.dumps(wanted))
        missing = {name: each for name, each in wanted.items() if not (folder / name).exists()}
        announce(place, missing.values())
        for name in missing:
            fetch(base / name, folder / name)
    return str(folder / pattern)


def _matches(place: StorePath) -> tuple[StorePath, str, dict[str, Stored]]:
    """A folder, `place` as seen from there, and the files in it that `place` stands for."""
    if file := place.stat():
        return place.parent, place.name, {place.name: file}
    base, pattern = place, ""
    files = place.files()
    # A folder's real name may hold such characters too, so it is tried first.
    if not files and re.search(r"[*?[{]", place.url):
        base, pattern = split_at_glob(place)
        files = base.files()
        files = {name: files[name] for name in names_matching(pattern, files)}
    return base, pattern, {name: each for name, each in files.items() if is_visible(name)}
