"""What trials must not use at once: a world, the stopped clock and the HTTP patches."""

import os
import threading
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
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
_watched: set["KeptWorld"] = set()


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


@dataclass(eq=False)
class KeptWorld:
    """A world that a factory built for one thread. Other threads look at it while it is idle."""

    world: World
    key: Hashable
    session: Session | None = None  # the last to use it
    _left_at: str | None = None  # its fingerprint after that session's last real call
    _calls: int = 0  # those that are under way
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @contextmanager
    def calling(self) -> Iterator[None]:
        """A real call. An app with one global setting sends all its calls to one world."""
        watched = list(_watched)
        others = [other for other in watched if other.world is not self.world]
        for other in others if self._left_at else ():  # the first is a reset, before the agent
            if variable := _variable_for(other.world, self.world):
                raise SandboxError(f"${variable} names the world of another trial. {_ONE_WORLD}")
        with self._lock:
            self._calls += 1
        try:
            yield
        finally:
            with self._lock:
                self._calls -= 1
                before, self._left_at = self._left_at, self._look() if self in watched else None
        for other in others if before and self._left_at == before else ():
            if session := other._disturbed():
                session.report(SandboxError(f"Another trial changed this world. {_ONE_WORLD}"))
                raise SandboxError(f"A call changed the world of another trial. {_ONE_WORLD}")

    def use(self, session: Session | None) -> None:
        with self._lock:
            self.session, self._left_at = session, None

    def _disturbed(self) -> Session | None:
        with self._lock:
            if self._calls or not self._left_at or self._look() in (None, self._left_at):
                return None
            self._left_at = None
            return self.session

    def _look(self) -> str | None:
        with suppress(Exception):  # it may let only its own thread look
            return str(self.world.fingerprint())
        return None

    def close(self) -> None:
        self.use(None)
        _watched.discard(self)
        try:
            extras_of(self.world).close()
        except Exception as error:  # the trials are worth more than the clean-up
            warnings.warn(
                f"Closing a {type(self.world).__name__} raised {type(error).__name__}, so it may "
                "have left data behind.",
                SandboxWarning,
                stacklevel=2,
            )


class WorldSlot:
    """One thread's world, kept between trials since a reset costs far less than a new seeding."""

    def __init__(self) -> None:
        self.has_neighbors = False  # whether other threads play trials too
        self.kept: KeptWorld | None = None

    @contextmanager
    def lend(self, key: Hashable, given: World | WorldFactory | None) -> Iterator[World | None]:
        """`key` stands for a factory, whose own identity does not survive pickling."""
        if self.kept and self.kept.key != key:
            self.close()
        if given is None or is_world(given):
            yield given
            return
        if self.kept is None:
            self.kept = KeptWorld(_build(given), key)
            if self.has_neighbors:
                _watched.add(self.kept)
        world = self.kept.world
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

    def close(self) -> None:
        with _changed:
            kept, self.kept = self.kept, None
        if kept:
            kept.close()


def _build(factory: Any) -> World:
    if not is_world(world := factory()):
        raise SandboxError(
            f"The world= factory gave a {type(world).__name__}, which lacks reset() or "
            "fingerprint(). For plain state, write world=lambda: ObjectWorld(build_state)."
        )
    return world


def _variable_for(theirs: World, ours: World) -> str | None:
    addresses = _addresses(theirs) - _addresses(ours)
    return next(
        (n for at in addresses for n, value in os.environ.copy().items() if at in value), None
    )


def _addresses(world: object) -> set[str]:
    own = (getattr(world, name, None) for name in ("path", "url", "uri"))
    members = filter(is_world, vars(world).values()) if isinstance(world, Worlds) else ()
    return {str(at) for at in own if isinstance(at, str | Path) and at}.union(
        *map(_addresses, members)
    )
