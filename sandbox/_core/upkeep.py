"""Running every path of a cassette on today's tools: to verify it, or to refresh it."""

import itertools
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Raw, structs

from sandbox._calls import Outcome
from sandbox._cassette.diff import describe_line
from sandbox._cassette.format import Cassette, Line
from sandbox._cassette.matching import Matcher
from sandbox._cassette.misses import other_data
from sandbox._cassette.store import Journal
from sandbox._codec import key
from sandbox._codec.ignore import without
from sandbox._codec.stored import parse
from sandbox._core.call import Asked, Pipeline, Recorder
from sandbox._core.keys import Keys
from sandbox._core.path import Recordings, is_others
from sandbox._core.real import Resumable
from sandbox._core.tools import ARRANGE, PendingCall, Tool, fixed_keywords
from sandbox._errors import (
    CannotRebuild,
    CassetteError,
    CassetteMiss,
    SandboxError,
    WorldDiverged,
    run_with,
)
from sandbox._inspect import signatures
from sandbox._protocols import Args
from sandbox._redaction import find_placeholder
from sandbox._redaction.placeholders import is_digest, is_distinct
from sandbox._watch.memory import Moment
from sandbox.faults._requests import from_text

__tracebackhide__ = True

_GONE = "gone"  # the id of a state whose write was dropped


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
class Drift:
    """What `verify` found. It is true if the cassette still holds."""

    checked: int
    changed: tuple[Finding, ...]
    skipped: tuple[Finding, ...]
    _excused: int = field(default=0, repr=False)  # the skips that an external call accounts for

    @property
    def passed(self) -> bool:
        """Nothing changed, something was checked, and only external calls stood in the way."""
        whole = len(self.skipped) == self._excused and (self.checked > 0 or not self.skipped)
        return whole and not self.changed

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        counts = f"{self.checked} checked, {len(self.changed)} changed, {len(self.skipped)} skipped"
        changed = [f"  changed, {finding}" for finding in self.changed]
        return "\n".join([counts, *changed, *(f"  skipped, {finding}" for finding in self.skipped)])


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

    def __init__(self, recorded: Recordings, pipeline: Pipeline, supply: Mapping[str, Any]) -> None:
        self.cassette, self.supply = recorded.cassette, dict(supply)
        self._recorded, self._pipeline = recorded, pipeline
        self._path, self._keys, self._registry = pipeline.path, pipeline.keys, pipeline.registry
        self._today = Matcher(Cassette(self.cassette.path), self._registry.declared)
        self._recorder = Recorder(self._today, self._keys, self._path, None, stores=True)
        self._at: State | None = None  # where the world is, if that is known
        self._states: dict[str | None, State] = {}  # by their ids in the cassette

    @abstractmethod
    def _visit(self, index: int, state: State) -> Resumable[State]:
        """Deal with one line, and give the state that follows it."""

    def _walk(self, start: State) -> Resumable[None]:
        pending, self._states[None] = [(index, start) for index in self._children(None)], start
        while pending:
            index, state = pending.pop()
            after, line = (yield from self._visit(index, state)), self.cassette.lines[index]
            if line.id and self.cassette.writes[line.id] is line:
                self._states[line.id] = after
                pending += [(child, after) for child in self._children(line.id)]

    def _children(self, state: str | None) -> list[int]:
        """As a stack: reads come off first, in file order."""
        indexes = self.cassette.children.get(state, [])
        return sorted(indexes, key=lambda i: (self.cassette.lines[i].id is None, -i))

    def _rebuild(self, line: Line, state: State) -> PendingCall:
        tool = self._registry.for_line(line)
        if state.out_of_reach:
            raise CannotRebuild(state.out_of_reach)
        if tool is None and line.tool.startswith(ARRANGE):
            raise CannotRebuild(f"pass {line.tool.removeprefix(ARRANGE)} among the tools")
        if tool is None:
            raise SandboxError(f"there is no tool named {line.tool} any more")
        if self._path.world is None and self._is_write(line) and line.effect != "local":
            raise CannotRebuild(
                "it may write, and there is no world to run it in; if not, pass writes="
            )
        return _call_again(line, tool, self.supply, self._keys)

    def _run_again(
        self, old: Line, state: State, *, tries: bool = False
    ) -> Resumable[tuple[PendingCall, Asked, State]]:
        """Make the call in that state, and give the state that follows it.

        `tries` makes it though an effect is missing, and accepts it if its answer is unchanged.
        """
        call = self._rebuild(old, state)
        found = self._recorded.differences(call, old)
        if is_others(found) or (found and not self._may_replace(old)):
            raise CannotRebuild(other_data(found)[0].replace("It was", "it was").removesuffix("."))
        stale = bool(found or self._recorded.edits_since(call.tool, old))
        self._go_to(state)
        obstacle = self._path.obstacle(call.tool)
        if why := self._path.unrepeatable if tries else obstacle:
            raise CannotRebuild(why)
        self._at = None
        yield from self._path.catch_up()
        self._path.place(call)
        later = call.for_later()
        asked = yield from self._recorder.ask(call, like=old)
        assert asked.line is not None
        self._at = self._after(state, old, later, asked.line, stale=stale)
        if obstacle and (stale or asked.changes):  # so the missing effect may have mattered
            raise CannotRebuild(obstacle)
        return call, asked, self._at

    def _may_replace(self, old: Line) -> bool:
        """Whether a line that was recorded on other data is to be run on today's."""
        return True

    def _go_to(self, state: State) -> None:
        """Its writes are run again only when a call needs them."""
        if self._at is None or self._at.writes != state.writes:
            self._at = None
            self._path.restart()
            for call, line in state.writes:
                self._path.replayed(call.for_later(), line)
            self._at = state
        self._today.jump([line for _, line in state.writes[-1:]])

    def _after(
        self, state: State, old: Line | None, call: PendingCall, new: Line, *, stale: bool
    ) -> State:
        if new.id is None:
            wrote = old is not None and self._is_write(old)
            return replace(state, as_recorded=False) if wrote else state
        # A fingerprint speaks for the whole world. Without one, so must all that came before.
        same = old is not None and new.same_ending(old)
        if old and same and not new.world:
            same = state.as_recorded and not stale
        call.write = True
        return replace(state, as_recorded=same, writes=(*state.writes, (call, new)), id=new.id)

    def _past_external(self, state: State, old: Line, new: Line) -> State:
        """The state after an external call, which is passed without being made."""
        state = replace(state, past_external=True, id=new.id)
        if (tool := self._registry.for_line(old)) is None:
            return replace(state, out_of_reach=f"it follows `{describe_line(old)}`")
        call = PendingCall(tool, tool.source, "sync", (), {}, {}, write=True, again=True)
        call.redacted, call.key = bytes(old.args), old.key(tool.matched)
        call.follow(state.writes[-1][0] if state.writes else None, 1)
        return replace(state, writes=(*state.writes, (call, new)))

    def _is_external(self, line: Line) -> bool:
        tool = self._registry.for_line(line)
        return tool.is_external(line) if tool else line.effect == "external"

    def _is_write(self, line: Line) -> bool:
        tool = self._registry.for_line(line)
        return self._recorded.matcher.is_write(line) or bool(tool and tool.writes)

    def _differences(self, old: Line, asked: Asked, state: State) -> list[str]:
        """How the call that was just made differs from its recording."""
        new, found = asked.line, list(asked.changes)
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
        line, text = self.cassette.lines[index], self._keys.redactor.text
        after = None if line.after is None else describe_line(self.cassette.writes[line.after])
        number = self.cassette.numbers[index]
        return Finding(number, text(describe_line(line)), after, tuple(map(text, details)))


