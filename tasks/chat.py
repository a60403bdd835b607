"""What the tasks that tune a model on conversations share: template, LoRA, prompts and export."""

import datetime
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from trainer import TrainerError, notice, require_at_least, require_extra, setting
from trainer.config import SchedulerName, chosen_names
from utils.data.chat_template import ChatTemplate
from utils.data.conversations import read_conversations
from utils.data.examples import Group, write_examples
from utils.data.messages import PICTURE, Conversation
from utils.data.options import DataError
from utils.data.rendering import asks_for_the_date
from utils.data.sources import content_key
from utils.data.tables import Table, read_table
from utils.data.tokenizers import Pretrained, Tokenizer, fingerprint_of

from . import migrate
from .causal_model import CausalModel
from .data_cache import Entry
from .language_model import LanguageModel, LanguageModelConfig
from .lora import QUANTIZATION_FILE, Lora, LoraFlags


@dataclass
class ChatConfig(LoraFlags, LanguageModelConfig):
    prompt_column: str | None = None
    """Unset: messages, a usual name such as prompt, question or instruction, or else input_ids."""
    chat_template: str | None = setting(None, describes_weights=True)
    """A Jinja file to use in place of the tokenizer's template, or none for plain text."""
    added_tokens: list[str] = setting(default_factory=list, describes_weights=True)
    """New tokens. The embeddings grow to fit them, and are then trained under LoRA too."""
    max_length: int = 1024
    """Tokens to keep of each example."""
    padding_free: bool = setting(False, changes_result=False, kw_only=True)
    """Run each micro-batch as one row without padding. The gradient stays the same."""
    quantize: Literal["nf4"] | None = setting(None, describes_weights=True, kw_only=True)
    """QLoRA: hold the frozen base's linear layers in 4 bits. It needs a `lora_rank`."""

    eval_fraction: float = 0.05
    micro_batch_size: int | None = 2
    scheduler: SchedulerName = "cosine"
    warmup: float = 0.05
    log_every: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 2, "max_length")
        if self.pretrained_model and Path(self.pretrained_model, QUANTIZATION_FILE).is_file():
            self.quantize = "nf4"  # The adapter in that folder was trained against such a base.
        if self.quantize and not self.lora_rank:
            raise TrainerError("Weights in 4 bits cannot be trained. Add a --lora_rank.")
        if self.quantize and self.fp8:
            raise TrainerError("--fp8 and --quantize both replace the linear layers. Drop one.")


