"""A SQLite connection that notes what it writes, and whose clock and random numbers repeat."""

import hashlib
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import lru_cache, partial, wraps
from operator import methodcaller
from typing import Any

_READS = {
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_RECURSIVE,
    sqlite3.SQLITE_SELECT,
}
_WRITES = {sqlite3.SQLITE_DELETE, sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE}
_LOSSLESS = methodcaller("decode", "latin-1")  # stored text need not be valid UTF-8
_DISK_ERRORS = {sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR}
# Each date function, with the version of SQLite that added it.
_DATE_FUNCTIONS = dict.fromkeys(("date", "datetime", "julianday", "strftime", "time"), (3, 0))
_DATE_FUNCTIONS |= {"unixepoch": (3, 38), "timediff": (3, 43)}
_KEYWORDS = {"current_date": "date", "current_time": "time", "current_timestamp": "datetime"}


def _guarded(names: str) -> Callable[[type[Any]], type[Any]]:
    """Have these methods take turns on their connection, and note a disk that fails.

    SQLite calls our authorizer and functions with its mutex held, and they need the GIL. A second
    thread that asked for the mutex while it held the GIL would stop both for good.
    """

    def guard(cls: type[Any], name: str) -> Any:
        own = vars(cls).get(name)

        @wraps(getattr(cls, name))
        def guarded(self: Any, *args: Any, **options: Any) -> Any:
            method = own or getattr(cls.__base__, name)  # which a sandbox may have hooked by now
            connection: Any = self.connection if isinstance(self, sqlite3.Cursor) else self
            with connection.turn:
                try:
                    return method(self, *args, **options)
                except sqlite3.OperationalError as error:
                    if getattr(error, "sqlite_errorcode", 0) & 0xFF in _DISK_ERRORS:
                        connection.disk_error = str(error)
                    raise

        return guarded

    def decorate(cls: type[Any]) -> type[Any]:
        for name in names.split():
            setattr(cls, name, guard(cls, name))
        return cls

    return decorate


@lru_cache
def _guarded_cursor(base: Any) -> Any:
    if not isinstance(base, type):  # a function that makes cursors
        return base

    @_guarded("execute executemany executescript fetchone fetchmany fetchall __next__ close")
    class Cursor(base):  # type: ignore[misc]
        def __del__(self) -> None:
            with suppress(sqlite3.Error):
                self.close()  # which frees its statement in turn

    return Cursor


