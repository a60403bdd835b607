"""A table is found in its file as a person would find it, and what is left out is said."""

import csv
import gzip
import io
import random
import re
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from utils.data.corpus import read_pieces
from utils.data.label_sets import find_separator, read_label_sets
from utils.data.options import DataError, ReadOptions
from utils.data.series import assign_roles, tidy
from utils.data.sources import resolve
from utils.data.tables import Table, read_table

pytestmark = [pytest.mark.quick, pytest.mark.oldest]


def read(content, expected=("y",), name="a.csv", **options):
    """The names and the rows, joined by bars, and the notes."""
    if content is not None:
        Path(name).write_text(content)
    table = read_table(name, ReadOptions(**options), expected)
    rows = [table.frame.columns, *table.frame.to_numpy()]
    return ["|".join(row) for row in rows], "\n".join(table.notes)


@pytest.mark.parametrize(
    ("content", "expected", "rows", "note"),
    [
        ("t,y\nday,kg\n1,2\n2,3\n", "y", ["t|y", "1|2", "2|3"], "line 1 to 2 as the header"),
        (
            ",north,,south,\nt,lo,hi,lo,hi\n1,2,3,4,5\n",
            "south hi",
            ["t|north lo|north hi|south lo|south hi", "1|2|3|4|5"],
            "line 1 to 2",
        ),
        (",a,a\n,x,y\nt,,\n1,2,3\n2,4,5\n", "a y", ["t|a x|a y", "1|2|3", "2|4|5"], "line 1 to 3"),
        ("land,2019,2020\na,1,2\n", "2020", ["land|2019|2020", "a|1|2"], ""),
        (
            "# a, b\n  t     y\n  1   2.5\n# c\n 10  -3.0\n",
            "y",
            ["t|y", "1|2.5", "10|-3.0"],
            "2 comm",
        ),
        ("Sales by day\n\nt y\n1 2\n2 3\n", "y", ["t|y", "1|2", "2|3"], "1 comment"),
        ("# t y\n1 2.5\n2 3.5\n", "y", ["t|y", "1|2.5", "2|3.5"], "spaces"),
        ("#t y\n#s m\n1 2.5\n2 3.5\n", "y", ["t|y", "1|2.5", "2|3.5"], "line 1 to 2"),
        ("t  x   y\n1      2\n2  17  3\n", "y", ["t|x|y", "1||2", "2|17|3"], "spaces"),
        ("#,y\n1,2\n# a note\n2,3\n", "y", ["#|y", "1|2", "2|3"], "1 comment"),
        ("text,y\n#sad,0\n#glad,1\n", "text", ["text|y", "#sad|0", "#glad|1"], ""),
        (
            'text,y\n"a, b",0\n"Good" film,1\n"open,2\n"6" nails, long",3\n"c\nd",4\n',
            "text",
            ["text|y", "a, b|0", '"Good" film|1', '"open|2', '6" nails, long|3', "c\nd|4"],
            "in 3 fields an odd quote is text, the first on line 3",
        ),
        ('text,y\n"a, b\nc",p\nd,q\n', "text", ["text|y", "a, b\nc|p", "d|q"], ""),
        ('text,y\n"a,0\nb,1\nc",0\n', "text", ["text|y", '"a|0', "b|1", 'c"|0'], "--multiline"),
        ("t,y\n1,2\n2,3\nTotal,5\n", "y", ["t|y", "1|2", "2|3"], "line 4.*--skip_footer"),
        (
            "k,t,y\nTotal,1,2\nb,1,1\nTotal,2,3\n",
            "y",
            ["k|t|y", "Total|1|2", "b|1|1", "Total|2|3"],
            "kept as data, the first on line 2",
        ),
        ("t,x,y\nJan 2024,1,2\nFeb 2024,,\n", "y", ["t|x|y", "Jan 2024|1|2", "Feb 2024||"], ""),
        (
            "text,x,y\na,1,2\nb,,\nsum,,\n",
            "text",
            ["text|x|y", "a|1|2", "b||", "sum||"],
            "kept as data",
        ),
        (
            "good\t1\nbad\t0\ntext\t1\nok\t1\n",
            "text",
            ["0|1", "good|1", "bad|0", "text|1", "ok|1"],
            "no header",
        ),
        ("good,pos\nbad,neg\n", "text", ["good|pos", "bad|neg"], "took line 1 as the header"),
        ("1,,,\n2,3,4,5\n3,4,5,6\n", "1", ["0|1|2|3", "1|||", "2|3|4|5", "3|4|5|6"], "no header"),
        ("t,y\n1,2\n\n2,3\nTotal,5\n", "y", ["t|y", "1|2", "2|3"], "line 5.*--skip_footer"),
        ('y\n1\n""\n3\n', "y", ["y", "1", "", "3"], ""),
    ],
)
def test_layouts(content, expected, rows, note):
    found, notes = read(content, [expected])
    assert found == rows and (re.search(note, notes) if note else not notes)


