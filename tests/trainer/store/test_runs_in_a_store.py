"""Runs whose --output_dir is on a real S3 server, each launch on machines of its own."""

import itertools
import json
import os
import signal
import time
from pathlib import Path

import pytest
import torch

import trainer
from bucket import launch, machines, start
from harness import ROOT, difference, free_port, on_ranks, run_script, series, wait_until
from s3_server import KEY, SECRET
from toy import Toy, call, fit, plain_loop
from trainer.store import lease
from trainer.store.path import StorePath, locate

pytestmark = pytest.mark.slow
IN_ORDER = dict(sampler="sequential", max_epochs=2)


def scratch_files():
    return [path for path in Path().glob("machine-*/cache/scratch/*/**/*") if path.is_file()]


class KeepsNotes(Toy):
    def prepare_data(self):
        (self.output_dir / "prepared.txt").write_text(f"for {self.backend}")
        (self.output_dir / "empty").mkdir(exist_ok=True)

    def build_model(self):
        assert (self.output_dir / "prepared.txt").read_text() == f"for {self.backend}"
        assert (self.output_dir / "empty").is_dir()
        with (self.output_dir / f"rank-{self.world.rank}.txt").open("a") as file:
            file.write(f"{self.backend} ")
        return super().build_model()

    def predict_step(self, model, batch):
        return {"id": batch["id"]}


def test_a_run_moves_between_machines_and_backends_that_share_no_disk(bucket):
    first = launch("fsdp", 2, bucket.url, KeepsNotes, stop_at_step=3, **IN_ORDER).ok()
    assert f"--output_dir {bucket.url}" in first.output
    assert "checkpoints/step-00000003/model-00001.safetensors" in bucket.names()
    second = launch("zero3", 3, bucket.url, KeepsNotes, on=machines(2), stop_at_step=6).ok()
    assert f"after step 3, from {bucket.url}/checkpoints/step-00000003" in second.output
    launch("cpu", 1, bucket.url, KeepsNotes).ok()

    weights, losses = plain_loop()
    assert difference(bucket.copy(), weights) < 1e-5
    assert series("copy", "train/loss") == pytest.approx(losses, abs=1e-5)
    assert bucket.read("rank-1.txt") == b"fsdp deepspeed " and bucket.steps() == [6, 8]
    assert not list(Path().rglob("s3:*"))
    bucket.assert_tidy()

    scores = launch("ddp", 2, bucket.url, KeepsNotes, "evaluate", mode="eval").ok().results[0]
    assert json.loads(bucket.read("eval.json")) == {"step": 8, **scores}
    copied = on_ranks(1, call, "evaluate", "cpu", output_dir="copy").ok().results[0]
    assert copied == pytest.approx(scores)
    launch("cpu", 1, bucket.url, KeepsNotes, "predict", mode="predict").ok()
    assert bucket.read("predictions.csv").split()[-1] == b"6"
    assert "already finished" in launch("cpu", 1, bucket.url).ok().output


def test_a_run_that_was_copied_to_a_store_is_a_source_and_can_be_continued(bucket):
    fit("cpu", 1, "local", sampler="sequential", max_epochs=1).ok()
    for path in filter(Path.is_file, Path("local").rglob("*")):
        bucket.write(str(path.relative_to("local")), path.read_bytes())
    expected = plain_loop()[0]
    fit("ddp", 2, "branch", resume_from=bucket.url + "/", max_epochs=2).ok()
    assert difference("branch", expected) < 1e-5
    for name in ("", "/checkpoints/step-00000004", "/model.safetensors"):
        settings = dict(sampler="sequential", max_epochs=1, overwrite=True)
        fit("cpu", 1, "warm", init_from=bucket.url + name, **settings).ok()
        assert difference("warm", expected) < 1e-5
    fit("cpu", 1, "none", init_from=bucket.url + "-x").refused(f"no checkpoint in {bucket.url}-x")
    launch("cpu", 1, bucket.url, init_from=bucket.url, overwrite=True).refused("would delete")
    launch("cpu", 1, bucket.url, max_epochs=2).ok()
    assert difference(bucket.copy(), expected) < 1e-5