@_guarded("commit rollback __exit__ backup blobopen create_function set_trace_callback")
class WatchedConnection(sqlite3.Connection):
    """An ordinary connection to its user. The notes are kept until a digest clears them.

    SQLite tells an authorizer of every table that a statement may write, through triggers and
    cascades too. It does so when compiling the statement, so the world caches none.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        self.turn = threading.RLock()
        super().__init__(*args, **options)
        self.disk_error: str | None = None
        self.active = False  # something ran that was not a plain read
        self.written: set[str] = set()  # table names, in lower case
        self.settled = False  # a transaction or savepoint began or ended
        self._savepoints: list[str] = []
        self._changes_before = 0  # `total_changes` when the transaction began
        self._ours = False
        self._authorizer: Callable[..., int] | None = None
        self._cursors: weakref.WeakSet[sqlite3.Cursor] = weakref.WeakSet()
        super().execute("PRAGMA trusted_schema = ON")
        super().set_authorizer(self._note)

    def __del__(self) -> None:
        if sqlite3 is not None:  # it is, late in the interpreter's exit
            with suppress(sqlite3.Error):
                self.close()

    def set_authorizer(self, authorizer_callback: Callable[..., int] | None) -> None:
        """Set the user's authorizer, which runs after our own."""
        self._authorizer = authorizer_callback

    def cursor(self, factory: Any = sqlite3.Cursor) -> Any:
        """Make a cursor, and remember it for `finish_reads`."""
        with self.turn:
            cursor = super().cursor(_guarded_cursor(factory))
            self._cursors.add(cursor)
        return cursor

    def execute(self, sql: str, parameters: Any = (), /) -> Any:
        """Run a statement on a new cursor. The base class would bypass `cursor`."""
        return self.cursor().execute(sql, parameters)

    def executemany(self, sql: str, parameters: Any, /) -> Any:
        return self.cursor().executemany(sql, parameters)

    def executescript(self, script: str, /) -> Any:
        return self.cursor().executescript(script)

    def blobopen(self, table: str, column: str, row: int, /, **options: Any) -> sqlite3.Blob:
        """Open a blob: the one way of writing that no authorizer hears of."""
        if not options.get("readonly"):
            self.active = True
            self.written.add(table.lower())
        return super().blobopen(table, column, row, **options)

    @property
    def always_in_transaction(self) -> bool:
        """Whether the user chose `autocommit = False`, which Python 3.12 added."""
        return getattr(self, "autocommit", None) is False

    def transaction(self) -> list[str]:
        """What a later COMMIT or ROLLBACK would act on: empty if no transaction is open."""
        if not self.in_transaction:
            return []
        opened = [] if self.always_in_transaction else ["open"]
        written = ["written"] if self.total_changes != self._changes_before else []
        return opened + written + self._savepoints

    def forget_transaction(self) -> None:
        """Drop the notes on a transaction that has ended."""
        self._savepoints, self._changes_before = [], self.total_changes

    def forget_last_rowid(self, cursor: sqlite3.Cursor) -> None:
        """An `INSERT OR IGNORE` that adds nothing reports it, and only an insert can set it."""
        if cursor.execute("SELECT last_insert_rowid()").fetchall() != [(0,)]:
            cursor.execute("SAVEPOINT sandbox")
            cursor.execute("CREATE TEMP TABLE sandbox_rowid (unused)")
            cursor.execute("INSERT INTO sandbox_rowid (rowid) VALUES (0)")
            cursor.execute("ROLLBACK TO sandbox")
            cursor.execute("RELEASE sandbox")
            self.forget_transaction()

    @contextmanager
    def unobserved(self, errors: str | None = None) -> Iterator[sqlite3.Cursor]:
        """A cursor that leaves no notes and is free of the user's factories and authorizer.

        It reads text as Latin-1 or, given what to do with `errors`, as UTF-8.
        """
        decode = methodcaller("decode", errors=errors) if errors else _LOSSLESS
        with self.turn:
            text_factory, self.text_factory = self.text_factory, decode
            self._ours = True
            try:
                yield sqlite3.Cursor(self)
            finally:
                self._ours = False
                self.text_factory = text_factory

    def finish_reads(self) -> None:
        """Release the locks of half-read cursors, which stay usable."""
        for cursor in list(self._cursors):
            with suppress(sqlite3.ProgrammingError):  # closed already
                cursor.execute("SELECT 1 WHERE 0")

    def _note(self, action: int, first: str | None, second: str | None, *rest: str | None) -> int:
        if action == sqlite3.SQLITE_PRAGMA and second and str(first).lower() == "trusted_schema":
            # It would ban our stand-ins from defaults and triggers, where SQLite's own are allowed.
            return sqlite3.SQLITE_IGNORE
        if self._ours:
            return sqlite3.SQLITE_OK
        if action not in _READS:
            self.active = True
            if not self.in_transaction or first == "BEGIN":
                self.forget_transaction()
            if action in _WRITES and first:
                self.written.add(first.lower())
            elif action == sqlite3.SQLITE_TRANSACTION:
                self.settled = True
            elif action == sqlite3.SQLITE_SAVEPOINT:
                self.settled = True
                self._savepoints.append(f"{first} {second}")
        if self._authorizer is None:
            return sqlite3.SQLITE_OK
        return self._authorizer(action, first, second, *rest)


class Functions:
    """Stands in for the functions that ask the operating system for the time or for chance.

    `draws` counts the random values handed out.
    """

    def __init__(self, now: Callable[[], datetime], stream: str) -> None:
        self.draws = 0
        self._now = now
        self._stream = stream
        # An untouched connection does the date arithmetic, so the answers stay SQLite's own.
        self._builtin = sqlite3.connect(":memory:", check_same_thread=False)

    def connect(self, *args: Any, **options: Any) -> WatchedConnection:
        self.install(connection := WatchedConnection(*args, **options))
        return connection

    def install(self, connection: sqlite3.Connection) -> None:
        """Replace the functions on `connection`."""
        for name, added in _DATE_FUNCTIONS.items():
            if sqlite3.sqlite_version_info >= added:
                # Only deterministic functions may be used in indexes and generated columns.
                connection.create_function(name, -1, partial(self._date, name), deterministic=True)
        for keyword, name in _KEYWORDS.items():
            connection.create_function(keyword, 0, partial(self._date, name))
        connection.create_function("random", 0, self._random)
        connection.create_function("randomblob", 1, self._randomblob)

    def close(self) -> None:
        """Let go of the helper connection."""
        self._builtin.close()

    def _date(self, name: str, *args: Any) -> Any:
        first = int(name == "strftime")  # the place of the first time value
        values, rest = list(args[:first]), args[first:]
        if not rest or _is(rest[0], "subsec", "subsecond"):  # no time value means now
            rest = ("now", *rest)
        now = self._now().astimezone(UTC).isoformat(timespec="milliseconds")
        values += [now if _is(value, "now") else value for value in rest]
        marks = ",".join("?" * len(values))
        return self._builtin.execute(f"SELECT {name}({marks})", values).fetchone()[0]

    def _random(self) -> int:
        return int.from_bytes(self._randomblob(8), signed=True)

    def _randomblob(self, size: Any) -> bytes:
        self.draws += 1
        return self.blob(self.draws, max(int(size or 0), 1))

    def blob(self, draw: int, size: int) -> bytes:
        return hashlib.shake_128(f"{self._stream} {draw}".encode()).digest(size)


def _is(value: object, *words: str) -> bool:
    return isinstance(value, str) and value.lower() in words
