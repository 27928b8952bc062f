"""The embedded Mongo's collections, and the reads and writes on them."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from sandbox.worlds._mongo.ledger import Contents, Ledger
from sandbox.worlds._mongo.query import Refused, Rejected, filters, stages
from sandbox.worlds._mongo.query.updates import Update
from sandbox.worlds._mongo.query.values import MISSING, Document, rank, reach, sorter, split
from sandbox.worlds._mongo.table import (
    DATABASE,
    ID_INDEX,
    Row,
    Table,
    clean_index,
    describe,
    is_plain,
)

_NARROWING = {"$project", "$group", "$sortByCount", "$replaceRoot", "$replaceWith"}
_VALIDATION = {"validator", "validationLevel", "validationAction"}


class Store:
    """The backend of a world that has no `uri`. A table is the seed's until it is written."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.lock = threading.RLock()
        self.reset()

    def reset(self) -> None:
        self.tables = dict(self.ledger.seed.tables)

    def close(self) -> None:
        self.ledger.closed = True
        self.reset()

    @contextmanager
    def looking(self) -> Iterator[Callable[[str], Contents | None]]:
        yield lambda name: (t.description(), t.raws()) if (t := self.tables.get(name)) else None

    def readable(self, name: str) -> Table:
        table = self.tables.get(name) or Table(name)
        if special := table.options.keys() - _VALIDATION:
            raise Refused(f"the collection {name!r}, which has the option {min(special)}")
        return table

    def writable(self, name: str) -> Table:
        table = self.readable(name)
        if table.options:
            raise Refused(f"writing to {name!r}, which has a validator")
        if name.startswith("system.") or len(name.encode()) > 200:
            raise Refused(f"writing to {name!r}, a name that is reserved or very long")
        for index in table.indexes.values():
            if index.get("unique") and "collation" in index:
                raise Refused(f"writing to {name!r}, whose unique index has a collation")
        self.ledger.stale.add(name)
        self.tables[name] = table.copy() if table is self.ledger.seed.tables.get(name) else table
        return self.tables[name]

    def drop(self, name: str) -> Document:
        self.ledger.stale.add(name)
        table = self.tables.pop(name, None)
        return {"nIndexesWas": len(table.indexes) + 1, "ns": f"{DATABASE}.{name}"} if table else {}

    def select(
        self, name: str, query: Document, sort: Document | None = None
    ) -> Iterable[Document]:
        """The documents that match, in the order that MongoDB would be likeliest to give."""
        table, matches = self.readable(name), filters.matcher(query)
        fixed = dict(filters.equalities(query))
        if "_id" in fixed:
            rows = [row] if (row := table.rows.get(rank(fixed["_id"]))) else []
        else:
            rows = list(table.rows.values())
        found = filter(matches, (row.doc for row in rows))
        if sort:
            return sorter(sort)(found)
        return in_index_order(table, query, found)

    def aggregate(self, name: str, pipeline: list[Any]) -> list[Document]:
        match pipeline:
            case [{"$match": dict(query), **extra}, *rest] if not extra:
                pass
            case _:
                query, rest = {}, pipeline
        run = stages.pipeline(rest, stages.Context(lambda other: list(self.select(other, {}))))
        found = list(self.select(name, query))
        if any(stage.keys() & _NARROWING for stage in rest):
            refuse_if_covered(self.readable(name), found, [query, rest[0].get("$sort")], rest)
        return run(found)

    def insert(self, name: str, doc: Document) -> Document:
        row = Row.of(doc)
        self.writable(name).put(row)
        return row.doc

    def update(
        self, name: str, query: Document, spec: Any, targets: list[Document], *, upsert: bool
    ) -> tuple[int, Document | None]:
        """Update `targets`. Return how many that changed, and the last document."""
        if upsert and filters.has_expr(query):
            raise Refused("$expr in the filter of an upsert")
        if upsert and not targets:
            return 0, self._upsert(name, query, spec)
        update, modified, row = Update(query, spec), 0, None
        try:
            for old in targets:
                row = Row.of(update.apply(old))
                if update.pushes or row.raw != self.tables[name].rows[rank(old["_id"])].raw:
                    self.writable(name).put(row, replacing=True)
                    modified += 1
        except Rejected as error:
            # Which documents were written first would depend on the plan that MongoDB chose.
            if len(targets) > 1 and may_use_index(self.tables[name], query):
                raise Refused(f"an update by an index that fails part way ({error})") from None
            raise
        return modified, row.doc if row else None

    def _upsert(self, name: str, query: Document, spec: Any) -> Document:
        try:
            return self.insert(name, Update(query, spec).upsert())
        except Rejected as error:
            if name in self.tables:
                raise
            raise Refused(f"a failed upsert that may create its collection ({error})") from None

    def delete(self, name: str, targets: list[Document]) -> int:
        for doc in targets:
            self.writable(name).remove(doc)
        return len(targets)

    def targets(
        self, name: str, query: Document, sort: Document | None, *, many: bool
    ) -> list[Document]:
        return list(islice(self.select(name, query, sort), None if many else 1))

    def create_indexes(self, name: str, definitions: list[Document]) -> None:
        table = self.readable(name).copy()  # so that it is all of them or none
        for index in map(clean_index, definitions):
            special = index.keys() - {"key", "name", "unique", "sparse"} or not is_plain(index)
            if special or index["name"] in ("", "*") or index["key"].keys() == {"_id"}:
                raise Refused(f"creating the index {index}")
            for path in index["key"]:
                split(path)
            rivals = [
                other
                for other in (ID_INDEX, *table.indexes.values())
                if other["name"] == index["name"] or other["key"] == index["key"]
            ]
            if not rivals:
                table.add_index(index)
            elif describe(rivals, {}) != describe([index], {}):
                raise Refused(f"the index {index['name']}, whose name or key another index has")
        self.writable(name)
        self.tables[name] = table

    def list_indexes(self, name: str) -> list[Document]:
        indexes = [ID_INDEX, *self.readable(name).indexes.values()] if name in self.tables else []
        if not all(map(is_plain, indexes)):
            raise Refused("listing a text, geospatial or wildcard index")
        return [{"v": 2, "key": None} | index for index in indexes]


