"""pymongo's own classes, kept to the world's database and made to answer repeatably."""

import functools
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import pymongo
from bson.raw_bson import RawBSONDocument
from pymongo import collection, cursor, database
from pymongo.errors import ConnectionFailure, OperationFailure
from pymongo.results import DeleteResult, UpdateResult

from sandbox._errors import SandboxError
from sandbox.worlds._mongo.backend import Backend
from sandbox.worlds._mongo.steady import offering
from sandbox.worlds._mongo.table import DATABASE, mapped

T = TypeVar("T", bound=type)

# What a replica set adds to each reply, and the ids in the error of a failed index build.
_CLOCKS = ("$clusterTime", "operationTime", "opTime", "electionId")
_BUILD_IDS = re.compile(r"Index build failed: [-\w]{36}: Collection \S+ \( [-\w]{36} \)")
_WRITES = re.compile("(?i)(insert|update|delete|findandmodify|collmod|create|drop).*")
_OURS: dict[type, type] = {}  # by the class of pymongo's that it stands for


@contextmanager
def explaining(backend: Backend) -> Iterator[None]:
    """A server that stops answering is no answer of the tool's."""
    try:
        yield
    except ConnectionFailure as error:
        problem = SandboxError(f"MongoWorld lost the server at its uri: {error}")
        raise backend.stop(problem) from error


class Client(pymongo.MongoClient[Any]):
    """A client that knows one database."""

    def __init__(self, uri: str, backend: Backend, **options: Any) -> None:
        self._backend = backend
        super().__init__(uri, connect=False, uuidRepresentation="standard", **options)

    def _get_topology(self) -> Any:
        # pymongo's one step between a call and the network. An error in a listener would be lost.
        self._backend.prepare()
        return super()._get_topology()

    def get_database(self, name: str | None = None, *args: Any, **options: Any) -> "Database":
        self._keep_inside(*{name} - {None, "admin"})
        return Database(self, name or self._backend.name, *args, **options)

    __getitem__ = get_database

    def get_default_database(self, default: Any = None, *args: Any, **options: Any) -> "Database":
        return self.get_database(None, *args, **options)

    def bulk_write(self, models: Any, *args: Any, **options: Any) -> Any:
        problem = "A MongoWorld can't keep MongoClient.bulk_write to one database."
        raise self._backend.stop(SandboxError(f"{problem} Call bulk_write on each collection."))

    def close(self) -> None:
        """Do nothing: the world owns this client, and the next trial needs it."""

    def _keep_inside(self, *databases: str | None) -> None:
        for name in set(databases) - {self._backend.name}:
            problem = (
                f"A tool reached for the database {name!r}, which is outside its MongoWorld, "
                "so no reset would undo a write there. Use world.db, or client[world.db.name]."
            )
            raise self._backend.stop(SandboxError(problem))

    def _steady(self, reply: Any) -> None:
        if isinstance(reply, dict):
            for key in _CLOCKS:
                reply.pop(key, None)
            reply.update(mapped(reply, lambda v: self._renamed(v) if type(v) is str else v))

    def _renamed(self, text: str) -> str:
        text = text.replace(self._backend.name, DATABASE) if self._backend.is_random else text
        return _BUILD_IDS.sub("Index build failed", text)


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
        holder = self.collection if isinstance(self, Cursor) else self
        db: Any = holder.database if isinstance(holder, Collection) else holder
        (client := db.client)._keep_inside(*_targets(db.name, method.__name__, args, options))
        try:
            with offering(client._backend, self, options) if upserts else nullcontext():
                result = method(self, *args, **options)
        except OperationFailure as error:
            message, marker, _ = str(error).partition(", full error: ")
            client._steady(error.details)
            error._message = client._renamed(message) + (marker and f"{marker}{error.details}")
            error.args = (error._message,)
            raise
        except ConnectionFailure:
            with explaining(client._backend):
                raise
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
class Cursor(cursor.Cursor[Any]):
    """A find in the world's database."""


@_stands_in
class Collection(collection.Collection[Any]):
    """A collection that gives each new document the world's next id, where pymongo makes one up."""

    database: Any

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
        if isinstance(document, MutableMapping | RawBSONDocument) and "_id" not in document:
            document = dict(document) if isinstance(document, RawBSONDocument) else document
            document["_id"] = self.database.client._backend.draw_object_id()  # as pymongo does
        return document


@_stands_in
class Database(database.Database[Any]):
    """The world's database."""


def _targets(own: str, method: str, args: tuple[Any, ...], options: dict[str, Any]) -> list[str]:
    """The databases that a call on the database `own` writes to, where it names a command."""
    first, second, *_ = *args, None, None
    if method == "command":
        first, second = options.get("command", first), options.get("value", second)
        options = {**(first if isinstance(first, Mapping) else {first: second}), **options}
    match {"pipeline": first, **options} if method.startswith("aggregate") else options:
        case {"renameCollection": str(old), "to": str(new)}:
            return [old.partition(".")[0], new.partition(".")[0]]
        case {"bulkWrite": _, "nsInfo": list(spaces)}:
            return [space["ns"].partition(".")[0] for space in spaces]
        case {"pipeline": [*_, {"$out": {"db": name}} | {"$merge": {"into": {"db": name}}}]}:
            return [name]
        case {"pipeline": [*_, {"$out": _} | {"$merge": _}]}:
            return [own]
    verb = next(iter(options), "") if method == "command" else method
    return [own] if _WRITES.fullmatch(str(verb)) else []
