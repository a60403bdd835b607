"""A wide program as a plain loop and as a trainer, and the verdict on the two."""

import io
import itertools
import traceback
import warnings
from contextlib import redirect_stdout
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset

import trainer

from ..choices import Choices
from ..compare import BACKENDS, TOLERANCE, Result, Verdict
from . import data
from .choices import has_noise, has_sound_loss, is_split_by_rank, parse
from .losses import CLASSES, LOSSES

STEPS, WIDTH, CLIP = 5, 8, 0.1


class Block(nn.Module):
    def __init__(self, noise: str | None, inner: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, inner), nn.Linear(inner, WIDTH)
        self.dropout, self.noise = nn.Dropout(0.2 if noise == "dropout" else 0.0), noise
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        change = self.dropout(self.down(self.up(x).tanh()))
        if self.noise == "functional_dropout":
            change = F.dropout(change, 0.2, self.training)
        if self.noise == "drop_path" and self.training:
            change = change * (torch.rand(len(x), 1, 1) > 0.1)
        if self.noise == "own_generators" and self.training:
            change = change + 0.05 * torch.randn(change.shape, generator=self.generator)
        return x + change


class Network(nn.Module):
    def __init__(self, choices: Choices) -> None:
        super().__init__()
        # torchao holds only large tensors in 8 bits.
        inner = 512 if choices.get("optimizer") == "eight_bit" else WIDTH
        self.first, self.last = nn.Linear(3, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.norm = nn.BatchNorm1d(3) if "norm" in choices else nn.Identity()
        self.blocks = nn.ModuleList(Block(choices.get("noise"), inner) for _ in range(2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # Only the first token is normalised, as the others' padding depends on the split.
        x = self.first(x + self.norm(x[:, 0])[:, None])
        for block in self.blocks:
            x = block(x)
        return self.last(x).float()


def build_optimizer(name: str | None, model: nn.Module) -> Any:
    """A large eps keeps a gradient that is only rounding from becoming a step."""
    parameters = model.parameters()
    match name:
        case "adamw":
            return torch.optim.AdamW(parameters, 0.01, eps=1e-2, fused=True)
        case "schedule_free":
            from schedulefree import AdamWScheduleFree

            return AdamWScheduleFree(parameters, 0.01, eps=1e-2)
        case "schedule_free_sgd":
            from schedulefree import SGDScheduleFree

            return SGDScheduleFree(parameters, 0.05)
        case "no_rate":
            from transformers.optimization import Adafactor

            return Adafactor(parameters, lr=None, eps=(1e-4, 1e-3))
        case "eight_bit":
            from torchao.optim import AdamW8bit

            return AdamW8bit(parameters, 1e-4, eps=1e-1)
    return torch.optim.SGD(parameters, 0.05, momentum=0.5)


def loss_of(choices: Choices, model: nn.Module, batch: Any) -> Any:
    returned = LOSSES[choices.get("loss", "squared")].function(model(batch["x"]), batch)
    is_sum_of_means = choices.get("loss") == "two_means"
    return sum(returned.values()) if is_sum_of_means and "loss_weight" not in choices else returned


def eval_losses(model: nn.Module, batch: Any) -> torch.Tensor:
    return F.cross_entropy(model(batch["x"])[:, 0], batch["label"], reduction="none")


def eval_samples() -> Any:
    return Subset(data.Rows({}), range(2, 7))


def in_a_plain_loop(choices: Choices) -> Result:
    """In one process, over torch's DataLoader. Nothing here is the library's."""
    torch.manual_seed(0)
    model = Network(choices)
    optimizer = build_optimizer(choices.get("optimizer"), model)
    dataset = data.build_dataset(choices, 0, 1)
    batching: dict[str, Any] = {"batch_size": data.BATCH_SIZE}
    if "sampler" in choices:
        batching = {"batch_sampler": data.build_sampler(choices["sampler"], dataset, 0, 1)}
    collate = partial(data.collate, choices.get("collator"))
    loader = DataLoader(dataset, collate_fn=collate, **batching)

    step, has_modes = 0, hasattr(optimizer, "eval")
    if has_modes:
        optimizer.train()
    for epoch in itertools.count():
        if choices.get("data") == "set_epoch":
            dataset.set_epoch(epoch)
        for batch in itertools.islice(loader, STEPS - step):
            returned = loss_of(choices, model, batch)
            if isinstance(returned, dict):
                returned = returned["loss"] if "loss" in returned else sum(returned.values())
            getattr(returned, "loss", returned).backward()
            if "clip" in choices:
                nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
            step += 1
        if choices.get("data") == "curriculum":
            dataset.scale = 0.5 ** (epoch + 1)
        if step == STEPS:
            break
    if has_modes:
        optimizer.eval()
    with torch.no_grad():
        losses = eval_losses(model.eval(), collate([eval_samples()[index] for index in range(5)]))
    return Result(model.state_dict(), losses.mean().item())


class Curriculum(trainer.Callback):
    def on_start(self, trainer: Any) -> None:
        trainer.train_fetcher.dataset.scale = 0.5**trainer.epoch

    def on_epoch_end(self, trainer: Any) -> None:
        trainer.train_fetcher.dataset.scale = 0.5 ** (trainer.epoch + 1)


def as_a_trainer(choices: Choices, backend: str, **flags: Any) -> trainer.Trainer:
    class_name, own_flags = BACKENDS[backend]

    class Ported(getattr(trainer, class_name)):  # type: ignore[misc]
        def build_dataset(self, split: str) -> Any:
            if split != "train":
                return eval_samples()
            return data.build_dataset(choices, self.world.rank, self.world.size)

        def build_collator(self) -> Any:
            return partial(data.collate, choices.get("collator"))

        def build_model(self) -> nn.Module:
            return Network(choices)

        def build_optimizer(self, model: Any) -> Any:
            return build_optimizer(choices.get("optimizer"), model)

        def build_callbacks(self) -> list[trainer.Callback]:
            return [Curriculum()] if choices.get("data") == "curriculum" else []

        def training_step(self, model: Any, batch: Any) -> Any:
            return loss_of(choices, model, batch)

        def eval_step(self, model: Any, batch: Any) -> Any:
            return {"loss": eval_losses(model, batch)}

        if "loss_weight" in choices:

            def loss_weight(self, batch: Any) -> Any:
                return LOSSES[choices.get("loss", "squared")].counts(batch)

        if "sampler" in choices:

            def build_sampler(self, dataset: Any) -> Any:
                world = self.world
                return data.build_sampler(choices["sampler"], dataset, world.rank, world.size)

    settings = {
        "max_steps": STEPS,
        "global_batch_size": data.BATCH_SIZE,
        "micro_batch_size": int(choices.get("micro_batch", 0)) or None,
        "max_grad_norm": CLIP if "clip" in choices else 0.0,
        "num_workers": int(choices.get("workers", 0)),
        "precision": "bf16" if choices.get("noise") == "bf16" else "fp32",
        "sampler": "random" if "sampler" in choices else "sequential",
        "save_every": 0,
        "timeout": 30,
    }
    return Ported(trainer.TrainConfig(**{**settings, **own_flags, **flags}))


def train(choices: Choices, backend: str, folder: Path, **flags: Any) -> Result:
    for stop in dict.fromkeys([int(choices.get("stop", 0)) or None, None]):
        run = as_a_trainer(choices, backend, output_dir=str(folder), stop_at_step=stop, **flags)
        metrics = run.fit()
    return Result(load_file(folder / "model.safetensors"), metrics["eval/loss"])


def judge_wide(backend: str, words: str, folder: Path) -> Verdict:
    """Every rank must call this. A program with noise must have the bits of an unaudited run."""
    choices = parse(words)
    # torchao would compile its step.
    eager = torch.compiler.set_stance("force_eager")
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), eager:
            result = train(choices, backend, folder / "audited")
            if has_noise(choices):
                unaudited = train(choices, backend, folder / "not", per_micro_batch_loss=True)
                return _compare(result, unaudited, 0.0)
            return _compare(result, _expected(words), TOLERANCE)
    except trainer.TrainerError as error:
        is_split = is_split_by_rank(choices) and backend != "cpu"
        causes = ["The ranks"] * is_split + ["The loss depends"] * (not has_sound_loss(choices))
        is_justified = str(error).startswith(tuple(causes))
        return Verdict("refused" if is_justified else "wrongly refused", str(error))
    except Exception:
        return Verdict("crashed", traceback.format_exc())


@lru_cache(maxsize=1)  # A program goes through all its backends before the next one begins.
def _expected(words: str) -> Result:
    return in_a_plain_loop(parse(words))


def _compare(result: Result, expected: Result, tolerance: float) -> Verdict:
    for name, weight in expected.weights.items():
        if not torch.allclose(result.weights[name], weight, rtol=0, atol=tolerance):
            gap = (result.weights[name] - weight).abs().max()
            return Verdict("wrong", f"{name} is off by {gap:.1e}")
    if not abs(result.eval_loss - expected.eval_loss) <= 10 * tolerance:
        return Verdict("wrong", f"eval/loss is {result.eval_loss}, not {expected.eval_loss}")
    return Verdict("right", "")
