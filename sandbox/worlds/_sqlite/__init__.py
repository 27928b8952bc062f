"""A world that is a SQLite database."""

import gc
import hashlib
import os
import shutil
import sqlite3
import tempfile
import weakref
from collections.abc import Iterator, Set
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from msgspec import msgpack

from sandbox._errors import SandboxError
from sandbox._protocols import Change
from sandbox._watch.acts import sqlite_factories
from sandbox.worlds._seeded import SeededWorld
from sandbox.worlds._shared import FOLDER_PREFIX, Place, Row, in_utc, portable, row_changes
from sandbox.worlds._sqlite.connection import Functions, WatchedConnection
from sandbox.worlds._sqlite.seed import load_seed

_LOCKED = (
    "Another connection to world.path holds a lock on the database: it has an uncommitted write, "
    "which the world can't see, or an unfinished read. Have each tool commit or roll back, and "
    "close its connection, before it returns."
)
_OWN = {"check_same_thread": False, "cached_statements": 0}
_SHADOWS = "config content data docsize idx node parent rowid segdir segments stat"
_SPARE_BYTES = 2**20
_FOLDER_PREFIX = FOLDER_PREFIX.encode()


class SqliteWorld(SeededWorld["Database"]):
    """A temporary SQLite database, seeded from a `.sql` script or a database file.

    The seed is read on first use and never modified. A script sees `seeded_at` as the time (UTC
    unless it names a zone), so that `CURRENT_TIMESTAMP` gives the same rows on every run.
    """

    _errors = sqlite3.Error
    _holder = ExitStack  # a world that nobody holds is collected, and need not wait for the exit

    def __init__(
        self, seed: str | os.PathLike[str], *, seeded_at: str | datetime = "2000-01-01T00:00Z"
    ) -> None:
        self._file, self._seeded_at = Path(seed).absolute(), in_utc(seeded_at)
        super().__init__(self._file)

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

    def places(self) -> list[Place]:
        """The folder of the database file."""
        return [self._backend.path.parent] if self._backend else []

    def _seed_state(self) -> str:
        with self._opened() as database:
            return database.seed_state

    def _open(self, held: ExitStack) -> "Database":
        return held.enter_context(closing(Database(self._file, self._seeded_at)))

    def _drawn(self) -> Iterator[str]:
        yield from super()._drawn()
        if functions := self._backend and self._backend.functions:
            yield from (functions.blob(n + 1, 4).hex() for n in range(functions.draws))

    def _explain(self, error: Exception) -> str:
        return (
            f"{self!r} can't use its database: {str(error).rstrip('.')}. Check that the seed is "
            "sound, that the disk has room, and that tools leave world.connection open and "
            "unlocked; one that closes it should open its own on world.path."
        )


class Database:
    """A temporary database file, the user's connection to it, and a pristine copy."""

    lost = False

    def __init__(self, seed: Path, seeded_at: datetime) -> None:
        with ExitStack() as stack:
            self._template = stack.enter_context(closing(WatchedConnection("", **_OWN)))
            self._template.isolation_level = None
            with self._template.unobserved() as cursor:
                load_seed(seed, self._template, seeded_at)
                foreign_keys = pragma(cursor, "foreign_keys")

            folder = tempfile.mkdtemp(prefix="tool-sandbox-")
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            self.path = Path(folder, "world.sqlite")
            self.functions = Functions(lambda: datetime.now(UTC), "world")
            stack.callback(self.functions.close)
            sqlite_factories[self.path] = connect = self.functions.connect
            stack.callback(sqlite_factories.pop, self.path)
            # A second connection learns what the first can't: that somebody holds a lock.
            self._probe = sqlite3.connect(self.path, timeout=0, check_same_thread=False)
            stack.callback(self._probe.close)
            self.connection = connect(self.path, **_OWN)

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
            self._require_sound_disk()
            moved = self.connection.active
            self._refresh(cursor)
            if moved and self._state() == self.seed_state:  # so that no reset will follow
                self.connection.forget_last_rowid(cursor)
        return self._state()

    def changes(self) -> list[Change]:
        self.state()
        then, now = self._seed["main"], self._digests["main"]
        names = {name for name, _ in then.tables.items() ^ now.tables.items()}
        # A virtual table keeps its rows in ordinary ones named after it.
        for virtual in then.virtual | now.virtual:
            if own := names & {f"{virtual}_{part}" for part in _SHADOWS.split()}:
                names = names - own | {virtual}
        changes = []
        for name in sorted(name for name in names if not name.startswith("sqlite_")):
            old_key, before = _rows(self._template, name)
            key, after = _rows(self.connection, name)
            changes += row_changes(name, key or old_key, before, after)
        return changes

    def restore(self) -> None:
        """Put the seed back, under every open connection."""
        with suppress(SandboxError, sqlite3.Error):  # restoring may be the cure
            if self.state() == self.seed_state:
                return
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
            connection.forget_last_rowid(cursor)
            connection.disk_error = None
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
        return ascii([values, transaction, self.functions.draws, self._foreign_keys])

    def _at_seed(self, cursor: sqlite3.Cursor) -> None:
        self._digests = {
            name: replace(seed, version=pragma(cursor, f"{name}.schema_version"))
            for name, seed in self._seed.items()
        }
        self._uncommitted: set[str] = set()
        self.functions.draws = 0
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
        all_commits = self._all_commits
        with suppress(sqlite3.OperationalError):  # it is locked out by our own transaction
            all_commits = pragma(self._probe, "data_version")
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

    def _require_sound_disk(self) -> None:
        # What a tool met on a connection of its own shows only in the space that is left.
        full = shutil.disk_usage(self.path.parent).free < _SPARE_BYTES
        if problem := self.connection.disk_error or (full and "the disk is full"):
            raise SandboxError(
                f"SqliteWorld can't write to {self.path.parent}: {problem}. That is no answer of "
                "the tool's, so the run stops. Free some space, or set TMPDIR to another disk."
            )

    def _require_no_writer(self) -> None:
        for _ in range(2):
            try:
                self._probe.executescript("BEGIN IMMEDIATE; ROLLBACK")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                    raise
            gc.collect()  # a connection that a tool dropped keeps its lock until it is collected
        raise SandboxError(_LOCKED)


