"""Walk a value into a tree, or say which part can't be stored; and back, trusting nothing."""

import io
import math
import re
import reprlib
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Iterator,
    Mapping,
    MappingView,
)
from functools import lru_cache
from importlib import import_module
from typing import Any, NoReturn

from sandbox._codec import errors, libraries, records, stdlib
from sandbox._codec.classes import ClassChanged, Classes, ClassTag, Tag, Unfit, label_of, name_of
from sandbox._codec.stdlib import DICT, FLOAT, INT, STR
from sandbox._errors import CassetteError, SandboxError, UnstorableValue
from sandbox._text import clip

MAX_DEPTH = 128
MAX_JSON_DEPTH = 512
MAX_BYTES = 64 * 2**20

# Past these, many JSON readers round an integer to a float.
MIN_INT = -(2**63)
MAX_INT = 2**63 - 1

_LARGE = 1_000  # bytes
_FLATTEN = "Return a flatter value"
REPAIR = "Undo the edit, or record the cassette again."
TOO_DEEP = f"A stored value nests past the limit of {MAX_JSON_DEPTH} levels. {REPAIR}"
_SCALARS = frozenset({str, int, float, bool, type(None)})

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200

CUSTOM = "!custom"  # written for a user's Codec

_TAGS: tuple[Tag | ClassTag, ...] = (*stdlib.TAGS, *libraries.TAGS, *errors.TAGS, *records.TAGS)
BY_NAME = {tag.name: tag for tag in _TAGS}
_BY_LABEL = {label: tag for tag in _TAGS if isinstance(tag, Tag) for label in tag.types.split()}
_CLASS_TAGS = [tag for tag in _TAGS if isinstance(tag, ClassTag)]


@lru_cache(maxsize=1024)
def tag_for(cls: type) -> Tag | ClassTag | None:
    """The one tag that stores exactly this class, if any does."""
    return _BY_LABEL.get(label_of(cls)) or next((t for t in _CLASS_TAGS if t.fits(cls)), None)


def _is_plain_text(text: str) -> bool:
    """Whether UTF-8 can hold this text, which it can't if there is a lone surrogate."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _is_plain_key(name: object) -> bool:
    """Whether a dict's key can be the key of a JSON object without being taken for a tag."""
    return type(name) is str and name[:1] != "!" and (name.isascii() or _is_plain_text(name))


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
        return f"Can't store the {name} at value{clip(self.path, 203)}: {self.cause}. {self.fix}."


class Writer:
    """Encodes one value. `level` counts the containers around a part, and `depth` the JSON's."""

    def __init__(
        self,
        classes: Classes,
        encoders: Mapping[type, Callable[[Any], Any]],
        order: Callable[[Any], bytes],
    ) -> None:
        self._classes = classes
        self._encoders = encoders
        self._order = order
        self._open: set[int] = set()
        self._size = 0  # no more than the JSON's bytes so far
        # A large part is walked once, or `x = [x, x]` over and over would take for ever to refuse.
        self._large: dict[tuple[int, int, int], tuple[Any, Any, int]] = {}

    def tree(self, value: Any) -> Any:
        """The value's tree, or `UnstorableValue`."""
        try:
            return self._write(value, 0, 0)
        except _Refusal as refusal:
            raise UnstorableValue(refusal.message()) from refusal.__cause__

    def _write(self, value: Any, level: int, depth: int) -> Any:
        cls: type = type(value)
        self._size += 2
        if cls is str:
            self._size += len(value)
            plain = value.isascii() or _is_plain_text(value)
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
        start, place = self._size, (id(value), level, depth)
        try:
            if place in self._large:
                _, tree, size = self._large[place]
                self._size += size
            elif cls is list or cls is dict:
                tree = self._container(value, level + 1, depth + 1)
            elif cls in self._encoders:
                tree = self._custom(value, level, depth)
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
            refusal.path = f"[{_spell(place)}]{refusal.path}"
            raise
        if as_pairs:
            return {DICT.name: trees}
        if type(value) is list:
            return trees
        self._size += sum(map(len, value))
        return dict(zip(value, trees, strict=True))

    def _tagged(self, tag: Tag | ClassTag, value: Any, level: int, depth: int) -> Any:
        positional = type(tag.shape) is tuple
        depth = _checked(value, depth + 1 + positional)
        if tag is errors.EXCEPTION:
            parts = list(errors.split(value, lambda part: self._takes(part, level + 1, depth + 1)))
        else:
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
            trees[0].sort(key=self._order)  # hashes, and so a set's order, change with the process
        return {tag.name: trees if positional else trees[0]}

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


