"""Where a world's database lives: on the user's server, or on a private one."""

import os
import re
import shutil
import stat
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import psycopg
from psycopg import errors
from psycopg.sql import SQL, Identifier

from sandbox._errors import SandboxError
from sandbox.worlds._server import PrivateServer
from sandbox.worlds._shared import temporary

Connection = psycopg.Connection[Any]

_URL = re.compile(r"(?P<server>postgres(?:ql)?(?:\+\w+)?://[^/?]*)(?:/[^?]*)?(?:\?(?P<query>.*))?")
_APPLICATION = "tool-sandbox"
_MARK = "Made by tool-sandbox, which may drop it: "
_INSTALLED = (
    "usr/lib/postgresql/*/bin/initdb",
    "usr/pgsql-*/bin/initdb",
    "opt/homebrew/opt/postgresql*/bin/initdb",
    "usr/local/opt/postgresql*/bin/initdb",
    "Applications/Postgres.app/Contents/Versions/*/bin/initdb",
)
_START = """
printf %s "$SECRET" > password
"$PROGRAM/initdb" --no-sync --username=postgres --pwfile=password --auth=scram-sha-256 \
    --encoding=UTF8 --locale={locale} data > /dev/null || exit
"$PROGRAM/postgres" -D data -h 127.0.0.1 -p "$PORT" -k "" -F -c autovacuum=off \
    -c full_page_writes=off -c dynamic_shared_memory_type=mmap -c log_min_messages=fatal
""".format(locale="en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8")
PRIVATE_URL = "postgresql://postgres:{SECRET}@127.0.0.1:{PORT}/postgres"


def running(server: PrivateServer) -> AbstractContextManager[None]:
    def answers() -> bool:
        with suppress(psycopg.OperationalError), connect(server.url, sslmode="disable"):
            return True
        return False

    folder, account = _folder_and_account()
    return server.running(programs(), _START, "QUIT", answers, folder, **account)


def programs() -> Path:
    """The folder of the server's programs, which installers often leave off the PATH."""
    found = [path for pattern in _INSTALLED for path in Path("/").glob(pattern)]
    found.sort(key=lambda path: list(map(int, re.findall(r"\d+", str(path)))), reverse=True)
    for initdb in filter(None, [shutil.which("initdb"), *found]):
        if (folder := Path(initdb).resolve().parent).joinpath("postgres").exists():
            return folder
    raise SandboxError(
        "PostgresWorld found no PostgreSQL server programs, such as initdb. Install them (apt "
        "install postgresql, brew install postgresql@18, or conda install postgresql), or pass "
        "the url= of a running server. Replay needs neither."
    )


def _folder_and_account() -> tuple[Path, dict[str, Any]]:
    """PostgreSQL refuses to run as root, so root lends it to `nobody`."""
    folder = temporary("tool-sandbox-postgres-")
    if os.geteuid() != 0:
        return folder, {}
    import pwd

    reachable = all(parent.stat().st_mode & stat.S_IXOTH for parent in folder.parents)
    if not (reachable and folder.parent.stat().st_mode & stat.S_IWOTH):
        folder = Path("/tmp", folder.name)
    nobody = pwd.getpwnam("nobody")
    return folder, {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def url_of(server: str, database: str) -> str:
    """`server`, naming another database. A driver, as in `postgresql+psycopg://`, is kept."""
    if not (parts := _URL.fullmatch(server.strip())):
        raise SandboxError(
            "PostgresWorld's url= must look like postgresql://user:password@localhost:5432."
        )
    options = (parts["query"] or "").split("&")
    query = "&".join(option for option in options if not option.startswith("dbname="))
    return f"{parts['server']}/{quote(database, safe='')}{query and '?'}{query}"


def connect(url: str, **options: Any) -> Connection:
    return psycopg.connect(
        _for_libpq(url), autocommit=True, client_encoding="utf8", connect_timeout=10, **options
    )


def _for_libpq(url: str) -> str:
    """Without what is meant for the app's driver or ORM, and with asyncpg's `ssl` as `sslmode`."""
    start, _, query = re.sub(r"^(\w+)\+\w+", r"\1", url.strip()).partition("?")
    known = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()}
    options = (re.sub("^ssl=(?!true|false)", "sslmode=", each) for each in query.split("&"))
    return f"{start}?{'&'.join(each for each in options if each.partition('=')[0] in known)}"


