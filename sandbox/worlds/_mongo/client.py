"""pymongo's own classes, kept to the world's database and made to answer repeatably."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from contextlib import nullcontext, suppress
from typing import Any

import pymongo
import pymongo.collection
import pymongo.cursor
import pymongo.database
from bson.raw_bson import RawBSONDocument
from pymongo.errors import ConnectionFailure, OperationFailure
from pymongo.results import DeleteResult, UpdateResult

from sandbox._errors import SandboxError
from sandbox.worlds._mongo.ledger import Ledger, lost, outside
from sandbox.worlds._mongo.steady import offering
from sandbox.worlds._mongo.table import DATABASE, mapped

# What a replica set adds to each reply, and the ids in the error of a failed index build.
_CLOCKS = ("$clusterTime", "operationTime", "opTime", "electionId")
_BUILD_IDS = re.compile(r"Index build failed: [-\w]{36}: Collection \S+ \( [-\w]{36} \)")
_WRITES_TO_ONE = {
    *("insert", "update", "delete", "findandmodify"),
    *("create", "drop", "collmod", "createindexes", "dropindexes"),
}


class Client(pymongo.MongoClient[Any]):
    """A client that calls `before_use` ahead of each operation, and knows one database."""

    def __init__(
        self,
        uri: str,
        database: str,
        ledger: Ledger,
        before_use: Callable[[], None],
        *,
        is_random: bool = False,
        **options: Any,
    ) -> None:
        self._world_database, self._ledger, self._before_use = database, ledger, before_use
        self._random_name = database if is_random else DATABASE
        super().__init__(uri, connect=False, uuidRepresentation="standard", **options)

    def _get_topology(self) -> Any:
        # pymongo's one step between a call and the network. An error in a listener would be lost.
        self._before_use()
        return super()._get_topology()

    def get_database(self, name: str | None = None, *args: Any, **options: Any) -> "Database":
        if name not in (None, self._world_database, "admin"):
            raise self._ledger.stop(outside(str(name)))
        return Database(self, name or self._world_database, *args, **options)

    __getitem__ = get_database

    def get_default_database(
        self, default: str | None = None, *args: Any, **options: Any
    ) -> "Database":
        return self.get_database(None, *args, **options)

    def bulk_write(self, models: Any, *args: Any, **options: Any) -> Any:
        raise self._ledger.stop(
            SandboxError(
                "A MongoWorld can't give repeatable ids to MongoClient.bulk_write, or keep it to "
                "one database. Call bulk_write on each collection."
            )
        )

    def _keep_inside(self, command: Any, database: str) -> None:
        """Stop a write to another database before it is sent."""
        with suppress(LookupError, TypeError, AttributeError, StopIteration):  # it has none
            for target in _targets(command, database):
                if target != self._world_database:
                    raise self._ledger.stop(outside(target))

    def _renamed(self, value: Any) -> Any:
        if type(value) is not str:
            return value
        return _BUILD_IDS.sub("Index build failed", value.replace(self._random_name, DATABASE))

    def close(self) -> None:
        """Do nothing: the world owns this client, and the next trial needs it."""

    def disconnect(self) -> None:
        self._before_use = lambda: None
        super().close()
        self._before_use = self._ledger.check_open


def _repeatable(*methods: str) -> Callable[[type[Any]], type[Any]]:
    """Take what differs on every run out of replies and errors, which are recorded and compared."""

    def wrap(method: Any) -> Any:
        upserts = re.search("update|replace|bulk", method.__name__)

        @functools.wraps(method)
        def stable(self: Any, *args: Any, **options: Any) -> Any:
            client = _client_of(self)
            try:
                with offering(client._ledger, self, options) if upserts else nullcontext():
                    result = method(self, *args, **options)
            except OperationFailure as error:
                message, marker, _ = str(error).partition(", full error: ")
                _steady(error.details, client)
                message = client._renamed(message)
                error._message = message + (marker and f"{marker}{error.details}")
                error.args = (error._message,)
                raise
            except ConnectionFailure as error:
                raise client._ledger.stop(lost(error)) from error
            if isinstance(result, UpdateResult | DeleteResult):
                _steady(result.raw_result, client)
            elif isinstance(self, Database):  # a collection's dicts are the user's documents
                _steady(result, client)
            return result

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


def _steady(reply: Any, client: Client) -> None:
    if isinstance(reply, dict):
        for key in _CLOCKS:
            reply.pop(key, None)
        reply.update(mapped(reply, client._renamed))


@_repeatable("next", "to_list")
class Cursor(pymongo.cursor.Cursor[Any]):
    """A find in the world's database."""


