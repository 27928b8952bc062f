"""Running every path of a cassette on today's tools, for `verify` and for `refresh`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sandbox._cassette.diff import describe_line
from sandbox._cassette.format import Cassette, Line
from sandbox._cassette.matching import Matcher
from sandbox._codec.stored import parse
from sandbox._core.pipeline import Pipeline
from sandbox._core.rebuild import rebuild
from sandbox._core.record import Recorder
from sandbox._core.registry import ARRANGE
from sandbox._core.replay import Replayer
from sandbox._core.run_tool import PendingCall, Resumable
from sandbox._errors import CannotRebuild, SandboxError

__tracebackhide__ = True


@dataclass(frozen=True, slots=True)
class Finding:
    """A recorded call that changed, or that could not be run again."""

    line: int
    call: str
    after: str | None  # the write before it
    details: tuple[str, ...]

    def __str__(self) -> str:
        heading = f"line {self.line}: {self.call}" + (f" after {self.after}" if self.after else "")
        return "\n    ".join([heading, *self.details])


@dataclass(frozen=True, slots=True)
class State:
    """Where one of the cassette's states lies today."""

    as_recorded: bool
    writes: tuple[tuple[PendingCall, Line], ...] = ()  # today's, from the seed to here
    id: str | None = None
    out_of_reach: str | None = None  # why no real call can be made here
    past_external: bool = False


class Walk(ABC):
    """Visits each state once, going back to the seed only to take another branch."""

    def __init__(self, cassette: Cassette, pipeline: Pipeline, supply: Mapping[str, Any]) -> None:
        self.cassette = cassette
        self.supply = dict(supply)
        self._pipeline = pipeline
        self._tracker = tracker = pipeline.tracker
        parts = pipeline.capture, pipeline.runner, tracker
        self._recorded = Replayer(Matcher(cassette, pipeline.registry.declared), *parts)
        self._today = Matcher(Cassette(cassette.path), pipeline.registry.declared)
        self._recorder = Recorder(self._today, *parts)
        self._recorder.makes_lines = True
        self._at: State | None = None  # where the world is, if that is known

    @abstractmethod
    def _visit(self, index: int, state: State) -> Resumable[State]:
        """Deal with one line, and give the state that follows it."""

    def _walk(self, start: State) -> Resumable[None]:
        pending = [(index, start) for index in self._children(None)]
        while pending:
            index, state = pending.pop()
            after, line = (yield from self._visit(index, state)), self.cassette.lines[index]
            if line.id and self.cassette.writes[line.id] is line:
                pending += [(child, after) for child in self._children(line.id)]

    def _children(self, state: str | None) -> list[int]:
        """As a stack: reads come off first, in file order."""
        indexes = self.cassette.children.get(state, [])
        return sorted(indexes, key=lambda i: (self.cassette.lines[i].id is None, -i))

    def _rebuild(self, line: Line, state: State) -> PendingCall:
        tool = self._pipeline.registry.for_line(line)
        if state.out_of_reach:
            raise CannotRebuild(state.out_of_reach)
        if tool is None and line.tool.startswith(ARRANGE):
            raise CannotRebuild(f"pass {line.tool.removeprefix(ARRANGE)} among the tools")
        if tool is None:
            raise SandboxError(f"there is no tool named {line.tool} any more")
        if self._tracker.world is None and self._is_write(line) and line.effect != "local":
            raise CannotRebuild(
                "it may write, and there is no world to run it in; if not, pass writes="
            )
        call = rebuild(line, tool, self.supply, self._pipeline.capture)
        if values := self._recorded.other_values(call, line):
            raise CannotRebuild(f"it was recorded with {values[0]}")
        return call

    def _ask(self, call: PendingCall, line: Line, state: State) -> Resumable[State]:
        """Make the call in that state. Its new line is left in `call.line`."""
        self._at = None
        yield from self._tracker.catch_up()
        self._tracker.place(call)
        later = call.for_later()
        yield from self._recorder.ask(call, like=line)
        assert call.line is not None
        self._at = self._after(state, line, later, call.line)
        return self._at

    def _go_to(self, state: State) -> None:
        """Its writes are run again only when a call needs them."""
        if self._at is None or self._at.writes != state.writes:
            self._at = None
            self._tracker.restart()
            for call, line in state.writes:
                self._tracker.replayed(call.for_later(), line)
            self._at = state
        self._today.jump([line for _, line in state.writes[-1:]])

    def _after(self, state: State, old: Line | None, call: PendingCall, new: Line) -> State:
        if new.id is None:
            wrote = old is not None and self._is_write(old)
            return replace(state, as_recorded=False) if wrote else state
        # A fingerprint speaks for the whole world. Without one, so must all that came before.
        same = old is not None and new.same_ending(old)
        if old and same and not new.world:
            same = state.as_recorded and not self._recorded.edits_since(call.tool, old)
        call.write = True
        return replace(state, as_recorded=same, writes=(*state.writes, (call, new)), id=new.id)

    def _past_external(self, state: State, old: Line, new: Line) -> State:
        """The state after an external call, which is passed without being made."""
        state = replace(state, past_external=True, id=new.id)
        if (tool := self._pipeline.registry.for_line(old)) is None:
            return replace(state, out_of_reach=f"it follows `{describe_line(old)}`")
        call = PendingCall(tool, tool.source, "sync", (), {}, {}, write=True, again=True)
        call.redacted, call.key = bytes(old.args), old.key(tool.matched)
        call.follow(state.writes[-1][0] if state.writes else None, 1)
        return replace(state, writes=(*state.writes, (call, new)))

    def _is_external(self, line: Line) -> bool:
        tool = self._pipeline.registry.for_line(line)
        return tool.is_external(line) if tool else line.effect == "external"

    def _is_write(self, line: Line) -> bool:
        tool = self._pipeline.registry.for_line(line)
        return self._recorded.matcher.is_write(line) or bool(tool and tool.writes)

    def _differences(self, old: Line, call: PendingCall, state: State) -> list[str]:
        """How the call that was just made differs from its recording."""
        new, found = call.line, call.changes
        assert new is not None
        if bool(new.world) != bool(old.world):
            return [f"it {'now' if new.world else 'no longer'} changes the world", *found]
        # After one write has strayed every later one would too, and is not to blame for that.
        if new.world != old.world and state.as_recorded:
            return ["the world ends in another state than was recorded", *found]
        return found

    def _new_arguments(self, old: Line, call: PendingCall) -> str:
        recorded, now = (call.tool.matched(parse(args)) for args in (old.args, call.redacted))
        return ", ".join(name for name in now if not (name in recorded or call.tool.dispatched))

    def _finding(self, index: int, details: list[str]) -> Finding:
        line, text = self.cassette.lines[index], self._pipeline.capture.redactor.text
        after = None if line.after is None else describe_line(self.cassette.writes[line.after])
        number = self.cassette.numbers[index]
        return Finding(number, text(describe_line(line)), after, tuple(map(text, details)))
