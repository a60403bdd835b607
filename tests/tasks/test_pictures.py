"""Fine-tuning a tiny LLaVA, beside a plain loop on its processor and its own loss."""

import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image
from tokenizers.processors import TemplateProcessing

from harness import difference, on_ranks, series, weights
from tasks.finetune import Finetune
from tiny_models import make_model, make_tokenizer, write_records
from toy import call, fit
from utils.data.pictures import open_picture

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
EXAMPLES = [
    ([0], "What?", "a cat"),
    ([], "Say hi", "hi"),
    ([1, 2], "Both?", "two"),
    ([], "1+1", "2"),
]


def make_llava():
    tokenizer = make_tokenizer(None)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    tokenizer.bos_token = "!"  # The template leaves it to the tokenizer, as LLaVA 1.5's does.
    opening = [("!", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("! $A", special_tokens=opening)
    shape = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=4)
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **shape),
        text_config=transformers.LlamaConfig(vocab_size=258, eos_token_id=0, **shape),
        image_token_id=257,
        vision_feature_layer=-1,
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained("llava")
    pictures = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    options = dict(vision_feature_select_strategy="default", num_additional_image_tokens=1)
    processor = transformers.LlavaProcessor(
        pictures, tokenizer, patch_size=4, chat_template=TEMPLATE, **options
    )
    processor.save_pretrained("llava")


def settings_for(**changes):
    make_llava()
    Path("data").mkdir()
    for number in range(3):
        pixels = np.random.default_rng(number).integers(0, 256, (10, 12, 3), np.uint8)
        Image.fromarray(pixels).save(f"data/{number}.png")
    records = [
        {"messages": chat([{"type": "image", "path": f"{n}.png"} for n in numbers], *texts)}
        for numbers, *texts in EXAMPLES
    ]
    return {
        "pretrained_model": "llava",
        "train_data": write_records("data/chats.jsonl", records),
        "eval_fraction": 0,
        "global_batch_size": 4,
        "micro_batch_size": 1,
        "max_steps": 2,
        "optimizer": "sgd",
        "learning_rate": 0.5,
        "scheduler": "constant",
        "warmup": 0,
        "max_grad_norm": 0,
        "log_every": 1,
        **changes,
    }


def chat(pictures, question, answer):
    return [
        {"role": "user", "content": [*pictures, {"type": "text", "text": question}]},
        {"role": "assistant", "content": [{"type": "text", "text": answer}]},
    ]


def inputs_for(processor, numbers, text):
    pictures = [Image.open(f"data/{n}.png") for n in numbers] or None
    return processor(
        text="<user>" + "<image>" * len(numbers) + text, images=pictures, return_tensors="pt"
    )


def mean_loss(model, processor):
    total = count = 0
    for numbers, question, answer in EXAMPLES:
        inputs = inputs_for(processor, numbers, f"{question}</s>\n<assistant>{answer}</s>")
        labels = inputs["input_ids"].clone()
        labels[:, : -len(answer) - 1] = -100
        total += model(**inputs, labels=labels).loss * (len(answer) + 1)
        count += len(answer) + 1
    return total / count


def load(folder):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    return model, transformers.AutoProcessor.from_pretrained(folder)


def plain_loop(trains_tower):
    model, processor = load("llava")
    model.model.vision_tower.requires_grad_(trains_tower)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(2):
        optimizer.zero_grad()
        mean_loss(model, processor).backward()
        optimizer.step()
    return dict(model.named_parameters())


@pytest.mark.parametrize(
    ("backends", "trains_tower"),
    [(["fsdp", "ddp"], False), pytest.param(["zero3", "fsdp"], True, marks=pytest.mark.slow)],
)
def test_a_plain_loops_steps_also_where_a_rank_has_no_picture(backends, trains_tower):
    settings = settings_for(train_vision_tower=trains_tower)
    fit(backends[0], 2, "run", Finetune, stop_at_step=1, **settings).ok()
    shutil.move("data", "moved")
    fit(backends[1], 2, "run", Finetune, train_data="moved/chats.jsonl", micro_batch_size=4).ok()
    shutil.move("moved", "data")
    assert difference(plain_loop(trains_tower), "run") < 1e-5


