"""The embedded Mongo's one database, and its client."""

from typing import Any, Self

import pymongo
import pymongo.database
from pymongo.errors import CollectionInvalid

from sandbox.worlds._mongo.corrections.values import Document
from sandbox.worlds._mongo.embedded.collection import Collection
from sandbox.worlds._mongo.embedded.handle import Handle, Named
from sandbox.worlds._mongo.errors import outside
from sandbox.worlds._mongo.table import DATABASE


class Database(Named):
    """The world's database, or `admin`, which only answers a ping."""

    _stands_for = pymongo.database.Database

    def __init__(self, client: "Client", name: str, codec_options: Any) -> None:
        super().__init__(client._store, codec_options)
        self.client, self.name = client, name

    def get_collection(
        self, name: str, codec_options: Any = None, **preferences: Any
    ) -> Collection:
        self._check_own()
        return Collection(self, name, self._codec(codec_options, preferences))

    __getitem__ = _child = get_collection

    def __repr__(self) -> str:
        return f"Database(embedded, {self.name!r})"

    def with_options(self, codec_options: Any = None, **preferences: Any) -> "Database":
        return Database(self.client, self.name, self._codec(codec_options, preferences))

    def list_collection_names(self, **options: Any) -> list[str]:
        self._check_own()
        with self._store.serving(options):
            return sorted(self._store.tables)

    def create_collection(self, name: str, **options: Any) -> Collection:
        collection = self[name]
        if name in self._store.tables:
            raise CollectionInvalid(f"collection {name} already exists")
        with self._store.serving(options):
            self._store.writable(name)
        return collection

    def drop_collection(self, name_or_collection: Any, **options: Any) -> Document:
        name = self[getattr(name_or_collection, "name", name_or_collection)].name
        with self._store.serving(options):
            return self._store.drop(name) | {"ok": 1.0}

    def command(self, command: Any, *args: Any, **options: Any) -> Document:
        name = command if isinstance(command, str) else next(iter(command), None)
        if name != "ping":
            raise self._store.refuse(f"the command {name}")
        with self._store.serving(options):
            return {"ok": 1.0}

    def _check_own(self) -> None:
        if self.name != DATABASE:
            raise self._ledger.stop(outside(self.name))


class Client(Handle):
    """What `db.client` is."""

    _stands_for = pymongo.MongoClient
    __iter__ = None

    def get_database(
        self, name: str | None = None, codec_options: Any = None, **preferences: Any
    ) -> Database:
        if name not in (None, DATABASE, "admin"):
            raise self._ledger.stop(outside(str(name)))
        return Database(self, name or DATABASE, self._codec(codec_options, preferences))

    __getitem__ = _child = get_database

    def get_default_database(self, default: str | None = None, **options: Any) -> Database:
        return self.get_database(**options)

    def start_session(self, *args: Any, **options: Any) -> Any:
        raise self._store.refuse("sessions and transactions (start_session)")

    def close(self) -> None:
        """Do nothing: the world owns this client, and the next trial needs it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
