"""Serving a call from the cassette."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from sandbox._calls import Outcome
from sandbox._cassette.format import Line
from sandbox._cassette.matching import Matcher
from sandbox._cassette.misses import explain
from sandbox._core.capture import Capture
from sandbox._core.catch_up import WorldTracker
from sandbox._core.run_tool import PendingCall, ToolRunner
from sandbox._errors import (
    CassetteError,
    CassetteMiss,
    run_with,
)

__tracebackhide__ = True


class Replayer:
    def __init__(
        self, matcher: Matcher, capture: Capture, runner: ToolRunner, tracker: WorldTracker
    ) -> None:
        self.on_served: Callable[[Line], None] | None = None
        self._matcher = matcher
        self._capture = capture
        self._runner = runner
        self._tracker = tracker

    def replay(self, call: PendingCall, fix: str | None = None) -> Outcome:
        with self._matcher.lock:
            outcome = self.serve(call, repeat=True)
            if outcome is None:
                line = self._capture.line(call, {})
                raise CassetteMiss(
                    explain(
                        self._matcher,
                        call.tool,
                        line,
                        fix or self._capture.key_hint(call, self._matcher),
                    )
                )
            return outcome

    def serve(self, call: PendingCall, *, repeat: bool) -> Outcome | None:
        """`repeat` allows a call more often than it was recorded, if its answer never varied."""
        matcher = self._matcher
        slot = matcher.slot(call.tool, call.key) or self._capture.respell(call, matcher)
        if slot is None:
            return None
        depth = len(matcher.path)
        index = taken = matcher.take(slot)
        if index is None:
            if not repeat or matcher.varies(slot):
                return None
            index = slot[-1]
        line = matcher.cassette.lines[index]
        if len(matcher.path) > depth:
            self._runner.mark_write(call)
            self._tracker.replayed(call, line)
        elif taken is not None and self._capture.gave_secret(line):
            self._tracker.replayed_secret(call, line)
        if self.on_served and taken is not None:
            self.on_served(line)
        if not line.error and bool(line.items) != call.stream:
            raise CassetteMiss(
                f"{matcher.cassette.where(index)}: the signature of {line.tool} has changed, to or "
                f"from a generator. Record it again with {run_with('record')}."
            )
        try:
            outcome = self._capture.revive(line)
        except CassetteError as error:
            raise CassetteError(f"{matcher.cassette.where(index)}: {error}") from None
        call.stored = line
        return outcome

    def recorded_results(self, call: PendingCall) -> Iterator[Any]:
        """What this tool has been seen to return, the recording of this very call first."""
        cassette = self._matcher.cassette
        with self._matcher.lock:
            slot = self._matcher.slot(call.tool, call.key) or []
            upcoming = slot and slot[min(self._matcher.served(slot), len(slot) - 1) :]
        for line in itertools.chain((cassette.lines[index] for index in upcoming), cassette.lines):
            if line.tool == call.tool.name and line.result:
                yield self._capture.revive(line).result
