"""Keeping the world where the run is: seeding it, watching it and catching it up."""

import weakref
from collections.abc import Callable
from contextlib import suppress

from sandbox._cassette.diff import describe_line
from sandbox._cassette.format import Line, SeedId
from sandbox._core.capture import Capture
from sandbox._core.run_tool import PendingCall, Resumable, ToolRunner
from sandbox._errors import SandboxError, WorldDiverged
from sandbox._protocols import World

_seeds: dict[int, str] = {}  # by the id of each live world that has no `seed_hash`
_SHOWN = 10


def known_seed(world: World) -> SeedId | None:
    """The world's seed, where that can be told without touching it."""
    tell = getattr(world, "seed_hash", None)
    return SeedId(type(world).__name__, str(tell())) if tell else None


def to_seed(world: World) -> SeedId:
    """Reset the world, unless it is known to be at its seed."""
    known = known_seed(world)
    seed = known.seed if known else _seeds.get(id(world))
    with suppress(SandboxError):  # a refusal that is pending needs the reset too
        if seed is not None and str(world.fingerprint()) == seed:
            return SeedId(type(world).__name__, seed)
    world.reset()
    fresh = str(world.fingerprint())
    if known and fresh != known.seed:
        raise WorldDiverged(
            f"After reset(), the fingerprint of this {known.kind} is not its seed_hash(). Have "
            "reset() restore all that fingerprint() covers, and seed_hash() give that fingerprint."
        )
    if known is None and id(world) not in _seeds:
        with suppress(TypeError):  # one that takes no weak reference is simply reset each time
            weakref.finalize(world, _seeds.pop, id(world), None)
            _seeds[id(world)] = fresh
    return SeedId(type(world).__name__, fresh)


class WorldTracker:
    """A run follows one path, so the world is always at, or behind, the run's state."""

    def __init__(self, world: World | None, runner: ToolRunner, capture: Capture) -> None:
        self.world = world
        self._runner = runner
        self._capture = capture
        self.expected: str | None = None  # None until the world is seeded
        self._replayed: list[tuple[PendingCall, Line]] = []
        self._done = 0
        self._wrote = False  # a real call changed the world, so a reset would lose that
        self._failure: SandboxError | None = None
        self._unfinished: Line | None = None
        self._blocker: Line | None = None  # the first replayed write that real calls can't pass
        self._unrepeatable: Line | None = None  # the first external one that changed the world

    def seed(self, check: Callable[[SeedId], None] | None = None) -> SeedId:
        """A seed that `check` refuses is not taken up, so the next try is refused too."""
        assert self.world is not None
        seed = to_seed(self.world)
        if check:
            check(seed)
        self.expected, self._done, self._failure, self._unfinished = seed.seed, 0, None, None
        return seed

    def replayed(self, call: PendingCall, line: Line) -> None:
        """Note a write that was served, and so has not happened in the world."""
        external = line.effect == "external" or call.tool.external
        if external or self.world is None:
            self._blocker = self._blocker or line
        if line.world and external:
            self._unrepeatable = self._unrepeatable or line
        elif line.world and self.world is not None:
            self._replayed.append((call.for_later(), line))

    def replayed_secret(self, call: PendingCall, line: Line) -> None:
        """Note a served read that gave out a secret. Run again in its turn, it gives it anew."""
        if not (call.tool.external or line.effect == "external"):
            self._replayed.append((call.for_later(), line))

    def obstacle(self, *, for_checks: bool = False) -> str | None:
        """Why the world can't be caught up, if it can't."""
        line = self._unrepeatable if for_checks else self._blocker
        if line is None:
            return None
        why = "there is no world to run it in" if self.world is None else "it is external"
        return f"this run replayed `{describe_line(line)}`, which can't be run again: {why}"

    def needs_seeding(self) -> bool:
        """Whether the world was never seeded for this run, or was since used for something else."""
        return not self._wrote and (self.expected is None or self.has_moved())

    def has_moved(self) -> bool:
        return self.world is not None and self._fingerprint() != self.expected

    def check(self) -> None:
        if self._failure:
            raise self._failure
        if line := self._unfinished:
            raise WorldDiverged(
                f"Catching up on `{describe_line(line)}` was interrupted, so the world's state is "
                "unknown. Don't cancel that call, or call a sync tool from its event loop."
            )
        if self.has_moved():
            raise WorldDiverged(
                "The world changed between calls, so a recording could not account for it. Change "
                "it only inside wrapped tools that are not passthrough, put set-up in the seed, "
                "and let no other sandbox use it until this run's end state has been read."
            )

    def observe(self) -> str | None:
        """The new fingerprint, if the call that just ran changed the world."""
        if self.world is None or (now := self._fingerprint()) == self.expected:
            return None
        self.expected, self._wrote = now, True
        return now

    def catch_up(self) -> Resumable[None]:
        self.check()
        while self._done < len(self._replayed):
            call, line = self._replayed[self._done]
            # It stays set if the call is cancelled, or if another call comes in meanwhile.
            self._unfinished = line
            try:
                yield from self._repeat(call.for_later(), line)
            except SandboxError as error:
                self._failure = error
                raise
            self.expected, self._unfinished = line.world or self.expected, None
            self._done += 1

    def _repeat(self, call: PendingCall, line: Line) -> Resumable[None]:
        if not line.world:
            with suppress(SandboxError):  # it matters only if the secret is needed
                list(self._capture.changes(line, call, (yield from self._runner.run(call))))
            return
        outcome = yield from self._runner.run(call)
        same_world = self._fingerprint() == line.world
        changes = list(self._capture.changes(line, call, outcome))[:_SHOWN]
        if changes or not same_world:
            what = "gave another reply" if changes else "left the world in another state"
            details = "".join(f"\n    {change}" for change in changes)
            raise WorldDiverged(
                f"Run again to catch up, `{describe_line(line)}` {what} than was recorded."
                f"{details}\n  Fix: make it repeatable, with world.uuid() for ids and now= for the "
                "time. Then, or if the tool has changed, record afresh with --sandbox-mode=record."
            )

    def _fingerprint(self) -> str:
        assert self.world is not None
        return str(self.world.fingerprint())