def make_role(connection: Connection, name: str) -> bool:
    """Make a role that can't log in, if there is none of that name, and tell whether it is new."""
    if connection.execute("SELECT FROM pg_roles WHERE rolname = %s", [name]).rowcount:
        return False
    with suppress(errors.DuplicateObject, errors.UniqueViolation), connection.transaction():
        create = SQL("CREATE ROLE {0}; COMMENT ON ROLE {0} IS {1}")
        connection.execute(create.format(Identifier(name), _MARK + name))
    return True


@contextmanager
def own_database(server: str, name: str, locale: dict[str, str]) -> Iterator[Connection]:
    """Create the database, stay connected to it, and drop it at the end.

    A comment marks it as a world's, and the connection as being in use. So a later world can drop
    what a killed process left, and nothing else.
    """
    named = psycopg.conninfo.conninfo_to_dict(_for_libpq(server))
    lobby = server if named.get("dbname") not in (None, name) else url_of(server, "postgres")
    database = Identifier(name)
    with connect(lobby) as admin:
        _make_way(admin, name)
        _create(admin, name, locale)
    try:
        with connect(url_of(server, name), application_name=_APPLICATION) as connection:
            connection.execute(SQL("COMMENT ON DATABASE {} IS {}").format(database, _MARK + name))
            for setting in ("timezone = 'UTC'", "synchronize_seqscans = off"):
                connection.execute(SQL("ALTER DATABASE {} SET {}").format(database, SQL(setting)))
            yield connection
    finally:
        with suppress(psycopg.OperationalError), connect(lobby) as admin:  # it may be gone
            _drop(admin, name)


def _create(admin: Connection, name: str, locale: dict[str, str]) -> None:
    """Where the server lacks a locale, ICU has the language's order, but for punctuation."""
    language = re.search(r"\b([a-z]{2,3})[_-]([A-Z]{2})\b", " ".join(locale.values()))
    tag = "-".join(language.groups()) if language else "und"
    for options in (locale, {"LOCALE_PROVIDER": "icu", "ICU_LOCALE": f"'{tag}'"}, {}):
        words = " ".join(f"{key} {value}" for key, value in options.items())
        try:
            create = f"CREATE DATABASE {Identifier(name).as_string()} TEMPLATE template0 {words}"
            admin.execute(create.encode())
            return
        except (psycopg.ProgrammingError, psycopg.DataError, psycopg.NotSupportedError) as error:
            if not options:
                raise
            if options is locale:
                problem = f"The server can't give the seed's database its locale ({error})."
                warnings.warn(f"{problem} Install it, or text may sort otherwise.", stacklevel=1)


def _make_way(admin: Connection, name: str) -> None:
    if admin.info.server_version < 140000 or admin.info.parameter_status("is_superuser") != "on":
        raise SandboxError(
            "PostgresWorld needs a superuser on PostgreSQL 14 or later, to see schema changes and "
            "pin the clock. Name one in url=, or leave url= out to get a private server."
        )
    databases = admin.execute(
        """SELECT datname::text, shobj_description(d.oid, 'pg_database') = %s || datname, EXISTS (
            SELECT FROM pg_stat_activity WHERE datid = d.oid AND application_name = %s
        ) FROM pg_database d WHERE datname = %s OR datname ~ '^tool_sandbox_[0-9a-f]{16}$'""",
        [_MARK, _APPLICATION, name],
    )
    for found, marked, in_use in databases.fetchall():
        if marked and not in_use:
            _drop(admin, found)
        elif found == name:
            why = "another world is using it" if in_use else "no world made it, so it is left alone"
            raise SandboxError(
                f"The database {name!r} exists, and {why}. Give database= another name, or leave "
                "it out and point the app at world.url."
            )


def _drop(admin: Connection, name: str) -> None:
    admin.execute(SQL("DROP DATABASE IF EXISTS {} WITH (FORCE)").format(Identifier(name)))
    ours = "SELECT rolname FROM pg_roles WHERE shobj_description(oid, 'pg_authid') = %s || rolname"
    for (role,) in admin.execute(ours, [_MARK]).fetchall():
        with suppress(psycopg.DatabaseError):  # another world is using it
            admin.execute(SQL("DROP ROLE {}").format(Identifier(role)))