def test_settings_decide():
    assert read("t,y\n1,2\n2,3\nTotal,5\n", skip_footer=0)[0][-1] == "Total|5"
    assert read('t,y\n"a,0\nb,1\nc",0\n', multiline=True)[0] == ["t|y", "a,0\nb,1\nc|0"]
    with pytest.raises(DataError, match="no rows of data"):
        read("1,2\n3,4\n", skip_footer=2)
    with pytest.raises(DataError, match="--header"):
        read("0,1,2\n0.5,1.5,2.5\n", ["1"])


def test_merged_cells_and_percentages_in_a_workbook():
    book = openpyxl.Workbook()
    for row in (
        ["Report"],
        ["shop", "share", None],
        [None, "lo", "hi"],
        ["a", 0.07, 1],
        [None, 1, 2],
    ):
        book.active.append(row)
    for merged in ("A1:C1", "A2:A3", "B2:C2", "A4:A5"):
        book.active.merge_cells(merged)
    for cell, form in {"B4": "0.0%", "B5": "0%", "C4": '0"%"'}.items():
        book.active[cell].number_format = form
    book.save("a.xlsx")
    rows, notes = read(None, ["share lo"], "a.xlsx")
    assert rows == ["shop|share lo|share hi", "a|7%|1", "a|100%|2"] and "4 merged" in notes


def test_what_a_folder_or_an_archive_leaves_out_is_said():
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name in ("in/a.csv", "__MACOSX/in/._a.csv", "README.txt", "in/more/b.md"):
            archive.writestr(name, "t,y\n1,2\n")
        archive.extractall()
    notes = []
    assert [path.name for path in resolve("a.zip", ReadOptions(), notes=notes)] == ["a.csv", "b.md"]
    assert resolve("in", ReadOptions(), notes=notes) == [Path("in/a.csv")]
    assert "README.txt" in notes[1] and "more/" in notes[2] and "'in/**/*'" in notes[2]
    assert len(resolve("in/**/*", ReadOptions())) == 2


def test_a_corpus_in_a_legacy_encoding_is_refused_or_shown():
    def text(**options):
        return "".join(
            piece for piece, _ in read_pieces("a.txt", ReadOptions(**options), None, notes)
        )

    notes = []
    Path("a.txt").write_text("обычный текст " * 9, encoding="cp1251")
    with pytest.raises(DataError, match="--encoding"):
        text()
    assert text(encoding="cp1251").startswith("обычный")
    Path("a.txt").write_text("plain\n" * 2**18 + "a café", encoding="cp1252")
    assert text().endswith("café") and notes == [
        'read a.txt as cp1252, which gives "café" (--encoding)'
    ]


def test_one_sign_of_a_code_page_is_read_and_one_foreign_word_is_shown():
    Path("a.csv").write_text("date,y,½\n1,2,3\n", encoding="cp1252")
    assert read(None)[0] == ["date|y|½", "1|2|3"]
    Path("a.csv").write_text("text,y\nПривет,1\n", encoding="cp1251")
    assert 'cp1252, which gives "Ïðèâåò,1" (--encoding)' in read(None)[1]


