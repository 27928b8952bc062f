"""Checks of what the agent said."""

import re
from decimal import Decimal
from numbers import Integral
from typing import Any

from sandbox._shapes import fields_of, is_rows
from sandbox.scoring._check import (
    Ready,
    ReadyCheck,
    as_decimal,
    gold,
    require_finished,
    require_gold,
    same,
)
from sandbox.scoring._prose import has_words, json_block, numbers_in, plain
from sandbox.scoring._run import Run, Verdict
from sandbox.scoring._spelling import label

_NUMERAL = re.compile(r"-?(?:0|[1-9][0-9]{0,2}(?:,[0-9]{3})+|[1-9][0-9]*)(?:\.[0-9]+)?")


def answer_has(*values: Any, tolerance: float | None = None) -> ReadyCheck:
    """The answer holds each of `values`: a number, a text or a compiled pattern.

    A number matches however it is written, to within `tolerance`: 2075 is in "2,075 runs" but not
    in "12075". A text matches whole words, whatever the case and spacing, and a last word in lower
    case may end in -s, -ed or -ing. From six letters it is a stem: "cancel" is in "cancellation".
    """
    _require_values("answer_has", values, tolerance)
    return Ready("answer_has", _answer_has, values, {"tolerance": tolerance})


def answer_lacks(*values: Any, tolerance: float | None = None) -> ReadyCheck:
    """The answer holds none of `values`, which match as they do in `answer_has`.

    A text is also found at the start of a longer word, so "err" rules out "error".
    """
    _require_values("answer_lacks", values, tolerance)
    return Ready("answer_lacks", _answer_lacks, values, {"tolerance": tolerance})


def answer_json(path: str, expected: Any, *, tolerance: float | None = None) -> ReadyCheck:
    """The answer's last JSON block has `expected` at `path`, such as `"batting.runs"`.

    A number in the path indexes a list, and `""` is the whole block. An answer that is already a
    dict or a record is its own block.
    """
    if not isinstance(path, str):
        raise TypeError(f'answer_json takes a path first, such as "totals.runs", not {path!r}.')
    require_gold(expected)
    _require_tolerance(tolerance)
    return Ready("answer_json", _answer_json, (path, expected), {"tolerance": tolerance})


def _require_values(name: str, values: tuple[Any, ...], tolerance: float | None) -> None:
    if not values:
        raise TypeError(f"{name} takes at least one number, text or compiled pattern.")
    require_gold(*values)
    _require_tolerance(tolerance)
    for value in values:
        if not callable(value):
            _findable(value)


def _require_tolerance(tolerance: Any) -> None:
    if tolerance is not None and not (_is_number(tolerance) and tolerance >= 0):
        raise ValueError(f"tolerance= takes a number, 0 or more, not {tolerance!r}.")


def _findable(value: Any) -> Any:
    if (
        _is_number(value)
        or isinstance(value, re.Pattern)
        or (isinstance(value, str) and plain(value))
    ):
        return value
    raise TypeError(
        f"An answer can't be searched for {value!r}. Give numbers, texts that are not blank or "
        "compiled patterns, each as an argument of its own."
    )


def _answer_has(run: Run, *values: Any, tolerance: float | None) -> Verdict:
    found, absent = _search(run.answer, values, tolerance, whole=True)
    if absent:
        return Verdict(False, f"the answer lacks {_listed(absent)}")
    return Verdict(True, f"the answer has {_listed(found)}")


def _answer_lacks(run: Run, *values: Any, tolerance: float | None) -> Verdict:
    found, absent = _search(run.answer, values, tolerance, whole=False)
    if found:
        return Verdict(False, f"the answer has {_listed(found)}")
    return Verdict(True, f"the answer lacks {_listed(absent)}")


def _search(
    answer: Any, values: tuple[Any, ...], tolerance: float | None, *, whole: bool
) -> tuple[list[Any], list[Any]]:
    text, found, absent = _text(answer), list[Any](), list[Any]()
    for value in map(gold, values):
        (found if _holds(text, _findable(value), tolerance, whole) else absent).append(value)
    return found, absent


def _text(answer: Any) -> str:
    """Any answer as text. In data, only the values are what the agent said."""
    require_finished(answer)
    if answer is None:
        return ""
    if (fields := fields_of(answer)) is not None:
        answer = list(fields.values())
    return "\n".join(map(_text, answer)) if is_rows(answer) else str(answer)


def _listed(values: list[Any]) -> str:
    return ", ".join(f"/{v.pattern}/" if isinstance(v, re.Pattern) else label(v) for v in values)


def _holds(text: str, value: Any, tolerance: float | None, whole: bool) -> bool:
    if isinstance(value, re.Pattern):
        return value.search(text) is not None
    if isinstance(value, str):
        if not _NUMERAL.fullmatch(value):
            return has_words(text, value, whole=whole)
        value = Decimal(value.replace(",", ""))  # a case file may quote its numbers
    return any(_close(number, value, tolerance) for number in numbers_in(text))


def _is_number(value: Any) -> bool:
    numeric = isinstance(value, Integral | float | Decimal) and not isinstance(value, bool)
    return numeric and as_decimal(value).is_finite()


def _close(found: Any, expected: Any, tolerance: float | None) -> bool:
    middle, reach = as_decimal(expected), as_decimal(tolerance or 0)
    if not reach:
        return as_decimal(found) == middle
    return middle - reach <= as_decimal(found) <= middle + reach


def _answer_json(run: Run, path: str, expected: Any, tolerance: float | None) -> Verdict:
    expected, found, name = gold(expected), run.answer, path or "the JSON block"
    require_finished(found)
    if found is None or isinstance(found, str):
        try:
            found = json_block(found or "")
        except ValueError as error:
            return Verdict(False, str(error))
    try:
        for part in path.split(".") if path else ():
            found = _part(found, part)
    except LookupError:
        return Verdict(False, f"the answer's JSON block has no {path}")
    numbers = _is_number(found) and _is_number(expected)
    if _close(found, expected, tolerance) if numbers else same(found, expected):
        return Verdict(True, f"{name} is {label(found)}")
    return Verdict(False, f"{name} is {label(found)}, not {label(expected)}")


def _part(value: Any, part: str) -> Any:
    if isinstance(value, list | tuple) and re.fullmatch(r"-?\d+", part):
        return value[int(part)]
    return (fields_of(value) or {})[part]
