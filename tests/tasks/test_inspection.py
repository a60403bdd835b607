"""Looking inside a language model's run: bits per byte, the token page and lm-eval."""

import json
import math
from html.parser import HTMLParser
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from test_finetune import settings_for
from test_pretrain import SMALL

from harness import difference, on_ranks, rows, series, weights
from networks.decoder import Decoder
from tasks.finetune import Finetune
from tasks.pretrain import Pretrain
from tiny_models import make_tokenizer, write_records, write_text
from toy import call, fit
from utils.data.tokenizers import Pretrained
from utils.token_html import read_page

TEXTS = ['</pre><script>alert("é")</script> & 猫', "the cat\n sat"]


def sentencepiece_like():
    pieces = ["<unk>", "</s>", "▁", "▁a", "a", "é", *(f"<0x{n:02X}>" for n in range(256))]
    vocabulary = {piece: n for n, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True)
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never")
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@pytest.mark.parametrize("make", [lambda: make_tokenizer(None), sentencepiece_like])
def test_the_tokens_bytes_add_up_to_the_texts(make):
    tokenizer, text = Pretrained(make()), "é a 猫\n a🙂"
    tokens = [*tokenizer.encode([text])[0], *tokenizer.separator]
    assert sum(map(tokenizer.bytes_of, tokens)) == len(text.encode())


def test_bits_per_byte_counts_a_characters_bytes():
    Path("text.txt").write_text("aé猫" * 100, "utf-8")
    Path("held.txt").write_text("a" + "é猫a" * 7, "utf-8")
    fit("cpu", 1, "run", Pretrain, train_data="text.txt", eval_data="held.txt", **SMALL).ok()
    (row,) = rows("run", "eval/loss")
    assert row["eval/bits_per_byte"] == pytest.approx(row["eval/loss"] / math.log(2) / 2)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.titles, self.is_text = set(), [], [], False
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.texts += [""] * (tag == "pre")
        self.titles += [dict(attributes)["title"]] if tag == "span" else []
        self.is_text |= tag == "pre"

    def handle_endtag(self, tag):
        self.is_text &= tag != "pre"

    def handle_data(self, data):
        if self.is_text:
            self.texts[-1] += data


@pytest.mark.gpu
def test_the_page_shows_the_models_numbers_keeps_texts_as_text_and_compares():
    settings = dict(SMALL, train_data=write_text(), tokenizer="bytes", context=16, eval_every=3)
    fit("cpu", 1, "plain", Pretrain, **settings).ok()
    texts = write_records("texts.jsonl", [{"text": text} for text in TEXTS])
    fit("fsdp", 2, "run", Pretrain, token_page=texts, eval_batch_size=2, **settings).ok()
    assert difference("plain", "run") < 1e-5
    first, last = sorted(Path("run/logged/eval/tokens").iterdir())
    assert Page(last).texts == TEXTS and "script" not in Page(last).tags

    model = Decoder(256, 16, 16, 2)
    model.load_state_dict(weights("run"))
    tokens = torch.tensor([10, *TEXTS[1].encode()])
    expected = torch.distributions.Categorical(logits=model(tokens[None, :-1])[0])
    before, after = (read_page(page).texts[1] for page in (first, last))
    found = torch.tensor([piece[1:] for piece in after])
    torch.testing.assert_close(
        found.T, torch.stack([expected.log_prob(tokens[1:]), expected.entropy()])
    )
    change = after[-1].log_probability - before[-1].log_probability
    assert Page(last).titles[-1].endswith(f"change {change:+.3f}")
    assert "change" not in Page(first).titles[-1]

    options = dict(output_dir="run", token_page_baseline=str(first))
    on_ranks(1, call, "evaluate", "cpu", Pretrain, **options).ok()
    assert Page("run/logged/eval/tokens/eval.html").titles[-1] == Page(last).titles[-1]
    on_ranks(1, call, "evaluate", "cpu", Pretrain, **options, token_page="text.txt").refused(
        "other texts"
    )


