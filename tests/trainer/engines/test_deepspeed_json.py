"""Each key of DeepSpeed's JSON leaves the result a plain loop's, or is refused by name."""

import json
import time
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

from harness import Job, on_ranks
from programs.compare import Network, Program, as_a_trainer, in_a_plain_loop, judge
from trainer import TrainConfig, TrainerError
from trainer.engines.deepspeed.keys import (
    ACTING,
    FLAG_FOR_SECTION,
    IGNORED,
    OFF_VALUES,
    PASSED,
)
from trainer.engines.deepspeed.settings import EngineSettings
from trainer.metrics.loggers import LOGGERS

Z = "zero_optimization."
OFFLOAD = {Z + "offload_optimizer.device": "cpu"}
TRIED = {
    "prescale_gradients": [True],
    "gradient_predivide_factor": [4.0],
    "communication_data_type": ["fp32"],
    Z + "reduce_bucket_size": [7],
    Z + "contiguous_gradients": [False],
    Z + "overlap_comm": [True, False],
    Z + "reduce_scatter": [False],
    Z + "allgather_bucket_size": [8],
    Z + "use_multi_rank_bucket_allreduce": [False],
    Z + "round_robin_gradients": [True],
    Z + "parameter_alignment": [True],
    Z + "sub_group_size": [7],
    Z + "stage3_prefetch_bucket_size": [0],
    Z + "stage3_param_persistence_threshold": [10, 1e6],
    Z + "stage3_model_persistence_threshold": [12],
    Z + "stage3_max_live_parameters": [0],
    Z + "stage3_max_reuse_distance": [1e9],
    Z + "stage3_use_all_reduce_for_fetch_params": [True],
    Z + "stage3_allgather_sequential": [True],
    Z + "enable_sanity_checks": [True],
    Z + "offload_optimizer.pin_memory": [False, True],
    Z + "offload_param.pin_memory": [False, True],
    Z + "cpu_offload": [True],
    Z + "cpu_offload_param": [True],
}
"""For each key that reaches DeepSpeed, values other than the default."""
NEEDS = {
    Z + "stage3_model_persistence_threshold": {Z + "stage3_param_persistence_threshold": 10},
    Z + "offload_optimizer.pin_memory": OFFLOAD,
    Z + "offload_param.pin_memory": {Z + "offload_param.device": "cpu"},
}
AUTO = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
AUTO += ["gradient_clipping", "bf16.enabled", "fp16.enabled", Z + "reduce_bucket_size"]
HUGGING_FACE = {
    **dict.fromkeys(AUTO, "auto"),
    **{"fp16.loss_scale": 0, "fp16.loss_scale_window": 1000, "fp16.initial_scale_power": 16},
    **{"fp16.hysteresis": 2, "fp16.min_loss_scale": 1, "steps_per_print": 2000},
    **{"wall_clock_breakdown": False, "zero_allow_untested_optimizer": True},
    **{Z + "offload_optimizer.device": "none", Z + "offload_optimizer.pin_memory": True},
    **{Z + "allgather_partitions": True, Z + "allgather_bucket_size": 2e8},
    **{Z + "overlap_comm": True, Z + "reduce_scatter": True, Z + "contiguous_gradients": True},
    **{Z + "sub_group_size": 1e9, Z + "stage3_prefetch_bucket_size": "auto"},
    **{Z + "stage3_param_persistence_threshold": "auto", Z + "stage3_max_live_parameters": 1e9},
    **{Z + "stage3_max_reuse_distance": 1e9, Z + "stage3_gather_16bit_weights_on_model_save": True},
}
UNSUPPORTED = [
    *FLAG_FOR_SECTION,
    *("compression_training", "curriculum_learning", "eigenvalue", "elasticity", "nebula"),
    *("progressive_layer_drop", "quantize_training", "sparse_attention"),
    *(Z + "zenflow", Z + "reflow", Z + "zeropp_loco_param"),
]
"""DeepSpeed's sections that keys.py leaves out on purpose."""


