"""Values and outcomes as JSON bytes, and the key that matches them. Plain data stays in here."""

import builtins
import re
import typing
from collections.abc import (
    Callable,
    Iterable,
)
from dataclasses import dataclass
from itertools import repeat
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from sandbox._calls import Outcome
from sandbox._codec.classes import Classes, is_class, name_of
from sandbox._codec.tree import MAX_BYTES, MAX_DEPTH, REPAIR, TOO_DEEP, Reader, Writer
from sandbox._errors import CassetteError, SandboxError

ABSENT = Raw()

_JSON_TYPES = (str, int, float, bool, type(None), list, dict)
_BANG, _BACKSLASH = b"!\\"
_TAG_KEY = re.compile(rb'!(?<=[{,]"!)')  # also finds some text in lists, which only costs time
_json = msgspec.json.Encoder().encode
_sorted_json = msgspec.json.Encoder(order="sorted").encode
_SORTS = re.compile(
    r"(?i)\$?(?:sort(?:s|ing|[_-]?(?:by|order|spec|keys|fields))?|order[_-]?by|ordering)"
)
_INDEXES = re.compile(
    r"(?i)\$?(?:order|hint|index|keys?)"
)  # these sort only if they hold directions
_DIRECTIONS, _SIGNS = {"asc", "desc", "ascending", "descending"}, {"1", "-1"}
_MAY_SORT = re.compile(rb'(?i)sort|order|hint|index|key|"(?:a|de)sc')
_ORDER_NEEDS_WORK = re.compile(rb'\{"!(?:dict|set|frozenset|ordereddict|bson\.son)":')


@dataclass(frozen=True, slots=True)
class Codec:
    """How to store a class of your choice, for `Sandbox(types=[...])`.

    `encode(value)` gives any storable value, and `decode(stored)` rebuilds the original from it.
    It applies to exactly `type`, not to its subclasses, and wins over the built-in handling.
    """

    type: builtins.type[Any]
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]

    def __post_init__(self) -> None:
        if not is_class(self.type):
            raise TypeError(f"Codec(type, encode, decode) takes a class first, not {self.type!r}.")
        if self.type in _JSON_TYPES:
            raise ValueError(
                f"A Codec can't replace {self.type.__name__}, which other values are stored as. "
                "Write one for the class that holds it."
            )
        if not (callable(self.encode) and callable(self.decode)):
            raise TypeError(f"The Codec for {self.type.__name__} needs two functions after it.")


class Coder:
    """Encodes and decodes the values of one sandbox. Safe to share between threads."""

    def __init__(self, types: Iterable[Codec | type] = ()) -> None:
        codecs, classes = _sort_out(types)
        self._classes = Classes(classes)
        self._encoders = {codec.type: codec.encode for codec in codecs.values()}
        self._reader = Reader(self._classes, {name: c.decode for name, c in codecs.items()})

    def learn(self, annotation: Any) -> None:
        """Make the classes that an annotation mentions findable. Never raises."""
        self._classes.learn(annotation)

    def report_to(self, report: Callable[[SandboxError], object]) -> None:
        """Say who hears when a replay uses a part that was lost, as an agent may swallow that."""
        self._reader.report = report

    def encode(self, value: Any) -> Any:
        """A tree of JSON's types, or `UnstorableValue`. Plain data is returned, not copied."""
        return value if plain_json(value) else self._tree(value)

    def decode(self, tree: Any) -> Any:
        """A value that shares nothing mutable with the tree, or `CassetteError`."""
        return self._reader.value(tree)

    def dumps(self, value: Any) -> bytes:
        """The value's tree as JSON."""
        return plain_json(value) or msgspec.json.encode(self._tree(value))

    def loads(self, raw: bytes) -> Any:
        """A fresh value from what `dumps` gave, or `CassetteError`."""
        try:
            tree = msgspec.json.decode(raw)
        except RecursionError:
            raise CassetteError(TOO_DEEP) from None
        except (msgspec.DecodeError, ValueError) as error:
            raise CassetteError(f"A stored value is not valid JSON: {error}. {REPAIR}") from None
        # A search for one byte is several times faster than for two, and usually settles it.
        tagged = (_BANG in raw and b'"!' in raw) or (_BACKSLASH in raw and b"\\u0021" in raw)
        return self._reader.value(tree) if tagged else tree

    def _tree(self, value: Any) -> Any:
        return Writer(self._classes, self._encoders, key).tree(value)