def test_under_use_ema_the_page_is_of_the_average_and_keeps_its_name():
    settings = dict(SMALL, train_data=write_text(), tokenizer="bytes", ema_decay=0.9, use_ema=True)
    texts = write_records("texts.jsonl", [{"text": TEXTS[1]}])
    fit("fsdp", 2, "run", Pretrain, token_page=texts, **settings).ok()
    (page,) = Path("run/logged/eval/tokens").iterdir()
    options = dict(init_from="run/model.safetensors", eval_data="text.txt", token_page=texts)
    on_ranks(1, call, "evaluate", "cpu", Pretrain, output_dir="file", **options).ok()
    pages = (read_page(each) for each in (page, "file/logged/eval/tokens/eval.html"))
    torch.testing.assert_close(*(torch.tensor([p[1:] for p in each.texts[0]]) for each in pages))


def write_tasks():
    questions = [
        {"question": f"{n}+{n}=", "choices": ["2", "é4", "so 6"], "right": n % 3} for n in range(5)
    ]
    data = str(Path(write_records("quiz.jsonl", questions)).resolve())
    shared = dict(
        dataset_path="json", dataset_kwargs={"data_files": {"test": data}}, test_split="test"
    )
    kinds = {
        "multiple_choice": dict(
            doc_to_text="question", doc_to_choice="choices", doc_to_target="right"
        ),
        "loglikelihood": dict(doc_to_text="question", doc_to_target="{{choices[right]}}"),
        "loglikelihood_rolling": dict(doc_to_text="", doc_to_target="{{question * 9}}"),
        "generate_until": dict(
            doc_to_text="question",
            doc_to_target="{{choices[right]}}",
            generation_kwargs={"until": ["\n"], "max_gen_toks": 4},
            metric_list=[{"metric": "chrf", "aggregation": "chrf", "higher_is_better": True}],
        ),
    }
    Path("quiz").mkdir()
    for kind, own in kinds.items():
        task = {"task": kind, "output_type": kind, **shared, **own}
        Path(f"quiz/{kind}.yaml").write_text(json.dumps(task))
    return list(kinds)


def lm_evals_own_scores(names):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path="quiz", include_defaults=False)
    model = HFLM("run/export", device="cpu", max_length=32)
    return simple_evaluate(model, tasks=names, task_manager=manager, bootstrap_iters=0)["results"]


@pytest.mark.slow
def test_lm_eval_scores_of_a_sharded_run_are_lm_evals_own_and_can_be_monitored():
    pytest.importorskip("lm_eval", reason="needs the score extra")
    settings = settings_for("llama", max_length=32, max_steps=6, eval_every=1, learning_rate=0.5)
    fit("cpu", 1, "plain", Finetune, **settings).ok()
    names, monitor = write_tasks(), "eval/lm_eval/loglikelihood/perplexity"
    settings |= dict(
        lm_eval_tasks=names, lm_eval_include_path="quiz", lm_eval_every=4, monitor=monitor
    )
    fit("zero3", 2, "run", Finetune, stop_at_step=2, **settings).ok()
    output = fit("fsdp", 2, "run", Finetune, **settings).ok().output
    assert difference("plain", "run") < 1e-5
    assert [row["step"] for row in rows("run", monitor)] == [1, 4, 6]
    assert f"{min(series('run', monitor)):.6g}" in output.partition("Result at")[2]
    expected = {
        f"eval/lm_eval/{task}/{name.removesuffix(',none')}": value
        for task, scores in on_ranks(1, lm_evals_own_scores, names).ok().results[0].items()
        for name, value in scores.items()
        if name.endswith(",none") and "stderr" not in name
    }
    found = {name: value for name, value in rows("run", monitor)[-1].items() if "lm_eval" in name}
    assert found == pytest.approx(expected, rel=1e-4) and len(found) >= 7
    fit("cpu", 1, "other", Finetune, **settings | {"lm_eval_include_path": "no"}).refused(
        "no folder"
    )
