"""The codec's front: a user's `Codec`, and the `Coder` that a sandbox encodes and decodes with."""

import builtins
import typing
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from sandbox._codec._classes import Classes, is_class, name_of
from sandbox._codec._reader import REPAIR, TOO_DEEP, Reader
from sandbox._codec._tree import plain_json
from sandbox._codec._writer import Writer
from sandbox._errors import CassetteError

_JSON_TYPES = (str, int, float, bool, type(None), list, dict)
_BANG, _BACKSLASH = b"!\\"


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
        return Writer(self._classes, self._encoders).tree(value)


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
