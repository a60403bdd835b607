"""A sharded block needs all ranks at once. Code that decides by itself when to call one is right
or refused, and never hangs."""

import os
from pathlib import Path

import pytest
import torch
import transformers

from harness import on_ranks
from programs.compare import Block, Network, Program, in_a_plain_loop, judge
from trainer.metrics.loggers import LOGGERS


class Generates(Program):
    """The ranks' texts end at different lengths. The loss is a mean over ragged labels."""

    steps, stop_at = 2, None

    def model(self):
        sizes = dict(vocab_size=20, d_model=8, d_kv=4, d_ff=12, num_layers=2, num_heads=2)
        config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
        return transformers.T5ForConditionalGeneration(config)

    def samples(self, split):
        texts = torch.randint(2, 20, (14, 4), generator=torch.Generator().manual_seed(len(split)))
        labels = texts.masked_fill(torch.arange(4) > torch.arange(14)[:, None] % 4, -100)
        return [{"input_ids": x, "labels": y} for x, y in zip(texts, labels, strict=True)]

    def loss_weight(self, batch):
        return (batch["labels"] >= 0).sum()

    def loss(self, model, batch, step):
        return model(**batch).loss

    def errors(self, model, batch):
        length = 2 + int(batch["input_ids"].sum()) % 5
        tokens = model.generate(batch["input_ids"], min_new_tokens=length, max_new_tokens=length)
        return tokens[:, :3].sum(1).float()


class LoopsByItself(Program):
    steps, stop_at = 1, None

    def errors(self, model, batch):
        for _ in range(0 if model.training else len(batch["x"])):
            model(batch["x"])
        return super().errors(model, batch)


class DropsAllLayers(Program):
    """With a rate of 1, LayerDrop is not random."""

    steps, stop_at = 2, None

    def model(self):
        config = transformers.Wav2Vec2Config(
            **dict(hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8),
            **dict(conv_dim=(4,), conv_stride=(1,), conv_kernel=(2,), classifier_proj_size=4),
            **dict(num_conv_pos_embeddings=2, num_conv_pos_embedding_groups=2, mask_time_prob=0.0),
            **dict(layerdrop=1.0, hidden_dropout=0.0, initializer_range=0.3),
        )
        return transformers.Wav2Vec2ForSequenceClassification(config)

    def errors(self, model, batch):
        return (model(batch["x"]).logits[:, 0] - batch["y"]).square()


class Small(Block):
    def forward(self, x):
        if self.is_limited and len(x) > 4 and os.environ["RANK"] == "1":
            raise MemoryError
        return super().forward(x)


class HasNoRoomForTheAudit(Program):
    """One rank runs out of memory in the last block, when two micro-batches are joined."""

    steps, stop_at, is_limited = 3, None, True

    def model(self):
        model = Network(Small)
        for block in model.blocks:
            block.is_limited = self.is_limited and block is model.blocks[-1]
        return model


class CompilesTheModel(Program):
    steps, stop_at, fullgraph = 1, None, False

    def model(self):
        torch.compiler.reset()
        return torch.compile(Network(), backend="eager", fullgraph=self.fullgraph)


class CompilesOneGraph(CompilesTheModel):
    fullgraph = True


def judge_each(cases):
    LOGGERS.pop("curves")
    return [
        judge(program, backend, Path(str(number)), in_a_plain_loop(program()))
        for number, (program, backend) in enumerate(cases)
    ]


def train_without_room(backend):
    roomy = HasNoRoomForTheAudit()
    roomy.is_limited = False
    return judge(HasNoRoomForTheAudit, backend, Path("run"), in_a_plain_loop(roomy), timeout=10)


@pytest.mark.oldest
@pytest.mark.parametrize("backend", ["fsdp", "zero2", "zero3"])
def test_an_error_in_one_ranks_audit_leaves_the_ranks_in_step(backend):
    assert on_ranks(2, train_without_room, backend).ok().results == [("right", "")] * 2


@pytest.mark.parametrize("backend", ["fsdp", pytest.param("zero3", marks=pytest.mark.slow)])
def test_generating_and_layer_drop_are_right_and_the_rest_is_refused(backend):
    programs = [Generates, DropsAllLayers, LoopsByItself, CompilesTheModel, CompilesOneGraph]
    for verdicts in on_ranks(2, judge_each, [(each, backend) for each in programs]).ok().results:
        assert [kind for kind, _ in verdicts] == ["right"] * 2 + ["refused"] * 3, verdicts
        assert "ends at different lengths" in verdicts[2].detail
        assert "--compile" in verdicts[3].detail and "--compile" in verdicts[4].detail
