"""Promise 4: a mistake gets a short message that names its cause, on every rank."""

import json
import os
import re
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from harness import ROOT, Job, on_ranks, run_as_main, run_script
from tasks import TASKS
from toy import Net, Toy, build, call, fit, make_samples
from trainer import CPUTrainer, TrainConfig, TrainerError
from trainer.audits.unused_flags import report_unused_data_flag
from trainer.cli import build_trainer
from trainer.cli.flags import CommandLine


@dataclass
class Config(TrainConfig):
    columns: list[str] = field(default_factory=list)
    name: str | None = None


def parse(*words, backend="cpu"):
    return CommandLine(words).parse(Config, backend)


@pytest.mark.quick
def test_flags_beat_files_in_any_order_and_any_spelling():
    Path("a.yaml").write_text(
        "seed: 1\nlearning_rate: 1e-2\ncolumns: 2024\nname: 7\nmax_steps: 4\n"
    )
    Path("b.yaml").write_text("seed: 2\r\nwarmup: 5\r\nmax_steps: null\r\n", encoding="utf-16")
    config = parse(
        "--warmup=7", "-c", "a.yaml", "b.yaml", "--compile", "True", "--weight_decay", "1e-3"
    )
    assert (config.seed, config.warmup, config.learning_rate, config.weight_decay) == (
        2,
        7,
        0.01,
        0.001,
    )
    assert (config.columns, config.name, config.compile, config.max_steps) == (
        ["2024"],
        "7",
        True,
        None,
    )
    config = parse(
        "--columns",
        "-999",
        "a b",
        "null",
        "--overwrite",
        "--local_rank=0",
        "--compile=false",
        "--name",
        "1",
    )
    assert (config.columns, config.overwrite, config.compile, config.name) == (
        ["-999", "a b", "null"],
        True,
        False,
        "1",
    )
    assert parse("--columns=x", "--optimizer_args", "{momentum: 0.9}").optimizer_args == {
        "momentum": 0.9
    }
    assert parse("--optimizer_args", "{eps: 1e-6}").optimizer_args == {"eps": 1e-6}
    assert [parse("--offload", *value).offload for value in ([], ["optimizer"], ["false"])] == [
        True,
        "optimizer",
        False,
    ]


@pytest.mark.quick
def test_another_backends_setting_in_a_file_is_a_notice(capsys):
    Path("a.yaml").write_text("zero_stage: 3\n")
    assert parse("-c", "a.yaml").zero_stage is None and "zero_stage" in capsys.readouterr().out
    assert parse("-c", "a.yaml", backend="deepspeed").zero_stage == 3


@pytest.mark.quick
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("sed: 1", "Did you mean seed"),
        ("seed: x", "a.yaml.*seed"),
        ("seed: 1\nseed: 2", "twice"),
        ("- 1", "name: value"),
        ("a: [", "YAML"),
    ],
)
def test_a_faulty_config_file(text, words):
    Path("a.yaml").write_text(text)
    with pytest.raises(TrainerError, match=words):
        parse("-c", "a.yaml")


@pytest.mark.quick
def test_a_scripts_own_flags_join_the_tasks():
    class Mine(CPUTrainer):
        config_class = Config

    config = build_trainer(Mine, TASKS, ["--name", "x", "--window", "5"]).config
    assert (config.name, config.window, config.global_batch_size, config.max_epochs) == (
        "x",
        5,
        64,
        8,
    )


