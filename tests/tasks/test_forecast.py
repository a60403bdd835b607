import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from harness import difference, on_ranks, run_script, series
from tasks.forecast import Forecast
from toy import build, call
from trainer import TrainerError
from utils.data.options import ReadOptions
from utils.data.series import Roles, assign_roles, tidy
from utils.data.tables import read_table
from utils.data.windows import Scaler, Windows, following_labels


def write_shops(path="shops.csv", days=60):
    """Two series in turns, a row number, a category, and a gap."""
    rows = [
        {
            "No": 2 * day + n,
            "Date": date.date(),
            "shop": shop,
            "sky": "sun" if day % 3 else "rain",
            "sales": 100 * n + day % 7,
        }
        for day, date in enumerate(pd.date_range("2024-01-01", periods=days))
        for n, shop in enumerate(["=north", "south"])
    ]
    frame = pd.DataFrame(rows)
    frame.loc[20, "sales"] = None
    frame.loc[31, "shop"] = "SOUTH"
    frame["note"] = ""
    frame.to_csv(path, index=False)
    return frame


def test_the_default_run_meets_its_target():
    output = run_script("cpu_train.py").ok().output
    (folder,) = Path("runs").iterdir()
    assert series(folder, "eval/rmse")[-1] <= 1.42
    assert series(folder, "eval/persistence_rmse")[-1] == pytest.approx(1.617, abs=1e-3)
    assert f"--output_dir {folder}" in output and (folder / "curves.png").exists()
    run_script("cpu_train.py", "-c", folder / "config.yaml", "--max_steps=1").ok()
    assert len(list(Path("runs").iterdir())) == 2


@pytest.mark.gpu
@pytest.mark.quick
@pytest.mark.slow
def test_the_forecast_saves_the_same_weights_on_every_backend():
    """On a GPU, cuDNN moves an LSTM's weights, which the logged loss alone would not show."""
    flags = ["--max_steps=12", "--optimizer=sgd", "--learning_rate=0.1", "--max_eval_batches=1"]
    for script, ranks in (("cpu", 1), ("fsdp", 2), ("deepspeed", 2)):
        run_script(f"{script}_train.py", *flags, f"--output_dir={script}", ranks=ranks).ok()
        assert difference("cpu", script) < 1e-5


def test_roles_are_recognised_and_windows_stay_in_their_series():
    write_shops()
    table = read_table("shops.csv", ReadOptions())
    roles = assign_roles(table, "Sales", [], [], None)
    assert roles == Roles("sales", ["Date"], "shop", ["sales"], ["shop", "sky"])
    rows = tidy(table, roles)
    scaler = Scaler.fit(rows, roles)
    windows = Windows(rows, scaler, window=4, horizon=2, scored=np.ones(len(rows), bool))
    batch = windows.__getitems__(list(range(len(windows))))
    sales = batch["history"][..., 0] * scaler.deviations[0] + scaler.means[0]
    together = torch.cat(
        [sales, batch["actual"].nan_to_num(0) + batch["actual"].isnan() * sales[:, -1:]], 1
    )
    assert len(windows) == 2 * 56 and (together.amax(1) - together.amin(1)).max() < 7
    assert sales[batch["end"] == 10][0].tolist() == pytest.approx(
        [0, 1, 2, 2], abs=1e-4
    )  # from the past


@pytest.mark.quick
@pytest.mark.parametrize(
    ("columns", "time", "after_the_end"),
    [
        ({"when": ["2024-01-31", "2024-02-29", "2024-03-31"]}, ["when"], "2024-04-30"),
        (
            {"day": ["2024-01-01"] * 3, "at": ["9:00", "9:30", "10:00"]},
            ["day", "at"],
            "2024-01-01 10:30:00",
        ),
        ({"logged": [1704067200, 1704067260, 1704067320]}, ["logged"], "2024-01-01 00:03:00"),
        ({"t": [0.5, 1.0, 1.5]}, ["t"], "2"),
        ({"n": [7, 8, 9]}, [], 4),
    ],
)
def test_time_in_any_form_is_never_a_feature(columns, time, after_the_end):
    pd.DataFrame({**columns, "x": [5, 1, 9], "y": [3, 1, 2]}).to_csv("a.csv", index=False)
    table = read_table("a.csv", ReadOptions())
    roles = assign_roles(table, "y", [], [], None)
    assert (roles.time, roles.numbers, roles.categories) == (time, ["y", "x"], [])
    assert following_labels(tidy(table, roles))[-1] == after_the_end


