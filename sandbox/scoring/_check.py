"""What the ready-made checks share: their form, their arguments, and what counts as the same."""

import inspect
import re
from collections import Counter
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
    Set,
)
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import partial, wraps
from inspect import Parameter
from numbers import Integral
from typing import Any, Concatenate, ParamSpec

from sandbox._calls import matches
from sandbox._shapes import fields_of, from_json_text
from sandbox._transcripts import said
from sandbox.scoring._prose import TAG, plain
from sandbox.scoring._run import Run, Verdict
from sandbox.scoring._spelling import Spelled, label

P = ParamSpec("P")

_FLAGS: dict[str, Any] = {"true": True, "false": False}
Path = tuple[str, ...]


@dataclass(frozen=True, repr=False, eq=False)
class Ready(Spelled):
    """A check with the arguments that made it. Unlike a closure, it pickles and has a name."""

    maker: Any
    args: tuple[Any, ...]
    named: dict[str, Any]

    def __call__(self, run: Run) -> Any:
        return self.maker.__wrapped__(run, *self.args, **self.named)

    def _call(self) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
        return self.maker.__name__, self.args, self.named


def ready(decide: Callable[Concatenate[Run, P], Verdict]) -> Callable[P, Callable[[Run], Verdict]]:
    """Turn `decide(run, ...)` into a function of the rest, which vets them and makes the check."""

    @wraps(decide)
    def make(*args: P.args, **named: P.kwargs) -> Ready:
        (given := signature.bind(*args, **named)).apply_defaults()
        placed, options = list[Any](), {}
        for name, value in given.arguments.items():
            kind, default = signature.parameters[name].kind, signature.parameters[name].default
            owner = f"{name}=" if kind is Parameter.KEYWORD_ONLY else decide.__name__
            value = None if value is default is None else _vetted(owner, name, value)
            # Old baselines hold hashes of this spelling.
            if default is Parameter.empty:
                placed += value if kind is Parameter.VAR_POSITIONAL else [value]
            elif name == "args":
                placed += [] if value is None else [value]
            else:
                options[name] = value
        return Ready(make, tuple(placed), options)

    _, *rest = inspect.signature(decide).parameters.values()
    vars(make)["__signature__"] = signature = inspect.Signature(rest)
    return make


def _vetted(owner: str, name: str, value: Any) -> Any:
    """A parameter's name means the same in every check."""

    def takes(what: str, fits: object, error: type[Exception] = TypeError) -> None:
        if not fits:
            raise error(f"{owner} takes {what}, not {label(value)}.")

    match name:
        case "tool" | "first" | "then":
            takes("a tool's name or a glob, as text", isinstance(value, str) and value)
        case "limit" | "times":
            takes("a whole number, 0 or more", type(value) is int and value >= 0, ValueError)
        case "tolerance":
            takes("a number, 0 or more", is_number(value) and value >= 0, ValueError)
        case "role":
            takes("assistant, user or system", value in ("assistant", "user", "system"), ValueError)
        case "path":
            takes('a path first, such as "totals.runs"', isinstance(value, str))
        case "read":
            takes("a function of the world first", callable(value))
        case "where":
            require_function(owner, value)
        case "args":
            takes(
                "one tool, then a dict of arguments", callable(value) or isinstance(value, Mapping)
            )
            _require_gold(value.values() if isinstance(value, Mapping) else [value])
        case "values":
            takes("at least one number, text or compiled pattern", value)
            _require_gold(value)
            findables(each for each in value if not callable(each))
        case "expected":
            _require_gold([value])
            return list(value) if isinstance(value, Iterator) else value  # or one run spends it
        case "globs" | "any_order":
            value = (value,) if isinstance(value, str) else tuple(value)
            takes('names or globs, such as "orders.tags"', all(isinstance(v, str) for v in value))
            return value if value or name == "globs" else None
    return value


def kind_of(check: object) -> str | None:
    """A ready-made check's name."""
    return check.maker.__name__ if isinstance(check, Ready) else None


def gold(value: Any) -> Any:
    """An expected value, computed now if it was given as a function."""
    return value() if callable(value) else value


def _require_gold(values: Iterable[Any]) -> None:
    for value in filter(inspect.isfunction, values):
        require_function("A gold value", value)
        try:
            inspect.signature(value).bind()
        except TypeError:
            raise TypeError(
                f"A gold value is a value or a function of no arguments, but {label(value)} takes "
                "some. To test arguments use where=, and to read the run write a check, fn(run)."
            ) from None


