"""`--mode check`: does the user's trainer take the same steps, however its batches are split?

The user's command is started again, once as one process and once on two ranks. Those processes
make several short runs and leave a record of each. This one compares the records.

    processes.py        starts the processes
    runs.py             the runs that each process makes, with the settings of settings.py
    record.py           what a run leaves behind
    draws.py            notes which parts of the program draw random numbers
    changes.py          callbacks with which some runs depart from the user's program
    dataset_wrapper.py  lets those two see the samples being loaded
    gaps.py             the differences between two records, and how large they may be
    verdicts.py         which records are compared, and the verdict and likely cause for each pair
    report.py           the table and the conclusion
"""

import os
import tempfile
from pathlib import Path

from ...distributed.groups import launched_ranks
from ...errors import TrainerError
from ...messages import notify
from ...trainer import Trainer
from .processes import FOLDER_VARIABLE, launch_one_process, launch_two_ranks
from .record import Record
from .report import conclude, print_not_checked, print_table
from .runs import DETERMINISTIC_RUNS, Runs, installed_backends
from .settings import syncs_batch_norm
from .verdicts import compare_runs


def check(trainer: Trainer) -> None:
    if FOLDER_VARIABLE in os.environ:  # This is one of the processes that are started below.
        Runs(trainer, Path(os.environ[FOLDER_VARIABLE])).make_all()
        return
    if launched_ranks() > 1:
        raise TrainerError("--mode check starts its own ranks. Run it with plain python.")

    backends = installed_backends()
    with tempfile.TemporaryDirectory(prefix="samestep-check-") as temporary:
        folder = Path(temporary)
        notify("Taking a few steps in one process, on the CPU ...")
        launch_one_process(folder)
        notify(f"Taking them on 2 ranks under {', '.join(backends.values())} ...")
        launch_two_ranks(folder, [*backends, *DETERMINISTIC_RUNS])
        rows = compare_runs(folder, backends, syncs_batch_norm(trainer.config))
        whole = Record.load(folder, "whole")

    print_table(rows)
    print_not_checked(trainer.config, whole.draws, has_deepspeed="zero0" in backends)
    conclude(rows, ran_as_written=not whole.has_noise)
