"""Making the real call, and the two loops that do a call's waiting for it, sync and async."""

import contextvars
import copy
import errno
import hashlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Mapping
from contextlib import AbstractContextManager, aclosing, closing, nullcontext, suppress
from functools import partial
from types import CoroutineType
from typing import Any, TypeVar, cast

import msgspec

from sandbox import _clock
from sandbox._calls import Outcome, Reach, Source, Status
from sandbox._cassette.format import MAX_LINE_BYTES, Line
from sandbox._codec import Coder
from sandbox._codec.ignore import without
from sandbox._codec.stored import Stored
from sandbox._core.call_queue import Ticket
from sandbox._core.registry import Tool
from sandbox._errors import (
    CannotRebuild,
    CassetteMiss,
    SandboxError,
    UnstorableValue,
    WorldDiverged,
    run_with,
)
from sandbox._inspect.signatures import Kind, signature_of, unbind, unbind_dispatched
from sandbox._protocols import World
from sandbox._trace import Entry
from sandbox._watch import inner
from sandbox._watch.bound import Bindings, Touched
from sandbox._watch.scope import Scope
from sandbox._watch.snapshot import path_of

__tracebackhide__ = True


MAX_STREAM_ITEMS = 100_000
GRACE = 0.5  # seconds for which a recording waits on work that a call left running
_GLANCE = 0.002
_DISK_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, "SQLITE_FULL", "SQLITE_IOERR_WRITE", "53100"}


class PendingCall(msgspec.Struct, eq=False):
    """One call on its way through the sandbox."""

    tool: Tool
    fn: Callable[..., Any]
    kind: Kind
    positional: tuple[Any, ...]
    keywords: dict[str, Any]
    args: dict[str, Any]  # by name, ignored ones too
    injected: Mapping[str, Any] | None = None
    context: Mapping[str, Any] = {}  # the user's own part of what is injected
    as_sent: dict[str, Any] | None = None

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
    reads: bool | None = None  # whether its recording shows that its reach changes nothing
    seed: bytes = b""  # what its generated ids come from
    depth: int = 0  # how many writes came before it
    reached: list[Reach] = []
    touched: Touched | None = None
    line: Line | None = None  # once it is recorded
    changes: list[str] = []  # from an earlier recording
    faults: tuple[str, ...] = ()
    entry: Entry | None = None
    began: int = 0  # how many steps had begun, with this one

    @property
    def stream(self) -> bool:
        return self.kind in ("stream", "async stream")

    @property
    def only_reads(self) -> bool:
        """Whether the user has said that what it does outside changes nothing."""
        return self.tool.writes is False and not self.write if self.reads is None else self.reads

    @property
    def own(self) -> list[str]:
        return self.touched.own if self.touched else []

    @property
    def changed_context(self) -> bool:
        edits = self.touched.given if self.touched else ()
        return any(path_of(edit).partition(".")[0] in self.context for edit in edits)

    @property
    def changed_itself(self) -> bool:
        """Whether it changed its own object or its context, which later calls may read."""
        return bool(self.own) or self.changed_context

    def all_args(self) -> dict[str, Any]:
        return {**(self.injected or {}), **self.args}

    def left_out(self) -> list[Any]:
        """The ignored and injected values."""
        dropped = list((self.injected or {}).values())
        if self.tool.ignored:
            without(self.args, self.tool.ignored, dropped)
        return dropped

    def follow(self, write: "PendingCall | None", repeat: int) -> None:
        """Take its place after the run's last write."""
        name = b"%b %b %d" % (ascii(self.tool.name).encode(), self.key, repeat)
        self.seed = hashlib.sha256((write.seed if write else b"") + name).digest()
        self.depth = write.depth + 1 if write else 0

    def supplied(self) -> dict[str, Any]:
        """The ignored and injected values by name, which another call could be made with."""
        kept = without(self.args, self.tool.ignored)
        return {name: value for name, value in self.all_args().items() if name not in kept}

    def for_later(self) -> "PendingCall":
        """A copy that the agent can't change by reusing its arguments."""
        later = msgspec.structs.replace(self, again=True, reached=[], touched=None)
        shared = {id(value): value for value in self.left_out()}  # a context is not ours to copy
        with suppress(TypeError, copy.Error):
            later.positional, later.keywords, later.args = copy.deepcopy(
                (self.positional, self.keywords, self.args), shared
            )
        return later

    def respread(self) -> None:
        """Have the real tool get `args`, once they were changed."""
        if self.injected is not None:
            self.positional = self.args, dict(self.injected)
        elif self.tool.dispatched:
            self.positional, self.keywords = unbind_dispatched(self.tool.name, self.fn, self.args)
        else:
            self.positional, self.keywords = unbind(signature_of(self.fn), self.args)


