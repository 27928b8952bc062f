"""Taking turns with what a whole process shares: the stopped clock and the HTTP patches."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_changed = threading.Condition()
_needs: list[object] = []  # what each open trial needs, and all are equal


@contextmanager
def process_turn(now: str | None, *, alone: bool) -> Iterator[None]:
    """Trials overlap only if they agree on the clock, and none has to be `alone`."""
    need = object() if alone else now
    with _changed:
        _changed.wait_for(lambda: not _needs or _needs[0] == need)
        _needs.append(need)
    try:
        yield
    finally:
        with _changed:
            _needs.pop()
            _changed.notify_all()
