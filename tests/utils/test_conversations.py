"""From a record to the tokens that are learnt. The expected texts are spelt out in full."""

import json

import pandas as pd
import pytest

from tiny_models import TEMPLATE, make_tokenizer, write_records
from utils.data.chat_template import ChatTemplate
from utils.data.conversations import read_conversations, read_preferences
from utils.data.options import DataError, ReadOptions
from utils.data.tables import read_table

pytestmark = pytest.mark.quick

ASK = "{% if add_generation_prompt %}<assistant>{% endif %}"
TOOLS = (
    "{% for t in tools or [] %}<tool {{ t.function.name }}>{% endfor %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls %}"
    "{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}</s>{% endfor %}" + ASK
)
# Each of these does what the named family's template does.
QWEN3 = (
    "{% for m in messages %}<{{ m.role }}>{% if loop.last and m.role == 'assistant' %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content.split('</think>')[-1] }}"
    "<|end|>{% endfor %}" + ASK
)
R1 = QWEN3.replace(ASK, "{% if add_generation_prompt %}<assistant><think>{% endif %}")
GPT_OSS = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endfor %}" + ASK
)
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|end|>{% endfor %}"
PHI = TURNS + "{{ '<assistant>' if add_generation_prompt else '<|eos|>' }}"
ALWAYS_ASKS = TURNS + "<assistant>"
PARTS = TURNS.replace("m.content", "m.content[0]['text']") + ASK


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(*texts):
    return [turn(("user", "assistant")[n % 2], text) for n, text in enumerate(texts)]


def shown(record, template=TEMPLATE, path=None):
    """The text with the learnt part in [[ ]], and all that is said about the record."""
    marker = ChatTemplate(make_tokenizer(template), date="2024-02-03")
    table = read_table(path or write_records("one.jsonl", [record]), ReadOptions())
    _, place, conversation = list(read_conversations(table, None, None, needs_response=True))[0]
    text = marker.show(*marker.encode_example(conversation, place))
    return text.replace("</s>\\n", "|").replace("]]\\n", "]]"), [*marker.notes(), *table.notes]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": [turn("User", "a"), turn("ASSISTANT", "b")]}, "<user>a|"),
        ({"prompt": chat("a"), "completion": [turn("assistant", "b")]}, "<user>a|"),
        ({"prompt": chat("a", "x", "c"), "completion": "b"}, "<user>a|<assistant>x|<user>c|"),
        ({"prompt": str(chat("a")), "completion": "b"}, "<user>a|"),
        ({"question": "a", "context": "c", "input": "i", "answer": "b"}, "<user>a\\n\\ni\\n\\nc|"),
        ({"system": "s", "messages": chat("a", "b")}, "<system>s|<user>a|"),
        ({"messages": chat([{"type": "text", "text": t} for t in "xy"], "b")}, "<user>xy|"),
        (
            {"instruction": "a", "history": [["h", "i"]], "output": "b"},
            "<user>h|<assistant>[[i</s>]]<user>a|",
        ),
        (
            {"messages": [*chat("a"), turn("assistant", "x", weight=0), *chat("c", "b")]},
            "<user>a|<assistant>x|<user>c|",
        ),
    ],
)
def test_each_field_is_used(record, expected):
    assert shown(record) == (f"{expected}<assistant>[[b</s>]]", [])


def test_code_keeps_its_indentation():
    record = {"prompt": "  def f():\n    x = 1\n", "completion": "    return x"}
    assert shown(record, None)[0] == "  def f():\\n    x = 1\\n[[    return x</s>]]"


CALL = {"function": {"name": "f", "arguments": '{"x": 1}'}}
WITH_A_CALL = {
    "tools": [{"name": "f"}],
    "messages": [*chat("a"), turn("assistant", None, tool_calls=[CALL]), turn("tool", "9")],
}


