"""Updates.

mongomock loses its way on paths and checks no types, so it gets one value at a time: the one
that a path leads to, once that is known to suit the operator.
"""

import copy
import operator
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any

import mongomock
from bson import Regex

from sandbox.worlds._mongo.corrections import filters, stages
from sandbox.worlds._mongo.corrections.projections import Reshape, with_field
from sandbox.worlds._mongo.corrections.values import (
    MISSING,
    NUMBER,
    Document,
    arithmetic,
    rank,
    sorter,
    split,
    unique,
    whole,
)
from sandbox.worlds._mongo.errors import Refused, Rejected

Change = Callable[[Any], Any]  # from a field's value to its next; either may be MISSING

_SCRATCH: Any = mongomock.MongoClient().scratch.scratch  # lends its methods, and stores nothing
_PIPELINE_STAGES = {"$addFields", "$set", "$project", "$unset", "$replaceRoot", "$replaceWith"}
_ON_ARRAYS = {"$push", "$addToSet", "$pop", "$pull", "$pullAll"}
_CREATE_NOTHING = {"$unset", "$pop", "$pull", "$pullAll"}


class Update:
    """A checked update: operators, a pipeline or a replacement."""

    def __init__(self, query: Document, spec: Any, array_filters: list[Document]) -> None:
        self._query = query
        self._rewrite: Reshape | None = None
        self._changes: list[tuple[list[str], str, Change]] = []
        self._replaces = not (isinstance(spec, list) or filters.is_operators(spec))
        if isinstance(spec, list):
            if not all(stage.keys() <= _PIPELINE_STAGES for stage in spec):
                raise Refused("an update pipeline with a stage that does not reshape a document")
            run = stages.pipeline(spec, stages.Context(lambda _: []))
            self._rewrite = lambda doc: run([doc])[0]
        elif self._replaces:
            self._rewrite = lambda _: spec
        else:
            self._changes = [change for name in spec for change in _changes(name, spec[name])]
        _check_conflicts([parts for parts, _, _ in self._changes])
        self._item_filters = _item_filters(array_filters, [p for p, _, _ in self._changes])

    def apply(self, old: Document, *, inserting: bool = False) -> Document:
        """The document that `old` becomes."""
        new = self._rewrite(old) if self._rewrite else self._apply_operators(old, inserting)
        if self._rewrite and "_id" in old:
            new = {"_id": old["_id"]} | new
        if "_id" in old and rank(new.get("_id", MISSING)) != rank(old["_id"]):
            raise Rejected(66, "Performing an update would modify the immutable field '_id'")
        if "_id" in old and type(new["_id"]) is not type(old["_id"]):
            raise Refused("an update that changes the numeric type of _id")
        return new

    def upsert(self) -> Document:
        """The document to insert when nothing matches."""
        fixed = list(filters.equalities(self._query))
        if self._replaces:
            fixed = [(path, value) for path, value in fixed if split(path)[0] == "_id"]
        try:
            _check_conflicts([split(path) for path, _ in fixed])
        except Rejected:
            raise Refused("an upsert whose filter fixes one field twice") from None
        start = Update({}, {"$set": dict(fixed)}, []).apply({})
        return self.apply(start, inserting=True)

    def _apply_operators(self, old: Document, inserting: bool) -> Document:
        steps = [
            (path, name, change)
            for parts, name, change in self._changes
            if inserting or name != "$setOnInsert"
            for path in self._resolve(old, parts, [])
        ]
        _check_conflicts([path for path, _, _ in steps])
        new = copy.deepcopy(old)
        # MongoDB adds new fields in the order of their names.
        for path, name, change in sorted(steps, key=lambda step: step[0]):
            if name == "$rename" and (source := change(old)) is not MISSING:
                new[path[0]] = source
            elif name != "$rename":
                _change_at(new, path, change, creates=name not in _CREATE_NOTHING)
        return new

    def _resolve(self, doc: Document, parts: list[str], done: list[str]) -> Iterator[list[str]]:
        """The plain paths that one with `$`, `$[]` or `$[name]` stands for."""
        at = next((at for at, part in enumerate(parts) if part.startswith("$")), None)
        if at is None:
            yield done + parts
            return
        path, array = done + parts[:at], doc
        for part in path:
            array = _child(array, part)
        if parts[at] == "$":
            positions = [self._matched_position(doc, path, array)]
        elif isinstance(array, list):
            test = self._item_filters[parts[at]]
            positions = [position for position, item in enumerate(array) if test(item)]
        else:
            raise Rejected(2, f"Cannot apply array updates to the non-array {'.'.join(path)}")
        for position in positions:
            yield from self._resolve(doc, parts[at + 1 :], [*path, str(position)])

    def _matched_position(self, doc: Document, path: list[str], array: Any) -> int:
        clauses = list(filters.conjuncts(self._query))
        own = [(key, test) for key, test in clauses if key.split(".")[: len(path)] == path]
        others = [key for key, test in clauses if (key, test) not in own]
        if (
            len(own) == 1
            and isinstance(array, list)
            and not any(part.isdecimal() for part in own[0][0].split("."))
            and not any(
                key[0] == "$" or isinstance(doc.get(key.split(".")[0]), list) for key in others
            )
            and (not filters.is_operators(test := own[0][1]) or _is_one_positive_test(test))
        ):
            matches = filters.matcher(dict(own))
            for position, item in enumerate(array):
                if matches(with_field(doc, path, [item])) and not isinstance(test, list):
                    return position
        raise Refused("the positional $, unless the filter has one plain condition on one array")


