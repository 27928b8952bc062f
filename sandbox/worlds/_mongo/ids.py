"""What a driver or a server would make up, supplied so that it is the same on every run."""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

import bson
from bson import ObjectId
from bson.raw_bson import RawBSONDocument
from pymongo import InsertOne, ReplaceOne, UpdateMany, UpdateOne, message
from pymongo.common import validate_ok_for_replace
from pymongo.errors import BulkWriteError

from sandbox import _clock
from sandbox._errors import SandboxError
from sandbox.worlds._mongo.ledger import Ledger
from sandbox.worlds._mongo.query.filters import equalities

Offer = Callable[[], ObjectId]

_IS_NEW = {"$eq": [{"$type": "$_id"}, "missing"]}
_ledgers: dict[str, Ledger] = {}  # by database, for the worlds that are on a server
_encoders = message._op_msg, message._do_batched_op_msg
_lock = threading.Lock()


class RepeatableIds:
    """Goes before a collection class, real or embedded, and supplies every `_id` that it would.

    pymongo makes one up for an insert, and the server for an upsert. An upsert is offered the next
    id, which counts as drawn only if a document was inserted with it.
    """

    _ledger: Ledger

    @property
    def _base(self) -> Any:
        return super()

    def insert_one(self, document: Any, *args: Any, **options: Any) -> Any:
        return self._base.insert_one(self._identified(document), *args, **options)

    def insert_many(self, documents: Any, *args: Any, **options: Any) -> Any:
        if isinstance(documents, Iterable) and not isinstance(documents, Mapping):
            documents = list(map(self._identified, documents))
        return self._base.insert_many(documents, *args, **options)

    def update_one(self, filter: Any, update: Any, *args: Any, **options: Any) -> Any:
        return self._update_with_id("update_one", 0, filter, update, args, options)

    def update_many(self, filter: Any, update: Any, *args: Any, **options: Any) -> Any:
        return self._update_with_id("update_many", 0, filter, update, args, options)

    def replace_one(self, filter: Any, replacement: Any, *args: Any, **options: Any) -> Any:
        if _upserts(0, args, options) and _lacks_id(filter, replacement):
            return self.update_one(filter, _as_pipeline(replacement), *args, **options)
        return self._base.replace_one(filter, replacement, *args, **options)

    def find_one_and_update(self, filter: Any, update: Any, *args: Any, **options: Any) -> Any:
        return self._update_with_id("find_one_and_update", 2, filter, update, args, options)

    def find_one_and_replace(
        self, filter: Any, replacement: Any, *args: Any, **options: Any
    ) -> Any:
        if _upserts(2, args, options) and _lacks_id(filter, replacement):
            return self.find_one_and_update(filter, _as_pipeline(replacement), *args, **options)
        return self._base.find_one_and_replace(filter, replacement, *args, **options)

    def bulk_write(self, requests: Any, *args: Any, **options: Any) -> Any:
        if not isinstance(requests, list):
            raise TypeError("requests must be a list")
        for request in requests:
            if isinstance(request, InsertOne):
                self._identified(request._doc)
        with self._offering(options) as offer:
            requests = [_request_with_id(request, offer) for request in requests]
            return self._base.bulk_write(requests, *args, **options)

    def _update_with_id(
        self, method: str, place: int, filter: Any, update: Any, args: Any, options: Any
    ) -> Any:
        with self._offering(options) as offer:
            update = _with_id(filter, update, _upserts(place, args, options), offer)
            return getattr(self._base, method)(filter, update, *args, **options)

    def _identified(self, document: Any) -> Any:
        if isinstance(document, RawBSONDocument) and "_id" not in document:
            document = dict(document)
        if isinstance(document, MutableMapping) and "_id" not in document:
            document["_id"] = self._ledger.draw_object_id()  # in place, as pymongo does
        return document

    @contextmanager
    def _offering(self, options: dict[str, Any]) -> Iterator[Offer]:
        offered: list[ObjectId] = []

        def offer() -> ObjectId:
            held.enter_context(self._ledger.drawing)
            offered.append(self._ledger.seed.object_id(self._ledger.object_ids + len(offered)))
            return offered[-1]

        def draw(taken: list[Any]) -> None:
            used = [at for at, oid in enumerate(offered, 1) if oid in taken]
            self._ledger.object_ids += max(used, default=0)

        with ExitStack() as held:
            try:
                yield offer
            except BulkWriteError as error:
                draw([upserted["_id"] for upserted in error.details["upserted"]])
                raise
            if offered:
                query = {"_id": {"$in": offered}}
                draw(self._base.distinct("_id", query, session=options.get("session")))


@contextmanager
def steadying(database: str, ledger: Ledger) -> Iterator[None]:
    """Do the same for the app's own clients, and let `now=` reach `$currentDate`.

    Every command of `MongoClient`, `AsyncMongoClient` and Motor passes one of two encoders.
    """
    with _lock:
        _ledgers[database] = ledger
        message._op_msg, message._do_batched_op_msg = _encode, _encode_batch  # type: ignore[assignment]
    try:
        yield
    finally:
        with _lock:
            _ledgers.pop(database, None)
            if not _ledgers:
                message._op_msg, message._do_batched_op_msg = _encoders


