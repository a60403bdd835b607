"""A real Ray cluster of three nodes, in a network namespace of its own."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from harness import ROOT, difference, series, shell, wait_until
from toy import NOISY, fit

PROGRAM = """
import os, time
from pathlib import Path
from toy import Toy
from trainer import DDPTrainer

class Mine(Toy, DDPTrainer):
    def training_step(self, model, batch):
        if self.step == 6 and self.world.size == 2:
            self.checkpoints.wait()
            Path("reached").touch()
            time.sleep(300)
        return super().training_step(model, batch)

Mine.main()
"""


def lose_a_node():
    from ray.cluster_utils import Cluster

    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    small = dict(object_store_memory=80 * 2**20)
    cluster = Cluster(True, head_node_args=dict(num_cpus=0, include_dashboard=False, **small))
    nodes = [cluster.add_node(num_cpus=1, **small) for _ in range(2)]
    command = [sys.executable, ROOT / "scripts/run_on_ray.py", "--workers=2", "mine.py"]
    command += ["--output_dir=run", "--overwrite", *(f"--{k}={v}" for k, v in NOISY.items())]
    job = subprocess.Popen(command, env={**os.environ, "RAY_ADDRESS": cluster.address})
    wait_until(lambda: Path("reached").exists() or job.poll() is not None, timeout=200)
    cluster.remove_node(nodes[1], allow_graceful=False)
    os._exit(job.wait())  # which ends every process in the namespace


@pytest.mark.sweep
def test_a_job_that_loses_a_node_comes_back_smaller_and_ends_on_the_same_weights():
    pytest.importorskip("ray")
    alone = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if not (shutil.which("ip") and shutil.which("unshare")) or shell(*alone, "true").codes != [0]:
        pytest.skip("needs iproute2, and the right to make namespaces")
    Path("mine.py").write_text(PROGRAM)
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # for the names of Ray's sockets
        output = (
            shell(
                *(*alone, sys.executable, __file__),
                timeout=380,
                PYTHONPATH=os.environ["PYTHONPATH"],
                HOME=short,
                RAY_TMPDIR=short,
                RAY_USAGE_STATS_ENABLED="0",
                RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # which keeps it on 127.0.0.1
                RAY_DEDUP_LOGS="0",
                RAY_health_check_period_ms="500",
                GLOO_SOCKET_IFNAME="lo",
            )
            .ok()
            .output
        )
    assert "ranks  2 on" in output and "ranks  1 on" in output and "after step 4" in output
    fit("cpu", 1, "unbroken", **NOISY).ok()
    assert difference("run", "unbroken") < 1e-5
    assert series("run", "train/loss") == pytest.approx(series("unbroken", "train/loss"), abs=1e-5)


if __name__ == "__main__":
    lose_a_node()
