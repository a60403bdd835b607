"""Conversations as tokens, through the tokenizer's own template, with the responses marked."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from .messages import Conversation, Message
from .options import DataError
from .rendering import MARK, TAG, Renderer

_REASONING = ("reasoning_content", "thinking", "reasoning")
_USUAL_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython"}
_UNFINISHED_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")


class ChatTemplate:
    """A response is what the template adds for that turn, so it needs no generation markers."""

    def __init__(
        self, tokenizer: Any, date: str | None = None, takes_pictures: bool = False
    ) -> None:
        """`date` stands in for today, in a template that asks for it."""
        self.tokenizer, self._takes_pictures = tokenizer, takes_pictures
        self.renderer = Renderer(tokenizer, date, takes_pictures)
        self._render, self._differs_at = self.renderer.render, self.renderer.differs_at
        self._dropped: dict[str, list[str]] = {}

    def encode_prompt(self, chat: Sequence[Message], place: str = "a prompt") -> list[int]:
        """The tokens after which the model is to respond."""
        text = self._render(Conversation(chat), place, ready_to_respond=True)
        tokens = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return self._opening(text) + tokens

    def encode_example(self, chat: Sequence[Message], place: str) -> tuple[list[int], list[bool]]:
        """The tokens, and which of them belong to a response, its closing token included."""
        chat = Conversation(chat)
        text = self._render(chat, place)
        self.note_dropped(chat, place)
        spans = [self._response_span(chat, turn, text, place) for turn in chat.learnt_turns()]
        if not self.tokenizer.is_fast:
            raise DataError(
                f"{type(self.tokenizer).__name__} cannot say where its tokens lie in a text, so "
                "the responses cannot be found. Use a model with a tokenizer.json."
            )
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        is_response = [
            any(start < last and max(end, start + 1) > first for first, last in spans)
            for start, end in encoded["offset_mapping"]
        ]
        opening = self._opening(text)
        return opening + encoded["input_ids"], [False] * len(opening) + is_response

    def closing_tokens(self) -> list[int]:
        """Those of the closing that are no ordinary text, and so can stop generation."""
        tokens = self.tokenizer(self.renderer.closing(), add_special_tokens=False)["input_ids"]
        added = {n for text, n in self.tokenizer.get_added_vocab().items() if text.strip()}
        return [token for token in tokens if token in {*added, *self.tokenizer.all_special_ids}]

    def show(self, tokens: Sequence[int], is_learnt: Sequence[bool]) -> str:
        """On one line, with the learnt tokens in [[double brackets]]."""
        parts = []
        pairs = zip(tokens, is_learnt, strict=True)
        for learnt, run in itertools.groupby(pairs, key=lambda pair: pair[1]):
            text = self.tokenizer.decode([token for token, _ in run]).replace("\n", "\\n")
            text = text if len(text) < 400 else f"{text[:200]} ... {text[-150:]}"
            parts.append(f"[[{text}]]" if learnt else text)
        return "".join(parts)

    # What the template leaves out

    def notes(self) -> list[str]:
        """Of all the conversations so far."""
        return [
            what.format(where=f"in {len(set(places))} records, the first at {places[0]}")
            for what, places in self._dropped.items()
        ]

    def note_dropped(self, chat: Conversation, place: str) -> None:
        """A field is dropped if the text is the same after a change to it."""
        text = self._render(chat, place)
        for what, changed in _changes(chat):
            if self._differs_at(changed, text) is not None:
                continue
            if what in ("tool_calls", "a response"):
                raise DataError(
                    f"{place}: the chat template leaves out {what}, so the model would learn an "
                    "empty turn in its place. Give a --chat_template that writes it."
                )
            note = f"the chat template ignores {what} {{where}}. To use it, give a --chat_template"
            if what == "reasoning":
                note = (
                    "the chat template strips the reasoning (reasoning_content or <think>) "
                    "{where}, so it is not learnt. If the template keeps that of the last turn, "
                    "add --example_per_response; or else give a --chat_template"
                )
            self._dropped.setdefault(note, []).append(place)
        for oddity in _oddities(chat):
            self._dropped.setdefault(oddity, []).append(place)

    # Finding a response

    def _response_span(
        self, chat: Conversation, turn: int, text: str, place: str
    ) -> tuple[int, int]:
        asked, answered = chat.up_to(turn), chat.up_to(turn + 1)
        before = self._render(asked, place, ready_to_respond=True)
        after = (
            self._render(answered, place).rstrip().removesuffix(self.renderer.stray_header).rstrip()
        )
        if text.startswith(before) and text.startswith(after):
            return len(before), len(after)

        # The template writes a turn differently once others follow. So go by two landmarks: the
        # end of the message before, which the header follows, and the end of this one.
        for earlier in reversed(range(turn)):
            if (start := self._differs_at(_marked(chat, earlier), text)) is not None:
                break
        header = self._differs_at(_marked(asked, earlier), before, ready_to_respond=True)
        end = self._differs_at(_marked(chat, turn), text)
        closing = self._differs_at(_marked(answered, turn), after)
        if start is None or header is None or end is None or closing is None or end < start:
            raise DataError(
                f"{place}: the response in message {turn + 1} cannot be found in the chat "
                "template's text. Try --example_per_response, or give a --chat_template."
            )
        start += len(_shared_start(before[header:], text[start:end]))
        if turn == len(chat) - 1:
            return start, len(after)
        unanswered = self._render(asked, place)
        end_of_chat = unanswered.removeprefix(_shared_start(unanswered, before)).strip()
        wanted = after[closing:].removesuffix(end_of_chat).rstrip()
        found = _shared_start(wanted, text[end:])
        end += len(found)
        other_closing = TAG.match(text, end) if found != wanted else None
        return start, other_closing.end() if other_closing else end

    def _opening(self, text: str) -> list[int]:
        """The token that the tokenizer puts first: without a template, or as a processor does."""
        tokenizer = self.tokenizer
        if tokenizer.bos_token_id is None:
            return []
        is_left_to_processor = self._takes_pictures and not text.startswith(tokenizer.bos_token)
        if tokenizer.chat_template and not is_left_to_processor:
            return []
        return [t for t in tokenizer("a")["input_ids"][:1] if t == tokenizer.bos_token_id]


def _shared_start(first: str, second: str) -> str:
    """Where they part inside a tag, as <|end|> and <|eos|> do, without that tag's beginning."""
    shared = os.path.commonprefix([first, second])
    return shared if shared == first else _UNFINISHED_TAG.sub("", shared)


