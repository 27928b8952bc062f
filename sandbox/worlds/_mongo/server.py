"""A world in a database of its own on a real MongoDB."""

import hashlib
import re
import secrets
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import bson
from bson.raw_bson import DEFAULT_RAW_BSON_OPTIONS, RawBSONDocument
from pymongo import ReadPreference, WriteConcern
from pymongo.database import Database
from pymongo.errors import ConnectionFailure, OperationFailure, PyMongoError
from pymongo.read_concern import ReadConcern

from sandbox import _files
from sandbox._errors import SandboxError
from sandbox.worlds._mongo.client import Client
from sandbox.worlds._mongo.ledger import Contents, Ledger, lost
from sandbox.worlds._mongo.steady import steadying
from sandbox.worlds._mongo.table import CODEC, Table, clean_index, describe
from sandbox.worlds._shared import Held, Place, SeedError

_URI = re.compile(
    r"(?P<server>[^/]*//(?P<login>[^/@]*@)?[^/?]*)/?(?P<database>[^?]*)\??(?P<rest>.*)"
)


class _Use(NamedTuple):
    """A collection's counters in `top`."""

    writes: object
    commands: int
    command_time: int

    def follows(self, earlier: "_Use | None", reads: int) -> bool:
        """Whether nothing has happened since `earlier` but some commands that only read."""
        if earlier is None or not reads:
            return self == earlier
        return (self.writes, self.commands) == (earlier.writes, earlier.commands + reads)


