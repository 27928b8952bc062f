"""Aggregation expressions: checking one, evaluating it, and the operators that it may use."""

import decimal
import math
import operator
import re
from collections.abc import Callable, Collection, Container, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial, reduce
from typing import Any
from zoneinfo import ZoneInfo

from bson import Decimal128, Int64, ObjectId

from sandbox.worlds._mongo.query import Refused, Rejected
from sandbox.worlds._mongo.query.values import (
    MISSING,
    NUMBER,
    NUMERIC,
    Document,
    arithmetic,
    compile_regex,
    kind,
    nullish,
    or_null,
    rank,
    remainder,
    split,
    spread,
    total,
    truthy,
    unique,
    whole,
)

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
# Those that may leave operands unevaluated.
_LAZY = {"$and": range(1000), "$or": range(1000), "$cond": range(3, 4), "$ifNull": range(2, 1000)}
_STOP_AT_NULL = {"$add", "$multiply", "$concat", "$concatArrays", "$setUnion"}


def evaluator(expression: Any, variables: Document) -> Evaluate:
    """Check `expression`, and return a function from a document to its value or MISSING."""
    _check(expression, variables)
    return lambda doc: _Evaluation(doc, variables).value(expression)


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
        _Evaluation(UNKNOWN, scope).value(expression)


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


class _Evaluation:
    def __init__(self, doc: Document, variables: Document) -> None:
        self._doc, self._variables = doc, variables

    def _holds(self, expression: Any) -> bool:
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
                    return (all if name == "$and" else any)(map(self._holds, spread([argument])))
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
            case "$cond":
                parts = ("if", "then", "else")
                test, yes, no = argument if isinstance(argument, list) else map(argument.get, parts)
                return self.value(yes if self._holds(test) else no)
            case "$ifNull":
                for operand in argument:
                    if not nullish(value := self.value(operand)):
                        break
                return value
        for branch in argument["branches"]:
            if self._holds(branch["case"]):
                return self.value(branch["then"])
        if "default" not in argument:
            raise Refused(f"a {name} that finds no branch to take")
        return self.value(argument["default"])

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
        return _Evaluation(self._doc, self._variables | bound).value(expression)


_ON_DECIMALS = {"$add", "$subtract", "$multiply", "$divide"}
_MANY = range(1, 1000)
_SIGNS = {"$eq": [0], "$ne": [-1, 1], "$gt": [1], "$gte": [0, 1], "$lt": [-1], "$lte": [-1, 0]}
_MATH: dict[str, Callable[..., Any]] = {
    "$abs": abs,
    # Python's sum() compensates for rounding from 3.12 on; MongoDB doesn't.
    "$add": lambda *terms: reduce(operator.add, terms, 0),
    "$ceil": math.ceil,
    "$divide": operator.truediv,
    "$floor": math.floor,
    "$mod": math.fmod,
    "$multiply": lambda *factors: reduce(operator.mul, factors),
    "$pow": math.pow,
    "$sqrt": math.sqrt,
    "$subtract": operator.sub,
}


@dataclass(frozen=True)
class Operator:
    """With `types`, a null operand makes the result null, and one of another type is an error."""

    compute: Callable[..., Any]
    arity: Container[int]
    types: tuple[tuple[str, ...], ...] = ()  # by position; the last also serves for the rest

    def apply(self, name: str, operands: list[Any]) -> Any:
        typed = operands if self.types else []
        wrong = [
            kind(value)
            for at, value in enumerate(typed)
            if not nullish(value) and kind(value) not in self.types[min(at, len(self.types) - 1)]
        ]
        null = any(map(nullish, typed))
        if wrong and (null or "objectId" in wrong):
            raise Refused(f"{name} on a value of type {wrong[0]}")
        if wrong:
            raise Rejected(14, f"{name} does not support a value of type {wrong[0]}")
        try:
            return None if null else self.compute(*operands)
        except (ArithmeticError, ValueError):
            raise Refused(f"{name} on {operands!r:.100}") from None


def _numeric(name: str, *numbers: Any) -> Any:
    if name in ("$divide", "$mod") and not truthy(numbers[1]):
        raise Rejected(2, f"can't {name} by zero")
    if name not in _ON_DECIMALS and Decimal128 in map(type, numbers):
        raise Refused(f"{name} on a decimal")
    kinds = set(map(type, numbers))
    if Decimal128 not in kinds and (name == "$divide" or (name == "$multiply" and float in kinds)):
        numbers = tuple(map(float, numbers))  # Python would keep the integers exact for longer
    if name in ("$ceil", "$floor") and type(numbers[0]) is float:
        finite = math.isfinite(numbers[0])
        return math.copysign(_MATH[name](*numbers), numbers[0]) if finite else numbers[0]
    if name == "$mod" and float not in map(type, numbers):
        return arithmetic(remainder, list(numbers))
    if name == "$pow" and float not in map(type, numbers):
        if not 0 <= numbers[1] < 64:
            raise Refused("$pow with a negative or huge whole exponent")
        return arithmetic(pow, list(numbers))
    return arithmetic(_MATH[name], list(numbers))


