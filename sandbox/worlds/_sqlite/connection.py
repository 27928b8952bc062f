"""A SQLite connection that notes which tables its statements write."""

import sqlite3
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from operator import methodcaller
from pathlib import Path
from typing import Any

_READS = {
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_RECURSIVE,
    sqlite3.SQLITE_SELECT,
}
_WRITES = {sqlite3.SQLITE_DELETE, sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE}
_LOSSLESS = methodcaller("decode", "latin-1")  # stored text need not be valid UTF-8


class WatchedConnection(sqlite3.Connection):
    """An ordinary connection to its user. The notes are kept until a digest clears them.

    SQLite tells an authorizer of every table that a statement may write, through triggers and
    cascades too. It does so when compiling the statement, so none is cached.
    """

    def __init__(self, path: Path | str) -> None:
        super().__init__(path, check_same_thread=False, cached_statements=0)
        self.active = False  # something ran that was not a plain read
        self.written: set[str] = set()  # table names, in lower case
        self.settled = False  # a transaction or savepoint began or ended
        self._savepoints: list[str] = []
        self._changes_before = 0  # `total_changes` when the transaction began
        self._ours = False
        self._authorizer: Callable[..., int] | None = None
        self._cursors: weakref.WeakSet[sqlite3.Cursor] = weakref.WeakSet()
        super().set_authorizer(self._note)

    def __del__(self) -> None:
        with suppress(sqlite3.Error):
            self.close()

    def set_authorizer(self, authorizer_callback: Callable[..., int] | None) -> None:
        """Set the user's authorizer, which runs after our own."""
        self._authorizer = authorizer_callback

    def cursor(self, factory: Any = sqlite3.Cursor) -> Any:
        """Make a cursor, and remember it for `finish_reads`."""
        cursor = super().cursor(factory)
        self._cursors.add(cursor)
        return cursor

    def execute(self, sql: str, parameters: Any = (), /) -> sqlite3.Cursor:
        """Run a statement on a new cursor. The base class would bypass `cursor`."""
        cursor: sqlite3.Cursor = self.cursor()
        return cursor.execute(sql, parameters)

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

    @contextmanager
    def unobserved(self) -> Iterator[sqlite3.Cursor]:
        """A cursor that leaves no notes and is free of the user's factories and authorizer."""
        text_factory, self.text_factory = self.text_factory, _LOSSLESS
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
