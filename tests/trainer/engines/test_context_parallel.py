"""Ranks that split each sequence take the same step as one process."""

import copy
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from test_model_parallel import UPDATE, decoder, llama
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from families.tiny import save_tiny_model
from harness import Job, difference, on_ranks, series, with_marks
from tasks.finetune import Finetune
from tasks.preference import Preference
from tasks.pretrain import Pretrain
from tiny_models import make_model, write_records, write_sums, write_text
from toy import Toy, call, fit


class WholeLogits(Finetune):
    def token_losses(self, logits, batch):
        return super().token_losses(logits, batch).sqrt()


def programs(heads=4):
    """Their lengths are ragged or odd, so that the ranks seldom divide them."""
    _, tuning = llama(num_attention_heads=heads, hidden_size=4 * heads)
    _, small = decoder()
    pairs = [{"prompt": f"{n}?", "chosen": "yes" * n, "rejected": "no"} for n in range(1, 7)]
    pairs = dict(train_data=write_records("pairs.jsonl", pairs), eval_data="pairs.jsonl")
    pretraining = dict(pretrained_model=tuning["pretrained_model"], context=7, max_steps=2)
    return {
        "decoder": (Pretrain, small | dict(context=7, heads=heads, width=4 * heads)),
        "padded": (Finetune, tuning),
        "packed lora": (Finetune, tuning | dict(packing=True, max_length=90, lora_rank=2)),
        "recomputed": (WholeLogits, tuning | dict(activation_checkpointing=0.5)),
        "preference": (Preference, tuning | pairs),
        "pretraining": (Pretrain, dict(train_data=write_text(), **pretraining, **UPDATE)),
    }


def train_each(backend, folder, chosen, **layout):
    for name, (task, settings) in chosen.items():
        call("fit", backend, task, output_dir=f"{folder}/{name}", **settings, **layout)


LAYOUTS = {
    "2": (2, dict(context_parallel=2), ["decoder", "packed lora"]),
    "2, more tasks": (2, dict(context_parallel=2), ["recomputed", "preference", "pretraining"]),
    "3, which does not divide the key heads": (3, dict(context_parallel=3), ["decoder", "padded"]),
    "2 x data 2": (4, dict(context_parallel=2), ["padded"]),
    "2 x replicas 2": (4, dict(context_parallel=2, shard_size=1), ["decoder"]),
    "2 x tensor 2": (4, dict(context_parallel=2, tensor_parallel=2), ["decoder", "packed lora"]),
}


@pytest.mark.parametrize(
    "layout", with_marks(LAYOUTS, slow=list(LAYOUTS)[1:], sweep=["2 x replicas 2"], gpu=["2"])
)
def test_the_step_is_that_of_one_process(layout):
    ranks, split, names = LAYOUTS[layout]
    chosen = {n: each for n, each in programs(6 if ranks == 3 else 4).items() if n in names}
    on_ranks(1, train_each, "cpu", "one", chosen).ok()
    Job(ranks, train_each, "fsdp", "split", chosen, **split).wait(200).ok()
    for name in names:
        one, other = f"one/{name}", f"split/{name}"
        assert difference(one, other) < 1e-5, name
        for metric in ("train/loss", "train/grad_norm", "eval/loss"):
            assert series(other, metric) == pytest.approx(series(one, metric), abs=1e-5), name


@pytest.mark.slow
def test_checkpoints_cross_to_and_from_other_layouts_and_predictions_agree():
    task, settings = llama()
    settings |= dict(max_epochs=3, max_new_tokens=3)
    split = ("fsdp", 2, dict(context_parallel=2))
    others = [("zero3", 2, {}), ("fsdp", 2, dict(tensor_parallel=2))]
    others += [("zero1", 2, dict(pipeline_parallel=2)), ("ddp", 2, {})]
    fit("cpu", 1, "one", task, **settings).ok()
    visits = [each for other in others for each in (split, other)] + [split]
    for step, (backend, ranks, layout) in enumerate(visits, 1):
        fit(backend, ranks, "many", task, stop_at_step=step, **layout, **settings).ok()
    assert difference("one", "many") < 1e-5

    settings |= dict(output_dir="many", predict_data="eval.jsonl")
    expected = on_ranks(1, call, "predict", "cpu", task, **settings).ok().results[0]
    found = on_ranks(2, call, "predict", "fsdp", task, **split[2], **settings).ok().results[0]
    assert found == expected


class LargestSquare(TorchDispatchMode):
    side = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if type(result) is torch.Tensor and result.ndim >= 2 and len(set(result.shape[-2:])) == 1:
            self.side = max(self.side, result.shape[-1])
        return result


def largest_square_in_a_step(backend, task, settings):
    mode, forward = LargestSquare(), task.training_step

    def watched(*args, **kwargs):
        with mode:
            return forward(*args, **kwargs)

    with mock.patch.object(task, "training_step", watched):
        call("fit", backend, task, output_dir=backend, **settings)
    return mode.side


