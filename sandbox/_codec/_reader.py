"""Walk a tree back into a value, trusting nothing in it."""

import reprlib
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from sandbox._codec._classes import Classes
from sandbox._codec._table import BY_NAME, CUSTOM, tag_for
from sandbox._codec._tag import ClassChanged, ClassTag, Unfit
from sandbox._codec._tree import MAX_JSON_DEPTH
from sandbox._errors import CassetteError

REPAIR = "Undo the edit, or record the cassette again."
TOO_DEEP = f"A stored value nests past the limit of {MAX_JSON_DEPTH} levels. {REPAIR}"

_SCALARS = frozenset({str, int, float, bool, type(None)})

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200


class Reader:
    """Decodes trees. It holds nothing of any one tree, so threads share it."""

    def __init__(self, classes: Classes, decoders: Mapping[str, Callable[[Any], Any]]) -> None:
        self._classes = classes
        self._decoders = decoders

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
            return tag.build(*_parts(tag.shape, payload))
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
