"""A value as a cassette holds it: in clear or as a digest, less what is known to be harmless."""

import functools
import hashlib
import math
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timezone
from datetime import time as time_of_day
from enum import Enum
from pathlib import Path, PurePath
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

from sandbox._inspect.project import in_project
from sandbox._protocols import IfNamed
from sandbox._redaction import Redactor, is_credential
from sandbox._redaction.names import test_for
from sandbox._watch.code import part_of, wrapped_in
from sandbox._watch.snapshot import (
    CACHED,
    ITEMS,
    PLAIN,
    VALUE,
    Contents,
    Items,
    View,
    form_of,
)

ANYTHING = "*"  # a harmless value, which matches any other
Seen = dict[int, tuple[Any, Contents]]  # each holder in a digest, with what it held

_UUID = r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}"
_RUN_ID = (
    r"(run|call|tool_use|trace|span|request|correlation|invocation|thread|session|conversation)_?id"
)
_URL = re.compile(r"([a-z][\w+.-]*)://[^/?#\s]*", re.IGNORECASE)
_SERVER = re.compile(
    r"(postgres|mysql|mariadb|mssql|mongodb|redis|valkey|amqp|sqlite)[\w+]*://.*|:memory:|localhost"
    r"|127\.0\.0\.1|0\.0\.0\.0|::1|(localhost|[\w-]+(\.[\w-]+)+):\d{2,5}"
)
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d\S{0,16}")
_LONGEST, _MAX_ITEMS = 200, 32


def _age() -> float:
    """The seconds since this process began, or at least those that it has computed for."""
    with suppress(OSError):
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        return float(Path("/proc/uptime").read_text().split()[0]) - ticks / os.sysconf("SC_CLK_TCK")
    return time.process_time()


# No library that freezes time has a stand-in for os.times().
_UP, _WALL, _MONOTONIC, _AGE = os.times().elapsed, time.time(), time.monotonic(), _age()


def _is_in_life(seconds: float, clock: float = _WALL) -> bool:
    return -_AGE - 2 <= seconds - clock <= os.times().elapsed - _UP + 2


def frozen_time() -> str | None:
    """The minute at which a test has stopped the clock."""
    travel = getattr(sys.modules.get("time_machine"), "escape_hatch", None)
    is_fake = time.time.__name__ == "fake_time" or (travel and travel.is_travelling())
    if not is_fake or _is_in_life(time.time()):
        return None
    return sys.intern(time.strftime("%Y-%m-%d %H:%M", time.gmtime(time.time())))


