"""From what the user typed (a file, folder, glob, URL or Hugging Face data set) to local files."""

import glob
import http.client
import json
import os
import re
import shutil
import urllib.error
import urllib.request
import zipfile
import zlib
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from .cache import cache_root, cached, digest, file_digest, reporting_no_room, write_then_rename
from .limits import MAX_BYTES, require_within
from .options import DataError, ReadOptions, reading_settings
from .report import LeftOut, Problem

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".txt")


def suffix_of(path: Path) -> str:
    return Path(re.sub(r"\.(gz|zstd?)$", "", path.name.lower())).suffix


def needs_datasets(source: str) -> bool:
    """Whether the source is read through the Hugging Face `datasets` library."""
    markers = ("dataset_dict.json", "dataset_info.json")
    return (
        source.startswith("hf:")
        or _is_hub_name(source)
        or any(Path(source, name).is_file() for name in markers)
    )


def resolve(
    source: str, options: ReadOptions, refresh: bool = False, notes: list[str] | None = None
) -> list[Path]:
    """The source's files, in order. `refresh` asks a URL's server whether its file has changed."""
    path, notes = Path(source).expanduser(), [] if notes is None else notes
    if not path.exists() and (names := _in_range(source)):
        return [file for name in names for file in resolve(name, options, refresh, notes)]
    if urlparse(source).scheme in ("http", "https"):
        with reporting_no_room(cache_root(options)):
            files = [_download(source, options, refresh, notes)]
    elif needs_datasets(source):
        files = [_from_datasets(source, options)]
    elif path.is_file():
        files = [path]
    elif path.is_dir():
        inside = [entry for entry in path.iterdir() if _is_visible(entry.name)]
        files = [file for file in inside if file.is_file() and suffix_of(file) in SUFFIXES]
        everything = f"To read all that it holds, give the glob '{path}/**/*'"
        notes += _left_out(path, set(inside) - set(files), f". {everything}")
    else:
        matches = map(Path, glob.glob(str(path), recursive=True))
        files = [file for file in matches if file.is_file() and _is_visible(file.name)]
    files = [member for file in files for member in _unzipped(file, options, notes)]
    if not files:
        problem = f"There is no data file at {source} (from {Path.cwd()})"
        raise DataError("; ".join([problem, *notes]) + ".")
    # Numbers count as numbers, so that part10 comes after part9.
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), str(file)))


def _in_range(source: str) -> list[str]:
    """The names that the first range in part-{000..127}.jsonl stands for, as in a shell."""
    found = re.search(r"\{(\d+)\.\.(\d+)\}", source)
    if not found:
        return []
    width = len(found[1]) if found[1].startswith("0") else 0
    before, after = source[: found.start()], source[found.end() :]
    return [f"{before}{n:0{width}d}{after}" for n in range(int(found[1]), int(found[2]) + 1)]


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "~$"))


def _listed(folder: Path, paths: set[Path]) -> str:
    names = sorted(f"{path.relative_to(folder)}{'/' * path.is_dir()}" for path in paths)
    return ", ".join(names[:8]) + " ..." * (len(names) > 8)


def _left_out(folder: Path, paths: set[Path], remedy: str = "") -> list[str]:
    note = f"left out {len(paths)} files or folders: {_listed(folder, paths)}{remedy}"
    return [LeftOut(note)] if paths else []


def _unzipped(path: Path, options: ReadOptions, notes: list[str]) -> list[Path]:
    """The data files in a zip archive, unpacked into the cache. Any other file is itself."""
    if suffix_of(path) in (".tar", ".tgz", ".bz2", ".xz", ".7z", ".rar"):
        raise DataError(f"{path} is not packed with zip, gzip or Zstandard alone. Unpack it first.")
    if path.suffix.lower() != ".zip":
        return [path]
    folder = unpack(path, options)
    members = {file for file in folder.rglob("*") if file.is_file()}
    members = {file for file in members if all(map(_is_visible, file.relative_to(folder).parts))}
    data = {file for file in members if not re.match("(?i)read_?me|licen[cs]e", file.name)}
    data = {file for file in data if len(data) == 1 or suffix_of(file) in (*SUFFIXES, ".md")}
    if len(data) > 1:
        notes.append(f"joined {len(data)} files of {path.name}: {_listed(folder, data)}")
    notes += _left_out(folder, members - data)
    return list(data)


