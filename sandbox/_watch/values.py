"""What a call would read, as a line holds it: in clear or as digests, less what is harmless."""

import ast
import functools
import hashlib
import math
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, time, timezone
from enum import Enum
from pathlib import Path, PurePath
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from sandbox._codec.stored import ABSENT as NOTHING
from sandbox._errors import CassetteError
from sandbox._inspect.project import in_project, is_projects_function
from sandbox._protocols import IfNamed
from sandbox._redaction import Redactor, is_credential
from sandbox._redaction.names import test_for
from sandbox._watch.code import Code, file_of, part_of, wrapped_in
from sandbox._watch.inputs import FILE, MONOTONIC, VARIABLE, Folders, is_in_life
from sandbox._watch.memory import Memory, Seen, View
from sandbox._watch.reads import (
    CLOCK,
    FIELDS,
    THERE,
    VARIABLES,
    WHOLE,
    Place,
    Reach,
    Read,
    fields_in,
)
from sandbox._watch.snapshot import (
    ABSENT,
    PLAIN,
    VALUE,
    Items,
    cached_names,
    children_of,
    form_of,
    is_holder,
    is_scalar,
    same,
)
from sandbox._watch.source import syntax_of

ANYTHING = "*"  # a harmless value, which matches any other
_BACKEND = "+"  # starts the digest of what a replay may lack: a container, a server or a clock
_LONGEST = 200

_UUID = r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}"
_RUN_ID = (
    r"(run|call|tool_use|trace|span|request|correlation|invocation|thread|session|conversation)_?id"
)
_FRAMEWORKS_ID = re.compile(rf"(\w+_)?{_RUN_ID}|checkpoint_\w+", re.IGNORECASE)
_URL = re.compile(r"([a-z][\w+.-]*)://[^/?#\s]*", re.IGNORECASE)
_SERVER = re.compile(
    r"(postgres|mysql|mariadb|mssql|mongodb|redis|valkey|amqp|sqlite)[\w+]*://.*|:memory:|localhost"
    r"|127\.0\.0\.1|0\.0\.0\.0|::1|(localhost|[\w-]+(\.[\w-]+)+):\d{2,5}"
)
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d\S{0,16}")
_WORDS = re.compile(r"(?!localhost)[\w @-]{0,19}")  # too short and plain to be masked for its look


class Value(NamedTuple):
    digest: str
    clear: Any = "other data"  # as a line's `bound` would hold it
    public: bool = False  # so it is stored in clear
    default: str | None = None  # the digest of what the source wrote, which a line leaves out
    lax: bool = False  # it is missing, as a backend may be

    def matches(self, was: str) -> bool:
        is_excused = self.lax and was.startswith(_BACKEND)
        return was == self.digest or ANYTHING in (was, self.digest) or is_excused


_HARMLESS = Value(ANYTHING)


class Difference(NamedTuple):
    name: str
    shown: tuple[Any, ...] = ()  # what it was and is, where the cassette has it in clear


class Look(NamedTuple):
    """One call's surroundings. `seen` has the holders that its digests were made from."""

    reach: Reach
    values: dict[str, Value]
    seen: list[Seen]
    rows: list[Read]
    bound: Raw
    digests: Raw

    def places(self) -> list[Place]:
        return [*self.reach.steps.values(), *(row.place for row in self.rows)]


def encoded(values: Mapping[str, Value]) -> tuple[Raw, Raw]:
    """`digests` is there, if only empty, wherever a line that lacks a name says something of it."""
    bound, digests, is_marked = {}, {}, False
    for name, value in values.items():
        is_marked |= value.default is not None or value.clear is None
        if value.public:
            bound[name] = value.clear
        elif value.digest != (value.default or ANYTHING):
            digests[name] = value.digest
    return (
        Raw(msgspec.json.encode(bound, order="sorted")) if bound else NOTHING,
        Raw(msgspec.json.encode(digests, order="sorted")) if digests or is_marked else NOTHING,
    )


