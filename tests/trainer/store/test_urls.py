"""URLs that need no server."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

import fsspec
import pytest

import trainer
from harness import free_port, on_ranks, shell
from toy import NOISY, Config, Toy, call, fit
from trainer.store import lease, s3
from trainer.store.path import StorePath
from utils.data.options import DataError, ReadOptions
from utils.data.sources import resolve


def stop_and_continue(url):
    call("fit", "cpu", output_dir=url, stop_at_step=3, **NOISY)
    return call("fit", "cpu", output_dir=url)["eval/loss"]


@pytest.mark.parametrize("url", ["memory://runs/one", "file://{}/run"])
def test_other_protocols_resume_bit_for_bit(url, tmp_path):
    expected = fit("cpu", 1, "unbroken", **NOISY).ok().results[0]["eval/loss"]
    outcome = on_ranks(1, stop_and_continue, url.format(tmp_path)).ok()
    assert outcome.results == [expected] and "after step 3" in outcome.output
    assert not list(Path().glob("*:"))


@dataclass
class WithLinks(Config):
    links: list[str] = field(default_factory=list)


class Linked(Toy):
    config_class = WithLinks


def test_a_signed_link_in_a_tasks_own_setting_is_not_stored_and_is_asked_for():
    links = ["https://host/a.txt?Expires=1&Signature=hunter2"]
    fit("cpu", 1, "run", Linked, links=links, stop_at_step=1).ok()
    for path in filter(Path.is_file, Path("run").rglob("*")):
        assert b"hunter2" not in path.read_bytes(), path
    assert "secret in --links" in fit("cpu", 1, "run", Linked, stop_at_step=2).ok().output
    signed_again = ["https://host/a.txt?Expires=2&Signature=other"]
    assert "links" not in fit("cpu", 1, "run", Linked, links=signed_again).ok().output
    assert "hunter2" not in str(trainer.TrainerError(f"Cannot read {links[0]}."))


def test_what_a_program_writes_between_calls_is_kept_and_after_them_is_reported():
    Path("program.py").write_text(
        """
import fsspec, toy, trainer
class Task(toy.Toy, trainer.CPUTrainer): ...
def make():
    return Task(toy.Config(output_dir="memory://runs/one", max_steps=1, loggers=[]))
first = make()
first.fit()
(first.output_dir / "between.txt").write_text("kept")
make().evaluate()
first.evaluate()
assert (first.output_dir / "between.txt").read_text() == "kept"
assert fsspec.filesystem("memory").cat("runs/one/between.txt") == b"kept"
(first.output_dir / "sent.txt").touch()
first.run_folder.upload()
(first.output_dir / "late.txt").touch()
"""
    )
    output = shell(sys.executable, "program.py", PYTHONPATH=os.environ["PYTHONPATH"]).ok().output
    assert "Warning: late.txt never reached memory://runs/one" in output
    assert [path.name for path in Path("cache/unsent").glob("one-*/*")] == ["late.txt"]


class ReadsAFile(Toy):
    def prepare_data(self):
        trainer.local_copy(self.config.train_data)


def change_data_and_continue():
    store = fsspec.filesystem("memory")
    settings = dict(output_dir="run", train_data="memory://data/a.txt")
    for step, content in enumerate([b"one", b"one", b"two"], 1):
        store.pipe("data/a.txt", content)
        call("fit", "cpu", ReadsAFile, stop_at_step=step, **settings)


def test_changed_data_in_a_store_is_refused_as_on_a_disk():
    on_ranks(1, change_data_and_continue).refused("step-00000002", "train dataset has changed")
    assert trainer.local_copy(Path("a.txt")) == "a.txt"


def test_a_renewal_that_arrives_after_the_next_holder_has_ended_wins_nothing_back(monkeypatch):
    monkeypatch.setattr(lease, "SECONDS_TO_EXPIRE", 0.03)
    place = StorePath("memory://runs/taken-over")
    with lease.Lease(place) as first:
        renewal = first.own.read_bytes()
        with lease.Lease(place):
            pass
        first.own.write_bytes(renewal)
        with pytest.raises(trainer.TrainerError, match="taken the run over"):
            first.confirm()


def test_a_newcomer_that_backs_off_does_not_hide_the_holder(monkeypatch):
    monkeypatch.setattr(lease, "SECONDS_TO_RENEW", 0.02)
    monkeypatch.setattr(lease, "SECONDS_TO_EXPIRE", 3)
    place = StorePath("memory://runs/contended")
    with lease.Lease(place) as holder:
        holder.own.with_name("00000000-zzz").write_bytes(b"null")
        with pytest.raises(trainer.TrainerError, match="Another run is using"), lease.Lease(place):
            pass


def test_a_failed_download_names_the_link_without_its_signature():
    link = f"http://127.0.0.1:{free_port()}/a.csv"
    with pytest.raises(DataError, match=f"Cannot download {link}: "):
        resolve(f"{link}?sig=hunter2", ReadOptions(cache_dir="cache"))


def test_a_huge_file_is_uploaded_in_as_many_parts_as_s3_takes():
    size = 500 * 2**30
    assert size / s3.part_bytes_for(size) <= 10_000
