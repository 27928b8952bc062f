"""One collection held in memory: a seed's, or the embedded Mongo's."""

import copy
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import bson
from bson import CodecOptions, ObjectId, Regex, Timestamp, UuidRepresentation, json_util

from sandbox.worlds._mongo.query import Document, Refused, Rejected, filters, values
from sandbox.worlds._mongo.query.values import MISSING, Rank, or_null, rank, reach, split

DATABASE = "sandbox"
# Standard UUIDs, so that what `world.uuid()` returns can be stored.
CODEC: CodecOptions[Document] = CodecOptions(uuid_representation=UuidRepresentation.STANDARD)
ID_INDEX: Document = {"key": {"_id": 1}, "name": "_id_"}
TTL = "expireAfterSeconds"
_MAX_BYTES, _MAX_DEPTH = 16 * 2**20, 100


class Row(NamedTuple):
    """A document as MongoDB would store it. It is shared, so nothing may change it."""

    doc: Document
    raw: bytes

    @classmethod
    def of(cls, doc: Mapping[str, Any]) -> "Row":
        raw = bson.encode(doc, codec_options=CODEC)  # which puts _id first
        stored = bson.decode(raw, CODEC)
        if len(raw) > _MAX_BYTES or _is_deeper(stored, _MAX_DEPTH):
            raise Refused(f"a document over 16 MB or {_MAX_DEPTH} levels")
        if isinstance(stored["_id"], list | Regex) or _has_dollar_field(stored["_id"]):
            raise Refused(f"the _id {stored['_id']!r}, which MongoDB forbids")
        if any(type(v) is Timestamp and not (v.time or v.inc) for v in stored.values()):
            raise Refused("an empty Timestamp, which MongoDB fills in from its own clock")
        return cls(stored, raw)


class Table:
    """Documents in natural order, with the indexes and options of their collection."""

    def __init__(self, name: str, options: Document | None = None, packed: bool = False) -> None:
        self.name = name
        self.options = options or {}
        self.packed = packed  # the rows are the buckets in which a server keeps a time series
        self.rows: dict[Rank, Row] = {}
        self.indexes: dict[str, Document] = {}
        self._owners: dict[tuple[str, Rank], Rank] = {}  # the `_id`, by unique index and key

    def copy(self) -> "Table":
        twin = copy.copy(self)
        twin.rows, twin.indexes, twin._owners = {**self.rows}, {**self.indexes}, {**self._owners}
        return twin

    def description(self) -> str:
        return describe(self.indexes.values(), self.options)

    def raws(self) -> list[bytes]:
        return [row.raw for row in self.rows.values()]

    def put(self, row: Row, *, replacing: bool = False) -> None:
        """Store `row`, unless an index forbids it."""
        if (key := rank(row.doc["_id"])) in self.rows and not replacing:
            raise self._duplicate(ID_INDEX, row.doc)
        claims = self._claims(row.doc, self.indexes.values())
        if replacing:
            self._release(self.rows[key].doc)
        self.rows[key] = row
        self._owners |= claims

    def remove(self, doc: Document) -> None:
        self._release(self.rows.pop(rank(doc["_id"])).doc)

    def add_index(self, index: Document) -> None:
        for row in self.rows.values():
            self._owners |= self._claims(row.doc, [index])
        self.indexes[index["name"]] = index

    def _claims(self, doc: Document, indexes: Iterable[Document]) -> dict[tuple[str, Rank], Rank]:
        claims, own = {}, rank(doc["_id"])
        for index in indexes:
            for key in _unique_keys(index, doc):
                if self._owners.get((index["name"], key), own) != own:
                    raise self._duplicate(index, doc)
                claims[index["name"], key] = own
        return claims

    def _release(self, doc: Document) -> None:
        for claim in self._claims(doc, self.indexes.values()):
            del self._owners[claim]

    def _duplicate(self, index: Document, doc: Document) -> Rejected:
        found = {path: or_null(next(reach(doc, split(path), gaps=True))) for path in index["key"]}
        shown = ", ".join(f"{path}: {_show(value)}" for path, value in found.items())
        where = f"collection: {DATABASE}.{self.name} index: {index['name']}"
        message = f"E11000 duplicate key error {where} dup key: {{ {shown} }}"
        return Rejected(11000, message, keyPattern=index["key"], keyValue=found)


def is_plain(index: Document) -> bool:
    """Whether an index orders whole fields, unlike a text, geospatial or wildcard one."""
    return all(way in (1, -1) and "$" not in path for path, way in index["key"].items())


def clean_index(index: Mapping[str, Any]) -> Document:
    """An index's definition, without what differs by server or by spelling."""
    cleaned = {key: value for key, value in index.items() if key not in ("v", "ns", "background")}
    cleaned["key"] = {
        path: way if isinstance(way, str) else int(way) for path, way in index["key"].items()
    }
    for flag in ("unique", "sparse"):
        if cleaned.pop(flag, False):
            cleaned[flag] = True
    return cleaned


def describe(indexes: Iterable[Document], options: Document) -> str:
    """All about a collection but its documents, as text to digest."""
    by_name = {i["name"]: {**i, "key": list(i["key"].items())} for i in indexes}
    by_name.pop("_id_", None)
    return json_util.dumps([by_name, options], sort_keys=True)


def digest(description: str, raws: Iterable[bytes]) -> str:
    """Digest a collection, from its documents' BSON in natural order."""
    return hashlib.sha256(b"".join([description.encode(), *raws])).hexdigest()


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a document, with `change` made to each value that holds no others."""
    if isinstance(value, Mapping):
        return {key: mapped(item, change) for key, item in value.items()}
    return [mapped(v, change) for v in value] if type(value) in (list, tuple) else change(value)


def _unique_keys(index: Document, doc: Document) -> set[Rank]:
    """A compound index that is not unique has none, but still can't take two arrays."""
    if not is_plain(index) or not (index.get("unique") or len(index["key"]) > 1):
        return set()
    paths = [split(path) for path in index["key"]]
    present = [parts for parts in paths if any(v is not MISSING for v in reach(doc, parts))]
    arrays = {parts[0] for parts in paths if values.meets_array(doc, parts)}
    if (
        (index.get("sparse") and not present)
        or not filters.matcher(index.get("partialFilterExpression", {}))(doc)
        or (len(arrays) < 2 and not index.get("unique"))
    ):
        return set()
    sparse = present[0] if index.get("sparse") and len(present) == 1 else None
    return set(itertools.product(*values.index_keys(doc, paths, sparse)))


def _is_deeper(value: Any, limit: int) -> bool:
    items = value.values() if isinstance(value, dict) else value
    return limit == 0 or any(_is_deeper(v, limit - 1) for v in items if type(v) in (dict, list))


def _has_dollar_field(value: Any) -> bool:
    if isinstance(value, dict):
        return any(key.startswith("$") or _has_dollar_field(v) for key, v in value.items())
    return isinstance(value, list) and any(map(_has_dollar_field, value))


def _show(value: Any) -> str:
    is_id = isinstance(value, ObjectId)
    return repr(value) if is_id else json.dumps(value, ensure_ascii=False, default=str)
