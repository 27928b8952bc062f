"""Updates: by operators, by a pipeline or by a replacement."""

import copy
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial, reduce
from itertools import pairwise
from typing import Any

from sandbox.worlds._mongo.query import Refused, Rejected, filters, stages
from sandbox.worlds._mongo.query.expressions import slice_of
from sandbox.worlds._mongo.query.stages import Reshape, with_field
from sandbox.worlds._mongo.query.values import (
    MISSING,
    NUMBER,
    Document,
    Rank,
    arithmetic,
    kind,
    position,
    rank,
    split,
    unique,
    whole,
)

Edit = Callable[[Any], Any]  # from a field's value to its next; either may be MISSING

_PIPELINE_STAGES = {"$addFields", "$set", "$project", "$unset", "$replaceRoot", "$replaceWith"}
_ON_ARRAYS = {"$push", "$addToSet", "$pop", "$pull", "$pullAll"}
_CREATE_NOTHING = {"$unset", "$pop", "$pull", "$pullAll"}


class Update:
    """A checked update: operators, a pipeline or a replacement."""

    def __init__(self, query: Document, spec: Any) -> None:
        self._query = query
        self._rewrite: Reshape | None = None
        self._changes: list[tuple[list[str], str, Edit]] = []
        self._replaces = not (isinstance(spec, list) or filters.is_operators(spec))
        if isinstance(spec, list):
            if not all(stage.keys() <= _PIPELINE_STAGES for stage in spec):
                raise Refused("an update pipeline with a stage that does not reshape a document")
            run = stages.pipeline(spec, stages.Context(lambda _: []))
            self._rewrite = lambda doc: run([doc])[0]
        elif self._replaces:
            if any(key.startswith("$") for key in spec):
                raise Refused("a replacement with a field whose name starts with $")
            self._rewrite = lambda _: spec
        else:
            self._changes = [change for name in spec for change in _changes(name, spec[name])]
        _check_conflicts([parts for parts, _, _ in self._changes])
        # A push counts as a modification, even if its $slice cuts the new items off again.
        pushed = spec.get("$push", {}).values() if self._changes else []
        self.pushes = any(isinstance(how, dict) and how.get("$each") for how in pushed)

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
        if _may_be_simplified(self._query):
            raise Refused("an upsert that inserts, with $or, $nor, $not or a test that can't hold")
        fixed = list(filters.equalities(self._query))
        if self._replaces:
            fixed = [(path, value) for path, value in fixed if split(path)[0] == "_id"]
        try:
            _check_conflicts([split(path) for path, _ in fixed])
        except Rejected:
            raise Refused("an upsert whose filter fixes one field twice") from None
        start = Update({}, {"$set": dict(fixed)}).apply({})
        if "_id" not in (new := self.apply(start, inserting=True)):
            raise Refused("an upsert whose pipeline drops _id")
        return new

    def _apply_operators(self, old: Document, inserting: bool) -> Document:
        steps = [
            (self._resolve(old, parts), name, change)
            for parts, name, change in self._changes
            if inserting or name != "$setOnInsert"
        ]
        _check_conflicts([path for path, _, _ in steps])
        new = copy.deepcopy(old)
        # MongoDB adds new fields in the order of their names, with 9 before 10.
        steps.sort(key=lambda step: [p.zfill(20) if p.isdecimal() else p for p in step[0]])
        for path, name, change in steps:
            _change_at(new, path, change, creates=name not in _CREATE_NOTHING)
        return new

    def _resolve(self, doc: Document, parts: list[str]) -> list[str]:
        """`parts`, with the position that the filter matched in place of a `$`."""
        if "$" not in parts:
            return parts
        at = parts.index("$")
        matched = self._matched_position(doc, parts[:at], reduce(_child, parts[:at], doc))
        return [*parts[:at], str(matched), *parts[at + 1 :]]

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
            for at, item in enumerate(array):
                if matches(with_field(doc, path, [item])) and not isinstance(test, list):
                    return at
        raise Refused("the positional $, unless the filter has one plain condition on one array")


def _may_be_simplified(query: Document) -> bool:
    """MongoDB takes an upsert's fields from the filter as its optimiser has rewritten it."""
    tests = [
        (path, name, argument)
        for path, test in filters.conjuncts(query)
        for name, argument in (test if filters.is_operators(test) else {"$eq": test}).items()
    ]
    per_path = Counter(path for path, _, _ in tests)
    return any(
        path.startswith("$")
        or name == "$not"
        or (name in ("$in", "$all") and not argument)
        or (name == "$in" and len(unique(argument)) < len(argument))
        or (name in ("$ne", "$nin", "$exists") and per_path[path] > 1)
        or (name == "$elemMatch" and _may_be_simplified(filters.on_item(argument)))
        for path, name, argument in tests
    )


