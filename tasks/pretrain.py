"""Pre-train a language model on one source of text or a weighted mixture."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from networks.causal_lm import Batch
from networks.decoder import Decoder
from trainer import (
    Ratio,
    TrainerError,
    already_collated,
    check_layout,
    require_at_least,
    setting,
)
from trainer.config import SchedulerName
from trainer.config.limits import require_at_most
from utils.data.cache import digest, file_digest
from utils.data.corpus import Tokens, characters_in, shared_lines, tokenize
from utils.data.labelled_text import find_text_column
from utils.data.mixture import TiledWindows, TokenWindows, WindowMixture
from utils.data.options import DataError
from utils.data.report import LeftOut
from utils.data.sources import resolve
from utils.data.tables import Table, read_table
from utils.data.tokenizers import Bytes, Characters, Pretrained, Tokenizer

from .causal_model import CausalModel
from .data_cache import Entry
from .language_model import LanguageModel, LanguageModelConfig
from .mixing import MixtureSampler, SourceFlags, check_weights


@dataclass
class PretrainConfig(SourceFlags, LanguageModelConfig):
    source_weight_schedule: dict[int, list[float]] = field(default_factory=dict)
    """Other weights from a step on, such as '{1000: [1, 3]}'."""
    batch_size_schedule: dict[int, int] = field(default_factory=dict)
    """Another global batch size from a step on, such as '{500: 24, 1000: 48}'."""
    text_column: str | None = None
    """The field of a record that holds its text or its tokens. Unset: text, or input_ids."""
    tokenizer: str | None = setting(None, describes_weights=True)
    """characters, bytes, or a Hugging Face name. Unset: `pretrained_model`'s, or characters."""
    from_scratch: bool = setting(False, describes_weights=True)
    """Take only the architecture of `pretrained_model`, not its weights."""
    context: int = setting(64, describes_weights=True)
    """Tokens in a window."""
    max_held_out_tokens: int = 2**20
    """The most to hold out from the end of each source."""
    width: int = setting(128, describes_weights=True)
    """The decoder's width."""
    layers: int = setting(4, describes_weights=True)
    """The decoder's depth."""
    heads: int = setting(4, describes_weights=True)
    """The decoder's attention heads."""
    dropout: float = 0.0
    """The decoder's dropout."""

    eval_fraction: float = 0.1
    global_batch_size: int = 12
    micro_batch_size: int | None = 6
    learning_rate: float = None  # type: ignore[assignment]
    """Unset: 2e-3 for the decoder, 6e-4 `from_scratch`, and 5e-5 from pretrained weights."""
    weight_decay: float = 0.1
    scheduler: SchedulerName = "linear"
    warmup: float = 0.05
    eval_every: int | None = 500
    save_every: int | None = 500

    def __post_init__(self) -> None:
        super().__post_init__()
        self.train_by_default(max_steps=2000)
        require_at_least(self, 1, "context width layers heads max_held_out_tokens")
        require_at_most(self, 10**4, "layers")
        require_at_most(self, 10**6, "width")
        if self.learning_rate is None:
            pretrained_rate = 6e-4 if self.from_scratch else 5e-5
            self.learning_rate = pretrained_rate if self.pretrained_model else 2e-3
        for weights in self.source_weight_schedule.values():
            check_weights(weights, self.sources)
        decoders_own = ("width", "layers", "heads", "dropout")
        problems = {
            "--width, --layers, --heads and --dropout are the decoder's. For a --pretrained_model, "
            "use --model_config.": self.pretrained_model
            and any(getattr(self, name) != getattr(PretrainConfig, name) for name in decoders_own),
            "--from_scratch needs a --pretrained_model.": self.from_scratch
            and not self.pretrained_model,
            "--width must be an even multiple of --heads.": self.width % (2 * self.heads),
            "Windows are drawn at random and are of one length: drop --sampler and "
            "--global_batch_tokens.": self.sampler != "random" or self.global_batch_tokens,
            "The steps and sizes in a schedule start at 1.": min(
                [
                    1,
                    *self.source_weight_schedule,
                    *self.batch_size_schedule,
                    *self.batch_size_schedule.values(),
                ]
            )
            < 1,
        }
        if problem := next((message for message, found in problems.items() if found), None):
            raise TrainerError(problem)


