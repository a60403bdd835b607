"""The text of benchmarks/supported.md."""

import re
from collections import Counter

from tests.programs.choices import LATE, LONG, OPTIONS, parse
from tests.programs.compare import BACKENDS, TOLERANCE, Verdict
from tests.programs.generated import Generated

from ..report import Table, format_table
from .launches import Case

_KINDS = ("right", "refused", "wrong", "crashed")
_METHOD = """# What each backend supports

`sh scripts/benchmark.sh programs` writes this page. Do not edit it.{commit}

A program either trains as it would in a plain PyTorch loop, or is refused with a remedy. To test
that, a seeded generator combines the choices in the table below into {count:,} programs. Each takes
4 steps over an epoch's end, with two evaluations: once in a plain loop that uses nothing of the
library, and once on every backend. `cpu` is one process, and the others are 2 ranks on the CPU.
A program has only the callbacks that it needs, and {plain} have none.
{long} take {steps} steps, and {late} of those have `when={when}`, which delays their writes,
freezes and hooks until that step, except `table=max_norm`, `extra=teacher` and `freeze=alternate`.

| Verdict | Meaning |
|---|---|
| right | Weights and buffers within {tolerance:g}, evaluation loss within a share of {loss:g} |
| refused | Every rank raised a `TrainerError` |
| wrong | It finished with another result |
| crashed | Any other exception, a hang, or ranks that disagree |

These programs vary the model. [Another thousand](README.md#wide-programs) vary the loss,
the data and the optimizer. Combinations that PyTorch itself cannot run are left out.
This command runs one program, and shrinks it if it fails:

```sh
python -m benchmarks.programs fsdp block=gru tie=head optimizer=lars stop=2
```
"""


def count_verdicts(programs: list[str], verdicts: dict[Case, Verdict]) -> Table:
    counts = Counter((b, verdicts[b, program].kind) for program in programs for b in BACKENDS)
    rows = [[backend, *(counts[backend, kind] for kind in _KINDS)] for backend in BACKENDS]
    return {"title": "Generated programs", "rows": [["Backend", *_KINDS], *rows]}


def render_page(programs: list[str], verdicts: dict[Case, Verdict], version: str | None) -> str:
    refusals: dict[str, Counter[str]] = {}

    def number_of(message: str) -> int:
        refusals.setdefault(_general(message), Counter())
        return list(refusals).index(_general(message)) + 1

    def cell(verdict: Verdict) -> str:
        return (
            f"refused ({number_of(verdict.detail)})" if verdict.kind == "refused" else verdict.kind
        )

    features = [["Choice", "Options", *BACKENDS]]
    for name, options in OPTIONS.items():
        alike: dict[tuple[str, ...], list[str]] = {}
        for option in options:
            cells = tuple(cell(verdicts[backend, f"{name}={option}"]) for backend in BACKENDS)
            alike.setdefault(cells, []).append(f"`{option}`")
        features += [[f"`{name}`", ", ".join(same), *cells] for cells, same in alike.items()]
    for backend, program in ((b, p) for p in programs for b in BACKENDS):
        if (verdict := verdicts[backend, program]).kind == "refused":
            refusals.setdefault(_general(verdict.detail), Counter())[backend] += 1
    remedies = [
        [number, message, ", ".join(f"{b}: {counts[b]}" for b in BACKENDS if counts[b])]
        for number, (message, counts) in enumerate(refusals.items(), 1)
    ]
    tables = [
        {**count_verdicts(programs, verdicts), "title": "## Counts"},
        {
            "title": "## Features\n\nEach option alone, in a small residual network under SGD. "
            "The numbers are those of the refusals below.\n"
            "[tests/programs/](../tests/programs/) defines the options.",
            "rows": features,
        },
        {
            "title": "## Refusals\n\nThose not in the table above take several options together.",
            "rows": [["", "Message and remedy", "Programs"], *remedies],
        },
    ]
    generated = [Generated(parse(program)) for program in programs]
    with_callbacks = [p for p in generated if p.needs_before_update() or p.needs_after_step()]
    method = _METHOD.format(
        commit=f" All verdicts are of commit {version}." if version else "",
        count=len(programs),
        plain=len(generated) - len(with_callbacks),
        long=sum(each.steps == int(LONG) for each in generated),
        late=sum(each.is_late for each in generated),
        steps=LONG,
        when=LATE,
        tolerance=TOLERANCE,
        loss=10 * TOLERANCE,
    )
    return "\n".join([method, *map(format_table, tables)])


def _general(message: str) -> str:
    """Without the parameter and the engine that it names."""
    message = re.sub(r"\b(blocks|table|first|side|last|extra)(\.\w+)+|A weight", "*name*", message)
    return re.sub(r"and (FSDP|DDP|ZeRO-\d) takes", "and the engine takes", message)