class Verify(Walk):
    def __init__(self, cassette: Cassette, pipeline: Pipeline, supply: Mapping[str, Any]) -> None:
        super().__init__(pipeline.recordings_in(cassette), pipeline, supply)
        self._checked = self._excused = 0
        self._changed: list[Finding] = []
        self._skipped: list[Finding] = []
        pipeline.keys.open(cassette)
        # So that a supplied secret is redacted from a reply as it was when recording.
        pipeline.keys.redactor.tree({k: v for k, v in supply.items() if type(v) is str})

    def drift(self) -> Resumable[Drift]:
        yield from self._walk(State(as_recorded=True))
        changed, skipped = (
            tuple(sorted(findings, key=attrgetter("line")))
            for findings in (self._changed, self._skipped)
        )
        return Drift(self._checked, changed, skipped, self._excused)

    def _visit(self, index: int, state: State) -> Resumable[State]:
        line = self.cassette.lines[index]
        if self._is_external(line):
            self._skip(index, "it is external, so it is never run again", excused=True)
            return self._past_external(state, line, line)
        try:
            call, asked, after = yield from self._run_again(line, state)
        except SandboxError as error:
            if isinstance(error, CannotRebuild):
                self._skip(index, str(error), excused=state.past_external)
            else:
                self._check(index, [str(error)])
            follows = f"it follows line {self.cassette.numbers[index]}"
            lost = state.out_of_reach or (follows if self._is_write(line) else None)
            return replace(state, out_of_reach=lost)
        # The answer may well be the same, but defaults are part of the key.
        if added := self._new_arguments(line, call):
            self._check(
                index, [f"its signature has changed: it now takes {added}, so it will miss"]
            )
        else:
            self._check(index, self._differences(line, asked, state))
        return after

    def _check(self, index: int, changes: list[str]) -> None:
        self._checked += 1
        if changes:
            self._changed.append(self._finding(index, changes))

    def _skip(self, index: int, reason: str, *, excused: bool) -> None:
        self._skipped.append(self._finding(index, [reason]))
        self._excused += excused