def findables(values: Iterable[Any]) -> list[Any]:
    for value in (found := list(map(gold, values))):
        is_text = isinstance(value, str) and (plain(value) or TAG.search(value))
        if not (is_text or is_number(value) or isinstance(value, re.Pattern)):
            raise TypeError(
                f"An answer can't be searched for {value!r}. Give numbers, texts that are not "
                "blank or compiled patterns, each as an argument of its own."
            )
    return found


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


def is_number(value: Any) -> bool:
    numeric = isinstance(value, Integral | float | Decimal) and not isinstance(value, bool)
    return numeric and as_decimal(value).is_finite()


def as_decimal(number: Any) -> Decimal:
    """The number as it is written, so that the float 0.1 is one tenth."""
    return Decimal(str(number))


@dataclass(frozen=True)
class _Unhashable:
    value: Any

    def __hash__(self) -> int:
        return 0


@dataclass(frozen=True)
class Comparison:
    any_order: Sequence[str]
    redact: Callable[[Any], Any]

    def differences(self, found: Any, expected: Any, path: Path) -> Iterator[str]:
        at = f"{'.'.join(path)}: " if path else ""
        ours, theirs = _tables(found), _tables(expected)
        if ours is not None and theirs is not None:
            for name in {**theirs, **ours}:
                inner = (*path, str(name))
                if name in ours and name in theirs:
                    yield from self.differences(ours[name], theirs[name], inner)
                else:
                    yield f"{'.'.join(inner)} is {'unexpected' if name in ours else 'missing'}"
            return
        if _is_rows(found) and (_is_rows(expected) or isinstance(expected, tuple)):
            unordered = len(path) < 2 or self._is_free(path) or isinstance(found, Set)
            columns = [column[0] for column in getattr(found, "description", None) or ()]
            found, expected = list(found), list(expected)
            if unordered:
                for row in self._surplus(expected, found, path):
                    yield f"{at}missing row {row}"
                for row in self._surplus(found, expected, path, columns):
                    yield f"{at}unexpected row {row}"
                return
        if self._key(found, path) != self._key(expected, path):
            yield f"{at}found {self._shown(found, path)}, not {self._shown(expected, path)}"

    def _surplus(
        self, rows: list[Any], others: list[Any], path: Path, columns: Sequence[str] = ()
    ) -> Iterator[str]:
        unmatched = Counter(self._key(row, path, row=True) for row in others)
        for row in rows:
            unmatched[key := self._key(row, path, row=True)] -= 1
            if unmatched[key] < 0:
                if columns and isinstance(row, tuple):  # only its cursor names its fields
                    self.redact(dict(zip(columns, row, strict=False)))
                yield self._shown(row, path)

    def _key(self, value: Any, path: Path, *, row: bool = False) -> Hashable:
        if self.any_order and (fields := _tables(value)) is not None:
            keys = ((key_of(n), self._key(item, (*path, str(n)))) for n, item in fields.items())
            return dict, frozenset(keys)
        if self.any_order and isinstance(value, Sequence) and not isinstance(value, str | bytes):
            items = tuple(self._key(item, path, row=True) for item in value)
            free = not row and self._is_free(path)
            return list, frozenset(Counter(items).items()) if free else items
        return key_of(value)

    def _is_free(self, path: Path) -> bool:
        return any(matches(".".join(path[n:]), *self.any_order) for n in range(len(path)))

    def _shown(self, value: Any, path: Path) -> str:
        """A secret in the world may never have passed through a call, so its field must tell."""
        hidden = self.redact({path[-1] if path else "row": value})
        if type(value) in (str, int) and isinstance(hidden, dict):
            [value] = hidden.values()
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            value = list(value)  # a `sqlite3.Row` does not show its values
        return label(value)


def _tables(value: Any) -> dict[Any, Any] | None:
    return None if isinstance(value, tuple) else fields_of(value)


def _is_rows(value: Any) -> bool:
    if isinstance(value, str | bytes) or _tables(value) is not None:
        return False
    if isinstance(value, Sequence) and not isinstance(value, list):
        # A tuple of plain values is one row, as `fetchone()` gives it.
        return all(isinstance(item, tuple | list | Mapping) for item in value)
    if hasattr(value, "columns"):  # iterating a data frame gives only its column names
        raise TypeError('checks.state compares rows: pass frame.to_dict("records").')
    return isinstance(value, Iterable)
