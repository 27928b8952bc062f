"""A world that is a SQLite database."""

import hashlib
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Self
from uuid import UUID

from sandbox._errors import SandboxError
from sandbox.worlds._ids import seeded_uuid
from sandbox.worlds._sqlite.database import Database


class SqliteWorld:
    """A temporary SQLite database, seeded from a `.sql` script or a database file.

    The seed is read on first use and never modified. A script sees `seeded_at` as the time (UTC
    unless it names a zone), so that `CURRENT_TIMESTAMP` gives the same rows on every run.
    """

    def __init__(
        self, seed: str | os.PathLike[str], *, seeded_at: str | datetime = "2000-01-01T00:00Z"
    ) -> None:
        self._seed = Path(seed).absolute()
        moment = datetime.fromisoformat(seeded_at) if isinstance(seeded_at, str) else seeded_at
        self._seeded_at = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
        self._database: Database | None = None
        self._uuids = 0
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        return f"SqliteWorld({str(self._seed)!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def connection(self) -> sqlite3.Connection:
        """A connection that any thread may use. It survives a reset, and so do its settings."""
        with self._opened() as database:
            return database.connection

    @property
    def path(self) -> Path:
        """The database file, for tools that open connections of their own."""
        with self._opened() as database:
            return database.path

    def uuid(self) -> UUID:
        """The next of a sequence that starts again at each reset. Drawing one is a write."""
        with self._lock:
            self._uuids += 1
            return seeded_uuid(self._uuids - 1)

    def fingerprint(self) -> str:
        """Digest the schema and the rows, reading again only tables that were written."""
        with self._opened() as database:
            return _hash(database.state(), self._uuids)

    def seed_hash(self) -> str:
        """The fingerprint that `reset()` leads to."""
        with self._opened() as database:
            return _hash(database.seed_state, 0)

    def reset(self) -> None:
        """Go back to the seed, discarding any open transaction."""
        with self._lock:
            self._uuids = 0
            if self._database is None:
                return
            with self._opened() as database:
                with suppress(SandboxError, sqlite3.Error):  # restoring may be the cure
                    if database.state() == database.seed_state:
                        return
                database.restore()

    def close(self) -> None:
        """Close the connection and delete the database. Using the world again seeds a new one."""
        with self._lock:
            if self._database is not None:
                self._database.close()
            self._database, self._uuids = None, 0

    @contextmanager
    def _opened(self) -> Iterator[Database]:
        with self._lock:
            try:
                if self._database is None:
                    self._database = Database(self._seed, self._seeded_at)
                yield self._database
            except sqlite3.Error as error:
                raise SandboxError(
                    f"{self!r} can't use its database: {str(error).rstrip('.')}. Check that the "
                    "seed is sound, and that tools leave world.connection open and unlocked; one "
                    "that closes its connection should open its own on world.path."
                ) from error


def _hash(state: str, uuids: int) -> str:
    return hashlib.sha256(f"{state} {uuids}".encode()).hexdigest()[:32]
