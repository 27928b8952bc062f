"""The fault that holds a result to a budget."""

import enum
import json
import operator
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from sandbox._calls import CUT_MARKER, Cut, Outcome
from sandbox._errors import SandboxError
from sandbox._shapes import fields_of, from_json_text, is_rows, with_fields
from sandbox.faults._fault import Fault, Target, code, require_function


@dataclass(frozen=True, repr=False)
class _CutText(Fault):
    unit: Literal["chars", "bytes", "tokens"]
    budget: int
    size: Callable[[str], int]

    def _apply(self, outcome: Outcome, target: Target) -> Outcome:
        if outcome.error is not None and not target.stream:
            return outcome
        result = _joined(outcome.result) if target.stream else outcome.result
        binary = isinstance(result, bytes | bytearray)
        text = result.decode(errors="surrogateescape") if binary else _text(result)
        size = _binary_size if binary and self.unit == "bytes" else self.size
        total = size(text)
        if total <= self.budget:
            return outcome
        marker = self._longest(CUT_MARKER, "", size)
        kept = self._longest(text, marker, size)
        seen = (kept + marker).encode(errors="surrogateescape") if binary else kept + marker
        shown = size(kept) if kept else 0  # a tokenizer may count a token for no text
        return _with_cut(outcome, [seen] if target.stream else seen, Cut(self.unit, total, shown))

    def _longest(self, text: str, ending: str, size: Callable[[str], int]) -> str:
        """The longest start of `text` that fits with `ending`. It never splits a character."""
        ends = range(1, len(text) + 1)
        return text[: bisect_right(ends, self.budget, key=lambda end: size(text[:end] + ending))]


@dataclass(frozen=True, repr=False)
class _CutItems(Fault):
    budget: int

    def _apply(self, outcome: Outcome, target: Target) -> Outcome:
        lengths: list[int] = []
        parsed = from_json_text(outcome.result)
        result = self._cut(outcome.result if parsed is None else parsed, lengths)
        cut = Cut("items", sum(lengths), sum(min(length, self.budget) for length in lengths))
        if not cut.unseen:
            return outcome
        return _with_cut(outcome, result if parsed is None else _text(result), cut)

    def _cut(self, value: Any, lengths: list[int]) -> Any:
        if is_rows(value):
            lengths.append(len(value))
            return type(value)(_in_order(value)[: self.budget])
        if (fields := fields_of(value)) is None:
            return value
        return with_fields(value, {name: self._cut(item, lengths) for name, item in fields.items()})


def truncate(
    chars: int | None = None,
    *,
    bytes: int | None = None,
    tokens: int | None = None,
    count: Callable[[str], int] | None = None,
    items: int | None = None,
) -> Fault:
    """Hold the result to one budget. A result that fits is untouched.

    `chars`, `bytes` (UTF-8) and `tokens` (by your `count`) cut its text, marker included. `items`
    keeps its shape and drops rows. `Step.cut` says how much the agent did not see.
    """
    budgets = {"chars": chars, "bytes": bytes, "tokens": tokens, "items": items}
    given = [budget for budget in budgets.values() if budget is not None]
    if len(given) != 1 or type(budget := given[0]) is not int or budget < 0:
        raise ValueError("truncate takes one of chars=, bytes=, tokens= or items=, 0 or more.")
    if (tokens is None) != (count is None):
        raise ValueError("tokens= and count= go together: count(text) gives a number of tokens.")
    typed = code(**budgets, count=count)
    if items is not None:
        return _CutItems("truncate", typed, budget)
    if count is not None:
        require_function("count=", count)
        return _CutText("truncate", typed, "tokens", budget, partial(_tokens, count))
    if bytes is not None:
        return _CutText("truncate", typed, "bytes", budget, _utf8_size)
    return _CutText("truncate", typed, "chars", budget, len)


def _with_cut(outcome: Outcome, result: Any, cut: Cut) -> Outcome:
    if outcome.cut and outcome.cut.unit == cut.unit:  # what an earlier budget hid stays unseen
        cut = replace(cut, total=outcome.cut.total)
    return replace(outcome, result=result, cut=cut)


def _tokens(count: Callable[[str], int], text: str) -> int:
    try:
        return operator.index(count(text))
    except Exception as error:  # the agent would take it for the tool's own
        raise SandboxError(
            f"faults.truncate({code(count=count)}) could not count a text: {error!r}. count= must "
            "give a whole number, as lambda text: len(encode(text)) does."
        ) from error


def _binary_size(text: str) -> int:
    return len(text.encode(errors="surrogateescape"))


def _utf8_size(text: str) -> int:
    return len(text.encode(errors="surrogatepass"))


def _joined(items: list[Any]) -> Any:
    """A stream of text or of bytes is measured as one."""
    for nothing in "", b"":
        if all(isinstance(item, type(nothing)) for item in items):
            return nothing.join(items)
    return items


def _text(result: Any) -> str:
    """The result as a model would be shown it."""
    if isinstance(result, str):
        return result
    try:
        return json.dumps(result, ensure_ascii=False, default=_jsonable)
    except (TypeError, ValueError):  # keys that JSON lacks, or a cycle
        return str(result)


def _jsonable(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if is_rows(value):
        return _in_order(value)
    return str(value) if (fields := fields_of(value)) is None else fields


def _in_order(rows: Any) -> list[Any]:
    # A set's own order changes from process to process.
    return sorted(rows, key=repr) if isinstance(rows, set | frozenset) else list(rows)
