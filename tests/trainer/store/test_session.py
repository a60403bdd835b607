"""What a run knows of a store ends with the run."""

import atexit
import threading
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from torch.utils.data import DataLoader

from tiny import Config, Tiny, launch
from trainer import TrainerError, local_copy
from trainer.store import client
from trainer.store.path import StorePath


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    return f"memory://{tmp_path.name}"


def store(url, content):
    fsspec.filesystem("memory").pipe(url, content)


def read(url):
    return Path(local_copy(url)).read_bytes()


def go_down(monkeypatch):
    def fail(*args, **kwargs):
        raise ConnectionError("down")

    monkeypatch.setattr(MemoryFileSystem, "info", fail)
    monkeypatch.setattr(MemoryFileSystem, "pipe_file", fail)
    monkeypatch.setattr(client, "FIRST_CONTACT_SECONDS", 0.01)


def test_a_copy_is_fixed_for_all_threads_of_a_run_and_no_longer(url):
    file = f"{url}/a.txt"
    seen = []

    def look_twice():
        store(file, b"one")
        seen.append(read(file))
        store(file, b"two")
        launch(output_dir="inner")
        thread = threading.Thread(target=lambda: seen.append(read(file)))
        thread.start()
        thread.join()

    launch(when={"step 2": look_twice})
    assert seen == [b"one", b"one"]
    assert read(file) == b"two"


def test_a_loader_worker_without_a_session_asks_the_store_once(url):
    def store_and_read(content):
        store(f"{url}/a.txt", content)
        return read(f"{url}/a.txt")

    options = dict(batch_size=None, num_workers=1, multiprocessing_context="fork")
    loader = DataLoader([b"one", b"two"], collate_fn=store_and_read, **options)
    assert list(loader) == [b"one", b"one"]


def test_each_run_connects_once_and_anew(url, monkeypatch):
    opened = []
    url_to_fs = fsspec.core.url_to_fs

    def recording(bucket, **options):
        opened.append(bucket)
        return url_to_fs(bucket, **options)

    monkeypatch.setattr(fsspec.core, "url_to_fs", recording)
    launch(output_dir=f"{url}/first")
    launch(output_dir=f"{url}/second")
    assert opened == [url, url]


def test_the_timeout_is_the_runs_and_that_of_its_later_uploads_only(url, monkeypatch):
    made = Tiny(Config(output_dir=f"{url}/run", store_timeout=0.2, loggers=[]))
    made.fit()
    late = made.output_dir / "late.txt"
    late.touch()
    go_down(monkeypatch)
    with pytest.raises(TrainerError, match=r"kept failing for 0\.2 s"):
        made.run_folder.upload()
    with pytest.raises(TrainerError, match=r"kept failing for 0\.01 s"):
        local_copy(f"{url}/a.txt")
    late.unlink()


def test_downloaded_weights_are_deleted_when_the_run_ends(url):
    launch()
    store(f"{url}/model.safetensors", Path("run/model.safetensors").read_bytes())
    launch(output_dir="next", init_from=f"{url}/model.safetensors")
    assert not list(Path("cache").glob("scratch/*/file"))


def test_a_sweep_adds_no_exit_hooks(url, monkeypatch):
    launch(output_dir=f"{url}/first")
    hooks = []
    monkeypatch.setattr(atexit, "register", hooks.append)
    launch(output_dir=f"{url}/second")
    assert hooks == []


def test_a_run_whose_lease_was_taken_uploads_nothing_more(url):
    run = StorePath(f"{url}/run")
    made = Tiny(Config(output_dir=run.url, loggers=[]))

    def lose_the_lease(place):
        if place == "step 2":
            (run / ".lease/00000009-other").write_bytes(b"{}")
            (made.output_dir / "note.txt").touch()
            made.run_folder.upload()

    made.at = lose_the_lease
    with pytest.raises(TrainerError, match="taken the run over"):
        made.fit()
    assert not (run / "note.txt").exists()
