"""Pictures, tables and texts reach the run's folder and every logger."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from test_logging import wandb_records

import trainer
from toy import Net, Toy, build, collate, fit, make_samples, mean_loss
from trainer.metrics.media import write_image, write_table, write_text

TEXT = "=1+1 <script>é</script>"
RED_OVER_BLUE = torch.tensor([[[1.0], [0.0]], [[0.0], [0.0]], [[0.0], [1.0]]])


class Notes(trainer.Logger):
    def log_text(self, name, text, step):
        print("own logger:", name, text, step)


class Greets(trainer.Callback):
    def on_start(self, run):
        run.log_text("greeting", "hello")


class Shows(Toy):
    def build_loggers(self):
        return [Notes()]

    def build_callbacks(self):
        return [Greets()]

    def compute_metrics(self, outputs):
        self.log_image("eval/picture", RED_OVER_BLUE)
        self.log_table("rows", {"loss": outputs["loss"][:2], "text": [TEXT, "b"]})
        self.log_text("note", TEXT)
        return {"loss": outputs["loss"].mean(), "by_class": torch.tensor([0.25, 0.5])}


def logged(run="run"):
    return sorted(str(p.relative_to(f"{run}/logged")) for p in Path(run, "logged").rglob("*.*"))


def test_each_kind_reaches_the_folder_and_every_logger():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    names = dict(run_name="mine", run_group="ours", run_tags=["a", "b"], sanity_eval_batches=1)
    outcome = fit("ddp", 2, "run", Shows, loggers=["wandb", "tensorboard"], **names).ok()
    assert "Warning" not in outcome.output and outcome.results[0]["eval/by_class/1"] == 0.5
    assert outcome.output.count("own logger") == 2 and "greeting hello 0" in outcome.output
    assert logged() == [
        *("eval/picture/step-00000004.png", "greeting/step-00000000.txt"),
        *("note/step-00000004.txt", "rows/step-00000004.csv"),
    ]
    assert Path("run/logged/note/step-00000004.txt").read_text("utf-8") == TEXT
    with open("run/logged/rows/step-00000004.csv", encoding="utf-8-sig") as file:
        cell = list(csv.DictReader(file))[0]["text"]
    assert TEXT in cell and cell != TEXT  # so it is no formula

    events = EventAccumulator("run/tensorboard").Reload()
    assert [(each.step, each.height) for each in events.Images("eval/picture")] == [(4, 2)]
    for name in ("note", "rows"):
        (event,) = events.Tensors(f"{name}/text_summary")
        assert b"&lt;script&gt;" in event.tensor_proto.string_val[0]
    (folder,) = Path("run/wandb").glob("offline-run-*")
    assert {path.name for path in (folder / "files/media").iterdir()} == {"images", "table", "html"}
    run = next(r.run for r in wandb_records(next(folder.glob("*.wandb"))) if r.HasField("run"))
    assert (run.display_name, run.run_group, list(run.tags)) == ("mine", "ours", ["a", "b"])


@pytest.mark.quick
def test_the_files_follow_the_runs_life_cycle():
    build("cpu", Shows, output_dir="run", eval_every=2, save_every=2).fit()
    build("cpu", Shows, output_dir="run").evaluate()
    assert [name for name in logged() if "note" in name] == [
        *("note/eval.txt", "note/step-00000002.txt", "note/step-00000004.txt")
    ]
    Path("run/checkpoints/step-00000004").rename("gone")
    build("cpu", Shows, output_dir="run", stop_at_step=3).fit()
    assert "note/step-00000004.txt" not in logged()
    build("cpu", output_dir="run", overwrite=True).fit()
    assert logged() == []


@pytest.mark.quick
@pytest.mark.parametrize(
    "image",
    [
        *(RED_OVER_BLUE, RED_OVER_BLUE * 2 - 1, RED_OVER_BLUE.bfloat16()[None]),
        (255 * RED_OVER_BLUE).byte().permute(1, 2, 0).numpy(),
        Image.fromarray(np.uint8([[[255, 0, 0]], [[0, 0, 255]]])),
    ],
)
def test_a_picture_in_any_usual_form(image):
    path = write_image(Path(), "a", 1, image).value
    assert np.array(Image.open(path)).tolist() == [[[255, 0, 0]], [[0, 0, 255]]]


@pytest.mark.quick
def test_a_batch_is_a_grid_and_a_table_may_be_rows():
    path = write_image(Path(), "a", 1, torch.tensor([0.2, 0.4, 1]).view(3, 1, 1, 1)).value
    assert np.array(Image.open(path)).tolist() == [[51, 102], [255, 0]]
    records = [{"a": 1, "b": "x"}, {"a": 2, "b": "y"}]
    for table in (records, pd.DataFrame(records)):
        assert write_table(Path(), "t", 1, table).value == {"a": [1, 2], "b": ["x", "y"]}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("write", "name", "value", "words"),
    [
        (write_text, "../up", "a", "Cannot log under the name"),
        (write_text, "a", 3, "takes a string"),
        (write_image, "a", torch.zeros(5, 6, 7), r"shape \(5, 6, 7\)"),
        (write_table, "a", {"a": [1], "b": [1, 2]}, "one length"),
        (write_table, "a", [[1, 2]], "a dict of columns"),
    ],
)
def test_bad_input_is_named(write, name, value, words):
    with pytest.raises(trainer.TrainerError, match=words):
        write(Path(), name, 1, value)


@pytest.mark.parametrize(
    ("backend", "ranks"), [("cpu", 1), pytest.param("zero3", 2, marks=pytest.mark.slow)]
)
def test_histograms_are_of_whole_weights_and_of_the_whole_batchs_gradients(backend, ranks):
    loggers = ["wandb", "tensorboard"] * (ranks == 1)
    settings = dict(sampler="sequential", max_steps=2, max_grad_norm=0.01, loggers=loggers)
    output = fit(backend, ranks, "run", histogram_every=1, **settings).ok().output
    assert "Warning" not in output and len(list(Path("run/logged/histograms").iterdir())) == 2
    torch.manual_seed(0)
    model = Net()
    mean_loss(model, collate(make_samples(26)[:8])).backward()
    found = pd.read_csv("run/logged/histograms/step-00000001.csv").groupby("name")
    weight = model.blocks[1].linear.weight
    for kind, values in (("weights", weight.detach()), ("gradients", weight.grad)):
        counts, edges = np.histogram(values.numpy(), 32)
        own = found.get_group(f"{kind}/blocks.1.linear.weight")
        assert own["count"].tolist() == counts.tolist()
        np.testing.assert_allclose(own["to"], edges[1:], atol=1e-6)
    assert not {"weights/frozen.weight", "gradients/unused.weight"} & found.groups.keys()
    if loggers:
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        events = EventAccumulator("run/tensorboard").Reload()
        assert events.Histograms("histograms/gradients/embed.weight")[0].histogram_value.num == 77
        records = wandb_records(next(Path("run/wandb").glob("offline-run-*/*.wandb")))
        assert any("histograms/weights/embed.weight" in str(r.history) for r in records)
