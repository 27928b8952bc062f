"""Stopping the wall clock, for the whole process."""

import datetime as dt
import dis
import functools
import itertools
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any

from sandbox._errors import SandboxError
from sandbox._watch import hooks

_BEYOND_THE_TOOL = ("sandbox.", "asyncio.", "concurrent.")
_PATIENCE_NS = 10**9  # after which a loop that waits on the clock sees it run
_SIGNERS = (
    *("botocore.", "aiobotocore.", "minio.", "pymongo_auth_aws.", "azure.", "msal.", "oci."),
    *("google.auth.", "google.oauth2.", "google.cloud.storage.", "gcloud.aio.", "oauth2client."),
    *("oauthlib.", "authlib.oauth1.", "authlib.oauth2.rfc7523.", "github.Auth.", "oss2."),
    *("snowflake.connector.", "urllib3.", "OpenSSL.", "pymongo.ocsp_support."),
)
# An app's own tokens carry the pinned time, so these go by whoever calls them.
_FOR_THEIR_CALLER = {"jwt", "jose", "joserfc", "cryptography", "dateutil", "arrow", "pendulum"}
# What requests and httpx run a request's `auth=` in, whoever wrote that.
_AUTH_HOOKS = {"prepare_auth", "auth_flow", "sync_auth_flow", "async_auth_flow"}

_lock = threading.Lock()
holders: list[str] = []  # the instant, once for each sandbox that holds the clock there
_stopped = ExitStack()


def normalize(now: str | dt.date) -> str:
    """The instant in UTC, as a cassette stores it. A time with no zone means UTC."""
    try:
        moment = dt.datetime.fromisoformat(now.isoformat() if isinstance(now, dt.date) else now)
        moment = moment.replace(tzinfo=moment.tzinfo or dt.UTC).astimezone(dt.UTC)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(
            f'now={now!r} is not a time. Pass a datetime or ISO 8601 text: "2026-05-01T09:00Z".'
        ) from None
    return moment.isoformat().replace("+00:00", "Z")


def current() -> str | None:
    return next(iter(holders), None)


@contextmanager
def pinned(now: str | None) -> Iterator[None]:
    """Sandboxes that overlap share one stopped clock, which runs again when the last exits."""
    if now is None:
        yield
        return
    with _lock:
        if not holders:
            _stop(dt.datetime.fromisoformat(now))
        elif holders[0] != now:
            raise SandboxError(
                f"This sandbox pins the clock to {now}, but an open one holds it at {holders[0]}. "
                "A process has one clock: give both the same now=, or run them in processes."
            )
        holders.append(now)
    try:
        yield
    finally:
        with _lock:
            holders.pop()
            if not holders:
                _stopped.close()


def _stop(moment: dt.datetime) -> None:
    if dt.datetime.__name__ == "FakeDatetime":  # time-machine refuses to start under freezegun
        _stopped.enter_context(sys.modules["freezegun"].freeze_time(moment))
        return
    import time_machine  # it loads pytest where that is installed

    traveller: Any = _stopped.enter_context(time_machine.travel(moment, tick=False))
    stopped_at, real = traveller.time_ns, time_machine.escape_hatch.time.time_ns

    def read() -> int:
        reader = sys._getframe(1)
        return real() if _signs(reader) else int(stopped_at()) + _waited(reader)

    traveller.time_ns = read


def _signs(reader: FrameType | None) -> bool:
    """Whether a reading dates a request or a login, which its host checks by the real clock."""
    asks = True  # until a frame that does more than pass the question on
    for _ in range(6):
        if reader is None:
            break
        signs, passes_on = _role(str(reader.f_globals.get("__name__")))
        if (asks and signs) or reader.f_code.co_name in _AUTH_HOOKS:
            return True
        asks, reader = asks and passes_on, reader.f_back
    return False


@functools.cache
def _role(module: str) -> tuple[bool, bool]:
    package = module.partition(".")[0]
    passes_on = package in sys.stdlib_module_names or package in _FOR_THEIR_CALLER
    return f"{module}.".startswith(_SIGNERS), passes_on


def _waited(reader: FrameType) -> int:
    """How far the clock has run for a reader: not at all, unless it is a long wait's condition.

    A real call may poll until a deadline, which a stopped clock would never reach.
    """
    if (scope := hooks.current.get()) is None:
        return 0
    waits = scope.waits
    for frame, (span, _) in dict(waits).items():
        if frame.f_lasti not in span:  # it is done, and may be setting its next deadline
            waits.pop(frame, None)
    if not (waiter := _waiter(reader)):
        return 0
    waited = time.monotonic_ns() - waits.setdefault(waiter[0], (waiter[1], time.monotonic_ns()))[1]
    return waited if waited > _PATIENCE_NS else 0


def _waiter(reader: FrameType) -> tuple[FrameType, range] | None:
    """The frame and place of the `while` loop in which this reading is compared with something."""
    frame: FrameType | None = reader
    compared = False
    for _ in range(4):  # the reading and the comparison may each be in a helper
        if frame is None or str(frame.f_globals.get("__name__")).startswith(_BEYOND_THE_TOOL):
            break
        use, loop = _use_at(frame.f_code, frame.f_lasti)
        compared |= use == "compared"
        if compared and loop is not None:
            return (frame, loop) if loop else None
        if not compared and use != "returned":
            break
        frame = frame.f_back
    return None


@functools.lru_cache(1024)
def _use_at(code: CodeType, offset: int) -> tuple[str, range | None]:
    """What becomes of a call's value, and the innermost loop around it, which is empty if `for`."""
    steps = {step.offset: step for step in dis.get_instructions(code)}
    loops = [
        range(step.argval, at + 1)
        for at, step in steps.items()
        if "JUMP_BACKWARD" in step.opname and "INTERRUPT" not in step.opname
        if step.argval <= offset <= at
    ]
    loop = max(loops, key=lambda span: (span.start, span.stop), default=None)
    head = (steps[at].opname for at in loop or () if at in steps)
    if next((name for name in head if name != "EXTENDED_ARG"), "") in ("FOR_ITER", "GET_ANEXT"):
        loop = range(0)
    for step in itertools.islice((step for at, step in steps.items() if at > offset), 12):
        if step.opname == "COMPARE_OP" and step.argval not in ("==", "!="):
            return "compared", loop
        if step.opname == "RETURN_VALUE":
            return "returned", loop
        if "JUMP" in step.opname or step.opname in ("POP_TOP", "STORE_ATTR", "STORE_SUBSCR"):
            break
    return "kept", loop
