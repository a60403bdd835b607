"""The flags for looking inside a language model's run, and the callbacks that they ask for."""

from dataclasses import dataclass
from typing import Any

from trainer import Callback, TrainerError, notice, require_at_least, setting
from trainer.config import chosen_names

from .lm_eval_scores import LmEvalScores
from .token_page import TokenPage


@dataclass(kw_only=True)
class InspectionFlags:
    """To go before a `TrainConfig` among a config's bases."""

    token_page: str | None = setting(None, changes_result=False)
    """A file of texts. Each evaluation writes a page that colours their tokens."""
    token_page_baseline: str | None = setting(None, changes_result=False)
    """Another checkpoint's page of the same texts, to compare with. Unset: the run's last page."""
    lm_eval_tasks: list[str] = setting(default_factory=list, changes_result=False)
    """Tasks of lm-eval to score during training, such as hellaswag."""
    lm_eval_every: int | None = setting(None, changes_result=False)
    """Steps between those scores, a multiple of `eval_every`. Unset: at each evaluation."""
    lm_eval_limit: int | None = setting(None, changes_result=False)
    """Score only so many documents of each task."""
    lm_eval_fewshot: int | None = setting(None, changes_result=False)
    """Examples in each prompt. Unset: the task's own number."""
    lm_eval_include_path: str | None = setting(None, changes_result=False)
    """A folder with YAML files of tasks of your own."""

    def __post_init__(self: Any) -> None:
        super().__post_init__()  # type: ignore[misc]
        require_at_least(self, 1, "lm_eval_every lm_eval_limit")
        require_at_least(self, 0, "lm_eval_fewshot")
        every = self.lm_eval_every
        if every and (not self.eval_every or every % self.eval_every):
            if "eval_every" in chosen_names(self) or self.eval_every_epochs:
                raise TrainerError(
                    f"The scores are part of an evaluation, so --lm_eval_every {every} must be a "
                    "multiple of --eval_every."
                )
            self.eval_every = every


def callbacks_for(trainer: Any) -> list[Callback]:
    config, callbacks = trainer.config, list[Callback]()
    if config.token_page_baseline and not config.token_page:
        raise TrainerError("--token_page_baseline has no effect without a --token_page.")
    for name in ("every", "limit", "fewshot", "include_path"):
        if getattr(config, f"lm_eval_{name}") is not None and not config.lm_eval_tasks:
            notice(f"--lm_eval_{name} has no effect without --lm_eval_tasks.")
    if config.token_page:
        callbacks.append(TokenPage(config.token_page, config.token_page_baseline))
    if config.lm_eval_tasks:
        options = (config.lm_eval_every, config.lm_eval_limit, config.lm_eval_fewshot)
        callbacks.append(LmEvalScores(config.lm_eval_tasks, *options, config.lm_eval_include_path))
    if callbacks and not trainer.eval_sets:
        raise TrainerError(
            "--token_page and --lm_eval_tasks are part of an evaluation, and this run has none. "
            "Give --eval_data, or raise --eval_fraction."
        )
    return callbacks
