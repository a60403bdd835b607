"""A chat task that may see pictures. Without any, it is a plain `ChatTask`."""

from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from utils.data.chat_template import ChatTemplate
from utils.data.messages import Conversation
from utils.data.picture_examples import process
from utils.data.pictures import pictures_in
from utils.data.tables import Table

from .chat import ChatTask
from .generation import Prompt
from .lora import Lora
from .vision import Chats, Vision, language_blocks


class VisionTask(ChatTask):
    saw_pictures = False
    """In the training of the weights that this launch opens."""

    @cached_property
    def vision(self) -> Vision:
        return Vision(self.config, self.model_files)

    @cached_property
    def sees_pictures(self) -> bool:
        """It decides the model's class, so inference follows the training."""
        is_on = False
        if self.vision.model_has_tower:
            is_on = self.saw_pictures or self.vision.model_needs_tower or self.finds_pictures()
        self.vision.check_settings(is_on)
        return is_on

    def finds_pictures(self) -> bool:
        is_inference = self.saved_task_folder and self.config.mode != "train"
        if is_inference or self.config.legacy_reading:
            return False
        sources = [(s, source) for s in self.data_cache.splits() for source in self.sources(s)]
        return any(self.vision.pictures_of(each[1], partial(self.read, *each)) for each in sources)

    def task_state(self) -> dict[str, Any]:
        return super().task_state() | ({"pictures": True} if self.sees_pictures else {})

    def load_task_state(self, state: dict[str, Any]) -> None:
        super().load_task_state(state)
        self.saw_pictures = state.get("pictures", False)

    # Data

    def adapt_tokenizer(self, tokenizer: Any) -> Any:
        if self.sees_pictures:
            self.vision.share_tokenizer(tokenizer)
        return tokenizer

    def new_template(self) -> ChatTemplate:
        template = super().new_template()
        if not self.sees_pictures:
            return template
        return ChatTemplate(self.tokenizer, self.date, takes_pictures=True)

    def content_key(self, source: str) -> object:
        if not self.sees_pictures:
            return super().content_key(source)
        read = partial(self.read, "train", source)
        return [super().content_key(source), self.vision.content_key(source, read)]

    def read_chats(self, table: Table, needs_response: bool) -> Chats:
        read = partial(super().read_chats, needs_response=needs_response)
        return self.vision.read_chats(table, read) if self.sees_pictures else read(table)

    # Predicting

    def encode_prompt(
        self, template: ChatTemplate, chat: Conversation, place: str
    ) -> dict[str, Any]:
        if not (self.sees_pictures and (sources := pictures_in(chat))):
            return super().encode_prompt(template, chat, place)
        text = template.renderer.render(chat, place, ready_to_respond=True)
        tokens = process(self.vision.processor, [text], [sources], place)["input_ids"][0]
        return {"tokens": tokens.tolist(), "pictures": (text, sources)}

    def predict_step(self, model: Any, batch: list[dict[str, Any]]) -> dict[str, list[Any]]:
        if not self.sees_pictures:
            return super().predict_step(model, batch)
        with self.whole_weights():  # Each rank then makes as many calls as it needs.
            return super().predict_step(model, batch)

    def answer(self, model: Any, samples: list[dict[str, Any]], prompts: list[Prompt]) -> Any:
        if not self.sees_pictures:
            return super().answer(model, samples, prompts)
        answers = []
        for sample, prompt in zip(samples, prompts, strict=True):
            inputs = {}
            if "pictures" in sample:
                text, sources = sample["pictures"]
                inputs = dict(process(self.vision.processor, [text], [sources], "a prompt"))
                del inputs["input_ids"], inputs["attention_mask"]
            generator = replace(self.text_generator, has_other_ranks=False, model_inputs=inputs)
            answers += generator.generate(model, [prompt])
        return answers

    # The model

    @property
    def auto_class_name(self) -> str:  # type: ignore[override]
        return "AutoModelForImageTextToText" if self.sees_pictures else "AutoModelForCausalLM"

    @property
    def lora(self) -> Lora:
        def frozen_part(model: Any) -> Any:
            return self.vision.frozen_tower(model) if self.sees_pictures else None

        return replace(super().lora, frozen_part=frozen_part)

    def adapt(self, model: Any) -> Any:
        if self.sees_pictures and self.config.mode == "train":
            self.run_files.keep("processor", self.vision.processor.save_pretrained)
        if self.sees_pictures and (tower := self.vision.frozen_tower(model)):
            tower.requires_grad_(False)
        return super().adapt(model)

    def default_blocks(self, model: Any) -> list[str]:
        return language_blocks(model) if self.sees_pictures else []

    def export(self, weights: Path, folder: Path) -> None:
        super().export(weights, folder)
        if self.sees_pictures:
            self.vision.processor.save_pretrained(folder)