def test_scalers_see_the_training_rows_alone_and_changed_data_is_refused():
    frame = pd.DataFrame({"y": [1.0, 3.0] * 40 + [1000.0] * 20})
    frame.to_csv("a.csv", index=False)
    settings = dict(train_data="a.csv", target_column="y", output_dir="run", window=3, max_steps=2)
    build("cpu", Forecast, stop_at_step=1, **settings).fit()
    state = json.loads(Path("run/checkpoints/step-00000001/state.json").read_text())
    assert state["task"]["scaler"]["means"] == [2.0]
    (frame + 1).to_csv("a.csv", index=False)
    with pytest.raises(TrainerError, match="dataset has changed"):
        build("cpu", Forecast, **settings).fit()


def test_preprocess_reports_and_training_reuses_its_cache():
    write_shops()
    flags = ["--train_data=shops.csv", "--target_column=sales"]
    output = run_script("preprocess.py", *flags).ok().output
    assert "120 rows, 2 series by shop" in output and "missing values: sales 1" in output
    (entry,) = Path("cache").glob("*/entry.json")
    written = entry.stat().st_mtime_ns
    assert not Path("runs").exists()
    run_script("ddp_train.py", *flags, "--max_steps=1", ranks=2).ok()
    assert [path.stat().st_mtime_ns for path in Path("cache").glob("*/entry.json")] == [written]


@pytest.mark.slow
def test_a_moved_run_predicts_alike_on_every_backend_without_its_training_file():
    frame = write_shops()
    flags = [
        "--train_data=shops.csv",
        "--target_column=sales",
        "--window=5",
        "--horizon=2",
        "--max_steps=3",
    ]
    run_script("cpu_train.py", *flags, "--output_dir=one").ok()
    run_script("deepspeed_train.py", *flags, "--output_dir=run", "--zero_stage=3", ranks=2).ok()
    assert difference("one", "run") < 1e-5
    Path("run").rename("moved")
    Path("shops.csv").unlink()
    shutil.rmtree("cache")
    frame.tail(16).assign(sky="snow").iloc[::-1].to_csv("new.csv", index=False, sep=";")

    tables = []
    for backend, ranks in (("cpu", 1), ("ddp", 2), ("fsdp", 3), ("deepspeed", 2)):
        flags = ["--output_dir=moved", "--eval_batch_size=3"]
        run_script(
            f"{backend}_train.py", *flags, "--mode=predict", "--predict_data=new.csv", ranks=ranks
        ).ok()
        tables.append(pd.read_csv("moved/predictions.csv"))
        pd.testing.assert_frame_equal(tables[-1], tables[0], atol=1e-4)
    run_script("ddp_train.py", "--output_dir=moved", "--mode=eval", ranks=2).ok()
    evaluated = json.loads(Path("moved/eval.json").read_text())
    assert evaluated["eval/rmse"] == pytest.approx(series("moved", "eval/rmse")[-1], rel=1e-5)

    flags = ["--init_from=moved", "--mode=predict", "--predict_data=new.csv", "--output_dir=other"]
    run_script("cpu_train.py", *flags).ok()
    pd.testing.assert_frame_equal(pd.read_csv("other/predictions.csv"), tables[0], atol=1e-4)
    from_python = build("cpu", Forecast, output_dir="moved", predict_data="new.csv").predict()
    assert from_python["prediction"].tolist() == pytest.approx(tables[0]["prediction"], abs=1e-4)

    table = tables[0]
    assert list(table) == ["series", "time", "prediction", "prediction_2", "actual"]
    assert table["series"].tolist() == ["'=north"] * 4 + ["south"] * 4
    assert table["time"].tolist() == ["2024-02-27", "2024-02-28", "2024-02-29", "2024-03-01"] * 2
    assert table["actual"].isna().tolist() == [False, False, False, True] * 2
    assert table["prediction"][4:].between(90, 115).all() and Path("moved/predictions.png").exists()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("times", "following"),
    [
        (["2023-11-01", "2023-12-01", "2024-01-01", "2024-02-01"], "2024-03-01"),
        (pd.bdate_range("2024-01-01", "2024-01-12"), "2024-01-15"),  # a Friday, then Monday
        (["2024-01-01", "2024-01-02", "2024-01-09", "2024-01-10"], "2024-01-11"),
    ],
)
def test_the_step_after_the_end_follows_the_calendar(times, following):
    rows = pd.DataFrame({"series": "", "time": pd.to_datetime(times)})
    assert following_labels(rows)[-1] == following


