"""What every format is read into."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from sandbox._calls import Outcome
from sandbox._errors import SandboxError

T = TypeVar("T")


class TranscriptError(SandboxError):
    """A transcript can't be read, or can't be imported as asked."""


@dataclass(slots=True)
class LoggedCall:
    """`start` and `end` are nanoseconds in a timed transcript, and positions in any other."""

    tool: str
    args: dict[str, Any] | None  # None where they were not logged
    start: int
    end: int
    outcome: Outcome | None = None
    inner: set[str] = field(default_factory=set)  # the tools that it called


@dataclass(frozen=True, slots=True)
class Transcript:
    """One run. `fields` is what the file says beside its messages, such as an id."""

    calls: list[LoggedCall]
    answer: str | None
    fields: Mapping[str, Any]
    notes: list[str] = field(default_factory=list)
    timed: bool = False


def arguments(logged: Any) -> dict[str, Any]:
    """Arguments by name. What a model garbled is kept as it came, as a dispatcher keeps it."""
    args = {} if logged is None or logged == "" else from_json(logged)
    return args if isinstance(args, dict) else {"*args": logged}


def from_json(value: Any) -> Any:
    """What `value` spells, if it is JSON text; otherwise itself."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def checked(value: object, shape: type[T], where: str) -> T:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise TranscriptError(
            f"{where}: {error}. docs/import.md lists the shapes that can be imported."
        ) from None
