"""DPO's loss and gradient beside those of TRL's DPOTrainer, on the same batch of a tiny Llama."""

import json
from pathlib import Path
from typing import Any

import torch

from tasks.preference import Preference, PreferenceConfig
from tests.families.tiny import save_tiny_model
from trainer import Callback, CPUTrainer

from .processes import on_ranks
from .report import Table

PAIRS = [(f"{n}+{n}" + "?" * n, f"it is {2 * n}", "no " * (n % 3) + "idea") for n in range(6)]
BETA, RANK = 0.1, 4


class KeepsLastStep(Callback):
    def before_update(self, trainer: Any) -> None:
        trained = [(n, p) for n, p in trainer.model.named_parameters() if p.requires_grad]
        trainer.kept = {name: (p.detach().clone(), p.grad.clone()) for name, p in trained}


def measure(data: Path, rounds: int) -> list[Table]:
    rows = [["", "loss", "TRL's", "difference", "largest gradient", "largest difference"]]
    for name, rank in (("whole model", 0), ("LoRA", RANK)):
        rows.append([name, *on_ranks(1, 1, _compare, rank)[0]])
    return [{"title": "DPO beside TRL, in the third step", "rows": rows}]


def _compare(rank: int) -> list[str]:
    """By the third step the model has left its reference, so that the margins are not zero."""
    save_tiny_model("llama", Path("model"))
    records = [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in PAIRS]
    Path("pairs.json").write_text(json.dumps(records))
    job: Any = type("Job", (Preference, CPUTrainer), {})
    job.build_callbacks = lambda self: [*Preference.build_callbacks(self), KeepsLastStep()]
    config = PreferenceConfig(
        pretrained_model="model",
        train_data="pairs.json",
        output_dir="run",
        global_batch_size=len(PAIRS),
        learning_rate=0.003,
        max_steps=3,
        eval_fraction=0,
        log_every=1,
        lora_rank=rank,
        beta=BETA,
    )
    trainer = job(config)
    loss = trainer.fit()["train/loss"]
    peer_loss, peer_gradients = _trl({name: pair[0] for name, pair in trainer.kept.items()}, rank)
    largest = max(gradient.abs().max() for gradient in peer_gradients.values())
    gap = max((trainer.kept[name][1] - g).abs().max() for name, g in peer_gradients.items())
    losses = [f"{loss:.7f}", f"{peer_loss:.7f}", f"{abs(loss - peer_loss):.1e}"]
    return [*losses, f"{largest:.2g}", f"{gap:.1e}"]


def _trl(weights: dict[str, torch.Tensor], rank: int) -> tuple[float, dict[str, torch.Tensor]]:
    """It reads and tokenizes the pairs itself, and has a reference of its own."""
    import datasets
    import peft
    import transformers
    import trl

    def load() -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)

    records = [{"prompt": f"{p}\n", "chosen": c, "rejected": r} for p, c, r in PAIRS]
    adapters = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    peer = trl.DPOTrainer(
        load(),
        ref_model=None if rank else load(),
        args=trl.DPOConfig("trl", beta=BETA, use_cpu=True, bf16=False, report_to="none"),
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=transformers.AutoTokenizer.from_pretrained("model"),
        peft_config=adapters if rank else None,
    )
    assert not peer.model.load_state_dict(weights, strict=False).unexpected_keys
    loss = peer.compute_loss(peer.model.train(), peer.data_collator(list(peer.train_dataset)))
    loss.backward()
    return loss.item(), {name: peer.model.get_parameter(name).grad for name in weights}
