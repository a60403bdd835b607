"""A trainer's model as lm-eval wants one. Every rank is asked the same, and they share the work."""

import itertools
from dataclasses import replace
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs

from trainer import TrainerError

from .text_scores import on_all_ranks, score, tokens_of, windows_over


def generation_options(trainer: Any, given: dict[str, Any]) -> Any:
    """A task's `generation_kwargs`, or the reason why they cannot be followed."""
    options = normalize_gen_kwargs(given, trainer.config.max_new_tokens)
    if options.get("do_sample"):
        raise TrainerError("That lm-eval task samples. Score the export with scripts/score.sh.")
    if (count := options["max_gen_toks"]) >= (longest := trainer.longest_input()):
        raise TrainerError(
            f"lm-eval's task asks for {count} new tokens, and the model takes {longest} in all. "
            "Set a lower max_gen_toks in its generation_kwargs, or raise --context or --max_length."
        )
    return options


class TrainedModel(TemplateLM):
    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self.trainer, self.longest = trainer, trainer.longest_input()

    @property
    def eot_token_id(self) -> int:
        return self.trainer.text_tokenizer.first_token

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        opening = [] if add_special_tokens is False else self.trainer.text_tokenizer.opening
        return [*opening, *tokens_of(self.trainer, string)]

    def loglikelihood(self, requests: Any, disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(self, requests: Any, **_: Any) -> list[tuple[float, bool]]:
        windows = [(context or [self.eot_token_id], scored) for _, context, scored in requests]
        if (most := max(len(scored) for _, scored in windows)) > self.longest:
            raise TrainerError(
                f"An answer of lm-eval's has {most} tokens, and the model takes {self.longest}. "
                "Use another task, or raise --context or --max_length."
            )
        return [
            (sum(s.log_probability for s in scores), all(s.is_likeliest for s in scores))
            for scores in score(self.trainer, windows)
        ]

    def loglikelihood_rolling(self, requests: Any, disable_tqdm: bool = True) -> list[float]:
        texts = [
            windows_over(self.tok_encode(r.args[0]), self.eot_token_id, self.longest, self.longest)
            for r in requests
        ]
        scores = iter(score(self.trainer, list(itertools.chain(*texts))))
        return [sum(s.log_probability for _ in windows for s in next(scores)) for windows in texts]

    def generate_until(self, requests: Any, disable_tqdm: bool = True) -> list[str]:
        answers = []
        for given, group in itertools.groupby(requests, lambda request: request.args[1]):
            options = generation_options(self.trainer, given)
            for text in self._generate([request.args[0] for request in group], options):
                for stop in filter(None, options["until"]):
                    text = text.partition(stop)[0]
                answers.append(text)
        return answers

    def _generate(self, prompts: list[str], options: Any) -> list[str]:
        trainer, count = self.trainer, options["max_gen_toks"]
        texts = [self.tok_encode(p)[count - self.longest :] or [self.eot_token_id] for p in prompts]
        greedy = replace(trainer.text_generator, max_new_tokens=count, temperature=0.0, options={})
        return list(map(trainer.decode, on_all_ranks(trainer, greedy.generate, texts)))