def _add(*values: Any) -> Any:
    dates = [value for value in values if kind(value) == "date"]
    if not dates:
        return _numeric("$add", *values)
    if len(dates) > 1 or not {"int", "long", "date"}.issuperset(map(kind, values)):
        raise Refused("adding anything but whole milliseconds to a date")
    return dates[0] + timedelta(milliseconds=sum(v for v in values if v is not dates[0]))


def _subtract(left: Any, right: Any) -> Any:
    if kind(right) == "date":
        if kind(left) != "date":
            raise Rejected(14, "can't $subtract a date from a number")
        return Int64((left - right) // timedelta(milliseconds=1))
    if kind(left) == "date":
        return _add(left, _numeric("$multiply", right, -1))
    return _numeric("$subtract", left, right)


def _round(rounding: str, number: Any, places: Any = 0) -> Any:
    if not -20 < whole(places, "a number of places") < 20:
        raise Refused(f"rounding to {places} places")
    exact = number.to_decimal() if type(number) is Decimal128 else decimal.Decimal(number)
    if not exact.is_finite():
        return number
    context = decimal.Context(prec=34, rounding=rounding)
    rounded = context.quantize(context.create_decimal(exact), decimal.Decimal(f"1e{-int(places)}"))
    return Decimal128(rounded) if type(number) is Decimal128 else type(number)(rounded)


def _sum(values: list[Any], *, exact: bool = False) -> Any:
    return total([value for value in values if type(value) in NUMBER], exact=exact)


def _average(values: list[Any], *, exact: bool = False) -> Any:
    numbers = [value for value in values if type(value) in NUMBER]
    return _numeric("$divide", total(numbers, exact=exact), len(numbers)) if numbers else None


def _merge(*values: Any) -> Any:
    if not all(nullish(value) or isinstance(value, dict) for value in values):
        raise Rejected(40400, "$mergeObjects requires object inputs")
    return {key: item for value in values if not nullish(value) for key, item in value.items()}


def _size(array: Any) -> int:
    if not isinstance(array, list):
        raise Rejected(17124, f"The argument to $size must be an array, not of type {kind(array)}")
    return len(array)


def _contains(value: Any, array: Any) -> bool:
    if not isinstance(array, list):
        raise Rejected(40081, "$in requires an array as a second argument")
    return rank(value) in map(rank, array)


def _item(array: list[Any], at: Any) -> Any:
    return array[int(at)] if -len(array) <= whole(at, "an array index") < len(array) else MISSING


def slice_of(array: list[Any], *bounds: Any) -> list[Any]:
    """`$slice`, given a count, or a start and a count."""
    *start, count = (whole(bound, "an argument of $slice") for bound in bounds)
    if not start:
        return array[count:] if count < 0 else array[:count]
    if count <= 0:
        raise Refused("a $slice from a start whose count is not positive")
    return array[start[0] :][:count]


def _text(value: Any) -> str:
    if not (nullish(value) or type(value) in (str, int, Int64)):
        raise Refused(f"a string operator on a value of type {kind(value)}")
    return "" if nullish(value) else _to_string(value)


def _substring(in_bytes: bool, value: Any, start: Any, count: Any) -> str:
    text, start, count = _text(value), whole(start, "a start"), whole(count, "a length")
    if start < 0 or count < 0 or (in_bytes and not text.isascii()):
        raise Refused("$substr on non-ASCII text or with a negative argument")
    return text[start : start + count]


def _length(text: Any) -> int:
    if type(text) is not str:
        raise Rejected(34471, "$strLenCP requires a string argument")
    return len(text)


def _to_string(value: Any) -> str:
    if kind(value) == "date":
        return f"{value.isoformat(timespec='milliseconds')}Z"
    if type(value) is float and (value == 0 or 1e-4 <= abs(value) < 1e15):
        return repr(value).removesuffix(".0")
    if type(value) not in (str, bool, int, Int64, ObjectId, Decimal128):
        raise Refused(f"$toString on {value!r}")
    return (
        str(value).lower()
        if type(value) is bool
        else str(int(value) if type(value) is Int64 else value)
    )


def _to_number(to: type, value: Any) -> Any:
    if type(value) is Decimal128:
        value = value.to_decimal()
    elif type(value) is str:
        if not re.fullmatch(r"-?[0-9]+(\.[0-9]+)?" if to is float else "-?[0-9]+", value):
            raise Refused(f"converting {value!r} to a number")
    elif type(value) not in (bool, int, Int64, float):
        raise Refused(f"converting a value of type {kind(value)} to a number")
    if to is not float and not abs(float(value)) < (2**31 if to is int else 2**63):
        raise Refused(f"converting {value!r} to an integer")
    return to(value)


def _date_part(code: str, date: datetime) -> int:
    return int(date.strftime(code))


def _or_null(compute: Callable[[Any], Any]) -> Operator:
    return Operator(lambda value: None if nullish(value) else compute(value), [1])


def _comparison(name: str) -> Operator:
    def compare(left: Any, right: Any) -> Any:
        sign = (rank(left) > rank(right)) - (rank(left) < rank(right))
        return sign if name == "$cmp" else sign in _SIGNS[name]

    return Operator(compare, [2])


def _over_operands(summarise: Callable[[list[Any]], Any]) -> Operator:
    """An accumulator used as an expression takes several operands, or one that is an array."""
    return Operator(
        lambda *v: summarise(v[0] if len(v) == 1 and isinstance(v[0], list) else list(v)), _MANY
    )


SUMMARIES: dict[str, Callable[[list[Any]], Any]] = {
    "$sum": partial(_sum, exact=True),
    "$avg": partial(_average, exact=True),
    "$min": lambda values: min((v for v in values if not nullish(v)), key=rank, default=None),
    "$max": lambda values: max((v for v in values if not nullish(v)), key=rank, default=None),
    "$mergeObjects": lambda values: _merge(*values),
}

_ARRAY, _DATE, _STRING = ("array",), ("date",), ("string",)
_DATE_PARTS = {
    "$year": "%Y",
    "$month": "%m",
    "$week": "%U",
    "$dayOfYear": "%j",
    "$dayOfMonth": "%d",
    "$hour": "%H",
    "$minute": "%M",
    "$second": "%S",
}
OPERATORS: dict[str, Operator] = {
    **{name: _over_operands(summarise) for name, summarise in SUMMARIES.items()},
    "$sum": _over_operands(_sum),
    "$avg": _over_operands(_average),
    **{name: _comparison(name) for name in (*_SIGNS, "$cmp")},
    **{
        name: Operator(partial(_numeric, name), [count], (NUMERIC,))
        for count, names in [(1, "$abs $ceil $floor $sqrt"), (2, "$divide $mod $pow")]
        for name in names.split()
    },
    "$add": Operator(_add, _MANY, ((*NUMERIC, "date"),)),
    "$subtract": Operator(_subtract, [2], ((*NUMERIC, "date"),)),
    "$multiply": Operator(partial(_numeric, "$multiply"), _MANY, (NUMERIC,)),
    "$round": Operator(partial(_round, decimal.ROUND_HALF_EVEN), range(1, 3), (NUMERIC,)),
    "$trunc": Operator(partial(_round, decimal.ROUND_DOWN), range(1, 3), (NUMERIC,)),
    "$not": Operator(lambda value: not truthy(value), [1]),
    "$in": Operator(_contains, [2]),
    "$size": Operator(_size, [1]),
    "$arrayElemAt": Operator(_item, [2], (_ARRAY, NUMERIC)),
    "$first": Operator(partial(_item, at=0), [1], (_ARRAY,)),
    "$last": Operator(partial(_item, at=-1), [1], (_ARRAY,)),
    "$slice": Operator(slice_of, range(2, 4), (_ARRAY, NUMERIC)),
    "$concatArrays": Operator(lambda *arrays: spread(arrays), _MANY, (_ARRAY,)),
    "$setUnion": Operator(
        lambda *arrays: sorted(unique(v for a in arrays for v in a), key=rank), _MANY, (_ARRAY,)
    ),
    "$objectToArray": Operator(
        lambda doc: [{"k": k, "v": v} for k, v in doc.items()], [1], (("object",),)
    ),
    "$concat": Operator(lambda *texts: "".join(texts), _MANY, (_STRING,)),
    "$split": Operator(str.split, [2], (_STRING,)),
    # MongoDB changes the case of ASCII letters only, as bytes do.
    "$toLower": Operator(lambda value: _text(value).encode().lower().decode(), [1]),
    "$toUpper": Operator(lambda value: _text(value).encode().upper().decode(), [1]),
    "$substr": Operator(partial(_substring, True), [3]),
    "$substrCP": Operator(partial(_substring, False), [3]),
    "$strLenCP": Operator(_length, [1]),
    "$toString": _or_null(_to_string),
    "$toInt": _or_null(partial(_to_number, int)),
    "$toLong": _or_null(partial(_to_number, Int64)),
    "$toDouble": _or_null(partial(_to_number, float)),
    "$toBool": _or_null(truthy),
    "$type": Operator(kind, [1]),
    "$isArray": Operator(lambda value: isinstance(value, list), [1]),
    "$isNumber": Operator(lambda value: type(value) in NUMBER, [1]),
    "$dayOfWeek": Operator(lambda date: date.isoweekday() % 7 + 1, [1], (_DATE,)),
    **{
        name: Operator(partial(_date_part, code), [1], (_DATE,))
        for name, code in _DATE_PARTS.items()
    },
}
