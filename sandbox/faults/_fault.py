"""What every fault is, and those that need not look inside a result."""

import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from sandbox._calls import Outcome

_Raised = BaseException | Callable[[], BaseException]


class Target(NamedTuple):
    """What a fault may know of the call that it hits."""

    tool: str
    stream: bool
    returns: Callable[[], Any]  # the return annotation, or `...`
    recorded: Callable[[], Iterable[Any]]  # this tool's results, the call's own first


@dataclass(frozen=True, slots=True)
class OnWire:
    """What a fault does to a request. A delay lasts the fault's own `_seconds`."""

    kind: Literal["timeout", "error", "status", "delay", "cut"]
    after: bool = False  # the server handles the request first
    code: int = 0
    retry_after: float | None = None
    bytes: int = 0  # of the body, before the connection breaks
    exc: _Raised | None = None  # the user's, in place of the client's own connection error


def _unchanged(outcome: Outcome, target: Target) -> Outcome:
    """No lambda, as a case's faults are pickled."""
    return outcome


@dataclass(frozen=True, repr=False)
class Fault:
    """One way to break a call or a request, made by a function of `sandbox.faults`.

    `name` is what `Step.faults` shows, and the `repr` is the code that makes the fault.
    """

    name: str
    _code: str
    # What the agent sees instead of an outcome, or that very object if nothing changes.
    _apply: Callable[[Outcome, Target], Outcome] = _unchanged
    _: KW_ONLY
    _replaces: bool = False  # the tool is not even asked
    _seconds: float = 0.0
    _request: OnWire | None = None  # unless it can't hit a request
    _then: Callable[..., object] | None = None  # to run once the call has answered

    def __repr__(self) -> str:
        return f"faults.{self.name}({self._code})"


def code(*values: object, **named: object) -> str:
    """Arguments as they would be typed, less the named ones that are `None` or `False`."""
    given = [("", value) for value in values]
    given += [(f"{name}=", v) for name, v in named.items() if v is not None and v is not False]
    return ", ".join(name + getattr(value, "__name__", repr(value)) for name, value in given)


def require_seconds(owner: str, seconds: object) -> None:
    if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
        raise ValueError(f"{owner} takes a number of seconds, 0 or more, not {seconds!r}.")


def require_function(owner: str, fn: object) -> None:
    if not callable(fn) or inspect.iscoroutinefunction(fn):
        raise TypeError(f"{owner} takes a function that is not async, not {fn!r}.")


def delay(seconds: float) -> Fault:
    """The call takes `seconds` longer. An async tool sleeps without blocking its loop."""
    require_seconds("delay", seconds)
    return Fault("delay", code(seconds), _seconds=seconds, _request=OnWire("delay", after=True))


def meanwhile(fn: Callable[..., object]) -> Fault:
    """The call answers, and then `fn()` changes the world, as under `box.arrange`.

    A function that takes an argument is given the run's world.
    """
    if not callable(fn):
        raise TypeError(f"meanwhile takes a function that changes the world, not {fn!r}.")
    return Fault("meanwhile", code(fn), _then=fn)


class RateLimitError(Exception):
    """What `rate_limit()` raises. `retry_after` is in seconds."""

    __module__ = "sandbox.faults"  # the name that saved traces keep

    def __init__(self, retry_after: float = 1.0) -> None:
        super().__init__(retry_after)
        self.retry_after = retry_after

    def __str__(self) -> str:
        return f"Rate limit exceeded. Retry after {self.retry_after:g} seconds."


def error(exc: BaseException | type[BaseException] | None = None, *, after: bool = False) -> Fault:
    """The call raises `exc`, by default a `RuntimeError`. A request loses its connection.

    With `after=True` the tool's effect happens first: the write lands and the reply is lost.
    """
    wire = OnWire("error", after, exc=exc)
    if exc is None:
        unavailable = partial(RuntimeError, "The tool failed: service unavailable.")
        return _failing("error", unavailable, wire)
    try:
        example = exc() if isinstance(exc, type) else exc
    except TypeError:
        raise TypeError(f"error takes an instance, as {code(exc)} needs arguments.") from None
    if not isinstance(example, BaseException):
        raise TypeError(f"error takes an exception, such as RuntimeError({exc!r}).")
    return _failing("error", exc, wire, exc)


def timeout(after: bool = False) -> Fault:
    """The call raises `TimeoutError` at once. With `after=True` its effect happens first."""
    timed_out = partial(TimeoutError, "The tool timed out.")
    return _failing("timeout", timed_out, OnWire("timeout", after))


def rate_limit(retry_after: float = 1.0, *, after: bool = False) -> Fault:
    """The call raises `RateLimitError`, which carries `retry_after`. A request gets a 429."""
    require_seconds("rate_limit", retry_after)
    make, wire = partial(RateLimitError, retry_after), OnWire("status", after, 429, retry_after)
    return _failing("rate_limit", make, wire, retry_after=retry_after)


def status(code: int, *, retry_after: float | None = None, after: bool = False) -> Fault:
    """For `box.inject_http`: the reply has this status, and a body that an SDK raises on.

    `retry_after` is sent as that header. With `after=True` the server handles the request first.
    """
    if not isinstance(code, int) or not 400 <= code <= 599:
        raise ValueError(f"status takes the code of an HTTP error, 400 to 599, not {code!r}.")
    require_seconds("retry_after=", retry_after or 0)
    wire = OnWire("status", after, int(code), retry_after)
    return _failing("status", RuntimeError, wire, wire.code, retry_after=retry_after)


def _failing(name: str, exc: _Raised, wire: OnWire, *values: object, **named: object) -> Fault:
    if not isinstance(after := wire.after, bool):  # `timeout(5)` would let the write land
        raise TypeError(
            f"{name} takes after=True or False, not {after!r}. To make a call slow, inject "
            "faults.delay(seconds)."
        )
    typed = code(*values, **named, after=after)
    return Fault(name, typed, partial(_fail, exc), _replaces=not after, _request=wire)


def _fail(exc: _Raised, outcome: Outcome, target: Target) -> Outcome:
    # One instance raised again would drag its old traceback along.
    error = exc.with_traceback(None) if isinstance(exc, BaseException) else exc()
    return Outcome([] if target.stream else None, error, injected=True)
