"""A Mongo in this process, behind the part of pymongo's interface that it can keep to."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar, Self

import bson
import pymongo
import pymongo.collection
import pymongo.command_cursor
import pymongo.cursor
import pymongo.database
from bson import CodecOptions
from pymongo import IndexModel, common
from pymongo.common import validate_is_mapping
from pymongo.errors import (
    BulkWriteError,
    CollectionInvalid,
    InvalidName,
    InvalidOperation,
    WriteError,
)
from pymongo.results import (
    BulkWriteResult,
    DeleteResult,
    InsertManyResult,
    InsertOneResult,
    UpdateResult,
)
from pymongo.write_concern import validate_boolean

from sandbox.worlds._mongo.embedded.store import Store, refuse_if_covered
from sandbox.worlds._mongo.ids import RepeatableIds
from sandbox.worlds._mongo.ledger import outside
from sandbox.worlds._mongo.query.expressions import unless_optimised
from sandbox.worlds._mongo.query.stages import find_projector
from sandbox.worlds._mongo.query.values import (
    MISSING,
    Document,
    rank,
    reach,
    split,
    spread,
    unique,
)
from sandbox.worlds._mongo.table import CODEC, DATABASE

_HARMLESS = ("batch_size", "max_time_ms", "no_cursor_timeout", "allow_disk_use")
# Unless a batch is ordered, pymongo sends its writes by kind, in this order.
_COUNTERS = ("nInserted", "nMatched", "nRemoved")


class Handle:
    """Stands in for a pymongo class, and refuses each method of it that is not written here.

    Values go in and out through BSON, as they would over a wire. So they change as they would
    there, and the caller never holds a stored document.
    """

    _stands_for: ClassVar[type]

    def __init__(self, store: Store, codec_options: CodecOptions[Any] = CODEC) -> None:
        self._store = store
        self._ledger = store.ledger
        self.codec_options = codec_options

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` goes by, in a tool or in a pydantic model that holds the database."""
        return self._stands_for

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if hasattr(self._stands_for, name):
            raise self._store.refuse(f"{self._stands_for.__name__}.{name}")
        return self._child(name)

    def _child(self, name: str, /) -> Any:
        raise AttributeError(f"{self._stands_for.__name__!r} object has no attribute {name!r}")

    def _send(self, value: Any) -> Any:
        return bson.decode(bson.encode({"": value}, codec_options=self.codec_options), CODEC)[""]

    def _receive(self, doc: Mapping[str, Any]) -> Any:
        # Nested, because at the top level encoding would move _id to the front.
        return bson.decode(bson.encode({"": doc}, codec_options=CODEC)[6:-1], self.codec_options)

    def _codec(self, codec_options: Any, preferences: Mapping[str, Any]) -> Any:
        """With one copy of the data, read and write preferences change nothing, except `w=0`."""
        concern = preferences.get("write_concern")
        if concern is not None and not concern.acknowledged:
            raise self._store.refuse("unacknowledged writes")
        return codec_options or self.codec_options


class Named(Handle):
    """A database or a collection. Two handles on the same one are equal."""

    name: str
    __iter__ = None

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Named) and other._store is self._store and str(other) == str(self)

    def __hash__(self) -> int:
        return hash(self.name)

    def __bool__(self) -> bool:
        return bool(self._stands_for.__bool__(self))  # type: ignore[attr-defined]  # it raises


class CommandCursor(Handle):
    """An answer, read once."""

    _stands_for: ClassVar[type] = pymongo.command_cursor.CommandCursor

    def __init__(self, owner: Handle, docs: Iterable[Document] | None) -> None:
        super().__init__(owner._store, owner.codec_options)
        self._docs = None if docs is None else deque(docs)

    @property
    def alive(self) -> bool:
        return self._docs is None or bool(self._docs)

    def next(self) -> Any:
        if self._docs is None:
            self._docs = deque(self._run())
        if not self._docs:
            raise StopIteration
        return self._receive(self._docs.popleft())

    __next__ = next

    def __iter__(self) -> Self:
        return self

    def to_list(self, length: int | None = None) -> list[Any]:
        if length is not None and length < 1:
            raise ValueError("to_list() length must be greater than 0")
        return list(islice(self, length))

    def batch_size(self, batch_size: int) -> Self:
        if batch_size < 0:
            raise ValueError("batch_size must be >= 0")
        return self

    def close(self) -> None:
        self._docs = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _run(self) -> list[Document]:
        return []


