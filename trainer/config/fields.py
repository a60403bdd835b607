"""`setting`: a config's field that says for itself how a stored run treats it."""

import inspect
from dataclasses import MISSING, Field, dataclass, field, fields, replace
from functools import lru_cache
from typing import Any


@dataclass(frozen=True)
class Traits:
    """The keywords of `setting`. The defaults are those of a plain field."""

    is_stored: bool = True
    """If false, it belongs to one launch, and no checkpoint or config.yaml has it."""
    is_inherited: bool = True
    """A launch that does not give the setting takes the stored run's value."""
    is_per_machine: bool = False
    """It suits the place where a launch runs: no training inherits it, and it changes no result."""
    changes_result: bool = True
    """If false, a finished run may be given another value without complaint."""
    shapes_export: bool = False
    """A finished run that is given another value writes its final files again."""
    may_change_on_resume: bool = True
    """If false, a run refuses to go on with another value."""
    describes_file: bool = False
    """It fits the run's own data files, so another file to evaluate or predict does not get it."""
    backends: tuple[str, ...] = ()
    """The only backends that have the setting, which is then per machine. Empty: all have it."""
    builds_engine: bool = False
    """It is read before the ranks can verify a checkpoint, as every backend's own setting is."""
    alternative_to: str | None = None
    """Another setting. If either of the two is given, neither is inherited."""
    qualifies: str | None = None
    """Another setting. If that one is changed, this one is not inherited."""
    describes_weights: bool | None = None
    """The weights mean something else without it, so training from `init_from` inherits it."""
    is_published: bool | None = None
    """Whether model.safetensors carries it. Unset: if it is a task's, and changes the result."""
    in_older_runs: Any = None
    """For a new setting: the value that a run inherits if it was stored without the setting."""
    is_secret: bool | None = None
    """Its text is never stored, logged or inherited. Unset: if it is named like a secret."""


_TRAIT_NAMES = [each.name for each in fields(Traits)]


def setting(default: Any = MISSING, **keywords: Any) -> Any:
    """A field with any of the keywords in `Traits`. Other keywords go to `dataclasses.field`."""
    metadata = dict(keywords.pop("metadata", None) or {})
    for name in _TRAIT_NAMES:
        if name in keywords:
            metadata[name] = keywords.pop(name)
    if isinstance(metadata.get("backends"), str):
        metadata["backends"] = (metadata["backends"],)
    return field(default=default, metadata=metadata, **keywords)


@lru_cache(maxsize=8)
def traits_of(config_class: type) -> dict[str, Traits]:
    """By field. A subclass that declares a field again keeps each trait that it does not name."""
    stated: dict[str, dict[str, Any]] = {each.name: {} for each in fields(config_class)}
    for owner in reversed(config_class.__mro__):
        owners_fields = vars(owner).get("__dataclass_fields__", {})
        for name in inspect.get_annotations(owner):
            if name in stated and name in owners_fields:
                metadata = owners_fields[name].metadata
                stated[name] |= {key: metadata[key] for key in metadata if key in _TRAIT_NAMES}
    return {name: _with_implied(Traits(**keywords)) for name, keywords in stated.items()}


def has_default(config_field: Field) -> bool:
    return config_field.default is not MISSING or config_field.default_factory is not MISSING


def field_default(config_field: Field) -> Any:
    if config_field.default_factory is MISSING:
        return config_field.default
    return config_field.default_factory()


def _with_implied(traits: Traits) -> Traits:
    if traits.backends:
        traits = replace(traits, is_per_machine=True, builds_engine=True)
    if traits.is_per_machine or traits.shapes_export:
        traits = replace(traits, changes_result=False)
    return traits
