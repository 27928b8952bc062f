"""The commands that the embedded Mongo answers. A field that one does not read is refused."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from sandbox.worlds._mongo.embedded.store import Store, refuse_if_covered
from sandbox.worlds._mongo.query import Refused, Rejected
from sandbox.worlds._mongo.query.expressions import unless_optimised
from sandbox.worlds._mongo.query.stages import find_projector
from sandbox.worlds._mongo.query.values import MISSING, Document, rank, reach, split, spread, unique
from sandbox.worlds._mongo.steady import steady
from sandbox.worlds._mongo.table import DATABASE

# These change how an answer travels, and with one copy of the data never what it is.
_HARMLESS = {
    *("lsid", "$readPreference", "readConcern", "writeConcern", "comment", "maxTimeMS", "cursor"),
    *("batchSize", "singleBatch", "noCursorTimeout", "allowDiskUse", "bypassDocumentValidation"),
}
_STATEMENTS = {"insert": "documents", "update": "updates", "delete": "deletes"}


def answer(store: Store, command: Document) -> Document:
    """A server's reply. Only an error that MongoDB would give comes back as one."""
    steady(store.ledger, command)  # before the lock, as drawing an id takes another
    verb = next(iter(command))
    name, database = command.pop(verb), command.pop("$db")
    try:
        if database != DATABASE and verb != "ping":
            raise Refused(f"the command {verb}")
        with store.lock:
            return _run(store, verb, name, command) | {"ok": 1.0}
    except Rejected as error:
        return {"ok": 0.0} | error.details
    except Refused as error:
        raise store.ledger.stop(error) from None
    except Exception as error:
        raise store.ledger.stop(Refused(f"what it failed to run ({error!r})")) from error


def _run(store: Store, verb: str, name: Any, command: Document) -> Document:
    match verb, name:
        case "find", str():
            return _cursor(_find(store, name, command))
        case "aggregate", str():
            return _cursor(store.aggregate(name, *_take(command, pipeline=None)))
        case "count", str():
            _take(command)
            return {"n": len(store.readable(name).rows)}
        case "distinct", str():
            return {"values": _distinct(store, name, *_take(command, key=None, query={}))}
        case "insert" | "update" | "delete", str():
            return _write(store, verb, name, command)
        case "findAndModify", str():
            return {"value": _find_and_modify(store, name, command)}
        case "create", str():
            _take(command)
            store.writable(name)
        case "drop", str():
            return store.drop(name)
        case "createIndexes", str():
            store.create_indexes(name, *_take(command, indexes=None))
        case "listIndexes", str():
            return _cursor(store.list_indexes(name))
        case "listCollections", _ if command.get("nameOnly"):
            only, _ = _take(command, filter={}, nameOnly=True)
            if only and not (len(only) == 1 and isinstance(only.get("name"), str)):
                raise Refused(f"listing the collections that match {only}")
            names = sorted(store.tables)
            return _cursor({"name": each} for each in names if only.get("name", each) == each)
        case _ if verb != "ping":
            raise Refused(f"the command {verb}")
    return {}


def _take(command: Document, **defaults: Any) -> list[Any]:
    """The values of these fields, which must be all that matter in `command`."""
    if others := command.keys() - defaults.keys() - _HARMLESS:
        raise Refused(f"the option {min(others)}")
    return [command.get(field, default) for field, default in defaults.items()]


def _cursor(docs: Iterable[Document]) -> Document:
    return {"cursor": {"id": 0, "ns": f"{DATABASE}.$cmd", "firstBatch": list(docs)}}


def _find(store: Store, name: str, command: Document) -> Iterable[Document]:
    fields = _take(command, filter={}, projection={}, sort=None, skip=0, limit=0)
    query, projection, sort, skip, limit = fields
    project = find_projector(projection)
    found = list(islice(store.select(name, query, sort), skip, skip + limit if limit else None))
    if not projection.get("_id", True) and any(projection.values()):
        refuse_if_covered(store.readable(name), found, [query, sort], projection)
    return map(project, found)


def _distinct(store: Store, name: str, key: str, query: Document) -> list[Any]:
    parts, docs = split(key), list(store.select(name, query))
    refuse_if_covered(store.readable(name), docs, [query, {key: 1}], {key: 1})
    found = spread(value for doc in docs for value in reach(doc, parts))
    return sorted(unique(value for value in found if value is not MISSING), key=rank)


def _write(store: Store, verb: str, name: str, command: Document) -> Document:
    statements, ordered = _take(command, **{_STATEMENTS[verb]: None}, ordered=True)
    count, modified, upserted, errors = 0, 0, [], []
    for index, each in enumerate(statements):
        try:
            if verb == "insert":
                store.insert(name, each)
                count += 1
            elif verb == "delete":
                query, limit = _take(each, q=None, limit=None)
                count += store.delete(name, store.targets(name, query, None, many=not limit))
            else:
                query, spec, many, upsert = _take(each, q=None, u=None, multi=False, upsert=False)
                targets = store.targets(name, query, None, many=many)
                changed, last = store.update(name, query, spec, targets, upsert=upsert)
                if last and not targets:
                    upserted.append({"index": index, "_id": last["_id"]})
                count, modified = count + (len(targets) or bool(last)), modified + changed
        except Rejected as error:
            errors.append({"index": index} | error.details)
            if ordered:
                break
    lists = {"upserted": upserted, "writeErrors": errors}
    reply = {"n": count} | {key: found for key, found in lists.items() if found}
    return reply | {"nModified": modified} if verb == "update" else reply


def _find_and_modify(store: Store, name: str, command: Document) -> Document | None:
    query, spec, projection, sort, upsert, wants_new, removes = _take(
        command, query={}, update=None, fields={}, sort=None, upsert=False, new=False, remove=False
    )
    project = unless_optimised("a projection")(find_projector)(projection)
    targets = store.targets(name, query, sort, many=False)
    doc = targets[0] if targets else None
    if removes:
        store.delete(name, targets)
    else:
        _, new = store.update(name, query, spec, targets, upsert=upsert)
        doc = new if wants_new else doc
    return None if doc is None else unless_optimised("a projection")(project)(doc)
