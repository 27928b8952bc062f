"""MongoDB's equality, order and paths. They are not Python's, in which `True == 1`."""

import decimal
import enum
import math
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from functools import partial
from typing import Any
from uuid import UUID

from bson import Decimal128, Int64, ObjectId, Regex
from bson.decimal128 import create_decimal128_context

from sandbox.worlds._mongo.query import Document, Refused, Rejected

Rank = tuple[Any, ...]

MISSING: Any = enum.Enum("Missing", "MISSING").MISSING  # type: ignore[attr-defined]
NUMBER = (int, Int64, float, Decimal128)
NAN: Rank = (2, 0)

# MongoDB's name for each type, and a key that hashes, equals and sorts as its values do there.
TYPES: dict[type, tuple[str, Callable[[Any], Rank]]] = {
    type(MISSING): ("missing", lambda _: (0,)),
    type(None): ("null", lambda _: (1,)),
    int: ("int", lambda n: (2, 1, n)),
    Int64: ("long", lambda n: (2, 1, n)),
    float: ("double", lambda n: NAN if math.isnan(n) else (2, 1, n)),
    Decimal128: ("decimal", lambda n: NAN if n.to_decimal().is_nan() else (2, 1, n.to_decimal())),
    str: ("string", lambda text: (3, text)),
    dict: ("object", lambda doc: (4, *((r[0], k, r) for k, v in doc.items() for r in [rank(v)]))),
    list: ("array", lambda items: (5, *map(rank, items))),
    bytes: ("binData", lambda data: (6, len(data), 0, data)),
    UUID: ("binData", lambda uuid: (6, 16, 4, uuid.bytes)),
    ObjectId: ("objectId", lambda oid: (7, oid.binary)),
    bool: ("bool", lambda flag: (8, flag)),
}


def _other(value: Any) -> tuple[str, Callable[[Any], Rank]]:
    if isinstance(value, datetime):  # not in the table, as freezegun swaps the class
        return "date", lambda date: (9, date)
    raise Refused(f"a query over a value of type {type(value).__name__}")


def kind(value: Any) -> str:
    return (TYPES.get(type(value)) or _other(value))[0]


def rank(value: Any) -> Rank:
    """It starts with the place of the value's type in MongoDB's order."""
    return (TYPES.get(type(value)) or _other(value))[1](value)


def unique(values: Iterable[Any]) -> list[Any]:
    """The first of each set of equal values."""
    first: dict[Rank, Any] = {}
    for value in values:
        first.setdefault(rank(value), value)
    return list(first.values())


def nullish(value: Any) -> bool:
    return value is None or value is MISSING


def or_null(value: Any) -> Any:
    return None if value is MISSING else value


def truthy(value: Any) -> bool:
    return rank(value) != rank(0) if type(value) in NUMBER else value not in (None, MISSING, False)


def whole(value: Any, what: str) -> int:
    """`value` as an int, which JSON may have spelled `5.0`."""
    if type(value) in (int, Int64, float) and abs(value) < 2**31 and value == int(value):
        return int(value)
    raise Refused(f"{value!r} as {what}")


def arithmetic(compute: Callable[..., Any], *numbers: Any) -> Any:
    """Compute on BSON numbers. The result has the widest of their types."""
    kinds = set(map(type, numbers))
    if Decimal128 in kinds:
        if float in kinds:
            raise Refused("arithmetic that mixes a decimal with a double")
        with decimal.localcontext(create_decimal128_context()):
            return Decimal128(compute(*(decimal.Decimal(str(n)) for n in numbers)))
    result = compute(*numbers)
    if float in kinds or isinstance(result, float):
        return float(result)
    if abs(result) >= 2**63:
        raise Refused("arithmetic that overflows a 64-bit integer")
    return Int64(result) if Int64 in kinds or not -(2**31) <= result < 2**31 else int(result)


def remainder(dividend: int, divisor: int) -> int:
    """It has the dividend's sign, where Python's has the divisor's."""
    return abs(dividend) % abs(divisor) * (-1 if dividend < 0 else 1)


def compile_regex(pattern: Any, options: Any = "") -> re.Pattern[str]:
    """A Python pattern that means what MongoDB's PCRE would take it to."""
    flags = 0
    if isinstance(pattern, Regex):
        if options and pattern.flags:
            raise Refused("regex options that are given twice")
        pattern, flags = pattern.pattern, pattern.flags & ~re.UNICODE
    if {type(pattern), type(options)} != {str} or set(options) - set("imsx") or flags & re.LOCALE:
        raise Refused(f"the regex {pattern!r} with options {options!r}")
    if re.search(r"\0|\[:\^?\w+:\]|\{,|\\[ZuUvN]|\(\?[a-zA-Z]*[auL]", pattern):
        raise Refused(f"the regex {pattern!r}, which Python and MongoDB read differently")
    flags |= sum({re.RegexFlag[option.upper()] for option in options})
    # In PCRE, \w, \d, \s and \b know only ASCII, while case is folded for every letter.
    if re.search(r"\\[wWdDsSbB]", pattern):
        if re.search(r"[^\0-\x7f]|\\[x23]", pattern) and (flags & re.IGNORECASE or "(?" in pattern):
            raise Refused(f"the regex {pattern!r}, which mixes classes with non-ASCII letters")
        flags |= re.ASCII
    try:
        compiled = re.compile(pattern, flags)
    except re.error as error:
        raise Refused(f"the regex {pattern!r} ({error})") from None
    # PCRE starts no line after a final newline.
    if compiled.flags & re.MULTILINE and "^" in pattern and compiled.match("\n", 1):
        raise Refused(f"the multiline regex {pattern!r}, which matches an empty line")
    return compiled


