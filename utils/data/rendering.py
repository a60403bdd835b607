"""A conversation as text, through the tokenizer's chat template and around its quirks."""

import datetime
import json
import os
import re
from contextlib import suppress
from functools import cached_property
from typing import Any

from .messages import PICTURE, Conversation, Message
from .options import DataError

MARK = "zq7"
"""Added to a field, to see where the template puts it, if anywhere."""
_EXCHANGE = Conversation(
    {"role": role, "content": content}
    for role, content in (("user", "a"), ("assistant", MARK), ("user", "b"))
)
TAG = re.compile(r"\s*(<[^<>]*>|\[[^\[\]]*\])")


class Renderer:
    def __init__(self, tokenizer: Any, date: str | None, takes_pictures: bool = False) -> None:
        self.tokenizer, self._takes_pictures = tokenizer, takes_pictures
        self._preamble = _fixed_clock(date) if date else ""

    def closing(self) -> str:
        """What the template writes after the last response."""
        written = self.render(_EXCHANGE.up_to(2), "a test").rpartition(MARK)[2].strip()
        return written.removesuffix(self.stray_header).strip()

    def differs_at(
        self, changed: Conversation, text: str, ready_to_respond: bool = False
    ) -> int | None:
        """Where a changed conversation's text first departs from `text`, if it does."""
        try:
            other = self.render(changed, "", ready_to_respond)
        except DataError:  # so the template does look at what was changed
            return 0
        return None if other == text else len(os.path.commonprefix([other, text]))

    def render(self, chat: Conversation, place: str, ready_to_respond: bool = False) -> str:
        tokenizer = self.tokenizer
        if not self._takes_pictures and any(message.get("pictures") for message in chat):
            raise DataError(
                f"{place} has a picture, but only text is trained on here. Pictures need --task "
                "finetune and a vision-language model."
            )
        if not tokenizer.chat_template:
            endings = {"assistant": tokenizer.eos_token}
            return "".join(turn["content"] + endings.get(turn["role"], "\n") for turn in chat)
        from jinja2 import TemplateError

        ours = ("weight", "pictures")
        messages = [{k: v for k, v in message.items() if k not in ours} for message in chat]
        if self._takes_pictures or self._needs_parts:
            messages = list(map(_in_parts, messages))
        try:
            try:
                return self._apply(messages, ready_to_respond, chat.variables)
            except TypeError:  # DeepSeek's templates add a call's arguments to a string
                messages = list(map(_with_arguments_as_text, messages))
                return self._apply(messages, ready_to_respond, chat.variables)
        except (TemplateError, TypeError, ValueError) as error:
            raise DataError(
                f"{place}: the chat template refuses {list(chat)!s:.200}: {error}"
            ) from None

    def _apply(self, messages: list[Message], ready: bool, variables: dict[str, Any]) -> str:
        template = self.tokenizer.get_chat_template(tools=variables.get("tools"))
        return self.tokenizer.apply_chat_template(
            messages,
            chat_template=self._preamble + template,
            tokenize=False,
            add_generation_prompt=ready,
            **variables,
        )

    @cached_property
    def _needs_parts(self) -> bool:
        """Some multimodal models' templates print nothing of a plain string."""
        from jinja2 import TemplateError

        def shows(messages: list[Message]) -> bool:
            with suppress(TemplateError, TypeError, ValueError):
                return MARK in self._apply(messages, False, {})
            return False

        return not shows(_EXCHANGE[:2]) and shows(list(map(_in_parts, _EXCHANGE[:2])))

    @cached_property
    def stray_header(self) -> str:
        """Some templates open another response at the end of any chat, asked to or not."""
        with suppress(DataError):
            last, followed = (self.render(_EXCHANGE.up_to(n), "") for n in (2, 3))
            before, _, closing = last.rpartition(MARK)
            first_tag = TAG.match(closing)
            header = closing[first_tag.end() :].strip() if first_tag else ""
            if before.rstrip().endswith(header) and not followed.startswith(last.rstrip()):
                return header
        return ""


def asks_for_the_date(tokenizer: Any) -> bool:
    return "strftime_now" in str(tokenizer.chat_template)


def _fixed_clock(date: str) -> str:
    """A macro that hides transformers' `strftime_now`, as a template cannot be handed functions."""
    day = datetime.date.fromisoformat(date)
    codes = [f"%{code}" for code in (*"aAbBcdDeFHIjmMpSTuUwWxXyYzZ", "-d", "-m")]
    filled = "".join(f" | replace('{code}', '{day.strftime(code)}')" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filled + " }}{% endmacro %}\n"


def _in_parts(message: Message) -> Message:
    pieces = [piece for piece in re.split(f"({PICTURE})", message["content"]) if piece] or [""]
    parts = [{"type": "image"} if p == PICTURE else {"type": "text", "text": p} for p in pieces]
    return {**message, "content": parts}


def _with_arguments_as_text(message: Message) -> Message:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": arguments}}

    calls = list(map(as_text, message.get("tool_calls", ())))
    return {**message, "tool_calls": calls} if calls else message
