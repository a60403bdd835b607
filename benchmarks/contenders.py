"""One small job, written for each trainer. Run as a file, it takes one step and says when.

Each imports only what it uses, because the launch benchmark times that too. All use AdamW, clip
to 1, log every 50 steps where they log, and save nothing while they are timed.
"""

import importlib
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

BATCH = 64
RANKS = int(os.environ.get("WORLD_SIZE", "1"))
ON_GPU = torch.cuda.is_available()
Tick = Callable[[], None]


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = (
            nn.LSTM(8, 32, batch_first=True),
            nn.LSTM(32, 16, batch_first=True),
        )
        self.head = nn.Linear(16, 1)

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> dict[str, torch.Tensor]:
        states = self.second(self.first(x)[0])[0]
        return {"loss": nn.functional.mse_loss(self.head(states[:, -1]), y)}


class Rows(torch.utils.data.Dataset):
    def __init__(self, steps: int) -> None:
        self.x, self.y = torch.randn(steps * BATCH, 11, 8), torch.randn(steps * BATCH, 1)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: Any) -> dict[str, torch.Tensor]:
        return {"x": self.x[index], "y": self.y[index]}


class BatchedRows(Rows):
    def __getitems__(self, indices: list[int]) -> dict[str, torch.Tensor]:
        return self[torch.tensor(indices)]


def _as_it_is(batch: Any) -> Any:
    return batch


def _loader(steps: int, best: bool, is_shared: bool = False) -> DataLoader:
    rows = BatchedRows(steps) if best else Rows(steps)
    order: dict[str, Any] = (
        {"sampler": DistributedSampler(rows)} if is_shared else {"shuffle": True}
    )
    return DataLoader(rows, BATCH // RANKS, collate_fn=_as_it_is if best else None, **order)


def _adamw(model: nn.Module, best: bool) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), fused=best or None)


def plain(steps: int, tick: Tick, best: bool = False) -> None:
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0"))) if ON_GPU else "cpu"
    model: nn.Module = Network().to(device)
    if RANKS > 1:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=best)
    optimizer = _adamw(model, best)
    for batch in _loader(steps, best, is_shared=RANKS > 1):
        model(batch["x"].to(device), batch["y"].to(device))["loss"].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tick()


def samestep(steps: int, tick: Tick, best: bool = False, library: Any = None) -> None:
    library = library or importlib.import_module("trainer")

    class Ticks(library.Callback):
        def on_step_end(self, trainer: Any, updated: bool) -> None:
            tick()

    class Job(library.DDPTrainer if RANKS > 1 or ON_GPU else library.CPUTrainer):  # type: ignore[misc]
        def build_model(self) -> nn.Module:
            return Network()

        def build_dataset(self, split: str) -> Any:
            return (BatchedRows(steps) if best else Rows(steps)) if split == "train" else None

        def build_collator(self) -> Any:
            return library.already_collated if best else super().build_collator()

        def build_callbacks(self) -> list[Any]:
            return [Ticks()]

        def training_step(self, model: nn.Module, batch: Any) -> Any:
            return model(**batch)

    sys.stderr.isatty = lambda: True  # type: ignore[method-assign]  # so that the bar is drawn
    Job(library.TrainConfig(global_batch_size=BATCH, max_grad_norm=1.0, weight_decay=0.01)).fit()


def accelerate(steps: int, tick: Tick, best: bool = False) -> None:
    from accelerate import Accelerator

    accelerator, network = Accelerator(cpu=not ON_GPU), Network()
    model, optimizer, loader = accelerator.prepare(
        network, _adamw(network, best), _loader(steps, best)
    )
    for batch in loader:
        accelerator.backward(model(**batch)["loss"])
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tick()


def lightning(steps: int, tick: Tick, best: bool = False) -> None:
    import lightning as pl

    class Job(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.network = Network()

        def training_step(self, batch: Any) -> torch.Tensor:
            loss = self.network(**batch)["loss"]
            if not best:
                self.log("loss", loss)
            return loss

        def on_train_batch_end(self, *_: Any) -> None:
            tick()

        def configure_optimizers(self) -> Any:
            return _adamw(self, best)

    options: dict[str, Any] = {"barebones": True} if best else {"enable_checkpointing": False}
    pl.Trainer(
        max_epochs=1,
        devices=RANKS,
        strategy="ddp" if RANKS > 1 else "auto",
        gradient_clip_val=1.0,
        **options,
    ).fit(Job(), _loader(steps, best))


def hugging_face(steps: int, tick: Tick, best: bool = False) -> None:
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Ticks(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            tick()

    tuned = {"disable_tqdm": True, "logging_nan_inf_filter": False, "remove_unused_columns": False}
    arguments = TrainingArguments(
        "hugging-face",
        per_device_train_batch_size=BATCH // RANKS,
        num_train_epochs=1,
        logging_steps=50,
        save_strategy="no",
        use_cpu=not ON_GPU,
        **({**tuned, "ddp_find_unused_parameters": False} if best else {}),
    )
    rows, collate = (BatchedRows(steps), _as_it_is) if best else (Rows(steps), None)
    Trainer(Network(), arguments, collate, rows, callbacks=[Ticks()]).train()


CONTENDERS = {
    "plain loop": plain,
    "samestep": samestep,
    "Accelerate": accelerate,
    "Lightning": lightning,
    "Hugging Face": hugging_face,
}

if __name__ == "__main__":

    def say_when() -> None:
        print(f"\n{time.time()}", flush=True)
        os._exit(0)

    CONTENDERS[sys.argv[1]](100, say_when)
