"""What makes the tasks fast on a GPU changes no result: chunks, no waits, no padding, compiling."""

import inspect
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from test_finetune import settings_for
from test_pretrain import SMALL

from harness import GPUS, Job, difference, on_ranks, series
from networks import attention, output_loss
from networks.causal_lm import losses_and_router_loss, target_logits
from networks.decoder import Decoder
from networks.output_loss import LogitTransform, OutputLoss
from networks.token_batch import TokenBatch, present_targets
from tasks import TASKS, probes
from tasks.chat import advise_on_padding
from tasks.finetune import Finetune
from tasks.preference import Preference
from tasks.pretrain import Pretrain
from tiny_models import make_model, write_records, write_reviews, write_text
from toy import call, fit
from waits import noting_waits


def preference_settings():
    pairs = [{"prompt": f"{n}?", "chosen": "yes" * (n % 3 + 1), "rejected": "no"} for n in range(6)]
    data = write_records("pairs.jsonl", pairs)
    return settings_for("llama", train_data=data, eval_data=data)


def count_waits(name, **settings):
    events, output_loss._LEAST_LOGITS = [], 2**12

    class Counted(TASKS[name]):
        def training_step(self, model, batch):
            with noting_waits() as waits:
                result = super().training_step(model, batch)
            events.append(waits)
            return result

    call("fit", "cpu", Counted, output_dir="run", max_steps=2, **settings)
    return events


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("forecast", dict),
        ("classify", lambda: {"train_data": write_reviews()}),
        ("pretrain", lambda: {"sources": [write_text(), write_text("b.txt", ("x", "y"))]}),
        ("finetune", lambda: settings_for("llama", lora_rank=2)),
        ("finetune", lambda: settings_for("llama", packing=True)),
        ("finetune", lambda: settings_for("llama", padding_free=True)),
        ("preference", preference_settings),
    ],
)
def test_no_training_step_waits_for_the_device(task, settings):
    events = on_ranks(1, count_waits, task, **settings()).ok().results[0]
    assert events and not any(events)


@pytest.mark.quick
def test_targets_that_a_step_has_changed_are_read_anew():
    batch = TokenBatch(targets=torch.tensor([[1, 2, -100]])).to("meta")
    assert present_targets(batch["targets"]).shape == (2,)
    batch["targets"][0, 0] = -100
    with pytest.raises(NotImplementedError, match="meta tensor"):
        present_targets(batch["targets"])


# The loss in chunks


def tiny(kind, **changes):
    shape = dict(vocab_size=40, hidden_size=16, intermediate_size=16, num_hidden_layers=1)
    shape |= dict(num_attention_heads=2, num_key_value_heads=2, head_dim=8, initializer_range=0.5)
    tokens = dict(pad_token_id=0, bos_token_id=1, eos_token_id=2)
    config = transformers.AutoConfig.for_model(kind, **shape | tokens | changes)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("kind", "changes", "scale", "cap"),
    [
        ("phi", {}, 1, None),  # whose output layer has a bias
        ("gemma2", {"final_logit_softcapping": 3.0}, 1, 3),
        ("cohere", {"logit_scale": 0.3}, 0.3, None),
        ("granite", {"logits_scaling": 6.0}, 1 / 6, None),
    ],
)
def test_the_chunked_loss_and_its_gradient_are_the_models_own(
    kind, changes, scale, cap, monkeypatch
):
    monkeypatch.setattr(output_loss, "_LEAST_LOGITS", 1)
    model, text = tiny(kind, **changes), torch.randint(3, 40, (2, 7))
    transform = probes.find_logit_transform(model)
    assert (transform.scale, transform.cap) == (pytest.approx(scale), cap)
    labels = text.masked_fill(torch.arange(7) < 3, -100)
    batch = {"input_ids": text[:, :-1], "targets": labels[:, 1:]}
    found = losses_and_router_loss(model, batch, OutputLoss(transform))[0].mean()
    expected = model(text, labels=labels).loss
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(loss, list(model.parameters())) for loss in (found, expected))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    "change",
    [
        lambda logits: logits + torch.zeros(40, requires_grad=True),
        lambda logits: logits.index_fill(-1, torch.tensor([7]), -1e9),
        lambda logits: logits.clamp(-20, 20),
        lambda logits: logits[..., :30],
    ],
)
def test_any_other_change_to_the_logits_is_not_taken_for_a_known_one(change):
    model = tiny("llama")
    assert probes.find_logit_transform(model) == LogitTransform()
    model.register_forward_hook(lambda _, __, output: type(output)(logits=change(output.logits)))
    assert probes.find_logit_transform(model) is None


class WithWholeLogits(Finetune):
    def token_losses(self, logits, batch):
        print("whole logits")
        targets = batch["targets"][batch["targets"] >= 0]
        return torch.nn.functional.cross_entropy(logits, targets, reduction="none")


