"""Running a SQL script as psql would, `COPY` data included, but inside one database."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psycopg
from psycopg import errors
from psycopg.pq import TransactionStatus
from psycopg.sql import Identifier

from sandbox._text import clip
from sandbox.worlds._postgres.server import Connection
from sandbox.worlds._shared import SeedError, read_script

_FLAGS = re.IGNORECASE | re.DOTALL
_CLOCK = (
    r"(?<![.$])(?<!\bAS\ )\b(?:current_(?:date|time|timestamp)|localtime(?:stamp)?)\b(?:\(\d\))?"
)
_TOKEN = re.compile(
    rf"""--[^\n]*|/\*|\\[^\n]*|[();]|"[^"]*"?|(?<![\w$])E'(?:[^'\\]|\\.|'')*+'?|'[^']*'?
    |(?<![\w$])(?P<quote>\$(?:[^\W\d]\w*)?\$).*?(?:(?P=quote)|\Z)
    |\b(?:BEGIN\s+ATOMIC|CASE|END)\b|(?P<clock>{_CLOCK})""",
    _FLAGS | re.VERBOSE,
)
_SPACE = re.compile(r"\s*")
_COMMENT_EDGE = re.compile(r"/\*|\*/")
_COPY = re.compile(r"COPY\b.*\bFROM\s+STDIN\b", _FLAGS)
_COPY_DATA = re.compile(r"[^\n]*\n(.*?)^\\\.\r?$", re.DOTALL | re.MULTILINE)

# The world has a database already, and the text is UTF-8 by now.
_SKIPPED = re.compile(
    r"\\(?:restrict|unrestrict|c|connect|echo|encoding|pset|timing|set\s+ON_ERROR_STOP)\b"
    r"|(?:CREATE|DROP|COMMENT\s+ON)\s+DATABASE\b|(?:GRANT|REVOKE)\b[^;]*\bON\s+DATABASE\b"
    r"|SET\s+(?:client_encoding|SESSION\s+AUTHORIZATION)\b",
    _FLAGS,
)
_ALTER_DATABASE = re.compile(
    r'ALTER\s+DATABASE\s+(?:"[^"]*"|\S+)\s+(SET\s(?!TABLESPACE).*)?', _FLAGS
)
_SERVER_WIDE = re.compile(
    r"(?:CREATE|ALTER|DROP)\s+(?:ROLE|USER(?!\s+MAPPING)|GROUP|SYSTEM|TABLESPACE|SUBSCRIPTION)\b",
    _FLAGS,
)
# A dump names its own server's roles and settings, and may create what is there already.
_OPTIONAL = re.compile(
    r"GRANT\b|REVOKE\b|ALTER\s+DEFAULT\s+PRIVILEGES\b|ALTER\b[^;]*\bOWNER\s+TO\b|SET\s+\w+_timeout\b"
    r"|CREATE\s+(?:ROLE|USER|SCHEMA\s+public)\b",
    _FLAGS,
)


class _Statement(NamedTuple):
    line: int
    text: str
    data: str | None = None  # the rows that follow a COPY


class Script:
    """A `.sql` seed. Its `digest` owes nothing to the comments between its statements."""

    def __init__(self, path: Path) -> None:
        self._path = path
        statements = self._split(read_script(path))
        self._statements = [each for each in statements if not _SKIPPED.match(each.text)]
        hasher = hashlib.sha256()
        for _, text, data in self._statements:
            hasher.update(f"{text}\0{data}\0".replace("\r\n", "\n").encode())
        self.digest = hasher.hexdigest()

    def run(self, connection: Connection, *, private: bool) -> None:
        """Unless the server is `private`, a statement that reaches past the database is refused."""
        for line, text, _ in self._statements:
            if text.startswith("\\"):
                raise SeedError(
                    f"{self._path}, line {line}: {clip(text, 40)} is a command of psql, not SQL. "
                    "Take it out, or pass as the seed a function that runs psql on its url."
                )
            if not private and _SERVER_WIDE.match(text):
                raise SeedError(
                    f"{self._path}, line {line}: this would change the whole server at url=, which "
                    "no reset undoes. Run it there yourself and take it out, or leave url= out."
                )
        for statement in self._statements:
            try:
                _execute(connection, statement)
            except psycopg.Error as error:
                if connection.broken:
                    raise
                raise SeedError(f"{self._path}, {_explain(statement, error)}") from None
        if connection.info.transaction_status != TransactionStatus.IDLE:
            raise SeedError(
                f"The seed {self._path} ends inside a transaction. Add COMMIT, or see if it was "
                "cut short."
            )

    def _split(self, script: str) -> Iterator[_Statement]:
        line, counted, start = 1, 0, _skip_blank(script, 0)
        while start < len(script):
            line, counted = line + script.count("\n", counted, start), start
            end = _statement_end(script, start)
            text, data = script[start:end], None
            if _COPY.match(text):
                if not (rows := _COPY_DATA.match(script, end)):
                    raise SeedError(
                        f"{self._path}, line {line}: the data of this COPY has no closing line, "
                        "\\. Add one, or see if the file was cut short."
                    )
                data, end = rows[1], rows.end()
            yield _Statement(line, text, data)
            start = _skip_blank(script, end)


def _tokens(script: str, at: int) -> Iterator[re.Match[str]]:
    while token := _TOKEN.search(script, at):
        at = _comment_end(script, token.start()) if token[0] == "/*" else token.end()
        yield token


def _statement_end(script: str, start: int) -> int:
    """A semicolon ends nothing inside brackets, or in a function's body of plain SQL."""
    brackets = blocks = 0
    for token in _tokens(script, start):
        word = token[0][:5].upper()
        brackets += (word == "(") - (word == ")")
        blocks += word == "BEGIN" or (blocks and (word == "CASE") - (word == "END"))
        if script[start] == "\\" or (word == ";" and brackets <= 0 and not blocks):
            return token.end()
    return len(script)


