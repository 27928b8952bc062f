"""What trials must not use at once: a world, and the stopped clock."""

import os
import threading
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sandbox._core.sandbox import Session
from sandbox._errors import SandboxError, SandboxWarning
from sandbox._protocols import World, extras_of, is_world
from sandbox.suite._cases.case import WorldFactory
from sandbox.worlds import Worlds

_ONE_WORLD = (
    "The app seems to keep one setting for all its trials. Pass the suite the world itself, so "
    "that they take turns, or run them on processes."
)

_changed = threading.Condition()
_needs: list[object] = []  # what each open trial needs of the process, and all are equal
_lent: set[int] = set()
_neighbors: set["WorldSlot"] = set()  # those of threads that play at once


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


class WorldSlot:
    """A thread's own world, kept between trials since a reset costs far less than a new seeding.

    Its neighbors look at it while it is idle.
    """

    def __init__(self, *, has_neighbors: bool = False) -> None:
        self._has_neighbors = has_neighbors
        self._world: World | None = None
        self._key: Hashable = None
        self._session: Session | None = None  # the last to use it
        self._left_at: str | None = None  # its fingerprint after that session's last real call
        self._calls = 0  # those that are under way
        self._lock = threading.Lock()

    @contextmanager
    def lend(self, key: Hashable, given: World | WorldFactory | None) -> Iterator[World | None]:
        """`key` stands for a factory, whose own identity does not survive pickling."""
        if self._key != key:
            self.close()
        if given is None or is_world(given):
            yield given
            return
        if (world := self._world) is None:
            world = self._world = _build(given)
            self._key = key
            _neighbors.update([self] if self._has_neighbors else [])
        with _changed:
            if id(world) in _lent:
                raise SandboxError(
                    "The world= factory gave one world to two trials at once, so they would see "
                    "each other's writes. Build the world inside it, or pass the world itself."
                )
            _lent.add(id(world))
        try:
            yield world
        finally:
            _lent.remove(id(world))

    def use(self, session: Session | None) -> None:
        with self._lock:
            self._session, self._left_at = session, None

    @contextmanager
    def calling(self) -> Iterator[None]:
        """A real call. An app with one global setting sends all its calls to one world."""
        others = [other for other in list(_neighbors) if other._world is not self._world]
        for other in others if self._left_at else ():  # the first is a reset, before the agent
            if variable := _variable_for(other._world, self._world):
                raise SandboxError(f"${variable} names the world of another trial. {_ONE_WORLD}")
        with self._lock:
            self._calls += 1
        try:
            yield
        finally:
            with self._lock:
                self._calls -= 1
                before, self._left_at = self._left_at, self._look()
        for other in others if before and self._left_at == before else ():
            if session := other._disturbed():
                session.report(SandboxError(f"Another trial changed this world. {_ONE_WORLD}"))
                raise SandboxError(f"A call changed the world of another trial. {_ONE_WORLD}")

    def close(self) -> None:
        with _changed:
            world, self._world = self._world, None
        _neighbors.discard(self)
        self.use(None)
        try:
            extras_of(world).close()
        except Exception as error:  # the trials are worth more than the clean-up
            closing = f"Closing a {type(world).__name__} raised {type(error).__name__}"
            warnings.warn(f"{closing}, so it may have left data behind.", SandboxWarning, 2)

    def _disturbed(self) -> Session | None:
        with self._lock:
            if self._calls or not self._left_at or self._look() in (None, self._left_at):
                return None
            self._left_at = None
            return self._session

    def _look(self) -> str | None:
        with suppress(Exception):  # it may let only its own thread look
            if self._world is not None and self in _neighbors:
                return str(self._world.fingerprint())
        return None


def _build(factory: Any) -> World:
    if not is_world(world := factory()):
        raise SandboxError(
            f"The world= factory gave a {type(world).__name__}, which lacks reset() or "
            "fingerprint(). For plain state, write world=lambda: ObjectWorld(build_state)."
        )
    return world


def _variable_for(theirs: object, ours: object) -> str | None:
    addresses, variables = _addresses(theirs) - _addresses(ours), os.environ.copy()
    return next((name for at in addresses for name in variables if at in variables[name]), None)


def _addresses(world: object) -> set[str]:
    own = (getattr(world, name, None) for name in ("path", "url", "uri"))
    members = filter(is_world, vars(world).values()) if isinstance(world, Worlds) else ()
    found = {str(at) for at in own if isinstance(at, str | Path) and at}
    return found.union(*map(_addresses, members))