def unpack(path: Path, options: ReadOptions) -> Path:
    """A zip archive's folder in the cache."""

    def build(folder: Path) -> dict[str, Any]:
        try:
            with zipfile.ZipFile(path) as archive:
                size = sum(member.file_size for member in archive.infolist())
                require_within(path, size, MAX_BYTES, "bytes when unpacked")
                archive.extractall(folder / path.name)
        except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, OSError) as error:
            raise DataError(f"{path} cannot be unzipped: {error}") from None
        return {}

    return cached(options, "zip", [path.name, file_digest(path)], build)[0] / path.name


def content_key(source: str, options: ReadOptions) -> list[Any]:
    """What identifies the source's data, wherever its files lie."""
    files = [(suffix_of(path), file_digest(path)) for path in resolve(source, options)]
    return [files, reading_settings(options)]


def _is_hub_name(source: str) -> bool:
    """owner/name, if it cannot be a mistyped path."""
    name = source.partition(":")[0]
    return (
        re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) is not None
        and suffix_of(Path(name)) not in SUFFIXES
        and not Path(name).parent.exists()
    )


def _download(url: str, options: ReadOptions, refresh: bool, notes: list[str]) -> Path:
    path = (
        cache_root(options) / f"download-{digest(url)}" / (Path(urlparse(url).path).name or "data")
    )
    validators = path.with_name(".validators")
    shown = re.sub(r"(?<=//)[^/]*@|\?.*", "", url)  # without a password or a signature
    if path.exists() and not refresh:
        return path
    headers = json.loads(validators.read_bytes()) if path.exists() and validators.exists() else {}
    request = urllib.request.Request(url, headers=headers)
    unfinished = path.with_name(f".partial-{os.getpid()}")  # two runs may download at once
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            write_then_rename(unfinished, path),
            urllib.request.urlopen(request, timeout=60) as reply,
        ):
            if reply.headers.get_content_type() == "text/html":
                raise DataError(f"{shown} is a web page. Use the link to the raw file.")
            with unfinished.open("wb") as file:
                shutil.copyfileobj(reply, file)
            if reply.length:
                raise OSError(f"the download broke off {reply.length} bytes early")
        pairs = {"If-None-Match": "ETag", "If-Modified-Since": "Last-Modified"}
        known = {ask: reply.headers[name] for ask, name in pairs.items() if reply.headers[name]}
        validators.write_text(json.dumps(known))
    except (OSError, http.client.HTTPException) as error:
        if not path.exists():
            raise DataError(f"Cannot download {shown}: {error}.") from None
        if not (isinstance(error, urllib.error.HTTPError) and error.code == 304):
            problem = f"cannot download {shown} ({error}). Using the copy in {path.parent}."
            notes.append(Problem(problem))
    return path


def _from_datasets(source: str, options: ReadOptions) -> Path:
    """[hf:]NAME[:SPLIT[:CONFIG]], where NAME is on the hub or is a folder."""
    name, split, subset, *_ = [*source.removeprefix("hf:").split(":"), "", ""]
    local = sorted(path for path in Path(name).rglob("*") if path.is_file())

    def build(folder: Path) -> dict[str, Any]:
        import datasets

        try:
            if any(path.name in ("dataset_dict.json", "state.json") for path in local):
                data = datasets.load_from_disk(name)
            else:
                data = datasets.load_dataset(name, subset or None)
            if isinstance(data, dict):
                if (split or "train") not in data:
                    raise ValueError(f"name a split, as in hf:{name}:{next(iter(data))}")
                data = data[split or "train"]
        except Exception as error:  # the library has dozens of kinds
            raise DataError(
                f"Cannot load {source} as a Hugging Face data set, and it is no file: {error}"
            ) from None
        for column, feature in data.features.items():
            if isinstance(feature, datasets.ClassLabel):
                names = [
                    feature.names[n] if n is not None and n >= 0 else None for n in data[column]
                ]
                data = data.remove_columns(column).add_column(column, names)
        data.to_parquet(folder / "data.parquet")
        return {}

    key = [source, [file_digest(path) for path in local]]
    return cached(options, "datasets", key, build)[0] / "data.parquet"