def split(path: Any) -> list[str]:
    """The parts of a dotted field path."""
    if not isinstance(path, str) or any(part[:1] in ("", "$") for part in path.split(".")):
        raise Refused(f"the field path {path!r}")
    return path.split(".")


def child(parent: Any, part: str) -> Any:
    """A field of a document, or the item of an array at the position that `part` names."""
    if not (isinstance(parent, list) and part.isdecimal()):
        return parent.get(part, MISSING) if isinstance(parent, dict) else MISSING
    if part != str(int(part)):
        raise Refused(f"the array position {part!r}")
    return parent[int(part)] if int(part) < len(parent) else MISSING


def reach(value: Any, parts: list[str], *, gaps: bool = False) -> Iterator[Any]:
    """What a query's path leads to, through arrays, with MISSING at a dead end.

    An array that has no document to go into leads nowhere, or with `gaps` to MISSING.
    """
    if not parts:
        yield value
    elif isinstance(value, dict):
        yield from reach(value.get(parts[0], MISSING), parts[1:], gaps=gaps)
    elif kind(value) != "array":
        yield MISSING
    elif parts[0].isdecimal():
        if any(isinstance(v, list) or (isinstance(v, dict) and parts[0] in v) for v in value):
            raise Refused("a position in an array that holds arrays or numbered fields")
        if (item := child(value, parts[0])) is not MISSING or gaps:
            yield from reach(item, parts[1:], gaps=gaps)
    else:
        for item in value or [None]:
            if kind(item) == "object" or gaps:
                yield from reach(item if isinstance(item, dict) else None, parts, gaps=gaps)


def spread(values: Iterable[Any]) -> list[Any]:
    """`values`, with each array's items in its place."""
    return [item for value in values for item in (value if isinstance(value, list) else [value])]


def index_keys(doc: Document, paths: list[list[str]], sparse: Any = None) -> list[list[Rank]]:
    """For each path, the keys that an index or a sort gives `doc`. Gaps in `sparse` give none."""
    arrays = [parts for parts in paths if meets_array(doc, parts)]
    if len(arrays) > 1 or any(part.isdecimal() for parts in arrays for part in parts[:-1]):
        raise Refused("a sort or an index on two arrays at once, or through a position in one")

    def keys(parts: list[str]) -> list[Rank]:
        found = [v for v in reach(doc, parts, gaps=True) if v is not MISSING or parts != sparse]
        # An empty array comes before null.
        return [rank(v) for v in spread([MISSING] if v == [] else or_null(v) for v in found)]

    return list(map(keys, paths))


def meets_array(value: Any, parts: list[str]) -> bool:
    while parts and isinstance(value, dict):
        value, parts = value.get(parts[0]), parts[1:]
    return isinstance(value, list)


def _meets_mixed_array(value: Any, parts: list[str]) -> bool:
    docs = [item for item in spread([value]) if isinstance(item, dict)]
    if isinstance(value, list) and 0 < len(docs) < len(value):
        return True
    return len(parts) > 1 and any(_meets_mixed_array(doc.get(parts[0]), parts[1:]) for doc in docs)


def sorter(spec: Document) -> Callable[[Iterable[Document]], list[Document]]:
    """Sort by `spec`. An array counts as its least item going up, and its greatest going down."""
    if not spec:
        raise Rejected(15976, "$sort stage must have at least one sort key")
    if any(type(way) not in NUMBER or way not in (1, -1) for way in spec.values()):
        raise Refused(f"sorting by {spec!r}")
    return partial(_sort, [split(path) for path in spec], [way < 0 for way in spec.values()])


def _sort(paths: list[list[str]], downward: list[bool], docs: Iterable[Document]) -> list[Document]:
    keyed = [(index_keys(doc, paths), doc) for doc in docs]
    # These keys depend on whether MongoDB has moved a projection ahead of the sort.
    if any(_meets_mixed_array(doc, parts) for _, doc in keyed for parts in paths):
        raise Refused("a sort through an array that mixes documents with other values")
    if any(p[-1].isdecimal() and meets_array(doc, p) for p in paths for _, doc in keyed):
        raise Refused("a sort by a position in an array")
    for column, down in reversed(list(enumerate(downward))):
        keyed.sort(key=lambda pair: (max if down else min)(pair[0][column]), reverse=down)
    return [doc for _, doc in keyed]
