"""A world that is plain Python objects."""

import collections
import types
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from sandbox._errors import SandboxError
from sandbox.worlds._object.digest import (
    Found,
    attributes,
    constant,
    digest,
    instance_dict,
    native_base,
    slots,
)
from sandbox.worlds._shared import BaseWorld, fingerprint_of

State = TypeVar("State")

_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)
_SEQUENCES = (list, collections.deque, bytearray)
_REFILLABLE = (*_MAPPINGS, *_SEQUENCES, set, object, types.SimpleNamespace)
_UNREPEATABLE = (
    "ObjectWorld's factory built a different state this time, so a reset can't reach the seed. "
    "Have it build everything anew (copy.deepcopy what it takes from outside) from fixed values: "
    "no clock, uuid4() or unseeded random numbers, and no order taken from a set."
)


@dataclass(frozen=True, slots=True)
class _Seeded(Generic[State]):
    state: State
    digest: str
    shared: list[Found]  # what the factory hands out every time: harmless until it is written
    shared_digest: str


class ObjectWorld(BaseWorld, Generic[State]):
    """In-memory state that `factory()` builds afresh: a dict, a list, a model, any instance.

    Nothing tells this world of a write, so every fingerprint digests the whole state.
    """

    def __init__(self, factory: Callable[[], State]) -> None:
        if not callable(factory):
            raise TypeError(
                f"ObjectWorld takes a function that builds the state, not a "
                f"{type(factory).__name__}. Try ObjectWorld(lambda: copy.deepcopy(state))."
            )
        super().__init__()
        self._factory = factory
        self._seeded: _Seeded[State] | None = None

    @property
    def state(self) -> State:
        """The state. A reset refills this same object, and replaces the objects inside it."""
        return self._seed().state

    def fingerprint(self) -> str:
        """Digest the whole state."""
        seeded = self._seed()
        _require_shared_unchanged(seeded)
        return fingerprint_of(digest(seeded.state)[0], self._uuids)

    def seed_hash(self) -> str:
        """The fingerprint that `reset()` leads to."""
        return fingerprint_of(self._seed().digest)

    def reset(self) -> None:
        """Go back to the seed, in place."""
        with self._lock:
            self._uuids = 0
            if (seeded := self._seeded) is None:
                return
            _require_shared_unchanged(seeded)
            with suppress(SandboxError):  # a tool may have stored what can't be digested
                if digest(seeded.state)[0] == seeded.digest:
                    return
            fresh = self._build()
            value, found = digest(fresh)
            if value != seeded.digest:
                raise SandboxError(_UNREPEATABLE)
            _redirect((item.value for item in found.values()), fresh, seeded.state)
            _refill(seeded.state, fresh)
            value, found = digest(seeded.state)
            if value != seeded.digest:
                stray = found[id(fresh)].path if id(fresh) in found else "something in it"
                raise SandboxError(
                    f"ObjectWorld can't reset its state in place, because {stray} refers back to "
                    "the state and can't be changed. Put the state one level down: "
                    "ObjectWorld(lambda: {'app': build()})."
                )

    def close(self) -> None:
        """Let go of the state. Using the world again builds a new one."""
        with self._lock:
            self._seeded, self._uuids = None, 0

    def _build(self) -> State:
        # A factory that calls `uuid()` gets the same ones each time, and none that a tool will.
        drawn, self._uuids = self._uuids, -(2**32)
        try:
            return self._factory()
        finally:
            self._uuids = drawn

    def _seed(self) -> _Seeded[State]:
        with self._lock:
            if self._seeded is None:
                state = self._build()
                if native_base(type(state)) not in _REFILLABLE or constant(state) is not None:
                    raise SandboxError(
                        f"ObjectWorld can't reset a {type(state).__name__} in place. Have the "
                        "factory return a dict, a list or an instance that holds it."
                    )
                # Building twice finds a faulty factory now, before a recording rests on it.
                (value, found), (again, twin) = digest(state), digest(self._build())
                if value != again:
                    raise SandboxError(_UNREPEATABLE)
                shared = [item for key, item in found.items() if key in twin]
                self._seeded = _Seeded(state, value, shared, _digest_all(shared))
            return self._seeded


def _digest_all(found: list[Found]) -> str:
    return digest([item.value for item in found])[0]


def _require_shared_unchanged(seeded: _Seeded[Any]) -> None:
    if seeded.shared and _digest_all(seeded.shared) != seeded.shared_digest:
        paths = ", ".join(item.path for item in seeded.shared[:3])
        raise SandboxError(
            f"ObjectWorld's factory hands out the same objects every time ({paths}"
            f"{', ...' if len(seeded.shared) > 3 else ''}), and one was changed, so no reset can "
            "undo it. Build them inside the factory, or use lambda: copy.deepcopy(seed)."
        )


def _redirect(objects: Iterable[Any], old: Any, new: object) -> None:
    """Point references to `old`, such as a child's to its parent, at `new`."""

    def moved(pairs: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        return [
            (key, types.MethodType(item.__func__, new) if item is not old else new)
            for key, item in pairs
            if item is old or (isinstance(item, types.MethodType) and item.__self__ is old)
        ]

    for value in objects:
        base = native_base(type(value))
        _set_attributes(value, moved(attributes(value)))
        if base is types.CellType and value.cell_contents is old:
            value.cell_contents = new
        elif base in _MAPPINGS or base in _SEQUENCES:
            for key, item in moved(base.items(value) if base in _MAPPINGS else enumerate(value)):
                base.__setitem__(value, key, item)


def _refill(state: Any, fresh: Any) -> None:
    """Move the contents of `fresh` into `state`, past any validation or freezing."""
    base = native_base(type(state))
    if base not in (object, types.SimpleNamespace):
        base.clear(state)
    if base in _MAPPINGS:
        for key, item in base.items(fresh):
            base.__setitem__(state, key, item)
    elif base in _SEQUENCES:
        base.extend(state, fresh)
    elif base is set:
        base.update(state, fresh)
    if base is collections.defaultdict:
        state.default_factory = fresh.default_factory
    instance_dict(state).clear()
    for slot in slots(type(state)).values():
        with suppress(AttributeError):
            slot.__delete__(state)
    _set_attributes(state, attributes(fresh))


def _set_attributes(value: object, pairs: Iterable[tuple[str, Any]]) -> None:
    for name, item in pairs:
        if slot := slots(type(value)).get(name):
            slot.__set__(value, item)
        else:
            instance_dict(value)[name] = item
