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
from sandbox._codec.ignore import without
from sandbox._core.answers import Answers
from sandbox._core.attempt import Attempt
from sandbox._core.capture import Capture
from sandbox._core.catch_up import Keeper
from sandbox._core.jobs import Job
from sandbox._core.registry import Registry, Tool
from sandbox._core.runner import Runner
from sandbox._errors import CassetteMiss, SandboxError, UnstorableValue
from sandbox._protocols import World
from sandbox._trace import Entry, Step, to_step
from sandbox.faults._fault import Target
from sandbox.faults._plan import Plan

__tracebackhide__ = True


class Engine:
    def __init__(
        self, mode: str, cassette: Cassette, world: World | None, capture: Capture, plan: Plan
    ) -> None:
        self.mode = mode
        self.open = False
        self.errors: list[SandboxError] = []
        self.registry = Registry()
        self.capture = capture
        self.coder = capture.coder
        self.plan = plan
        self.runner = Runner(capture, has_world=world is not None)
        self.keeper = Keeper(world, self.runner, capture)
        self.matcher = Matcher(cassette, self.registry.declared)
        self.answers = Answers(mode, self.matcher, capture, self.runner, self.keeper)
        self.entries: list[Entry | list[Entry]] = []  # a list holds the place of a slower call
        self._steps: list[Step] = []
        self._settled = 0

    def begin(self, attempt: Attempt) -> Outcome | Job[Outcome]:
        """The outcome, if there is nothing to wait for; otherwise the job that will give it."""
        tool = attempt.tool
        self.require_open(tool)
        if self.registry.unchecked:
            self._check_names()
        number = next(tool.numbers)
        if self.mode != "replay" or self.plan.injections or tool.passthrough:
            return self._call(attempt, number)
        started = time.perf_counter()
        try:
            self.capture.identify(attempt)
            outcome = self.answers.replay(attempt)
        except SandboxError as error:
            outcome = Outcome(error=self.report(error))
        self.entries.append(self._entry(attempt, outcome, started))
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
        with self.answers.lock:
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
            with self.answers.lock:
                self.registry.check_names()
        except SandboxError as error:
            raise self.report(error) from None

    def _finished(self, start: int = 0) -> Iterator[Entry]:
        for entry in self.entries[start:]:
            yield from entry if isinstance(entry, list) else [entry]

    def _call(self, attempt: Attempt, number: int) -> Job[Outcome]:
        started, outcome, place = time.perf_counter(), Outcome(), list[Entry]()
        fired: list[str] = []
        self.entries.append(place)
        try:
            self._identify(attempt)
            if self.plan.injections:
                outcome = yield from self._with_faults(attempt, number, fired)
            else:
                outcome = yield from self.answers.answer(attempt)
        except SandboxError as error:
            attempt.stored, outcome = None, Outcome(error=self.report(error))
        except BaseException as error:
            attempt.stored, outcome = None, Outcome(error=error)
            raise
        finally:
            entry = self._entry(attempt, outcome, started)
            entry.faults, entry.cut, entry.status = tuple(fired), outcome.cut, attempt.status
            place.append(entry)
        return outcome

    def _identify(self, attempt: Attempt) -> None:
        try:
            self.capture.identify(attempt)
        except SandboxError:
            if self.mode != "live" and not attempt.tool.passthrough:  # else no key is needed
                raise

    def _with_faults(self, attempt: Attempt, number: int, fired: list[str]) -> Job[Outcome]:
        tool = attempt.tool
        faults = self.plan.faults_for(tool.name, number, attempt.key, attempt.all_args())
        for fault in faults:
            if fault._seconds:
                fired.append(fault.name)
                yield fault._seconds
        hitting = [fault for fault in faults if not fault._replaces]
        if stand_in := next((fault for fault in faults if fault._replaces), None):
            attempt.source, hitting = "fault", [stand_in, *hitting]
            true = seen = Outcome()
        else:
            true = seen = yield from self.answers.answer(attempt)
            if hitting and true.error is None:
                seen = replace(true, result=tool.content(true.result))
            if hitting:
                self._learn_secrets(true)
        target = Target(
            tool.name,
            attempt.stream,
            tool.returns,
            lambda: map(tool.content, self._results(attempt)),
        )
        whole = seen
        for fault in hitting:
            if (altered := fault._apply(seen, target)) is not seen:
                fired.append(fault.name)
                attempt.stored, seen = None, altered
        if seen is whole:
            return true
        if tool.status and set(fired) <= {"truncate", "delay"}:
            with suppress(Exception):  # a failure that is cut short is a failure still
                attempt.status = "error" if tool.status(true.result) == "error" else None
        if seen.error is None:
            seen.result = tool.with_content(true.result, seen.result)
        return seen

    def _learn_secrets(self, outcome: Outcome) -> None:
        """Once a result is cut, what is left of a secret can no longer be told by its look."""
        if self.mode == "live":
            with suppress(UnstorableValue):
                self.capture.redactor.json(self.coder.dumps(outcome.result))

    def _results(self, attempt: Attempt) -> Iterator[Any]:
        yield from self.answers.recorded_results(attempt)
        for entry in self._finished():
            if entry.tool.name == attempt.tool.name and entry.error is None and not entry.faults:
                yield to_step(entry, self.coder).result

    def _entry(self, attempt: Attempt, outcome: Outcome, started: float) -> Entry:
        """Snapshots, so that the trace does not change when the agent changes what it got."""
        args = Raw(attempt.raw) if attempt.raw else without(attempt.args, attempt.tool.ignored)
        result = outcome.result
        if attempt.stored is not None:
            result = attempt.stored.result or attempt.stored.items or None
        elif result is not None:
            with suppress(UnstorableValue):
                result = Raw(self.coder.dumps(result))
        seconds = time.perf_counter() - started
        return Entry(
            attempt.tool, args, result, outcome.error, attempt.source, seconds, attempt.write
        )
