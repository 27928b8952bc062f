"""Serving a call from the cassette."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from sandbox._calls import Outcome
from sandbox._cassette.diff import brief
from sandbox._cassette.format import Line
from sandbox._cassette.matching import Matcher
from sandbox._cassette.misses import explain
from sandbox._codec import call_key
from sandbox._core.capture import Capture
from sandbox._core.catch_up import WorldTracker
from sandbox._core.registry import Tool
from sandbox._core.run_tool import PendingCall, ToolRunner
from sandbox._errors import CassetteError, CassetteMiss, run_with
from sandbox._watch.bound import differing

__tracebackhide__ = True


class Replayer:
    def __init__(
        self, matcher: Matcher, capture: Capture, runner: ToolRunner, tracker: WorldTracker
    ) -> None:
        self.matcher = matcher
        self.on_served: Callable[[Line], None] | None = None
        self.consulted: list[Line] = []  # for the shape of a fault's result
        self._capture = capture
        self._runner = runner
        self._tracker = tracker

    def replay(self, call: PendingCall, fix: str | None = None) -> Outcome:
        with self.matcher.lock:
            outcome = self.serve(call, repeat=True)
            if outcome is None:
                raise self.miss(call, fix)
            return outcome

    def serve(self, call: PendingCall, *, repeat: bool) -> Outcome | None:
        """`repeat` allows a call more often than it was recorded, if its answer never varied."""
        matcher = self.matcher
        if not (slot := self.slot(call)):
            return None
        depth = len(matcher.path)
        index = taken = matcher.take(slot)
        if index is None:
            if not repeat or matcher.varies(slot):
                return None
            index = slot[-1]
        line = matcher.cassette.lines[index]
        if self.on_served and taken is not None:
            self.on_served(line)
        try:
            return self.deliver(call, line, writes=len(matcher.path) > depth)
        except CassetteError as error:
            raise CassetteError(f"{matcher.cassette.where(index)}: {error}") from None

    def deliver(self, call: PendingCall, line: Line, *, writes: bool) -> Outcome:
        """Give the agent all that it would have seen of the real call."""
        if writes:
            self._runner.mark_write(call)
        if writes or self._capture.gave_secret(line):
            self._tracker.replayed(call, line)
        elif line.edits:
            self._runner.apply_edits(call, line)
        if not line.error and bool(line.items) != call.stream:
            raise CassetteMiss(
                f"The signature of {line.tool} has changed, to or from a generator.\n"
                f"  Fix: record it again with {run_with('refresh')}."
            )
        outcome = self._capture.revive(line)
        call.stored = None if self._capture.redactor.aliases else line  # the trace has real paths
        return outcome

    def slot(self, call: PendingCall) -> list[int]:
        """The recordings of this call that today's code made, for the same caller."""
        slot = self.for_caller(call)
        lines, tool = self.matcher.cassette.lines, call.tool
        if len(slot) == 1 and lines[slot[0]].code in tool.current:
            return slot
        slot = [index for index in slot if not self.edits_since(tool, lines[index])]
        codes = {index: self.matcher.cassette.code_of(lines[index]) for index in slot}
        named = [code for code in codes.values() if code]
        # Of several versions that can't be compared with today's, the latest stands for the tool.
        same = [code for code in named if tool.code and code.name == tool.code.name] or named
        return [
            index
            for index, code in codes.items()
            if not code or (code.name == same[-1].name and not same[-1].changes(code))
        ]

    def for_caller(self, call: PendingCall) -> list[int]:
        """The recordings of this call that were bound to the same values, by any code."""
        lines = self.matcher.cassette.lines
        return [i for i in self._recorded(call) if not self.other_values(call, lines[i])]

    def edits_since(self, tool: Tool, line: Line) -> list[str]:
        """The parts of the tool's code that were edited after `line` was recorded."""
        if line.code in tool.current or not (tool.checks_code and tool.code):
            return []
        recorded = self.matcher.cassette.code_of(line)
        edited = tool.code.changes(recorded) if recorded else [tool.code.name]
        if not edited:
            tool.current.add(line.code)
        return edited

    def other_values(self, call: PendingCall, line: Line) -> list[str]:
        """Each value that the tool is bound to, and that was another when `line` was recorded."""
        if not line.bound:
            return []
        was, now = msgspec.json.decode(line.bound), self._runner.bound_values(call)
        if type(was) is not dict:
            raise CassetteError(f'{self.matcher.cassette.path}: "bound" must be an object.')
        return [f"{n}={brief(was[n])}, which is now {brief(now[n])}" for n in differing(was, now)]

    def holds_as_external(self, call: PendingCall) -> bool:
        """Whether the cassette has this call as one that must not be made again."""
        lines, slot = self.matcher.cassette.lines, self.for_caller(call)
        return any(call.tool.is_external(lines[index]) for index in slot)

    def miss(self, call: PendingCall, fix: str | None = None) -> CassetteMiss:
        lines, reasons, tool = self.matcher.cassette.lines, [], call.tool
        if (mine := self.for_caller(call)) and not self.slot(call):
            edited = ", ".join(self.edits_since(tool, lines[mine[-1]]))
            reasons = [f"It was recorded before the code of {edited} changed."]
            fix = f"bring the cassette up to date with {run_with('refresh')}."
        elif not mine and (others := self._recorded(call)):
            values = self.other_values(call, lines[others[-1]])
            name = values[0].partition("=")[0]
            reasons = [
                f"It was recorded with {'; '.join(values)}.",
                f'If that does not affect the answer, pass ignore=["{name}"] to wrap.',
            ]
        fix = fix or self._capture.key_hint(call, self.matcher)
        return CassetteMiss(explain(self.matcher, tool, self._capture.line(call, {}), reasons, fix))

    def recorded_results(self, call: PendingCall) -> Iterator[Any]:
        """What this tool has been seen to return, the recording of this very call first."""
        cassette = self.matcher.cassette
        with self.matcher.lock:
            slot = self.slot(call)
            upcoming = slot and slot[min(self.matcher.served(slot), len(slot) - 1) :]
        for line in itertools.chain((cassette.lines[index] for index in upcoming), cassette.lines):
            if line.tool == call.tool.name and line.result:
                self.consulted.append(line)
                yield self._capture.revive(line).result

    def _recorded(self, call: PendingCall) -> list[int]:
        matcher = self.matcher
        slot = matcher.slot(call.tool, call.key) or self._capture.respell(call, matcher)
        if not slot and call.as_sent is not None:
            sent = matcher.slot(call.tool, call_key(call.tool.matched(call.as_sent)) + call.vary)
            return [index for index in sent or () if matcher.cassette.lines[index].code is None]
        return slot or []
