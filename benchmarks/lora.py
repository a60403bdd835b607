"""LoRA on SmolLM2-135M and GSM8K in fp32. Each trainer takes the same 64 examples, in 2 steps."""

import json
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tasks.finetune import Finetune, FinetuneConfig
from trainer import CPUTrainer, DDPTrainer
from utils.data.chat_template import ChatTemplate

from .processes import Clock, cores_for, on_ranks, peak_memory_mb
from .report import Table, alternate

NEEDS, ROUNDS = ["gsm8k_train.jsonl"], 3
MODEL, RANK, BATCH, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 32, 2


def _examples(lines: list[str]) -> tuple[Any, list[dict[str, list[int]]]]:
    from transformers import AutoTokenizer

    tokenizer, examples = AutoTokenizer.from_pretrained(MODEL), []
    for record in map(json.loads, lines):
        turns = {"user": record["question"], "assistant": record["answer"]}
        conversation = [{"role": role, "content": text} for role, text in turns.items()]
        tokens, is_response = ChatTemplate(tokenizer).encode_example(conversation, "")
        labels = [token if keep else -100 for token, keep in zip(tokens, is_response, strict=True)]
        examples.append({"input_ids": tokens, "labels": labels})
    return tokenizer, examples


def _hugging_face(lines: list[str], best: bool) -> tuple[float, float]:
    import transformers
    from peft import LoraConfig, get_peft_model

    clock = Clock(0, STEPS)

    class Ticks(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            clock.note()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            clock.tick()

    tokenizer, examples = _examples(lines)
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = get_peft_model(
        base, LoraConfig(r=RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    size = 2 if best else 8
    arguments = transformers.TrainingArguments(
        "run",
        per_device_train_batch_size=size,
        gradient_accumulation_steps=BATCH // size,
        num_train_epochs=1,
        save_strategy="no",
        train_sampling_strategy="group_by_length" if best else "random",
    )
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    transformers.Trainer(model, arguments, collate, examples, callbacks=[Ticks()]).train()
    return clock.seconds, peak_memory_mb()


def _samestep(lines: list[str]) -> tuple[float, float]:
    Path("rows.jsonl").write_text("\n".join(lines))
    clock = Clock(0, STEPS)
    backend = DDPTrainer if torch.cuda.is_available() else CPUTrainer
    job: Any = type("Job", (Finetune, backend), {"build_callbacks": lambda self: [clock]})
    job(
        FinetuneConfig(
            pretrained_model=MODEL, train_data="rows.jsonl", lora_rank=RANK, eval_fraction=0
        )
    ).fit()
    return clock.seconds, peak_memory_mb()


def measure(data: Path, rounds: int) -> list[Table]:
    lines = (data / NEEDS[0]).read_text().splitlines()[: BATCH * STEPS]
    tokens = sum(len(example["input_ids"]) for example in _examples(lines)[1])
    run = partial(on_ranks, 1, cores_for(1))
    runs = {
        "Hugging Face, defaults": partial(run, _hugging_face, lines, False),
        "Hugging Face, best": partial(run, _hugging_face, lines, True),
        "samestep": partial(run, _samestep, lines),
    }
    values = {name: [ranks[0] for ranks in each] for name, each in alternate(runs, rounds).items()}
    seconds = {name: [each[0] for each in values[name]] for name in runs}
    rows = [
        [
            name,
            f"{tokens / statistics.median(seconds[name]):.0f}",
            f"{max(each[1] for each in values[name]):.0f}",
        ]
        for name in runs
    ]
    return [
        {"title": "LoRA on SmolLM2-135M", "unit": "s", "rounds": seconds},
        {"title": "LoRA's speed and memory", "rows": [["", "real tokens/s", "peak MB"], *rows]},
    ]