def _is_one_positive_test(condition: Document) -> bool:
    positive = {"$elemMatch", "$eq", "$in", "$gt", "$gte", "$lt", "$lte", "$regex"}
    return len(condition) == 1 and condition.keys() <= positive


def _check_conflicts(paths: list[list[str]]) -> None:
    for first, second in pairwise(sorted(paths)):
        if second[: len(first)] == first:
            path, at = ".".join(second), ".".join(first)
            raise Rejected(40, f"Updating the path '{path}' would create a conflict at '{at}'")


def _item_filters(array_filters: list[Document], paths: list[list[str]]) -> dict[str, filters.Test]:
    def test(query: Document) -> tuple[str, filters.Test]:
        names = {split(path)[0] for path in query}
        if len(names) != 1:
            raise Refused(f"the array filter {query!r}")
        name, matches = names.pop(), filters.matcher(query)
        return f"$[{name}]", lambda item: matches({name: item})

    tests = dict(map(test, array_filters))
    used = {part for parts in paths for part in parts if part.startswith("$")} - {"$", "$[]"}
    if used != tests.keys() or len(tests) != len(array_filters):
        raise Refused("array_filters that do not pair up with the update's $[names]")
    return tests | {"$[]": lambda _: True}


def _child(parent: Any, part: str) -> Any:
    if isinstance(parent, list) and part.isdecimal() and int(part) < len(parent):
        return parent[int(part)]
    return parent.get(part, MISSING) if isinstance(parent, dict) else MISSING


def _change_at(parent: Any, path: list[str], change: Change, *, creates: bool) -> None:
    part, old = path[0], _child(parent, path[0])
    if not (isinstance(parent, dict) or (isinstance(parent, list) and part.isdecimal())):
        if creates or change is not _unset:
            raise Rejected(28, f"Cannot create field '{part}' in element {parent!r}")
        return
    if old is MISSING and not creates:
        return
    if path[1:]:
        new = {} if old is MISSING else old
        _change_at(new, path[1:], change, creates=creates)
    else:
        new = change(old)
    if isinstance(parent, list):
        if int(part) > len(parent) + 10_000:
            raise Refused(f"padding an array up to position {part}")
        parent.extend([None] * (int(part) + 1 - len(parent)))
        parent[int(part)] = None if new is MISSING else new
    elif new is MISSING:
        del parent[part]
    else:
        parent[part] = new


def _unset(_: Any) -> Any:
    return MISSING


def _changes(name: str, fields: Any) -> Iterator[tuple[list[str], str, Change]]:
    if not isinstance(fields, dict):
        raise Rejected(9, f"Modifiers operate on fields, but {name} was given {fields!r}")
    for path, argument in fields.items() or [(None, None)][: name not in _KNOWN]:
        if name == "$rename":
            if split(path) != [path] or split(argument) != [argument] or path == argument:
                raise Refused("$rename with a dotted path, or onto itself")
            yield [path], "$unset", _unset
            yield [argument], name, operator.methodcaller("get", path, MISSING)
            continue
        change = _array_change(name, argument) if name in _ON_ARRAYS else _change(name, argument)
        parts = path.split(".")
        if not all(parts) or path[0] == "$" or parts.count("$") > 1:
            raise Refused(f"updating the path {path!r}")
        yield parts, name, change