@pytest.mark.slow
def test_packing_makes_no_mask_of_tokens_by_tokens():
    task, settings = llama()
    settings |= dict(packing=True, max_length=150, max_steps=1, eval_every=0)
    split = settings | dict(context_parallel=2)
    assert on_ranks(1, largest_square_in_a_step, "cpu", task, settings).ok().results[0] > 100
    assert max(on_ranks(2, largest_square_in_a_step, "fsdp", task, split).ok().results) < 30


@pytest.mark.slow
def test_the_parts_of_a_sequence_drop_the_same_layers():
    opt = dict(pretrained_model=make_model("opt", "opt", layerdrop=0.5, dropout=0.0))
    settings = dict(train_data=write_sums(), global_batch_size=4, **opt, **UPDATE)
    fit("cpu", 1, "one", Finetune, **settings).ok()
    fit("fsdp", 2, "split", Finetune, context_parallel=2, **settings).ok()
    assert difference("one", "split") < 1e-5


class Mixer(nn.Module):
    """The manual's model, with a slip if `slip` names one."""

    def __init__(self, slip):
        super().__init__()
        self.embed, self.position = nn.Embedding(11, 8), nn.Embedding(9, 8)
        self.head, self.slip, self.split = nn.Linear(8, 11), slip, None

    def forward(self, batch):
        tokens, split = batch["x"], self.split
        length = tokens.shape[1]
        positions = torch.arange(length, device=tokens.device)
        attention = partial(nn.functional.scaled_dot_product_attention, is_causal=True)
        if split:
            tokens = split.own_part(tokens)
            is_local = self.slip == "positions"
            positions = positions[: tokens.shape[1]] if is_local else split.own_part(positions, 0)
        if split and self.slip != "attention":
            attention = partial(split.attend, attention, length=length)
        heads = (self.embed(tokens) + self.position(positions)).unflatten(2, (2, 4)).transpose(1, 2)
        hidden = attention(heads, heads, heads).transpose(1, 2).flatten(2)
        return self.head(split.join(hidden, length) if split else hidden)


class OwnModel(Toy):
    def build_model(self):
        return Mixer(self.config.output_dir)

    def split_sequences(self, model, split):
        model.split = split
        if self.world.is_main:  # A copy needs no other rank.
            copy.deepcopy(model)({"x": torch.ones(1, 5, dtype=torch.long)})


@pytest.mark.slow
def test_a_model_of_ones_own_takes_the_same_step_or_is_refused_by_the_audit():
    fit("cpu", 1, "one", OwnModel).ok()
    assert "unchecked" not in fit("fsdp", 2, "split", OwnModel, context_parallel=2).ok().output
    assert difference("one", "split") < 1e-5
    for slip in ("positions", "attention"):
        fit("fsdp", 2, slip, OwnModel, context_parallel=2).refused("changes the output")


class Joint(OwnModel):
    def train_batch(self, step):
        def encode(model, batch):
            return {"first": model(batch)[:, 0]}

        step.backward_joint(encode, lambda model, outputs: outputs["first"].std(0).mean())
        step.update()


def with_a_low_limit(task, **settings):
    with mock.patch("trainer.distributed.sequence_split._LONGEST_AUDITED", 4):
        call("fit", "fsdp", task, output_dir="long", context_parallel=2, **settings)


@pytest.mark.slow
def test_the_audit_leaves_a_joint_loss_alone_and_gives_up_on_long_sequences():
    fit("cpu", 1, "one", Joint, micro_batch_size=3).ok()
    output = fit("fsdp", 2, "split", Joint, micro_batch_size=3, context_parallel=2).ok().output
    assert difference("one", "split") < 1e-5 and "unchecked" not in output

    task, settings = decoder()
    fit("cpu", 1, "short", task, **settings).ok()
    assert "go unchecked" in on_ranks(2, with_a_low_limit, task, **settings).ok().output
    assert difference("short", "long") < 1e-5


class NeverSplits(Finetune):
    def training_step(self, model, batch):
        return model(input_ids=batch["input_ids"]).logits.square().mean()


LONG_ROPE = dict(
    rope_type="longrope",
    rope_theta=10000.0,
    factor=2.0,
    short_factor=[1.0, 1.0],
    long_factor=[3.0, 3.0],
    original_max_position_embeddings=80,
)


@pytest.mark.slow
def test_what_cannot_be_split_is_refused():
    fit("fsdp", 2, "toy", context_parallel=2).refused("defines no split_sequences")
    fit("ddp", 2, "ddp", context_parallel=2).refused("fsdp_train.py")
    task, settings = llama()
    fit("fsdp", 3, "heads", task, context_parallel=3, **settings).refused("4 attention heads")
    fit("fsdp", 2, "own", NeverSplits, context_parallel=2, **settings).refused("split no sequence")

    save_tiny_model("lfm2", Path("convolves"))
    make_model("llama", "stretches", rope_parameters=LONG_ROPE, initializer_range=0.5)
    for model, words in (("convolves", "sees the one before"), ("stretches", "queries or keys")):
        data = dict(pretrained_model=model, train_data=write_sums(), max_length=120)
        fit("fsdp", 2, f"{model}-run", task, context_parallel=2, **data).refused(words)
