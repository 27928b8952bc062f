"""What the agent saw: the note that a call leaves, the step that it becomes, and its file."""

import os
import reprlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, get_args, overload

import msgspec
from msgspec import Raw

from sandbox import _files
from sandbox._calls import Cut, Source, Status
from sandbox._codec import Codec, Coder
from sandbox._errors import CassetteError, SandboxError, UnstorableValue
from sandbox._redaction import Redactor, answer
from sandbox._shapes import is_empty, is_error

_KIND = _files.Kind("trace", "a trace", "save it again")

# For what can't be stored. It cuts no text, since part of a secret is harder to find.
_brief = reprlib.Repr()
_brief.maxlevel, _brief.maxdict, _brief.maxlist = 3, 30, 30
_brief.maxstring = _brief.maxother = 2**20


class _InTrace:
    __slots__ = ("_trace",)  # no field, so that a step is copied, compared and pickled without it
    _trace: "Trace"


@dataclass(frozen=True, slots=True, repr=False)
class Step(_InTrace):
    """One call as the agent saw it.

    `faults` names the faults that changed something, such as `"empty"` or `"truncate"`, and
    `cut` says how much a truncation hid. `write` is true if the call moved to a new state.
    `overlaps` counts the later steps that began before this one ended. A step holds the real
    values, and prints without its secrets.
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
    overlaps: int = field(default=0, compare=False)

    def __repr__(self) -> str:
        trace = self._trace if hasattr(self, "_trace") else Trace([self])
        shown = (f"{f.name}={trace._repr(getattr(self, f.name))}" for f in fields(self))
        return f"Step({', '.join(shown)})"


class Origin(Protocol):
    """The run that a trace is of, for the checks that ask about more than its steps."""

    @property
    def world(self) -> Any: ...
    def offered(self) -> Mapping[str, Any]: ...
    def catch_up(self) -> Any: ...
    def changes(self) -> list[Any]: ...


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
    place: int  # among the run's entries
    started: float
    seconds: float | None = None  # until it ends
    args: Any = None
    result: Any = None
    error: BaseException | None = None
    source: Source = "cassette"
    write: bool = False
    faults: tuple[str, ...] = ()
    cut: Cut | None = None
    status: Status | None = None  # where a cut hides it
    overlaps: int = 0


class Steps:
    """A run's entries, which become steps only when somebody looks."""

    def __init__(self, coder: Coder) -> None:
        self.entries: list[Entry] = []
        self._coder = coder
        self._built: list[Step] = []  # those before the first call that is still under way
        self._lock = threading.RLock()

    def __call__(self) -> list[Step]:
        with self._lock:
            for entry in self.entries[len(self._built) :]:
                if entry.seconds is None:
                    break
                self._built.append(to_step(entry, self._coder))
            later = [to_step(entry, self._coder) for entry in self.ended(len(self._built))]
        return self._built + later if later else self._built

    def ended(self, start: int = 0) -> Iterator[Entry]:
        return (entry for entry in self.entries[start:] if entry.seconds is not None)


def _alike(source: "Entry | Step | SavedStep", **more: Any) -> dict[str, Any]:
    """The fields that an entry, a step and a saved step hold in one form."""
    return more | {n: getattr(source, n) for n in ("source", "faults", "cut", "write", "overlaps")}


def to_step(entry: Entry, coder: Coder) -> Step:
    tool, parts = entry.tool, (entry.args, entry.result)
    args, result = (coder.loads(bytes(part)) if type(part) is Raw else part for part in parts)
    status = entry.status or _status(entry, result)
    more = _alike(entry, labels=dict(tool.labels), seconds=entry.seconds or 0.0)
    return Step(tool.name, args, result, entry.error, status, **more)


def _status(entry: Entry, result: Any) -> Status:
    if entry.error is not None:
        return "error"
    if "empty" in entry.faults:
        return "empty"
    judge = entry.tool.status
    if judge is None:
        # What could not be stored may be too large or too deep to look through.
        if type(entry.result) is not Raw and isinstance(result, Mapping) and result:
            return "ok"
        return "error" if is_error(result) else "empty" if is_empty(result) else "ok"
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
    overlaps: int = 0


