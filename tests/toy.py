"""A small task with every trap in it, and a plain loop to check it against."""

import random
import sys
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

import trainer
from harness import IS_FOR_GPUS, on_ranks
from trainer.metrics.loggers import LOGGERS

VOCABULARY, WIDTH = 11, 7
BACKENDS = {
    "cpu": ("DDPTrainer" if IS_FOR_GPUS else "CPUTrainer", {}),  # one process, on the device
    "ddp": ("DDPTrainer", {}),
    "fsdp": ("FSDPTrainer", {}),
    "fsdp-offload": ("FSDPTrainer", {"offload": True}),
    **{f"zero{n}": ("DeepSpeedTrainer", {"zero_stage": n}) for n in range(4)},
    **{
        f"zero{n}-offload": ("DeepSpeedTrainer", {"zero_stage": n, "offload": True})
        for n in (1, 2, 3)
    },
}
ENGINES = ["ddp", "fsdp", "zero0", "zero1", "zero2", "zero3"]
EVERYWHERE = [("cpu", 1), *((engine, 2) for engine in ENGINES)]
FOUR = [("cpu", 1), ("ddp", 2), ("fsdp", 2), ("zero3", 2)]


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(width, width)
        self.rare = nn.Linear(width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden, is_rare):
        if is_rare.any():
            hidden = hidden + self.rare(hidden) * is_rare
        return hidden + self.dropout(torch.tanh(self.linear(self.norm(hidden))))


class Net(nn.Module):
    """Tied, frozen, scalar, unused and seldom used parameters, in sizes that do not divide."""

    def __init__(self, width=WIDTH, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(2))
        self.rare, self.unused = nn.Linear(width, width), nn.Linear(width, 1)
        self.temperature = nn.Parameter(torch.tensor(0.3))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, batch):
        hidden = self.frozen(self.embed(batch["x"])) + batch["noise"][:, None, None]
        is_rare = batch["is_rare"][:, None, None]
        for block in self.blocks:
            hidden = block(hidden, is_rare)
        if is_rare.any():
            hidden = hidden + self.rare(hidden) * is_rare
        return self.head(hidden) * self.temperature


def make_samples(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    samples = []
    for index in range(count):
        length = int(torch.randint(2, 9, (), generator=generator))
        x = torch.randint(VOCABULARY, (length,), generator=generator)
        samples.append({"id": index, "x": x, "y": (x + 1) % VOCABULARY, "noise": 0.0})
    return samples


def collate(samples):
    return {
        "id": torch.tensor([sample["id"] for sample in samples]),
        "x": pad_sequence([sample["x"] for sample in samples], batch_first=True),
        "y": pad_sequence([sample["y"] for sample in samples], True, padding_value=-100),
        "noise": torch.tensor([sample["noise"] for sample in samples], dtype=torch.float32),
        "is_rare": torch.tensor([sample["id"] % 11 == 3 for sample in samples]),
    }


def mean_loss(model, batch):
    losses = F.cross_entropy(model(batch).transpose(1, 2).float(), batch["y"], reduction="none")
    return losses.sum() / (batch["y"] >= 0).sum()


class Augmented:
    """Draws from all three global generators."""

    def __init__(self, samples):
        self.samples = samples
        self.lengths = [len(sample["x"]) for sample in samples]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        noise = (random.random() + np.random.rand() + torch.rand(()).item()) / 10
        return {**self.samples[index], "noise": noise}


@dataclass
class Config(trainer.TrainConfig):
    samples: int = 26
    width: int = WIDTH
    dropout: float = 0.0
    augment: bool = False
    global_batch_size: int = 8
    optimizer: str = "sgd"
    learning_rate: float = 0.1
    log_every: int = 1


class Toy(trainer.Trainer):
    config_class = Config

    def build_model(self):
        return Net(self.config.width, self.config.dropout)

    def build_dataset(self, split):
        if split != "train":
            return make_samples(7, seed=1)
        samples = make_samples(self.config.samples)
        return Augmented(samples) if self.config.augment else samples

    def build_collator(self):
        return collate

    def loss_weight(self, batch):
        return (batch["y"] >= 0).sum()

    def training_step(self, model, batch):
        return mean_loss(model, batch)

    def eval_step(self, model, batch):
        losses = F.cross_entropy(model(batch).transpose(1, 2).float(), batch["y"], reduction="none")
        return {"loss": losses.sum(1)}


NOISY = dict(
    dropout=0.2,
    augment=True,
    micro_batch_size=2,
    max_epochs=2,
    optimizer="adamw",
    learning_rate=0.01,
    weight_decay=0.1,
    scheduler="cosine",
    warmup=2,
    max_grad_norm=0.5,
)


def build(backend, task=Toy, **settings):
    class_name, own = BACKENDS[backend]
    trainer_class = type(task.__name__, (task, getattr(trainer, class_name)), {})
    return trainer_class(task.config_class(**{**own, **settings}))


def call(method, backend, task=Toy, **settings):
    """What a rank runs: the method, with errors shown as the command line shows them."""
    LOGGERS.pop("curves", None)  # drawing would take most of a toy run's time
    try:
        return getattr(build(backend, task, **settings), method)()
    except (trainer.TrainerError, *task.input_errors) as error:
        sys.exit(f"Error: {error}")


def fit(backend, ranks, output_dir, task=Toy, **settings):
    return on_ranks(ranks, call, "fit", backend, task, output_dir=str(output_dir), **settings)


def plain_loop(epochs=2, make_optimizer=None, clip=None, samples=None, skip=(), after_step=None):
    """Whole batches of 8 in order, with nothing from the library."""
    torch.manual_seed(0)
    model, samples = Net(), samples or make_samples(26)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = make_optimizer(trained) if make_optimizer else torch.optim.SGD(trained, lr=0.1)
    losses = []
    starts = [start for _ in range(epochs) for start in range(0, len(samples), 8)]
    for step, start in enumerate(starts, 1):
        if step in skip:
            continue
        loss = mean_loss(model, collate(samples[start : start + 8]))
        optimizer.zero_grad()
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(trained, clip)
        optimizer.step()
        losses.append(loss.item())
        if after_step:
            after_step(model)
    return model.state_dict(), losses
