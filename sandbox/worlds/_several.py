"""Several worlds as one."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from sandbox._protocols import Change, World, extras_of, is_world
from sandbox.worlds._shared import Place, fingerprint_of


class Worlds:
    """Several worlds as one, each an attribute: `Worlds(db=..., files=...).db`."""

    def __init__(self, **named: World) -> None:
        if not named:
            raise TypeError("Worlds needs members, each with a name: Worlds(db=..., files=...).")
        for name, world in named.items():
            if hasattr(Worlds, name) or name.startswith("_"):
                raise ValueError(f"Worlds uses the name {name!r} itself. Choose another.")
            if not is_world(world):
                raise TypeError(
                    f"Worlds({name}=) is a {type(world).__name__}, which lacks reset() or "
                    "fingerprint(). For plain state, use ObjectWorld(build_state)."
                )
        self._members: dict[str, Any] = dict(sorted(named.items()))
        self._extras = {name: extras_of(world) for name, world in self._members.items()}
        vars(self).update(named)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def fingerprint(self) -> str:
        """Digest every member."""
        return _combined({name: world.fingerprint() for name, world in self._members.items()})

    def seed_hash(self) -> str | None:
        """The fingerprint that `reset()` leads to, if every member can tell its own."""
        seeds = {name: member.seed_hash() for name, member in self._extras.items()}
        return None if None in seeds.values() else _combined(seeds)

    def sources(self, names: Iterable[str] = ()) -> dict[str, str]:
        """What the members' seeds are made from, each under `member: source`."""
        asked = [name.partition(": ") for name in names]
        return {
            f"{name}: {source}": digest
            for name, member in self._extras.items()
            for source, digest in member.sources([s for n, _, s in asked if n == name]).items()
        }

    def reset(self) -> None:
        """Put every member back to its seed."""
        for world in self._members.values():
            world.reset()

    def close(self) -> None:
        """Close every member, even if one fails to."""
        with ExitStack() as stack:
            for member in self._extras.values():
                stack.callback(member.close)

    @property
    def changes(self) -> Callable[[], list[Change]]:
        """List every member's changes, as `name/table`. It is missing if a member's is."""
        listers = {name: world.changes for name, world in self._members.items()}
        return lambda: [
            replace(change, table=f"{name}/{change.table}")
            for name, changes in listers.items()
            for change in changes()
        ]

    def places(self) -> list[Place | None]:
        """Where the members keep their state, with `None` for one that does not say."""
        return [place for member in self._extras.values() for place in member.places()]

    def placeholders(self) -> dict[str, str]:
        """The members' names that differ by run, by what is stored in their place."""
        return {
            placeholder.replace(":", f":{name}:", 1): text
            for name, member in self._extras.items()
            for placeholder, text in member.placeholders().items()
        }

    def left_behind(self, value: object) -> bool:
        """Whether a reset has cut `value` off from a member's state."""
        return any(member.left_behind(value) for member in self._extras.values())

    def _drawn(self) -> Iterable[str]:
        return (piece for member in self._extras.values() for piece in member.drawn())

    def _leaves(self) -> list[World]:
        return [leaf for member in self._extras.values() for leaf in member.members()]

    def _holds(self, value: object) -> bool:
        return any(member.holds(value) for member in self._extras.values())


def _combined(fingerprints: dict[str, object]) -> str:
    return fingerprint_of(ascii([(name, str(value)) for name, value in fingerprints.items()]))
