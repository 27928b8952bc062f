"""Updates: by operators, by a pipeline or by a replacement."""

import copy
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial, reduce
from itertools import pairwise
from typing import Any

from sandbox.worlds._mongo.query import Document, Refused, Rejected, filters, stages, values
from sandbox.worlds._mongo.query.operators import slice_of
from sandbox.worlds._mongo.query.values import MISSING, NUMBER, child, kind, rank, split, unique

Edit = Callable[[Any], Any]  # from a field's value to its next; either may be MISSING

_PIPELINE_STAGES = {"$addFields", "$set", "$project", "$unset", "$replaceRoot", "$replaceWith"}
_POSITIVE = {"$elemMatch", "$eq", "$in", "$gt", "$gte", "$lt", "$lte", "$regex"}
_CREATE_NOTHING = {"$unset", "$pop", "$pull", "$pullAll"}
_ON_ARRAYS = {"$push", "$addToSet", "$pop", "$pull", "$pullAll"}


def updater(query: Document, spec: Any, *, inserting: bool = False) -> Edit:
    """Check an update, and return the function from a document to what it becomes."""
    if isinstance(spec, list):
        if not all(stage.keys() <= _PIPELINE_STAGES for stage in spec):
            raise Refused("an update pipeline with a stage that does not reshape a document")
        run = stages.pipeline(spec, lambda _: [], {})
        return partial(_checked, lambda doc: _id_of(doc) | run([doc])[0])
    if not filters.is_operators(spec):
        if any(key.startswith("$") for key in spec):
            raise Refused("a replacement with a field whose name starts with $")
        return partial(_checked, lambda doc: _id_of(doc) | spec)
    changes = [change for name in spec for change in _changes(name, spec[name])]
    _check_conflicts([parts for parts, _, _ in changes])

    def apply(old: Document) -> Document:
        made = [change for change in changes if inserting or change[1] != "$setOnInsert"]
        steps = [(_resolved(query, old, parts), name, edit) for parts, name, edit in made]
        _check_conflicts([path for path, _, _ in steps])
        # MongoDB adds new fields in the order of their names, with 9 before 10.
        steps.sort(key=lambda step: [p.zfill(20) if p.isdecimal() else p for p in step[0]])
        new = copy.deepcopy(old)
        for step in steps:
            _change_at(new, *step)
        return new

    return partial(_checked, apply)


def pushes(spec: Any) -> bool:
    """A push counts as a modification, even if its $slice cuts the new items off again."""
    pushed = spec.get("$push", {}).values() if isinstance(spec, dict) else []
    return any(isinstance(how, dict) and how.get("$each") for how in pushed)


def upserted(query: Document, spec: Any) -> Any:
    """The document to insert when nothing matches."""
    update, fixed = updater(query, spec, inserting=True), list(filters.equalities(query))
    if isinstance(spec, dict) and not filters.is_operators(spec):
        fixed = [(path, value) for path, value in fixed if split(path)[0] == "_id"]
    if _may_be_simplified(query) or _conflict([split(path) for path, _ in fixed]):
        raise Refused("an upsert that inserts, with a filter that MongoDB might simplify")
    if "_id" not in (new := update(updater({}, {"$set": dict(fixed)})({}))):
        raise Refused("an upsert whose pipeline drops _id")
    return new


def _id_of(doc: Document) -> Document:
    return {"_id": doc["_id"]} if "_id" in doc else {}


def _checked(edit: Edit, old: Document) -> Any:
    new = edit(old)
    if "_id" in old and rank(new.get("_id", MISSING)) != rank(old["_id"]):
        raise Rejected(66, "Performing an update would modify the immutable field '_id'")
    if "_id" in old and type(new["_id"]) is not type(old["_id"]):
        raise Refused("an update that changes the numeric type of _id")
    return new


def _resolved(query: Document, doc: Document, parts: list[str]) -> list[str]:
    """`parts`, with the position that the filter matched in place of a `$`."""
    if "$" not in parts:
        return parts
    path, clauses = parts[: parts.index("$")], list(filters.conjuncts(query))
    own = [(key, test) for key, test in clauses if key.split(".")[: len(path)] == path]
    others = [key.split(".")[0] for key, test in clauses if (key, test) not in own]
    if (
        len(own) == 1
        and isinstance(array := reduce(child, path, doc), list)
        and not any(part.isdecimal() for part in own[0][0].split("."))
        and not any(key[0] == "$" or isinstance(doc.get(key), list) for key in others)
        and not isinstance(own[0][1], list)
        and " ".join(filters.as_operators(own[0][1])) in _POSITIVE
    ):
        matches = filters.matcher(dict(own))
        for at, item in enumerate(array):
            if matches(stages.with_field(doc, path, [item])):
                return [*path, str(at), *parts[len(path) + 1 :]]
    raise Refused("the positional $, unless the filter has one plain condition on one array")


def _may_be_simplified(query: Document) -> bool:
    """MongoDB takes an upsert's fields from the filter as its optimiser has rewritten it."""
    tests = [
        (path, name, argument)
        for path, test in filters.conjuncts(query)
        for name, argument in filters.as_operators(test).items()
    ]
    per_path = Counter(path for path, _, _ in tests)
    return any(
        path.startswith("$")
        or name == "$not"
        or (name in ("$in", "$all") and not argument)
        or (name == "$in" and argument[1:] and len(unique(argument)) < len(argument))
        or (name in ("$ne", "$nin", "$exists") and per_path[path] > 1)
        or (name == "$elemMatch" and _may_be_simplified(filters.on_item(argument)))
        for path, name, argument in tests
    )


