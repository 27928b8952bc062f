"""Walk a value into a tree, or say which part can't be stored."""

import math
import re
from collections.abc import AsyncIterator, Awaitable, Iterator, Mapping, MappingView
from typing import Any

import msgspec

from sandbox._codec import errors
from sandbox._codec.classes import Classes, name_of
from sandbox._codec.keys import key
from sandbox._codec.tags import CUSTOM, MAX_BYTES, Function, Tag, Unfit, tag_for
from sandbox._errors import UnstorableValue
from sandbox._text import clip

MAX_DEPTH = 128
MAX_JSON_DEPTH = 512

_INTEGERS = range(-(2**63), 2**63)  # past these, many JSON readers round to a float
_LARGE = 1_000  # bytes
_FLATTEN = "Return a flatter value"
_BANG = ord("!")
_TAG_KEY = re.compile(rb'!(?<=[{,]"!)')  # also finds some text in lists, which only costs time
_SURROGATE = re.compile("[\ud800-\udfff]")  # which UTF-8 can't hold
_json = msgspec.json.Encoder().encode


def plain_json(value: Any) -> bytes | None:
    """The JSON of a value that is plainly its own tree. `None` leaves it to the writer."""
    try:
        if _bytes_left(value if type(value) is dict else [value], MAX_DEPTH - 1, MAX_BYTES) < 0:
            return None
        raw = _json(value)
    except (RuntimeError, UnicodeEncodeError):  # out of stack, changed by a thread, or a surrogate
        return None
    return None if _BANG in raw and _TAG_KEY.search(raw) else raw


def _bytes_left(items: Any, room: int, left: int) -> int:
    """Negative unless this list or dict holds only JSON's types, and is surely small enough.

    Every call passes through here, so sizes are high guesses, and text is checked in bulk later.
    """
    left -= 64 * len(items)
    if type(items) is dict:
        for name in items:
            if type(name) is not str:
                return -1
        items = items.values()
    for item in items:
        kind = type(item)
        if kind is str:
            left -= len(item)
        elif kind is int:
            if item.bit_length() > 63:
                return -1
        elif kind is float:
            if item - item:  # NaN, unless the number is finite
                return -1
        elif kind is dict or kind is list:
            if not room or (left := _bytes_left(item, room - 1, left)) < 0:
                return -1
        elif item is not None and kind is not bool:
            return -1
    return left


def _is_plain_key(name: object) -> bool:
    """Whether a dict's key can be the key of a JSON object without being taken for a tag."""
    return type(name) is str and name[:1] != "!" and (name.isascii() or not _SURROGATE.search(name))


class _Refusal(Exception):
    """Gathers the path to the refused value on its way up, so that success pays nothing."""

    def __init__(self, value: Any, cause: str, fix: str | None = None) -> None:
        name = type(value).__name__
        fix = fix or f"Convert it in the tool, or pass types=[Codec({name}, encode, decode)]"
        self.what = name_of(type(value)).removeprefix("builtins:").replace(":", ".")
        self.why, self.path = f"{cause}. {fix}.", ""


