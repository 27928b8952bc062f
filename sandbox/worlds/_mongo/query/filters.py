"""Query filters."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from bson import Regex

from sandbox.worlds._mongo.query import Document, Refused, Rejected, unless_optimised, values
from sandbox.worlds._mongo.query.expressions import evaluator
from sandbox.worlds._mongo.query.operators import ORDERS
from sandbox.worlds._mongo.query.values import MISSING, NAN, NUMBER, Rank, or_null, rank, truthy

Test = Callable[[Any], bool]

_LOGIC: dict[str, Callable[[Iterable[bool]], bool]] = {
    "$and": all,
    "$or": any,
    "$nor": lambda results: not any(results),
}
_KINDS = ("date", *(name for name, _ in values.TYPES.values() if name != "missing"))


def matcher(query: Any, variables: Document | None = None) -> Test:
    """Whether a document matches `query`."""
    if not isinstance(query, dict):
        raise Rejected(2, "a filter must be an object")
    return _joined("$and", [_entry(key, value, variables or {}) for key, value in query.items()])


def _entry(key: str, value: Any, variables: Document) -> Test:
    if key == "$expr":
        evaluate = unless_optimised(key, evaluator(value, variables))
        return lambda doc: truthy(evaluate(doc))
    if key not in _LOGIC:
        return _field(key, value)
    if not isinstance(value, list) or not value:
        raise Rejected(2, f"{key} argument must be a non-empty array")
    return _joined(key, [matcher(clause, variables) for clause in value])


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
        tests = {} if path.startswith("$") else as_operators(condition)
        fixed = [tests["$eq"]] if "$eq" in tests else []
        fixed += tests.get("$all", []) + (tests["$in"] if len(tests.get("$in", ())) == 1 else [])
        yield from ((path, v) for v in fixed if not isinstance(v, Regex) and not is_operators(v))


def as_operators(condition: Any) -> Document:
    return dict(condition) if is_operators(condition) else {"$in": [condition]}


def _joined(logic: str, tests: list[Test]) -> Test:
    if len(tests) == 1 and logic != "$nor":
        return tests[0]
    return lambda doc: _LOGIC[logic](test(doc) for test in tests)


def _field(path: str, condition: Any) -> Test:
    if path.startswith("$"):
        raise Refused(f"the query operator {path}")
    if "$regex" in (tests := as_operators(condition)):
        tests["$regex"] = values.compile_regex(tests["$regex"], tests.pop("$options", ""))
    return _joined("$and", [_clause(path, name, argument) for name, argument in tests.items()])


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
    test, parts = _test(name, argument), values.split(path)
    if len(parts) == 1:
        return lambda doc: test(doc.get(path, MISSING))
    if name != "$exists" and any(part.isdecimal() for part in parts) and test(MISSING):
        raise Refused(f"matching null at a position in an array ({path})")
    return lambda doc: any(map(test, values.reach(doc, parts)))


def _test(name: str, argument: Any) -> Test:
    """A test of the value at the end of a path."""
    match name:
        case "$exists":
            return lambda value: value is not MISSING
        case "$size" if values.whole(argument, "a $size") >= 0:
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
            patterns = [values.compile_regex(item) for item in argument if isinstance(item, Regex)]
            return partial(_is_among, ranks, patterns)
        case "$regex":
            return partial(_is_among, set(), [argument])
        case _ if name in ORDERS:
            return partial(_is_ordered, ORDERS[name], rank(argument))
        case "$type" if argument in ("number", *_KINDS):
            return lambda v: argument in (values.kind(v), type(v) in NUMBER and "number")
        case "$mod" if isinstance(argument, list) and len(argument) == 2 and argument[0]:
            by, left = (values.whole(n, "an argument of $mod") for n in argument)
            return lambda v: type(v) in NUMBER and values.remainder(int(rank(v)[2]), by) == left
    raise Refused(f"the query operator {name} (given {argument!r})")


def _is_among(ranks: set[Rank], patterns: list[Any], value: Any) -> bool:
    if type(value) is str and any(pattern.search(value) for pattern in patterns):
        return True
    return rank(or_null(value)) in ranks


def _is_ordered(order: Callable[[Rank, Rank], bool], bound: Rank, value: Any) -> bool:
    own = rank(or_null(value))
    return own[0] == bound[0] and (own == NAN) == (bound == NAN) and order(own, bound)
