"""A seeded MongoDB as a world: embedded, or on a real server."""

from typing import Any

from bson import ObjectId

from sandbox._errors import SandboxError
from sandbox._protocols import Change
from sandbox.worlds._mongo.embedded import EmbeddedClient
from sandbox.worlds._mongo.embedded.store import Store
from sandbox.worlds._mongo.habits import Habits
from sandbox.worlds._mongo.ledger import Ledger
from sandbox.worlds._mongo.seed import Indexes, Source, load
from sandbox.worlds._mongo.server import Server
from sandbox.worlds._shared import BaseWorld, Place


class MongoWorld(BaseWorld):
    """A seeded MongoDB database for tools to read and write.

    `seed` is a folder with a JSON, JSON Lines or BSON file for each collection, one such file, or
    a dict from collection names to documents. `indexes` adds `IndexModel`s by collection.

    Without `uri` the database is embedded, and a query that it might answer differently from
    MongoDB raises a `SandboxError`. With `uri` it is a database of its own on that server, created
    on first use and dropped by `close()`, and a write from any client is seen. `database` fixes its
    name. An app that connects on import needs a `reset()` before that.
    """

    def __init__(
        self,
        seed: Source,
        uri: str | None = None,
        database: str | None = None,
        *,
        indexes: Indexes | None = None,
    ) -> None:
        super().__init__()
        self._ledger = Ledger(load(seed, indexes), Habits(lambda command: self.db.command(command)))
        if uri is None and database is not None:
            raise ValueError("database= names a database on a server, so it needs uri= too.")
        self._server = None if uri is None else Server(self._ledger, uri, database)
        self._backend = backend = self._server or Store(self._ledger)
        client = EmbeddedClient(backend) if isinstance(backend, Store) else backend.client
        self._db = client.get_database()

    @property
    def db(self) -> Any:
        """The database, used as pymongo's is. It and its collections survive a reset."""
        return self._db

    @property
    def uri(self) -> str:
        """A URI that names the database, for the app's own client. It is known at once."""
        if self._server is None:
            raise SandboxError(
                "The embedded Mongo has no URI, as only world.db reaches it. For an app with a "
                'client of its own, use MongoWorld(seed, uri="mongodb://localhost").'
            )
        return self._server.uri

    def object_id(self) -> ObjectId:
        """The ObjectId that the next insert would have got, for a tool that needs it sooner."""
        return self._ledger.draw_object_id()

    def fingerprint(self) -> str:
        """Digest the documents, their order, the indexes and the ids drawn.

        After a refusal it raises that, until the world is reset.
        """
        self._ledger.check_open()
        with self._lock, self._backend.looking() as read:
            return self._ledger.fingerprint(read, self._uuids)

    def seed_hash(self) -> str:
        """The fingerprint that `reset()` leads to. It connects to nothing."""
        return self._ledger.seed_hash()

    def changes(self) -> list[Change]:
        """The documents that differ from the seed."""
        self._ledger.check_open()
        with self._lock, self._backend.looking() as read:
            return self._ledger.changes(read)

    def places(self) -> list[Place]:
        """The server's addresses."""
        return self._server.places() if self._server else []

    def placeholders(self) -> dict[str, str]:
        """The database's random name, by what is stored in its place."""
        random = self._server and self._server.is_random
        return {"<world:database>": self.db.name} if random else {}

    def reset(self) -> None:
        """Go back to the seed, by restoring the collections that were written."""
        self._ledger.check_open()
        with self._lock:
            self._backend.reset()
            self._ledger.clear()
            self._ledger.habits.lose(self.db.name)
            self._uuids = 0

    def close(self) -> None:
        """Drop the world's database. It can't be used afterwards."""
        if not self._ledger.closed:
            self._backend.close()
