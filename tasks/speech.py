"""Fine-tune Whisper on clips and their transcripts, whole or with LoRA."""

import copy
import re
import unicodedata
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.nn import functional as F

from networks.whisper import transcribe
from trainer import TrainerError, notice, require_at_least, require_extra, setting
from trainer.config import SchedulerName
from utils.data.audio import Clips, list_clips, read_clip
from utils.data.cache import digest, file_digest
from utils.data.labelled_text import hold_out
from utils.data.leaks import shared_rows
from utils.data.mixture import IGNORED
from utils.data.options import DataError
from utils.data.ragged import pad
from utils.data.report import LeftOut
from utils.data.tables import Table
from utils.pretrained import load_generation_config, loading

from . import generation
from .data_cache import Entry
from .file_task import FileTask
from .hugging_face import HuggingFaceConfig, ModelFiles, PretrainedModel
from .lora import Lora, LoraFlags

if TYPE_CHECKING:
    from transformers import GenerationConfig, WhisperFeatureExtractor


@dataclass
class SpeechConfig(LoraFlags, HuggingFaceConfig):
    language: str | None = setting(None, describes_weights=True)
    """The clips' language, by its code or its English name. Unset: the model's own, or en."""
    audio_column: str | None = None
    """The column of paths, which count from the table's folder. Unset: file_name, or the like."""
    text_column: str | None = None
    """The column of transcripts. Unset: text, or the like."""
    skip_bad_clips: bool = False
    """Leave out the clips that are missing, empty, damaged or too long, and name them."""
    normalize_text: bool = True
    """Score transcripts without their letter case and punctuation."""
    max_new_tokens: int | None = None
    """The most tokens in a generated transcript. Unset: as many as the model takes."""

    pretrained_model: str | None = "openai/whisper-tiny"
    eval_fraction: float = 0.05
    sanity_eval_batches: int = field(default=1, kw_only=True)
    global_batch_size: int = 8
    micro_batch_size: int | None = 2
    learning_rate: float = None  # type: ignore[assignment]
    """Unset: 1e-3 with LoRA, and 5e-5 without."""
    scheduler: SchedulerName = "linear"
    warmup: float = 0.1
    max_grad_norm: float = 1.0
    log_every: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 1, "max_new_tokens")
        if self.learning_rate is None:
            self.learning_rate = 1e-3 if self.lora_rank else 5e-5


@dataclass
class ClipBatches:
    """The collator. It makes the features, so they exist only for the batches in hand."""

    extractor: Any
    tokenizer: Any
    prompt: list[int]

    def tokens_of(self, text: str) -> list[int]:
        """With the space that Whisper begins with. A control token in a transcript is text."""
        encoded = self.tokenizer(f" {text}", add_special_tokens=False, split_special_tokens=True)
        return [*encoded["input_ids"], self.tokenizer.eos_token_id]

    def __call__(self, clips: list[dict[str, Any]]) -> dict[str, Any]:
        sounds, rate = [clip["sound"] for clip in clips], self.extractor.sampling_rate
        texts = [self.tokens_of(clip["text"]) for clip in clips]
        given = [IGNORED] * (len(self.prompt) - 1)
        return {
            "input_features": self.extractor(sounds, sampling_rate=rate, return_tensors="pt")[
                "input_features"
            ],
            "decoder_input_ids": pad([np.array([*self.prompt, *text[:-1]]) for text in texts], 0),
            "targets": pad([np.array([*given, *text]) for text in texts], IGNORED),
            **{name: [clip[name] for clip in clips] for name in ("file_name", "text")},
        }


def normalized(text: str) -> str:
    """Without case and punctuation. An apostrophe joins, and any other sign parts words."""
    text = re.sub("['’]", "", unicodedata.normalize("NFKC", text).lower())
    return " ".join("".join(" " if unicodedata.category(c)[0] == "P" else c for c in text).split())


