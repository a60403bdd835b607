"""Read and cache a task's data, and report what is in it. It takes the flags that training takes.

    python preprocess.py --train_data sales.csv --target_column revenue

Training calls the task's `prepare_data` too, which does the same when the cache is missing.
To run the `prepare_data` of a trainer of your own, import its class here, and end this file with
`Preprocess.main(tasks={"mine": MyDDPTrainer})`.
"""

from typing import Any

from tasks import TASKS
from trainer import CPUTrainer, TrainConfig, TrainerError
from trainer.config import BACKEND_SETTINGS


class Preprocess(CPUTrainer):
    def prepare_data(self) -> None:
        """Runs in one process. `self.config` has the flags, and `self.world` is a world of one."""
        # Your own preparation goes here: download, clean, and write what --train_data names.
        super().prepare_data()  # the task's, which reads that file and caches it

    def fit(self) -> dict[str, float]:
        for name in BACKEND_SETTINGS:  # so that the training command of any backend is accepted
            setattr(self.config, name, getattr(TrainConfig, name))
        self.preprocess()
        return {}

    def evaluate(self, dataset: Any = None) -> dict[str, float]:
        raise TrainerError("preprocess.py prepares the data for training. Drop --mode.")

    def predict(self, keep: Any = True, dataset: Any = None) -> dict[str, float]:
        return self.evaluate()


if __name__ == "__main__":
    Preprocess.main(tasks=TASKS)
