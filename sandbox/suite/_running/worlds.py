"""Keeping worlds between trials, since a reset costs far less than a new seeding."""

import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from sandbox._errors import SandboxError, SandboxWarning
from sandbox._protocols import World
from sandbox.suite._cases.case import WorldFactory

_KEPT = 2  # for each thread: cases that bring their own world must not pile up


class Worlds:
    """A world stays with the thread that built it, as its connections may have to."""

    def __init__(self) -> None:
        self._idle: defaultdict[int, dict[int, World]] = defaultdict(dict)
        self._lent: set[int] = set()
        self._lock = threading.Lock()
        self._closed = False

    @contextmanager
    def lend(self, key: int, factory: WorldFactory | None) -> Iterator[World | None]:
        """`key` stands for the factory, whose own identity does not survive pickling."""
        if factory is None:
            yield None
            return
        with self._lock:
            idle = self._idle[threading.get_ident()]
            world = idle.pop(key, None)
        if world is None:
            world = _build(factory)
        with self._lock:
            if id(world) in self._lent:
                raise SandboxError(
                    "The world= factory gave one world to two trials at once, so they would see "
                    "each other's writes. Build the world inside it: lambda: MongoWorld(seed)."
                )
            self._lent.add(id(world))
        try:
            yield world
        finally:
            with self._lock:
                self._lent.remove(id(world))
                idle[key] = world
                spare = [idle.pop(old) for old in list(idle)[: None if self._closed else -_KEPT]]
            _close(spare)

    def close(self) -> None:
        """Close the idle worlds now, and each of the others when it comes back."""
        with self._lock:
            self._closed = True
            worlds = [idle.pop(key) for idle in self._idle.values() for key in list(idle)]
        _close(worlds)


def _build(factory: WorldFactory) -> World:
    world = factory()
    if not (hasattr(world, "reset") and hasattr(world, "fingerprint")):
        raise SandboxError(
            f"The world= factory gave a {type(world).__name__}, which lacks reset() or "
            "fingerprint(). For plain state, write world=lambda: ObjectWorld(build_state)."
        )
    return world


def _close(worlds: list[World]) -> None:
    for world in worlds:
        try:
            getattr(world, "close", lambda: None)()
        except Exception as error:  # the trials are worth more than the clean-up
            warnings.warn(
                f"Closing a {type(world).__name__} raised {type(error).__name__}, so it may have "
                "left data behind.",
                SandboxWarning,
                stacklevel=2,
            )
