"""Running a real tool, and all the waiting that a call may have to do, sync and async."""

import errno
import re
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, aclosing, closing, suppress
from functools import partial
from pathlib import Path
from types import CodeType, CoroutineType
from typing import TYPE_CHECKING, Any, TypeVar, cast

import msgspec
from msgspec import Raw

from sandbox import _clock
from sandbox._calls import Outcome, Reach
from sandbox._cassette.format import MAX_LINE_BYTES
from sandbox._codec import Coder
from sandbox._core.keys import Keys
from sandbox._core.tools import PendingCall, Tool
from sandbox._errors import (
    CannotRebuild,
    CassetteMiss,
    SandboxError,
    UnstorableValue,
    WorldDiverged,
    run_with,
)
from sandbox._http.traffic import Traffic
from sandbox._protocols import World, extras_of
from sandbox._shapes import is_error
from sandbox._watch import acts, effects, hooks, ids, inner, inputs, scope, sockets
from sandbox._watch.snapshot import path_of
from sandbox._watch.surroundings import Watching
from sandbox.faults._requests import RequestPlan

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from concurrent.futures import Future

    from sandbox._http.tools import Requests

__tracebackhide__ = True

MAX_STREAM_ITEMS = 100_000
GRACE = 0.5  # seconds for which a recording waits on work that a call left running
REPEAT_GRACE = 5.0  # the same for a call that is run again, as nothing is stopped after the exit
PATIENCE = 3.0  # seconds with no call ending, after which a read and a write may overlap
STALL = 20  # patiences with no call ending, after which waiting is taken for a deadlock
_GLANCE = 0.002
_WRONG_PLACE = re.compile(
    "attached to a different loop|bound to a different event loop|Event loop is closed"
    "|created in a thread can only be used in that|switch to a different thread"
)
_DISK_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, "SQLITE_FULL", "SQLITE_IOERR_WRITE", "53100"}


# Work that has to wait is a generator, written once for sync and async callers. It yields what it
# waits for: seconds to sleep, its place in the queue, or a call whose async tool is to run.
T = TypeVar("T")
Resumable = Generator["float | Ticket | PendingCall", Any, T]
Forbid = Callable[[str, str], SandboxError]  # given a tool's name and what it is doing


class Real(msgspec.Struct, eq=False):
    """One run of a real tool, and what it was seen to do."""

    runner: "Runner"
    unmade: Mapping[str, str]  # the hosts that lack an effect of this run's, and why
    external: bool
    reached: list[Reach] = []
    seen: Watching | None = None  # its surroundings, unless nothing is watched
    running: bool = True  # a task that it started may outlive it
    refusal: SandboxError | None = None  # which the tool may have swallowed
    requests: "Requests | None" = None
    exchanges: Raw | None = None  # if they hold all that it did outside

    def refuse(self, error: SandboxError) -> SandboxError:
        self.refusal = self.refusal or error
        return self.refusal

    @property
    def changed_memory(self) -> bool:
        """Whether it changed its own object, its context, or anything else that a tool reads."""
        return bool(self.seen and (self.seen.own or self.seen.changed or self.changed_context))

    @property
    def changed_context(self) -> bool:
        if not (self.seen and self.seen.edits):
            return False
        roots = (path_of(edit).partition(".")[0] for edit in self.seen.edits)
        return not self.seen.contexts.keys().isdisjoint(roots)


