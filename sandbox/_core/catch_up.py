"""Keeping the world where the run is: seeding it, watching it and catching it up."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from sandbox._calls import Reach
from sandbox._cassette.format import Effect, Line, SeedId
from sandbox._core.capture import Capture
from sandbox._core.changes import Arranged, describe_changes, since
from sandbox._core.registry import Tool
from sandbox._core.run_tool import PendingCall, Resumable, ToolRunner
from sandbox._errors import SandboxError, WorldDiverged, run_with
from sandbox._protocols import Change, World
from sandbox._watch.sharing import may_share

__tracebackhide__ = True

_SHOWN = 10


@dataclass(slots=True)
class _Known:
    """What earlier sandboxes saw of a world."""

    seed: str | None = None
    last: str | None = None
    cut_short: bool = False  # the last run was ended under its agent, in some unknown state


_known: dict[int, _Known] = {}  # by id, as a world need not be hashable


def _known_of(world: World) -> _Known:
    if id(world) not in _known:
        with suppress(TypeError):  # one that takes no weak reference is simply reset each time
            weakref.finalize(world, _known.pop, id(world), None)
            _known[id(world)] = _Known()
    return _known.get(id(world)) or _Known()


def known_seed(world: World) -> SeedId | None:
    """The world's seed, where that can be told without touching it."""
    seed = getattr(world, "seed_hash", lambda: None)()
    return None if seed is None else SeedId(type(world).__name__, str(seed))


def to_seed(world: World, *, spare_set_up: bool = False) -> SeedId:
    """Reset the world, unless it is known to be at its seed."""
    told, known, found = known_seed(world), _known_of(world), None
    seed = told.seed if told else known.seed
    if seed is not None:
        with suppress(SandboxError):  # a refusal that is pending needs the reset too
            found = str(world.fingerprint())
    # A world of the user's own that no sandbox has used may simply not be seeded yet.
    was_seeded = known.last is not None or type(world).__module__.startswith("sandbox.")
    if (
        spare_set_up
        and was_seeded
        and not known.cut_short
        and found not in (None, seed, known.last)
    ):
        raise WorldDiverged(
            f"This {type(world).__name__} was changed outside any sandbox, and the reset on entry "
            "would wipe that out. Make a test's own data inside the sandbox, with "
            "box.arrange(fn, ...), or put it in the seed. To discard it, call world.reset() first."
        )
    if found is None or found != seed:
        world.reset()
        found = known.seed = str(world.fingerprint())
    if told and found != told.seed:
        raise WorldDiverged(
            f"After reset(), the fingerprint of this {told.kind} is not its seed_hash(). Have "
            "reset() restore all that fingerprint() covers, and seed_hash() give that fingerprint."
        )
    known.last, known.cut_short = found, False
    return SeedId(type(world).__name__, found)


class _Replayed(NamedTuple):
    call: PendingCall
    line: Line
    rewound: Callable[[], AbstractContextManager[object]]  # its context, as the call found it


class _Obstacle(NamedTuple):
    why: str
    source: object = None  # the tool's function, if its effect was declared and not seen