@pytest.mark.parametrize(
    ("script", "ranks", "flags", "words"),
    [
        ("ddp", 2, "--learning_rat 1", "Did you mean learning_rate"),
        ("cpu", 1, "--precision fp8", "bf16"),
        ("cpu", 1, "--task nope", "forecast, classify"),
        ("cpu", 1, "-c absent.yaml", "absent.yaml"),
        ("cpu", 1, "--global_batch_size 0", "at least 1"),
        ("cpu", 1, "--micro_batch_size 128", "larger than --global_batch_size"),
        ("cpu", 1, "--half_weights", "--precision"),
        ("cpu", 1, "--output_dir s3:/bucket/run", "two slashes"),
        ("cpu", 1, "--optimizer adamx", "adamw"),
        ("cpu", 1, "--sampler bucket", "lengths"),
        ("cpu", 2, "", "launched on 2 ranks"),
        ("ddp", 2, "--zero_stage 2", "deepspeed_train.py"),
        ("ddp", 2, "--train_data absent.csv", "absent.csv"),
        ("ddp", 2, "--target_column tmep", "Did you mean temp"),
        ("ddp", 2, "--monitor eval/rsme --monitor_mode min --max_steps 2", "eval/rmse, eval/mae"),
        ("cpu", 1, "--monitor eval/rsme", "did you mean eval/rmse?"),
        ("fsdp", 1, "--offload optimizer", "--offload parameters"),
        ("deepspeed", 1, "--zero_stage 2 --offload parameters", "--zero_stage 3"),
        ("deepspeed", 2, "--precision fp16 --half_weights", "cannot hold fp16"),
    ],
)
def test_the_command_line_refuses(script, ranks, flags, words, monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")  # a CPU without fp16, whatever this one is
    outcome = run_script(f"{script}_train.py", *flags.split(), ranks=ranks).refused()
    assert all(words in output for output in outcome.outputs), outcome.output


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"zero_optimization": {"stage": 3}}, "according to --zero_stage"),
        ({"gradient_clipping": 1.0}, "according to --max_grad_norm"),
        ({"train_batch_size": 16}, "according to --global_batch_size"),
        ({"bf16": {"enabled": True}}, "according to --precision"),
        ({"optimizer": {"type": "Adam"}}, "use --optimizer"),
        ({"steps_per_print": "auto"}, "no flag decides"),
        ({"zero_optimization": {"reduce_bucket_sise": 5}}, "reduce_bucket_sise"),
    ],
)
def test_deepspeed_json_that_disagrees_is_refused(content, words):
    Path("ds.json").write_text(json.dumps(content))
    fit("zero2", 1, "run", deepspeed_config="ds.json").refused(words)


def train_with_preset(preset):
    """The stage and the offloads that DeepSpeed's own engine says it runs with."""
    import deepspeed

    engines = []
    initialize = deepspeed.initialize

    def recording(*args, **kwargs):
        result = initialize(*args, **kwargs)
        engines.append(result[0])
        return result

    deepspeed.initialize = recording
    call("fit", "zero2", zero_stage=None, deepspeed_config=str(preset), max_steps=1)
    (engine,) = engines
    offloads = [engine.zero_offload_optimizer(), engine.zero_offload_param()]
    devices = [offload.device if offload else "none" for offload in offloads]
    return int(engine.zero_optimization_stage()), *devices


PRESETS = {
    "zero0": (0, "none", "none"),
    "zero1": (1, "none", "none"),
    "zero2": (2, "none", "none"),
    "zero2_offload": (2, "cpu", "none"),
    "zero3": (3, "none", "none"),
    "zero3_offload": (3, "cpu", "cpu"),
}
"""The stage, and where the optimizer and the parameters are offloaded to."""


@pytest.mark.parametrize(
    "preset", sorted((ROOT / "configs/deepspeed").glob("*.json")), ids=lambda path: path.stem
)
def test_each_deepspeed_preset_trains(preset):
    assert on_ranks(1, train_with_preset, preset).ok().results == [PRESETS[preset.stem]]


def without_deepspeed():
    sys.modules["deepspeed"] = None
    run_as_main(ROOT / "deepspeed_train.py")


def test_a_missing_extra_says_how_to_get_it():
    on_ranks(1, without_deepspeed).refused("pip install", "[deepspeed]")


class ReturnsALoader(Toy):
    def build_dataset(self, split):
        return DataLoader(make_samples(4))


class ShardsByItself(Toy):
    def build_dataset(self, split):
        return make_samples(8)[self.world.rank :: 2]


class OptimizesACopy(Toy):
    def build_optimizer(self, model):
        return torch.optim.SGD(Net().parameters())


class HasTwoOptimizers(Toy):
    def build_optimizer(self, model):
        return [torch.optim.SGD(model.parameters())] * 2


class ReturnsNothing(Toy):
    def training_step(self, model, batch):
        super().training_step(model, batch)


class DropsCallbacks(Toy):
    def build_callbacks(self):
        return []


@pytest.mark.parametrize(
    ("task", "settings", "words"),
    [
        (Toy, {"samples": 0}, "train dataset is empty"),
        (ReturnsALoader, {}, "build_collator"),
        (ShardsByItself, {}, "different train datasets"),
        (OptimizesACopy, {}, "not the model's"),
        (HasTwoOptimizers, {}, "For several optimizers"),
        (ReturnsNothing, {}, "must return the loss"),
        (DropsCallbacks, {"ema_decay": 0.9}, "MovingAverage"),
    ],
)
def test_a_mistake_in_a_task_is_named(task, settings, words):
    fit("ddp", 2, "run", task, **settings).refused(words)


