"""Asking the real tool, and storing what it answered and did."""

import itertools
import warnings
from collections import Counter
from contextlib import suppress

from msgspec import Raw

from sandbox._calls import Outcome
from sandbox._cassette.format import Effect, Line
from sandbox._cassette.matching import Matcher
from sandbox._cassette.store import Journal
from sandbox._codec.stored import Stored
from sandbox._core.capture import Capture
from sandbox._core.catch_up import WorldTracker
from sandbox._core.run_tool import PendingCall, Resumable, ToolRunner
from sandbox._errors import (
    SandboxError,
    SandboxWarning,
    UnstorableValue,
)

__tracebackhide__ = True


class Recorder:
    def __init__(
        self,
        matcher: Matcher,
        capture: Capture,
        runner: ToolRunner,
        tracker: WorldTracker,
        *,
        extends: bool,
    ) -> None:
        self.journal: Journal | None = None  # None in live mode
        self._matcher = matcher
        self._capture = capture
        self._runner = runner
        self._tracker = tracker
        self._extends = extends  # so the run may have been served this call already
        self._order = itertools.count()
        self._repeats: Counter[bytes] = Counter()
        self._lost = False  # a write went unrecorded, so nothing after it can be

    def keep_served(self, line: Line) -> None:
        if self.journal:
            self.journal.add(next(self._order), line, new=False)

    def ask(self, call: PendingCall) -> Resumable[Outcome]:
        tool, runner = call.tool, self._runner
        unknown = tool.writes is None and self._tracker.world is None
        with self._matcher.lock:
            order = next(self._order)
            runner.watch(call)
            served = self._served_slot(call)
        call.external = tool.external
        if tool.writes:
            runner.mark_write(call)
        world = None
        try:
            outcome = yield from self._run_past(served, call) if served else runner.run(call)
            world = self._tracker.observe()
            effect: Effect | None = None
            if call.write or world:
                effect = "external" if call.external else "write"
            elif unknown:
                effect = "unknown"
            if self.journal is None:
                call.write = effect is not None
                with suppress(UnstorableValue):  # a copy keeps the agent's hands off the world
                    call.stored, outcome = self._capture.snapshot(call, outcome)
                return outcome
            call.stored, outcome = self._capture.snapshot(call, outcome)
            self._record(call, order, effect, world)
            return outcome
        except BaseException as error:
            self._after_unrecorded(call, error, unknown, world)
            raise
        finally:
            runner.unwatch(call)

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
            if self._tracker.has_moved():
                break
            outcome = yield from self._runner.run(spare.for_later())
        return outcome

    def _served_slot(self, call: PendingCall) -> list[int]:
        return (self._extends and self._matcher.slot(call.tool, call.key)) or []

    def _record(
        self, call: PendingCall, order: int, effect: Effect | None, world: str | None
    ) -> None:
        assert self.journal is not None
        assert call.stored is not None
        with self._matcher.lock:
            if effect:
                self._runner.mark_write(call)
            if self._runner.overlapped(call):
                self._overlapped(call)
            elif not self._lost:
                parts = self._redacted(call, call.stored)
                line = self._capture.line(call, parts, self._matcher.state)
                if effect:
                    line.effect, line.world = effect, world
                    line.id = line.make_id(call.key)
                self.journal.add(order, line, new=True)
                if effect:
                    self._matcher.enter(line)

    def _redacted(self, call: PendingCall, stored: Stored) -> dict[str, Raw]:
        if not self._capture.holds_secret(call, stored):
            return stored.parts()
        origin = f"{self._matcher.state} {call.tool.name} ".encode() + call.key
        self._repeats[origin] += 1
        slot = self._served_slot(call)
        repeat = self._matcher.served(slot) if slot else self._repeats[origin]
        return self._capture.redact(call, stored, b"%b %d" % (origin, repeat))

    def _overlapped(self, call: PendingCall) -> None:
        named = self._capture.describe(call)
        if call.write:
            raise SandboxError(
                f"{named} wrote while another write was under way, so their order is unknown. Name "
                "both in writes=, and call sync tools from async code with asyncio.to_thread."
            )
        _warn(f"{named} overlapped a write, so it is not recorded and its replay may miss.")

    def _after_unrecorded(
        self, call: PendingCall, error: BaseException, unknown: bool, world: str | None
    ) -> None:
        """A call ended with no answer to record. If it may have written, the state is unknown."""
        if call.source != "live":
            return
        wrote = call.write or unknown
        if self._tracker.world is not None:
            with suppress(SandboxError):
                wrote = bool(world or self._tracker.observe() or call.external)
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
