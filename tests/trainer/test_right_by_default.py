"""Ordinary losses, data and optimizers take a plain loop's step, or an audit refuses them.

The programs are those of programs/wide/. The benchmark `wide_programs` runs a thousand.
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import toy
import trainer
from harness import difference, on_ranks, rows, saved_steps, series
from programs.choices import words
from programs.compare import BACKENDS
from programs.wide.choices import draw, parse
from programs.wide.program import as_a_trainer, in_a_plain_loop, judge_wide
from trainer.audits.same_data import SameDataAudit
from trainer.audits.split_loss import SplitLossAudit
from trainer.distributed.membership import join
from trainer.losses.denominators import Denominators
from trainer.metrics.loggers import LOGGERS

RIGHT = [
    ("ddp", "loss=class_weights"),
    ("fsdp", "loss=zero_weights micro_batch=1"),
    ("zero3", "loss=model_output micro_batch=2 clip=tight stop=2"),
    ("zero1", "loss=guarded collator=drops_rows"),
    ("ddp", "loss=scaled loss_weight=given collator=adds_rows"),
    ("ddp", "loss=ignored loss_weight=given norm=batch"),
    ("fsdp", "norm=batch sampler=uneven stop=1"),
    ("ddp", "data=curriculum workers=1"),
    ("zero2", "optimizer=no_rate stop=2"),
    ("ddp", "data=unseeded_stream collator=changes_samples"),
    ("ddp", "loss=cancelling data=unseeded_field noise=own_generators micro_batch=2"),
    ("zero3", "loss=tokens noise=drop_path"),
    ("ddp", "norm=batch noise=bf16 micro_batch=2"),
]
REFUSED = [
    ("ddp", "loss=masked_mean", "loss_weight"),
    ("zero3", "loss=smoothed_tokens micro_batch=1", "--per_micro_batch_loss"),
    ("fsdp", "loss=in_batch_negatives", "backward_joint"),
    ("ddp", "collator=drops_rows micro_batch=2", "rows that the collator keeps"),
    ("ddp", "loss=dice collator=changes_samples data=stream", "backward_joint"),
    ("ddp", "loss=cancelling collator=adds_rows", "loss_weight"),
    ("ddp", "sampler=distributed", "DistributedSampler"),
    ("ddp", "data=subset_by_rank", "different samples from the train dataset"),
    ("fsdp", "data=stream_by_rank", "split_dataset_by_node"),
]


def judge_each(cases):
    LOGGERS.pop("curves")  # drawing would take most of the time
    return [judge_wide(*case[:2], Path(str(number))) for number, case in enumerate(cases)]


def fit(program, backend="cpu", output_dir="run", **flags):
    return as_a_trainer(parse(program), backend, output_dir=output_dir, **flags).fit()


@pytest.mark.oldest
def test_sound_programs_are_right_and_others_are_refused_with_their_cause():
    for verdicts in on_ranks(2, judge_each, [*RIGHT, *REFUSED]).ok().results:
        assert verdicts[: len(RIGHT)] == [("right", "")] * len(RIGHT)
        for (_, program, cause), verdict in zip(REFUSED, verdicts[len(RIGHT) :], strict=True):
            assert verdict.kind == "refused" and cause in verdict.detail, (program, verdict)


@pytest.mark.slow
def test_a_seeded_sample_is_right_or_refused():
    backends = [name for name in BACKENDS if name != "cpu"]
    cases = [(backends[seed % len(backends)], words(draw(seed))) for seed in range(18)]
    for verdicts in on_ranks(2, judge_each, cases).ok().results:
        assert {verdict.kind for verdict in verdicts} == {"right", "refused"}, verdicts


@pytest.mark.quick
@pytest.mark.parametrize(
    ("program", "owner", "method"),
    [
        ("loss=class_weights micro_batch=2", Denominators, "correction"),
        ("loss=masked_mean micro_batch=2", SplitLossAudit, "after_pass"),
    ],
)
def test_without_the_mechanism_the_program_is_wrong(program, owner, method, monkeypatch):
    monkeypatch.setattr(owner, method, lambda *_: None)
    assert judge_wide("cpu", program, Path("run")).kind == "wrong"


@pytest.mark.quick
def test_dropout_does_not_hide_a_wrong_denominator_and_the_flag_accepts_it():
    program = "loss=masked_mean noise=functional_dropout norm=batch micro_batch=3"
    with pytest.raises(trainer.TrainerError, match="The loss depends on how the batch is split"):
        fit(program, precision="bf16")
    assert saved_steps("run") == []
    fit(program, per_micro_batch_loss=True)
    assert saved_steps("run") == [5]


@pytest.mark.quick
def test_the_logged_loss_is_the_whole_batchs():
    fit("loss=ignored", output_dir="whole", log_every=2)
    fit("loss=ignored micro_batch=1", log_every=2)
    assert series("run", "train/loss") == pytest.approx(series("whole", "train/loss"), rel=1e-5)


def test_denominators_keep_the_bits_of_a_deterministic_run():
    program, flags = "loss=weighted_grid micro_batch=1", dict(deterministic=True)
    on_ranks(1, fit, program, output_dir="one", **flags).ok()
    on_ranks(2, fit, program, "fsdp", stop_at_step=2, **flags).ok()
    on_ranks(3, fit, program, "ddp", **flags).ok()
    assert difference("run", "one") == 0


class SplitsItsModel(trainer.Trainer):
    def build_model(self):
        blocks = [torch.nn.Linear(4, 4) for _ in range(4)]
        return torch.nn.Sequential(*blocks)

    def build_dataset(self, split):
        return list(torch.randn(16, 4)) if split == "train" else None

    def training_step(self, model, batch):
        return self.pipeline_loss(model(batch), batch)

    def pipeline_loss(self, output, batch):
        weights = torch.tensor([1.0, 5.0, 0.0, 2.0])
        return torch.nn.functional.cross_entropy(output, batch.argmax(1), weights)

    def pipeline_layers(self, model):
        first = trainer.PipelineLayer(lambda _, batch: model[0](batch), model[0])
        return [first, *(trainer.PipelineLayer(lambda x, _, m=m: m(x), m) for m in model[1:])]

    def tensor_parallel_plan(self, model):
        return {"1": "colwise", "2": "rowwise"}


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "way"), [("zero1", "pipeline"), ("fsdp", "tensor")])
def test_denominators_hold_in_a_split_model(backend, way):
    settings = dict(global_batch_size=8, optimizer="sgd", learning_rate=0.3, log_every=1)
    toy.fit("cpu", 1, "whole", SplitsItsModel, **settings).ok()
    settings |= {f"{way}_parallel": 2, "micro_batch_size": 2}
    toy.fit(backend, 4, "run", SplitsItsModel, **settings).ok()
    assert difference("run", "whole") < 1e-6
    assert series("run", "train/loss") == pytest.approx(series("whole", "train/loss"), rel=1e-5)


def test_batch_norm_stays_exact_when_a_resume_changes_the_ranks():
    fit("norm=batch", stop_at_step=1)
    on_ranks(3, fit, "norm=batch", "ddp", stop_at_step=3).ok()
    fit("norm=batch")
    assert difference("run", in_a_plain_loop(parse("norm=batch")).weights) < 1e-5


def test_a_schedule_free_run_is_evaluated_saved_and_resumed_in_the_right_modes():
    program = "optimizer=schedule_free"
    expected = in_a_plain_loop(parse(program))
    fit(program, output_dir="seldom", eval_every=0)
    fit(program, output_dir="often", eval_every=1, save_every=1, stop_at_step=2)
    fit(program, output_dir="often")
    assert difference("often", "seldom") == 0 and difference("often", expected.weights) < 1e-6
    scored = as_a_trainer(parse(program), "cpu", output_dir="often").evaluate()
    assert scored["eval/loss"] == pytest.approx(expected.eval_loss, abs=1e-6)

    on_ranks(2, fit, program, "fsdp", stop_at_step=2).ok()
    on_ranks(2, fit, program, "zero2").ok()
    assert difference("run", expected.weights) < 1e-5


@pytest.mark.filterwarnings("ignore")
def test_eight_bit_state_is_stored_in_eight_bits_and_resumes_exactly():
    with torch.compiler.set_stance("force_eager"):
        fit("optimizer=eight_bit", output_dir="unbroken", warmup=4)
        fit("optimizer=eight_bit", stop_at_step=2, warmup=4)
        fit("optimizer=eight_bit")
    assert difference("run", "unbroken") == 0
    (codes,) = Path("run/checkpoints/step-00000005").glob("optimizer.exp_avg.codes-*")
    assert {tensor.dtype for tensor in load_file(codes).values()} == {torch.uint8}


def test_a_group_without_a_rate_logs_none_and_takes_no_schedule():
    fit("optimizer=no_rate")
    assert rows("run", "train/loss") and not rows("run", "train/lr")
    with pytest.raises(trainer.TrainerError, match="Adafactor has a group without a learning rate"):
        fit("optimizer=no_rate", output_dir="other", scheduler="cosine")


class KeepsState(trainer.CPUTrainer):
    calls = 0

    def build_model(self):
        self.seen = []
        return torch.nn.Linear(2, 1)

    def build_dataset(self, split):
        return list(torch.randn(24, 2)) if split == "train" else None

    def training_step(self, model, batch):
        self.calls += 1
        if not self.is_padding:
            self.seen.append(len(batch))
        return (model(batch) - self.calls).square().mean()


@pytest.mark.quick
def test_the_audits_calls_leave_no_trace_on_the_trainer():
    settings = dict(global_batch_size=4, micro_batch_size=2)
    made = KeepsState(trainer.TrainConfig(output_dir="run", **settings))
    made.fit()
    assert made.calls == 12 and made.seen == [2] * 12
    KeepsState(trainer.TrainConfig(output_dir="off", per_micro_batch_loss=True, **settings)).fit()
    assert difference("run", "off") == 0


class HoldsOneTensor(KeepsState):
    def build_dataset(self, split):
        self.copied = []
        return torch.randn(1000, 2) if split == "train" else None

    def build_collator(self):
        def collate(rows):
            self.copied += [row.untyped_storage().nbytes() for row in rows if row._base is None]
            return torch.stack(rows)

        return collate


@pytest.mark.quick
def test_the_audit_copies_a_row_and_not_its_dataset():
    made = HoldsOneTensor(trainer.TrainConfig(output_dir="run", micro_batch_size=16, max_steps=1))
    made.fit()
    assert set(made.copied) == {8}


class SumsLate(KeepsState):
    def training_step(self, model, batch):
        errors = model(batch).square()
        return errors.sum() if self.step > 5 else errors.mean()


@pytest.mark.quick
def test_a_fault_that_begins_later_is_refused_before_the_next_save():
    config = trainer.TrainConfig(
        output_dir="run", global_batch_size=4, micro_batch_size=2, max_steps=12, save_every=4
    )
    with pytest.raises(trainer.TrainerError, match="In step 8, two micro-batches"):
        SumsLate(config).fit()
    assert saved_steps("run") == [4]
    state = json.loads(Path("run/checkpoints/step-00000004/state.json").read_text())
    assert state["settings"]["per_micro_batch_loss"] is False


def cancels_to_zero(model, batch):
    """An on-policy loss, whose advantages add up to zero in each group of two."""
    scores = model(batch).view(-1, 2)
    advantages = batch[:, 0].view(-1, 2) - batch[:, 0].view(-1, 2).mean(1, keepdim=True)
    return ((scores - scores.detach()).exp() * advantages * 1000).mean()


def in_bf16(model, batch):
    return model(batch).bfloat16().square().mean().float()


def turns_batch_norm_on(model, batch):
    return model.train()(batch).square().mean()


@pytest.mark.quick
@pytest.mark.parametrize("loss", [cancels_to_zero, in_bf16, turns_batch_norm_on])
def test_rounding_and_batch_norm_do_not_set_the_audit_off(loss):
    class Mine(KeepsState):
        def build_model(self):
            norm = torch.nn.BatchNorm1d(2, track_running_stats=False)
            has_norm = loss is turns_batch_norm_on
            return torch.nn.Sequential(*[norm] * has_norm, torch.nn.Linear(2, 1))

        def training_step(self, model, batch):
            return loss(model, batch)

    Mine(trainer.TrainConfig(output_dir="run", global_batch_size=8, micro_batch_size=4)).fit()
    assert saved_steps("run") == [3]


class AddsNoise(KeepsState):
    def build_collator(self):
        generator = torch.Generator().manual_seed(0)
        return lambda rows: torch.stack(rows) + torch.randn(len(rows), 2, generator=generator)


@pytest.mark.quick
def test_the_audit_says_that_it_abstains_and_rewinds_a_closures_generator(capsys):
    settings = dict(global_batch_size=4, micro_batch_size=2)
    AddsNoise(trainer.TrainConfig(output_dir="run", **settings)).fit()
    assert capsys.readouterr().out.count("the audit cannot tell") == 1
    AddsNoise(trainer.TrainConfig(output_dir="off", per_micro_batch_loss=True, **settings)).fit()
    assert difference("run", "off") == 0


class ManyTokens(KeepsState):
    def build_model(self):
        return torch.nn.Linear(2, 3)

    def build_dataset(self, split):
        return list(torch.randn(8, 500, 2)) if split == "train" else None

    def training_step(self, model, batch):
        labels = (batch[..., 0] > 0).long()
        return torch.nn.functional.cross_entropy(model(batch).flatten(0, 1), labels.flatten())


@pytest.mark.quick
def test_an_unknown_denominator_costs_no_step_in_fp16():
    settings = dict(global_batch_size=4, precision="fp16", optimizer="sgd", learning_rate=0.1)
    result = ManyTokens(trainer.TrainConfig(output_dir="run", micro_batch_size=2, **settings)).fit()
    ManyTokens(trainer.TrainConfig(output_dir="whole", **settings)).fit()
    assert result["train/skipped_steps"] == 0 and difference("run", "whole") < 1e-4


@dataclass(slots=True)
class Pictured:
    picture: Image.Image


class MakesItsOwnPictures:
    def __init__(self, rank):
        self.rank = rank

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {"inner": Pictured(Image.new("L", (2, 2), 2 * index + self.rank))}


def check_pictures():
    world = join(30)
    SameDataAudit(MakesItsOwnPictures(0), "train", world, None).check_indexed()
    with pytest.raises(trainer.TrainerError, match="different samples"):
        SameDataAudit(MakesItsOwnPictures(world.rank), "train", world, None).check_indexed()


def test_pictures_inside_objects_are_compared():
    on_ranks(2, check_pictures).ok()


class ScoresItsOwnShare(trainer.DDPTrainer):
    def build_model(self):
        return torch.nn.Linear(1, 1)

    def build_dataset(self, split):
        samples = list(torch.arange(8.0)[:, None])
        return samples if split == "train" else samples[self.world.rank :: 2]

    def training_step(self, model, batch):
        return model(batch).mean()

    def eval_step(self, model, batch):
        return {"loss": model(batch)}


def test_an_evaluation_set_that_is_split_by_rank_is_refused():
    on_ranks(2, fit_own_share).refused("different samples from the eval dataset")


def fit_own_share():
    sys.argv = ["mine.py", "--output_dir=run"]
    ScoresItsOwnShare.main()
