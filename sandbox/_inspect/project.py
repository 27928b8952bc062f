"""Which code is the project's: all that is not installed, and the package of the tool at hand."""

import functools
import os
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from pathlib import Path
from types import FunctionType
from typing import Any

from sandbox._inspect.attributes import by_class

_NEVER = (Path(os.__file__).resolve().parent, Path(__file__).resolve().parents[1])
_INSTALLED = {"site-packages", "dist-packages"}

# Set while a tool is looked at, since an app may be installed as any library is.
own_package: ContextVar[Path | None] = ContextVar("own_package", default=None)


def in_project(path: str | None) -> bool:
    place = installed_as(path) if path and not path.startswith("<frozen") else _NEVER[0]
    return place is None or (place == own_package.get() and place not in _NEVER)


@functools.cache
def installed_as(path: str) -> Path | None:
    """The installed package or module that a file is part of."""
    file = Path(os.path.realpath(path))
    top = next((each for each in (file, *file.parents) if each.parent.name in _INSTALLED), None)
    return top or next(filter(file.is_relative_to, _NEVER), None)


@functools.cache
def root_of(path: str) -> Path:
    """The folder of the project that a source file is in."""
    file = Path(os.path.realpath(path))
    marks = (folder / mark for folder in file.parents for mark in (".git", "pyproject.toml"))
    marked = next((mark.parent for mark in marks if os.path.lexists(mark)), None)
    plain = (folder for folder in file.parents if not os.path.lexists(folder / "__init__.py"))
    return installed_as(path) or marked or next(plain, file.parent)


@by_class
def home_of(kind: type) -> tuple[str, Mapping[str, Any]]:
    """The file and the globals of a class. The file is empty where it has none."""
    for member in [*vars(kind).values()]:  # its module may be a notebook, or never registered
        if (
            type(member) is FunctionType
            and member.__globals__.get("__name__") == kind.__module__
            and member.__code__.co_qualname.startswith(kind.__qualname__)
        ):
            return member.__code__.co_filename, member.__globals__
    namespace = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    return namespace.get("__file__") or "", namespace


def is_projects(kind: type) -> bool:
    return in_project(home_of(kind)[0])


def is_projects_function(value: Any) -> bool:
    """The methods that a library writes for a class, as `dataclass` does, are that library's."""
    file = value.__code__.co_filename if type(value) is FunctionType else ""
    return in_project(file) and not (file.startswith("<") and value.__name__.endswith("__"))


def is_client(kind: type) -> bool:
    """Whether it holds something open, as a connection, a lock or an iterator does."""
    return any(hasattr(kind, name) for name in ("close", "__enter__", "__aenter__", "__next__"))
