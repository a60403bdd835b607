"""A convolutional network learns from pictures in tar shards, which the ranks share out.

    ENTRY=examples/tar_images.py sh scripts/run_train_ddp.sh

It first writes scikit-learn's digits as shards. For your own, on a disk or in a store, add
--train_data 's3://bucket/train-{000..127}.tar' and --eval_data. A picture is a KEY.png or a
KEY.jpg, and its class is the number in KEY.cls.
"""

import io
import tarfile
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

from trainer import DDPTrainer, ShardedStream, TrainConfig, read_shard

SIZE = 16


@dataclass
class Config(TrainConfig):
    classes: int = 10
    """How many there are."""
    shuffle: int = 500
    """The size of the shuffle buffer, in pictures."""

    max_epochs: int | None = 6
    learning_rate: float = 3e-3
    num_workers: int = 1


def decode(record: dict[str, bytes]) -> tuple[torch.Tensor, int]:
    """The costly work. It runs once for each record, in a worker of the rank that trains on it."""
    picture = Image.open(io.BytesIO(record.get("png") or record["jpg"]))
    pixels = np.array(picture.convert("RGB").resize((SIZE, SIZE)))
    return torch.from_numpy(pixels).permute(2, 0, 1) / 255, int(record["cls"])


def add_file(archive: tarfile.TarFile, name: str, content: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(content)
    archive.addfile(member, io.BytesIO(content))


class TarImages(DDPTrainer):
    config_class = Config

    def prepare_data(self) -> None:
        if self.config.train_data:
            return
        images, digits = load_digits(return_X_y=True)
        for shard, rows in enumerate(np.array_split(np.arange(len(digits)), 12)):
            with tarfile.open(self.output_dir / f"digits-{shard:02d}.tar", "w") as archive:
                for row in rows:
                    file = io.BytesIO()
                    Image.fromarray(np.uint8(images[row].reshape(8, 8) * 15)).save(file, "png")
                    add_file(archive, f"{row}.png", file.getvalue())
                    add_file(archive, f"{row}.cls", str(digits[row]).encode())

    def build_dataset(self, split: str) -> ShardedStream | None:
        config = self.config
        if split == "train":
            shards = config.train_data or self.output_dir / "digits-{00..09}.tar"
            return ShardedStream(shards, read_shard, decode, shuffle=config.shuffle)
        shards = config.eval_data if config.train_data else self.output_dir / "digits-{10..11}.tar"
        return ShardedStream(shards, read_shard, decode) if shards else None

    def build_model(self) -> nn.Module:
        return nn.Sequential(
            *(nn.Conv2d(3, 16, 3, stride=2, padding=1), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * (SIZE // 4) ** 2, self.config.classes)),
        )

    def training_step(self, model: Any, batch: Any) -> torch.Tensor:
        pictures, classes = batch
        return F.cross_entropy(model(pictures), classes)

    def eval_step(self, model: Any, batch: Any) -> dict[str, torch.Tensor]:
        pictures, classes = batch
        return {"accuracy": model(pictures).argmax(1) == classes}


if __name__ == "__main__":
    TarImages.main()
