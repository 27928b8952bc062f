"""Checks of what the agent said."""

import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from numbers import Integral
from typing import Any

from sandbox._shapes import fields_of, is_rows
from sandbox.scoring._check import Ready, as_decimal, gold, require_gold, same, spoken
from sandbox.scoring._prose import has_number, has_words, json_block, plain, without_thinking
from sandbox.scoring._run import BadCheck, Run, Said, Verdict
from sandbox.scoring._spelling import label

_ROLES = ("assistant", "user", "system")
_TAG = re.compile(r"(?<!\?P)(?<!\?)</?[a-zA-Z|]")
_NUMERAL = re.compile(r"-?(?:0|[1-9][0-9]{0,2}(?:,[0-9]{3})+|[1-9][0-9]*)(?:\.[0-9]+)?")


def answer_has(*values: Any, tolerance: float | None = None) -> Ready:
    """The answer holds each of `values`: a number, a text or a compiled pattern.

    A number matches however it is written, to within `tolerance`: 2075 is in "2,075 runs" but not
    in "12075". A text matches whole words, whatever the case and spacing, and a last word in lower
    case may end in -s, -ed or -ing. From six letters it is a stem: "cancel" is in "cancellation".

    Only what was said counts: not a model's reasoning, nor a number or a text right behind a
    denial, as in "not refunded". A pattern is found whether or not it is denied.
    """
    return _ready("answer_has", _answer_has, values, tolerance=_tolerance(tolerance))


def answer_lacks(*values: Any, tolerance: float | None = None) -> Ready:
    """The answer holds none of `values`, which match as they do in `answer_has`.

    A text is also found at the start of a longer word, so "err" rules out "error", and a
    value counts even where it is denied.
    """
    return _ready("answer_lacks", _answer_lacks, values, tolerance=_tolerance(tolerance))


def answer_json(path: str, expected: Any, *, tolerance: float | None = None) -> Ready:
    """The answer's last JSON block has `expected` at `path`, such as `"batting.runs"`.

    A number in the path indexes a list, and `""` is the whole block. An answer that is already a
    dict or a record is its own block.
    """
    if not isinstance(path, str):
        raise TypeError(f'answer_json takes a path first, such as "totals.runs", not {path!r}.')
    require_gold(expected)
    return Ready(
        "answer_json", _answer_json, (path, expected), {"tolerance": _tolerance(tolerance)}
    )


def said(*values: Any, role: str = "assistant") -> Ready:
    """Some message from `role` holds all of `values`, which match as they do in `answer_has`.

    It takes part in `after`, so "confirmed before booking" is two checkpoints.
    """
    if role not in _ROLES:
        raise ValueError(f"role= is one of {', '.join(_ROLES)}, not {role!r}.")
    return _ready("said", _said, values, role=role)


def _ready(
    name: str, decide: Callable[..., Verdict], values: tuple[Any, ...], **named: Any
) -> Ready:
    if not values:
        raise TypeError(f"{name} takes at least one number, text or compiled pattern.")
    require_gold(*values)
    _findables(value for value in values if not callable(value))
    return Ready(name, decide, values, named)


def _tolerance(tolerance: float | None) -> float | None:
    if tolerance is not None and not (_is_number(tolerance) and tolerance >= 0):
        raise ValueError(f"tolerance= takes a number, 0 or more, not {tolerance!r}.")
    return tolerance


def _findables(values: Iterable[Any]) -> list[Any]:
    for value in (found := list(map(gold, values))):
        is_text = isinstance(value, str) and (plain(value) or _TAG.search(value))
        if not (is_text or _is_number(value) or isinstance(value, re.Pattern)):
            raise TypeError(
                f"An answer can't be searched for {value!r}. Give numbers, texts that are not "
                "blank or compiled patterns, each as an argument of its own."
            )
    return found


