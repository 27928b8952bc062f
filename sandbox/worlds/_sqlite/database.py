"""The working copy of a SQLite seed: noticing that it changed, and putting it back."""

import gc
import shutil
import sqlite3
import tempfile
import weakref
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from sandbox._errors import SandboxError
from sandbox.worlds._sqlite.connection import WatchedConnection
from sandbox.worlds._sqlite.digest import Digest, digest, pragma
from sandbox.worlds._sqlite.functions import Functions
from sandbox.worlds._sqlite.seed import load_seed

_LOCKED = (
    "Another connection to world.path holds a lock on the database: it has an uncommitted write, "
    "which the world can't see, or an unfinished read. Have each tool commit or roll back, and "
    "close its connection, before it returns."
)


class Database:
    """A temporary database file, the user's connection to it, and a pristine copy."""

    def __init__(self, seed: Path, seeded_at: datetime) -> None:
        with ExitStack() as stack:
            self._template = stack.enter_context(closing(WatchedConnection("")))
            self._template.isolation_level = None
            with self._template.unobserved() as cursor:
                load_seed(seed, self._template, seeded_at)
                foreign_keys = pragma(cursor, "foreign_keys")

            folder = tempfile.mkdtemp(prefix="tool-sandbox-")
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            self.path = Path(folder, "world.sqlite")
            self._functions = stack.enter_context(closing(Functions(_now, "world")))
            # A second connection learns what the first can't: that somebody holds a lock.
            self._probe = sqlite3.connect(self.path, timeout=0, check_same_thread=False)
            stack.callback(self._probe.close)
            self.connection = WatchedConnection(self.path)
            self._functions.install(self.connection)

            self._seed: dict[str, Digest] = {"main": Digest(), "temp": Digest()}
            with self.connection.unobserved() as cursor:
                cursor.execute("PRAGMA synchronous = OFF")
                cursor.execute(f"PRAGMA foreign_keys = {foreign_keys}")
                self._template.backup(self.connection)
                self._seed = {name: digest(cursor, name, Digest(), set()) for name in self._seed}
                self._at_seed(cursor)
            self._foreign_keys = foreign_keys
            self.seed_state = self._state()
            # Tied to the connection, which tools may hold for longer than anyone holds the world.
            self._clean_up = weakref.finalize(self.connection, stack.pop_all().close)

    def state(self) -> str:
        """Describe all that a read could see, scanning only the tables that may have changed."""
        with self.connection.unobserved() as cursor:
            self._refresh(cursor)
        return self._state()

    def restore(self) -> None:
        """Put the seed back, under every open connection."""
        connection = self.connection
        with connection.unobserved() as cursor:
            connection.finish_reads()
            if connection.in_transaction:
                cursor.execute("ROLLBACK")
            self._require_no_writer()
            for name in _attached(cursor):
                cursor.execute("DETACH ?", [name])
            # Changing where temporary tables are kept drops them all.
            temp_store = pragma(cursor, "temp_store")
            cursor.execute(f"PRAGMA temp_store = {1 if temp_store == 2 else 2}")
            cursor.execute(f"PRAGMA temp_store = {temp_store}")
            self._template.backup(connection, progress=_stop_if_locked)
            self._at_seed(cursor)
            if connection.always_in_transaction:
                cursor.execute("BEGIN")

    def close(self) -> None:
        """Close every connection of ours and delete the files."""
        self.connection.close()
        self._clean_up()

    def _state(self) -> str:
        values = [schema.value for schema in self._digests.values()]
        transaction = self.connection.transaction()
        return ascii([values, transaction, self._functions.draws, self._foreign_keys])

    def _at_seed(self, cursor: sqlite3.Cursor) -> None:
        self._digests = {
            name: replace(seed, version=pragma(cursor, f"{name}.schema_version"))
            for name, seed in self._seed.items()
        }
        self._uncommitted: set[str] = set()
        self._functions.draws = 0
        self.connection.forget_transaction()
        self._mark_seen(pragma(cursor, "data_version"), pragma(self._probe, "data_version"))

    def _mark_seen(self, their_commits: int, all_commits: int) -> None:
        self._their_commits, self._all_commits = their_commits, all_commits
        self.connection.active = self.connection.settled = False
        self.connection.written.clear()

    def _refresh(self, cursor: sqlite3.Cursor) -> None:
        connection = self.connection
        if not connection.in_transaction:
            self._require_no_writer()
        # A connection's data_version moves when any other connection commits.
        all_commits = self._probe_commits()
        their_commits = pragma(cursor, "data_version")
        stale = set(connection.written)
        if connection.settled or not connection.in_transaction:
            stale |= self._uncommitted  # they may have been rolled back

        if their_commits != self._their_commits:
            self._digests["main"] = Digest()  # SQLite does not say what another connection wrote
        elif not (connection.active or stale) and (
            pragma(cursor, "schema_version") == self._digests["main"].version
        ):
            if all_commits == self._all_commits:
                return
            raise SandboxError(
                "Another connection wrote to world.path while world.connection was in the middle "
                "of a read, so the two now see different rows. Have each tool finish or close "
                "its cursors, and end its transaction, before it returns."
            )

        if attached := _attached(cursor):
            raise SandboxError(
                f"The database {attached[0]!r} is attached to world.connection, and a reset can't "
                "put it back. Move its tables into the seed, or DETACH it before the tool returns."
            )
        for name, last in self._digests.items():
            self._digests[name] = digest(cursor, name, last, stale)
            self._uncommitted |= self._digests[name].scanned
        if not connection.in_transaction:
            self._uncommitted.clear()
        self._mark_seen(their_commits, all_commits)

    def _probe_commits(self) -> int:
        try:
            return pragma(self._probe, "data_version")
        except sqlite3.OperationalError:  # locked out by our own transaction
            return self._all_commits

    def _require_no_writer(self) -> None:
        if self._has_writer():
            gc.collect()  # a connection that a tool dropped keeps its lock until it is collected
            if self._has_writer():
                raise SandboxError(_LOCKED)

    def _has_writer(self) -> bool:
        try:
            self._probe.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                return True
            raise
        self._probe.rollback()
        return False


def _now() -> datetime:
    return datetime.now(UTC)


def _attached(cursor: sqlite3.Cursor) -> list[str]:
    names = [name for _, name, _ in cursor.execute("PRAGMA database_list")]
    return [name.encode("latin-1").decode() for name in names if name not in ("main", "temp")]


def _stop_if_locked(status: int, _remaining: int, _total: int) -> None:
    # Left to itself, `backup` would wait for ever.
    if status in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
        raise SandboxError(_LOCKED)