class Refresh(Walk):
    """The run moves through the old cassette and the new one side by side."""

    def __init__(
        self, cassette: Cassette, pipeline: Pipeline, journal: Journal, test: str | None
    ) -> None:
        super().__init__(pipeline.recordings_in(cassette, fills_defaults=True), pipeline, {})
        self._journal, self._test = journal, test
        self._start = State(cassette.header is None or cassette.header.fits(journal.header))
        self._run = self._start  # where the run's own calls have led
        self._done: dict[int, State] = {}  # the old lines that they stand for
        self._moments: OrderedDict[Tool, Moment] = OrderedDict()  # of each tool's last call
        self.own_lines: list[Line] = []
        self._extra = itertools.count(len(cassette.lines))
        self._asked: Counter[object] = Counter()
        self._written: Counter[object] = Counter()
        self._findings: list[tuple[str, Finding]] = []

    @property
    def state(self) -> str | None:
        return "" if self._recorder._lost else self._run.id

    def answer(self, call: PendingCall) -> Resumable[Outcome]:
        """One of the run's own calls."""
        self.supply |= call.supplied()
        matcher, recorded = self._recorded.matcher, self._recorded
        call.moment = self._moments[call.tool] = call.tool.reader.moment(call.args, call.context)
        self._moments.move_to_end(call.tool)
        slot = recorded.slot(call) or recorded.for_caller(call)
        if other := not slot and recorded.stale(call):
            if self._is_external(self.cassette.lines[other[-1]]):
                raise recorded.miss(call)
            slot = other if self._may_replace(self.cassette.lines[other[-1]]) else []
        index = matcher.take(slot) if slot else None
        old = None if index is None else self.cassette.lines[index]
        stale = bool(old and (other or recorded.edits_since(call.tool, old)))
        state = self._run
        self._today.jump([line for _, line in state.writes[-1:]])
        stuck = self._path.unrepeatable or self._path.obstacle(call.tool)
        if (
            index is not None
            and old
            and (
                old.imported
                or self._is_external(old)
                or (stuck and state.as_recorded and not stale)
            )
        ):
            line = self._carried(index, state, own=True)
            outcome = self._pipeline.deliver(call, line, line.id is not None)
            self._run = self._done[index] = self._after(
                state, old, call.for_later(), line, stale=stale
            )
            return outcome
        if stuck and (old is None or self._path.unrepeatable):
            raise self._stuck(call, stuck)
        real = self._keys.as_recorded(call, old) if old and call.tool.volatile else call
        real.again, real.ticket, later = False, call.ticket, real.for_later()
        yield from self._path.catch_up()
        if old and not stale:
            # Only an edit or other data can give it a first effect. Format 1 shows none.
            self._keys.prepare(real)
            real.again, real.reads = True, _shows_a_read(old)
        asked = yield from self._recorder.ask(real, like=old, own=call)
        call.real, call.stored, call.write = real.real, real.stored, real.write
        call.inside = real.inside
        if asked.line is None:  # it overlapped a write
            return asked.outcome
        if stuck and old and (stale or asked.changes):
            raise self._stuck(call, stuck)
        self._run = self._after(state, old, later, asked.line, stale=stale)
        if index is None and real.write:
            matcher.leave()
        elif index is not None:
            self._done[index] = self._run
            self._note_changes(index, real, asked, state)
        self._write(index, asked.line, own=True)
        return asked.outcome

    def finish(self) -> Resumable[None]:
        """Take the other paths, and leave the world where the run did."""
        self._at = self._run
        with self._pipeline.surroundings.memory.kept(), self._with_the_runs_values():
            yield from self._walk(self._start)
            with suppress(SandboxError):  # catch_up() raises it, if the end state is asked for
                self._go_to(self._run)
                if not self._path.unrepeatable:
                    yield from self._path.catch_up()

    def judged_states(self) -> Iterator[tuple[str | None, list[Line]]]:
        with self._pipeline.surroundings.memory.kept():
            for (was, _), indexes in self.cassette.verdicts.items():
                if (state := self._states.get(was)) and not state.out_of_reach:
                    with self._with_the_runs_values():
                        self._go_to(state)
                    yield state.id, [self.cassette.lines[index] for index in indexes]

    @contextmanager
    def _with_the_runs_values(self) -> Iterator[None]:
        """The test may have put them back by now."""
        with self._pipeline.surroundings.memory.rewinding() as back_to:
            for moment in self._moments.values():
                back_to(moment)
            yield

    def report(self) -> str:
        counts = Counter(verb for verb, _ in self._findings)
        rest = sum(not line.verdict for line in self.cassette.lines) - len(self._findings)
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
        if old.imported or (self._is_external(old) and not self._is_renamed(old)):
            return self._past_external(state, old, self._carried(index, state))
        try:
            call, asked, after = yield from self._run_again(old, state, tries=True)
        except SandboxError as error:
            return self._not_run(index, state, error)
        assert asked.line is not None
        self._note_changes(index, call, asked, state)
        self._write(index, asked.line)
        return after

    def _not_run(self, index: int, state: State, error: SandboxError) -> State:
        old, number = self.cassette.lines[index], self.cassette.numbers[index]
        is_others = self._registry.for_line(old) is None and not self._is_renamed(old)
        follows = state.out_of_reach or f"it follows line {number}, which could not be run"
        is_stopped = isinstance(error, CannotRebuild | WorldDiverged)  # as it would have an effect
        if (is_stopped or is_others) and self._holds(old, state):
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
        tool = self._registry.for_line(old)
        return state.as_recorded and not (tool and self._recorded.edits_since(tool, old))

    def _may_replace(self, old: Line) -> bool:
        """Another test of a shared cassette may have data of its own."""
        return not set(old.tests) - {self._test}

    def _is_renamed(self, old: Line) -> bool:
        """Whether its tool is gone, and is not merely another test's, or another run's set-up."""
        others = set(old.tests) - {self._test}
        return not (others or old.tool.startswith(ARRANGE) or self._registry.for_line(old))

    def _carried(self, index: int, state: State, *, own: bool = False) -> Line:
        """The old answer, in today's state and under today's code."""
        old = self.cassette.lines[index]
        line, tool = structs.replace(old, after=state.id), self._registry.for_line(old)
        if tool and (edited := self._recorded.edits_since(tool, old)):
            line.code = tool.code_id
            since = f"though {', '.join(edited)} changed"
            self._note("kept", index, [f"it is external, so it was not run again, {since}"])
        elif old.imported:
            self._note("kept", index, ["it was imported from a log"])
        if tool and (args := tool.with_defaults(recorded := parse(old.args))) != recorded:
            line.args = Raw(self._keys.redactor.json(msgspec.json.encode(args)))
        if line.id and line.after != old.after:
            line.id = line.make_id(line.key())
        self._write(index, line, own=own)
        return line

    def _write(self, index: int | None, line: Line, *, own: bool = False) -> None:
        """Two old lines, say from before and after an edit, may have become one."""
        old = None if index is None else self.cassette.lines[index]
        call = line.after, line.tool, line.identity()
        self._asked[source := (call, old and (old.after, old.code, bytes(old.digests)))] += 1
        if own or self._asked[source] > self._written[call]:
            self._written[call] += 1
            self.own_lines += [line] if own else []
            claims = own and self._test and (old is None or old.tests)
            tests = {*(old.tests if old else ()), *([str(self._test)] if claims else ())}
            tool = self._registry.for_line(line)
            code = tool.code if tool and tool.code_id == line.code else None
            order = next(self._extra) if index is None else index
            self._journal.add(order, structs.replace(line, tests=tuple(sorted(tests))), code)

    def _note_changes(self, index: int, call: PendingCall, asked: Asked, state: State) -> None:
        old = self.cassette.lines[index]
        changes = self._differences(old, asked, state)
        if added := self._new_arguments(old, call):
            changes.append(f"it is carried over with the default for {added}")
        self._note("changed", index, changes)

    def _note(self, verb: str, index: int, details: list[str]) -> None:
        if details:
            self._findings.append((verb, self._finding(index, details)))

    def _stuck(self, call: PendingCall, why: str) -> CassetteMiss:
        return CassetteMiss(
            f"{self._keys.describe(call)} can't be refreshed, as {why}.\n"
            f"  Fix: record this run afresh with {run_with('record')}."
        )


