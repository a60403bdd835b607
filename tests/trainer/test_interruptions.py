"""Signals, kills, dead ranks and full disks, with real processes."""

import multiprocessing
import os
import pty
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from harness import ROOT, Job, difference, on_ranks, rows, saved_steps, shell, wait_until
from toy import NOISY, Augmented, Toy, call, fit
from trainer.data import workers

PROGRAM = """
import os, signal, sys, time
from dataclasses import replace
from pathlib import Path
sys.path.insert(0, {tests!r})
from toy import NOISY, Toy
from trainer import DDPTrainer

class Mine(Toy, DDPTrainer):
    def training_step(self, model, batch):
        if self.step == 3 and self.world.rank == 1 and not Path("reached").exists():
            Path("reached").touch()
            {action}
        return super().training_step(model, batch)

Mine.main()
"""
FLAGS = [f"--{name}={value}" for name, value in NOISY.items()]


def write_program(action):
    Path("mine.py").write_text(PROGRAM.format(tests=str(ROOT / "tests"), action=action))
    return ["sh", str(ROOT / "scripts/run_train_ddp.sh"), "--output_dir=run", *FLAGS]


class Waits(Toy):
    """Holds step 3 open until the test has acted."""

    def training_step(self, model, batch):
        if self.step == 3:
            Path(f"reached{self.world.rank}").touch()
            wait_until(Path("go").exists)
        return super().training_step(model, batch)


def start(backend, ranks, task=Waits, **settings):
    job = Job(ranks, call, "fit", backend, task, output_dir="run", **NOISY, **settings)
    wait_until(lambda: len(list(Path().glob("reached*"))) == ranks)
    return job


@pytest.mark.parametrize(
    ("backend", "ranks", "number", "whole_groups"),
    [
        pytest.param("cpu", 1, signal.SIGINT, True, marks=pytest.mark.quick),
        ("ddp", 2, signal.SIGTERM, True),
        ("ddp", 2, signal.SIGUSR1, False),
        ("fsdp", 2, signal.SIGINT, False),
        ("zero3", 2, signal.SIGTERM, False),
        ("zero1", 2, signal.SIGUSR1, True),
    ],
)
def test_a_signal_saves_once_and_exits_non_zero(backend, ranks, number, whole_groups):
    job = start(backend, ranks, num_workers=2)
    if whole_groups:  # each rank leads a group, with its loader workers in it
        for process in job.processes:
            os.killpg(process.pid, number)
    else:
        os.kill(job.processes[-1].pid, number)
    Path("go").touch()
    job.wait().refused("saved at step 3")
    assert saved_steps("run") == [3] and not rows("run", "eval/loss")
    fit(backend, ranks, "run", **NOISY).ok()
    fit(backend, ranks, "whole", **NOISY).ok()
    assert difference("run", "whole") == 0


def test_a_second_ctrl_c_quits_at_once():
    job = start("cpu", 1)
    os.kill(job.processes[0].pid, signal.SIGINT)
    wait_until(lambda: "Ctrl-C again" in Path(job.scratch.name, "0.log").read_text())
    os.kill(job.processes[0].pid, signal.SIGINT)
    assert job.wait(timeout=20).codes == [130]
    assert saved_steps("run") == []


def launch_and_reach(action, *before):
    environment = {**os.environ, "PYTHON": sys.executable, "ENTRY": "mine.py", "NPROC": "2"}
    launcher = subprocess.Popen(
        [*before, *write_program(action)],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    wait_until(lambda: Path("reached").exists() or launcher.poll() is not None)
    return launcher


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM, signal.SIGINT])
@pytest.mark.oldest
def test_the_script_passes_a_signal_on_and_waits_for_the_save(number):
    launcher = launch_and_reach("time.sleep(2)")
    launcher.send_signal(number)
    output, _ = launcher.communicate(timeout=90)
    assert launcher.returncode == 128 + number and "Traceback" not in output, output
    assert saved_steps("run") == [3]


@pytest.mark.slow
@pytest.mark.oldest
def test_under_nohup_a_hang_up_changes_nothing():
    launcher = launch_and_reach("os.kill(os.getpid(), signal.SIGHUP); time.sleep(1)", "nohup")
    launcher.send_signal(signal.SIGHUP)
    output, _ = launcher.communicate(timeout=90)
    assert launcher.returncode == 0 and saved_steps("run")[-1] == 8, output


