"""The one path that every call takes: trace, then faults, then its true answer."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from msgspec import Raw

from sandbox._calls import Outcome
from sandbox._cassette.format import Cassette
from sandbox._cassette.matching import Matcher
from sandbox._codec import call_key, plain_json
from sandbox._codec.ignore import without
from sandbox._core.call_queue import CallQueue
from sandbox._core.capture import Capture
from sandbox._core.catch_up import WorldTracker
from sandbox._core.record import Recorder
from sandbox._core.registry import Registry, Tool
from sandbox._core.replay import Replayer
from sandbox._core.run_tool import PendingCall, Resumable, ToolRunner
from sandbox._errors import CassetteError, CassetteMiss, SandboxError, UnstorableValue, run_with
from sandbox._protocols import World
from sandbox._trace import Entry, Step, to_step
from sandbox.faults._fault import Target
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
        self.registry = Registry()
        self.capture = capture
        self.coder = capture.coder
        self.coder.report_to(self.report)
        self.plan = plan
        self.runner = ToolRunner(capture.prepare, has_world=world is not None)
        self.tracker = WorldTracker(world, self.runner, capture)
        self.matcher = Matcher(cassette, self.registry.declared)
        self.queue = CallQueue()
        self.replayer = Replayer(self.matcher, capture, self.runner, self.tracker)
        self.recorder = Recorder(
            self.matcher, capture, self.runner, self.tracker, extends=mode == "extend"
        )
        self.replayer.on_served = self.recorder.keep_served
        self.entries: list[Entry | list[Entry]] = []  # a list holds the place of a slower call
        self._steps: list[Step] = []
        self._settled = 0

    def quick_read(self, call: PendingCall) -> Any:
        """The commonest call: a replayed read with JSON arguments and one answer. Else `NOT_TAKEN`.

        It gives what `begin` would, in about half the time.
        """
        started, tool = time.perf_counter(), call.tool
        if self.mode != "replay" or tool.ignored or tool.vary or tool.passthrough or not self.open:
            return NOT_TAKEN
        if self.plan.injections or self.registry.unchecked or self.capture.redactor.eager:
            return NOT_TAKEN
        # A recorded key holds no credential, so a call with one finds nothing here.
        args = plain_json(call.args)
        if (
            args is None
            or (stored := self.matcher.take_read(tool.name, call_key(call.args))) is None
        ):
            return NOT_TAKEN
        try:
            result = self.coder.loads(bytes(stored))
        except CassetteError:
            return NOT_TAKEN
        next(tool.numbers)
        seconds = time.perf_counter() - started
        self.entries.append(Entry(tool, Raw(args), stored, None, "cassette", seconds, False))
        return result

    def begin(self, call: PendingCall) -> Outcome | Resumable[Outcome]:
        """The outcome, if there is nothing to wait for; otherwise the work that will give it."""
        tool = call.tool
        self.require_open(tool)
        if self.registry.unchecked:
            self._check_names()
        number = next(tool.numbers)
        if self.mode != "replay" or self.plan.injections or tool.passthrough:
            return self._call(call, number)
        started = time.perf_counter()
        try:
            self.capture.identify(call)
            outcome = self.replayer.replay(call)
        except SandboxError as error:
            outcome = Outcome(error=self.report(error))
        self.entries.append(self._entry(call, outcome, started))
        return outcome

    def wrong_call(self, tool: Tool, keywords: dict[str, Any], error: TypeError) -> None:
        """Arguments that don't fit the signature fail alike in every mode, and count as a step."""
        self.require_open(tool)
        next(tool.numbers)
        args = without(keywords, tool.ignored)
        self.entries.append(Entry(tool, args, None, error, "live", 0.0, False))

    def require_open(self, tool: Tool) -> None:
        if not self.open:
            raise SandboxError(
                f"{tool.name} was called outside its sandbox. Make the call inside the `with` "
                "block, and wrap the tools again for each new sandbox."
            )

    def report(self, error: SandboxError) -> SandboxError:
        """Keep an error for the exit, since the agent may swallow it."""
        error.args = tuple(self.capture.redactor.text(str(arg)) for arg in error.args)
        if not any(error is known for known in self.errors[-1:]):
            self.errors.append(error)
        return error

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
            if entry.source == "cassette":
                tally["missed" if isinstance(entry.error, CassetteMiss) else "replayed"] += 1
        return tally

    def _check_names(self) -> None:
        try:
            with self.matcher.lock:
                self.registry.check_names()
        except SandboxError as error:
            raise self.report(error) from None

    def _finished(self, start: int = 0) -> Iterator[Entry]:
        for entry in self.entries[start:]:
            yield from entry if isinstance(entry, list) else [entry]

    def _call(self, call: PendingCall, number: int) -> Resumable[Outcome]:
        started, outcome, place = time.perf_counter(), Outcome(), list[Entry]()
        fired: list[str] = []
        self.entries.append(place)
        try:
            self._identify(call)
            if self.plan.injections:
                outcome = yield from self._with_faults(call, number, fired)
            else:
                outcome = yield from self._answer(call)
        except SandboxError as error:
            call.stored, outcome = None, Outcome(error=self.report(error))
        except BaseException as error:
            call.stored, outcome = None, Outcome(error=error)
            raise
        finally:
            entry = self._entry(call, outcome, started)
            entry.faults, entry.cut, entry.status = tuple(fired), outcome.cut, call.status
            place.append(entry)
        return outcome

    def _answer(self, call: PendingCall) -> Resumable[Outcome]:
        """The call's true answer: from the cassette, or else from the real tool."""
        tool, has_world = call.tool, self.tracker.world is not None
        if tool.passthrough or (self.mode == "live" and not has_world):
            call.write = bool(tool.writes)
            return (yield from self.runner.run(call))
        if self.mode == "replay":
            return self.replayer.replay(call)
        ticket = self.queue.ask(tool.name, alone=has_world or tool.writes is not False)
        try:
            if ticket.ready:
                yield ticket
                self.require_open(tool)
            self.tracker.check()
            if self.mode == "extend":
                with self.matcher.lock:
                    if fix := self._why_not_extend():
                        return self.replayer.replay(call, fix)
                    if (outcome := self.replayer.serve(call, repeat=False)) is not None:
                        return outcome
                yield from self.tracker.catch_up()
            return (yield from self.recorder.ask(call))
        finally:
            self.queue.end(ticket)

    def _why_not_extend(self) -> str | None:
        header = self.matcher.cassette.header
        if header and header.world and self.tracker.world is None:
            return "pass world= to the sandbox, as extend needs the cassette's world to add it."
        if obstacle := self.tracker.obstacle():
            return f"extend can't add it, as {obstacle}. Record with {run_with('record')}."
        return None

    def _identify(self, call: PendingCall) -> None:
        try:
            self.capture.identify(call)
        except SandboxError:
            if self.mode != "live" and not call.tool.passthrough:  # else no key is needed
                raise

    def _with_faults(self, call: PendingCall, number: int, fired: list[str]) -> Resumable[Outcome]:
        tool = call.tool
        faults = self.plan.faults_for(tool.name, number, call.key, call.all_args())
        for fault in faults:
            if fault._seconds:
                fired.append(fault.name)
                yield fault._seconds
        hitting = [fault for fault in faults if not fault._replaces]
        if stand_in := next((fault for fault in faults if fault._replaces), None):
            call.source, hitting = "fault", [stand_in, *hitting]
            true = seen = Outcome()
        else:
            true = seen = yield from self._answer(call)
            if hitting and true.error is None:
                seen = replace(true, result=tool.content(true.result))
            if hitting:
                self._learn_secrets(true)
        target = Target(
            tool.name,
            call.stream,
            tool.returns,
            lambda: map(tool.content, self._results(call)),
        )
        whole = seen
        for fault in hitting:
            if (altered := fault._apply(seen, target)) is not seen:
                fired.append(fault.name)
                call.stored, seen = None, altered
        if seen is whole:
            return true
        if tool.status and set(fired) <= {"truncate", "delay"}:
            with suppress(Exception):  # a failure that is cut short is a failure still
                call.status = "error" if tool.status(true.result) == "error" else None
        if seen.error is None:
            seen.result = tool.with_content(true.result, seen.result)
        return seen

    def _learn_secrets(self, outcome: Outcome) -> None:
        """Once a result is cut, what is left of a secret can no longer be told by its look."""
        if self.mode == "live":
            with suppress(UnstorableValue):
                self.capture.redactor.json(self.coder.dumps(outcome.result))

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
        return Entry(call.tool, args, result, outcome.error, call.source, seconds, call.write)
