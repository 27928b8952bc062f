"""What every fault is, and those that need not look inside a result."""

import copy
import inspect
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from sandbox._calls import Outcome
from sandbox._errors import SandboxError

_Raised = BaseException | Callable[[], BaseException]


@dataclass(frozen=True, slots=True)
class Target:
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


@dataclass(frozen=True, repr=False)
class Fault:
    """One way to break a call or a request, made by a function of `sandbox.faults`.

    `name` is what `Step.faults` shows, and the `repr` is the code that makes the fault.
    """

    name: str
    _code: str
    _replaces: bool = field(default=False, kw_only=True)  # the tool is not even asked
    _seconds: float = field(default=0.0, kw_only=True)
    _request: OnWire | None = field(default=None, kw_only=True)  # unless it can't hit a request
    _then: Callable[[], object] | None = field(default=None, kw_only=True)  # run after the call

    def _apply(self, outcome: Outcome, target: Target) -> Outcome:
        """What the agent sees instead of `outcome`, or that very object if nothing changes."""
        return outcome

    def __repr__(self) -> str:
        return f"faults.{self.name}({self._code})"


def code(*values: object, **named: object) -> str:
    """Arguments as they would be typed, less those that are `None` or `False`."""
    parts = [_spell(value) for value in values]
    parts += [f"{k}={_spell(v)}" for k, v in named.items() if v is not None and v is not False]
    return ", ".join(parts)


def _spell(value: object) -> str:
    return getattr(value, "__name__", repr(value))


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


def meanwhile(fn: Callable[[], object]) -> Fault:
    """The call answers, and then `fn()` changes the world, as under `box.arrange`."""
    if not callable(fn):
        raise TypeError(f"meanwhile takes a function that changes the world, not {fn!r}.")
    return Fault("meanwhile", code(fn), _then=fn)


@dataclass(frozen=True, repr=False)
class Rewrite(Fault):
    fn: Callable[[Any], Any]

    def _apply(self, outcome: Outcome, target: Target) -> Outcome:
        if outcome.error is not None and not target.stream:
            return outcome
        try:
            result = self.fn(copy.deepcopy(outcome.result))
            if target.stream:
                result = list(result)
        except Exception as error:
            raise SandboxError(
                f"{self!r} raised {error!r} on a result of {target.tool}. Fix that function; "
                "to make the call fail, inject faults.error()."
            ) from error
        return outcome if _same(result, outcome.result) else replace(outcome, result=result)


def _same(ours: Any, theirs: Any) -> bool:
    with suppress(ValueError):  # an array's `==` has no single truth
        # `1 == True`, but they don't print alike.
        return type(ours) is type(theirs) and repr(ours) == repr(theirs) and bool(ours == theirs)
    return False


def rewrite(fn: Callable[[Any], Any]) -> Fault:
    """The agent sees `fn(result)`. For a stream, `fn` gets and gives the list of items."""
    require_function("rewrite", fn)
    return Rewrite("rewrite", code(fn), fn)


class RateLimitError(Exception):
    """What `rate_limit()` raises. `retry_after` is in seconds."""

    __module__ = "sandbox.faults"  # the name that saved traces keep

    def __init__(self, retry_after: float = 1.0) -> None:
        super().__init__(retry_after)
        self.retry_after = retry_after

    def __str__(self) -> str:
        return f"Rate limit exceeded. Retry after {self.retry_after:g} seconds."


@dataclass(frozen=True, repr=False)
class _Error(Fault):
    exc: _Raised

    def _apply(self, outcome: Outcome, target: Target) -> Outcome:
        # One instance raised again would drag its old traceback along.
        error = self.exc.with_traceback(None) if isinstance(self.exc, BaseException) else self.exc()
        return Outcome([] if target.stream else None, error, injected=True)


def error(exc: BaseException | type[BaseException] | None = None, *, after: bool = False) -> Fault:
    """The call raises `exc`, by default a `RuntimeError`.

    With `after=True` the tool's effect happens first: the write lands and the reply is lost.
    """
    try:
        example = exc() if isinstance(exc, type) else exc
    except TypeError:
        raise TypeError(f"error takes an instance, as {code(exc)} needs arguments.") from None
    if not isinstance(example, BaseException | None):
        raise TypeError(f"error takes an exception, such as RuntimeError({exc!r}).")
    wire = OnWire("error", after, exc=exc)
    if exc is None:
        unavailable = partial(RuntimeError, "The tool failed: service unavailable.")
        return _raising("error", unavailable, wire)
    return _raising("error", exc, wire, exc)


def timeout(after: bool = False) -> Fault:
    """The call raises `TimeoutError` at once. With `after=True` its effect happens first."""
    timed_out = partial(TimeoutError, "The tool timed out.")
    return _raising("timeout", timed_out, OnWire("timeout", after))


def rate_limit(retry_after: float = 1.0, *, after: bool = False) -> Fault:
    """The call raises `RateLimitError`, which carries `retry_after`. A request gets a 429."""
    require_seconds("rate_limit", retry_after)
    make, wire = partial(RateLimitError, retry_after), OnWire("status", after, 429, retry_after)
    return _raising("rate_limit", make, wire, retry_after=retry_after)


def status(code: int, *, retry_after: float | None = None, after: bool = False) -> Fault:
    """For `box.inject_http`: the reply has this status, and a body that an SDK raises on.

    `retry_after` is sent as that header. With `after=True` the server handles the request first.
    """
    if not isinstance(code, int) or not 400 <= code <= 599:
        raise ValueError(f"status takes the code of an HTTP error, 400 to 599, not {code!r}.")
    if retry_after is not None:
        require_seconds("retry_after=", retry_after)
    wire = OnWire("status", after, int(code), retry_after)
    return _raising("status", RuntimeError, wire, wire.code, retry_after=retry_after)


def _raising(name: str, exc: _Raised, wire: OnWire, *values: object, **named: object) -> Fault:
    if not isinstance(after := wire.after, bool):  # `timeout(5)` would let the write land
        raise TypeError(
            f"{name} takes after=True or False, not {after!r}. To make a call slow, inject "
            "faults.delay(seconds)."
        )
    return _Error(
        name, code(*values, **named, after=after), exc, _replaces=not after, _request=wire
    )