class Cursor(CommandCursor):
    """A find, which runs when it is first read."""

    _stands_for = pymongo.cursor.Cursor

    def __init__(
        self,
        collection: Any,
        filter: Any = None,
        projection: Any = None,
        skip: int = 0,
        limit: int = 0,
        *,
        sort: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(collection, None)
        self.collection = collection
        self._filter = {} if filter is None else filter
        validate_is_mapping("filter", self._filter)
        self._projection = projection_of(projection)
        self._sort = sort_of(sort) if sort else None
        self._options = options
        self.skip(skip).limit(limit)

    def sort(self, key_or_list: Any, direction: Any = None) -> Self:
        self._check_unread()
        if direction is not None or isinstance(key_or_list, str):
            key_or_list = [(key_or_list, 1 if direction is None else direction)]
        self._sort = sort_of(key_or_list)
        return self

    def skip(self, skip: int) -> Self:
        self._check_unread()
        if not isinstance(skip, int):
            raise TypeError(f"skip must be an integer, not {type(skip)}")
        if skip < 0:
            raise ValueError("skip must be >= 0")
        self._skip = skip
        return self

    def limit(self, limit: int) -> Self:
        self._check_unread()
        if not isinstance(limit, int):
            raise TypeError(f"limit must be an integer, not {type(limit)}")
        self._limit = abs(limit)
        return self

    def max_time_ms(self, max_time_ms: int | None) -> Self:
        if not isinstance(max_time_ms, int | None):
            raise TypeError(f"max_time_ms must be an integer or None, not {type(max_time_ms)}")
        return self

    def __getitem__(self, index: Any) -> Any:
        raise self._store.refuse("indexing a cursor (use skip and limit)")

    def _check_unread(self) -> None:
        if self._docs is not None:
            raise InvalidOperation("cannot set options after executing query")

    def _run(self) -> list[Document]:
        query, projection, sort = self._send([self._filter, self._projection, self._sort])
        with self._store.serving(self._options, *_HARMLESS):
            project = find_projector(projection)
            found = self._store.select(self.collection.name, query, sort)
            stop = self._skip + self._limit if self._limit else None
            found = list(islice(found, self._skip, stop))
            if not projection.get("_id", True) and any(projection.values()):
                table = self._store.readable(self.collection.name)
                refuse_if_covered(table, found, [query, sort], projection)
            return list(map(project, found))


def projection_of(projection: Any) -> Any:
    """A projection as a document. pymongo also takes a list of names."""
    if projection is None or isinstance(projection, Mapping):
        return projection or {}
    if not all(isinstance(name, str) for name in projection):
        raise TypeError("projection must be a list of key names, each an instance of str")
    return dict.fromkeys(projection, 1)


def sort_of(keys: Any) -> Document:
    """A sort as a document. pymongo takes an index's spellings for it, but for a bare name."""
    if isinstance(keys, str):
        raise TypeError(f"must use a dictionary or a list of (key, direction) pairs, not: {keys!r}")
    return dict(IndexModel(keys).document["key"])


@dataclass(frozen=True)
class _Write:
    counter: str
    sent: Document
    options: Document
    run: Callable[[], Document]


class Batch:
    """Writes to one collection. pymongo's request classes call the `add_` methods."""

    def __init__(self, collection: Any) -> None:
        self._collection, self._name = collection, collection.name
        self._store: Store = collection._store
        self._writes: list[_Write] = []

    def add_insert(self, document: Any) -> Self:
        common.validate_is_document_type("document", document)
        doc = self._collection._send(document)

        def run() -> Document:
            self._store.insert(self._name, doc)
            return {"n": 1}

        return self._add(_Write("nInserted", document, {}, run))

    def add_update(self, query: Any, update: Any, multi: bool, upsert: Any, **options: Any) -> Self:
        common.validate_ok_for_update(update)
        return self._add_change(query, update, multi, upsert, options)

    def add_replace(self, query: Any, replacement: Any, upsert: Any, **options: Any) -> Self:
        common.validate_ok_for_replace(replacement)
        return self._add_change(query, replacement, False, upsert, options)

    def add_delete(self, query: Any, limit: int, **options: Any) -> Self:
        common.validate_is_mapping("filter", query)
        query = self._collection._send(query)

        def run() -> Document:
            targets = self._store.targets(self._name, query, None, many=not limit)
            return {"n": self._store.delete(self._name, targets)}

        return self._add(_Write("nRemoved", {"q": query, "limit": limit}, options, run))

    def run_one(self, options: Document) -> Document:
        """Run a batch of one write, and give the server's reply."""
        return self._run(self._writes[0], options) | {"ok": 1.0}

    def run_all(self, options: Document, *, ordered: bool) -> Document:
        if not self._writes:
            raise InvalidOperation("No operations to execute")
        counts = ("nInserted", "nUpserted", "nMatched", "nModified", "nRemoved")
        result: Document = {"writeErrors": [], "writeConcernErrors": []}
        result |= dict.fromkeys(counts, 0) | {"upserted": []}
        writes = list(enumerate(self._writes))
        if not ordered:
            writes.sort(key=lambda pair: _COUNTERS.index(pair[1].counter))
        for index, write in writes:
            try:
                reply = self._run(write, options)
            except WriteError as error:
                result["writeErrors"].append(
                    {**(error.details or {}), "index": index, "op": write.sent}
                )
                if ordered:
                    break
                continue
            result["nUpserted" if "upserted" in reply else write.counter] += reply["n"]
            result["nModified"] += reply.get("nModified", 0)
            result["upserted"] += [{**new, "index": index} for new in reply.get("upserted", [])]
        if result["writeErrors"]:
            result["writeErrors"].sort(key=lambda error: error["index"])
            raise BulkWriteError(result)
        return result

    def _add_change(
        self, query: Any, spec: Any, multi: bool, upsert: Any, options: Document
    ) -> Self:
        common.validate_is_mapping("filter", query)
        upsert = upsert is not None and validate_boolean("upsert", upsert)
        query, spec = self._collection._send([query, spec])

        def run() -> Document:
            targets = self._store.targets(self._name, query, None, many=multi)
            return self._store.update(self._name, query, spec, targets, upsert=upsert)[0]

        sent = {"q": query, "u": spec, "multi": multi, "upsert": upsert}
        return self._add(_Write("nMatched", sent, options, run))

    def _add(self, write: _Write) -> Self:
        self._writes.append(write)
        return self

    def _run(self, write: _Write, options: Document) -> Document:
        with self._store.serving(write.options | options, "bypass_document_validation", write=True):
            reply = write.run()
        return dict(self._collection._receive(reply))


class _Collection(Named):
    _stands_for = pymongo.collection.Collection

    def __init__(self, database: Any, name: str, codec_options: Any) -> None:
        super().__init__(database._store, codec_options)
        if not isinstance(name, str):
            raise TypeError(f"name must be an instance of str, not {type(name)}")
        if not all(name.split(".")) or "$" in name or "\0" in name:
            raise InvalidName(f"{name!r} is not a valid collection name")
        self.database, self.full_name = database, f"{database.name}.{name}"
        self.name = name

    def __getitem__(self, name: str) -> Self:
        return type(self)(self.database, f"{self.name}.{name}", self.codec_options)

    _child = __getitem__

    def __repr__(self) -> str:
        return f"Collection({self.database!r}, {self.name!r})"

    def with_options(self, codec_options: Any = None, **preferences: Any) -> Self:
        return type(self)(self.database, self.name, self._codec(codec_options, preferences))

    # Reads

    def find(self, *args: Any, **options: Any) -> Cursor:
        return Cursor(self, *args, **options)

    def find_one(self, filter: Any = None, *args: Any, **options: Any) -> Any:
        if filter is not None and not isinstance(filter, Mapping):
            filter = {"_id": filter}
        return next(self.find(filter, *args, **options).limit(1), None)

    def aggregate(self, pipeline: Any, session: Any = None, **options: Any) -> CommandCursor:
        common.validate_list("pipeline", pipeline)
        pipeline = self._send(pipeline)
        with self._store.serving(
            options | {"session": session}, "maxTimeMS", "batchSize", "allowDiskUse"
        ):
            return CommandCursor(self, self._store.aggregate(self.name, pipeline))

    def count_documents(self, filter: Any, **options: Any) -> int:
        window = [{f"${key}": options.pop(key)} for key in ("skip", "limit") if key in options]
        counts = self.aggregate([{"$match": filter}, *window, {"$count": "n"}], **options)
        return int(next(counts, {"n": 0})["n"])

    def estimated_document_count(self, **options: Any) -> int:
        with self._store.serving(options, "maxTimeMS"):
            return len(self._store.readable(self.name).rows)

    def distinct(self, key: str, filter: Any = None, **options: Any) -> Any:
        if not isinstance(key, str):
            raise TypeError(f"key must be an instance of str, not {type(key)}")
        query = self._send({} if filter is None else filter)
        with self._store.serving(options, "maxTimeMS"):
            parts, docs = split(key), list(self._store.select(self.name, query))
            refuse_if_covered(self._store.readable(self.name), docs, [query, {key: 1}], {key: 1})
            found = spread(value for doc in docs for value in reach(doc, parts))
            values = sorted(unique(value for value in found if value is not MISSING), key=rank)
        return self._receive({"values": values})["values"]

    # Writes

    def insert_one(
        self, document: Any, bypass_document_validation: Any = None, **options: Any
    ) -> InsertOneResult:
        Batch(self).add_insert(document).run_one(options)
        return InsertOneResult(document["_id"], True)

    def insert_many(self, documents: Any, ordered: bool = True, **options: Any) -> InsertManyResult:
        if not isinstance(documents, list) or not documents:
            raise TypeError("documents must be a non-empty list")
        self.bulk_write(list(map(pymongo.InsertOne, documents)), ordered, **options)
        return InsertManyResult([document["_id"] for document in documents], True)

    def update_one(
        self, filter: Any, update: Any, upsert: bool = False, **options: Any
    ) -> UpdateResult:
        return _updated(Batch(self).add_update(filter, update, False, upsert, **options))

    def update_many(
        self, filter: Any, update: Any, upsert: bool = False, **options: Any
    ) -> UpdateResult:
        return _updated(Batch(self).add_update(filter, update, True, upsert, **options))

    def replace_one(
        self, filter: Any, replacement: Any, upsert: bool = False, **options: Any
    ) -> UpdateResult:
        return _updated(Batch(self).add_replace(filter, replacement, upsert, **options))

    def delete_one(self, filter: Any, **options: Any) -> DeleteResult:
        return DeleteResult(Batch(self).add_delete(filter, 1).run_one(options), True)

    def delete_many(self, filter: Any, **options: Any) -> DeleteResult:
        return DeleteResult(Batch(self).add_delete(filter, 0).run_one(options), True)

    def bulk_write(
        self, requests: list[Any], ordered: bool = True, **options: Any
    ) -> BulkWriteResult:
        batch = Batch(self)
        for request in requests:
            if not hasattr(request, "_add_to_bulk"):
                raise TypeError(f"{request!r} is not a valid request")
            request._add_to_bulk(batch)
        return BulkWriteResult(batch.run_all(options, ordered=ordered), True)

    def find_one_and_update(self, filter: Any, update: Any, *args: Any, **options: Any) -> Any:
        common.validate_ok_for_update(update)
        return self._find_and_modify(filter, update, *args, **options)

    def find_one_and_replace(
        self, filter: Any, replacement: Any, *args: Any, **options: Any
    ) -> Any:
        common.validate_ok_for_replace(replacement)
        return self._find_and_modify(filter, replacement, *args, **options)

    def find_one_and_delete(
        self, filter: Any, projection: Any = None, sort: Any = None, **options: Any
    ) -> Any:
        return self._find_and_modify(filter, None, projection, sort, **options)

    def _find_and_modify(
        self,
        filter: Any,
        spec: Any,
        projection: Any = None,
        sort: Any = None,
        upsert: bool = False,
        return_document: bool = False,
        **options: Any,
    ) -> Any:
        common.validate_is_mapping("filter", filter)
        validate_boolean("upsert", upsert)
        if not isinstance(return_document, bool):
            raise ValueError(
                "return_document must be ReturnDocument.BEFORE or ReturnDocument.AFTER"
            )
        query, spec, projection, sort = self._send(
            [filter, spec, projection_of(projection), sort and sort_of(sort)]
        )
        with self._store.serving(options, "maxTimeMS"):
            project = unless_optimised("a projection")(find_projector)(projection)
            targets = self._store.targets(self.name, query, sort, many=False)
            doc = targets[0] if targets else None
            if spec is None:
                self._store.delete(self.name, targets)
            else:
                _, new = self._store.update(self.name, query, spec, targets, upsert=upsert)
                doc = new if return_document else doc
            doc = None if doc is None else unless_optimised("a projection")(project)(doc)
        return None if doc is None else self._receive(doc)

    # The collection itself, and its indexes

    def drop(self, **options: Any) -> None:
        self.database.drop_collection(self.name, **options)

    def create_index(
        self, keys: Any, session: Any = None, comment: Any = None, **index: Any
    ) -> str:
        return self.create_indexes([IndexModel(keys, **index)], session=session)[0]

    def create_indexes(self, indexes: list[IndexModel], **options: Any) -> list[str]:
        common.validate_list("indexes", indexes)
        definitions = self._send([index.document for index in indexes])
        with self._store.serving(options):
            self._store.create_indexes(self.name, definitions)
        return [definition["name"] for definition in definitions]

    def list_indexes(self, **options: Any) -> CommandCursor:
        with self._store.serving(options):
            return CommandCursor(self, self._store.list_indexes(self.name))

    def index_information(self, **options: Any) -> Document:
        indexes: list[Document] = [
            dict(index, key=list(index["key"].items())) for index in self.list_indexes(**options)
        ]
        return {index.pop("name"): index for index in indexes}


class Collection(RepeatableIds, _Collection):
    """A collection of the embedded Mongo."""


def _updated(batch: Batch) -> UpdateResult:
    result = batch.run_one({})
    result["updatedExisting"] = result["n"] > 0 and "upserted" not in result
    if "upserted" in result:
        result["upserted"] = result["upserted"][0]["_id"]
    return UpdateResult(result, True)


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
