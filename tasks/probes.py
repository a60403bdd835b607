"""Try a Hugging Face model on a few tokens at start-up, to see that it can be trained as assumed.

A list of the families that work would go stale, and a config can change how one behaves.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from networks.attention import PADDING_FREE, use_attention, without_padding
from networks.causal_lm import Batch, logits_and_router_loss, output_layer, target_logits
from networks.lean import token_cross_entropy
from networks.output_loss import LogitTransform
from networks.sequence_parts import Attention
from trainer import TrainerError, notice, warn
from utils.data.groups import PadGroups, row_of
from utils.data.packing import PadExamples

from .generation import call_generate

_TOLERANCE = 1e-3
"""Relative. Far above fp32's rounding in a deep model, and far below a wrong mask or position."""
INSTEAD_OF_PACKING = "Leave it out: --micro_batch_tokens also saves padding."
WITHOUT_CONTEXT_PARALLEL = "The nearest layout that works is --context_parallel 1."
_CPU_ONLY_ADVICE = "It is probed on the CPU, which its kernels may not support."


def check_training(model: Any, is_packed: bool) -> None:
    kind = f"this {model.config.model_type} model"
    kind += " with LoRA's adapters" if hasattr(model, "peft_config") else ""
    first, second = _texts(model)
    with _probing(model, f"Cannot train {kind}", may_skip=not is_packed), _idle_adapters(model):
        own = model(input_ids=second[None], labels=second[None], use_cache=False)
        expected = own.logits[0, :-1]
        padded = _batch([first], [second])
        if _sees(model, _batch([second]), at=slice(0, 3), seen=slice(3, None)):
            off = [n for n in ("causal", "is_decoder") if getattr(model.config, n, None) is False]
            raise TrainerError(
                f"Cannot train {kind}: a token sees those after it, so it is not causal. "
                + (f"Add --model_config '{{{off[0]}: true}}'." if off else "Use one that is.")
            )
        if not _close(target_logits(model, padded)[-len(expected) :], expected):
            raise TrainerError(
                f"Cannot train {kind}: its output for a text changes with the padding or the other "
                "texts in a batch, so no two batch sizes would agree. Use another model."
            )
        _check_loss(model, second, own.loss, kind)
    if is_packed:
        with _probing(model, f"--packing does not work with {kind}", INSTEAD_OF_PACKING):
            _check_one_row(model, expected)


def check_padding_free(model: Any, refusal: str, advice: str) -> None:
    with _probing(model, refusal, advice):
        expected = target_logits(model, _batch([_texts(model)[1]]))
        use_attention(model, PADDING_FREE)
        _check_one_row(model, expected)