def _encode(flags: Any, command: Any, database: str, *rest: Any, **options: Any) -> Any:
    if ledger := _ledger_for(database, command):
        with suppress(LookupError, TypeError, AttributeError):  # the server will say how
            if name := _collection_read(command):
                ledger.reads[name] += 1
            elif "findAndModify" in command and "update" in command:
                command["update"] = _steady(
                    ledger, command.get("query", {}), command["update"], command
                )
            elif "updates" in command:
                command["updates"] = [_steady_update(ledger, each) for each in command["updates"]]
    return _encoders[0](flags, command, database, *rest, **options)


def _encode_batch(namespace: str, operation: Any, command: Any, docs: Any, *rest: Any) -> Any:
    if (ledger := _ledger_for(namespace.partition(".")[0], command)) and "update" in command:
        docs = (_steady_update(ledger, each) for each in docs)
    return _encoders[1](namespace, operation, command, docs, *rest)


def _ledger_for(database: str, command: Any) -> Ledger | None:
    ledger = _ledgers.get(database)
    if ledger and command.get("writeConcern", {}).get("w") == 0:
        problem = "An unacknowledged write (w=0) may land at any time. Use w=1 in a MongoWorld."
        ledger.stop(SandboxError(problem))
    return ledger


def _collection_read(command: Any) -> str | None:
    name, collection = next(iter(command.items()))
    writes = any("$out" in stage or "$merge" in stage for stage in command.get("pipeline", ()))
    return str(collection) if name in ("aggregate", "count", "distinct") and not writes else None


def _steady_update(ledger: Ledger, statement: Any) -> Any:
    return {**statement, "u": _steady(ledger, statement["q"], statement["u"], statement)}


def _steady(ledger: Ledger, query: Any, update: Any, options: Any) -> Any:
    upsert = options.get("upsert")
    if isinstance(update, Mapping) and not str(next(iter(update), "")).startswith("$"):
        if not (upsert and _lacks_id(query, update)):
            return update
        update = _as_pipeline(update)
    elif isinstance(update, Mapping) and _clock.current():
        asked = update.get("$currentDate")
        if isinstance(asked, Mapping) and all(
            v in (True, {"$type": "date"}) for v in asked.values()
        ):
            dates = {**update.get("$set", {}), **dict.fromkeys(asked, datetime.now(UTC))}
            update = {key: update[key] for key in update if key != "$currentDate"} | {"$set": dates}
    return _with_id(query, update, upsert, ledger.offer_object_id)


def _upserts(place: int, args: Any, options: Any) -> Any:
    return args[place] if len(args) > place else options.get("upsert")


def _lacks_id(query: Any, fields: Any) -> bool:
    # What is malformed is left as it is, for pymongo or the server to turn down.
    with suppress(TypeError, AttributeError, bson.errors.BSONError):
        paths = [*fields, *(path for path, _ in equalities(_plain(query)))]
        return all(path.partition(".")[0] != "_id" for path in paths)
    return False


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return bson.Regex.from_native(value) if isinstance(value, bson.RE_TYPE) else value


def _with_id(query: Any, update: Any, upsert: bool | None, offer: Offer) -> Any:
    if not upsert or not update:
        return update
    if isinstance(update, list) and _lacks_id(query, []):
        with suppress(LookupError, TypeError):
            if update[0]["$set"]["_id"]["$cond"][0] == _IS_NEW:  # it has been offered one
                return update
        return [{"$set": {"_id": {"$cond": [_IS_NEW, offer(), "$_id"]}}}, *update]
    if isinstance(update, Mapping) and all(isinstance(v, Mapping) for v in update.values()):
        paths = [path for fields in update.values() for path in fields]
        if _lacks_id(query, paths):
            return {**update, "$setOnInsert": {**update.get("$setOnInsert", {}), "_id": offer()}}
    return update


def _as_pipeline(replacement: Any) -> list[Any]:
    """A replacement can't name an `_id` for the insert alone, but a pipeline can."""
    validate_ok_for_replace(replacement)
    return [{"$replaceWith": {"$mergeObjects": [{"_id": "$_id"}, {"$literal": replacement}]}}]


def _request_with_id(request: Any, offer: Offer) -> Any:
    if (
        isinstance(request, ReplaceOne)
        and request._upsert
        and _lacks_id(request._filter, request._doc)
    ):
        request = UpdateOne(
            request._filter,
            _as_pipeline(request._doc),
            upsert=True,
            collation=request._collation,
            hint=request._hint,
            sort=request._sort,
        )
    if isinstance(request, UpdateOne | UpdateMany):
        request = copy.copy(request)
        request._doc = _with_id(request._filter, request._doc, request._upsert, offer)
    return request
