"""A seeded MongoDB as a world: embedded, or on a real server."""

from typing import Any

from bson import ObjectId

from sandbox._errors import SandboxError
from sandbox._protocols import Change
from sandbox.worlds._mongo.backend import fingerprint_of
from sandbox.worlds._mongo.client import explaining
from sandbox.worlds._mongo.embedded import Store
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
        if uri is None and database is not None:
            raise ValueError("database= names a database on a server, so it needs uri= too.")
        loaded = load(seed, indexes)
        self._backend = Store(loaded) if uri is None else Server(loaded, uri, database)
        self._db = self._backend.client.get_database()

    @property
    def db(self) -> Any:
        """The database, used as pymongo's is. It and its collections survive a reset."""
        return self._db

    @property
    def uri(self) -> str:
        """A URI that names the database, for the app's own client. It is known at once."""
        if isinstance(self._backend, Store):
            raise SandboxError(
                "The embedded Mongo has no URI, as only world.db reaches it. For an app with a "
                'client of its own, use MongoWorld(seed, uri="mongodb://localhost").'
            )
        return self._backend.uri

    def object_id(self) -> ObjectId:
        """The ObjectId that the next insert would have got, for a tool that needs it sooner."""
        return self._backend.draw_object_id()

    def fingerprint(self) -> str:
        """Digest the documents, their order, the indexes and the ids drawn.

        After a refusal it raises that, until the world is reset.
        """
        with self._lock, explaining(self._backend):
            return self._backend.fingerprint(self._uuids)

    def seed_hash(self) -> str:
        """The fingerprint that `reset()` leads to. It connects to nothing."""
        return fingerprint_of(tuple(self._backend.seed.digests.items()), 0, 0)

    def changes(self) -> list[Change]:
        """The documents that differ from the seed."""
        with self._lock, explaining(self._backend):
            return self._backend.changes()

    def places(self) -> list[Place]:
        """The server's addresses."""
        return self._backend.places() if isinstance(self._backend, Server) else []

    def placeholders(self) -> dict[str, str]:
        """The database's random name, by what is stored in its place."""
        return {"<world:database>": self.db.name} if self._backend.is_random else {}

    def reset(self) -> None:
        """Go back to the seed, by restoring the collections that were written."""
        with self._lock, explaining(self._backend):
            self._backend.reset()
            self._uuids = 0

    def close(self) -> None:
        """Drop the world's database. It can't be used afterwards."""
        self._backend.close()