class Pretrain(LanguageModel):
    config_class = PretrainConfig
    held_out_name = "held_out"
    characters = ""
    names: Sequence[str] = ()
    """Of the sources, for their losses."""

    @cached_property
    def tokenizer(self) -> Tokenizer:
        config = self.config
        name = config.tokenizer or config.pretrained_model or "characters"
        if name == "bytes":
            return Bytes()
        if name != "characters":
            return Pretrained(self.model_files.load_tokenizer(name))
        if not self.characters:
            found = [
                characters_in(each, config, config.text_column) for each in self.sources("train")
            ]
            self.characters = "".join(sorted(set("".join(found)))) or "\n"
        return Characters(self.characters)

    # Data

    def sources(self, split: str) -> list[str]:
        mixed = self.config.sources if split == "train" else []
        return [self.data_cache.local_copy(each) for each in mixed] or [self.source(split)]

    def prepare_data(self) -> None:
        # What a run has held out is tokens already.
        if self.config.mode != "eval" or self.config.eval_data:
            super().prepare_data()

    def prepare(self, split: str) -> Entry:
        if split == "predict":
            return Path(), {"report": self.prompt_table().notes}
        report = []
        for source in self.sources(split):
            counts = tokenize(source, self.config, self.config.text_column, self.tokenizer)[1]
            report.append(
                f"{source}: {counts['tokens']:,} tokens, of {len(self.tokenizer):,} kinds"
            )
            report += counts["notes"]
            if counts["unknown"]:
                unknown = f"left out {counts['unknown']:,} characters that training never saw"
                report.append(LeftOut(unknown))
        return Path(), {"report": report}

    def overlap(self) -> list[str]:
        config = self.config
        return shared_lines(self.sources("train"), self.source("eval"), config, config.text_column)

    def build_dataset(self, split: str) -> Any:
        config = self.config
        if split == "predict":
            return self.read_prompts()
        if self.data_cache.skips(split):
            return None
        if split == "eval" and not config.eval_data:
            return TiledWindows(self.held_out(), config.context)
        parts = [
            tokenize(s, config, config.text_column, self.tokenizer)[0] for s in self.sources(split)
        ]
        if split == "eval":
            return TiledWindows(parts, config.context)

        # A link's query may hold a secret, and these names are logged and stored.
        files = [Path(re.sub(r"(?<=://)(.*?)[?#].*", r"\1", s)).name for s in self.sources(split)]
        stems = [name.partition(".")[0] for name in files]
        self.names = [f"{s}-{n}" if stems.count(s) > 1 else s for n, s in enumerate(stems, 1)]
        if fraction := self.data_cache.fraction_to_hold_out(split):
            sizes = [min(config.max_held_out_tokens, math.ceil(len(p) * fraction)) for p in parts]
            parts, self.tails = map(list, zip(*map(Tokens.split, parts, sizes), strict=True))
        for name, part in zip(self.names, parts, strict=True):
            if len(part) <= config.context:
                raise DataError(f"{name} has {len(part)} tokens to train on. Lower --context.")
        contents = [[file_digest(path) for path in resolve(s, config)] for s in self.sources(split)]
        order = (config.source_weights, config.source_weight_schedule, config.batch_size_schedule)
        fingerprint = digest(
            contents, self.tokenizer.fingerprint, config.text_column, config.context, order
        )
        return TokenWindows(parts, config.context, fingerprint)

    def held_out(self) -> list[Tokens]:
        if self.config.mode == "train":
            self.run_files.keep(self.held_out_name, self.write_held_out)
            return self.tails
        files = sorted(Path(self.source("eval")).iterdir())
        return [Tokens(file, "uint32", 0, file.stat().st_size // 4) for file in files]

    def write_held_out(self, folder: Path) -> None:
        folder.mkdir()
        for number, tail in enumerate(self.tails):
            tail.map().astype("uint32").tofile(folder / f"{number:04d}.bin")

    def prompt_table(self) -> Table:
        return read_table(self.source("predict"), self.config, [self.config.text_column or "text"])

    def read_prompts(self) -> list[dict[str, Any]]:
        table = self.prompt_table()
        prompts = table.text(find_text_column(table, self.config.text_column)).tolist()
        samples = []
        for row, (prompt, tokens) in enumerate(
            zip(prompts, self.tokenizer.encode(prompts), strict=True), 1
        ):
            known = (
                [int(token) for token in tokens if token >= 0] or self.tokenizer.separator or [0]
            )
            samples.append({"row": row, "prompt": prompt, "tokens": known})
        if self.config.pretrained_model:
            longest = max(len(sample["tokens"]) for sample in samples)
            self.check_fits(longest + self.config.max_new_tokens, "--max_new_tokens")
        return samples

    def build_sampler(self, dataset: TokenWindows) -> MixtureSampler:
        config = self.config
        weights = config.source_weights or [len(source) for source in dataset.sources]
        sizes = {1: config.global_batch_size, **config.batch_size_schedule}
        mixture = WindowMixture(
            dataset, sizes, {1: weights, **config.source_weight_schedule}, config.seed
        )
        return MixtureSampler(mixture, sizes[1], stops=config.when_source_ends == "stop")

    def build_training_collator(self) -> Any:
        return already_collated

    # Model

    @property
    def has_other_tokenizer(self) -> bool:
        """Whether the tokenizer is not that of --pretrained_model."""
        return self.config.tokenizer not in (None, self.config.pretrained_model)

    @property
    def pretrained(self) -> CausalModel:
        tokenizer = self.tokenizer.as_pretrained()
        changes = {}
        if self.has_other_tokenizer:
            changes = {
                "vocab_size": len(self.tokenizer),
                "bos_token_id": tokenizer.bos_token_id,
                "eos_token_id": tokenizer.eos_token_id,
                "pad_token_id": tokenizer.pad_token_id,
            }
        return CausalModel(
            config=self.config,
            files=self.model_files,
            auto_class_name=self.auto_class_name,
            tokenizer=tokenizer,
            changes=changes,
            stop_tokens=self.stop_tokens(),
        )

    def build_model(self) -> nn.Module:
        config, vocabulary = self.config, len(self.tokenizer)
        if not config.pretrained_model:
            check_layout(config, self.world.size, config.layers, [config.heads])
            if config.mode == "train" and isinstance(self.tokenizer, Pretrained):
                self.run_files.keep("tokenizer", self.tokenizer.as_pretrained().save_pretrained)
            return Decoder(
                vocabulary,
                config.context,
                config.width,
                config.layers,
                config.heads,
                config.dropout,
            )
        self.check_fits(config.context, "--context")
        if self.has_other_tokenizer and not config.from_scratch:
            raise TrainerError("Pretrained weights need their own --tokenizer. Add --from_scratch.")
        with_weights = config.mode == "train" and not config.from_scratch
        return self.build_pretrained(self.pretrained, with_weights)

    def combine_losses(self, losses: torch.Tensor, batch: Batch) -> dict[str, Any]:
        windows = len(batch["source"])
        scalars: dict[str, Any] = {"loss": losses.sum() / (len(losses) // windows) / windows}
        if len(self.names) < 2:
            return scalars
        for number, name in enumerate(self.names):
            by_window = losses.detach().view(windows, -1).mean(1)
            is_own = batch["source"] == number
            scalars[f"loss/{name}"] = Ratio((by_window * is_own).sum(), is_own.sum())
        return scalars

    def eval_step(self, model: Any, batch: Batch) -> dict[str, torch.Tensor]:
        return {**super().eval_step(model, batch), "source": batch["source"]}

    def compute_metrics(self, outputs: dict[str, torch.Tensor]) -> dict[str, float]:
        metrics = super().compute_metrics(outputs)
        if len(self.names) < 2 or self.config.eval_data:
            return metrics
        for number, name in enumerate(self.names):
            is_own = outputs["source"] == number
            if is_own.any():
                own = {key: value[is_own] for key, value in outputs.items()}
                metrics[f"loss/{name}"] = super().compute_metrics(own)["loss"]
        return metrics

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens)

    @property
    def text_tokenizer(self) -> Tokenizer:
        return self.tokenizer

    def longest_input(self) -> int:
        return self.config.context

    def stop_tokens(self) -> list[int]:
        return self.tokenizer.separator if isinstance(self.tokenizer, Pretrained) else []

    def stop_string_tokenizer(self) -> Any:
        return self.tokenizer.tokenizer if isinstance(self.tokenizer, Pretrained) else None

    def task_state(self) -> dict[str, Any]:
        return {"characters": self.characters, "sources": list(self.names)}

    def load_task_state(self, state: dict[str, Any]) -> None:
        self.characters, self.names = state.get("characters", ""), state.get("sources", [])

    def export(self, weights: Path, folder: Path) -> None:
        if self.config.pretrained_model:
            self.pretrained.export(weights, folder)

    def load_export(self, folder: Path) -> nn.Module | None:
        return self.pretrained.load_export(folder)
