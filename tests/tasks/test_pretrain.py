from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from harness import difference, on_ranks, rows, run_script, series, weights
from networks.decoder import Decoder
from tasks.pretrain import Pretrain
from tiny_models import make_model, write_records, write_text
from toy import build, call, fit
from utils.data.corpus import Tokens, tokenize
from utils.data.mixture import TokenWindows, WindowMixture
from utils.data.options import ReadOptions
from utils.data.tokenizers import Bytes

SMALL = dict(
    width=16,
    layers=2,
    context=8,
    global_batch_size=6,
    micro_batch_size=2,
    max_steps=6,
    log_every=1,
    optimizer="sgd",
    learning_rate=0.2,
)


def test_the_loss_is_exact_per_token_and_the_run_stands_alone():
    text = Path(write_text()).read_text()
    run_script(
        "cpu_train.py",
        "--task=pretrain",
        "--train_data=text.txt",
        "--output_dir=run",
        *(f"--{k}={v}" for k, v in SMALL.items()),
    ).ok()
    characters = sorted(set(text))
    model = Decoder(len(characters), 8, 16, 2)
    model.load_state_dict(weights("run"))
    held = torch.tensor([characters.index(character) for character in text[int(len(text) * 0.9) :]])
    pieces = zip(held[:-1].split(8), held[1:].split(8), strict=True)
    loss = sum(F.cross_entropy(model(x[None])[0], y, reduction="sum") for x, y in pieces) / (
        len(held) - 1
    )
    assert series("run", "eval/loss") == pytest.approx([loss.item()], abs=1e-5)
    assert series("run", "eval/perplexity") == pytest.approx([loss.exp().item()], rel=1e-5)

    Path("text.txt").unlink()
    assert (
        f"eval/loss {loss:.4f}"[:-1]
        in run_script("fsdp_train.py", "--output_dir=run", "--mode=eval", ranks=2).ok().output
    )
    Path("prompts.txt").write_text("the\na dog ran to the\nsat\n")
    written = []
    for script, ranks in (("cpu_train.py", 1), ("fsdp_train.py", 2)):
        flags = [
            "--mode=predict",
            "--predict_data=prompts.txt",
            "--max_new_tokens=5",
            "--temperature=1",
        ]
        run_script(script, "--output_dir=run", *flags, ranks=ranks).ok()
        written.append(Path("run/predictions.csv").read_text())
    assert written[0] == written[1] and written[0].startswith("row,prompt,prediction\n1,the,")


@pytest.mark.gpu
def test_mixtures_and_batch_schedules_keep_the_promises():
    sources = [
        write_text(),
        write_records("numbers.jsonl", [{"Text": f"{n} {n * n}"} for n in range(99)]),
    ]
    settings = dict(
        sources=sources,
        source_weights=[1, 0],
        source_weight_schedule={3: [1, 2]},
        batch_size_schedule={5: 9},
        **SMALL,
    )
    fit("cpu", 1, "one", Pretrain, **settings).ok()
    fit("ddp", 3, "many", Pretrain, stop_at_step=4, **settings).ok()
    fit("zero3", 2, "many", Pretrain, **{**settings, "batch_size_schedule": {5: 8}}).refused(
        "has changed"
    )
    fit("zero3", 2, "many", Pretrain, **settings).ok()
    assert difference("one", "many") < 1e-5
    assert [row["step"] for row in rows("many", "train/loss/numbers")] == [3, 4, 5, 6]
    last = rows("many", "train/loss")[-1]
    assert last["train/loss"] == pytest.approx(
        (last["train/loss/text"] + 2 * last["train/loss/numbers"]) / 3
    )
    assert series("many", "eval/loss/numbers") == pytest.approx(
        series("one", "eval/loss/numbers"), abs=1e-5
    )


@pytest.mark.quick
@given(
    st.lists(st.tuples(st.integers(5, 300), st.integers(0, 5)), min_size=1, max_size=4),
    st.integers(1, 9),
)
def test_a_mixture_follows_its_weights_and_covers_each_source(sources, size):
    sizes, shares = zip(*sources, strict=True)
    shares = [shares[0] + 1, *shares[1:]]
    windows = TokenWindows([Tokens(Path(), "uint16", 0, count) for count in sizes], 4, "")
    mixture = WindowMixture(windows, {1: size, 21: size + 1}, {1: shares}, seed=0)
    batches = [mixture.batch(step) for step in range(1, 41)]
    assert list(map(len, batches)) == [size] * 20 + [size + 1] * 20
    starts = np.array(sum(batches, []))
    for source, count in enumerate(mixture.counts):
        own = (
            starts[(starts >= windows.edges[source]) & (starts < windows.edges[source + 1])]
            - windows.edges[source]
        )
        assert abs(len(own) - len(starts) * shares[source] / sum(shares)) <= 3
        assert (own + 4 < sizes[source]).all()
        assert max(Counter(own[:count] // 4).values(), default=1) == 1


@pytest.mark.quick
def test_an_interrupted_build_is_not_taken_for_a_whole_one():
    class Interrupted(Bytes):
        def encode(self, texts):
            if "end" in texts[0]:
                raise KeyboardInterrupt
            return super().encode(texts)

    text = "é line\n" * 90_000 + "end"
    Path("long.txt").write_text(text, encoding="utf-16", newline="\r\n")
    with pytest.raises(KeyboardInterrupt):
        tokenize("long.txt", ReadOptions(), None, Interrupted())
    tokens, _ = tokenize("long.txt", ReadOptions(), None, Bytes())
    assert bytes(tokens.map().tolist()).decode() == text
    tokens.path.write_bytes(b"cut short")
    assert len(tokenize("long.txt", ReadOptions(), None, Bytes())[0].map()) == len(text.encode())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"from_scratch": True, "tokenizer": "bytes"},
        {"from_scratch": True, "tokenizer": "characters"},
    ],
)
def test_a_hugging_face_model_from_its_weights_or_its_config(options):
    settings = dict(
        pretrained_model=make_model("llama", "llama"),
        train_data=write_text(),
        eval_data=write_text("eval.txt", lines=1),
        **options,
    )
    settings.update(context=32, max_steps=2, optimizer="sgd", learning_rate=0.1)
    if options:
        Path("llama/model.safetensors").unlink()
    fit("fsdp", 2, "run", Pretrain, **settings).ok()
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/export")
    tokens = tokenizer(Path("eval.txt").read_text(), return_tensors="pt")["input_ids"]
    assert tokenizer.decode(tokens[0]) == Path("eval.txt").read_text()
    loss = transformers.AutoModelForCausalLM.from_pretrained("run/export")(
        tokens, labels=tokens
    ).loss
    evaluated = (
        on_ranks(1, call, "evaluate", "cpu", Pretrain, output_dir="run", **settings).ok().results[0]
    )
    assert [evaluated["eval/loss"], *series("run", "eval/loss")] == pytest.approx(
        [loss.item()] * 2, abs=1e-5
    )


@pytest.mark.quick
def test_files_left_out_and_lines_shared_with_the_evaluation_are_reported(capsys):
    lines = [f"line {n}, which is too long to come twice by chance\n" for n in range(9)]
    Path("books").mkdir()
    for name, part in {"books/a.txt": lines[:6], "books/b.md": lines, "c.txt": lines[4:]}.items():
        Path(name).write_text("".join(part))
    build("cpu", Pretrain, train_data="books", eval_data="c.txt").prepare_data()
    said = capsys.readouterr().out
    assert "b.md" in said and "2 of 5 long evaluation lines" in said
