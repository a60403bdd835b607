"""The methods that you override. No backend touches these, so any task runs on any backend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn
from torch.utils.data import default_collate

from . import hugging_face
from .audits.class_mistakes import check_hook_names
from .callbacks import Callback
from .callbacks.from_flags import callbacks_from_flags
from .checkpoint.checkpointer import Checkpointer
from .config import TrainConfig
from .data.batching import Collator, Fetcher
from .data.evaluation import mean_of_each
from .data.outputs import Outputs
from .data.sources import TrainingData, sampler_from_flags
from .distributed.sequence_split import SequenceSplit
from .distributed.world import World
from .errors import TrainerError
from .metrics.loggers import Logger
from .metrics.reporter import Reporter
from .metrics.window import MetricWindow
from .model.buffers import Buffers
from .model.layout import PipelineLayer
from .model.precision import LossScaler
from .model.shards import Shard
from .optim.optimizers import optimizer_from_flags
from .optim.schedulers import Schedule, scheduler_from_flags
from .progress import Progress
from .run.folder import RunFolder
from .step import Step


class Task(ABC):
    config_class: ClassVar[type[TrainConfig]] = TrainConfig
    input_errors: ClassVar[tuple[type[Exception], ...]] = ()
    """Exceptions of yours that mean bad input, to be shown without a traceback."""
    checkpointed_task_files: ClassVar[tuple[str, ...]] = ()
    """Files or folders in the run's task/ that each checkpoint carries, such as a tokenizer."""

    backend: ClassVar[str]
    config: Any
    """An instance of `config_class`."""

    # Where the run stands

    step: int = 0
    """The global batch in hand, from 1."""
    epoch: int = 0
    is_finishing: bool = False
    """A callback sets this, on every rank, to complete the run after this step."""
    needs_initial_weights: bool = True
    """False where `build_model` may use `empty_parameters()`, as rank 0 sends the weights."""
    updating_optimizer: str = ""
    """In `before_update`, the name of the optimizer that is about to step, if it has one."""

    # The parts, in the order in which they are built. Each is there as soon as it exists.

    world: World
    run_folder: RunFolder
    checkpoints: Checkpointer
    eval_sets: dict[str, Any]
    collator: Any
    """What `build_collator` returned."""
    train_fetcher: Fetcher
    training_data: TrainingData
    model: Any
    """The plain module that `build_model` returned."""
    optimizer: Any
    """One, or a dict of them."""
    model_buffers: Buffers
    parameter_shards: dict[str, Shard]
    lr_schedule: Schedule | dict[str, Schedule]
    loss_scaler: LossScaler
    metric_window: MetricWindow
    progress: Progress
    callbacks: list[Callback]
    reporter: Reporter

    # Data

    def prepare_data(self) -> None:
        """Download and cache. Runs first, on one rank, while the others wait."""

    @abstractmethod
    def build_dataset(self, split: str) -> Any:
        """The samples of "train", "eval" or "predict": a list, a Dataset or an IterableDataset.

        "eval" may give None, or a dict of named sets. A `lengths` attribute feeds the
        length-aware samplers, and a `fingerprint` string tells whether the data has changed.
        """

    def build_collator(self) -> Collator:
        """A picklable function from a list of samples to a batch."""
        return default_collate

    def build_sampler(self, dataset: Any) -> Iterable[list[int]]:
        """Each epoch's global batches, as lists of indices. It knows nothing of ranks."""
        return sampler_from_flags(dataset, self.config)

    # Training

    @abstractmethod
    def build_model(self) -> nn.Module:
        """The plain module, built after the datasets. A loss with weights belongs inside it."""

    def training_step(self, model: Any, batch: Any) -> torch.Tensor | Mapping[str, Any]:
        """The batch's mean loss, or a dict with "loss" and more scalars to log."""
        raise TrainerError(f"{type(self).__name__} must define: training_step.")

    def train_batch(self, step: Step) -> None:
        """One global batch, on every rank. If you override this, `training_step` is optional."""
        step.backward(self.training_step)
        step.update()

    def loss_weight(self, batch: Any) -> int | torch.Tensor | Mapping[str, Any]:
        """What the mean loss was divided by, such as the batch's target tokens.

        The trainer does not call this default. It takes the denominator of a loss that comes
        straight from `cross_entropy` or `nll_loss`, and otherwise the number of samples.
        For a sum of several means, return a dict, and a mean under each name from `training_step`.
        """
        while not hasattr(batch, "shape") and isinstance(batch, Mapping | tuple | list):
            first = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
            if isinstance(first, str | int | float):
                break
            batch = first
        return len(batch)

    def has_per_micro_batch_loss(self) -> bool:
        """Whether the loss is meant to depend on the split, so that no audit may refuse that."""
        # In 8 bits, each tensor is scaled by its largest value in the micro-batch.
        return self.config.per_micro_batch_loss or self.config.fp8

    def build_optimizer(self, model: Any) -> Any:
        """One optimizer over the plain module's parameters, or a dict of several by name."""
        return optimizer_from_flags(model, self.config)

    def build_scheduler(self, optimizer: Any, total_steps: int | None) -> Any:
        """{"scheduler": s, "interval": "step" or "epoch", "frequency": 1, "monitor": None}.

        It is called for each optimizer.
        `total_steps` is None only for a stream of unknown length, without `max_steps`.
        """
        return scheduler_from_flags(optimizer, total_steps, self.config)

    def build_callbacks(self) -> list[Callback]:
        """To add your own: `return [*super().build_callbacks(), Mine()]`."""
        return callbacks_from_flags(self.config)

    def build_loggers(self) -> list[Logger]:
        """Your own, beside those of --loggers. Runs on rank 0."""
        return []

    def default_blocks(self, model: Any) -> list[str]:
        """What --blocks is when it is not given. Empty: the model's repeated modules."""
        return []

    def flops_per_token(self, model: Any) -> float | None:
        """The arithmetic of one token's forward and backward pass, to log the model's FLOP/s."""
        return None

    # Evaluation and prediction

    def eval_step(self, model: Any, batch: Any) -> Mapping[str, Any]:
        """Per-sample values: tensors with a row for each sample, or lists."""
        raise TrainerError(f"{type(self).__name__} must define eval_step for this.")

    def predict_step(self, model: Any, batch: Any) -> Mapping[str, Any]:
        """Like `eval_step`. Its keys become the columns of predictions.csv."""
        return self.eval_step(model, batch)

    def eval_loop(self, model: Any, batches: Iterable[Any]) -> Mapping[str, float]:
        """Return the metrics. Runs on every rank, in eval mode, without gradients."""
        return self.compute_metrics(self.gather(self.eval_step(model, b) for b in batches))

    def compute_metrics(self, outputs: Outputs) -> Mapping[str, float]:
        """From all samples' outputs to the numbers that are logged as eval/<name>."""
        return mean_of_each(outputs)

    @abstractmethod
    def gather(self, outputs: Iterable[Mapping[str, Any]], on_cpu: bool = True) -> Outputs:
        """`Trainer` provides this."""

    def report_predictions(self, path: Path) -> Mapping[str, float]:
        """Score or draw the finished predictions.csv. Runs on one rank; the result is printed."""
        return {}

    def sample_text(self, batch: Any) -> str | None:
        """For `--mode replay`, from a batch of one sample. None: the sample's own strings."""
        return None

    # What is stored

    def task_state(self) -> dict[str, Any]:
        """JSON that travels with the weights: scalers, vocabulary, labels."""
        return {}

    def load_task_state(self, state: dict[str, Any]) -> None:
        """Take back `task_state()`, before the datasets and the model are built."""

    def load_task_files(self, folder: Path | None) -> None:
        """Before `load_task_state`: the task/ that belongs to the weights, if there is one."""

    def base_parameters(self, model: Any) -> Iterable[str]:
        """Names of frozen parameters that `build_model` loads, and so no checkpoint needs."""
        return ()

    def export(self, weights: Path, folder: Path) -> None:
        """Write the final weights into `folder` in another format. Runs on one rank."""
        if hugging_face.transformers_model_in(self.model):
            hugging_face.export_pretrained(self.model, [self.collator, self], weights, folder)

    def export_probe(self, model: Any, device: torch.device) -> torch.Tensor | None:
        """The outputs for one fixed input, on which the export must agree with the model."""
        return None

    def load_export(self, folder: Path) -> nn.Module | None:
        """The export on the CPU, as its users will load it. None leaves it unaudited."""
        return None

    # Splitting the model, for those who opt in

    def tensor_parallel_plan(self, model: Any) -> Mapping[str, str]:
        """Patterns of paths: "colwise" or "rowwise" linear layers, and "headwise" norms."""
        raise NotImplementedError

    def split_sequences(self, model: Any, split: SequenceSplit) -> None:
        """For --context_parallel: hand `split` to the model, which must then use it."""
        raise NotImplementedError

    def pipeline_layers(self, model: Any) -> list[PipelineLayer]:
        """The model as a chain: an input layer, the repeated layers, and an output layer."""
        raise NotImplementedError

    def pipeline_loss(self, output: Any, batch: Any) -> torch.Tensor | Mapping[str, Any]:
        """In a pipeline, this stands in for `training_step`: from the last layer's output."""
        raise NotImplementedError


def overrides(task: Any, method: str) -> bool:
    """Whether a task, or a class of one, has replaced the named method."""
    found = getattr(task, method)
    return getattr(found, "__func__", found) is not getattr(Task, method)


def check_is_complete(task_class: type[Task]) -> None:
    missing = set(task_class.__abstractmethods__)
    if not (overrides(task_class, "training_step") or overrides(task_class, "train_batch")):
        missing.add("training_step")
    if missing:
        check_hook_names(task_class, Task, Callback)  # it may be there under another name
        raise TrainerError(f"{task_class.__name__} must define: {', '.join(sorted(missing))}.")