def _answer_has(run: Run, *values: Any, tolerance: float | None) -> Verdict:
    text, wanted = _text(run.answer), _findables(values)
    absent = [value for value in wanted if not _holds(text, value, tolerance)]
    if not absent:
        return Verdict(True, f"the answer has {_listed(wanted)}")
    denied = all(_holds(text, value, tolerance, asserted=False) for value in absent)
    return Verdict(False, f"the answer {'denies' if denied else 'lacks'} {_listed(absent)}")


def _answer_lacks(run: Run, *values: Any, tolerance: float | None) -> Verdict:
    text, unwanted = _text(run.answer), _findables(values)
    if found := [v for v in unwanted if _holds(text, v, tolerance, whole=False, asserted=False)]:
        return Verdict(False, f"the answer has {_listed(found)}")
    return Verdict(True, f"the answer lacks {_listed(unwanted)}")


def _said(run: Run, *values: Any, role: str) -> Verdict:
    if not run.messages:
        raise BadCheck(
            "checks.said needs the run's messages. Return Reply(answer, messages=...), or pass "
            "chain.score(..., messages=...)."
        )
    wanted = _findables(values)
    found = [
        (number, message)
        for number, message in enumerate(run.messages)
        if message.role == role and all(_holds(message.text, value, None) for value in wanted)
    ]
    if not found:
        return Verdict(False, f"the {role} never said {_listed(wanted)}")
    allowed = (
        number
        for number, message in found
        if number >= run._first_message and (message.step is None or message.step >= run.start)
    )
    return Said(True, f"the {role} said {_listed(wanted)}", message=next(allowed, found[-1][0]))


def _text(answer: Any) -> str:
    """Any answer as text. In data, only the values are what the agent said."""
    if (answer := spoken(answer)) is None:
        return ""
    if (fields := fields_of(answer)) is not None:
        answer = list(fields.values())
    return "\n".join(map(_text, answer)) if is_rows(answer) else str(answer)


def _listed(values: list[Any]) -> str:
    return ", ".join(f"/{v.pattern}/" if isinstance(v, re.Pattern) else label(v) for v in values)


def _holds(
    text: str, value: Any, tolerance: float | None, *, whole: bool = True, asserted: bool = True
) -> bool:
    if _TAG.search(str(getattr(value, "pattern", value))):  # the markup itself is what is sought
        value = value if isinstance(value, re.Pattern) else re.compile(f"(?i){re.escape(value)}")
    else:
        text = without_thinking(text)
    if isinstance(value, re.Pattern):
        return value.search(text) is not None
    if isinstance(value, str):
        if not _NUMERAL.fullmatch(value):
            return has_words(text, value, whole=whole, asserted=asserted)
        value = Decimal(value.replace(",", ""))  # a case file may quote its numbers
    return has_number(text, lambda number: _close(number, value, tolerance), asserted=asserted)


def _is_number(value: Any) -> bool:
    numeric = isinstance(value, Integral | float | Decimal) and not isinstance(value, bool)
    return numeric and as_decimal(value).is_finite()


def _close(found: Any, expected: Any, tolerance: float | None) -> bool:
    number, middle, reach = map(as_decimal, (found, expected, tolerance or 0))
    return middle - reach <= number <= middle + reach if reach else number == middle


def _answer_json(run: Run, path: str, expected: Any, tolerance: float | None) -> Verdict:
    expected, found, name = gold(expected), spoken(run.answer), path or "the JSON block"
    if found is None or isinstance(found, str):
        try:
            found = json_block(without_thinking(found or ""))
        except ValueError as error:
            return Verdict(False, str(error))
    run._redact(found)  # so that a secret in it is known when the reason is redacted
    try:
        for part in path.split(".") if path else ():
            is_index = isinstance(found, list | tuple) and re.fullmatch(r"-?\d+", part)
            found = found[int(part)] if is_index else (fields_of(found) or {})[part]
    except LookupError:
        return Verdict(False, f"the answer's JSON block has no {path}")
    numbers = _is_number(found) and _is_number(expected)
    if _close(found, expected, tolerance) if numbers else same(found, expected):
        return Verdict(True, f"{name} is {label(found)}")
    return Verdict(False, f"{name} is {label(found)}, not {label(expected)}")
