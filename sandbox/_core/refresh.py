"""Bringing a cassette up to date: first the run's own calls, then every other path that it held."""

import itertools
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import msgspec
from msgspec import Raw, structs

from sandbox._calls import Outcome
from sandbox._cassette.format import Cassette, Line
from sandbox._cassette.store import Journal
from sandbox._codec.stored import parse
from sandbox._core.pipeline import Pipeline
from sandbox._core.rebuild import shows_a_read
from sandbox._core.registry import ARRANGE
from sandbox._core.run_tool import PendingCall, Resumable
from sandbox._core.walk import Finding, State, Walk
from sandbox._errors import CannotRebuild, CassetteMiss, SandboxError, run_with

__tracebackhide__ = True

_GONE = "gone"  # the id of a state whose write was dropped


class Refresh(Walk):
    """The run moves through the old cassette and the new one side by side."""

    def __init__(
        self, cassette: Cassette, pipeline: Pipeline, journal: Journal, test: str | None
    ) -> None:
        super().__init__(cassette, pipeline, {})
        self._journal, self._test = journal, test
        self._start = State(cassette.header is None or cassette.header.fits(journal.header))
        self._run = self._start  # where the run's own calls have led
        self._done: dict[int, State] = {}  # the old lines that they stand for
        self.own_lines: list[Line] = []
        self._extra = itertools.count(len(cassette.lines))
        self._asked: Counter[object] = Counter()
        self._written: Counter[object] = Counter()
        self._findings: list[tuple[str, Finding]] = []
        self._recorded.matcher.fills_defaults = True

    def answer(self, call: PendingCall) -> Resumable[Outcome]:
        """One of the run's own calls."""
        self.supply |= call.supplied()
        matcher, recorded = self._recorded.matcher, self._recorded
        slot = recorded.slot(call) or recorded.for_caller(call)
        index = matcher.take(slot) if slot else None
        old = None if index is None else self.cassette.lines[index]
        state = self._run
        self._today.jump([line for _, line in state.writes[-1:]])
        stuck = self._tracker.unrepeatable or self._tracker.obstacle_for(call.tool)
        if (
            index is not None
            and old
            and (self._is_external(old) or (stuck and self._holds(old, state)))
        ):
            line = self._carried(index, state, own=True)
            outcome = recorded.deliver(call, line, writes=line.id is not None)
            self._run = self._done[index] = self._after(state, old, call.for_later(), line)
            return outcome
        if stuck and (old is None or self._tracker.unrepeatable):
            raise self._stuck(call, stuck)
        real = self._pipeline.capture.as_recorded(call, old) if old and call.tool.volatile else call
        real.again, later = False, real.for_later()
        yield from self._tracker.catch_up()
        if old and not recorded.edits_since(call.tool, old):
            # Only an edit can give it a first effect. Format 1 shows none, though it was made.
            self._pipeline.capture.prepare(real)
            real.again, real.reads = True, shows_a_read(old)
        outcome = yield from self._recorder.ask(real, like=old)
        call.source, call.stored, call.write = real.source, real.stored, real.write
        if real.line is None:  # it overlapped a write
            return outcome
        if stuck and old and not self._is_unmoved(old, real):
            raise self._stuck(call, stuck)
        self._run = self._after(state, old, later, real.line)
        if index is None and real.write:
            matcher.leave()
        elif index is not None:
            self._done[index] = self._run
            self._note_changes(index, real, state)
        self._write(index, real.line, own=True)
        return outcome

    def finish(self) -> Resumable[None]:
        """Take the other paths, and leave the world where the run did."""
        self._at = self._run
        with self._pipeline.runner.bindings.kept():
            yield from self._walk(self._start)
            with suppress(SandboxError):  # catch_up() raises it, if the end state is asked for
                self._go_to(self._run)
                if not self._tracker.unrepeatable:
                    yield from self._tracker.catch_up()

    def report(self) -> str:
        counts = Counter(verb for verb, _ in self._findings)
        rest = len(self.cassette.lines) - len(self._findings)
        totals = [
            f"{counts[verb]} {verb}" for verb in ("changed", "kept", "dropped") if counts[verb]
        ]
        added = next(self._extra) - len(self.cassette.lines)
        totals += [f"{added} added"] if added else []
        findings = sorted(self._findings, key=lambda found: found[1].line)
        heading = f"Refreshed {self.cassette.path}: {', '.join([*totals, f'{rest} unchanged'])}"
        return "\n".join([heading, *(f"  {verb}, {finding}" for verb, finding in findings)])

    def _visit(self, index: int, state: State) -> Resumable[State]:
        old = self.cassette.lines[index]
        if index in self._done:
            return self._done[index]
        if state.id == _GONE:
            self._note("dropped", index, [str(state.out_of_reach)])
            return state
        if self._is_external(old) and not self._is_renamed(old):
            return self._past_external(state, old, self._carried(index, state))
        try:
            call = self._rebuild(old, state)
            self._go_to(state)
            if self._tracker.unrepeatable:
                raise CannotRebuild(self._tracker.unrepeatable)
            obstacle = self._tracker.obstacle_for(call.tool)
            after = yield from self._ask(call, old, state)
            if obstacle and not self._is_unmoved(old, call):
                raise CannotRebuild(obstacle)
        except SandboxError as error:
            return self._not_run(index, state, error)
        assert call.line is not None
        self._note_changes(index, call, state)
        self._write(index, call.line)
        return after

    def _not_run(self, index: int, state: State, error: SandboxError) -> State:
        old, number = self.cassette.lines[index], self.cassette.numbers[index]
        is_others = self._pipeline.registry.for_line(old) is None and not self._is_renamed(old)
        follows = state.out_of_reach or f"it follows line {number}, which could not be run"
        if (isinstance(error, CannotRebuild) or is_others) and self._holds(old, state):
            line = self._carried(index, state)
            if not state.out_of_reach:
                self._note("kept", index, [f"it was not run, as {error}"])
            return replace(state, id=line.id, out_of_reach=follows) if line.id else state
        self._note("dropped", index, [str(error)])
        if not self._is_write(old):
            return state
        return replace(state, id=_GONE, out_of_reach=f"it follows line {number}")

    def _holds(self, old: Line, state: State) -> bool:
        """Whether a line that can't be run is as good as it was: replay would serve it."""
        tool = self._pipeline.registry.for_line(old)
        return state.as_recorded and not (tool and self._recorded.edits_since(tool, old))

    def _is_unmoved(self, old: Line, call: PendingCall) -> bool:
        """Whether an effect that was left out has made no difference to this call."""
        return not call.changes and not self._recorded.edits_since(call.tool, old)

    def _is_renamed(self, old: Line) -> bool:
        """Whether its tool is gone, and is not merely another test's, or another run's set-up."""
        others = set(old.tests) - {self._test}
        return not (others or old.tool.startswith(ARRANGE) or self._pipeline.registry.for_line(old))

    def _carried(self, index: int, state: State, *, own: bool = False) -> Line:
        """The old answer, in today's state and under today's code."""
        old = self.cassette.lines[index]
        line, tool = structs.replace(old, after=state.id), self._pipeline.registry.for_line(old)
        if tool and (edited := self._recorded.edits_since(tool, old)):
            line.code = tool.code_id
            since = f"though {', '.join(edited)} changed"
            self._note("kept", index, [f"it is external, so it was not run again, {since}"])
        if tool and (args := tool.with_defaults(recorded := parse(old.args))) != recorded:
            line.args = Raw(self._pipeline.capture.redactor.json(msgspec.json.encode(args)))
        if line.id and line.after != old.after:
            line.id = line.make_id(line.key())
        self._write(index, line, own=own)
        return line

    def _write(self, index: int | None, line: Line, *, own: bool = False) -> None:
        """Two old lines, say from before and after an edit, may have become one."""
        old = None if index is None else self.cassette.lines[index]
        call = line.after, line.tool, line.identity()
        self._asked[source := (call, old and (old.after, old.code))] += 1
        if own or self._asked[source] > self._written[call]:
            self._written[call] += 1
            self.own_lines += [line] if own else []
            claims = own and self._test and (old is None or old.tests)
            tests = {*(old.tests if old else ()), *([str(self._test)] if claims else ())}
            tool = self._pipeline.registry.for_line(line)
            code = tool.code if tool and tool.code_id == line.code else None
            order = next(self._extra) if index is None else index
            self._journal.add(order, structs.replace(line, tests=tuple(sorted(tests))), code)

    def _note_changes(self, index: int, call: PendingCall, state: State) -> None:
        old = self.cassette.lines[index]
        changes = self._differences(old, call, state)
        if added := self._new_arguments(old, call):
            changes.append(f"it is carried over with the default for {added}")
        self._note("changed", index, changes)

    def _note(self, verb: str, index: int, details: list[str]) -> None:
        if details:
            self._findings.append((verb, self._finding(index, details)))

    def _stuck(self, call: PendingCall, why: str) -> CassetteMiss:
        return CassetteMiss(
            f"{self._pipeline.capture.describe(call)} can't be refreshed, as {why}.\n"
            f"  Fix: record this run afresh with {run_with('record')}."
        )
