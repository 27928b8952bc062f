"""The indexes that an app makes once for a process, which a reset would take away for good."""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sandbox._watch.hooks import current
from sandbox.worlds._mongo.query import Document, values
from sandbox.worlds._mongo.table import is_plain

_WRITES = ("insert", "update", "delete", "findAndModify")
_READS = ("find", "aggregate", "count", "distinct")


@dataclass(eq=False)
class _Habit:
    call: Any  # the tool's call that made the indexes, or None if the app did so as it started
    collection: str
    indexes: list[Document]
    strangers: set[str]  # the tools that had used the collection without making them
    in_passing: bool = False  # the call went on to use the data, so they were not its purpose
    lost: bool = False


class Habits:
    """Makes such an index again in each run, where a new process would have made it."""

    def __init__(self, send: Callable[[Document], object]) -> None:
        self._send = send
        self._habits: list[_Habit] = []
        self._users: dict[str, set[str]] = {}  # the tools, by collection
        self._lock = threading.RLock()
        self._sending = False

    def lose(self, database: str) -> None:
        """Note a reset. MongoEngine makes its indexes again if it forgets its collections."""
        for habit in self._habits:
            habit.lost = habit.in_passing or habit.call is None
        models = getattr(sys.modules.get("mongoengine.base.common"), "_document_registry", {})
        for model in models.values():
            held = getattr(model, "_collection", None)
            if held is not None and held.database.name == database:
                model._collection = None

    def notice(self, verb: str, collection: str, indexes: list[Document]) -> None:
        """Hear of a command before it is sent, and of the indexes in it that the seed lacks."""
        call = (scope := current.get()) and scope.call
        with self._lock:
            if indexes and not self._sending:
                self._learn(_Habit(call, collection, indexes, {*self._users.get(collection, ())}))
            elif call and verb in (*_WRITES, *_READS):
                self._users.setdefault(collection, set()).add(call.tool.name)
                for habit in self._habits:
                    habit.in_passing |= habit.call is call
                    if habit.lost and habit.collection == collection and _needs(call, verb, habit):
                        self._make_again(habit.call)

    def _learn(self, new: _Habit) -> None:
        for old in self._habits:
            if (old.collection, old.indexes) == (new.collection, new.indexes):
                if new.call:  # the app makes them whenever it needs them
                    self._habits = [each for each in self._habits if each.call is not old.call]
                return
        given = {
            v for v in values.spread(new.call.args.values() if new.call else ()) if type(v) is str
        }
        asked_for = any(path in given for index in new.indexes for path in index["key"])
        late = new.call.tool.name in new.strangers if new.call else new.strangers
        if not (late or asked_for or (new.call and new.call.tool.arranges)):
            self._habits.append(new)

    def _make_again(self, call: Any) -> None:
        self._sending = True
        try:
            for habit in self._habits:
                if habit.call is call and habit.lost:
                    habit.lost = False
                    self._send({"createIndexes": habit.collection, "indexes": habit.indexes})
        finally:
            self._sending = False


def _needs(call: Any, verb: str, habit: _Habit) -> bool:
    """Another tool's plain read may be one that never makes them, and must not become a write."""
    is_alike = habit.call is None or habit.call.tool.name == call.tool.name
    uses_them = verb in _WRITES or not all(map(is_plain, habit.indexes))
    return is_alike or (uses_them and call.tool.name not in habit.strangers)
