"""`--mode replay` and `--rewind_to`. Both rebuild a step, and check that against the run's log."""

import json
import math
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ..config import TrainConfig, chosen_names, stored_settings, traits_of, with_setting
from ..data.predictions import written_to
from ..distributed.devices import CPU
from ..distributed.membership import join
from ..distributed.world import World
from ..errors import NotDeterministic, TrainerError
from ..messages import messages_of_a_run, notice, notify, warn
from ..run.find_weights import REWOUND, branch_point, is_same_path, peek_checkpoint
from ..run.history import Phase, phase_of_step, phases_of
from ..run.inheritance import is_same_value
from ..run.mirrored_folder import folder_for
from ..run.process_state import keeping_process_state
from ..run.settings import changes_since
from ..store import tree
from ..store.path import Location, locate
from ..store.session import store_session
from .past import Past
from .rebuild import Rebuild, Trainer, left_to_the_user, with_settings_of
from .samples import Sample, SampleScores

_WITHOUT_SAVES = {
    "save_every": 0,
    "save_every_epochs": 0,
    "save_every_minutes": 0,
    "keep_every": None,
    "keep_last": 1,
    "use_best": False,
    "sanity_eval_batches": 0,
    "max_bad_steps": 2**31,
}
_STEPS_FOR_A_CHECK = 50
"""A replay goes on for at most so many steps, if the next logged row is its only reason."""
_LARGE_DRIFT = 0.01
_SHOWN_SAMPLES = 5


def replay(trainer: Trainer, step: int | None) -> None:
    config = with_setting(trainer.config, "mode", "replay")
    if step is None or not config.output_dir:
        raise TrainerError("--mode replay needs the run's --output_dir, and a --replay_step.")
    folder = locate(config.output_dir)
    with _ranks_of(trainer) as world:
        past = world.on_main(partial(Past.of, folder))
        past.require_step(step, "--replay_step")
        if past.initial_weights and "init_from" in chosen_names(config):
            is_as_stored = config.init_from == past.phases[0].settings.get("init_from")
            past.initial_weights = past.initial_weights if is_as_stored else config.init_from
        phase = phase_of_step(past.phases, step)
        if step in phase.settings.get("skip_steps", ()):
            raise TrainerError(f"This run left out step {step}. Replay it in a run that took it.")
        _report_unused_flags(config, phase)
        world.on_main(partial(tree.require_writable, folder))

        scores = SampleScores(step)
        scratch = folder / f".partial-replay-{world.on_main(lambda: secrets.token_hex(4))}"
        rebuild = Rebuild(
            users_trainer=trainer,
            users_config=config,
            world=world,
            past=past,
            scratch=scratch,
            changes=_WITHOUT_SAVES,
            callbacks=[scores],
        )
        try:
            _run_on_any_backend(rebuild, step)
        finally:
            if world.is_main:
                tree.remove(scratch)
        for remark in scores.remarks:
            notice(remark)
        drift = _check(rebuild, is_for_a_branch=False)
        facts = {"step": step, "from_step": rebuild.start, "drift": drift}
        world.on_main(partial(_write, folder / "replay" / f"step-{step}", scores.samples, facts))


def rewind(trainer: Trainer) -> None:
    """Before a branch's launch: see to it that its parent's step has a checkpoint somewhere."""
    config: TrainConfig = trainer.config
    step, parent = config.rewind_to, locate(str(config.resume_from))
    assert step is not None
    if is_same_path(config.resume_from, config.output_dir):
        raise TrainerError("--rewind_to starts a branch, so give it a new --output_dir.")
    with _ranks_of(trainer) as world:
        folder = folder_for(config, world, None).location
        has_begun = not config.overwrite and world.on_main(lambda: bool(peek_checkpoint(folder)))
        if has_begun and step:
            return  # The branch goes on from its own checkpoint.
        past = world.on_main(partial(Past.of, parent))
        rebuild = partial(Rebuild, users_trainer=trainer, users_config=config, world=world)
        if step == 0:
            trainer.config = _for_a_new_start(config, past)
            if has_begun:
                world.on_main(partial(_refuse_other_run, folder, trainer.config))
            return

        past.require_step(step, "--rewind_to")
        was_skipped = step in phase_of_step(past.phases, step).settings.get("skip_steps", ())
        if step in config.skip_steps and not was_skipped:
            raise TrainerError(
                f"--rewind_to {step} keeps step {step}. To skip that, give --rewind_to {step - 1}."
            )
        if later := [phase.after_step for phase in past.phases if phase.after_step >= step]:
            notice(
                f"{parent} went on with other settings after step {later[0]}. The branch has "
                f"those of step {step}, unless you give others."
            )
        world.on_main(partial(tree.remove, folder / REWOUND))
        at_hand = past.checkpoints.pop(step, None)
        if at_hand and at_hand.parent.parent == parent:
            return
        to_the_step = rebuild(past=past, scratch=folder / REWOUND)
        to_the_step.run(step, lambda start: step)

        following = min((each for each in past.logged_steps if each >= step), default=step)
        if not to_the_step.rows and following > step:
            # The next logged row is the only one that can show whether these are the weights.
            past.checkpoints[step] = branch_point(partial(getattr, config))
            onwards = rebuild(past=past, scratch=folder / REWOUND / "on", changes=_WITHOUT_SAVES)
            onwards.run(step, lambda start: following)
            to_the_step.rows = onwards.rows
        _check(to_the_step, is_for_a_branch=True)


