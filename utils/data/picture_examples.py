"""Examples with pictures, through the model's own processor: their tokens, and their batches."""

import difflib
import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .cache import digest
from .chat_template import ChatTemplate
from .examples import Encoded, Group, write_examples
from .messages import Conversation
from .options import DataError
from .packing import Examples
from .pictures import content_of, open_picture, pictures_in
from .report import LeftOut
from .tables import Table


def process(processor: Any, texts: list[str], sources: list[list[str]], place: str) -> Any:
    """The model's inputs for texts that each have pictures, padded on the right."""
    pictures = [[open_picture(source, place) for source in each] for each in sources]
    opening = processor.tokenizer.bos_token
    is_opened = bool(opening) and texts[0].startswith(opening)  # This is the processor's own rule.
    options = {"padding": True, "padding_side": "right", "add_special_tokens": not is_opened}
    try:
        return processor(text=texts, images=pictures, return_tensors="pt", **options)
    except (ValueError, TypeError, IndexError, StopIteration) as error:
        raise DataError(f"{place}: the model's processor refuses its pictures: {error}") from None


def write_picture_examples(
    table: Table,
    chats: Iterable[tuple[int, str, Conversation]],
    template: ChatTemplate,
    processor: Any,
    max_length: int,
    fraction: float,
    held_out: Path,
) -> list[str]:
    """As `write_examples`. pictures.json then has what the processor needs for each example."""
    groups: list[Group] = []
    records, shortened = [], []
    for row, place, whole in chats:
        chat, encoded = _encode_within(whole, place, template, processor, max_length)
        groups.append((row, place, [encoded]))
        if len(chat.learnt_turns()) < len(whole.learnt_turns()):
            shortened.append(place)
        contents = {source: content_of(source, place) for source in pictures_in(chat)}
        files, hashes = [], []
        for source in pictures_in(chat):
            hashes.append(hashlib.sha256(contents[source]).hexdigest())
            files.append(f"picture-{hashes[-1]}" if source.startswith("data:") else source)
            if source.startswith("data:"):
                held_out.with_name(files[-1]).write_bytes(contents[source])
        text = template.renderer.render(chat, place) if files else ""
        records.append({"text": text, "files": files, "hashes": hashes})

    report = write_examples(table, groups, template, max_length, fraction, held_out)
    kept = [records[number] for number in np.load(held_out.with_name("kept.npy"))]
    held_out.with_name("pictures.json").write_text(json.dumps(kept))
    counts = [len(record["files"]) for record in kept]
    report.insert(1, f"{sum(counts)} pictures, in {sum(map(bool, counts))} of the examples")
    if shortened:
        where = f"of {len(shortened)} chats, the first at {shortened[0]}"
        report.insert(2, LeftOut(f"--max_length {max_length} leaves out the last turns {where}"))
    return report


def _encode_within(
    chat: Conversation, place: str, template: ChatTemplate, processor: Any, max_length: int
) -> tuple[Conversation, Encoded]:
    """Without the last turns, if their pictures would follow the last token that is learnt."""
    while True:
        tokens, is_learnt = _encode(chat, place, template, processor)
        learnt = np.flatnonzero(is_learnt[: max_length + 1])
        if not len(learnt) or processor.image_token_id not in tokens[learnt[-1] :]:
            return chat, (tokens, is_learnt)
        turns = [turn for turn, message in enumerate(chat) if message.get("pictures")]
        if not turns:
            raise DataError(f"{place} has {processor.image_token} in its text, but no picture.")
        chat = chat.up_to(turns[-1])


def _encode(chat: Conversation, place: str, template: ChatTemplate, processor: Any) -> Encoded:
    tokens, is_learnt = template.encode_example(chat, place)
    if not pictures_in(chat):
        if processor.image_token_id in tokens:
            raise DataError(f"{place} has {processor.image_token} in its text, but no picture.")
        return tokens, is_learnt
    text = template.renderer.render(chat, place)
    expanded = process(processor, [text], [pictures_in(chat)], place)["input_ids"][0].tolist()
    # The processor has put many tokens in each picture's place, and has left the responses alone.
    marks = [False] * len(expanded)
    matcher = difflib.SequenceMatcher(None, tokens, expanded, autojunk=False)
    for old, new, size in matcher.get_matching_blocks():
        marks[new : new + size] = is_learnt[old : old + size]
    if sum(marks) != sum(is_learnt):
        raise DataError(f"{place}: the model's processor changes the tokens of the response.")
    return expanded, marks


class PictureExamples(Examples):
    def __init__(self, examples: Examples, folder: Path) -> None:
        vars(self).update(vars(examples))
        self._folder, self._records = folder, json.loads((folder / "pictures.json").read_text())
        self.fingerprint = digest(examples.fingerprint, [each["hashes"] for each in self._records])

    def __getitem__(self, index: int) -> dict[str, Any]:
        record = self._records[self.rows[index][0]]
        # A path is no part of what identifies the data, so it is hidden from that comparison.
        pictures = _Pictures(record["text"], [str(self._folder / each) for each in record["files"]])
        return {**super().__getitem__(index), "pictures": pictures}


class _Pictures:
    __slots__ = ("sources", "text")

    def __init__(self, text: str, sources: list[str]) -> None:
        self.text, self.sources = text, sources


@dataclass
class WithPictures:
    """Adds what the processor makes of the samples' pictures to a batch of their tokens."""

    collate_tokens: Callable[[list[Any]], dict[str, torch.Tensor]]
    processor: Any
    prefix: str
    """Of the new keys."""

    def __call__(self, samples: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        batch = self.collate_tokens(samples)
        own = {n: s["pictures"] for n, s in enumerate(samples) if "pictures" in s}
        own = {row: pictures for row, pictures in own.items() if pictures.sources}
        if not own:
            return batch
        texts, sources = [p.text for p in own.values()], [p.sources for p in own.values()]
        inputs = dict(process(self.processor, texts, sources, "a training example"))
        shape, (rows, width) = inputs.pop("input_ids").shape, batch["input_ids"].shape
        inputs.pop("attention_mask", None)
        for name, value in inputs.items():
            if value.shape[:2] == shape and not value.is_floating_point():  # It is by token.
                placed = value.new_zeros((rows, width, *value.shape[2:]))
                placed[list(own), : shape[1]] = value[:, :width]
                value = placed
            batch[self.prefix + name] = value
        return batch
