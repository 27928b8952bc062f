"""A world in a database of its own on a real MongoDB."""

import atexit
import os
import secrets
import threading
from collections.abc import Mapping
from typing import Any

from bson.raw_bson import DEFAULT_RAW_BSON_OPTIONS, RawBSONDocument
from pymongo import ReadPreference, WriteConcern, monitoring
from pymongo.database import Database
from pymongo.errors import ConfigurationError, ConnectionFailure, PyMongoError
from pymongo.read_concern import ReadConcern

from sandbox._errors import SandboxError
from sandbox.worlds._mongo.client import WRITES_TO_ONE, Client, targets
from sandbox.worlds._mongo.ledger import Contents, Ledger, lost, outside
from sandbox.worlds._mongo.table import CODEC, Table, clean_index, describe
from sandbox.worlds._shared import SeedError


class Server:
    """The backend of a world that has a `uri`. It connects, and seeds, on first use."""

    def __init__(self, ledger: Ledger, uri: str) -> None:
        self._ledger = ledger
        name = f"tool_sandbox_{secrets.token_hex(8)}"
        self._writes = WriteListener(ledger, name)
        try:
            self._client = Client(uri, name, ledger, self._writes, before_use=self._seed)
        except (ConfigurationError, ValueError) as error:
            raise SandboxError(f"MongoWorld can't use its uri: {error}") from None
        self.db = self._client.get_database()
        # Whatever the uri prefers, a digest has to see the latest write.
        self._own: Database[Any] = Database(
            self._client, name, CODEC, ReadPreference.PRIMARY, WriteConcern(w=1), ReadConcern()
        )
        self._lock = threading.RLock()
        self._pid: int | None = None  # of the process that began to seed
        self._seeded = self._seeding = False
        self._as_seeded: dict[str, str | None] = {}

    def fingerprint(self, uuids: int) -> str:
        self._note_unknown_writes()
        return self._ledger.fingerprint(self._contents, uuids)

    def reset(self) -> None:
        if self._seeded:
            self._end_transactions()
            self._note_unknown_writes()
            for name in self._ledger.changed():
                self._restore(name)

    def close(self) -> None:
        atexit.unregister(self.close)
        try:
            if self._pid == os.getpid():  # a forked child leaves its parent's database alone
                self._seeded = True
                self._end_transactions()
                self._own.command("dropDatabase")
        except ConnectionFailure as error:
            raise lost(error) from error
        finally:
            self._client.disconnect()
            self._ledger.closed = True

    def _seed(self) -> None:
        self._ledger.check_open()
        if self._seeded:
            return
        with self._lock:
            if self._seeded or self._seeding:  # seeding uses the client too
                return
            self._seeding = True
            try:
                self._own.command("ping")
                self._pid = os.getpid()
                atexit.register(self.close)
                for name in self._ledger.seed.tables:
                    self._restore(name)
                self._ledger.stale.clear()
                self._seeded = True
            except PyMongoError as error:
                # Not pymongo's own error, which would be recorded as the tool's answer.
                problem = SeedError(f"MongoWorld could not seed the server at its uri: {error}")
                raise self._ledger.stop(problem) from error
            finally:
                self._seeding = False

    def _restore(self, name: str) -> None:
        if (table := self._ledger.seed.tables.get(name)) is None:
            self._own.drop_collection(name)
            return
        if self._can_empty(table):
            self._own[name].delete_many({})
        else:
            self._create(table)
        if table.rows:
            documents = (RawBSONDocument(row.raw) for row in table.rows.values())
            self._own[name].insert_many(documents, bypass_document_validation=bool(table.options))

    def _can_empty(self, table: Table) -> bool:
        """Deleting a few documents is quicker than making the collection's files again."""
        return (
            self._seeded
            and not table.options
            and len(table.rows) <= 2_000
            and self._describe(table.name) == self._as_seeded[table.name]
        )

    def _create(self, table: Table) -> None:
        self._own.drop_collection(table.name)
        self._own.command({"create": table.name, **table.options})
        if table.indexes:
            indexes = list(table.indexes.values())
            self._own.command({"createIndexes": table.name, "indexes": indexes})
        self._as_seeded[table.name] = self._describe(table.name)

    def _describe(self, name: str) -> str | None:
        for entry in self._own.list_collections(filter={"name": name}):
            indexes: Any = [] if entry["type"] == "view" else self._own[name].list_indexes()
            return describe(map(clean_index, indexes), entry["options"])
        return None

    def _contents(self, name: str) -> Contents | None:
        if (description := self._describe(name)) is None:
            return None
        # The server spells out defaults, of a text index for one, that the seed left unsaid.
        if description == self._as_seeded.get(name):
            description = self._ledger.seed.tables[name].description()
        if '"viewOn"' in description:
            return description, []
        collection = self._own.get_collection(name, DEFAULT_RAW_BSON_OPTIONS)
        return description, (bytes(doc.raw) for doc in collection.find(hint=[("$natural", 1)]))

    def _note_unknown_writes(self) -> None:
        if self._writes.anywhere:
            names = self._own.list_collection_names()
            self._ledger.stale |= {name for name in names if not name.startswith("system.")}
            self._ledger.stale |= self._ledger.digests.keys()
            self._writes.anywhere = False

    def _end_transactions(self) -> None:
        """An abandoned transaction holds locks that a drop would wait a minute for."""
        if sessions := self._writes.open_transactions():
            self._client.admin.command("killSessions", sessions)


# A command in neither of these may have changed anything.
_READS = {
    *("find", "getmore", "killcursors", "count", "distinct", "explain", "aggregate"),
    *("listcollections", "listindexes", "listdatabases", "collstats", "dbstats", "dbhash"),
    *("ping", "hello", "ismaster", "buildinfo", "serverstatus", "endsessions", "killsessions"),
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
        self.anywhere |= name not in {*_READS, *WRITES_TO_ONE, "renamecollection"}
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
