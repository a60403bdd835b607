"""Characters, bytes and Hugging Face tokenizers, behind one small interface."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from .cache import digest


class Tokenizer(ABC):
    fingerprint: str
    separator: list[int]
    """What follows each document."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def encode(self, texts: list[str]) -> Sequence[Any]:
        """Each text's tokens. What the vocabulary lacks is -1."""

    @abstractmethod
    def decode(self, tokens: list[int]) -> str: ...

    @abstractmethod
    def as_pretrained(self) -> Any:
        """The same tokenizer as a Hugging Face object, for an export."""

    @property
    def first_token(self) -> int:
        """What a text's own first token is predicted from."""
        return (self.separator or [0])[-1]

    @property
    def opening(self) -> list[int]:
        """The special tokens that the tokenizer puts before a text."""
        return []

    def token_ends(self, text: str) -> list[int]:
        """For each token, the number of characters up to its last one."""
        return [end for end, tokens in enumerate(self.encode(list(text)), 1) for _ in tokens]

    def bytes_of(self, token: int) -> int:
        """In UTF-8. A special token has none."""
        return len(self.decode([token]).encode(errors="replace"))


class Characters(Tokenizer):
    def __init__(self, characters: str) -> None:
        self.characters, self.fingerprint = characters, digest(characters)
        self._codes = np.array([ord(character) for character in characters])
        self.separator = [characters.index("\n")] * 2 if "\n" in characters else []

    def __len__(self) -> int:
        return len(self.characters)

    def encode(self, texts: list[str]) -> Sequence[Any]:
        encoded = []
        for text in texts:
            codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
            tokens = np.searchsorted(self._codes, codes).clip(max=len(self) - 1)
            encoded.append(np.where(self._codes[tokens] == codes, tokens, -1))
        return encoded

    def decode(self, tokens: list[int]) -> str:
        return "".join(self.characters[token] for token in tokens)

    def as_pretrained(self) -> Any:
        return _without_merges(list(self.characters), byte_fallback=False)


class Bytes(Tokenizer):
    fingerprint = "bytes"
    separator = [10, 10]

    def __len__(self) -> int:
        return 256

    def encode(self, texts: list[str]) -> Sequence[Any]:
        return [np.frombuffer(text.encode(errors="replace"), np.uint8) for text in texts]

    def decode(self, tokens: list[int]) -> str:
        return bytes(tokens).decode(errors="replace")

    def bytes_of(self, token: int) -> int:
        return 1

    def as_pretrained(self) -> Any:
        return _without_merges([f"<0x{byte:02X}>" for byte in range(256)], byte_fallback=True)


class Pretrained(Tokenizer):
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.fingerprint = tokenizer, fingerprint_of(tokenizer)
        self.separator = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def __len__(self) -> int:
        return len(self.tokenizer)

    def encode(self, texts: list[str]) -> Sequence[Any]:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def as_pretrained(self) -> Any:
        return self.tokenizer

    @property
    def first_token(self) -> int:
        bos = self.tokenizer.bos_token_id
        return super().first_token if bos is None else bos

    @cached_property
    def opening(self) -> list[int]:
        tokens = self.tokenizer("a")["input_ids"]
        return tokens[: tokens.index(self.encode(["a"])[0][0])]

    def token_ends(self, text: str) -> list[int]:
        found = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        return [end for _, end in found["offset_mapping"]]

    def bytes_of(self, token: int) -> int:
        if token in self._special:
            return 0
        # After another token, as some tokenizers drop a text's first space.
        before, piece = self.tokenizer.tokenize("a"), self.tokenizer.convert_ids_to_tokens(token)
        join = self.tokenizer.convert_tokens_to_string
        text = join([*before, piece])[len(join(before)) :]
        if "\ufffd" in text and "\ufffd" not in piece:  # a part of a character, spelt byte by byte
            return 1 if re.fullmatch("<0x..>", piece) else len(piece)
        return len(text.encode(errors="replace"))

    @cached_property
    def _special(self) -> set[int]:
        added = self.tokenizer.added_tokens_decoder.items()
        return {*self.tokenizer.all_special_ids, *(n for n, token in added if token.special)}


def fingerprint_of(tokenizer: Any) -> str:
    probe = tokenizer("Naïve  test, 12.\n")["input_ids"]  # shows the normalizer and added tokens
    return digest(
        sorted(tokenizer.get_vocab().items()),
        tokenizer.chat_template,
        tokenizer.eos_token_id,
        probe,
    )


def _without_merges(vocabulary: list[str], byte_fallback: bool) -> Any:
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    numbered = {token: number for number, token in enumerate(vocabulary)}
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(numbered, [], byte_fallback=byte_fallback)
    )
    decoders = tokenizers.decoders
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)
