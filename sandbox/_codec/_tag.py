"""How a tag is described. The writer and the reader do the walking for all of them."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any


class Unfit(Exception):
    """A tag can't take this value or payload. The message is the cause, as a clause."""


class ClassChanged(Unfit):
    """A class has the recorded name but not the recorded fields or members."""


@dataclass(frozen=True, slots=True)
class Tag:
    """A tag for a fixed set of classes.

    `types` names them as "top-level package:class", so that none has to be imported to encode.
    `split` gives the payload, which may hold any storable value, and `build` undoes it.
    `shape` is the payload's type, or a tuple of types for a payload of positional parts. Parts
    reach `build` as separate arguments, and those at the end that are `None` are not written.
    """

    name: str
    types: str
    shape: Any
    split: Callable[[Any], Any]
    build: Callable[..., Any]
    paths: tuple[str, ...] = ()  # how messages spell the way into each part; "." for attributes


@dataclass(frozen=True, slots=True)
class ClassTag:
    """A tag for every class that `fits`. The class's name comes before the parts.

    `build` takes the class first, and must run none of its code: the file chose it.
    """

    name: str
    fits: Callable[[type], bool]
    shape: tuple[Any, ...]
    split: Callable[[Any], tuple[Any, ...]]
    build: Callable[..., Any]
    paths: tuple[str, ...] = ()
    home: str | None = None  # the module of this tag's usual classes, imported to find them


def lazy(module: str, name: str) -> Callable[..., Any]:
    """A function of a fixed module, which is imported only if a cassette needs it."""
    return lambda *args: getattr(import_module(module), name)(*args)
