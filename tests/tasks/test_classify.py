import json
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers
from tokenizers.processors import TemplateProcessing

from harness import difference, on_ranks, run_script, series
from networks.bag_of_words import BagOfWords
from tasks.classify import Classify
from tiny_models import make_model, write_reviews
from toy import build, call, fit
from utils.data.label_sets import SINGLE, find_separator
from utils.data.labelled_text import hold_out
from utils.data.options import ReadOptions
from utils.data.tables import Table


def test_string_labels_from_a_file_to_predictions():
    flags = [
        "--task=classify",
        f"--train_data={write_reviews()}",
        "--hash_size=999",
        "--max_epochs=8",
    ]
    run_script("ddp_train.py", *flags, "--output_dir=run", ranks=2).ok()
    assert series("run", "eval/accuracy")[-1] == series("run", "eval/macro_f1")[-1] == 1
    Path("reviews.csv").unlink()
    run_script("cpu_train.py", "--output_dir=run", "--mode=eval").ok()
    assert json.loads(Path("run/eval.json").read_text())["eval/loss"] == pytest.approx(
        series("run", "eval/loss")[-1]
    )

    Path("new.csv").write_text("id,review\n1,so lovely\n2,\n3,@awful\n4,plain\n")
    run_script(
        "fsdp_train.py", "--output_dir=run", "--mode=predict", "--predict_data=new.csv", ranks=3
    ).ok()
    table = pd.read_csv("run/predictions.csv", na_filter=False)
    assert table["row"].tolist() == [1, 2, 3, 4] and table["text"][2] == "'@awful"
    assert table["prediction"][[0, 2, 3]].tolist() == ["good", "'=bad", "NA"]

    Path("new.csv").write_text("review,verdict\nlovely,good\nlovely,$unheard^of$\n")
    outcome = run_script(
        "cpu_train.py", "--output_dir=run", "--mode=predict", "--predict_data=new.csv"
    ).ok()
    assert "accuracy 0.5" in outcome.output and Path("run/predictions.png").exists()