def test_future_rows_change_no_score_and_are_forecast_from_the_forecasts_before_them():
    frame = write_shops()
    frame.loc[[110, 112, 114, 116, 117, 118, 119], "sales"] = None
    frame.to_csv("shops.csv", index=False)
    frame.drop([110, 112, 114, 116, 117, 118, 119]).to_csv("past.csv", index=False)
    settings = dict(target_column="sales", window=4, max_steps=3, hidden=4, eval_batch_size=7)
    for name in ("shops", "past"):
        build("cpu", Forecast, train_data=f"{name}.csv", output_dir=name, **settings).fit()
    assert series("shops", "eval/rmse") == series("past", "eval/rmse")

    def predict():
        frame.to_csv("new.csv", index=False)
        made = build("cpu", Forecast, output_dir="past", predict_data="new.csv", **settings)
        return made.predict()["prediction"]

    at_once = predict()
    for day in range(55, 60):  # as a user would, who pastes in each forecast and asks again
        forecasts = predict().view(2, -1)[:, day - 4].tolist()
        rows = frame.index[2 * day : 2 * day + 2]
        frame.loc[rows, "sales"] = frame["sales"][rows].fillna(pd.Series(forecasts, rows))
    assert at_once.tolist() == pytest.approx(predict().tolist(), abs=1e-5)


@pytest.mark.slow
def test_future_rows_on_sharded_ranks():
    frame = write_shops()
    frame.assign(sales=frame["sales"][:110]).to_csv("new.csv", index=False)
    settings = dict(train_data="shops.csv", target_column="sales", max_steps=2, output_dir="run")
    build("cpu", Forecast, **settings).fit()
    settings.update(predict_data="new.csv", eval_batch_size=7)
    expected = build("cpu", Forecast, **settings).predict()["prediction"]
    for backend in ("fsdp", "zero3"):
        found = on_ranks(2, call, "predict", backend, Forecast, **settings).ok().results[0]
        assert torch.allclose(found["prediction"], expected, atol=1e-4)


@pytest.mark.quick
@pytest.mark.parametrize("has_time", [True, False])
def test_a_feature_from_the_future_and_shared_rows_are_reported(has_time, capsys):
    y, x = np.random.RandomState(0).rand(2, 61).round(3)
    frame = pd.DataFrame({"y": y[:-1], "x": x[:-1], "tomorrow": 2 * y[1:]})
    frame = frame.assign(date=pd.date_range("2024", periods=60)) if has_time else frame
    frame[:40].to_csv("a.csv", index=False)
    frame[30:].to_parquet("b.parquet", index=False)
    build(
        "cpu", Forecast, train_data="a.csv", eval_data="b.parquet", target_column="y"
    ).prepare_data()
    said = capsys.readouterr().out
    assert "tomorrow gives away the next y" in said and said.count("Warning") == 2
    assert ("10 of 30 evaluation rows" if has_time else "3 of 23 runs") in said
