"""train.sbatch, with stand-ins for SLURM's commands."""

import os
from pathlib import Path

import pytest

from harness import ROOT, shell


@pytest.mark.quick
@pytest.mark.parametrize(
    ("per_task", "per_node", "cores"),
    [(8, "64", 8), (None, "64(x2)", 64), (None, "128,72(x2)", 72), (None, "1(x2)", 1)],
)
def test_a_nodes_ranks_get_all_the_jobs_cores(per_task, per_node, cores):
    Path("scripts").symlink_to(ROOT / "scripts")
    for name, line in (("srun", 'echo "cores=$SRUN_CPUS_PER_TASK."'), ("scontrol", "echo node0")):
        Path(name).write_text(f"#!/bin/sh\n{line}\n")
        Path(name).chmod(0o755)
    outcome = shell(
        *("sh", "scripts/train.sbatch", "ddp"),
        PATH=f"{Path.cwd()}:{os.environ['PATH']}",
        SLURM_JOB_ID=1,
        SLURM_JOB_NUM_NODES=2,
        SLURM_JOB_NODELIST="node[0-1]",
        SLURM_CPUS_PER_TASK=per_task,
        SLURM_JOB_CPUS_PER_NODE=per_node,
    ).ok()
    assert f"cores={cores}." in outcome.output
    assert ("--cpus-per-task" in outcome.output) == (cores == 1)
