"""A seeded sample of the generated programs. The benchmark `programs` runs a thousand."""

import copy
from functools import partial
from pathlib import Path

import pytest

from harness import on_ranks
from programs.choices import LATE, PROGRAM_COUNT, command, draw, parse, shrink, words
from programs.compare import BACKENDS, as_a_trainer, in_a_plain_loop, judge
from programs.generated import Generated, judge_generated
from programs.stability import is_stable
from trainer.metrics.loggers import LOGGERS
from trainer.update import Updater


def judge_each(cases):
    LOGGERS.pop("curves")  # drawing would take most of the time
    return [judge_generated(*case, Path(str(number))) for number, case in enumerate(cases)]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sample_is_right_or_refused(ranks):
    backends = ["cpu"] if ranks == 1 else [name for name in BACKENDS if name != "cpu"]
    cases = [(backends[seed % len(backends)], words(draw(seed))) for seed in range(12)]
    for verdicts in on_ranks(ranks, judge_each, cases).ok().results:
        for (backend, program), (kind, detail) in zip(cases, verdicts, strict=True):
            assert kind in ("right", "refused"), f"{command(parse(program), backend)}\n{detail}"
        assert [kind for kind, _ in verdicts].count("right") >= 9


ONCE_WRONG = [
    ("ddp", "layout=repeated tie=inside_a_block parametrize=old_weight_norm write=assign stop=2"),
    ("ddp", "layout=called_twice recompute=reentrant frozen=block freeze=unfreeze"),
    ("zero1", "hook=optimizer optimizer=elementwise"),
    ("zero2", "block=gru penalty=input_gradient data=some_without_targets micro_batch=3"),
    ("zero2", "unused=skipped_block penalty=one_weight stop=2"),
]
PART_WAYS_IN_STEP_2 = "block=experts layout=one_block data=some_without_targets micro_batch=2"


def test_the_small_cases_of_faults_that_the_generator_found():
    cases = [*ONCE_WRONG, ("fsdp", PART_WAYS_IN_STEP_2)]
    for *verdicts, last in on_ranks(2, judge_each, cases).ok().results:
        assert verdicts == [("right", "")] * len(ONCE_WRONG)
        assert last.kind == "refused" and "called different blocks" in last.detail


def test_changes_that_begin_late_are_right():
    programs = ["write=in_forward", "hook=gradient", "freeze=block optimizer=fused_adamw"]
    cases = [("ddp", f"{each} micro_batch=2 when={LATE} steps=13") for each in programs]
    for verdicts in on_ranks(2, judge_each, cases).ok().results:
        assert verdicts == [("right", "")] * len(cases)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_long_program_is_stable_in_plain_pytorch():
    long = [choices for choices in map(draw, range(PROGRAM_COUNT)) if "steps" in choices]
    assert len(long) > 100
    assert [words(choices) for choices in long if not is_stable(choices)] == []


@pytest.mark.quick
@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("write=in_forward hook=gradient", []),
        ("write=clamp", ["AfterStep"]),
        ("gradient=mask", ["BeforeUpdate"]),
    ],
)
def test_a_program_has_only_the_callbacks_that_it_needs(program, expected):
    callbacks = as_a_trainer(Generated(parse(program)), "cpu").build_callbacks()
    assert [type(callback).__name__ for callback in callbacks] == expected


def test_shrinking_finds_the_small_case_of_a_planted_fault(monkeypatch, tmp_path):
    apply = Updater.apply

    def forgets_to_clip_after_a_resume(self, losses):
        if was_stopped() and not self.config.stop_at_step:
            self.config = copy.copy(self.config)
            self.config.max_grad_norm = 0.0
        return apply(self, losses)

    def was_stopped():
        return any(folders[-1].glob("checkpoints/step-*"))

    def fails(choices):
        folders.append(tmp_path / str(len(folders)))
        make = partial(Generated, choices)
        return judge(make, "cpu", folders[-1], in_a_plain_loop(make())).kind == "wrong"

    folders = []
    monkeypatch.setattr(Updater, "apply", forgets_to_clip_after_a_resume)
    monkeypatch.delitem(LOGGERS, "curves", raising=False)
    large = parse("block=gru tie=head clip=tight scheduler=step write=clamp data=ragged stop=2")
    assert fails(large)
    assert command(shrink(large, fails), "cpu").endswith("programs cpu clip=tight stop=2")


@pytest.mark.quick
def test_a_seed_gives_one_program_that_its_words_repeat():
    programs = [draw(seed) for seed in range(200)]
    assert programs == [parse(words(draw(seed))) for seed in range(200)]
    assert len(set(map(words, programs))) == 200
    with pytest.raises(ValueError, match="choose from .*gru"):
        parse("block=grue")