class LosesItsTerminal(Toy):
    def training_step(self, model, batch):
        if self.step == 3:
            window, terminal = pty.openpty()
            os.dup2(terminal, 1)
            os.close(window)
            signal.raise_signal(signal.SIGHUP)
        return super().training_step(model, batch)


def test_a_hang_up_saves_though_the_terminal_is_gone():
    assert fit("ddp", 2, "run", LosesItsTerminal).codes == [128 + signal.SIGHUP] * 2
    assert saved_steps("run") == [3]


@pytest.mark.slow
@pytest.mark.oldest
def test_a_second_ctrl_c_to_the_launcher_quits_at_once():
    launcher = launch_and_reach("time.sleep(60)")
    launcher.send_signal(signal.SIGINT)
    assert any("Ctrl-C again" in line for line in launcher.stdout)
    assert saved_steps("run") == []
    time.sleep(0.5)
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(timeout=20) != 0 and saved_steps("run") == []


@pytest.mark.slow
def test_a_killed_rank_comes_back_under_max_restarts():
    command = write_program("os.kill(os.getpid(), signal.SIGKILL)")
    command.remove("--output_dir=run")  # even a run without a named folder finds it again
    shell(*command, "--save_every=1", ENTRY="mine.py", NPROC=2, MAX_RESTARTS=1).ok()
    fit("ddp", 2, "whole", **NOISY).ok()
    (folder,) = Path("runs").iterdir()
    assert Path("reached").exists() and difference(folder, "whole") == 0


@pytest.mark.slow
def test_an_exception_on_one_rank_shows_its_traceback():
    outcome = shell(*write_program("1 / 0"), ENTRY="mine.py", NPROC=2, timeout=60)
    assert outcome.codes == [1] and outcome.output.count("Traceback") == 1
    assert "ZeroDivisionError" in outcome.output and "in training_step" in outcome.output


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_rank_ends_the_job(number):
    job = start("ddp", 2, timeout=4)
    os.kill(job.processes[1].pid, number)
    Path("go").touch()
    job.processes[0].join(40)
    job.processes[1].kill()
    assert all(job.wait(timeout=5).codes)


@pytest.mark.slow
def test_the_script_ends_once_a_hung_rank_is_reported():
    command = write_program("time.sleep(600)")
    shell(*command, "--timeout=10", ENTRY="mine.py", NPROC=2).refused("Lost contact")
    assert Path("reached").exists()


class SlowToLoad(Toy):
    def build_dataset(self, split):
        if self.world.rank == 1:
            wait_until(Path("go").exists)
        return super().build_dataset(split)


def test_a_rank_that_stalls_in_build_dataset_is_named_and_waited_for():
    job = Job(3, call, "fit", "ddp", SlowToLoad, output_dir="run", timeout=3)
    log = Path(job.scratch.name, "0.log")
    wait_until(lambda: log.exists() and "3 s for rank 1, which" in log.read_text(), timeout=30)
    Path("go").touch()
    assert "waited" not in job.wait().ok().outputs[2]


class Stalls(Augmented):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        if self.reads > 24 and torch.utils.data.get_worker_info():  # in the fourth batch
            Path("worker.partial").write_text(str(os.getpid()))
            Path("worker.partial").rename("worker")
            time.sleep(120)
        return super().__getitem__(index)


class HasAStalledWorker(Toy):
    def build_dataset(self, split):
        return Stalls(super().build_dataset(split))

    def training_step(self, model, batch):
        if self.step == 3:
            wait_until(Path("worker").exists)
        return super().training_step(model, batch)


def is_running(pid):
    return Path(f"/proc/{pid}/exe").exists()


def stop_beside_a_stalled_worker():
    workers.SECONDS_FOR_WORKERS_TO_END = 0.1
    call("fit", "cpu", HasAStalledWorker, max_epochs=2, num_workers=1, stop_at_step=3)
    assert not multiprocessing.active_children()  # Python would wait for them at exit


def test_a_stalled_loader_worker_does_not_block_the_exit():
    on_ranks(1, stop_beside_a_stalled_worker).ok()


