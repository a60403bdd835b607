"""Any sequence of launches keeps every result, and reports numbers of the weights that it names."""

import io
import itertools
import json
import os
import random
import re
import shutil
from contextlib import redirect_stdout, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import pytest

from harness import rows, weights
from tiny import Tiny, fail, launch, terminate
from trainer import TrainerError

LAST_STEP = 15


class Recorded(Tiny):
    def eval_loop(self, model, batches):
        self.history[self.step] = (model.weight.item(), super().eval_loop(model, batches)["loss"])
        return {}


@cache
def history(alpha):
    """By step, the weight and the evaluation loss of a run that nothing disturbs."""
    task = type("Recorded", (Recorded,), {"history": {}})
    with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        launch("fit", folder, task=task, alpha=alpha, max_steps=LAST_STEP, eval_every=1)
    return task.history


class Killed(BaseException):
    pass


class Life:
    """One folder, and the least that it must hold. Its runs are told apart by their alpha."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.alphas = itertools.cycle([2.0, 3.0, 0.5])
        self.alpha = self.candidate = None
        self.step = self.final_step = 0
        Path("run").mkdir()
        Path("run/notes.txt").write_text("mine")

    def start(self, overwrite=False):
        self.candidate = next(alpha for alpha in self.alphas if alpha != self.alpha)
        cadence = dict(
            save_every=self.random.choice([None, 2]), keep_last=self.random.randint(1, 2)
        )
        self.train(alpha=self.candidate, max_steps=6, overwrite=overwrite, **cadence)

    def overwrite(self):
        self.start(overwrite=True)

    def resume(self):
        self.train()

    def extend(self):
        self.train(max_steps=min(LAST_STEP, self.step // 3 * 3 + 6))

    def train(self, **settings):
        first = 0 if "alpha" in settings else self.step
        step = first + self.random.randint(1, 3)
        place = self.random.choice(
            ["start", f"step {step}", f"eval {first // 3 * 3 + 3}", "export"]
        )
        ending = self.random.choice(["finish", "stop", "signal", "fail", "kill", *["cut"] * 3])
        actions = {"signal": terminate, "fail": fail, "kill": self.kill}
        is_handled = ending != "signal" or place != "start" or settings.get("overwrite")
        when = {place: actions[ending]} if ending in actions and is_handled else {}
        if ending == "signal" and (place == "export" or place == "start" and not self.alpha):
            when = {}
        settings["stop_at_step"] = step if ending == "stop" else None
        print(settings, ending, place)
        renames_left = self.random.randint(1, 24) if ending == "cut" else -1

        def counted(rename):
            def renaming(*args, **kwargs):
                nonlocal renames_left
                if (renames_left := renames_left - 1) == 0:
                    self.kill()
                rename(*args, **kwargs)

            return renaming

        result, output = None, io.StringIO()
        with (
            mock.patch.multiple(os, rename=counted(os.rename), replace=counted(os.replace)),
            suppress(Killed, ZeroDivisionError, SystemExit),
            redirect_stdout(output),
        ):
            result = launch(when=when, background_save=False, **settings)
        if Path("at the kill").exists():
            shutil.rmtree("run")
            os.rename("at the kill", "run")
            return
        if said := re.search(r"(?:[Ss]aved|Result) at step (\d+)", output.getvalue()):
            self.adopt(settings.get("alpha", self.alpha))
            assert int(said[1]) >= self.step
            self.step = int(said[1])
        if "Result" in output.getvalue():
            self.final_step = self.step
            assert result["eval/loss"] == history(self.alpha)[self.step][1]
            for name, every in (("train/loss", 1), ("eval/loss", 3)):
                steps = [row["step"] for row in rows("run", name)]
                assert steps == list(range(every, self.step + 1, every))

    def kill(self):
        """Nothing is cleaned up: the folder is put back as it is at this moment."""
        if not Path("at the kill").exists():
            shutil.copytree("run", "at the kill")
        raise Killed

    def adopt(self, alpha):
        if alpha != self.alpha:
            assert alpha == self.candidate
            self.alpha, self.step, self.final_step = alpha, 0, 0

    def check(self):
        """Evaluate or predict, with no settings but the folder."""
        method, output = self.random.choice(["evaluate", "predict"]), io.StringIO()
        try:
            with redirect_stdout(output):
                result = launch(method)
        except TrainerError as error:
            assert self.alpha is None and "no checkpoint" in str(error)
            return
        if "baseline" in output.getvalue():
            assert self.alpha is None
            return
        named = re.search(r"Weights: (\S+)", output.getvalue())[1]
        state = json.loads(Path(named, "state.json").read_text())
        self.adopt(state["settings"]["alpha"])
        assert state["progress"]["step"] >= self.step
        self.step = state["progress"]["step"]
        loss = result["eval/loss"] if method == "evaluate" else result["loss"].double().mean()
        assert loss == history(self.alpha)[self.step][1]
        if self.final_step:
            finals = [history(self.alpha)[n][0] for n in range(self.final_step, self.step + 1)]
            assert weights("run")["weight"].item() in finals
            assert Path("run/export/alpha").read_text() == str(self.alpha)
        assert Path("run/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 20))]
)
def test_any_sequence_of_launches(seed):
    life = Life(seed)
    for _ in range(14):
        later = [life.resume, life.resume, life.extend, life.overwrite, life.overwrite]
        life.random.choice(later if life.alpha else [life.start, life.overwrite])()
        life.check()