def is_scalar(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return len(value) <= _MAX_ITEMS and all(map(is_scalar, value))
    return form_of(value) == "scalar"


def short(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]


def _is_incidental(name: str, value: Any) -> bool:
    """Whether it tells only where, or as which run, a tool works."""
    text = os.fspath(value) if isinstance(value, PurePath) else value
    if type(text) is str and (_SERVER.fullmatch(text) or text.startswith(_temporary())):
        return True
    return bool((test := _test_of(name)) and test(value))


@functools.cache
def _temporary() -> tuple[str, ...]:
    folder = tempfile.gettempdir()
    return folder + os.sep, os.path.realpath(folder) + os.sep, "/tmp/", f"file://{folder}"


@functools.lru_cache(maxsize=4096)
def _test_of(name: str) -> Callable[[Any], object] | None:
    name = name.lower().lstrip("_")
    if name in ("host", "hostname"):
        return lambda value: type(value) is str and " " not in value
    if name.endswith(("_host", "_hostname")):
        return lambda value: re.fullmatch(r"[\w-]+(\.[\w-]+)+", str(value))
    if name == "port" or name.endswith("_port"):
        return lambda value: str(value).isdigit()
    if re.search(rf"(^|_){_RUN_ID}$", name):
        return lambda value: re.search(_UUID, str(value))
    return None


class Masks(NamedTuple):
    """`root` is the project's folder, which differs from one checkout to the next."""

    redactor: Redactor
    root: str
    reveal: str  # what `reveal=` was, on which a digest depends

    def shown(self, name: str, value: Any, *, injected: bool = False) -> Any:
        """A scalar as JSON, or `ANYTHING`."""
        if type(value) in (tuple, frozenset):
            items = [self.shown(name, item) for item in value]
            return items if type(value) is tuple else sorted(items, key=repr)
        if _is_incidental(name, value) or self.is_credential(name, value):
            return ANYTHING
        if injected and re.fullmatch(rf"(\w+_)?{_RUN_ID}|checkpoint_\w+", name.lower()):
            return ANYTHING
        if _is_recent(value):
            return "a time in this process"
        if type(shown := _as_json(value)) is not str:
            return shown
        if "://" in shown:
            return _URL.sub("://", shown).rstrip("/")
        if shown.startswith(os.sep):
            for folder, mark in (sys.prefix, "<python>"), (self.root, "."), (str(Path.home()), "~"):
                shown = re.sub(rf"^{re.escape(folder)}(?=/|$)", mark, shown)
        return shown

    def in_clear(self, name: str, shown: Any) -> Any:
        """Redacted, and hashed if long or like a secret. `ANYTHING` if none of it may be kept."""
        redacted = self.redactor.tree({name: shown})[name]
        if redacted != shown and not self.redactor.rule_for(name):
            return ANYTHING
        words = repr(redacted).split("'")
        is_plain = len(repr(redacted)) <= _LONGEST and not any(
            is_credential("key", w) for w in words
        )
        return redacted if is_plain else f"sha256:{short(ascii(redacted))}"

    def is_credential(self, name: str, value: Any) -> bool:
        """A dummy counts as one wherever the name leaves no doubt."""
        if test := test_for(name):
            is_sure = test("dummy") or name.lower().endswith(("token", "_auth"))
            is_one = is_credential(name, value) or (is_sure and type(value) in (str, type(None)))
            return is_one and not self.redactor.revealed(name.lstrip("_"))
        is_word = type(value) is str and len(value) >= 20 and " " not in value
        return is_word and "://" not in value and is_credential(name, value)

    def digest(
        self, name: str, root: Any, view: View, skip: Callable[[Any], bool], seen: Seen
    ) -> str:
        """It owes nothing to addresses or to the hash seed. `seen` gets the holders in it."""
        numbers: dict[int, int] = {}
        pending: list[tuple[str, Any]] = []

        def token(name: str, value: Any) -> Any:
            if type(value) is CellType:
                seen[id(value)] = value, view.contents(value)
                value = seen[id(value)][1].get(VALUE)
            if type(value) in PLAIN or (form := form_of(value)) == "scalar":
                return self.shown(name, value)
            if form in ("opaque", "namespace") or type(value) is CACHED or skip(value):
                return name_of(value) if form in ("namespace", "code") else None
            if type(value) is tuple and is_scalar(value):  # which Python may or may not share
                return (self.shown(name, value),)
            if id(value) not in numbers:
                numbers[id(value)] = len(pending)
                pending.append((name, value))
            return [numbers[id(value)]]

        def alone(member: Any) -> str:
            if is_scalar(member):
                return repr(token("", member))
            inner = {id(holder) for _, holder in pending}
            return self.digest("", member, view, lambda v: id(v) in inner or skip(v), seen)

        parts = [token(name, root)]
        for label, holder in pending:
            seen[id(holder)] = holder, (held := view.contents(holder))
            parts.append(name_of(holder))
            for key, value in held.items():
                if type(value) is IfNamed:
                    continue
                if key != ITEMS or type(value) is not Items:
                    own = key if type(key) is str and key != VALUE else label
                    parts += key if type(key) in PLAIN else alone(key), token(own, value)
                elif isinstance(holder, set | frozenset):
                    parts.append(sorted(map(alone, value)))
                else:
                    parts.append([token(label, item) for item in value])
        return short(repr(parts))


def name_of(value: Any) -> str:
    """What tells a function, a class or an object's class from another of its kind."""
    while inner := _behind(value):
        value = inner
    if type(value) is FunctionType:
        is_lambda = value.__name__ == "<lambda>" and in_project(value.__code__.co_filename)
        return part_of(value)[1] if is_lambda else value.__name__
    return str(value.__name__ if form_of(value) == "namespace" else type(value).__name__)


def _behind(wrapper: Any) -> Any:
    if type(wrapper) is MethodType:
        return wrapper.__func__
    is_ours = type(wrapper) is FunctionType and in_project(wrapper.__code__.co_filename)
    inner = [] if is_ours or form_of(wrapper) not in ("code", "opaque") else wrapped_in(wrapper)
    return inner[0] if len(inner) == 1 else None


def _is_recent(value: Any) -> bool:
    """A fraction that is not round may be a reading of the monotonic clock."""
    kind = type(value)
    if kind is str and _MOMENT.fullmatch(value):
        with suppress(ValueError):
            value = datetime.fromisoformat(value)
    if kind is float and value < 1e9:
        return round(value, 6) != value and _is_in_life(value, _MONOTONIC)
    if kind in (int, float):
        return 1e9 < value < 1e19 and any(_is_in_life(value / unit) for unit in (1, 1e3, 1e6, 1e9))
    if not isinstance(value, datetime) or not 2000 < value.year < 3000:
        return False
    with suppress(Exception):  # its zone may be the user's own
        return any(
            _is_in_life(v.timestamp()) for v in (value, value.replace(tzinfo=value.tzinfo or UTC))
        )
    return False


def _as_json(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.name
    if value is None or type(value) is bool or (type(value) is int and abs(value) < 2**63):
        return value
    if type(value) is float and math.isfinite(value):
        return value
    if isinstance(value, datetime | time_of_day) and type(value.tzinfo) is not timezone:
        return f"{value.replace(tzinfo=None)} {getattr(value.tzinfo, 'key', '')}".rstrip()
    if isinstance(value, re.Pattern):
        return f"{value.pattern!a} {value.flags}"
    if type(value) is int and value.bit_length() > 2000:  # which `str` may refuse
        return hex(value)
    text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
