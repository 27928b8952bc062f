"""The one path that every call takes: trace, then faults, then its true answer.

A served call is a straight function. A real one may have to wait: for its turn, for the world to
catch up, for an async tool. So that is a generator, which `drive` or `adrive` takes to its end.
"""

import itertools
import pathlib
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, NoReturn, cast

import msgspec
from msgspec import Raw

from sandbox._calls import Outcome
from sandbox._cassette.format import Cassette, Effect, Line
from sandbox._cassette.matching import Matcher
from sandbox._cassette.store import Journal
from sandbox._codec.ignore import without
from sandbox._codec.stored import revive
from sandbox._core.keys import Keys
from sandbox._core.path import SHOWN, Around, Path, Recordings
from sandbox._core.real import CallQueue, Real, Resumable, Runner, mark_write
from sandbox._core.tools import PendingCall, Registry, Tool
from sandbox._errors import (
    CassetteError,
    CassetteMiss,
    Halt,
    SandboxError,
    SandboxWarning,
    UnstorableValue,
    run_with,
)
from sandbox._http.traffic import Made, Traffic
from sandbox._inspect.signatures import kind_of
from sandbox._modes import Mode
from sandbox._protocols import World
from sandbox._shapes import is_error
from sandbox._trace import Entry, Steps, to_step
from sandbox._watch.surroundings import Surroundings
from sandbox.faults._fault import Fault, Target
from sandbox.faults._plan import Plan
from sandbox.faults._requests import as_text

__tracebackhide__ = True

Answer = Outcome | Resumable[Outcome]  # or the work that will give one
Refresher = Callable[[PendingCall], Resumable[Outcome]]


@dataclass(frozen=True, slots=True)
class Policy:
    """What a suite asks of a trial's run. The defaults are a test's."""

    halts: bool = False  # it ends at its first error, so that nothing more is paid for
    max_steps: int | None = None
    blocks_external: bool = False  # it ends at a new external call, too
    around: Around = nullcontext  # each real call, and each reset
    notes_requests: bool = False  # the agent's own, though nothing records or breaks them
    # A sweep's name for the run by now, "" before it forks. Its fault may never get to fire.
    branch: Callable[[], str] | None = None


