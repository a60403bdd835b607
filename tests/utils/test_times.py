"""Times in their usual spellings, the choice among several, and the keys of series."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from utils.data.options import DataError, ReadOptions
from utils.data.series import assign_roles, tidy
from utils.data.tables import read_table
from utils.data.windows import Scaler, following_labels

pytestmark = [pytest.mark.quick, pytest.mark.oldest]


def read(columns, roles=None, time=(), series=None, **options):
    """The rows, the roles and the notes. The target y grows from row to row."""
    frame = pd.DataFrame(columns)
    frame.assign(y=frame.get("y", frame.index**2 + 0.5)).to_csv("a.csv", index=False)
    table = read_table("a.csv", ReadOptions(**options), ["y"])
    roles = roles or assign_roles(table, "y", [], list(time), series)
    return tidy(table, roles), roles, "\n".join(table.notes)


def spelt(times, spelling):
    return [f"{time:{spelling}}".replace("#", str(time.quarter)) for time in times]


@pytest.mark.parametrize(
    ("start", "step", "spellings"),
    [
        ("2023-01-01", "D", {"date": "%y-%m-%d"}),
        ("2023-01-01", "D", {"date": "%d-%m-%y"}),
        ("2015-01-31", "ME", {"date": "%d/%m/%y"}),
        ("1968-10-06", "W", {"date": "%-m/%-d/%y"}),
        ("1998-01-01", "MS", {"date": "%b-%y"}),
        *(("2015", "MS", {"when": s}) for s in ("%m/%Y", "%Y/%m", "%Y %b", "%YM%m", "%m.%Y")),
        *(("2015", "MS", {"month": s}) for s in ("%Y%m", "%m%Y", "%Y-%-m")),
        ("2023-01-20", "D", {"date": "%d%m%Y"}),
        ("1974", "QS", {"when": "FY%Y Q#"}),
        ("1974", "QS", {"year": "%Y", "part": "Quarter #"}),
        ("2020-10-05", "7D", {"when": "Week %V %G"}),
        ("2023", "h", {"date": "%Y-%m-%d", "hour_utc": "%-H"}),
        ("1974", "QS", {"when": "%YQ#"}),
        ("1974", "QS", {"when": "Q# %Y"}),
        ("2020-10-05", "7D", {"when": "%G-W%V"}),
        ("2020-10-05", "7D", {"year": "%G", "week": "%V"}),
        ("1974", "QS", {"year": "%Y", "quarter": "#"}),
        ("1974", "QS", {"date": "%Y-01-01", "qtr": "Q#"}),
        ("2015", "MS", {"Year": "%Y", "Period": "M%m"}),
        ("2015", "MS", {"yr": "%Y", "mo": "%B"}),
        ("2023-12-20", "D", {"year": "%Y", "doy": "%j"}),
        ("2023-01-20", "D", {"date": "%Y%m%d", "year": "%Y", "month": "%m", "dom": "%d"}),
        ("2023", "h", {"date": "%Y%m%d%H"}),
        ("2023", "h", {"date": "%Y-%m-%d", "hr": "%-H"}),
        ("2023", "30min", {"date": "%Y-%m-%d", "hour": "%H%M"}),
        ("2023", "40min", {"date": "%Y-%m-%d", "at": "%-I:%M %P"}),
        ("2023", "40min", {"date": "%a %b %d %H:%M:%S %Y"}),
        ("1998", "MS", {"year": "%y", "month": "%m"}),
        ("2023-01-30", "2h", {"date": "%d/%m/%Y", "time": "%H.%M.%S"}),
        ("2023", "h", {"date": "%Y-%m-%d", "hour": "%H:00-%H:59"}),
        ("1659", "MS", {"date": "%d %B %Y"}),
    ],
    ids=str,
)
def test_a_newest_first_file_is_one_series_at_the_right_times(start, step, spellings):
    times = [time.to_pydatetime() for time in pd.date_range(start, periods=40, freq=step, unit="s")]
    stamps = list(map(pd.Timestamp, times[::-1]))
    rows, roles, _ = read({name: spelt(stamps, each) for name, each in spellings.items()})
    assert [time.to_pydatetime() for time in rows["time"]] == times
    assert (roles.series, roles.numbers, roles.categories) == (None, ["y"], [])
    assert Scaler.fit(rows, roles).features(rows).isfinite().all()
    assert following_labels(rows)[-1] > str(times[-1])[:10]


@pytest.mark.parametrize(
    ("clock", "in_utc"),
    [
        ("12:40 am", "13 00:40"),
        ("12:40 P.M.", "13 12:40"),
        ("3pm", "13 15:00"),
        ("9h30", "13 09:30"),
        ("24:00", "14 00:00"),
        ("10:00 UTC+2", "13 08:00"),
        ("10:00:00 GMT-0330 (Newfoundland)", "13 13:30"),
        ("10:00 EST", "13 15:00"),
        ("10:00 Europe/Berlin", "13 09:00"),
    ],
)
def test_clocks_and_zones(clock, in_utc):
    for columns in ({"date": [f"2024-01-13 {clock}"]}, {"date": ["2024-01-13"], "time": [clock]}):
        assert f"{read(columns)[0]['time'][0]:%d %H:%M}" == in_utc


DAYS = pd.date_range("2023-01-01", periods=40)
JUMBLED = DAYS[np.random.RandomState(0).permutation(40)]


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"date": spelt(DAYS[12:31], "%y-%m-%d")}, "--date_order"),
        ({"date": spelt(DAYS, "%b-%d")}, "without a year"),
        ({"date": ["13/01/2024", "01/14/2024"]}, "line 3.*not a date"),
        ({"date": ["2024-01-13 10:00 IST", "2024-01-13 11:00 UTC"]}, "time zone"),
        ({"date": [f"Saison {year}" for year in range(2020, 2010, -1)]}, "newest rows come first"),
        ({"date": spelt(DAYS[::-1], "%Y-%j")}, "newest rows come first"),
        ({"born": JUMBLED, "hired": JUMBLED[::-1]}, "born or hired.*--time_column"),
        ({"date": DAYS.repeat(3), "period": [1, 2, 3] * 40}, "came before.*--time_column"),
        (
            {"date": DAYS.repeat(2), "a": list("pq") * 40, "b": list("rssr") * 20},
            "by a or by b.*--series_column",
        ),
    ],
)
def test_what_has_a_rival_or_does_not_fit_is_refused(columns, words):
    with pytest.raises(DataError, match=words):
        read(columns)


@pytest.mark.parametrize(
    "edited",
    [JUMBLED, ["2025-01-01"] * 40, DAYS + pd.to_timedelta(np.arange(40) ** 3 % 23, "h")],
    ids=["jumbled", "constant", "uneven"],
)
def test_the_time_is_chosen_by_its_values(edited):
    _, roles, notes = read({"edited": edited, "day": DAYS})
    assert roles.time == ["day"] and "--time_column" in notes


def test_a_key_of_two_columns_is_found_and_half_of_it_is_refused():
    rows = [(day, store, item) for store in (1, 2) for item in (1, 2, 3) for day in DAYS]
    frame = pd.DataFrame(rows, columns=["date", "store", "item"]).assign(sky=list("ab") * 120)
    for series in (None, "Store, item"):
        found, roles, _ = read(frame, series=series)
        assert roles.series == "store,item" and found["n0"].is_monotonic_increasing
        assert found["series"].value_counts().tolist() == [40] * 6
    with pytest.raises(DataError, match="line 42.*--series_column store,item"):
        read(frame, series="store")


def test_a_small_series_is_told_apart_but_rows_given_twice_are_only_reported():
    days = pd.date_range("2023", periods=300)
    assert (
        read({"date": days.append(days[:4]), "shop": ["a"] * 300 + ["b"] * 4})[1].series == "shop"
    )
    _, roles, notes = read({"date": days.append(days[::80]), "sky": ["a"] * 300 + ["b"] * 4})
    assert roles.series is None and "4 rows repeat the time" in notes and "line 302" in notes


def test_a_short_later_file_is_read_as_the_run_was():
    hours = pd.date_range("2023-01-12", periods=48, freq="h")
    columns = {"date": spelt(hours, "%m/%d/%Y"), "hour": hours.hour * 100, "y": "1,234.5"}
    roles = read(columns)[1]
    rows = read({"date": ["02/03/2023"], "hour": [30], "y": ["1,234"]}, roles)[0]
    assert (str(rows["time"][0]), rows["n0"][0]) == ("2023-02-03 00:30:00", 1234)


def test_a_file_without_a_header_keeps_its_empty_column():
    Path("a.csv").write_text("2024-01-01,,5\n2024-01-02,,6\n")
    assert read_table("a.csv", ReadOptions(), ["1", "2", "0"]).text("2").tolist() == ["5", "6"]


@pytest.mark.parametrize(
    ("cities", "other"),
    [
        (2, {"min": np.arange(80) % 19}),
        (20, {"min": np.arange(800) % 19}),
        (2, {"hrs": np.arange(80) % 9}),
        (2, {"sunrise": [f"0{6 + row % 2}:{10 + row // 2}" for row in range(80)]}),
    ],
)
def test_a_measurement_is_no_time_of_day_if_a_key_tells_the_rows_apart(cities, other):
    names = [f"city {number}" for number in range(cities)] * 40
    roles = read({"date": DAYS.repeat(cities), "city": names, **other})[1]
    assert (roles.time, roles.series) == (["date"], "city")


@pytest.mark.parametrize(
    ("step", "spellings"),
    [
        ("6h", {"YYYY": "%Y", "MM": "%m", "DD": "%d", "hh": "%H"}),
        ("D", {"year": "%Y", "month": "%m", "doy": "%j"}),
    ],
)
def test_a_day_is_counted_within_its_own_month_or_year(step, spellings):
    times = pd.date_range("2023-03-12", periods=40, freq=step)
    rows = read({name: spelt(times, each) for name, each in spellings.items()})[0]
    assert rows["time"].tolist() == times.tolist()


@pytest.mark.parametrize("direction", [1, -1])
def test_a_year_that_begins_in_april_keeps_its_order(direction):
    months = pd.date_range("2020-04", periods=30, freq="MS")[::direction]
    columns = {"fiscal year": months.year - (months.month < 4), "month": spelt(months, "%b")}
    rows, roles, notes = read(columns)
    assert rows["time"].tolist() == sorted(months) and "begins in month 4" in notes
    later = read({"fiscal year": [2023], "month": ["Feb"]}, roles)[0]
    assert later["time"][0] == pd.Timestamp("2024-02")
    by_month = pd.DataFrame({"year": months.year, "month": months.month}).sort_values("month")
    assert read(by_month)[0]["time"].tolist() == sorted(months)


def test_an_offset_is_one_that_a_place_has():
    for clock, hour in {"10:00:00 +0100 CET": 9, "10:00 AM ET": 10}.items():
        assert read({"date": [f"01/13/2024 {clock}"]})[0]["time"][0].hour == hour
    with pytest.raises(DataError, match="not a date"):
        read({"date": spelt(pd.date_range("2023", periods=40, freq="15min"), "%F %H-%M")})


def test_a_newest_first_file_under_another_name_is_turned_or_refused():
    years = range(2023, 2000, -1)
    assert read({"Jahr": years})[0]["n0"].is_monotonic_decreasing
    for name, spelling in {"FY": "FY{}", "Monat": "Januar {}"}.items():
        with pytest.raises(DataError, match="newest rows come first"):
            read({name: list(map(spelling.format, years))})


def test_rows_that_the_sorting_moves_are_reported():
    assert "out of order" not in read({"date": DAYS[::-1]})[2]
    assert "line 12" in read({"date": DAYS.insert(10, pd.Timestamp("2013-01-11"))})[2]


def test_a_month_follows_months_with_a_gap():
    rows = read({"date": ["2023-10", "2023-11", "2024-01", "2024-02"]})[0]
    assert following_labels(rows)[-1] == "2024-03-01"


@pytest.mark.parametrize("spelling", ["%d%m%y", "%m%d%y"])
def test_six_digits_with_the_year_last_are_not_sorted_as_numbers(spelling):
    days = pd.date_range("2022-12-01", periods=90)
    rows, roles, _ = read({"date": spelt(days, spelling)})
    assert rows["time"].tolist() == days.tolist()
    assert read({"date": spelt(days[40:41], spelling)}, roles)[0]["time"][0] == days[40]
    assert read({"date": spelt(days, "%y%m%d")})[0]["n0"].is_monotonic_increasing


def test_a_few_numbers_beside_months_are_series_and_not_days():
    months = pd.date_range("2020", periods=30, freq="MS")
    assert read({"date": months.repeat(3), "tag": [1, 2, 3] * 30})[1].series == "tag"
    assert read({"date": spelt(DAYS, "%Y-%m"), "tag": DAYS.day})[1].time == ["date", "tag"]


def test_a_thousands_point_that_another_column_decides_is_spelt_out():
    rows, _, notes = read({"y": ["1.001", "1.250", "1.100"], "z": ["3,5", "₹1,25", "2,5"]})
    assert rows["n0"].tolist() == [1001, 1250, 1100]
    assert rows["n1"].tolist() == [3.5, 1.25, 2.5]
    assert "in y, 1.001 is read with a decimal comma, as other columns are (--decimal)" in notes