def _attached(cursor: sqlite3.Cursor) -> list[str]:
    names = [name for _, name, _ in cursor.execute("PRAGMA database_list")]
    return [name.encode("latin-1").decode() for name in names if name not in ("main", "temp")]


def _stop_if_locked(status: int, _remaining: int, _total: int) -> None:
    # Left to itself, `backup` would wait for ever.
    if status in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
        raise SandboxError(_LOCKED)


@dataclass(frozen=True, slots=True)
class Digest:
    """A schema's definitions, a hash of each table's rows, and the `value` that covers all."""

    version: int = 0  # SQLite's count of schema changes, which no two copies need share
    definitions: tuple[tuple[Any, ...], ...] = ()
    tables: dict[str, bytes] = field(default_factory=dict)
    scanned: frozenset[str] = frozenset()  # the tables that were read to make this digest
    value: str = ""
    virtual: frozenset[str] = frozenset()


def digest(cursor: sqlite3.Cursor, schema: str, last: Digest, stale: Set[str]) -> Digest:
    """Digest `schema`, taking from `last` the tables that are not `stale`.

    The cursor reads text as Latin-1, as `WatchedConnection.unobserved` arranges.
    """
    version, *settings = (
        pragma(cursor, f"{schema}.{name}")
        for name in ("schema_version", "user_version", "application_id")
    )
    query = f"SELECT type, name, sql, rootpage > 0 FROM {schema}.sqlite_master ORDER BY rowid"
    # Whether ANALYZE makes this table depends on how SQLite was compiled.
    definitions = tuple(row for row in cursor.execute(query) if row[1] != "sqlite_stat4")
    known = last.tables if (version, definitions) == (last.version, last.definitions) else {}

    is_stored = {
        name.encode("latin-1").decode(): stored
        for kind, name, _, stored in definitions
        if kind == "table"
    }
    # SQLite writes its own tables unannounced, and so does a virtual table, which keeps its
    # rows in ordinary ones named after it.
    virtual = frozenset(name for name, stored in is_stored.items() if not stored)
    unannounced = ("sqlite_", *(f"{name}_" for name in map(str.lower, virtual) if name in stale))
    tables, scanned = {}, set()
    for name in filter(is_stored.get, is_stored):
        if name in known and name.lower() not in stale and not name.lower().startswith(unannounced):
            tables[name] = known[name]
        else:
            tables[name] = _scan(cursor, schema, name)
            scanned.add(name.lower())
    value = hashlib.sha256(msgpack.encode([settings, definitions, tables])).hexdigest()
    return Digest(version, definitions, tables, frozenset(scanned), value, virtual)


def pragma(database: sqlite3.Cursor | sqlite3.Connection, name: str) -> int:
    """The value of a numeric pragma."""
    return int(database.execute(f"PRAGMA {name}").fetchall()[0][0])


def _scan(cursor: sqlite3.Cursor, schema: str, table: str) -> bytes:
    source = f"{schema}.{_quoted(table)} NOT INDEXED"
    try:
        cursor.execute(f"SELECT _rowid_, * FROM {source}")
    except sqlite3.OperationalError:  # WITHOUT ROWID; any other cause raises again
        cursor.execute(f"SELECT * FROM {source}")
    hasher = hashlib.sha256()
    for row in cursor:
        if _FOLDER_PREFIX in (packed := msgpack.encode(row)):
            packed = msgpack.encode([portable(v) if type(v) is str else v for v in row])
        hasher.update(packed)
    return hasher.digest()


def _rows(connection: WatchedConnection, table: str) -> tuple[list[str], list[Row]]:
    """A table's primary key and its rows, which are none if there is no such table."""
    with connection.unobserved(errors="replace") as cursor:
        query = "SELECT name, pk FROM pragma_table_info(?, 'main') ORDER BY pk"
        if not (columns := cursor.execute(query, [table]).fetchall()):
            return [], []
        cursor.execute(f"SELECT * FROM main.{_quoted(table)}")
        names = [column[0] for column in cursor.description]
        rows = [dict(zip(names, row, strict=True)) for row in cursor]
    return [name for name, place in columns if place], rows


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
