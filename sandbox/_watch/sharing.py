"""Whether one tool could see, in memory or through a library, what another has done."""

import dis
import functools
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from sandbox._inspect.attributes import attributes_of, closure_of
from sandbox._inspect.project import in_project, is_projects

_FIXED = (str, bytes, int, float, bool, type(None))
_MAX_OBJECTS = 10_000


class _Untold(Exception):
    pass


def may_share(ours: object, theirs: object, world: object) -> bool:
    """Whether both can get at one object or one installed package, leaving the world aside."""
    with suppress(_Untold):
        if ours is not None and theirs is not None:
            return not _within_reach(ours, world).isdisjoint(_within_reach(theirs, world))
    return True


def _within_reach(fn: object, world: object) -> set[int | str]:
    """Objects by id, and packages by name."""
    found: set[int | str] = set()
    pending, seen = [fn], {id(world): world}
    while pending:
        value = pending.pop()
        if isinstance(value, CellType):  # a closure's variable, which may be rebound
            with suppress(ValueError):
                pending.append(value.cell_contents)
                found.update([id(value)] if isinstance(value.cell_contents, _FIXED) else [])
            continue
        if isinstance(value, _FIXED) or id(value) in seen:
            continue
        seen[id(value)] = value
        if len(seen) > _MAX_OBJECTS:
            raise _Untold
        if package := _package_of(value):
            found.add(package)
        elif not (callable(value) or isinstance(value, ModuleType | tuple)) or _is_ours(value):
            found.add(id(value))
        pending += () if package else _inside(value)
    return found


def _package_of(value: Any) -> str | None:
    """The installed package that it is of, if it is neither the project's nor Python's own."""
    owner = value if isinstance(value, FunctionType | type) else type(value)
    name = value.__name__ if isinstance(value, ModuleType) else str(owner.__module__)
    package, path = name.partition(".")[0], getattr(sys.modules.get(name), "__file__", None)
    return (
        package
        if path and package not in sys.stdlib_module_names and not in_project(path)
        else None
    )


def _is_ours(value: Any) -> bool:
    """A class or a module of the project's may hold state in its attributes."""
    if isinstance(value, ModuleType):
        return in_project(vars(value).get("__file__"))
    return is_projects(value if isinstance(value, type) else type(value))


def _inside(value: Any) -> Iterator[Any]:
    if isinstance(value, FunctionType):
        if in_project(value.__code__.co_filename):
            names = set(_names(value.__code__))
            yield from (item for name, item in value.__globals__.items() if name in names)
            if any(each.opname == "STORE_GLOBAL" for each in dis.get_instructions(value)):
                raise _Untold
            yield from filter(None, map(sys.modules.get, names))  # it may import them itself
            yield from closure_of(value).values()
            yield from (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, dict | list | tuple):
        yield from value.values() if isinstance(value, dict) else value
    elif _is_ours(value):
        yield from (item for name, item in attributes_of(value).items() if name[:2] != "__")
        yield from [] if isinstance(value, type | ModuleType) else [type(value)]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
