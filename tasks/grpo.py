"""Group relative policy optimization (Shao et al. 2024), whole or with LoRA.

A step samples a group of responses to each prompt, scores them, and makes those likelier that
beat their group. The loss is a mean over all the responses' tokens, as in DAPO (Yu et al. 2025).
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from networks.causal_lm import Batch, balances_experts, turn_off_dropout
from trainer import Ratio, Step, TrainerError, notice, notify, require_at_least, setting, warn
from trainer.checkpoint.fingerprints import fingerprint_tensors
from trainer.data.seeding import derive_seed, seed_generators
from trainer.torch_internals import without_function_mode
from utils.data.groups import Group, PadGroups
from utils.data.options import DataError
from utils.data.questions import Question, Questions, write_questions
from utils.data.tables import Table

from . import probes
from .finetune import Finetune, FinetuneConfig
from .generation import FOR_SAMPLING, Prompt
from .response_sampler import ResponseSampler
from .rewards import Reward, load_rewards
from .vision import VisionFlags


@dataclass
class GRPOConfig(FinetuneConfig):
    reward: list[str] = setting(default_factory=lambda: ["exact_match"], is_published=False)
    """One or several of: exact_match, format, and FILE.py:FUNCTION."""
    reward_weights: list[float] = field(default_factory=list)
    """One for each reward. Unset: all 1."""
    response_format: str = "<think>.+</think>.+"
    """The regular expression that a whole response must match for the reward `format`."""
    group_size: int = 8
    """Responses to sample for each prompt."""
    updates_per_batch: int = 1
    """How often a step updates the weights from the same responses."""
    clip_range: float = 0.2
    """How far below or above 1 a token's ratio of probabilities may move in those updates."""
    clip_range_high: float | None = None
    """Another limit above 1, such as 0.28."""
    kl_weight: float = 0.0
    """The weight of the KL divergence from the pretrained model, such as 0.04."""
    sampling_batch_size: int | None = None
    """Prompts that a rank samples for at once. Unset: up to 16, or 4 if `deterministic`."""

    temperature: float = 1.0
    """For sampling, also in the evaluation. To evaluate or predict greedily, give 0."""
    global_batch_size: int = 8
    micro_batch_size: int | None = 1
    eval_batch_size: int | None = 16
    learning_rate: float = None  # type: ignore[assignment]
    """Unset: 5e-5 with LoRA, and 1e-6 without."""

    def __post_init__(self) -> None:
        if self.learning_rate is None:
            self.learning_rate = 5e-5 if self.lora_rank else 1e-6
        super().__post_init__()
        require_at_least(self, 2, "group_size")
        require_at_least(self, 1, "updates_per_batch sampling_batch_size")
        require_at_least(self, 0, "clip_range clip_range_high kl_weight")
        of_pictures = vars(VisionFlags())
        for flag in (
            "packing",
            "padding_free",
            "example_per_response",
            "z_loss",
            "keep_column",
            *of_pictures,
        ):
            if getattr(self, flag):
                raise TrainerError(f"--{flag} is for fine-tuning, and not for GRPO. Leave it out.")
        if self.lora_dropout:
            raise TrainerError("GRPO trains without dropout, as it samples. Drop --lora_dropout.")
        if max(self.tensor_parallel, self.context_parallel, self.pipeline_parallel) > 1:
            raise TrainerError("Each rank samples with the whole model, so GRPO cannot split it.")
        if not self.reward or len(self.reward_weights or self.reward) != len(self.reward):
            raise TrainerError("Give a --reward, and as many --reward_weights as rewards, or none.")
        if self.kl_weight and self.added_tokens:
            raise TrainerError("The pretrained model lacks --added_tokens, so drop --kl_weight.")
        if others := sorted(self.generation_options.keys() - FOR_SAMPLING):
            known = ", ".join(sorted(FOR_SAMPLING))
            raise TrainerError(f"GRPO cannot sample with {others[0]}. It takes only: {known}.")
        try:
            re.compile(self.response_format)
        except re.error as error:
            raise TrainerError(f"--response_format is no regular expression: {error}.") from None


@dataclass
class Response:
    tokens: list[int]
    """With the stop token, if it has reached one."""
    text: str
    scores: dict[str, float]
    """Its reward, each function's part in it, and its length."""