@dataclass(kw_only=True)
class WhisperModel(PretrainedModel):
    extractor: "WhisperFeatureExtractor"
    generation_config: "GenerationConfig"

    def new(self, with_weights: bool) -> Any:
        model: Any = super().new(with_weights)
        model.get_encoder().embed_positions.requires_grad_(False)  # sines, which loading unfreezes
        model.generation_config = copy.deepcopy(self.generation_config)
        return model

    def save_config(self, folder: Path) -> None:
        super().save_config(folder)
        self.extractor.save_pretrained(folder)
        generation.save(self.generation_config, folder)


class Speech(FileTask):
    config_class = SpeechConfig
    auto_class_name = "AutoModelForSpeechSeq2Seq"

    @property
    def lora(self) -> Lora:
        return Lora(self.config, peft_task_type=None)

    @cached_property
    def model_files(self) -> ModelFiles:
        return ModelFiles.of(self.lora.base_model_name, self.config, self.saved_task_folder)

    @property
    def pretrained(self) -> WhisperModel:
        return WhisperModel(
            config=self.config,
            files=self.model_files,
            auto_class_name=self.auto_class_name,
            tokenizer=self.tokenizer,
            is_frozen=self.lora.is_on,
            extractor=self.extractor,
            generation_config=self.generation_config,
        )

    @cached_property
    def tokenizer(self) -> Any:
        require_extra("speech")
        if (kind := self.model_files.config.model_type) != "whisper":
            raise TrainerError(f"--task speech trains Whisper models, and this is a {kind} model.")
        return self.model_files.load_tokenizer(self.model_files.name)

    @cached_property
    def extractor(self) -> Any:
        from transformers import WhisperFeatureExtractor

        name = self.model_files.config_source
        with loading(name):
            return WhisperFeatureExtractor.from_pretrained(name)

    @cached_property
    def generation_config(self) -> Any:
        """With the language, which an export then need not guess."""
        from transformers import GenerationConfig
        from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

        settings = load_generation_config(self.model_files.config_source)
        settings = settings or GenerationConfig.from_model_config(self.model_files.config)
        settings.eos_token_id, settings._from_model_config = self.tokenizer.eos_token_id, False
        given = self.config.language or getattr(settings, "language", None) or "en"
        given, known = given.lower().strip("<|>"), getattr(settings, "lang_to_id", None) or {}
        code = TO_LANGUAGE_CODE.get(given, given)
        if not getattr(settings, "is_multilingual", bool(known)):
            known = {}
        if f"<|{code}|>" not in (known or ["<|en|>"]):
            names = ", ".join(sorted(k for k in LANGUAGES if f"<|{k}|>" in known)) or "en"
            raise TrainerError(f"The model has no --language {given}. It has: {names}.")
        if known:
            settings.language, settings.task, settings.forced_decoder_ids = code, "transcribe", None
        return settings

    def build_collator(self) -> ClipBatches:
        settings = self.generation_config
        prompt = [self.model_files.config.decoder_start_token_id]
        if language := getattr(settings, "language", None):
            prompt += [settings.lang_to_id[f"<|{language}|>"], settings.task_to_id["transcribe"]]
        if (no_timestamps := getattr(settings, "no_timestamps_token_id", None)) is not None:
            prompt.append(no_timestamps)
        return ClipBatches(self.extractor, self.tokenizer, prompt)

    # Data

    def refresh_sources(self, split: str) -> list[str]:
        """Clips are never downloaded, and `list_clips` reports on their files."""
        return []

    def prepare(self, split: str) -> Entry:
        config, collator = self.config, self.build_collator()
        columns = (config.audio_column, config.text_column)
        if self.source(split) == str(self.held_out_path):
            columns = (None, None)
        table = list_clips(self.source(split), split, config, *columns)
        fraction, seconds = self.data_cache.fraction_to_hold_out(split), self.extractor.chunk_length
        room = self.model_files.config.max_target_positions - len(collator.prompt)
        language = getattr(self.generation_config, "language", None) or "en"

        def build(folder: Path) -> dict[str, Any]:
            total = self.check_clips(table, collator, room if split != "predict" else np.inf)
            rows = table.frame.reset_index(drop=True)
            rows["digest"] = [
                file_digest(Path(path)) + ("" if (start, end) == (0, np.inf) else f" {start} {end}")
                for path, start, end in rows[["path", "start", "end"]].to_numpy()
            ]
            rows["is_held"] = hold_out(pd.Series("", rows.index), fraction)
            rows.to_parquet(folder / "rows.parquet")
            held = rows[rows["is_held"]][["path", "text", "start", "end"]]
            held.to_json(folder / self.held_out_name, orient="records", lines=True)
            report = [f"{len(rows)} clips, of {total / 60:.1f} minutes, in {language}"]
            return {"report": report + [f"{len(held)} held out"] * bool(fraction) + table.notes}

        files = (Path(path).stat() if Path(path).exists() else None for path in table.frame["path"])
        stamps = [status and (status.st_size, status.st_mtime_ns) for status in files]
        settings = [split, fraction, seconds, room, config.skip_bad_clips, language]
        key = [
            table.frame.to_numpy().tolist(),
            stamps,
            table.notes,
            settings,
            self.model_files.name,
        ]
        return self.data_cache.entry("clips", key, build)

    def check_clips(self, table: Table, collator: ClipBatches, room: float) -> float:
        """Read each once, so that none fails in mid-run. Returns the seconds of the good ones."""
        faults, total = {}, 0.0
        for place, (name, path, text, start, end) in zip(
            table.frame.index, table.frame.to_numpy(), strict=True
        ):
            try:
                sound, rate = read_clip(path, self.extractor.chunk_length, start, end)
                if len(collator.tokens_of(text)) > room:
                    raise DataError(f"has a transcript of more than the model's {room} tokens")
                total += len(sound) / rate
            except DataError as error:
                faults[place] = f"{name or 'a clip without a name'} (line {place[1]}) {error}"
        listed = list(faults.values())
        if listed and not self.config.skip_bad_clips:
            raise DataError(
                f"{len(listed)} clips of {table.source} cannot be used. Mend or split them, or add "
                "--skip_bad_clips.\n  " + "\n  ".join(listed[:20] + ["..."] * (len(listed) > 20))
            )
        table.notes += [LeftOut(f"left out: {fault}") for fault in listed]
        table.drop(table.frame.index.isin(list(faults)), "with those clips")
        return total

    def overlap(self) -> list[str]:
        paths = (self.prepare(split)[0] / "rows.parquet" for split in ("train", "eval"))
        training, evaluation = (pd.read_parquet(path, columns=["digest"]) for path in paths)
        return shared_rows(training, evaluation, "evaluation clips")

    def build_dataset(self, split: str) -> Clips | None:
        if self.data_cache.skips(split):
            return None
        folder = self.prepared_path(split)
        rows = pd.read_parquet(folder / "rows.parquet")
        rows = rows.iloc[self.select_split_rows(split, rows["is_held"].to_numpy(), folder)]
        if rows.empty:
            notice("there are too few clips to hold any out, so none is evaluated.")
            return None
        fingerprint = digest(
            rows[["digest", "text"]].to_numpy().tolist(), self.build_collator().prompt
        )
        return Clips(rows, self.extractor.sampling_rate, self.extractor.chunk_length, fingerprint)

    # Model

    def build_model(self) -> nn.Module:
        with_weights = self.config.mode == "train" or self.lora.is_on
        model = self.pretrained.build(
            self.run_files, self.world.size, self.needs_initial_weights, with_weights
        )
        return self.lora.adapt(model, self.world.is_main)

    def base_parameters(self, model: nn.Module) -> list[str]:
        return self.lora.base_parameters(model)

    def loss_weight(self, batch: dict[str, Any]) -> torch.Tensor:
        return (batch["targets"] != IGNORED).sum()

    def training_step(self, model: Any, batch: dict[str, Any]) -> torch.Tensor:
        losses = self.token_losses(model, batch, input_features=batch["input_features"])
        return losses.sum() / self.loss_weight(batch)

    def token_losses(self, model: Any, batch: dict[str, Any], **sound: Any) -> torch.Tensor:
        logits = model(
            **sound, decoder_input_ids=batch["decoder_input_ids"], use_cache=False
        ).logits
        targets = batch["targets"]
        losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
        return losses.view(targets.shape)

    def eval_step(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        encoded = model.get_encoder()(batch["input_features"])
        return {
            "total": self.token_losses(model, batch, encoder_outputs=encoded).double().sum(1),
            "tokens": (batch["targets"] != IGNORED).sum(1),
            "actual": batch["text"],
            **self.transcripts(model, encoded),
        }

    def predict_step(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        found = self.transcripts(model, model.get_encoder()(batch["input_features"]))
        return {"file_name": batch["file_name"], "actual": batch["text"], **found}

    def transcripts(self, model: Any, encoded: Any) -> dict[str, list[Any]]:
        prompt, settings = self.collator.prompt, self.generation_config
        room = self.model_files.config.max_target_positions - len(prompt)
        limit = min(room, self.config.max_new_tokens or room)
        rows = transcribe(
            model, encoded, prompt, settings, limit, lambda x: any(self.world.max([x]))
        )
        plain = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return {
            "prediction": [self.tokenizer.decode(row, **plain).strip() for row in rows],
            "unfinished": [row[-1] != settings.eos_token_id for row in rows],
        }

    def compute_metrics(self, outputs: dict[str, Any]) -> dict[str, float]:
        return {
            "loss": (outputs["total"].sum() / outputs["tokens"].sum()).item(),
            **self.error_rates(outputs["actual"], outputs["prediction"]),
            "unfinished_share": float(np.mean(outputs["unfinished"])),
        }

    def error_rates(self, actual: list[str], predicted: list[str]) -> dict[str, float]:
        import jiwer

        actual, predicted = (
            [
                normalized(text) if self.config.normalize_text else " ".join(text.split())
                for text in texts
            ]
            for texts in (actual, predicted)
        )
        return {"wer": jiwer.wer(actual, predicted), "cer": jiwer.cer(actual, predicted)}

    def report_predictions(self, path: Path) -> dict[str, float]:
        table = pd.read_csv(path, usecols=["actual", "prediction"], dtype=str, na_filter=False)
        pairs = table[table["actual"] != ""]
        return (
            self.error_rates(*pairs[["actual", "prediction"]].T.values.tolist())
            if len(pairs)
            else {}
        )

    # What is stored

    def export_probe(self, model: Any, device: torch.device) -> torch.Tensor:
        tone = np.sin(np.arange(self.extractor.sampling_rate, dtype=np.float32) / 5)
        batch = self.build_collator()([{"sound": tone, "text": "One.", "file_name": ""}])
        inputs = {name: batch[name].to(device) for name in ("input_features", "decoder_input_ids")}
        return model(**inputs, use_cache=False).logits

    def load_export(self, folder: Path) -> nn.Module | None:
        return self.lora.load_export(self.pretrained, folder)

    def export(self, weights: Path, folder: Path) -> None:
        self.lora.export(self.pretrained, weights, folder)
        self.extractor.save_pretrained(folder)
        language = getattr(self.generation_config, "language", None)
        if language and self.config.lora_rank and not self.config.merge_lora:
            notice(
                "an adapter cannot hold its language. Give a pipeline generate_kwargs="
                f"{{'language': '{language}'}}, or add --merge_lora for a whole model that does."
            )
