"""Creating, renaming and indexing the embedded Mongo's collections."""

from sandbox.worlds._mongo.corrections import filters
from sandbox.worlds._mongo.corrections.values import Document, split
from sandbox.worlds._mongo.embedded.store import Store
from sandbox.worlds._mongo.errors import Refused, Rejected
from sandbox.worlds._mongo.table import ID_INDEX, clean_index, describe, is_plain

_INDEX_OPTIONS = {"key", "name", "unique", "sparse", "partialFilterExpression"}
_PARTIAL_OPERATORS = {"$eq", "$gt", "$gte", "$lt", "$lte", "$type", "$exists"}


def rename(store: Store, name: str, target: str, *, overwrite: bool) -> None:
    if name not in store.tables:
        raise Rejected(26, f"Source collection {name} does not exist")
    if name == target:
        raise Refused("renaming a collection to its own name")
    if target in store.tables and not overwrite:
        raise Rejected(48, "target namespace exists")
    table = store.writable(name)
    store.drop(name)
    store.drop(target)
    table.name, store.tables[target] = target, table


def create_indexes(store: Store, name: str, definitions: list[Document]) -> None:
    table = store.readable(name).copy()  # so that it is all of them or none
    for index in map(clean_index, definitions):
        _check_index(index)
        rivals = [
            other
            for other in (ID_INDEX, *table.indexes.values())
            if other["name"] == index["name"]
            or list(other["key"].items()) == list(index["key"].items())
        ]
        if not rivals:
            table.add_index(index)
        elif describe(rivals, {}) != describe([index], {}) and index != ID_INDEX | {
            "name": "_id_1"
        }:
            raise Refused(f"the index {index['name']}, whose name or key another index has")
    store.writable(name)
    store.tables[name] = table


def drop_index(store: Store, name: str, index: str) -> None:
    indexes = store.readable(name).indexes
    if index == "_id_":
        raise Rejected(72, "cannot drop _id index")
    if index != "*" and index not in indexes and name in store.tables:
        # Newer servers let this pass, and older ones fail.
        raise Refused(f"dropping the index {index!r}, which does not exist")
    for each in [each for each in indexes if index in ("*", each)]:
        store.writable(name).drop_index(each)


def list_indexes(store: Store, name: str) -> list[Document]:
    indexes = list(store.readable(name).indexes.values())
    if not all(map(is_plain, indexes)):
        raise Refused("listing a text, geospatial or wildcard index")
    return [{"v": 2, "key": None} | index for index in (ID_INDEX, *indexes) if name in store.tables]


def _check_index(index: Document) -> None:
    if extra := index.keys() - _INDEX_OPTIONS:
        raise Refused(f"the index option {min(extra)}")
    if not is_plain(index):
        raise Refused(f"a text, geospatial, hashed or wildcard index ({index['key']})")
    for path in index["key"]:
        split(path)
    for path, condition in index.get("partialFilterExpression", {}).items():
        operators = condition if filters.is_operators(condition) else {}
        plain = operators.keys() <= _PARTIAL_OPERATORS and operators.get("$exists", True)
        if path.startswith("$") or not plain or "sparse" in index:
            raise Refused(f"the partial index {index['name']}")
