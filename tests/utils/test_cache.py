"""The data cache on a file system without locks."""

import errno
import fcntl
import os
import shutil

import pytest

from utils.data.cache import cached, file_digest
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


def test_a_file_that_is_replaced_with_its_size_and_date_kept_is_read_again(tmp_path):
    data, newer = tmp_path / "data.txt", tmp_path / "newer.txt"
    data.write_text("old")
    newer.write_text("new")
    shutil.copystat(data, newer)
    before = file_digest(data)
    newer.replace(data)
    assert file_digest(data) != before
