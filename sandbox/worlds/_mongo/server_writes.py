"""Seeing, in the commands that pymongo sends, which collections a tool may have changed."""

from collections.abc import Mapping
from typing import Any

from pymongo import monitoring

from sandbox._errors import SandboxError
from sandbox.worlds._mongo.errors import outside
from sandbox.worlds._mongo.ledger import Ledger

# A command in neither of these may have changed anything.
_READS = {
    *("find", "getmore", "killcursors", "count", "distinct", "explain", "aggregate"),
    *("listcollections", "listindexes", "listdatabases", "collstats", "dbstats", "dbhash"),
    *("ping", "hello", "ismaster", "buildinfo", "serverstatus", "endsessions", "killsessions"),
}
_WRITES_TO_ONE = {
    *("insert", "update", "delete", "findandmodify"),
    *("create", "drop", "collmod", "createindexes", "dropindexes"),
}


class WriteListener(monitoring.CommandListener):
    """Marks collections stale in the ledger, as each command starts."""

    def __init__(self, ledger: Ledger, database: str) -> None:
        self._ledger, self._database = ledger, database
        self.anywhere = False
        self._transactions: dict[bytes, tuple[Any, set[str]]] = {}

    def open_transactions(self) -> list[Any]:
        """The ids of the sessions with a transaction under way, which are then forgotten."""
        transactions, self._transactions = self._transactions, {}
        return [session for session, _ in transactions.values()]

    def started(self, event: monitoring.CommandStartedEvent) -> None:
        try:
            self._note(event.command_name.lower(), event.command, event.database_name)
        except (LookupError, TypeError, AttributeError):  # malformed; the server will say how
            self.anywhere = True

    def succeeded(self, event: monitoring.CommandSucceededEvent) -> None:
        pass

    def failed(self, event: monitoring.CommandFailedEvent) -> None:
        pass

    def _note(self, name: str, command: Mapping[str, Any], database: str) -> None:
        if name in ("committransaction", "aborttransaction"):
            # Only now do its writes show, whatever was digested in the meantime.
            _, written = self._transactions.pop(bytes(command["lsid"]["id"]), (None, set()))
            self._ledger.stale |= written
            return
        self.anywhere |= name not in {*_READS, *_WRITES_TO_ONE, "renamecollection"}
        written = set()
        for target, collection in targets(command, database):
            if target == self._database:
                written.add(collection)
            else:
                self._ledger.stop(outside(target))
        self._ledger.stale |= written
        if command.get("autocommit") is False:
            session = command["lsid"]
            self._transactions.setdefault(bytes(session["id"]), (session, set()))[1].update(written)
        if command.get("writeConcern", {}).get("w") == 0:
            problem = "An unacknowledged write (w=0) may land at any time. Use w=1 in a MongoWorld."
            self._ledger.stop(SandboxError(problem))


def targets(command: Mapping[str, Any], database: str) -> list[tuple[str, str]]:
    """Each database and collection that `command` names as one to write to."""
    name, subject = next(iter(command.items()))
    match name.lower():
        case "renamecollection":
            return [_namespace(str(subject)), _namespace(command["to"])]
        case "bulkwrite":
            return [_namespace(entry["ns"]) for entry in command["nsInfo"]]
        case "aggregate":
            return _output_of(command["pipeline"], database)
    return [(database, str(subject))] if name.lower() in _WRITES_TO_ONE else []


def _output_of(pipeline: Any, database: str) -> list[tuple[str, str]]:
    if not pipeline or not (into := pipeline[-1].get("$out") or pipeline[-1].get("$merge")):
        return []
    into = into if isinstance(into, str) else into.get("into", into)
    return [(database, into) if isinstance(into, str) else (into.get("db", database), into["coll"])]


def _namespace(name: str) -> tuple[str, str]:
    database, _, collection = name.partition(".")
    return database, collection
