"""What a run's tools are bound to, and what their calls do to their objects and arguments."""

import functools
import hashlib
import math
import re
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import datetime, time, timezone
from enum import Enum
from fnmatch import fnmatchcase
from types import FunctionType, MethodType
from typing import Any

from sandbox._codec.ignore import Paths
from sandbox._inspect.attributes import attributes_of
from sandbox._protocols import World
from sandbox._redaction import Redactor, is_credential
from sandbox._watch.reads import Path, Place, Reads
from sandbox._watch.snapshot import Snapshot, path_of, redo

_UUID = r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}"
_RUN_ID = r"(run|call|tool_use|trace|span|request|correlation|invocation)_?id|checkpoint_\w+"
_CHAT_ID = r"(thread|session|conversation)_?id"  # which may also be an app's own data
_PLACE_NAME = r"path|folder|directory|url|uri|dsn|endpoint"
_PLACE = (
    r"(\.{0,2}|~|[a-z]:)[/\\].*|[\w+.-]+://.*|(localhost|\d+(\.\d+){3}|::1)(:\d+)?"
    r"|:memory:|.*\.(db|sqlite3?)"
)
_LOGINS = {"auth", "credentials", "secrets"}
_SET_UP = r"(initiali[sz]ed|loaded)$"  # what a call fills in as it raises such a flag is no change
_IMMUTABLE = {str, int, float, bool, bytes, type(None)}
_LONGEST = 200

# Where real calls left a value, in any sandbox, since tests reuse an object that an earlier one's
# calls have changed. The holder is kept, so that no other object gets its id.
_left_by_calls: OrderedDict[tuple[int, str], Place] = OrderedDict()
_MAX_LEFT = 1000
_lock = threading.Lock()


@dataclass(slots=True)
class Touched:
    """What a real call was bound to, and what it changed."""

    bound: dict[str, Any] = field(default_factory=dict)  # to store with the call
    own: list[str] = field(default_factory=list)  # the attributes of its own object
    given: dict[str, Any] = field(default_factory=dict)  # its edits of arguments and contexts


@dataclass(slots=True)
class _Tool:
    fn: object
    ignored: Paths
    owner: object = None
    reads: Reads | None = None
    values: dict[str, Any] = field(default_factory=dict)

    def counts(self, path: Path) -> bool:
        return not any(
            len(pattern) <= len(path) and all(map(fnmatchcase, path, pattern))
            for pattern in self.ignored
        )


class Bindings:
    """One run's. `contexts` is what a framework injects into a call, by parameter name."""

    def __init__(self, world: World | None, redactor: Redactor) -> None:
        self._tools: dict[str, _Tool] = {}
        self._any_bound: bool | None = None  # whether a tool reads anything that could change
        self._first_seen: dict[int, Snapshot] = {}
        self._redactor = redactor
        self._in_world = getattr(world, "_holds", lambda value: False)

    def add(self, name: str, fn: object, ignored: Paths) -> None:
        self._tools[name] = _Tool(fn, ignored, _owner(fn))
        self._any_bound = None

    def values(self, name: str, contexts: Mapping[str, Any]) -> dict[str, Any]:
        """What a call would read now, as redacted JSON by dotted name. Compare with `differing`."""
        tool = self._tools.get(name)
        if tool is None:
            return {}
        reads = self._reads(name, contexts)
        return self._shown(tool, reads) if contexts else tool.values

    def watching(
        self, name: str, args: Mapping[str, Any], contexts: Mapping[str, Any]
    ) -> AbstractContextManager[Touched]:
        """Goes around each real call. What it gives is filled in at the end."""
        tool = self._tools.get(name) or _Tool(None, ())
        if self._any_bound is None:
            self._any_bound = any(self._reads(other, {}).passed for other in list(self._tools))
        has_data = contexts or tool.owner is not None or self._any_bound
        if has_data or not _IMMUTABLE.issuperset(map(type, args.values())):
            return self._watching(name, tool, args, contexts)
        return nullcontext(Touched(self.values(name, contexts)))

    @contextmanager
    def _watching(
        self, name: str, tool: _Tool, args: Mapping[str, Any], contexts: Mapping[str, Any]
    ) -> Iterator[Touched]:
        touched = Touched()
        values = self.values(name, contexts)
        # Those of every tool, since login() may set what whoami() reads.
        before = {other: self._reads(other, {}) for other in list(self._tools)}
        own, held = Snapshot({"self": tool.owner}, self._skip), attributes_of(tool.owner)
        self._first_seen.setdefault(id(tool.owner), own)
        roots = {key: value for key, value in {**contexts, **args}.items() if tool.counts((key,))}
        given = Snapshot(roots, self._skip)
        with self._noting(name, contexts):
            try:
                yield touched
            finally:
                for other, reads in before.items():
                    if not reads.still_hold():
                        _note_changes(reads, self._reads(other, {}))
                        self._tools[other].reads = None
        # A context's values count as they were, since the edits to replay start from those.
        kept = self.values(name, contexts)
        touched.bound = {
            k: v for k, v in values.items() if k in kept or k.split(".")[0] in contexts
        }
        edited = map(path_of, own.edits(tool.counts))
        touched.own = sorted({path.removeprefix("self.").partition(".")[0] for path in edited})
        if any(re.search(_SET_UP, name) and _is_unset(held.get(name)) for name in touched.own):
            touched.own = [name for name in touched.own if not _is_unset(held.get(name))]
        touched.given = given.edits(tool.counts)

    def apply(
        self,
        name: str,
        args: Mapping[str, Any],
        contexts: Mapping[str, Any],
        given: Mapping[str, Any],
    ) -> Snapshot:
        """Replay a call's edits. To catch up, run it again inside the result's `rewound()`."""
        roots = {**contexts, **args}
        before = Snapshot(roots if given else contexts, self._skip)
        if given:
            with self._noting(name, contexts):
                redo(given, roots)
        return before

    def restore(self) -> None:
        """Put the tools' own objects back as they were before the run's first real call."""
        for snapshot in reversed(self._first_seen.values()):
            snapshot.restore()

    @contextmanager
    def kept(self) -> Iterator[None]:
        """At the end, put the tools' own objects back as they are now."""
        with ExitStack() as undo:
            for owner in {id(tool.owner): tool.owner for tool in self._tools.values()}.values():
                undo.enter_context(Snapshot({"self": owner}, self._skip).kept())
            yield

    @contextmanager
    def _noting(self, name: str, contexts: Mapping[str, Any]) -> Iterator[None]:
        before = self._reads(name, contexts) if contexts and name in self._tools else None
        yield
        if before and not before.still_hold():
            _note_changes(before, self._reads(name, contexts))

    def _reads(self, name: str, contexts: Mapping[str, Any]) -> Reads:
        tool = self._tools[name]
        if contexts:
            return Reads(tool.fn, name, contexts, self._skip)
        if (reads := tool.reads) is None or not reads.still_hold():
            reads = Reads(tool.fn, name, contexts, self._skip)
            tool.values, tool.reads = self._shown(tool, reads), reads
        return reads

    def _skip(self, value: object) -> bool:
        kind = type(value)
        is_world = hasattr(kind, "fingerprint") and hasattr(kind, "reset")
        return is_world or bool(self._in_world(value))

    def _shown(self, tool: _Tool, reads: Reads) -> dict[str, Any]:
        shown = {}
        for path, place in sorted(reads.scalars.items()):
            left = _left_by_calls.get((id(place.holder), place.step))
            if (left and left.value is place.value) or not tool.counts(path):
                continue
            name, value = path[-1].lstrip("_"), _as_json(place.value)
            # A token may be one that a tool gives out, and then keeps a placeholder of its own.
            if is_credential(name, value) and "token" not in name.lower():
                self._redactor.learn(name, value)  # since it may come back in a reply
            if is_incidental(path, value, injected=path[0] in reads.contexts):
                continue
            redacted = self._redactor.tree({name: value})[name]
            if redacted == value or self._redactor.rule_for(name):
                shown[".".join(path)] = _digested(redacted)
        return shown


