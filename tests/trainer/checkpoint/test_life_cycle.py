"""Any sequence of launches keeps every result, and reports numbers of the weights that it names."""

import io
import itertools
import json
import os
import random
import re
import shutil
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import fsspec
import pytest
from safetensors import safe_open

from harness import rows, weights, with_marks
from tiny import Tiny, fail, launch, terminate
from trainer import TrainerError
from trainer.store.path import StorePath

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


class OnADisk:
    """`view` is a folder with the run's files as they are now."""

    url = "run"

    def write(self, name, text):
        Path("run", name).parent.mkdir(parents=True, exist_ok=True)
        Path("run", name).write_text(text)

    def view(self):
        return Path("run")

    @contextmanager
    def killable(self, writes_left):
        def counted(rename):
            def renaming(*args, **kwargs):
                nonlocal writes_left
                if (writes_left := writes_left - 1) == 0:
                    self.kill()
                rename(*args, **kwargs)

            return renaming

        self.was_killed = False
        with mock.patch.multiple(os, rename=counted(os.rename), replace=counted(os.replace)):
            yield
        if self.was_killed:
            shutil.rmtree("run")
            os.rename("at the kill", "run")

    def kill(self):
        """Nothing is cleaned up: the folder is put back as it is at this moment."""
        if not self.was_killed:
            shutil.copytree("run", "at the kill")
        self.was_killed = True
        raise Killed


class InAStore:
    def __init__(self, url):
        self.url, self.filesystem = url, fsspec.core.url_to_fs(url, skip_instance_cache=True)[0]

    def write(self, name, text):
        self.filesystem.pipe_file(f"{self.url}/{name}", text.encode())

    def view(self):
        shutil.rmtree("view", ignore_errors=True)
        self.filesystem.invalidate_cache()
        folder = self.url.partition("://")[2]
        for name in self.filesystem.find(self.url):
            path = Path("view", name.removeprefix("/").removeprefix(f"{folder}/"))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.filesystem.cat_file(name))
        return Path("view")

    @contextmanager
    def killable(self, writes_left):
        """After the kill nothing more is written, but the lease goes, so that no test waits."""

        def counted(change):
            def changing(path, *args, **kwargs):
                nonlocal writes_left
                if ".lease" not in path.url:
                    writes_left -= 1
                    if writes_left == 0 or self.was_killed:
                        self.kill()
                change(path, *args, **kwargs)

            return changing

        self.was_killed, writes_left = False, writes_left * 2 - writes_left % 3
        changes = {n: counted(getattr(StorePath, n)) for n in ("write_bytes", "unlink", "copy_to")}
        with mock.patch.multiple(StorePath, **changes):
            yield

    def kill(self):
        self.was_killed = True
        raise Killed


def states_in(run):
    """Of its checkpoints, oldest first."""
    manifests = sorted(run.glob("checkpoints/step-*/manifest.json"))
    listed = [(path.parent, json.loads(path.read_text())["files"]) for path in manifests]
    return [
        json.loads((folder / name).read_text())
        for folder, names in listed
        for name in names
        if name.endswith(".json")
    ]


def step_in(path):
    with safe_open(path, "pt") as file:
        return int(file.metadata()["step"])


