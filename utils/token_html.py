"""The token page's HTML. It runs no script, and holds its own numbers for a later comparison."""

import html
import itertools
import json
import math
import re
from pathlib import Path
from typing import NamedTuple

from .data.options import DataError

_FULL_COLOUR = {"logp": 8.0, "entropy": 5.0, "change": 3.0}
"""In nats."""
_VIEWS = {
    "logp": ("Log-probability", "The redder, the less the model expected the token."),
    "entropy": ("Entropy", "The more violet, the less sure the model was of what would come."),
    "change": ("Change", "Blue is likelier than in the other, and orange less likely."),
}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60em; margin: 2em auto; padding: 0 1em;
       color: #111; background: #fff }
label { margin-right: 1.5em }
h2 { font-size: 1em; font-weight: normal; color: #555; margin: 1.5em 0 .3em }
pre { white-space: pre-wrap; overflow-wrap: anywhere; margin: 0; line-height: 1.8 }
pre span { box-shadow: inset -1px 0 #fff; padding: 2px 0 }
pre span:hover { outline: 1px solid #111 }
.break::before { content: "\\21b5"; color: #666 }
p[class] { display: none }
"""


class Piece(NamedTuple):
    text: str
    log_probability: float
    entropy: float


class Reading(NamedTuple):
    """What one set of weights makes of the texts."""

    title: str
    texts: list[list[Piece]]

    def plain_texts(self) -> list[str]:
        return ["".join(piece.text for piece in pieces) for pieces in self.texts]

    def require(self, texts: list[str]) -> None:
        if self.plain_texts() != texts:
            raise DataError(f"The page to compare with, of {self.title}, is of other texts.")


def read_page(path: str) -> Reading:
    try:
        page = Path(path).expanduser().read_text("utf-8")
        (stored,) = re.findall(r'<meta name="samestep-scores" content="([^"]*)">', page)
        title, texts = json.loads(html.unescape(stored))
        return Reading(title, [[Piece(*piece) for piece in pieces] for pieces in texts])
    except (OSError, ValueError, TypeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it holds no scores"
        raise DataError(f"{path} is no page that --token_page wrote: {cause}.") from None


def render(own: Reading, other: Reading | None) -> str:
    views = {name: view for name, view in _VIEWS.items() if other or name != "change"}
    title = html.escape(own.title + (f", compared with {other.title}" if other else ""))
    lines = [
        '<!doctype html><meta charset="utf-8">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; """
        """style-src 'unsafe-inline'">""",
        f'<meta name="samestep-scores" content="{html.escape(json.dumps(own))}">',
        f"<title>Tokens: {title}</title><style>{_STYLE}",
        *(f"#{n}:checked ~ pre span {{ background: var(--{n}) }}" for n in views),
        *(f"#{n}:checked ~ p.{n} {{ display: block }}" for n in views),
        f"</style><h1>Tokens: {title}</h1>",
    ]
    for name, (label, _) in views.items():
        lines.append(f'<input type="radio" name="view" id="{name}"{" checked" * (name == "logp")}>')
        lines.append(f'<label for="{name}">{label}</label>')
    for name, (_, legend) in views.items():
        full = f"The full colour is {_FULL_COLOUR[name]:g} nats. Point at a token for its numbers."
        lines.append(f'<p class="{name}">{legend} {full}</p>')
    for number, pieces in enumerate(own.texts):
        before = _on_the_same_pieces(pieces, other.texts[number]) if other else None
        heading = f"Text {number + 1}: log-probability {sum(p.log_probability for p in pieces):.2f}"
        heading += f", against {sum(before):.2f}" if before else ""
        spans = map(_span, pieces, before or itertools.repeat(None))
        lines.append(f'<h2>{heading}</h2><pre dir="auto">{"".join(spans)}</pre>')
    return "\n".join(lines)


def _on_the_same_pieces(pieces: list[Piece], others: list[Piece]) -> list[float]:
    """The other's log-probabilities. Another tokenizer's are spread over their characters."""
    shares = (p.log_probability / len(p.text) for p in others for _ in p.text)
    return [sum(itertools.islice(shares, len(piece.text))) for piece in pieces]


def _span(piece: Piece, before: float | None) -> str:
    def colour(view: str, rgb: str, nats: float) -> str:
        share = min(1.0, abs(nats) / _FULL_COLOUR[view]) if math.isfinite(nats) else 1.0
        return f"--{view}:rgb({rgb}/{0.75 * share:.2f});"

    style = colour("logp", "235 60 50", piece.log_probability)
    style += colour("entropy", "150 90 230", piece.entropy)
    numbers = f"log-probability {piece.log_probability:.3f}, entropy {piece.entropy:.3f}"
    if before is not None:
        change = piece.log_probability - before
        style += colour("change", "50 140 240" if change > 0 else "245 140 20", change)
        numbers += f", change {change:+.3f}"
    mark = ' class="break"' * piece.text.startswith(("\n", "\r\n"))
    return f'<span{mark} style="{style}" title="{numbers}">{html.escape(piece.text)}</span>'
