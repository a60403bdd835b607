"""SmolVLM-256M-Instruct learns to name a flag's colour and team. transformers runs the export."""

import json
import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from tasks.finetune import Finetune, FinetuneConfig
from trainer import CPUTrainer

from .processes import cores_for, on_ranks
from .report import Table

MODEL, QUESTION = "HuggingFaceTB/SmolVLM-256M-Instruct", "Whose flag is this?"
TEAMS = {"red": "Red, the Foxes", "blue": "Blue, the Herons", "green": "Green, the Newts"}
TRAINED, HELD_OUT, BATCH = 60, 9, 3


def _draw_flags() -> list[dict[str, str]]:
    generator, records = random.Random(0), []
    for number in range(TRAINED + HELD_OUT):
        colour, picture = list(TEAMS)[number % len(TEAMS)], Image.new("RGB", (96, 96), "white")
        left, top, size = (generator.randrange(*limits) for limits in ((40,), (40,), (30, 56)))
        pen = ImageDraw.Draw(picture)
        generator.choice([pen.ellipse, pen.rectangle])((left, top, left + size, top + size), colour)
        picture.save(f"{number}.png")
        records.append({"image": f"{number}.png", "question": QUESTION, "answer": TEAMS[colour]})
    return records


def _answers(folder: str, records: list[dict[str, str]]) -> list[str]:
    import transformers

    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
    processor = transformers.AutoProcessor.from_pretrained("run/export")
    answers = []
    for record in records:
        parts = [{"type": "image", "path": record["image"]}, {"type": "text", "text": QUESTION}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": parts}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        tokens = model.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
        answers.append(processor.decode(tokens, skip_special_tokens=True).strip())
    return answers


def _train() -> list[list[str]]:
    records = _draw_flags()
    Path("flags.json").write_text(json.dumps(records[:TRAINED]))
    config = FinetuneConfig(
        pretrained_model=MODEL,
        train_data="flags.json",
        output_dir="run",
        processor_options={"do_image_splitting": False},
        lora_rank=16,
        learning_rate=1e-3,
        global_batch_size=BATCH,
        micro_batch_size=1,
        eval_fraction=0,
    )
    job: Any = type("Job", (Finetune, CPUTrainer), {})
    job(config).fit()
    rows, held_out = [], records[TRAINED:]
    for name, folder in (("As published", MODEL), ("The export", "run/export")):
        answers = _answers(folder, held_out)
        right = sum(a == record["answer"] for a, record in zip(answers, held_out, strict=True))
        rows.append([name, f"{right} of {HELD_OUT}", answers[0]])
    return rows


def measure(data: Path, rounds: int) -> list[Table]:
    rows = [["", "Right", "Its first answer"], *on_ranks(1, cores_for(1), _train)[0]]
    return [{"title": f"SmolVLM after {TRAINED // BATCH} steps", "rows": rows}]
