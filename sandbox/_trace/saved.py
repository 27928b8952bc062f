"""Steps as redacted JSON, for trace files and results files."""

from collections.abc import Iterable
from typing import Any

import msgspec

from sandbox._calls import Cut, Source, Status, Step
from sandbox._codec import Coder
from sandbox._errors import CassetteError, UnstorableValue
from sandbox._redaction import Redactor


class SavedStep(msgspec.Struct, omit_defaults=True):
    """`args`, `result`, `error` and `labels` are stored trees."""

    tool: str
    args: dict[str, Any]
    status: Status
    source: Source
    result: Any = None
    error: Any = None
    error_text: str | None = None
    faults: tuple[str, ...] = ()
    labels: dict[str, Any] = {}
    seconds: float = 0.0
    cut: Cut | None = None
    write: bool = False


class SavedError(Exception):
    """Stands in for an error whose class is not at hand. Its text names that class."""


def save_steps(steps: Iterable[Step], coder: Coder, redactor: Redactor) -> list[SavedStep]:
    steps = list(steps)
    trees = [
        {
            "args": {name: save_value(value, coder) for name, value in step.args.items()},
            "result": save_value(step.result, coder),
            "error": save_value(step.error, coder),
            "error_text": None if step.error is None else _text_of(step.error),
            "labels": save_value(dict(step.labels), coder),
        }
        for step in steps
    ]
    # As one value, so that a secret which a later step names leaves the earlier ones too.
    rows = redactor.tree([list(tree.values()) for tree in trees])
    return [
        SavedStep(
            tool=step.tool,
            status=step.status,
            source=step.source,
            faults=step.faults,
            seconds=round(step.seconds, 6),
            cut=step.cut,
            write=step.write,
            **dict(zip(tree, row, strict=True)),
        )
        for step, tree, row in zip(steps, trees, rows, strict=True)
    ]


def load_step(saved: SavedStep, coder: Coder) -> Step:
    error = load_value(saved.error, coder)
    if saved.error_text is not None and not isinstance(error, BaseException):
        error = SavedError(saved.error_text)
    return Step(
        tool=saved.tool,
        args={name: load_value(tree, coder) for name, tree in saved.args.items()},
        result=load_value(saved.result, coder),
        error=error,
        status=saved.status,
        source=saved.source,
        faults=saved.faults,
        labels=load_value(saved.labels, coder),
        seconds=saved.seconds,
        cut=saved.cut,
        write=saved.write,
    )


def save_value(value: Any, coder: Coder) -> Any:
    """A trace is only read, never replayed, so a value that can't be stored is just named."""
    try:
        return coder.encode(value)
    except UnstorableValue:
        return {"!unstorable": type(value).__qualname__}


def load_value(tree: Any, coder: Coder) -> Any:
    """A value whose class is not at hand stays as its tree, so that any process can show it."""
    try:
        return coder.decode(tree)
    except CassetteError:
        return tree


def _text_of(error: BaseException) -> str:
    if isinstance(error, SavedError):
        return str(error)
    # Not the traceback module, which trusts a SyntaxError's fields and varies between Pythons.
    cls = type(error)
    name = f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
    try:
        first = f"{name}: {error}" if str(error) else name
        text = "\n".join([first, *getattr(error, "__notes__", ())])
    except Exception:  # its class is the user's
        text = name
    return text.encode(errors="backslashreplace").decode()
