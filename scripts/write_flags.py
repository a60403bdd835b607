"""Write the end of docs/reference.md from the config classes. A test checks that it is current."""

import dataclasses
import json
import sys
import textwrap
import typing
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "reference.md"
MARK = "<!-- scripts/write_flags.py writes the rest of this page. -->\n"
TABLE_HEAD = "| Flag | Default | Meaning |\n|---|---|---|\n"


def render() -> str:
    from tasks import TASKS
    from trainer import TrainConfig

    library = _rows(TrainConfig)
    tasks = {name: _rows(task.config_class) for name, task in TASKS.items()}
    sections = [f"### Flags of every trainer\n\n{TABLE_HEAD}{''.join(library.values())}"]

    # A flag stands once, under the names of all the tasks that have it with that meaning.
    owners: dict[str, list[str]] = {}
    for task, rows in tasks.items():
        for flag in rows.keys() - library.keys():
            owners.setdefault(rows[flag], []).append(task)
    in_order = dict.fromkeys(row for rows in tasks.values() for row in rows.values())
    for group in sorted({tuple(each) for each in owners.values()}, key=lambda g: (-len(g), g)):
        title = "every task" if len(group) == len(tasks) else ", ".join(group)
        lines = [row for row in in_order if tuple(owners.get(row, ())) == group]
        sections.append(f"### Flags of {title}\n\n{TABLE_HEAD}{''.join(lines)}")

    changes = [
        _other_defaults(name, task.config_class, TrainConfig) for name, task in TASKS.items()
    ]
    sections.append("### The tasks' own defaults\n\n" + "".join(changes))
    return "\n".join([PAGE.read_text("utf-8").partition(MARK)[0] + MARK, *sections])


def _rows(config_class: type) -> dict[str, str]:
    from trainer.cli.help import choices_of, field_help

    texts, hints = field_help(config_class), typing.get_type_hints(config_class)
    rows = {}
    for name, default in _defaults(config_class).items():
        text = " ".join(f"{texts[name]} {choices_of(hints[name])}".split())
        shown = "" if default in (None, [], {}) else f"`{_as_typed(default)}`"
        rows[name] = f"| `--{name}` | {shown} | {text} |\n"
    return rows


def _other_defaults(task: str, config_class: type, library_class: type) -> str:
    own = _defaults(config_class)
    changed = [name for name, usual in _defaults(library_class).items() if own[name] != usual]
    flags = ", ".join(
        f"`--{name}={_as_typed(own[name])}`" for name in changed if own[name] is not None
    )
    return (
        textwrap.fill(f"- **{task}:** {flags}", 120, subsequent_indent="  ", break_on_hyphens=False)
        + "\n"
    )


def _defaults(config_class: type) -> dict[str, Any]:
    from trainer.config import field_default

    return {field.name: field_default(field) for field in dataclasses.fields(config_class)}


def _as_typed(value: object) -> str:
    return json.dumps(value).strip('"')


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    PAGE.write_text(render(), "utf-8")
