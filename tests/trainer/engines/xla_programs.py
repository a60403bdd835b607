"""What test_xla.py runs beside torch_xla. Each run's output_dir is its name."""

import json
from pathlib import Path

import torch_xla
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


toy.build("xla", Watched, output_dir="crossing", **SETTINGS["crossing"]).fit()
toy.build("xla", toy.Toy, output_dir="toy", **SETTINGS["toy"]).fit()
for backend in ("xla", "cpu"):
    toy.build(backend, Hooked, output_dir=f"hooked-{backend}", max_steps=1, eval_every=0).fit()
toy.build("xla", toy.Toy, output_dir="noisy", **SETTINGS["noisy"]).fit()
for stop in (1, None):
    toy.build("xla", toy.Toy, output_dir="resumed", stop_at_step=stop, **SETTINGS["noisy"]).fit()
for setting in SETTINGS["refused"]:
    try:
        toy.build("xla", toy.Toy, output_dir="refused", **setting).fit()
    except trainer.TrainerError as error:
        FOUND["refusals"].append(str(error))
Path("found.json").write_text(json.dumps(FOUND))
