"""Asking the real tool, and storing what it answered and did."""

import itertools
import warnings
from collections import Counter
from contextlib import suppress

import msgspec
from msgspec import Raw

from sandbox._calls import Outcome
from sandbox._cassette.format import Effect, Line
from sandbox._cassette.matching import Matcher
from sandbox._cassette.store import Journal
from sandbox._codec.stored import Stored
from sandbox._core.capture import Capture
from sandbox._core.catch_up import WorldTracker
from sandbox._core.run_tool import PendingCall, Resumable, ToolRunner
from sandbox._errors import SandboxError, SandboxWarning, UnstorableValue

__tracebackhide__ = True

_SHOWN = 10


class Recorder:
    def __init__(
        self, matcher: Matcher, capture: Capture, runner: ToolRunner, tracker: WorldTracker
    ) -> None:
        self.makes_lines = False  # a live run stores nothing, so it need not be storable
        self.journal: Journal | None = None
        self._matcher = matcher
        self._capture = capture
        self._runner = runner
        self._tracker = tracker
        self._order = itertools.count()
        self._repeats: Counter[bytes] = Counter()
        self._lost = False  # a write went unrecorded, so nothing after it can be

    def keep_served(self, line: Line) -> None:
        if self.journal:
            self.journal.add(
                next(self._order), line, self._matcher.cassette.code_of(line), new=False
            )

    def ask(
        self, call: PendingCall, served: list[int] | None = None, like: Line | None = None
    ) -> Resumable[Outcome]:
        """Run the tool, and leave its line in `call.line`.

        `served` holds the recordings of this call that the run has used up. How the outcome differs
        from `like` is left in `call.changes`; if only in what is volatile, the recorded one stands.
        """
        tool, runner, tracker = call.tool, self._runner, self._tracker
        with self._matcher.lock:
            order = next(self._order)
            runner.begin(call)
        call.external = tool.external
        if tool.writes:
            runner.mark_write(call)
        world = None
        try:
            with tracker.around(call):
                outcome = yield from self._run_past(served, call) if served else runner.run(call)
                world = tracker.observe()
            if effect := self._effect(call, world):
                runner.mark_write(call)
                tracker.made(call, effect)
            if not self.makes_lines:
                with suppress(UnstorableValue):  # a copy keeps the agent's hands off the world
                    call.stored, outcome = self._capture.snapshot(call, outcome)
                return outcome
            if like:
                call.changes = list(
                    itertools.islice(self._capture.changes(like, call, outcome), _SHOWN)
                )
                if tool.volatile and not call.changes:
                    outcome = self._capture.revive(like)
            call.stored, outcome = self._capture.snapshot(call, outcome)
            self._record(call, order, effect, world, served)
            return outcome
        except BaseException as error:
            self._after_unrecorded(call, error, world)
            raise
        finally:
            runner.end(call)

    def _run_past(self, slot: list[int], call: PendingCall) -> Resumable[Outcome]:
        """A poll that starts over is moved past the answers that this run was already given."""
        with self._matcher.lock:
            just_ran_out = self._matcher.served(slot) == len(slot) + 1
            served = slot if just_ran_out and self._matcher.varies(slot) else []
        spare = call.for_later() if served else call
        outcome = yield from self._runner.run(call)
        for index in served:
            if any(self._capture.changes(self._matcher.cassette.lines[index], call, outcome)):
                break
            if self._tracker.has_moved() or call.reached:
                break
            outcome = yield from self._runner.run(spare.for_later())
        return outcome

    def _effect(self, call: PendingCall, world: str | None) -> Effect | None:
        wrote = call.write or bool(world)
        if call.external or (call.reached and (wrote or not call.only_reads)):
            return "external"
        if wrote:
            return "write"
        if call.tool.writes is None and self._tracker.world is None:
            return "write" if call.changed_itself else "unknown"
        return "local" if call.changed_itself else None

    def _record(
        self,
        call: PendingCall,
        order: int,
        effect: Effect | None,
        world: str | None,
        served: list[int] | None,
    ) -> None:
        assert call.stored is not None
        with self._matcher.lock:
            if self._runner.overlapped(call):
                self._overlapped(call)
            elif not self._lost:
                parts = self._redacted(call, call.stored, served)
                line = call.line = self._capture.line(call, parts, self._matcher.state)
                self._add_what_was_seen(call, line)
                if effect:
                    line.effect, line.world = effect, world
                    line.id = line.make_id(call.key)
                if self.journal:
                    self.journal.add(order, line, call.tool.code)
                if effect:
                    self._matcher.enter(line)

    def _add_what_was_seen(self, call: PendingCall, line: Line) -> None:
        line.code = call.tool.code_id
        if call.reached:
            line.reach = tuple(sorted(f"{reach.kind} {reach.target}" for reach in call.reached))
        if touched := call.touched:
            line.own = tuple(touched.own)
            if touched.bound:
                line.bound = Raw(msgspec.json.encode(touched.bound))
            if touched.given:
                line.edits = self._edits(call, touched.given)

    def _edits(self, call: PendingCall, given: dict[str, object]) -> Raw:
        try:
            return Raw(self._capture.redactor.json(self._capture.coder.dumps(given)))
        except UnstorableValue as error:
            raise UnstorableValue(
                f"{self._capture.describe(call)} changed {', '.join(given)}, which replay would "
                "have to repeat. If nothing reads it afterwards, name it in ignore=. "
                f"{error}"
            ) from error.__cause__

    def _redacted(
        self, call: PendingCall, stored: Stored, served: list[int] | None
    ) -> dict[str, Raw]:
        if not self._capture.holds_secret(call, stored):
            return stored.parts()
        origin = f"{self._matcher.state} {call.tool.name} ".encode() + call.key
        self._repeats[origin] += 1
        repeat = self._matcher.served(served) if served else self._repeats[origin]
        return self._capture.redact(call, stored, b"%b %d" % (origin, repeat))

    def _overlapped(self, call: PendingCall) -> None:
        named = self._capture.describe(call)
        if call.own:
            raise SandboxError(
                f"{named} changed self.{call.own[0]} while another write was under way, so their "
                f'order is unknown. If no answer depends on it, pass ignore=["self.{call.own[0]}"] '
                "to wrap. Else name both tools in writes=."
            )
        if call.write:
            raise SandboxError(
                f"{named} wrote while another write was under way, so their order is unknown. Name "
                "both in writes=, and call sync tools from async code with asyncio.to_thread."
            )
        _warn(f"{named} overlapped a write, so it is not recorded and its replay may miss.")

    def _after_unrecorded(self, call: PendingCall, error: BaseException, world: str | None) -> None:
        """A call ended with no answer to record. If it may have written, the state is unknown."""
        if call.source != "live":
            return
        wrote = self._effect(call, world) is not None
        if self._tracker.world is not None:
            with suppress(SandboxError):
                moved = world or self._tracker.observe()
                wrote = bool(moved or call.external or call.reached or call.changed_itself)
        if wrote and self.journal and not self._lost:
            with self._matcher.lock:
                self._lost = True
                self._matcher.leave()
            _warn(
                f"{self._capture.describe(call)} may have written but left no answer to record, "
                "so the calls after it are not recorded either."
            )
        elif self.journal and not isinstance(error, Exception | KeyboardInterrupt | SystemExit):
            _warn(
                f"{self._capture.describe(call)} was cancelled, so it is not recorded and its "
                "replay will miss. To test a timeout, inject faults.timeout() or faults.delay()."
            )


def _warn(message: str) -> None:
    warnings.warn(message, SandboxWarning, stacklevel=2)