def in_index_order(table: Table, query: Document, found: Iterable[Document]) -> Iterable[Document]:
    """MongoDB promises no order without a sort, but one that uses an index follows it."""
    bounded = {
        path
        for path, condition in filters.conjuncts(query)
        if not filters.is_operators(condition) or condition.keys() != {"$size"}
    }
    for index in (ID_INDEX, *table.indexes.values()):
        if is_plain(index) and next(iter(index["key"])) in bounded:
            return sorter(index["key"])(found)
    return found


def may_use_index(table: Table, query: Document) -> bool:
    first_keys = [next(iter(index["key"])) for index in (ID_INDEX, *table.indexes.values())]
    named = set(_fields(query))
    return any(key.partition(".")[0] in named for key in first_keys)


def refuse_if_covered(table: Table, found: list[Document], choice: Any, output: Any) -> None:
    """MongoDB may answer from an index alone, in which a missing field has become null.

    `choice` is the filter and the sort that led to `found`, and `output` says what is kept of it.
    """
    chosen, kept = set(_fields(choice)), set(_fields(output))
    for index in filter(is_plain, table.indexes.values()):
        paths = [split(path) for path in index["key"]]
        outside = (chosen | kept) - {"_id", *(parts[0] for parts in paths)}
        if (
            paths[0][0] in chosen
            and not (index.get("sparse") and len(paths) == 1)
            and all(outside.isdisjoint(doc) for doc in found)
            and any(_lacks(doc, parts) for parts in paths if parts[0] in kept for doc in found)
        ):
            raise Refused(f"a query covered by the index {index['name']}, over a missing field")


def _lacks(doc: Document, parts: list[str]) -> bool:
    return any(value is MISSING or value == [] for value in reach(doc, parts, gaps=True))


def _fields(spec: Any) -> Iterator[str]:
    """The top-level fields that `spec` may name."""
    if isinstance(spec, dict):
        yield from (key.partition(".")[0] for key in spec)
        yield from _fields(list(spec.values()))
    elif isinstance(spec, list):
        for item in spec:
            yield from _fields(item)
    elif isinstance(spec, str) and spec.startswith("$"):
        yield spec[1:].partition(".")[0]
