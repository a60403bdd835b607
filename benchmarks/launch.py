"""From starting Python to the end of the first step."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from .contenders import CONTENDERS
from .report import Table, alternate

ROUNDS = 5


def _seconds(name: str) -> float:
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent.parent.resolve())}
    command = [sys.executable, "-m", "benchmarks.contenders", name]
    with tempfile.TemporaryDirectory() as scratch:
        start = time.time()
        done = subprocess.run(
            command, cwd=scratch, env=environment, capture_output=True, check=True
        )
    return float(done.stdout.split()[-1]) - start


def measure(data: Path, rounds: int) -> list[Table]:
    values = alternate({name: partial(_seconds, name) for name in CONTENDERS}, rounds)
    return [{"title": "Launch to first step", "unit": "s", "rounds": values}]
