"""Stopping the wall clock, for the whole process."""

import datetime as dt
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from sandbox._errors import SandboxError

_lock = threading.Lock()
_holders: list[str] = []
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
    return next(iter(_holders), None)


@contextmanager
def pinned(now: str | None) -> Iterator[None]:
    """Sandboxes that overlap share one stopped clock, which runs again when the last exits."""
    if now is None:
        yield
        return
    with _lock:
        if not _holders:
            _stopped.enter_context(_stop(dt.datetime.fromisoformat(now)))
        elif _holders[0] != now:
            raise SandboxError(
                f"This sandbox pins the clock to {now}, but an open one holds it at {_holders[0]}. "
                "A process has one clock: give both the same now=, or run them in processes."
            )
        _holders.append(now)
    try:
        yield
    finally:
        with _lock:
            _holders.pop()
            if not _holders:
                _stopped.close()


def _stop(moment: dt.datetime) -> AbstractContextManager[Any]:
    if dt.datetime.__name__ == "FakeDatetime":  # time-machine refuses to start under freezegun
        freezer: AbstractContextManager[Any] = sys.modules["freezegun"].freeze_time(moment)
        return freezer
    import time_machine  # it loads pytest where that is installed

    return time_machine.travel(moment, tick=False)
