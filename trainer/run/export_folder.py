"""export/, where people also keep a model card, a git repository and converted files.

run.json lists each file of the last export with a digest, or after `--mode export` the export's own
label does. A file is deleted only if it matches.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..messages import notice
from ..store import tree
from ..store.path import Location
from ..store.reader import open_for_reading

Digests = dict[str, str | None]
"""By a file's name in export/. None where it is not known what the run wrote."""

LABEL = "samestep.json"
_DIGESTED_BYTES = 2**24
_OF_FORMAT_2 = re.compile(
    r"(adapter_)?(config\.json|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?)"
)
"""Formats 1 and 2 kept no list. Left beside a new export, these files would mislead a loader."""


def exported_files(info: dict[str, Any], folder: Location) -> Digests:
    """Those of the last export that are still there. `info` is the content of run.json."""
    listed = _listed_in_label(folder) or info.get("export_files")
    if listed is not None:
        present = set(tree.files_in(folder))
        return {name: digest for name, digest in listed.items() if name in present}
    if not info.get("exported", "finished" in info):
        return {}
    return dict.fromkeys(filter(_OF_FORMAT_2.fullmatch, tree.names_in(folder)))


def digests_in(folder: Path) -> Digests:
    return {name: _digest(folder / name) for name in tree.files_in(folder)}


def is_as_exported(path: Location, digest: str | None) -> bool:
    return digest is not None and _digest(path) == digest


def install_export(staged: Path, folder: Path, earlier: Digests) -> Digests:
    """Move a new export's files into `folder`, in place of the `earlier` one's."""
    new = digests_in(staged)
    for name in sorted(earlier.keys() | new.keys()):
        path = folder / name
        if not path.is_file():
            continue
        # Only for a small file do equal digests prove that the export has nothing new to say.
        is_small = name in new and (staged / name).stat().st_size <= _DIGESTED_BYTES
        is_unchanged_by_export = is_small and new[name] == earlier.get(name)
        is_model_card = name.lower().endswith(".md")
        if _digest(path) in (earlier.get(name), new.get(name)):
            path.unlink()
        elif is_unchanged_by_export or is_model_card:
            (staged / name).unlink(missing_ok=True)
        else:
            kept = path.rename(_unused_name_beside(path))
            notice(f"export/{name} may hold work of yours, and is kept as {kept.name}.")
    tree.move(staged, folder)
    remove_empty_folders(folder, earlier)
    return new


def remove_empty_folders(folder: Path, names: Iterable[str]) -> None:
    """Those that held these files, `folder` itself among them."""
    for name in names:
        for parent in Path(name).parents:
            with suppress(OSError):
                (folder / parent).rmdir()


def _listed_in_label(folder: Location) -> Digests:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads((folder / LABEL).read_bytes())["files"] | {LABEL: _digest(folder / LABEL)}
    return {}


def _unused_name_beside(path: Path) -> Path:
    while path.exists():
        path = path.with_name(f"{path.name}.earlier")
    return path


def _digest(path: Location) -> str:
    """Of its size and its start, as an export may have hundreds of gigabytes."""
    with open_for_reading(path) as file:
        start = file.read(_DIGESTED_BYTES)
        return f"{file.seek(0, os.SEEK_END)}-{hashlib.sha256(start).hexdigest()[:16]}"
