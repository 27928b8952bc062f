"""A local fake of an HTTP service as a world."""

import copy
import socket
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any
from urllib.parse import urlsplit

from sandbox._codec import Coder, key
from sandbox._errors import SandboxError
from sandbox._protocols import Change
from sandbox._text import clip
from sandbox.worlds._function import SeedFunction, called
from sandbox.worlds._seeded import SeededWorld
from sandbox.worlds._shared import Place, SeedError, fingerprint_of, portable, row_changes


class ServiceWorld(SeededWorld["Service"]):
    """A running fake of an HTTP service, such as moto. Requests to `url` stay inside the world.

    `reset()` puts the fake back to its seed. `state()` gives all its data as `{table: rows}`, where
    rows are a list, or a dict by key. Either may be async. Replay calls neither.
    """

    _errors = OSError

    def __init__(
        self, url: str, *, reset: Callable[[], object], state: Callable[[], object]
    ) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(f"ServiceWorld's url is like http://127.0.0.1:5000, not {url!r}.")
        if not (callable(reset) and callable(state)):
            raise TypeError("ServiceWorld takes functions as reset= and state=. Don't call them.")
        self._url, self._reset, self._state = url, _Reset(reset), state
        self._origin = f"{parts.scheme}://{parts.netloc}"
        self._address = parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
        super().__init__(self._reset)

    def __repr__(self) -> str:
        return f"ServiceWorld({self._url!r})"

    @property
    def url(self) -> str:
        """The fake's URL, for the app's settings."""
        return self._url

    def places(self) -> list[Place]:
        """The fake's host and port."""
        return [self._address]

    def placeholders(self) -> dict[str, str]:
        """The fake's address, which may differ by run, by what is stored in its place."""
        return {"<world:url>": self._origin}

    def _open(self, held: ExitStack) -> "Service":
        return Service(self._reset, self._read, self._origin)

    def _read(self) -> dict[str, Any]:
        # A fake in this process would go on giving its state when its server is gone.
        socket.create_connection(self._address, timeout=10).close()
        try:
            return {str(name): _rows(rows) for name, rows in called(self._state).items()}
        except Exception as error:
            raise SandboxError(
                f"The state() of {self!r} failed with {type(error).__name__}: {error}. Check that "
                "the service is running, and that state() gives {table: rows}."
            ) from error


class _Reset(SeedFunction):
    def own(self) -> dict[str, str]:
        """Only its code, as the values that it reads may be the fake's own data."""
        return {name: digest for name, digest in super().own().items() if name.startswith("code ")}


class Service:
    lost = False

    def __init__(self, reset: SeedFunction, read: Callable[[], dict[str, Any]], url: str) -> None:
        self._reset, self._read, self._url, self._coder = reset, read, url, Coder()
        reset()
        self._seeded, self._written = copy.deepcopy(read()), False
        self.seed_state = self._digest(self._seeded)

    def state(self) -> str:
        """A write that was undone still counts, as it may have used up an id."""
        digest = self._digest(self._read())
        self._written |= digest != self.seed_state
        return digest + " written" * self._written

    def changes(self) -> list[Change]:
        then, now, changes = self._seeded, copy.deepcopy(self._read()), list[Change]()
        for table in sorted(then | now):
            before, after = then.get(table) or {}, now.get(table) or {}
            if isinstance(before, list) or isinstance(after, list):
                has_ids = all("id" in row for row in (*before, *after))
                changes += row_changes(table, ["id"] * has_ids, before, after)
            else:
                pairs = ((name, before.get(name), after.get(name)) for name in before | after)
                changes += [Change(table, *pair) for pair in pairs if pair[1] != pair[2]]
        return changes

    def restore(self) -> None:
        self._reset()
        self._written = False
        if self.state() != self.seed_state:
            raise SeedError(
                f"A second reset() of {self._url} gave another state than the first: "
                f"{clip(str(self.changes()[:1]), 400)}. Have reset() undo every write, and leave "
                "out of state() what the service makes up, such as times and random ids."
            )

    def _digest(self, tables: dict[str, Any]) -> str:
        text = key(self._coder.encode(tables)).decode()
        return fingerprint_of(portable(text.replace(self._url, "<url>")))


def _rows(rows: Any) -> dict[Any, Any] | list[Any]:
    """In a list, a row is a dict, so a plain value is one with the single field `value`."""
    if isinstance(rows, Mapping | set | frozenset):
        return dict(rows) if isinstance(rows, Mapping) else dict.fromkeys(rows, True)
    listed = rows if isinstance(rows, Iterable) and not isinstance(rows, str | bytes) else [rows]
    return [dict(row) if isinstance(row, Mapping) else {"value": row} for row in listed]