class Lens(NamedTuple):
    """How one tool's reads become values."""

    memory: Memory
    redactor: Redactor
    reveal: str  # what `reveal=` was, on which a digest depends
    folders: Folders
    counts: Callable[[str], bool]  # whether a name is not ignored
    code: Code | None  # where that is compared

    def look(self, reach: Reach) -> Look:
        """At all but its rows, and at the code that the code's digest has missed."""
        parts = map(part_of, filter(syntax_of, reach.functions.values()))
        missed = {f"code of {n}": Value(digest) for n, digest in parts if not self._is_part(n)}
        values, seen = {n: v for n, v in missed.items() if self.counts(n)}, list[Seen]()
        values |= self._values([r for r in reach.reads.values() if not r.place.is_row], reach, seen)
        return Look(reach, values, seen, [], *encoded(values))

    def with_rows(self, look: Look, rows: list[Read]) -> Look:
        values = look.values | self._values(rows, look.reach, seen := list(look.seen))
        return Look(look.reach, values, seen, rows, *encoded(values))

    def _values(self, reads: list[Read], reach: Reach, seen: list[Seen]) -> dict[str, Value]:
        held = (r for r in reads if self.counts(r.place.name) and not reach.is_empty_memo(r.place))
        return {read.place.name: self._with_default(read, reach, seen) for read in held}

    def _with_default(self, read: Read, reach: Reach, seen: list[Seen]) -> Value:
        """What is as the source wrote it is left to the code's digest."""
        place, value = read.place, self._value(read, reach, seen)
        if place.literal:
            written = read._replace(place=Place(place.name, place.literal[0]))
            was = value if same(place.literal[0], place.value) else self._value(written, reach, [])
            is_covered = any(map(self._is_part, re.split(r"[.['\]]", place.name)))
            return value._replace(public=False, default=was.digest if is_covered else None)
        if form_of(place.value) in ("code", "namespace") or callable(place.value):
            is_named = not (place.public or place.is_row)
            return value._replace(default=_BACKEND + _short(place.label) if is_named else None)
        return value

    def _is_part(self, name: str) -> bool:
        """Whether the code's digest has it: by that name, with its module's, or inside another."""
        if not self.code or name == CLOCK.name:
            return True
        inner, parts = f"{name}.", self.code.parts
        return any(inner.startswith(f"{part}.") or part.endswith(f".{name}") for part in parts)

    def _value(self, read: Read, reach: Reach, seen: list[Seen]) -> Value:
        (place, extent, lax), view = read, reach.view
        value, label, form = place.value, place.label, form_of(place.value)
        if value is ABSENT:
            dummy = "0" if label.lower().endswith("port") else "a.b"
            absent = Value("absent", None, lax=lax or place.name.startswith(VARIABLE))
            return _HARMLESS if self._shown(label, dummy) == ANYTHING else absent
        if self.memory.in_world(value, place.slot) or _is_client(value):
            return _HARMLESS
        if extent == THERE and place.is_row:
            return Value("there")
        if is_scalar(value):
            is_run_id = place.root in reach.contexts and _FRAMEWORKS_ID.fullmatch(label)
            return _HARMLESS if is_run_id else self._scalar(place, lax=lax and value is None)
        kind = "" if place.name == "self" else _name_of(value)  # a stand-in may be a subclass
        if form == "namespace" or (form == "code" and not place.is_row) or extent == THERE:
            return Value(_BACKEND + _short(kind))
        if extent == FIELDS:
            seen.append({id(value): (value, held := view.contents(value))})
            keys = sorted(map(repr, fields_in(type(value), held)))
            return Value(_BACKEND + _short(repr([kind, keys])))
        key = label, self.folders.project, self.reveal
        make = functools.partial(self._digest, label, value, view, self.memory.in_world)
        digest, holders = self.memory.digest(value, view, key, make)
        seen.append(holders)
        return Value(_BACKEND + digest)

    def _scalar(self, place: Place, *, lax: bool) -> Value:
        """Redacted, and hashed if it is long or like a secret."""
        value, name, redactor = place.value, place.label.lstrip("_"), self.redactor
        # A token may be one that a tool gives out, and then keeps a placeholder of its own.
        if type(value) is str and "token" not in name.lower() and is_credential(name, value):
            redactor.learn(name, value)  # since it may come back in a reply
        clear = shown = self._shown(place.label, value)
        if type(shown) in (str, list) or redactor.rule_for(name):
            clear = redactor.tree({name: shown})[name]
        if shown == ANYTHING or (clear != shown and not redactor.rule_for(name)):
            return _HARMLESS
        text = repr(clear)
        if type(shown) is str and (shown.startswith("://") or place.name == CLOCK.name):
            return Value(_BACKEND + _short(text), "a URL")
        if len(text) > _LONGEST or any(is_credential("key", word) for word in text.split("'")):
            clear = f"sha256:{_short(ascii(clear))}"
        return Value(_short(repr(clear)), clear, place.public, lax=lax)

    def _shown(self, name: str, value: Any) -> Any:
        """A scalar as JSON, or `ANYTHING`."""
        kind, test = type(value), _test_of(name)
        if kind is tuple or kind is frozenset:
            items = [self._shown(name, item) for item in value]
            if items[:1] == [ANYTHING] and [*map(type, value)] == [str, int]:  # a host and a port
                return ANYTHING
            return items if kind is tuple else sorted(items, key=repr)
        if kind is int and value.bit_length() > 4096:  # Python refuses to write it in decimal
            return _short(hex(value))
        if test and test(value) and not self.redactor.revealed(name.lstrip("_")):
            return ANYTHING
        if (kind is int and -1e9 < value < 1e9) or (kind is str and _WORDS.fullmatch(value)):
            return value
        if _is_recent(value):
            return "a time in this process"
        if type(text := _as_json(value)) is not str:
            return text
        is_word = len(text) >= 20 and " " not in text and "://" not in text
        if _SERVER.fullmatch(text) or (is_word and not test and is_credential(name, value)):
            return ANYTHING
        if text.startswith((os.sep, "file:")):
            return _portable(text.removeprefix("file://"), self.folders.project)
        return _URL.sub("://", text).rstrip("/") if "://" in text else text

    def _digest(
        self, name: str, root: Any, view: View, skip: Callable[[Any], bool], seen: Seen
    ) -> str:
        """It owes nothing to addresses or to the hash seed. `seen` gets the holders in it."""
        numbers: dict[int, int] = {}
        pending: list[tuple[str, Any]] = []

        def token(name: str, value: Any) -> Any:
            if type(value) is CellType:
                seen[id(value)] = value, (held := view.contents(value))
                value = held.get(VALUE)
            if type(value) in PLAIN or is_scalar(value):  # Python may or may not share a tuple
                return type(value) is tuple, self._shown(name, value)
            if not is_holder(value) or skip(value) or _is_idle_mock(value):
                is_code = form_of(value) in ("namespace", "code")
                return _name_of(value) if is_code else (False, None)
            if numbers.setdefault(id(value), len(pending)) == len(pending):
                pending.append((name, value))
            return numbers[id(value)]

        def alone(member: Any) -> str:
            if is_scalar(member):
                return repr(token("", member))
            return self._digest("", member, view, lambda v: id(v) in numbers or skip(v), seen)

        parts = [token(name, root)]
        for label, holder in pending:
            seen[id(holder)] = holder, (held := view.contents(holder))
            parts.append("dict" if type(holder) is dict else _name_of(holder))
            cached = cached_names(type(holder))
            for key, value in held.items():
                if type(value) is Items:
                    items = (token(label, item) for item in value)
                    is_set = isinstance(holder, set | frozenset)
                    parts.append(sorted(map(alone, value)) if is_set else list(items))
                elif type(value) is not IfNamed and key not in cached:
                    own = key if type(key) is str and key != VALUE else label
                    parts += key if type(key) in PLAIN else alone(key), token(own, value)
        return _short(repr(parts))

    def differences(
        self, bound: Raw, digests: Raw, look: Look, args: Mapping[str, Any], *, earlier: bool
    ) -> Iterator[Difference]:
        """`earlier` accepts a file as it was until an earlier real call changed it."""
        try:
            clear = msgspec.json.decode(bound or b"{}", type=dict[str, Any])
            hashed = msgspec.json.decode(digests or b"{}", type=dict[str, str])
        except msgspec.ValidationError:
            raise CassetteError('"bound" must be an object, and "digests" one of texts.') from None
        for name, was in clear.items():
            now = look.values.get(name) or self.look_up(name, look, args, scalar=True)
            is_unknown = was is None and not digests and now.digest.startswith(_BACKEND)  # format 2
            is_same = now.digest == ANYTHING or repr(was) == repr(now.clear)
            # A later call may have shown that it is a secret.
            if not (is_same or is_unknown or self.redactor.hides(was, now.clear)):
                yield Difference(name, (was, now.clear))
        defaults = {n: v.default for n, v in look.values.items() if v.default and n not in clear}
        for name, was in (defaults | hashed).items() if digests else ():
            if name.startswith(FILE):
                holds = not self.counts(name) or self.folders.holds(name, was, earlier=earlier)
            else:
                is_scalar = not was.startswith(_BACKEND)
                now = look.values.get(name) or self.look_up(name, look, args, scalar=is_scalar)
                holds = now.matches(was)
            if not holds:
                yield Difference(name)

    def look_up(
        self, name: str, look: Look, args: Mapping[str, Any], *, scalar: bool = False
    ) -> Value:
        """A value that a line names and the look does not. What a client hides does not count."""
        reach = look.reach
        if not self.counts(name):
            return _HARMLESS
        if name.startswith(VARIABLE):
            variable = VARIABLES.at(name.removeprefix(VARIABLE), reach.view, name)
            return self._value(Read(variable, WHOLE), reach, [])
        if name in reach.shared:
            read = reach.resolved(reach.shared[name].read, args)
            if reach.is_empty_memo(read.place):
                return _HARMLESS
            return self._value(read, reach, [])._replace(public=False)
        # It may now be part of a whole, as format 2 named scalars more deeply.
        steps = name.split(".")
        ways = (".".join(steps[:size]) for size in range(len(steps), 0, -1))
        place = next(filter(None, map(reach.places.get, ways)), None)
        if not (scalar and place) or reach.is_empty_memo(place):
            return _HARMLESS
        if (value := place.value) is None and place.name != name:  # a guest, or no backend
            known = look.values.get(place.name, _HARMLESS)
            return _HARMLESS if known.lax else known
        for step in steps[place.name.count(".") + 1 :]:
            inside = {} if self.memory.in_world(value) else children_of(value, reach.view.contents)
            if (value := inside.get(step, ABSENT)) is ABSENT:
                return _HARMLESS
        return self._value(Read(Place(name, value, public=True), THERE), reach, [])


