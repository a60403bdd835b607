"""The library's shape: its imports run one way, and a user's class is the user's own."""

import ast
import graphlib
import subprocess
import sys
from importlib.util import resolve_name

import pytest
import torch

import trainer
from harness import ROOT, difference, saved_steps
from toy import Toy, build, fit, plain_loop

LAYERS = [
    ["__init__", "_retired", "trainers", "base"],
    ["cli"],
    ["task", "build", "loop", "step", "callbacks", "evaluator", "run", "summary", "flag_use"]
    + ["mistakes", "idle_settings", "settings", "resuming", "process_state", "guarded_evaluation"]
    + ["joint_loss", "losses", "cadence", "monitors", "final_model", "queued_update"]
    + ["micro_batch_search", "speed_advice", "cooldown", "histograms"],
    *([name] for name in ("backends", "checkpoint", "metrics", "data", "model", "optim", "store")),
    ["config", "errors", "world", "progress", "signals", "storage", "launch", "_compat", "version"]
    + ["limits", "rendezvous", "memory"],
]
IN_ORDER = dict(sampler="sequential", max_epochs=2)


def import_graph():
    """Every import statement counts, also inside a function or under TYPE_CHECKING."""
    packages = ("trainer", "tasks", "networks", "utils")
    files = [path for package in packages for path in (ROOT / package).rglob("*.py")]
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in files}
    graph = {}
    for module, path in paths.items():
        named = []
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                named += [[alias.name] for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name(
                    "." * node.level + (node.module or ""), module.rpartition(".")[0]
                )
                named += [[f"{base}.{alias.name}", base] for alias in node.names]
        found = (
            [n for name in names for n in (name, f"{name}.__init__") if n in paths]
            for names in named
        )
        graph[module] = {candidates[0] for candidates in found if candidates}
    graph["trainer.callbacks"].remove("trainer.trainer")  # for the type that callbacks receive
    return graph


@pytest.mark.quick
def test_imports_run_down_the_layers_and_in_no_circle():
    graph = import_graph()
    graphlib.TopologicalSorter(graph).prepare()
    depth = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    for module, imported in graph.items():
        package, part, *_ = module.split(".")
        for other in imported:
            assert package == "tasks" or other.startswith(f"{package}."), (module, other)
            assert package != "trainer" or depth[other.split(".")[1]] >= depth[part], (
                module,
                other,
            )


@pytest.mark.quick
def test_only_the_trainers_know_a_backend():
    engines = {f"trainer.engines.{name}" for name in ("single", "ddp", "fsdp", "deepspeed.engine")}
    knowing = {module for module, imported in import_graph().items() if imported & engines}
    assert knowing == {"trainer.trainers"}


def test_the_library_imports_no_heavy_package_until_it_is_used():
    heavy = {"deepspeed", "wandb", "transformers", "pandas", "matplotlib", "sklearn"}
    heavy.add("torch.distributed.fsdp")
    code = f"import sys; from trainer import *; print(set(sys.modules) & {heavy})"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert output.strip() == "set()"


def fail(self, *args, **kwargs):
    raise AssertionError("the library called a helper of the user's")


HELPERS = "_update _train _log _wrap _join _evaluate _pass _overrides engine run loop train_batch"
WithHelpers = type("WithHelpers", (Toy,), {**dict.fromkeys(HELPERS.split(), fail), "model": None})


@pytest.mark.quick
def test_a_helper_can_have_any_name():
    made = build("cpu", WithHelpers, output_dir="run", **IN_ORDER)
    assert made.model is None
    made.fit()
    assert difference("run", plain_loop()[0]) < 1e-5 and isinstance(made.model, torch.nn.Module)
    plain = build("cpu", output_dir="plain")
    plain.fit()
    inherited = [name for name in dir(plain) if name.startswith("_") and "__" not in name]
    assert inherited == ["_abc_impl"]


class Looks(Toy):
    def build_model(self):
        assert self.training_data.total_steps == 4 and not hasattr(self, "model")
        return super().build_model()

    def build_scheduler(self, optimizer, total_steps):
        assert self.optimizer is optimizer and len(self.trained_shards) == 18
        assert type(self.config) is not trainer.TrainConfig and not hasattr(self, "progress")


@pytest.mark.quick
def test_each_part_shows_as_soon_as_it_exists():
    made = build("cpu", Looks, output_dir="run")
    made.fit()
    assert made.progress.step == made.step == 4 and made.checkpoints.root.name == "checkpoints"


class TwoPasses(Toy):
    """The default step, as two halves, with a look at the gradient in between."""

    def train_batch(self, step):
        step.backward(lambda model, batch: 0.25 * self.training_step(model, batch))
        quarter = self.model.embed.weight.grad.clone()
        step.backward(lambda model, batch: 0.75 * self.training_step(model, batch))
        assert torch.allclose(self.model.embed.weight.grad, 4 * quarter, atol=1e-5)
        assert step.update() is True


@pytest.mark.parametrize(
    "backend", ["ddp", "ddp-buckets", "fsdp", "zero0", "zero1", "zero2-offload", "zero3"]
)
def test_a_step_of_ones_own_adds_up_its_passes(backend):
    fit(backend, 2, "run", TwoPasses, micro_batch_size=3, **IN_ORDER).ok()
    assert difference("run", plain_loop()[0]) < 1e-5


class Switches(trainer.Callback):
    def on_start(self, trainer):
        trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), lr=0.1)


class SwitchesOptimizer(Toy):
    def build_callbacks(self):
        return [Switches()]


@pytest.mark.parametrize("backend", ["ddp", "fsdp", "zero2"])
def test_a_callback_may_give_the_trainer_another_optimizer(backend):
    fit(backend, 2, "run", SwitchesOptimizer, optimizer="adamw", **IN_ORDER).ok()
    assert difference("run", plain_loop()[0]) < 1e-5


class WritesOnOneRank(trainer.Callback):
    def on_step_end(self, trainer, updated):
        if trainer.world.is_main:
            trainer.model.rare.weight.data.zero_()


class PartsTheRanks(Toy):
    def build_callbacks(self):
        return [WritesOnOneRank()]


@pytest.mark.parametrize("backend", ["ddp", "fsdp"])
def test_a_write_on_one_rank_alone_is_refused_before_a_save(backend):
    fit(backend, 2, "run", PartsTheRanks).refused("different values of rare.weight")
    assert saved_steps("run") == []
