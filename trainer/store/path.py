"""A URL with the few methods of `Path` that reading a run takes, and those for writing one."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import TrainerError
from . import s3
from .client import AccessDenied, is_s3_url, path_in, request


class Stored(NamedTuple):
    size: int
    version: str
    """Differs once the object has been written again."""


@dataclass(frozen=True)
class StorePath:
    """A store has no folders: one exists while an object's name begins with it."""

    url: str
    check_write: Callable[[], None] | None = field(default=None, compare=False, repr=False)
    """It may refuse each attempt to change an object. Paths made from this one inherit it."""

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "StorePath":
        return replace(self, url=f"{self.url}/{name}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "StorePath":
        is_bucket = self.url.count("/") <= 2
        return self if is_bucket else replace(self, url=self.url.rpartition("/")[0])

    def with_name(self, name: str) -> "StorePath":
        return self.parent / name

    def resolve(self) -> "StorePath":
        return self

    @property
    def is_link(self) -> bool:
        """A web server may know nothing of ranges, sizes and folders."""
        return self.url.lower().startswith(("http://", "https://"))

    def stat(self) -> Stored | None:
        def ask(filesystem: Any, path: str) -> Stored | None:
            with suppress(FileNotFoundError):
                info = filesystem.info(path)
                return _described(info) if info["type"] == "file" else None
            return None

        return self._unless_absent(ask)

    def is_file(self) -> bool:
        return self.stat() is not None

    def is_dir(self) -> bool:
        return bool(self.files())

    def exists(self) -> bool:
        return self.is_dir() or self.is_file()

    def files(self, retries: bool = True) -> dict[str, Stored]:
        """Every object below this one, by its name from here."""
        if is_s3_url(self.url):
            listed = s3.objects_under(f"{self.url}/", retries)
            return {
                name: Stored(size, version)
                for name, size, version in listed
                if name and not name.endswith("/")  # Some programs mark a folder in this way.
            }

        def find(filesystem: Any, path: str) -> dict[str, Stored]:
            start = f"{path.rstrip('/')}/"
            return {
                name.removeprefix(start): _described(info)
                for name, info in filesystem.find(path, detail=True).items()
                if name.startswith(start) and info["type"] == "file" and not name.endswith("/")
            }

        return request(self.url, find, retries)

    def glob(self, pattern: str) -> list["StorePath"]:
        wanted = pattern.split("/")
        starts = {tuple(name.split("/")[: len(wanted)]) for name in self.files()}
        return [
            self / "/".join(parts)
            for parts in sorted(starts)
            if len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))
        ]

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        def read(filesystem: Any, path: str) -> bytes | None:
            with suppress(FileNotFoundError):
                return filesystem.cat_file(path, start=start, end=end)
            return None

        content = self._unless_absent(read)
        if content is None:
            raise FileNotFoundError(self.url)
        return content

    def read_parts(self, start: int, end: int, take: Callable[[int, bytes], object]) -> None:
        """Call `take(offset, bytes)` for each part, in order. Each is retried by itself."""
        offsets = range(start, end, s3.PART_BYTES)
        with ThreadPoolExecutor(s3.PARTS_AT_ONCE) as pool:
            for first in range(0, len(offsets), s3.PARTS_AT_ONCE):
                starts = offsets[first : first + s3.PARTS_AT_ONCE]
                ends = [min(each + s3.PART_BYTES, end) for each in starts]
                for offset, part in zip(
                    starts, pool.map(self.read_bytes, starts, ends), strict=True
                ):
                    take(offset, part)

    def download(self, target: Path) -> None:
        if self.is_link:
            moved = _byte_counter()

            def get(filesystem: Any, path: str) -> None:
                moved.absolute_update(0)
                filesystem.get_file(path, str(target), callback=moved)

            request(self.url, get, progress=lambda: moved.value)
            return
        found = self.stat()
        if found is None:
            raise FileNotFoundError(self.url)
        if found.size <= s3.PART_BYTES:
            target.write_bytes(self.read_bytes())
            return
        with target.open("wb") as file:
            self.read_parts(0, found.size, lambda _, part: file.write(part))
        if self.stat() != found:
            raise FileNotFoundError(self.url)  # The parts may be of two versions.

    def write_bytes(self, content: bytes, retries: bool = True) -> None:
        def write(filesystem: Any, path: str) -> None:
            _make_parent(filesystem, path)
            filesystem.pipe_file(path, content)

        request(self.url, write, retries, self._guard)

    def upload(self, source: Path) -> None:
        if source.stat().st_size <= s3.PART_BYTES:
            self.write_bytes(source.read_bytes())
        elif is_s3_url(self.url):
            s3.upload_in_parts(source, self.url, self._guard)
        else:
            moved = _byte_counter()

            def put(filesystem: Any, path: str) -> None:
                moved.absolute_update(0)
                _make_parent(filesystem, path)
                filesystem.put_file(str(source), path, callback=moved)

            request(self.url, put, before=self._guard, progress=lambda: moved.value)

    def copy_to(self, target: "StorePath") -> None:
        """Inside one store. The bytes do not pass through this machine."""

        def copy(filesystem: Any, path: str) -> None:
            target_path = path_in(filesystem, target.url)
            _make_parent(filesystem, target_path)
            filesystem.cp_file(path, target_path)

        request(self.url, copy, before=target._guard, may_be_silent=True)

    def unlink(self, retries: bool = True) -> None:
        def remove(filesystem: Any, path: str) -> None:
            with suppress(FileNotFoundError):
                filesystem.rm_file(path)

        request(self.url, remove, retries, self._guard)

    def guarded_by(self, check_write: Callable[[], None]) -> "StorePath":
        return replace(self, check_write=check_write)

    def _guard(self) -> None:
        if self.check_write:
            self.check_write()

    def _unless_absent(self, action: Callable[[Any, str], Any]) -> Any:
        """Under a policy that is limited to one folder, S3 denies what it would call missing."""
        try:
            return request(self.url, action)
        except AccessDenied:
            if not is_s3_url(self.url) or self._may_be_an_object():
                raise
            return None

    def _may_be_an_object(self) -> bool:
        try:
            return any(name == "" for name, _, _ in s3.objects_under(self.url))
        except AccessDenied:
            self.files()  # If this is allowed, the URL is the folder that the policy names.
            return False