@pytest.mark.gpu
def test_an_encoder_takes_the_same_step_on_each_backend_and_is_exported():
    settings = dict(
        pretrained_model=make_model("roberta", "roberta"),
        train_data=write_reviews({10: "fine", 9: "poor"}, 20),
        global_batch_size=6,
        micro_batch_size=2,
        max_epochs=1,
        optimizer="sgd",
        learning_rate=0.1,
    )
    fit("cpu", 1, "one", Classify, **settings).ok()
    fit("ddp", 2, "many", Classify, stop_at_step=1, **settings).ok()
    fit("zero3", 2, "many", Classify, stop_at_step=2, **settings).ok()
    fit("fsdp", 2, "many", Classify, **settings).ok()
    assert difference("one", "many") < 1e-5 and 0 <= series("many", "eval/auc")[-1] <= 1

    predicted = (
        on_ranks(
            2,
            call,
            "predict",
            "fsdp",
            Classify,
            output_dir="many",
            predict_data="reviews.csv",
            **settings,
        )
        .ok()
        .results[0]
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained("many/export")
    tokens = transformers.AutoTokenizer.from_pretrained("many/export")(
        predicted["text"], padding=True, return_tensors="pt"
    )
    assert model.config.id2label == {0: "9", 1: "10"}
    assert torch.allclose(
        model(**tokens).logits.softmax(1).amax(1), predicted["probability"], atol=1e-6
    )


@pytest.mark.quick
def test_the_split_is_stratified_and_keeps_a_rare_class_for_training():
    labels = pd.Series(["a"] * 50 + ["b"] * 10 + ["c"])
    assert labels[hold_out(labels, 0.2)].value_counts().to_dict() == {"a": 10, "b": 2}


@pytest.mark.quick
@pytest.mark.parametrize("classes", [2, 40])
def test_the_bag_ignores_padding_and_repeats(classes):
    torch.manual_seed(0)
    model = BagOfWords(classes, 101)
    torch.nn.init.normal_(model.scores)
    words = torch.tensor([[5, 6, 5, 0, 0], [5, 6, 5, 6, 5], [6, 5, 0, 0, 0]])
    logits = model(words, (words > 0).long())
    assert (
        logits.shape == (3, classes)
        and torch.allclose(logits[0], logits[1])
        and not torch.allclose(logits[0], logits[2])
    )


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_several_labels_in_a_cell(suffix, capsys):
    sets = [["a"], ["b"], ["c"], ["a", "b"], ["c", "a"], ["b", "c"]] * 10
    frame = pd.DataFrame(
        {"text": [" ".join(f"word{x}" for x in own) for own in sets], "label": sets}
    )
    frame.to_json("a.jsonl", orient="records", lines=True)
    frame.assign(label=frame["label"].str.join(", ")).to_csv("a.csv", index=False)
    settings = dict(output_dir="run", hash_size=999, max_epochs=9, learning_rate=0.2)
    made = build("cpu", Classify, train_data=f"a.{suffix}", **settings)
    assert made.fit()["eval/micro_f1"] == 1 and made.labels == ["a", "b", "c"]
    assert "12 of 12 held-out texts are also in the training data" in capsys.readouterr().out
    assert build("cpu", Classify, **settings).evaluate()["eval/accuracy"] == 1
    Path("new.csv").write_text('text,label\nwordc worda,"c,a"\n,\nwordb,\n')
    predicted = build("cpu", Classify, predict_data="new.csv", **settings).predict()
    assert predicted["prediction"] == ["a,c", "", "b"]
    assert "accuracy 1" in capsys.readouterr().out


@pytest.mark.quick
@pytest.mark.parametrize("labels", [["Paris, Texas", "Rome"], ["3", "3,5", "4", "4,5", "5"]])
def test_a_comma_in_a_label_is_only_pointed_out(labels):
    table = Table("a.csv", pd.DataFrame(), ReadOptions())
    assert find_separator(table, "label", pd.Series(labels)) == SINGLE
    assert "--label_separator" in table.notes[0]


@pytest.mark.quick
def test_a_label_0_after_a_comma_is_no_decimal():
    Path("a.tsv").write_text("text\tlabel\na\t0\nb\t1\nc\t2\nd\t1,0\ne\t1,2\n")
    made = build("cpu", Classify, train_data="a.tsv", eval_fraction=0.0)
    made.prepare_data()
    assert made.build_dataset("train").classes[3].tolist() == [True, True, False]


def test_leaks_are_reported_and_predictions_read_back(capsys):
    rows = [(f"café {n} rated {label}", label) for n in range(9) for label in ("+1", "-1")]
    pd.DataFrame(rows, columns=["text", "label"]).to_csv("a.csv", index=False)
    Path("b.csv").write_text("text,label\ncafé 1 rated +1,+1\nnew,-1\n")
    settings = dict(output_dir="run", hash_size=999, train_data="a.csv", eval_data="b.csv")
    build("cpu", Classify, **settings).fit()
    said = capsys.readouterr().out
    assert "1 of 2 evaluation texts" in said and 'gives the label away: "+1" for +1' in said
    build("cpu", Classify, predict_data="a.csv", **settings).predict()
    table = pd.read_csv("run/predictions.csv", dtype=str)
    assert list(zip(table["text"], table["actual"], strict=True)) == rows
    assert Path("run/predictions.csv").read_bytes().startswith(b"\xef\xbb\xbfrow,")


def test_quiet_shows_what_was_left_out_and_the_leaks_also_from_the_cache(capsys):
    rows = [f"{label} number {n},{label}" for n in range(10) for label in ("good", "bad")]
    Path("leaky.csv").write_text("\n".join(["text,label", *rows, "unlabelled,"]))
    for _ in ("read", "cached"):
        build("cpu", Classify, train_data="leaky.csv", eval_fraction=0, quiet=True).preprocess()
        leak, left_out = capsys.readouterr().out.splitlines()
        assert left_out.startswith("Notice: train data: left out 1 rows without a label")
        assert leak.startswith("Warning: the text gives the label away")


def test_an_encoder_reads_a_pair_as_its_tokenizer_makes_it():
    name = make_model("roberta", "model", type_vocab_size=2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "$A", "$A </s> $B:1", [("</s>", 0)]
    )
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    rows = [(n, f"first one {n}", f"second one {n}", n % 2) for n in range(10)]
    columns = ["id", "premise", "hypothesis", "label"]
    pd.DataFrame(rows, columns=columns).to_csv("pairs.csv", index=False)
    settings = dict(pretrained_model=name, train_data="pairs.csv", max_steps=1, eval_fraction=0)
    trainer = build("cpu", Classify, output_dir="run", **settings)
    trainer.tokenizer = tokenizer
    tokenizer.pad_token = "</s>"
    trainer.fit()
    batch = trainer.collator([trainer.train_fetcher.dataset[3]])
    for key, expected in tokenizer("first one 3", "second one 3").items():
        assert batch[key][0].tolist() == expected
    assert batch["token_type_ids"].any()
    assert "columns that are not used: id" in trainer.prepare("train")[1]["report"]
