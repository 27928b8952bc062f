"""What the ready-made checks share: their form, their arguments, and what counts as the same."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import Any

from sandbox._shapes import fields_of, from_json_text
from sandbox._transcripts import said
from sandbox.scoring._run import Run, Verdict
from sandbox.scoring._spelling import Spelled, label

_FLAGS: dict[str, Any] = {"true": True, "false": False}


@dataclass(frozen=True, repr=False, eq=False)
class Ready(Spelled):
    """A check with the arguments that made it. Unlike a closure, it pickles and has a name."""

    name: str
    decide: Callable[..., Verdict]
    args: tuple[Any, ...]
    named: dict[str, Any] = field(default_factory=dict)

    def __call__(self, run: Run) -> Verdict:
        return self.decide(run, *self.args, **self.named)

    def _call(self) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
        return self.name, self.args, self.named


def gold(value: Any) -> Any:
    """An expected value, computed now if it was given as a function."""
    return value() if callable(value) else value


def require_gold(*values: Any) -> None:
    for value in filter(inspect.isfunction, values):
        require_function("A gold value", value)
        try:
            inspect.signature(value).bind()
        except TypeError:
            raise TypeError(
                f"A gold value is a value or a function of no arguments, but {label(value)} takes "
                "some. To test arguments use where=, and to read the run write a check, fn(run)."
            ) from None


def require_function(owner: str, fn: Any, kind: str = "a function") -> None:
    if not callable(fn):
        raise TypeError(f"{owner} takes {kind}, not {label(fn)}.")
    if inspect.iscoroutinefunction(fn):  # its coroutine would be true, and equal to nothing
        raise TypeError(f"{owner} takes a plain function, but {label(fn)} is async.")


def spoken(answer: Any) -> Any:
    """Of a model's message or a framework's result, only what it says. Data stays as it is."""
    if isinstance(answer, Awaitable | Iterator | AsyncIterator):  # it would lack every value
        raise TypeError(
            f"The answer is still a {type(answer).__name__}. Await it, or read it to its end, "
            "and score what that gives."
        )
    if hasattr(answer, "final_output"):  # OpenAI Agents
        return answer.final_output
    if hasattr(answer, "all_messages"):  # pydantic-ai
        return answer.output
    return answer if (text := said(answer)) is None else text


def same(ours: Any, theirs: Any) -> bool:
    return key_of(ours) == key_of(theirs)


def alike(ours: Any, theirs: Any) -> bool:
    """Whether a tool may take them for the same, as it may `3`, `"3"` and `"3.00"`."""
    if isinstance(ours, str) != isinstance(theirs, str):
        with suppress(ArithmeticError):
            return as_decimal(ours) == as_decimal(theirs)
    return same(ours, theirs) or key_of(ours, as_text=True) == key_of(theirs, as_text=True)


def key_of(value: Any, *, as_text: bool = False) -> Hashable:
    """A key that is equal for equal content, whether it is in a list or tuple, dict or record.

    With `as_text`, it is also equal for a value and the text that a model may send in its place.
    """
    inner = partial(key_of, as_text=as_text)
    if as_text and isinstance(value, str):
        value = from_json_text(value) or _FLAGS.get(value.lower(), value)
    if isinstance(value, str | bytes):
        return value
    if hasattr(value, "tolist"):  # numpy's arrays and scalars
        value = value.tolist()
    if isinstance(value, bool):
        return bool, value
    if isinstance(value, int | float | Decimal):
        number = Decimal(value) if isinstance(value, int) else as_decimal(value)
        if as_text:
            return str(number).removesuffix(".0")
        return (float, "nan") if number.is_nan() else number
    if isinstance(value, Sequence):
        return list, tuple(map(inner, value))
    if isinstance(value, Set):
        return set, frozenset(map(inner, value))
    if (fields := fields_of(value)) is not None:
        return dict, frozenset((inner(name), inner(item)) for name, item in fields.items())
    return value if isinstance(value, Hashable) else _Unhashable(value)


def as_decimal(number: Any) -> Decimal:
    """The number as it is written, so that the float 0.1 is one tenth."""
    return Decimal(str(number))


@dataclass(frozen=True)
class _Unhashable:
    value: Any

    def __hash__(self) -> int:
        return 0