_KNOWN = {*_ON_ARRAYS, "$set", "$setOnInsert", "$unset", "$inc", "$mul", "$min", "$max"}


def _mongomock(name: str, argument: Any, old: Any) -> Any:
    holder = {"value": old}
    _SCRATCH._apply_update_document(holder, {}, {name: {"value": argument}}, False)
    return holder["value"]


def _change(name: str, argument: Any) -> Change:
    def compute(old: Any) -> Any:
        if old is MISSING and name == "$inc":
            return argument
        if old is not MISSING and type(old) not in NUMBER:
            raise Rejected(14, f"Cannot apply {name} to a value of non-numeric type")
        step = operator.add if name == "$inc" else operator.mul
        return arithmetic(step, [0 if old is MISSING else old, argument])

    match name:
        case "$set" | "$setOnInsert":
            return lambda _: argument
        case "$unset":
            return _unset
        case "$inc" | "$mul":
            if type(argument) not in NUMBER:
                raise Rejected(14, f"Cannot apply {name} with a non-numeric argument")
            return compute
        case "$min" | "$max":
            pick = min if name == "$min" else max
            return lambda old: argument if old is MISSING else pick(old, argument, key=rank)
        case "$currentDate" if argument is True or argument == {"$type": "date"}:
            return lambda _: datetime.now(UTC)
    raise Refused(f"the update operator {name} (given {argument!r})")


def _array_change(name: str, argument: Any) -> Change:
    change = _on_array(name, argument)

    def checked(old: Any) -> Any:
        if old is not MISSING and not isinstance(old, list):
            raise Rejected(14 if name == "$pop" else 2, f"Cannot apply {name} to a non-array field")
        return change([] if old is MISSING else old)

    return checked


def _on_array(name: str, argument: Any) -> Change:
    each = argument if filters.is_operators(argument) else {"$each": [argument]}
    match name, each:
        case "$push", {"$each": list(), **modifiers}:
            return _push(each["$each"], modifiers)
        case "$addToSet", {"$each": list(items)} if len(each) == 1:
            return lambda old: old + unique(old + items)[len(unique(old)) :]
        case "$pop", _ if whole(argument, "the argument of $pop") in (1, -1):
            return lambda old: _mongomock(name, argument, old)
        case "$pull", _ if isinstance(argument, dict | Regex):
            test = filters.item_matcher(
                argument if isinstance(argument, dict) else {"$regex": argument}
            )
            return lambda old: [item for item in old if not test(item)]
        case "$pull" | "$pullAll", _ if name == "$pull" or isinstance(argument, list):
            unwanted = set(map(rank, [argument] if name == "$pull" else argument))
            return lambda old: [item for item in old if rank(item) not in unwanted]
    raise Refused(f"the update operator {name} (given {argument!r})")


def _push(items: list[Any], modifiers: Document) -> Change:
    order = modifiers.pop("$sort", MISSING)
    counts = {key: whole(count, key) for key, count in modifiers.items()}
    if counts.keys() - {"$slice", "$position"}:
        raise Refused(f"$push with {', '.join(counts)}")
    by_fields = sorter(order) if isinstance(order, dict) and order else None
    if not by_fields and order is not MISSING and whole(order, "$sort") not in (1, -1):
        raise Refused(f"$push with a $sort of {order!r}")
    cut = {"$slice": counts.pop("$slice")} if "$slice" in counts else {}

    def push(old: list[Any]) -> Any:
        new = _mongomock("$push", {"$each": items, **counts}, old)
        if by_fields:
            if not all(isinstance(v, dict) and list not in map(type, v.values()) for v in new):
                raise Refused("$push with a $sort by field, unless the items are flat documents")
            new = by_fields(new)
        elif order is not MISSING:
            new.sort(key=rank, reverse=order < 0)
        return _mongomock("$push", {"$each": [], **cut}, new)

    return push