class WorldTracker:
    """A run follows one path, so the world is always at, or behind, the run's state."""

    def __init__(self, world: World | None, runner: ToolRunner, capture: Capture) -> None:
        self.world = world
        self.expected: str | None = None  # None until the world is seeded
        self.arranged = Arranged(world)
        self.alone: Callable[[], AbstractContextManager[object]] = nullcontext  # a suite sets it
        self._runner = runner
        self._capture = capture
        self._wrote = False  # a real call changed the world, so a reset would lose that
        self._lasting: list[_Obstacle] = []  # real effects that no reset undoes
        self._lasting_hosts: dict[str, str] = {}
        self._start_path()

    def _start_path(self) -> None:
        self.unrepeatable: str | None = None  # why the world can't reach the run's state
        self._obstacles: list[_Obstacle] = []
        self.stale: dict[str, str] = {}  # the attributes that replayed calls would have changed
        self._replayed: list[_Replayed] = []
        self._done = 0
        self._failure: SandboxError | None = None
        self._unfinished: PendingCall | None = None
        self._last_write: PendingCall | None = None
        self._asked: Counter[tuple[str, bytes]] = Counter()

    @property
    def is_behind(self) -> bool:
        pending = (each.line.world for each in self._replayed[self._done :])
        return self.expected is None or bool(self.unrepeatable) or any(pending)

    @property
    def obstacle(self) -> str | None:
        """Why a real call may not find what the run has done."""
        return self._obstacles[0].why if self._obstacles else None

    def obstacle_for(self, tool: Tool) -> str | None:
        """The same, less the effects in memory that this tool has no way to see."""
        seen = (o for o in self._obstacles if may_share(o.source, tool.function, self.world))
        return next((obstacle.why for obstacle in seen), None)

    def seed(self, check: Callable[[SeedId], None] | None = None, *, entry: bool = False) -> SeedId:
        """A seed that `check` refuses is not taken up, so the next try is refused too."""
        assert self.world is not None
        with self.alone():
            seed = to_seed(self.world, spare_set_up=entry)
        if check:
            check(seed)
        self.expected, self._done, self._failure, self._unfinished = seed.seed, 0, None, None
        self.arranged = Arranged(self.world)
        return seed

    def restart(self) -> None:
        """Go back to before the first call, to take another path."""
        self._start_path()
        self._runner.bindings.restore()
        self._wrote, self._obstacles = False, list(self._lasting)
        self._runner.unmade = dict(self._lasting_hosts)
        if self.world is not None:
            self.seed()

    def leave(self, *, cut_short: bool = False) -> None:
        """Note how the run left the world, so that the next can tell that from a test's set-up."""
        if self.world is not None and cut_short:  # a hung call may hold the world's lock
            _known_of(self.world).cut_short = True
        elif self.world is not None and self.expected is not None:
            with suppress(Exception):  # it may have been closed, or lost its server
                _known_of(self.world).last = self._fingerprint()

    def place(self, call: PendingCall) -> None:
        """Give the call what its ids depend on: the writes before it, itself, and its repeat."""
        if self.world is not None:
            self._asked[call.tool.name, call.key] += 1
            call.follow(self._last_write, self._asked[call.tool.name, call.key])

    def replayed(self, call: PendingCall, line: Line) -> None:
        """Note a call that was served, and so has not happened, though a later one may need it."""
        later, external = self._capture.as_recorded(call, line), call.tool.is_external(line)
        rewound = self._runner.apply_edits(call, line)
        if call.write:
            self._move_on(call)
            self.stale |= dict.fromkeys(line.own, call.tool.name)
        if external:
            self._replayed_external(call, line)
        elif call.write and self.world is None and line.effect != "local":
            self._obstacles.append(_Obstacle(self._why(call, "there is no world to run it in")))
        elif line.world or line.own or self._capture.gave_secret(line):
            self._replayed.append(_Replayed(later, line, rewound))

    def _replayed_external(self, call: PendingCall, line: Line) -> None:
        reached = [Reach(*text.split(" ", 1)) for text in line.reach if " " in text]  # type: ignore[arg-type]
        how = f", as it {reached[0]}" if reached else ""
        why = self._why(call, f"it is external{how}")
        if reached and not call.tool.external:
            why += f'. If a repeat does no harm, pass repeatable="{call.tool.name}" to wrap'
        if line.world:
            self.unrepeatable = self.unrepeatable or why
        if self.world is None or line.world or line.own or not _only_on_network(reached):
            unseen = self.world is not None and not (line.world or line.own or reached)
            self._obstacles.append(_Obstacle(why, call.tool.function if unseen else None))
        else:
            self._runner.unmade |= dict.fromkeys((reach.target for reach in reached), why)

    def made(self, call: PendingCall, effect: Effect) -> None:
        """Note a real write."""
        self._move_on(call)
        if effect == "local" and not call.changed_context:
            return  # its object is put back
        resettable = self.world is not None and not call.changed_context
        if (resettable and effect == "write") or any(not each.source for each in self._lasting):
            return
        why = f"`{self._capture.describe(call)}` was made for real, and no reset undoes it"
        if resettable and _only_on_network(call.reached):
            self._lasting_hosts |= dict.fromkeys((reach.target for reach in call.reached), why)
        else:
            unseen = resettable and not call.reached
            self._lasting.append(_Obstacle(why, call.tool.function if unseen else None))

    def _move_on(self, call: PendingCall) -> None:
        self._last_write = call
        self._asked.clear()

    def _why(self, call: PendingCall, reason: str) -> str:
        named = self._capture.describe(call)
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
                f"Catching up on `{self._capture.describe(call)}` was interrupted, so the world's "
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
        return self._arranging() if call.tool.arranges else self.alone()

    @contextmanager
    def _arranging(self) -> Iterator[None]:
        with self.alone(), self.arranged.setting_up():
            yield

    def observe(self) -> str | None:
        """The new fingerprint, if the call that just ran changed the world."""
        if self.world is None or (now := self._fingerprint()) == self.expected:
            return None
        self.expected, self._wrote = now, True
        return now

    def catch_up(self) -> Resumable[None]:
        self.check()
        while self._done < len(self._replayed):
            call, line, _ = replayed = self._replayed[self._done]
            self._unfinished = call  # it stays set if it is cancelled, or another call comes in
            try:
                changes = yield from self._repeat(replayed)
                expected = line.world or self.expected
                if changes or (self.world is not None and self._fingerprint() != expected):
                    raise (yield from self._diverged(call, changes))
            except SandboxError as error:
                self._failure = error
                raise
            self.expected, self._unfinished = expected, None
            self._done += 1
        if not self.obstacle:
            self.stale.clear()

    def _repeat(self, replayed: _Replayed) -> Resumable[list[str]]:
        """Run it again, and tell how its reply differs."""
        call, line = replayed.call.for_later(), replayed.line
        with self.around(call), replayed.rewound():
            if line.world or line.own:
                outcome = yield from self._runner.run(call)
                return list(islice(self._capture.changes(line, call, outcome), _SHOWN))
            with suppress(SandboxError):  # it is run only for the secret that it gives out
                list(self._capture.changes(line, call, (yield from self._runner.run(call))))
        return []

    def _diverged(self, call: PendingCall, changes: list[str]) -> Resumable[WorldDiverged]:
        what = "gave another reply" if changes else "left the world in another state"
        fix = "If that part of the reply does not matter, name it in volatile=. Else have"
        if not changes:
            changes, fix = (yield from self._unsteady()), "Have"
        details = "".join(f"\n    {change}" for change in changes)
        return WorldDiverged(
            f"Run again to catch up, `{self._capture.describe(call)}` {what} than was recorded."
            f"{details}\n  Fix: {fix} it do the same each time: now= stops the clock, and uuid4() "
            "and random repeat, but secrets and os.urandom don't. Then, or if the tool has "
            f"changed, run {run_with('refresh')}."
        )

    def _unsteady(self) -> Resumable[list[str]]:
        """A cassette holds only a fingerprint, so run the writes once more to see what varies."""
        done = self._replayed[: self._done + 1]
        changes = getattr(self.world, "changes", None)
        if not changes or self._wrote or any(each.line.own for each in done):
            return []
        assert self.world is not None
        first, before = changes(), list[Change]()
        with self.alone():
            to_seed(self.world)
        for replayed in done:
            before = changes() if replayed is done[-1] else []
            yield from self._repeat(replayed)
        second, text = changes(), self._capture.redactor.tree
        if varying := describe_changes(since(first, second), text)[:_SHOWN]:
            return ["From one run of it to the next:", *varying]
        return ["It now makes these changes:", *describe_changes(since(before, second), text)]

    def _fingerprint(self) -> str:
        assert self.world is not None
        return str(self.world.fingerprint())


def _only_on_network(reached: list[Reach]) -> bool:
    return bool(reached) and all(reach.on_network for reach in reached)
