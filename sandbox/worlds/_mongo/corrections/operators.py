"""Expression operators that are plain functions of their operands' values.

mongomock computes each on operands of the types that it gets right. The table at the end adds
what it lacks: MongoDB's rules for null, for missing fields and for the type of a result.
"""

import decimal
import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial, reduce
from typing import Any

from bson import Decimal128, Int64, ObjectId
from mongomock import aggregate

from sandbox.worlds._mongo.corrections.values import (
    MISSING,
    NUMBER,
    NUMERIC,
    arithmetic,
    kind,
    nullish,
    rank,
    remainder,
    total,
    truthy,
    unique,
    whole,
)
from sandbox.worlds._mongo.errors import Refused, Rejected

_PARSER: Any = aggregate._Parser({})  # type: ignore[no-untyped-call]
_ON_DECIMALS = {"$add", "$subtract", "$multiply", "$divide"}
_MANY = range(1, 1000)


@dataclass(frozen=True)
class Operator:
    """With `types`, a null operand makes the result null, and one of another type is an error."""

    compute: Callable[..., Any]
    arity: range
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


def _mongomock(name: str, *operands: Any) -> Any:
    literals = [{"$literal": value} for value in operands]
    bare = len(literals) == 1 and name not in ("$add", "$multiply", "$concat", "$concatArrays")
    try:
        return _PARSER.parse({name: literals[0] if bare else literals})
    except KeyError:
        return MISSING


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
        return math.copysign(_mongomock(name, *numbers), numbers[0]) if finite else numbers[0]
    if name == "$mod" and float not in map(type, numbers):
        return arithmetic(remainder, list(numbers))
    if name == "$pow" and float not in map(type, numbers):
        if not 0 <= numbers[1] < 64:
            raise Refused("$pow with a negative or huge whole exponent")
        return arithmetic(pow, list(numbers))
    if name == "$add":  # Python's sum() compensates for rounding from 3.12 on; MongoDB doesn't.
        return arithmetic(lambda *terms: reduce(operator.add, terms, 0), list(numbers))
    return arithmetic(partial(_mongomock, name), list(numbers))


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
    return aggregate._merge_objects_operation(values)  # type: ignore[no-untyped-call]


def _size(array: Any) -> int:
    if not isinstance(array, list):
        raise Rejected(17124, f"The argument to $size must be an array, not of type {kind(array)}")
    return len(array)


def _contains(value: Any, array: Any) -> bool:
    if not isinstance(array, list):
        raise Rejected(40081, "$in requires an array as a second argument")
    return rank(value) in map(rank, array)


def _item(array: list[Any], at: Any) -> Any:
    return _mongomock("$arrayElemAt", array, whole(at, "an array index"))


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
    return str(_mongomock("$toString", int(value) if type(value) is Int64 else value))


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


def _or_null(compute: Callable[[Any], Any]) -> Operator:
    return Operator(lambda value: None if nullish(value) else compute(value), _exactly(1))


def _comparison(name: str) -> Operator:
    def compare(left: Any, right: Any) -> Any:
        sign = (rank(left) > rank(right)) - (rank(left) < rank(right))
        return sign if name == "$cmp" else _mongomock(name, sign, 0)

    return Operator(compare, _exactly(2))


def _over_operands(summarise: Callable[[list[Any]], Any]) -> Operator:
    """An accumulator used as an expression takes several operands, or one that is an array."""
    return Operator(
        lambda *v: summarise(v[0] if len(v) == 1 and isinstance(v[0], list) else list(v)), _MANY
    )


def _exactly(count: int) -> range:
    return range(count, count + 1)


SUMMARIES: dict[str, Callable[[list[Any]], Any]] = {
    "$sum": partial(_sum, exact=True),
    "$avg": partial(_average, exact=True),
    "$min": lambda values: min((v for v in values if not nullish(v)), key=rank, default=None),
    "$max": lambda values: max((v for v in values if not nullish(v)), key=rank, default=None),
    "$mergeObjects": lambda values: _merge(*values),
}

_ARRAY, _STRING = ("array",), ("string",)
_DATE_PARTS = "$year $month $week $dayOfYear $dayOfMonth $dayOfWeek $hour $minute $second"
OPERATORS: dict[str, Operator] = {
    **{name: _over_operands(summarise) for name, summarise in SUMMARIES.items()},
    "$sum": _over_operands(_sum),
    "$avg": _over_operands(_average),
    **{name: _comparison(name) for name in ("$eq", "$ne", "$gt", "$gte", "$lt", "$lte", "$cmp")},
    **{
        name: Operator(partial(_numeric, name), _exactly(count), (NUMERIC,))
        for count, names in [(1, "$abs $ceil $floor $sqrt"), (2, "$divide $mod $pow")]
        for name in names.split()
    },
    "$add": Operator(_add, _MANY, ((*NUMERIC, "date"),)),
    "$subtract": Operator(_subtract, _exactly(2), ((*NUMERIC, "date"),)),
    "$multiply": Operator(partial(_numeric, "$multiply"), _MANY, (NUMERIC,)),
    "$round": Operator(partial(_round, decimal.ROUND_HALF_EVEN), range(1, 3), (NUMERIC,)),
    "$trunc": Operator(partial(_round, decimal.ROUND_DOWN), range(1, 3), (NUMERIC,)),
    "$not": Operator(lambda value: not truthy(value), _exactly(1)),
    "$in": Operator(_contains, _exactly(2)),
    "$size": Operator(_size, _exactly(1)),
    "$arrayElemAt": Operator(_item, _exactly(2), (_ARRAY, NUMERIC)),
    "$first": Operator(partial(_item, at=0), _exactly(1), (_ARRAY,)),
    "$last": Operator(partial(_item, at=-1), _exactly(1), (_ARRAY,)),
    "$slice": Operator(slice_of, range(2, 4), (_ARRAY, NUMERIC)),
    "$concatArrays": Operator(partial(_mongomock, "$concatArrays"), _MANY, (_ARRAY,)),
    "$setUnion": Operator(
        lambda *arrays: sorted(unique(v for a in arrays for v in a), key=rank), _MANY, (_ARRAY,)
    ),
    "$objectToArray": Operator(partial(_mongomock, "$objectToArray"), _exactly(1), (("object",),)),
    "$concat": Operator(partial(_mongomock, "$concat"), _MANY, (_STRING,)),
    "$split": Operator(partial(_mongomock, "$split"), _exactly(2), (_STRING,)),
    # MongoDB changes the case of ASCII letters only, as bytes do.
    "$toLower": Operator(lambda value: _text(value).encode().lower().decode(), _exactly(1)),
    "$toUpper": Operator(lambda value: _text(value).encode().upper().decode(), _exactly(1)),
    "$substr": Operator(partial(_substring, True), _exactly(3)),
    "$substrCP": Operator(partial(_substring, False), _exactly(3)),
    "$strLenCP": Operator(_length, _exactly(1)),
    "$toString": _or_null(_to_string),
    "$toInt": _or_null(partial(_to_number, int)),
    "$toLong": _or_null(partial(_to_number, Int64)),
    "$toDouble": _or_null(partial(_to_number, float)),
    "$toBool": _or_null(truthy),
    "$type": Operator(kind, _exactly(1)),
    "$isArray": Operator(lambda value: isinstance(value, list), _exactly(1)),
    "$isNumber": Operator(lambda value: type(value) in NUMBER, _exactly(1)),
    **{
        name: Operator(partial(_mongomock, name), _exactly(1), (("date",),))
        for name in _DATE_PARTS.split()
    },
}
