"""`--mode eval` and `--mode predict`: a run's weights, without its training data."""

from __future__ import annotations

import copy
import csv
import dataclasses
import json
import re
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tqdm import tqdm

from . import startup
from .checkpoint_search import open_weights
from .checkpoints import Checkpoints
from .errors import TrainerError, notify
from .evaluation import Outputs, Pass, concatenate
from .flags import CommandLine, field_default, run_of
from .reporting import format_metrics, json_line
from .run_folder import RunFolder, replacing
from .sources import check_dataset
from .unread import watching_flags
from .world import World

if TYPE_CHECKING:
    from .base import Trainer
    from .checkpoint_format import Checkpoint, WeightsFile


def evaluate(trainer: Trainer) -> dict[str, float]:
    weights = _open_run(trainer, "eval")
    with watching_flags(trainer.config, "build_dataset", ("eval_data",)):
        startup.prepare_task(trainer, weights)
        trainer.eval_sets = startup.build_eval_sets(trainer)
    if not trainer.eval_sets:
        raise TrainerError('There is nothing to evaluate: build_dataset("eval") returned None.')
    _load_model(trainer, weights)
    metrics = trainer.run_evaluation()
    notify(format_metrics(metrics))

    def write() -> None:
        with replacing(trainer.output_dir / "eval.json") as path:
            path.write_text(json_line(metrics))

    trainer.world.on_main(write)
    return metrics


def predict(trainer: Trainer, keep: bool) -> Outputs:
    weights = _open_run(trainer, "predict")
    with watching_flags(trainer.config, "build_dataset", ("predict_data",)):
        startup.prepare_task(trainer, weights)
        dataset = startup.build_dataset(trainer, "predict")
    check_dataset(dataset, "predict")
    _load_model(trainer, weights)
    path = trainer.output_dir / "predictions.csv"
    if path.exists():
        notify(f"Notice: replacing {path}. To keep it, use --init_from with another --output_dir.")
    with trainer._reading(dataset, "predict") as batches:
        kept = trainer._with_weights(lambda: _write_predictions(trainer, batches, path, keep))
    if report := trainer.world.on_main(lambda: dict(trainer.report_predictions(path))):
        notify(format_metrics({f"predict/{name}": value for name, value in report.items()}))
    notify(f"Predictions: {path}")
    return concatenate(kept) if keep else {}


def agree_on(metrics: dict[str, float], world: World) -> dict[str, float]:
    """Rank 0's metrics. Ranks that acted on different ones would part ways."""
    first, *others = world.all_gather(metrics)
    for name, value in first.items():
        if not np.allclose([other.get(name, np.inf) for other in others], value, equal_nan=True):
            notify(
                f"Warning: {name} differs between ranks, so it covers rank 0's samples alone. "
                "Pass the outputs of eval_loop through self.gather."
            )
        elif not np.isfinite(value):
            notify(f"Warning: {name} is {value}.")
    return first


def _open_run(trainer: Trainer, mode: str) -> Checkpoint | WeightsFile:
    if not trainer._has_every_setting:
        _adopt_saved_settings(trainer, mode)
    startup.join_world(trainer, mode)
    config = trainer.config
    source = config.init_from or config.resume_from or config.output_dir
    if source is None:
        raise TrainerError(
            f"--mode {mode} needs trained weights: give a run's --output_dir, or --init_from."
        )
    weights = open_weights(Path(source).expanduser(), trainer.world)
    notify(f"Weights: {weights.path}")
    trainer.run_folder = RunFolder.for_results(config, trainer.world)
    trainer.checkpoints = Checkpoints(trainer)
    return weights


def _adopt_saved_settings(trainer: Trainer, mode: str) -> None:
    """From Python, a setting that was left at its default takes the run's value."""
    config = trainer.config = copy.copy(trainer.config)
    source = config.init_from or config.resume_from or config.output_dir
    if source and (run_of(Path(source)) / "config.yaml").is_file():
        command = CommandLine([f"--mode={mode}", f"--output_dir={run_of(Path(source))}"])
        saved = command.parse(trainer.config_class, trainer.backend)
        for field in dataclasses.fields(saved):
            if field.name != "output_dir" and getattr(config, field.name) == field_default(field):
                setattr(config, field.name, getattr(saved, field.name))


def _load_model(trainer: Trainer, weights: Checkpoint | WeightsFile) -> None:
    trainer.collator = trainer.build_collator()
    startup.build_model(trainer, weights, for_training=False)
    trainer.checkpoints.load_weights(weights, "model")
    if trainer.config.use_ema and weights.path.is_dir():
        if not weights.shapes("ema"):
            raise TrainerError(f"--use_ema: {weights.path} was trained without --ema_decay.")
        trainer.checkpoints.load_weights(weights, "ema")


def _write_predictions(trainer: Trainer, batches: Pass, path: Path, keep: bool) -> list[Outputs]:
    kept: list[Outputs] = []
    columns: list[str] = []
    with ExitStack() as files:
        writer = None
        if trainer.world.is_main:
            partial = files.enter_context(replacing(path))
            writer = csv.writer(
                files.enter_context(partial.open("w", newline="", encoding="utf-8"))
            )
        for batch in tqdm(batches, "predict", disable=None if writer else True, leave=False):
            outputs = batches.gather_latest(trainer.predict_step(trainer.model, batch))
            if columns and set(outputs) != set(columns):
                raise TrainerError("predict_step must return the same names for every batch.")
            if writer and not columns:
                writer.writerow(map(as_cell, outputs))
            columns = columns or list(outputs)
            if writer:
                cells = (map(as_cell, _rows(outputs[name])) for name in columns)
                writer.writerows(zip(*cells, strict=True))
            if keep:
                kept.append(outputs)
    return kept


def _rows(values: Any) -> Any:
    return values.numpy() if isinstance(values, torch.Tensor) else values


def as_cell(value: Any) -> str:
    """A value as a spreadsheet's cell. Text that would run as a formula gets a leading quote."""
    if isinstance(value, torch.Tensor):
        value = value.numpy()[()]
    if isinstance(value, np.ndarray | list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=lambda array: array.tolist())
    text = "" if value is None else str(value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    is_number = isinstance(value, int | float | np.number) or re.fullmatch(r"-\d+(\.\d+)?", text)
    return f"'{text}" if is_formula and not is_number else text
