"""A seeded PostgreSQL database: noticing that it changed, and putting it back."""

import gc
import re
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from importlib.resources import files
from typing import Any

from psycopg import DataError
from psycopg.adapt import Buffer, Loader
from psycopg.errors import UndefinedColumn, UndefinedTable
from psycopg.pq import Format
from psycopg.rows import dict_row

from sandbox import _clock
from sandbox._errors import SandboxError
from sandbox._protocols import Change
from sandbox.worlds._postgres.server import Connection, make_role
from sandbox.worlds._shared import FOLDER_PREFIX, Row, SeedError, folder_pattern, row_changes

LOCKED = (
    "A connection to world.url is in the middle of a transaction that has written or locked "
    "something, which the world can neither see nor undo. Have each tool commit or roll back "
    "before it returns."
)
# Rows are digested as text, so all that shapes the text is fixed. No trigger of the app's fires.
_SETTINGS = """
    SET sandbox.own = on; SET session_replication_role = replica;
    SET timezone = 'UTC'; SET datestyle = 'ISO'; SET intervalstyle = 'postgres';
    SET extra_float_digits = 1; SET bytea_output = 'hex'; SET check_function_bodies = off;
    SET lock_timeout = '5s'; SET statement_timeout = 0; SET idle_session_timeout = 0;
    SET synchronous_commit = off; SET max_parallel_workers_per_gather = 0; SET jit = off;
    SET default_transaction_isolation = 'read committed'
"""
_TABLES = """
    SELECT c.oid, c.oid::regclass::text,
        (SELECT CASE n.nspname WHEN 'public' THEN '' ELSE n.nspname || '.' END || root.relname
         FROM pg_class root JOIN pg_namespace n ON n.oid = root.relnamespace
         WHERE root.oid = coalesce(pg_partition_root(c.oid), c.oid)),
        ARRAY(SELECT attname::text
              FROM pg_constraint, unnest(conkey) WITH ORDINALITY k (number, place), pg_attribute
              WHERE conrelid = c.oid AND contype = 'p' AND (attrelid, attnum) = (c.oid, number)
              ORDER BY place),
        ARRAY(SELECT attname || ' ' || format_type(atttypid, atttypmod) FROM pg_attribute
              WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum)
    FROM pg_class c JOIN information_schema.sandbox_schemas n ON n.oid = relnamespace
    WHERE relkind = 'r'
"""
_SEQUENCES = """
    SELECT seqrelid::regclass::text, seqcache FROM pg_sequence JOIN pg_class c ON c.oid = seqrelid
    WHERE relpersistence <> 't'
"""
_TAKE_NOTES = """
    WITH notes AS (DELETE FROM information_schema.sandbox_log RETURNING *)
    SELECT array_agg(relation), array_agg(ddl) FILTER (WHERE ddl IS NOT NULL),
        array_agg(made) FILTER (WHERE made IS NOT NULL), array_agg(dropped),
        EXISTS (
            SELECT FROM pg_locks WHERE relation = 'information_schema.sandbox_log'::regclass
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
            AND mode = 'RowExclusiveLock' AND pid IS DISTINCT FROM pg_backend_pid()
        ),
        array_to_string(ARRAY({}), ' ')
    FROM notes
"""
# The one role that every policy is for, or else a role of PostgreSQL's that has no powers.
_BOUND_ROLE = """
    SELECT CASE WHEN min(role) = max(role) AND min(role) <> 0 THEN pg_get_userbyid(min(role))
        ELSE 'pg_database_owner' END
    FROM pg_policy, unnest(polroles) role HAVING count(*) > 0
"""
_SEARCH_EVERYWHERE = """
    SELECT set_config('search_path', string_agg(quote_ident(nspname), ','), false)
    FROM information_schema.sandbox_schemas
"""
_OTHERS = """
    SELECT FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()
        AND backend_type = 'client backend'
"""
# Migration tools note there when they ran.
_MIGRATION_LOG = re.compile("migration|flyway_schema_history|_yoyo_|databasechangelog")


@dataclass(frozen=True, slots=True)
class _Table:
    oid: int
    name: str  # quoted, for SQL
    label: str  # for changes(), where a partition goes by its table
    key: list[str]
    columns: list[str]

    @property
    def copy(self) -> str:
        return f"information_schema.sandbox_seed_{self.oid}"


