"""Where a run stands: among the cassette's recordings, and in the world, which may lag behind."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from sandbox._calls import Outcome, Reach
from sandbox._cassette.format import Effect, Line, SeedId
from sandbox._cassette.matching import Matcher
from sandbox._cassette.misses import explain, other_data
from sandbox._codec.ignore import without
from sandbox._core.keys import Keys
from sandbox._core.real import Real, Resumable, Runner
from sandbox._core.tools import PendingCall, Tool
from sandbox._core.world import Arranged, describe_changes, since, to_seed
from sandbox._errors import CassetteError, CassetteMiss, SandboxError, WorldDiverged, run_with
from sandbox._protocols import Change, World, extras_of
from sandbox._redaction import find_placeholder
from sandbox._watch.memory import Memory, Moment
from sandbox._watch.values import Difference

__tracebackhide__ = True

SHOWN = 10  # differences in a message

Around = Callable[[], AbstractContextManager[object]]


class Recordings:
    """Finds a call's lines: those of the run's state, made by today's code on today's data."""

    def __init__(self, matcher: Matcher, keys: Keys, *, checks_code: bool) -> None:
        self.matcher, self.cassette = matcher, matcher.cassette
        self.consulted: list[Line] = []  # for the shape of a fault's result
        self._keys, self._checks_code = keys, checks_code
        self._groups: dict[int, _Groups] = {}  # by the id of a slot
        self._passed: set[int] = set()  # the external lines behind writes that this run replaced

    def slot(self, call: PendingCall) -> list[int]:
        lines, tool = self.cassette.lines, call.tool
        slot = self.matcher.slot(tool, call.key, call.under) or self._otherwise_spelled(call)
        if len(slot) == 1 and (line := lines[slot[0]]).code in tool.current:
            if not (line.bound or line.digests):
                return slot
            look = tool.reader.look(call.args, call.context)
            if line.bound == look.bound and line.digests == look.digests:
                return slot
        unedited = [i for i in self._for_caller(call, slot) if not self.edits_since(tool, lines[i])]
        codes = {index: self.cassette.code_of(lines[index]) for index in unedited}
        named = [code for code in codes.values() if code]
        # Of several versions that can't be compared with today's, the latest stands for the tool.
        same = [code for code in named if tool.code and code.name == tool.code.name] or named
        fitting = (
            index
            for index, code in codes.items()
            if not code or (code.name == same[-1].name and not same[-1].changes(code))
        )
        return self._with_repeats(slot, tuple(fitting))

    def for_caller(self, call: PendingCall) -> list[int]:
        """The recordings of this call that were made on the same data, by any code."""
        slot = self._recorded(call)
        return self._with_repeats(slot, tuple(self._for_caller(call, slot)))

    def edits_since(self, tool: Tool, line: Line) -> list[str]:
        """The parts of the tool's code that were edited after `line` was recorded."""
        if line.code in tool.current or not (self._checks_code and tool.code):
            return []
        recorded = self.cassette.code_of(line)
        edited = tool.code.changes(recorded) if recorded else [tool.code.name]
        if not edited:
            tool.current.add(line.code)
        return edited

    def stale(self, call: PendingCall) -> list[int]:
        """The recordings of this call on other data, but not for another caller that they name."""
        slot = self._recorded(call)
        lasts = self._grouped(slot).by_last if len(slot) > 1 else slot
        found = (i for i in lasts if not is_others(self.differences(call, self.cassette.lines[i])))
        return self._with_repeats(slot, tuple(found)[-1:])

    def differences(self, call: PendingCall, line: Line) -> list[Difference]:
        """How the call's surroundings differ from those that `line` was recorded on."""
        return self._differences(call, [line])[0]

    def _differences(self, call: PendingCall, lines: list[Line]) -> list[list[Difference]]:
        values = [(line.bound, line.digests) for line in lines]
        try:
            return call.tool.reader.differences(values, call.args, call.context)
        except CassetteError as error:
            raise CassetteError(f"{self.cassette.path}: {error}") from None

    def made_outside(self, call: PendingCall) -> Line | None:
        """A recording of this call, by any code, whose effect must not be made again."""
        lines, tool = [self.cassette.lines[index] for index in self._recorded(call)], call.tool
        passed = (self.cassette.lines[index] for index in sorted(self._passed))
        lines[:0] = (
            ln for ln in passed if ln.tool == tool.name and ln.key(tool.matched) == call.key
        )
        external = [line for line in lines if tool.is_external(line) or tool.exchanges_of(line)]
        found = zip(external, self._differences(call, external), strict=True)
        mine = [line for line, differences in found if not is_others(differences)]
        return max(reversed(mine), key=tool.is_external, default=None)

    def replace(self, call: PendingCall) -> None:
        """A stale write is to be made again. Wherever it ends, what followed it was made."""
        lines, children = self.cassette.lines, self.cassette.children
        writes = (lines[index] for index in self._recorded(call) if lines[index].id)
        states = {line.id for line in writes if not is_others(self.differences(call, line))}
        while states:
            later = [index for state in states for index in children.get(state, ())]
            self._passed.update(index for index in later if lines[index].effect == "external")
            states = {lines[index].id for index in later} - {None}

    def check_breakable(self, call: PendingCall) -> None:
        """Only a host's real reply shows what a retry does there, so no recording can stand in."""
        tool, key = call.tool, call.key
        lines = [
            line
            for line in self.cassette.lines
            if line.tool == tool.name
            and line.effect == "external"
            and line.key(tool.matched) == key
        ]
        if lines and not tool.repeatable and all(line.under != call.under for line in lines):
            raise CassetteMiss(
                f"{self._keys.describe(call)} must run for real to meet {call.under}, and it is "
                "external.\n  Fix: give the sandbox a local fake of that service as a ServiceWorld."
            )

    def miss(self, call: PendingCall, fix: str | None = None) -> CassetteMiss:
        lines, reasons, tool = self.cassette.lines, [], call.tool
        refresh = f"bring the cassette up to date with {run_with('refresh')}."
        mine, others = self.for_caller(call), self._recorded(call)
        if others and not self.slot(call):
            line = lines[(mine or self.stale(call) or others)[-1]]
            found = self.differences(call, line)
            if edited := not is_others(found) and ", ".join(self.edits_since(tool, line)):
                reasons, fix = [f"It was recorded before the code of {edited} changed."], refresh
            elif found:
                reasons, fix = other_data(found), fix or refresh
                if tool.is_external(line) and not is_others(found):
                    fix = f"it is external, so only {run_with('record')} makes it again."
        elif not others and self.made_outside(call):
            reasons, fix = ["It is external, and came after a write that has changed."], refresh
        fix = fix or self._keys.key_hint(call, self.matcher)
        return CassetteMiss(explain(self.matcher, tool, self._keys.line(call), reasons, fix))

    def recorded_results(self, call: PendingCall) -> Iterator[Any]:
        """What this tool has been seen to return, the recording of this very call first."""
        cassette = self.cassette
        with self.matcher.lock:
            slot = self.slot(call)
            upcoming = slot and slot[min(self.matcher.served(slot), len(slot) - 1) :]
        for line in itertools.chain((cassette.lines[index] for index in upcoming), cassette.lines):
            if line.tool == call.tool.name and line.result and not (line.under or line.verdict):
                self.consulted.append(line)
                yield self._keys.revive(line).result

    def _recorded(self, call: PendingCall) -> list[int]:
        return self.matcher.slot(call.tool, call.key, call.under) or self._otherwise_spelled(call)

    def _otherwise_spelled(self, call: PendingCall) -> list[int]:
        """With other placeholders, or as an earlier format had its arguments."""
        matcher, tool = self.matcher, call.tool
        slot = self._keys.respell(call, matcher)
        for args in () if slot else filter(None, (call.with_data, call.as_sent)):
            older = msgspec.structs.replace(call, args=args)
            with suppress(SandboxError):
                self._keys.identify(older)
                found = self._keys.respell(older, matcher) or matcher.slot(tool, older.key) or []
                if found and args is call.with_data:  # so that its ids and edits are as they were
                    call.args, call.key = args, older.key
                    call.raw, call.redacted = older.raw, older.redacted
                    if call.placed:
                        call.follow(*call.placed)
                    return found
                slot = [index for index in found if self.cassette.lines[index].code is None]
        return slot or []

    def _for_caller(self, call: PendingCall, slot: list[int]) -> list[int]:
        """The last line of each group that fits, which stands for the group."""
        lasts = self._grouped(slot).by_last if len(slot) > 1 else slot
        found = self._differences(call, [self.cassette.lines[index] for index in lasts])
        return [index for index, differs in zip(lasts, found, strict=True) if not differs]

    def _with_repeats(self, slot: list[int], lasts: tuple[int, ...]) -> list[int]:
        if len(slot) <= 1:
            return list(lasts)
        groups = self._grouped(slot)
        if lasts not in groups.joined:
            groups.joined[lasts] = sorted(itertools.chain(*map(groups.by_last.__getitem__, lasts)))
        return groups.joined[lasts]

    def _grouped(self, slot: list[int]) -> "_Groups":
        if id(slot) not in self._groups:
            alike: dict[object, list[int]] = {}
            for index in slot:
                line = self.cassette.lines[index]
                kind = line.code, bytes(line.bound), bytes(line.digests), line.effect, line.reach
                alike.setdefault(kind, []).append(index)
            by_last = dict(sorted((group[-1], group) for group in alike.values()))
            self._groups[id(slot)] = _Groups(slot, by_last, {})
        return self._groups[id(slot)]


