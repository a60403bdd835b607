"""The memory of one long sequence's activations on each rank, with and without a split.

It is the peak of a step, less what the rank holds as that step begins. FSDP returns each freed
tensor to the system, so the resident memory follows the tensors.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from tasks.finetune import Finetune
from tasks.pretrain import Pretrain
from tests.tiny_models import make_tokenizer
from trainer import Callback, FSDPTrainer

from .processes import on_ranks, peak_memory_mb
from .report import Table

TOKENS, WIDTH, LAYERS, HEADS = 8192, 256, 8, 4


class Peak(Callback):
    """Of the second step, in which the optimizer has its state already."""

    def on_step_end(self, trainer: Any, updated: bool) -> None:
        if trainer.step == 1:
            peak_memory_mb()
            self.before = peak_memory_mb()

    def before_update(self, trainer: Any) -> None:
        if trainer.step == 2:
            trainer.activations = peak_memory_mb() - self.before


def _activations(task: Any, settings: dict[str, Any]) -> float:
    class Measured(task, FSDPTrainer):
        def build_callbacks(self) -> list[Callback]:
            return [Peak()]

    settings |= {"global_batch_size": 1, "micro_batch_size": 1, "max_steps": 9, "stop_at_step": 2}
    # The audit of the loss would run a pass of its own inside the step that is measured.
    settings |= {"per_micro_batch_loss": True, "eval_fraction": 0, "output_dir": "run"}
    job = Measured(task.config_class(**settings))
    job.fit()
    return job.activations


def _write_inputs(folder: Path) -> dict[str, tuple[Any, dict[str, Any]]]:
    config = transformers.LlamaConfig(
        vocab_size=257,
        hidden_size=WIDTH,
        intermediate_size=3 * WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=2,
        max_position_embeddings=TOKENS,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "llama")
    make_tokenizer(None).save_pretrained(folder / "llama")
    (folder / "text.txt").write_text("the cat sat on a dog. " * TOKENS)
    records = [{"prompt": f"{n}?", "response": "so " * (100 + 7 * n % 300)} for n in range(150)]
    (folder / "chat.jsonl").write_text("\n".join(map(json.dumps, records)))

    text = {"train_data": str(folder / "text.txt"), "context": TOKENS}
    llama = {"pretrained_model": str(folder / "llama")}
    packed = {"train_data": str(folder / "chat.jsonl"), "packing": True, "max_length": TOKENS}
    return {
        "The decoder": (Pretrain, text | {"width": WIDTH, "layers": LAYERS, "heads": HEADS}),
        "A Llama": (Pretrain, text | llama),
        "A Llama, packed, with LoRA": (Finetune, packed | llama | {"lora_rank": 8}),
        "A Llama, half recomputed": (Pretrain, text | llama | {"activation_checkpointing": 0.5}),
        "A Llama, all recomputed": (Pretrain, text | llama | {"activation_checkpointing": True}),
    }


def measure(data: Path, rounds: int) -> list[Table]:
    rows = [["Model", "One rank, MB", "`--context_parallel 2`, MB", "Ratio"]]
    with tempfile.TemporaryDirectory() as folder:
        for name, (task, settings) in _write_inputs(Path(folder)).items():
            (whole,) = on_ranks(1, 2, _activations, task, settings)
            split = max(on_ranks(2, 1, _activations, task, settings | {"context_parallel": 2}))
            rows.append([name, f"{whole:.0f}", f"{split:.0f}", f"{split / whole:.2f}"])
    return [{"title": f"Activations of {TOKENS:,} tokens, on each rank", "rows": rows}]
