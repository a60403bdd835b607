"""A page that colours each token of given texts by what the model makes of it."""

import itertools
from typing import Any

from trainer import Callback
from utils.data.labelled_text import find_text_column
from utils.data.options import ReadOptions
from utils.data.tables import read_table
from utils.token_html import Piece, Reading, read_page, render

from .data_report import print_report
from .result_weights import with_result_weights
from .text_scores import Score, score, tokens_of, windows_over

NAME = "eval/tokens"


class TokenPage(Callback):
    """At each evaluation. It compares with the page `baseline`, or else with the run's last."""

    def __init__(self, source: str, baseline: str | None = None) -> None:
        self.source, self.baseline = source, baseline

    def on_start(self, trainer: Any) -> None:
        self.texts = trainer.world.on_main(lambda: self._read_texts(trainer.config))
        self.tokens = [tokens_of(trainer, text) for text in self.texts]
        if self.baseline:  # so that a wrong one shows before any training
            trainer.world.on_main(lambda: read_page(str(self.baseline)).require(self.texts))

    def on_evaluate(self, trainer: Any, metrics: dict[str, float]) -> None:
        tokenizer, longest = trainer.text_tokenizer, trainer.longest_input()
        windows = [
            windows_over(tokens, tokenizer.first_token, longest, stride=max(1, longest // 2))
            for tokens in self.tokens
        ]
        with with_result_weights(trainer):
            scores = itertools.chain(*score(trainer, list(itertools.chain(*windows))))
        if not trainer.world.is_main:
            return
        texts = [
            _pieces(text, tokenizer.token_ends(text), list(itertools.islice(scores, len(tokens))))
            for text, tokens in zip(self.texts, self.tokens, strict=True)
        ]
        config = trainer.config
        title = f"step {trainer.step}"
        if config.mode != "train":
            title = config.init_from or config.resume_from or str(trainer.output_dir)
        trainer.log_html(NAME, render(Reading(title, texts), self._other(trainer)))

    def _read_texts(self, config: Any) -> list[str]:
        table = read_table(self.source, ReadOptions(cache_dir=config.cache_dir), ["text"])
        column = find_text_column(table, None)
        table.drop(table.text(column) == "", "without a text")
        print_report("token page", f"{len(table.frame)} texts of {self.source}", table.notes)
        return [str(text) for text in table.frame[column]]

    def _other(self, trainer: Any) -> Reading | None:
        if self.baseline:
            return read_page(self.baseline)
        pages = sorted((trainer.output_dir / "logged" / NAME).glob("step-*.html"))
        earlier = [page for page in pages if int(page.stem[5:]) < trainer.step]
        other = read_page(str(earlier[-1])) if earlier else None
        return other if other and other.plain_texts() == self.texts else None


def _pieces(text: str, ends: list[int], scores: list[Score]) -> list[Piece]:
    """Tokens that share a character are one piece, with their scores added up."""
    pieces, start = [], 0
    for end, group in itertools.groupby(zip(ends, scores, strict=True), lambda pair: pair[0]):
        own = [each for _, each in group]
        totals = sum(each.log_probability for each in own), sum(each.entropy for each in own)
        pieces.append(Piece(text[start : None if end == ends[-1] else end], *totals))
        start = max(start, end)
    return pieces
