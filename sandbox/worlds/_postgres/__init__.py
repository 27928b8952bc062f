"""A PostgreSQL database as a world."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from pathlib import Path

try:
    import psycopg
except ImportError as error:
    raise ImportError("PostgresWorld needs psycopg 3: install tool-sandbox[postgres].") from error

from sandbox import _clock
from sandbox._errors import SandboxError
from sandbox._protocols import Change
from sandbox.worlds._postgres.database import LOCKED, Database
from sandbox.worlds._postgres.script import Script
from sandbox.worlds._postgres.seed import Session
from sandbox.worlds._postgres.server import Connection, PrivateServer, connect, own_database, url_of
from sandbox.worlds._shared import BaseWorld, Held, Place, SeedError, fingerprint_of, in_utc


class PostgresWorld(BaseWorld):
    """A database of its own, which sees a write from any connection, thread or process.

    `seed` is a `.sql` file, written by hand or by plain `pg_dump`, or a function that fills the
    database at the URL that it is given. Its SQL sees `seeded_at` as the time. `url` names a server
    and a superuser; with none, a private server is started. `database` fixes the name.

    Where `role` names the app's role, or the seed has a row-level policy, a connection to `url`
    acts as a role that policies bind.

    Nothing connects until first use. An app that connects on import needs a `reset()` before that.
    """

    def __init__(
        self,
        seed: str | os.PathLike[str] | Callable[[str], object],
        url: str | None = None,
        *,
        database: str | None = None,
        seeded_at: str | datetime = "2000-01-01T00:00Z",
        role: str | None = None,
    ) -> None:
        super().__init__()
        if database is not None and not 0 < len(database.encode()) < 64:
            raise ValueError(f"database={database!r} must be a name of 1 to 63 bytes.")
        self._seed = seed if callable(seed) else Path(seed).absolute()
        self._seeded_at, self._role = in_utc(seeded_at), role
        self._private = PrivateServer() if url is None else None
        self._server = self._private.url if self._private else str(url)
        self._name = database or f"tool_sandbox_{secrets.token_hex(8)}"
        self._placeholders = {} if database else {"<world:database>": self._name}
        self._url = url_of(self._server, self._name)
        self._database: Database | None = None
        self._connection: Connection | None = None
        self._places: list[Place] = []
        self._seed_id = ""
        self._held = Held()

    def __repr__(self) -> str:
        return f"PostgresWorld({getattr(self._seed, '__name__', str(self._seed))!r})"

    @property
    def url(self) -> str:
        """The database's URL, for the app's settings. It is known before anything starts."""
        return self._url

    @property
    def connection(self) -> Connection:
        """A psycopg connection in autocommit, for checks. It sees all rows and survives a reset."""
        with self._opened():
            if self._connection is None or self._connection.closed:
                self._connection = connect(self.url)
                self._held.callback(self._connection.close)
                self._connection.execute("SET ROLE NONE")
            return self._connection

    def fingerprint(self) -> str:
        """Digest the rows, sequences and schema, reading only the tables that were written."""
        with self._opened() as database:
            return fingerprint_of(self._seed_id + database.state(), self._uuids)

    def seed_hash(self) -> str | None:
        """The fingerprint that `reset()` leads to. It is `None` until a function has run."""
        if self._database is not None:
            return fingerprint_of(self._seed_id)
        return None if callable(self._seed) else fingerprint_of(self._script_id())

    def changes(self) -> list[Change]:
        """The rows that differ from the seed. A table outside `public` is `schema.table`."""
        with self._opened() as database:
            return database.changes()

    def reset(self) -> None:
        """Go back to the seed. The app's open connections stay usable."""
        with self._lock:
            if self._database is not None and self._database.connection.broken:
                self.close()
            self._uuids = 0
            with self._opened() as database:
                if self._connection is not None and not self._connection.closed:
                    self._connection.rollback()
                database.restore()

    def close(self) -> None:
        """Drop the database and stop a private server. Using the world again seeds a new one."""
        with self._lock:
            self._connection, self._database, self._uuids = None, None, 0
            self._held.close()

    def places(self) -> list[Place]:
        """The server and the database."""
        return self._places

    def placeholders(self) -> dict[str, str]:
        """The database's random name, by what is stored in its place."""
        return self._placeholders

    @cached_property
    def _script(self) -> Script:
        assert isinstance(self._seed, Path)
        return Script(self._seed)

    def _script_id(self) -> str:
        return f"{self._script.digest} {self._seeded_at.timestamp()}{self._role or ''}"

    @contextmanager
    def _opened(self) -> Iterator[Database]:
        with self._lock:
            try:
                self._database = self._database or self._open()
                self._database.set_clock(_clock.current())
                yield self._database
                self._database.set_clock(_clock.current())  # a reset may have seeded again
            except psycopg.errors.LockNotAvailable as error:
                raise SandboxError(LOCKED) from error
            except psycopg.Error as error:
                lost = self._database is not None and self._database.connection.broken
                raise SandboxError(
                    f"{self!r} {'lost' if lost else 'could not use'} its server: "
                    f"{str(error).strip().rstrip('.')}. Check that it is running, has room on its "
                    "disk and is named rightly in any url=."
                ) from error

    def _open(self) -> Database:
        locale = {} if callable(self._seed) else self._script.locale  # a bad file starts nothing
        self._held = Held()
        try:
            if self._private:
                self._held.enter_context(self._private.running())
            connection = self._held.enter_context(own_database(self._server, self._name, locale))
            host, port = connection.info.host, connection.info.port
            self._places = [Path(host) if host.startswith("/") else (host, port, self._name)]
            database = Database(connection, self._fill, self._seeded_at, self._role)
            made = database.describe_seed() + (self._role or "") if callable(self._seed) else None
            self._seed_id = made or self._script_id()
        except BaseException:
            self.close()
            raise
        return database

    def _fill(self) -> None:
        if not callable(self._seed):
            with connect(self.url) as connection:
                connection.execute("SET synchronous_commit = off")
                Session(connection, self._role, private=bool(self._private)).run(self._script)
            return
        try:
            self._seed(self.url)
        except Exception as error:
            raise SeedError(
                f"The seed of {self!r} raised {type(error).__name__}: {error}"
            ) from error
