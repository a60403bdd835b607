"""The model of a generated program. It is causal, so padding cannot reach a real token."""

import copy
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint

from .choices import LATE, Choices

WIDTH, TOKENS = 5, 7  # so that nothing divides evenly among the ranks


@dataclass
class Boxed:
    hidden: torch.Tensor


CONTAINERS: dict[str | None, Any] = {  # how a block packs its result, and how that is unpacked
    None: (lambda x: x, lambda x: x),
    "tuple": (lambda x: (None, x, x.sum()), lambda box: box[1]),
    "dict": (lambda x: {"hidden": [x], "count": 1}, lambda box: box["hidden"][0]),
    "dataclass": (Boxed, lambda box: box.hidden),
    "object": (lambda x: SimpleNamespace(parts=(x,)), lambda box: box.parts[0]),
}


def _perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, 3), nn.GELU(), nn.Linear(3, WIDTH))


MIXERS: dict[str | None, Any] = {
    None: nn.Identity,
    "norm": lambda: nn.LayerNorm(WIDTH, eps=0.01),
    "conv": lambda: nn.Conv1d(WIDTH, WIDTH, 2, padding=1),
    "gru": lambda: nn.GRU(WIDTH, WIDTH, batch_first=True),
    "lstm": lambda: nn.LSTM(WIDTH, WIDTH, batch_first=True),
    "attention": lambda: nn.MultiheadAttention(WIDTH, 1, batch_first=True),
    "transformer": lambda: nn.TransformerEncoderLayer(WIDTH, 1, 3, 0, "gelu", 0.01, True),
    "nested": lambda: nn.Sequential(_perceptron(), _perceptron()),
    "experts": lambda: nn.ModuleList(_perceptron() for _ in range(3)),
    "complex": lambda: nn.ParameterList([torch.randn(3, dtype=torch.complex64)]),
}


