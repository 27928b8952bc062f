"""Taking back what a call set in a PostgreSQL session, once its world has been reset.

Only the session itself can do that, so it waits for the connection's next use.
"""

import functools
import re
from collections.abc import Iterator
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

_stale: WeakSet[object] = WeakSet()


def first(connection: object, setting: str) -> Iterator[str]:
    """What to run before a statement. `setting` has its text and values, if it sets something."""
    if connection in _stale:
        _stale.discard(connection)
        yield _UNDO
    if setting:
        memos.append(functools.partial(_stale.add, connection))
        yield _SAVE.format(",".join(re.findall(r"[a-z_]+(?:\.[a-z_]\w*)*", setting.lower())))
