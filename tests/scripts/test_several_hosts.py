"""Two hosts, made of network namespaces that are joined to each other and to nothing else."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT, Job, difference, rows, run_script, saved_steps, wait_until
from toy import call, fit

FLAGS = [
    "--max_steps=300",
    "--save_every=20",
    "--log_every=10",
    "--micro_batch_size=16",
    "--dropout=0.1",
    "--optimizer=sgd",
    "--timeout=60",
]


@pytest.fixture
def start_on_host():
    names = [f"samestep-{os.getpid()}-{number}" for number in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    launchers = []

    def start(node, *command, **settings):
        settings = dict(
            NNODES="2",
            NODE_RANK=str(node),
            MASTER_ADDR="10.77.0.1",
            GLOO_SOCKET_IFNAME="wire",
            **settings,
        )
        command = ["ip", "netns", "exec", names[node], *command]
        with open(f"node{node}.log", "w") as log:
            environment = {**os.environ, "PYTHON": sys.executable, **settings}
            launchers.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        return launchers[-1]

    try:
        commands = [
            f"netns add {names[1]}",
            f"link add wire netns {names[0]} type veth peer wire netns {names[1]}",
        ]
        for number, name in enumerate(names, 1):
            commands += [
                f"-n {name} addr add 10.77.0.{number}/24 dev wire",
                f"-n {name} link set wire up",
                f"-n {name} link set lo up",
            ]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield start
    finally:
        for launcher in launchers:
            launcher.kill()
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.mark.slow
def test_a_host_dies_and_the_other_finishes_alone(start_on_host):
    flags = [*FLAGS, "--output_dir=run", "--shard_size=node"]
    script = ROOT / "scripts/run_train_fsdp.sh"
    first, second = (start_on_host(node, "sh", script, *flags, NPROC="2") for node in range(2))
    wait_until(lambda: saved_steps("run") or first.poll() is not None, timeout=200)
    second.send_signal(signal.SIGKILL)  # its ranks die with it
    assert first.wait(timeout=100) != 0
    log = Path("node0.log").read_text()
    assert "4 on cpu" in log and "Lost contact" in log and 0 < saved_steps("run")[-1] < 300, log
    assert "train/loss" not in Path("node1.log").read_text()
    assert len(list(Path("run/wandb").glob("offline-run-*"))) == 1

    run_script("ddp_train.py", *FLAGS, "--output_dir=run", ranks=2).ok()
    run_script("cpu_train.py", *FLAGS, "--output_dir=whole").ok()
    assert difference("run", "whole") < 1e-5
    assert [row["step"] for row in rows("run", "train/loss")] == list(range(10, 301, 10))


PROGRAM = """
import os, signal, time
from pathlib import Path
from toy import Toy
from trainer import DDPTrainer
from trainer.metrics.loggers import LOGGERS

class Mine(Toy, DDPTrainer):
    def training_step(self, model, batch):
        if self.step == 3 and not Path("resumed").exists():
            self.checkpoints.wait()
            if self.world.rank == 1:
                {fault}
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # or torchrun would wait for 30 s
            time.sleep(600)
        return super().training_step(model, batch)

if Path("run/checkpoints/step-00000002").exists():
    Path("resumed").touch()
print("restarts:", os.environ["TORCHELASTIC_RESTART_COUNT"], flush=True)
del LOGGERS["curves"]
Mine.main()
"""


def logs():
    return Path("node0.log").read_text() + Path("node1.log").read_text()


@pytest.mark.slow
def test_a_failure_on_one_host_ends_a_hung_rank_on_the_other(start_on_host):
    Path("mine.py").write_text(PROGRAM.format(fault="1 / 0"))
    command = ["sh", ROOT / "scripts/run_train_ddp.sh", "--output_dir=run"]
    launchers = [start_on_host(node, *command, NPROC="1", ENTRY="mine.py") for node in range(2)]
    assert all(launcher.wait(timeout=150) for launcher in launchers)
    assert "ZeroDivisionError" in logs()


@pytest.mark.slow
@pytest.mark.oldest
def test_hosts_that_count_different_restarts_meet_again(start_on_host):
    """Rank 0 does not fail: its torchrun restarts it for the other host, and counts nothing."""
    Path("mine.py").write_text(PROGRAM.format(fault="os._exit(1)"))
    launchers = [
        start_on_host(
            node,
            *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1"),
            *("--rdzv-backend=c10d", "--rdzv-endpoint=10.77.0.1:29400", "--rdzv-id=job"),
            *(f"--rdzv-conf=is_host={1 - node}", f"--local-addr=10.77.0.{node + 1}"),
            *("mine.py", "--output_dir=run", "--overwrite", "--save_every=2", "--timeout=60"),
        )
        for node in range(2)
    ]
    assert not any(launcher.wait(timeout=250) for launcher in launchers), logs()
    assert logs().count("restarts: 1") == 1 and logs().count("step 1/4") == 1, logs()
    fit("ddp", 2, "whole").ok()
    assert difference("run", "whole") == 0


def in_a_folder_of_its_own():
    os.mkdir(os.environ["RANK"])
    os.chdir(os.environ["RANK"])
    call("fit", "ddp", output_dir="run")


def test_a_folder_that_the_nodes_do_not_share_is_refused():
    Job(2, in_a_folder_of_its_own).wait().refused("All nodes must share")
