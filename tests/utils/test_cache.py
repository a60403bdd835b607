"""The data cache on a file system without locks."""

import errno
import fcntl
import os
import shutil

import pytest

from utils.data.cache import cached, file_digest
from utils.data.options import DataError, ReadOptions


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


@pytest.mark.parametrize("as_a_fault_of_the_file", [False, True])
def test_a_full_cache_is_named_with_its_flag(as_a_fault_of_the_file):
    def build(folder):
        try:
            with open("/dev/full", "wb", buffering=0) as file:
                file.write(b"data")
        except OSError as error:
            if as_a_fault_of_the_file:
                raise DataError(f"a.csv cannot be read: {error}") from None
            raise

    with pytest.raises(DataError, match="Cannot write in here: No space.*--cache_dir"):
        cached(ReadOptions(cache_dir="here"), "kind", "key", build)


def test_a_file_that_is_replaced_with_its_size_and_date_kept_is_read_again(tmp_path):
    data, newer = tmp_path / "data.txt", tmp_path / "newer.txt"
    data.write_text("old")
    newer.write_text("new")
    shutil.copystat(data, newer)
    before = file_digest(data)
    newer.replace(data)
    assert file_digest(data) != before
