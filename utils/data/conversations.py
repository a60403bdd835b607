"""Records as conversations: chats, instructions, two columns, or pairs with a preference."""

import json
import os
import re
from collections.abc import Collection, Iterator
from typing import Any

from .messages import Conversation, Message, as_context, holds_messages, parsed, read_messages
from .options import DataError
from .sources import resolve, suffix_of
from .tables import Table

_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "question", "instruction", "query", "input", "text")
_RESPONSES = ("response", "answer", "completion", "output", "target")
_SET_BY_THE_TASK = {"tokenize", "add_generation_prompt", "chat_template", "messages"}
_VERDICTS = ("kto_tag", "label", "desirable", "is_good", "is_correct", "correct", "accepted")
_GOOD = ("true", "1", "yes", "good", "desirable")
_BAD = ("false", "0", "-1", "no", "bad", "undesirable")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
Record = dict[str, Any]


def has_conversations(table: Table) -> bool:
    """Whether it has a column that `read_conversations` would find by itself."""
    return table.find(*_CHATS, *_PROMPTS) is not None


def read_conversations(
    table: Table, prompt: str | None, response: str | None, needs_response: bool
) -> Iterator[tuple[int, str, Conversation]]:
    """Each conversation with its row and place. Columns that go unused join the table's notes."""
    reader = _Reader(table)
    if not prompt and (column := table.find(*_CHATS)):
        # With a response beside it, the chat is the prompt.
        if not response:
            for row, place, record in reader.records(messages=column):
                messages = read_messages(record["messages"], place)
                yield row, place, reader.conversation(record, messages, place)
            return
        prompt = column

    prompt = table.column(prompt, "--prompt_column") if prompt else table.find(*_PROMPTS)
    if response and needs_response:
        response = table.column(response, "--response_column")
    else:
        response = table.find(*([response] if response else _RESPONSES))
    instances = None if response else table.find("instances")
    if prompt is None or (needs_response and not (response or instances)):
        flags = "--prompt_column" + " and --response_column" * needs_response
        raise DataError(f"{table.source}: set {flags}. Its columns are: {', '.join(table.frame)}.")
    reasoning = table.find("reasoning_content")
    columns = {"prompt": prompt, "response": response, "instances": instances}
    for row, place, record in reader.records(**columns, reasoning=reasoning):
        for case in reader.cases(record, place):
            asked, answer = reader.prompt(case, place), reader.response(case["response"], place)
            messages = _joined(asked, answer, place)
            if record["reasoning"] and messages[-1]["role"] == "assistant":
                messages[-1]["reasoning_content"] = str(record["reasoning"])
            yield row, place, reader.conversation(record, messages, place)


def read_preferences(
    table: Table, prompt: str | None, chosen: str, rejected: str
) -> Iterator[tuple[int, str, list[Conversation]]]:
    """Each record's chosen and rejected conversation, in which only the responses count."""
    reader = _Reader(table)
    prompt = table.column(prompt, "--prompt_column") if prompt else table.find(*_PROMPTS, *_CHATS)
    chosen = table.column(chosen, "--chosen_column")
    rejected = table.column(rejected, "--rejected_column")
    for row, place, record in reader.records(prompt=prompt, chosen=chosen, rejected=rejected):
        if prompt is None:
            are_alone = len(table.frame.columns) == 2
            record |= _split_whole_texts(record["chosen"], record["rejected"], are_alone)
        pair = [reader.response(record[name], place) for name in ("chosen", "rejected")]
        shared = 0
        while shared < min(map(len, pair)) - 1 and pair[0][shared] == pair[1][shared]:
            shared += 1
        asked = pair[0][:shared]
        if any(each[shared:] and each[shared]["role"] in ("system", "user") for each in pair):
            raise DataError(
                f"{place}: {chosen} and {rejected} differ in message {shared + 1}, which is no "
                "response. Give both the same prompt."
            )
        given = reader.prompt(record, place) if holds_messages(record["prompt"]) else []
        if len(given) > len(asked) > 0 and _said(given[-len(asked) :]) == _said(asked):
            asked = given  # of which the responses repeat only the end
        elif any(message["role"] == "user" for message in asked):
            for name, column in {"prompt": prompt, "input": "input", "context": "context"}.items():
                if record[name]:
                    whole = f"{chosen} and {rejected} are whole chats"
                    reader.note(f"{column} is not used where {whole}")
        elif record["prompt"] is None:
            raise DataError(
                f"{place} has no prompt. Set --prompt_column, or let {chosen} and {rejected} be "
                "texts or lists of messages that begin alike."
            )
        else:
            asked = reader.prompt(record, place) + asked
        chats = [reader.conversation(record, asked + each[shared:], place) for each in pair]
        for chat, each in zip(chats, pair, strict=True):
            context = len(chat) - len(each[shared:])
            chat[:context] = as_context(chat[:context])
        yield row, place, chats