class Runner:
    """Runs real tools, sees what they do, and stops what they must not.

    `stores` is false in a live run, and `forbid` refuses every new effect.
    """

    def __init__(
        self,
        world: World | None,
        keys: Keys,
        traffic: Traffic,
        tools: Mapping[str, Tool],
        report: Callable[[SandboxError], SandboxError],
        *,
        stores: bool,
        pins_ids: bool,
        forbid: Forbid | None,
    ) -> None:
        self._keys, self._tools, self._report = keys, tools, report
        self.traffic = traffic
        self.loop: AbstractEventLoop | None = None  # that of the run's last async call
        self._stores, self._forbid = stores, forbid
        self._watches = stores or world is not None or forbid is not None
        self._pins_ids = pins_ids and world is not None
        self._world, self._told = world, extras_of(world).places
        self._files: list[Path] = []
        self._callees: dict[Tool, inner.Listeners] = {}
        self._bodies: tuple[int, list[tuple[Tool, CodeType]]] = 0, []  # of so many tools' writes
        self._lock = threading.Lock()
        self._hooked: dict[object, ExitStack] = {}  # by whether they watch, or "requests"
        self._left_running: list[effects.Watch] = []

    def run(self, call: PendingCall, unmade: Mapping[str, str]) -> Resumable[Outcome]:
        """Leaves what was seen in `call.real`."""
        tool = call.tool
        self._keys.prepare(call)
        if tool.external and (refusal := self._refusal(call, unmade, "is external")):
            raise refusal
        real = call.real = Real(self, unmade, tool.external)
        watch, inside = self._scope(call, real)
        token = hooks.current.set(inside)
        try:
            if "async" in call.kind or inside.needs_care:
                outcome = yield from self._run_with_care(call, inside)
            else:
                outcome = _run(call, self._keys.coder)
            if watch and (watch.jobs or watch.tasks):
                yield from self._linger(call, real, watch)
        except* inner.Stopped as stopped:
            raise inner.cause_of(stopped) from None
        finally:
            if watch and watch.settle():
                self._left_running.append(watch)
            real.running = False
            hooks.current.reset(token)
            if watch and real.seen:
                real.seen.end(tool.writes is not False, watch.sets_session)
            if inside.ids and inside.ids.marks:
                self.traffic.draws.append(inside.ids)
        if refusal := (watch and watch.refused) or real.refusal:
            raise refusal
        if outcome.error or "async" in call.kind:
            self._check_error(call, outcome)
        if real.requests:
            real.exchanges = real.requests.finish()
        return outcome

    def let_go(self) -> None:
        """Leave alone, from now on, whatever work the calls left running."""
        left, self._left_running = self._left_running, []
        for watch in left:
            call = watch.call
            watch.release(repeat=call.again)
            # Nobody could wait for these, and whatever they do was done when it was recorded.
            for task in watch.tasks if call.again and "async" not in call.kind else ():
                with suppress(RuntimeError):  # its loop is closed
                    task.get_loop().call_soon_threadsafe(task.cancel)

    def release(self) -> None:
        """Take the hooks out. A later real call, as in a catch-up, puts them in again."""
        self.let_go()
        with self._lock:
            hooked, self._hooked = self._hooked, {}
        for stack in reversed(hooked.values()):
            stack.close()

    def in_tool(self) -> bool:
        """Whether this code runs inside a real tool whose answer is being recorded."""
        return self._outer() is not None

    def is_inner(self, tool: Tool) -> bool:
        """Whether a real tool is making this call. If so, its effects count as that tool's."""
        if not (outer := self._outer()):
            return False
        real, doing = cast(Real, outer.real), f"calls the external {tool.name}"
        if tool.external and (refusal := self._refusal(outer, real.unmade, doing)):
            raise real.refuse(refusal)
        if tool.name not in (called := outer.noted().tools):
            called.append(tool.name)
        real.external |= tool.external
        if tool.writes or (tool.writes is None and self._world is None):
            mark_write(outer)
        return True

    def _outer(self) -> PendingCall | None:
        inside = hooks.current.get()
        while inside and not (inside.call and inside.call.real.runner is self):
            inside = inside.outer
        call: PendingCall | None = inside.call if inside else None
        return (
            call if call and call.real and call.real.running and not call.tool.passthrough else None
        )

    def _scope(self, call: PendingCall, real: Real) -> tuple[effects.Watch | None, scope.Scope]:
        """With the hooks in place. A call that is not watched stays under any outer one's watch."""
        tool, outer = call.tool, hooks.current.get()
        watches = (self._watches or call.again or bool(call.under)) and not tool.passthrough
        if watches not in self._hooked:
            self._hook(watches)
        hooks.renew()
        pinned = outer.ids if outer else None
        if not watches:
            return None, scope.Scope(call, outer, outer.watch if outer else None, pinned)
        reached = [] if tool.repeatable else real.reached
        guarded = call.again or self._forbid is not None
        now = time.time() if _clock.holders else None
        watch = effects.Watch(call, self._refuse, self._places, guarded, reached, now)
        if self._pins_ids and not tool.external:
            pinned = ids.Pinned(real, tool.name, call.seed, call.depth, now)
        if call.under or tool.records_http:
            watch.route = self._route(call, real, watch)
        seen = real.seen = tool.reader.watching(call.args, call.context)
        return watch, scope.Scope(call, outer, watch, pinned, self._callees_of(tool), seen.inputs)

    def _hook(self, watches: bool) -> None:
        sets = [scope.hooks, *([sockets.hooks, acts.hooks, inputs.hooks] if watches else [])]
        sets += [ids.hooks] if watches and self._pins_ids else []
        is_first = self._hold(watches, hooks.in_place(*sets))
        if is_first and watches and self._world is not None and None in self._told():
            self._files = effects.files_of(self._world.fingerprint)

    def _hold(self, name: object, hooked: AbstractContextManager[None]) -> bool:
        with self._lock:
            if is_first := name not in self._hooked:
                (stack := ExitStack()).enter_context(hooked)
                self._hooked[name] = stack
        return is_first

    def _route(self, call: PendingCall, real: Real, watch: effects.Watch) -> object:
        """Only in a world can a write be run again, so only there are its requests kept."""
        traffic, plan, ask = self.traffic, RequestPlan(None, call.injections), cast(Any, None)
        if call.under:
            call.noted().counts = plan.counts
        if call.tool.records_http and self._world is not None:
            if self._stores or call.again:
                real.requests = traffic.requests(call.tool.name, call.exchanges, watch)
            ask = real.requests.ask if real.requests else traffic.hosts.freshen
        elif not call.under:
            return None
        self._hold("requests", traffic.intercepted())
        return traffic.route_of_call(ask, plan, watch, real.refuse)

    def _places(self) -> list[Any]:
        return [*self._told(), *self._files]

    def _run_with_care(self, call: PendingCall, inside: scope.Scope) -> Resumable[Outcome]:
        is_async = "async" in call.kind
        with scope.looking_out(inside):
            return (yield call) if is_async else _run(call, self._keys.coder)

    def _linger(self, call: PendingCall, real: Real, watch: effects.Watch) -> Resumable[None]:
        """Mail is often sent in the background. A line should show it, and a repeat be stopped."""
        if (self._stores or call.again) and not (real.external or call.tool.repeatable):
            for _ in range(int((REPEAT_GRACE if call.again else GRACE) / _GLANCE)):
                # While a sync tool's thread waits, its event loop stands still.
                is_known = watch.reached and not real.requests  # else each one is stored
                if is_known or not watch.is_busy(tasks="async" in call.kind):
                    break
                yield _GLANCE

    def _check_error(self, call: PendingCall, outcome: Outcome) -> None:
        """Some failures say nothing of the world, only of how the test was run."""
        name, error = call.tool.name, outcome.error
        if isinstance(error, SandboxError):
            raise error
        if not (self._stores or call.again):
            return
        # A world in memory may only be acting out a full disk.
        if any(map(_is_full_disk, _chain(error))) and any(self._told()):
            raise SandboxError(
                f"{name} failed because the disk is full, which is no answer of the world's, "
                "so it is not recorded. Free some space, or point TMPDIR at another disk."
            ) from error
        said = _chain(error) if error else [outcome.result] * is_error(outcome.result)
        if wrong := next(filter(None, map(_wrong_place, said)), None):
            raise SandboxError(
                f"{name} used a client that belongs to another event loop or thread ({wrong}), "
                "which is no answer of the world's. Make the client where the tool runs; and in "
                "async code, use `async with Sandbox(...)` and `await box.acatch_up()`."
            ) from error

    def _callees_of(self, tool: Tool) -> inner.Listeners:
        """The declared writes that a tool's source names, and so may call past their wrappers."""
        if self._bodies[0] != len(self._tools):
            tools = {each: inner.body_of(each.function) for each in [*self._tools.values()]}
            shared = Counter(map(id, tools.values()))  # one that tools share tells nothing
            writes = [(t, b) for t, b in tools.items() if t.writes and b and shared[id(b)] == 1]
            self._bodies, self._callees = (len(tools), writes), {}
        if (found := self._callees.get(tool)) is None:
            code = tool.code if self._bodies[1] and not tool.external else None
            named = {part.rpartition(".")[2] for part in code.parts} if code else ()
            found = self._callees[tool] = {
                id(body): partial(self.is_inner, other)
                for other, body in self._bodies[1]
                if body.co_name in named and (other.external or not tool.writes)
                if body is not inner.body_of(tool.function)
            }
        return found

    def _refuse(self, call: PendingCall, reach: Reach) -> SandboxError | None:
        """Asked before each act outside the world."""
        real, name = cast(Real, call.real), call.tool.name
        if why := real.unmade.get(reach.target) if reach.on_network else None:
            refusal: SandboxError | None = _missing_effect(call, str(reach), why)
        elif reach.read or call.tool.repeatable or call.only_reads:
            return None
        else:
            refusal = self._refusal(call, real.unmade, str(reach))
        if real.running:
            return refusal
        if self._stores and not (refusal or real.external or real.reached):
            refusal = SandboxError(
                f"Work that {name} left running was stopped since it {reach}, too late for the "
                f'recording to show it. Pass external="{name}" to wrap, or repeatable="{name}" if '
                "a repeat does no harm."
            )
        return refusal and self._report(refusal)

    def _refusal(
        self, call: PendingCall, unmade: Mapping[str, str], doing: str
    ) -> SandboxError | None:
        """Why this call may have no effect outside the world, if it may not."""
        name = call.tool.name
        if call.again:
            return WorldDiverged(
                f"{name} was stopped as it was being run again, since it {doing}, which its "
                f'recording does not show. If a repeat does no harm, pass repeatable="{name}" to '
                f"wrap. Else record afresh with {run_with('record')}."
            )
        if unmade:
            return _missing_effect(call, doing, next(iter(unmade.values())))
        return self._forbid(name, doing) if self._forbid else None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):  # libraries wrap their drivers' errors, and a chain may be a loop
        if error is not None:
            yield error
            grouped = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else None
            error = grouped or error.__cause__ or error.__context__