class SavedError(Exception):
    """Stands in for an error whose class is not at hand. Its text names that class."""


def save_steps(steps: Iterable[Step], coder: Coder, redactor: Redactor) -> list[SavedStep]:
    steps, rows = list(steps), []
    for step in steps:
        args = {_utf8(name): save_value(value, coder) for name, value in step.args.items()}
        result, error, labels = (
            save_value(v, coder) for v in (step.result, step.error, dict(step.labels))
        )
        text = None if step.error is None else _text_of(step.error)
        rows.append([args, answer(step.tool, args, result), error, text, labels])
    saved = []
    # As one value, so that a secret which a later step names leaves the earlier ones too.
    for step, (args, *parts) in zip(steps, redactor.tree(rows), strict=True):
        more = dict(zip(("result", "error", "error_text", "labels"), parts, strict=True))
        more |= _alike(step, seconds=round(step.seconds, 6))
        saved.append(SavedStep(_utf8(step.tool), args, step.status, **more))
    return saved


def load_step(saved: SavedStep, coder: Coder) -> Step:
    result, error, labels = (
        load_value(t, coder) for t in (saved.result, saved.error, saved.labels)
    )
    if saved.error_text is not None and not isinstance(error, BaseException):
        error = SavedError(saved.error_text)
    args = {name: load_value(tree, coder) for name, tree in saved.args.items()}
    more = _alike(saved, labels=labels, seconds=saved.seconds)
    return Step(saved.tool, args, result, error, saved.status, **more)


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
        self._origin: Origin | None = steps._origin if isinstance(steps, Trace) else None
        self._taught = 0  # how many steps the redactor has been shown
        source = next((step._trace for step in held if hasattr(step, "_trace")), None)
        if source is not None:
            self._coder, self._redactor = source._coder, source._redactor

    @classmethod
    def _of_run(
        cls,
        steps: Callable[[], list[Step]],
        coder: Coder,
        redactor: Redactor,
        origin: Origin | None = None,
    ) -> "Trace":
        trace = cls()
        trace._steps, trace._coder, trace._redactor, trace._origin = steps, coder, redactor, origin
        return trace

    @cached_property
    def _coder(self) -> Coder:
        return Coder()

    @cached_property
    def _redactor(self) -> Redactor:
        return Redactor()

    @overload
    def __getitem__(self, index: int) -> Step: ...
    @overload
    def __getitem__(self, index: slice) -> list[Step]: ...
    def __getitem__(self, index: int | slice) -> Step | list[Step]:
        found = self._steps()[index]
        return list(map(self._own, found)) if isinstance(found, list) else self._own(found)

    def __len__(self) -> int:
        return len(self._steps())

    def __iter__(self) -> Iterator[Step]:
        return map(self._own, self._steps())

    def _own(self, step: Step) -> Step:
        if isinstance(step, Step) and not hasattr(step, "_trace"):
            object.__setattr__(step, "_trace", self)
        return step

    def _redact(self, value: Any) -> Any:
        """Text as text, and anything else as its tree, less every secret that the steps show."""
        steps = self._steps()
        if len(steps) > self._taught:
            save_steps(steps[self._taught :], self._coder, self._redactor)
            self._taught = len(steps)
        try:
            return self._redactor.tree(value if type(value) is str else self._coder.encode(value))
        except CassetteError:
            return self._redactor.text(_brief.repr(value))

    def _repr(self, value: Any) -> str:
        try:
            tree = self._coder.encode(value)
        except UnstorableValue:
            return str(self._redact(value))
        redacted = self._redact(value)
        return repr(value if redacted == tree else load_value(redacted, self._coder))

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


def redactor_for(steps: Iterable[Step]) -> Callable[[Any], Any]:
    """What redacts a value for showing, by the rules and the secrets of these steps' run."""
    return (steps if isinstance(steps, Trace) else Trace(steps))._redact
