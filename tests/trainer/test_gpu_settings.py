"""The settings that are meant for a GPU, as far as they show on any device."""

import dataclasses
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import trainer
from harness import ROOT, difference, on_ranks, rows, run_as_main, shell, weights
from tiny import Tiny, command, launch
from toy import Toy, fit
from trainer.metrics.peak_flops import peak_flops_of
from trainer.run.settings import merge_settings
from trainer.run.speed_advice import report_unused_speed

GPU = torch.device("cuda")


@pytest.mark.quick
def test_precision_auto_follows_the_device(capsys):
    for capability, expected in (((9, 0), "bf16"), ((7, 5), "fp16")):
        config = trainer.TrainConfig(precision="auto")
        with mock.patch("torch.cuda.get_device_capability", return_value=capability):
            config = merge_settings(config, "train", "ddp", GPU, has_trained=False)
        assert config.precision == expected
    command("--precision auto --half_weights --output_dir run")
    assert "precision: fp32" in Path("run/config.yaml").read_text()
    assert "--half_weights has no effect" in capsys.readouterr().out


@pytest.mark.quick
@pytest.mark.parametrize(
    ("flag", "expected"),
    [("", (False, True)), ("--tf32", (True, True)), ("--tf32 false", (False, False))],
)
def test_tf32_holds_for_the_run_alone(flag, expected):
    def switches():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    seen = []
    command(f"{flag} --output_dir run", when={"step 1": lambda: seen.append(switches())})
    assert seen == [expected] and switches() == (False, True)


@pytest.mark.quick
def test_the_compile_mode_reaches_torch():
    with mock.patch("torch.compile", side_effect=lambda function, **_: function) as compile:
        launch(compile=True, compile_mode="max-autotune")
    assert compile.call_args.kwargs["mode"] == "max-autotune"
    with pytest.raises(trainer.TrainerError, match="no --compile_mode fast. There are: default"):
        launch(output_dir="other", compile=True, compile_mode="fast")


class CountsFlops(Toy):
    def flops_per_token(self, model):
        return 10


def test_the_share_of_the_peak_is_over_all_devices():
    fit("ddp", 2, "run", CountsFlops, augment=True, peak_flops=1e6, max_steps=1).ok()
    (row,) = rows("run", "train/mfu")
    assert row["train/mfu"] == pytest.approx(10 * row["train/tokens_per_second"] / 2e6)
    names = {"H100 80GB HBM3": 989e12, "H100 PCIe": 756e12, "L40S": 362e12, "RTX A1000": None}
    for name, peak in names.items():
        with mock.patch("torch.cuda.get_device_name", return_value=f"NVIDIA {name}"):
            assert peak_flops_of(GPU) == peak


@pytest.mark.quick
def test_a_gpu_run_is_told_what_it_leaves_unused_but_not_what_it_chose(capsys):
    def advice(**settings):
        made = Tiny(Tiny.config_class(**settings))
        made.fit()
        assert "unused" not in capsys.readouterr().out
        world = dataclasses.replace(made.world, device=GPU)
        parts = made.parameter_shards, made.training_data, made.metric_window
        report_unused_speed(made.config, world, *parts, has_own_step=False)
        return capsys.readouterr().out

    assert "Try --precision auto." in advice(output_dir="default")
    assert not advice(output_dir="chosen", precision="fp32")


# FP8


class Wide(Toy):
    def build_model(self):
        self.config.width = 128
        return super().build_model()


def plain_float8_loop():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    from toy import Net, collate, make_samples, mean_loss

    torch.manual_seed(0)
    model, samples = Net(128), make_samples(26)
    options = Float8LinearConfig(emulate=True, pad_inner_dim=True)
    convert_to_float8_training(model.blocks, config=options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for start in (0, 8):
        optimizer.zero_grad()
        mean_loss(model, collate(samples[start : start + 8])).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.slow
def test_fp8_takes_the_step_of_torchaos_own_conversion_on_every_backend():
    settings = dict(sampler="sequential", max_steps=2, micro_batch_size=8)
    expected = on_ranks(1, plain_float8_loop).ok().results[0]
    fit("cpu", 1, "fp32", Wide, **settings).ok()
    assert difference("fp32", expected) > 1e-3
    for backend, ranks in (("cpu", 1), ("fsdp", 2), ("zero3", 2)):
        output = fit(backend, ranks, backend, Wide, fp8=True, **settings).ok().output
        assert difference(backend, expected) < 1e-5
        assert "4 layers train in FP8" in output and "emulated" in output
    fit("cpu", 1, "narrow", Toy, fp8=True).refused("--fp8", "at least 128")


@pytest.mark.slow
@pytest.mark.gpu
def test_fp8_trains_adapters_on_a_base_and_evaluates_without_it():
    pytest.importorskip("torchao")
    from tasks.finetune import Finetune
    from tiny_models import make_model, write_sums

    model = make_model("llama", "llama", hidden_size=128)
    settings = dict(pretrained_model=model, train_data=write_sums(), eval_data=write_sums())
    settings |= dict(lora_rank=2, precision="bf16", eval_at_start=True, max_steps=2)
    settings |= dict(optimizer="sgd", learning_rate=0.1, warmup=0)
    for name in ("plain", "fp8"):
        fit("cpu", 1, name, Finetune, fp8=name == "fp8", **settings).ok()
    assert rows("fp8", "eval/loss")[0]["eval/loss"] == rows("plain", "eval/loss")[0]["eval/loss"]
    moved = max(each.abs().max() for name, each in weights("plain").items() if "lora_B" in name)
    assert 0 < difference("fp8", "plain") < 0.3 * moved


# Leaving


def noting_the_end(*arguments):
    destroy = torch.distributed.destroy_process_group
    torch.distributed.destroy_process_group = lambda: (destroy(), print("destroyed", flush=True))
    run_as_main(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--max_steps 1", "--train_data absent.csv"])
def test_the_command_line_destroys_the_process_group(flags):
    outcome = on_ranks(2, noting_the_end, ROOT / "ddp_train.py", *flags.split())
    assert all("destroyed" in output for output in outcome.outputs)


@pytest.mark.slow
def test_a_program_that_calls_fit_destroys_it_at_its_exit():
    program = (
        "import atexit, torch.distributed as d, toy\n"
        "atexit.register(lambda: print('still there:', d.is_initialized()))\n"
        "toy.build('ddp', max_steps=1).fit()\n"
        "raise KeyError"
    )
    outcome = shell(sys.executable, "-c", program, PYTHONPATH=f"{ROOT}:{ROOT / 'tests'}")
    assert "still there: False" in outcome.output
