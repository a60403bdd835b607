"""A URL with the few methods of `Path` that reading a run takes, and those for writing one."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import TrainerError
from .client import is_s3, request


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

    def stat(self) -> Stored | None:
        def ask(filesystem: Any, path: str) -> Stored | None:
            with suppress(FileNotFoundError):
                info = filesystem.info(path)
                return _described(info) if info["type"] == "file" else None
            return None

        return request(self.url, ask)

    def is_file(self) -> bool:
        return self.stat() is not None

    def is_dir(self) -> bool:
        return bool(self.files())

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def files(self, retries: bool = True) -> dict[str, Stored]:
        """Every object below this one, by its name from here."""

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

    def read_bytes(self) -> bytes:
        def read(filesystem: Any, path: str) -> bytes | None:
            with suppress(FileNotFoundError):
                return filesystem.cat_file(path)
            return None

        content = request(self.url, read)
        if content is None:
            raise FileNotFoundError(self.url)
        return content

    def download(self, target: Path) -> bool:
        """Returns whether there is such an object."""
        moved = _byte_counter()

        def get(filesystem: Any, path: str) -> bool:
            options = _transfer_options(filesystem)
            with suppress(FileNotFoundError):
                filesystem.get_file(path, str(target), callback=moved, **options)
                return True
            target.unlink(missing_ok=True)
            return False

        return request(self.url, get, progress=lambda: moved.value)

    def write_bytes(self, content: bytes, retries: bool = True) -> None:
        def write(filesystem: Any, path: str) -> None:
            _make_parent(filesystem, path)
            filesystem.pipe_file(path, content)

        request(self.url, write, retries, self._guard)

    def upload(self, source: Path) -> None:
        moved = _byte_counter()

        def put(filesystem: Any, path: str) -> None:
            _make_parent(filesystem, path)
            options = _transfer_options(filesystem, source.stat().st_size)
            filesystem.put_file(str(source), path, callback=moved, **options)

        request(self.url, put, before=self._guard, progress=lambda: moved.value)

    def copy_to(self, target: "StorePath") -> None:
        """Through this machine, as not every store can copy. Without a source, it does nothing."""
        moved = _byte_counter()

        def copy(filesystem: Any, path: str) -> None:
            target_path = filesystem._strip_protocol(target.url)
            _make_parent(filesystem, target_path)
            with (
                suppress(FileNotFoundError),
                filesystem.open(path, "rb", block_size=2**23) as source,
                filesystem.open(target_path, "wb") as file,
            ):
                while chunk := source.read(2**22):
                    moved.relative_update(file.write(chunk))

        request(self.url, copy, before=target._guard, progress=lambda: moved.value)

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

    def abort_uploads(self) -> None:
        """S3 keeps the parts of a killed upload out of every listing, and charges for them."""

        def abort(filesystem: Any, path: str) -> None:
            if not is_s3(filesystem):
                return
            bucket, key, _ = filesystem.split_path(path)
            page = filesystem.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key)
            for upload in page.get("Uploads", []):
                if f"{upload['Key']}/".startswith(f"{key}/"):
                    filesystem.abort_mpu(bucket, upload["Key"], upload["UploadId"])

        with suppress(TrainerError):  # it takes permissions that a run can do without
            request(self.url, abort, retries=False)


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


def _transfer_options(filesystem: Any, upload_size: int = 0) -> dict[str, int]:
    """By itself s3fs would hold 500 MB. S3 takes at most 10,000 parts."""
    part = max(8 * 2**20, upload_size // 10_000 + 1)
    return {"chunksize": part, "max_concurrency": 4} if is_s3(filesystem) else {}


def _make_parent(filesystem: Any, path: str) -> None:
    # The clouds' file systems are the async ones. They have no folders, and would create a bucket.
    if not filesystem.async_impl:
        filesystem.makedirs(filesystem._parent(path), exist_ok=True)
