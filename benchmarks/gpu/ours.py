"""The same jobs as samestep's own tasks."""

from pathlib import Path
from typing import Any

import torch

from networks.attention import PADDED, use_attention
from networks.decoding import continue_prompts, draw
from tasks.finetune import Finetune
from tasks.pretrain import Pretrain
from trainer import Callback, DDPTrainer

from .by_hand import llama
from .work import LORA_RANK, SMALL, Turn, sampling_prompts, sizes


def _fit(task: Any, turn: Turn, **settings: Any) -> None:
    class Ticks(Callback):
        def on_step_end(self, trainer: Any, updated: bool) -> None:
            if not updated:
                raise RuntimeError("A step that was dropped would be timed as a fast one.")
            turn.tick()

    job: Any = type("Job", (task, DDPTrainer), {"build_callbacks": lambda _: [Ticks()]})
    job(task.config_class(max_steps=10**4, eval_fraction=0, save_every=0, **settings)).fit()


def small(folder: Path) -> None:
    turn, text = Turn(folder, sizes().small_steps), str(folder / "characters.txt")
    _fit(Pretrain, turn, train_data=text, micro_batch_size=SMALL["windows"])


def pretrain(folder: Path, is_large: bool = False, fp8: bool = False) -> None:
    size = sizes(is_large)
    _fit(
        Pretrain,
        Turn(folder, size.steps),
        train_data=str(folder / "words.txt"),
        tokenizer=str(folder / "llama"),
        **{name: getattr(size, name) for name in ("context", "width", "layers", "heads")},
        global_batch_size=size.micro_batch * size.micro_batches,
        micro_batch_size=size.micro_batch,
        learning_rate=5e-4,
        precision="bf16",
        fp8=fp8,
        compile=True,
        compile_backend=size.compile_backend,
    )


def lora(folder: Path, is_compiled: bool) -> None:
    size = sizes()
    _fit(
        Finetune,
        Turn(folder, size.steps),
        train_data=str(folder / "examples.jsonl"),
        pretrained_model=str(folder / "llama"),
        lora_rank=LORA_RANK,
        sampler="sequential",
        global_batch_size=size.examples,
        micro_batch_size=size.examples,
        precision="bf16",
        half_weights=True,
        padding_free=True,
        **({"compile": True, "compile_backend": size.compile_backend} if is_compiled else {}),
    )


@torch.no_grad()
def sampling(folder: Path) -> None:
    turn, model, prompts = Turn(folder, steps=1, warm_up=1), llama(folder), sampling_prompts()
    use_attention(model, PADDED)
    while True:
        uniforms = torch.rand(prompts.shape, dtype=torch.float64, device=prompts.device)
        continue_prompts(model, prompts.tolist(), uniforms, [], draw)
        turn.tick()
