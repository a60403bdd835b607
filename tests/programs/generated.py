"""The program that a dict of choices stands for: its data, its loss, and what it does mid-run."""

import warnings
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.nn.utils.rnn import pad_sequence

from .choices import LATE, Choices, parse
from .compare import Program, Result, Verdict, in_a_plain_loop, judge
from .networks import TOKENS, add_hook, build_network
from .optimizers import OPTIMIZERS, build_scheduler


class Generated(Program):
    """Three batches make an epoch, so the last step follows an evaluation.

    A late program also adds its hook, and begins to edit its gradients, only at step `when`.
    """

    def __init__(self, choices: Choices) -> None:
        self.choices, self.chose = choices, choices.get
        self.steps = int(choices.get("steps", 4))
        self.when = int(choices.get("when", 2))
        self.is_late = self.chose("when") == LATE
        self.stop_at = int(choices.get("stop", 0)) or None
        self.clip = {"tight": 0.1, "loose": 1.0}.get(choices.get("clip", ""), 0.0)
        self.flags = {
            "micro_batch_size": int(choices.get("micro_batch", 0)) or None,
            "activation_checkpointing": self.chose("recompute") == "flag",
            "blocks": ["none"] if self.chose("layout") == "no_blocks" else [],
        }

    def samples(self, split: str) -> list[Any]:
        generator, samples = torch.Generator().manual_seed(len(split)), []
        for index in range(16 if split == "train" else 3):
            length = 1 + index * 3 % 4 if "data" in self.choices else 2
            ids = torch.randint(TOKENS - 1, (length,), generator=generator)
            ids[0] = TOKENS - 1 if index in (1, 5) else ids[0]  # only the first batch has this one
            counts = self.chose("data") != "some_without_targets" or index % 7 not in (2, 3, 6)
            x = torch.randn(length, 3, generator=generator)
            samples.append({"x": x, "ids": ids, "mask": torch.full((length,), float(counts))})
        return samples

    def collate(self, samples: list[Any]) -> Any:
        return {key: pad_sequence([s[key] for s in samples], True) for key in samples[0]}

    def model(self) -> nn.Module:
        return build_network(self.choices)

    def optimizer(self, model: Any) -> torch.optim.Optimizer:
        late = set(self._late_parameters(model))
        held = [p for p in model.parameters() if p not in late and self._can_step(p)]
        groups: list[Any] = [{"params": held}]
        match self.chose("groups"):
            case "by_shape":
                groups = [
                    {"params": [p for p in held if p.ndim > 1]},
                    {"params": [p for p in held if p.ndim < 2], "weight_decay": 0.0},
                ]
            case "trainable_only":
                groups = [{"params": [p for p in held if p.requires_grad]}]
            case "reversed":
                groups = [{"params": held[::-1]}]
            case "partial":
                groups = [{"params": held[2:]}]
        optimizer = OPTIMIZERS[self.chose("optimizer")]([g for g in groups if g["params"]])
        if self.chose("table") == "sparse":  # SGD can apply neither to a sparse gradient
            for group in (optimizer.defaults, *optimizer.param_groups):
                group.update(weight_decay=0.0, momentum=0.0)
        if self.chose("hook") == "optimizer" and not self.is_late:
            optimizer.register_step_post_hook(_limit_norms)
        return optimizer

    def scheduler(self, optimizer: Any) -> Any:
        name = self.chose("scheduler")
        return name and build_scheduler(name, optimizer, self.steps)

    def errors(self, model: Any, batch: Any) -> torch.Tensor:
        return self._token_losses(model, batch, 0).sum(1)

    def loss_weight(self, batch: Any) -> Any:
        return batch["mask"].sum()

    def loss(self, model: Any, batch: Any, step: int) -> torch.Tensor:
        if self.chose("write") == "in_forward" and step >= self.when:
            model.blocks[0].out.bias.data.clamp_(-0.2, 0.2)
        loss = self._token_losses(model, batch, step).sum() / batch["mask"].sum()
        match self.chose("penalty"):
            case "all_weights":
                weights = (p for p in model.parameters() if p.is_floating_point())
                return loss + 0.02 * sum(p.square().sum() for p in weights).float()  # type: ignore[union-attr]
            case "one_weight":
                return loss + 0.1 * (model.blocks[0].out.weight @ model.side.bias).square().sum()
        return loss

    def needs_before_update(self) -> bool:
        return "gradient" in self.choices

    def needs_after_step(self) -> bool:
        reasons = [
            self.chose("buffer") in ("late", "replaced", "growing", "counter"),
            self.chose("write") not in (None, "in_forward"),
            self.chose("extra") == "teacher",
            self.chose("mode") in ("eval_block", "eval_all"),
            "freeze" in self.choices,
            "setting" in self.choices,
            "hook" in self.choices and self.is_late,
        ]
        return any(reasons)

    def before_update(self, model: Any, step: int) -> None:
        if "gradient" not in self.choices:
            return
        if self.is_late and step < self.when:
            return
        chosen = (model.blocks[0].out.weight, model.last.weight, model.side.bias)
        with_gradients = [p for p in chosen if p.grad is not None]
        match self.chose("gradient"):
            case "clip_value":
                nn.utils.clip_grad_value_(model.parameters(), 0.02)
            case "clip_norm":
                nn.utils.clip_grad_norm_(model.parameters(), 0.2)
            case "scale":
                for p in with_gradients:
                    p.grad.data *= 0.5
            case "mask":
                for p in with_gradients:
                    p.grad[1:3] = 0
            case "centre":
                for p in with_gradients:
                    p.grad = p.grad - p.grad.mean(0)
            case "drop" if step == self.when:
                model.blocks[0].zero_grad()
            case "assign":
                model.side.bias.grad = 0.1 * model.blocks[0].out.bias.detach()

    def after_step(self, model: Any, optimizer: Any, step: int) -> None:
        self._change_buffers(model, step)
        if step >= self.when:
            self._write_weights(model)
        if self.chose("extra") == "teacher":
            for slow, fast in zip(model.extra.parameters(), model.side.parameters(), strict=True):
                slow.data.lerp_(fast.data, 0.4)
        if self.chose("freeze") == "alternate":
            model.blocks[0].requires_grad_(step % 2 == 0)
        if step == self.when and self.is_late:
            add_hook(model, self.chose("hook"))
            if self.chose("hook") == "optimizer":
                optimizer.register_step_post_hook(_limit_norms)
        if step == self.when:
            self._change_once(model, optimizer)

    def _token_losses(self, model: Any, batch: Any, step: int) -> torch.Tensor:
        penalty = self.chose("penalty")
        with torch.set_grad_enabled(torch.is_grad_enabled() or penalty == "input_gradient"):
            x = batch["x"].clone().requires_grad_(penalty == "input_gradient")
            logits, hidden = model({**batch, "x": x}, step)
            targets = (batch["ids"] + 1) % TOKENS
            losses = nn.functional.cross_entropy(logits.mT, targets, reduction="none")
            if penalty == "input_gradient":
                (slope,) = torch.autograd.grad((losses * batch["mask"]).sum(), x, create_graph=True)
                losses = losses + 0.1 * slope.square().sum(2)
        if penalty == "activations":
            losses = losses + 0.1 * hidden.square().mean(2)
        if penalty == "second_pass":
            losses = losses + 0.1 * (model({**batch, "x": -x}, step)[0] - logits).square().mean(2)
        return losses * batch["mask"]

    def _can_step(self, parameter: nn.Parameter) -> bool:
        if self.chose("optimizer") == "muon":
            return parameter.ndim == 2
        return parameter.is_floating_point() or parameter.is_complex()

    def _late_parameters(self, model: Any) -> list[nn.Parameter]:
        late = model.blocks[-1].linear.parameters() if self.chose("freeze") == "add_group" else ()
        return [parameter for parameter in late if self._can_step(parameter)]

    def _change_buffers(self, model: Any, step: int) -> None:
        block = model.blocks[0]
        match self.chose("buffer"):
            case "late" if step == self.when:
                block.kept = block.out.bias.detach().clone()
            case "replaced":
                block.kept = 0.5 * block.kept + block.out.bias.detach()
            case "growing":
                block.kept = torch.cat([block.kept, model.last.bias.detach()[:2]])
            case "counter":
                block.kept += 1

    @torch.no_grad()
    def _write_weights(self, model: Any) -> None:
        for layer in (model.blocks[0].out, model.last):
            match self.chose("write"):
                case "clamp":
                    layer.weight.clamp_(-0.3, 0.3)
                case "data":
                    layer.weight.data.mul_(0.9)
                case "assign":
                    layer.weight.data = layer.weight.data / layer.weight.data.norm()
                case "row":
                    layer.weight[3] = 0.1
                case "from_another":
                    layer.bias[:3].copy_(model.blocks[-1].linear.bias[2:])
                case "load_state_dict":
                    layer.load_state_dict({k: 0.9 * v for k, v in layer.state_dict().items()})
                case "vector":
                    vector = parameters_to_vector(layer.parameters())
                    vector_to_parameters(0.9 * vector, layer.parameters())

    def _change_once(self, model: Any, optimizer: Any) -> None:
        match self.chose("freeze"):
            case "block":
                model.blocks[-1].requires_grad_(False)
            case "first":
                for parameter in (*model.first.parameters(), model.table.weight):
                    parameter.requires_grad = False
            case "unfreeze":
                for module in (model.table, model.first, model.blocks, model.last):
                    module.requires_grad_(True)
            case "add_group":
                late = [p.requires_grad_() for p in self._late_parameters(model)]
                optimizer.add_param_group({"params": late, "lr": optimizer.defaults["lr"] / 2})
        match self.chose("mode"):
            case "eval_block":
                model.blocks[0].eval()
            case "eval_all":
                model.eval()
        match self.chose("setting"):
            case "rate":
                optimizer.param_groups[0]["lr"] *= 0.5
            case "decay" if self.chose("table") != "sparse":
                optimizer.param_groups[-1]["weight_decay"] = 0.3
            case "reset_state" if self.chose("optimizer") != "adagrad":  # it needs its first state
                optimizer.state.clear()


def judge_generated(backend: str, words: str, folder: Path) -> Verdict:
    """Judge the program that these words stand for. Every rank must call this."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return judge(partial(Generated, parse(words)), backend, folder, _expected(words))


@lru_cache(maxsize=1)  # a program goes through all the backends before the next one begins
def _expected(words: str) -> Result:
    return in_a_plain_loop(Generated(parse(words)))


@torch.no_grad()
def _limit_norms(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for parameter in optimizer.param_groups[0]["params"]:
        if parameter.grad is not None:
            parameter.div_(parameter.norm().clamp(min=1))
