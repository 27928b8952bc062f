"""Inserts, updates and deletes, alone or in bulk."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from pymongo import common
from pymongo.errors import BulkWriteError, InvalidOperation, WriteError
from pymongo.write_concern import validate_boolean

from sandbox.worlds._mongo.corrections.values import Document
from sandbox.worlds._mongo.embedded.store import Store

# Unless a batch is ordered, pymongo sends its writes by kind, in this order.
_COUNTERS = ("nInserted", "nMatched", "nRemoved")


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
