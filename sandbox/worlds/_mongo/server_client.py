"""pymongo's own classes, kept to the world's database and made to answer repeatably."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pymongo
import pymongo.collection
import pymongo.cursor
import pymongo.database
from pymongo.errors import ConnectionFailure, OperationFailure
from pymongo.monitoring import CommandListener

from sandbox.worlds._mongo.errors import lost, outside
from sandbox.worlds._mongo.ids import RepeatableIds
from sandbox.worlds._mongo.ledger import Ledger
from sandbox.worlds._mongo.server_writes import output_of
from sandbox.worlds._mongo.table import DATABASE


class Client(pymongo.MongoClient[Any]):
    """A client that calls `before_use` ahead of each operation, and knows one database."""

    def __init__(
        self,
        uri: str,
        database: str,
        ledger: Ledger,
        listener: CommandListener,
        before_use: Callable[[], None],
    ) -> None:
        self._world_database, self._ledger, self._before_use = database, ledger, before_use
        super().__init__(
            uri, connect=False, event_listeners=[listener], uuidRepresentation="standard"
        )

    def _get_topology(self) -> Any:
        # pymongo's one step between a call and the network. An error in a listener would be lost.
        self._before_use()
        return super()._get_topology()

    def get_database(self, name: str | None = None, *args: Any, **options: Any) -> "Database":
        if name not in (None, self._world_database, "admin"):
            raise self._ledger.stop(outside(str(name)))
        return Database(self, name or self._world_database, *args, **options)

    def __getitem__(self, name: str) -> "Database":
        return self.get_database(name)

    def get_default_database(
        self, default: str | None = None, *args: Any, **options: Any
    ) -> "Database":
        return self.get_database(None, *args, **options)

    def close(self) -> None:
        """Do nothing: the world owns this client, and the next trial needs it."""

    def disconnect(self) -> None:
        self._before_use = lambda: None
        super().close()
        self._before_use = self._ledger.check_open


def _with_stable_errors(*methods: str) -> Callable[[type[Any]], type[Any]]:
    """Take the database's random name out of errors, which are recorded and compared."""

    def wrap(method: Any) -> Any:
        @functools.wraps(method)
        def stable(self: Any, *args: Any, **options: Any) -> Any:
            try:
                return method(self, *args, **options)
            except OperationFailure as error:
                name = _client_of(self)._world_database
                error.args = _renamed(error.args, name)
                error._message = _renamed(error._message, name)
                if isinstance(error.details, dict):
                    error.details.update(_renamed(error.details, name))
                raise
            except ConnectionFailure as error:
                raise _client_of(self)._ledger.stop(lost(error)) from error

        return stable

    def decorate(cls: type[Any]) -> type[Any]:
        for name in methods:
            setattr(cls, name, wrap(getattr(cls, name)))
        return cls

    return decorate


def _client_of(handle: Any) -> Any:
    if isinstance(handle, Cursor):
        handle = handle.collection
    return (handle.database if isinstance(handle, Collection) else handle).client


def _renamed(value: Any, name: str) -> Any:
    if isinstance(value, dict):
        return {key: _renamed(item, name) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_renamed(item, name) for item in value)
    return value.replace(name, DATABASE) if type(value) is str else value


@_with_stable_errors("next", "to_list")
class Cursor(pymongo.cursor.Cursor[Any]):
    """A find on the real server."""


@_with_stable_errors(
    *("insert_one", "insert_many", "update_one", "update_many", "replace_one", "bulk_write"),
    *("delete_one", "delete_many", "find_one_and_update", "find_one_and_replace"),
    *("find_one_and_delete", "aggregate", "count_documents", "distinct", "rename"),
    *("create_index", "create_indexes", "drop_index"),
)
class Collection(RepeatableIds, pymongo.collection.Collection[Any]):
    """A collection on the real server."""

    @classmethod
    def of(cls, plain: Any) -> "Collection":
        collection = cls(plain.database, plain.name, False, *_options(plain))
        collection._ledger = plain.database.client._ledger
        return collection

    def __getitem__(self, name: str) -> "Collection":
        return self.of(super().__getitem__(name))

    def with_options(self, *args: Any, **options: Any) -> Any:
        return self.of(super().with_options(*args, **options))

    def find(self, *args: Any, **options: Any) -> Cursor:
        return Cursor(self, *args, **options)

    def aggregate(self, pipeline: Any, *args: Any, **options: Any) -> Any:
        with suppress(LookupError, TypeError, AttributeError):  # the server will say what is wrong
            for database, _ in output_of(pipeline, self.database.name):
                self.database.client.get_database(database)  # raises, if it is another
        return super().aggregate(pipeline, *args, **options)


@_with_stable_errors("command", "create_collection")
class Database(pymongo.database.Database[Any]):
    """The world's database on the real server."""

    def __getitem__(self, name: str) -> Collection:
        return self.get_collection(name)

    def get_collection(self, *args: Any, **options: Any) -> Collection:
        return Collection.of(super().get_collection(*args, **options))

    def create_collection(self, *args: Any, **options: Any) -> Collection:
        return Collection.of(super().create_collection(*args, **options))

    def with_options(self, *args: Any, **options: Any) -> Any:
        return Database(self.client, self.name, *_options(super().with_options(*args, **options)))


def _options(handle: Any) -> tuple[Any, Any, Any, Any]:
    return handle.codec_options, handle.read_preference, handle.write_concern, handle.read_concern
