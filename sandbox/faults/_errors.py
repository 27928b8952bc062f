"""Faults that raise."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from sandbox._calls import Outcome
from sandbox.faults._fault import Fault, Target, code, require_seconds

_Raised = BaseException | Callable[[], BaseException]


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
    if exc is None:
        return _raising(
            "error", partial(RuntimeError, "The tool failed: service unavailable."), after
        )
    try:
        example = exc() if isinstance(exc, type) else exc
    except TypeError:
        raise TypeError(f"error takes an instance, as {code(exc)} needs arguments.") from None
    if not isinstance(example, BaseException):
        raise TypeError(f"error takes an exception, such as RuntimeError({exc!r}).")
    return _raising("error", exc, after, exc)


def timeout(after: bool = False) -> Fault:
    """The call raises `TimeoutError` at once. With `after=True` its effect happens first."""
    return _raising("timeout", partial(TimeoutError, "The tool timed out."), after)


def rate_limit(retry_after: float = 1.0, *, after: bool = False) -> Fault:
    """The call raises `RateLimitError`, which carries `retry_after`."""
    require_seconds("rate_limit", retry_after)
    make = partial(RateLimitError, retry_after)
    return _raising("rate_limit", make, after, retry_after=retry_after)


def _raising(name: str, exc: _Raised, after: bool, *values: object, **named: object) -> Fault:
    if not isinstance(after, bool):  # `timeout(5)` would let the write land
        raise TypeError(
            f"{name} takes after=True or False, not {after!r}. To make a call slow, inject "
            "faults.delay(seconds)."
        )
    return _Error(name, code(*values, **named, after=after), exc, _replaces=not after)