class Life:
    """One folder, and the least that it must hold. Its runs are told apart by their alpha."""

    def __init__(self, seed, place):
        self.random, self.place = random.Random(seed), place
        self.alphas = itertools.cycle([2.0, 3.0, 0.5])
        self.alpha = self.candidate = None
        self.step, self.has_finished = 0, False
        self.replaced = []
        """The alpha and the step of each run that must wait until this one is complete."""
        self.users_files = ["notes.txt", ".hidden"]
        for name in self.users_files:
            place.write(name, "mine")

    def start(self, overwrite=False):
        self.candidate = next(alpha for alpha in self.alphas if alpha != self.alpha)
        settings = dict(
            save_every=self.random.choice([None, 2]), keep_last=self.random.randint(1, 2)
        )
        if self.random.random() < 0.5:  # The worst loss, so that the best step is not the last.
            settings |= dict(monitor="eval/loss", monitor_mode="max")
        self.train(alpha=self.candidate, max_steps=6, overwrite=overwrite, **settings)

    def overwrite(self):
        self.start(overwrite=True)

    def resume(self):
        self.train()

    def extend(self):
        self.train(max_steps=min(LAST_STEP, self.step // 3 * 3 + 6))

    def choose_again(self):
        self.train(use_best=self.random.choice([None, False]))

    def train(self, **settings):
        first = 0 if "alpha" in settings else self.step
        step = first + self.random.randint(1, 3)
        place = self.random.choice(
            ["start", f"step {step}", f"eval {first // 3 * 3 + 3}", "export"]
        )
        endings = ["finish", "finish", "stop", "signal", "fail", "kill", *["cut"] * 3]
        ending = self.random.choice(endings)
        actions = {"signal": terminate, "fail": fail, "kill": self.place.kill}
        is_handled = ending != "signal" or place != "start" or settings.get("overwrite")
        when = {place: actions[ending]} if ending in actions and is_handled else {}
        if ending == "signal" and (place == "export" or place == "start" and not self.alpha):
            when = {}
        settings["stop_at_step"] = step if ending == "stop" else None
        writes_left = self.random.randint(1, 40) if ending == "cut" else -9
        print(settings, ending, place, writes_left)

        result, output = None, io.StringIO()
        with (
            self.place.killable(writes_left),
            suppress(Killed, ZeroDivisionError, SystemExit),
            redirect_stdout(output),
        ):
            result = launch("fit", self.place.url, when, background_save=False, **settings)
        if self.place.was_killed:
            return
        if said := re.search(r"(?:[Ss]aved|Result) at step (\d+)", output.getvalue()):
            self.adopt(settings.get("alpha", self.alpha))
            assert int(said[1]) >= self.step
            self.step = int(said[1])
        if "Result" in output.getvalue():
            self.check_complete(result)

    def check_complete(self, result):
        run, known = self.place.view(), history(self.alpha)
        self.has_finished, self.replaced = True, []
        assert result["eval/loss"] == known[self.step][1] and not list(run.glob(".replaced*"))
        for name, every in (("train/loss", 1), ("eval/loss", 3)):
            steps = [row["step"] for row in rows(run, name)]
            assert steps == list(range(every, self.step + 1, every))
        use_best = json.loads((run / "run.json").read_text())["finished"]["settings"]["use_best"]
        step = self.step
        if "best/step" in result and use_best is None:
            step = max(range(3, self.step + 1, 3), key=lambda each: known[each][1])
        assert step_in(run / "model.safetensors") == step
        assert json.loads((run / "export/samestep.json").read_text())["step"] == step
        assert (run / "export/alpha").read_text() == str(self.alpha)
        assert launch("evaluate", self.place.url)["eval/loss"] == known[step][1]
        self.users_files += ["export/card.md", "export/.git/HEAD"]
        for name in self.users_files[-2:]:
            self.place.write(name, "mine")

    def adopt(self, alpha):
        if alpha != self.alpha:
            assert alpha == self.candidate
            self.replaced += [(self.alpha, self.step)] if self.alpha else []
            self.alpha, self.step, self.has_finished = alpha, 0, False

    def check(self):
        """Evaluate or predict, with no settings but the folder."""
        method, output = self.random.choice(["evaluate", "predict"]), io.StringIO()
        try:
            with redirect_stdout(output):
                result = launch(method, self.place.url)
        except TrainerError as error:
            assert self.alpha is None and "no checkpoint" in str(error)
            return
        if "baseline" in output.getvalue():
            assert self.alpha is None
            return
        assert "damaged" not in output.getvalue()
        run = self.place.view()
        newest = states_in(run)[-1]
        self.adopt(newest["settings"]["alpha"])
        assert newest["progress"]["step"] >= self.step
        self.step, known = newest["progress"]["step"], history(self.alpha)

        label = run / ("eval.json" if method == "evaluate" else "predictions.json")
        loss = result["eval/loss"] if method == "evaluate" else result["loss"].double().mean()
        assert loss == known[json.loads(label.read_text())["step"]][1]
        if self.has_finished or (run / "model.safetensors").exists():
            assert weights(run)["weight"].item() == known[step_in(run / "model.safetensors")][0]
        assert all((run / name).read_text() == "mine" for name in self.users_files)
        if "finished" in json.loads((run / "run.json").read_text()):
            self.replaced = []
        kept = [states_in(old)[-1] for old in sorted(run.glob(".replaced*")) if self.replaced]
        found = [(state["settings"]["alpha"], state["progress"]["step"]) for state in kept]
        assert found == self.replaced


def live(seed, place, launches=14):
    life = Life(seed, place)
    for _ in range(launches):
        later = [life.resume, life.resume, life.extend, life.choose_again, *[life.overwrite] * 2]
        life.random.choice(later if life.alpha else [life.start, life.overwrite])()
        life.check()


SEEDS = with_marks(range(20), slow=range(2, 20))


@pytest.mark.parametrize("seed", SEEDS)
def test_any_sequence_of_launches_on_a_disk(seed):
    live(seed, OnADisk())


@pytest.mark.parametrize("seed", SEEDS)
def test_any_sequence_of_launches_in_a_store(seed):
    live(seed, InAStore(f"memory://lives/{seed}"))


@pytest.mark.slow
def test_any_sequence_of_launches_on_an_s3_server(bucket):
    live(1, InAStore(bucket.url), launches=8)