def _skip_blank(script: str, at: int) -> int:
    while True:
        at = _SPACE.match(script, at).end()  # type: ignore[union-attr]
        if script.startswith("/*", at) and (end := _comment_end(script, at)) <= len(script):
            at = end
        elif script.startswith("--", at):
            at = next(_tokens(script, at)).end()
        else:
            return at


def _comment_end(script: str, start: int) -> int:
    depth = 0
    for edge in _COMMENT_EDGE.finditer(script, start):
        if not (depth := depth + (1 if edge[0] == "/*" else -1)):
            return edge.end()
    return len(script) + 1  # never closed, which the server will say


def _execute(connection: Connection, statement: _Statement) -> None:
    text = statement.text
    if altered := _ALTER_DATABASE.match(text):
        database = Identifier(connection.info.dbname).as_string()
        text = f"ALTER DATABASE {database} {altered[1]}" if altered[1] else ""
    if statement.data is not None:
        with connection.cursor().copy(text.encode()) as copy:
            copy.write(statement.data)
    elif _OPTIONAL.match(text):
        harmless = (errors.UndefinedObject, errors.DuplicateObject, errors.DuplicateSchema)
        with suppress(*harmless), connection.transaction():
            connection.execute(text.encode())
    else:
        connection.execute(_pinned(connection, text).encode(), prepare=False)


def _pinned(connection: Connection, text: str) -> str:
    """With `now()` for `CURRENT_TIMESTAMP` and its kin, so that seeded rows repeat."""
    if not re.search(_CLOCK, text, _FLAGS):
        return text
    query, pieces, done = "SELECT information_schema.sandbox_pinned(%s)", [], 0
    rewrite = cache(lambda source: connection.execute(query, [source]).fetchall()[0][0])
    for token in _tokens(text, 0):
        if token["clock"] or (token["quote"] and text[:2].upper() == "DO"):
            pieces += [text[done : token.start()], rewrite(token[0])]
            done = token.end()
    return "".join([*pieces, text[done:]])


def _explain(statement: _Statement, error: psycopg.Error) -> str:
    diag, line = error.diag, statement.line
    if statement.data is not None and (
        row := re.search(r"COPY .*?, line (\d+)", diag.context or "")
    ):
        line += statement.text.count("\n") + int(row[1])
    elif diag.statement_position:
        line += statement.text.count("\n", 0, int(diag.statement_position))
    parts = [diag.message_primary or str(error), diag.message_detail, diag.message_hint]
    reason = ". ".join(clip(part.rstrip("."), 200) for part in parts if part)
    return f"line {line}: {reason}. Correct the seed there; it holds SQL in PostgreSQL's dialect."
