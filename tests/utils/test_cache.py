"""The data cache on a file system without locks."""

import errno
import fcntl
import os

import pytest

from utils.data.cache import cached
from utils.data.options import ReadOptions


@pytest.mark.quick
def test_without_locks_the_first_of_two_builders_is_kept(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def fast(folder):
        (folder / "data").write_text("fast")
        return {"by": "fast"}

    def slow(folder):
        (folder / "data").write_text("slower")
        cached(ReadOptions(), "kind", "key", fast)
        assert (folder / "data").read_text() == "slower"
        return {"by": "slow"}

    monkeypatch.setattr(fcntl, "lockf", unsupported)
    folder, result = cached(ReadOptions(), "kind", "key", slow)
    assert result == {"by": "fast"} and (folder / "data").read_text() == "fast"
    assert not [name for name in os.listdir(folder.parent) if "partial" in name]

    (folder / "data").write_text("damaged")
    assert (cached(ReadOptions(), "kind", "key", fast)[0] / "data").read_text() == "fast"
