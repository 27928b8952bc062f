"""What trials must not use at once: a world, the stopped clock and the HTTP patches."""

import threading
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from sandbox._errors import SandboxError, SandboxWarning
from sandbox._protocols import World
from sandbox.suite._cases.case import WorldFactory

_KEPT = 2  # cases that bring their own world must not pile up

_changed = threading.Condition()
_needs: list[object] = []  # what each open trial needs of the process, and all are equal
_lent: set[int] = set()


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


class WorldPool:
    """One thread's worlds, kept between trials since a reset costs far less than a new seeding."""

    def __init__(self) -> None:
        self._worlds: dict[Hashable, World] = {}  # the last used comes last

    @contextmanager
    def lend(self, key: Hashable, factory: WorldFactory | None) -> Iterator[World | None]:
        """`key` stands for the factory, whose own identity does not survive pickling."""
        if factory is None:
            yield None
            return
        world = self._worlds.pop(key) if key in self._worlds else _build(factory)
        self._worlds[key] = world
        self.close(keep=_KEPT)
        with _changed:
            if id(world) in _lent:
                raise SandboxError(
                    "The world= factory gave one world to two trials at once, so they would see "
                    "each other's writes. Build the world inside it: lambda: MongoWorld(seed)."
                )
            _lent.add(id(world))
        try:
            yield world
        finally:
            _lent.remove(id(world))

    def close(self, keep: int = 0) -> None:
        while len(self._worlds) > keep:
            world = self._worlds.pop(next(iter(self._worlds)))
            try:
                getattr(world, "close", lambda: None)()
            except Exception as error:  # the trials are worth more than the clean-up
                warnings.warn(
                    f"Closing a {type(world).__name__} raised {type(error).__name__}, so it may "
                    "have left data behind.",
                    SandboxWarning,
                    stacklevel=2,
                )


def _build(factory: WorldFactory) -> World:
    world = factory()
    if not (hasattr(world, "reset") and hasattr(world, "fingerprint")):
        raise SandboxError(
            f"The world= factory gave a {type(world).__name__}, which lacks reset() or "
            "fingerprint(). For plain state, write world=lambda: ObjectWorld(build_state)."
        )
    return world
