"""Query filters."""

import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from bson import Regex

from sandbox.worlds._mongo.query import Refused, Rejected, expressions
from sandbox.worlds._mongo.query.values import (
    KINDS,
    MISSING,
    NAN,
    NUMERIC,
    Document,
    Rank,
    compile_regex,
    kind,
    or_null,
    rank,
    reach,
    remainder,
    split,
    truthy,
    whole,
)

Test = Callable[[Any], bool]

_LOGIC: dict[str, Callable[[Iterable[bool]], bool]] = {
    "$and": all,
    "$or": any,
    "$nor": lambda results: not any(results),
}
_ORDERS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def matcher(query: Any, variables: Document | None = None) -> Test:
    """Whether a document matches `query`."""
    if not isinstance(query, dict):
        raise Rejected(2, "a filter must be an object")
    clauses: list[Test] = []
    for key, value in query.items():
        if key in _LOGIC:
            if not isinstance(value, list) or not value:
                raise Rejected(2, f"{key} argument must be a non-empty array")
            clauses.append(_joined(key, [matcher(clause, variables) for clause in value]))
        elif key == "$expr":
            clauses.append(expressions.condition(value, variables or {}))
        elif key.startswith("$"):
            raise Refused(f"the query operator {key}")
        else:
            clauses.append(_field(key, value))
    return _joined("$and", clauses)


def item_matcher(condition: Document) -> Test:
    """Whether an array's item meets `condition`, as `$elemMatch` and `$pull` read one."""
    if has_expr(condition) or "$all" in condition:
        raise Refused("$expr or $all on the items of an array")
    query = on_item(condition)
    matches, of_value = matcher(query), query is not condition

    def test(item: Any) -> bool:
        if isinstance(item, list):
            raise Refused("$elemMatch or $pull on an array of arrays")
        return matches({"item": item}) if of_value else isinstance(item, dict) and matches(item)

    return test


def on_item(condition: Document) -> Document:
    """`condition` as a filter: on the item's fields, or on the item itself, under a name."""
    of_value = is_operators(condition) and next(iter(condition)) not in _LOGIC
    return {"item": condition} if of_value else condition


def is_operators(value: Any) -> bool:
    return isinstance(value, dict) and next(iter(value), "").startswith("$")


def has_expr(query: Document) -> bool:
    return "$expr" in query or any(has_expr(q) for key in _LOGIC for q in query.get(key, []))


def conjuncts(query: Document) -> Iterator[tuple[str, Any]]:
    """The conditions of `query` that every match meets."""
    for path, condition in query.items():
        if path == "$and" or (path == "$or" and len(condition) == 1):
            for clause in condition:
                yield from conjuncts(clause)
        else:
            yield path, condition


def equalities(query: Document) -> Iterator[tuple[str, Any]]:
    """The fields that `query` fixes to one value, which are those that an upsert copies."""
    for path, condition in conjuncts(query):
        if path.startswith("$"):
            continue
        if not is_operators(condition):
            values = [condition]
        else:
            values = [condition["$eq"]] if "$eq" in condition else []
            values += condition.get("$all", [])
            values += condition["$in"] if len(condition.get("$in", [])) == 1 else []
        for value in values:
            if not isinstance(value, Regex) and not is_operators(value):
                yield path, value


def _joined(logic: str, tests: list[Test]) -> Test:
    if len(tests) == 1 and logic != "$nor":
        return tests[0]
    return lambda doc: _LOGIC[logic](test(doc) for test in tests)


def _field(path: str, condition: Any) -> Test:
    if not is_operators(condition):
        return _clause(path, "$in", [condition])
    condition = dict(condition)
    if "$regex" in condition:
        condition["$regex"] = compile_regex(condition["$regex"], condition.pop("$options", ""))
    return _joined("$and", [_clause(path, name, argument) for name, argument in condition.items()])


def _clause(path: str, name: str, argument: Any) -> Test:
    if name in ("$in", "$nin", "$all") and not isinstance(argument, list):
        raise Rejected(2, f"{name} needs an array")
    match name:
        case "$ne" | "$nin":
            return _joined("$nor", [_clause(path, "$eq" if name == "$ne" else "$in", argument)])
        case "$not" if is_operators(argument) or isinstance(argument, Regex):
            return _joined("$nor", [_field(path, argument)])
        case "$exists" if not truthy(argument):
            return _joined("$nor", [_clause(path, name, True)])
        case "$all" if not any(map(is_operators, argument)):
            return _joined("$and", [_field(path, item) for item in argument] or [lambda _: False])
    test, parts = _test(name, argument), split(path)
    if len(parts) == 1:
        return lambda doc: test(doc.get(path, MISSING))
    if name != "$exists" and any(part.isdecimal() for part in parts) and test(MISSING):
        raise Refused(f"matching null at a position in an array ({path})")
    return lambda doc: any(map(test, reach(doc, parts)))


def _test(name: str, argument: Any) -> Test:
    """A test of the value at the end of a path."""
    match name:
        case "$exists":
            return lambda value: value is not MISSING
        case "$size" if whole(argument, "a $size") >= 0:
            return lambda value: isinstance(value, list) and len(value) == argument
        case "$elemMatch" if isinstance(argument, dict):
            matches = item_matcher(argument)
            return lambda value: isinstance(value, list) and any(map(matches, value))
    test = _item_test(name, argument)
    return lambda value: test(value) or (isinstance(value, list) and any(map(test, value)))


def _item_test(name: str, argument: Any) -> Test:
    """A test that an array also passes when one of its items does."""
    match name:
        case "$eq":
            return partial(_is_among, {rank(argument)}, [])
        case "$in" if not any(map(is_operators, argument)):
            ranks = {rank(item) for item in argument if not isinstance(item, Regex)}
            patterns = [compile_regex(item) for item in argument if isinstance(item, Regex)]
            return partial(_is_among, ranks, patterns)
        case "$regex":
            return partial(_is_among, set(), [argument])
        case "$gt" | "$gte" | "$lt" | "$lte":
            return partial(_is_ordered, _ORDERS[name], rank(argument))
        case "$type" if argument in ("number", "date", *KINDS.values()) and argument != "missing":
            return lambda value: kind(value) in (NUMERIC if argument == "number" else [argument])
        case "$mod" if isinstance(argument, list) and len(argument) == 2 and argument[0]:
            return partial(_has_remainder, *(whole(n, "an argument of $mod") for n in argument))
    raise Refused(f"the query operator {name} (given {argument!r})")


def _is_among(ranks: set[Rank], patterns: list[Any], value: Any) -> bool:
    if type(value) is str and any(pattern.search(value) for pattern in patterns):
        return True
    return rank(or_null(value)) in ranks


def _is_ordered(order: Callable[[Rank, Rank], bool], bound: Rank, value: Any) -> bool:
    own = rank(or_null(value))
    return own[0] == bound[0] and (own == NAN) == (bound == NAN) and order(own, bound)


def _has_remainder(divisor: int, wanted: int, value: Any) -> bool:
    return kind(value) in NUMERIC and remainder(int(rank(value)[2]), divisor) == wanted
