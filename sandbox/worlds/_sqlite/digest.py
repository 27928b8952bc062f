"""A digest of one SQLite schema (`main` or `temp`), kept table by table."""

import hashlib
import sqlite3
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any

from msgspec import msgpack


@dataclass(frozen=True, slots=True)
class Digest:
    """A schema's definitions, a hash of each table's rows, and the `value` that covers all."""

    version: int = 0  # SQLite's count of schema changes, which no two copies need share
    definitions: tuple[tuple[Any, ...], ...] = ()
    tables: dict[str, bytes] = field(default_factory=dict)
    scanned: frozenset[str] = frozenset()  # the tables that were read to make this digest
    value: str = ""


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
    virtual = {name.lower() for name, stored in is_stored.items() if not stored}
    unannounced = ("sqlite_", *(f"{name}_" for name in virtual & stale))
    tables, scanned = {}, set()
    for name in filter(is_stored.get, is_stored):
        if name in known and name.lower() not in stale and not name.lower().startswith(unannounced):
            tables[name] = known[name]
        else:
            tables[name] = _scan(cursor, schema, name)
            scanned.add(name.lower())
    value = hashlib.sha256(msgpack.encode([settings, definitions, tables])).hexdigest()
    return Digest(version, definitions, tables, frozenset(scanned), value)


def pragma(database: sqlite3.Cursor | sqlite3.Connection, name: str) -> int:
    """The value of a numeric pragma."""
    return int(database.execute(f"PRAGMA {name}").fetchall()[0][0])


def _scan(cursor: sqlite3.Cursor, schema: str, table: str) -> bytes:
    quoted = table.replace('"', '""')
    source = f'{schema}."{quoted}" NOT INDEXED'
    try:
        cursor.execute(f"SELECT _rowid_, * FROM {source}")
    except sqlite3.OperationalError:  # WITHOUT ROWID; any other cause raises again
        cursor.execute(f"SELECT * FROM {source}")
    hasher = hashlib.sha256()
    for row in cursor:
        hasher.update(msgpack.encode(row))
    return hasher.digest()
