"""Reading a SQLite seed, which is a script or a database file, without changing it."""

import re
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path

from sandbox._files import read_text
from sandbox.worlds._shared import SeedError
from sandbox.worlds._sqlite.connection import Functions

_MAGIC = b"SQLite format 3\0"
_COMMENT = r"--[^\n]*|/\*.*?(?:\*/|\Z)"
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
    script = re.sub(r"\r\n?", "\n", read_text(path, error=SeedError))
    if not script.strip():
        raise SeedError(
            f"The seed {path} is empty. Export it again or, to start with no tables, put a "
            "comment in it."
        )
    if "\0" in script:
        raise SeedError(
            f"The seed {path} holds NUL bytes but is not a SQLite database. "
            "If it is a script, save it as UTF-8."
        )
    with closing(Functions(lambda: now, "seed")) as functions:
        functions.install(into)
        for start, end in _statements(script):
            try:
                into.execute(script[start:end]).fetchall()
            except sqlite3.Error as error:
                line = script.count("\n", 0, start) + 1
                raise SeedError(
                    f"{path}, line {line}: {str(error)[:200]}. Correct the statement that starts "
                    "there; a seed script holds SQL in SQLite's dialect and nothing else."
                ) from error
    if into.in_transaction:
        raise SeedError(
            f"The seed {path} ends inside a transaction. Add COMMIT, or see if it was cut short."
        )


def _statements(script: str) -> Iterator[tuple[int, int]]:
    """Where each statement starts and ends. `executescript` would not say which one failed."""
    start = _skip_blank(script, 0)
    for token in _TOKEN.finditer(script):
        # A semicolon inside a trigger's body does not end the statement.
        if token[0] == ";" and sqlite3.complete_statement(script[start : token.end()]):
            yield start, token.end()
            start = _skip_blank(script, token.end())
    if start < len(script):
        yield start, len(script)


def _skip_blank(script: str, start: int) -> int:
    blank = _BLANK.match(script, start)
    return blank.end() if blank else start