def _conflict(paths: list[list[str]]) -> list[str]:
    """The first path that lies inside another, and that other."""
    clashes = ((b, a) for a, b in pairwise(sorted(paths)) if b[: len(a)] == a)
    return list(map(".".join, next(clashes, ())))


def _check_conflicts(paths: list[list[str]]) -> None:
    if pair := _conflict(paths):
        raise Rejected(40, "Updating the path '{}' would create a conflict at '{}'".format(*pair))


def _change_at(parent: Any, path: list[str], name: str, edit: Edit) -> None:
    part, old = path[0], child(parent, path[0])
    is_holder = kind(parent) == "object" or (isinstance(parent, list) and part.isdecimal())
    if not is_holder and name != "$unset":
        raise Rejected(28, f"Cannot create field '{part}' in element {parent!r}")
    if old is MISSING and name in _CREATE_NOTHING:
        return
    if path[1:]:
        _change_at(new := {} if old is MISSING else old, path[1:], name, edit)
    else:
        new = edit(old)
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


def _changes(name: str, fields: Any) -> Iterator[tuple[list[str], str, Edit]]:
    if not isinstance(fields, dict):
        raise Rejected(9, f"Modifiers operate on fields, but {name} was given {fields!r}")
    if not fields and name not in ("$set", "$setOnInsert", "$unset", "$inc", *_ON_ARRAYS):
        raise Refused(f"the update operator {name} with no field")
    for path, argument in fields.items():
        edit = (_array_edit if name in _ON_ARRAYS else _edit)(name, argument)
        split(path.replace(".$.", ".", 1) if ".$." in path else path.removesuffix(".$"))
        yield path.split("."), name, partial(_on_array, name, edit) if name in _ON_ARRAYS else edit


def _edit(name: str, argument: Any) -> Edit:
    match name:
        case "$set" | "$setOnInsert" | "$unset":
            return lambda _: MISSING if name == "$unset" else argument
        case "$inc" | "$mul" if type(argument) not in NUMBER:
            raise Rejected(14, f"Cannot apply {name} with a non-numeric argument")
        case "$inc" | "$mul":
            return partial(_on_number, name, argument)
        case "$min" | "$max":
            pick = min if name == "$min" else max
            return lambda old: argument if old is MISSING else pick(old, argument, key=rank)
        case "$currentDate" if argument is True or argument == {"$type": "date"}:
            return lambda _: datetime.now(UTC)
    raise Refused(f"the update operator {name} (given {argument!r})")


def _on_number(name: str, argument: Any, old: Any) -> Any:
    if old is MISSING:
        return argument if name == "$inc" else values.arithmetic(operator.mul, 0, argument)
    if type(old) not in NUMBER:
        raise Rejected(14, f"Cannot apply {name} to a value of non-numeric type")
    return values.arithmetic(operator.add if name == "$inc" else operator.mul, old, argument)


def _on_array(name: str, edit: Edit, old: Any) -> Any:
    if old is not MISSING and not isinstance(old, list):
        raise Rejected(14 if name == "$pop" else 2, f"Cannot apply {name} to a non-array field")
    return edit([] if old is MISSING else old)


def _array_edit(name: str, argument: Any) -> Edit:
    spelled_out = isinstance(argument, dict) and any(key.startswith("$") for key in argument)
    each = argument if spelled_out else {"$each": [argument]}
    match name, each:
        case "$push", {"$each": list(items), **rest} if rest.keys() <= {"$slice", "$position"}:
            counts = {key: values.whole(n, f"the {key} of a $push") for key, n in rest.items()}
            return partial(_push, items, counts)
        case "$push", {"$each": [_, *_], "$sort": order, **rest} if "$position" not in rest:
            sort, cut = _item_sorter(order), _array_edit(name, {"$each": [], **rest})
            return lambda old: cut(sort(old + each["$each"]))
        case "$addToSet", {"$each": list(items)} if len(each) == 1:
            return lambda old: old + unique(old + items)[len(unique(old)) :]
        case "$pop", _ if values.whole(argument, "the argument of $pop") in (1, -1):
            return lambda old: old[:-1] if argument == 1 else old[1:]
        case "$pull", _ if isinstance(argument, dict) and "$not" not in argument:
            test = filters.item_matcher(argument)
            return lambda old: [item for item in old if not test(item)]
        case "$pull", _ if not isinstance(argument, dict):
            return _array_edit("$pullAll", [argument])
        case "$pullAll", _ if isinstance(argument, list):
            unwanted = set(map(rank, argument))
            return lambda old: [item for item in old if rank(item) not in unwanted]
    raise Refused(f"the update operator {name} (given {argument!r})")


def _push(items: list[Any], counts: dict[Any, int], old: list[Any]) -> list[Any]:
    at = counts.get("$position", len(old))
    new = old[:at] + items + old[at:]
    return slice_of(new, counts["$slice"]) if "$slice" in counts else new


def _item_sorter(order: Any) -> Edit:
    """The `$sort` of a `$push`. Unlike a query's, it takes an array as one value."""
    [(path, way), *more] = order.items() if isinstance(order, dict) and order else [(None, order)]
    if more or type(way) is not int or way not in (1, -1) or (path is not None and split(path)[1:]):
        raise Refused(f"$push with the $sort {order!r}")

    def key(item: Any) -> values.Rank:
        return rank(item if path is None else item.get(path) if kind(item) == "object" else None)

    return partial(sorted, key=key, reverse=way < 0)