class InChunks(Finetune):
    def training_step(self, model, batch):
        output_loss._LEAST_LOGITS = 1  # as with a large vocabulary
        with mock.patch("tasks.language_model.logits_and_router_loss", None):
            return super().training_step(model, batch)


@pytest.mark.slow
@pytest.mark.gpu
def test_every_backend_takes_the_step_of_whole_logits_in_chunks():
    settings = settings_for("llama", global_batch_size=3)
    tiny("granite", vocab_size=257, logits_scaling=6.0, num_hidden_layers=2).save_pretrained(
        "llama"
    )
    assert "whole logits" in fit("cpu", 1, "whole", WithWholeLogits, **settings).ok().output
    for step, backend in enumerate(["fsdp", "zero3", "ddp"], 1):
        fit(backend, 2, "chunks", InChunks, stop_at_step=step, **settings).ok()
    fit("zero2", 2, "chunks", InChunks, **settings).ok()
    assert difference("whole", "chunks") < 1e-5
    assert series("chunks", "eval/loss") == pytest.approx(series("whole", "eval/loss"), abs=1e-5)


class ScalesLater(Finetune):
    def build_model(self):
        model = super().build_model()
        model.config.logits_scaling = 1.0
        return model


def test_a_scale_that_is_changed_after_the_probe_counts():
    settings = settings_for("llama", max_steps=1)
    tiny("granite", vocab_size=257, logits_scaling=6.0).save_pretrained("llama")
    fit("cpu", 1, "later", ScalesLater, **settings).ok()
    fit("cpu", 1, "flag", Finetune, model_config={"logits_scaling": 1.0}, **settings).ok()
    assert difference("later", "flag") < 1e-5


# Without padding


def test_one_row_follows_a_steps_own_positions_and_refuses_its_mask():
    model, text = tiny("llama"), torch.randint(40, (2, 5))
    batch = {"input_ids": text, "targets": text, "position_ids": torch.arange(3, 13).view(2, 5)}
    expected = target_logits(model, batch)
    attention.use_attention(model, attention.PADDING_FREE)
    torch.testing.assert_close(target_logits(model, batch), expected)
    with pytest.raises(ValueError, match="attention_mask"):
        target_logits(model, batch | {"attention_mask": torch.ones_like(text)})


class ShowsRows(Finetune):
    def build_model(self):
        model = super().build_model()
        show = lambda _, inputs: print("rows:", len(inputs[0]))  # noqa: E731
        model.get_input_embeddings().register_forward_pre_hook(show)
        return model


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.oldest
@pytest.mark.parametrize(
    ("backend", "ranks", "more"),
    [
        ("cpu", 1, {"packing": True}),
        ("fsdp", 2, {"lora_rank": 2, "activation_checkpointing": True}),
    ],
)
def test_padding_free_takes_the_same_step(backend, ranks, more):
    settings = settings_for("llama", **more)
    fit("cpu", 1, "padded", Finetune, **settings).ok()
    output = fit(backend, ranks, "flat", ShowsRows, padding_free=True, **settings).ok().output
    assert "rows: 1" in output and "rows: 2" not in output
    assert difference("padded", "flat") < 1e-5
    assert series("flat", "eval/loss") == pytest.approx(series("padded", "eval/loss"), abs=1e-5)


@pytest.mark.slow
def test_padding_free_preference_training_takes_the_same_step():
    settings = preference_settings()
    fit("cpu", 1, "padded", Preference, **settings).ok()
    fit("cpu", 1, "flat", Preference, padding_free=True, **settings).ok()
    assert difference("padded", "flat") < 1e-5


class ShowsKernel(Finetune):
    def training_step(self, model, batch):
        sample = torch.zeros(1, 8, dtype=torch.bfloat16, device=self.device)
        print("variable-length kernel:", attention.has_varlen_kernel(sample, sample))
        return super().training_step(model, batch)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_padding_free_in_half_precision_follows_padded_rows(is_compiled):
    """configs/gpu_lora.yaml's way."""
    settings = settings_for("llama", precision="bf16", half_weights=True, lora_rank=2)
    settings |= {"eval_data": None, "eval_fraction": 0}
    make_model("llama", "llama", hidden_size=32)
    fit("cpu", 1, "start", Finetune, **settings | {"learning_rate": 0}).ok()
    fit("cpu", 1, "padded", Finetune, **settings).ok()
    settings |= {"padding_free": True, "compile": is_compiled, "output_dir": "flat"}
    output = Job(1, call, "fit", "cpu", ShowsKernel, **settings).wait(timeout=300).ok().output
    assert difference("padded", "flat") < 0.05 * difference("padded", "start")
    assert f"variable-length kernel: {bool(GPUS and attention._HAS_VARLEN)}" in output


