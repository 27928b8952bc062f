"""Calls, and the differences between two stored values, as short text."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import msgspec

from sandbox._cassette.format import Line
from sandbox._codec import key
from sandbox._codec.stored import parse
from sandbox._text import clip

_WIDTH = 120
_clip = partial(clip, limit=_WIDTH)
_MISSING = object()


class _Record(NamedTuple):
    """A stored instance of a user's class, which reads better by its fields."""

    cls: str
    fields: dict[str, Any]
    rest: list[Any]


def describe(tool: str, args: Any) -> str:
    return f"{tool}({', '.join(f'{name}={brief(value)}' for name, value in args.items())})"


def describe_line(line: Line) -> str:
    return describe(line.tool, parse(line.args))


def brief(tree: Any) -> str:
    if record := _record(tree):
        fields = (f"{name}={_text(value)}" for name, value in record.fields.items())
        return _clip(f"{record.cls.rpartition(':')[2]}({', '.join(fields)})")
    return _clip(_text(tree))


def differences(recorded: Any, now: Any, path: str = "") -> Iterator[str]:
    """One line for each field that differs."""
    ours, theirs = _record(recorded), _record(now)
    if ours and theirs and ours.cls == theirs.cls and key(ours.fields) != key(theirs.fields):
        yield from differences(ours.fields, theirs.fields, path)
    elif ours and theirs and ours.cls == theirs.cls and key(recorded) != key(now):
        was, became = _text(ours.rest), _text(theirs.rest)
        yield _clip(f"{path or 'value'} (fields unset, and extras): recorded {was}, now {became}")
    elif type(recorded) is type(now) is dict and _tag(recorded) == _tag(now):
        for name in recorded | now:
            inner = path if name.startswith("!") else f"{path}.{name}".removeprefix(".")
            yield from differences(recorded.get(name, _MISSING), now.get(name, _MISSING), inner)
    elif type(recorded) is type(now) is list:
        for index, pair in enumerate(zip_longest(recorded, now, fillvalue=_MISSING)):
            yield from differences(*pair, f"{path}[{index}]")
    elif recorded is _MISSING or now is _MISSING or key(recorded) != key(now):
        texts = _text(recorded), _text(now)
        # Long texts are shown from just before where they part.
        skip = max(0, shared_start(*texts) - _WIDTH // 2)
        was, became = (_clip("..." * bool(skip) + text[skip:]) for text in texts)
        yield f"{path or 'value'}: recorded {was}, now {became}"


def shared_start(ours: Sequence[object], theirs: Sequence[object]) -> int:
    """How many items two sequences have in common before they part."""
    pairs = enumerate(zip(ours, theirs, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(ours), len(theirs)))


def _record(tree: Any) -> _Record | None:
    if type(tree) is dict and (tag := _tag(tree)) in ("!model", "!dataclass", "!namedtuple"):
        match tree[tag]:
            case [str(cls), dict(fields), *rest]:
                return _Record(cls, fields, rest)
    return None


def _tag(tree: dict[str, Any]) -> str | None:
    return next((name for name in tree if name.startswith("!")), None)


def _text(tree: Any) -> str:
    return "nothing" if tree is _MISSING else msgspec.json.encode(tree).decode()