def _short(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]


@functools.lru_cache(maxsize=4096)
def _test_of(name: str) -> Callable[[Any], object] | None:
    """Which values under this name tell only where a tool works, as which run, or that it may."""
    if test := test_for(name):  # a dummy counts as a credential wherever the name leaves no doubt
        is_sure = test("dummy") or re.search(r"(?i)(token|_auth|^authorization)$", name)
        return lambda value: (
            is_credential(name, value) or (is_sure and isinstance(value, str | None))
        )
    name = name.lower().replace("-", "_").lstrip("_")
    if name in ("host", "hostname"):
        return lambda value: type(value) is str and " " not in value
    if name.endswith(("_host", "_hostname")):
        return lambda value: re.fullmatch(r"[\w-]+(\.[\w-]+)+", str(value))
    if name == "port" or name.endswith("_port"):
        return lambda value: str(value).isdigit()
    if re.search(rf"(^|_){_RUN_ID}$", name):
        return lambda value: re.search(_UUID, str(value))
    return None


def _portable(path: str, project: Path) -> str:
    """The same in every checkout, on every machine."""
    temporary = tempfile.gettempdir()
    folders = {sys.prefix: "<python>", str(project): ".", str(Path.home()): "~"}
    folders |= dict.fromkeys([temporary, os.path.realpath(temporary), "/tmp"], ANYTHING)
    nearest = max(filter(PurePath(path).is_relative_to, folders), key=len, default="")
    mark = folders.get(nearest, "")
    return mark if mark == ANYTHING else mark + path.removeprefix(nearest)