def test_the_variable_length_kernel_gets_the_examples_edges():
    from torch.nn.attention.varlen import varlen_attn

    def stand_in(*args, **kwargs):
        given = inspect.signature(varlen_attn).bind(*args, **kwargs).arguments
        query, key, value, edges, _, longest, _ = args
        assert edges.dtype == torch.int32 and edges.diff().max() == longest
        assert given["window_size"] == (-1, 0)
        parts = (x.transpose(0, 1).split(edges.diff().tolist(), 1) for x in (query, key, value))
        attend = torch.nn.functional.scaled_dot_product_attention
        mixed = [attend(*each, is_causal=True, scale=given["scale"]) for each in zip(*parts)]  # noqa: B905
        return torch.cat(mixed, 1).transpose(0, 1)

    model, text = tiny("llama", num_key_value_heads=1), torch.randint(40, (3, 6))
    is_padding = torch.arange(6) >= torch.tensor([[6], [2], [4]])
    batch = {"input_ids": text, "targets": text.masked_fill(is_padding, -100)}
    expected = target_logits(model, batch)
    attention.use_attention(model, attention.PADDING_FREE)
    with mock.patch.multiple(attention, varlen_attn=stand_in, has_varlen_kernel=lambda *_: True):
        torch.testing.assert_close(target_logits(model, batch), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("llama", {"attention": "eager"}, "eager attention"),
        ("mistral", {}, "only 8 tokens"),
        ("lfm2", {}, "an example sees the one before it"),
    ],
)
def test_padding_free_is_refused_where_it_would_be_wrong(kind, changes, words):
    settings = settings_for("llama", padding_free=True, **changes)
    own = {"mistral": {"sliding_window": 8}, "lfm2": {"layer_types": ["conv"]}}
    if kind in own:
        tiny(kind, vocab_size=257, **own[kind]).save_pretrained("llama")
    fit("cpu", 1, "run", Finetune, **settings).refused("--padding_free", words)


# Compiling


def fit_compiled(backend, task, **settings):
    """For each graph: the step that compiled it, and its text. Also the graph breaks."""
    from torch._dynamo.backends.debugging import aot_eager
    from torch._dynamo.utils import counters

    graphs, made = [], {}

    @torch._dynamo.register_backend
    def noting(graph, inputs):
        graphs.append((made["trainer"].step, graph.code))
        return aot_eager(graph, inputs)

    class Noted(task):
        def build_model(self):
            made["trainer"] = self
            return super().build_model()

    call(
        "fit", backend, Noted, output_dir="run", compile=True, compile_backend="noting", **settings
    )
    return graphs, dict(counters["graph_break"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "ranks", "task", "more"),
    [
        ("fsdp", 2, Pretrain, {}),
        pytest.param("cpu", 1, Finetune, {}, marks=pytest.mark.sweep),
        ("cpu", 1, Finetune, {"padding_free": True, "lora_rank": 2, "global_batch_size": 5}),
    ],
)
def test_blocks_and_loss_compile_whole_and_once(backend, ranks, task, more):
    settings = dict(SMALL, train_data=write_text())
    if task is Finetune:
        settings = settings_for("llama", global_batch_size=6, micro_batch_size=3, eval_data=None)
    settings |= {"eval_fraction": 0, **more}
    fit("cpu", 1, "eager", task, **settings).ok()
    graphs, breaks = on_ranks(ranks, fit_compiled, backend, task, **settings).ok().results[0]
    assert difference("eager", "run") < 1e-5
    assert not breaks and {step for step, _ in graphs} == {1}
    codes = "".join(code for _, code in graphs)
    assert "log_softmax" in codes and "scaled_dot_product" in codes and "complex" not in codes


@pytest.mark.quick
def test_compiled_rotary_positions_give_the_same_logits():
    torch.manual_seed(0)
    model, tokens = Decoder(11, 8, 16, 2), torch.randint(11, (2, 8))
    with mock.patch("torch.compiler.is_compiling", lambda: True):
        real = model(tokens)
    torch.testing.assert_close(real, model(tokens))


@pytest.mark.sweep
@pytest.mark.gpu
def test_inductor_trains_the_decoder_as_eager_mode_does():
    settings = dict(SMALL, train_data=write_text(), eval_fraction=0)
    fit("cpu", 1, "eager", Pretrain, **settings).ok()
    fit("cpu", 1, "run", Pretrain, compile=True, compile_mode="default", **settings).ok()
    assert difference("eager", "run") < 1e-5
    assert "compile_mode: default" in Path("run/config.yaml").read_text()


@pytest.mark.parametrize(
    ("device", "settings", "is_advised"),
    [
        ("cuda", {}, True),
        ("cpu", {}, False),
        ("cuda", {"padding_free": False}, False),
        ("cuda", {"padding_free": True}, False),
        ("cuda", {"packing": True}, False),
        ("cuda", {"mode": "eval"}, False),
    ],
)
def test_a_gpu_run_on_padded_rows_is_told_of_padding_free(device, settings, is_advised, capsys):
    advise_on_padding(Finetune.config_class(**settings), torch.device(device))
    assert ("--padding_free" in capsys.readouterr().out) == is_advised
