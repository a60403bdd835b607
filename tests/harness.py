"""Run a function or a script on real ranks.

The ranks are forked from a server that has imported the engines, so a launch takes a fraction of
a second where a new interpreter would take ten.
"""

import json
import multiprocessing
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

ROOT = Path(__file__).resolve().parent.parent
IS_FOR_GPUS = "SAMESTEP_TEST_GPUS" in os.environ
"""Under `scripts/test.sh -m gpu`, also on a machine that has none."""
GPUS = int(os.environ.get("SAMESTEP_TEST_GPUS", 0))

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["preload"])
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests")])


def with_marks(cases, **marked):
    """Cases for `parametrize`. `slow=[...]` gives that mark to the listed ones, and so on."""
    cases = list(cases)
    for mark, chosen in marked.items():
        unknown = [case for case in chosen if case not in cases]
        assert not unknown, f"{unknown} should be marked {mark}, but are not among the cases"
    parameters = []
    for case in cases:
        values = case if isinstance(case, tuple) else (case,)
        marks = [getattr(pytest.mark, mark) for mark, chosen in marked.items() if case in chosen]
        parameters.append(pytest.param(*values, marks=marks))
    return parameters


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank_main(function, args, kwargs, environment, folder, scratch, rank):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    multiprocessing.set_start_method("fork", force=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    log = os.open(f"{scratch}/{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    result = function(*args, **kwargs)
    Path(scratch, f"{rank}.result").write_bytes(pickle.dumps(result))
    sys.stdout.flush()
    if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
        if GPUS:
            torch.cuda.synchronize()
        # Over gloo, as a rank can pass NCCL's barrier and exit while the others still need it.
        group = torch.distributed.new_group(backend="gloo") if IS_FOR_GPUS else None
        torch.distributed.all_reduce(torch.zeros(1), group=group)
    os._exit(0)


@dataclass
class Outcome:
    codes: list
    outputs: list
    results: list

    @property
    def output(self):
        return "\n".join(self.outputs)

    def ok(self):
        assert not any(self.codes), f"exit codes {self.codes}\n{self.output}"
        assert not (GPUS and " on cpu, " in self.output), f"it used no GPU\n{self.output}"
        return self

    def refused(self, *words):
        """Every rank failed, and said why without a traceback."""
        assert all(self.codes), f"exit codes {self.codes}\n{self.output}"
        assert "Traceback" not in self.output, self.output
        for word in words:
            assert word in self.output, self.output
        return self


class Job:
    def __init__(self, ranks, function, *args, rank_environment=lambda rank: {}, **kwargs):
        self.scratch = tempfile.TemporaryDirectory()
        port = free_port()
        self.processes = []
        for rank in range(ranks):
            environment = dict(os.environ)
            if ranks > 1:
                environment.update(
                    RANK=str(rank),
                    LOCAL_RANK="0",  # so that each rank reports an error at once
                    WORLD_SIZE=str(ranks),
                    MASTER_ADDR="127.0.0.1",
                    MASTER_PORT=str(port),
                    GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0",
                )
            if ranks <= GPUS:
                environment.update(LOCAL_RANK=str(rank))
            elif GPUS:  # NCCL lets ranks share a GPU if it takes them for different hosts
                environment.update(NCCL_HOSTID=f"rank-{rank}")
            environment.update(rank_environment(rank))
            arguments = (function, args, kwargs, environment, os.getcwd(), self.scratch.name, rank)
            self.processes.append(_forks.Process(target=_rank_main, args=arguments))
            self.processes[-1].start()

    def wait(self, timeout=90):
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        hung = [process for process in self.processes if process.is_alive()]
        for process in hung:
            os.killpg(process.pid, signal.SIGKILL)
            process.join()
        files = [Path(self.scratch.name, str(rank)) for rank in range(len(self.processes))]
        results = [file.with_suffix(".result") for file in files]
        outcome = Outcome(
            [process.exitcode for process in self.processes],
            [file.with_suffix(".log").read_text() for file in files],
            [pickle.loads(path.read_bytes()) if path.exists() else None for path in results],
        )
        self.scratch.cleanup()
        assert not hung, f"still running after {timeout} s\n{outcome.output}"
        return outcome


def on_ranks(ranks, function, *args, **kwargs):
    return Job(ranks, function, *args, **kwargs).wait()


def run_as_main(script, *flags):
    sys.argv = [str(script), *map(str, flags)]
    sys.path.insert(0, str(Path(script).resolve().parent))
    runpy.run_path(str(script), run_name="__main__")


def run_script(script, *flags, ranks=1):
    script = "ddp_train.py" if IS_FOR_GPUS and script == "cpu_train.py" else script
    return Job(ranks, run_as_main, ROOT / script, *flags).wait(timeout=180)


def shell(*command, timeout=200, **environment):
    """Run a real command line, with this interpreter as PYTHON."""
    environment = {**os.environ, "PYTHON": sys.executable, "PYTHONPATH": "", **environment}
    process = subprocess.Popen(
        list(map(str, command)),
        env={name: str(value) for name, value in environment.items() if value is not None},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        output, _ = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise AssertionError(f"still running after {timeout} s") from None
    return Outcome([process.returncode], [output], [])


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def rows(folder, key):
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [row for row in map(json.loads, lines) if key in row]


def series(folder, key):
    return [row[key] for row in rows(folder, key)]


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in Path(folder, "checkpoints").glob("step-*"))


def difference(first, second):
    """The largest difference between two sets of weights, or two runs' final ones."""
    first, second = (each if isinstance(each, dict) else weights(each) for each in (first, second))
    assert first.keys() == second.keys()
    gaps = [(first[name].double() - second[name].double()).abs().max() for name in first]
    return torch.stack(gaps).max().item()  # NaN if any is
