"""The library's shape: its imports run one way, and a user's class is the user's own."""

import ast
import graphlib
import re
import subprocess
import sys
from importlib.util import resolve_name

import pytest
import torch

import trainer
from harness import ROOT, difference, saved_steps, shell
from toy import Toy, build, fit, plain_loop

LAYERS = """
    __main__ __init__ cli.check trainers trainer cli replay backends
    training micro_batch_search evaluate build
    audits.initial_weights audits.unused_flags audits.users_code
    audits.lightning_hooks audits.same_export task hugging_face loop own_step step update
    audits run callbacks checkpoint losses engines metrics optim model data store distributed
    progress config state_json messages errors redaction torch_internals launch version
""".split()  # noqa: SIM905
"""From the top. Each may import only from itself and from those after it."""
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
    for module, imported in graph.items():
        if module.startswith("trainer.callbacks."):
            imported.discard("trainer.trainer")  # only for the type that a hook receives
    graph["trainer.cli.entry"].remove("trainer.cli.check.__init__")  # which runs whole trainers
    return graph


@pytest.mark.quick
def test_imports_run_down_the_layers_and_in_no_circle():
    graph = import_graph()
    graphlib.TopologicalSorter(graph).prepare()
    for module, imported in graph.items():
        package = module.partition(".")[0]
        for other in imported:
            assert package == "tasks" or other.startswith(f"{package}."), (module, other)
            assert package != "trainer" or depth_of(other) >= depth_of(module), (module, other)


def depth_of(module):
    return next(n for n, name in enumerate(LAYERS) if f"{module}.".startswith(f"trainer.{name}."))


def library_files():
    return {p.relative_to(ROOT).as_posix(): p.read_text() for p in (ROOT / "trainer").rglob("*.py")}


@pytest.mark.quick
def test_the_step_imports_no_audit_and_knows_nothing_of_saves():
    graph, reached, unvisited = import_graph(), set(), ["trainer.step"]
    while unvisited:
        new = graph[unvisited.pop()] - reached
        reached |= new
        unvisited += new
    assert not {name.split(".")[1] for name in reached} & {"audits", "run", "checkpoint", "store"}


@pytest.mark.quick
def test_private_names_of_other_libraries_stand_in_two_files():
    documented = "foreach_\\w+|parameters|buffers|modules|replace|fields|exit"
    of_fsspecs_interface = "strip_protocol"
    stable = re.compile(rf"_({documented}|{of_fsspecs_interface})|__\w+__")
    files = library_files()
    ours = {
        name
        for text in files.values()
        for name in re.findall(r"(?:def |self\.|config\.)(_\w+)", text)
    }
    del files["trainer/torch_internals.py"], files["trainer/engines/deepspeed/internals.py"]
    for path, text in files.items():
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Attribute) and node.attr.startswith("_"):
                assert node.attr in ours or stable.fullmatch(node.attr), (path, node.attr)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
                assert not any(re.match("_[^_]", name) for name in names), (path, names)


PROFILED = """
import sys, torch, trainer

class Mine(trainer.CPUTrainer):
    def build_model(self):
        return torch.nn.Linear(2, 1)

    def build_dataset(self, split):
        return list(torch.randn(32 * 20, 2)) if split == "train" else None

    def training_step(self, model, batch):
        sys.setprofile(note if self.step == 15 else None)
        return model(batch).square().mean()

def note(frame, event, _):
    if frame.f_globals["__name__"].startswith("trainer."):
        modules.add(frame.f_globals["__name__"])

modules = set()
Mine(trainer.TrainConfig(quiet=True, micro_batch_size=32)).fit()
print(*sorted(modules))
print(*sorted(name for name in sys.modules if name.startswith("trainer.")))
"""


def test_a_default_step_passes_through_few_files_and_rare_machinery_is_not_imported(tmp_path):
    (tmp_path / "profiled.py").write_text(PROFILED)
    output = shell(sys.executable, "profiled.py", PYTHONPATH=ROOT).ok().output
    in_a_step, imported = (set(line.split()) for line in output.splitlines()[-2:])
    assert {"trainer.loop", "trainer.step", "trainer.update"} <= in_a_step
    assert len(in_a_step) <= 15, in_a_step
    assert not any("audits" in name for name in in_a_step)
    rare = {"model.merged_writes", "own_step", "losses.joint", "engines.ordered", "engines.sharded"}
    assert not imported & {f"trainer.{name}" for name in rare}


@pytest.mark.quick
def test_only_one_module_knows_the_backends():
    engines = {f"trainer.engines.{name}" for name in ("single", "ddp", "fsdp", "deepspeed.engine")}
    knowing = {module for module, imported in import_graph().items() if imported & engines}
    assert knowing == {"trainer.backends"}


def test_the_library_imports_no_heavy_package_until_it_is_used():
    heavy = {"deepspeed", "wandb", "transformers", "pandas", "matplotlib", "sklearn"}
    heavy.add("torch.distributed.fsdp")
    code = f"import sys; from trainer import *; print(set(sys.modules) & {heavy})"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert output.strip() == "set()"


def fail(self, *args, **kwargs):
    raise AssertionError("the library called a helper of the user's")


HELPERS = "_update _train _log _wrap _join _evaluate _pass _overrides engine run loop"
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


class NamesItsStepBatch(Toy):
    def train_batch(self, batch):
        batch.backward(lambda model, samples: 2 * self.training_step(model, samples))
        batch.update()


@pytest.mark.quick
def test_train_batch_is_called_whatever_its_argument_is_named():
    build("cpu", NamesItsStepBatch, output_dir="run", learning_rate=0.05, **IN_ORDER).fit()
    assert difference("run", plain_loop()[0]) < 1e-5


class Slips(Toy):
    def validation_step(self, batch):
        pass

    def training_step(self, model, batch):
        trainer.warn("said once", once=True)
        return super().training_step(model, batch)


@pytest.mark.quick
def test_each_trial_of_a_sweep_gets_its_warnings_once(capsys):
    for trial in ("first", "second"):
        build("cpu", Slips, output_dir=trial).fit()
        output = capsys.readouterr().out
        assert output.count("Warning: said once") == output.count("nothing calls Slips.") == 1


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


@pytest.mark.parametrize("backend", ["ddp", "fsdp", "zero0", "zero1", "zero2-offload", "zero3"])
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
