"""What would stall a job of hundreds of ranks, counted on a few."""

import resource

import pytest

from harness import Job, on_ranks
from test_capture import WithoutLossWeight
from toy import Toy, call
from traffic import Collectives, sockets
from trainer.checkpoint.checkpointer import Checkpointer
from trainer.distributed.membership import join
from trainer.loop import Loop


class WithTerms(Toy):
    def loss_weight(self, batch):
        return {"tokens": super().loss_weight(batch)}

    def training_step(self, model, batch):
        return {"tokens": super().training_step(model, batch)}


def steady_steps(cases):
    """The collectives from the start of step 13 to the start of step 14, in each case."""
    modes, advance = [], Loop._advance

    def counted(loop, batch):
        if batch.step == 13:
            modes.append(Collectives().__enter__())
        if batch.step == 14:
            modes[-1].__exit__(None, None, None)
        advance(loop, batch)

    Loop._advance = counted
    settings = dict(max_steps=15, log_every=50, save_every=0, eval_every=0, micro_batch_size=2)
    for number, (backend, task, more) in enumerate(cases):
        call("fit", backend, task, output_dir=f"run-{number}", **settings, **more)
    return [mode.counts for mode in modes]


@pytest.mark.slow
def test_a_steady_step_sends_nothing_over_the_hosts():
    cases = [(backend, Toy, {}) for backend in ("ddp", "fsdp", "zero1", "zero3")]
    cases += [("ddp", WithTerms, {}), ("fsdp", WithoutLossWeight, {})]
    cases += [("ddp", Toy, {"deterministic": True})]
    for counts in Job(2, steady_steps, cases).wait(200).ok().results:
        assert [each["host"] for each in counts] == [0] * len(cases)
        assert all(each["device"] for each in counts)


def collectives_of_a_save(deterministic):
    mode, save = Collectives(), Checkpointer.save

    def counted(*args, **kwargs):
        with mode:
            save(*args, **kwargs)

    Checkpointer.save = counted
    call("fit", "fsdp", output_dir=f"{deterministic}", max_steps=1, deterministic=deterministic)
    Checkpointer.save = save
    return mode.counts["device"]


@pytest.mark.slow
def test_a_deterministic_save_gathers_no_more_than_any_other():
    usual, hashed = (
        on_ranks(2, collectives_of_a_save, each).ok().results for each in (False, True)
    )
    assert usual == hashed and min(usual) > 10


def sockets_of_another_group():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, most))
    world = join(60)
    before = len(sockets())
    world.all_gather(0, world.own_group("another", 60))
    added = len(sockets()) - before
    world.any(False)
    return added, resource.getrlimit(resource.RLIMIT_NOFILE)[0] == most


@pytest.mark.slow
def test_a_host_group_connects_only_neighbours_and_the_limit_of_files_is_raised():
    for added, is_raised in on_ranks(7, sockets_of_another_group).ok().results:
        assert added <= 3 and is_raised  # Two neighbours, and one socket to listen on.
