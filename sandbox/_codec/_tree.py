"""What a tree is: its limits, the data that is a tree already, and the key that matches one."""

import re
from typing import Any

import msgspec

MAX_DEPTH = 128
MAX_JSON_DEPTH = 512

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
        raw = _json(value) if _has_json_types((value,), MAX_DEPTH) else None
    except (RuntimeError, UnicodeEncodeError):  # out of stack, changed by a thread, or a surrogate
        return None
    return None if raw is None or (_BANG in raw and _TAG_KEY.search(raw)) else raw


def _has_json_types(items: Any, room: int) -> bool:
    """Every call passes through here, so text is left to be checked in bulk, once it is JSON."""
    for item in items:
        kind = type(item)
        if kind is str:
            continue
        if kind is int:
            if item.bit_length() > 63:
                return False
        elif kind is dict:
            for name in item:
                if type(name) is not str:
                    return False
            if not (room and _has_json_types(item.values(), room - 1)):
                return False
        elif kind is float:
            if item - item:  # NaN, unless the number is finite
                return False
        elif kind is list:
            if not (room and _has_json_types(item, room - 1)):
                return False
        elif item is not None and kind is not bool:
            return False
    return True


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
