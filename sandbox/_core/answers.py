"""Getting a call's true answer: from the cassette, or else from the real tool."""

import itertools
import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec import Raw

from sandbox._calls import Outcome
from sandbox._cassette.format import Effect
from sandbox._cassette.matching import Matcher
from sandbox._cassette.misses import explain
from sandbox._cassette.store import Journal
from sandbox._codec.stored import Stored, revive
from sandbox._core.attempt import Attempt
from sandbox._core.capture import Capture
from sandbox._core.catch_up import Keeper
from sandbox._core.jobs import Job
from sandbox._core.runner import Runner
from sandbox._core.turns import Turns
from sandbox._errors import (
    CassetteError,
    CassetteMiss,
    SandboxError,
    SandboxWarning,
    UnstorableValue,
    run_with,
)

__tracebackhide__ = True


class Answers:
    def __init__(
        self, mode: str, matcher: Matcher, capture: Capture, runner: Runner, keeper: Keeper
    ) -> None:
        self.matcher = matcher
        self.recording: Journal | None = None
        self.turns = Turns()
        self.lock = threading.RLock()  # around the matcher
        self._mode = mode
        self._capture = capture
        self._runner = runner
        self._keeper = keeper
        self._order = itertools.count()
        self._repeats: Counter[bytes] = Counter()
        self._lost = False  # a write went unrecorded, so nothing after it can be

    def replay(self, attempt: Attempt) -> Outcome:
        with self.lock:
            outcome = self._serve(attempt, repeat=True)
            if outcome is None:
                raise self._miss(attempt)
            return outcome

    def answer(self, attempt: Attempt) -> Job[Outcome]:
        tool, has_world = attempt.tool, self._keeper.world is not None
        if tool.passthrough or (self._mode == "live" and not has_world):
            attempt.write = bool(tool.writes)
            return (yield from self._runner.run(attempt))
        if self._mode == "replay":
            return self.replay(attempt)
        turn = self.turns.ask(tool.name, alone=has_world or tool.writes is not False)
        try:
            if turn.ready:
                yield turn
            self._keeper.check()
            if self._mode == "extend":
                if (outcome := self._serve_or_refuse(attempt)) is not None:
                    return outcome
                yield from self._keeper.catch_up()
            return (yield from self._ask_tool(attempt))
        finally:
            self.turns.end(turn)

    def recorded_results(self, attempt: Attempt) -> Iterator[Any]:
        """What this tool has been seen to return, the recording of this very call first."""
        cassette = self.matcher.cassette
        with self.lock:
            slot = self.matcher.slot(attempt.tool, attempt.key) or []
            upcoming = slot and slot[min(self.matcher.served(slot), len(slot) - 1) :]
        for line in itertools.chain((cassette.lines[index] for index in upcoming), cassette.lines):
            if line.tool == attempt.tool.name and line.result:
                yield revive(line, self._capture.coder).result

    def _serve(self, attempt: Attempt, *, repeat: bool) -> Outcome | None:
        """`repeat` allows a call more often than it was recorded, if its answer never varied."""
        matcher = self.matcher
        slot = matcher.slot(attempt.tool, attempt.key)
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
            self._runner.mark_write(attempt)
            self._keeper.replayed(attempt, line)
        if self.recording and taken is not None:
            self.recording.add(next(self._order), line, new=False)
        if not line.error and bool(line.items) != attempt.stream:
            raise CassetteMiss(
                f"{matcher.cassette.where(index)}: the signature of {line.tool} has changed, to or "
                f"from a generator. Record it again with {run_with('record')}."
            )
        try:
            outcome = revive(line, self._capture.coder)
        except CassetteError as error:
            raise CassetteError(f"{matcher.cassette.where(index)}: {error}") from None
        attempt.stored = line
        return outcome

    def _serve_or_refuse(self, attempt: Attempt) -> Outcome | None:
        with self.lock:
            fix = self._why_not_extend()
            outcome = self._serve(attempt, repeat=fix is not None)
            if outcome is None and fix:
                raise self._miss(attempt, fix)
            return outcome

    def _why_not_extend(self) -> str | None:
        assert self.recording is not None
        if self.recording.header.world and self._keeper.world is None:
            return "pass world= to the sandbox, as extend needs the cassette's world to add it."
        if obstacle := self._keeper.obstacle():
            return f"extend can't add it, as {obstacle}. Record with {run_with('record')}."
        return None

    def _miss(self, attempt: Attempt, fix: str | None = None) -> CassetteMiss:
        call = self._capture.line(attempt, {})
        return CassetteMiss(explain(self.matcher, attempt.tool, call, fix))

    def _ask_tool(self, attempt: Attempt) -> Job[Outcome]:
        tool, runner = attempt.tool, self._runner
        unknown = tool.writes is None and self._keeper.world is None
        with self.lock:
            order = next(self._order)
            runner.watch(attempt)
        attempt.external = tool.external
        if tool.writes:
            runner.mark_write(attempt)
        world = None
        try:
            run = self._run_past_served if self._mode == "extend" else runner.run
            outcome = yield from run(attempt)
            world = self._keeper.observe()
            effect: Effect | None = None
            if attempt.write or world:
                effect = "external" if attempt.external else "write"
            elif unknown:
                effect = "unknown"
            if self.recording is None:
                attempt.write = effect is not None
                with suppress(UnstorableValue):  # a copy keeps the agent's hands off the world
                    attempt.stored, outcome = self._capture.snapshot(attempt, outcome)
                return outcome
            attempt.stored, outcome = self._capture.snapshot(attempt, outcome)
            self._record(attempt, order, effect, world)
            return outcome
        except BaseException as error:
            self._after_unrecorded(attempt, error, unknown, world)
            raise
        finally:
            runner.unwatch(attempt)

    def _run_past_served(self, attempt: Attempt) -> Job[Outcome]:
        """A poll that starts over is moved past the answers that this run was already given."""
        with self.lock:
            slot = self.matcher.slot(attempt.tool, attempt.key) or []
            just_ran_out = slot and self.matcher.served(slot) == len(slot) + 1
            served = slot if just_ran_out and self.matcher.varies(slot) else []
        spare = attempt.for_later() if served else attempt
        outcome = yield from self._runner.run(attempt)
        for index in served:
            if any(self._capture.changes(self.matcher.cassette.lines[index], attempt, outcome)):
                break
            if self._keeper.has_moved():
                break
            outcome = yield from self._runner.run(spare.for_later())
        return outcome

    def _record(
        self, attempt: Attempt, order: int, effect: Effect | None, world: str | None
    ) -> None:
        assert self.recording is not None
        assert attempt.stored is not None
        with self.lock:
            if effect:
                self._runner.mark_write(attempt)
            if self._runner.overlapped(attempt):
                self._overlapped(attempt)
            elif not self._lost:
                parts = self._redacted(attempt, attempt.stored)
                line = self._capture.line(attempt, parts, self.matcher.state)
                if effect:
                    line.effect, line.world = effect, world
                    line.id = line.make_id(attempt.key)
                self.recording.add(order, line, new=True)
                if effect:
                    self.matcher.enter(line)

    def _redacted(self, attempt: Attempt, stored: Stored) -> dict[str, Raw]:
        if not self._capture.holds_secret(stored):
            return stored.parts()
        origin = f"{self.matcher.state} {attempt.tool.name} ".encode() + attempt.key
        self._repeats[origin] += 1
        slot = self._mode == "extend" and self.matcher.slot(attempt.tool, attempt.key)
        repeat = self.matcher.served(slot) if slot else self._repeats[origin]
        return self._capture.redact(stored, b"%b %d" % (origin, repeat))

    def _overlapped(self, attempt: Attempt) -> None:
        call = self._capture.describe(attempt)
        if attempt.write:
            raise SandboxError(
                f"{call} wrote while another write was under way, so their order is unknown. Name "
                "both in writes=, and call sync tools from async code with asyncio.to_thread."
            )
        _warn(f"{call} overlapped a write, so it is not recorded and its replay may miss.")

    def _after_unrecorded(
        self, attempt: Attempt, error: BaseException, unknown: bool, world: str | None
    ) -> None:
        """A call ended with no answer to record. If it may have written, the state is unknown."""
        if attempt.source != "live":
            return
        wrote = attempt.write or unknown
        if self._keeper.world is not None:
            with suppress(SandboxError):
                wrote = bool(world or self._keeper.observe() or attempt.external)
        if wrote and self.recording and not self._lost:
            with self.lock:
                self._lost = True
                self.matcher.leave()
            _warn(
                f"{self._capture.describe(attempt)} may have written but left no answer to record, "
                "so the calls after it are not recorded either."
            )
        elif self.recording and not isinstance(error, Exception | KeyboardInterrupt | SystemExit):
            _warn(
                f"{self._capture.describe(attempt)} was cancelled, so it is not recorded and its "
                "replay will miss. To test a timeout, inject faults.timeout() or faults.delay()."
            )


def _warn(message: str) -> None:
    warnings.warn(message, SandboxWarning, stacklevel=2)