def test_a_western_table_needs_no_letter_to_be_read():
    Path("a.csv").write_text("1,£5\n2,£7\n", encoding="cp1252")
    assert read(None)[0][1:] == ["1|£5", "2|£7"]


def test_a_tiny_western_table_is_not_taken_for_wide_text():
    Path("a.csv").write_text("text,y\n270°,1\n", encoding="cp1252")
    assert read(None)[0] == ["text|y", "270°|1"]


def test_the_encoding_of_a_long_file_is_judged_by_its_header_and_by_whole_characters():
    Path("a.csv").write_text("date,y\n" + "1,2\n" * 9000 + "1,–\n", encoding="cp1252")
    assert read(None)[0][-1] == "1|–"
    for name in ("text", "texts"):
        Path("a.csv").write_text(f"{name},y\n" + ("😀" * 99 + ",1\n\n") * 50, encoding="utf-16")
        assert read(None)[0][-1] == "😀" * 99 + "|1"


def save_somehow(rows, choose):
    """One of the ways in which people save a table. Returns the file's name."""
    kind = choose(["csv", "csv", "csv", "aligned", "xlsx", "jsonl", "parquet"])
    dates = choose(
        ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%y-%m-%d", "%d.%m.%y", "%d-%b-%Y", "%Y%m%d"]
    )
    signs = str.maketrans(",.", choose([",.", ".,"]))
    number = choose(["{:.2f}", "{:,.2f}", "{:.3f}", "${:,.2f}"])
    cells = [
        [f"{day:{dates}}", shop, "" if y is None else number.format(y).translate(signs)]
        for day, shop, y in choose([rows, rows[::-1], sorted(rows, key=lambda row: row[1])])
    ]
    names = choose([["date", "shop", "y"], ["DATE", "Shop", "Y"]])
    if kind in ("jsonl", "parquet"):
        frame = pd.DataFrame(cells, columns=names)
        frame.to_parquet("a") if kind == "parquet" else frame.to_json(
            "a", orient="records", lines=True
        )
        return Path("a").rename(f"a.{kind}")
    if kind == "aligned":
        lines = [f"{a:12}{b:16}{c:>12}" for a, b, c in [names, *cells]]
        Path("a.txt").write_text("\n".join(["# Sales, by shop", *lines]), encoding="utf-8")
        return "a.txt"
    above = choose([[], [["Sales report"], []], [["Exported", "by the till"], []]])
    below = choose([[], [["Total", "", "99"]], [[], ["Source: the till"]]])
    grid = [*above, names, *choose([[], [["", "", "EUR"]]]), *cells, *below]
    if kind == "xlsx":
        book = openpyxl.Workbook()
        for row in grid:
            book.active.append(row)
        book.save("a.xlsx")
        return "a.xlsx"
    text = io.StringIO()
    quoting, end = choose([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), choose(["\n", "\r\n", "\r"])
    csv.writer(text, delimiter=choose(",;\t|"), quoting=quoting, lineterminator=end).writerows(grid)
    content = text.getvalue().encode(choose(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    name = choose(["a.csv", "a.csv.gz", "a.zip"])
    if name == "a.zip":
        with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.csv", content)
    else:
        Path(name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    return name


@pytest.mark.parametrize("count", [20, pytest.param(70, marks=pytest.mark.slow)])
def test_a_table_reads_back_the_same_however_it_was_saved_or_is_refused_with_its_cause(count):
    refused = 0
    for seed in range(count):
        chance = random.Random(seed)
        start = pd.Timestamp("1995-01-01") + pd.Timedelta(days=chance.randrange(11_000))
        rows = [
            (day, shop, None if chance.random() < 0.1 else chance.randrange(300_000) / 100)
            for day in pd.date_range(start, periods=chance.choice([8, 25, 45]))
            for shop in ("Café,Nord", 'Süd-"2"')
        ]
        try:
            table = read_table(str(save_somehow(rows, chance.choice)), ReadOptions(), ["y"])
            found = tidy(table, assign_roles(table, "y", [], [], None))
        except DataError as error:
            assert any(flag in str(error) for flag in ("Set --day_first", "Set --date_order")), seed
            refused += 1
            continue
        values = [None if pd.isna(y) else y for y in found["n0"]]
        read_back = list(zip(found["time"], found["series"], values, strict=True))
        assert read_back == sorted(rows, key=lambda row: row[1]), seed
    assert refused <= count / 5


@pytest.mark.parametrize(
    ("cell", "encodings"),
    [
        ("270°", ["cp1252", "utf-8"]),
        ("199 €", ["cp1252", "utf-8"]),
        ("die Größe ist ÄÖÜß", ["cp1252", "utf-16-le"]),
        ("it\x92s fine here", ["utf-8", "utf-8-sig"]),
        ("très bien ★", ["utf-16-le", "utf-16-be"]),
        ("天气很好" * 2200, ["utf-8"]),
    ],
    ids=lambda value: ascii(value[:4]),
)
def test_text_that_the_library_finds_messy_is_read_all_the_same(cell, encodings):
    for encoding in encodings:
        Path("a.csv").write_text("text,y\n" + f"{cell},1\n" * 40, encoding=encoding)
        assert read(None)[0][-1] == f"{cell}|1"


def test_no_input_is_taken_for_a_second_row_of_names():
    Path("a.csv").write_text("text,label\nso so,unrated\ngood,5\nbad,1\n")
    table = read_table("a.csv", ReadOptions(), ["text", "label"], keep_empty_rows=True)
    assert table.text("text").tolist() == ["so so", "good", "bad"]


@pytest.mark.parametrize("form", ["h:mm", "[h]:mm"])
def test_a_workbook_s_day_may_end_at_24(form):
    book = openpyxl.Workbook()
    for row in (["time", "y"], [23 / 24, 1], [1, 2]):
        book.active.append(row)
    book.active["A2"].number_format = book.active["A3"].number_format = form
    book.save("a.xlsx")
    assert read(None, name="a.xlsx")[0][1:] == ["23:00:00|1", "24:00:00|2"]


@pytest.mark.parametrize("orient", ["columns", "split"])
def test_dates_that_index_a_json_table_are_a_column(orient):
    frame = pd.DataFrame({"y": [4, 2, 1]}, pd.date_range("2023", periods=3)[::-1])
    frame.to_json("a.json", orient=orient, date_format="iso")
    table = read_table("a.json", ReadOptions(), ["y"])
    assert tidy(table, assign_roles(table, "y", [], [], None))["n0"].tolist() == [1, 2, 4]
    frame.reset_index(drop=True).to_json("a.json", orient=orient)
    assert list(read_table("a.json", ReadOptions()).frame) == ["y"]


def test_lists_of_labels_as_programs_write_them():
    def labels(*cells):
        cells = pd.Series(cells)
        table = Table("a.csv", pd.DataFrame(), ReadOptions())
        return read_label_sets(cells, find_separator(table, "label", cells))

    assert labels("[ 0 12]", "[1]") == [["0", "12"], ["1"]]
    assert labels("['a b' 'c']", "['c']") == [["a b", "c"], ["c"]]
    assert labels("0,2", "0", "2", "2.0")[-1] == ["2"]
    assert labels("[0, 1, 0]", "[1, 0, 0]") == [["[0, 1, 0]"], ["[1, 0, 0]"]]
    with pytest.raises(DataError, match="flags"):
        labels("[0, 1, 0]", "[1, 0, 1]")


def test_an_archive_says_what_it_joins_and_another_kind_is_refused():
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name in ("train.csv", "test.csv", ".ipynb_checkpoints/train-checkpoint.csv"):
            archive.writestr(name, "t,y\n1,2\n")
    notes = []
    assert len(resolve("a.zip", ReadOptions(), notes=notes)) == 2
    assert "joined 2 files of a.zip: test.csv, train.csv" in notes[0]
    for name in ("a.tar.gz", "a.csv.bz2"):
        pd.DataFrame({"t": [1], "y": [2]}).to_csv(name, index=False)
        with pytest.raises(DataError, match="Unpack it"):
            read(None, name=name)
