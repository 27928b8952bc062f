"""A Mongo in this process: its collections, and the commands that it answers."""

import threading
from collections.abc import Iterable
from itertools import islice
from typing import Any

from sandbox.worlds._mongo.backend import Backend, Contents
from sandbox.worlds._mongo.embedded import plans, wire
from sandbox.worlds._mongo.query import Document, Refused, Rejected, filters, stages, updates
from sandbox.worlds._mongo.query import unless_optimised as unsure
from sandbox.worlds._mongo.query.values import MISSING, rank, reach, sorter, split, spread, unique
from sandbox.worlds._mongo.seed import Seed
from sandbox.worlds._mongo.steady import steady
from sandbox.worlds._mongo.table import DATABASE, ID_INDEX, Row, Table, clean_index, is_plain

# These change how an answer travels, and with one copy of the data never what it is.
_HARMLESS = {
    *("lsid", "$readPreference", "readConcern", "writeConcern", "comment", "maxTimeMS", "cursor"),
    *("batchSize", "singleBatch", "noCursorTimeout", "allowDiskUse", "bypassDocumentValidation"),
}
_STATEMENTS = {"insert": "documents", "update": "updates", "delete": "deletes"}
_NARROWING = {"$project", "$group", "$sortByCount", "$replaceRoot", "$replaceWith"}
_VALIDATION = {"validator", "validationLevel", "validationAction"}


