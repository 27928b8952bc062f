"""An embedded collection: pymongo's methods, its checks of arguments and its results."""

from collections.abc import Mapping
from typing import Any, Self

import pymongo.collection
from pymongo import IndexModel, common
from pymongo.errors import InvalidName
from pymongo.results import (
    BulkWriteResult,
    DeleteResult,
    InsertManyResult,
    InsertOneResult,
    UpdateResult,
)
from pymongo.write_concern import validate_boolean

from sandbox.worlds._mongo.corrections.expressions import unless_optimised
from sandbox.worlds._mongo.corrections.projections import find_projector
from sandbox.worlds._mongo.corrections.values import (
    MISSING,
    Document,
    rank,
    reach,
    split,
    spread,
    unique,
)
from sandbox.worlds._mongo.embedded.cursor import CommandCursor, Cursor, projection_of, sort_of
from sandbox.worlds._mongo.embedded.handle import Named
from sandbox.worlds._mongo.embedded.indexes import refuse_if_covered
from sandbox.worlds._mongo.embedded.writes import Batch
from sandbox.worlds._mongo.ids import RepeatableIds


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
