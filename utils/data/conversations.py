"""Fine-tuning records as conversations, and conversations as tokens with loss on the responses."""

import json
from collections.abc import Iterator
from typing import Any

from .options import DataError
from .tables import Table

Conversation = list[dict[str, str]]
_PROMPTS = ("prompt", "question", "instruction", "query", "input", "text")
_RESPONSES = ("response", "answer", "completion", "output", "target")
_ROLES = {"human": "user", "gpt": "assistant"}


def read_conversations(
    table: Table, prompt: str | None, response: str | None, needs_response: bool
) -> Iterator[tuple[int, str, Conversation]]:
    """Each conversation with its row and place: from messages, instructions or two columns."""
    places = [f"{file}, line {line}" for file, line in table.frame.index]
    if not prompt and (column := table.find("messages", "conversations")):
        for row, messages in enumerate(table.frame[column]):
            yield row, places[row], _checked(messages, places[row])
        return

    prompt = table.column(prompt, "--prompt_column") if prompt else table.find(*_PROMPTS)
    if response:
        response = (
            table.column(response, "--response_column") if needs_response else table.find(response)
        )
    else:
        response = table.find(*_RESPONSES)
    instances = None if response else table.find("instances")
    if prompt is None or (needs_response and not (response or instances)):
        raise DataError(
            f"{table.source}: set --prompt_column and --response_column. "
            f"Its columns are: {', '.join(table.frame)}."
        )
    blank = [""] * len(places)
    extra = table.find("input", "context") if prompt == table.find("instruction") else None
    columns = [
        table.text(name) if name else blank
        for name in (prompt, extra, response, table.find("system"))
    ]
    nested = table.frame[instances] if instances else blank
    for row, (asked, given, answer, system, cases) in enumerate(zip(*columns, nested, strict=True)):
        place = places[row]
        if not isinstance(cases, list):
            cases = [{"input": given, "output": answer}]
        for case in cases:
            if not isinstance(case, dict):
                raise DataError(f'{place}: each of "instances" needs an "input" and an "output".')
            question = "\n\n".join(filter(None, (asked, str(case.get("input") or "").strip())))
            turns = {"system": system, "user": question, "assistant": str(case.get("output") or "")}
            yield (
                row,
                place,
                [{"role": k, "content": v} for k, v in turns.items() if v or k == "user"],
            )


def _checked(messages: Any, place: str) -> Conversation:
    problem = DataError(f'{place}: messages must be a list of {{"role": ..., "content": "..."}}.')
    if isinstance(messages, str):  # a list that a CSV file holds as JSON
        try:
            messages = json.loads(messages)
        except ValueError:
            raise problem from None
    if not (isinstance(messages, list) and messages and all(isinstance(m, dict) for m in messages)):
        raise problem
    turns = [(m.get("role", m.get("from")), m.get("content", m.get("value"))) for m in messages]
    if not all(isinstance(role, str) and isinstance(content, str) for role, content in turns):
        raise problem
    return [{"role": _ROLES.get(role, role), "content": content} for role, content in turns]


def encode_prompt(tokenizer: Any, conversation: Conversation) -> list[int]:
    """The tokens after which the model is to respond."""
    text = _render(tokenizer, conversation, ready_to_respond=True)
    tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    return _opening(tokenizer) + tokens


def encode_example(
    tokenizer: Any, conversation: Conversation, place: str
) -> tuple[list[int], list[bool]]:
    """The tokens, and which of them belong to a response, its closing token included.

    A response is what the template adds for that turn, so it needs no generation markers.
    """
    text = _render(tokenizer, conversation, ready_to_respond=False)
    spans = []
    for turn, message in enumerate(conversation):
        if message["role"] == "assistant" and turn > 0:
            before = _render(tokenizer, conversation[:turn], ready_to_respond=True)
            after = _render(tokenizer, conversation[: turn + 1], ready_to_respond=False).rstrip()
            if not (text.startswith(before) and text.startswith(after)):
                raise DataError(
                    f"{place}: the chat template rewrites earlier turns, so this response cannot "
                    "be found in its text. Give one response in a record, or a --chat_template."
                )
            spans.append((len(before), len(after)))
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    is_response = [
        any(start < end_of_span and max(end, start + 1) > span for span, end_of_span in spans)
        for start, end in encoded["offset_mapping"]
    ]
    opening = _opening(tokenizer)
    return opening + encoded["input_ids"], [False] * len(opening) + is_response


def _render(tokenizer: Any, conversation: Conversation, ready_to_respond: bool) -> str:
    if tokenizer.chat_template:
        from jinja2 import TemplateError

        try:
            return tokenizer.apply_chat_template(
                conversation, tokenize=False, add_generation_prompt=ready_to_respond
            )
        except TemplateError as error:
            raise DataError(
                f"The chat template refuses {str(conversation):.200}: {error}"
            ) from None
    endings = {"assistant": tokenizer.eos_token}
    return "".join(turn["content"] + endings.get(turn["role"], "\n") for turn in conversation)


def _opening(tokenizer: Any) -> list[int]:
    """The token that a model without a template expects first, if it expects one."""
    if tokenizer.chat_template or tokenizer.bos_token_id is None:
        return []
    return [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
