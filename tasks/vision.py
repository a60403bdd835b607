"""The part of fine-tuning that deals with pictures: the records, the processor and the tower."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from trainer import TrainerError, setting
from trainer.model.blocks import find_blocks
from utils.data.cache import file_digest
from utils.data.messages import Conversation
from utils.data.options import DataError
from utils.data.pictures import content_of, make_portable, with_pictures
from utils.data.sources import content_key, resolve
from utils.data.tables import Table
from utils.pretrained import loading

from .data_cache import DataCache
from .hugging_face import ModelFiles

Chats = Iterable[tuple[int, str, Conversation]]


@dataclass
class VisionFlags:
    image_column: str | None = setting(None, kw_only=True)
    """For a vision-language model. Unset: images or image. none: leave that column out."""
    processor_options: dict[str, Any] = setting(
        default_factory=dict, describes_weights=True, kw_only=True
    )
    """Changes to its image processor, such as '{do_image_splitting: false}'."""
    train_vision_tower: bool = setting(False, describes_weights=True, kw_only=True)
    """Train its vision tower too, or under LoRA give that adapters."""


@dataclass
class Vision:
    config: Any
    """A `ChatConfig` with `VisionFlags`."""
    files: ModelFiles
    _pictures: dict[str, list[tuple[str, str]]] = field(default_factory=dict)

    @property
    def model_has_tower(self) -> bool:
        return hasattr(self.files.config, "vision_config")

    @property
    def model_needs_tower(self) -> bool:
        """Whether transformers has no class for its language model alone."""
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

        return self.model_has_tower and type(self.files.config) not in MODEL_FOR_CAUSAL_LM_MAPPING

    def check_settings(self, is_on: bool) -> None:
        config = self.config
        given = [name for name in vars(VisionFlags()) if getattr(config, name)]
        if not is_on and given and (given, config.image_column) != (["image_column"], "none"):
            raise TrainerError(
                f"--{given[0]} needs a vision-language model, and data with pictures."
            )
        unsupported = {
            "packing": config.packing,
            "padding_free": config.padding_free,
            "context_parallel": config.context_parallel > 1,
            "pipeline_parallel": config.pipeline_parallel > 1,
            "tensor_parallel": config.tensor_parallel > 1,
        }
        if is_on and (flag := next(filter(unsupported.get, unsupported), None)):
            raise TrainerError(f"--{flag} does not work with pictures. Leave it out.")

    # The processor

    @cached_property
    def processor(self) -> Any:
        from transformers import AutoProcessor

        given = self.config.pretrained_model
        has_own = any(Path(given).glob("*processor_config.json"))  # An adapter may have none.
        name = self.files.kept("processor") or (given if has_own else self.files.name)
        with loading(name):
            processor = AutoProcessor.from_pretrained(name, trust_remote_code=False)
        if not hasattr(processor, "image_processor") or not hasattr(processor, "image_token"):
            raise DataError(f"{name} has no processor that places pictures in a text.")
        settings = processor.image_processor.to_dict()
        declared = getattr(processor.image_processor.valid_kwargs, "__annotations__", {})
        known = sorted({*settings, *declared})
        if unknown := sorted(self.config.processor_options.keys() - set(known)):
            raise TrainerError(
                f"--processor_options has {unknown[0]}. There are: {', '.join(known)}."
            )
        settings |= self.config.processor_options
        processor.image_processor = type(processor.image_processor).from_dict(settings)
        processor.image_token_id = processor.tokenizer.convert_tokens_to_ids(processor.image_token)
        return processor

    def share_tokenizer(self, tokenizer: Any) -> None:
        """The task's has the added tokens, but the chat template is the processor's by default."""
        if not self.config.chat_template and self.processor.chat_template:
            tokenizer.chat_template = self.processor.chat_template
        if not tokenizer.chat_template:
            raise DataError("Pictures need a chat template that places them. Give --chat_template.")
        self.processor.tokenizer, self.processor.chat_template = tokenizer, tokenizer.chat_template

    # Records

    def column_in(self, table: Table) -> str | None:
        name = self.config.image_column
        if name == "none":
            return None
        return table.column(name, "--image_column") if name else table.find("images", "image")

    def pictures_of(self, source: str, read: Callable[[], Table]) -> list[tuple[str, str]]:
        """The files that a source names, each with its place. One stands for all embedded ones."""

        def build(folder: Path) -> dict[str, Any]:
            table = read()
            found = make_portable(table, self.column_in(table))
            places = {
                "" if each.startswith("data:") else each: place for each, place in found[::-1]
            }
            return {"report": [], "pictures": list(places.items())[::-1]}

        if source not in self._pictures:
            folders = [path.resolve().parent for path in resolve(source, self.config)]
            key = [content_key(source, self.config), folders, self.config.image_column]
            self._pictures[source] = DataCache(self.config).entry("pictures", key, build)[1][
                "pictures"
            ]
        return self._pictures[source]

    def content_key(self, source: str, read: Callable[[], Table]) -> object:
        """What the prepared examples depend on, besides the table."""
        files = {}
        for name, place in self.pictures_of(source, read):
            if name and not Path(name).is_file():
                content_of(name, place)  # This raises the error that says why.
            files[name] = name and file_digest(Path(name))
        return [files, self.processor.image_processor.to_dict(), self.config.image_column]

    def read_chats(self, table: Table, read: Callable[[Table], Chats]) -> Chats:
        column = self.column_in(table)
        has_any = bool(make_portable(table, column))
        by_row = table.frame[column].tolist() if column and has_any else [[]] * len(table.frame)
        others = table.scratch_copy()
        others.frame, others.notes = table.frame.drop(columns=column or []), table.notes
        return [
            (n, place, with_pictures(chat, by_row[n], place)) for n, place, chat in read(others)
        ]

    # The model

    def frozen_tower(self, model: Any) -> nn.Module | None:
        if self.config.train_vision_tower:
            return None
        tower = model.get_encoder(modality="image")
        if tower is model:
            raise TrainerError(
                f"The vision tower of this {model.config.model_type} model cannot be found, and so "
                "cannot be frozen. Add --train_vision_tower."
            )
        return tower


def language_blocks(model: Any) -> list[str]:
    """A sharded block needs every rank's call, but a rank without pictures skips the tower's."""
    blocks = set(find_blocks(model.get_decoder(), []))
    return [path for path, module in model.named_modules() if module in blocks] or ["none"]