def test_an_adapters_export_scores_and_answers_as_the_run_does():
    settings = settings_for(lora_rank=2, lora_targets=["q_proj", "v_proj"], learning_rate=5.0)
    fit("cpu", 1, "run", Finetune, eval_data=settings["train_data"], **settings).ok()
    assert not any("vision" in name for name in weights("run"))
    model, processor = load("run/export")
    assert mean_loss(model, processor).item() == pytest.approx(series("run", "eval/loss")[-1], 1e-5)

    options = dict(output_dir="run", predict_data=settings["train_data"], max_new_tokens=4)
    found = on_ranks(2, call, "predict", "fsdp", Finetune, **options).ok().results[0]["prediction"]
    for (numbers, question, _), answer in zip(EXAMPLES, found, strict=True):
        inputs = inputs_for(processor, numbers, f"{question}</s>\n<assistant>")
        tokens = model.generate(**inputs, max_new_tokens=4)[0, inputs["input_ids"].shape[1] :]
        assert answer == processor.decode(tokens, skip_special_tokens=True)


@pytest.mark.slow
def test_other_layouts_give_the_same_loss_and_held_out_pictures_stay_with_the_run():
    settings = settings_for(max_steps=1)
    expected = mean_loss(*load("llava")).item()
    names = [[f"{n}.png" for n in numbers] for numbers, *_ in EXAMPLES]
    questions, answers = ([example[n] for example in EXAMPLES] for n in (1, 2))
    embedded = [
        [{"bytes": Path("data", n).read_bytes(), "path": "x"} for n in each] for each in names
    ]
    chats = [chat([{"type": "image"}] * len(numbers), *texts) for numbers, *texts in EXAMPLES]
    pd.DataFrame({"messages": chats, "images": embedded}).to_parquet("a.parquet")
    pd.DataFrame({"question": questions, "answer": answers, "image": names}).to_csv(
        "data/b.csv", index=False
    )
    marked = [
        [{"from": "human", "value": "<image>" * len(numbers) + q}, {"from": "gpt", "value": a}]
        for numbers, q, a in EXAMPLES
    ]
    pd.DataFrame({"conversations": marked, "images": names}).to_json(
        "data/c.json", orient="records"
    )
    for number, source in enumerate(["a.parquet", "data/b.csv", "data/c.json"]):
        fit("cpu", 1, f"run{number}", Finetune, **settings | {"train_data": source}).ok()
        assert series(f"run{number}", "train/loss") == [pytest.approx(expected, 1e-5)]

    fit(
        "cpu", 1, "run", Finetune, **settings | {"train_data": "a.parquet", "eval_fraction": 0.75}
    ).ok()
    Path("a.parquet").unlink()
    scores = on_ranks(1, call, "evaluate", "cpu", Finetune, output_dir="run").ok().results[0]
    assert scores["eval/loss"] == pytest.approx(series("run", "eval/loss")[-1])


@pytest.mark.slow
def test_a_missing_damaged_or_changed_picture_is_named_before_training():
    settings = settings_for()
    fit("cpu", 1, "run", Finetune, stop_at_step=1, **settings).ok()
    Image.new("RGB", (9, 9)).save(content := io.BytesIO(), "PNG")
    Path("data/2.png").write_bytes(content.getvalue())
    fit("cpu", 1, "run", Finetune, **settings).refused("dataset")
    Path("data/2.png").write_bytes(content.getvalue()[:30])
    fit("cpu", 1, "new", Finetune, **settings).refused("chats.jsonl, line 3", "2.png")
    Path("data/2.png").unlink()
    fit("cpu", 1, "new", Finetune, **settings).refused("chats.jsonl, line 3", "2.png")
    text_only = {"pretrained_model": make_model("llama", "llama")}
    fit("cpu", 1, "new", Finetune, **settings | text_only).refused("line 1 has a picture")


def test_sixteen_bits_are_scaled_and_what_is_transparent_is_white():
    Image.fromarray(np.array([[0, 2**15]], np.uint16)).save("deep.png")
    assert np.asarray(open_picture("deep.png", ""))[0, :, 0].tolist() == [0, 128]
    Image.new("RGBA", (1, 1)).save("clear.png")
    assert open_picture("clear.png", "").getpixel((0, 0)) == (255, 255, 255)