class Database:
    """Looks through the world's own connection. Triggers tell it which tables were written."""

    def __init__(
        self,
        connection: Connection,
        fill: Callable[[], None],
        at: datetime,
        role: str | None,
        known_as: str | None,
    ) -> None:
        self._known_as, self._role_given = known_as, role or ""
        self.connection, self._fill, self._seeded_at, self._role = connection, fill, at, role
        self._now: str | None = None
        self._notes = connection.cursor()  # asked twice a call, and quicker when it is kept
        self._positions: dict[str, str] = {}  # of the sequences, as "last_value,is_called"
        # Only its own session can read a temporary table, so its state is how often it was written.
        self._temporary: Counter[int] = Counter()
        connection.execute(_SETTINGS)
        for name in ("watch.sql", "reset.sql"):
            connection.execute(files(__package__).joinpath(name).read_bytes())
        for name in ("date", "time", "timetz", "timestamp", "timestamptz", "interval"):
            _load_as_text_if_need_be(connection, name)
        self._seed()
        if self._role and not _soon(lambda: not self._run(_OTHERS)):
            raise SeedError(
                f"The seed's function left a connection open, which would not act as {self._role} "
                "and would see every row. Close it, as with engine.dispose(), before returning."
            )

    @property
    def lost(self) -> bool:
        return self.connection.broken

    @property
    def draws(self) -> int:
        return int(self._positions["information_schema.sandbox_draws"].partition(",")[0])

    def state(self) -> str:
        self._refresh()
        tables = [(name, digest) for name, digest in sorted(self._digests.items()) if digest]
        sequences = sorted(self._positions.items() - self._seed_positions.items())
        temporary = [count for _, count in sorted(self._temporary.items())]
        differences = [sorted(self._ddl), tables, sequences, *temporary]
        return self.seed_state + (ascii(differences) if any(differences) else "")

    def _describe_seed(self) -> str:
        """All that the seed made, for one that can't be known by its text."""
        tables = [
            (name, table.columns, None if _MIGRATION_LOG.search(name) else self._seed_digest(name))
            for name, table in sorted(self._seed_tables.items())
        ]
        return ascii([tables, sorted(self._seed_positions.items())]) + self._role_given

    def changes(self) -> list[Change]:
        self._refresh()
        names = {name for name, digest in self._digests.items() if digest}
        names |= self._seed_tables.keys() - self._tables.keys()
        rows: dict[str, tuple[list[str], list[Row], list[Row]]] = {}
        for name in sorted(names):
            then, now = self._seed_tables.get(name), self._tables.get(name)
            table = now or self._seed_tables[name]
            _, before, after = rows.setdefault(table.label, (table.key, [], []))
            seeded, live = then.copy if then else None, name if now else None
            before += self._rows(seeded, without=live)
            after += self._rows(live, without=seeded)
        return [change for label, each in rows.items() for change in row_changes(label, *each)]

    def restore(self) -> None:
        """Put the seed back, under every open connection."""
        self._look()
        if self._temporary:
            query = "SELECT relkind, oid::regclass::text FROM pg_class WHERE oid = ANY(%s::oid[])"
            for kind, name in self.connection.execute(query, [list(self._temporary)]).fetchall():
                self._run(f"DROP {'VIEW' if kind == 'v' else 'TABLE'} IF EXISTS {name} CASCADE")
        if self._ddl:
            self._run("CALL information_schema.sandbox_empty()")
            self._seed()
            return
        if written := sorted(self._stale | self._digests.keys()):
            self._refill(written)
            self._run("VACUUM (TRUNCATE false) information_schema.sandbox_log")
        for name, position in self._seed_positions.items() - self._positions.items():
            self.connection.execute("SELECT setval(%s, %s, %s)", [name, *position.split(",")])
        self._at_seed()

    def _set_clock(self, now: str | None) -> None:
        if now != self._now:
            query = "UPDATE information_schema.sandbox_clock SET pinned = %s"
            self.connection.execute(query, [now])
            self._now = now

    def _seed(self) -> None:
        self._ddl = ["seeding"]  # if it is cut short, the next reset starts again
        self._set_clock(self._seeded_at.isoformat())
        self._fill()
        self._run("CALL information_schema.sandbox_check(true)")
        self._survey()
        self._seed_tables = self._tables
        self._seed_digests: dict[str, str] = {}
        self._refilled_by: dict[str, str] = {}
        self._run("CALL information_schema.sandbox_keep()")
        self._refill(list(self._tables))  # so that rows lie just as they will after any reset
        self._role = self._role or next((name for (name,) in self._run(_BOUND_ROLE)), None)
        if self._role:  # policies don't bind the superuser whom the URL names
            make_role(self.connection, self._role)
            self.connection.execute("CALL information_schema.sandbox_connect_as(%s)", [self._role])
        self._run("TRUNCATE information_schema.sandbox_log")
        self._look()
        self._seed_positions = self._positions
        self.seed_state = self._known_as or self._describe_seed()
        self._at_seed()

    def _at_seed(self) -> None:
        self._run("CALL information_schema.sandbox_settle()")
        self._ddl = []
        self._temporary.clear()
        self._stale: set[str] = set()
        self._digests: dict[str, str] = {}  # of the tables that were written; "" if as seeded

    def _survey(self) -> None:
        """List the tables and sequences, and watch them."""
        self._run("SET search_path = ''")  # so that each name has its schema
        self._tables = {row[1]: _Table(*row) for row in self._run(_TABLES)}
        self._names = {table.oid: name for name, table in self._tables.items()}
        self._sequences = dict(self._run(_SEQUENCES))
        self._run(_SEARCH_EVERYWHERE)  # a function in an index may name another without one
        positions = (f"SELECT last_value || ',' || is_called FROM {s}" for s in self._sequences)
        self._notes_query = _TAKE_NOTES.format(" UNION ALL ".join(positions)).encode()
        self._stale, self._digests = set(self._tables), {}
        for oid in self._names:
            self._run(f"SELECT information_schema.sandbox_watch({oid})")
        for name, cached in self._sequences.items():
            if cached > 1:  # a connection would keep its numbers across a reset
                self._run(f"ALTER SEQUENCE {name} CACHE 1")

    def _look(self) -> None:
        self._set_clock(_clock.current())
        if not _soon(lambda: not self._take_notes()):
            raise SandboxError(LOCKED)

    def _take_notes(self) -> bool:
        """Learn what was written, in one round trip, and tell whether a write is uncommitted."""
        try:
            [notes] = self._notes.execute(self._notes_query, prepare=True).fetchall()
        except (UndefinedTable, UndefinedColumn):  # a sequence was dropped
            self._survey()
            return self._take_notes()
        written, ddl, made, dropped, writing, positions = notes
        self._stale |= {self._names[oid] for oid in written or () if oid in self._names}
        self._temporary.update(made)
        self._temporary.update(oid for oid in written or () if oid in self._temporary)
        for oid in dropped or ():
            del self._temporary[oid]
        self._positions = dict(zip(self._sequences, positions.split(), strict=True))
        if ddl:
            self._ddl += ddl
            self._survey()
            return self._take_notes()
        return bool(writing)

    def _refresh(self) -> None:
        self._look()
        for name in list(self._stale):
            # A row that is written moves, which a later query without ORDER BY would show.
            as_seeded = f"xmin = '{self._refilled_by.get(name, 0)}'::xid"
            digest = self._digest(name, as_seeded)
            self._digests[name] = "" if digest == self._seed_digest(name) else digest
            self._stale.remove(name)

    def _seed_digest(self, name: str) -> str | None:
        if name in self._seed_tables and name not in self._seed_digests:
            self._seed_digests[name] = self._digest(self._seed_tables[name].copy, "true")
        return self._seed_digests.get(name)

    def _digest(self, source: str, as_seeded: str) -> str:
        """In any order, since that of written rows depends on when dead ones were pruned."""
        query = f"""
            SELECT count(*) || ' ' || coalesce(sum(hashtextextended(CASE strpos(line, %s) WHEN 0
                THEN line ELSE regexp_replace(line, %s, '<folder>', 'g') END, 0)), 0)
            FROM (SELECT ROW({as_seeded}, t.*)::text FROM ONLY {source.replace("%", "%%")} t
                OFFSET 0) lines (line)
        """
        rows = self.connection.execute(query, [FOLDER_PREFIX, folder_pattern()]).fetchall()
        return str(rows[0][0])

    def _rows(self, source: str | None, without: str | None) -> list[Row]:
        if source is None:
            return []
        lines = "SELECT ROW(t.*)::text FROM ONLY {} t"
        only = " EXCEPT ALL ".join(lines.format(name) for name in (source, without) if name)
        query = f"""
            SELECT (whole).* FROM (
                SELECT line::{source} FROM ({only}) lines (line) ORDER BY line COLLATE "C" OFFSET 0
            ) found (whole)
        """
        return self.connection.cursor(row_factory=dict_row).execute(query.encode()).fetchall()

    def _refill(self, names: list[str]) -> None:
        # TRUNCATE would wait for a reader that sits in a transaction, and would take with it every
        # table that refers to this one.
        force = "CALL information_schema.sandbox_force(%s::regclass, %s)"
        for name in names:
            self._stale.add(name)
            self.connection.execute(force, [name, f"DELETE FROM ONLY {name}"])
            self._run(f"VACUUM (FULL, SKIP_LOCKED) {name}")
            refill = f"SELECT information_schema.sandbox_refill({self._seed_tables[name].oid})"
            [(self._refilled_by[name],)] = self._run(refill)

    def _run(self, query: str) -> list[Any]:
        cursor = self.connection.execute(query.encode(), prepare=False)
        return cursor.fetchall() if cursor.description is not None else []


def _soon(holds: Callable[[], bool]) -> bool:
    for pause in (0.01, 0.1, 0.5, 1):
        if holds():
            return True
        gc.collect()  # a connection that the app dropped holds on until it is collected
        time.sleep(pause)
    return False


def _load_as_text_if_need_be(connection: Connection, name: str) -> None:
    """Python has no value for a time such as 'infinity'."""
    oid = connection.adapters.types[name].oid
    strict: Any = connection.adapters.get_loader(oid, Format.TEXT)

    class Lenient(Loader):
        def load(self, data: Buffer) -> Any:
            try:
                return strict(oid, connection).load(data)
            except DataError:
                return bytes(data).decode()

    connection.adapters.register_loader(oid, Lenient)
