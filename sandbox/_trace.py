"""What the agent saw: the note that a call leaves, the step that it becomes, and its file."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, get_args, overload

import msgspec
from msgspec import Raw

from sandbox import _files
from sandbox._calls import Cut, Source, Status
from sandbox._codec import Codec, Coder
from sandbox._errors import CassetteError, SandboxError, UnstorableValue
from sandbox._redaction import Redactor
from sandbox._shapes import is_empty

_KIND = _files.Kind("trace", "a trace", "save it again")


@dataclass(frozen=True, slots=True)
class Step:
    """One call as the agent saw it.

    `faults` names the faults that changed something, such as `"empty"` or `"truncate"`, and
    `cut` says how much a truncation hid. `write` is true if the call moved to a new state.
    """

    tool: str
    args: Mapping[str, Any] = field(default_factory=dict)
    result: Any = None
    error: BaseException | None = None
    status: Status = "ok"
    source: Source = "live"
    faults: tuple[str, ...] = ()
    labels: Mapping[str, Any] = field(default_factory=dict)
    seconds: float = field(default=0.0, compare=False)
    cut: Cut | None = None
    write: bool = False


class Traced(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def labels(self) -> Mapping[str, Any]: ...
    @property
    def status(self) -> Callable[[Any], Status] | None: ...


class Entry(msgspec.Struct):
    """`args` and `result` are `Raw` snapshots, or the values themselves if they can't be stored."""

    tool: Traced
    args: Any
    result: Any
    error: BaseException | None
    source: Source
    seconds: float
    write: bool
    faults: tuple[str, ...] = ()
    cut: Cut | None = None
    status: Status | None = None  # where a cut hides it


def to_step(entry: Entry, coder: Coder) -> Step:
    args, result = (
        coder.loads(bytes(part)) if type(part) is Raw else part
        for part in (entry.args, entry.result)
    )
    return Step(
        tool=entry.tool.name,
        args=args,
        result=result,
        error=entry.error,
        status=entry.status or _status(entry, result),
        source=entry.source,
        faults=entry.faults,
        labels=dict(entry.tool.labels),
        seconds=entry.seconds,
        cut=entry.cut,
        write=entry.write,
    )


def _status(entry: Entry, result: Any) -> Status:
    if entry.error is not None:
        return "error"
    if "empty" in entry.faults:
        return "empty"
    judge = entry.tool.status
    if judge is None:
        # What could not be stored may be too large or too deep to look through.
        unwieldy = type(entry.result) is not Raw and isinstance(result, Mapping) and result
        return "empty" if not unwieldy and is_empty(result) else "ok"
    try:
        status = judge(result)
    except Exception:
        if entry.faults:  # cut text is not the shape that the user's function expects
            return "ok"
        raise
    if status not in get_args(Status):
        raise SandboxError(
            f"status= gave {status!r} for a result of {entry.tool.name}. "
            'It must give "ok", "empty" or "error".'
        )
    return status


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
            "args": {_utf8(name): save_value(value, coder) for name, value in step.args.items()},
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
            tool=_utf8(step.tool),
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
    return _utf8(text)


def _utf8(text: str) -> str:
    """A model can send half an emoji, which no file can hold."""
    return str(text).encode(errors="backslashreplace").decode()


class Trace(Sequence[Step]):
    """The steps of one run, in the order that the calls began. A sandbox's trace keeps growing."""

    def __init__(self, steps: Iterable[Step] = ()) -> None:
        held = list(steps)
        self._steps: Callable[[], list[Step]] = lambda: held
        self._coder = Coder()
        self._redactor = Redactor()

    @classmethod
    def _of_run(cls, steps: Callable[[], list[Step]], coder: Coder, redactor: Redactor) -> "Trace":
        trace = cls()
        trace._steps, trace._coder, trace._redactor = steps, coder, redactor
        return trace

    @overload
    def __getitem__(self, index: int) -> Step: ...
    @overload
    def __getitem__(self, index: slice) -> list[Step]: ...
    def __getitem__(self, index: int | slice) -> Step | list[Step]:
        return self._steps()[index]

    def __len__(self) -> int:
        return len(self._steps())

    def __iter__(self) -> Iterator[Step]:
        return iter(self._steps())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trace | list | tuple) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"<Trace: {', '.join(f'{step.tool} {step.status}' for step in self) or 'no steps'}>"

    def __reduce__(self) -> tuple[type["Trace"], tuple[list[Step]]]:
        # What redacts a run stays with it, so a copy gets the steps already redacted.
        return Trace, ([load_step(saved, self._coder) for saved in self._saved()],)

    def _saved(self) -> list[SavedStep]:
        return save_steps(self, self._coder, self._redactor)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the steps as JSON Lines, redacted as the cassette is."""
        _files.write_lines(Path(path), _KIND, None, self._saved())

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, types: Iterable[Codec | type] = ()) -> "Trace":
        """Read what `save` wrote. A value whose class is not at hand stays as tagged JSON."""
        steps, coder = list[Step](), Coder(types)

        def add(text: bytes, _: int) -> None:
            steps.append(load_step(msgspec.json.decode(text, type=SavedStep), coder))

        if _files.read_lines(Path(path), _KIND, dict, add) is None:
            raise SandboxError(f"Can't read the trace {path}: it is missing or empty.")
        return cls._of_run(lambda: steps, coder, Redactor())
