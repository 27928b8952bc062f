"""A world in a database of its own on a real MongoDB."""

import hashlib
import re
import secrets
import tempfile
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import bson
from bson.raw_bson import DEFAULT_RAW_BSON_OPTIONS, RawBSONDocument
from pymongo import MongoClient, ReadPreference, WriteConcern
from pymongo.database import Database
from pymongo.errors import OperationFailure, PyMongoError
from pymongo.read_concern import ReadConcern

from sandbox import _files
from sandbox._errors import SandboxError
from sandbox.worlds._mongo.backend import Backend, Contents
from sandbox.worlds._mongo.client import Client, explaining
from sandbox.worlds._mongo.seed import Seed
from sandbox.worlds._mongo.steady import steadying
from sandbox.worlds._mongo.table import CODEC, Table, clean_index, describe
from sandbox.worlds._shared import Held, Place, SeedError

_URI = re.compile(r"(?P<server>[^/]*//(?P<login>[^/@]*@)?[^/?]*)/?(?P<path>[^?]*)\??(?P<rest>.*)")
_RAW: Any = DEFAULT_RAW_BSON_OPTIONS
_FEW = 2_000  # documents, which it is quicker to delete than to make the collection's files again


class Server(Backend):
    """The backend of a world that has a `uri`. It connects, and seeds, on first use.

    The server's `top` counters tell which collections any client has written. A change to the
    catalog counts there as any command does, so the commands that only read are counted here.
    """

    def __init__(self, seed: Seed, uri: str, database: str | None) -> None:
        self._app = f"tool_sandbox_{secrets.token_hex(8)}"  # by which its sessions are known
        super().__init__(seed, database or self._app, is_random=database is None)
        try:
            self.uri = _uri_of(uri, self.name, self._app)
            self.client = Client(self.uri, self)
            # Whatever the uri prefers, a digest has to see the latest write.
            options = ReadPreference.PRIMARY, WriteConcern(w=1), ReadConcern()
            self._own: Database[Any] = Database(self.client, self.name, CODEC, *options)
        except (PyMongoError, ValueError) as error:
            raise SandboxError(f"MongoWorld can't use its uri or database: {error}") from None
        self._admin: Database[Any] = Database(self.client, "admin", CODEC, *options)
        self._entry = re.compile(rb"\x03%b\.([^\0]+)\0" % re.escape(self.name.encode()))  # in BSON
        self._lock = threading.RLock()
        self._held: Held | None = None
        self._proof: Path | None = None
        self._seeded = self._seeding = False
        self._as_seeded: dict[str, str | None] = {}
        self._top: dict[str, Any] | None = {}  # None if the server won't tell
        self._catalog: dict[str, tuple[str, Any]] = {}  # each collection's UUID and options
        self._uncommitted: set[str] = set()

    def look(self) -> None:
        super().look()
        self._note_writes()

    def restore(self) -> None:
        self._note_writes()
        if self._uncommitted:
            self._end_transactions()
        if changed := self.changed():
            self._restore(*changed)

    def close(self) -> None:
        self._seeded = True
        try:
            if self._held:
                self._held.close()
        finally:
            if not self.closed:
                MongoClient.close(self.client)
            super().close()

    def places(self) -> list[Place]:
        servers = self.client.topology_description.server_descriptions()
        return [(host, port, self.name) if port else Path(host) for host, port in servers]

    def prepare(self) -> None:
        super().prepare()
        with self._lock:
            if self._seeded or self._seeding:  # seeding uses the client too
                return
            self._seeding = True
            try:
                self._held = self._held or self._take()
                self._own.command("dropDatabase")
                self._restore(*self.seed.tables)
                self._seeded = True
            except PyMongoError as error:
                # Not pymongo's own error, which would be recorded as the tool's answer.
                problem = SeedError(f"MongoWorld could not seed the server at its uri: {error}")
                raise self.stop(problem) from error
            finally:
                self._seeding = False

    def _take(self) -> Held:
        self._own.command("ping")
        with Held() as held:
            if not self.is_random:
                self._claim(held)
            held.enter_context(steadying(self))
            held.callback(self._drop)
            return held.pop_all()

    def _drop(self) -> None:
        self._seeded = True
        with explaining(self):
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
        key = hashlib.sha256(f"{server} {self.name}".encode()).hexdigest()[:16]
        proof = Path(tempfile.gettempdir(), f"tool-sandbox-mongo-{key}")
        is_free = held.enter_context(_files.locked(proof, wait=False))
        known = _files.read_text(proof).split("\n") if is_free and proof.exists() else ()
        if not is_free or (found and found.isdisjoint(known)):
            why = "no world is known to have made it" if is_free else "another world is using it"
            fix = "If the app makes it on import, call world.reset() before that."
            problem = f"The database {self.name!r} exists, and {why}. Give database= another name."
            raise self.stop(SandboxError(f"{problem} {fix}"))
        self._proof = proof

    def _note_writes(self) -> None:
        reads, self.reads = self.reads, Counter()
        old, self._top = self._top or {}, self._read_top()
        new = self._top or {}
        quiet = {name for name in old.keys() & new if _only_read(old[name], new[name], reads[name])}
        if self._top is None or self._uncommitted or quiet != old.keys() | new:
            before, self._catalog = self._catalog, self._read_catalog()
            same = {name for name in quiet if before.get(name) == self._catalog.get(name)}
            # A commit moves no counter, so these stay in doubt while any transaction is open.
            written = ((before.keys() | self._catalog) - same) | self._uncommitted
            self._uncommitted = written if written and self._transactions() else set()
            self.stale |= written

    def _read_top(self) -> dict[str, Any] | None:
        if self._top is None:
            return None
        try:
            # It is asked twice a call, so it skips pymongo's sessions and retries.
            with self.client._conn_for_writes(None, "top") as connection:
                data = connection.command("admin", {"top": 1}, codec_options=_RAW).raw
        except OperationFailure:  # a mongos, or a user without the right: every look is a scan
            return None
        # Most of the reply is about other databases, so only our own entries are decoded.
        starts = {found[1].decode(): found.end() for found in self._entry.finditer(data)}
        view: Any = memoryview(data)
        return {name: next(bson.decode_iter(view[at:])) for name, at in starts.items()}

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

    def _restore(self, *names: str) -> None:
        for name in names:
            if table := self.seed.tables.get(name):
                self._fill(table)
            else:
                self._own.drop_collection(name)
        self._catalog, self._top = self._read_catalog(), self._read_top()
        self._uncommitted, self.stale, self.reads = set(), set(), Counter()

    def _fill(self, table: Table) -> None:
        name, is_simple = table.name, not table.options and len(table.rows) <= _FEW
        if self._seeded and is_simple and self._describe(name) == self._as_seeded[name]:
            self._own[name].delete_many({})
        else:
            self._own.drop_collection(name)
            self._own.command({"create": name, **table.options})
            if table.indexes:
                self._own.command({"createIndexes": name, "indexes": [*table.indexes.values()]})
            self._as_seeded[name] = self._describe(name)
        if table.rows:
            into = self._own[f"system.buckets.{name}" if table.packed else name]
            docs, bypass = map(RawBSONDocument, table.raws()), table.options and not table.packed
            into.insert_many(docs, bypass_document_validation=bool(bypass))
        if table.packed and (contents := self.contents(name)):
            self.unpacked[name] = list(contents[1])

    def _describe(self, name: str) -> str | None:
        for entry in self._own.list_collections(filter={"name": name}):
            indexes: Any = [] if entry["type"] == "view" else self._own[name].list_indexes()
            return describe(map(clean_index, indexes), entry["options"])
        return None

    def contents(self, name: str) -> Contents | None:
        if (description := self._describe(name)) is None:
            return None
        # The server spells out defaults, of a text index for one, that the seed left unsaid.
        if description == self._as_seeded.get(name):
            description = self.seed.tables[name].description()
        if '"viewOn"' in description:
            return description, []
        collection = self._own.get_collection(name, _RAW)
        return description, (bytes(doc.raw) for doc in collection.find(hint=[("$natural", 1)]))

    def _transactions(self) -> list[Any]:
        with suppress(OperationFailure):  # a hosted server may not say
            operations = self._admin.aggregate([{"$currentOp": {"idleSessions": True}}])
            return [operation for operation in operations if "transaction" in operation]
        return []

    def _end_transactions(self) -> None:
        """An abandoned transaction holds locks that a drop would wait a minute for."""
        ours = [op["lsid"] for op in self._transactions() if op.get("appName") == self._app]
        if ours:
            self._admin.command("killSessions", ours, codec_options=CODEC)


def _only_read(then: Any, now: Any, reads: int) -> bool:
    """Whether all that has happened between two entries of `top` is this many reading commands."""
    was, is_now = then["commands"], now["commands"]
    commands_fit = is_now["count"] == was["count"] + reads if reads else is_now == was
    return bool(commands_fit and now["writeLock"] == then["writeLock"])


def _uri_of(server: str, database: str, app: str) -> str:
    if not (parts := _URI.fullmatch(server.strip())):
        raise ValueError("it must look like mongodb://localhost:27017.")
    options = [o for o in re.split("[&;]", parts["rest"]) if o and o[:8].lower() != "appname="]
    # The database in a URI is also where its user is looked up.
    if parts["login"] and not re.search(r"(?i)authSource=|authMechanism=(?!SCRAM)", server):
        options.append(f"authSource={parts['path'] or 'admin'}")
    return f"{parts['server']}/{quote(database)}?{'&'.join([*options, f'appName={app}'])}"
