"""Which of a config's values the user chose, and which came from a default or from the library.

Nothing watches a config. It has a record, made when its constructor returns and brought up to date
when the library puts a value in. A value that differs from the record was assigned by the user.
"""

import copy
import inspect
from abc import ABCMeta
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch

from .fields import field_default


@dataclass(frozen=True)
class Origins:
    """Copies of a config share one record, so it is replaced and never changed."""

    given: frozenset[str]
    """The settings that the user is known to have chosen."""
    copied: frozenset[str] = frozenset()
    """Those at their defaults in a call that named every setting, as `dataclasses.replace` does."""
    last_seen: Mapping[str, str] = field(default_factory=dict)
    """The `repr` of each value, which also shows a change inside a list or a dict."""
    overridden: Mapping[str, Any] = field(default_factory=dict)
    """The earlier value of each setting that the library has set for one launch."""
    merged_for: tuple[str, torch.device] | None = None
    """The backend and the device of that launch."""


class _RecordsConstruction(ABCMeta):
    """Only a metaclass runs after `__post_init__`, whose values must not count as chosen."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        config: Any = object.__new__(cls)  # type: ignore[arg-type]
        named = frozenset(cls.__signature__.bind_partial(*args).arguments) | frozenset(kwargs)
        config._origins = Origins(given=named)  # `__post_init__` may ask for `chosen_names`
        config.__init__(*args, **kwargs)

        parameters = {each.name for each in fields(config) if each.init}
        if not named <= parameters:
            # Nobody knows which fields an InitVar has set, so all that left their defaults count.
            named = (named & parameters) | _assigned_names(config)
        copied: frozenset[str] = frozenset()
        if named == parameters:
            copied = named - _assigned_names(config)
        config._origins = Origins(named - copied, copied, _as_seen_now(config))
        return config

    @property
    def __signature__(cls) -> inspect.Signature:
        """The constructor's, for `help` and for parsers, which would otherwise see `__call__`'s."""
        return inspect.signature(partial(cls.__init__, None))  # type: ignore[misc]


class KnowsOrigins(metaclass=_RecordsConstruction):
    # A slot keeps the record out of `vars(config)`, which people pass on to other constructors.
    __slots__ = ("_origins", "__dict__", "__weakref__")

    if TYPE_CHECKING:
        __dataclass_fields__: ClassVar[dict[str, Any]]
        _origins: Origins
        mode: str


Config = TypeVar("Config", bound=KnowsOrigins)


def chosen_names(config: KnowsOrigins) -> set[str]:
    """The settings that the user gave as arguments, even at their defaults, or assigned later."""
    chosen = {*config._origins.given, *_assigned_names(config)}
    if config.mode == "train":
        # A trial of a sweep must get the values that it names. But a default that was only
        # copied must not delete checkpoints that the run was told to keep.
        chosen |= config._origins.copied - {"keep_last"}
    return chosen


def with_setting(config: Config, name: str, value: Any) -> Config:
    """A copy in which the user has chosen this value."""
    changed = copy.copy(config)
    _keep(changed, {name: value})
    changed._origins = replace(changed._origins, given=changed._origins.given | {name})
    return changed


def fill_in(config: KnowsOrigins, **values: Any) -> None:
    """Put into a merged config, in place, what is known only once the ranks have met.

    `micro_batch_size` and `sync_batch_norm` hold for this launch. `output_dir` and `overwrite`
    hold for the trainer's later calls too, which go on in the same folder and must not replace its
    run again.
    """
    for name, value in values.items():
        if name in ("micro_batch_size", "sync_batch_norm"):
            override(config, {name: value})
        elif name in ("output_dir", "overwrite"):
            _keep(config, {name: value})
        else:
            raise ValueError(f"{name} needs no ranks, so it belongs in merge_settings.")


# The rest is for the merge, in run/settings.py, and for the command line.


def override(config: KnowsOrigins, values: Mapping[str, Any]) -> None:
    """Set values for one launch, in place. `without_overrides` takes them back."""
    _note_assignments(config)
    earlier = {name: getattr(config, name) for name in values}
    overridden = earlier | dict(config._origins.overridden)
    _keep(config, values)
    config._origins = replace(config._origins, overridden=overridden)


def without_overrides(config: Config) -> Config:
    """A copy as the user left it, with all that the user has assigned since."""
    restored = copy.copy(config)
    _note_assignments(restored)
    _keep(restored, restored._origins.overridden)
    return restored


def before_override(config: KnowsOrigins, name: str) -> Any:
    return config._origins.overridden.get(name, getattr(config, name))


def withdraw(config: KnowsOrigins, values: Mapping[str, Any]) -> None:
    """Set values for good, in place, and forget that the user had chosen others."""
    _keep(config, values)
    forget_choice(config, values)


def forget_choice(config: KnowsOrigins, names: Iterable[str]) -> None:
    config._origins = replace(config._origins, given=config._origins.given.difference(names))


def note_launch(config: KnowsOrigins, backend: str, device: torch.device) -> None:
    config._origins = replace(config._origins, merged_for=(backend, device))


def launch_of(config: KnowsOrigins) -> tuple[str, torch.device]:
    assert config._origins.merged_for, "this config has not been through merge_settings"
    return config._origins.merged_for


def become(config: Config, other: Config) -> None:
    """Take over another config's values and record, in place."""
    for each in fields(config):
        setattr(config, each.name, getattr(other, each.name))
    config._origins = other._origins


def _keep(config: KnowsOrigins, values: Mapping[str, Any]) -> None:
    """Set values that no merge takes back, without their counting as the user's."""
    _note_assignments(config)
    for name, value in values.items():
        setattr(config, name, value)
    origins = config._origins
    overridden = {name: old for name, old in origins.overridden.items() if name not in values}
    config._origins = replace(origins, last_seen=_as_seen_now(config), overridden=overridden)


def _note_assignments(config: KnowsOrigins) -> None:
    origins, assigned = config._origins, _assigned_names(config)
    config._origins = replace(
        origins,
        given=origins.given | assigned,
        last_seen=_as_seen_now(config),
        overridden={name: old for name, old in origins.overridden.items() if name not in assigned},
    )


def _assigned_names(config: KnowsOrigins) -> frozenset[str]:
    """The values that differ from the record, or from the defaults while there is none yet."""
    last_seen = config._origins.last_seen
    if last_seen:
        now = _as_seen_now(config)
        return frozenset(name for name in now if now[name] != last_seen[name])
    names = set()
    for each in fields(config):
        if repr(getattr(config, each.name, None)) != repr(field_default(each)):
            names.add(each.name)
    return frozenset(names)


def _as_seen_now(config: KnowsOrigins) -> dict[str, str]:
    # A field with `init=False` may have no value yet.
    return {each.name: repr(getattr(config, each.name, None)) for each in fields(config)}