def _split_whole_texts(chosen: Any, rejected: Any, are_alone: bool) -> Record:
    """The prompt is what both begin with, up to the last response's header, a line or a word.

    Unless they `are_alone` in the record, another column may be the prompt, so a word will not do.
    """
    texts = (chosen, rejected)
    if not all(isinstance(text, str) and not holds_messages(text) for text in texts):
        return {}
    shared = os.path.commonprefix(texts)
    turns = list(_SPEAKER.finditer(shared))
    ends = [turn.end() for turn in turns if turn[1] == "Assistant"]
    prompt: Any
    if ends and turns[0].start() == 0:
        end, (_, *fields) = ends[-1], _SPEAKER.split(shared[: ends[-1]])
        said = zip(fields[:-2:2], fields[1::2], strict=False)
        prompt = [{"role": speaker, "content": text.strip()} for speaker, text in said]
    else:
        end = shared.rfind("\n" if "\n" in shared.strip() or not are_alone else " ") + 1
        prompt = shared[:end].strip()
    if not prompt:
        return {}
    return {
        "prompt": prompt,
        "chosen": chosen[end:].lstrip(" "),
        "rejected": rejected[end:].lstrip(" "),
    }


def drop_bad_records(table: Table, name: str | None, is_used: Collection[str | None]) -> None:
    """Leave out those that a column marks as bad, as KTO's data does. That column then goes."""
    if name == "none" or table.options.legacy_reading:
        return
    usual = [table.column(name, "--keep_column")] if name else map(table.find, _VERDICTS)
    for column in [each for each in usual if each and each not in is_used]:
        cells = table.text(column).str.lower().str.removesuffix(".0")
        is_bad, is_known = cells.isin(_BAD), cells.isin([*_BAD, *_GOOD, ""])
        if name and not is_known.all():
            raise table.error(column, ~is_known, "is neither true nor false (--keep_column).")
        if is_bad.any() and is_known.all():
            break
    else:
        return
    is_kto = column.lower() == "kto_tag" or (table.find("completion") and "false" in set(cells))
    if not (name or is_kto):
        raise table.error(
            column,
            is_bad,
            "may mark this response as bad. To leave such records out, set --keep_column "
            f"{column}. To learn them all, set --keep_column none.",
        )
    table.drop(is_bad, f"that {column} marks as bad (--keep_column)")
    table.frame = table.frame.drop(columns=column)


def _said(messages: list[Message]) -> list[tuple[str, str]]:
    return [(message["role"], message["content"].strip()) for message in messages]


def _joined(prompt: list[Message], response: list[Message], place: str) -> list[Message]:
    """A response's column may hold the whole chat, with the prompt in it again."""
    if not response or response[0]["role"] not in ("system", "user"):
        return prompt + response
    start = int(response[0]["role"] == "system" != prompt[0]["role"])
    end = start + len(prompt)
    if _said(response[start:end]) != _said(prompt):
        raise DataError(
            f"{place}: the response is a chat that begins with another prompt. To train on that "
            'chat alone, call its column "messages".'
        )
    return as_context(response[:end]) + response[end:]


