"""Users' values, as text."""

from collections.abc import Mapping
from typing import Any

from sandbox._calls import Step
from sandbox._trace import SavedError

LONGEST_VALUE = 10_000

OUTCOME_WORDS = {
    "correct": "correct",
    "wrong": "confidently wrong",
    "abstained": "abstained",
    "error": "error",
    "miss": "miss",
    "broken": "broken",
}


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