class Pipeline:
    """`offline` refuses every effect, in a run that was to replay and has no cassette."""

    def __init__(
        self,
        mode: Mode,
        world: World | None,
        keys: Keys,
        plan: Plan,
        traffic: Traffic,
        policy: Policy,
        surroundings: Surroundings,
        *,
        pins_ids: bool,
        offline: bool,
    ) -> None:
        self.mode, self.keys, self.plan, self.policy = mode, keys, plan, policy
        self.is_open = False
        self.halted: Literal["steps", "external"] | None = None
        self.errors: list[SandboxError] = []
        self.steps = Steps(keys.coder)
        self.registry = Registry(surroundings)
        self.queue, self._aiming = CallQueue(), CallQueue()
        self.traffic, self.requests = traffic, traffic.made
        self.meanwhile: dict[object, Tool] = {}  # by a fault's function
        self.nested: set[str] = set()  # the tools that other tools called
        self.surroundings = surroundings
        self.runner = Runner(
            world,
            keys,
            traffic,
            self.registry.tools,
            self.report,
            stores=mode != "live",
            pins_ids=pins_ids,
            forbid=self._block if policy.blocks_external else _not_in_replay if offline else None,
        )
        self.path = Path(world, self.runner, keys, surroundings.memory, policy.around)
        self._catches_up = mode != "replay" or world is not None
        self._numbers = defaultdict[str, Iterator[int]](lambda: itertools.count(1))
        self._hidden: list[tuple[CassetteMiss, tuple[str, ...]]] = []
        self._use(Cassette(pathlib.Path()), None, None)
        keys.coder.report_to(self.report)

    def open(self, cassette: Cassette, journal: Journal | None, refresh: Refresher | None) -> None:
        self._use(cassette, journal, refresh)
        self.is_open = True

    def _use(self, cassette: Cassette, journal: Journal | None, refresh: Refresher | None) -> None:
        self.recordings = self.recordings_in(cassette)
        self.matcher, self._refresh = self.recordings.matcher, refresh
        stores = self.mode != "live"
        self._recorder = Recorder(self.matcher, self.keys, self.path, journal, stores=stores)

    def close(self) -> None:
        self.is_open = False
        self.surroundings.memory.close()

    def recordings_in(self, cassette: Cassette, *, fills_defaults: bool = False) -> Recordings:
        matcher = Matcher(cassette, self.registry.declared, fills_defaults=fills_defaults)
        return Recordings(matcher, self.keys, checks_code=self.surroundings.checks_code)

    # The trace

    def begin(self, call: PendingCall) -> Answer:
        tool, entries = call.tool, self.steps.entries
        if self.policy.halts or not self.is_open:
            self._require_open(tool)
        if self.registry.unchecked:
            self._check_names()
        if tool.arranges:
            return self._arrange(call)
        call.entry = entry = Entry(tool, len(entries), time.perf_counter())
        entries.append(entry)
        number = next(self._numbers[tool.name])
        try:
            self._identify(call)
            if self.plan.injections or self.traffic.plan.injections:
                faults = self.plan.faults_for(tool.name, number, call.key, call.all_args)
                answer = self._broken(call, entry, faults) if faults else self._true(call, entry)
            else:
                answer = self._answer(call)
        except BaseException as error:
            return self._fail(call, entry, error)
        if isinstance(answer, Outcome):
            return self._end(call, entry, answer)
        return self._wait(call, entry, answer)

    def _wait(
        self, call: PendingCall, entry: Entry, work: Resumable[Outcome]
    ) -> Resumable[Outcome]:
        try:
            outcome = yield from work
        except BaseException as error:
            return self._fail(call, entry, error)
        return self._end(call, entry, outcome)

    def _fail(self, call: PendingCall, entry: Entry, error: BaseException) -> Outcome:
        call.stored = None
        outcome = self._end(call, entry, Outcome(error=error))
        if not isinstance(error, SandboxError):
            raise error
        if self.halted:
            raise Halt from error
        self.stop(error)
        return outcome

    def _end(self, call: PendingCall, entry: Entry, outcome: Outcome) -> Outcome:
        """Snapshots, so that the trace does not change when the agent changes what it got."""
        entry.args = Raw(call.raw) if call.raw else without(call.args, call.tool.ignored)
        if call.stored is not None:
            entry.result = call.stored.result or call.stored.items or None
        elif outcome.result is not None:
            entry.result = outcome.result
            with suppress(UnstorableValue):
                entry.result = Raw(self.keys.coder.dumps(outcome.result))
        if call.real:
            entry.source = "live"
        if inside := call.inside:
            self.nested.update(inside.tools)
            self.requests += (Made(entry.place, call.tool.name, each) for each in inside.requests)
        entry.error, entry.cut, entry.write = outcome.error, outcome.cut, call.write
        entry.overlaps = len(self.steps.entries) - entry.place - 1
        entry.seconds = time.perf_counter() - entry.started
        return outcome

    def resumed(self, call: PendingCall) -> None:
        """An async call has let other tasks run, and the steps that they began overlap it too."""
        if call.entry:
            call.entry.overlaps = len(self.steps.entries) - call.entry.place - 1

    def wrong_call(self, tool: Tool, keywords: dict[str, Any], error: TypeError) -> None:
        """Arguments that don't fit the signature fail alike in every mode, and count as a step."""
        self._require_open(tool)
        next(self._numbers[tool.name])
        if not tool.arranges:
            args, entries = without(keywords, tool.ignored), self.steps.entries
            entries.append(Entry(tool, len(entries), 0.0, 0.0, args, error=error, source="live"))

    def _arrange(self, call: PendingCall) -> Resumable[Outcome]:
        try:
            self._identify(call)
            return (yield from _finished(self._answer(call)))
        except SandboxError as error:
            raise self.stop(error) from error.__cause__

    # Faults

    def _broken(self, call: PendingCall, entry: Entry, faults: list[Fault]) -> Resumable[Outcome]:
        """What the agent sees of a call that faults hit."""
        tool = call.tool
        for fault in faults:
            if fault._seconds:
                entry.faults += (fault.name,)
                yield fault._seconds
        hitting = [fault for fault in faults if not fault._replaces]
        if replacing := next((fault for fault in faults if fault._replaces), None):
            entry.source, hitting = "fault", [replacing, *hitting]
            true = seen = Outcome()
        else:
            true = seen = yield from _finished(self._true(call, entry))
            if self.mode == "live":  # once it is cut, a secret can no longer be told by its look
                with suppress(UnstorableValue):
                    self.keys.redactor.json(self.keys.coder.dumps(true.result))
            if true.error is None:
                seen = Outcome(tool.content(true.result), returned=true.returned)
        target = Target(tool.name, call.stream, tool.returns, lambda: self._contents(call))
        whole = seen
        for fault in hitting:
            if (altered := fault._apply(seen, target)) is not seen:
                entry.faults += (fault.name,)
                call.stored, seen = None, altered
        for fault in faults:
            if fault._then:
                entry.faults += (fault.name,)
                yield from self._interfere(fault)
        if seen is whole:
            return true
        if set(entry.faults) <= {"truncate", "delay"}:
            with suppress(Exception):  # a failure that is cut short is a failure still
                failed = (
                    tool.status(true.result) == "error" if tool.status else is_error(whole.result)
                )
                entry.status = "error" if failed else None
        if seen.error is None:
            seen.result = tool.with_content(true.result, seen.result)
        return seen

    def _true(self, call: PendingCall, entry: Entry) -> Answer:
        is_aimed = self.traffic.plan.injections and self.traffic.plan.inside(call.tool.name)
        return self._under_faults(call, entry) if is_aimed else self._answer(call)

    def _under_faults(self, call: PendingCall, entry: Entry) -> Resumable[Outcome]:
        """The answer of a tool whose requests are broken. Such calls count them one at a time."""
        plan, ticket = self.traffic.plan, self._aiming.ask(call.tool.name, alone=True)
        try:
            yield ticket
            due = plan.inside(call.tool.name)
            call.injections = [*due.values()]
            call.under = self.keys.redactor.text(as_text(call.injections))
            if due and self.mode in ("replay", "extend", "refresh"):
                self.recordings.check_breakable(call)
            outcome = yield from _finished(self._answer(call))
            entry.faults += plan.count(due, call.inside.counts if call.inside else ())
            return outcome
        finally:
            self._aiming.end(ticket)

    def _interfere(self, fault: Fault) -> Resumable[None]:
        tool = self.meanwhile[fault._then]
        call = PendingCall(tool, tool.run, kind_of(tool.run), (), {}, {})
        if error := (yield from self._arrange(call)).error:
            raise SandboxError(f"The function of {fault!r} raised {error!r}. Fix it.") from error

    def _contents(self, call: PendingCall) -> Iterator[Any]:
        """What the tool has been seen to return."""
        yield from map(call.tool.content, self.recordings.recorded_results(call))
        for entry in self.steps.ended():
            if entry.tool.name == call.tool.name and entry.error is None and not entry.faults:
                yield call.tool.content(to_step(entry, self.keys.coder).result)

    # The true answer, which alone depends on the mode

    def _identify(self, call: PendingCall) -> None:
        try:
            self.keys.identify(call, self.matcher if self.mode == "replay" else None)
        except SandboxError:
            if self.mode != "live" and not call.tool.passthrough:  # else no key is needed
                raise

    def _answer(self, call: PendingCall) -> Answer:
        tool, has_world = call.tool, self.path.world is not None
        if tool.passthrough or (self.mode == "live" and not has_world):
            call.write = bool(tool.writes)
            return self.path.run(call)
        if self.mode != "replay":
            return self._in_turn(call, alone=has_world or tool.runs_alone)
        with self.matcher.lock:
            if has_world:
                self.path.place(call)
            return self._serve(call, repeat=True) or self._miss(call)

    def _in_turn(self, call: PendingCall, *, alone: bool) -> Resumable[Outcome]:
        path, recordings = self.path, self.recordings
        ticket = call.ticket = self.queue.ask(call.tool.name, alone=alone)
        try:
            if ticket.ready:
                yield ticket
                self._require_open(call.tool, begun=True)
            path.check()
            if path.world is not None:
                path.place(call)
            if self._refresh:
                return (yield from self._refresh(call))
            used_up = None
            if self.mode == "extend":
                with self.matcher.lock:
                    fix = self._why_not_extend()
                    if outcome := self._serve(call, repeat=bool(fix)):
                        return outcome
                    stale = recordings.made_outside(call)
                    if fix or (stale and call.tool.is_external(stale)):
                        self._miss(call, fix)
                    recordings.replace(call)
                    call.exchanges = stale.requests if stale else call.exchanges
                    used_up = recordings.slot(call)
                yield from path.catch_up()
            return (yield from self._recorder.ask(call, used_up)).outcome
        finally:
            self.queue.end(ticket)

    def _why_not_extend(self) -> str | None:
        header = self.matcher.cassette.header
        if header and header.world and self.path.world is None:
            return "pass world= to the sandbox, as extend needs the cassette's world to add it."
        if obstacle := self.path.obstacle():
            return f"extend can't add it, as {obstacle}. Record with {run_with('record')}."
        return None

    def _miss(self, call: PendingCall, fix: str | None = None) -> NoReturn:
        raise self.recordings.miss(call, fix)

    def _serve(self, call: PendingCall, *, repeat: bool) -> Outcome | None:
        """`repeat` allows a call more often than it was recorded, if its answer never varied."""
        matcher = self.matcher
        if not (slot := self.recordings.slot(call)):
            return None
        depth = len(matcher.path)
        if (index := matcher.take(slot)) is None:
            if not repeat or matcher.varies(slot):
                return None
            index = slot[-1]
        elif self._recorder.journal:
            self._recorder.keep_served(matcher.cassette.lines[index])
        try:
            return self.deliver(call, matcher.cassette.lines[index], len(matcher.path) > depth)
        except CassetteError as error:
            raise CassetteError(f"{matcher.cassette.where(index)}: {error}") from None

    def deliver(self, call: PendingCall, line: Line, writes: bool) -> Outcome:
        """Give the agent all that it would have seen of the real call."""
        keys, call.inside = self.keys, line.inside
        if writes:
            mark_write(call)
        if self._catches_up and (writes or keys.gave_secret(line)):
            self.path.replayed(call, line)
        elif line.edits or line.own:
            self.path.apply_edits(call, line)
        if not (line.error or (line.items if "stream" in call.kind else line.result)):
            raise CassetteMiss(
                f"The signature of {line.tool} has changed, to or from a generator.\n"
                f"  Fix: record it again with {run_with('refresh')}."
            )
        if keys.redactor.aliases:  # the agent and the trace get this run's paths
            return keys.revive(line)
        call.stored = line
        raw = bytes(line.result)
        return Outcome(keys.coder.loads(raw)) if raw else revive(line, keys.coder)

    # Errors

    def report(self, error: SandboxError) -> SandboxError:
        """Keep an error for the exit, since the agent may swallow it."""
        if any(error is known for known in self.errors[-1:]):
            return error
        error.args = tuple(self.keys.redactor.text(str(arg)) for arg in error.args)
        self.errors.append(error)
        if isinstance(error, CassetteMiss) and self.is_open:
            # A model that is shown the nearest recording copies it.
            self._hidden.append((error, error.args))
            heading, *rest = str(error).splitlines()
            error.args = ("\n".join([heading, *(text for text in rest if "  Fix: " in text[:7])]),)
        return error

    def stop(self, error: SandboxError) -> SandboxError:
        """Report an error that arose in the agent's own flow, which ends a suite's trial."""
        self.report(error)
        if self.policy.halts:
            raise Halt from error
        return error

    def reveal_misses(self) -> None:
        while self._hidden:
            miss, whole = self._hidden.pop()
            miss.args = whole

    def _require_open(self, tool: Tool, *, begun: bool = False) -> None:
        limit = self.policy.max_steps
        if limit is not None and len(self.steps.entries) - begun >= limit:
            self.halted = self.halted or "steps"
        if self.halted or (self.policy.halts and (self.errors or not self.is_open)):
            raise Halt
        if not self.is_open:
            raise SandboxError(
                f"{tool.name} was called outside its sandbox. Make the call inside the `with` "
                "block, and wrap the tools again for each new sandbox."
            )

    def _check_names(self) -> None:
        try:
            with self.matcher.lock:
                self.registry.check_names()
        except SandboxError as error:
            raise self.stop(error) from None

    def _block(self, tool: str, doing: str) -> SandboxError:
        self.halted = "external"
        return SandboxError(f"{tool} was not run, since it {doing}.")


