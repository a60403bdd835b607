"""Which tokens are learnt under real chat templates: those that TRL ships copies of."""

import re
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from utils.data.chat_template import ChatTemplate
from utils.data.messages import Conversation, read_messages
from utils.data.options import DataError

from .report import Table

_CALL = {"id": "call00001", "function": {"name": "SAYclock", "arguments": '{"city": "SAYoslo"}'}}
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "READ"}}}
_TOOL = {"name": "clock", "description": "READtool", "parameters": _CITY}
_FIRST, _SECOND = ({"role": "user", "content": f"READ{n}"} for n in (1, 2))
CHATS: dict[str, list[Any]] = {
    "one turn": [_FIRST, {"role": "assistant", "content": "SAY1"}],
    "three turns": [
        message
        for n in (1, 2, 3)
        for message in (
            {"role": "user", "content": f"READ{n}"},
            {"role": "assistant", "content": f"SAY{n}"},
        )
    ],
    "reasoning": [
        _FIRST,
        {"role": "assistant", "content": "SAY1", "reasoning_content": "THINK1"},
        _SECOND,
        {"role": "assistant", "content": "SAY2", "reasoning_content": "THINK2"},
    ],
    "a tool call": [
        _FIRST,
        {"role": "assistant", "content": None, "tool_calls": [_CALL]},
        {"role": "tool", "content": "READnine", "tool_call_id": "call00001", "name": "clock"},
        {"role": "assistant", "content": "SAY1"},
        _SECOND,
        {"role": "assistant", "content": "SAY2"},
    ],
}
"""What begins with SAY must be learnt, and nothing with READ. THINK is learnt, or else reported."""


def measure(data: Path, rounds: int) -> list[Table]:
    folder = Path(find_spec("trl").origin).with_name("chat_templates")  # type: ignore[union-attr, arg-type]
    paths = [path for path in sorted(folder.glob("*.jinja")) if "training" not in path.name]
    rows: list[list[Any]] = [["Chat", "right", "refused", "wrong"]]
    for name, messages in CHATS.items():
        verdicts = {path.stem: verdict(path.read_text(), messages) for path in paths}
        counts = Counter(verdicts.values())
        wrong = ", ".join(stem for stem, found in verdicts.items() if found == "wrong")
        rows.append([name, counts["right"], counts["refused"], wrong or 0])
    return [{"title": f"The learnt tokens under {len(paths)} chat templates", "rows": rows}]


def verdict(text: str, messages: list[Any]) -> str:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    # A token for each byte, so that no special token can hide an edge that is slightly off.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = text
    template, has_call = ChatTemplate(tokenizer, "2024-02-03"), "tool_calls" in str(messages)
    tools = {"tools": [{"type": "function", "function": _TOOL}]} if has_call else {}
    try:
        tokens, mask = template.encode_example(Conversation(read_messages(messages, ""), tools), "")
    except DataError:
        return "refused"
    learnt = tokenizer.decode([token for token, keep in zip(tokens, mask, strict=True) if keep])
    kinds = "SAY" if any("reasoning" in note for note in template.notes()) else "SAY|THINK"
    is_whole = all(word in learnt for word in re.findall(rf"(?:{kinds})\w+", str(messages)))
    return "right" if is_whole and not re.search("READ|(?<!to=)user", learnt, re.I) else "wrong"