def _is_full_disk(error: BaseException) -> bool:
    codes = (getattr(error, name, None) for name in ("errno", "sqlite_errorname", "sqlstate"))
    return any(isinstance(code, int | str) and code in _DISK_FULL for code in codes)


def _wrong_place(failure: object) -> str | None:
    found = _WRONG_PLACE.search(repr(getattr(failure, "args", failure))[:2000])
    return found and found[0]


def _missing_effect(call: PendingCall, doing: str, why: str) -> SandboxError:
    if call.again and not call.write:  # on a walk of the cassette
        return CannotRebuild(f"it {doing}, and {why}")
    return CassetteMiss(
        f"{call.tool.name} was stopped since it {doing}, where the state is not the run's: {why}.\n"
        f"  Fix: record this run afresh with {run_with('record')}."
    )


class Ticket(msgspec.Struct, eq=False):
    queue: "CallQueue"
    tool: str
    alone: bool
    thread: int
    ready: "Future[None] | None" = None  # None if there was no need to wait
    ended: int = 0
    idle: int = 0
    overlapped: bool = False  # another call wrote while this one was under way

    def wait(self) -> None:
        if self.ready:
            self.queue.block(self)
            while not self.ready.done():
                try:
                    self.ready.result(PATIENCE)
                except TimeoutError:
                    self.queue.lose_patience(self)

    async def await_(self) -> None:
        import asyncio

        if self.ready:
            ready = asyncio.wrap_future(self.ready)
            while not (await asyncio.wait([ready], timeout=PATIENCE))[0]:
                self.queue.lose_patience(self)


