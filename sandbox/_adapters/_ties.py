"""Carrying a call's changes between a framework and the plain data that the core watches."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from sandbox._adapters._views import copied
from sandbox._protocols import Args

GONE: Any = object()


class NotReplayable:
    """It can't be stored, so a recording stops where a call has put one in a view."""


class Mirror:
    """Adds to `data` a copy of what only the framework's own methods may change.

    `read` and `put` are those, and `put` gets `GONE` for a key to remove.
    """

    def __init__(
        self, read: Callable[[], Mapping[str, Any]], put: Callable[[str, Any], object], data: Args
    ) -> None:
        self._read, self._put, self._fixed = read, put, dict(data)
        self.start, self.data = self.read(), data
        data.update(self.read())

    def read(self) -> Args:
        return self._fixed | {key: copied(value) for key, value in self._read().items()}

    def push(self, old: Args, new: Args) -> None:
        """Make in the framework the changes that lead from `old` to `new`."""
        if changed := _changed(old, new):
            _carry(old, new, now := self.read())
            for key in changed:
                self._put(key, now.get(key, GONE))

    def replay(self) -> None:
        self.push(self.start, self.data)

    @contextmanager
    def real(self, *, again: bool) -> Iterator[None]:
        """To catch up, a call runs on the context as it was, and leaves it as it is."""
        before = self.read()
        if again:
            self.push(before, self.start)
        try:
            yield
        finally:
            if again:
                self.push(self.read(), before)
            else:
                _carry(before, self.read(), self.data)


class Acts:
    """`data` has a list for each of a context's `methods`, of the calls that a tool made to it.

    Those of the methods in `replayed` are made again on replay. Any other stops a recording.
    """

    def __init__(self, context: Any, methods: list[str], replayed: tuple[str, ...]) -> None:
        self._context, self._replayed = context, replayed
        self.data: dict[str, list[Any]] = {name: [] for name in methods}

    def replay(self) -> None:
        for name, calls in self.data.items():
            for args, keywords in calls:
                getattr(self._context, name)(*args, **keywords)

    @contextmanager
    def real(self, *, again: bool) -> Iterator[None]:
        """A subclass sees the calls, also on the copies that a framework makes on the way."""
        kind = type(self._context)

        def watched(name: str) -> Callable[..., Any]:
            def method(context: Any, *args: Any, **keywords: Any) -> Any:
                caller = str(sys._getframe(1).f_globals.get("__name__"))
                if caller.partition(".")[0] != kind.__module__.partition(".")[0]:
                    if again:
                        return None
                    act = (args, keywords) if name in self._replayed else NotReplayable()
                    self.data[name].append(act)
                return getattr(kind, name)(context, *args, **keywords)

            return method

        members = {name: watched(name) for name in self.data} | {"__module__": kind.__module__}
        self._context.__class__ = type(kind.__name__, (kind,), members)
        try:
            yield
        finally:
            self._context.__class__ = kind


def _changed(old: Args, new: Args) -> list[str]:
    return [key for key in old | new if [old.get(key, GONE)] != [new.get(key, GONE)]]


def _carry(old: Args, new: Args, target: Args) -> None:
    """Only what differs is touched, since another call may have changed the rest."""
    for key in _changed(old, new):
        was, now, held = old.get(key), new.get(key), target.get(key)
        if key not in new:
            target.pop(key, None)
        elif type(was) is type(now) is type(held) is dict:
            _carry(was, now, held)
        elif type(was) is type(now) is type(held) is list and now[: len(was)] == was:
            held += copied(now[len(was) :])
        else:
            target[key] = copied(now)
