"""What a tree is: its limits, its plain data, its tags, and the key that matches one."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import msgspec

MAX_DEPTH = 128
MAX_JSON_DEPTH = 512
MAX_BYTES = 64 * 2**20

# Past these, many JSON readers round an integer to a float.
MIN_INT = -(2**63)
MAX_INT = 2**63 - 1

SURROGATE = re.compile("([\ud800-\udfff])")

_BANG = ord("!")
_TAG_KEY = re.compile(rb'!(?<=[{,]"!)')  # also finds some text in lists, which only costs time
_json = msgspec.json.Encoder().encode
_sorted_json = msgspec.json.Encoder(order="sorted").encode
_ORDER_NEEDS_WORK = re.compile(rb'\{"!(?:dict|set|frozenset|ordereddict|bson\.son)":')


def is_plain_text(text: str) -> bool:
    """Whether UTF-8 can hold this text, which it can't if there is a lone surrogate."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def is_plain_key(name: object) -> bool:
    """Whether a dict's key can be the key of a JSON object without being taken for a tag."""
    return type(name) is str and name[:1] != "!" and (name.isascii() or is_plain_text(name))


def plain_json(value: Any) -> bytes | None:
    """The JSON of a value that is plainly its own tree. `None` leaves it to the writer."""
    try:
        raw = _json(value) if _bytes_left((value,), MAX_DEPTH, MAX_BYTES) >= 0 else None
    except (RuntimeError, UnicodeEncodeError):  # out of stack, changed by a thread, or a surrogate
        return None
    return None if raw is None or (_BANG in raw and _TAG_KEY.search(raw)) else raw


def _bytes_left(items: Any, room: int, left: int) -> int:
    """Negative unless these are JSON's types, and surely small enough.

    Every call passes through here, so sizes are high guesses, and text is checked in bulk later.
    """
    left -= 64 + 24 * len(items)
    if left < 0 or room < 0:
        return -1
    for item in items:
        kind = type(item)
        if kind is str:
            left -= len(item)
        elif kind is int:
            if item.bit_length() > 63:
                return -1
        elif kind is dict:
            for name in item:
                if type(name) is not str:
                    return -1
                left -= len(name)
            left = _bytes_left(item.values(), room - 1, left)
        elif kind is float:
            if item - item:  # NaN, unless the number is finite
                return -1
        elif kind is list:
            left = _bytes_left(item, room - 1, left)
        elif item is not None and kind is not bool:
            return -1
    return left


def key(tree: Any) -> bytes:
    """Bytes that are equal for trees that differ only in an order that `==` ignores."""
    raw = _sorted_json(tree)
    return _sorted_json(_canonical(tree)) if _BANG in raw and _ORDER_NEEDS_WORK.search(raw) else raw


def _canonical(tree: Any) -> Any:
    # Loops, as a comprehension costs a second stack frame a level on Python 3.11.
    if type(tree) is list:
        items = []
        for item in tree:
            items.append(_canonical(item))
        return items
    if type(tree) is not dict:
        return tree
    result = {}
    for name, item in tree.items():
        if name in ("!ordereddict", "!bson.son") and type(item) is dict:
            item = item.get("!dict", [list(pair) for pair in item.items()])
        result[name] = item = _canonical(item)
        if name in ("!dict", "!set", "!frozenset") and type(item) is list:
            item.sort(key=_sorted_json)
    return result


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
