"""Write conversations as inputs and targets, and report what became of them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from .chat_template import ChatTemplate
from .labelled_text import hold_out
from .messages import Conversation
from .mixture import IGNORED
from .options import DataError
from .prepared_tokens import TOKENS, example_in, require_known
from .ragged import Ragged, describe_lengths
from .report import LeftOut
from .tables import Table

Encoded = tuple[list[int], list[bool]]
"""Tokens, and which of them are learnt."""
Group = tuple[int, str, Sequence[Conversation | Encoded]]
"""A row, its place, and conversations that belong together: one, or a chosen and a rejected."""


def prepared_groups(table: Table, vocabulary: int) -> list[Group]:
    """Of a table whose examples are tokens already."""
    groups: list[Group] = []
    for row, ((file, line), record) in enumerate(table.frame.iterrows()):
        place = f"{file}, line {line}"
        tokens, is_learnt = example_in(record.to_dict(), place)
        require_known(tokens, vocabulary, place)
        groups.append((row, place, [(tokens.tolist(), is_learnt.tolist())]))
    table.note(f"the examples are the tokens in {TOKENS}, without a chat template")
    return groups


def write_examples(
    table: Table,
    groups: Sequence[Group],
    template: ChatTemplate,
    max_length: int,
    fraction: float,
    held_out: Path,
) -> list[str]:
    """Into the folder of `held_out`, which gets that `fraction` of the rows. Returns a report."""
    row_is_held = hold_out(pd.Series(0, range(len(table.frame))), fraction)
    inputs: list[list[int]] = []
    targets: list[list[int]] = []
    is_held: list[bool] = []
    kept: list[int] = []
    shown: list[str] = []
    left_out: dict[str, list[str]] = {}
    for number, (row, place, chats) in enumerate(groups):
        encoded = [
            chat if isinstance(chat, tuple) else template.encode_example(chat, place)
            for chat in chats
        ]
        shifted = [_shifted(*each, max_length) for each in encoded]
        if not all(any(is_response) for _, is_response in encoded):
            reason = "without a response"
        elif not all(wanted for _, wanted in shifted):
            reason = f"whose response begins after --max_length {max_length}"
        elif shifted[0] in shifted[1:]:
            reason = f"whose responses are the same up to --max_length {max_length}"
        else:
            inputs += [tokens for tokens, _ in shifted]
            targets += [wanted for _, wanted in shifted]
            is_held.append(row_is_held[row])
            kept.append(number)
            shown = shown or [_show(template, *each) for each in shifted]
            continue
        left_out.setdefault(reason, []).append(place)

    notes: list[str] = [
        LeftOut(f"left out {len(places)} examples {reason}, the first at {places[0]}")
        for reason, places in left_out.items()
    ]
    if not inputs:
        raise DataError(f"No example has a response to learn: {'; '.join(notes)}.")
    if not (closing := template.renderer.closing()):
        notes.append("the chat template puts no token after a response, so none is learnt to stop")
    elif not template.closing_tokens():
        notes.append(
            f"the chat template closes a response with {closing!r}, which has no token that can "
            "stop generation. Make it one with --added_tokens"
        )
    lengths = Ragged.write(held_out.parent, "inputs", inputs)
    Ragged.write(held_out.parent, "targets", targets)
    np.save(held_out.with_name("is_held.npy"), is_held)
    np.save(held_out.with_name("kept.npy"), kept)
    table.frame[row_is_held].to_json(held_out, orient="records", lines=True)
    return [
        f"{len(is_held)} examples" + (f", {sum(is_held)} of them held out" if fraction else ""),
        describe_lengths(lengths, max_length),
        *notes,
        *template.notes(),
        *table.notes,
        "the first example, with what is learnt in [[ ]]:",
        *shown,
    ]


def _shifted(
    tokens: list[int], is_response: list[bool], max_length: int
) -> tuple[list[int], list[int]]:
    """The inputs and each one's target, up to the last that has one."""
    wanted = np.where(is_response, tokens, IGNORED)[1 : max_length + 1]
    length = np.flatnonzero(wanted != IGNORED).max(initial=-1) + 1
    return tokens[:length], wanted[:length].tolist()


def _show(template: ChatTemplate, inputs: list[int], targets: list[int]) -> str:
    is_learnt = [False, *(target != IGNORED for target in targets)]
    return "  " + template.show([*inputs, targets[-1]], is_learnt)
