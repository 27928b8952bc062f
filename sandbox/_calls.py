"""A call and its outcome."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import repeat
from typing import Any, Literal, NamedTuple

import msgspec

Status = Literal["ok", "empty", "error"]
Source = Literal["cassette", "live", "fault"]

CUT_MARKER = "...[truncated]"


@dataclass(frozen=True, slots=True)
class Call:
    """A tool's name and its arguments, bound to their names with defaults applied."""

    tool: str
    args: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Cut:
    """What a truncation left of a result: `shown` out of `total`, counted in `unit`."""

    unit: Literal["chars", "bytes", "tokens", "items"]
    total: int
    shown: int

    @property
    def unseen(self) -> int:
        """How much of the result the agent did not see."""
        return self.total - self.shown


class Outcome(msgspec.Struct):
    """How a call ended. A stream's `result` is its items, and its `error` comes after them."""

    result: Any = None
    error: BaseException | None = None
    returned: Any = None  # what a generator hands to `yield from`
    cut: Cut | None = None
    injected: bool = False  # a fault made the error


def matches(name: str, *patterns: str) -> bool:
    """Whether a tool is named by any of the globs. A name such as `get[0]` matches itself."""
    return name in patterns or any(map(fnmatchcase, repeat(name), patterns))


class Reach(NamedTuple):
    """One way in which a call went outside its world.

    `target` is a host with no port, a program with no arguments or a file's name with no folder
    or numbers. So it holds no secret, and the next run gives the same.
    """

    kind: Literal["http", "mail", "socket", "database", "process", "file", "queue", "native"]
    target: str
    read: bool = False  # it only asked, as a GET or a SELECT does

    @property
    def on_network(self) -> bool:
        return self.kind in ("http", "mail", "socket", "database")

    def __str__(self) -> str:
        return ("asks {}" if self.read else _REACHES[self.kind]).format(self.target)


_REACHES = {
    "http": "sends a request to {}",
    "mail": "sends mail through {}",
    "socket": "sends data to {}",
    "database": "writes to a database on {}",
    "process": "runs {}",
    "file": "changes {}",
    "queue": "puts work on a {}",
    "native": "runs in {}, whose own I/O can't be watched"
    + ("" if sys.platform == "linux" else " (only on Linux can a package be told to do none)"),
}