def check_sequence_split(model: Any, longest: int) -> None:
    """Each half of a text, given the whole text's attention, must come out as it does in the whole.

    The second half lies at the highest positions, as some rotary embeddings go by the highest.
    """
    refusal = f"--context_parallel does not work with this {model.config.model_type} model"
    text = _texts(model)[0][: longest + 1]
    inputs, _ = without_padding(_batch([text]), is_long=True)
    length = len(text) - 1
    halves = (slice(0, length // 2), slice(length // 2, length))
    inputs["position_ids"][:, halves[1]] += longest - length

    def logits_of(tokens: slice, parts: Any) -> torch.Tensor:
        own = {name: inputs[name][:, tokens] for name in ("input_ids", "position_ids")}
        return model(**inputs | own, parts=parts, use_cache=False).logits

    with _probing(model, refusal, WITHOUT_CONTEXT_PARALLEL):
        use_attention(model, PADDING_FREE)
        recorded = _RecordedAttention()
        expected = logits_of(slice(None), recorded)
        if not recorded.calls:
            raise _Failed("its attention cannot be replaced")
        for half in halves:
            if not _close(logits_of(half, recorded.replay(half)), expected[:, half]):
                raise _Failed("its tokens depend on each other outside attention")


class _RecordedAttention:
    """Stands in for the other ranks. It first notes each call, and then answers for some tokens."""

    def __init__(self) -> None:
        self.calls: list[list[torch.Tensor]] = []
        self._answers: Iterator[list[torch.Tensor]] | None = None

    def replay(self, tokens: slice) -> "_RecordedAttention":
        self._answers = ([each[:, :, tokens] for each in call] for call in self.calls)
        return self

    def attend(self, attention: Attention, *heads: torch.Tensor) -> torch.Tensor:
        if self._answers is None:
            self.calls.append([*heads, attention(*heads)])
            return self.calls[-1][-1].clone()
        *expected, answer = next(self._answers)
        if not all(map(_close, heads, expected)):
            raise _Failed("a token's queries or keys depend on the rest of its sequence")
        return answer.clone()


def _check_one_row(model: Any, expected: torch.Tensor) -> None:
    """`expected` are the logits of the second text alone."""
    first, second = _texts(model)
    packed, edge = _batch([first, second], [second]), len(first) - 1
    if _sees(model, packed, at=slice(edge, edge + len(expected)), seen=slice(0, edge)):
        raise _Failed("an example sees the one before it in its row")
    if not _close(target_logits(model, packed)[edge:], expected.repeat(2, 1)):
        raise _Failed("an example's output depends on its place in the row")


def find_logit_transform(model: Any) -> LogitTransform | None:
    """Put known values in place of the output layer's, and see what the model makes of them."""
    head, tokens, given = output_layer(model), _texts(model)[1][None], []

    def replace(_: nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        values = torch.linspace(-60, 60, output.numel())
        values[:2] = torch.tensor([2.0**-10, 2.0**30])  # where a cap is idle, and where it is all
        given.append(values.view(output.shape))
        return given[-1].clone()

    if type(head) is not nn.Linear:
        return None
    with _probing(model, "Cannot use this model"), head.register_forward_hook(replace):
        try:
            with torch.enable_grad():  # which shows a learnt bias or scale after the layer
                logits = model(input_ids=tokens, use_cache=False).logits
        except Exception:  # the other probes report that, and whole logits need no answer
            return None
    shapes = [each.shape for each in given]
    if logits.requires_grad or shapes != [logits.shape] or logits.shape[:-1] != tokens.shape:
        return None
    small, large = logits.flatten()[:2].tolist()
    scale = 1.0 if abs(small * 2**10 - 1) < 1e-6 else small * 2**10
    found = LogitTransform(scale, large if 0 < large < scale * 2**29 else None)
    return found if torch.allclose(found(given[0]), logits.float(), 1e-5, 1e-6) else None


def check_generation(model: Any, config: Any) -> None:
    """Prompts in a batch are padded on the left, which a model must be able to ignore."""
    prompts = [text.tolist() for text in _texts(model)]
    settings = {"max_new_tokens": 1, "do_sample": False, "pad_token_id": 0}
    settings |= {"num_beams": 1, "return_dict_in_generate": True, "output_logits": True}
    refusal = f"Cannot generate with this {model.config.model_type} model"
    advice = "Use another model."
    if "use_cache" in config.generation_options:
        settings["use_cache"] = config.generation_options["use_cache"]
    else:
        advice = "Try --generation_options '{use_cache: false}'."
    with _probing(model, refusal, advice, may_skip=True):
        alone = call_generate(model, prompts[1:], settings, "cpu").logits[0][0]
        if (config.eval_batch_size or config.micro_batch_size) == 1:
            return
        if not _close(call_generate(model, prompts, settings, "cpu").logits[0][1], alone):
            raise TrainerError(f"{refusal} in batches: it reads padding. Use --eval_batch_size 1.")


@dataclass(frozen=True)
class Shortcuts:
    can_decode: bool = False
    """Whether networks/decoding.py gives the model's logits."""
    can_share_prompts: bool = False
    """Whether several responses can follow one copy of their prompt, in one row."""


def find_shortcuts(model: Any) -> Shortcuts:
    """Both need a model that goes by the positions and the mask that it is given."""
    if model.config.get_text_config()._attn_implementation not in ("sdpa", "eager"):
        return Shortcuts()
    return Shortcuts(_passes(_decodes_exactly, model), _passes(_shares_prompts_exactly, model))


def _passes(probe: Callable[[Any], bool], model: Any) -> bool:
    with suppress(TrainerError), _probing(model, "It has no shortcut"):
        return probe(model)
    return False


def _decodes_exactly(model: Any) -> bool:
    from networks.decoding import continue_prompts

    texts, found = [*_texts(model), _texts(model)[0]], []

    def choose(logits: torch.Tensor, uniforms: torch.Tensor) -> torch.Tensor:
        found.append(logits)
        return torch.stack([text[len(found) - 4, None] for text in texts])

    continue_prompts(model, [text[:-3].tolist() for text in texts], torch.zeros(3, 3), [], choose)
    expected = [target_logits(model, _batch([text]))[-3:] for text in texts]
    return _close(torch.stack(found, 1), torch.stack(expected))


def _shares_prompts_exactly(model: Any) -> bool:
    first, second = (text.tolist() for text in _texts(model))
    prompt, responses = first[:4], [first[4:], second]
    collate = PadGroups(padding=0, width=1, longest_shared=0)
    alone = collate.of_rows([row_of(prompt, [each]) for each in responses], is_shared=False)
    shared = collate.of_rows([row_of(prompt, responses)], is_shared=True)
    second_response = slice(len(responses[0]), None)
    if _sees(model, shared, at=second_response, seen=slice(len(prompt), len(first) - 1)):
        return False
    return _close(target_logits(model, shared), target_logits(model, alone))


class _Failed(Exception):
    """What a probe found."""


@contextmanager
def _probing(
    model: Any, refusal: str, advice: str = "Use another model.", may_skip: bool = False
) -> Iterator[None]:
    """Without dropout or gradients, and leaving the model and the generators as they were."""
    described, was_training = model.config.get_text_config(), model.training
    attention, totals = described._attn_implementation, _totals(model)
    if attention not in ("sdpa", "eager"):  # the others have no kernels for a CPU
        described._attn_implementation = "eager"
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            model.eval()
            yield
        if changed := [name for name, total in _totals(model).items() if total != totals[name]]:
            raise TrainerError(
                f"{refusal}: evaluating it rewrites {changed[0]}, which would be saved that way. "
                "Turn that off in its config, as RWKV's with --model_config '{rescale_every: 0}'."
            )
    except TrainerError:
        raise
    except _Failed as found:
        raise TrainerError(f"{refusal}: {found}. {advice}") from None
    except Exception as error:  # a model may raise anything
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"
        if not (may_skip and torch.cuda.is_available()):
            raise TrainerError(f"{refusal}: it fails on a short text ({cause}). {advice}") from None
        warn(f"the model goes unchecked ({cause}). {_CPU_ONLY_ADVICE}")
    finally:
        described._attn_implementation = attention
        model.train(was_training)


def _totals(model: nn.Module) -> dict[str, float]:
    """Of a few values of each weight."""
    named = model.named_parameters()
    return {name: p.detach().flatten()[:1024].nan_to_num().sum().item() for name, p in named}


def _texts(model: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """A longer and a shorter one, from the middle of the vocabulary, where no token is special."""
    size = model.config.get_text_config().vocab_size
    tokens = (size // 3 + torch.arange(16) * 3) % size
    return tokens[:9], tokens[9:]


def _batch(*rows: list[torch.Tensor]) -> Batch:
    samples = [
        {
            "input_ids": np.concatenate([text[:-1].numpy() for text in row]),
            "targets": np.concatenate([text[1:].numpy() for text in row]),
            "position_ids": np.concatenate([np.arange(len(text) - 1) for text in row]),
        }
        for row in rows
    ]
    return PadExamples(0, is_packed=any(len(row) > 1 for row in rows))(samples)


def _close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    found, expected = (each.nan_to_num(neginf=0) for each in (found, expected))
    limit = _TOLERANCE * expected.abs().max()
    return found.shape == expected.shape and bool((found - expected).abs().max() <= limit)


def _sees(model: Any, batch: Batch, at: slice, seen: slice) -> bool:
    """Whether the logits `at` some targets depend on the first row's tokens at `seen`.

    By the gradient, which is exactly zero if not. A faint leak would be lost in rounding otherwise.
    """
    embedded = []

    def keep(_: nn.Module, __: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()  # the model may write to it

    with torch.enable_grad(), model.get_input_embeddings().register_forward_hook(keep):
        total = target_logits(model, batch)[at].nan_to_num(neginf=0).square().sum()
        if not embedded:
            raise _Failed("it does not use its input embeddings as a language model does")
        (gradient,) = torch.autograd.grad(total, embedded[0])
    if gradient.shape[0] > len(batch["input_ids"]):  # positions come first in this model
        gradient = gradient.transpose(0, 1)
    return bool(gradient[0, seen].abs().max() > 1e-12 * gradient.abs().max())


def _check_loss(model: Any, text: torch.Tensor, own: torch.Tensor, kind: str) -> None:
    logits, router_loss = logits_and_router_loss(model, _batch([text]))
    loss = token_cross_entropy(logits, text[1:]).mean() + (router_loss or 0)
    if torch.isclose(loss, own, rtol=1e-4, atol=1e-4):
        return
    # The decoders of translation models expect their labels shifted already.
    shifted = model(input_ids=text[None, :-1], labels=text[None, 1:], use_cache=False).loss
    if not torch.isclose(loss, shifted, rtol=1e-4, atol=1e-4):
        raise TrainerError(
            f"Cannot train {kind}: its own loss on a short text is {own:.4f}, but the next "
            f"token's cross-entropy gives {loss:.4f}. If its config adds a term, such as a z-loss, "
            "turn that off with --model_config."
        )


@contextmanager
def _idle_adapters(model: Any) -> Iterator[None]:
    """Name the kinds of adapter that never run, as where a model reads a layer's weight itself."""
    is_multimodal = model.config.get_text_config() is not model.config
    for_text = set((model.get_decoder() if is_multimodal else model).modules())
    kinds = {
        layer: re.sub(r"\.\d+\.", ".*.", path).removeprefix("base_model.model.")
        for path, layer in model.named_modules()
        if hasattr(layer, "lora_A") and layer in for_text
    }
    called = set()
    with ExitStack() as hooks:
        for layer in kinds:
            hooks.enter_context(layer.register_forward_hook(lambda m, *_: called.add(kinds[m])))
        yield
    if idle := sorted(set(kinds.values()) - called):
        problem = f"The model never calls {', '.join(idle)}, so adapters there learn nothing."
        if not called:
            raise TrainerError(f"{problem} Name other layers with --lora_targets.")
        notice(f"{problem}")
