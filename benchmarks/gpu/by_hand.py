"""The loops to beat: plain PyTorch, tuned by hand, and Hugging Face's trainers and `generate`."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from networks import decoder

from ..processes import own_device
from .work import LORA_RANK, SMALL, Turn, lora_examples, sampling_prompts, sizes


def _train(model: nn.Module, losses: Callable[[int], Iterator[Tensor]], turn: Turn) -> None:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 5e-4, fused=True)
    for step in itertools.count():
        for loss in losses(step):
            loss.backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        turn.tick()


def _sent(tensor: Tensor) -> Tensor:
    pinned = tensor.pin_memory() if torch.cuda.is_available() else tensor
    return pinned.to(own_device(), non_blocking=True)


def _in_bf16(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    with torch.autocast(own_device().type, torch.bfloat16):
        return function(*arguments)


def _next_token_loss(model: nn.Module, windows: Tensor) -> Tensor:
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def small(folder: Path) -> None:
    turn = Turn(folder, sizes().small_steps)
    model = decoder.Decoder(SMALL["vocabulary"], SMALL["context"]).to(own_device())
    data = torch.randint(SMALL["vocabulary"], (100, SMALL["windows"], SMALL["context"] + 1))
    _train(model, lambda step: iter([_next_token_loss(model, _sent(data[step % 100]))]), turn)


def pretrain(folder: Path, is_large: bool = False) -> None:
    """The model and its loss as one graph, with the cheapest way to pair rotary features."""

    def rotate_halves(heads: Tensor, turns: Tensor) -> Tensor:
        (x, y), (cos, sin) = heads.chunk(2, -1), turns.unbind(-1)
        return torch.cat([x * cos - y * sin, x * sin + y * cos], -1).to(heads.dtype)

    size, decoder._rotate = sizes(is_large), rotate_halves
    turn = Turn(folder, size.steps)
    shape = (size.vocabulary, size.context, size.width, size.layers, size.heads)
    model = decoder.Decoder(*shape).to(own_device())
    data = torch.randint(
        size.vocabulary, (8, size.micro_batches, size.micro_batch, size.context + 1)
    )
    mean_loss = torch.compile(partial(_next_token_loss, model), backend=size.compile_backend)

    def losses(step: int) -> Iterator[Tensor]:
        for windows in data[step % 8]:
            yield _in_bf16(mean_loss, _sent(windows)) / size.micro_batches

    _train(model, losses, turn)


def llama(folder: Path, attention: str = "sdpa") -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(
        folder / "llama", dtype=torch.bfloat16, attn_implementation=attention
    ).to(own_device())


def generate(folder: Path) -> None:
    turn, model, prompts = Turn(folder, steps=1, warm_up=1), llama(folder), sampling_prompts()
    length = {"max_new_tokens": prompts.shape[1], "min_new_tokens": prompts.shape[1]}
    while True:
        mask = torch.ones_like(prompts)
        model.generate(
            prompts, attention_mask=mask, do_sample=True, top_k=0, pad_token_id=0, **length
        )
        turn.tick()


def _adapted_llama(folder: Path, attention: str) -> Any:
    import peft

    base = llama(folder, attention)
    options = peft.LoraConfig(r=LORA_RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(base, options)


def _labelled() -> list[dict[str, list[int]]]:
    return [
        {"input_ids": [*prompt, *response, 0], "labels": [*[-100] * len(prompt), *response, 0]}
        for prompt, response in lora_examples()
    ]


def hugging_face(folder: Path, with_trl: bool = False) -> None:
    """Liger's kernels need a GPU. TRL's default recomputation is off, as it only costs time."""
    import transformers

    turn, has_gpu = Turn(folder, sizes().steps), torch.cuda.is_available()

    class Ticks(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            turn.tick()

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "llama", pad_token="w0")
    settings = {
        "per_device_train_batch_size": sizes().examples,
        "num_train_epochs": 1000,
        "bf16": has_gpu,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": [],
    }
    pad = transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=8)
    model = _adapted_llama(folder, "sdpa")
    if with_trl:
        import datasets
        import trl

        arguments = trl.SFTConfig("run", use_liger_kernel=has_gpu, **settings)
        examples = datasets.Dataset.from_list(_labelled())
        trl.SFTTrainer(
            model, arguments, pad, examples, None, tokenizer, callbacks=[Ticks()]
        ).train()
    else:
        arguments = transformers.TrainingArguments("run", **settings)
        transformers.Trainer(model, arguments, pad, _labelled(), callbacks=[Ticks()]).train()


def _attend_in_one_row(_: Any, *parts: Any, edges: Tensor, **__: Any) -> tuple[Tensor, None]:
    query, key, value = (part[0].transpose(0, 1).bfloat16() for part in parts[:3])
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    if not query.is_cuda:  # which has no variable-length kernel
        example = torch.bucketize(torch.arange(len(query)), edges, right=True)
        query, key, value = (part.transpose(0, 1) for part in (query, key, value))
        sees = (example[:, None] == example).tril()
        return F.scaled_dot_product_attention(query, key, value, sees).transpose(0, 1)[None], None
    from torch.nn.attention.varlen import varlen_attn

    mixed: Any = varlen_attn(query, key, value, edges, edges, 1024, 1024, window_size=(-1, 0))
    return mixed[None], None


def _loss_gradient(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    shares = (hidden @ weight.T).float().softmax(-1)
    is_target = torch.arange(len(weight), device=targets.device) == targets[:, None]
    return (shares - is_target.float()).to(weight.dtype) @ weight


def lora(folder: Path, is_compiled: bool) -> None:
    """No padding, and the frozen output layer's gradient made by hand, in chunks."""
    import transformers

    size, examples, gradient_of = sizes(), _labelled(), _loss_gradient
    turn = Turn(folder, size.steps)
    transformers.AttentionInterface.register("one_row", _attend_in_one_row)
    model = _adapted_llama(folder, "one_row").to(own_device()).train()
    for module in model.modules():
        if hasattr(module, "cast_input_dtype_enabled"):  # peft would widen each input to fp32
            module.cast_input_dtype_enabled = False
    body, weight = model.get_decoder(), model.get_output_embeddings().weight
    if is_compiled:
        compile_ragged: Any = partial(torch.compile, backend=size.compile_backend, dynamic=True)
        gradient_of = compile_ragged(gradient_of)
        for block in body.layers:
            block.forward = compile_ragged(block.forward)

    def surrogate_loss(rows: list[dict[str, list[int]]]) -> Tensor:
        lengths = torch.tensor([0, *(len(row["labels"]) - 1 for row in rows)])
        tokens = torch.tensor([token for row in rows for token in row["input_ids"][:-1]])
        targets = torch.tensor([token for row in rows for token in row["labels"][1:]])
        positions = torch.cat([torch.arange(length) for length in lengths.tolist()])
        places, edges = (targets >= 0).nonzero()[:, 0], _sent(lengths.cumsum(0).int())
        hidden = body.embed_tokens(_sent(tokens)[None])
        angles = body.rotary_emb(hidden, _sent(positions)[None])
        for block in body.layers:
            hidden = block(hidden, position_embeddings=angles, edges=edges)
        hidden = body.norm(hidden[0, _sent(places)])
        chunks = zip(hidden.detach().split(2048), _sent(targets[places]).split(2048), strict=True)
        gradient = torch.cat([gradient_of(some, weight, wanted) for some, wanted in chunks])
        return (hidden * gradient).sum() / len(places)

    def losses(step: int) -> Iterator[Tensor]:
        yield _in_bf16(
            surrogate_loss, examples[step % size.steps * size.examples :][: size.examples]
        )

    _train(model, losses, turn)
