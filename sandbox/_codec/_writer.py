"""Walk a value into a tree, or say exactly which part of it can't be stored."""

import io
import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, MappingView
from typing import Any, NoReturn

from sandbox._codec._classes import Classes, label_of, name_of
from sandbox._codec._stdlib import DICT, FLOAT, INT, STR
from sandbox._codec._table import CUSTOM, tag_for
from sandbox._codec._tag import ClassTag, Tag, Unfit
from sandbox._codec._tree import (
    MAX_DEPTH,
    MAX_INT,
    MAX_JSON_DEPTH,
    MIN_INT,
    is_plain_key,
    is_plain_text,
    key,
)
from sandbox._errors import UnstorableValue

_MAX_PATH = 200
_FLATTEN = "Return a flatter value"


class _Refusal(Exception):
    """Gathers the path to the refused value on its way up, so that success pays nothing."""

    def __init__(self, value: Any, cause: str, fix: str | None = None) -> None:
        self.cls = type(value)
        self.cause = cause
        self.fix = fix or (
            f"Convert it in the tool, or pass types=[Codec({self.cls.__name__}, encode, decode)]"
        )
        self.path = ""

    def message(self) -> str:
        name = name_of(self.cls).removeprefix("builtins:").replace(":", ".")
        path = self.path if len(self.path) <= _MAX_PATH else f"{self.path[:_MAX_PATH]}..."
        return f"Can't store the {name} at value{path}: {self.cause}. {self.fix}."


class Writer:
    """Encodes one value. `level` counts the containers around a part, and `depth` the JSON's."""

    def __init__(self, classes: Classes, encoders: Mapping[type, Callable[[Any], Any]]) -> None:
        self._classes = classes
        self._encoders = encoders
        self._open: set[int] = set()

    def tree(self, value: Any) -> Any:
        """The value's tree, or `UnstorableValue`."""
        try:
            return self._write(value, 0, 0)
        except _Refusal as refusal:
            raise UnstorableValue(refusal.message()) from refusal.__cause__

    def _write(self, value: Any, level: int, depth: int) -> Any:
        cls: type = type(value)
        if cls is str:
            plain = value.isascii() or is_plain_text(value)
            return value if plain else self._tagged(STR, value, 0, depth)
        if cls is int:
            return value if MIN_INT <= value <= MAX_INT else self._tagged(INT, value, 0, depth)
        if cls is float:
            return value if math.isfinite(value) else self._tagged(FLOAT, value, 0, depth)
        if value is None or cls is bool:
            return value
        if id(value) in self._open:
            raise _Refusal(value, "it contains itself", "Return a value without the cycle")
        self._open.add(id(value))
        try:
            if cls is list or cls is dict:
                return self._container(value, level + 1, depth + 1)
            if cls in self._encoders:
                return self._custom(value, level, depth)
            return self._tagged(tag_for(cls) or self._refuse(value), value, level, depth)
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

    def _container(self, value: Any, level: int, depth: int) -> Any:
        if level > MAX_DEPTH:
            raise _Refusal(value, f"it is nested past the limit of {MAX_DEPTH} levels", _FLATTEN)
        as_pairs = type(value) is dict and not all(map(is_plain_key, value))
        depth = _checked(value, depth + 2 * as_pairs)
        # Loops, as a comprehension costs one more stack frame a level on Python 3.11.
        trees = []
        try:
            for place, item in value.items() if type(value) is dict else enumerate(value):
                tree = self._write(item, level, depth)
                trees.append([self._write(place, level, depth), tree] if as_pairs else tree)
        except _Refusal as refusal:
            refusal.path = f"[{_spell(place)}]{refusal.path}"
            raise
        if as_pairs:
            return {DICT.name: trees}
        return dict(zip(value, trees, strict=True)) if type(value) is dict else trees

    def _tagged(self, tag: Tag | ClassTag, value: Any, level: int, depth: int) -> Any:
        positional = type(tag.shape) is tuple
        depth = _checked(value, depth + 1 + positional)
        parts = list(tag.split(value)) if positional else [tag.split(value)]
        while parts and parts[-1] is None:
            parts.pop()
        trees: list[Any] = []
        try:
            for part in parts:
                trees.append(self._write(part, level, depth))
        except _Refusal as refusal:
            way = tag.paths[len(trees)] if tag.paths else ""
            as_attribute = re.sub(r"^\['(\w+)'\]", r".\1", refusal.path)
            refusal.path = as_attribute if way == "." else way + refusal.path
            raise
        if isinstance(tag, ClassTag):
            trees.insert(0, self._classes.remember(type(value)))
        elif tag.name in ("!set", "!frozenset"):
            trees[0].sort(key=key)  # hashes, and so a set's order, change with the process
        return {tag.name: trees if positional else trees[0]}

    def _custom(self, value: Any, level: int, depth: int) -> Any:
        stored = self._encoders[type(value)](value)
        if type(stored) is type(value):
            raise _Refusal(value, "its Codec's encode gave the same type", "Make it give another")
        return {
            CUSTOM: [name_of(type(value)), self._write(stored, level, _checked(value, depth + 2))]
        }

    def _refuse(self, value: Any) -> NoReturn:
        cls = type(value)
        if issubclass(cls, Awaitable):
            raise _Refusal(value, "it was never awaited", "Make the tool async def, and await it")
        if issubclass(cls, Iterator | AsyncIterator | MappingView) and not issubclass(
            cls, io.IOBase
        ):
            fix = "Make the tool return a list, or make it a generator function"
            raise _Refusal(value, "it yields items that it does not hold", fix)
        if label_of(cls) == "sqlite3:Row":
            raise _Refusal(value, "only a cursor can make one", "Return dict(row)")
        for base in cls.__mro__[1:-1]:
            if base in self._encoders:
                raise _Refusal(value, f"the Codec for {base.__name__} does not cover subclasses")
        raise _Refusal(value, "it would not come back as it is")


def _checked(value: Any, depth: int) -> int:
    if depth > MAX_JSON_DEPTH:
        raise _Refusal(value, f"its JSON would nest past {MAX_JSON_DEPTH} levels", _FLATTEN)
    return depth


def _spell(place: Any) -> str:
    simple = type(place) is str or (type(place) is int and MIN_INT <= place <= MAX_INT)
    return repr(place) if simple else f"<{type(place).__name__}>"
