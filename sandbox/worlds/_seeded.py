"""The life of a world that opens a database, or a service, on first use."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import ClassVar, Generic, Protocol, TypeVar

from sandbox._errors import SandboxError
from sandbox._protocols import Change
from sandbox.worlds._function import SeedFunction, seeding
from sandbox.worlds._shared import BaseWorld, Held, SeedError, fingerprint_of


class Backend(Protocol):
    """What holds a world's state, once it is seeded."""

    seed_state: str

    @property
    def lost(self) -> bool:
        """Whether it is past restoring, so that a reset has to open another."""

    def state(self) -> str: ...

    def changes(self) -> list[Change]: ...

    def restore(self) -> None: ...


B = TypeVar("B", bound=Backend)


class SeededWorld(BaseWorld, Generic[B]):
    _holder: ClassVar[type[ExitStack]] = Held
    _errors: ClassVar[type[Exception]]  # the driver's

    def __init__(self, seed: object) -> None:
        super().__init__()
        self._seed = seed
        self._backend: B | None = None
        self._held = ExitStack()

    def __repr__(self) -> str:
        named = isinstance(self._seed, Path | SeedFunction)
        return f"{type(self).__name__}({repr(str(self._seed)) if named else '...'})"

    def fingerprint(self) -> str:
        """Digest all that a read could see."""
        with self._opened() as backend:
            return fingerprint_of(backend.state(), self._uuids)

    def seed_hash(self) -> str | None:
        """The fingerprint that `reset()` leads to. It is `None` until a seed's function has run."""
        state = self._backend.seed_state if self._backend else self._seed_state()
        return None if state is None else fingerprint_of(state)

    def sources(self, names: Iterable[str] = ()) -> dict[str, str]:
        """Digests of a function seed's code, of the files that it read and of those in `names`."""
        if not isinstance(self._seed, SeedFunction):
            return {}
        now = self._seed.files(names)
        then = self._seed.as_run if self._backend else self._seed.own()
        if changed := [name for name, digest in then.items() if now.get(name, digest) != digest]:
            raise SeedError(
                f"Since {self!r} was seeded, {changed[0]} has changed. Call world.close(), so that "
                "it is seeded anew, and refresh its cassettes."
            )
        return then | now

    def changes(self) -> list[Change]:
        """What differs from the seed."""
        with self._opened() as backend:
            return backend.changes()

    def reset(self) -> None:
        """Go back to the seed. The app's open connections stay usable."""
        with self._lock:
            if self._backend and self._backend.lost:
                self.close()
            self._uuids = 0
            if self._backend:
                with self._opened() as backend:
                    backend.restore()
            self.fingerprint()

    def close(self) -> None:
        """Remove all that the world made. Using it again seeds it anew."""
        with self._lock:
            self._backend, self._uuids = None, 0
            self._held.close()

    @abstractmethod
    def _open(self, held: ExitStack) -> B:
        """Make and seed the backend, and leave in `held` whatever is to be undone."""

    def _seed_state(self) -> str | None:
        """The seed's state, if that can be told with no server."""
        return None

    @contextmanager
    def _opened(self) -> Iterator[B]:
        if seeding.get() is self._seed:
            raise SandboxError(f"The seed of {self!r} uses that world. Have it connect by itself.")
        with self._lock:
            try:
                if self._backend is None:
                    self._held = self._holder()
                    self._backend = self._open(self._held)
                yield self._backend
            except self._errors as error:
                raise SandboxError(self._explain(error)) from error
            finally:
                if self._backend is None:
                    self.close()

    def _explain(self, error: Exception) -> str:
        lost = self._backend and self._backend.lost
        return (
            f"{self!r} {'lost' if lost else 'could not use'} its server: "
            f"{str(error).strip().rstrip('.')}. Check that it is running, has room and is named "
            "rightly in any url=."
        )