@pytest.mark.skipif(sys.platform != "linux", reason="needs a parent-death signal")
def test_a_stalled_loader_worker_dies_with_its_rank():
    job = Job(1, call, "fit", "cpu", HasAStalledWorker, max_epochs=2, num_workers=1)
    wait_until(Path("worker").exists)
    job.processes[0].kill()
    wait_until(lambda: not is_running(Path("worker").read_text()), timeout=20)
    job.wait()


ORPHAN = """
import os, signal, sys, time
sys.path.insert(0, {tests!r})
print(os.getpid(), file=open("rank", "w"), end="", flush=True)
def kill_the_launcher(moment):
    if moment == {moment!r}:
        os.kill(os.getppid(), signal.SIGKILL)
kill_the_launcher("importing")
from toy import Toy
from trainer import CPUTrainer

class Mine(Toy, CPUTrainer):
    def training_step(self, model, batch):
        kill_the_launcher("training")
        time.sleep(120)

Mine.main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["importing", "training"])
def test_the_cpu_script_leaves_no_orphan(moment):
    Path("mine.py").write_text(ORPHAN.format(tests=str(ROOT / "tests"), moment=moment))
    shell("sh", ROOT / "scripts/run_train_cpu.sh", ENTRY="mine.py", MAX_RESTARTS=1, timeout=100)
    wait_until(lambda: not is_running(Path("rank").read_text()), timeout=5)


class GetsAnotherSignal(Toy):
    def training_step(self, model, batch):
        signal.raise_signal(signal.SIGUSR2)
        return super().training_step(model, batch)


def fit_with_handlers_of_ones_own(backend):
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for number in (signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    before = [signal.getsignal(number) for number in signal.Signals]
    call("fit", backend, GetsAnotherSignal)
    assert [signal.getsignal(number) for number in signal.Signals] == before
    assert signal.set_wakeup_fd(-1) == writer and "GLOO_SOCKET_IFNAME" not in os.environ
    assert os.read(reader, 1)[0] == signal.SIGUSR2


@pytest.mark.parametrize("backend", ["ddp", "fsdp", "zero2"])
def test_fit_leaves_the_callers_signals_and_environment(backend):
    on_ranks(1, fit_with_handlers_of_ones_own, backend).ok()


def test_a_second_run_in_a_live_folder_is_refused():
    job = start("cpu", 1)
    fit("ddp", 2, "run", overwrite=True, **NOISY).refused("Another run is using")
    Path("go").touch()
    job.wait().ok()


class DiesInsideASave(Toy):
    def training_step(self, model, batch):
        if self.step == 4 and self.world.is_main:
            self.checkpoints.wait()
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        return super().training_step(model, batch)


@pytest.mark.parametrize("background", [True, False])
def test_a_kill_inside_a_save_loses_nothing(background):
    settings = dict(save_every=2, background_save=background, **NOISY)
    assert all(fit("ddp", 2, "run", DiesInsideASave, **settings).codes)
    assert saved_steps("run") == [2]
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"step": 5, "tra')
    fit("ddp", 2, "run", **settings).ok()
    fit("ddp", 2, "whole", **settings).ok()
    assert difference("run", "whole") == 0
    assert [row["step"] for row in rows("run", "train/loss")] == list(range(1, 9))
    assert not list(Path("run/checkpoints").glob(".*"))


class RunsOutOfSpace(Toy):
    def training_step(self, model, batch):
        if self.step == 3 and self.world.rank == 1:  # from now on, its writes fail part-way
            self.checkpoints.wait()
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
        return super().training_step(model, batch)


@pytest.mark.parametrize("background", [True, False])
def test_a_failed_write_is_reported_on_every_rank(background):
    settings = dict(save_every=2, keep_last=1, width=64, background_save=background, **NOISY)
    outcome = fit("fsdp", 2, "run", RunsOutOfSpace, **settings).refused()
    assert all("Could not save" in output and "too large" in output for output in outcome.outputs)
    assert os.listdir("run/checkpoints") == ["step-00000002"]
    fit("fsdp", 2, "run", **settings).ok()


def test_an_unwritable_folder_is_reported_on_every_rank():
    Path("file").touch()
    outcome = fit("ddp", 2, "file/run").refused()
    assert all("Cannot make the folder" in output for output in outcome.outputs)
