"""Aggregation expressions, each made into a function of the variables in scope."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

from sandbox.worlds._mongo.query import Document, Refused, Rejected, unless_optimised, values
from sandbox.worlds._mongo.query.operators import OPERATORS
from sandbox.worlds._mongo.query.values import MISSING, kind, nullish, or_null, split, truthy

Evaluate = Callable[[Document], Any]

_UNKNOWN = object()  # the document, or a variable, while an expression is only being checked
_STOP_AT_NULL = {"$add", "$multiply", "$concat", "$concatArrays", "$setUnion"}


class _NeedsDocument(Exception):
    """An expression is not a constant."""


def evaluator(expression: Any, variables: Document) -> Evaluate:
    """Check `expression`, and return a function from a document to its value or MISSING."""
    scope = variables | {"ROOT": _UNKNOWN, "CURRENT": _UNKNOWN, "REMOVE": MISSING}
    evaluate = _compile(scope, expression)
    return lambda doc: evaluate(scope | {"ROOT": doc, "CURRENT": doc})


def unknown(names: Iterable[str]) -> Document:
    """New variables, whose values come later."""
    for name in names:
        if not re.fullmatch("[a-z][a-zA-Z0-9_]*", name):
            raise Refused(f"the variable name {name!r}")
    return dict.fromkeys(names, _UNKNOWN)


def _compile(scope: Document, expression: Any) -> Evaluate:
    match expression:
        case str() if expression.startswith("$"):
            path = expression[2:] if expression.startswith("$$") else f"ROOT.{expression[1:]}"
            if (parts := split(path))[0] not in scope:
                raise Refused(f"the variable $${parts[0]}")
            return partial(_field, parts)
        case list():
            items = [_compile(scope, item) for item in expression]
            return lambda bound: [or_null(item(bound)) for item in items]
        case dict() if not any(key.startswith("$") for key in expression):
            if any(split(key) != [key] for key in expression):
                raise Refused("a dotted name in an object expression")
            fields = [(key, _compile(scope, item)) for key, item in expression.items()]
            return lambda bound: {k: v for k, item in fields if (v := item(bound)) is not MISSING}
        case dict() if len(expression) > 1:
            raise Rejected(15983, "an expression specification must contain exactly one field")
        case dict():
            return _folded(scope, _operation(scope, *next(iter(expression.items()))))
    return lambda _: expression


def _folded(scope: Document, evaluate: Evaluate) -> Evaluate:
    """MongoDB first computes what needs no document, so that fails even if it is never reached."""
    with suppress(_NeedsDocument):
        unless_optimised("a constant", evaluate)(scope)
    return evaluate


def _field(parts: list[str], value: Any) -> Any:
    """The value of a field path, which maps over arrays and knows no positions."""
    if value is _UNKNOWN:
        raise _NeedsDocument
    if not parts:
        return value
    if kind(value) == "array":
        if any(isinstance(item, list) for item in value):
            raise Refused("a field path through an array of arrays")
        return [found for item in value if (found := _field(parts, item)) is not MISSING]
    return _field(parts[1:], value.get(parts[0], MISSING)) if isinstance(value, dict) else MISSING


def _operation(scope: Document, name: str, argument: Any) -> Evaluate:
    """The operators that take named arguments, or that may leave some unevaluated."""
    part = partial(_compile, scope)

    def inner(expression: Any, *names: str) -> Evaluate:
        return _compile(scope | unknown(names), expression)

    def typed(expression: Any, wanted: str) -> Evaluate:
        return partial(_typed, name, wanted, part(expression))

    def but_for(*optional: str) -> int:
        return len(argument.keys() - optional)

    match name, argument:
        case "$literal", _:
            return lambda _: argument
        case "$and" | "$or", _:
            tests, join = list(map(part, values.spread([argument]))), all if name == "$and" else any
            return unless_optimised(name, lambda bound: join(truthy(t(bound)) for t in tests))
        case "$ifNull", [_, *_, _]:
            *firsts, last = map(part, argument)
            return partial(_first_given, firsts, last)
        case "$cond", [test, yes, no] | {"if": test, "then": yes, "else": no} if len(argument) == 3:
            return partial(_switch, [(part(test), part(yes)), (part(True), part(no))])
        case "$switch", {"branches": [_, *_] as branches} if but_for("default") == 1:
            if all(branch.keys() == {"case", "then"} for branch in branches):
                cases = [(part(branch["case"]), part(branch["then"])) for branch in branches]
                default = [(part(True), part(argument["default"]))] if "default" in argument else []
                return partial(_switch, cases + default)
        case "$let", {"vars": dict(given), "in": body} if len(argument) == 2:
            lets = {key: unless_optimised(name, part(item)) for key, item in given.items()}
            body = inner(body, *lets)
            return lambda bound: body(bound | {key: let(bound) for key, let in lets.items()})
        case ("$map", {"input": of, "in": body}) | ("$filter", {"input": of, "cond": body}):
            if but_for("as") == 2:
                this = argument.get("as", "this")
                return partial(_each, name, typed(of, "array"), this, inner(body, this))
        case "$reduce", {"input": of, "initialValue": start, "in": body} if len(argument) == 3:
            return partial(_reduce, typed(of, "array"), part(start), inner(body, "this", "value"))
        case "$regexMatch", {"input": of, "regex": regex} if but_for("options") == 2:
            if not str(regex).startswith("$"):
                pattern = values.compile_regex(regex, argument.get("options", ""))
                text = typed(of, "string")
                return lambda bound: (t := text(bound)) is not None and bool(pattern.search(t))
        case "$dateToString", {"date": of, "format": form} if but_for("timezone") == 2:
            date, spell = typed(of, "date"), _date_speller(form, argument.get("timezone", "UTC"))
            return lambda bound: (moment := date(bound)) and spell(moment)
        case _, {"date": _} if not name.endswith("Objects"):
            pass
        case _ if name in OPERATORS and OPERATORS[name].takes(len(values.spread([argument]))):
            return _applied(scope, name, list(map(part, values.spread([argument]))))
    raise Refused(f"the expression operator {name} (given {argument!r})")


def _applied(scope: Document, name: str, operands: list[Evaluate]) -> Evaluate:
    def apply(operands: list[Evaluate], bound: Document) -> Any:
        return OPERATORS[name].apply(name, [operand(bound) for operand in operands])

    if name in _STOP_AT_NULL:  # and it folds the constants among their operands
        operands = [unless_optimised(name, operand) for operand in operands]
        for operand in operands:
            _folded(scope, partial(apply, [operand]))
    return partial(apply, operands)


def _typed(name: str, wanted: str, evaluate: Evaluate, bound: Document) -> Any:
    if kind(value := or_null(evaluate(bound))) not in ("null", wanted):
        raise Refused(f"{name} on a value of type {kind(value)}")
    return value


def _first_given(firsts: list[Evaluate], last: Evaluate, bound: Document) -> Any:
    found = next((value for first in firsts if not nullish(value := first(bound))), None)
    return last(bound) if found is None else found


def _switch(cases: list[tuple[Evaluate, Evaluate]], bound: Document) -> Any:
    for test, then in cases:
        if truthy(test(bound)):
            return then(bound)
    raise Refused("a $switch that finds no branch to take")


def _each(name: str, array: Evaluate, this: str, body: Evaluate, bound: Document) -> Any:
    if (items := array(bound)) and name == "$map":
        return [or_null(body(bound | {this: item})) for item in items]
    return items and [item for item in items if truthy(body(bound | {this: item}))]


def _reduce(array: Evaluate, start: Evaluate, body: Evaluate, bound: Document) -> Any:
    value = None if (items := array(bound)) is None else start(bound)
    for item in items or ():
        value = body(bound | {"this": item, "value": value})
    return value


def _date_speller(form: str, zone: str) -> Callable[[datetime], str]:
    if not re.fullmatch(r"(?!\$)(%[YmdHMSLjuVGU%]|[^%])*", form):
        raise Refused(f"$dateToString with the format {form!r}")
    if not re.fullmatch(r"UTC|[A-Z]\w+/.+", zone):
        raise Refused(f"the timezone {zone!r}, which is not a name like 'Asia/Kolkata'")
    rules = UTC if zone == "UTC" else ZoneInfo(zone)

    def spell(date: datetime) -> str:
        if date.year < 1000:
            raise Refused("$dateToString before the year 1000")
        date, millis = date.replace(tzinfo=UTC).astimezone(rules), f"{date.microsecond // 1000:03}"
        return re.sub("%.", lambda at: millis if at[0] == "%L" else date.strftime(at[0]), form)

    return spell