def _is_one_positive_test(condition: Document) -> bool:
    positive = {"$elemMatch", "$eq", "$in", "$gt", "$gte", "$lt", "$lte", "$regex"}
    return len(condition) == 1 and condition.keys() <= positive


def _check_conflicts(paths: list[list[str]]) -> None:
    for first, second in pairwise(sorted(paths)):
        if second[: len(first)] == first:
            path, at = ".".join(second), ".".join(first)
            raise Rejected(40, f"Updating the path '{path}' would create a conflict at '{at}'")


def _child(parent: Any, part: str) -> Any:
    if isinstance(parent, list) and part.isdecimal() and position(part) < len(parent):
        return parent[int(part)]
    return parent.get(part, MISSING) if isinstance(parent, dict) else MISSING


def _change_at(parent: Any, path: list[str], change: Edit, *, creates: bool) -> None:
    part, old = path[0], _child(parent, path[0])
    if not (kind(parent) == "object" or (isinstance(parent, list) and part.isdecimal())):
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
        if old is None and new is MISSING:  # MongoDB counts it as a modification
            raise Refused("$unset on an array's item that is already null")
        parent.extend([None] * (int(part) + 1 - len(parent)))
        parent[int(part)] = None if new is MISSING else new
    elif new is MISSING:
        del parent[part]
    else:
        parent[part] = new


def _unset(_: Any) -> Any:
    return MISSING


def _changes(name: str, fields: Any) -> Iterator[tuple[list[str], str, Edit]]:
    if not isinstance(fields, dict):
        raise Rejected(9, f"Modifiers operate on fields, but {name} was given {fields!r}")
    if not fields and name not in ("$set", "$setOnInsert", "$unset", "$inc", *_ON_ARRAYS):
        raise Refused(f"the update operator {name} with no field")
    for path, argument in fields.items():
        change = _array_change(name, argument) if name in _ON_ARRAYS else _change(name, argument)
        split(path.replace(".$.", ".", 1) if ".$." in path else path.removesuffix(".$"))
        yield path.split("."), name, change


def _push(items: list[Any], counts: dict[Any, int], old: list[Any]) -> list[Any]:
    at = counts.get("$position", len(old))
    new = old[:at] + items + old[at:]
    return slice_of(new, counts["$slice"]) if "$slice" in counts else new


def _change(name: str, argument: Any) -> Edit:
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


def _array_change(name: str, argument: Any) -> Edit:
    change = _on_array(name, argument)

    def checked(old: Any) -> Any:
        if old is not MISSING and not isinstance(old, list):
            raise Rejected(14 if name == "$pop" else 2, f"Cannot apply {name} to a non-array field")
        return change([] if old is MISSING else old)

    return checked


def _item_sorter(order: Any) -> Edit:
    """The `$sort` of a `$push`. Unlike a query's, it takes an array as one value."""
    [(path, way), *more] = order.items() if isinstance(order, dict) and order else [(None, order)]
    if more or type(way) is not int or way not in (1, -1) or (path is not None and split(path)[1:]):
        raise Refused(f"$push with the $sort {order!r}")

    def key(item: Any) -> Rank:
        if path is not None:
            item = item.get(path) if kind(item) == "object" else None
        return rank(item)

    return lambda items: sorted(items, key=key, reverse=way < 0)


def _on_array(name: str, argument: Any) -> Edit:
    spelled_out = isinstance(argument, dict) and any(key.startswith("$") for key in argument)
    each = argument if spelled_out else {"$each": [argument]}
    match name, each:
        case "$push", {"$each": list(items), **rest} if rest.keys() <= {"$slice", "$position"}:
            counts = {key: whole(count, f"the {key} of a $push") for key, count in rest.items()}
            return partial(_push, items, counts)
        case "$push", {"$each": [_, *_] as items, "$sort": order, **rest} if (
            "$position" not in rest
        ):
            sort, cut = _item_sorter(order), _on_array(name, {"$each": [], **rest})
            return lambda old: cut(sort(old + items))
        case "$addToSet", {"$each": list(items)} if len(each) == 1:
            return lambda old: old + unique(old + items)[len(unique(old)) :]
        case "$pop", _ if whole(argument, "the argument of $pop") in (1, -1):
            return lambda old: old[:-1] if argument == 1 else old[1:]
        case "$pull", _ if isinstance(argument, dict):
            if "$not" in argument:
                raise Refused("$pull with $not")
            test = filters.item_matcher(argument)
            return lambda old: [item for item in old if not test(item)]
        case "$pull" | "$pullAll", _ if name == "$pull" or isinstance(argument, list):
            unwanted = set(map(rank, [argument] if name == "$pull" else argument))
            return lambda old: [item for item in old if rank(item) not in unwanted]
    raise Refused(f"the update operator {name} (given {argument!r})")