class Awkward(Program):
    """Tied, frozen and unused weights, a write between steps, an evaluation and a resume."""

    steps, stop_at = 5, 1

    def model(self):
        model = Network()
        model.unused = nn.Linear(2, 3)
        model.blocks[0].linear.bias.requires_grad_(False)
        model.blocks[1].linear.bias = model.first.bias
        return model

    def after_step(self, model, optimizer, step):
        with torch.no_grad():
            model.blocks[1].linear.weight.clamp_(-0.3, 0.3)


def write(values, file="ds.json"):
    nested = {}
    for path, value in values.items():
        *sections, name = path.split(".")
        inner = nested
        for section in sections:
            inner = inner.setdefault(section, {})
        inner[name] = value
    Path(file).write_text(json.dumps(nested))
    return file


def settings(values, stage=3, **flags):
    config = TrainConfig(deepspeed_config=write(values), zero_stage=stage, **flags)
    return EngineSettings(config).for_engine(1, torch.device("cpu"))


def judge_all(cases):
    LOGGERS.pop("curves")
    warnings.simplefilter("ignore")
    expected = in_a_plain_loop(Awkward())
    return [
        judge(
            Awkward,
            f"zero{stage}",
            Path(f"run-{number}"),
            expected,
            micro_batch_size=2,
            deepspeed_config=file,
        )
        for number, (stage, file) in enumerate(cases)
    ]


def assert_all_right(cases, ranks=2):
    files = [(stage, write(values, f"{n}.json")) for n, (stage, values) in enumerate(cases)]
    verdicts = Job(ranks, judge_all, files).wait(240).ok().results[0]
    others = [
        f"{case}: {kind}, {detail[-400:]}"
        for case, (kind, detail) in zip(cases, verdicts, strict=True)
        if kind != "right"
    ]
    assert not others, "\n".join(others)


def test_usual_files_train_as_a_plain_loop():
    round_robin = {Z + "round_robin_gradients": True}
    assert_all_right([(2, HUGGING_FACE), (3, HUGGING_FACE), (2, round_robin | OFFLOAD)])


@pytest.mark.slow
@pytest.mark.parametrize("stage", range(4))
def test_each_passed_key_trains_as_a_plain_loop(stage):
    cases = [
        (stage, {**NEEDS.get(path, {}), path: value})
        for path, values in TRIED.items()
        for value in values
        if stage in ACTING[path].stages
    ]
    assert_all_right(cases)


@pytest.mark.slow
def test_passed_keys_together_on_three_ranks():
    together = {path: values[0] for path, values in TRIED.items() if "offload" not in path}
    cases = [(stage, together) for stage in range(4)]
    assert_all_right(cases + [(stage, together | OFFLOAD) for stage in (1, 2, 3)], ranks=3)


@pytest.mark.quick
def test_every_passed_key_is_tried():
    assert set(PASSED) <= set(TRIED)


@pytest.mark.quick
def test_an_ignored_key_gets_a_notice_and_never_reaches_deepspeed(capsys):
    without = settings({})
    for path in IGNORED:
        assert settings({path: {"some_key": 1}}) == without, path
        assert f"no effect from {path}" in capsys.readouterr().out
    assert settings({Z + "zero_quantized_weights": True}, stage=2) == settings({}, stage=2)
    assert "zero_quantized_weights: ZeRO-2 does not use it" in capsys.readouterr().out


@pytest.mark.quick
def test_a_refused_key_is_named_unless_it_asks_for_nothing():
    for path in UNSUPPORTED:
        with pytest.raises(TrainerError, match=f"ds.json: the trainer supports no key {path}. Rem"):
            settings({path: {"enabled": False}})
        assert settings({path: {}}) == settings({})
    for path, off in OFF_VALUES.items():
        on = {bool: True, int: 2, str: "sum"}[type(off)]
        with pytest.raises(TrainerError, match=f"no key {path}. Remove it, or set it to"):
            settings({path: on})
        assert settings({path: off}) == settings({})


@pytest.mark.quick
def test_a_value_of_the_wrong_type_is_refused():
    types = {path: key.type for path, key in ACTING.items()}
    types |= {path: type(off) for path, off in OFF_VALUES.items()}
    for path, kind in types.items():
        for value in [[1], 3 if kind in (str, bool) else "many"]:
            with pytest.raises(TrainerError, match=f"{path} must be"):
                settings({path: value})


