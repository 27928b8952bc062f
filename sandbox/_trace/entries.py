"""The cheap note that a call leaves. It becomes a step only when the trace is read."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, get_args

import msgspec
from msgspec import Raw

from sandbox._calls import Cut, Source, Status, Step
from sandbox._codec import Coder
from sandbox._errors import SandboxError
from sandbox._shapes import is_empty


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
        return "empty" if is_empty(result) else "ok"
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
