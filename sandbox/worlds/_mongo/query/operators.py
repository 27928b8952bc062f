"""The expression operators that are functions of their operands' values."""

import decimal
import json
import math
import operator
import re
from collections.abc import Callable
from datetime import timedelta
from functools import partial, reduce
from typing import Any

from bson import Decimal128, Int64, ObjectId

from sandbox.worlds._mongo.query import Refused, Rejected, values
from sandbox.worlds._mongo.query.values import NUMBER, arithmetic, kind, nullish, rank, whole

Compute = Callable[..., Any]


class Operator:
    """`signature` has a word for each operand: its types, then "?" if optional or "+" if repeated.

    A null operand makes the result null, but where its word is "any". "some" is any other type.
    """

    def __init__(self, signature: str, compute: Compute) -> None:
        self._compute, self._last = compute, signature[-1]
        spelled = signature.replace("number", "real|decimal").replace("real", "int|long|double")
        self._types = [word.split("|") for word in spelled.rstrip("?+").split()]

    def takes(self, count: int) -> bool:
        extra = count - len(self._types)
        return extra == 0 or (extra, self._last) == (-1, "?") or (extra > 0 and self._last == "+")

    def apply(self, name: str, operands: list[Any]) -> Any:
        null = self._types[0] != ["any"] and any(map(nullish, operands))
        for at, value in enumerate(operands):
            types = self._types[min(at, len(self._types) - 1)]
            if not (types[0] in ("any", "some") or nullish(value) or kind(value) in types):
                if null or type(value) is ObjectId or (type(value) in NUMBER and "int" in types):
                    raise Refused(f"{name} on a value of type {kind(value)}")
                raise Rejected(14, f"{name} does not support a value of type {kind(value)}")
        try:
            return None if null else self._compute(*operands)
        except (ArithmeticError, ValueError):
            raise Refused(f"{name} on {operands!r:.100}") from None


def _needs(holds: bool, code: int, message: str) -> bool:
    if not holds:
        raise Rejected(code, message)
    return True


def _add(*terms: Any) -> Any:
    dates = [term for term in terms if kind(term) == "date"]
    if not dates:  # Python's sum() compensates for rounding from 3.12 on; MongoDB doesn't.
        return arithmetic(lambda *numbers: reduce(operator.add, numbers, 0), *terms)
    if len(dates) > 1 or not {"int", "long", "date"}.issuperset(map(kind, terms)):
        raise Refused("adding anything but whole milliseconds to a date")
    return dates[0] + timedelta(milliseconds=sum(term for term in terms if term is not dates[0]))