def _is_client(value: Any) -> bool:
    """Or a function that only fails, which stands for a backend that a replay must not reach."""
    form = form_of(value)
    if form == "opaque" or (form == "code" and not in_project(file_of(value))):
        return True
    if type(value) is not FunctionType or not (syntax := syntax_of(value)):
        return _is_idle_mock(value)
    return _only_fails(syntax[1])


@functools.cache
def _only_fails(function: Any) -> bool:
    last = function.body[-1] if isinstance(function.body, list) else function.body
    fails = ast.unparse(last).startswith(("raise", "assert False", "pytest.fail(", "1 / 0"))
    return fails and not any(isinstance(n, ast.Return | ast.Yield) for n in ast.walk(function))


def _is_idle_mock(value: Any) -> bool:
    return hasattr(type(value), "assert_called") and not View().contents(value)


def _name_of(value: Any) -> str:
    """What tells a function, a class or an object's class from another of its kind."""
    if type(value) is MethodType:
        return _name_of(value.__func__)
    if is_projects_function(value):
        return part_of(value)[1] if value.__name__ == "<lambda>" else value.__name__
    if (form := form_of(value)) in ("code", "opaque") and len(inner := wrapped_in(value)) == 1:
        return _name_of(inner[0])
    is_named = form == "namespace" or type(value) is FunctionType
    return str(value.__name__ if is_named else type(value).__name__)


def _is_recent(value: Any) -> bool:
    """A fraction that is not round may be a reading of the monotonic clock."""
    kind = type(value)
    if kind is str and _MOMENT.fullmatch(value):
        with suppress(ValueError):
            value = datetime.fromisoformat(value)
    if kind is float and value < 1e9:
        return round(value, 6) != value and is_in_life(value, MONOTONIC)
    if kind in (int, float):
        return 1e9 < value < 1e19 and any(is_in_life(value / unit) for unit in (1, 1e3, 1e6, 1e9))
    if not isinstance(value, datetime) or not 2000 < value.year < 3000:
        return False
    with suppress(Exception):  # its zone may be the user's own
        in_utc = value.replace(tzinfo=value.tzinfo or UTC)
        return is_in_life(value.timestamp()) or is_in_life(in_utc.timestamp())
    return False


def _as_json(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.name
    if value is None or type(value) is bool or (type(value) is int and abs(value) < 2**63):
        return value
    if type(value) is float and math.isfinite(value):
        return value
    if isinstance(value, datetime | time) and type(value.tzinfo) is not timezone:
        return f"{value.replace(tzinfo=None)} {getattr(value.tzinfo, 'key', '')}".rstrip()
    if isinstance(value, re.Pattern):
        return f"{value.pattern!a} {value.flags}"
    if type(value) is int and value.bit_length() > 2000:  # which `str` may refuse
        return hex(value)
    text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
