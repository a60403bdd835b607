"""Read and cache a task's data, and report what is in it. It takes the flags that training takes.

    python preprocess.py --train_data sales.csv --target_column revenue

Training does this by itself when the cache is missing.
"""

from tasks import TASKS
from trainer import CPUTrainer, TrainerError


class Preprocess(CPUTrainer):
    def fit(self) -> dict[str, float]:
        self.prepare_data()
        return {}

    def evaluate(self) -> dict[str, float]:
        raise TrainerError("preprocess.py prepares the data for training. Drop --mode.")

    def predict(self, keep: bool = True) -> dict[str, float]:
        return self.evaluate()


if __name__ == "__main__":
    Preprocess.main(tasks=TASKS)
