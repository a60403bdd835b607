"""What was once misread in silence gives the right result, or a question that names the flag."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from utils.data.conversations import drop_bad_records, read_conversations, read_preferences
from utils.data.label_sets import find_separator
from utils.data.labelled_text import find_label_column, find_text_columns, hold_out_label_sets
from utils.data.options import DataError, ReadOptions
from utils.data.series import assign_roles, tidy
from utils.data.tables import Table, read_table

pytestmark = [pytest.mark.quick, pytest.mark.oldest]
HOURS = pd.date_range("2024-01-01", periods=96, freq="h")


def table_of(content, name="a.csv", expected=("y",), layout=(), **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(name, ReadOptions(**options), expected, layout=layout)


def series(columns, time=(), key=None, **options):
    """The target y counts the rows of the file."""
    frame = pd.DataFrame(columns)
    table = table_of(frame.assign(y=frame.index**2).to_csv(index=False), **options)
    roles = assign_roles(table, "y", [], list(time), key)
    return np.sqrt(tidy(table, roles)["n0"]).astype(int).tolist(), roles


def records(*rows):
    return table_of("".join(json.dumps(row) + "\n" for row in rows), "a.jsonl")


@pytest.mark.parametrize(
    "oldest_first",
    [
        [f"{year}/{year + 1}" for year in range(1990, 2020)],
        [f"{year}-{month:02}" for year in (19, 20, 21) for month in range(1, 13)],
        [f"K{quarter} {year}" for year in range(10, 20) for quarter in range(1, 5)],
        [f"{hour:%H:%M}" for hour in HOURS],
        [f"{hour:%-I %p}" for hour in HOURS],
        [f"{month:%B}" for month in pd.date_range("2020", periods=30, freq="MS")],
        [f"{m} {y}" for y in range(2016, 2022) for m in ("Januar", "Mai", "Juni", "Dezember")],
        [step / 2 for step in range(40)],
        list(range(40)),
    ],
    ids=lambda values: str(values[1]),
)
def test_a_column_that_runs_backwards_is_a_question(oldest_first):
    in_order = list(range(len(oldest_first)))
    assert series({"x": oldest_first})[0] == in_order
    with pytest.raises(DataError, match='"x" runs steadily backwards.*--time_column reverse'):
        series({"x": oldest_first[::-1]})
    assert series({"x": oldest_first[::-1]}, ["reverse"])[0] == in_order[::-1]
    assert series({"x": oldest_first[::-1]}, ["none"])[0] == in_order
    assert series({"x": oldest_first[::-1]}, legacy_reading=True)[0] == in_order


def test_a_measurement_that_wanders_is_no_question():
    generator = np.random.default_rng(0)
    columns = {
        "a": generator.normal(size=60).cumsum().round(2),
        "b": generator.integers(5, size=60),
    }
    assert series(columns)[1].numbers == ["y", "a", "b"]


@pytest.mark.parametrize(("name", "spelling"), [("clock", "%-I:%M"), ("hour", "%-I")])
def test_am_and_pm_in_a_column_of_their_own(name, spelling):
    spellings = {"date": "%Y-%m-%d", name: spelling, "half": "%p"}
    found, roles = series({k: [f"{h:{v}}" for h in HOURS[::-1]] for k, v in spellings.items()})
    assert found == list(range(96))[::-1] and roles.time == list(spellings)


@pytest.mark.parametrize("values", [range(24), range(1, 25), range(0, 24, 6), range(8, 18)])
def test_a_key_that_may_be_the_hour_is_a_question(values):
    dates = pd.date_range("2024", periods=8).repeat(len(values))
    columns = {"date": dates, "uur": list(values) * 8}
    with pytest.raises(DataError, match="--time_column date uur.*--series_column uur"):
        series(columns)
    assert series(columns, ["date", "uur"])[0] == list(range(len(dates)))
    assert series(columns, key="uur")[1].series == "uur"
    assert series({"date": dates, "store": list(values) * 8})[1].series == "store"


def test_a_steady_value_near_a_billion_is_a_time_only_by_its_name_or_its_steps():
    growing = 1_300_000_000 + np.arange(30) ** 2 * 7919
    assert series({"population": growing})[1].numbers == ["y", "population"]
    assert series({"created_at": growing})[1].time == ["created_at"]
    assert series({"x": 1_700_000_000 + 3600 * np.arange(30)})[1].time == ["x"]


@pytest.mark.parametrize("name", ["a.xlsx", "a.json"])
def test_a_stored_number_is_not_read_again_as_text(name):
    frame = pd.DataFrame({"y": [1.001, 1.25, "2,5"], "z": ["3,5", "1,25", "2,5"]})
    frame.to_excel(name, index=False) if name.endswith("x") else frame.to_json(
        name, orient="records"
    )
    table = read_table(name, ReadOptions(), ["y"])
    rows = tidy(table, assign_roles(table, "y", [], [], None))
    assert rows["n0"].tolist() == [1.001, 1.25, 2.5] and rows["n1"].tolist() == [3.5, 1.25, 2.5]


def test_an_empty_column_of_a_later_file_keeps_its_number():
    training = table_of(",1,2,a,\n,3,4,b,\n", expected=["1"])
    later = table_of(",,5,c,\n,,6,d,\n", expected=["1"], layout=training.layout)
    assert training.text("1").tolist() == ["2", "4"] and later.text("1").tolist() == ["5", "6"]
    filled = table_of("9,1,5,c,\n9,3,6,d,\n", expected=["1"], layout=training.layout)
    assert filled.text("1").tolist() == ["5", "6"]


@pytest.mark.parametrize("sign", [",", "\t", " "])
def test_rs_row_names(sign):
    lines = ['"x"|"y"', *(f'"{n}"|{n * 7 % 5}|{n}.5' for n in range(1, 9))]
    table = table_of("\n".join(lines).replace("|", sign))
    assert table.text("y").tolist() == [f"{n}.5" for n in range(1, 9)]


def test_a_decimal_comma_in_a_csv_file_is_not_taken_for_row_names():
    with pytest.raises(DataError, match="more fields"):
        table_of("x,y\na,1,5\nb,2,5\nc,3,5\n")


def test_short_answers_above_one_number_are_no_header():
    table = table_of(
        "question,answer\nWhat?,cat\nSay,hi\nBoth?,two\n1+1,2\n", expected=["question"]
    )
    assert len(table.frame) == 4


def test_wide_text_without_a_byte_order_mark():
    table = table_of(
        ("こんにちは世界、今日はいい天気です。\n" * 9).encode("utf-16-le"), "a.txt", ["text"]
    )
    assert table.text("text").iloc[0] == "こんにちは世界、今日はいい天気です。"


def test_labels_with_spaces_between_them():
    def separator(*cells):
        return find_separator(Table("a", pd.DataFrame(), ReadOptions()), "y", pd.Series(cells))

    assert separator("news", "sport", "tech", "news sport", "sport tech") == " "
    assert separator("Science", "Fiction", "Science Fiction") == "none"
    assert separator("good", "very good", "bad", "very bad") == "none"
    assert separator("card lost", "card arrival", "refund") == "none"
    with pytest.raises(DataError, match="--label_separator ' '"):
        separator("a b", "a c", "b c d", "a b c", "c d", "a")


def test_the_hold_out_of_several_labels_is_unbiased():
    generator = np.random.default_rng(0)
    sets = [sorted(set(generator.choice(list("abcdefghijklmn"), 1 + n % 5))) for n in range(2000)]
    held, sizes = hold_out_label_sets(sets, 0.2), np.array(list(map(len, sets)))
    assert held.sum() == 400 and sizes[held].mean() == pytest.approx(sizes.mean(), abs=0.1)


def test_the_columns_of_texts_and_of_the_label():
    def columns(given=None, **named):
        frame = pd.DataFrame(
            {name: [text.format(n) for n in "abcdef"] for name, text in named.items()}
        )
        table = Table("a", frame, ReadOptions())
        texts = find_text_columns(table, None, given)
        return texts, find_label_column(table, given, texts)

    prose = "it is {} long story"
    assert columns(title="News {}", text=prose, label="x") == (["title", "text"], "label")
    assert columns(a=prose, b=prose, c="x") == (["a", "b"], "c")
    assert columns(s1=prose, s2=prose, id="{}", label="x") == (["s1", "s2"], "label")
    assert columns(text=prose, label="{}", label_text="is {} too") == (["text"], "label")
    assert columns(said="hi {}", intent="a_very_long_name") == (["said"], "intent")
    assert columns(text=prose, user="Ann Lee of {}", label="{}") == (["text"], "label")
    assert columns("intent", said="hi {}", intent="a_very_long_name") == (["said"], "intent")
    with pytest.raises(DataError, match="--text_column summary,body"):
        columns(title=prose, summary=prose, body=prose, label="x")
    with pytest.raises(DataError, match="a column of their own"):
        columns("text", text=prose)


def test_records_that_are_marked_as_bad_are_left_out_or_a_question():
    table = records(*({"prompt": "a", "completion": str(n), "label": n < 2} for n in range(3)))
    drop_bad_records(table, None, [])
    assert table.text("completion").tolist() == ["0", "1"] and "left out 1 rows" in table.notes[-1]
    table = records(*({"prompt": "a", "response": "b", "label": n} for n in range(2)))
    with pytest.raises(DataError, match="--keep_column label.*--keep_column none"):
        drop_bad_records(table, None, [])
    drop_bad_records(table, "label", [])
    assert len(table.frame) == 1


@pytest.mark.parametrize(
    ("start", "prompt"),
    [
        ("\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant: ", ["a", "b", "c"]),
        ("Q: Twice two?\n", ["Q: Twice two?"]),
    ],
)
def test_preferences_as_whole_texts(start, prompt):
    table = records({"chosen": start + "It is 4", "rejected": start + "It is 5"})
    ((_, _, chats),) = read_preferences(table, None, "chosen", "rejected")
    for chat, answer in zip(chats, ("It is 4", "It is 5"), strict=True):
        assert [message["content"] for message in chat] == [*prompt, answer]
        assert chat.learnt_turns() == [len(prompt)]


def test_responses_that_begin_alike_give_no_prompt_where_another_column_may():
    table = records({"problem": "Capital?", "chosen": "It is Paris", "rejected": "It is Lyon"})
    with pytest.raises(DataError, match="--prompt_column"):
        list(read_preferences(table, None, "chosen", "rejected"))


def test_a_part_of_a_message_may_call_its_text_value():
    messages = [{"role": "user", "content": [{"type": "text", "value": "hi"}]}]
    ((_, _, chat),) = read_conversations(records({"messages": messages}), None, None, False)
    assert chat[0]["content"] == "hi"
