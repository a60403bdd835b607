"""The jobs' sizes and inputs, and their clock. Without a GPU, everything is tiny."""

import fcntl
import json
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..processes import own_device, peak_memory_mb


@dataclass(frozen=True)
class Sizes:
    vocabulary: int = 49_152
    width: int = 768
    layers: int = 12
    heads: int = 12
    context: int = 1024
    micro_batch: int = 16
    micro_batches: int = 4
    examples: int = 32
    """In a LoRA step."""
    llama: tuple[int, ...] = (128_256, 2048, 8192, 16, 32, 8)
    """Llama 3.2 1B's vocabulary, widths, layers and heads. The time does not depend on weights."""
    compile_backend: str = "inductor"
    steps: int = 5
    """In a timed round. LoRA's data lasts just so many, so that all rounds have the same tokens."""
    small_steps: int = 100
    warm_up: int = 15
    sampled_tokens: int = 128


TINY = Sizes(64, 16, 2, 2, 8, 2, 2, 2, (64, 16, 16, 2, 2, 1), "eager", 2, 2, 2, 4)
SMALL = {"vocabulary": 65, "context": 64, "windows": 12}
"""The pre-training task's defaults, on characters."""
ROUNDS, LORA_RANK = 3, 16


def sizes(is_large: bool = False) -> Sizes:
    """The large decoder has 1.1B parameters. FP8 takes no layer that is narrower than 128."""
    if not torch.cuda.is_available():
        return replace(TINY, width=128) if is_large else TINY
    return Sizes(width=2048, layers=20, heads=16, micro_batch=8) if is_large else Sizes()


def sampling_prompts() -> torch.Tensor:
    """8 prompts with 8 responses each. A response is as long as its prompt."""
    size = sizes()
    prompts = torch.randint(1, size.vocabulary, (8, size.sampled_tokens), device=own_device())
    return prompts.repeat_interleave(8, 0)


def lora_examples() -> list[tuple[list[int], list[int]]]:
    """Random prompts and responses, with lengths spread as GSM8K's are in a chat template."""
    size, draw = sizes(), np.random.default_rng(0)
    lengths = draw.lognormal(np.log([88, 112]), [0.24, 0.5], (size.examples * size.steps, 2))
    return [
        (
            draw.integers(1, size.vocabulary, a).tolist(),
            draw.integers(1, size.vocabulary, b).tolist(),
        )
        for a, b in lengths.astype(int)
    ]


def write_inputs(folder: Path) -> None:
    """A model and texts, in which each word is one token."""
    import tokenizers
    import transformers

    def text(tokens: Any) -> str:
        return " ".join(f"w{token}" for token in tokens)

    size, draw = sizes(), np.random.default_rng(0)
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(size.vocabulary)}, "w0")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="w0")
    tokenizer.save_pretrained(folder / "llama")
    names = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
    names += ["num_attention_heads", "num_key_value_heads"]
    shape = dict(zip(names, size.llama, strict=True))
    config = transformers.LlamaConfig(**shape, tie_word_embeddings=True, eos_token_id=0)
    with own_device():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "llama")

    records = (json.dumps({"prompt": text(a), "response": text(b)}) for a, b in lora_examples())
    (folder / "examples.jsonl").write_text("\n".join(records))
    lines = draw.integers(1, size.vocabulary, (256, size.context))
    (folder / "words.txt").write_text("\n".join(map(text, lines)))
    characters = draw.integers(SMALL["vocabulary"], size=100_000)
    (folder / "characters.txt").write_text("".join(chr(ord("0") + n) for n in characters))


class Turn:
    """Contenders warm up side by side, and are then timed with the device to themselves.

    Each calls `tick` after each step. The last one writes the result and ends the process.
    """

    def __init__(self, folder: Path, steps: int, warm_up: int | None = None) -> None:
        self.steps, self.left, self.marks = steps, warm_up or sizes().warm_up, list[float]()
        self.lock = (folder / "device.lock").open("w")
        fcntl.flock(self.lock, fcntl.LOCK_SH)

    def tick(self) -> None:
        self.left -= 1
        if self.left:
            return
        torch.get_device_module(own_device()).synchronize()
        if not self.marks:
            torch.cuda.empty_cache()
            fcntl.flock(self.lock, fcntl.LOCK_UN)
            fcntl.flock(self.lock, fcntl.LOCK_EX)
            peak_memory_mb()
        self.marks.append(time.perf_counter())
        self.left = self.steps
        if len(self.marks) > ROUNDS:
            seconds = (np.diff(self.marks) / self.steps).tolist()
            Path("result.json").write_text(json.dumps([seconds, peak_memory_mb()]))
            os._exit(0)
