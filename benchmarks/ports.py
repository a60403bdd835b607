"""The two ports of docs/porting.md, each beside the original on its own trainer.

Both sides start from the same weights and read the samples in order, without dropout.
"""

import json
import random
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F
from torch.utils.data import DataLoader, SequentialSampler

import trainer
from examples import port_from_lightning

from .processes import on_ranks
from .report import Table

MODEL = "distilbert/distilbert-base-uncased"
Weights = dict[str, torch.Tensor]
_WORDS = {"Ada": 1, "Hopper": 1, "Siemens": 3, "Reykjavik": 5, "left": 0, "for": 0, "today": 0}


def _run_port(port: Any, backend: str, folder: Path, settings: dict[str, Any]) -> float:
    on_backend = type(port.__name__, (port,), {"backend": backend})
    config = port.config_class(output_dir=str(folder), sampler="sequential", **settings)
    return on_backend(config).fit()["eval/loss"]


def _original_module() -> Any:
    import lightning

    autoencoder: Any = port_from_lightning.Autoencoder

    class Original(lightning.LightningModule, autoencoder):
        forward = autoencoder.forward

        def training_step(self, batch: torch.Tensor, index: int) -> torch.Tensor:
            restored, code = self(batch)
            error = F.mse_loss(restored, batch)
            self.log("error", error)
            return error + 0.1 * min(1, self.global_step / 50) * code.mean()

        def validation_step(self, batch: torch.Tensor, index: int) -> None:
            self.log("loss", F.mse_loss(self(batch)[0], batch))

        def on_train_batch_end(self, *arguments: Any) -> None:
            self.decoder.weight.data.copy_(F.normalize(self.decoder.weight.data, dim=0))

        def configure_optimizers(self) -> Any:
            optimizer = torch.optim.SGD(self.parameters(), lr=0.5, momentum=0.9)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.5)]

    torch.manual_seed(0)
    return Original()


def _with_lightning(folder: Path) -> float:
    import lightning

    module = _original_module()
    save_file(module.state_dict(), folder / "initial.safetensors")
    splits: list[Any] = [port_from_lightning.load_split(split) for split in ("train", "eval")]
    run = lightning.Trainer(max_epochs=3, logger=False, enable_checkpointing=False, devices=1)
    run.fit(module, *(DataLoader(split, 50) for split in splits))
    save_file(module.state_dict(), folder / "trained.safetensors")
    return float(run.callback_metrics["loss"])


def _refusal_of_the_original(folder: Path) -> str:
    class Unported(port_from_lightning.SparseAutoencoder):
        def build_model(self) -> Any:
            return _original_module()

        def training_step(self, model: Any, batch: Any) -> Any:
            return model.training_step(batch, 0)

    try:
        _run_port(Unported, "cpu", folder, {})
    except trainer.TrainerError as error:
        return str(error)
    raise AssertionError("The LightningModule was not refused.")


def _write_tagging_job(folder: Path) -> dict[str, Any]:
    from transformers import AutoTokenizer

    from examples.port_from_hugging_face import load_model

    generator = random.Random(0)
    for split, count in (("train", 48), ("eval", 20)):
        sentences = [generator.choices([*_WORDS], k=generator.randint(3, 12)) for _ in range(count)]
        records = [{"tokens": each, "ner_tags": [_WORDS[w] for w in each]} for each in sentences]
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, records)))
    model: Any = load_model(MODEL)
    model.config.update({"dropout": 0.0, "attention_dropout": 0.0})
    model.save_pretrained(folder / "base")
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "base")
    data = {f"{split}_data": str(folder / f"{split}.jsonl") for split in ("train", "eval")}
    return {"pretrained_model": str(folder / "base"), **data}


def _with_hugging_face(folder: Path, settings: dict[str, Any]) -> float:
    import transformers

    from examples.port_from_hugging_face import compute_metrics, load_model, load_split

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *arguments: Any) -> Any:
            return SequentialSampler(self.train_dataset)

    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["pretrained_model"])
    model = load_model(settings["pretrained_model"])
    save_file(model.state_dict(), folder / "initial.safetensors")
    run = InOrder(
        model=model,
        args=transformers.TrainingArguments(str(folder), save_strategy="no", report_to=[]),
        train_dataset=load_split(settings["train_data"], tokenizer),
        eval_dataset=load_split(settings["eval_data"], tokenizer),
        data_collator=transformers.DataCollatorForTokenClassification(tokenizer),
        compute_metrics=compute_metrics,
    )
    run.train()
    save_file(model.state_dict(), folder / "trained.safetensors")
    return run.evaluate()["eval_loss"]


def _distance(first: Weights, second: Weights) -> float:
    return sum(float((first[name] - second[name]).square().sum()) for name in first) ** 0.5


def _rows(
    name: str, port: Any, original: Path, loss: float, settings: dict[str, Any]
) -> list[list[str]]:
    initial, trained = (load_file(original / f"{n}.safetensors") for n in ("initial", "trained"))
    rows = []
    for backend, ranks, micro_batch_size in (("cpu", 1, None), ("ddp", 2, 3), ("fsdp", 2, 3)):
        with tempfile.TemporaryDirectory() as folder:
            split = settings | {"micro_batch_size": micro_batch_size}
            own_loss = on_ranks(ranks, 1, _run_port, port, backend, Path(folder), split)[0]
            gap = _distance(trained, load_file(f"{folder}/model.safetensors"))
        share = gap / _distance(trained, initial)
        rows.append([name, f"{backend}, {ranks}", f"{share:.0e}", f"{loss:.5f}", f"{own_loss:.5f}"])
    return rows


def measure(data: Path, rounds: int) -> list[Table]:
    from examples.port_from_hugging_face import Tagger

    rows = [["Original", "Backend, ranks", "Distance", "Its eval loss", "The port's"]]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print(on_ranks(1, 1, _refusal_of_the_original, folder / "refused")[0])
        loss = on_ranks(1, 1, _with_lightning, folder)[0]
        rows += _rows("Lightning", port_from_lightning.SparseAutoencoder, folder, loss, {})
        settings = on_ranks(1, 1, _write_tagging_job, folder)[0]
        loss = on_ranks(1, 1, _with_hugging_face, folder, settings)[0]
        rows += _rows("Hugging Face", Tagger, folder, loss, settings)
    return [{"title": "The ports beside their originals", "rows": rows}]
