"""A program, the plain loop that specifies its result, and the same program as a trainer."""

import io
import traceback
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import default_collate

import trainer

BACKENDS: dict[str, tuple[str, dict[str, Any]]] = {
    "cpu": ("CPUTrainer", {}),
    "ddp": ("DDPTrainer", {}),
    "fsdp": ("FSDPTrainer", {}),
    **{f"zero{stage}": ("DeepSpeedTrainer", {"zero_stage": stage}) for stage in range(4)},
}
TOLERANCE = 1e-5


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(5, 5)

    def forward(self, x: Any) -> Any:
        return x + self.linear(x).tanh()


class Network(nn.Module):
    def __init__(self, block: type[nn.Module] = Block) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(3, 5), nn.Linear(5, 1)
        self.blocks = nn.ModuleList(block() for _ in range(2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.last(x)[:, 0]


class Program:
    """Both loops call these. A run that is stopped is continued by a new instance."""

    steps, batch_size = 6, 7
    stop_at: int | None = 4
    clip = 0.0
    flags: dict[str, Any] = {}

    def samples(self, split: str) -> list[Any]:
        generator = torch.Generator().manual_seed(len(split))
        rows = torch.randn(16 if split == "train" else 5, 3, generator=generator)
        return [{"x": x, "y": x.prod() + x[0]} for x in rows]

    def collate(self, samples: list[Any]) -> Any:
        return default_collate(samples)

    def model(self) -> nn.Module:
        return Network()

    def optimizer(self, model: Any) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.5, weight_decay=0.1)

    def scheduler(self, optimizer: Any) -> Any:
        return None

    def errors(self, model: Any, batch: Any) -> torch.Tensor:
        return (model(batch["x"]) - batch["y"]).square()

    def loss(self, model: Any, batch: Any, step: int) -> torch.Tensor:
        return self.errors(model, batch).mean()

    def loss_weight(self, batch: Any) -> Any:
        return len(batch["x"])

    def before_update(self, model: Any, step: int) -> None:
        pass

    def after_step(self, model: Any, optimizer: Any, step: int) -> None:
        pass

    # The plain loop always calls both hooks. A trainer gets a callback only for a hook that is
    # needed, so that other programs take the path of a trainer that has no callback.

    def needs_before_update(self) -> bool:
        return type(self).before_update is not Program.before_update

    def needs_after_step(self) -> bool:
        return type(self).after_step is not Program.after_step


class Result(NamedTuple):
    weights: dict[str, torch.Tensor]
    eval_loss: float


class Verdict(NamedTuple):
    kind: str
    """right, refused, wrong or crashed."""
    detail: str


def in_a_plain_loop(program: Program) -> Result:
    """Whole batches in order, and an evaluation after each epoch. Nothing here is the library's."""
    torch.manual_seed(0)
    model, samples = program.model(), program.samples("train")
    optimizer = program.optimizer(model)
    scheduler = program.scheduler(optimizer)
    starts = range(0, len(samples), program.batch_size)
    for step in range(1, program.steps + 1):
        start = starts[(step - 1) % len(starts)]
        batch = program.collate(samples[start : start + program.batch_size])
        program.loss(model, batch, step).backward()
        program.before_update(model, step)
        if program.clip:
            held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            nn.utils.clip_grad_norm_(held, program.clip)
        optimizer.step()
        model.zero_grad()
        program.after_step(model, optimizer, step)
        if start == starts[-1] or step == program.steps:
            modes = [(module, module.training) for module in model.modules()]
            model.eval()
            with torch.no_grad():
                errors = program.errors(model, program.collate(program.samples("eval")))
            for module, mode in modes:
                if module.training != mode:
                    module.train(mode)
        if scheduler:
            scheduler.step()
    return Result({k: v.to_dense() for k, v in model.state_dict().items()}, errors.mean().item())


class BeforeUpdate(trainer.Callback):
    def __init__(self, program: Program) -> None:
        self.program = program

    def before_update(self, trainer: Any) -> None:
        self.program.before_update(trainer.model, trainer.step)


class AfterStep(trainer.Callback):
    def __init__(self, program: Program) -> None:
        self.program = program

    def on_step_end(self, trainer: Any, updated: bool) -> None:
        self.program.after_step(trainer.model, trainer.optimizer, trainer.step)


def as_a_trainer(program: Program, backend: str, **flags: Any) -> trainer.Trainer:
    class_name, own_flags = BACKENDS[backend]

    class Ported(getattr(trainer, class_name)):  # type: ignore[misc]
        def build_dataset(self, split: str) -> Any:
            return program.samples(split)

        def build_collator(self) -> Any:
            return program.collate

        def build_model(self) -> nn.Module:
            return program.model()

        def build_optimizer(self, model: Any) -> Any:
            return program.optimizer(model)

        def build_scheduler(self, optimizer: Any, total_steps: int | None) -> Any:
            scheduler = program.scheduler(optimizer)
            return scheduler and {"scheduler": scheduler}

        def build_callbacks(self) -> list[trainer.Callback]:
            callbacks = super().build_callbacks()
            if program.needs_before_update():
                callbacks.append(BeforeUpdate(program))
            if program.needs_after_step():
                callbacks.append(AfterStep(program))
            return callbacks

        def loss_weight(self, batch: Any) -> Any:
            return program.loss_weight(batch)

        def training_step(self, model: Any, batch: Any) -> Any:
            return program.loss(model, batch, self.step)

        def eval_step(self, model: Any, batch: Any) -> Any:
            return {"loss": program.errors(model, batch)}

    fixed = {"max_steps": program.steps, "global_batch_size": program.batch_size, "timeout": 30}
    fixed |= {"max_grad_norm": program.clip, "sampler": "sequential", "save_every": 0}  # type: ignore[dict-item]
    return Ported(trainer.TrainConfig(**{**fixed, **own_flags, **flags, **program.flags}))


def judge(make: Any, backend: str, folder: Path, expected: Result, **flags: Any) -> Verdict:
    """Every rank must call this. `make()` gives a new instance of the program."""
    try:
        with redirect_stdout(io.StringIO()):
            for stop in dict.fromkeys([make().stop_at, None]):
                run = as_a_trainer(
                    make(), backend, output_dir=str(folder), stop_at_step=stop, **flags
                )
                metrics = run.fit()
    except trainer.TrainerError as error:
        return Verdict("refused", str(error))
    except Exception:
        return Verdict("crashed", traceback.format_exc())
    saved = load_file(folder / "model.safetensors")
    if different := saved.keys() ^ expected.weights.keys():
        return Verdict("wrong", f"only one of the two has {min(different)}")
    for name, weight in expected.weights.items():
        if saved[name].shape != weight.shape:
            return Verdict("wrong", f"{name} has the shape {list(saved[name].shape)}")
        if not torch.allclose(saved[name], weight, rtol=0, atol=TOLERANCE):
            return Verdict("wrong", f"{name} is off by {(saved[name] - weight).abs().max():.1e}")
    if not abs(metrics["eval/loss"] - expected.eval_loss) <= 10 * TOLERANCE * max(
        1, abs(expected.eval_loss)
    ):
        return Verdict("wrong", f"eval/loss is {metrics['eval/loss']}, not {expected.eval_loss}")
    return Verdict("right", "")
