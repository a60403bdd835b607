"""A file as people really save it reads like a clean one, and a broken one is named."""

import gzip
import http.server
import json
import os
import threading
from functools import partial
from pathlib import Path

import pandas as pd
import pytest

from harness import on_ranks
from utils.data import tables
from utils.data.options import DataError, ReadOptions
from utils.data.report import Problem
from utils.data.series import assign_roles, tidy
from utils.data.sources import resolve
from utils.data.tables import read_table

pytestmark = [pytest.mark.quick, pytest.mark.oldest]

CLEAN = "date,sales,shop\n2024-01-12,1234.5,Café\n2024-01-13,,NA\n2024-01-14,-2.25,Café\n"
EXPECTED = [
    ["2024-01-12", 1234.5, "Café"],
    ["2024-01-13", None, "NA"],
    ["2024-01-14", -2.25, "Café"],
]
LINES = CLEAN.splitlines()


def read(source, target="sales", **options):
    table = read_table(str(source), ReadOptions(**options), [target])
    rows = tidy(table, assign_roles(table, target, [], [], None))
    return [
        [str(row.time).removesuffix(" 00:00:00"), None if pd.isna(row.n0) else row.n0, row.c0]
        for row in rows.itertuples()
    ]


def write(content, name="table.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def dated(spelling):
    text = CLEAN
    for day in pd.date_range("2024-01-12", periods=3):
        text = text.replace(f"{day:%Y-%m-%d}", f'"{day:{spelling}}"')
    return text


SAVED = {
    "clean": CLEAN,
    **{
        encoding: CLEAN.encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")
    },
    "gzip": gzip.compress(CLEAN.encode()),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "sep hint": "sep=|\n" + CLEAN.replace(",", "|"),
    "thousands": CLEAN.replace("1234.5", '"$1,234.50"').replace("-2.25", "(2.25)"),
    "spaced thousands": CLEAN.replace("1234", "1\u00a0234").replace("-2.", "−2."),
    "title and note": "Sales report, 2024\n\n" + CLEAN + "\nSource: the till\n",
    "blank rows and columns": ",,,,\n".join(line + ",,\n" for line in LINES),
    "stray spaces and case": CLEAN.replace("date,sales,shop", " Date ,SALES, Shop").replace(
        ",C", " , C"
    ),
    "newest first": "\n".join([LINES[0], *LINES[:0:-1]]),
    "total row": CLEAN + "Total,1232.25,\n",
    "wide digits, combining accent, NUL": CLEAN.replace("12", "１２")
    .replace("-１２", "-12")
    .replace("é", "e\u0301\0"),
    "repeated header": "\n".join([*LINES[:2], LINES[0], *LINES[2:]]),
    "gap words": CLEAN.replace(",,", ",#N/A,"),
    "row numbers": "\n".join(f"{n or ''},{line}" for n, line in enumerate(LINES)),
    **{
        s: dated(s)
        for s in ("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%b %d, %Y", "%d-%b-%y", "%Y/%m/%d", "%Y%m%d")
    },
    **{s: dated(s) for s in ("%A, %d %B %Y", "%m/%d/%Y %I:%M %p", "%Y-%m-%dT01:00:00+01:00")},
    "parts": CLEAN.replace("date", "Year,Month,Day").replace("2024-01-", "2024,Jan,"),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_csv_file_however_it_was_saved(way):
    assert read(write(SAVED[way])) == EXPECTED


@pytest.mark.parametrize(
    "name", ["a.json", "a.jsonl", "a.parquet", "a.xlsx", "wrapped.json", "a.jsonl.gz"]
)
def test_other_formats(name):
    frame = pd.DataFrame(EXPECTED, columns=LINES[0].split(","))
    if name == "wrapped.json":
        write(json.dumps({"count": 3, "rows": json.loads(frame.to_json(orient="records"))}), name)
    elif "json" in name:
        frame.to_json(name, orient="records", lines="jsonl" in name)
    else:
        frame["date"] = pd.to_datetime(frame["date"])
        frame.to_parquet(name) if "parquet" in name else frame.to_excel(
            name, startrow=2, startcol=1, index=False
        )
    assert read(name) == EXPECTED


def test_globs_sentinels_and_no_header():
    write("\n".join(LINES[:3]).replace(",,", ",-999.0,"), "part2.csv")
    write("SHOP,date,sales\nCafé,2024-01-14,-2.25", "part10.csv")
    assert read("part*.csv", missing_values=["-999"]) == EXPECTED
    assert read(write("\n".join(LINES[1:])), target="1") == EXPECTED


@pytest.mark.parametrize(
    ("content", "name", "texts"),
    [
        (
            '"Open quote\t0\nplain\t1\nclose it"\t0\n',
            "a.tsv",
            ['"Open quote', "plain", 'close it"'],
        ),
        ('"Good" film\t0\nsay "no\t1\n', "a.tsv", ['"Good" film', 'say "no']),
        (
            'text,label\n"two\r\nlines, ""quoted""",0\nNA,1\nnull,0\n',
            "a.csv",
            ['two\nlines, "quoted"', "NA", "null"],
        ),
        ("a\u0085b\u2028c\t0\nd\t1\n", "a.txt", ["a\u0085b\u2028c", "d"]),
        ("One, two.\n\nThree, four.\n", "a.txt", ["One, two.", "Three, four."]),
        ("fine,pos\nawful,neg\ngreat,pos\n", "a.csv", ["fine", "awful", "great"]),
    ],
)
def test_text_stays_as_it_was_written(content, name, texts):
    table = read_table(write(content, name), ReadOptions())
    assert table.text(table.frame.columns[0]).tolist() == texts


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (
            CLEAN.replace("2024-01-1", "01/0")
            .replace(",1234", "/24,1234")
            .replace(",,", "/24,,")
            .replace(",-", "/24,-"),
            "line 2.*--day_first",
        ),
        ("date;sales;shop\n2024-01-12;1,234;a\n2024-01-13;2,500;b\n", "line 2.*--decimal"),
        (CLEAN.replace("-2.25", "lots"), 'line 4, column "sales".*--missing_values'),
        (CLEAN.replace("01-14", "02-31"), "line 4.*not a date"),
        (CLEAN.replace("NA", "N,A"), "line 3, has more fields"),
        (CLEAN.replace("NA", '"N,A'), "line 3: a quote"),
        (CLEAN.replace("sales", "sale"), "Its columns are: date, sale, shop"),
        (CLEAN.replace("shop", "Sales"), "two columns"),
        pytest.param(
            CLEAN.encode() * 300 + b"1,1,\xff\n", "line 1201.*--encoding", id="stray byte"
        ),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cannot be read"),
        (b"PAR1 and no more", "Parquet"),
        (b"\x80\x04\x95\x00\x01pickle", "not text"),
        ("", "empty"),
        (LINES[0], "empty"),
    ],
)
def test_an_ambiguous_or_broken_file_is_named(content, words):
    with pytest.raises(DataError, match=rf"table\.csv.*{words}"):
        read(write(content))


