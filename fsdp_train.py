"""Train with FSDP: each rank holds a share of the model. Copy this file and edit it.

    sh scripts/run_train_fsdp.sh --help
    ENTRY=my_train.py sh scripts/run_train_fsdp.sh

For a model and data of your own, add `build_model`, `build_dataset` and `eval_step`, and call
`main()` without tasks. trainer/task.py lists all that you can override.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from tasks import TASKS
from trainer import FSDPTrainer


class MyFSDPTrainer(FSDPTrainer):
    def training_step(self, model: Any, batch: Any) -> Any:
        """The batch's mean loss, or a dict with "loss" and more scalars to log."""
        return super().training_step(model, batch)  # type: ignore[safe-super]  # the task's

    def eval_loop(self, model: Any, batches: Iterable[Any]) -> Mapping[str, float]:
        """Runs on every rank. `self.gather` gives back each sample once, in order."""
        outputs = self.gather(self.eval_step(model, batch) for batch in batches)
        return self.compute_metrics(outputs)


if __name__ == "__main__":
    MyFSDPTrainer.main(tasks=TASKS)