def _not_in_replay(tool: str, doing: str) -> SandboxError:
    return SandboxError(
        f"{tool} was stopped since it {doing}, and this run is to replay, but its sandbox has no "
        'cassette. Give it one, or pass mode="live" if the effect is meant.'
    )


def _finished(answer: Answer) -> Resumable[Outcome]:
    return answer if isinstance(answer, Outcome) else (yield from answer)


class Asked(msgspec.Struct):
    outcome: Outcome
    line: Line | None = None  # unless it could not be recorded
    changes: Sequence[str] = ()  # from an earlier recording


class Recorder:
    """Asks the real tool, and stores what it answered and did.

    A live run `stores` nothing, so its outcomes need not be storable.
    """

    def __init__(
        self, matcher: Matcher, keys: Keys, path: Path, journal: Journal | None, *, stores: bool
    ) -> None:
        self.journal = journal
        self._matcher, self._keys, self._path, self._stores = matcher, keys, path, stores
        self._order = itertools.count()
        self._repeats: Counter[bytes] = Counter()
        self._lost = False  # a write went unrecorded, so nothing after it can be

    def keep_served(self, line: Line) -> None:
        assert self.journal is not None
        self.journal.add(next(self._order), line, self._matcher.cassette.code_of(line), new=False)

    def ask(
        self,
        call: PendingCall,
        used_up: list[int] | None = None,
        like: Line | None = None,
        own: PendingCall | None = None,
    ) -> Resumable[Asked]:
        """`used_up` holds the recordings of this call that the run has been served.

        If the outcome differs from the line `like` only in what is volatile, that line's stands.
        `own` is the run's call, where this one has the line's volatile arguments.
        """
        keys, path, order, world = self._keys, self._path, next(self._order), None
        if call.tool.writes:
            mark_write(call)
        if like:
            call.exchanges = call.tool.exchanges_of(like)
        keep = path.keeping(call, own or call) if self._stores and path.world is not None else None
        try:
            with path.around(call):
                outcome = yield from self._run_past(used_up, call) if used_up else path.run(call)
                world = path.observe()
            real = cast(Real, call.real)
            if effect := self._effect(call, real, world):
                mark_write(call)
                path.made(call, real, effect)
                path.moves += [call.tool.name] if world else []
            if not self._stores:
                with suppress(UnstorableValue):  # a copy keeps the agent's hands off the world
                    call.stored, outcome = keys.snapshot(call, outcome)
                return Asked(outcome)
            changes = list(islice(keys.changes(like, call, outcome), SHOWN)) if like else ()
            if like and call.tool.volatile and not changes:
                outcome = keys.revive(like)
            line, outcome = keys.snapshot(call, outcome)
            call.stored = line
            with self._matcher.lock:
                if call.ticket and call.ticket.overlapped:
                    self._overlapped(call, real)
                elif not self._lost:
                    line = self._completed(line, call, real, used_up)
                    if effect:
                        line.effect, line.world = effect, world
                        line.requests = real.exchanges or line.requests
                        line.id = line.make_id(call.key)
                        if keep:
                            keep(line)
                    if self.journal:
                        self.journal.add(order, line, call.tool.code)
                    if effect:
                        self._matcher.enter(line)
                    return Asked(outcome, line, changes)
            return Asked(outcome, None, changes)
        except BaseException as error:
            if call.real:
                self._after_unrecorded(call, call.real, error, world)
            raise

    def _run_past(self, slot: list[int], call: PendingCall) -> Resumable[Outcome]:
        """A poll that starts over is moved past the answers that this run was already given."""
        with self._matcher.lock:
            just_ran_out = self._matcher.served(slot) == len(slot) + 1
            served = slot if just_ran_out and self._matcher.varies(slot) else []
        spare = call.for_later() if served else call
        outcome = yield from self._path.run(call)
        for index in served:
            if any(self._keys.changes(self._matcher.cassette.lines[index], call, outcome)):
                break
            if self._path.has_moved() or (call.real and call.real.reached):
                break
            outcome = yield from self._path.run(spare.for_later())
        return outcome

    def _effect(self, call: PendingCall, real: Real, world: str | None) -> Effect | None:
        wrote = call.write or bool(world)
        if real.external or (real.reached and (wrote or not call.only_reads)):
            return "external"
        if wrote:
            return "write"
        local = real.changed_memory
        if call.tool.writes is None and self._path.world is None:
            return "write" if local else "unknown"
        return "local" if local else None

    def _completed(
        self, line: Line, call: PendingCall, real: Real, used_up: list[int] | None
    ) -> Line:
        """With its state and all that was seen, and without its secrets."""
        line.after, line.code = self._matcher.state, call.tool.code_id
        if self._keys.holds_secret(line):
            origin = f"{line.after} {call.tool.name} ".encode() + call.key
            self._repeats[origin] += 1
            repeat = self._matcher.served(used_up) if used_up else self._repeats[origin]
            line = self._keys.redact(line, b"%b %d" % (origin, repeat))
        if real.reached:
            line.reach = tuple(sorted(f"{reach.kind} {reach.target}" for reach in real.reached))
        if inside := call.inside:
            inside.requests = [*map(self._keys.redactor.text, inside.requests)]
            line.inside = inside
        if seen := real.seen:
            line.bound, line.digests = seen.bound, seen.digests
            if seen.own or seen.changed:
                line.own, line.changed = seen.own, seen.changed
            if seen.edits:
                line.edits = self._edits(call, seen.edits)
        return line

    def _edits(self, call: PendingCall, given: dict[str, object]) -> Raw:
        try:
            return Raw(self._keys.redactor.json(self._keys.coder.dumps(given)))
        except UnstorableValue as error:
            raise UnstorableValue(
                f"{self._keys.describe(call)} changed {', '.join(given)}, which replay would "
                "have to repeat. If nothing reads it afterwards, name it in ignore=. "
                f"{error}"
            ) from error.__cause__

    def _overlapped(self, call: PendingCall, real: Real) -> None:
        named = self._keys.describe(call)
        if real.seen and (changed := [*map("self.{}".format, real.seen.own), *real.seen.changed]):
            raise SandboxError(
                f"{named} changed {changed[0]} while another write was under way, so their order "
                f'is unknown. If no answer depends on it, pass ignore=["{changed[0]}"] to wrap. '
                "Else name both tools in writes=."
            )
        if call.write:
            raise SandboxError(
                f"{named} wrote while another write was under way, so their order is unknown. Name "
                "both in writes=, and call sync tools from async code with asyncio.to_thread."
            )
        _warn(f"{named} overlapped a write, so it is not recorded and its replay may miss.")

    def _after_unrecorded(
        self, call: PendingCall, real: Real, error: BaseException, world: str | None
    ) -> None:
        """A call ended with no answer to record. If it may have written, the state is unknown."""
        wrote = self._effect(call, real, world) is not None
        if self._path.world is not None:
            with suppress(SandboxError):
                moved = world or self._path.observe()
                wrote = bool(moved or real.external or real.reached or real.changed_memory)
        if wrote and self.journal and not self._lost:
            with self._matcher.lock:
                self._lost = True
                self._matcher.leave()
            _warn(
                f"{self._keys.describe(call)} may have written but left no answer to record, "
                "so the calls after it are not recorded either."
            )
        elif self.journal and not isinstance(error, Exception | KeyboardInterrupt | SystemExit):
            _warn(
                f"{self._keys.describe(call)} was cancelled, so it is not recorded and its "
                "replay will miss. To test a timeout, inject faults.timeout() or faults.delay()."
            )


def _warn(message: str) -> None:
    warnings.warn(message, SandboxWarning, stacklevel=2)
