"""Making the real call, and the two loops that do a call's waiting for it, sync and async."""

import contextvars
import copy
import threading
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import aclosing, closing, suppress
from types import CoroutineType
from typing import Any, TypeVar, cast

import msgspec

from sandbox._calls import Outcome, Source, Status
from sandbox._cassette.format import MAX_LINE_BYTES
from sandbox._codec import Coder
from sandbox._codec.ignore import without
from sandbox._codec.stored import Stored
from sandbox._core.call_queue import Ticket
from sandbox._core.registry import Tool
from sandbox._core.signatures import Kind
from sandbox._errors import SandboxError, UnstorableValue, WorldDiverged
from sandbox._watch.scope import Scope

__tracebackhide__ = True


MAX_STREAM_ITEMS = 100_000


class PendingCall(msgspec.Struct, eq=False):
    """One call on its way through the sandbox."""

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
        if self.tool.ignored:
            without(self.args, self.tool.ignored, dropped)
        return dropped

    def for_later(self) -> "PendingCall":
        """A copy that the agent can't change by reusing its arguments."""
        later = msgspec.structs.replace(self, again=True)
        shared = {id(value): value for value in self.left_out()}  # a context is not ours to copy
        with suppress(TypeError, copy.Error):
            later.positional, later.keywords = copy.deepcopy(
                (self.positional, self.keywords), shared
            )
        return later


# The path of a call is written once, as a generator. It yields what it must wait for: seconds to
# sleep, its place in the queue, or a call whose real tool is to run.
T = TypeVar("T")
Wait = float | Ticket | PendingCall
Resumable = Generator[Wait, Any, T]


class ToolRunner:
    """Runs real tools, and notices what they do to each other."""

    def __init__(self, prepare: Callable[[PendingCall], None], *, has_world: bool) -> None:
        self._inside = Scope[PendingCall]()
        self._prepare = prepare
        self._has_world = has_world
        self._lock = threading.Lock()
        self._watched: dict[PendingCall, bool] = {}  # whether each has met another call's write
        self._writing: set[PendingCall] = set()
        self._refusals: dict[PendingCall, SandboxError] = {}

    def run(self, call: PendingCall) -> Resumable[Outcome]:
        self._prepare(call)
        call.source, call.running = "live", True
        try:
            with self._inside.entered(None if call.tool.passthrough else call):
                outcome: Outcome = yield call
        finally:
            call.running = False  # a task that it started may outlive it
        if refusal := self._refusals.pop(call, None):
            raise refusal
        if isinstance(outcome.error, SandboxError):
            raise outcome.error
        return outcome

    def in_tool(self) -> bool:
        """Whether this code runs inside a real tool whose answer is being recorded."""
        outer = self._inside.get()
        return outer is not None and outer.running

    def is_inner(self, tool: Tool) -> bool:
        """Whether a real tool is making this call. If so, its effects count as that tool's."""
        outer = self._inside.get()
        if outer is None or not outer.running:
            return False
        if tool.external and outer.again:
            raise self._refusals.setdefault(outer, _repeat_refused(outer, tool))
        outer.external |= tool.external
        if tool.writes or (tool.writes is None and not self._has_world):
            self.mark_write(outer)
        return True

    def watch(self, call: PendingCall) -> None:
        with self._lock:
            self._watched[call] = bool(self._writing)

    def mark_write(self, call: PendingCall) -> None:
        call.write = True
        with self._lock:
            if call in self._watched:
                self._writing.add(call)
            for other in self._watched:
                if other is not call:
                    self._watched[other] = True

    def overlapped(self, call: PendingCall) -> bool:
        """Whether another call wrote while this one was watched."""
        return self._watched[call]

    def unwatch(self, call: PendingCall) -> None:
        with self._lock:
            del self._watched[call]
            self._writing.discard(call)


def _repeat_refused(outer: PendingCall, tool: Tool) -> SandboxError:
    return WorldDiverged(
        f"Running {outer.tool.name} again would call the external {tool.name}, which its "
        "recording does not show, so it was stopped. Record afresh with --sandbox-mode=record."
    )


def drive(work: Resumable[T], coder: Coder) -> T:
    try:
        wait = next(work)
        while True:
            try:
                reply = _wait_for(wait, coder)
            except BaseException as error:
                wait = work.throw(error)
            else:
                wait = work.send(reply)
    except StopIteration as done:
        return cast(T, done.value)


async def adrive(work: Resumable[T], coder: Coder) -> T:
    try:
        wait = next(work)
        while True:
            try:
                reply = await _await(wait, coder)
            except BaseException as error:
                wait = work.throw(error)
            else:
                wait = work.send(reply)
    except StopIteration as done:
        return cast(T, done.value)


def _wait_for(wait: Wait, coder: Coder) -> Outcome | None:
    if isinstance(wait, PendingCall):
        return _run_on_own_loop(wait, coder) if "async" in wait.kind else _run(wait, coder)
    if isinstance(wait, Ticket):
        wait.wait()
    else:
        time.sleep(wait)
    return None


async def _await(wait: Wait, coder: Coder) -> Outcome | None:
    import asyncio  # slow to import, and sync users never need it

    if isinstance(wait, PendingCall):
        return await _arun(wait, coder) if "async" in wait.kind else _run(wait, coder)
    if isinstance(wait, Ticket):
        await wait.await_()
    elif time.monotonic.__name__ == "fake_monotonic":
        await asyncio.to_thread(time.sleep, wait)  # freezegun has stopped the loop's clock
    else:
        await asyncio.sleep(wait)
    return None


def _run_on_own_loop(call: PendingCall, coder: Coder) -> Outcome:
    """Catching up from sync code may need an async tool, while this thread's loop is busy."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        context = contextvars.copy_context()
        return pool.submit(lambda: context.run(asyncio.run, _arun(call, coder))).result()


def _run(call: PendingCall, coder: Coder) -> Outcome:
    """Only an `Exception` is an answer; a cancellation or interrupt is not."""
    outcome = Outcome([] if call.stream else None)
    try:
        result = call.fn(*call.positional, **call.keywords)
        if type(result) is CoroutineType:
            result.close()
            raise SandboxError(
                f"{call.tool.name} is a plain function that returned a coroutine, so replay "
                "could not tell that it is awaited. Declare it, or its decorator's wrapper, with "
                "async def, and await the result there."
            )
        if not call.stream:
            return Outcome(result)
        keep = _collector(call, outcome.result, coder)
        with closing(result):
            while True:
                keep(next(result))
    except Exception as error:
        if call.stream and isinstance(error, StopIteration):
            outcome.returned = error.value
        else:
            outcome.error = error
    return outcome


async def _arun(call: PendingCall, coder: Coder) -> Outcome:
    outcome = Outcome([] if call.stream else None)
    try:
        result = call.fn(*call.positional, **call.keywords)
        if not call.stream:
            return Outcome(await result)
        keep = _collector(call, outcome.result, coder)
        async with aclosing(result):
            async for item in result:
                keep(item)
    except Exception as error:
        outcome.error = error
    return outcome


def _collector(call: PendingCall, items: list[Any], coder: Coder) -> Callable[[Any], None]:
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
                f"The stream from {call.tool.name} did not end within {MAX_STREAM_ITEMS:,} "
                f"items and {MAX_LINE_BYTES:,} bytes. A stream is read to its end and stored as "
                "one call: give the tool a limit, or leave it unwrapped."
            )

    return keep