def test_the_best_checkpoint_is_kept_and_read_back_from_the_store(bucket):
    settings = dict(monitor="eval/loss", monitor_mode="max", use_best=True, keep_last=1)
    fit("cpu", 1, "local", max_epochs=3, **settings).ok()
    launch("ddp", 2, bucket.url, max_epochs=3, **settings).ok()
    assert bucket.steps() == [4, 12] and difference(bucket.copy(), "local") < 1e-5
    bucket.assert_tidy()


def dies_at_write(method, *args, write, **settings):
    """As by kill -9, just before that change to the store."""
    writes = itertools.count(1)

    def counted(original):
        def change(self, *args, **kwargs):
            if ".lease" not in self.url and next(writes) == write:
                os.kill(os.getpid(), signal.SIGKILL)
            return original(self, *args, **kwargs)

        return change

    for name in ("upload", "write_bytes", "unlink", "copy_to"):
        setattr(StorePath, name, counted(getattr(StorePath, name)))
    return call(method, *args, **settings)


class Shrinks(trainer.Callback):
    def on_evaluate(self, trainer, metrics):
        with torch.no_grad():
            trainer.model.temperature.mul_(0.9)


class SavesTwice(Toy):
    """Before and after each evaluation, with other weights."""

    def build_callbacks(self):
        return [Shrinks()]


