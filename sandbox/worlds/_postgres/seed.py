"""Running a script as psql would, but inside one database.

psql itself is not used: it is often not installed beside the driver, and it would obey `\\connect`,
`\\!` and whatever a `\\gexec` makes up.
"""

import re
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.sql import Identifier, Literal

from sandbox._text import clip
from sandbox.worlds._postgres.script import FLAGS, SKIPPED, Script, Statement, tokens
from sandbox.worlds._postgres.server import Connection, make_role

_ONLY_SHOWS = re.compile(r"\\(?:[altxzp]|d\w*|qecho|warn|conninfo|s[fv])\b|\\copy.*\sto\b", FLAGS)
_ARGUMENT = re.compile(r"'((?:[^'\\]|\\.|'')*)'|(:'\w+'|[^\s']+)")
_ALTER_DATABASE = re.compile(
    r'ALTER\s+DATABASE\s+(?:"[^"]*"|\S+)\s+(SET\s(?!TABLESPACE).*)?', FLAGS
)
_PLAIN_ROLE = re.compile(
    r"""CREATE\s+(?:ROLE|USER)\s+(?:"([^"]*)"|(\w+))
    (?:\s+(?:WITH|LOGIN|INHERIT|NO\w+|CREATEDB|ENCRYPTED|PASSWORD|'[^']*'))*\s*;?\Z""",
    FLAGS | re.VERBOSE,
)
_SERVER_WIDE = re.compile(
    r"(?:CREATE|ALTER|DROP)\s+(?:ROLE|USER(?!\s+MAPPING)|GROUP|SYSTEM|TABLESPACE|SUBSCRIPTION)\b",
    FLAGS,
)
# psql goes on after any error. If one of these fails, no table or row is lost.
_DISPENSABLE = re.compile(
    r"""DROP\b|(?:RE)?SET\b|GRANT\b|REVOKE\b|COMMENT\b|SECURITY\b|ANALY[SZ]E\b|VACUUM\b
    |ALTER\b.*\b(?:OWNER\s+TO|DROP\s+(?:CONSTRAINT|DEFAULT|IDENTITY))\b|ALTER\s+DEFAULT\b
    |(?P<missed>ALTER\b.*\bADD\s+(?:CONSTRAINT|PRIMARY|FOREIGN|UNIQUE|CHECK)\b
    |(?:CREATE|ALTER)(?!(?:\s+\w+){0,3}?\s+(?:TABLE|VIEW)\b(?<!ON\ TABLE)(?<!FOR\ TABLE)))""",
    FLAGS | re.VERBOSE,
)