class RunsOutOfMemory(Toy, CPUTrainer):
    def training_step(self, model, batch):
        return torch.empty(2**55)


def run_out_of_memory():
    sys.argv = ["mine.py"]
    RunsOutOfMemory.main()


def test_running_out_of_memory_names_the_flags_to_try():
    outcome = on_ranks(1, run_out_of_memory)
    assert (
        outcome.codes == [1]
        and "--micro_batch_size" in outcome.output.partition("Out of memory")[2]
    )


class FailsOnOneRank(Toy):
    def training_step(self, model, batch):
        return super().training_step(model, batch) if self.world.rank == 0 else {}["my own key"]


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero3"])
def test_an_exception_on_one_rank_ends_all(engine):
    outcome = Job(2, call, "fit", engine, FailsOnOneRank).wait(timeout=40)
    assert all(outcome.codes) and "KeyError: 'my own key'" in outcome.outputs[1]


class IgnoresFlags(Toy):
    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=self.config.learning_rate)


def test_a_flag_that_an_override_never_reads_is_named():
    settings = dict(learning_rate=0.01, weight_decay=0.5, train_data="absent.csv", warmup=2)
    output = fit("cpu", 1, "run", IgnoresFlags, **settings).ok().output
    assert re.findall(r"Warning: --(\w+) is set", output) == ["train_data", "weight_decay"]


def unused_flags(capsys, task, method="fit", **settings):
    getattr(build("cpu", task, max_steps=1, **settings), method)()
    return re.findall(r"Warning: --(\w+) is set", capsys.readouterr().out)


class IgnoresEverything(Toy):
    def build_sampler(self, dataset):
        return [[0, 1], [2, 3]]

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=0.5, weight_decay=0.01)

    def build_scheduler(self, optimizer, total_steps):
        return {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2)}


def scaled_optimizer(model, config):
    decay = config.weight_decay / 2
    return {"adam": torch.optim.AdamW}[config.optimizer](model.parameters(), weight_decay=decay)


class UsesThemItsOwnWay(Toy):
    def prepare_data(self):
        self.paths = [getattr(self.config, f"{split}_data") for split in ("train", "eval")]

    def build_sampler(self, dataset):
        return list(super().build_sampler(dataset))

    def build_optimizer(self, model):
        return scaled_optimizer(model, self.config)

    def build_scheduler(self, optimizer, total_steps):
        def factor(step):
            return 4 * self.config.learning_rate * min(1, (step + 1) / self.config.warmup)

        return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


@pytest.mark.quick
def test_ignored_flags_are_named_and_flags_that_are_used_in_another_way_are_not(capsys):
    settings = dict(
        train_data="absent.csv",
        sampler="sequential",
        drop_last=True,
        optimizer="adam",
        learning_rate=0.01,
        weight_decay=0.5,
        warmup=2,
    )
    assert unused_flags(capsys, UsesThemItsOwnWay, **settings) == []
    settings |= dict(scheduler="cosine")
    assert set(unused_flags(capsys, IgnoresEverything, **settings)) == set(settings)
    assert unused_flags(capsys, Toy, "evaluate", eval_data="absent.csv") == ["eval_data"]


@pytest.mark.quick
def test_the_shipped_tasks_are_seen_to_use_their_data_flags(capsys):
    for name in TASKS:
        flags = ["--task", name, "--eval_data", "a.csv", "--predict_data", "b.csv"]
        made = build_trainer(CPUTrainer, TASKS, flags)
        for split in ("eval", "predict"):
            report_unused_data_flag(made.config, made, split)
    assert "is set" not in capsys.readouterr().out


class Extra(Net):
    def get_extra_state(self):
        return {"count": 1}


class HasExtraState(Toy):
    def build_model(self):
        return Extra()


def test_state_that_a_checkpoint_would_lose_is_refused():
    fit("cpu", 1, "run", HasExtraState).refused("_extra_state", "task_state")


def refuse_while_a_rank_is_still_connecting():
    new_group = torch.distributed.new_group

    def slowly(**options):
        group = new_group(**options)
        time.sleep(1)
        torch.distributed.distributed_c10d._get_default_store().add("still connecting", 1)
        return group

    if os.environ["RANK"] == "1":
        torch.distributed.new_group = slowly
    call("fit", "fsdp", shard_size=3)


def test_a_refusal_reaches_a_rank_that_is_slow_to_connect():
    outcome = on_ranks(2, refuse_while_a_rank_is_still_connecting).refused()
    assert all("--shard_size 3" in output for output in outcome.outputs)