def _subtract(left: Any, right: Any) -> Any:
    if kind(right) == "date":
        _needs(kind(left) == "date", 14, "can't $subtract a date from a number")
        return Int64((left - right) // timedelta(milliseconds=1))
    if kind(left) == "date":
        return _add(left, _multiply(right, -1))
    return arithmetic(operator.sub, left, right)


def _multiply(*factors: Any) -> Any:
    to = float if float in map(type, factors) else operator.pos  # Python stays exact for longer
    return arithmetic(lambda *numbers: math.prod(map(to, numbers)), *factors)


def _divide(*pair: Any) -> Any:
    _needs(values.truthy(pair[1]), 2, "can't $divide by zero")
    numbers = pair if Decimal128 in map(type, pair) else map(float, pair)
    return arithmetic(operator.truediv, *numbers)


def _mod(*pair: Any) -> Any:
    _needs(pair[1] != 0, 2, "can't $mod by zero")
    return arithmetic(math.fmod if float in map(type, pair) else values.remainder, *pair)


def _pow(*pair: Any) -> Any:
    if float not in map(type, pair) and not 0 <= pair[1] < 64:
        raise Refused("$pow with a negative or huge whole exponent")
    return arithmetic(math.pow if float in map(type, pair) else pow, *pair)


def _to_whole(step: Compute, number: Any) -> Any:
    is_fraction = type(number) is float and math.isfinite(number)
    return math.copysign(step(number), number) if is_fraction else number


def _round(rounding: str, number: Any, places: Any = 0) -> Any:
    if not -20 < whole(places, "a number of places") < 20:
        raise Refused(f"rounding to {places} places")
    exact = number.to_decimal() if type(number) is Decimal128 else decimal.Decimal(number)
    if not exact.is_finite():
        return number
    context = decimal.Context(prec=34, rounding=rounding)
    step = decimal.Decimal(f"1e{-int(places)}")
    return type(number)(context.quantize(context.create_decimal(exact), step))


def _sum(items: list[Any], *, exact: bool = True) -> Any:
    """On doubles, a group's is usually exact, and an expression's a last digit off."""
    numbers = [item for item in items if type(item) in NUMBER]
    if float not in map(type, numbers):
        return _add(*numbers)
    exact = exact or not all(abs(n) < 2**31 for n in numbers if type(n) is not Decimal128)
    return arithmetic(lambda *terms: (math.fsum if exact else _carried_sum)(terms), *numbers)


def _carried_sum(numbers: Any) -> float:
    """MongoDB carries each rounding error forward, and drops the last. It adds a long in halves."""
    high = low = 0.0
    for term in values.spread([n, 0] if type(n) is Int64 else n for n in numbers):
        carried = term + low
        added = high + carried
        taken = added - high
        low = low - (carried - term) + ((high - (added - taken)) + (carried - taken))
        high = added
    return high


def _average(items: list[Any], *, exact: bool = True) -> Any:
    count = sum(type(item) in NUMBER for item in items)
    return _divide(_sum(items, exact=exact), count) if count else None


def _merge(items: list[Any]) -> Any:
    docs = [item for item in items if not nullish(item)]
    _needs(all(type(doc) is dict for doc in docs), 40400, "$mergeObjects requires object inputs")
    return {key: value for doc in docs for key, value in doc.items()}


def _size(array: Any) -> int:
    message = f"The argument to $size must be an array, not of type {kind(array)}"
    return _needs(type(array) is list, 17124, message) and len(array)


def _contains(value: Any, array: Any) -> bool:
    _needs(type(array) is list, 40081, "$in requires an array as a second argument")
    return rank(value) in map(rank, array)


def _length(text: Any) -> int:
    return _needs(type(text) is str, 34471, "$strLenCP requires a string argument") and len(text)


def _item(array: list[Any], at: Any) -> Any:
    is_inside = -len(array) <= whole(at, "an array index") < len(array)
    return array[int(at)] if is_inside else values.MISSING


def slice_of(array: list[Any], *bounds: Any) -> list[Any]:
    """`$slice`, given a count, or a start and a count."""
    *start, count = (whole(bound, "an argument of $slice") for bound in bounds)
    if not start:
        return array[count:] if count < 0 else array[:count]
    if count <= 0:
        raise Refused("a $slice from a start whose count is not positive")
    return array[start[0] :][:count]


def _text(value: Any) -> str:
    if kind(value) not in ("missing", "null", "string", "int", "long"):
        raise Refused(f"a string operator on a value of type {kind(value)}")
    return "" if nullish(value) else _to_string(value)


def _substring(in_bytes: bool, value: Any, start: Any, count: Any) -> str:
    text, start, count = _text(value), whole(start, "a start"), whole(count, "a length")
    if start < 0 or count < 0 or (in_bytes and not text.isascii()):
        raise Refused("$substr on non-ASCII text or with a negative argument")
    return text[start : start + count]


def _to_string(value: Any) -> str:
    match kind(value):
        case "date":
            return f"{value.isoformat(timespec='milliseconds')}Z"
        case "double" if value == 0 or 1e-4 <= abs(value) < 1e15:
            return repr(value).removesuffix(".0")
        case "bool" | "int" | "long":
            return json.dumps(value)
        case "string" | "objectId" | "decimal":
            return str(value)
    raise Refused(f"$toString on {value!r}")


def _to_number(to: type, value: Any) -> Any:
    form = r"-?[0-9]+(\.[0-9]+)?" if to is float else "-?[0-9]+"
    if type(value) in (bool, *NUMBER) or (type(value) is str and re.fullmatch(form, value)):
        number = value.to_decimal() if type(value) is Decimal128 else value
        if to is float or abs(float(number)) < (2**31 if to is int else 2**63):
            return to(number)
    raise Refused(f"converting {value!r} to a number")


def _compare(order: Compute, left: Any, right: Any) -> Any:
    return order(rank(left), rank(right))


def _over(summarise: Compute, *operands: Any) -> Any:
    """An accumulator used as an expression takes several operands, or one that is an array."""
    return summarise(values.spread(operands) if len(operands) == 1 else operands)


ORDERS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
SUMMARIES: dict[str, Compute] = {
    "$sum": _sum,
    "$avg": _average,
    "$min": lambda items: min((v for v in items if not nullish(v)), key=rank, default=None),
    "$max": lambda items: max((v for v in items if not nullish(v)), key=rank, default=None),
    "$mergeObjects": _merge,
}
_COMPARISONS = ORDERS | {
    "$eq": operator.eq,
    "$ne": operator.ne,
    "$cmp": lambda a, b: (a > b) - (a < b),
}
_DATE_PARTS = {
    "$year": "%Y",
    "$month": "%m",
    "$week": "%U",
    "$dayOfYear": "%j",
    "$dayOfMonth": "%d",
}
_DATE_PARTS |= {"$hour": "%H", "$minute": "%M", "$second": "%S"}
OPERATORS = {
    **{name: Operator("any any", partial(_compare, order)) for name, order in _COMPARISONS.items()},
    **{name: Operator("any+", partial(_over, summarise)) for name, summarise in SUMMARIES.items()},
    "$sum": Operator("any+", partial(_over, partial(_sum, exact=False))),
    "$avg": Operator("any+", partial(_over, partial(_average, exact=False))),
    "$add": Operator("number|date+", _add),
    "$subtract": Operator("number|date number|date", _subtract),
    "$multiply": Operator("number+", _multiply),
    "$divide": Operator("number number", _divide),
    "$mod": Operator("real real", _mod),
    "$pow": Operator("real real", _pow),
    "$abs": Operator("real", partial(arithmetic, abs)),
    "$sqrt": Operator("real", math.sqrt),
    "$ceil": Operator("real", partial(_to_whole, math.ceil)),
    "$floor": Operator("real", partial(_to_whole, math.floor)),
    "$round": Operator("number number?", partial(_round, decimal.ROUND_HALF_EVEN)),
    "$trunc": Operator("number number?", partial(_round, decimal.ROUND_DOWN)),
    "$not": Operator("any", lambda value: not values.truthy(value)),
    "$in": Operator("any any", _contains),
    "$size": Operator("any", _size),
    "$arrayElemAt": Operator("array number", _item),
    "$first": Operator("array", partial(_item, at=0)),
    "$last": Operator("array", partial(_item, at=-1)),
    "$slice": Operator("array number number?", slice_of),
    "$concatArrays": Operator("array+", lambda *arrays: values.spread(arrays)),
    "$setUnion": Operator("array+", lambda *of: sorted(values.unique(values.spread(of)), key=rank)),
    "$objectToArray": Operator("object", lambda doc: [{"k": k, "v": v} for k, v in doc.items()]),
    "$concat": Operator("string+", lambda *texts: "".join(texts)),
    "$split": Operator("string string", str.split),
    # MongoDB changes the case of ASCII letters only, as bytes do.
    "$toLower": Operator("any", lambda value: _text(value).encode().lower().decode()),
    "$toUpper": Operator("any", lambda value: _text(value).encode().upper().decode()),
    "$substr": Operator("any any any", partial(_substring, True)),
    "$substrCP": Operator("any any any", partial(_substring, False)),
    "$strLenCP": Operator("any", _length),
    "$toString": Operator("some", _to_string),
    "$toInt": Operator("some", partial(_to_number, int)),
    "$toLong": Operator("some", partial(_to_number, Int64)),
    "$toDouble": Operator("some", partial(_to_number, float)),
    "$toBool": Operator("some", values.truthy),
    "$type": Operator("any", kind),
    "$isArray": Operator("any", lambda value: isinstance(value, list)),
    "$isNumber": Operator("any", lambda value: type(value) in NUMBER),
    "$dayOfWeek": Operator("date", lambda date: date.isoweekday() % 7 + 1),
    **{
        name: Operator("date", partial(lambda code, date: int(date.strftime(code)), code))
        for name, code in _DATE_PARTS.items()
    },
}
