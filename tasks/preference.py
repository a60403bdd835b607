"""Direct preference optimization (Rafailov et al. 2023), whole or with LoRA.

The reference model is the one that the run starts from. It scores every pair once, before the
first step, and the scores are stored with the run, so there is never a second model in memory.
"""

import base64
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from networks.causal_lm import Batch, target_logits, turn_off_dropout
from networks.token_batch import by_position
from trainer import Callback, TrainerError, notice, notify
from utils.data.conversations import read_preferences
from utils.data.messages import Conversation
from utils.data.pairs import PadPairs, Pairs
from utils.data.ragged import Ragged
from utils.data.tables import Table

from .chat import ChatConfig, ChatTask


@dataclass
class PreferenceConfig(ChatConfig):
    chosen_column: str = "chosen"
    """The better response: text, or a list of messages."""
    rejected_column: str = "rejected"
    """The worse response."""
    beta: float = 0.1
    """The higher, the closer the model stays to the one that it started from."""

    learning_rate: float = None  # type: ignore[assignment]
    """Unset: 5e-5 with LoRA, and 1e-6 without."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.beta > 0:
            raise TrainerError(f"--beta must be above 0, not {self.beta}.")
        if self.z_loss:
            raise TrainerError("--z_loss is for pre-training and fine-tuning. Leave it out.")
        if self.learning_rate is None:
            self.learning_rate = 5e-5 if self.lora_rank else 1e-6


class ScoreWithReference(Callback):
    def on_start(self, trainer: Any) -> None:
        if trainer.progress.step == 0:
            trainer.score_with_reference()
        else:
            trainer.share_new_scores()


class Preference(ChatTask):
    """A batch is as in fine-tuning, with two rows for each pair: the chosen, then the rejected.

    "reference" is (pairs, 2): the responses' log-probabilities under the reference model.
    """

    config_class = PreferenceConfig
    sums_token_losses = False
    reference_is_pretrained = True
    """Otherwise it had the weights of an --init_from."""

    # Data

    def reading_settings(self) -> list[Any]:
        config = self.config
        return ["pairs", config.prompt_column, config.chosen_column, config.rejected_column]

    def read_groups(self, table: Table) -> list[tuple[int, str, list[Conversation]]]:
        return list(read_preferences(table, *self.reading_settings()[1:]))

    def prompts_in(self, table: Table) -> list[tuple[int, str, Conversation, str]]:
        if not (table.find(self.config.chosen_column) and table.find(self.config.rejected_column)):
            return super().prompts_in(table)
        prompts = []
        for row, place, (chosen, _) in self.read_groups(table):
            turn = [*chosen.learnt_turns(), len(chosen)][0]
            actual = chosen[turn]["content"] if chosen[turn:] else ""
            prompts.append((row, place, chosen.up_to(turn), actual))
        return prompts

    def open_examples(self, folder: Path, chosen: np.ndarray) -> Pairs:
        inputs = Ragged(folder, "inputs")
        self.check_fits(inputs.lengths.max(), "--max_length")
        pairs = Pairs(inputs, Ragged(folder, "targets"), chosen)
        if pairs.fingerprint in self.references:
            stored = base64.b64decode(self.references[pairs.fingerprint])
            pairs.reference[:] = np.frombuffer(stored, np.float32).reshape(-1, 2)
        return pairs

    def build_training_collator(self) -> PadPairs:
        return PadPairs(self.tokenizer.pad_token_id)

    # The loss

    def log_probabilities(self, losses: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Of the responses, (pairs, 2), from each target's loss."""
        return -by_position(losses, batch["targets"]).sum(1).view(-1, 2)

    def pair_metrics(self, losses: torch.Tensor, batch: Batch) -> dict[str, torch.Tensor]:
        rewards = self.config.beta * (self.log_probabilities(losses, batch) - batch["reference"])
        margin = rewards[:, 0] - rewards[:, 1]
        return {
            "loss": -F.logsigmoid(margin),
            "margin": margin,
            # A tie counts half. Before the first update every pair is one, but for rounding.
            "accuracy": torch.where(margin.abs() < 1e-5, 0.5, (margin > 0).float()),
            "chosen_reward": rewards[:, 0],
            "rejected_reward": rewards[:, 1],
        }

    def combine_losses(self, losses: torch.Tensor, batch: Batch) -> dict[str, torch.Tensor]:
        return {name: values.mean() for name, values in self.pair_metrics(losses, batch).items()}

    def eval_step(self, model: Any, batch: Batch) -> dict[str, torch.Tensor]:
        losses, _ = self.target_losses(model, batch)
        return self.pair_metrics(losses, batch)

    def compute_metrics(self, outputs: dict[str, torch.Tensor]) -> dict[str, float]:
        return {name: values.double().mean().item() for name, values in outputs.items()}

    # The reference model

    @cached_property
    def references(self) -> dict[str, str]:
        """For each dataset's fingerprint, its `reference` array in base64."""
        return {}

    def task_state(self) -> dict[str, Any]:
        own = {"references": self.references, "is_pretrained": self.reference_is_pretrained}
        return super().task_state() | own

    def load_task_state(self, state: dict[str, Any]) -> None:
        super().load_task_state(state)
        self.references = state.get("references", {})
        self.reference_is_pretrained = state.get("is_pretrained", True)

    def keep_reference(self, pairs: Pairs, scores: torch.Tensor) -> None:
        pairs.reference[:] = scores.numpy()
        self.references[pairs.fingerprint] = base64.b64encode(pairs.reference.tobytes()).decode()

    def build_callbacks(self) -> list[Callback]:
        return [ScoreWithReference(), *super().build_callbacks()]

    def score_with_reference(self) -> None:
        """Before the first step, the model in training is the reference."""
        self.references = {}
        self.reference_is_pretrained = not self.config.init_from
        for pairs in (self.train_fetcher.dataset, *self.eval_sets.values()):
            notify(f"Scoring {len(pairs)} pairs with the starting model, which is the reference.")
            outputs = self.run_over(pairs, self.reference_step)
            self.keep_reference(pairs, outputs["reference"])

    def reference_step(self, model: Any, batch: Batch) -> dict[str, torch.Tensor]:
        losses, _ = self.target_losses(model, batch)
        return {"reference": self.log_probabilities(losses, batch)}

    def unscored_eval_sets(self) -> list[Pairs]:
        """Data that is new to a run whose weights have moved on from the reference."""
        mode = self.config.mode
        if mode == "train" and self.train_fetcher.dataset.fingerprint not in self.references:
            return []  # a new run, which scores everything in its first moment
        if mode == "predict":
            return []
        return [p for p in self.eval_sets.values() if p.fingerprint not in self.references]

    def needs_pretrained_weights(self) -> bool:
        return super().needs_pretrained_weights() or bool(self.unscored_eval_sets())

    def build_model(self) -> nn.Module:
        model = super().build_model()
        if self.world.is_main and self.reference_is_pretrained:
            for pairs in self.unscored_eval_sets():
                self.score_alone(model, pairs)
        return model

    def score_alone(self, model: Any, pairs: Pairs) -> None:
        """Until the run's weights are loaded into it, rank 0's model is the reference."""
        notify(f"Scoring {len(pairs)} new pairs with the reference model, on rank 0's CPU.")
        collate, scores = self.build_training_collator(), []
        with torch.no_grad():
            for index in range(len(pairs)):
                batch = collate([pairs[index]])
                losses = self.token_losses(target_logits(model.eval(), batch), batch)
                scores.append(self.log_probabilities(losses, batch))
        self.keep_reference(pairs, torch.cat(scores))

    def share_new_scores(self) -> None:
        for pairs in self.eval_sets.values():
            if self.world.max([float(np.isnan(pairs.reference).any())])[0]:
                if not self.reference_is_pretrained:
                    raise TrainerError(
                        "This evaluation data is new, and the run's reference model came from "
                        "--init_from, so it cannot be scored now. Use the data that the run began "
                        "with, or start runs from a --pretrained_model."
                    )
                scores = self.world.all_gather(pairs.reference)[0]
                self.keep_reference(pairs, torch.from_numpy(scores))

    def run_evaluation(self) -> dict[str, float]:
        if self.config.mode == "eval":
            self.share_new_scores()
        return super().run_evaluation()

    def adapt(self, model: Any) -> Any:
        """Dropout would make the model differ from its reference before any training."""
        if turn_off_dropout(model) and self.config.mode == "train":
            notice("the model's dropout is off, as the reference is scored without it.")
        return super().adapt(model)