class Writer:
    """Encodes one value. `level` counts the containers around a part, and `depth` the JSON's."""

    def __init__(self, classes: Classes, encoders: Mapping[type, Function]) -> None:
        self._classes, self._encoders = classes, encoders
        self._open: set[int] = set()
        self._size = 0  # no more than the JSON's bytes so far
        # A large part is walked once, or `x = [x, x]` over and over would take for ever to refuse.
        self._large: dict[tuple[int, int, int], tuple[Any, Any, int]] = {}

    def tree(self, value: Any) -> Any:
        """The value's tree, or `UnstorableValue`."""
        try:
            return self._write(value, 0, 0)
        except _Refusal as no:
            message = f"Can't store the {no.what} at value{clip(no.path, 203)}: {no.why}"
            raise UnstorableValue(message) from no.__cause__

    def _write(self, value: Any, level: int, depth: int) -> Any:
        cls: type = type(value)
        self._size += 2 + len(value) if cls is str else 2
        if (
            (cls is str and (value.isascii() or not _SURROGATE.search(value)))
            or (cls is int and value in _INTEGERS)
            or (cls is float and math.isfinite(value))
            or (cls is bool or value is None)
        ):
            return value
        if id(value) in self._open:
            raise _Refusal(value, "it contains itself", "Return a value without the cycle")
        self._open.add(id(value))
        start, place = self._size, (id(value), level, depth)
        try:
            if place in self._large:
                _, tree, size = self._large[place]
                self._size += size
            elif cls is list or cls is dict:
                tree = self._container(value, level + 1, depth + 1)
            elif cls in self._encoders:
                tree = self._custom(value, level, _checked(value, depth + 2))
            else:
                tree = self._tagged(tag_for(cls) or self._refuse(value), value, level, depth)
        except _Refusal:
            raise
        except Unfit as unfit:
            raise _Refusal(value, str(unfit)) from None
        except RecursionError:
            raise _Refusal(value, "it nests too deeply for Python's stack", _FLATTEN) from None
        except Exception as error:
            doer = "its Codec's encode" if cls in self._encoders else "reading it"
            raise _Refusal(value, f"{doer} raised {error!r}") from error
        finally:
            self._open.remove(id(value))
        if self._size > MAX_BYTES:
            cause = f"it takes the value past the limit of {MAX_BYTES:,} bytes"
            raise _Refusal(value, cause, "Have the tool take or return less")
        if self._size - start > _LARGE or issubclass(cls, BaseException):
            self._large[place] = value, tree, self._size - start
        return tree

    def _container(self, value: Any, level: int, depth: int) -> Any:
        if level > MAX_DEPTH:
            raise _Refusal(value, f"it is nested past the limit of {MAX_DEPTH} levels", _FLATTEN)
        as_pairs = type(value) is dict and not all(map(_is_plain_key, value))
        depth = _checked(value, depth + 2 * as_pairs)
        # Loops, as a comprehension costs one more stack frame a level on Python 3.11.
        trees = []
        try:
            for place, item in value.items() if type(value) is dict else enumerate(value):
                tree = self._write(item, level, depth)
                trees.append([self._write(place, level, depth), tree] if as_pairs else tree)
        except _Refusal as refusal:
            is_simple = type(place) is str or (type(place) is int and place in _INTEGERS)
            refusal.path = f"[{repr(place) if is_simple else '...'}]{refusal.path}"
            raise
        if as_pairs or type(value) is list:
            return {"!dict": trees} if as_pairs else trees
        self._size += sum(map(len, value))
        return dict(zip(value, trees, strict=True))

    def _tagged(self, tag: Tag, value: Any, level: int, depth: int) -> Any:
        listed = len(tag.shape) != 1
        depth = _checked(value, depth + 1 + listed)
        if tag.split is errors.split:
            parts = list(errors.split(value, lambda part: self._takes(part, level + 1, depth + 1)))
        else:
            parts = list(tag.split(value)) if listed else [tag.split(value)]
        while parts and parts[-1] is None:
            parts.pop()
        trees: list[Any] = [name_of(type(value))] if tag.fits else []
        if tag.fits:
            self._classes.remember(type(value), *trees)
        try:
            for part in parts:
                trees.append(self._write(part, level, depth))
        except _Refusal as refusal:
            if not isinstance(value, Mapping):
                refusal.path = re.sub(r"^\['(\w+)'\]", r".\1", refusal.path)
            raise
        if tag.name in ("!set", "!frozenset"):
            trees[0].sort(key=key)  # hashes, and so a set's order, change with the process
        return {tag.name: trees if listed else trees[0]}

    def _takes(self, value: Any, level: int, depth: int) -> bool:
        size = self._size
        try:
            self._write(value, level, depth)
        except _Refusal:
            return False
        finally:
            self._size = size
        return True

    def _custom(self, value: Any, level: int, depth: int) -> Any:
        stored = self._encoders[type(value)](value)
        if type(stored) is type(value):
            raise _Refusal(value, "its Codec's encode gave the same type", "Make it give another")
        return {CUSTOM: [name_of(type(value)), self._write(stored, level, depth)]}

    def _refuse(self, value: Any) -> Tag:
        cls = type(value)
        if issubclass(cls, Awaitable):
            raise _Refusal(value, "it was never awaited", "Make the tool async def, and await it")
        if issubclass(cls, Iterator | AsyncIterator | MappingView) and not hasattr(cls, "read"):
            fix = "Make the tool return a list, or make it a generator function"
            raise _Refusal(value, "it yields items that it does not hold", fix)
        for base in self._encoders.keys() & cls.__mro__:
            raise _Refusal(value, f"the Codec for {base.__name__} does not cover subclasses")
        raise _Refusal(value, "it would not come back as it is")


def _checked(value: Any, depth: int) -> int:
    if depth > MAX_JSON_DEPTH:
        raise _Refusal(value, f"its JSON would nest past {MAX_JSON_DEPTH} levels", _FLATTEN)
    return depth