class Store(Backend):
    """The backend of a world that has no `uri`. A table is the seed's until it is written."""

    def __init__(self, seed: Seed) -> None:
        super().__init__(seed, DATABASE)
        self._tables, self._lock = dict(seed.tables), threading.RLock()
        self.client = wire.EmbeddedClient(self, self._answer)

    def restore(self) -> None:
        self._tables = dict(self.seed.tables)

    def contents(self, name: str) -> Contents | None:
        return (table.description(), table.raws()) if (table := self._tables.get(name)) else None

    def _answer(self, command: Document) -> Document:
        """A server's reply. Only an error that MongoDB would give comes back as one."""
        steady(self, command)  # before the lock, as drawing an id takes another
        name, database = command.pop(verb := next(iter(command))), command.pop("$db")
        try:
            with self._lock:
                is_ours = database == DATABASE and (type(name) is str or verb == "listCollections")
                reply = self._run(verb, name, command) if is_ours else None
            if reply is None and verb != "ping":
                raise Refused(f"the command {verb}, as it was given")
            return (reply or {}) | {"ok": 1.0}
        except Rejected as error:
            return {"ok": 0.0} | error.details
        except Refused as error:
            raise self.stop(error) from None
        except Exception as error:
            raise self.stop(Refused(f"what it failed to run ({error!r})")) from error

    def _run(self, verb: str, name: str, command: Document) -> Document | None:
        match verb:
            case "find":
                return _cursor(self._find(name, command))
            case "aggregate":
                return _cursor(self._aggregate(name, *_take(command, pipeline=None)))
            case "count" if not _take(command):
                return {"n": len(self._readable(name).rows)}
            case "distinct":
                return {"values": self._distinct(name, *_take(command, key=None, query={}))}
            case "insert" | "update" | "delete":
                return self._write(verb, name, command)
            case "findAndModify":
                return {"value": self._find_and_modify(name, command)}
            case "create" | "createIndexes":
                self._create(name, *_take(command, indexes=[]))
                return {}
            case "drop":
                self.stale.add(name)
                count = len(gone.indexes) + 1 if (gone := self._tables.pop(name, None)) else 0
                return {"nIndexesWas": count, "ns": f"{DATABASE}.{name}"} if gone else {}
            case "listIndexes" if all(map(is_plain, self._readable(name).indexes.values())):
                table = self._tables.get(name)
                indexes = [ID_INDEX, *table.indexes.values()] if table else []
                return _cursor({"v": 2, "key": None} | index for index in indexes)
            case "listCollections" if command.get("nameOnly"):
                matches = filters.matcher(only := _take(command, filter={}, nameOnly=True)[0])
                if only.keys() <= {"name"}:
                    return _cursor(filter(matches, ({"name": n} for n in sorted(self._tables))))
        return None

    def _readable(self, name: str) -> Table:
        table = self._tables.get(name) or Table(name)
        if special := table.options.keys() - _VALIDATION:
            raise Refused(f"the collection {name!r}, which has the option {min(special)}")
        return table

    def _writable(self, name: str) -> Table:
        table = self._readable(name)
        if table.options:
            raise Refused(f"writing to {name!r}, which has a validator")
        if name.startswith("system.") or len(name.encode()) > 200:
            raise Refused(f"writing to {name!r}, a name that is reserved or very long")
        for index in table.indexes.values():
            if index.get("unique") and "collation" in index:
                raise Refused(f"writing to {name!r}, whose unique index has a collation")
        self.stale.add(name)
        self._tables[name] = table.copy() if table is self.seed.tables.get(name) else table
        return self._tables[name]

    def _select(self, name: str, query: Document, sort: Any = None) -> Iterable[Document]:
        """The documents that match, in the order that MongoDB would be likeliest to give."""
        table, matches = self._readable(name), filters.matcher(query)
        fixed = dict(filters.equalities(query))
        rows = [table.rows.get(rank(fixed["_id"]))] if "_id" in fixed else [*table.rows.values()]
        found = (row.doc for row in rows if row and matches(row.doc))
        return sorter(sort)(found) if sort else plans.in_index_order(table, query, found)

    def _find(self, name: str, command: Document) -> Iterable[Document]:
        fields = _take(command, filter={}, projection={}, sort=None, skip=0, limit=0)
        query, projection, sort, skip, limit = fields
        project = stages.find_projector(projection)
        found = list(islice(self._select(name, query, sort), skip, skip + limit if limit else None))
        if not projection.get("_id", True) and any(projection.values()):
            plans.refuse_if_covered(self._readable(name), found, [query, sort], projection)
        return map(project, found)

    def _distinct(self, name: str, key: str, query: Document) -> list[Any]:
        parts, docs = split(key), list(self._select(name, query))
        plans.refuse_if_covered(self._readable(name), docs, [query, {key: 1}], {key: 1})
        found = spread(value for doc in docs for value in reach(doc, parts))
        return sorted(unique(value for value in found if value is not MISSING), key=rank)

    def _aggregate(self, name: str, pipeline: list[Any]) -> list[Document]:
        match pipeline:
            case [{"$match": dict(query), **extra}, *rest] if not extra:
                pass
            case _:
                query, rest = {}, pipeline
        run = stages.pipeline(rest, lambda other: list(self._select(other, {})), {})
        found = list(self._select(name, query))
        if any(stage.keys() & _NARROWING for stage in rest):
            choice = [query, rest[0].get("$sort")]
            plans.refuse_if_covered(self._readable(name), found, choice, rest)
        return run(found)

    def _write(self, verb: str, name: str, command: Document) -> Document:
        statements, ordered = _take(command, **{_STATEMENTS[verb]: None}, ordered=True)
        count, modified, upserted, errors = 0, 0, [], []
        for index, each in enumerate(statements):
            try:
                if verb == "insert":
                    count += bool(self._put(name, Row.of(each)))
                    continue
                fields = _take(each, q=None, u=None, upsert=False, multi=False, limit=1)
                query, spec, upsert, multi, limit = fields  # a delete has only the first and last
                targets = [*islice(self._select(name, query), None if multi or not limit else 1)]
                changed, last = self._change(name, targets, query, spec, upsert=upsert)
                upserted += [{"index": index, "_id": last["_id"]}] if last and not targets else []
                count, modified = count + (len(targets) or bool(last)), modified + changed
            except Rejected as error:
                errors.append({"index": index} | error.details)
                if ordered:
                    break
        lists = {"upserted": upserted, "writeErrors": errors}
        reply = {"n": count} | {key: found for key, found in lists.items() if found}
        return reply | {"nModified": modified} if verb == "update" else reply

    def _find_and_modify(self, name: str, command: Document) -> Any:
        query, spec, projection, sort, upsert, wants_new, _ = _take(
            command, query={}, update=None, fields={}, sort=None, upsert=False, new=False, remove=0
        )
        project = unsure("a projection", stages.find_projector)(projection)
        targets = list(islice(self._select(name, query, sort), 1))
        _, new = self._change(name, targets, query, spec, upsert=upsert)
        doc = new if wants_new else next(iter(targets), None)
        return doc and unsure("a projection", project)(doc)

    def _put(self, name: str, row: Row, *, replacing: bool = False) -> Document:
        self._writable(name).put(row, replacing=replacing)
        return row.doc

    def _change(
        self, name: str, targets: list[Document], query: Document, spec: Any, *, upsert: bool
    ) -> tuple[int, Document | None]:
        """Update `targets`, or with no `spec` delete them. Give how many changed, and the last."""
        if spec is None:
            for doc in targets:
                self._writable(name).remove(doc)
            return 0, None
        if upsert and filters.has_expr(query):
            raise Refused("$expr in the filter of an upsert")
        update = None if upsert and not targets else updates.updater(query, spec)
        modified, row = 0, None
        try:
            if update is None:
                return 0, self._put(name, Row.of(updates.upserted(query, spec)))
            for old in targets:
                row = Row.of(update(old))
                if updates.pushes(spec) or row.raw != self._tables[name].rows[rank(old["_id"])].raw:
                    modified += bool(self._put(name, row, replacing=True))
            return modified, row and row.doc
        except Rejected as error:
            if upsert and name not in self._tables:
                raise Refused(f"a failed upsert that may create its collection ({error})") from None
            # Which documents were written first would depend on the plan that MongoDB chose.
            if len(targets) > 1 and plans.may_use_index(self._tables[name], query):
                raise Refused(f"an update by an index that fails part way ({error})") from None
            raise

    def _create(self, name: str, definitions: list[Document]) -> None:
        table = self._readable(name).copy()  # so that it is all of them or none
        for index in map(clean_index, definitions):
            special = index.keys() - {"key", "name", "unique", "sparse"} or not is_plain(index)
            if special or index["name"] in ("", "*") or index["key"].keys() == {"_id"}:
                raise Refused(f"creating the index {index}")
            for path in index["key"]:
                split(path)
            others = ID_INDEX, *table.indexes.values()
            rivals = [o for o in others if o["name"] == index["name"] or o["key"] == index["key"]]
            if not rivals:
                table.add_index(index)
            elif rivals != [index] or [*rivals[0]["key"]] != [*index["key"]]:
                raise Refused(f"the index {index['name']}, whose name or key another index has")
        self._writable(name)
        self._tables[name] = table


def _take(command: Document, **defaults: Any) -> list[Any]:
    """The values of these fields, which must be all that matter in `command`."""
    if others := command.keys() - defaults.keys() - _HARMLESS:
        raise Refused(f"the option {min(others)}")
    return [command.get(field, default) for field, default in defaults.items()]


def _cursor(docs: Iterable[Document]) -> Document:
    return {"cursor": {"id": 0, "ns": f"{DATABASE}.$cmd", "firstBatch": list(docs)}}
