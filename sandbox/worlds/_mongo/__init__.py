"""A seeded MongoDB as a world: embedded, or on a real server."""

from typing import Any

from bson import ObjectId

from sandbox.worlds._mongo.embedded import Client
from sandbox.worlds._mongo.embedded.store import Store
from sandbox.worlds._mongo.ledger import Ledger
from sandbox.worlds._mongo.seed import Indexes, Source, load
from sandbox.worlds._mongo.server import Server
from sandbox.worlds._shared import BaseWorld


class MongoWorld(BaseWorld):
    """A seeded MongoDB database for tools to read and write through `db`.

    `seed` is a folder with a JSON, JSON Lines or BSON file for each collection, one such file, or
    a dict from collection names to documents. `indexes` adds `IndexModel`s by collection.

    Without `uri` the database is embedded, and a query that it might answer differently from
    MongoDB raises a `SandboxError`. With `uri` it is a database of its own on that server, created
    on first use and dropped by `close()`.
    """

    def __init__(
        self, seed: Source, uri: str | None = None, *, indexes: Indexes | None = None
    ) -> None:
        super().__init__()
        self._ledger = Ledger(load(seed, indexes))
        self._backend = backend = Store(self._ledger) if uri is None else Server(self._ledger, uri)
        self._db = Client(backend).get_database() if isinstance(backend, Store) else backend.db

    @property
    def db(self) -> Any:
        """The database, used as pymongo's is. It and its collections survive a reset."""
        return self._db

    def object_id(self) -> ObjectId:
        """The ObjectId that the next insert would have got, for a tool that needs it sooner."""
        return self._ledger.draw_object_id()

    def fingerprint(self) -> str:
        """Digest the documents, their order, the indexes and the ids drawn.

        After a refusal it raises that, until the world is reset.
        """
        self._ledger.check_open()
        return self._backend.fingerprint(self._uuids)

    def seed_hash(self) -> str:
        """The fingerprint that `reset()` leads to. It connects to nothing."""
        return self._ledger.seed_hash()

    def reset(self) -> None:
        """Go back to the seed, by restoring the collections that were written."""
        self._ledger.check_open()
        self._backend.reset()
        self._ledger.clear()
        self._uuids = 0

    def close(self) -> None:
        """Drop the world's database. It can't be used afterwards."""
        if not self._ledger.closed:
            self._backend.close()
