"""Changing a command on its way out, so that what it does owes nothing to chance or the clock."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

import bson
from bson import ObjectId
from pymongo import message
from pymongo.errors import BulkWriteError

from sandbox import _clock
from sandbox._errors import SandboxError
from sandbox.worlds._mongo.backend import Backend
from sandbox.worlds._mongo.query.filters import equalities
from sandbox.worlds._mongo.table import TTL, mapped

_IS_NEW = {"$eq": [{"$type": "$_id"}, "missing"]}
_backends: dict[str, Backend] = {}  # by database, for the worlds that are on a server
_encoders = message._op_msg, message._do_batched_op_msg
_lock = threading.Lock()
_offer: ContextVar[Callable[[], ObjectId]] = ContextVar("offer")


@contextmanager
def offering(backend: Backend, collection: Any, options: Any) -> Iterator[None]:
    """Offer each upsert the next id, which counts as drawn only if a document was given it."""
    offered: list[ObjectId] = []

    def offer() -> ObjectId:
        held.enter_context(backend.drawing)
        offered.append(backend.seed.object_id(backend.object_ids + len(offered)))
        return offered[-1]

    def draw(taken: list[Any]) -> None:
        used = [at for at, oid in enumerate(offered, 1) if oid in taken]
        backend.object_ids += max(used, default=0)

    with ExitStack() as held:
        held.callback(_offer.reset, _offer.set(offer))
        try:
            yield
        except BulkWriteError as error:
            draw([upserted["_id"] for upserted in error.details["upserted"]])
            raise
        if offered:
            query = {"_id": {"$in": offered}}
            draw(collection.distinct("_id", query, session=options.get("session")))


@contextmanager
def steadying(backend: Backend) -> Iterator[None]:
    """Have every client in this process call `steady` on what it sends to this database.

    Every command of `MongoClient`, `AsyncMongoClient` and Motor passes one of two encoders.
    """
    with _lock:
        _backends[backend.name] = backend
        message._op_msg, message._do_batched_op_msg = _encode, _encode_batch  # type: ignore[assignment]
    try:
        yield
    finally:
        with _lock:
            _backends.pop(backend.name, None)
            if not _backends:
                message._op_msg, message._do_batched_op_msg = _encoders


def _encode(flags: Any, command: Any, database: str, *rest: Any, **options: Any) -> Any:
    if backend := _backends.get(database):
        steady(backend, command)
    return _encoders[0](flags, command, database, *rest, **options)


def _encode_batch(namespace: str, operation: Any, command: Any, docs: Any, *rest: Any) -> Any:
    if backend := _backends.get(namespace.partition(".")[0]):
        steady(backend, command)
        docs = (_steady_update(backend, each) for each in docs) if "update" in command else docs
    return _encoders[1](namespace, operation, command, docs, *rest)


def steady(backend: Backend, command: Any) -> None:
    """Give ids to upserts, let `now=` reach `$currentDate`, and have nothing expire."""
    if command.get("writeConcern", {}).get("w") == 0:
        problem = "An unacknowledged write (w=0) may land at any time. Use w=1 in a MongoWorld."
        backend.stop(SandboxError(problem))
    verb, name = next(iter(command.items()))
    with suppress(LookupError, TypeError, AttributeError):  # the server will say what is wrong
        seeded = table.indexes if (table := backend.seed.tables.get(name)) else {}
        new = [index for index in command.get("indexes", ()) if index["name"] not in seeded]
        backend.habits.notice(verb, name, new)
        match verb:
            case "update":
                command["updates"] = [_steady_update(backend, each) for each in command["updates"]]
            case "findAndModify":
                update = _dated(command["update"])
                command["update"] = _with_id(backend, command.get("query", {}), update, command)
            case "aggregate" | "count" | "distinct" | "listIndexes":
                stages = command.get("pipeline", ())
                backend.reads[name] += not any("$out" in s or "$merge" in s for s in stages)
            case "createIndexes":
                backend.lifetimes |= {(name, index["name"]): index.get(TTL) for index in new}
                command["indexes"] = [_lasting(index) for index in command["indexes"]]
            case "create" | "collMod":
                backend.stale.add(name)  # in `top`, it could pass for a read that failed
                command.pop(TTL, None)
                if TTL in command["index"]:
                    command["index"] = {"hidden": False} | _lasting(command["index"])


def _lasting(index: Any) -> Any:
    return {key: value for key, value in index.items() if key != TTL}


def _steady_update(backend: Backend, statement: Any) -> Any:
    return {**statement, "u": _with_id(backend, statement["q"], _dated(statement["u"]), statement)}


def _dated(update: Any) -> Any:
    asked = update.get("$currentDate") if isinstance(update, Mapping) and _clock.current() else None
    if (
        isinstance(asked, Mapping)
        and all(v in (True, {"$type": "date"}) for v in asked.values())
        and asked.keys().isdisjoint(update.get("$set", ()))
    ):
        dates = {**update.get("$set", {}), **dict.fromkeys(asked, datetime.now(UTC))}
        return {key: update[key] for key in update if key != "$currentDate"} | {"$set": dates}
    return update


def _with_id(backend: Backend, query: Any, update: Any, options: Any) -> Any:
    """`update`, with an `_id` for the document that it may insert, which a server would make up."""
    if not options.get("upsert"):
        return update
    offer = _offer.get(lambda: backend.draw_object_id(offer=True))
    if isinstance(update, Mapping) and not str(next(iter(update), "")).startswith("$"):
        if not _lacks_id(query, update):
            return update
        # A replacement can't name an `_id` for the insert alone, but a pipeline can.
        update = [{"$replaceWith": {"$mergeObjects": [{"_id": "$_id"}, {"$literal": update}]}}]
    if isinstance(update, list) and _lacks_id(query, []):
        return [{"$set": {"_id": {"$cond": [_IS_NEW, offer(), "$_id"]}}}, *update]
    if isinstance(update, Mapping) and all(isinstance(v, Mapping) for v in update.values()):
        paths = [path for fields in update.values() for path in fields]
        if _lacks_id(query, paths):
            return {**update, "$setOnInsert": {**update.get("$setOnInsert", {}), "_id": offer()}}
    return update


def _lacks_id(query: Any, fields: Any) -> bool:
    # What is malformed is left as it is, for pymongo or the server to turn down.
    with suppress(TypeError, AttributeError, bson.errors.BSONError):
        sent = mapped(query, lambda v: bson.Regex("") if isinstance(v, bson.RE_TYPE) else v)
        paths = [*fields, *(path for path, _ in equalities(sent))]
        return all(path.partition(".")[0] != "_id" for path in paths)
    return False
