"""Reading a SQLite seed, which is a script or a database file, without changing it."""

import re
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path

from sandbox.worlds._shared import SeedError, read_script
from sandbox.worlds._sqlite.connection import Functions

_MAGIC = b"SQLite format 3\0"
_COMMENT = r"--[^\r\n]*|/\*.*?(?:\*/|\Z)"
_BLANK = re.compile(rf"(?:\s+|{_COMMENT})*+", re.DOTALL)
_TOKEN = re.compile(rf"""{_COMMENT}|'[^']*'?|"[^"]*"?|`[^`]*`?|\[[^\]]*\]?|;""", re.DOTALL)


def load_seed(path: Path, into: sqlite3.Connection, now: datetime) -> None:
    """Fill the empty database `into`. A script sees `now` as the time."""
    try:
        with path.open("rb") as file:
            is_database = file.read(len(_MAGIC)) == _MAGIC
        if is_database:
            _copy_database(path, into)
        else:
            _run_script(path, into, now)
    except OSError as error:
        raise SeedError(
            f"Can't read the seed {path}: {error.strerror}. "
            "Give the path of a .sql script or a SQLite database file."
        ) from error
    except sqlite3.Error as error:
        raise SeedError(
            f"Can't read the seed {path}: {error}. Restore the file or export it again."
        ) from error


def _copy_database(path: Path, into: sqlite3.Connection) -> None:
    # Even a read-only connection leaves files beside a WAL database, so open a copy.
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copyfile(path, Path(folder, "seed"))
        for suffix in ("-wal", "-journal"):
            with suppress(FileNotFoundError):
                shutil.copyfile(f"{path.resolve()}{suffix}", f"{copy}{suffix}")
        with closing(sqlite3.connect(copy)) as source:
            source.execute("PRAGMA journal_mode = DELETE").fetchall()
            source.backup(into)


def _run_script(path: Path, into: sqlite3.Connection, now: datetime) -> None:
    script = _with_plain_line_ends(read_script(path))
    with closing(Functions(lambda: now, "seed")) as functions:
        functions.install(into)
        into.create_function("unistr", 1, _unistr, deterministic=True)
        for start, end in _statements(script):
            try:
                _execute(into, script[start:end])
            except sqlite3.Error as error:
                line = script.count("\n", 0, start) + 1
                raise SeedError(
                    f"{path}, line {line}: {str(error)[:200]}. Correct the statement that starts "
                    "there; a seed script holds SQL in SQLite's dialect and nothing else."
                ) from error
    into.execute("PRAGMA writable_schema = RESET")  # a dump adds virtual tables that way
    if into.in_transaction:
        raise SeedError(
            f"The seed {path} ends inside a transaction. Add COMMIT, or see if it was cut short."
        )


def _execute(into: sqlite3.Connection, statement: str) -> None:
    """Also what the dump tools write, and SQLite itself can't read back."""
    try:
        into.execute(statement).fetchall()
    except sqlite3.OperationalError as error:
        problem, _, name = str(error).partition(": ")
        if (problem, name) == ("no such column", "Inf") and statement.startswith("INSERT"):
            infinite = re.compile(rf"{_TOKEN.pattern}|\bInf\b", re.DOTALL)
            into.execute(infinite.sub(lambda m: "9e999" if m[0] == "Inf" else m[0], statement))
            return
        # Some builds lack these statistics, and a virtual table's rows come again in its own.
        virtual = "SELECT 1 FROM sqlite_master WHERE name = ? AND rootpage = 0"
        spare = name.startswith("sqlite_stat") or into.execute(virtual, [name]).fetchall()
        if not (problem == "no such table" and spare):
            raise


def _with_plain_line_ends(script: str) -> str:
    """A schema is kept as it was typed, so its line ends would count. A string's are data."""
    if "\r" not in script:
        return script
    return re.sub(
        rf"{_TOKEN.pattern}|\r\n?",
        lambda token: token[0] if token[0][0] == "'" else re.sub(r"\r\n?", "\n", token[0]),
        script,
        flags=re.DOTALL,
    )


def _unistr(text: str) -> str:
    """How dumps write control characters since SQLite 3.50, which added this function."""
    escape = r"\\(?:\\|u?([0-9a-fA-F]{4})|\+([0-9a-fA-F]{6})|U([0-9a-fA-F]{8}))"
    return re.sub(escape, lambda m: chr(int(m[m.lastindex], 16)) if m.lastindex else "\\", text)


def _statements(script: str) -> Iterator[tuple[int, int]]:
    """Where each statement starts and ends. `executescript` would not say which one failed."""
    start = _BLANK.match(script).end()  # type: ignore[union-attr]
    for token in _TOKEN.finditer(script):
        # A semicolon inside a trigger's body does not end the statement.
        if token[0] == ";" and sqlite3.complete_statement(script[start : token.end()]):
            yield start, token.end()
            start = _BLANK.match(script, token.end()).end()  # type: ignore[union-attr]
    yield start, len(script)
