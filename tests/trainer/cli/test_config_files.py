"""Values as they were written, limits, and settings that can have no effect."""

from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tasks import TASKS
from toy import Toy, build
from trainer import CPUTrainer, TrainConfig, TrainerError
from trainer.cli import build_trainer
from trainer.metrics.loggers import LOGGERS

pytestmark = pytest.mark.quick


@dataclass
class Config(TrainConfig):
    columns: list[str] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    name: str | None = None


class Mine(CPUTrainer):
    config_class = Config


def read(text, *flags):
    Path("a.yaml").write_text(text)
    return build_trainer(Mine, TASKS, ["-c", "a.yaml", *flags]).config


@pytest.mark.parametrize(
    "word",
    [
        "1.10",
        "010",
        "08",
        "0x1F",
        "1_000",
        "1e3",
        "1.0e-3",
        "12:30",
        "no",
        "True",
        "true",
        "2024-01-31",
        "2024-13-01",
        ".inf",
    ],
)
def test_text_stays_as_it_was_written(word):
    config = read(f"output_dir: {word}\nname: {word}\ncolumns:\n- {word}\nlabels:\n  a: {word}")
    assert (config.output_dir, config.name, config.columns) == (word, word, [word])
    assert config.labels == {"a": word}
    assert read(f"output_dir: {word}\nmode: eval").output_dir == word
    assert read("", "--name", word).name == word


def test_a_flag_after_the_files_may_hold_a_space():
    assert read("", "--name=a b=c").name == "a b=c"


def test_numbers_are_decimal_and_the_rest_reads_as_yaml():
    config = read(
        "max_steps: 010\nseed: 09\nlearning_rate: 1.0e-3\ntimeout: 10:00\ncompile: yes\n"
        "log_every: &often 1_000\nsave_every: *often\nscheduler_args:\nmax_grad_norm:\ndebug:\n"
        "optimizer_args: {<<: {eps: 1.0e-6, fused: no}, betas: [0.90, 0.95]}",
        *("--keep_last", "010", "--profile_steps", "010", "011", "--keep_every=020"),
    )
    assert (config.max_steps, config.seed, config.timeout, config.save_every) == (10, 9, 600, 1000)
    assert (config.keep_last, config.profile_steps, config.keep_every) == (10, [10, 11], 20)
    assert config.compile is True and type(config.learning_rate) is float
    assert repr(config.optimizer_args) == "{'eps': 1e-06, 'fused': False, 'betas': [0.9, 0.95]}"
    assert config.scheduler_args == {}
    assert read("max_epochs: 1000000000\nmax_steps: 5").max_steps == 5


LAUGHS = ", ".join(f"k{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(12))
FAULTS = {
    "circle": ("optimizer_args", "&a {x: *a}", "alias stands inside"),
    "laughs": ("optimizer_args", f"{{k0: &a0 1, {LAUGHS}}}", "200,000 values"),
    "deep": ("optimizer_args", "{a: " * 2000 + "}" * 2000, "32 deep"),
    "digits": ("window", "9" * 5000, "100 digits"),
    "epochs": ("max_epochs", 10**12, "max_epochs must be at most 10,000,000"),
    "workers": ("num_workers", 10**6, "num_workers must be at most 1,024"),
    "timeout": ("timeout", 1e30, "timeout must be at most"),
    "seed": ("seed", 10**30, "seed must be at most"),
    "negative": ("seed", -(10**30), "seed is too far below"),
    "batch": ("global_batch_size", 10**30, "global_batch_size must be at most"),
    "layers": ("layers", 10**9, "layers must be at most"),
    **{
        f"no {name}": (name, "null", name)
        for name in ("seed", "warmup", "optimizer", "window", "mode")
    },
}


@pytest.mark.parametrize(("name", "value", "words"), FAULTS.values(), ids=FAULTS)
def test_a_value_beyond_the_limits_is_refused_from_a_file_or_a_flag(name, value, words):
    with pytest.raises(TrainerError, match=words):
        read(f"{name}: {value}")
    if name != "optimizer":  # as a flag's text, null is a name
        with pytest.raises(TrainerError, match=words):
            read("", f"--{name}", str(value))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("learning_rate:", "learning_rate is empty"),
        ("output_dir: [a]", "one name"),
        ("seed: !!float x", "not valid YAML"),
        ("? [a]\n: 1", "not valid YAML"),
        ("optimizer_args: '&a {x: *a}'", "alias stands inside"),
        pytest.param("#" * 5_000_000, "4 MiB", id="large"),
    ],
)
def test_a_faulty_file_is_refused(text, words):
    with pytest.raises(TrainerError, match=words):
        read(text)


def test_the_limits_hold_in_python_too():
    with pytest.raises(TrainerError, match="max_epochs must be at most"):
        build("cpu", max_epochs=10**12).fit()


class NoEvaluation(Toy):
    def build_dataset(self, split):
        return super().build_dataset(split) if split == "train" else None


def idle(capsys, task=Toy, **settings):
    build("cpu", task, **settings).fit()
    lines = capsys.readouterr().out.splitlines()
    return {line.split()[1][2:] for line in lines if "has no effect" in line}


def test_settings_without_an_effect_are_named(capsys, monkeypatch):
    monkeypatch.delitem(LOGGERS, "curves", raising=False)
    settings = dict(
        eval_batch_size=2,
        max_eval_batches=1,
        monitor_mode="max",
        min_learning_rate=0.01,
        decay_norms_and_biases=True,
        compile_backend="eager",
        wandb_project="mine",
        blocks=["Block"],
        stop_at_step=5,
        keep_every=5,
        profile_steps=[5, 6],
        skip_loss_spikes=3,
        warmup=0.01,
    )
    assert idle(capsys, NoEvaluation, **settings) == set(settings)
    assert idle(capsys, scheduler="plateau") == {"scheduler"}
    assert not idle(capsys, scheduler="cosine", min_learning_rate=0.01, keep_every=4, warmup=0.5)

    stopping = dict(monitor="eval/loss", early_stopping_patience=1)
    for few in (dict(eval_every=0), dict(eval_every=2), dict(max_epochs=2), dict(max_steps=8)):
        assert idle(capsys, **stopping, **few) == {"early_stopping_patience"}
    for enough in (dict(eval_every=1), dict(max_epochs=3), dict(max_steps=9)):
        assert not idle(capsys, **stopping, **enough)
