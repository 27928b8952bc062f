"""SQL's clock and random numbers, made repeatable.

SQLite asks the operating system for both, so neither a pinned clock nor a reset would reach them.
"""

import hashlib
import sqlite3
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

# Each date function, with the position of its first time value.
_DATE_FUNCTIONS = {
    "date": 0,
    "datetime": 0,
    "julianday": 0,
    "strftime": 1,
    "time": 0,
    "timediff": 0,
    "unixepoch": 0,
}
_ADDED_IN = {"unixepoch": (3, 38), "timediff": (3, 43)}
_KEYWORDS = {"current_date": "date", "current_time": "time", "current_timestamp": "datetime"}


class Functions:
    """Stands in for the built-in functions. `draws` counts the random values handed out."""

    def __init__(self, now: Callable[[], datetime], stream: str) -> None:
        self.draws = 0
        self._now = now
        self._stream = stream
        # An untouched connection does the date arithmetic, so the answers stay SQLite's own.
        self._builtin = sqlite3.connect(":memory:", check_same_thread=False)

    def install(self, connection: sqlite3.Connection) -> None:
        """Replace the functions on `connection`."""
        for name in _DATE_FUNCTIONS:
            if sqlite3.sqlite_version_info >= _ADDED_IN.get(name, (3,)):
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
        first = _DATE_FUNCTIONS[name]
        values = list(args[:first])
        rest = args[first:]
        if not rest or _is(rest[0], "subsec", "subsecond"):  # no time value means now
            rest = ("now", *rest)
        values += [self._timestamp() if _is(value, "now") else value for value in rest]
        marks = ",".join("?" * len(values))
        return self._builtin.execute(f"SELECT {name}({marks})", values).fetchone()[0]

    def _timestamp(self) -> str:
        return self._now().astimezone(UTC).isoformat(timespec="milliseconds")

    def _random(self) -> int:
        return int.from_bytes(self._randomblob(8), signed=True)

    def _randomblob(self, size: Any) -> bytes:
        self.draws += 1
        source = hashlib.shake_128(f"{self._stream} {self.draws}".encode())
        return source.digest(max(int(size or 0), 1))


def _is(value: object, *words: str) -> bool:
    return isinstance(value, str) and value.lower() in words
