"""Fine-tune one saved model in each way, and compare with transformers and peft alone."""

import contextlib
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.utils import parameters_to_vector

from tasks.finetune import Finetune, FinetuneConfig
from trainer import Callback, CPUTrainer, FSDPTrainer, TrainerError
from trainer.metrics.loggers import LOGGERS
from utils.data.options import DataError

TOLERANCE = 1e-4
"""Relative to the largest value that is compared."""
RECORDS = [("1+1", "two"), ("what is 2 and 2?", "it makes four"), ("3", "that is three, yes")]
TEXT = torch.arange(40, 60)[None]


class KeepsGradients(Callback):
    def before_update(self, trainer: Any) -> None:
        trainer.gradients = _gradients(trainer.model)


class Tuner(Finetune, CPUTrainer):
    def build_callbacks(self) -> list[Callback]:
        return [KeepsGradients()]


class SplitTuner(Finetune, FSDPTrainer):
    pass


class Checks:
    """Each check gives its largest relative difference."""

    def __init__(self, folder: Path) -> None:
        """`folder` holds the model in model/, and gets the runs."""
        self.folder, self.model = folder, str(folder / "model")
        lines = [json.dumps({"prompt": prompt, "response": text}) for prompt, text in RECORDS]
        if not (folder / "data.jsonl").exists():
            (folder / "data.jsonl").write_text("\n".join(lines))
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model)
        self.examples = [
            [tokenizer(text, add_special_tokens=False)["input_ids"] for text in pair]
            for pair in ((f"{prompt}\n", f"{response}</s>") for prompt, response in RECORDS)
        ]
        self.runs: dict[str, Any] = {}

    def outcomes(self) -> dict[str, float | str]:
        checks = [self.step, self.packing, self.lora, self.export, self.generation]
        return {check.__name__: outcome_of(check) for check in checks}

    def step(self) -> float:
        """The loss and the gradient, beside the model's own with `labels`."""
        return self._beside_own_loss(self._fit("whole"))

    def packing(self) -> float:
        """Two rows, of which one is packed and one is padded."""
        return self._beside_own_loss(self._fit("packed", packing=True, max_length=40))

    def lora(self) -> float:
        """The adapters change the model, and peft alone loads their export."""
        import peft

        trained = self._fit("lora", lora_rank=2, max_steps=2, optimizer="adamw").model
        base = _load(self.model)
        if _difference(_logits(trained), _logits(base)) < TOLERANCE:
            return float("inf")
        exported = peft.PeftModel.from_pretrained(base, self.folder / "lora" / "export")
        return _difference(_logits(exported), _logits(trained))

    def export(self) -> float:
        trained = self._fit("whole").model
        exported = type(trained).from_pretrained(self.folder / "whole" / "export")
        return _difference(_logits(exported), _logits(trained))

    def generation(self) -> float:
        """The share of a batch's prompts that go on otherwise than each does alone."""
        model = self._fit("whole").model.eval()
        data = str(self.folder / "data.jsonl")
        tuner = self._tuner("whole", predict_data=data, max_new_tokens=3)
        found, differences = tuner.predict()["prediction"], []
        options = {"output_router_logits": False} if _has_router(model) else {}
        for (prompt, _), text in zip(self.examples, found, strict=True):
            tokens = torch.tensor([prompt])
            alone = model.generate(
                tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=3, **options
            )
            differences.append(tuner.decode(alone[0, len(prompt) :].tolist()) != text)
        return sum(differences) / len(differences)

    def has_a_plan(self) -> float:
        """The refusal that needs no second rank."""
        self._tuner("split", SplitTuner, tensor_parallel=2).check_can_split()
        return 0.0

    def tensor_parallel(self) -> float:
        """On each of 2 ranks, after `step`: the update, beside that of one process."""
        return self._split_beside_whole("split", tensor_parallel=2)

    def context_parallel(self) -> float:
        """The same, with each sequence split."""
        return self._split_beside_whole("parts", context_parallel=2, max_length=40)

    def _split_beside_whole(self, name: str, **layout: int) -> float:
        self._tuner(name, SplitTuner, **layout).fit()
        folders = (self.folder / name / "export", self.folder / "whole" / "export", self.model)
        load = type(_load(self.model)).from_pretrained
        models = (load(folder, dtype=torch.float32) for folder in folders)
        split, whole, start = (parameters_to_vector(model.parameters()) for model in models)
        return _difference(split - start, whole - start)

    def _tuner(self, name: str, trainer_class: Any = Tuner, **changes: Any) -> Any:
        LOGGERS.pop("curves", None)  # drawing would take most of the time
        settings: dict[str, Any] = {
            **{"pretrained_model": self.model, "train_data": str(self.folder / "data.jsonl")},
            **{"output_dir": str(self.folder / name), "cache_dir": str(self.folder / "cache")},
            **{"optimizer": "sgd", "learning_rate": 0.1, "warmup": 0, "max_steps": 1},
            **{"global_batch_size": 3, "micro_batch_size": 3, "eval_fraction": 0},
        }
        return trainer_class(FinetuneConfig(**settings | changes))

    def _fit(self, name: str, **changes: Any) -> Any:
        if name not in self.runs:
            tuner = self._tuner(name, **changes)
            tuner.fit()
            self.runs[name] = tuner
        return self.runs[name]

    def _beside_own_loss(self, tuner: Any) -> float:
        model = _load(self.model).train()
        tokens = _padded([prompt + response for prompt, response in self.examples], 1)
        labels = _padded([[-100] * len(p) + response for p, response in self.examples], -100)
        mask = _padded([[1] * len(prompt + response) for prompt, response in self.examples], 0)
        if not _shifts_labels(model):
            labels = labels.roll(-1, 1)
        loss = model(input_ids=tokens, attention_mask=mask, labels=labels, use_cache=False).loss
        loss.backward()
        own_loss = torch.tensor(tuner.progress.metrics["train/loss"])
        return max(_difference(own_loss, loss), _difference(tuner.gradients, _gradients(model)))


def outcome_of(check: Callable[[], float]) -> float | str:
    """A difference, "refused: ..." or "crashed: ..."."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            return check()
    except (TrainerError, DataError) as error:
        return f"refused: {error}"
    except Exception as error:
        return f"crashed: {type(error).__name__}: {error}"


def _load(folder: Any) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def _has_router(model: Any) -> bool:
    return getattr(model.config.get_text_config(), "output_router_logits", False)


def _shifts_labels(model: Any) -> bool:
    """If so, the first label has no part in the loss."""
    changed = TEXT.clone()
    changed[0, 0] += 1
    with torch.no_grad():
        losses = [model(input_ids=TEXT, labels=y, use_cache=False).loss for y in (TEXT, changed)]
    return bool(losses[0] == losses[1])


def _padded(rows: list[list[int]], fill: int) -> torch.Tensor:
    return torch.tensor([row + [fill] * (max(map(len, rows)) - len(row)) for row in rows])


def _logits(model: Any) -> torch.Tensor:
    with torch.no_grad():
        return model.eval()(input_ids=TEXT, use_cache=False).logits.nan_to_num(neginf=0)


def _gradients(model: Any) -> torch.Tensor:
    parameters = model.parameters()
    return torch.cat([(p * 0 if p.grad is None else p.grad).detach().flatten() for p in parameters])


def _difference(found: torch.Tensor, expected: torch.Tensor) -> float:
    return ((found - expected).abs().max() / expected.abs().max()).nan_to_num(torch.inf).item()