def differing(recorded: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The names that both have, with other values. A client or a dummy key leaves a name out."""
    return [name for name, value in recorded.items() if now.get(name, value) != value]


def _note_changes(before: Reads, after: Reads) -> None:
    with _lock:
        for path, place in after.scalars.items():
            if path not in before.scalars or before.scalars[path].value is not place.value:
                _left_by_calls[id(place.holder), place.step] = place
        while len(_left_by_calls) > _MAX_LEFT:
            _left_by_calls.popitem(last=False)


def _is_unset(value: object) -> bool:
    return value is None or value is False


def _owner(fn: Any) -> object:
    """The object that a tool is a method of, if any."""
    if isinstance(fn, functools.partial):
        is_method = type(fn.func) is FunctionType and fn.func.__code__.co_varnames[:1] == ("self",)
        return fn.args[0] if is_method and fn.args else _owner(fn.func)
    if type(fn) is MethodType:
        return fn.__self__
    if wrapped := attributes_of(fn).get("__wrapped__"):
        return _owner(wrapped)
    return None if type(fn) is FunctionType else fn


def _as_json(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, tuple | frozenset):
        items = list(map(_as_json, value))
        return items if isinstance(value, tuple) else sorted(items, key=repr)
    if value is None or type(value) is bool or (type(value) is int and abs(value) < 2**63):
        return value
    if type(value) is float and math.isfinite(value):
        return value
    if isinstance(value, datetime | time) and type(value.tzinfo) is not timezone:
        return f"{value.replace(tzinfo=None)} {getattr(value.tzinfo, 'key', '')}".rstrip()
    text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
    return text.encode(errors="backslashreplace").decode()


def _digested(value: Any) -> Any:
    """A digest for what is long, or may be a secret whose name does not say so."""
    text = repr(value)
    if len(text) <= _LONGEST and not any(is_credential("key", word) for word in text.split("'")):
        return value
    return f"sha256:{hashlib.sha256(ascii(value).encode()).hexdigest()[:12]}"


def is_incidental(path: Path, value: Any, *, injected: bool = False) -> bool:
    """Whether it tells where or as which run a tool works, or proves who may, and not for whom."""
    name = path[-1].lower()
    if type(value) is list:
        return any(is_incidental(path, item, injected=injected) for item in value)
    if re.search(rf"(^|_)({_RUN_ID}|{_PLACE_NAME}|token)$", name):
        return True
    if re.search(rf"{_CHAT_ID}$", name) and (injected or re.search(_UUID, str(value))):
        return True
    if type(value) is int and re.search(r"(^|_)port$", name):
        return True
    is_place = type(value) is str and re.fullmatch(_PLACE, value, re.IGNORECASE)
    return bool(is_place) or is_credential(path[-1], value) or not _LOGINS.isdisjoint(path)
