"""A PostgreSQL database as a world."""

import hashlib
import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path

try:
    import psycopg
except ImportError as error:
    raise ImportError("PostgresWorld needs psycopg 3: install tool-sandbox[postgres].") from error

from sandbox.worlds._function import SeedFunction
from sandbox.worlds._postgres import server
from sandbox.worlds._postgres.database import LOCKED, Database
from sandbox.worlds._postgres.script import Script
from sandbox.worlds._postgres.seed import Session
from sandbox.worlds._seeded import SeededWorld
from sandbox.worlds._server import PrivateServer
from sandbox.worlds._shared import Place, in_utc


class PostgresWorld(SeededWorld[Database]):
    """A database of its own, which sees a write from any connection, thread or process.

    `seed` is a `.sql` file, written by hand or by plain `pg_dump`, or a function that fills the
    database at the URL that it is given. Its SQL sees `seeded_at` as the time. `url` names a server
    and a superuser; with none, a private server is started. `database` fixes the name.

    Replay notices a change to the function's code, and to the project's files that it read. If it
    starts a process, `depends_on` names the files and folders that the process reads.

    Where `role` names the app's role, or the seed has a row-level policy, a connection to `url`
    acts as a role that policies bind.

    Nothing connects until first use. An app that connects on import needs a `reset()` before that.
    """

    _errors = psycopg.Error

    def __init__(
        self,
        seed: str | os.PathLike[str] | Callable[[str], object],
        url: str | None = None,
        *,
        database: str | None = None,
        seeded_at: str | datetime = "2000-01-01T00:00Z",
        depends_on: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
        role: str | None = None,
    ) -> None:
        if database is not None and not 0 < len(database.encode()) < 64:
            raise ValueError(f"database={database!r} must be a name of 1 to 63 bytes.")
        named = [depends_on] if isinstance(depends_on, str | os.PathLike) else depends_on
        if (paths := [Path(each).resolve() for each in named]) and not callable(seed):
            raise ValueError("depends_on= is for a seed that is a function. Leave it out.")
        self._seeded_at, self._role = in_utc(seeded_at), role
        self._private = PrivateServer(server.PRIVATE_URL) if url is None else None
        self._server = self._private.url if self._private else str(url)
        self._name = database or f"tool_sandbox_{secrets.token_hex(8)}"
        self._placeholders = {} if database else {"<world:database>": self._name}
        self._url = server.url_of(self._server, self._name)
        self._connection: server.Connection | None = None
        self._places: list[Place] = []
        super().__init__(
            SeedFunction(seed, paths, self._placeholders)
            if callable(seed)
            else Path(seed).absolute()
        )

    @property
    def url(self) -> str:
        """The database's URL, for the app's settings. It is known before anything starts."""
        return self._url

    @property
    def connection(self) -> server.Connection:
        """A psycopg connection in autocommit, for checks. It sees all rows and survives a reset."""
        with self._opened():
            if self._connection is None or self._connection.closed:
                self._connection = server.connect(self.url)
                self._held.callback(self._connection.close)
                self._connection.execute("SET ROLE NONE")
            return self._connection

    def reset(self) -> None:
        """Go back to the seed. The app's open connections stay usable."""
        with self._lock:
            if self._connection is not None:
                with suppress(psycopg.OperationalError):  # it is closed, or has lost its server
                    self._connection.rollback()
            super().reset()

    def places(self) -> list[Place]:
        """The server and the database."""
        return self._places

    def placeholders(self) -> dict[str, str]:
        """The database's random name, by what is stored in its place."""
        return self._placeholders

    @cached_property
    def _script(self) -> Script | None:
        return Script(self._seed) if isinstance(self._seed, Path) else None

    def _seed_state(self) -> str | None:
        script, role = self._script, self._role or ""
        return f"{script.digest} {self._seeded_at.timestamp()}{role}" if script else None

    def _drawn(self) -> Iterator[str]:
        """As watch.sql makes them. The call under way may have drawn more since the last look."""
        yield from (*super()._drawn(), "7000-a000-0000", "7000a0000000")
        for number in range(self._backend.draws + 1000 if self._backend else 0):
            yield hashlib.sha256(number.to_bytes(8)).hexdigest()[:8]

    def _explain(self, error: Exception) -> str:
        is_locked = isinstance(error, psycopg.errors.LockNotAvailable)
        return LOCKED if is_locked else super()._explain(error)

    def _open(self, held: ExitStack) -> Database:
        locale = self._script.locale if self._script else {}  # a bad file starts nothing
        if self._private:
            held.enter_context(server.running(self._private))
        connection = held.enter_context(server.own_database(self._server, self._name, locale))
        host, port = connection.info.host, connection.info.port
        self._places = [Path(host) if host.startswith("/") else (host, port, self._name)]
        return Database(connection, self._fill, self._seeded_at, self._role, self._seed_state())

    def _fill(self) -> None:
        if isinstance(self._seed, SeedFunction):
            self._seed(self.url)
        elif self._script:
            with server.connect(self.url) as connection:
                connection.execute("SET synchronous_commit = off")
                Session(connection, self._role, private=bool(self._private)).run(self._script)
