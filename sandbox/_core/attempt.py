"""One call on its way through the sandbox, and the running of its real tool."""

import copy
from collections.abc import Callable, Mapping
from contextlib import aclosing, closing, suppress
from types import CoroutineType
from typing import Any

import msgspec

from sandbox._calls import Outcome, Source, Status
from sandbox._cassette.format import MAX_LINE_BYTES
from sandbox._codec import Coder
from sandbox._codec.ignore import without
from sandbox._codec.stored import Stored
from sandbox._core.binding import Kind
from sandbox._core.registry import Tool
from sandbox._errors import SandboxError, UnstorableValue

__tracebackhide__ = True

MAX_STREAM_ITEMS = 100_000


class Attempt(msgspec.Struct, eq=False):
    tool: Tool
    fn: Callable[..., Any]
    kind: Kind
    positional: tuple[Any, ...]
    keywords: dict[str, Any]
    args: dict[str, Any]  # by name, ignored ones too
    injected: Mapping[str, Any] | None = None

    # Filled in as the call goes.
    raw: bytes = b""  # the arguments as stored, secrets and all; empty if they can't be
    redacted: bytes = b""
    vary: bytes = b""
    key: bytes = b""
    source: Source = "cassette"
    stored: Stored | None = None  # the outcome that the agent is given
    status: Status | None = None  # where a cut hides it
    write: bool = False
    external: bool = False
    running: bool = False
    again: bool = False  # it is only being run again, to catch up or to verify

    @property
    def stream(self) -> bool:
        return self.kind in ("stream", "async stream")

    def all_args(self) -> dict[str, Any]:
        return {**(self.injected or {}), **self.args}

    def left_out(self) -> list[Any]:
        """The ignored and injected values."""
        dropped = list((self.injected or {}).values())
        without(self.args, self.tool.ignored, dropped)
        return dropped

    def for_later(self) -> "Attempt":
        """A copy that the agent can't change by reusing its arguments."""
        later = msgspec.structs.replace(self, again=True)
        shared = {id(value): value for value in self.left_out()}  # a context is not ours to copy
        with suppress(TypeError, copy.Error):
            later.positional, later.keywords = copy.deepcopy(
                (self.positional, self.keywords), shared
            )
        return later


def run(attempt: Attempt, coder: Coder) -> Outcome:
    """Run a sync tool. Only an `Exception` is an answer; a cancellation or interrupt is not."""
    outcome = Outcome([] if attempt.stream else None)
    try:
        result = attempt.fn(*attempt.positional, **attempt.keywords)
        if type(result) is CoroutineType:
            result.close()
            raise SandboxError(
                f"{attempt.tool.name} is a plain function that returned a coroutine, so replay "
                "could not tell that it is awaited. Declare it, or its decorator's wrapper, with "
                "async def, and await the result there."
            )
        if not attempt.stream:
            return Outcome(result)
        keep = _collector(attempt, outcome.result, coder)
        with closing(result):
            while True:
                keep(next(result))
    except Exception as error:
        if attempt.stream and isinstance(error, StopIteration):
            outcome.returned = error.value
        else:
            outcome.error = error
    return outcome


async def arun(attempt: Attempt, coder: Coder) -> Outcome:
    """Run an async tool."""
    outcome = Outcome([] if attempt.stream else None)
    try:
        result = attempt.fn(*attempt.positional, **attempt.keywords)
        if not attempt.stream:
            return Outcome(await result)
        keep = _collector(attempt, outcome.result, coder)
        async with aclosing(result):
            async for item in result:
                keep(item)
    except Exception as error:
        outcome.error = error
    return outcome


def _collector(attempt: Attempt, items: list[Any], coder: Coder) -> Callable[[Any], None]:
    size = 0

    def keep(item: Any) -> None:
        nonlocal size
        with suppress(UnstorableValue):  # refused later, and only if it is to be recorded
            raw = coder.dumps(item)
            size += len(raw)
            item = coder.loads(raw)  # a generator may change and yield one object again
        items.append(item)
        if len(items) > MAX_STREAM_ITEMS or size > MAX_LINE_BYTES:
            raise UnstorableValue(
                f"The stream from {attempt.tool.name} did not end within {MAX_STREAM_ITEMS:,} "
                f"items and {MAX_LINE_BYTES:,} bytes. A stream is read to its end and stored as "
                "one call: give the tool a limit, or leave it unwrapped."
            )

    return keep
