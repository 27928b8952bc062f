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


def is_plain(items: Any, room: int = MAX_DEPTH) -> bool:
    """Whether each of `items` is its own tree, within `room` levels.

    Every call passes through here, so scalars are checked inline and the commonest come first.
    """
    for item in items:
        kind = type(item)
        if kind is str:
            if not (item.isascii() or is_plain_text(item)):
                return False
        elif kind is int:
            if item.bit_length() > 63:
                return False
        elif kind is dict:
            for name in item:
                # '"' follows "!", so one comparison clears nearly every key.
                usual = type(name) is str and name >= '"' and name.isascii()
                if not (usual or is_plain_key(name)):
                    return False
            if not (room and is_plain(item.values(), room - 1)):
                return False
        elif kind is list:
            if not (room and is_plain(item, room - 1)):
                return False
        elif kind is float:
            if item - item:  # NaN, unless the number is finite
                return False
        elif item is not None and kind is not bool:
            return False
    return True


def key(tree: Any) -> bytes:
    """Bytes that are equal for trees that differ only in an order that `==` ignores."""
    raw = _sorted_json(tree)
    return _sorted_json(_canonical(tree)) if _ORDER_NEEDS_WORK.search(raw) else raw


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
