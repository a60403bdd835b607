"""The pictures of a chat: finding them in a record, and opening them."""

import base64
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from .messages import PICTURE, Conversation, holds_messages, parsed, picture_parts, source_of
from .options import DataError
from .sources import resolve
from .tables import Table

_PLACEHOLDER = "<image>"
"""How LLaVA's and ShareGPT's files mark a picture's place in a text."""


def make_portable(table: Table, column: str | None) -> list[tuple[str, str]]:
    """Rewrite each picture as an absolute path or a data URL, which hold in any other file too.

    Returns each with its place.
    """
    files, found = resolve(table.source, table.options), []
    cells = table.frame.astype(object).where(table.frame.notna(), None).to_dict("list")
    for row, (file, line) in enumerate(table.frame.index):
        folder, sources = Path(files[0] if len(files) == 1 else file).parent, []
        for name, values in cells.items():
            if name == column:
                values[row] = [_portable(each, folder) for each in _listed(values[row])]
                sources += values[row]
            elif holds_messages(values[row]) and _parts_in(messages := parsed(values[row])):
                values[row] = messages
                for part in _parts_in(messages):
                    source = _portable(part, folder)
                    part.clear()
                    part.update(type="image", image=source)
                    sources.append(source)
        found += [(source, f"{file}, line {line}") for source in sources if source]
    if found:
        table.frame = type(table.frame)(cells, table.frame.index, dtype=object)
    return found


def _listed(cell: Any) -> list[Any]:
    value = parsed(cell)
    return [each for each in (value if isinstance(value, list) else [value]) if source_of(each)]


def _parts_in(messages: Any) -> list[dict[str, Any]]:
    listed = messages if isinstance(messages, list) else [messages]
    fields = (value for each in listed if isinstance(each, dict) for value in each.values())
    return [part for value in fields for part in picture_parts(value)]


def _portable(picture: Any, folder: Path) -> str | None:
    source = source_of(picture)
    if isinstance(source, bytes):
        return "data:;base64," + base64.b64encode(source).decode()
    if source is None:
        return None
    name = str(source).removeprefix("file://")
    if name.startswith("data:") or "://" in name:
        return name
    return str((folder / Path(name).expanduser()).resolve())


def with_pictures(chat: Conversation, from_column: list[str], place: str) -> Conversation:
    """A column's pictures fill the places that the chat marks, or else open its first prompt."""
    messages = [dict(message) for message in chat]
    has_places = any(None in message.get("pictures", ()) for message in messages)
    for message in messages:
        if not has_places and from_column and not message.get("pictures"):
            message["pictures"] = [None] * message["content"].count(_PLACEHOLDER)
            message["content"] = message["content"].replace(_PLACEHOLDER, PICTURE)
    places = sum(message.get("pictures", []).count(None) for message in messages)
    if from_column and not places:
        first = next((each for each in messages if each["role"] == "user"), messages[0])
        first["content"] = PICTURE * len(from_column) + first["content"]
        first["pictures"] = [*from_column, *first.get("pictures", [])]
    elif places != len(from_column):
        raise DataError(
            f"{place}: the chat has places for {places} pictures, but the record has "
            f"{len(from_column)}. See --image_column."
        )
    waiting: Iterator[str] = iter(from_column)
    for message in messages:
        if pictures := [each or next(waiting) for each in message.pop("pictures", ())]:
            if message["role"] == "assistant":
                raise DataError(f"{place}: a response has a picture, which a model cannot write.")
            message["pictures"] = pictures
    return Conversation(messages, chat.variables)


def pictures_in(chat: Conversation) -> list[str]:
    return [source for message in chat for source in message.get("pictures", ())]


def content_of(source: str, place: str) -> bytes:
    is_embedded = source.startswith("data:")
    if not is_embedded and "://" in source:
        raise DataError(f"{place}: a picture is a URL. Download it, and give its path.")
    try:
        return (
            base64.b64decode(source.partition(",")[2]) if is_embedded else Path(source).read_bytes()
        )
    except (OSError, ValueError) as error:
        raise DataError(f"{place}: cannot read a picture: {error}") from None


def open_picture(source: str, place: str) -> Image.Image:
    """Upright and in RGB. What is transparent becomes white."""
    content = content_of(source, place)
    try:
        picture = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        if picture.mode in ("I", "F"):
            raise ValueError("its 32-bit values have no fixed range. Save it in 8 or 16 bits")
        if picture.mode.startswith("I;16"):  # `convert` would make all above 255 white.
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        picture = picture.convert("RGBA")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        name = "a picture" if source.startswith("data:") else source
        cause = (
            "it is in no known format" if isinstance(error, Image.UnidentifiedImageError) else error
        )
        raise DataError(f"{place}: cannot read {name}: {cause}.") from None
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
