"""`--help`: a program's own flags, then those that most runs need, then the others by name."""

import dataclasses
import inspect
import shutil
import textwrap
import typing
from typing import Any

from ..config import TrainConfig, field_default
from ..config.stored import as_stored
from .yaml_files import alternatives

USUAL = (
    *("output_dir", "mode", "max_epochs", "max_steps", "global_batch_size", "micro_batch_size"),
    *("learning_rate", "scheduler", "precision", "eval_every", "monitor", "loggers"),
)
_USAGE = (
    "Usage: [-c FILE.yaml ...] [--flag VALUE ...]\n"
    "Files hold `flag: value` lines, and flags beat files. --flag.key VALUE sets one key of a "
    "mapping."
)


def help_text(config_class: type[TrainConfig], hints: dict[str, Any], is_whole: bool) -> str:
    texts = field_help(config_class)
    defaults = {field.name: field_default(field) for field in dataclasses.fields(config_class)}
    defaults |= as_stored(config_class, defaults)  # One may be a secret from the environment.
    library = TrainConfig.__dataclass_fields__
    by_class = [
        [name for name in inspect.get_annotations(each) if name in hints and name not in library]
        for each in config_class.__mro__
    ]
    own: list[str] = next(filter(None, by_class), [])
    inherited = dict.fromkeys(name for names in by_class for name in names if name not in own)
    others = [name for name in library if name not in USUAL]

    def described(name: str) -> str:
        default = "" if defaults[name] in (None, [], {}) else f" (default: {defaults[name]})"
        text = _wrapped(f"{texts.get(name, '')} {choices_of(hints[name])}", indent=6)
        return f"  --{name}{default}\n{text}".rstrip()

    def section(title: str, names: typing.Iterable[str]) -> str:
        return "\n".join([title, *map(described, names)])

    sections = [_USAGE]
    if own:
        sections.append(section("This program's own flags:", own))
    sections.append(section("The flags that most runs need:", USUAL))
    if inherited:
        sections.append(section("The flags that this program inherits from its task:", inherited))
    if is_whole:
        sections.append(section("The other flags:", others))
    else:
        names = _wrapped(" ".join(f"--{name}" for name in others), indent=2)
        sections.append(f"`--help all` also explains these:\n{names}")
    return "\n\n".join(sections)


def field_help(config_class: type) -> dict[str, str]:
    """The string under each field, from the class and its bases."""
    from docstring_parser import parse_from_object

    texts = {}
    for cls in reversed(config_class.__mro__[:-1]):
        try:
            params = parse_from_object(cls).params
        except (OSError, TypeError):  # a class without source, such as a merged one
            continue
        texts.update({param.arg_name: param.description for param in params if param.description})
    return texts


def choices_of(hint: Any) -> str:
    options = [option for option in alternatives(hint) if option is not type(None)]
    if any(typing.get_origin(option) is not typing.Literal for option in options):
        return ""
    choices = (str(choice) for option in options for choice in typing.get_args(option))
    return f"One of: {', '.join(choices)}."


def _wrapped(text: str, indent: int) -> str:
    width = min(100, shutil.get_terminal_size((100, 0)).columns)
    lines = textwrap.wrap(" ".join(text.split()), width - indent, break_on_hyphens=False)
    return "\n".join(" " * indent + line for line in lines)