def _refuse_other_run(folder: Location, config: TrainConfig) -> None:
    """A branch from step 0 has no checkpoint of its parent, so only its settings tell."""
    if changes := changes_since(phases_of(folder)[0].settings, config):
        raise TrainerError(
            f"{folder} already holds a run that did not begin as this one would ({changes[0]}). "
            "Use another --output_dir, or drop --resume_from and --rewind_to to continue that run."
        )


@contextmanager
def _ranks_of(trainer: Trainer) -> Iterator[World]:
    config = trainer.config
    with (
        keeping_process_state(),
        messages_of_a_run(config.quiet),
        store_session(config.store_timeout),
    ):
        yield World(CPU) if trainer.engine_class().is_single_process else join(config.timeout)


def _for_a_new_start(config: TrainConfig, past: Past) -> TrainConfig:
    """Before its first step, a run has nothing to hand on but its settings."""
    own = {name: getattr(config, name) for name in chosen_names(config)}
    own |= {"resume_from": None, "rewind_to": None, "new_data": False}
    config = with_settings_of(past.phases[0], config)
    for name, value in {"init_from": past.initial_weights, **own}.items():
        config = with_setting(config, name, value)
    return config


def _run_on_any_backend(rebuild: Rebuild, step: int) -> None:
    def end_for(start: int) -> int:
        """The next logged row also covers the step itself."""
        logged = rebuild.past.logged_steps
        following = min((each for each in logged if each >= step), default=step)
        has_other_row = any(start < each < step for each in logged)
        return step if has_other_row and following - step > _STEPS_FOR_A_CHECK else following

    try:
        rebuild.run(step - 1, end_for)
    except NotDeterministic as refusal:
        notice(f"{refusal} So this replay goes without it.")
        rebuild.changes = {**rebuild.changes, "deterministic": False}
        rebuild.run(step - 1, end_for)


def _report_unused_flags(config: TrainConfig, phase: Phase) -> None:
    traits, given = traits_of(type(config)), stored_settings(config)
    for name in sorted(chosen_names(config) & given.keys() - left_to_the_user(config)):
        stored = phase.settings.get(name, given[name])
        if not traits[name].is_per_machine and not is_same_value(stored, given[name]):
            notice(f"--{name} is not used, as that step was taken with {stored}.")


def _check(rebuild: Rebuild, is_for_a_branch: bool) -> float | None:
    """Returns the largest relative difference from a logged loss, if any could be compared."""
    past, own = rebuild.past, rebuild.rows
    logged = rebuild.world.on_main(partial(past.rows, rebuild.start, max(own, default=0)))
    drifts = {
        (step, name): abs(own[step][name] - row[name]) / max(abs(row[name]), 1e-12)
        for step, row in logged.items()
        for name in ("train/loss", "train/worst_loss")
        if row.get(name) is not None and name in own.get(step, ())
    }
    if not drifts:
        notice("the run logged no loss in these steps, so there is nothing to check them against.")
        return None
    (worst_step, _), drift = max(drifts.items(), key=lambda item: item[1])
    compared = f"the logged rows up to step {max(drifts)[0]}"
    # Rounding needs many steps to grow, so a large difference in the first row has another cause.
    first_drift = max(each for (step, _), each in drifts.items() if step == min(drifts)[0])
    if drift == 0:
        notify(f"Checked against {compared}: the losses are exactly the same.")
    elif rebuild.is_deterministic:
        first = min(step for (step, _), each in drifts.items() if each)
        raise TrainerError(
            f"This run is --deterministic, but the loss of step {first} does not come out as it "
            f"was logged (it drifts by up to {drift:.1e}). The program, the kind of device or a "
            "library's version has changed. To go on all the same, add --deterministic false."
        )
    elif is_for_a_branch and first_drift >= _LARGE_DRIFT:
        raise TrainerError(
            f"The loss of step {min(drifts)[0]} comes out {first_drift:.1%} off the logged one, so "
            "these are not the weights that the run had. Use the program that it was trained with, "
            f"or branch at a step that has a checkpoint, such as --rewind_to {rebuild.start}."
        )
    elif drift < _LARGE_DRIFT:
        notify(
            f"Checked against {compared}: the losses drift by at most {drift:.1e} of their size."
        )
    else:
        warn(
            f"checked against {compared}, the loss drifts by {drift:.1%} at step {worst_step}. So "
            "these are not quite the weights that the run had. Has the program changed?"
        )
    return drift


def _badness(sample: Sample) -> float:
    if sample["loss"] is None:  # It has no targets.
        return -math.inf
    is_finite = math.isfinite(sample["loss"] + sample["grad_norm"])
    return sample["loss"] if is_finite else math.inf


def _write(folder: Location, samples: list[Sample], facts: dict[str, Any]) -> None:
    samples = sorted(samples, key=_badness, reverse=True)
    has_text = any(sample["text"] for sample in samples)
    names = ["index", "loss", "grad_norm"]
    names += [name for name in samples[0] if name == "shard" or (name == "text" and has_text)]
    with tempfile.TemporaryDirectory() as local:
        path = Path(local, "samples.csv")
        list(written_to(path, [{name: [each[name] for each in samples] for name in names}]))
        tree.write(folder / "samples.csv", path.read_bytes())
    tree.write(folder / "replay.json", json.dumps(facts).encode() + b"\n")

    notify(f"The worst of step {facts['step']}'s {len(samples)} samples:")
    for sample in samples[:_SHOWN_SAMPLES]:
        scores = [f"{name} {sample[name]:.4g}" for name in names[1:3] if sample[name] is not None]
        text = [repr(sample["text"][:60])] if sample["text"] else []
        notify("  ".join(["", f"index {sample['index']}", *scores, *text]))
    notify(f"All of them: {folder / 'samples.csv'}")
