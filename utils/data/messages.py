"""A chat's messages, from the usual ways of storing them to the form that chat templates take."""

import ast
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from .options import DataError

Message = dict[str, Any]
PICTURE = "\ufdd0"
"""Marks a picture's place in a message's content. Unicode reserves it, so no text has one.

The message's "pictures" has an item for each: its path or its data URL, or None while that is
still to come from a column of the record.
"""
PICTURE_PARTS = ("image", "image_url")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function"), "tool"),
}
_ARGUMENTS = ("arguments", "parameters", "args", "input")


class Conversation(list[Message]):
    """Messages, and the template's other `variables`, such as tools."""

    def __init__(
        self, messages: Iterable[Message], variables: dict[str, Any] | None = None
    ) -> None:
        super().__init__(messages)
        self.variables = getattr(messages, "variables", {}) if variables is None else variables

    def up_to(self, end: int) -> "Conversation":
        return Conversation(self[:end], self.variables)

    def with_message(self, turn: int, message: Message) -> "Conversation":
        return Conversation([*self[:turn], message, *self[turn + 1 :]], self.variables)

    def learnt_turns(self) -> list[int]:
        return [
            turn
            for turn, message in enumerate(self)
            if turn > 0 and message["role"] == "assistant" and message.get("weight", 1)
        ]

    def one_per_response(self) -> list["Conversation"]:
        """Each ends with the only response that it teaches."""
        return [
            Conversation([*as_context(self[:turn]), self[turn]], self.variables)
            for turn in self.learnt_turns()
        ] or [self]


def as_context(messages: Iterable[Message]) -> list[Message]:
    """To be read, and not learnt."""
    return [{**message, "weight": 0} for message in messages]


def parsed(value: Any) -> Any:
    """A list or an object that a cell holds as text: as JSON, or as pandas writes it to CSV."""
    if isinstance(value, str) and re.match(r"\s*[\[{]", value):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(value.strip())
    return value


def holds_messages(value: Any) -> bool:
    found = parsed(value)
    first = found[0] if isinstance(found, list) and found else found
    if not isinstance(first, dict):
        return False
    names = {str(name).lower() for name in first}
    # A response may be any JSON, and one with a "role" is not yet a message.
    has_body = bool(names & {"content", "tool_calls", "function_call"})
    return ("role" in names and has_body) or {"from", "value"} <= names


def read_messages(value: Any, place: str) -> list[Message]:
    found = parsed(value)
    messages = [found] if isinstance(found, dict) else found
    if not (isinstance(messages, list) and messages and all(isinstance(m, dict) for m in messages)):
        raise _malformed(place)
    return [_message(fields, place) for fields in messages]


def _malformed(place: str) -> DataError:
    return DataError(f'{place}: messages must be a list of {{"role": ..., "content": "..."}}.')


def _message(fields: dict[str, Any], place: str) -> Message:
    message = {str(name).lower(): value for name, value in fields.items() if value is not None}
    role = message.pop("role" if "role" in message else "from", None)
    if not isinstance(role, str):
        raise _malformed(place)
    role = role.strip().lower()
    body = message.pop("content" if "content" in message else "value", "")
    if _ROLES.get(role, role) in ("tool", "ipython") and not _is_parts(body):
        body = body if isinstance(body, str) else json.dumps(body, ensure_ascii=False)
    content = _text(body, place)
    if pictures := [source_of(part) for part in picture_parts(body)]:
        message["pictures"] = pictures
    calls = parsed(message.pop("tool_calls", None) or message.pop("function_call", None))
    if role == "function_call":  # ShareGPT's. A call that is not JSON is learnt as it is written.
        role = "assistant"
        if not isinstance(parsed(content), str):
            calls, content = parsed(content), ""
    if calls:
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_tool_call(call, place) for call in listed]
    if message.get("weight", 1) not in (0, 1):
        raise DataError(
            f"{place}: a message's weight is 1 to learn it or 0 not to, not {message['weight']!r}."
        )
    return {"role": _ROLES.get(role, role), "content": content, **message}


def _is_parts(content: Any) -> bool:
    """Of a tool's result, which may also be a list of its own."""
    parts = content if isinstance(content, list) else []
    kinds = ("text", "image", "image_url", "audio")
    return bool(parts) and all(isinstance(p, dict) and p.get("type") in kinds for p in parts)


def picture_parts(content: Any) -> list[dict[str, Any]]:
    parts = content if isinstance(content, list) else []
    return [part for part in parts if isinstance(part, dict) and part.get("type") in PICTURE_PARTS]


def source_of(picture: Any) -> str | bytes | None:
    """From a part of a message, or from the object in which `datasets` stores a picture."""
    if not isinstance(picture, dict):
        return picture or None
    sources = (source_of(picture.get(key)) for key in ("bytes", "path", "url", *PICTURE_PARTS))
    return next(filter(None, sources), None)


def _text(content: Any, place: str) -> str:
    """Parts are joined, as many templates would print a list, or nothing in its place."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
    return "".join(_text_of_part(part, place) for part in content)


def _text_of_part(part: Any, place: str) -> str:
    if isinstance(part, str):
        return part
    fields = part if isinstance(part, dict) else {}
    kind = fields.get("type")
    if kind in PICTURE_PARTS:
        return PICTURE
    if kind in ("thinking", "reasoning"):  # In the text, it would be learnt as the answer.
        raise DataError(f"{place}: move the {kind} part to the message's reasoning_content.")
    for key in ("text", "value", "content") if kind == "text" else ("text",):
        if isinstance(fields.get(key), str):
            return fields[key]
    raise DataError(
        f"{place}: only text and pictures are trained on, but a message has the part {part!s:.80}. "
        "Take it out, or write it as text."
    )


def _tool_call(call: Any, place: str) -> dict[str, Any]:
    """OpenAI stores the arguments as text, which a template would quote a second time."""
    function = call.get("function", call) if isinstance(call, dict) else None
    fields = dict(function) if isinstance(function, dict) else {}
    found = [fields.pop(name) for name in _ARGUMENTS if name in fields]
    may_hide_them = not found and fields.keys() - {"name", "id", "type", "index"}
    if not isinstance(fields.get("name"), str) or may_hide_them:
        raise DataError(f'{place}: a tool call needs a "name" and "arguments": {call!s:.80}')
    around = {} if function is call else call
    if "id" in fields and function is call:
        around = {"id": fields["id"]}
    arguments = parsed(next(filter(None, found), {}))
    return {"type": "function", **around, "function": {**fields, "arguments": arguments}}