def test_a_tool_call_is_learnt_however_it_is_stored():
    said = [("human", "a"), ("function_call", json.dumps(CALL["function"])), ("observation", "9")]
    sharegpt = {
        "tools": json.dumps([{"name": "f"}]),
        "conversations": [{"from": who, "value": text} for who, text in said],
    }
    first, other = (json.loads(json.dumps(WITH_A_CALL)) for _ in range(2))
    first["messages"][1]["tool_calls"][0]["function"]["arguments"] = {"x": 1}
    other["messages"][1]["tool_calls"][0]["function"]["arguments"] = {"y": 2}
    pd.DataFrame([first, other]).to_parquet("calls.parquet")  # which gives the first a y too
    expected = '<tool f><user>a</s><assistant>[[f{"x": 1}</s>]]<tool>9</s>', []
    assert shown(WITH_A_CALL, TOOLS) == shown(sharegpt, TOOLS) == expected
    assert shown(None, TOOLS, "calls.parquet") == expected


@pytest.mark.parametrize(
    ("template", "first", "last"),
    [
        (QWEN3, "[[<b><|end|>]]", "[[<think></think>d<|end|>]]"),
        (R1, "[[<b><|end|>]]", "<think>[[</think>d<|end|>]]"),
        (GPT_OSS, "[[<b><|end|>]]", "[[d<|return|>]]"),
        (PHI, "[[<b><|end|>]]", "[[d<|end|><|eos|>]]"),
        (ALWAYS_ASKS, "[[<b><|end|>]]", "[[d<|end|>]]<assistant>"),
        (PARTS, "[[<b><|end|>]]", "[[d<|end|>]]"),
    ],
    ids=["qwen3", "r1", "gpt-oss", "phi", "always asks", "parts"],
)
def test_responses_are_found_where_a_template_rewrites_turns(template, first, last):
    expected = f"<user><b><|end|><assistant>{first}<user>d<|end|><assistant>{last}"
    assert shown({"messages": chat("<b>", "<b>", "d", "d")}, template) == (expected, [])


@pytest.mark.parametrize(
    ("record", "template", "word"),
    [
        ({"messages": chat("a", "<think>r</think>b", "c", "d")}, QWEN3, "strips the reasoning"),
        ({"prompt": "a", "response": "b", "reasoning_content": "r"}, TEMPLATE, "reasoning"),
        ({"messages": chat("a", "b"), "tools": [{"name": "f"}]}, TEMPLATE, "ignores tools"),
        ({"messages": [turn("user", "a", name="Al"), turn("assistant", "b")]}, None, "name"),
        ({"messages": [turn("asistant", "x"), *chat("a", "b")]}, TEMPLATE, "no usual role"),
        ({"messages": chat("a", "b"), "score": 3}, TEMPLATE, "not used: score"),
    ],
)
def test_a_field_that_goes_unused_is_named(record, template, word):
    (note,) = shown(record, template)[1]
    assert word in note


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (WITH_A_CALL, "line 1: the chat template leaves out tool_calls"),
        ({"messages": chat([{"type": "image", "url": "x"}], "b")}, "only text"),
        ({"messages": [*chat("a"), turn("assistant", "b", weight=0.5)]}, "weight is 1"),
        ({"messages": chat("a", [{"type": "thinking", "text": "x"}])}, "reasoning_content"),
        ({"messages": chat("a", "b"), "chat_template_kwargs": {"tokenize": 1}}, "cannot set"),
        ({"prompt": "a", "response": "b", "history": ["c"]}, "history must"),
    ],
)
def test_what_would_be_learnt_wrongly_is_refused(record, words):
    with pytest.raises(DataError, match=words):
        shown(record)


def test_a_template_gets_the_date_that_it_is_given():
    dated = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}" + TEMPLATE
    assert shown({"messages": chat("a", "b")}, dated)[0].startswith("03 Feb 2024<user>a")


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": chat("a", "x", "c"), "chosen": "b", "rejected": [turn("assistant", "z")]},
        {"prompt": "a", "chosen": chat("a", "x", "c", "b"), "rejected": chat("a", "x", "c", "z")},
        {"prompt": "c", "history": [["a", "x"]], "chosen": "b", "rejected": "z"},
    ],
)
def test_of_a_pair_only_the_last_responses_count(record):
    template = ChatTemplate(make_tokenizer(TURNS + ASK))
    table = read_table(write_records("pair.jsonl", [record]), ReadOptions())
    ((_, place, pair),) = read_preferences(table, None, "chosen", "rejected")
    asked = "<user>a<|end|><assistant>x<|end|><user>c<|end|><assistant>"
    texts = [template.show(*template.encode_example(each, place)) for each in pair]
    assert texts == [f"{asked}[[b<|end|>]]", f"{asked}[[z<|end|>]]"]


