"""The audit that an export, loaded as its users will load it, gives the trained model's outputs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .. import hugging_face
from ..checkpoint.model_state import ModelState
from ..config import TrainConfig
from ..distributed.devices import CPU
from ..engines.base import Engine
from ..errors import AuditError
from ..messages import warn
from ..run.final_weights import Export, Result
from ..store.atomic import DISK_IS_FULL, delete
from ..task import Task, overrides


def audited_export(
    task: Task,
    result: Result,
    model: ModelState,
    engine: Engine,
    as_in_evaluation: Callable[[Callable[[], Any]], Any],
) -> Export:
    """The task's export, followed by the audit. All ranks call this, as the model runs here."""
    config, device = task.config, engine.world.device
    outputs_of, load = task.export_probe, task.load_export
    is_default = hugging_face.transformers_model_in(task.model) and not overrides(task, "export")
    if is_default and not overrides(task, "load_export"):
        outputs_of = hugging_face.probe_pretrained
        load = partial(hugging_face.load_pretrained, task.model)

    def probe() -> torch.Tensor | None:
        # Without autocast, rounding hides less. But weights of half the width need it.
        precision: AbstractContextManager[None] = nullcontext()
        if not config.half_weights:
            precision = torch.autocast(device.type, enabled=False)
        # One pass is not worth compiling the model again for.
        stance = torch.compiler.set_stance("force_eager") if config.compile else nullcontext()
        with precision, stance:
            outputs = outputs_of(task.model, device)
        return None if outputs is None else outputs.float().cpu()

    expected = None
    if config.audit_export and (is_default or overrides(task, "load_export")):
        with (
            nullcontext() if result.is_in_model else _holding(result, model, engine),
            suppress(Exception) if is_default else nullcontext(),  # It may need other inputs.
        ):
            expected = as_in_evaluation(probe)

    def export(weights: Path, folder: Path) -> None:
        task.export(weights, folder)
        loaded = None if expected is None else load(folder)
        if expected is None or loaded is None:
            return
        with torch.no_grad():
            found = outputs_of(loaded.eval(), CPU)
        assert found is not None
        _refuse_difference(expected, found.float(), _tolerance(config, model, device))

    return partial(_or_a_warning, export) if is_default and config.mode == "train" else export


def _or_a_warning(export: Export, weights: Path, folder: Path) -> None:
    """An export that the program has not asked for must not fail a run that has its weights."""
    try:
        export(weights, folder)
    except Exception as error:
        if getattr(error, "errno", None) in DISK_IS_FULL:
            raise
        for path in folder.iterdir():
            delete(path)
        warn(
            "there is no export, as from_pretrained would not give this model back. Its weights "
            "are in model.safetensors. A changed architecture needs an `export` of your own. An "
            "adapter needs each trained or newly initialised module in its modules_to_save. "
            f"({type(error).__name__}: {' '.join(str(error).split())[:500]})"
        )


@contextmanager
def _holding(result: Result, model: ModelState, engine: Engine) -> Iterator[None]:
    """Inside, the model has the result's weights. Its own wait on the host."""
    buffers = model.buffers.snapshot()
    own_pieces = {}
    for name, entry in result.weights.items():
        if name not in model.shards:
            model.buffers.set(name, entry.assemble())
            continue
        with _whole_weight(name, model, engine) as weight:
            own_pieces[name] = model.shards[name].select(weight).to(CPU, copy=True)
            weight.copy_(entry.assemble())
    yield
    for name, piece in own_pieces.items():
        with _whole_weight(name, model, engine) as weight:
            weight.copy_(model.shards[name].assemble(piece.to(weight.device)))
    model.buffers.go_back_to(buffers)


@contextmanager
def _whole_weight(name: str, model: ModelState, engine: Engine) -> Iterator[torch.Tensor]:
    shard = model.shards[name]
    with engine.whole_weights([shard]), torch.no_grad():
        yield getattr(*shard.owners[0])


def _tolerance(config: TrainConfig, model: ModelState, device: torch.device) -> float:
    """The export runs in fp32 on the CPU, and the trained model as it was trained."""
    if config.fp8:
        return 0.25
    if any(shard.parameter.element_size() < 4 for shard in model.shards.values()):
        return 0.1
    return 1e-3 if device.type == "cpu" else 1e-2  # A GPU may round to TF32.


def _refuse_difference(expected: torch.Tensor, found: torch.Tensor, tolerance: float) -> None:
    if expected.shape != found.shape:
        difference = f"they have the shape {list(found.shape)}, not {list(expected.shape)}"
    else:
        # A model may rule an output out with an infinite or huge logit, which has no size to keep.
        is_usual = expected.abs() < 1e6
        gap = (found - expected)[is_usual].norm() / expected[is_usual].norm().clamp(min=1e-12)
        if gap <= tolerance:
            return
        difference = f"they are off by {gap:.1%}"
    raise AuditError(
        f"The export does not give the trained model's outputs: {difference}. It has not been "
        "kept. `export` must carry over whatever build_model or a callback has changed in the "
        "model. An adapter cannot hold --model_config, so add --merge_lora for that. To keep the "
        "export as it is, add --audit_export false."
    )
