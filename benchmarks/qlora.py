"""Peak memory of loading, training and merging a Llama of 415M parameters, with and without NF4.

The figure is the memory that the process has allocated, over what it had before it began to load.
Pages of mapped files are left out, as the system takes those back whenever it needs them.
"""

import json
import re
import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tasks.finetune import Finetune, FinetuneConfig
from trainer import Callback, CPUTrainer

from .processes import cores_for, on_ranks
from .report import Table

RANK, STEPS = 16, 2
RECORDS = [{"prompt": f"Count to {n}.", "completion": " and then more" * 20} for n in range(STEPS)]


class Peaks:
    """A thread looks every 2 ms, as Linux's own peak counts mapped files too."""

    def __init__(self) -> None:
        self.start = self.highest = self._now()
        self.of_phases: list[float] = []
        threading.Thread(target=self._watch, daemon=True).start()

    def end_phase(self) -> None:
        self.of_phases.append(self.highest - self.start)
        self.highest = self._now()

    def _watch(self) -> None:
        while True:
            self.highest = max(self.highest, self._now())
            time.sleep(0.002)

    def _now(self) -> float:
        return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _save_model(folder: str) -> None:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=1536,
        intermediate_size=4096,
        num_hidden_layers=12,
        num_attention_heads=12,
        tie_word_embeddings=True,
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)


def _samestep(folder: str, is_quantized: bool) -> list[float]:
    import peft  # noqa: F401  (Its import is no part of loading.)

    class Phases(Callback):
        def on_start(self, trainer: Any) -> None:
            peaks.end_phase()

        def on_step_end(self, trainer: Any, updated: bool) -> None:
            if trainer.step == STEPS:
                peaks.end_phase()

    Path("records.json").write_text(json.dumps(RECORDS))
    config = FinetuneConfig(
        pretrained_model=folder,
        train_data="records.json",
        chat_template="none",
        lora_rank=RANK,
        quantize="nf4" if is_quantized else None,
        merge_lora=True,
        global_batch_size=1,
        micro_batch_size=1,
        eval_fraction=0,
    )
    job: Any = type("Job", (Finetune, CPUTrainer), {"build_callbacks": lambda self: [Phases()]})
    peaks = Peaks()
    job(config).fit()
    peaks.end_phase()
    return peaks.of_phases


def _trl(folder: str, is_quantized: bool) -> list[float]:
    import datasets
    import peft
    import transformers
    from trl import SFTConfig, SFTTrainer

    options: dict[str, Any] = {"dtype": torch.float32, "device_map": "cpu"}
    if is_quantized:
        settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        options["quantization_config"] = settings
    arguments = SFTConfig(
        "run",
        per_device_train_batch_size=1,
        max_steps=STEPS,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to="none",
    )
    adapters = peft.LoraConfig(r=RANK, target_modules="all-linear")
    dataset, peaks = datasets.Dataset.from_list(RECORDS), Peaks()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    trainer = SFTTrainer(model, arguments, train_dataset=dataset, peft_config=adapters)
    peaks.end_phase()
    trainer.train()
    peaks.end_phase()
    return peaks.of_phases


def measure(data: Path, rounds: int) -> list[Table]:
    rows = [["Peak, in MB", "Loading", "Training", "Merging and its audit"]]
    with tempfile.TemporaryDirectory() as folder:
        on_ranks(1, cores_for(1), _save_model, folder)
        for trainer, loop in (("TRL", _trl), ("samestep", _samestep)):
            for method, is_quantized in (("LoRA", False), ("QLoRA", True)):
                peaks = on_ranks(1, cores_for(1), partial(loop, folder, is_quantized))[0]
                rows.append([f"{trainer}, {method}", *[*(f"{p:.0f}" for p in peaks), ""][:3]])
    return [{"title": "A base of 1,580 MB in fp32", "rows": rows}]
