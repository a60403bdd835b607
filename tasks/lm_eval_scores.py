"""Score the model on lm-eval's tasks while it trains."""

import numbers
from functools import partial
from pathlib import Path
from typing import Any

from trainer import Callback, TrainerError, notice, require_extra

from .result_weights import with_result_weights

_FEWSHOT_SEED = 1234  # lm-eval's own


class LmEvalScores(Callback):
    """Adds eval/lm_eval/<task>/<metric> to evaluations: the first, the last, and each `every`."""

    def __init__(
        self,
        tasks: list[str],
        every: int | None = None,
        limit: int | None = None,
        fewshot: int | None = None,
        include_path: str | None = None,
    ) -> None:
        require_extra("score", "lm_eval")
        self.names, self.every, self.limit = tasks, every, limit
        self.fewshot, self.include_path = fewshot, include_path

    def on_start(self, trainer: Any) -> None:
        from .lm_eval_model import generation_options

        trainer.world.on_main(self._load)  # first, so that it alone downloads
        trainer.world.on_every_rank(lambda: None if trainer.world.is_main else self._load())
        for task in self.tasks["tasks"].values():
            if task.get_config("output_type") == "generate_until":
                generation_options(trainer, task.get_config("generation_kwargs") or {})

    def on_evaluate(self, trainer: Any, metrics: dict[str, float]) -> None:
        from lm_eval import evaluate

        from .lm_eval_model import TrainedModel

        if trainer.config.mode == "train" and not self._is_due(trainer):
            return
        for task in self.tasks["tasks"].values():
            task.set_fewshot_seed(_FEWSHOT_SEED)
        options = {"limit": self.limit, "bootstrap_iters": 0, "log_samples": False}
        with with_result_weights(trainer):
            results = evaluate(TrainedModel(trainer), self.tasks, **options)["results"]
        own = {
            f"eval/lm_eval/{task}/{name.removesuffix(',none').replace(',', '/')}": float(value)
            for task, scores in results.items()
            for name, value in scores.items()
            if "," in name and isinstance(value, numbers.Real)
        }
        metrics.update(trainer.world.on_main(partial(dict, own)))

    def _is_due(self, trainer: Any) -> bool:
        """The first, so that a monitor finds its metric."""
        progress = trainer.progress
        is_first = not any(name.startswith("eval/lm_eval/") for name in progress.metrics)
        is_last = trainer.is_finishing or trainer.training_data.is_complete(
            trainer.step, progress.epoch
        )
        return is_first or is_last or trainer.step % (self.every or 1) == 0

    def _load(self) -> None:
        from lm_eval.tasks import TaskManager

        path = self.include_path and Path(self.include_path).expanduser()
        if path and not path.is_dir():
            raise TrainerError(f"--lm_eval_include_path {path} is no folder.")
        manager = TaskManager(include_path=path, include_defaults=False)
        if not set(self.names) <= set(manager.all_tasks):  # listing lm-eval's own takes seconds
            manager = TaskManager(include_path=path)
        if unknown := set(self.names) - set(manager.all_tasks):
            raise TrainerError(
                f"lm-eval has no task {min(unknown)}. `lm-eval ls tasks` lists its own, and "
                "--lm_eval_include_path adds a folder of yours."
            )
        try:
            self.tasks: Any = manager.load(list(self.names))
        except Exception as error:  # a task's file and its data set may raise anything
            raise TrainerError(f"lm-eval cannot load {', '.join(self.names)}: {error}") from None
        for name, task in self.tasks["tasks"].items():
            self._prepare(name, task)

    def _prepare(self, name: str, task: Any) -> None:
        if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
            raise TrainerError(
                f"lm-eval's {name} runs generated code or needs images. Score the export with "
                "scripts/score.sh."
            )
        own = task.get_config("num_fewshot")
        if own == 0 and self.fewshot:
            notice(f"lm-eval's {name} takes no examples, whatever --lm_eval_fewshot says.")
        wanted = own if own == 0 or self.fewshot is None else self.fewshot
        task.set_config("num_fewshot", wanted or 0)
