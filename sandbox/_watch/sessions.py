"""Taking back what a call set in a database session, once its world has been reset.

Only the session itself can do that, so it may have to wait for the connection's next use.
"""

import functools
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from sandbox._watch.memory import memos

# The session keeps the statements that undo its changes. Any word may be a setting's name.
_SAVE = r"""
    SELECT set_config('sandbox.undo', concat(string_agg(format(
        'PERFORM set_config(%L, %L, false);', name, coalesce(current_setting(name, true), '')
    ), ''), current_setting('sandbox.undo', true)), false)
    FROM unnest('{{role, search_path, timezone, {}}}'::text[]) name
    WHERE name ~ '\.' OR name = 'role'
        OR name IN (SELECT lower(name) FROM pg_settings WHERE context ~ 'user')
"""
_UNDO = """DO $$ BEGIN
    EXECUTE format('DO %L', concat('BEGIN ', current_setting('sandbox.undo', true), ' END'));
    RESET sandbox.undo;
END $$"""

# What lies in the file is the world's own to put back.
_PRAGMA = re.compile(
    r"\bpragma\s+(?:\w+\.)?+(?!\w+_version|application_id|journal_mode)(\w+)\s*[=(]"
)
_READ_BACK = {"case_sensitive_like": "SELECT 'a' NOT LIKE 'A'"}

_stale: WeakSet[object] = WeakSet()
_pragmas: dict[Any, dict[str, object]] = {}  # by connection, the values that it is due


def first(connection: object, setting: str) -> Iterator[str]:
    """What to run before a statement. `setting` has its text and values, if it sets something."""
    if connection in _stale:
        _stale.discard(connection)
        yield _UNDO
    if setting:
        memos.append(functools.partial(_stale.add, connection))
        yield _SAVE.format(",".join(re.findall(r"[a-z_]+(?:\.[a-z_]\w*)*", setting.lower())))


def before_sqlite(connection: Any, setting: str) -> None:
    """`setting` is the statement, if it sets something."""
    sqlite3 = sys.modules["sqlite3"]

    def put_back(due: dict[str, object]) -> None:
        due = _pragmas.pop(connection, {}) | due
        try:
            for name, value in due.items():
                sqlite3.Cursor(connection).execute(f"PRAGMA {name} = {value!r}")
            must_wait = connection.in_transaction  # where some have no effect
        except sqlite3.Error as error:  # it may be another thread's
            must_wait = "closed" not in str(error)
        if must_wait:
            _pragmas[connection] = due

    if connection in _pragmas:
        put_back({})
        _pragmas.pop(connection, None)
    for name in _PRAGMA.findall(setting.lower()):
        with suppress(sqlite3.Error, TypeError):  # not all have a value
            ask = _READ_BACK.get(name, f"PRAGMA {name}")
            was = sqlite3.Cursor(connection).execute(ask).fetchone()[0]
            memos.append(functools.partial(put_back, {name: was}))
