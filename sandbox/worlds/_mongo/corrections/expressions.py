"""Aggregation expressions: mongomock's parser, with a check before it and our operators in it."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo

from mongomock import aggregate
from pymongo.errors import OperationFailure

from sandbox.worlds._mongo.corrections.operators import OPERATORS
from sandbox.worlds._mongo.corrections.values import (
    MISSING,
    Document,
    compile_regex,
    kind,
    or_null,
    split,
    spread,
    truthy,
)
from sandbox.worlds._mongo.errors import Refused, Rejected

Evaluate = Callable[[Document], Any]
UNKNOWN: Any = object()  # the document, or a variable, while an expression is only being checked

# The operators that take named arguments: those that they need, and those that they allow.
_NAMED = {
    "$cond": ({"if", "then", "else"}, set()),
    "$switch": ({"branches"}, {"default"}),
    "$let": ({"vars", "in"}, set()),
    "$map": ({"input", "in"}, {"as"}),
    "$filter": ({"input", "cond"}, {"as"}),
    "$reduce": ({"input", "initialValue", "in"}, set()),
    "$regexMatch": ({"input", "regex"}, {"options"}),
    "$dateToString": ({"date", "format"}, {"timezone"}),
}
# Those that mongomock runs as they are, and that may leave operands unevaluated.
_LAZY = {"$and": range(1000), "$or": range(1000), "$cond": range(3, 4), "$ifNull": range(2, 1000)}
_STOP_AT_NULL = {"$add", "$multiply", "$concat", "$concatArrays", "$setUnion"}


def evaluator(expression: Any, variables: Document) -> Evaluate:
    """Check `expression`, and return a function from a document to its value or MISSING."""
    _check(expression, variables)
    return lambda doc: _Parser(doc, variables).value(expression)


def condition(expression: Any, variables: Document) -> Callable[[Document], bool]:
    """`$expr` in a filter."""
    evaluate = evaluator(expression, variables)

    def holds(doc: Document) -> bool:
        with unless_optimised("$expr"):
            return truthy(evaluate(doc))

    return holds


@contextmanager
def unless_optimised(where: str) -> Iterator[None]:
    """Refuse an error that MongoDB might never meet, since it reorders and prunes work."""
    try:
        yield
    except Rejected as error:
        raise Refused(f"an error in {where} that MongoDB might optimise away ({error})") from None


def field(value: Any, parts: list[str]) -> Any:
    """The value of a field path, which maps over arrays and knows no positions."""
    if not parts:
        return value
    if kind(value) == "array":
        if any(isinstance(item, list) for item in value):
            raise Refused("a field path through an array of arrays")
        return [found for item in value if (found := field(item, parts)) is not MISSING]
    return field(value.get(parts[0], MISSING), parts[1:]) if isinstance(value, dict) else MISSING


def _check(expression: Any, scope: Document) -> None:
    """Refuse what is unknown or malformed."""
    if isinstance(expression, str) and expression.startswith("$"):
        head = split(expression.removeprefix("$").removeprefix("$"))[0]
        if expression.startswith("$$") and head not in {"ROOT", "CURRENT", "REMOVE", *scope}:
            raise Refused(f"the variable $${head}")
    elif isinstance(expression, list):
        for item in expression:
            _check(item, scope)
    elif not isinstance(expression, dict):
        return
    elif not any(key.startswith("$") for key in expression):
        if any(split(key) != [key] for key in expression):
            raise Refused("a dotted name in an object expression")
        _check(list(expression.values()), scope)
    elif len(expression) > 1:
        raise Rejected(15983, "an expression specification must contain exactly one field")
    elif "$literal" not in expression:
        _check_operator(*next(iter(expression.items())), scope)
        _fold(expression, scope)


def _fold(expression: Any, scope: Document) -> None:
    """MongoDB first computes what needs no document, so that fails even if it is never reached."""
    with suppress(_NeedsDocument), unless_optimised("a constant"):
        _Parser(UNKNOWN, scope).value(expression)


def _check_operator(name: str, argument: Any, scope: Document) -> None:
    if name in _NAMED and isinstance(argument, dict):
        _check_named(name, argument, scope)
        return
    if name not in OPERATORS and name not in _LAZY:
        raise Refused(f"the expression operator {name}")
    operands = spread([argument])
    if len(operands) not in (_LAZY.get(name) or OPERATORS[name].arity):
        raise Refused(f"{name} with {len(operands)} arguments")
    if isinstance(argument, dict) and "date" in argument and not name.endswith("Objects"):
        raise Refused(f"{name} with named arguments, such as a timezone")
    _check(operands, scope)
    for operand in operands if name in _STOP_AT_NULL else ():  # it folds some operands of these
        _fold({name: [operand]}, scope)


def _check_named(name: str, argument: Document, scope: Document) -> None:
    needed, allowed = _NAMED[name]
    if not needed <= argument.keys() <= needed | allowed:
        raise Refused(f"{name} with the arguments {', '.join(argument)}")
    outer, bound = dict(argument), []
    match name:
        case "$switch":
            branches = outer["branches"]
            if not branches or any(branch.keys() != {"case", "then"} for branch in branches):
                raise Refused("a $switch with a malformed branch")
        case "$let":
            bound = list(outer["vars"])
        case "$map" | "$filter":
            bound = [outer.pop("as", "this")]
        case "$reduce":
            bound = ["this", "value"]
        case "$regexMatch":
            if str(outer["regex"]).startswith("$"):
                raise Refused("$regexMatch with a computed regex")
            compile_regex(outer.pop("regex"), outer.pop("options", ""))
        case "$dateToString":
            _format_date(datetime(2000, 1, 1), outer.pop("format"), outer.pop("timezone", "UTC"))
    check_variables(bound)
    _check(outer.pop("in", outer.pop("cond", None)), scope | dict.fromkeys(bound, UNKNOWN))
    _check(list(outer.values()), scope)


def check_variables(names: Collection[str]) -> None:
    for name in names:
        if not re.fullmatch("[a-z][a-zA-Z0-9_]*", name):
            raise Refused(f"the variable name {name!r}")


def _format_date(date: datetime, form: str, zone: str) -> str:
    if not re.fullmatch(r"(?!\$)(%[YmdHMSLjuVGU%]|[^%])*", str(form)) or date.year < 1000:
        raise Refused(f"$dateToString with the format {form!r}, or before the year 1000")
    if not re.fullmatch(r"UTC|[A-Z]\w+/.+", str(zone)):
        raise Refused(f"the timezone {zone!r}, which is not a name like 'Asia/Kolkata'")
    if zone != "UTC":
        date = date.replace(tzinfo=UTC).astimezone(ZoneInfo(zone))
    millis = f"{date.microsecond // 1000:03}"
    return re.sub("%.", lambda m: millis if m[0] == "%L" else date.strftime(m[0]), form)


class _NeedsDocument(Exception):
    """An expression is not a constant."""


class _Parser(aggregate._Parser):
    """mongomock's convention is that `parse` raises KeyError for a missing value."""

    def __init__(self, doc: Document, variables: Document) -> None:
        self._doc, self._variables = doc, variables

    def parse(self, expression: Any) -> Any:
        if (value := self.value(expression)) is MISSING:
            raise KeyError(expression)
        return value

    def _parse_to_bool(self, expression: Any) -> bool:
        return truthy(self.value(expression))

    def value(self, expression: Any) -> Any:
        if isinstance(expression, str) and expression.startswith("$"):
            path = expression[2:] if expression.startswith("$$") else f"ROOT.{expression[1:]}"
            name, *parts = path.split(".")
            known = {"ROOT": self._doc, "CURRENT": self._doc, "REMOVE": MISSING} | self._variables
            if known[name] is UNKNOWN:
                raise _NeedsDocument
            return field(known[name], parts)
        if isinstance(expression, list):
            return [or_null(self.value(item)) for item in expression]
        if not isinstance(expression, dict):
            return expression
        if next(iter(expression), "").startswith("$"):
            return self._operate(*next(iter(expression.items())))
        values = {key: self.value(item) for key, item in expression.items()}
        return {key: value for key, value in values.items() if value is not MISSING}

    def _operate(self, name: str, argument: Any) -> Any:
        if name in OPERATORS:
            with unless_optimised(name) if name in _STOP_AT_NULL else nullcontext():
                operands = list(map(self.value, spread([argument])))
            return OPERATORS[name].apply(name, operands)
        match name:
            case "$literal":
                return argument
            case "$and" | "$or":
                with unless_optimised(name):
                    return (all if name == "$and" else any)(
                        map(self._parse_to_bool, spread([argument]))
                    )
            case "$let":
                with unless_optimised(name):
                    bound = {key: self.value(item) for key, item in argument["vars"].items()}
                return self._with(argument["in"], bound)
            case "$map" | "$filter" | "$reduce":
                return self._over_array(name, argument)
            case "$regexMatch":
                pattern = compile_regex(argument["regex"], argument.get("options", ""))
                text = self._typed(name, argument["input"], "string")
                return text is not None and bool(pattern.search(text))
            case "$dateToString":
                date = self._typed(name, argument["date"], "date")
                zone = argument.get("timezone", "UTC")
                return date and _format_date(date, argument["format"], zone)
        try:
            return super().parse({name: argument})  # type: ignore[no-untyped-call]
        except KeyError:
            return MISSING
        except OperationFailure:
            raise Refused(f"a {name} that finds no branch to take") from None

    def _over_array(self, name: str, argument: Document) -> Any:
        items, this = self._typed(name, argument["input"], "array"), argument.get("as", "this")
        if name == "$reduce":
            value = None if items is None else self.value(argument["initialValue"])
            for item in items or ():
                value = self._with(argument["in"], {"this": item, "value": value})
            return value
        if name == "$map":
            return items and [or_null(self._with(argument["in"], {this: v})) for v in items]
        return items and [v for v in items if truthy(self._with(argument["cond"], {this: v}))]

    def _typed(self, name: str, expression: Any, wanted: str) -> Any:
        value = or_null(self.value(expression))
        if kind(value) not in ("null", wanted):
            raise Refused(f"{name} on a value of type {kind(value)}")
        return value

    def _with(self, expression: Any, bound: Document) -> Any:
        return _Parser(self._doc, self._variables | bound).value(expression)