class _Reader:
    """Reads the columns that it is given, and those that mean the same in any kind of record."""

    def __init__(self, table: Table) -> None:
        self.table = table
        # Parquet gives every object in a column all the keys that any of them has.
        if any(suffix_of(path) == ".parquet" for path in resolve(table.source, table.options)):
            for column in table.frame.columns[table.frame.dtypes == "object"]:
                table.frame[column] = table.frame[column].map(_without_nulls)

    def note(self, text: str) -> None:
        if text not in self.table.notes:
            self.table.notes.append(text)

    def records(self, **columns: str | None) -> Iterator[tuple[int, str, Record]]:
        """Each row's values under the given names, with None for an empty cell."""
        table = self.table
        usual = ["system", "history", "tools", "functions", "documents", "chat_template_kwargs"]
        for name in usual + ["input", "context"] * ("prompt" in columns):
            found = table.find(name)
            columns[name] = None if found in columns.values() else found
        table.note_unused(columns.values())
        cells = table.frame.astype(object).where(table.frame.notna(), None).to_dict("records")
        for row, ((file, line), values) in enumerate(zip(table.frame.index, cells, strict=True)):
            record = {name: values.get(column) for name, column in columns.items()}
            yield row, f"{file}, line {line}", record

    def cases(self, record: Record, place: str) -> list[Record]:
        """The record, or one for each of its "instances"."""
        cases = parsed(record["instances"])
        if not isinstance(cases, list):
            return [record]
        if not all(isinstance(case, dict) for case in cases):
            raise DataError(f'{place}: each of "instances" needs an "input" and an "output".')
        for name in sorted({name for case in cases for name in case} - {"input", "output"}):
            self.note(f"in instances, {name} is not used")
        outputs = [self.as_text(case.get("output")) for case in cases]
        return [
            {
                **record,
                "input": case.get("input") or record["input"],
                "response": [{"role": "assistant", "content": output}] if output else None,
            }
            for case, output in zip(cases, outputs, strict=True)
        ]

    def prompt(self, record: Record, place: str) -> list[Message]:
        given = [self.trimmed(record[name]) for name in ("input", "context")]
        if not holds_messages(record["prompt"]):
            parts = filter(None, [self.trimmed(record["prompt"]), *given])
            return [{"role": "user", "content": "\n\n".join(parts)}]
        *earlier, last = read_messages(record["prompt"], place)
        last["content"] = "\n\n".join(filter(None, [last["content"], *given]))
        return as_context([*earlier, last])

    def response(self, value: Any, place: str) -> list[Message]:
        if holds_messages(value):
            return read_messages(value, place)
        text = self.trimmed(value, keeps_start=True)
        return [{"role": "assistant", "content": text}] if text else []

    def conversation(self, record: Record, messages: list[Message], place: str) -> Conversation:
        """The messages with the record's system prompt, history and tools."""
        opening = messages[:1] if messages[0]["role"] == "system" else []
        turns = [*self.history(record["history"], place), *messages[len(opening) :]]
        if system := self.trimmed(record["system"]):
            if not opening:
                opening = [{"role": "system", "content": system}]
            elif opening[0]["content"].strip() != system:
                self.note("the system column is not used where a chat has its own system message")
        variables = _nested(record, "chat_template_kwargs", dict, place)
        if taken := sorted(variables.keys() & _SET_BY_THE_TASK):
            raise DataError(f"{place}: chat_template_kwargs cannot set {taken[0]}. Take it out.")
        tools = _nested(record, "tools", list, place) or _nested(record, "functions", list, place)
        if tools:  # templates expect OpenAI's wrapper around each function
            variables["tools"] = [
                {"type": "function", "function": tool} if _is_bare(tool) else tool
                for tool in map(parsed, tools)
            ]
        if documents := _nested(record, "documents", list, place):
            variables["documents"] = documents
        return Conversation([*opening, *turns], variables)

    def history(self, value: Any, place: str) -> list[Message]:
        if holds_messages(value):
            return read_messages(value, place)
        pairs = _nested({"history": value}, "history", list, place)
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise DataError(f"{place}: history must hold messages, or [prompt, response] pairs.")
        return [
            {"role": role, "content": self.as_text(text)}
            for pair in pairs
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]

    def as_text(self, value: Any) -> str:
        if isinstance(value, list | dict):
            self.note("lists and objects in place of text are written as JSON")
            return json.dumps(value, ensure_ascii=False, default=str) if value else ""
        return "" if value is None else str(value)

    def trimmed(self, value: Any, keeps_start: bool = False) -> str:
        """Text of several lines keeps its indentation too, as it may be code."""
        text = self.as_text(value)
        is_indented = text[:1] in " \t" and "\n" in text.strip()
        kept = text.rstrip() if keeps_start or is_indented else text.strip()
        if kept and kept != text:
            self.note("trimmed the white space around prompts and after responses")
        return kept


def _nested(record: Record, name: str, kind: type, place: str) -> Any:
    value = parsed(record[name])
    if value and not isinstance(value, kind):
        wanted = "a list" if kind is list else "an object"
        raise DataError(f"{place}: {name} must be {wanted}, not {value!s:.80}.")
    return kind(value or ())


def _is_bare(tool: Any) -> bool:
    return isinstance(tool, dict) and "name" in tool and not {"type", "function"} & tool.keys()


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