class Block(nn.Module):
    def __init__(self, choices: Choices) -> None:
        super().__init__()
        self.choices = choices
        self.mixer = MIXERS[choices.get("block")]()
        self.linear, self.out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        if choices.get("unused") in ("always", "some_samples"):
            self.seldom = nn.Linear(WIDTH, WIDTH)
        if buffer := choices.get("buffer"):
            first = {"late": None, "growing": torch.zeros(0), "counter": torch.tensor(0)}
            self.register_buffer("kept", first.get(buffer, torch.rand(WIDTH)), buffer != "unsaved")

    def forward(self, x: torch.Tensor, ids: torch.Tensor) -> Any:
        hidden = self.linear(self.mix(x, ids)).tanh()
        if self.choices.get("unused") == "some_samples" and (rare := ids[..., None] == 6).any():
            hidden = hidden + self.seldom(x) * rare
        if (kept := getattr(self, "kept", None)) is not None:
            hidden = hidden + 0.1 * kept.sum()
        if "mode" in self.choices and self.training:
            hidden = hidden * 0.8
        return CONTAINERS[self.choices.get("container")][0](x + self.out(hidden))

    def mix(self, x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        match self.choices.get("block"):
            case "conv":
                return self.mixer(x.mT)[..., :-1].mT
            case "gru" | "lstm":
                return self.mixer(x)[0]
            case "attention":
                return self.mixer(x, x, x, attn_mask=future)[0]
            case "transformer":
                return self.mixer(x, future)
            case "experts":
                for number, expert in enumerate(self.mixer):
                    if (chosen := ids[..., None] // 3 == number).any():
                        x = x + expert(x) * chosen
                return x
            case "complex":
                return torch.fft.irfft(torch.fft.rfft(x) * self.mixer[0], WIDTH)
        return self.mixer(x)


class Folding(Block):
    """Its `train` writes to a weight, as one that folds in an adapter does."""

    def train(self, mode: bool = True) -> "Folding":
        if mode != self.training:
            self.out.bias.data += -0.125 if mode else 0.125
        return super().train(mode)


class Network(nn.Module):
    def __init__(self, choices: Choices) -> None:
        super().__init__()
        self.choices, layout, table = choices, choices.get("layout"), choices.get("table")
        options: Any = (
            {table: {"padding_idx": 0, "max_norm": 1.0}.get(table, True)} if table else {}
        )
        self.table = nn.Embedding(TOKENS, WIDTH, **options)
        self.table.weight.data *= 0.5
        self.first = nn.Linear(3, WIDTH)
        block = Folding if choices.get("mode") == "override" else Block
        count = {"one_block": 1, "three_blocks": 3}.get(layout or "", 2)
        self.blocks: Any = nn.ModuleList(block(choices) for _ in range(count))
        if layout == "repeated":
            self.blocks.append(self.blocks[0])
        self.side, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, TOKENS)

    def forward(self, batch: Any, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        layout, unused = self.choices.get("layout"), self.choices.get("unused")
        x = self.first(batch["x"]) + self.table(batch["ids"])
        blocks = [*self.blocks, self.blocks[0]] if layout == "called_twice" else [*self.blocks]
        for number, block in enumerate(blocks[::-1] if layout == "reversed" else blocks):
            if unused == "detached_block" and number == 0:
                x = x + self.call(block, x, batch["ids"]).detach()
            elif not (unused == "skipped_block" and (number + step) % 3 == 0):
                x = self.call(block, x, batch["ids"])
        if unused != "some_steps" or step % 2:
            x = x + self.side(x).tanh()
        return self.last(self.use_extra(x)), x

    def call(self, block: nn.Module, x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        how = self.choices.get("recompute", "")
        if how.endswith("reentrant") and x.requires_grad:
            result = checkpoint(block, x, ids, use_reentrant=how == "reentrant")
        else:
            result = block(x, ids=ids)
        return CONTAINERS[self.choices.get("container")][1](result)

    def use_extra(self, x: torch.Tensor) -> torch.Tensor:
        extra: Any = getattr(self, "extra", None)
        match self.choices.get("extra"):
            case "scalar" | "double":
                return (x * extra).float()
            case "integer":
                return x[..., extra]
            case "empty":
                return x + extra.sum()
            case "parameter_list":
                return x * extra[0] + extra[1]
            case "teacher":
                return x + extra(x).tanh()
        return x


class Symmetric(nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.triu() + weight.triu(1).T


class LowRank(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down, self.up = (nn.Parameter(0.3 * torch.randn(2, WIDTH)) for _ in range(2))

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight + self.up.T @ self.down


EXTRAS: dict[str, Any] = {
    "scalar": lambda model: nn.Parameter(torch.tensor(0.7)),
    "double": lambda model: nn.Parameter(torch.rand(WIDTH, dtype=torch.float64)),
    "integer": lambda model: nn.Parameter(torch.randperm(WIDTH), requires_grad=False),
    "empty": lambda model: nn.Parameter(torch.zeros(0)),
    "parameter_list": lambda model: nn.ParameterList(torch.rand(WIDTH) for _ in range(2)),
    "teacher": lambda model: copy.deepcopy(model.side).requires_grad_(False),
}
TIES: dict[str, Any] = {
    "head": lambda model: (model.last, model.table),
    "across_blocks": lambda model: (model.blocks[-1].out, model.blocks[0].out),
    "block_and_root": lambda model: (model.side, model.blocks[0].out),
    "inside_a_block": lambda model: (model.blocks[0].out, model.blocks[0].linear),
}
PARAMETRIZATIONS: dict[str, Any] = {
    "weight_norm": parametrizations.weight_norm,
    "old_weight_norm": nn.utils.weight_norm,
    "symmetric": lambda layer: parametrize.register_parametrization(layer, "weight", Symmetric()),
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
    "low_rank": lambda layer: parametrize.register_parametrization(layer, "weight", LowRank()),
}
FROZEN: dict[str, Any] = {
    "block": lambda name: name.startswith("blocks.0."),
    "first": lambda name: name.startswith(("first.", "table.")),
    "biases": lambda name: name.endswith("bias"),
    "all_but_last": lambda name: not name.startswith("last."),
}


def build_network(choices: Choices) -> Network:
    model = Network(choices)
    if extra := choices.get("extra"):
        model.extra = EXTRAS[extra](model)
    if tie := choices.get("tie"):
        follower, leader = TIES[tie](model)
        follower.weight = leader.weight
    if kind := choices.get("parametrize"):
        for layer in (
            model.blocks[-1].linear,
            *([] if kind in ("symmetric", "low_rank") else [model.first]),
        ):
            PARAMETRIZATIONS[kind](layer)
    if choices.get("when") != LATE:
        add_hook(model, choices.get("hook"))
    for name, parameter in model.named_parameters():
        if "frozen" in choices and FROZEN[choices["frozen"]](name):
            parameter.requires_grad_(False)
    return model


def add_hook(model: Network, kind: str | None) -> None:
    def centre(parameter: Any) -> None:
        parameter.grad.sub_(parameter.grad.mean())

    def halve_gradient(module: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient / 2)

    block = model.blocks[0]
    trained = [weight for weight in (block.out.weight, model.last.bias) if weight.requires_grad]
    match kind:
        case "forward":
            block.out.register_forward_hook(lambda layer, _, output: output * (1 + layer.bias))
        case "pre_forward":
            block.register_forward_pre_hook(lambda block, x: (x[0] + block.out.bias, *x[1:]))
        case "backward":
            block.out.register_full_backward_pre_hook(lambda _, gradients: (gradients[0] / 2,))
        case "activation":
            block.out.register_forward_hook(halve_gradient)
        case "gradient":
            for weight in trained:
                weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
        case "accumulated":
            for weight in trained:
                weight.register_post_accumulate_grad_hook(centre)
