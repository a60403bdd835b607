"""Run a *_train.py, as it is, on Ray Train's workers.

    python scripts/run_on_ray.py --workers 8 --min-workers 4 --gpu fsdp_train.py [ITS FLAGS]

When a worker dies, Ray starts them all again, and the run continues from its last checkpoint.
"""

import argparse
import os
import secrets
import subprocess
import sys
from pathlib import Path
from typing import Any

import ray.train
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig, TorchTrainer
from ray.util.collective.collective import get_address_and_port

ROOT = Path(__file__).resolve().parent.parent


def run_rank(job: dict[str, Any]) -> None:
    """In a process of its own, which gets signals and exits as it would under torchrun."""
    address, port = broadcast_from_rank_zero(get_address_and_port())
    environment = os.environ | {  # Ray has set RANK, WORLD_SIZE and their like
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        # So a run that this job has begun is continued, even with --overwrite.
        "TORCHELASTIC_RUN_ID": job["name"],
        "TORCHELASTIC_RESTART_COUNT": "1",
    }
    rank = subprocess.run([sys.executable, *job["command"]], cwd=job["folder"], env=environment)
    if rank.returncode:
        raise RuntimeError(f"Rank {os.environ['RANK']} ended with code {rank.returncode}.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--workers", type=int, default=2, help="the ranks to start; default: 2")
    parser.add_argument("--min-workers", type=int, default=1, help="the fewest to go on with")
    parser.add_argument("--cpus", type=int, default=1, help="cores for each worker")
    parser.add_argument("--gpu", action="store_true", help="give each worker a GPU")
    parser.add_argument("--max-restarts", type=int, default=3, help="after failures; -1: no limit")
    parser.add_argument("script", help="such as ddp_train.py")
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not Path(options.script).is_file():
        parser.error(f"there is no {options.script}")
    if not 1 <= options.min_workers <= options.workers:
        parser.error("--min-workers must be from 1 to --workers")

    name = f"samestep-{secrets.token_hex(4)}"
    command = [options.script, *options.flags]
    workers: Any = (options.min_workers, options.workers)
    trainer = TorchTrainer(
        run_rank,
        train_loop_config={"name": name, "folder": os.getcwd(), "command": command},
        torch_config=TorchConfig(backend="gloo"),  # the ranks make their own process group
        scaling_config=ray.train.ScalingConfig(
            num_workers=workers,
            use_gpu=options.gpu,
            resources_per_worker={"CPU": options.cpus},
        ),
        run_config=ray.train.RunConfig(
            name=name, failure_config=ray.train.FailureConfig(max_failures=options.max_restarts)
        ),
    )
    try:
        trainer.fit()
    except ray.train.TrainingFailedError:
        sys.exit("Error: the job has failed for good. The ranks' own messages are above.")


if __name__ == "__main__":
    main()