class Server:
    """The backend of a world that has a `uri`. It connects, and seeds, on first use.

    The server's `top` counters tell which collections any client has written. A command that
    changes only the catalog counts there as any other does, so then the catalog is read too.
    """

    def __init__(self, ledger: Ledger, uri: str, database: str | None) -> None:
        self._ledger = ledger
        self._app = f"tool_sandbox_{secrets.token_hex(8)}"  # by which its sessions are known
        self.is_random, self._name = database is None, database or self._app
        try:
            self.uri = _uri_of(uri, self._name, self._app)
            self.client = Client(self.uri, self._name, ledger, self._seed, random_name=self._app)
            # Whatever the uri prefers, a digest has to see the latest write.
            options = ReadPreference.PRIMARY, WriteConcern(w=1), ReadConcern()
            self._own: Database[Any] = Database(self.client, self._name, CODEC, *options)
        except (PyMongoError, ValueError) as error:
            raise SandboxError(f"MongoWorld can't use its uri or database: {error}") from None
        self._admin: Database[Any] = Database(self.client, "admin", CODEC, *options)
        self._entry = re.compile(rb"\x03%b\.([^\0]+)\0" % re.escape(self._name.encode()))  # in BSON
        self._lock = threading.RLock()
        self._held: Held | None = None
        self._proof: Path | None = None
        self._seeded = self._seeding = False
        self._as_seeded: dict[str, str | None] = {}
        self._top: dict[str, _Use] | None = {}  # None if the server won't tell
        self._catalog: dict[str, tuple[str, Any]] = {}  # each collection's UUID and options
        self._described: dict[str, str | None] = {}
        self._uncommitted: set[str] = set()

    @contextmanager
    def looking(self) -> Iterator[Callable[[str], Contents | None]]:
        """Mark the collections that were written as stale, and give the way to read them."""
        if self._ledger.pending:
            raise self._ledger.pending
        with _explaining():
            self._seed()
            self._note_writes()
            yield self._contents

    def reset(self) -> None:
        with _explaining():
            self._seed()
            self._note_writes()
            if self._uncommitted:
                self._end_transactions()
            if changed := self._ledger.changed():
                for name in changed:
                    self._restore(name)
                self._at_seed()

    def close(self) -> None:
        try:
            if self._held:
                self._held.close()
        finally:
            self.client.disconnect()
            self._ledger.closed = True

    def places(self) -> list[Place]:
        servers = self.client.topology_description.server_descriptions()
        return [(host, port, self._name) if port else Path(host) for host, port in servers]

    def _seed(self) -> None:
        self._ledger.check_open()
        if self._seeded:
            return
        with self._lock:
            if self._seeded or self._seeding:  # seeding uses the client too
                return
            self._seeding = True
            try:
                self._held = self._held or self._take()
                self._own.command("dropDatabase")
                for name in self._ledger.seed.tables:
                    self._restore(name)
                self._at_seed()
                self._seeded = True
            except PyMongoError as error:
                # Not pymongo's own error, which would be recorded as the tool's answer.
                problem = SeedError(f"MongoWorld could not seed the server at its uri: {error}")
                raise self._ledger.stop(problem) from error
            finally:
                self._seeding = False

    def _take(self) -> Held:
        self._own.command("ping")
        with Held() as held:
            if not self.is_random:
                self._claim(held)
            held.enter_context(steadying(self._name, self._ledger))
            held.callback(self._drop)
            return held.pop_all()

    def _drop(self) -> None:
        self._seeded = True
        with _explaining():
            self._end_transactions()
            self._own.command("dropDatabase")
        if self._proof:
            self._proof.unlink(missing_ok=True)

    def _claim(self, held: Held) -> None:
        """A fixed name must be free, or be what a killed process on this machine left behind.

        The proof is a file that lists its collections' UUIDs. A tool would see a mark inside it.
        """
        found = {str(entry["info"].get("uuid")) for entry in self._own.list_collections()}
        server = self._admin.command("hello").get("topologyVersion", {}).get("processId")
        key = hashlib.sha256(f"{server} {self._name}".encode()).hexdigest()[:16]
        proof = Path(tempfile.gettempdir(), f"tool-sandbox-mongo-{key}")
        if not held.enter_context(_files.locked(proof, wait=False)):
            why = "another world is using it"
        elif found and found.isdisjoint(
            _files.read_text(proof).split("\n") if proof.exists() else ()
        ):
            why = "no world is known to have made it, so it is left alone"
        else:
            self._proof = proof
            return
        raise self._ledger.stop(
            SandboxError(
                f"The database {self._name!r} exists, and {why}. Give database= another name. If "
                "the app makes it on import, call world.reset() before that."
            )
        )

    def _at_seed(self) -> None:
        self._catalog, self._described = self._read_catalog(), dict(self._as_seeded)
        self._top, self._uncommitted = self._read_top(), set()
        self._ledger.stale.clear()
        self._ledger.reads.clear()

    def _note_writes(self) -> None:
        reads, self._ledger.reads = self._ledger.reads, Counter()
        old, new = self._top, self._read_top()
        quiet = {n for n, use in (new or {}).items() if use.follows((old or {}).get(n), reads[n])}
        if (
            old is not None
            and new is not None
            and quiet == old.keys() == new.keys()
            and not self._uncommitted
        ):
            self._top = new
            return
        catalog = self._read_catalog()
        written = set()
        for name in catalog.keys() | self._catalog.keys():
            then, now = (old or {}).get(name), (new or {}).get(name)
            if (
                not (then and now and then.writes == now.writes)
                or catalog.get(name) != self._catalog.get(name)
                or (name not in quiet and self._described.get(name) != self._describe(name))
            ):
                written.add(name)
        # A commit moves no counter, so these stay in doubt while any transaction is open.
        written |= self._uncommitted
        self._uncommitted = written if written and self._transactions() else set()
        self._ledger.stale |= written
        self._described |= {name: self._describe(name) for name in written}
        self._catalog = catalog
        # Describing a collection is a command too. A write in the meantime must still show.
        later = self._read_top() or {}
        self._top = new and {
            n: use._replace(writes=new[n].writes if n in new else None) for n, use in later.items()
        }

    def _read_top(self) -> dict[str, _Use] | None:
        if self._top is None:
            return None
        try:
            # It is asked twice a call, so it skips pymongo's sessions and retries.
            with self.client._conn_for_writes(None, "top") as connection:
                raw: Any = DEFAULT_RAW_BSON_OPTIONS
                reply: Any = connection.command("admin", {"top": 1}, codec_options=raw)
        except OperationFailure:  # a mongos, or a user without the right: every look is a scan
            return None
        top, data = {}, bytes(reply.raw)  # most of it is about other databases
        for found in self._entry.finditer(data):
            size = int.from_bytes(data[found.end() : found.end() + 4], "little")
            use = bson.decode(data[found.end() : found.end() + size])
            commands = use["commands"]
            top[found[1].decode()] = _Use(use["writeLock"], commands["count"], commands["time"])
        return top

    def _read_catalog(self) -> dict[str, tuple[str, Any]]:
        catalog = {
            entry["name"]: (str(entry["info"].get("uuid")), entry["options"])
            for entry in self._own.list_collections()
            if not entry["name"].startswith("system.")
        }
        if self._proof and catalog != self._catalog:
            uuids = (f"{uuid}\n".encode() for uuid, _ in catalog.values() if uuid != "None")
            _files.write(self._proof, uuids)
        return catalog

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
            into = self._own[f"system.buckets.{name}" if table.packed else name]
            into.insert_many(
                documents, bypass_document_validation=not table.packed and bool(table.options)
            )
        if table.packed and (contents := self._contents(name)):
            self._ledger.unpacked[name] = list(contents[1])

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

    def _transactions(self) -> list[Any]:
        pipeline: list[Any] = [
            {"$currentOp": {"idleSessions": True}},
            {"$match": {"transaction": {"$exists": True}}},
        ]
        try:
            return list(self._admin.aggregate(pipeline))
        except OperationFailure:  # a hosted server may not say
            return []

    def _end_transactions(self) -> None:
        """An abandoned transaction holds locks that a drop would wait a minute for."""
        ours = [op["lsid"] for op in self._transactions() if op.get("appName") == self._app]
        if ours:
            self._admin.command("killSessions", ours, codec_options=CODEC)


def _uri_of(server: str, database: str, app: str) -> str:
    if not (parts := _URI.fullmatch(server.strip())):
        raise ValueError("it must look like mongodb://localhost:27017.")
    options = [o for o in re.split("[&;]", parts["rest"]) if o and o[:8].lower() != "appname="]
    # The database in a URI is also where its user is looked up.
    implied = parts["login"] and not re.search(r"(?i)authSource=|authMechanism=(?!SCRAM)", server)
    if implied:
        options.append(f"authSource={parts['database'] or 'admin'}")
    return f"{parts['server']}/{quote(database)}?{'&'.join([*options, f'appName={app}'])}"


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except ConnectionFailure as error:
        raise lost(error) from error