def test_a_pair_whose_prompts_differ_is_refused():
    record = {"prompt": "a", "chosen": chat("a", "b"), "rejected": chat("a ", "z")}
    table = read_table(write_records("pair.jsonl", [record]), ReadOptions())
    with pytest.raises(DataError, match="differ in message 1"):
        list(read_preferences(table, None, "chosen", "rejected"))


def calling(call, result="9"):
    said = turn("assistant", None, tool_calls=[call])
    return {"messages": [*chat("a"), said, turn("tool", result)]}


@pytest.mark.parametrize("name", ["parameters", "args", "input"])
def test_a_call_keeps_arguments_that_have_another_name(name):
    assert '[[f{"x": 1}</s>]]' in shown(calling({"name": "f", name: {"x": 1}}), TOOLS)[0]


def test_a_call_whose_arguments_cannot_be_found_is_refused():
    assert "[[f{}</s>]]" in shown(calling({"name": "f", "id": "1"}), TOOLS)[0]
    with pytest.raises(DataError, match='needs a "name" and "arguments"'):
        shown(calling({"name": "f", "kwargs": {"x": 1}}), TOOLS)


@pytest.mark.parametrize("result", [["x", "y"], [{"text": "x", "url": "y"}], [1, 2], []])
def test_a_tools_result_that_is_a_list_stays_one(result):
    assert shown(calling(CALL, result), TOOLS)[0].endswith(f"<tool>{json.dumps(result)}</s>")
    parts = [{"type": "text", "text": text} for text in "xy"]
    assert shown(calling(CALL, parts), TOOLS)[0].endswith("<tool>xy</s>")


def test_a_response_that_is_a_whole_chat_does_not_repeat_the_prompt():
    expected = "<user>a|<assistant>[[b</s>]]"
    assert shown({"prompt": "a", "response": chat("a", "b")})[0] == expected
    whole = [turn("system", "s"), *chat("a", "b")]
    assert shown({"prompt": "a", "response": whole})[0] == f"<system>s|{expected}"
    longer = {"prompt": chat("c", "x", "a"), "response": chat("c", "x", "a", "b")}
    assert shown(longer)[0] == f"<user>c|<assistant>x|{expected}"
    with pytest.raises(DataError, match="another prompt"):
        shown({"prompt": "c", "response": chat("a", "b")})


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"prompt": " ", "response": "b"}, "a user's message is empty in 1 records"),
        ({"messages": chat("a", None, "c", "d")}, "a response is empty"),
        ({"prompt": chat("a", "x"), "response": "b"}, "ends with an assistant's message"),
    ],
)
def test_a_turn_that_looks_like_a_mistake_is_named(record, words):
    (note,) = shown(record)[1]
    assert words in note


def test_a_context_beside_whole_chats_is_named():
    record = {"context": "c", "chosen": chat("a", "b"), "rejected": chat("a", "z")}
    table = read_table(write_records("pair.jsonl", [record]), ReadOptions())
    list(read_preferences(table, None, "chosen", "rejected"))
    assert table.notes == ["context is not used where chosen and rejected are whole chats"]


def test_a_prompt_keeps_the_turns_that_the_responses_do_not_repeat():
    record = {"prompt": chat("a", "b", "c"), "chosen": chat("c", "y"), "rejected": chat("c", "z")}
    table = read_table(write_records("pair.jsonl", [record]), ReadOptions())
    ((_, _, chats),) = read_preferences(table, None, "chosen", "rejected")
    assert ["".join(m["content"] for m in each) for each in chats] == ["abcy", "abcz"]
    assert not table.notes
