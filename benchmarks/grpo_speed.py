"""A whole step of GRPO with LoRA on SmolLM2-135M and GSM8K's prompts, beside TRL's GRPOTrainer.

The reward gives each response another value, so that no group is tied and could be left out.
"""

import json
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tasks.grpo import GRPO, GRPOConfig
from trainer import CPUTrainer, DDPTrainer

from .processes import Clock, cores_for, on_ranks
from .report import Table, alternate

NEEDS, ROUNDS = ["gsm8k_train.jsonl"], 1
MODEL, RANK, GROUP, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 8, 96
PROMPTS = (8, 2)
"""The task's default batch, and a small one."""


def reward(prompt: str, response: str) -> float:
    return zlib.crc32(response.encode()) / 2**32


def _samestep(questions: list[str]) -> float:
    Path("prompts.json").write_text(json.dumps([{"prompt": each} for each in questions]))
    Path("reward.py").write_text("from benchmarks.grpo_speed import reward")
    clock = Clock(0, 1)
    backend = DDPTrainer if torch.cuda.is_available() else CPUTrainer
    job: Any = type("Job", (GRPO, backend), {"build_callbacks": lambda self: [clock]})
    config = GRPOConfig(
        pretrained_model=MODEL,
        train_data="prompts.json",
        reward=["reward.py:reward"],
        lora_rank=RANK,
        global_batch_size=len(questions),
        group_size=GROUP,
        max_new_tokens=TOKENS,
        max_steps=1,
        per_micro_batch_loss=True,  # This turns off an audit that only a launch's first steps have.
        eval_fraction=0,
        save_every_epochs=0,
        precision="fp32",
    )
    job(config).fit()
    return clock.seconds


def _trl(questions: list[str]) -> float:
    """Without its default recomputation, which would make it slower."""
    import datasets
    import peft
    import transformers
    import trl

    clock = Clock(0, 1)

    class Ticks(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            clock.note()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            clock.tick()

    def rewards(completions: list[Any], **_: Any) -> list[float]:
        return [reward("", each[0]["content"]) for each in completions]

    records = [{"prompt": [{"role": "user", "content": each}]} for each in questions]
    arguments = trl.GRPOConfig(
        "run",
        per_device_train_batch_size=GROUP,
        gradient_accumulation_steps=len(questions),
        num_generations=GROUP,
        max_completion_length=TOKENS,
        max_steps=1,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": torch.float32},
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        save_strategy="no",
        report_to="none",
    )
    adapters = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    dataset = datasets.Dataset.from_list(records)
    trl.GRPOTrainer(
        MODEL, rewards, arguments, dataset, peft_config=adapters, callbacks=[Ticks()]
    ).train()
    return clock.seconds


def measure(data: Path, rounds: int) -> list[Table]:
    lines = (data / NEEDS[0]).read_text().splitlines()
    loops, tables = {"TRL": _trl, "samestep": _samestep}, []
    for count in PROMPTS:
        questions = [json.loads(line)["question"] for line in lines[:count]]
        runs = {name: partial(on_ranks, 1, cores_for(1), f, questions) for name, f in loops.items()}
        seconds = {name: [s[0] for s in found] for name, found in alternate(runs, rounds).items()}
        tables.append({"title": f"A step of GRPO, {count} prompts", "unit": "s", "rounds": seconds})
    return tables
