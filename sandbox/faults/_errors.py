"""Faults that raise."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from sandbox._values.calls import Outcome
from sandbox.faults._fault import Fault, Target, code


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
    exc: BaseException | Callable[[], BaseException]

    def _apply(self, outcome: Outcome, target: Target) -> Outcome:
        # One instance raised again would drag its old traceback along.
        error = self.exc.with_traceback(None) if isinstance(self.exc, BaseException) else self.exc()
        return Outcome([] if target.stream else None, error, injected=True)


def error(exc: BaseException | type[BaseException] | None = None, *, after: bool = False) -> Fault:
    """The call raises `exc`, by default a `RuntimeError`.

    With `after=True` the tool's effect happens first: the write lands and the reply is lost.
    """
    if exc is None:
        make = partial(RuntimeError, "The tool failed: service unavailable.")
        return _Error("error", code(after=after), make, _replaces=not after)
    if not isinstance(exc() if isinstance(exc, type) else exc, BaseException):
        raise TypeError(f"error takes an exception, such as RuntimeError({exc!r}).")
    return _Error("error", code(exc, after=after), exc, _replaces=not after)


def timeout(after: bool = False) -> Fault:
    """The call raises `TimeoutError` at once. With `after=True` its effect happens first."""
    make = partial(TimeoutError, "The tool timed out.")
    return _Error("timeout", code(after=after), make, _replaces=not after)


def rate_limit(retry_after: float = 1.0, *, after: bool = False) -> Fault:
    """The call raises `RateLimitError`, which carries `retry_after`."""
    make = partial(RateLimitError, retry_after)
    return _Error(
        "rate_limit", code(retry_after=retry_after, after=after), make, _replaces=not after
    )