def _read_template(path: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise TrainerError(
            f"--chat_template takes the path of a Jinja file in UTF-8, or none: {error!s:.200}"
        ) from None


def advise_on_padding(config: ChatConfig, device: torch.device) -> None:
    """Padding costs a GPU much of its speed. A user who has chosen either way is told nothing."""
    if device.type != "cuda" or config.mode != "train":
        return
    if config.padding_free or getattr(config, "packing", False):
        return
    if "padding_free" not in chosen_names(config):
        notice("this run spends some of the GPU's time on padding. Try --padding_free.", once=True)


class ChatTask(LanguageModel):
    date: str | None = None
    """Today, for a template that writes it: the day on which the run began."""

    @property
    def lora(self) -> Lora:
        return Lora(self.config, peft_task_type="CAUSAL_LM")

    @property
    def pretrained(self) -> CausalModel:
        return CausalModel(
            config=self.config,
            files=self.model_files,
            auto_class_name=self.auto_class_name,
            tokenizer=self.tokenizer,
            is_frozen=self.lora.is_on,
            is_quantized=bool(self.config.quantize),
            stop_tokens=self.stop_tokens(),
        )

    @property
    def base_model_name(self) -> str:
        return self.lora.base_model_name

    @cached_property
    def tokenizer(self) -> Any:
        config = self.config
        if not config.pretrained_model:
            raise TrainerError("Fine-tuning needs a --pretrained_model.")
        has_own = any(Path(config.pretrained_model).glob("tokenizer*"))  # an adapter may have none
        tokenizer = self.model_files.load_tokenizer(
            config.pretrained_model if has_own else self.base_model_name, config.added_tokens
        )
        if tokenizer.eos_token is None:
            raise DataError(
                f"{config.pretrained_model} has no end-of-text token to end a response."
            )
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # masks go by position
        if config.chat_template == "none":
            tokenizer.chat_template = None
        elif config.chat_template and not self.model_files.kept("tokenizer"):
            tokenizer.chat_template = _read_template(config.chat_template)
        return self.adapt_tokenizer(tokenizer)

    def adapt_tokenizer(self, tokenizer: Any) -> Any:
        return tokenizer

    def new_template(self) -> ChatTemplate:
        if self.date is None and asks_for_the_date(self.tokenizer):
            self.date = self.first_day().isoformat()
        return ChatTemplate(self.tokenizer, self.date)

    def first_day(self) -> datetime.date:
        """The date for a run whose state has none."""
        return migrate.chat_date(self.config.output_dir) or datetime.date.today()

    def task_state(self) -> dict[str, Any]:
        return {"date": self.date} if self.date else {}

    def load_task_state(self, state: dict[str, Any]) -> None:
        self.date = state.get("date")

    # Data

    def prepare_data(self) -> None:
        if self.lora.is_on:  # asked for now, and not after the model has been downloaded
            require_extra("hf", "peft")
        if self.config.quantize:
            require_extra("quantize", "bitsandbytes")
        super().prepare_data()

    def read(self, split: str, source: str | None = None) -> Table:
        """`source` picks one of several."""
        usual = ["prompt", "question", "instruction", "messages", "chosen", "input_ids"]
        names = [self.config.prompt_column, *usual]
        return read_table(source or self.source(split), self.config, names)

    def read_chats(
        self, table: Table, needs_response: bool
    ) -> Iterable[tuple[int, str, Conversation]]:
        """Each with its row and its place."""
        columns = (self.config.prompt_column, getattr(self.config, "response_column", None))
        return read_conversations(table, *columns, needs_response)

    def read_groups(self, table: Table) -> Sequence[Group]:
        """The conversations to train on. Those in a group are kept or left out together."""
        raise NotImplementedError

    def reading_settings(self) -> list[Any]:
        """The settings that `read_groups` depends on."""
        raise NotImplementedError

    def prepare(self, split: str) -> Entry:
        if split == "predict":
            table, template = self.read(split), self.new_template()
            for _, place, chat, _ in self.prompts_in(table):
                template.note_dropped(chat, place)
            return Path(), {"report": [*table.notes, *template.notes()]}
        sources = self.sources(split)
        if len(sources) == 1:
            return self.prepare_source(split, sources[0])
        report = []
        for source in sources:
            report += [f"{source}:", *self.prepare_source(split, source)[1]["report"]]
        return Path(), {"report": report}

    def prepare_source(self, split: str, source: str) -> Entry:
        config, fraction = self.config, self.data_cache.fraction_to_hold_out(split)
        self.new_template()  # This fixes the date, which is a part of the key.

        def build(folder: Path) -> dict[str, Any]:
            table = self.read(split, source)
            report = self.write_samples(table, fraction, folder / self.held_out_name)
            if self.date:
                report.append(f"the chat template's date is {self.date}, for the whole run")
            return {"report": report}

        data = [self.content_key(source), self.reading_settings(), fraction]
        tokens = [fingerprint_of(self.tokenizer), config.max_length, self.date]
        return self.data_cache.entry("chats", [data, tokens], build)

    def content_key(self, source: str) -> object:
        return content_key(source, self.config)

    def write_samples(self, table: Table, fraction: float, held_out: Path) -> list[str]:
        """Into the cache entry that `held_out` is in. Returns a report."""
        groups, template = self.read_groups(table), self.new_template()
        return write_examples(table, groups, template, self.config.max_length, fraction, held_out)

    def build_dataset(self, split: str) -> Any:
        self.agree_on_date()
        if split == "predict":
            return self.read_prompts()
        if self.data_cache.skips(split):
            return None
        folder = self.prepared_path(split)
        chosen = self.select_split_rows(split, np.load(folder / "is_held.npy"), folder)
        if self.data_cache.is_held_out(split) and not len(chosen):
            notice("there are too few examples to hold any out, so none is evaluated.")
            return None
        return self.open_examples(folder, chosen)

    def agree_on_date(self) -> None:
        """The ranks may straddle midnight."""
        self.date = self.world.on_main(lambda: self.date)

    def open_examples(self, folder: Path, chosen: np.ndarray) -> Any:
        """The dataset of these groups of the prepared data."""
        raise NotImplementedError

    # Prompts

    def prompts_in(self, table: Table) -> list[tuple[int, str, Conversation, str]]:
        """Each with its row, its place, and the response that the file has for it, if any."""
        prompts = []
        for row, place, chat in self.read_chats(table, needs_response=False):
            is_answered = len(chat) > 1 and chat[-1]["role"] == "assistant"
            prompts.append((row, place, chat, chat.pop()["content"] if is_answered else ""))
        return prompts

    def encode_prompt(
        self, template: ChatTemplate, chat: Conversation, place: str
    ) -> dict[str, Any]:
        """The fields of a sample that the model is given."""
        return {"tokens": template.encode_prompt(chat, place)}

    def read_prompts(self) -> list[dict[str, Any]]:
        template = self.new_template()
        samples: list[dict[str, Any]] = [
            {
                "row": row + 1,
                "prompt": chat[-1]["content"].replace(PICTURE, "<image>"),
                "actual": actual,
                **self.encode_prompt(template, chat, place),
            }
            for row, place, chat, actual in self.prompts_in(self.read("predict"))
        ]
        longest = max(len(sample["tokens"]) for sample in samples)
        self.check_fits(longest + self.config.max_new_tokens, "--max_new_tokens")
        return samples

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def stop_tokens(self) -> list[int]:
        """The end of the text, and the tokens with which the chat template closes a response."""
        return sorted({self.tokenizer.eos_token_id, *self.new_template().closing_tokens()})

    @cached_property
    def text_tokenizer(self) -> Tokenizer:
        return Pretrained(self.tokenizer)

    def longest_input(self) -> int:
        positions = getattr(
            self.model_files.config.get_text_config(), "max_position_embeddings", None
        )
        return min(
            self.config.max_length, positions if positions and positions > 0 else sys.maxsize
        )

    def stop_string_tokenizer(self) -> Any:
        return self.tokenizer

    # Model

    def build_model(self) -> nn.Module:
        advise_on_padding(self.config, self.device)
        return self.build_pretrained(self.pretrained, self.needs_pretrained_weights())

    def needs_pretrained_weights(self) -> bool:
        """Inference needs none where the checkpoint holds the whole model."""
        return self.config.mode == "train" or self.lora.is_on

    def adapt(self, model: Any) -> Any:
        return self.lora.adapt(model, self.world.is_main)

    def base_parameters(self, model: nn.Module) -> list[str]:
        return self.lora.base_parameters(model)

    def export(self, weights: Path, folder: Path) -> None:
        self.lora.export(self.pretrained, weights, folder)

    def load_export(self, folder: Path) -> nn.Module | None:
        return self.lora.load_export(self.pretrained, folder)
