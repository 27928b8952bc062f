"""Several worlds as one."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from sandbox._protocols import Change, World
from sandbox.worlds._shared import Place, fingerprint_of


class Worlds:
    """Several worlds as one, each an attribute: `Worlds(db=..., files=...).db`."""

    def __init__(self, **named: World) -> None:
        if not named:
            raise TypeError("Worlds needs members, each with a name: Worlds(db=..., files=...).")
        for name, world in named.items():
            if hasattr(Worlds, name) or name.startswith("_"):
                raise ValueError(f"Worlds uses the name {name!r} itself. Choose another.")
            if not (hasattr(world, "reset") and hasattr(world, "fingerprint")):
                raise TypeError(
                    f"Worlds({name}=) is a {type(world).__name__}, which lacks reset() or "
                    "fingerprint(). For plain state, use ObjectWorld(build_state)."
                )
        self._members: dict[str, Any] = dict(sorted(named.items()))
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
        seeds = {name: ask() for name, ask in self._having("seed_hash").items()}
        known = seeds.keys() == self._members.keys() and None not in seeds.values()
        return _combined(seeds) if known else None

    def reset(self) -> None:
        """Put every member back to its seed."""
        for world in self._members.values():
            world.reset()

    def close(self) -> None:
        """Close every member, even if one fails to."""
        with ExitStack() as stack:
            for close in self._having("close").values():
                stack.callback(close)

    @property
    def changes(self) -> Callable[[], list[Change]]:
        """List every member's changes, as `name/table`. It is missing if a member's is."""
        listers = {name: world.changes for name, world in self._members.items()}
        return lambda: [
            replace(change, table=f"{name}/{change.table}")
            for name, changes in listers.items()
            for change in changes()
        ]

    def places(self) -> Iterator[Place | None]:
        """Where the members keep their state, with `None` for one that does not say."""
        for world in self._members.values():
            yield from world.places() if hasattr(world, "places") else [None]

    def placeholders(self) -> dict[str, str]:
        """The members' names that differ by run, by what is stored in their place."""
        return {
            placeholder.replace(":", f":{name}:", 1): text
            for name, ask in self._having("placeholders").items()
            for placeholder, text in ask().items()
        }

    def left_behind(self, value: object) -> bool:
        """Whether a reset has cut `value` off from a member's state."""
        return any(ask(value) for ask in self._having("left_behind").values())

    def _holds(self, value: object) -> bool:
        return any(ask(value) for ask in self._having("_holds").values())

    def _having(self, method: str) -> dict[str, Any]:
        found = {name: getattr(world, method, None) for name, world in self._members.items()}
        return {name: bound for name, bound in found.items() if bound}


def _combined(fingerprints: dict[str, object]) -> str:
    return fingerprint_of(ascii([(name, str(value)) for name, value in fingerprints.items()]))
