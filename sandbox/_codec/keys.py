"""The bytes by which two trees match."""

import re
from itertools import repeat
from typing import Any

import msgspec

_BANG, _BRACE = b"!{"
_sorted_json = msgspec.json.Encoder(order="sorted").encode
_SORTS = re.compile(r"(?i)\$?(sort(s|ing|[_-]?(by|order|spec|keys|fields))?|order([_-]?by|ing))")
_INDEXES = re.compile(r"(?i)\$?(order|hint|index|keys?)")  # these sort only if they hold directions
_DIRECTIONS, _SIGNS = {"asc", "desc", "ascending", "descending"}, {"1", "-1"}
_MAY_SORT = re.compile(rb'(?i)sort|order|hint|index|key|"(?:a|de)sc')
_ORDER_NEEDS_WORK = re.compile(rb'\{"!(?:dict|set|frozenset|ordereddict|bson\.son)":')


def key(tree: Any) -> bytes:
    """Bytes that are equal for trees that differ only in an order that `==` ignores."""
    raw = _sorted_json(tree)
    return _sorted_json(_canonical(tree)) if _BANG in raw and _ORDER_NEEDS_WORK.search(raw) else raw


def call_key(tree: Any) -> bytes:
    """The key of a call's arguments. The order of a dict counts where it says how to sort."""
    raw = _sorted_json(tree)
    if _BRACE in raw[1:] and _MAY_SORT.search(raw):
        return key({name: _keep_order(item, name) for name, item in tree.items()})
    return key(tree) if _BANG in raw else raw


def flat_keys(calls: list[msgspec.Raw]) -> list[bytes] | None:
    """The key of each of these stored arguments, at once, unless one holds a dict or a tag."""
    if b"".join(calls).count(b"{") != len(calls):
        return None
    try:
        return [*map(_sorted_json, map(msgspec.json.decode, calls))]
    except (ValueError, RecursionError):
        return None


def _keep_order(tree: Any, name: str) -> Any:
    if type(tree) is list:
        return list(map(_keep_order, tree, repeat(name)))
    if type(tree) is not dict:
        return tree
    kept = {}
    for inner, item in tree.items():
        kept[inner] = _keep_order(item, name if inner[:1] == "!" else inner)
    directions = [str(item).lower() for item in tree.values() if type(item) in (str, int)]
    sorts = _SORTS.fullmatch(name) or (
        len(directions) == len(tree)
        and set(directions) <= (_SIGNS | _DIRECTIONS if _INDEXES.fullmatch(name) else _DIRECTIONS)
    )
    return {"!sorted": list(kept.items())} if sorts and len(kept) > 1 else kept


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
