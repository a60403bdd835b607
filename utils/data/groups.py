"""A prompt with its sampled responses, and batches of such groups."""

from dataclasses import dataclass, field

import numpy as np
import torch

from .mixture import IGNORED
from .ragged import pad


@dataclass
class Group:
    prompt: list[int]
    responses: list[list[int]]
    """Those that the loss depends on. There may be none."""
    advantages: list[float]
    token_count: int
    """Of all its responses."""
    statistics: dict[str, float] = field(default_factory=dict)
    log_probabilities: dict[str, torch.Tensor] = field(default_factory=dict)
    """Of each token of `responses`, under other weights, such as "old" and "reference"."""


@dataclass
class PadGroups:
    """A row has one response, or all of a group's after one copy of the prompt if that is faster.

    Either way, the batch's targets are in the order of the groups and their responses.
    """

    padding: int
    width: int
    """The model's."""
    longest_shared: float
    """A prompt is not shared if that makes a row of more tokens than this."""

    def __call__(self, samples: list[Group]) -> dict[str, torch.Tensor]:
        # A sharded model needs every rank's call, also if a rank has nothing to learn.
        idle = Group([self.padding], [[self.padding]], [0.0], token_count=0)
        groups = [group for group in samples if group.responses] or [idle]
        alone = [row_of(group.prompt, [each]) for group in groups for each in group.responses]
        shared = [row_of(group.prompt, group.responses) for group in groups]
        may_share = max(len(row["targets"]) for row in shared) < self.longest_shared
        is_shared = may_share and self._cost(shared) < self._cost(alone)
        batch = self.of_rows(shared if is_shared else alone, is_shared)

        lengths = [len(response) for group in groups for response in group.responses]
        advantages = torch.tensor([each for group in groups for each in group.advantages])
        batch["advantages"] = advantages.repeat_interleave(torch.tensor(lengths))
        batch["token_count"] = torch.tensor(sum(group.token_count for group in samples))
        batch["targets_of_groups"] = torch.tensor([sum(map(len, g.responses)) for g in samples])
        for name in groups[0].log_probabilities:
            batch[name] = torch.cat([group.log_probabilities[name].cpu() for group in groups])
        for name in samples[0].statistics:
            batch[f"logged/{name}"] = torch.tensor([group.statistics[name] for group in samples])
        return batch

    def of_rows(
        self, rows: list[dict[str, np.ndarray]], is_shared: bool
    ) -> dict[str, torch.Tensor]:
        fills = {"input_ids": self.padding, "targets": IGNORED}
        if is_shared:
            fills |= {"position_ids": 0, "branch": -1}
        batch = {name: pad([row[name] for row in rows], fill) for name, fill in fills.items()}
        if is_shared:
            branch = batch.pop("branch")
            sees = (branch[:, None, :] == 0) | (branch[:, None, :] == branch[:, :, None])
            batch["attention_mask"] = sees.tril()[:, None]
        return batch

    def _cost(self, rows: list[dict[str, np.ndarray]]) -> float:
        """A token's attention to six times the width in tokens costs as much as its other work."""
        length = max(len(row["targets"]) for row in rows)
        return len(rows) * length * (1 + length / (6 * self.width))


def row_of(prompt: list[int], responses: list[list[int]]) -> dict[str, np.ndarray]:
    """Branch 0 is the prompt without its last token. That token begins each response's branch."""
    start = len(prompt) - 1
    row = {
        "input_ids": prompt[:start],
        "targets": [IGNORED] * start,
        "position_ids": list(range(start)),
        "branch": [0] * start,
    }
    for branch, response in enumerate(responses, 1):
        row["input_ids"] += [prompt[-1], *response[:-1]]
        row["targets"] += response
        row["position_ids"] += range(start, start + len(response))
        row["branch"] += [branch] * len(response)
    return {name: np.array(values, np.int64) for name, values in row.items()}