class CallQueue:
    """The order in which real calls run: reads together, anything else alone, first come first.

    It only makes overlaps rare. Whether one happened is judged afterwards, so a call can be let
    through where waiting would hang.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: set[Ticket] = set()
        self._alone: list[Ticket] = []  # the running calls that asked to be alone
        self._writing: set[Ticket] = set()
        self._waiting: deque[Ticket] = deque()
        self._ended = 0

    def ask(self, tool: str, *, alone: bool) -> Ticket:
        ticket = Ticket(self, tool, alone, threading.get_ident())
        with self._lock:
            if not self._waiting and not (self._running and self._clashes(ticket)):
                self._start(ticket)
            else:
                from concurrent.futures import Future  # most runs never wait

                ticket.ready, ticket.ended = Future(), self._ended
                ticket.ready.set_running_or_notify_cancel()
                self._waiting.append(ticket)
        return ticket

    def end(self, ticket: Ticket) -> None:
        with self._lock:
            self._ended += 1
            if ticket not in self._running:
                self._waiting.remove(ticket)
            elif ticket.alone:
                self._alone.remove(ticket)
            self._running.discard(ticket)
            self._writing.discard(ticket)
            while self._waiting and not self._clashes(self._waiting[0]):
                self._start(self._waiting.popleft())

    def writes(self, ticket: Ticket) -> None:
        with self._lock:
            if ticket in self._running:
                self._writing.add(ticket)
            for other in self._running:
                other.overlapped |= other is not ticket

    def block(self, ticket: Ticket) -> None:
        """A thread is about to wait, which stops its own event loop's tasks from ever ending."""
        with self._lock:
            if ticket in self._running:
                return
            if any(other.thread == ticket.thread for other in self._running):
                self._force(ticket)
            elif any(o.thread == ticket.thread and o is not ticket for o in self._waiting):
                self._waiting.remove(ticket)
                self._waiting.appendleft(ticket)
                if not self._clashes(ticket):
                    self._force(ticket)

    def lose_patience(self, ticket: Ticket) -> None:
        """One call may be waiting for another that is queued behind it."""
        with self._lock:
            ticket.idle = ticket.idle + 1 if ticket.ended == self._ended else 0
            ticket.ended = self._ended
            if ticket in self._running or not ticket.idle:
                return
            if not (ticket.alone and self._alone):
                self._force(ticket)
            elif ticket.idle >= STALL:
                holder = self._alone[0].tool
                raise SandboxError(
                    f"{ticket.tool} waited {STALL * PATIENCE:g} s for {holder}, as calls that may "
                    f"write run one at a time. If {holder} waits for a worker that calls tools, "
                    "start that worker inside it, or name it in passthrough=."
                )

    def _clashes(self, ticket: Ticket) -> bool:
        return bool(self._running if ticket.alone else self._alone)

    def _force(self, ticket: Ticket) -> None:
        self._waiting.remove(ticket)
        self._start(ticket)

    def _start(self, ticket: Ticket) -> None:
        ticket.overlapped = bool(self._writing)
        self._running.add(ticket)
        if ticket.alone:
            self._alone.append(ticket)
        if ticket.ready:
            ticket.ready.set_result(None)


