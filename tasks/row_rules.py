"""Rules of generation for each row by itself, so that an answer does not depend on its batch.

transformers applies its rules to the padded batch. A least length then counts the padding, a
penalty on repetition punishes the padding token, and all rows draw from one generator.
"""

from typing import Any

import torch
import transformers as hf
from transformers import LogitsProcessor, LogitsProcessorList

from networks.decoder import sample_by_row

_SAMPLING_RULES = {
    "temperature": ("TemperatureLogitsWarper", 1.0),
    "top_h": ("TopHLogitsWarper", None),
    "top_k": ("TopKLogitsWarper", 0),
    "top_p": ("TopPLogitsWarper", 1.0),
    "min_p": ("MinPLogitsWarper", None),
    "typical_p": ("TypicalLogitsWarper", 1.0),
    "epsilon_cutoff": ("EpsilonLogitsWarper", 0.0),
    "eta_cutoff": ("EtaLogitsWarper", 0.0),
}
"""In transformers' order, each with the value at which it does nothing."""
_RULES_OVER_THE_TEXT = {
    "encoder_repetition_penalty": 1.0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "min_length": 0,
}


def rules_by_row(
    settings: dict[str, Any], prompts: list[list[int]], generators: list[torch.Generator]
) -> tuple[dict[str, Any], LogitsProcessorList]:
    """Settings that turn transformers' own rules off, and the rules that take their place.

    With `generators`, the last rule samples, and leaves a greedy search just one token to take.
    """
    idle = _RULES_OVER_THE_TEXT
    in_use = {name: settings[name] for name in idle if settings.get(name) not in (None, idle[name])}
    if settings.get("min_new_tokens"):  # It takes the place of the other, and ignores padding.
        in_use.pop("min_length", None)
    stand_ins: dict[str, Any] = {name: idle[name] for name in in_use}
    rules = LogitsProcessorList()
    if in_use:
        rules.append(_WithoutPadding(in_use, prompts, settings["eos_token_id"]))
    if generators:
        if (settings.get("num_beams") or 1) > 1:
            raise ValueError("beams cannot be sampled. Drop num_beams or --temperature.")
        stand_ins["do_sample"] = False
        for name, rule in sampling_rules(settings).items():
            rules.append(rule)
            stand_ins[name] = _SAMPLING_RULES[name][1]
        rules.append(_Sample(generators))
    return stand_ins, rules


def sampling_rules(settings: dict[str, Any]) -> dict[str, LogitsProcessor]:
    """Those that shape a row's distribution without looking at its text."""
    rules = {}
    for name, (rule, idle_value) in _SAMPLING_RULES.items():
        if settings.get(name) not in (None, idle_value):
            value = settings[name] if name == "top_k" else float(settings[name])
            rules[name] = getattr(hf, rule)(value)  # An older transformers lacks some.
    return rules


class _WithoutPadding(LogitsProcessor):
    def __init__(self, in_use: dict[str, Any], prompts: list[list[int]], stops: Any) -> None:
        self._in_use, self._prompts, self._stops = in_use, prompts, stops
        self._longest = max(map(len, prompts))
        self._rules: list[LogitsProcessorList] = []

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if not self._rules:
            self._rules = [self._rules_for(prompt, scores.device) for prompt in self._prompts]
        beams = len(scores) // len(self._prompts)
        parts = []
        for number, (prompt, rules) in enumerate(zip(self._prompts, self._rules, strict=True)):
            rows, padding = slice(number * beams, (number + 1) * beams), self._longest - len(prompt)
            parts.append(rules(input_ids[rows, padding:], scores[rows]))
        return torch.cat(parts)

    def _rules_for(self, prompt: list[int], device: torch.device) -> LogitsProcessorList:
        tokens: Any = torch.tensor([list(prompt)], device=device)
        rules = LogitsProcessorList()
        for name, value in self._in_use.items():
            if name == "encoder_repetition_penalty":
                rules.append(hf.EncoderRepetitionPenaltyLogitsProcessor(float(value), tokens))
            elif name == "repetition_penalty":
                rules.append(hf.RepetitionPenaltyLogitsProcessor(float(value)))
            elif name == "no_repeat_ngram_size":
                rules.append(hf.NoRepeatNGramLogitsProcessor(value))
            elif name == "encoder_no_repeat_ngram_size":
                rules.append(hf.EncoderNoRepeatNGramLogitsProcessor(value, tokens))
            elif self._stops:
                rules.append(hf.MinLengthLogitsProcessor(value, self._stops, device=str(device)))
        return rules


class _Sample(LogitsProcessor):
    def __init__(self, generators: list[torch.Generator]) -> None:
        self._generators = generators

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        chosen = sample_by_row(scores, self._generators)
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen[:, None], 0.0)