def test_a_dropped_row_is_counted_and_a_large_file_is_refused(monkeypatch):
    table = read_table(write(CLEAN + ",5,Café\n"), ReadOptions())
    tidy(table, assign_roles(table, "sales", [], [], None))
    assert "left out 1 rows without a time, the first on line 5" in table.notes
    monkeypatch.setattr(tables, "MAX_BYTES", 1000)
    with pytest.raises(DataError, match="more than"):
        read(write(gzip.compress(CLEAN.encode() * 100)))


def test_a_url_is_cached_and_follows_its_file():
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=Path.cwd())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{write(CLEAN)}"
        assert read(url) == EXPECTED
        write(CLEAN.replace("1234", "7"))
        os.utime("table.csv", (2**32, 2**32))
        resolve(url, ReadOptions(), refresh=True)
        with pytest.raises(DataError, match="404"):
            read(url + "x")
        server.shutdown()
    assert read(url)[0][1] == 7.5
    notes = []
    resolve(url, ReadOptions(), refresh=True, notes=notes)
    assert isinstance(notes[0], Problem) and "Using the copy" in notes[0]


def read_from_datasets():
    import datasets

    labels = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"])
    )
    rows = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]}, labels)
    datasets.DatasetDict(train=rows, test=rows.select([1])).save_to_disk("saved")
    Path("plain").mkdir()
    write("text,label\nc,no\n", "plain/test.csv")
    with pytest.raises(DataError, match="Hugging Face data set"):
        read_table("no/such-set", ReadOptions())
    return [
        read_table(name, ReadOptions()).frame.values.tolist()
        for name in ("saved", "hf:saved:test", "hf:plain:test")
    ]


def test_hugging_face_data_sets():
    assert on_ranks(1, read_from_datasets).ok().results[0] == [
        [["a", "yes"], ["b", "no"]],
        [["b", "no"]],
        [["c", "no"]],
    ]


def test_a_run_that_saw_decimal_commas_does_not_guess_at_a_later_file():
    table = read_table(write("y\tx\n1.100,5\t1\n- €\t5\n"), ReadOptions())
    roles = assign_roles(table, "y", [], [], None)
    assert tidy(table, roles)["n0"].fillna(0).tolist() == [1100.5, 0]
    with pytest.raises(DataError, match="--decimal"):
        tidy(read_table(write("y\tx\n1.100\t1\n1.107\t5\n"), ReadOptions()), roles)