Location = Path | StorePath


def locate(name: str | Location) -> Location:
    """What a setting names: a place on this machine, or in a store."""
    text = str(name)
    if re.match(r"(s3|gs|gcs):/(?!/)", text):
        raise TrainerError(
            "A store's URL has two slashes, as in s3://bucket/run. Give it as a string: a Path "
            "drops one. For a local folder of such a name, begin with ./"
        )
    found = re.match(r"([\w+.:-]{2,})://", text)
    if not found:
        return Path(text).expanduser()
    protocol, rest = found[1].lower(), text[found.end() :]
    if protocol in ("file", "local"):
        return Path(rest).expanduser()
    if protocol in ("http", "https"):
        return StorePath(text)
    if re.search(r"^[^/@]*:[^@]*@|\?.*=", rest):  # and the message must not repeat them
        raise TrainerError(
            f"A {protocol}:// URL holds a password or options, which would be logged and stored "
            "with the run. Give them through the environment, such as AWS_SECRET_ACCESS_KEY."
        )
    if "::" in protocol or not rest.strip("/") or ".." in rest.split("/"):
        raise TrainerError(f"Cannot use {text}. Give a plain URL, such as s3://bucket/run.")
    return StorePath(f"{protocol}://{re.sub('/+', '/', rest).rstrip('/')}")


def _described(info: dict[str, Any]) -> Stored:
    return Stored(info["size"] or 0, str(sorted(info.items())))


def _byte_counter() -> Any:
    from fsspec.callbacks import Callback

    return Callback()


def _make_parent(filesystem: Any, path: str) -> None:
    # The clouds' file systems are the async ones. They have no folders, and would create a bucket.
    if not filesystem.async_impl:
        filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