@pytest.mark.parametrize("every", [7, pytest.param(1, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_kill_before_any_write_loses_no_checkpoint(bucket, overwrite, every):
    settings = dict(IN_ORDER, monitor="eval/loss", keep_last=1, background_save=False)
    fit("cpu", 1, "unbroken", SavesTwice, **settings).ok()
    old_settings = dict(settings, max_epochs=3, learning_rate=0.05, keep_last=0)
    fit("cpu", 1, "old", SavesTwice, **old_settings).ok()
    prefix = bucket.prefix
    for write in itertools.count(2, every):
        bucket.prefix = f"{prefix}-{write}"
        url = f"s3://bucket/{bucket.prefix}"
        for path in filter(Path.is_file, Path("old").rglob("[!.]*")) if overwrite else ():
            bucket.write(str(path.relative_to("old")), path.read_bytes())
        dying = dict(run=dies_at_write, write=write, overwrite=overwrite)
        if launch("cpu", 1, url, SavesTwice, **dying, **settings).codes == [0]:
            break
        had = bucket.steps()
        is_aside = bool(bucket.names(".replaced"))
        assert had or is_aside or not overwrite
        # With no settings, it continues whichever run the store holds.
        output = (
            launch("cpu", 1, url, SavesTwice, **({} if had or is_aside else settings)).ok().output
        )
        assert "damage" not in output and "Waiting" not in output
        assert bool(had or is_aside) == ("resuming" in output or "already finished" in output)
        is_old = "learning_rate 0.05" in output
        assert difference(bucket.copy(), "old" if is_old else "unbroken") == 0, write
        assert len(series("copy", "train/loss")) == (12 if is_old else 8), write
        assert bucket.steps() in ([[4, 8, 12]] if is_old else [[8], [4, 8]]), write
        bucket.assert_tidy()
    assert write > 20


def test_a_kill_inside_a_large_upload_leaves_no_parts_behind(bucket):
    def unfinished():
        listing = bucket.client.list_multipart_uploads(Bucket="bucket", Prefix=bucket.prefix)
        return listing.get("Uploads", [])

    settings = dict(width=1300, max_steps=2, save_every=1, learning_rate=1e-3)
    job = start("cpu", 1, bucket.url, **settings)
    wait_until(unfinished)
    os.kill(job.processes[0].pid, signal.SIGKILL)
    job.wait()
    assert unfinished()
    assert "damage" not in launch("cpu", 1, bucket.url, **settings).ok().output
    assert not unfinished()
    bucket.assert_tidy()


def test_a_damaged_checkpoint_is_set_aside(bucket):
    launch("cpu", 1, bucket.url, stop_at_step=6, **IN_ORDER).ok()
    key = "checkpoints/step-00000006/model-00000.safetensors"
    bucket.write(key, bucket.read(key)[:-1] + b"?")
    output = launch("ddp", 2, bucket.url).ok().output
    assert "model-00000.safetensors fails its checksum. Using step-00000004" in output
    assert len(bucket.names("checkpoints/damaged-step-00000006")) == 3
    assert difference(bucket.copy(), plain_loop()[0]) < 1e-5


class DeletesAFile(Toy):
    def prepare_data(self):
        (self.output_dir / "stale.txt").unlink()


def test_files_that_are_not_a_runs_are_left_alone(bucket):
    bucket.write("checkpoints/step-00000001/theirs.bin", b"theirs")
    launch("cpu", 1, bucket.url, overwrite=True).refused("holds checkpoints, but no run")
    assert bucket.names() == ["checkpoints/step-00000001/theirs.bin"]
    url = f"{bucket.url}/run"
    bucket.write("run/notes.txt", b"mine")
    bucket.write("run-2/run.json", b"another's")
    launch("cpu", 1, url, max_epochs=3).ok()
    bucket.write("run/stale.txt", b"")
    launch("ddp", 2, url, DeletesAFile, overwrite=True, **IN_ORDER).ok()
    assert not bucket.names("run/stale.txt")
    assert difference(bucket.copy() / "run", plain_loop()[0]) < 1e-5
    assert bucket.read("run/notes.txt") == b"mine" and bucket.read("run-2/run.json") == b"another's"
    assert not bucket.names("run/checkpoints/step-00000012")


class Pauses(Toy):
    """In step 6, until the test has acted."""

    def training_step(self, model, batch):
        if self.step == 6 and not Path("../go").exists():
            self.checkpoints.wait()
            Path(f"../reached{self.world.rank}").touch()
            wait_until(Path("../go").exists)
        return super().training_step(model, batch)


def paused(backend, ranks, url, **settings):
    job = start(backend, ranks, url, Pauses, **IN_ORDER, **settings)
    wait_until(lambda: len(list(Path().glob("reached*"))) == ranks)
    return job


def from_afar(*args, **settings):
    lease._machine = lambda: None
    return call(*args, **settings)


def test_a_live_run_holds_the_lease_and_a_frozen_one_loses_it(bucket):
    first = paused("cpu", 1, bucket.url)
    launch("ddp", 2, bucket.url, run=from_afar).refused("Another run is using", bucket.url)
    launch("cpu", 1, bucket.url, method="evaluate", mode="eval").ok()

    os.kill(first.processes[0].pid, signal.SIGSTOP)
    assert "Waiting up to" in launch("cpu", 1, bucket.url, run=from_afar).ok().output
    finished = {key: bucket.read(key) for key in bucket.names()}
    Path("go").touch()
    os.kill(first.processes[0].pid, signal.SIGCONT)
    first.wait().refused("another has taken the run over")
    assert finished == {key: bucket.read(key) for key in bucket.names()}
    assert difference(bucket.copy(), plain_loop()[0]) < 1e-5


def held_up_in_an_upload(*args, **settings):
    upload = StorePath.upload

    def late(self, source):
        if "step-00000008" in self.url and not Path("../go").exists():
            Path(f"../reached{os.getpid()}").touch()
            wait_until(Path("../go").exists)
        upload(self, source)

    StorePath.upload = late
    return from_afar(*args, **settings)


def test_no_rank_uploads_once_another_launch_has_taken_over(bucket):
    first = start("fsdp", 2, bucket.url, run=held_up_in_an_upload, **IN_ORDER)
    wait_until(lambda: len(list(Path().glob("reached*"))) == 2)
    os.kill(first.processes[0].pid, signal.SIGSTOP)
    launch("ddp", 2, bucket.url, run=from_afar, learning_rate=0.01).ok()
    finished = {key: bucket.read(key) for key in bucket.names()}
    Path("go").touch()
    os.kill(first.processes[0].pid, signal.SIGCONT)
    first.wait().refused("another has taken the run over")
    assert finished == {key: bucket.read(key) for key in bucket.names()}
    assert "Waiting" not in launch("cpu", 1, bucket.url, run=from_afar).ok().output


def contend(url):
    lease.SECONDS_TO_RENEW, lease.SECONDS_TO_EXPIRE = 0.2, 3
    place = locate(url)
    place.files()
    torch.distributed.init_process_group("gloo")
    torch.distributed.barrier()
    try:
        with lease.Lease(place) as held:
            torch.distributed.barrier()
            held.confirm()
            return True
    except trainer.TrainerError:
        torch.distributed.barrier()
        return False


def test_of_launches_that_start_together_one_gets_the_lease(bucket):
    assert sorted(on_ranks(4, contend, bucket.url).ok().results) == [False, False, False, True]


def test_a_short_outage_is_retried_and_a_long_one_ends_every_rank(bucket):
    other = f"{bucket.url}/impatient"
    patient = paused("ddp", 2, bucket.url)
    for path in Path().glob("reached*"):
        path.unlink()
    impatient = paused("fsdp", 2, other, store_timeout=1, on=machines(AWS_MAX_ATTEMPTS="1"))
    bucket.server.kill()
    try:
        Path("go").touch()
        outputs = impatient.wait().refused().outputs
    finally:
        bucket.server.start()
    for output in outputs:
        assert output.count("Error:") == 1 and "s3://bucket kept failing for 1 s" in output
    patient.wait().ok()
    assert "after step 4" in launch("cpu", 1, other).ok().output
    for run in (bucket.copy(), "copy/impatient"):
        assert difference(run, plain_loop()[0]) < 1e-5


def test_a_frozen_server_ends_an_upload_with_the_same_message(bucket):
    job = start("cpu", 1, bucket.url, run=frozen_in_an_upload, server=bucket.server.process.pid)
    try:
        job.wait().refused("s3://bucket kept failing for 1 s (it does not answer)")
    finally:
        bucket.server.process.send_signal(signal.SIGCONT)
    assert "damage" not in launch("cpu", 1, bucket.url, **IN_ORDER).ok().output


def frozen_in_an_upload(*args, server, **settings):
    upload = StorePath.upload

    def frozen(self, source):
        if "step-00000008" in self.url:
            self._guard()
            os.kill(server, signal.SIGSTOP)
        upload(self, source)

    StorePath.upload = frozen
    return call(*args, store_timeout=1, **IN_ORDER, **settings)


def with_slow_uploads(*args, **settings):
    upload = StorePath.upload

    def slowly(self, source):
        if "checkpoints" in self.url:
            staged = list(Path("cache/scratch").rglob("*.safetensors"))
            assert len(staged) == 1, staged
            Path("../uploading").touch()
            time.sleep(0.5)
        upload(self, source)

    StorePath.upload = slowly
    return call(*args, **settings)


def test_a_slow_store_fills_no_disk_and_a_signal_waits_for_it(bucket):
    settings = dict(save_every=1, keep_last=0, max_epochs=100, run=with_slow_uploads)
    job = start("ddp", 2, bucket.url, **settings)
    wait_until(lambda: len(bucket.steps()) > 1)
    os.kill(job.processes[1].pid, signal.SIGTERM)
    outcome = job.wait()
    assert outcome.codes == [143, 143], outcome.output
    assert f"saved at step {bucket.steps()[-1]}." in outcome.output
    assert not [path for path in scratch_files() if path.suffix == ".safetensors"]
    bucket.assert_tidy()


def test_what_a_killed_launch_left_on_its_disk_goes_with_the_next(bucket):
    machine = machines()
    job = paused("cpu", 1, bucket.url, on=machine)
    os.kill(job.processes[0].pid, signal.SIGKILL)
    job.wait()
    left = scratch_files()
    launch("cpu", 1, bucket.url, on=machine).ok()
    assert left and not any(path.exists() for path in left)


def without_s3fs(*args, **settings):
    import sys

    sys.modules["s3fs"] = None
    return call(*args, **settings)


@pytest.mark.parametrize(
    ("url", "environment", "words"),
    [
        ("s3://no-such-bucket/run", {}, "Check the bucket's name"),
        ("", {"AWS_SECRET_ACCESS_KEY": "hunter2"}, "Check the credentials"),
        ("", {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "Check the credentials"),
        ("", {"AWS_ENDPOINT_URL": "closed", "AWS_MAX_ATTEMPTS": "1"}, "the store's endpoint"),
        ("s3://key:hunter2/x@bucket/run", {}, "holds a password"),
        ("s3://bucket/run?secret=hunter2", {}, "holds a password"),
        ("s4://bucket/run", {}, "Protocol not known"),
        ("", {"SAMESTEP_INSTALLER": ""}, "pip install '.[s3]'"),
    ],
)
def test_a_store_that_cannot_be_used_gets_one_message_on_each_rank(bucket, url, environment, words):
    if "AWS_ENDPOINT_URL" in environment:
        environment = {**environment, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"}
    run = without_s3fs if "SAMESTEP_INSTALLER" in environment else call
    outcome = launch("ddp", 2, url or bucket.url, on=machines(**environment), run=run).refused()
    assert all(output.count("Error:") == 1 and words in output for output in outcome.outputs)
    assert "hunter2" not in outcome.output and not bucket.names()
    assert [each["Name"] for each in bucket.client.list_buckets()["Buckets"]] == ["bucket"]


def test_wrong_credentials_on_one_node_are_reported_on_all(bucket):
    right = machines()
    wrong = machines(AWS_SECRET_ACCESS_KEY="hunter2")
    outcome = launch("ddp", 2, bucket.url, on=lambda rank: (wrong if rank else right)(rank))
    assert all("Check the credentials" in output for output in outcome.refused().outputs)
    assert "On rank 1" in outcome.outputs[0]


def test_the_data_flags_take_urls_and_no_credential_is_logged_or_stored(bucket):
    lines = (ROOT / "raw_data/jfk_weather.csv").read_bytes().splitlines(keepends=True)
    Path("data").mkdir()
    for name, part in {"1.csv": lines[1:400], "2.csv": lines[400:800]}.items():
        Path("data", name).write_bytes(content := b"".join([lines[0], *part]))
        bucket.write(f"data/{name}", content)
    signed = bucket.client.generate_presigned_url(
        "get_object", {"Bucket": "bucket", "Key": f"{bucket.prefix}/data/2.csv"}
    )
    flags = ["--target_column=temp", "--max_steps=3"]
    local = ["--train_data=data", "--eval_data=data/2.csv", "--output_dir=local"]
    run_script("cpu_train.py", *flags, *local).ok()
    flags += [f"--train_data={bucket.url}/data/*.csv", f"--eval_data={signed}"]
    bucket.write("settings.yaml", b"loggers: [wandb]")
    flags += ["-c", f"{bucket.url}/settings.yaml"]
    output = run_script("cpu_train.py", *flags, f"--output_dir={bucket.url}/run").ok().output
    assert f"first fetch {bucket.url}/run/wandb" in output
    assert difference(bucket.copy() / "run", "local") == 0
    assert f"train data: {bucket.url}/data/*.csv" in output
    signature = signed.partition("Signature=")[2].partition("&")[0]
    for name, text in {"": output.encode(), **{k: bucket.read(k) for k in bucket.names()}}.items():
        assert KEY.encode() not in text, name
        assert SECRET.encode() not in text, name
        assert signature.encode() not in text, name


def copied_files(source):
    path = Path(trainer.local_copy(source))
    files = [path] if path.is_file() else path.rglob("*")
    return {file.name: file.read_bytes() for file in files if file.is_file()}


def test_a_local_copy_follows_the_store_past_one_page_of_its_listing(bucket):
    bucket.write("few/a[1] é.txt", b"first")
    bucket.write("few/sub/b.txt", b"b")
    assert on_ranks(2, copied_files, f"{bucket.url}/few").ok().results[1] == {
        "a[1] é.txt": b"first",
        "b.txt": b"b",
    }
    bucket.write("few/a[1] é.txt", b"other")
    bucket.client.delete_object(Bucket="bucket", Key=f"{bucket.prefix}/few/sub/b.txt")
    for source in ("few", "few/a[1] é.txt"):
        found = on_ranks(1, copied_files, f"{bucket.url}/{source}").ok().results
        assert found == [{"a[1] é.txt": b"other"}]
    for number in range(1005):  # S3 lists 1,000 keys at a time
        bucket.write(f"many/{number}", b"")
    assert len(on_ranks(1, locate(f"{bucket.url}/many").files).ok().results[0]) == 1005