def mark_write(call: PendingCall) -> None:
    call.write = True
    if call.ticket:
        call.ticket.queue.writes(call.ticket)


def drive(work: Resumable[T], coder: Coder) -> T:
    loops = reply = None
    try:
        wait = next(work)
        while True:
            try:
                if isinstance(wait, PendingCall):  # an async tool, to catch up from sync code
                    from sandbox._loops import Loops

                    loops = loops or Loops()
                    reply = loops.run(_arun(wait, coder), cast(Real, wait.real).runner.loop)
                elif isinstance(wait, Ticket):
                    wait.wait()
                else:
                    time.sleep(wait)
            except BaseException as error:
                wait = work.throw(error)
            else:
                wait = work.send(reply)
    except StopIteration as done:
        return cast(T, done.value)
    finally:
        if loops:
            loops.close()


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


async def _await(wait: float | Ticket | PendingCall, coder: Coder) -> Outcome | None:
    import asyncio  # slow to import, and sync users never need it

    if isinstance(wait, PendingCall):
        return await _arun(wait, coder)
    if isinstance(wait, Ticket):
        await wait.await_()
    elif time.monotonic.__name__ == "fake_monotonic":
        await asyncio.to_thread(time.sleep, wait)  # freezegun has stopped the loop's clock
    else:
        await asyncio.sleep(wait)
    return None


def _run(call: PendingCall, coder: Coder) -> Outcome:
    """Only an `Exception` is an answer; a cancellation or interrupt is not."""
    stream = call.kind != "sync"
    outcome = Outcome([] if stream else None)
    try:
        result = call.fn(*call.positional, **call.keywords)
        if type(result) is CoroutineType:
            result.close()
            raise SandboxError(
                f"{call.tool.name} is a plain function that returned a coroutine, so replay "
                "could not tell that it is awaited. Declare it, or its decorator's wrapper, with "
                "async def, and await the result there."
            )
        if not stream:
            outcome.result = result
            return outcome
        keep = _collector(call, outcome.result, coder)
        with closing(result):
            while True:
                keep(next(result))
    except Exception as error:
        if stream and isinstance(error, StopIteration):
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
