"""The names that a task's own code mentions, in its methods and in the helpers that they name.

This reads compiled code, which a notebook's classes have too, although they have no source file.
"""

import inspect
import sys
import sysconfig
from collections.abc import Iterator
from functools import cached_property, partial
from types import CodeType, FunctionType, MethodType, ModuleType

from ..config import TrainConfig
from ..task import Task

_LIBRARY = __name__.partition(".")[0]
_LOOKUPS_BY_TEXT = {"getattr", "attrgetter", "vars", "__dict__", "asdict"}
_MADE_BY_DATACLASS = {"__init__", "__repr__", "__eq__"}


def names_in_users_code(task: Task, config_class: type[TrainConfig]) -> set[str]:
    return _names_from(task, [type(task), config_class, *vars(task).values()])


def names_in_method(task: Task, method: str) -> set[str]:
    """In the method, and in the functions and classes of its module that it names."""
    return _names_from(task, [getattr(task, method)])


def _names_from(task: Task, starts: list[object]) -> set[str]:
    codes = list(_reachable_code(task, starts))
    names = {name for code in codes for name in code.co_names}
    if names & _LOOKUPS_BY_TEXT:
        for code in codes:
            names.update(_texts_in(code))
    return names


def _texts_in(code: CodeType) -> Iterator[str]:
    """Its strings, and the parameters that `**vars(config)` could fill."""
    for constant in code.co_consts:
        items = constant if isinstance(constant, tuple | frozenset) else [constant]
        yield from (item for item in items if isinstance(item, str))
    if code.co_flags & inspect.CO_VARKEYWORDS:
        yield from code.co_varnames


def _reachable_code(task: Task, starts: list[object]) -> Iterator[CodeType]:
    task_classes = [each for each in type(task).__mro__ if issubclass(each, Task)]
    own_packages = {each.__module__.partition(".")[0] for each in task_classes}
    pending = list(starts)
    seen: dict[int, object] = {}  # the objects are held, so that no id is used twice
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, FunctionType):
            pending += _held_by(item)
            if _is_users(item.__module__, own_packages):
                for code in _with_nested(item.__code__):
                    yield code
                    pending += _named_by(code, item.__globals__)
        elif isinstance(item, type):
            pending += item.__bases__
            if _is_users(item.__module__, own_packages):
                pending += _members(item)
        else:
            pending += _wrapped_in(item)


def _is_users(module_name: str | None, own_packages: set[str]) -> bool:
    package, _, rest = (module_name or "").partition(".")
    if package == _LIBRARY:
        return rest.startswith("tasks")  # an installed library holds the shipped tasks too
    if package in own_packages:
        return True
    if package in sys.stdlib_module_names:
        return False
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return not path.startswith(sysconfig.get_path("purelib")) and "-packages" not in path


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _members(cls: type) -> list[object]:
    # A config's generated methods name every flag, and use none.
    left_out = _MADE_BY_DATACLASS if issubclass(cls, TrainConfig) else set()
    return [value for name, value in vars(cls).items() if name not in left_out]


def _named_by(code: CodeType, namespace: dict[str, object]) -> Iterator[object]:
    """Its globals, and the attributes that it may take from the modules which it imports."""
    for name in code.co_names:
        found = namespace.get(name, sys.modules.get(name))
        if isinstance(found, ModuleType):
            yield from _attributes(found, code.co_names)
        else:
            yield found


def _attributes(module: ModuleType, names: tuple[str, ...]) -> Iterator[object]:
    for name in names:
        found = vars(module).get(name)
        if not isinstance(found, ModuleType):
            yield found
        elif found.__name__.startswith(f"{module.__name__}."):
            yield from _attributes(found, names)


def _held_by(function: FunctionType) -> Iterator[object]:
    """Its closure, which for a decorator's wrapper holds the function that it wraps."""
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # the variable has no value yet
            continue


def _wrapped_in(item: object) -> list[object]:
    if isinstance(item, property):
        return [item.fget]
    if isinstance(item, cached_property | partial):
        return [item.func]
    if isinstance(item, staticmethod | classmethod | MethodType):
        return [item.__func__]
    if isinstance(item, dict):  # such as a table of builders by name
        return [value for value in item.values() if callable(value)]
    # functools.cache keeps its function as `__wrapped__`.
    return [type(item), inspect.getattr_static(item, "__wrapped__", None)]