# Making a call from its arguments alone


def _call_again(line: Line, tool: Tool, supply: Mapping[str, Any], keys: Keys) -> PendingCall:
    """`supply` holds, by name, the arguments that the line leaves out."""
    call = call_of(tool, _arguments(line, tool, supply, keys), supply, keys)
    call.again = True
    call.reads = _shows_a_read(line)
    if line.under:
        typed = parse(keys.redactor.unalias(msgspec.json.encode(line.under)))
        call.under, call.injections = line.under, from_text(str(typed))
    keys.identify(call)
    if line.vary and call.vary != key(parse(line.vary)):
        raise CannotRebuild(
            "it was recorded under vary=; pass that, and supply= what gives its value"
        )
    return call


def _shows_a_read(line: Line) -> bool | None:
    """Whether a recording shows that the call's reach changes nothing. `None` if it can't tell."""
    if line.world:
        return False
    return True if line.reach and not line.effect else None


def call_of(tool: Tool, args: Args, supply: Mapping[str, Any], keys: Keys) -> PendingCall:
    if (fn := tool.run) is None:
        raise CannotRebuild(f"{tool.name} can be run only by its framework")
    call = PendingCall(tool, fn, signatures.kind_of(fn), (), {}, args)
    if tool.adapted and not tool.dispatched:
        if lacking := [name for name in tool.needs if name not in supply]:
            raise CannotRebuild(f'it needs {lacking[0]}; pass supply={{"{lacking[0]}": ...}}')
        call.injected = call.context = {name: supply[name] for name in tool.needs}
        call.args = _left_out(tool, supply) | args
    else:
        taken = signatures.signature_of(fn).parameters
        given = {name: value for name, value in supply.items() if name in taken}
        call.args = given | (_left_out(tool, supply) if tool.dispatched else {}) | args
    call.respread()
    if not tool.adapted:
        bind = signatures.make_binder(tool.name, fn, keys.is_storable)
        try:
            bound, fixed = bind(*call.positional, **call.keywords), set.union(*fixed_keywords(fn))
            call.args = {k: v for k, v in bound.items() if k in call.keywords or k not in fixed}
        except TypeError as error:
            raise SandboxError(
                f"its signature has changed: {error}. If the cassette ignored that, pass supply="
            ) from None
    return call


def _left_out(tool: Tool, supply: Mapping[str, Any]) -> Args:
    kept = without(dict(supply), tool.ignored)
    taken = {name for name in supply if tool.parameters is None or name in tool.parameters}
    return {name: value for name, value in supply.items() if name in taken - kept.keys()}


def _arguments(line: Line, tool: Tool, supply: Mapping[str, Any], keys: Keys) -> Args:
    redactor = keys.redactor
    try:
        trees = redactor.restore(parse(redactor.unalias(bytes(line.args))))
        args = dict(keys.coder.decode(trees))
    except (CassetteError, TypeError, ValueError) as error:
        raise CannotRebuild(f"its arguments can't be rebuilt: {error}") from None
    for name, tree in trees.items():
        if not (placeholder := find_placeholder(msgspec.json.encode(tree))):
            continue
        if name in supply and not is_digest(placeholder):
            args[name] = supply[name]
        elif tool.defaults.get(name) and not is_distinct(placeholder):
            args[name] = tool.defaults[name]
        else:
            other = ", and is not the one supplied" if name in supply else ""
            raise CannotRebuild(f'{name} was redacted{other}; pass supply={{"{name}": ...}}')
    return args