def _sort_out(types: Iterable[Codec | type]) -> tuple[dict[str, Codec], list[Any]]:
    if is_class(types) or isinstance(types, str) or not isinstance(types, Iterable):
        raise TypeError(f"types takes a list of classes and Codecs. Write types=[{types!r}].")
    codecs: dict[str, Codec] = {}
    classes = []
    for entry in types:
        if isinstance(entry, Codec):
            name = name_of(entry.type)
            if codecs.setdefault(name, entry) != entry:
                raise ValueError(f"types holds two Codecs for {name}. Keep one.")
        elif is_class(entry) or typing.get_origin(entry):
            classes.append(entry)
        else:
            raise TypeError(
                f"types holds {entry!r}. Each entry is a class or a Codec(type, encode, decode)."
            )
    return codecs, classes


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
            left = _bytes_left(item.values(), room - 1, left - 64 * len(item)) if room else -1
            if left < 0:
                return -1
        elif kind is float:
            if item - item:  # NaN, unless the number is finite
                return -1
        elif kind is list:
            left = _bytes_left(item, room - 1, left - 64 * len(item)) if room else -1
            if left < 0:
                return -1
        elif item is not None and kind is not bool:
            return -1
    return left


def key(tree: Any) -> bytes:
    """Bytes that are equal for trees that differ only in an order that `==` ignores."""
    raw = _sorted_json(tree)
    return _sorted_json(_canonical(tree)) if _BANG in raw and _ORDER_NEEDS_WORK.search(raw) else raw


def call_key(tree: Any) -> bytes:
    """The key of a call's arguments. The order of a dict counts where it says how to sort."""
    raw = key(tree)
    if raw.find(b"{", 1) < 0 or not _MAY_SORT.search(raw):
        return raw
    return key({name: _keep_order(item, name) for name, item in tree.items()})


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


class Stored(msgspec.Struct, kw_only=True, gc=False):
    """Holds `result` or `error`; for a stream, `items` and then perhaps `error` or `returned`."""

    result: Raw = ABSENT
    items: Raw = ABSENT
    error: Raw = ABSENT
    returned: Raw = ABSENT

    def parts(self) -> dict[str, Raw]:
        """The fields that are present."""
        if self.result:  # which then stands alone
            return {"result": self.result}
        return {name: raw for name in Stored.__struct_fields__ if (raw := getattr(self, name))}

    def same_outcome(self, other: "Stored") -> bool:
        """Compare values, since a hand edit may have changed the spacing."""
        ours, theirs = self.parts(), other.parts()
        return ours == theirs or key(parse_parts(ours)) == key(parse_parts(theirs))


S = TypeVar("S", bound=Stored)


def parse(raw: Raw | bytes) -> object:
    """The JSON tree in `raw`, with its tags left as they are."""
    try:
        return msgspec.json.decode(raw)
    except (ValueError, RecursionError) as error:
        raise CassetteError(f"a stored value is not valid JSON: {error}") from None


def parse_parts(parts: dict[str, Raw]) -> dict[str, object]:
    return {name: parse(raw) for name, raw in parts.items()}


def store(outcome: Outcome, coder: Coder, stored: S, *, stream: bool) -> S:
    """Fill in `stored`."""
    if stream:
        stored.items = Raw(coder.dumps(outcome.result))
    elif outcome.error is None:
        stored.result = Raw(coder.dumps(outcome.result))
    if outcome.error is not None:
        stored.error = Raw(coder.dumps(outcome.error))
    if outcome.returned is not None:
        stored.returned = Raw(coder.dumps(outcome.returned))
    return stored


def revive(stored: Stored, coder: Coder) -> Outcome:
    """A fresh copy each time, so that nobody can change the recording through it."""
    if stored.result:
        return Outcome(coder.loads(bytes(stored.result)))
    outcome = Outcome()
    if stored.items:
        outcome.result = coder.loads(bytes(stored.items))
        if type(outcome.result) is not list:
            raise CassetteError('"items" must be a list.')
    if stored.returned:
        outcome.returned = coder.loads(bytes(stored.returned))
    if stored.error:
        outcome.error = coder.loads(bytes(stored.error))
        if not isinstance(outcome.error, Exception):
            raise CassetteError('"error" must be a stored exception. Record this call again.')
        if stored.items and isinstance(outcome.error, StopIteration | StopAsyncIteration):
            name = type(outcome.error).__name__
            raise CassetteError(f"A stream can't fail with {name}, which only marks its end.")
    return outcome
