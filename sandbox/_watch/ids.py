"""Making the ids and random numbers that a real tool draws the same each time it is run."""

import random
import re
import sys
import threading
from typing import Any

import msgspec

from sandbox._errors import SandboxError
from sandbox._inspect.project import in_project
from sandbox._watch.hooks import Hooks, Real, callers, current

__tracebackhide__ = True

# The time in an id where the clock is not pinned: 2037, so that it sorts after a seed's own ids.
_NO_CLOCK = 2_114_380_800

_FEW = 64  # marks, past which it is quicker to look up each piece of the data
_SOURCES = {"random", "uuid", "bson.objectid"}
# These draw for their sessions, requests and spans, which must differ from every other's.
_DRIVERS = re.compile(
    r"(?:sandbox|pymongo(?!.*(?:collection|bulk))|psycopg\w*|asyncpg|redis|kombu"
    r"|celery|urllib3|requests\w*|httpx\d?|httpcore\d?|aiohttp|websockets?|dns|grpc|filelock"
    r"|openai|anthropic|stripe|botocore|boto3|azure|google|mcp|tenacity|backoff|stamina"
    r"|sentry_sdk|opentelemetry|ddtrace|logfire|langfuse|langsmith|posthog|agents\.tracing"
    r"|langchain_core\.(?:callbacks|tracers|runnables)|langgraph)(?:\.|$)"
)


class Pinned(msgspec.Struct):
    """The draws of one real call."""

    call: Any  # which says whether it is still `running`
    tool: str
    seed: bytes
    depth: int  # how many writes came before it
    clock: float | None  # where that is stopped
    seeded: bool = False  # the tool chose a sequence for itself
    marks: set[bytes] = set()  # pieces of the ids, by which to know them on their way out
    _sizes: set[int] = set()
    _streams: dict[str, random.Random] = {}
    _serial: int = 0

    @property
    def now(self) -> float:
        return self.clock or _NO_CLOCK

    def stream(self, name: str) -> random.Random:
        with _lock:
            if name not in self._streams:
                self._streams[name] = random.Random(self.seed + name.encode())
            return self._streams[name]

    def serial(self) -> int:
        """62 bits that rise from draw to draw and from write to write, as ids made in time do."""
        stream = self.stream("serial")
        with _lock:
            self._serial = (self._serial or self.depth << 42 | stream.getrandbits(41)) + 1
            return self._serial

    def mark(self, piece: bytes) -> None:
        with _lock:
            self.marks |= {piece, piece.hex().encode(), piece.hex().upper().encode()}
            self._sizes |= {len(piece), 2 * len(piece)}

    def has_drawn(self, text: bytes) -> bool:
        with _lock:
            if len(self.marks) <= _FEW:
                return any(mark in text for mark in self.marks)
            pieces = (text[at : at + size] for size in self._sizes for at in range(len(text)))
            return not self.marks.isdisjoint(pieces)


_lock = threading.Lock()
hooks = Hooks()


def leaving(data: object, doing: str) -> SandboxError | None:
    """The error, if data on its way out of the world holds an id that was pinned for this call."""
    draws = (scope := current.get()) and scope.ids
    if not draws or not draws.marks:
        return None
    text = data if isinstance(data, bytes) else ascii(data).encode()
    if not draws.has_drawn(text):
        return None
    return SandboxError(
        f"{draws.tool} was stopped as it {doing} with an id that it had just generated. Ids are "
        "pinned so that a write can be run again, and outside the world this one would repeat "
        f'from run to run, as an idempotency key must not. Pass external="{draws.tool}" to wrap(), '
        "which gives the tool fresh ids; or, if a repeated id does no harm there, "
        "Sandbox(pin_random=False)."
    )


def _drawer() -> tuple[Pinned, str] | None:
    """The call that is drawing, and the module that asks for it, if the draw is to be pinned."""
    draws = (scope := current.get()) and scope.ids
    if not draws or not draws.call.running:
        return None
    module, frame = next(each for each in callers() if each[0] not in _SOURCES)
    is_driver = _DRIVERS.match(module) and not in_project(frame.f_code.co_filename)
    if is_driver or module.partition(".")[0] in sys.stdlib_module_names:
        return None
    return draws, module


def _called_by(function: str) -> bool:
    module, frame = next(callers())
    return module == "uuid" and frame.f_code.co_name == function


@hooks.on("os", "urandom")
def _uuid4(real: Real, size: int, /) -> Any:
    """Hooked from beneath, since most code holds `uuid4` itself."""
    if not (current.get() and _called_by("uuid4") and (drawer := _drawer())):
        return real(size)
    draws, module = drawer
    drawn = draws.stream(f"uuid {module}").randbytes(size)
    draws.mark(drawn[:4])  # many ids are cut short
    draws.mark(drawn[-6:])
    return drawn


@hooks.on("uuid", "UUID._from_int")
def _uuid7(real: Real, value: int, /) -> Any:
    if _called_by("uuid7") and (drawer := _drawer()):
        draws = drawer[0]
        value = int(draws.now * 1000) << 80 | 7 << 76 | 2 << 62 | draws.serial()
        draws.mark(value.to_bytes(16)[-6:-1])
    return real(value)


@hooks.on("bson.objectid", "ObjectId.__init__")
def _object_id(real: Real, instance: Any, /, oid: Any = None) -> Any:
    if oid is None and (drawer := _drawer()):
        draws = drawer[0]
        oid = int(draws.now).to_bytes(4) + draws.serial().to_bytes(8)
        draws.mark(oid[:-1])
    return real(instance, oid)


# The module's other functions are methods of `_inst`, and draw through these two.
@hooks.on("random", "random", "getrandbits", "_inst.random", "_inst.getrandbits")
@hooks.on("random", "gauss")  # it would keep a spare number for the next caller
def _random(real: Real, /, *args: Any, **kwargs: Any) -> Any:
    drawer = _drawer()
    method = getattr(real, "__name__", "")
    if not drawer or drawer[0].seeded or not hasattr(random.Random, method):
        return real(*args, **kwargs)
    return getattr(drawer[0].stream(f"random {drawer[1]}"), method)(*args, **kwargs)


@hooks.on("random", "seed", "setstate")
def _seed(real: Real, /, *args: Any, **kwargs: Any) -> Any:
    if drawer := _drawer():
        drawer[0].seeded = any(given is not None for given in (*args[:1], *kwargs.values()))
    return real(*args, **kwargs)