@_repeatable(
    *("insert_one", "insert_many", "update_one", "update_many", "replace_one", "bulk_write"),
    *("delete_one", "delete_many", "find_one_and_update", "find_one_and_replace"),
    *("find_one_and_delete", "aggregate", "count_documents", "distinct", "rename"),
    *("create_index", "create_indexes", "drop_index", "drop_indexes", "list_indexes"),
    *("estimated_document_count", "drop"),
)
class Collection(pymongo.collection.Collection[Any]):
    """A collection that gives each new document the world's next id, where pymongo makes one up."""

    @classmethod
    def of(cls, plain: Any) -> "Collection":
        if plain.database.name == "admin" and not plain.name.startswith("$cmd"):
            raise plain.database.client._ledger.stop(outside("admin"))
        return cls(plain.database, plain.name, False, *_options(plain))

    def __getitem__(self, name: str) -> "Collection":
        return self.of(super().__getitem__(name))

    def with_options(self, *args: Any, **options: Any) -> Any:
        return self.of(super().with_options(*args, **options))

    def find(self, *args: Any, **options: Any) -> Cursor:
        return Cursor(self, *args, **options)

    def aggregate(self, pipeline: Any, *args: Any, **options: Any) -> Any:
        command = {"aggregate": self.name, "pipeline": pipeline}
        _client_of(self)._keep_inside(command, self.database.name)
        return super().aggregate(pipeline, *args, **options)

    def insert_one(self, document: Any, *args: Any, **options: Any) -> Any:
        return super().insert_one(self._identified(document), *args, **options)

    def insert_many(self, documents: Any, *args: Any, **options: Any) -> Any:
        if isinstance(documents, Iterable) and not isinstance(documents, Mapping):
            documents = list(map(self._identified, documents))
        return super().insert_many(documents, *args, **options)

    def bulk_write(self, requests: Any, *args: Any, **options: Any) -> Any:
        for request in requests if isinstance(requests, list) else ():
            if isinstance(request, pymongo.InsertOne):
                self._identified(request._doc)
        return super().bulk_write(requests, *args, **options)

    def _identified(self, document: Any) -> Any:
        if isinstance(document, RawBSONDocument) and "_id" not in document:
            document = dict(document)
        if isinstance(document, MutableMapping) and "_id" not in document:
            document["_id"] = _client_of(self)._ledger.draw_object_id()  # in place, as pymongo does
        return document


@_repeatable("command", "create_collection", "drop_collection", "list_collections")
class Database(pymongo.database.Database[Any]):
    """The world's database."""

    def get_collection(self, *args: Any, **options: Any) -> Collection:
        return Collection.of(super().get_collection(*args, **options))

    __getitem__ = get_collection

    def create_collection(self, name: str, *args: Any, **options: Any) -> Collection:
        _client_of(self)._keep_inside({"create": name}, self.name)
        return Collection.of(super().create_collection(name, *args, **options))

    def command(self, command: Any, value: Any = 1, *args: Any, **options: Any) -> Any:
        spelled = {command: value} if isinstance(command, str) else command
        _client_of(self)._keep_inside({**spelled, **options}, self.name)
        return super().command(command, value, *args, **options)

    def with_options(self, *args: Any, **options: Any) -> Any:
        return Database(self.client, self.name, *_options(super().with_options(*args, **options)))


def _options(handle: Any) -> tuple[Any, Any, Any, Any]:
    return handle.codec_options, handle.read_preference, handle.write_concern, handle.read_concern


def _targets(command: Mapping[str, Any], database: str) -> list[str]:
    """The databases that `command` names as ones to write to."""
    name, subject = next(iter(command.items()))
    match name.lower():
        case "renamecollection":
            return [str(namespace).partition(".")[0] for namespace in (subject, command["to"])]
        case "bulkwrite":
            return [entry["ns"].partition(".")[0] for entry in command["nsInfo"]]
        case "aggregate":
            last = command["pipeline"][-1]
            into = last.get("$out") or last["$merge"]
            into = into if isinstance(into, str) else into.get("into", into)
            return [database if isinstance(into, str) else into.get("db", database)]
    return [database] if name.lower() in _WRITES_TO_ONE else []