class Reader:
    """Decodes trees. It holds nothing of any one tree, so threads share it."""

    def __init__(self, classes: Classes, decoders: Mapping[str, Callable[[Any], Any]]) -> None:
        self._classes = classes
        self._decoders = decoders
        self.report: Callable[[SandboxError], object] = id

    def value(self, tree: Any) -> Any:
        """A fresh value for the tree, or `CassetteError`."""
        try:
            return self._read(tree, MAX_JSON_DEPTH)
        except RecursionError:
            raise CassetteError(TOO_DEEP) from None

    def _read(self, tree: Any, room: int) -> Any:
        # One frame a level, so that the deepest tree fits Python's stack.
        cls = type(tree)
        if cls in _SCALARS:
            return tree
        if not room:
            raise CassetteError(TOO_DEEP)
        if cls is list:
            items = []
            for item in tree:
                items.append(item if type(item) in _SCALARS else self._read(item, room - 1))
            return items
        if cls is not dict:
            raise CassetteError(f"A stored value holds a {cls.__name__}, not JSON. {REPAIR}")
        fields = {}
        for name, item in tree.items():
            if type(name) is not str:
                raise CassetteError(f"A stored object has a key that is not text. {REPAIR}")
            if type(item) not in _SCALARS:
                item = self._read(item, room - 1)
            if name[:1] == "!":
                if len(tree) > 1:
                    raise CassetteError(
                        f"The tag {_brief.repr(name)} is not alone in its object. Write a dict "
                        'with such a key as {"!dict": [[key, value], ...]}.'
                    )
                return self._build(name, item)
            fields[name] = item
        return fields

    def _build(self, name: str, payload: Any) -> Any:
        try:
            if name == CUSTOM:
                return self._custom(*_parts((str, object), payload))
            tag = BY_NAME.get(name)
            if tag is None:
                raise CassetteError(
                    f"The tag {_brief.repr(name)} is unknown. Correct it or, if a newer "
                    "tool-sandbox wrote the cassette, upgrade."
                )
            if isinstance(tag, ClassTag):
                return self._instance(tag, *_parts((str, *tag.shape), payload))
            value = tag.build(*_parts(tag.shape, payload))
            if type(value) is errors.Lost:
                value._report = self.report
            return value
        except CassetteError:
            raise
        except ImportError as error:
            raise CassetteError(
                f"A stored {name} needs the package {error.name}. Install it."
            ) from error
        except Exception as error:
            cause = str(error) if isinstance(error, Unfit) else _brief.repr(error)
            raise CassetteError(f"A stored {name} can't be read: {cause}. {REPAIR}") from error

    def _custom(self, name: str, stored: Any) -> Any:
        if name not in self._decoders:
            raise CassetteError(
                f"A {_brief.repr(name)} was recorded with a Codec that this sandbox lacks. "
                "Pass the same types=[Codec(...)] as when recording."
            )
        try:
            return self._decoders[name](stored)
        except Exception as error:
            raise CassetteError(
                f"The decode of the Codec for {name} raised {_brief.repr(error)}. "
                "Make it undo encode, or record the cassette again."
            ) from error

    def _instance(self, tag: ClassTag, name: str, *parts: Any) -> Any:
        if tag.home:
            import_module(tag.home)
        elif tag is errors.EXCEPTION and (module := name.partition(":")[0]) in errors.HOMES:
            import_module(module)
        problem = None
        for cls in self._classes.named(name):
            if tag_for(cls) is not tag:
                problem = problem or f"is not of the kind that {tag.name} stores"
                continue
            try:
                value = tag.build(cls, *parts)
            except ClassChanged as change:
                problem = problem or f"has changed since the recording: {change}"
            else:
                self._classes.remember(cls)
                return value
        if problem:
            raise CassetteError(
                f"The class {_brief.repr(name)} {problem}. Record the cassette again."
            )
        raise CassetteError(
            f"The class {_brief.repr(name)} is not loaded, and a cassette never imports one. "
            "Import it and pass it in types=[...]; if it was renamed or moved, record again."
        )


def _parts(shape: Any, payload: Any) -> list[Any]:
    """Check a payload before any constructor sees it: `tuple(range(10**12))` must not run."""
    if type(shape) is not tuple:
        shape, payload = (shape,), [payload]
    if type(payload) is not list or len(payload) > len(shape):
        raise Unfit(f"it must be a list of at most {len(shape)} items")
    parts = payload + [None] * (len(shape) - len(payload))
    for part, expected in zip(parts, shape, strict=True):
        if not isinstance(part, expected):
            wanted = getattr(expected, "__name__", expected)
            raise Unfit(f"it has {type(part).__name__} in place of {wanted}")
    return parts
