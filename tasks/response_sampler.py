"""The generator of GRPO: it runs on whole weights, and with our own decoding where that fits."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from .generation import TextGenerator, seed_of


@dataclass(frozen=True, kw_only=True)
class ResponseSampler(TextGenerator):
    whole_weights: Callable[[], AbstractContextManager]
    """Inside, each rank can call the model as often as it needs to."""
    longest_own_decoding: Callable[[], float]
    """In tokens, with the prompt. Past that, transformers' `generate` does the work."""

    def generate(self, model: Any, prompts: list[list[int]]) -> list[list[int]]:
        with self.whole_weights():
            return super().generate(model, prompts)

    def continuations(self, model: Any, prompts: list[list[int]]) -> list[list[int]]:
        """Each ends with its stop token, if it has one. The caller makes the weights whole."""
        from networks.decoding import continue_prompts, draw, up_to_stop

        from .row_rules import sampling_rules

        stops = self.stop_tokens_of(model)
        if max(map(len, prompts)) + self.max_new_tokens > self.longest_own_decoding():
            with _without_rules(model.generation_config):
                rows = super().continuations(model, prompts)
            return [up_to_stop(row, stops) for row in rows]
        settings = {**self.options, "temperature": self.temperature} if self.temperature else {}
        rules: list[Any] = list(sampling_rules(settings).values())

        def choose(logits: torch.Tensor, uniforms: torch.Tensor) -> torch.Tensor:
            if not self.temperature:
                return logits.argmax(-1, keepdim=True)
            for rule in rules:
                logits = rule(None, logits.float())
            return draw(logits, uniforms)

        uniforms = torch.stack([self._uniforms_for(prompt) for prompt in prompts])
        return continue_prompts(model, prompts, uniforms.to(self.device), stops, choose)

    def _uniforms_for(self, prompt: list[int]) -> torch.Tensor:
        generator = torch.Generator().manual_seed(seed_of(prompt))
        return torch.rand(self.max_new_tokens, dtype=torch.float64, generator=generator)


@contextmanager
def _without_rules(settings: Any) -> Iterator[None]:
    """The loss assumes samples of the model itself, whatever its generation_config.json asks."""
    own, defaults = dict(vars(settings)), vars(type(settings)())
    for name in own.keys() & defaults.keys():
        if not name.endswith("_token_id") and not name.startswith("_"):
            setattr(settings, name, defaults[name])
    try:
        yield
    finally:
        vars(settings).update(own)
