"""Users' values and our figures, as text."""

import re
from collections.abc import Mapping
from typing import Any

from sandbox._trace.saved import SavedError
from sandbox._values.calls import Step
from sandbox.suite._gate import GateResult
from sandbox.suite._summary import Summary

LONGEST_VALUE = 10_000

OUTCOME_WORDS = {
    "correct": "correct",
    "wrong": "confidently wrong",
    "abstained": "abstained",
    "error": "error",
    "miss": "miss",
    "broken": "broken",
}

# What steers a terminal, reorders text, or can't be in XML or UTF-8.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str, *, line: bool = False) -> str:
    text = text.replace("\n", "\\n") if line else text
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def clip(text: str, limit: int = LONGEST_VALUE) -> str:
    return (
        text if len(text) <= limit else f"{text[:limit]}… [{len(text) - limit:,} more characters]"
    )


def shown(value: Any) -> str:
    """Text as it is, and anything else as Python prints it, with a long list one item a line."""
    if isinstance(value, str) and value.strip():
        return clip(value)
    text = repr(value)
    if len(text) > 160 and type(value) is list:
        text = "[" + ",\n ".join(map(repr, value)) + "]"
    return clip(text)


def arguments(args: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={clip(repr(value), 1000)}" for name, value in args.items())


def ending(step: Step) -> str:
    """A step's error, its result, or for a stream that failed both."""
    if step.error is None:
        return shown(step.result)
    kind = "" if isinstance(step.error, SavedError) else f"{type(step.error).__name__}: "
    error = clip(f"{kind}{step.error}")
    return error if step.result is None else f"{shown(step.result)}\n{error}"


def percent(share: float) -> str:
    # Rounding must not show a run with a failure as 100%.
    return f"{min(share, 0.999) if share < 1 else share:.1%}"


def interval(summary: Summary) -> str:
    return "{:.0%} to {:.0%}".format(*summary.interval)


def trend(gate: GateResult) -> str | None:
    if gate.change is None or gate.noise_floor is None or gate.baseline_pass_rate is None:
        return None
    meaning = "within the noise" if gate.trend == "noise" else f"a {gate.trend}"
    return (
        f"{gate.change * 100:+.1f} points from the baseline's {percent(gate.baseline_pass_rate)}, "
        f"with a noise floor of {gate.noise_floor * 100:.1f}: {meaning}."
    )
