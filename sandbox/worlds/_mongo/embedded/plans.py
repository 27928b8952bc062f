"""Where the indexes that MongoDB would use show in its answer."""

from collections.abc import Iterable, Iterator
from typing import Any

from sandbox.worlds._mongo.query import Document, Refused, filters
from sandbox.worlds._mongo.query.values import MISSING, reach, sorter, split
from sandbox.worlds._mongo.table import ID_INDEX, Table, is_plain


def in_index_order(table: Table, query: Document, found: Iterable[Document]) -> Iterable[Document]:
    """MongoDB promises no order without a sort, but one that uses an index follows it."""
    bounded = {
        p for p, test in filters.conjuncts(query) if [*filters.as_operators(test)] != ["$size"]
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
    if isinstance(spec, dict | list):
        for item in spec.values() if isinstance(spec, dict) else spec:
            yield from _fields(item)
    elif isinstance(spec, str) and spec.startswith("$"):
        yield spec[1:].partition(".")[0]