class GRPO(Finetune):
    """A sample of the dataset is a `Question`. A sample of the loss is a `Group`."""

    config_class = GRPOConfig
    sums_token_losses = False
    sees_pictures = False
    reference_model: Any = None
    """For the KL term without LoRA: a whole, frozen copy on every rank."""
    reference_fingerprint: str | None = None
    saved_rewards: dict[str, str] | None = None
    """The digest of each one's file, when the weights were saved."""
    tied_steps = 0
    shortcuts = probes.Shortcuts()

    # A step

    def train_batch(self, step: Step) -> None:
        questions = step.gather(lambda model, batch: batch)
        sampled = self.run_model(partial(self.sample_groups, questions))
        if self.step % self.config.log_every == 0:
            self.log_responses("train/responses", questions[0], sampled[0])
        groups = list(map(self.group_of, questions, sampled))
        self.watch_ties(groups)

        if self.config.kl_weight:
            with self.model.disable_adapter() if self.lora.is_on else nullcontext():
                self.add_log_probabilities(step, groups, "reference", self.reference_model)
        if self.config.updates_per_batch > 1:
            self.add_log_probabilities(step, groups, "old")
        for _ in range(self.config.updates_per_batch):
            step.with_samples(groups).backward(self.training_step)
            step.update()

    def watch_ties(self, groups: list[Group]) -> None:
        are_all_tied = all(group.statistics["tied_share"] for group in groups)
        self.tied_steps = self.tied_steps + 1 if are_all_tied else 0
        if self.tied_steps == 10:
            warn(
                "for 10 steps, the responses of each group have had one reward, so nothing is "
                "learnt. Read logged/train/responses/, and check --reward and --max_new_tokens."
            )

    def group_of(self, question: Question, responses: list[Response]) -> Group:
        rewards = np.array([response.scores["reward"] for response in responses])
        is_tie = rewards.min() == rewards.max()
        advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4) * (not is_tie)
        statistics = {
            name: float(np.mean([response.scores[name] for response in responses]))
            for name in responses[0].scores
        }
        statistics |= {"reward_std": float(rewards.std(ddof=1)), "tied_share": float(is_tie)}
        # Without a KL term, a response without an advantage has no gradient.
        kept = [n for n, advantage in enumerate(advantages) if advantage or self.config.kl_weight]
        return Group(
            prompt=question.tokens,
            responses=[responses[n].tokens for n in kept],
            advantages=advantages[kept].tolist(),
            token_count=sum(len(response.tokens) for response in responses),
            statistics=statistics,
        )

    def training_step(self, model: Any, batch: Batch) -> dict[str, Any]:
        config, advantages, count = self.config, batch["advantages"], batch["token_count"]
        new = self.log_probabilities(model, batch)
        ratio = (new - batch.get("old", new.detach())).exp()
        high = config.clip_range if config.clip_range_high is None else config.clip_range_high
        plain, clipped = (
            ratio * advantages,
            ratio.clamp(1 - config.clip_range, 1 + high) * advantages,
        )
        losses = -torch.minimum(plain, clipped)

        logged = {
            name.removeprefix("logged/"): Ratio(values.sum(), len(values))
            for name, values in batch.items()
            if name.startswith("logged/")
        }
        if config.updates_per_batch > 1:
            logged["clipped_share"] = Ratio((clipped < plain).sum(), count)
        if config.kl_weight:
            gap = batch["reference"] - new
            # The ratio keeps this estimate's gradient unbiased (DeepSeek-V3.2).
            divergence = (gap.exp() - gap - 1) * ratio
            losses = losses + config.kl_weight * divergence
            logged["kl"] = Ratio(divergence.detach().sum(), count)
        return {"loss": losses.sum() / count, **logged}

    def loss_weight(self, batch: Any) -> Any:
        return batch["token_count"] if isinstance(batch, dict) else len(batch)

    def log_probabilities(self, model: Any, batch: Batch) -> torch.Tensor:
        """Of each target, in the distribution that it was sampled from."""
        return -self.target_losses(model, batch, temperature=self.config.temperature)[0]

    def add_log_probabilities(
        self, step: Step, groups: list[Group], name: str, other_model: Any = None
    ) -> None:
        def by_group(model: Any, batch: Batch) -> list[torch.Tensor]:
            counts = batch["targets_of_groups"].tolist()
            values = self.log_probabilities(other_model or model, batch)
            return list(values[: sum(counts)].split(counts))

        for group, values in zip(groups, step.with_samples(groups).gather(by_group), strict=True):
            group.log_probabilities[name] = values.cpu()

    # Sampling and scoring

    def sample_groups(self, questions: list[Question], model: Any) -> list[list[Response]]:
        """The ranks share the work, and all get all the responses."""
        config, world = self.config, self.world
        # The bits of a result depend on the rows that are computed together.
        usual_size = 4 if config.deterministic else min(16, math.ceil(len(questions) / world.size))
        size = config.sampling_batch_size or usual_size
        starts = range(0, len(questions), size)

        def own_share() -> dict[int, list[Response]]:
            return {
                start: self.respond(
                    model, questions[start : start + size], config.group_size, self.step
                )
                for start in starts[world.rank :: world.size]
            }

        with self.gathered_weights():
            shares = world.on_every_rank(own_share)
        by_start = {start: responses for share in shares for start, responses in share.items()}
        responses = [response for start in starts for response in by_start[start]]
        firsts = range(0, len(responses), config.group_size)
        return [responses[first : first + config.group_size] for first in firsts]

    def respond(
        self, model: Any, questions: list[Question], count: int, step: int
    ) -> list[Response]:
        """`count` to each question. Their random numbers do not depend on the batch or the rank."""
        sampler, seed = self.text_generator, self.config.seed
        asked = [(question, number) for question in questions for number in range(count)]
        seeds = [derive_seed(seed, "response", step, q.row, q.prompt, n) for q, n in asked]
        prompts = [Prompt(q.tokens, each) for (q, _), each in zip(asked, seeds, strict=True)]
        rows, stops = sampler.continuations(model, list(prompts)), sampler.stop_tokens_of(model)

        responses = []
        for (question, _), tokens, own_seed in zip(asked, rows, seeds, strict=True):
            has_ended = tokens[-1] in stops
            text = self.decode(tokens[:-1] if has_ended else tokens)
            seed_generators(own_seed, "reward")
            scores = self.score(question, text)
            scores |= {"response_length": len(tokens), "unfinished_share": float(not has_ended)}
            responses.append(Response(tokens, text, scores))
        return responses

    def score(self, question: Question, response: str) -> dict[str, float]:
        # A repeated batch is dropped, so the functions need not run twice for its responses.
        values = {r.name: 0.0 if self.is_padding else r(question, response) for r in self.rewards}
        total = sum(reward.weight * values[reward.name] for reward in self.rewards)
        parts = {f"reward/{name}": value for name, value in values.items()}
        return {"reward": total, **parts} if len(parts) > 1 else {"reward": total}

    @cached_property
    def rewards(self) -> list[Reward]:
        config = self.config
        return load_rewards(config.reward, config.reward_weights, config.response_format)

    @contextmanager
    def gathered_weights(self) -> Iterator[None]:
        """All ranks enter this before they sample."""
        self.shortcuts = self.world.on_main(lambda: self.shortcuts)  # Only rank 0 has probed.
        if all(shard.is_replicated for shard in self.parameter_shards.values()):
            yield
            return
        # With all weights whole, the engine need not watch each operation for a sharded one.
        with self.whole_weights(), without_function_mode():
            yield

    @property
    def text_generator(self) -> ResponseSampler:
        usual = replace(super().text_generator, has_other_ranks=False)
        return ResponseSampler(
            **vars(usual),
            whole_weights=self.gathered_weights,
            longest_own_decoding=lambda: self.longest_for(self.shortcuts.can_decode),
        )

    def log_responses(self, name: str, question: Question, responses: list[Response]) -> None:
        rows = [{"prompt": question.prompt, "response": r.text, **r.scores} for r in responses]
        self.log_table(name, rows)

    # Evaluation

    def eval_step(self, model: Any, batch: Any) -> dict[str, Any]:
        with self.gathered_weights():
            responses = self.respond(model, batch, count=1, step=0)
        outputs: dict[str, Any] = {
            name: torch.tensor([each.scores[name] for each in responses], dtype=torch.float64)
            for name in responses[0].scores
        }
        prompts, texts = [each.prompt for each in batch], [each.text for each in responses]
        return {"prompt": prompts, "response": texts, **outputs}

    def compute_metrics(self, outputs: dict[str, Any]) -> dict[str, float]:
        scores = {name: values for name, values in outputs.items() if torch.is_tensor(values)}
        columns = outputs | {name: values.tolist() for name, values in scores.items()}
        self.log_table("eval/responses", {name: values[:64] for name, values in columns.items()})
        return {name: values.mean().item() for name, values in scores.items()}

    # Data

    def prepare_data(self) -> None:
        if self.config.mode == "train" and not self.config.temperature:
            raise TrainerError("At --temperature 0 a group's responses would all be the same.")
        if self.config.mode in ("train", "eval"):
            notify(f"Rewards: {', '.join(f'{r.weight:g} x {r.name}' for r in self.rewards)}")
            for reward in self.rewards:
                if (self.saved_rewards or {}).get(reward.name, reward.digest) != reward.digest:
                    warn(f"the file of the reward {reward.name} has changed since the checkpoint.")
        super().prepare_data()

    def reading_settings(self) -> list[Any]:
        return ["questions", self.config.prompt_column, self.config.response_column]

    def write_samples(self, table: Table, fraction: float, held_out: Path) -> list[str]:
        if self.vision.model_has_tower and (column := table.find("images", "image")):
            raise DataError(
                f"GRPO cannot show pictures to the model. Take out the column {column}."
            )
        prompts, template = self.prompts_in(table), self.new_template()
        return write_questions(table, prompts, template, self.config.max_length, fraction, held_out)

    def open_examples(self, folder: Path, chosen: np.ndarray) -> Any:
        questions = Questions(folder, chosen)
        longest = questions.lengths.max(initial=0) + self.config.max_new_tokens
        self.check_fits(longest, "--max_new_tokens")
        unanswered = [each.place for each in questions.questions if not each.answer]
        if unanswered and "exact_match" in self.config.reward:
            raise DataError(
                f"{unanswered[0]} has no answer for the reward exact_match. Set --response_column, "
                "or another --reward."
            )
        return questions

    def build_training_collator(self) -> Any:
        width = self.model_files.config.get_text_config().hidden_size

        def collate(samples: list[Any]) -> Any:
            if not isinstance(samples[0], Group):
                return samples
            longest = self.longest_for(self.shortcuts.can_share_prompts)
            return PadGroups(self.tokenizer.pad_token_id, width, longest)(samples)

        return collate

    def decode(self, tokens: list[int]) -> str:
        """With special tokens, such as <think>, which a reward may look for."""
        return self.tokenizer.decode(tokens)

    def sample_text(self, batch: Any) -> str:
        return batch[0].prompt

    # The model

    def adapt(self, model: Any) -> Any:
        if balances_experts(model.config):
            raise TrainerError(
                "GRPO has no balancing loss for a router. Add --model_config "
                "'{output_router_logits: false}'."
            )
        model = super().adapt(model)
        if turn_off_dropout(model) and self.config.mode == "train":
            notice("all dropout is off, as the responses are sampled without it.")
        if self.world.is_main:
            self.shortcuts = probes.find_shortcuts(model)
            if not self.shortcuts.can_decode:
                notice("this model is sampled with transformers' generate, which is slower.")
        if self.config.kl_weight and self.config.mode == "train" and not self.lora.is_on:
            self.load_reference_model()
        return model

    def load_reference_model(self) -> None:
        with torch.random.fork_rng(devices=[]):
            model = self.pretrained.new(with_weights=True).requires_grad_(False).eval()
        fingerprint = fingerprint_tensors(model.parameters())
        if self.reference_fingerprint not in (None, fingerprint):
            raise TrainerError(
                f"The weights of {self.base_model_name} have changed since this run took them as "
                "the reference for its KL term. Use the same revision."
            )
        self.reference_model, self.reference_fingerprint = model.to(self.device), fingerprint

    def task_state(self) -> dict[str, Any]:
        is_training = self.config.mode == "train"
        digests = {r.name: r.digest for r in self.rewards} if is_training else self.saved_rewards
        return super().task_state() | {"reference": self.reference_fingerprint, "rewards": digests}

    def load_task_state(self, state: dict[str, Any]) -> None:
        super().load_task_state(state)
        self.reference_fingerprint = state.get("reference")
        self.saved_rewards = state.get("rewards")

    def longest_for(self, can_take_shortcut: bool) -> float:
        """The shortcuts bring their own masks, which know nothing of a sliding window."""
        settings = vars(self.model_files.config.get_text_config())
        names = (name for name in settings if re.search("window(_size)?$|attention_chunk", name))
        spans = [settings[name] for name in names if type(settings[name]) is int and settings[name]]
        return min(spans, default=math.inf) if can_take_shortcut else 0
