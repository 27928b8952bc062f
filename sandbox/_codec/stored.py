"""Values and outcomes as JSON bytes, and back, trusting nothing that a file says."""

import builtins
import reprlib
import typing
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from sandbox._calls import Outcome
from sandbox._codec import records
from sandbox._codec.classes import ClassChanged, Classes, is_class, name_of
from sandbox._codec.errors import Lost
from sandbox._codec.keys import key
from sandbox._codec.tags import BY_NAME, CUSTOM, Tag, Unfit, tag_for
from sandbox._codec.tree import MAX_JSON_DEPTH, Writer, plain_json
from sandbox._errors import CassetteError, SandboxError

ABSENT = Raw()

_REPAIR = "Undo the edit, or record the cassette again."
_TOO_DEEP = f"A stored value nests past the limit of {MAX_JSON_DEPTH} levels. {_REPAIR}"
_JSON_TYPES = (str, int, float, bool, type(None), list, dict)
_NESTED = frozenset({list, dict})
_BANG, _BACKSLASH = b"!\\"
_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder().decode
_new, _set = object.__new__, object.__setattr__
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200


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
        if is_class(types) or isinstance(types, str) or not isinstance(types, Iterable):
            raise TypeError(f"types takes a list of classes and Codecs. Write types=[{types!r}].")
        self._classes = Classes()
        self._codecs: dict[str, Codec] = {}
        self._report: Callable[[SandboxError], object] = id
        for entry in types:
            if is_class(entry) or typing.get_origin(entry):
                self.learn(entry)
            elif not isinstance(entry, Codec):
                raise TypeError(f"types holds {entry!r}. Each entry is a class or a Codec.")
            elif self._codecs.setdefault(name := name_of(entry.type), entry) != entry:
                raise ValueError(f"types holds two Codecs for {name}. Keep one.")
        self._encoders = {codec.type: codec.encode for codec in self._codecs.values()}

    def learn(self, annotation: Any) -> None:
        """Make the classes that an annotation mentions findable. Never raises."""
        self._classes.hints.append(annotation)

    def learn_from(self, tool: Callable[..., Any]) -> None:
        """The same for a tool's annotations, which are slow to resolve and seldom needed."""
        self._classes.tools.append(tool)

    def report_to(self, report: Callable[[SandboxError], object]) -> None:
        """Say who hears when a replay uses a part that was lost, as an agent may swallow that."""
        self._report = report

    def encode(self, value: Any) -> Any:
        """A tree of JSON's types, or `UnstorableValue`. Plain data is returned, not copied."""
        return value if plain_json(value) else Writer(self._classes, self._encoders).tree(value)

    def decode(self, tree: Any) -> Any:
        """A value that shares nothing mutable with the tree, or `CassetteError`."""
        return self.loads(_encode(tree))

    def dumps(self, value: Any) -> bytes:
        """The value's tree as JSON."""
        return plain_json(value) or _encode(Writer(self._classes, self._encoders).tree(value))

    def copy(self, value: Any) -> tuple[bytes, Any]:
        """The value's JSON, and the value as it will come back."""
        if raw := plain_json(value):
            return raw, _decode(raw)
        return (raw := self.dumps(value)), self.loads(raw)

    def loads(self, raw: bytes) -> Any:
        """A fresh value from what `dumps` gave, or `CassetteError`."""
        try:
            tree = _decode(raw)
            # A search for one byte is several times faster than for two, and usually settles it.
            tagged = (_BANG in raw and b'"!' in raw) or (_BACKSLASH in raw and b"\\u0021" in raw)
            return self._read(tree) if tagged and type(tree) in _NESTED else tree
        except RecursionError:
            raise CassetteError(_TOO_DEEP) from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise CassetteError(f"A stored value is not valid JSON: {error}. {_REPAIR}") from None

    def _read(self, tree: Any) -> Any:
        """In place, and with one frame a level, so that the deepest tree fits Python's stack."""
        if type(tree) is list:
            for place, item in enumerate(tree):
                if type(item) in _NESTED:
                    tree[place] = self._read(item)
            return tree
        if "!dataclass" in tree and len(tree) == 1:
            return self._dataclass(tree["!dataclass"])
        for name, item in tree.items():
            if type(item) in _NESTED:
                tree[name] = item = self._read(item)
            if "!" in name and name[0] == "!":
                if len(tree) == 1:
                    return self._build(name, item)
                raise CassetteError(
                    f"The tag {_brief.repr(name)} is not alone in its object. Write a dict "
                    'with such a key as {"!dict": [[key, value], ...]}.'
                )
        return tree

    def _dataclass(self, payload: Any) -> Any:
        """A short cut for the commonest tag, where its class has come back before."""
        try:
            name, fields = payload
            cls = self._classes.last[name]
            fits = records.quick_fields(cls) == fields.keys()
        except (AttributeError, LookupError, TypeError, ValueError):
            fits = False
        if not fits:
            return self._build("!dataclass", *self._read([payload]))
        record: Any = _new(cls)
        _set(record, "__dict__", self._read(fields))
        return record

    def _build(self, name: str, payload: Any) -> Any:
        try:
            if name == CUSTOM:
                return self._custom(*_parts((str, object), payload))
            if not (tag := BY_NAME.get(name)):
                raise CassetteError(
                    f"The tag {_brief.repr(name)} is unknown. Correct it or, if a newer "
                    "tool-sandbox wrote the cassette, upgrade."
                )
            if tag.fits:
                return self._instance(tag, *_parts(tag.shape, payload))
            if type(value := tag.build(*_parts(tag.shape, payload))) is Lost:
                value._report = self._report
            return value
        except CassetteError:
            raise
        except ImportError as error:
            raise CassetteError(f"A stored {name} needs {error.name}. Install it.") from error
        except Exception as error:
            cause = str(error) if isinstance(error, Unfit) else _brief.repr(error)
            raise CassetteError(f"A stored {name} can't be read: {cause}. {_REPAIR}") from error

    def _custom(self, name: str, stored: Any) -> Any:
        if name not in self._codecs:
            raise CassetteError(
                f"A {_brief.repr(name)} was recorded with a Codec that this sandbox lacks. "
                "Pass the same types=[Codec(...)] as when recording."
            )
        try:
            return self._codecs[name].decode(stored)
        except Exception as error:
            raise CassetteError(
                f"The decode of the Codec for {name} raised {_brief.repr(error)}. "
                "Make it undo encode, or record the cassette again."
            ) from error

    def _instance(self, tag: Tag, name: str, *parts: Any) -> Any:
        if tag.name == "!namedtuple" and name in records.DRIVERS_ROWS:
            return tag.build(records.row_class(name, *parts[0]), *parts)
        problems = []
        for cls in self._classes.named(name):
            try:
                if tag_for(cls) is tag:
                    value = tag.build(cls, *parts)
                    self._classes.remember(cls, name)
                    return value
                problems.append(f"is not of the kind that {tag.name} stores")
            except ClassChanged as change:
                problems.append(f"has changed since the recording: {change}")
        if problems:
            raise CassetteError(
                f"The class {_brief.repr(name)} {problems[0]}. Record the cassette again."
            )
        raise CassetteError(
            f"The class {_brief.repr(name)} is not loaded, and a cassette never imports one. "
            "Import it and pass it in types=[...]; if it was renamed or moved, record again."
        )


def _parts(shape: tuple[Any, ...], payload: Any) -> list[Any]:
    """Check a payload before any constructor sees it: `tuple(range(10**12))` must not run."""
    parts = [payload] if len(shape) == 1 else payload
    if type(parts) is not list or len(parts) > len(shape):
        raise Unfit(f"it must be a list of at most {len(shape)} items")
    parts += [None] * (len(shape) - len(parts))
    if not all(map(isinstance, parts, shape)):
        part, kind = next(pair for pair in zip(parts, shape, strict=True) if not isinstance(*pair))
        raise Unfit(f"it has {type(part).__name__} in place of {getattr(kind, '__name__', kind)}")
    return parts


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