def is_others(differences: list[Difference]) -> bool:
    """Whether a line names another caller, and is not merely stale."""
    return any(difference.shown for difference in differences)


class _Groups(NamedTuple):
    """A poll's many lines, grouped by what decides whether one fits, to judge each group once."""

    slot: list[int]  # kept, so that no other list gets its id
    by_last: dict[int, list[int]]
    joined: dict[tuple[int, ...], list[int]]


class _Replayed(NamedTuple):
    call: PendingCall
    line: Line
    rewound: Around  # its context, as the call found it
    reworded: PendingCall | None = None  # the run's own, where a volatile argument differs


class _Gap(NamedTuple):
    """An effect that the run's path has and the real state lacks, or the other way round."""

    why: str
    hosts: tuple[str, ...] = ()  # if only these can tell
    source: Tool | None = None  # the tool, if its effect was declared and not seen
    in_world: bool = False


class Path:
    """A run follows one path, so the world is always at, or behind, the run's state.

    Each real call and each reset happens inside `around()`.
    """

    def __init__(
        self,
        world: World | None,
        runner: Runner,
        keys: Keys,
        memory: Memory,
        around: Around,
    ) -> None:
        self.world = world
        self.expected: str | None = None  # None until the world is seeded
        self.arranged = Arranged(world)
        self._runner, self._keys = runner, keys
        self._memory, self._around = memory, around
        self._lasting: list[_Gap] = []  # real effects, which no reset undoes
        self._start()

    def _start(self) -> None:
        self.stale: dict[str, str] = {}  # the attributes that replayed calls would have changed
        self._gaps = list(self._lasting)
        self._wrote = False  # a real call changed the world, so a reset would lose that
        self._replayed: list[_Replayed] = []
        self._done = 0
        self.history: list[_Replayed] = []  # those, and the real writes among them
        self.moves: list[str] = []  # the tool of each real call that changed the world
        self._as_reworded = False
        self._is_unrecorded = False  # a reworded write has led to a state that no line has
        self._failure: SandboxError | None = None
        self._unfinished: PendingCall | None = None
        self._last_write: PendingCall | None = None
        self._asked: Counter[tuple[str, bytes]] = Counter()

    @property
    def is_behind(self) -> bool:
        pending = (each.line.world for each in self._replayed[self._done :])
        is_other = not self._as_reworded and any(each.reworded for each in self.history)
        return self.expected is None or bool(self.unrepeatable) or is_other or any(pending)

    @property
    def unrepeatable(self) -> str | None:
        """Why the world can't reach the run's state."""
        return next((gap.why for gap in self._gaps if gap.in_world), None)

    def obstacle(self, tool: Tool | None = None) -> str | None:
        """Why a real call may not find what the run has done, less what `tool` can't see."""
        for gap in self._gaps:
            unseen = tool and gap.source and not tool.reader.may_see(gap.source.reader)
            if not (gap.hosts or unseen):
                return gap.why
        return None

    def seed(self, check: Callable[[SeedId], None] | None = None, *, entry: bool = False) -> SeedId:
        """A seed that `check` refuses is not taken up, so the next try is refused too."""
        assert self.world is not None
        with self._around():
            seed = to_seed(self.world, spare_set_up=entry)
        if check:
            check(seed)
        self._runner.traffic.restart()
        self.expected, self._done, self._failure, self._unfinished = seed.seed, 0, None, None
        self.arranged, self._is_unrecorded = Arranged(self.world), False
        return seed

    def restart(self) -> None:
        """Go back to before the first call, to take another path."""
        self._start()
        self._memory.restore()
        self._runner.traffic.untracked.clear()
        if self.world is not None:
            self.seed()

    def place(self, call: PendingCall) -> None:
        """Give the call what its ids depend on: the writes before it, itself, and its repeat."""
        if self.world is not None:
            self._asked[call.tool.name, call.key] += 1
            call.follow(self._last_write, self._asked[call.tool.name, call.key])

    def run(self, call: PendingCall) -> Resumable[Outcome]:
        """The real call, kept from the hosts that are out of step with the run."""
        unmade = {host: gap.why for gap in self._gaps for host in gap.hosts} if self._gaps else {}
        return self._runner.run(call, unmade)

    def apply_edits(self, call: PendingCall, line: Line) -> Around:
        """Do to a served call's arguments what the real one did, and give a way to undo that."""
        if call.write:
            self.stale |= dict.fromkeys(line.own, call.tool.name)
        if not (line.edits or call.context):
            return nullcontext
        edits = self._keys.coder.loads(bytes(line.edits)) if line.edits else {}
        return call.tool.reader.apply(call.args, call.context, edits)

    def replayed(self, call: PendingCall, line: Line) -> None:
        """Note a call that was served, and so has not happened, though a later one may need it."""
        later, external = self._keys.as_recorded(call, line), call.tool.is_external(line)
        if not (external or later.moment) and (self.world is not None or line.effect == "local"):
            later.moment = call.tool.reader.moment(call.args, call.context)
        rewound = self.apply_edits(call, line)
        if call.write:
            self._move_on(call)
        later.exchanges = call.tool.exchanges_of(line)
        if later.exchanges and line.effect == "external":
            self._unsent(call, _reaches(line))
        if external:
            self._gaps.append(self._external(call, line))
        elif call.write and line.imported:
            self._gaps.append(_Gap(self._why(call, "it was imported from a log")))
        elif call.write and self.world is None and line.effect != "local":
            if not self._gaps:  # the first is the one to name
                self._gaps.append(_Gap(self._why(call, "there is no world to run it in")))
        elif _changes(line, later) or self._keys.gave_secret(line):
            self._replayed.append(_Replayed(later, line, rewound, _reworded(call, later)))
            self.history.append(self._replayed[-1])

    def keeping(self, call: PendingCall, own: PendingCall) -> Callable[[Line], None]:
        """Before a real call, which stands for the run's `own`. What it gives takes the line."""
        later, reader = call.for_later(), call.tool.reader
        later.moment = later.moment or reader.moment(call.args, call.context)
        rewound = reader.apply(call.args, call.context, {}) if call.context else nullcontext

        def keep(line: Line) -> None:
            later.exchanges, later.write = call.tool.exchanges_of(line), True
            if _changes(line, later):
                self.history.append(_Replayed(later, line, rewound, _reworded(own, later)))

        return keep

    def _unsent(self, call: PendingCall, reached: Iterable[Reach]) -> None:
        why = f"the requests of `{self._keys.describe(call)}` were replayed, and never sent"
        self._gaps.append(_Gap(why, hosts=tuple(reach.target for reach in reached)))

    def _external(self, call: PendingCall, line: Line) -> _Gap:
        reached, name = _reaches(line), call.tool.name
        self._runner.traffic.untracked |= {reach.target for reach in reached}
        how = f", as it {reached[0]}" if reached else ""
        why = self._why(call, f"it is external{how}")
        if reached and not call.tool.external:
            why += f'. If a repeat does no harm, pass repeatable="{name}" to wrap'
            if line.world and all(reach.kind == "http" for reach in reached):
                why += f', or else record_http="{name}", which serves its requests in a repeat'
        if self.world is None or line.world or line.own or (line.changed and reached):
            return _Gap(why, in_world=bool(line.world))
        return _outside(why, call.tool, reached)

    def made(self, call: PendingCall, real: Real, effect: Effect) -> None:
        """Note a real write."""
        self._move_on(call)
        if not real.exchanges:
            self._runner.traffic.untracked |= {reach.target for reach in real.reached}
        if (requests := real.requests) and requests.served:
            self._unsent(call, (Reach("http", host) for host in requests.served))
        only_served = requests and real.exchanges and not (requests.sent or real.external)
        resettable = not real.changed_context and (self.world is not None or effect == "local")
        if resettable and (effect != "external" or only_served):
            return
        if all(gap.hosts or gap.source for gap in self._lasting):
            why = f"`{self._keys.describe(call)}` was made for real, and no reset undoes it"
            gap = _outside(why, call.tool, real.reached) if resettable else _Gap(why)
            self._lasting.append(gap)

    def _move_on(self, call: PendingCall) -> None:
        self._last_write = call
        self._asked.clear()

    def _why(self, call: PendingCall, reason: str) -> str:
        named = self._keys.describe(call)
        return f"this run replayed `{named}`, which can't be run again: {reason}"

    def needs_seeding(self) -> bool:
        """Whether the world was never seeded for this run, or was since used for something else."""
        return not self._wrote and (self.expected is None or self.has_moved())

    def has_moved(self) -> bool:
        return self.world is not None and self._fingerprint() != self.expected

    def check(self) -> None:
        if self._failure:
            raise self._failure
        if call := self._unfinished:
            raise WorldDiverged(
                f"Catching up on `{self._keys.describe(call)}` was interrupted, so the world's "
                "state is unknown. Don't cancel that call, or call a sync tool from its event loop."
            )
        if self.has_moved():
            raise WorldDiverged(
                "The world changed between calls, so a recording could not account for it. Change "
                "it only inside wrapped tools that are not passthrough or with box.arrange(fn), "
                "and let no other sandbox use it until this run's end state has been read."
            )

    def around(self, call: PendingCall) -> AbstractContextManager[object]:
        """What a real call, and the look at the world after it, happen inside."""
        return self._arranging() if call.tool.arranges else self._around()

    @contextmanager
    def _arranging(self) -> Iterator[None]:
        with self._around(), self.arranged.setting_up():
            yield

    def observe(self) -> str | None:
        """The new fingerprint, if the call that just ran changed the world."""
        if self.world is None or (now := self._fingerprint()) == self.expected:
            return None
        self.expected, self._wrote = now, True
        return now

    def catch_up(self, *, reworded: bool = False) -> Resumable[None]:
        """A call needs the state that was recorded, and a check the one that was `reworded`."""
        self.check()
        if reworded != self._as_reworded:
            done = self.history[: len(self.history) - len(self._replayed) + self._done]
            if any(each.reworded for each in done):
                self._start_over(done)
            self._as_reworded = reworded
        if self._done < len(self._replayed):
            with self._memory.rewinding() as back_to:
                yield from self._repeat_pending(back_to)
        if self.stale and not self.obstacle():
            self.stale.clear()

    def _start_over(self, done: list[_Replayed]) -> None:
        if once := next((e.call for e in done if e.call.tool.is_external(e.line)), None):
            raise WorldDiverged(
                "The world holds the recorded value of a volatile argument and not this run's, and "
                f"`{self._keys.describe(once)}` is external, so the writes can't be run again. "
                "Leave that argument out of volatile=, or check this end state in record mode."
            )
        self._memory.restore()
        self.seed()
        self._replayed, self._wrote = list(self.history), False

    def _repeat_pending(self, back_to: Callable[[Moment], None]) -> Resumable[None]:
        while self._done < len(self._replayed):
            call, line, _, own = replayed = self._replayed[self._done]
            if own and self._as_reworded:
                replayed, self._is_unrecorded = replayed._replace(call=own), True
            if call.moment:
                back_to(call.moment)
            self._unfinished = call  # it stays set if it is cancelled, or another call comes in
            try:
                changes = yield from self._repeat(replayed)
                expected = line.world or self.expected
                if self._is_unrecorded:
                    expected = self._fingerprint()
                elif changes or (self.world is not None and self._fingerprint() != expected):
                    raise (yield from self._diverged(call, changes))
            except SandboxError as error:
                self._failure = error
                raise
            self.expected, self._unfinished = expected, None
            self._done += 1

    def _repeat(self, replayed: _Replayed) -> Resumable[list[str]]:
        """Run it again, and tell how its reply differs."""
        call, line = replayed.call.for_later(), replayed.line
        with self.around(call), replayed.rewound():
            if _changes(line, call):
                outcome = yield from self.run(call)
                return list(islice(self._keys.changes(line, call, outcome), SHOWN))
            with suppress(SandboxError):  # it is run only for the secret that it gives out
                list(self._keys.changes(line, call, (yield from self.run(call))))
        return []

    def _diverged(self, call: PendingCall, changes: list[str]) -> Resumable[WorldDiverged]:
        what = "gave another reply" if changes else "left the world in another state"
        fix = "If that part of the reply does not matter, name it in volatile=. Else have"
        if not changes:
            changes, fix = (yield from self._unsteady()), "Have"
        details = "".join(f"\n    {change}" for change in changes)
        if ignored := sorted(call.args.keys() - without(call.args, call.tool.ignored).keys()):
            fix = (
                f"If it keeps or returns {ignored[0]}, name that in volatile= and not in ignore=. "
                + fix.replace("Have", "Else have")
            )
        if hidden := find_placeholder(bytes(call.exchanges)):
            kept = f"If it keeps what was stored as {hidden}, name that field in reveal=. "
            fix = kept + fix.replace("Have", "Else have")
        return WorldDiverged(
            f"Run again to catch up, `{self._keys.describe(call)}` {what} than was recorded."
            f"{details}\n  Fix: {fix} it do the same each time: now= stops the clock, and uuid4() "
            "and random repeat, but secrets and os.urandom don't. Then, or if the tool has "
            f"changed, run {run_with('refresh')}."
        )

    def _unsteady(self) -> Resumable[list[str]]:
        """A cassette holds only a fingerprint, so run the writes once more to see what varies."""
        done = self._replayed[: self._done + 1]
        changes = extras_of(self.world).changes
        if not changes or self._wrote or any(each.line.own or each.line.changed for each in done):
            return []
        assert self.world is not None
        first, before = changes(), list[Change]()
        with self._around():
            to_seed(self.world)
        self._runner.traffic.restart()
        for replayed in done:
            before = changes() if replayed is done[-1] else []
            yield from self._repeat(replayed)
        second, text = changes(), self._keys.redactor.tree
        if varying := describe_changes(since(first, second), text)[:SHOWN]:
            return ["From one run of it to the next:", *varying]
        return ["It now makes these changes:", *describe_changes(since(before, second), text)]

    def _fingerprint(self) -> str:
        assert self.world is not None
        return str(self.world.fingerprint())


def _changes(line: Line, call: PendingCall) -> bool:
    """Whether a later real call would find anything amiss if this one were not run again."""
    return bool(line.world or line.own or line.changed or call.exchanges)


def _reworded(own: PendingCall, recorded: PendingCall) -> PendingCall | None:
    if own.redacted == recorded.redacted:
        return None
    later = own.for_later()
    later.moment, later.exchanges, later.write = recorded.moment, recorded.exchanges, True
    return later


def _reaches(line: Line) -> list[Reach]:
    return [Reach(*text.split(" ", 1)) for text in line.reach if " " in text]  # type: ignore[arg-type]


def _outside(why: str, tool: Tool, reached: list[Reach]) -> _Gap:
    """The gap that an external call leaves, where it changed nothing else."""
    if reached and all(reach.on_network for reach in reached):
        return _Gap(why, hosts=tuple(reach.target for reach in reached))
    return _Gap(why, source=None if reached else tool)
