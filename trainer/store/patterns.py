"""Names that stand for several files: globs, and ranges such as part-{000..127}.tar."""

import glob
import os
import re
from collections.abc import Iterable

from .path import StorePath, locate

_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")


def expand_ranges(pattern: str) -> list[str]:
    """As a shell would: both ends count, and leading zeros set the width."""
    found = _RANGE.search(pattern)
    if not found:
        return [pattern]
    width = len(found[1]) if found[1].startswith("0") else 0
    numbers = range(int(found[1]), int(found[2]) + 1)
    endings = expand_ranges(pattern[found.end() :])
    return [f"{pattern[: found.start()]}{n:0{width}d}{end}" for n in numbers for end in endings]


def matching_files(pattern: str) -> list[str]:
    """On a disk or in a store. A range's names count whether their files are there or not."""
    return [name for each in expand_ranges(pattern) for name in _globbed(each)]


def _globbed(pattern: str) -> list[str]:
    place = locate(pattern)
    is_link = isinstance(place, StorePath) and place.is_link
    if is_link or not re.search(r"[*?[]", pattern):
        return [str(place)]
    if not isinstance(place, StorePath):
        return sorted(filter(os.path.isfile, glob.glob(str(place), recursive=True)))
    folder, rest = split_at_glob(place)
    return [str(folder / name) for name in names_matching(rest, folder.files())]


def split_at_glob(place: StorePath) -> tuple[StorePath, str]:
    """The last folder whose name is plain, and the pattern from there on."""
    plain = re.split(r"[*?[{]", place.url)[0].rpartition("/")[0]
    return StorePath(plain), place.url.removeprefix(f"{plain}/")


def names_matching(pattern: str, names: Iterable[str]) -> list[str]:
    from fsspec.utils import glob_translate

    matching = re.compile("|".join(map(glob_translate, expand_ranges(pattern))))
    return sorted(filter(matching.match, names))
