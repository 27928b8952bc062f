"""What the ready-made checks share: their form, and their arguments."""

import inspect
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import wraps
from inspect import Parameter
from typing import Any, Concatenate, ParamSpec, cast

from sandbox._transcripts import said
from sandbox.scoring._prose import TAG, plain
from sandbox.scoring._run import Run, Verdict
from sandbox.scoring._same import is_number
from sandbox.scoring._spelling import Spelled, label

P = ParamSpec("P")


@dataclass(frozen=True, repr=False, eq=False)
class Ready(Spelled):
    """A check with the arguments that made it. Unlike a closure, it pickles and has a name."""

    maker: Any
    args: tuple[Any, ...]
    named: dict[str, Any]

    def __call__(self, run: Run) -> Verdict:
        return cast(Verdict, self.maker.__wrapped__(run, *self.args, **self.named))

    def _call(self) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
        return self.maker.__name__, self.args, self.named


def ready(decide: Callable[Concatenate[Run, P], Verdict]) -> Callable[P, Ready]:
    """Turn `decide(run, ...)` into a function of the rest, which vets them and makes the check."""

    @wraps(decide)
    def make(*args: P.args, **named: P.kwargs) -> Ready:
        (given := signature.bind(*args, **named)).apply_defaults()
        placed, options = list[Any](), {}
        for name, value in given.arguments.items():
            kind, default = signature.parameters[name].kind, signature.parameters[name].default
            owner = f"{name}=" if kind is Parameter.KEYWORD_ONLY else decide.__name__
            if value is not None or default is not None:
                value = _vetted(owner, name, value)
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
