"""Prompts for reinforcement learning, each with its record's columns for the reward functions."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch.utils.data import Dataset

from .cache import digest
from .chat_template import ChatTemplate
from .labelled_text import hold_out
from .messages import Conversation
from .options import DataError
from .ragged import describe_lengths
from .report import LeftOut
from .tables import Table


@dataclass
class Question:
    row: int
    place: str
    prompt: str
    """The text of its last message."""
    answer: str
    """The response that the file has for it, if any."""
    tokens: list[int]
    columns: dict[str, Any]


def write_questions(
    table: Table,
    prompts: Iterable[tuple[int, str, Conversation, str]],
    template: ChatTemplate,
    max_length: int,
    fraction: float,
    held_out: Path,
) -> list[str]:
    """Into the folder of `held_out`, which gets that `fraction` of the rows. Returns a report."""
    records = table.frame.astype(object).where(table.frame.notna(), None).to_dict("records")
    questions, too_long = [], []
    for row, place, chat, answer in prompts:
        template.note_dropped(chat, place)
        tokens = template.encode_prompt(chat, place)
        if len(tokens) > max_length:
            too_long.append(place)
        else:
            questions.append(
                Question(row, place, chat[-1]["content"], answer, tokens, records[row])
            )
    if not questions:
        raise DataError(f"Every prompt in {table.source} is longer than --max_length {max_length}.")

    row_is_held = hold_out(pd.Series(0, range(len(table.frame))), fraction)
    is_held = [row_is_held[question.row] for question in questions]
    lines = (json.dumps(asdict(question), default=str) + "\n" for question in questions)
    held_out.with_name("questions.jsonl").write_text("".join(lines))
    np.save(held_out.with_name("is_held.npy"), is_held)
    table.frame[row_is_held].to_json(held_out, orient="records", lines=True, double_precision=15)

    first = questions[0].tokens
    report = [
        f"{len(questions)} prompts" + (f", {sum(is_held)} of them held out" if fraction else ""),
        describe_lengths(np.array([len(each.tokens) for each in questions]), max_length),
        *template.notes(),
        *(note.replace("that are not used", "that only the rewards see") for note in table.notes),
        f"the first prompt: {template.show(first, [False] * len(first))}",
    ]
    if too_long:
        reason = f"longer than --max_length {max_length}, the first at {too_long[0]}"
        report.append(LeftOut(f"left out {len(too_long)} prompts {reason}"))
    return report


class Questions(Dataset):
    def __init__(self, folder: Path, chosen: np.ndarray) -> None:
        lines = (folder / "questions.jsonl").read_text().splitlines()
        self.questions = [Question(**json.loads(lines[number])) for number in chosen]
        self.lengths = np.array([len(question.tokens) for question in self.questions], np.int64)
        # Without the places, as the file may move.
        self.fingerprint = digest([(q.tokens, q.answer, q.columns) for q in self.questions])

    def __len__(self) -> int:
        return len(self.questions)

    def __getitem__(self, index: int) -> Question:
        return self.questions[index]