@pytest.mark.quick
@pytest.mark.parametrize("path", ["communication_data_type", Z + "cpu_offload"])
def test_auto_leaves_the_choice_to_the_flags(path):
    assert settings({path: "auto"}) == settings({})


@pytest.mark.quick
@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"zero_optimisation.stage": 3}, "no key zero_optimisation. Did you mean zero_optimiz"),
        ({"overlap_comm": True}, "Did you mean zero_optimization.overlap_comm"),
        ({"fp16.los_scale": 0}, "no key fp16.los_scale"),
        ({"zero_optimization": True}, "zero_optimization must be an object"),
        ({Z + "reduce_bucket_size": 0}, "reduce_bucket_size is too small"),
        ({Z + "reduce_bucket_size": 2.5}, "must be a whole number"),
        ({"communication_data_type": "fp16"}, "would round the gradients"),
        ({Z + "max_reuse_distance": 1, Z + "stage3_max_reuse_distance": 2}, "twice"),
        ({Z + "cpu_offload": True, Z + "offload_optimizer.device": "none"}, "cpu_offload"),
    ],
)
def test_a_mistake_is_refused(values, words):
    with pytest.raises(TrainerError, match=words):
        settings(values)


@pytest.mark.quick
def test_other_spellings_mean_the_same():
    loose = {"_comment": "mine", Z + "overlap_comm": "false", Z + "offload_param": None}
    loose |= {Z + "max_reuse_distance": 5e2, Z + "cpu_offload": True, "optimizer": {}}
    strict = {Z + "overlap_comm": False, Z + "stage3_max_reuse_distance": 500, **OFFLOAD}
    assert settings(loose) == settings(strict)


def installed_keys():
    from deepspeed.runtime import config, precision_config
    from deepspeed.runtime.zero import config as zero

    found = set(config._REMOVED_TOP_LEVEL_CONFIG_KEYS)
    found |= {Z + name for name in config._REMOVED_ZERO_CONFIG_KEYS}

    class Noting(dict):
        """The top level has no schema, so see what DeepSpeed asks it for."""

        def get(self, name, default=None):
            found.add(name)
            return super().get(name, default)

        def __contains__(self, name):
            found.add(name)
            return super().__contains__(name)

        def keys(self):
            return self

    config.DeepSpeedConfig(Noting(train_batch_size=1))
    schemas = {
        "zero_optimization": zero.DeepSpeedZeroConfig,
        Z + "offload_param": zero.DeepSpeedZeroOffloadParamConfig,
        Z + "offload_optimizer": zero.DeepSpeedZeroOffloadOptimizerConfig,
        "bf16": precision_config.DeepSpeedBF16Config,
        "fp16": precision_config.DeepSpeedFP16Config,
    }
    for section, schema in schemas.items():
        for name, field in schema.model_fields.items():
            found |= {f"{section}.{name}", f"{section}.{field.alias or name}"}
    return found - set(schemas)


def test_every_key_of_the_installed_deepspeed_has_been_considered():
    found = on_ranks(1, installed_keys).ok().results[0]
    assert {"gradient_allreduce_op", "wandb", "aio"} <= found
    considered = {*ACTING, *IGNORED, *OFF_VALUES, *UNSUPPORTED}
    aliases = {path.replace(".stage3_", ".") for path in considered}
    assert found - considered - aliases == set()


class Stalls(Program):
    """Rank 1 stops in a backward pass, while rank 0 waits in one of the engine's own groups."""

    def loss(self, model, batch, step):
        loss = super().loss(model, batch, step)
        if step == 2 and torch.distributed.get_rank() == 1:
            loss.register_hook(lambda gradient: time.sleep(7))
        return loss


def time_out(backend):
    LOGGERS.pop("curves")
    as_a_trainer(Stalls(), backend, output_dir="run", timeout=4, per_micro_batch_loss=True).fit()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["zero2", "zero3"])
def test_the_timeout_reaches_the_engines_own_groups(backend):
    waiting = on_ranks(2, time_out, backend).outputs[0]
    assert "Timed out waiting 4000ms" in waiting and "deepspeed/comm" in waiting, waiting
