"""GRPO's loss and gradient beside those of TRL's GRPOTrainer, on the same responses.

TRL tokenizes the prompts, scores the responses and works out the advantages by itself. The
comparison is in a step's second update, where the ratios have left 1 and some are clipped.
"""

import json
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from tasks.grpo import GRPO, GRPOConfig
from tests.families.tiny import save_tiny_model
from trainer import Callback, CPUTrainer

from .processes import on_ranks
from .report import Table

PROMPTS = [f"{n}+{n}" + "?" * n for n in range(4)]
GROUP, TOKENS, TEMPERATURE, KL_WEIGHT, CLIP = 4, 12, 0.8, 0.1, 0.02
Weights = dict[str, torch.Tensor]


def reward(prompt: str, response: str, **columns: Any) -> float:
    return sum(map(str.isalpha, response))


class Job(GRPO, CPUTrainer):
    def sample_groups(self, questions: Any, model: Any) -> Any:
        groups = super().sample_groups(questions, model)
        self.responses = [response.tokens for group in groups for response in group]
        return groups

    def training_step(self, model: Any, batch: Any) -> dict[str, Any]:
        result = super().training_step(model, batch)
        self.latest_loss = result["loss"].item()
        return result

    def build_callbacks(self) -> list[Callback]:
        self.updates: list[tuple[float, Weights, Weights]] = []
        return [*super().build_callbacks(), KeepsUpdates()]


class KeepsUpdates(Callback):
    def before_update(self, trainer: Any) -> None:
        trained = {n: p for n, p in trainer.model.named_parameters() if p.requires_grad}
        weights = {name: p.detach().clone() for name, p in trained.items()}
        gradients = {name: p.grad.clone() for name, p in trained.items()}
        trainer.updates.append((trainer.latest_loss, weights, gradients))


def measure(data: Path, rounds: int) -> list[Table]:
    rows = [
        ["", "loss", "TRL's", "difference", "largest gradient", "largest difference", "clipped"]
    ]
    for name, rank in (("whole model", 0), ("LoRA", 4)):
        rows.append([name, *on_ranks(1, 1, _compare, rank)[0]])
    return [{"title": "GRPO beside TRL", "rows": rows}]


def _compare(rank: int) -> list[str]:
    save_tiny_model("llama", Path("model"))
    Path("prompts.json").write_text(json.dumps([{"prompt": prompt} for prompt in PROMPTS]))
    Path("reward.py").write_text("from benchmarks.grpo_parity import reward")
    config = GRPOConfig(
        pretrained_model="model",
        train_data="prompts.json",
        output_dir="run",
        reward=["reward.py:reward"],
        sampler="sequential",
        global_batch_size=len(PROMPTS),
        micro_batch_size=len(PROMPTS),
        group_size=GROUP,
        max_new_tokens=TOKENS,
        temperature=TEMPERATURE,
        kl_weight=KL_WEIGHT,
        clip_range=CLIP,
        updates_per_batch=2,
        learning_rate=0.003,
        warmup=0,
        max_steps=1,
        eval_fraction=0,
        lora_rank=rank,
        per_micro_batch_loss=True,  # The audit's own calls would replace `latest_loss`.
    )
    trainer = Job(config)
    clipped = trainer.fit()["train/clipped_share"]
    (_, first_weights, _), (loss, weights, gradients) = trainer.updates
    peer_loss, peer_gradients = _trl(trainer.responses, first_weights, weights, rank)
    largest = max(gradient.abs().max() for gradient in peer_gradients.values())
    gap = max((gradients[name] - each).abs().max() for name, each in peer_gradients.items())
    losses = [f"{loss:.7f}", f"{peer_loss:.7f}", f"{abs(loss - peer_loss):.1e}"]
    return [*losses, f"{largest:.2g}", f"{gap:.1e}", f"{2 * clipped:.0%}"]


def _trl(
    responses: list[list[int]], first_weights: Weights, weights: Weights, rank: int
) -> tuple[float, Weights]:
    import datasets
    import peft
    import trl

    def rewards(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        return list(map(reward, prompts, completions))

    records = [{"prompt": f"{prompt}\n"} for prompt in PROMPTS for _ in range(GROUP)]
    arguments = trl.GRPOConfig(
        "trl",
        per_device_train_batch_size=len(records),
        num_generations=GROUP,
        max_completion_length=TOKENS,
        temperature=TEMPERATURE,
        beta=KL_WEIGHT,
        epsilon=CLIP,
        num_iterations=2,
        model_init_kwargs={"dtype": torch.float32},
        use_cpu=True,
        bf16=False,
        report_to="none",
    )
    adapters = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    peer = trl.GRPOTrainer(
        "model",
        rewards,
        arguments,
        datasets.Dataset.from_list(records),
        peft_config=adapters if rank else None,
    )
    padded = pad_sequence(list(map(torch.tensor, responses)), batch_first=True)
    peer.model.generate = lambda input_ids, **_: torch.cat([input_ids, padded], 1)
    peer.model.train().load_state_dict(first_weights, strict=False)
    inputs = peer._generate_and_score_completions(records)

    assert not peer.model.load_state_dict(weights, strict=False).unexpected_keys
    peer.current_gradient_accumulation_steps = 1
    loss = peer.compute_loss(peer.model, inputs)
    loss.backward()
    return loss.item(), {name: peer.model.get_parameter(name).grad for name in weights}
