"""Cursors over the embedded Mongo's answers."""

from collections import deque
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, ClassVar, Self

import pymongo.command_cursor
import pymongo.cursor
from pymongo import IndexModel
from pymongo.common import validate_is_mapping
from pymongo.errors import InvalidOperation

from sandbox.worlds._mongo.corrections.projections import find_projector
from sandbox.worlds._mongo.corrections.values import Document
from sandbox.worlds._mongo.embedded.handle import Handle
from sandbox.worlds._mongo.embedded.indexes import refuse_if_covered

_HARMLESS = ("batch_size", "max_time_ms", "no_cursor_timeout", "allow_disk_use")


class CommandCursor(Handle):
    """An answer, read once."""

    _stands_for: ClassVar[type] = pymongo.command_cursor.CommandCursor

    def __init__(self, owner: Handle, docs: Iterable[Document] | None) -> None:
        super().__init__(owner._store, owner.codec_options)
        self._docs = None if docs is None else deque(docs)

    @property
    def alive(self) -> bool:
        return self._docs is None or bool(self._docs)

    def next(self) -> Any:
        if self._docs is None:
            self._docs = deque(self._run())
        if not self._docs:
            raise StopIteration
        return self._receive(self._docs.popleft())

    __next__ = next

    def __iter__(self) -> Self:
        return self

    def to_list(self, length: int | None = None) -> list[Any]:
        if length is not None and length < 1:
            raise ValueError("to_list() length must be greater than 0")
        return list(islice(self, length))

    def batch_size(self, batch_size: int) -> Self:
        if batch_size < 0:
            raise ValueError("batch_size must be >= 0")
        return self

    def close(self) -> None:
        self._docs = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _run(self) -> list[Document]:
        return []


class Cursor(CommandCursor):
    """A find, which runs when it is first read."""

    _stands_for = pymongo.cursor.Cursor

    def __init__(
        self,
        collection: Any,
        filter: Any = None,
        projection: Any = None,
        skip: int = 0,
        limit: int = 0,
        *,
        sort: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(collection, None)
        self.collection = collection
        self._filter = {} if filter is None else filter
        validate_is_mapping("filter", self._filter)
        self._projection = projection_of(projection)
        self._sort = sort_of(sort) if sort else None
        self._options = options
        self.skip(skip).limit(limit)

    def sort(self, key_or_list: Any, direction: Any = None) -> Self:
        self._check_unread()
        if direction is not None or isinstance(key_or_list, str):
            key_or_list = [(key_or_list, 1 if direction is None else direction)]
        self._sort = sort_of(key_or_list)
        return self

    def skip(self, skip: int) -> Self:
        self._check_unread()
        if not isinstance(skip, int):
            raise TypeError(f"skip must be an integer, not {type(skip)}")
        if skip < 0:
            raise ValueError("skip must be >= 0")
        self._skip = skip
        return self

    def limit(self, limit: int) -> Self:
        self._check_unread()
        if not isinstance(limit, int):
            raise TypeError(f"limit must be an integer, not {type(limit)}")
        self._limit = abs(limit)
        return self

    def max_time_ms(self, max_time_ms: int | None) -> Self:
        if not isinstance(max_time_ms, int | None):
            raise TypeError(f"max_time_ms must be an integer or None, not {type(max_time_ms)}")
        return self

    def __getitem__(self, index: Any) -> Any:
        raise self._store.refuse("indexing a cursor (use skip and limit)")

    def _check_unread(self) -> None:
        if self._docs is not None:
            raise InvalidOperation("cannot set options after executing query")

    def _run(self) -> list[Document]:
        query, projection, sort = self._send([self._filter, self._projection, self._sort])
        with self._store.serving(self._options, *_HARMLESS):
            project = find_projector(projection)
            found = self._store.select(self.collection.name, query, sort)
            stop = self._skip + self._limit if self._limit else None
            found = list(islice(found, self._skip, stop))
            if not projection.get("_id", True) and any(projection.values()):
                table = self._store.readable(self.collection.name)
                refuse_if_covered(table, found, [query, sort], projection)
            return list(map(project, found))


def projection_of(projection: Any) -> Any:
    """A projection as a document. pymongo also takes a list of names."""
    if projection is None or isinstance(projection, Mapping):
        return projection or {}
    if not all(isinstance(name, str) for name in projection):
        raise TypeError("projection must be a list of key names, each an instance of str")
    return dict.fromkeys(projection, 1)


def sort_of(keys: Any) -> Document:
    """A sort as a document. pymongo takes an index's spellings for it, but for a bare name."""
    if isinstance(keys, str):
        raise TypeError(f"must use a dictionary or a list of (key, direction) pairs, not: {keys!r}")
    return dict(IndexModel(keys).document["key"])
