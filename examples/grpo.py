"""A tiny language model learns to reverse digits from a reward alone, by GRPO (Shao et al. 2024).

    ENTRY=examples/grpo.py sh scripts/run_train_ddp.sh

Each step samples a group of responses to each prompt, and makes those likelier that beat their
group. They are used for one update, so the probability ratio is 1 and needs no clipping. There is
no KL term. Any other trainer can stand in for DDPTrainer.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from networks.decoder import Decoder
from trainer import DDPTrainer, Step, TrainConfig

ALPHABET, DIGITS = "0123456789=", 3


def reward(prompt: str, response: str) -> float:
    """Write your own. Every rank calls it, so it must give the same answer each time."""
    wanted = prompt.removesuffix("=")[::-1]
    return sum(a == b for a, b in zip(response, wanted, strict=True)) / len(wanted)


def decode(tokens: torch.Tensor) -> str:
    return "".join(ALPHABET[token] for token in tokens.tolist())


@dataclass
class Config(TrainConfig):
    group_size: int = 8
    """Responses to sample for each prompt."""

    max_steps: int | None = 300
    global_batch_size: int = 32
    micro_batch_size: int | None = 16  # fixed, so that the samples are the same on any ranks
    learning_rate: float = 1e-3
    max_grad_norm: float = 1.0
    eval_every: int | None = 100


class GRPO(DDPTrainer):
    config_class = Config

    def build_dataset(self, split: str) -> list[torch.Tensor]:
        numbers = [n for n in range(10**DIGITS) if (n % 7 > 0) == (split == "train")]
        return [torch.tensor([ALPHABET.index(c) for c in f"{n:0{DIGITS}}="]) for n in numbers]

    def build_model(self) -> nn.Module:
        return Decoder(len(ALPHABET), context=2 * DIGITS + 1, width=64, layers=2)

    def train_batch(self, step: Step) -> None:
        drawn, samples = step.gather(self.sample_groups), []
        for prompt, group in zip(drawn["prompt"], drawn["responses"], strict=True):
            rewards = torch.tensor([reward(decode(prompt), decode(each)) for each in group])
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
            texts = torch.cat([prompt.expand(len(group), -1), group], 1)
            samples.append({"texts": texts, "advantages": advantages, "rewards": rewards})
        step.with_samples(samples).backward(self.policy_loss)
        step.update()

    def sample_groups(self, model: Any, prompts: torch.Tensor) -> dict[str, torch.Tensor]:
        repeated = prompts.repeat_interleave(self.config.group_size, 0).tolist()
        responses = torch.tensor(model.generate(repeated, DIGITS, temperature=1.0))
        return {"prompt": prompts, "responses": responses.view(len(prompts), -1, DIGITS)}

    def policy_loss(self, model: Any, groups: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        texts, advantages = groups["texts"].flatten(0, 1), groups["advantages"].flatten()
        logits = model(texts[:, :-1])[:, -DIGITS:]
        surprise = F.cross_entropy(logits.transpose(1, 2), texts[:, -DIGITS:], reduction="none")
        return {"loss": (advantages * surprise.mean(1)).mean(), "reward": groups["rewards"].mean()}

    def eval_step(self, model: Any, prompts: torch.Tensor) -> dict[str, torch.Tensor]:
        responses = torch.tensor(model.generate(prompts.tolist(), DIGITS, temperature=0.0))
        pairs = zip(map(decode, prompts), map(decode, responses), strict=True)
        return {"reward": torch.tensor([reward(*pair) for pair in pairs])}


if __name__ == "__main__":
    GRPO.main()
