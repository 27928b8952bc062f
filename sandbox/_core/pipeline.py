"""The one path that every call takes: trace, then faults, then its true answer."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Literal

from msgspec import Raw

from sandbox._calls import Outcome
from sandbox._cassette.format import Cassette
from sandbox._cassette.matching import Matcher
from sandbox._codec import call_key, plain_json
from sandbox._codec.ignore import without
from sandbox._core.call_queue import CallQueue
from sandbox._core.capture import Capture
from sandbox._core.catch_up import WorldTracker
from sandbox._core.inject import with_faults
from sandbox._core.record import Recorder
from sandbox._core.registry import Registry, Tool
from sandbox._core.replay import Replayer
from sandbox._core.run_tool import PendingCall, Resumable, ToolRunner
from sandbox._errors import (
    CassetteError,
    CassetteMiss,
    Halt,
    SandboxError,
    UnstorableValue,
    run_with,
)
from sandbox._protocols import World
from sandbox._trace import Entry, Step, to_step
from sandbox._watch.bound import Bindings
from sandbox.faults._plan import Plan

__tracebackhide__ = True


NOT_TAKEN: Any = object()


class Pipeline:
    def __init__(
        self, mode: str, cassette: Cassette, world: World | None, capture: Capture, plan: Plan
    ) -> None:
        self.mode = mode
        self.open = False
        self.errors: list[SandboxError] = []
        self.checks_code = True
        self.halts = False  # a suite's trial ends at its first error, so nothing more is paid for
        self.max_steps: int | None = None
        self.halted: Literal["steps", "external"] | None = None
        self.refresh: Callable[[PendingCall], Resumable[Outcome]] | None = None
        self.registry = Registry()
        self.capture = capture
        self.coder = capture.coder
        self.coder.report_to(self.report)
        self.plan = plan
        bindings = Bindings(world, capture.redactor)
        self.runner = ToolRunner(
            world, self.coder, bindings, self.registry.tools, capture.prepare, self.report
        )
        self.runner.stores = mode != "live"
        self.runner.watches = mode != "live" or world is not None
        self.tracker = WorldTracker(world, self.runner, capture)
        self.matcher = Matcher(cassette, self.registry.declared)
        self.queue = CallQueue()
        self.replayer = Replayer(self.matcher, capture, self.runner, self.tracker)
        self.recorder = Recorder(self.matcher, capture, self.runner, self.tracker)
        self.recorder.makes_lines = mode != "live"
        self.replayer.on_served = self.recorder.keep_served
        self.entries: list[Entry | list[Entry]] = []  # a list holds the place of a slower call
        self._steps: list[Step] = []
        self._settled = 0
        self._hidden: list[tuple[CassetteMiss, tuple[str, ...]]] = []

    def bind(self, tool: Tool) -> None:
        tool.checks_code = self.checks_code
        if not tool.passthrough:
            self.runner.bindings.add(tool.name, tool.function, tool.ignored)

    def quick_read(self, call: PendingCall) -> Any:
        """The commonest call: a replayed read with JSON arguments and one answer. Else `NOT_TAKEN`.

        It gives what `begin` would, in about half the time.
        """
        started, tool = time.perf_counter(), call.tool
        if self.mode != "replay" or self.halts or not self.open:
            return NOT_TAKEN
        if tool.ignored or tool.vary or tool.volatile or tool.passthrough:
            return NOT_TAKEN
        redactor = self.capture.redactor
        if self.plan.injections or self.registry.unchecked or redactor.eager or redactor.aliases:
            return NOT_TAKEN
        # A recorded key holds no credential, so a call with one finds nothing here.
        args = plain_json(call.args)
        stored = args and self.matcher.take_read(tool.name, call_key(call.args), tool.current)
        if not (args and stored):
            return NOT_TAKEN
        try:
            result = self.coder.loads(bytes(stored))
        except CassetteError:
            return NOT_TAKEN
        next(tool.numbers)
        seconds = time.perf_counter() - started
        call.entry = Entry(tool, Raw(args), stored, None, "cassette", seconds, False)
        self.entries.append(call.entry)
        call.began = len(self.entries)
        return result

    def begin(self, call: PendingCall) -> Outcome | Resumable[Outcome]:
        """The outcome, if there is nothing to wait for; otherwise the work that will give it."""
        tool = call.tool
        self.require_open(tool)
        if self.registry.unchecked:
            self._check_names()
        if tool.arranges:
            return self._arrange(call)
        number = next(tool.numbers)
        if self.mode != "replay" or self.plan.injections or tool.passthrough or self.halts:
            return self._call(call, number)
        started = time.perf_counter()
        try:
            self.capture.identify(call)
            self.tracker.place(call)
            outcome = self.replayer.replay(call)
        except SandboxError as error:
            outcome = Outcome(error=self.report(error))
        self.entries.append(self._entry(call, outcome, started))
        call.began = len(self.entries)
        return outcome

    def ended(self, call: PendingCall) -> None:
        """Note how many later steps began while this one was under way."""
        if call.entry:
            call.entry.overlaps = len(self.entries) - call.began

    def wrong_call(self, tool: Tool, keywords: dict[str, Any], error: TypeError) -> None:
        """Arguments that don't fit the signature fail alike in every mode, and count as a step."""
        self.require_open(tool)
        next(tool.numbers)
        args = without(keywords, tool.ignored)
        if not tool.arranges:
            self.entries.append(Entry(tool, args, None, error, "live", 0.0, False))

    def require_open(self, tool: Tool, *, begun: bool = False) -> None:
        if self.max_steps is not None and len(self.entries) - begun >= self.max_steps:
            self.halted = self.halted or "steps"
        if self.halted or (self.halts and (self.errors or not self.open)):
            raise Halt
        if not self.open:
            raise SandboxError(
                f"{tool.name} was called outside its sandbox. Make the call inside the `with` "
                "block, and wrap the tools again for each new sandbox."
            )

    def report(self, error: SandboxError) -> SandboxError:
        """Keep an error for the exit, since the agent may swallow it."""
        if any(error is known for known in self.errors[-1:]):
            return error
        error.args = tuple(self.capture.redactor.text(str(arg)) for arg in error.args)
        self.errors.append(error)
        if isinstance(error, CassetteMiss) and self.open:
            # A model that is shown the nearest recording copies it.
            self._hidden.append((error, error.args))
            heading, *rest = str(error).splitlines()
            error.args = ("\n".join([heading, *(text for text in rest if "  Fix: " in text[:7])]),)
        return error

    def stop(self, error: SandboxError) -> SandboxError:
        """Report an error that arose in the agent's own flow, which ends a suite's trial."""
        self.report(error)
        if self.halts:
            raise Halt from error
        return error

    def reveal_misses(self) -> None:
        while self._hidden:
            miss, whole = self._hidden.pop()
            miss.args = whole

    def steps(self) -> list[Step]:
        """The finished calls. Those before the first one still under way are built only once."""
        with self.matcher.lock:
            while self._settled < len(self.entries) and (entry := self.entries[self._settled]):
                entry = entry[0] if isinstance(entry, list) else entry
                self._steps.append(to_step(entry, self.coder))
                self._settled += 1
            later = [to_step(entry, self.coder) for entry in self._finished(self._settled)]
        return self._steps + later if later else self._steps

    def calls_made(self) -> Counter[str]:
        return Counter(entry.tool.name for entry in self._finished())

    def tally(self) -> Counter[str]:
        """How many calls were replayed, and how many missed."""
        tally = Counter[str]()
        for entry in self._finished():
            if isinstance(entry.error, CassetteMiss):
                tally["missed"] += 1
            elif entry.source == "cassette":
                tally["replayed"] += 1
        return tally

    def _check_names(self) -> None:
        try:
            with self.matcher.lock:
                self.registry.check_names()
        except SandboxError as error:
            raise self.stop(error) from None

    def _finished(self, start: int = 0) -> Iterator[Entry]:
        for entry in self.entries[start:]:
            yield from entry if isinstance(entry, list) else [entry]

    def _call(self, call: PendingCall, number: int) -> Resumable[Outcome]:
        started, outcome, place = time.perf_counter(), Outcome(), list[Entry]()
        self.entries.append(place)
        call.began = len(self.entries)
        try:
            self._identify(call)
            name = call.tool.name
            faults = self.plan.injections and self.plan.faults_for(
                name, number, call.key, call.all_args()
            )
            if faults:
                outcome = yield from with_faults(call, faults, self._true_answer, self._results)
            else:
                outcome = yield from self._answer(call)
        except SandboxError as error:
            call.stored, outcome = None, Outcome(error=error)
            if self.halted:
                raise Halt from error
            self.stop(error)
        except BaseException as error:
            call.stored, outcome = None, Outcome(error=error)
            raise
        finally:
            place.append(self._entry(call, outcome, started))
            self.ended(call)
        return outcome

    def _arrange(self, call: PendingCall) -> Resumable[Outcome]:
        try:
            self._identify(call)
            return (yield from self._answer(call))
        except SandboxError as error:
            raise self.stop(error) from error.__cause__

    def _answer(self, call: PendingCall) -> Resumable[Outcome]:
        """The call's true answer: from the cassette, or else from the real tool."""
        tool, has_world = call.tool, self.tracker.world is not None
        if tool.passthrough or (self.mode == "live" and not has_world):
            call.write = bool(tool.writes)
            return (yield from self.runner.run(call))
        if self.mode == "replay":
            with self.matcher.lock:
                self.tracker.place(call)
                return self.replayer.replay(call)
        ticket = self.queue.ask(tool.name, alone=has_world or tool.runs_alone)
        try:
            if ticket.ready:
                yield ticket
                self.require_open(tool, begun=True)
            self.tracker.check()
            self.tracker.place(call)
            if self.refresh:
                return (yield from self.refresh(call))
            served = None
            if self.mode == "extend":
                with self.matcher.lock:
                    if fix := self._why_not_extend():
                        return self.replayer.replay(call, fix)
                    if (outcome := self.replayer.serve(call, repeat=False)) is not None:
                        return outcome
                    if self.replayer.holds_as_external(call):
                        raise self.replayer.miss(call)
                    served = self.replayer.slot(call)
                yield from self.tracker.catch_up()
            return (yield from self.recorder.ask(call, served))
        finally:
            self.queue.end(ticket)

    def _why_not_extend(self) -> str | None:
        header = self.matcher.cassette.header
        if header and header.world and self.tracker.world is None:
            return "pass world= to the sandbox, as extend needs the cassette's world to add it."
        if obstacle := self.tracker.obstacle:
            return f"extend can't add it, as {obstacle}. Record with {run_with('record')}."
        return None

    def _identify(self, call: PendingCall) -> None:
        try:
            self.capture.identify(call)
        except SandboxError:
            if self.mode != "live" and not call.tool.passthrough:  # else no key is needed
                raise

    def _true_answer(self, call: PendingCall) -> Resumable[Outcome]:
        """Once a result is cut, what is left of a secret can no longer be told by its look."""
        outcome = yield from self._answer(call)
        if self.mode == "live":
            with suppress(UnstorableValue):
                self.capture.redactor.json(self.coder.dumps(outcome.result))
        return outcome

    def _results(self, call: PendingCall) -> Iterator[Any]:
        yield from self.replayer.recorded_results(call)
        for entry in self._finished():
            if entry.tool.name == call.tool.name and entry.error is None and not entry.faults:
                yield to_step(entry, self.coder).result

    def _entry(self, call: PendingCall, outcome: Outcome, started: float) -> Entry:
        """Snapshots, so that the trace does not change when the agent changes what it got."""
        args = Raw(call.raw) if call.raw else without(call.args, call.tool.ignored)
        result = outcome.result
        if call.stored is not None:
            result = call.stored.result or call.stored.items or None
        elif result is not None:
            with suppress(UnstorableValue):
                result = Raw(self.coder.dumps(result))
        seconds = time.perf_counter() - started
        entry = Entry(call.tool, args, result, outcome.error, call.source, seconds, call.write)
        entry.faults, entry.cut, entry.status = call.faults, outcome.cut, call.status
        call.entry = entry
        return entry
