"""A run holds its folder's lock for just as long as it lives."""

import fcntl
import multiprocessing
import os
import shutil
import signal
import time
from pathlib import Path

import pytest

from harness import Job, on_ranks, wait_until
from tiny import launch
from trainer import TrainerError


def test_a_copy_of_the_folder_from_inside_the_run_leaves_it_locked():
    def back_up_and_launch_again():
        shutil.copytree("run", "backup")
        second = on_ranks(1, launch)
        assert "Another run is using" in second.output

    launch(when={"step 2": back_up_and_launch_again})


def test_a_second_run_in_the_same_process_is_refused_until_the_first_has_ended():
    def launch_again():
        for _ in range(2):  # The first refusal must not release the lock.
            with pytest.raises(TrainerError, match="Another run is using"):
                launch()

    launch(stop_at_step=2, when={"step 2": launch_again})
    launch()


def test_a_launch_of_an_earlier_release_is_kept_out():
    def lock_as_it_did():
        with Path("run/.lock").open("w") as file, pytest.raises(BlockingIOError):
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    launch(when={"step 2": lock_as_it_did})


def linger():
    Path("worker-started").touch()
    time.sleep(60)


def die_and_leave_a_worker():
    def die():
        worker = multiprocessing.get_context("fork").Process(target=linger)
        worker.start()
        Path("worker-pid").write_text(str(worker.pid))
        wait_until(Path("worker-started").exists)
        os.kill(os.getpid(), signal.SIGKILL)

    launch(when={"step 2": die})


def test_a_worker_that_outlives_a_kill_does_not_keep_the_lock():
    job = Job(1, die_and_leave_a_worker)
    wait_until(lambda: job.processes[0].exitcode is not None)
    try:
        launch()
    finally:
        os.kill(int(Path("worker-pid").read_text()), signal.SIGKILL)
        job.wait()