def _marked(chat: Conversation, turn: int, call: int = -1) -> Conversation:
    """With a mark at the end of a message: on a call's name if it has calls, else on its text."""
    message = chat[turn]
    if calls := list(message.get("tool_calls", ())):
        function = calls[call]["function"]
        calls[call] = {**calls[call], "function": {**function, "name": function["name"] + MARK}}
        return chat.with_message(turn, {**message, "tool_calls": calls})
    return chat.with_message(turn, {**message, "content": message["content"] + MARK})


def _oddities(chat: Conversation) -> Iterator[str]:
    """What can be trained on, but is more often a mistake in the data."""
    for role in sorted({message["role"] for message in chat} - _USUAL_ROLES):
        name = role.replace("{", "{{").replace("}", "}}")
        yield f'"{name}" is no usual role, so its messages are not learnt, {{where}}'
    if chat[0]["role"] == "assistant" and chat[0].get("weight", 1):
        yield "a response that opens its chat has no prompt, and is not learnt, {where}"
    if any(message["role"] == "user" and not message["content"].strip() for message in chat):
        yield "a user's message is empty {where}"
    for turn in chat.learnt_turns():
        message, before = chat[turn], chat[turn - 1]
        if not any(message.get(name) for name in ("content", "tool_calls", *_REASONING)):
            yield "a response is empty, and is learnt as such, {where}"
        if before["role"] == "assistant" and not before.get("weight", 1):
            yield "a prompt ends with an assistant's message, so two follow each other, {where}"


def _changes(chat: Conversation) -> Iterator[tuple[str, Conversation]]:
    """For each field: its name in messages, and the conversation with that field changed."""
    for name in chat.variables:
        # Not removed, as a value may equal the template's default.
        value = chat.variables[name]
        other = not value if isinstance(value, bool) else None
        yield name, Conversation(chat, {**chat.variables, name: other})
    learnt = chat.learnt_turns()
    for turn, message in enumerate(chat):
        role, content = message["role"], message["content"]
        is_response = turn in learnt and "tool_calls" not in message
        what = "a response" if is_response else f"the content of {role} messages"
        changed = [(what, "content", content + MARK)] if content else []
        if turn in learnt and content.rpartition("</think>")[0].replace("<think>", "").strip():
            changed += [("reasoning", "content", content.replace("</think>", f"{MARK}</think>"))]
        for name in sorted(
            message.keys() - {"role", "content", "weight", "tool_calls", "pictures"}
        ):
            if name not in _REASONING:
                changed += [(f"a message's {name}", name, MARK)]
            elif turn in learnt and message[name]:
                changed += [("reasoning", name, MARK)]
        for what, name, value in changed:
            yield what, chat.with_message(turn, {**message, name: value})
        for call in range(len(message.get("tool_calls", ()))):
            what = "tool_calls" if turn in learnt else "tool_calls that are not learnt"
            yield what, _marked(chat, turn, call)
