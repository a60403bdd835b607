"""What test_xla.py runs beside torch_xla. Each run's output_dir is its name."""

import json
from pathlib import Path

import torch
import torch_xla
from torch import nn
from torch_xla.debug import metrics

import toy
import trainer
from tasks.pretrain import Pretrain

toy.BACKENDS["xla"] = ("XLATrainer", {})
SETTINGS = json.loads(Path("settings.json").read_text())
FOUND = {"compiles": [], "refusals": []}


class Watches(trainer.Callback):
    def on_step_end(self, run, updated):
        FOUND["compiles"].append(metrics.counter_value("UncachedCompile"))
        weight = run.model.blocks[0].up.weight
        tensors = (weight, run.optimizer.state[weight]["exp_avg"], run.latest_tokens)
        FOUND["sharding"] = list(map(torch_xla._XLAC._get_xla_sharding_spec, tensors))


class Watched(Pretrain):
    def training_step(self, model, batch):
        if not self.is_padding:
            self.latest_tokens = batch["input_ids"]
        return super().training_step(model, batch)

    def build_callbacks(self):
        return [Watches(), *super().build_callbacks()]


class Hooked(toy.Toy):
    def build_model(self):
        model = super().build_model()
        model.embed.weight.register_hook(lambda gradient: 2 * gradient)
        return model


class Clamps(trainer.Callback):
    def on_step_end(self, run, updated):
        run.model[0].weight.data.clamp_(-0.3, 0.3)


class Classifier(trainer.Trainer):
    """With BatchNorm, class weights, and a micro-batch whose labels are all ignored."""

    def build_model(self):
        return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 3))

    def build_dataset(self, split):
        labels = [0, 1, 2, -100, 2, 2, 1, 0, *[-100] * 4] * 2
        return list(zip(torch.randn(24, 4), labels, strict=True)) if split == "train" else None

    def build_callbacks(self):
        return [Clamps()]

    def training_step(self, model, batch):
        weights = torch.tensor([1.0, 2.0, 5.0], device=self.device) if self.step == 1 else None
        return nn.functional.cross_entropy(model(batch[0]), batch[1], weights)


toy.build("xla", Watched, output_dir="crossing", **SETTINGS["crossing"]).fit()
toy.build("xla", toy.Toy, output_dir="toy", **SETTINGS["toy"]).fit()
for backend in ("xla", "cpu"):
    toy.build(backend, Hooked, output_dir=f"hooked-{backend}", max_steps=1, eval_every=0).fit()
    settings = dict(global_batch_size=12, micro_batch_size=4, sampler="sequential", optimizer="sgd")
    toy.build(
        backend, Classifier, output_dir=f"classes-{backend}", learning_rate=0.1, **settings
    ).fit()
toy.build("xla", toy.Toy, output_dir="noisy", **SETTINGS["noisy"]).fit()
for stop in (1, None):
    toy.build("xla", toy.Toy, output_dir="resumed", stop_at_step=stop, **SETTINGS["noisy"]).fit()
for setting in SETTINGS["refused"]:
    try:
        toy.build("xla", toy.Toy, output_dir="refused", **setting).fit()
    except trainer.TrainerError as error:
        FOUND["refusals"].append(str(error))
Path("found.json").write_text(json.dumps(FOUND))
