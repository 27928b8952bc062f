"""pymongo's own classes, kept to the world's database and made to answer repeatably."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

import pymongo
import pymongo.collection
import pymongo.cursor
import pymongo.database
from bson.raw_bson import RawBSONDocument
from pymongo.errors import ConnectionFailure, OperationFailure
from pymongo.results import DeleteResult, UpdateResult

from sandbox._errors import SandboxError
from sandbox.worlds._mongo.ledger import Ledger, lost
from sandbox.worlds._mongo.steady import offering
from sandbox.worlds._mongo.table import DATABASE, mapped

T = TypeVar("T", bound=type)

# What a replica set adds to each reply, and the ids in the error of a failed index build.
_CLOCKS = ("$clusterTime", "operationTime", "opTime", "electionId")
_BUILD_IDS = re.compile(r"Index build failed: [-\w]{36}: Collection \S+ \( [-\w]{36} \)")
_WRITES_TO_ONE = re.compile("insert|update|delete|findandmodify|collmod|(create|drop)(indexes)?")
_OURS: dict[type, type] = {}  # by the class of pymongo's that it stands for


class Client(pymongo.MongoClient[Any]):
    """A client that calls `before_use` ahead of each operation, and knows one database."""

    def __init__(
        self,
        uri: str,
        database: str,
        ledger: Ledger,
        before_use: Callable[[], None],
        **options: Any,
    ) -> None:
        self._world_database, self._ledger, self._before_use = database, ledger, before_use
        self._random_name = options.pop("random_name", None) or DATABASE
        super().__init__(uri, connect=False, uuidRepresentation="standard", **options)

    def _get_topology(self) -> Any:
        # pymongo's one step between a call and the network. An error in a listener would be lost.
        self._before_use()
        return super()._get_topology()

    def get_database(self, name: str | None = None, *args: Any, **options: Any) -> "Database":
        if name not in (None, "admin"):
            self._keep_inside(name)
        return Database(self, name or self._world_database, *args, **options)

    __getitem__ = get_database

    def get_default_database(self, default: Any = None, *args: Any, **options: Any) -> "Database":
        return self.get_database(None, *args, **options)

    def bulk_write(self, models: Any, *args: Any, **options: Any) -> Any:
        raise self._ledger.stop(
            SandboxError(
                "A MongoWorld can't give repeatable ids to MongoClient.bulk_write, or keep it to "
                "one database. Call bulk_write on each collection."
            )
        )

    def close(self) -> None:
        """Do nothing: the world owns this client, and the next trial needs it."""

    def disconnect(self) -> None:
        self._before_use = lambda: None
        super().close()
        self._before_use = self._ledger.check_open

    def _keep_inside(self, *databases: str | None) -> None:
        for name in set(databases) - {self._world_database}:
            raise self._ledger.stop(
                SandboxError(
                    f"A tool reached for the database {name!r}, which is outside its MongoWorld, "
                    "so no reset would undo a write there. Use world.db, or client[world.db.name]."
                )
            )

    def _steady(self, reply: Any) -> None:
        if isinstance(reply, dict):
            for key in _CLOCKS:
                reply.pop(key, None)
            reply.update(mapped(reply, self._renamed))

    def _renamed(self, value: Any) -> Any:
        if type(value) is not str:
            return value
        return _BUILD_IDS.sub("Index build failed", value.replace(self._random_name, DATABASE))


def _stands_in(cls: T) -> T:
    """Have `cls` take the place of its base, whose every method it makes repeatable."""
    _OURS[cls.__mro__[1]] = cls
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if not name.startswith("_") or name == "__getitem__":
            setattr(cls, name, _repeatable(method))
    return cls


def _repeatable(method: Any) -> Any:
    """Take what differs on every run out of replies and errors, which are recorded and compared."""
    upserts = re.search("update|replace|bulk", method.__name__)

    @functools.wraps(method)
    def stable(self: Any, *args: Any, **options: Any) -> Any:
        client = self._client
        try:
            with offering(client._ledger, self, options) if upserts else nullcontext():
                result = method(self, *args, **options)
        except OperationFailure as error:
            message, marker, _ = str(error).partition(", full error: ")
            client._steady(error.details)
            error._message = client._renamed(message) + (marker and f"{marker}{error.details}")
            error.args = (error._message,)
            raise
        except ConnectionFailure as error:
            raise client._ledger.stop(lost(error)) from error
        if type(result) in _OURS:
            result.__class__ = _OURS[type(result)]
        if isinstance(result, Collection) and not result.name.startswith("$cmd"):
            client._keep_inside(result.database.name)
        elif isinstance(result, UpdateResult | DeleteResult):
            client._steady(result.raw_result)
        elif isinstance(self, Database):  # a collection's dicts are the user's documents
            client._steady(result)
        return result

    return stable


@_stands_in
class Cursor(pymongo.cursor.Cursor[Any]):
    """A find in the world's database."""

    @property
    def _client(self) -> Any:
        return self.collection.database.client


@_stands_in
class Collection(pymongo.collection.Collection[Any]):
    """A collection that gives each new document the world's next id, where pymongo makes one up."""

    @property
    def _client(self) -> Any:
        return self.database.client

    def aggregate(self, pipeline: Any, *args: Any, **options: Any) -> Any:
        command = {"aggregate": self.name, "pipeline": pipeline}
        self._client._keep_inside(*_targets(command, self.database.name))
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
            document["_id"] = self._client._ledger.draw_object_id()  # in place, as pymongo does
        return document


@_stands_in
class Database(pymongo.database.Database[Any]):
    """The world's database."""

    _client: Any

    def create_collection(self, *args: Any, **options: Any) -> Any:
        self._client._keep_inside(self.name)
        return super().create_collection(*args, **options)

    def command(self, command: Any, value: Any = 1, *args: Any, **options: Any) -> Any:
        spelled = {command: value} if isinstance(command, str) else command
        self._client._keep_inside(*_targets({**spelled, **options}, self.name))
        return super().command(command, value, *args, **options)


def _targets(command: Mapping[str, Any], database: str) -> list[str]:
    """The databases that `command` names as ones to write to."""
    with suppress(LookupError, TypeError, AttributeError, StopIteration):  # it has none
        name, subject = next(iter(command.items()))
        match name.lower():
            case "renamecollection":
                return [str(space).partition(".")[0] for space in (subject, command["to"])]
            case "bulkwrite":
                return [entry["ns"].partition(".")[0] for entry in command["nsInfo"]]
            case "aggregate":
                last = command["pipeline"][-1]
                into = last.get("$out") or last["$merge"]
                into = into if isinstance(into, str) else into.get("into", into)
                return [database if isinstance(into, str) else into.get("db", database)]
            case verb if _WRITES_TO_ONE.fullmatch(verb):
                return [database]
    return []