class Session:
    """One run of a script. Unless the server is `private`, it is changed only by gaining roles."""

    def __init__(self, connection: Connection, role: str | None, *, private: bool) -> None:
        self._connection, self._private = connection, private
        self._roles = {role}  # to be made once a statement needs them
        self._variables = {"DBNAME": connection.info.dbname, "USER": connection.info.user}
        self._branches: list[bool | None] = []  # of each \if: taken, not yet, or no longer

    def run(self, script: Script) -> None:
        ended: set[Path] = set()
        for each in script.statements:
            name = re.sub(r"(?s)^\\(\w+|.).*", r"\1", each.command)
            if name in ("if", "elif", "else", "endif"):
                self._branch(each, name)
            elif not all(self._branches) or ended.intersection(each.files):
                continue
            elif name in ("q", "quit"):
                ended.add(each.files[-1])
            else:
                self._obey(each, name)
        if self._connection.info.transaction_status != TransactionStatus.IDLE:
            raise each.error(
                "it ends inside a transaction. Add COMMIT, or see if it was cut short."
            )

    def _branch(self, statement: Statement, name: str) -> None:
        if name == "if":
            self._branches.append(False if all(self._branches) else None)
        elif not self._branches:
            raise statement.error(f"this \\{name} has no \\if. Take it out.")
        is_open = self._branches.pop() is False
        if name != "endif":
            test = "".join(self._arguments(statement)) if name != "else" else "on"
            self._branches.append(bool(re.match("(?i)[ty1]|on", test)) if is_open else None)

    def _obey(self, statement: Statement, name: str) -> None:
        cursor = self._execute(statement) if statement.sql else None
        result: Any = cursor and cursor.description and cursor.pgresult
        rows = range(result.ntuples if result else 0)
        cells = [(n, result.get_value(row, n)) for row in rows for n in range(result.nfields)]
        match name, self._arguments(statement):
            case "set", [variable, *pieces]:
                self._variables[variable] = "".join(pieces)
            case "unset", [variable]:
                self._variables.pop(variable, None)
            case "gset", prefix if len(rows) == 1:
                for column, value in cells:
                    variable = "".join(prefix) + result.fname(column).decode()
                    self._variables.pop(variable, None)
                    self._variables |= {} if value is None else {variable: value.decode()}
            case "gexec", [] if statement.sql:
                for _, value in cells:
                    self._execute(statement._replace(sql=(value or b"").decode()))
            case (("" | "g" | "gx"), []):
                pass
            case _ if not _ONLY_SHOWS.match(statement.command):
                raise statement.error(
                    f"a seed can't run {clip(statement.command, 40)}. Take it out, or pass as the "
                    "seed a function that runs psql on its url."
                )

    def _arguments(self, statement: Statement) -> list[str]:
        found = _ARGUMENT.findall(statement.command)[1:]
        if any("`" in bare for _, bare in found):
            raise statement.error("a seed can't run a command in backquotes. Write its value.")
        return [
            self._spelled_out(bare) if bare else re.sub(r"['\\](['\\])", r"\1", quoted)
            for quoted, bare in found
        ]

    def _spelled_out(self, sql: str) -> str:
        """With variables' values, no comments, and `now()` for `CURRENT_TIMESTAMP` and its kin."""
        pieces, done = [], 0
        for token, end in tokens(sql):
            text, name = sql[token.start() : end], token[0].strip(":'\"{?}")
            if token["clock"] or (token["quote"] and sql[:2].upper() == "DO"):
                query = "SELECT information_schema.sandbox_pinned(%s)"
                [(text,)] = self._connection.execute(query, [text]).fetchall()
            elif text.startswith(("--", "/*")) and end <= len(sql):
                text = " " + "\n" * text.count("\n")
            elif text.startswith(":{"):
                text = str(name in self._variables).upper()
            elif text[0] == ":" and name in self._variables:
                value = self._variables[name]
                quote = {"'": Literal, '"': Identifier}.get(text[1])
                text = quote(value).as_string() if quote else value
            pieces += [sql[done : token.start()], text]
            done = end
        return "".join([*pieces, sql[done:]]).strip()

    def _execute(self, statement: Statement) -> psycopg.Cursor[Any] | None:
        sql, connection = self._spelled_out(statement.sql), self._connection
        if altered := _ALTER_DATABASE.match(sql):
            database = Identifier(connection.info.dbname).as_string()
            sql = f"ALTER DATABASE {database} {altered[1]}" if altered[1] else ""
        elif SKIPPED.match(sql):
            return None
        elif not self._private and (role := _PLAIN_ROLE.match(sql)):
            self._roles.add(role[1] or role[2].lower())
            return None
        elif not self._private and _SERVER_WIDE.match(sql):
            raise statement.error(
                "this would change the whole server at url=, which no reset undoes. Run it there "
                "yourself and take it out, or leave url= out."
            )
        dispensable = _DISPENSABLE.match(sql)
        inside = connection.info.transaction_status == TransactionStatus.INTRANS
        try:
            with connection.transaction() if dispensable and inside else nullcontext():
                if statement.data is None:
                    return connection.execute(sql.encode(), prepare=False)
                with connection.cursor().copy(sql.encode()) as copy:
                    copy.write(statement.data)
        except psycopg.Error as error:
            if connection.broken:
                raise
            if (dispensable or not inside) and self._supplies_role(sql, error):
                return self._execute(statement)
            problem = _explain(statement._replace(sql=sql), error)
            # A missing semicolon may have joined it to the rows that follow.
            if not dispensable or isinstance(error, psycopg.errors.SyntaxError):
                raise problem from None
            if dispensable["missed"] and not type(error).__name__.startswith("Duplicate"):
                warnings.warn(f"{problem} As in psql, the rest is loaded.", stacklevel=1)
        return None

    def _supplies_role(self, sql: str, error: psycopg.Error) -> bool:
        """A dump holds no roles. Most mentions of one can go, but a policy or a schema must not."""
        if error.diag.source_function != "get_role_oid":
            return False
        name = re.sub(r'(?s).*?"(.*)".*', r"\1", error.diag.message_primary or "")
        wanted = name in self._roles or re.match(r"CREATE\s+(?:POLICY|SCHEMA)\b", sql, FLAGS)
        return bool(wanted) and make_role(self._connection, name)


def _explain(statement: Statement, error: psycopg.Error) -> Exception:
    diag, below = error.diag, 0
    parts = [diag.message_primary or str(error), diag.message_detail, diag.message_hint]
    row = re.search(r"COPY .*?, line (\d+)", diag.context or "")
    if row and statement.source:
        parts.append(f"See {statement.source}, line {row[1]}")
    elif row:
        below = statement.sql.count("\n") + int(row[1])
    elif diag.statement_position:
        below = statement.sql.count("\n", 0, int(diag.statement_position))
    reason = ". ".join(clip(part.rstrip("."), 200) for part in parts if part)
    return statement.error(f"{reason}. Correct the seed there.", below)