# The path of a call is written once, as a generator. It yields what it must wait for: seconds to
# sleep, its place in the queue, or a call whose real tool is to run.
T = TypeVar("T")
Wait = float | Ticket | PendingCall
Resumable = Generator[Wait, Any, T]


class ToolRunner:
    """Runs real tools, sees what they do, and stops what they must not."""

    def __init__(
        self,
        world: World | None,
        coder: Coder,
        bindings: Bindings,
        tools: Mapping[str, Tool],
        prepare: Callable[[PendingCall], None],
        report: Callable[[SandboxError], SandboxError],
    ) -> None:
        self.stores = True  # false in a live run
        self.watches = True  # false where nothing is stored and nothing is forbidden
        self.pins_ids = world is not None
        self.unmade: dict[str, str] = {}  # hosts that lack an effect of this run's, and why
        self.forbid: Callable[[PendingCall, str], SandboxError] | None = None  # a new effect
        self._world, self._coder, self.bindings, self._prepare = world, coder, bindings, prepare
        self._tools, self._report = tools, report
        self._callees: dict[tuple[Tool, int], inner.Listeners] = {}
        self._inside = Scope[PendingCall]()
        self._lock = threading.Lock()
        self._under_way: dict[PendingCall, bool] = {}  # whether each has met another call's write
        self._writing: set[PendingCall] = set()
        self._refusals: dict[PendingCall, SandboxError] = {}

    def run(self, call: PendingCall) -> Resumable[Outcome]:
        tool = call.tool
        self._prepare(call)
        if tool.external and (refusal := self._refusal(call, "is external")):
            raise refusal
        call.source, call.running = "live", True
        try:
            with (
                self._inside.entered(None if tool.passthrough else call),
                _clock.letting_waits_end(),
            ):
                if tool.passthrough or not self.watches:
                    outcome: Outcome = yield call
                else:
                    outcome = yield from self._watched(call)
        finally:
            call.running = False  # a task that it started may outlive it
        if refusal := self._refusals.pop(call, None):
            raise refusal
        if isinstance(outcome.error, SandboxError):
            raise outcome.error
        if outcome.error and self.stores and _is_full_disk(outcome.error) and self._is_on_disk():
            raise SandboxError(
                f"{tool.name} failed because the disk is full, which is no answer of the world's, "
                "so it is not recorded. Free some space, or point TMPDIR at another disk."
            ) from outcome.error
        return outcome

    def _is_on_disk(self) -> bool:
        """A world in memory may only be acting out a full disk."""
        return any(getattr(self._world, "places", list)())

    def _watched(self, call: PendingCall) -> Resumable[Outcome]:
        from sandbox._watch.effects import Watch  # replay needs neither
        from sandbox._watch.ids import Pinned

        tool, watch = call.tool, Watch(self._world, partial(self._refuse, call))
        pinned: AbstractContextManager[object] = nullcontext()
        if self.pins_ids and not tool.external:
            now = _clock.current() and time.time()
            pinned = Pinned(tool.name, call.seed, call.depth, now or None)
        if not tool.repeatable:
            call.reached = watch.reached
        with (
            self.bindings.watching(tool.name, call.args, call.context) as call.touched,
            pinned,
            watch,
            inner.listening(callees) if (callees := self._callees_of(tool)) else nullcontext(),
        ):
            outcome: Outcome = yield call
            if self.stores and watch.is_busy() and not (call.external or tool.repeatable):
                # Mail is often sent in the background, and the call's line should show it.
                for _ in range(int(GRACE / _GLANCE)):
                    yield _GLANCE
                    if watch.reached or not watch.is_busy():
                        break
        if watch.refused:
            raise watch.refused
        return outcome

    def _callees_of(self, tool: Tool) -> inner.Listeners:
        """The declared writes that a tool's source names, and so may call past their wrappers."""
        key = tool, len(self._tools)
        if key not in self._callees:
            tools = {each: inner.body_of(each.function) for each in [*self._tools.values(), tool]}
            bodies = Counter(map(id, tools.values()))  # one that tools share tells nothing
            self._callees[key] = {
                id(body): partial(self.is_inner, other)
                for other, body in tools.items()
                if (other.external or (other.writes and not tool.writes))
                and not tool.external
                and body
                and bodies[id(body)] == 1
                and tool.code
                and any(part.rpartition(".")[2] == body.co_name for part in tool.code.parts)
            }
        return self._callees[key]

    def _refuse(self, call: PendingCall, reach: Reach) -> SandboxError | None:
        refusal, name = None, call.tool.name
        if why := self.unmade.get(reach.target) if reach.on_network else None:
            refusal = _missing_effect(call, str(reach), why)
        elif reach.read or call.tool.repeatable or call.only_reads:
            return None
        else:
            refusal = self._refusal(call, str(reach))
        if call.running:
            return refusal
        if self.stores and not (refusal or call.external or call.reached):
            refusal = SandboxError(
                f"Work that {name} left running was stopped since it {reach}, too late for the "
                f'recording to show it. Pass external="{name}" to wrap, or repeatable="{name}" if '
                "a repeat does no harm."
            )
        return refusal and self._report(refusal)

    def _refusal(self, call: PendingCall, doing: str) -> SandboxError | None:
        """Why this call may have no effect outside the world, if it may not."""
        if call.again:
            return WorldDiverged(
                f"{call.tool.name} was stopped as it was being run again, since it {doing}, which "
                "its recording does not show. If a repeat does no harm, pass "
                f'repeatable="{call.tool.name}" to wrap. Else record afresh with '
                f"{run_with('record')}."
            )
        if self.unmade:
            return _missing_effect(call, doing, next(iter(self.unmade.values())))
        return self.forbid(call, doing) if self.forbid else None

    def bound_values(self, call: PendingCall) -> dict[str, Any]:
        return self.bindings.values(call.tool.name, call.context)

    def apply_edits(
        self, call: PendingCall, line: Line
    ) -> Callable[[], AbstractContextManager[object]]:
        """Do to a served call's arguments what the real one did, and give a way to undo that."""
        if not (line.edits or call.context):
            return nullcontext
        edits = self._coder.loads(bytes(line.edits)) if line.edits else {}
        return self.bindings.apply(call.tool.name, call.args, call.context, edits).rewound

    def in_tool(self) -> bool:
        """Whether this code runs inside a real tool whose answer is being recorded."""
        outer = self._inside.get()
        return outer is not None and outer.running

    def is_inner(self, tool: Tool) -> bool:
        """Whether a real tool is making this call. If so, its effects count as that tool's."""
        outer = self._inside.get()
        if outer is None or not outer.running:
            return False
        if tool.external and (refusal := self._refusal(outer, f"calls the external {tool.name}")):
            raise self._refusals.setdefault(outer, refusal)
        outer.external |= tool.external
        if tool.writes or (tool.writes is None and self._world is None):
            self.mark_write(outer)
        return True

    def begin(self, call: PendingCall) -> None:
        with self._lock:
            self._under_way[call] = bool(self._writing)

    def mark_write(self, call: PendingCall) -> None:
        call.write = True
        with self._lock:
            if call in self._under_way:
                self._writing.add(call)
            for other in self._under_way:
                if other is not call:
                    self._under_way[other] = True

    def overlapped(self, call: PendingCall) -> bool:
        """Whether another call wrote while this one was under way."""
        return self._under_way[call]

    def end(self, call: PendingCall) -> None:
        with self._lock:
            del self._under_way[call]
            self._writing.discard(call)


def _is_full_disk(error: BaseException | None) -> bool:
    for _ in range(10):  # libraries wrap their drivers' errors, and a chain may be a loop
        codes = (getattr(error, name, None) for name in ("errno", "sqlite_errorname", "sqlstate"))
        if any(isinstance(code, int | str) and code in _DISK_FULL for code in codes):
            return True
        error = error and (error.__cause__ or error.__context__)
    return False


def _missing_effect(call: PendingCall, doing: str, why: str) -> SandboxError:
    if call.again and not call.write:  # on a walk of the cassette
        return CannotRebuild(f"it {doing}, and {why}")
    return CassetteMiss(
        f"{call.tool.name} was stopped since it {doing}, where the state is not the run's: {why}.\n"
        f"  Fix: record this run afresh with {run_with('record')}."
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
