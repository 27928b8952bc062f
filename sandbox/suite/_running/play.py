"""Playing one trial, on whichever thread or machine it was sent to."""

import asyncio
import copy
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from sandbox import _clock
from sandbox._cassette.format import CASSETTE
from sandbox._core.call import Policy
from sandbox._core.real import Resumable, adrive, drive
from sandbox._core.sandbox import Sandbox, session_of
from sandbox._core.world import known_seed, to_seed
from sandbox._errors import CassetteMiss, Halt, SandboxError
from sandbox._protocols import World, is_world
from sandbox._prune import names_of
from sandbox._text import clip, plural
from sandbox._trace import SavedStep, Trace
from sandbox._watch.hooks import within
from sandbox.scoring import Run
from sandbox.suite._cases.case import Reply
from sandbox.suite._results.results import RESULTS
from sandbox.suite._results.trial import (
    SavedTrial,
    Trial,
    TrialOutcome,
    save_meta,
    save_text,
    save_trial,
)
from sandbox.suite._running import control, loop
from sandbox.suite._running.cassettes import Recordings
from sandbox.suite._running.plan import (
    Played,
    Setup,
    TrialPlan,
    TrialStopped,
    describe,
    timed_out,
    unplayed,
)
from sandbox.suite._running.verdicts import Verdicts
from sandbox.suite._running.worlds import WorldSlot, process_turn

_MODEL_SDKS = {"openai", "anthropic", "litellm", "pydantic_ai", "groq", "mistralai", "google"}
_MOST_CHANGES = 10_000
_STOPPED_TRACE_BYTES = 2**20


class Haunted(Exception):
    """A trial that was left behind may still be running in this process."""


class Player:
    """Plays trials one at a time, on one thread, as a world's connections may have to be used.

    Each is played inside `timer`. Threads that play at once share the flag `haunted`.
    """

    def __init__(
        self,
        setup: Setup,
        timer: Callable[["OpenTrial"], AbstractContextManager[object]] = nullcontext,
        haunted: threading.Event | None = None,
    ) -> None:
        self.setup, self.haunted = setup, haunted or threading.Event()
        self.worlds = WorldSlot(has_neighbors=haunted is not None)
        self.last: OpenTrial | None = None
        self._timer, self._stopped = timer, False

    def seeds(self, plans: list[TrialPlan]) -> list[str | None]:
        """The hash of each plan's world, where that can be told."""
        seeds = []
        for plan in plans:
            with self._world(plan) as world:
                seed = None if world is None else known_seed(world) or _seeded(world, plan)
                seeds.append(seed.seed if seed else None)
        return seeds

    def play(self, plan: TrialPlan) -> Played:
        with ExitStack() as held:
            world = held.enter_context(self._world(plan))
            if lifespan := self.setup.lifespan:  # which may connect to the world
                loop.current().enter(lifespan, lambda: _seeded(world, plan))
            path = held.enter_context(plan.cassette.opened()) if plan.cassette else None
            trial = self.last = OpenTrial(self, plan, path, world, held)
        try:
            if self._stopped:
                raise KeyboardInterrupt
            trial.play(self._timer(trial))
        except BaseException as error:
            return trial.end(error)
        return trial.end()

    def stop(self) -> None:
        """From another thread: end the open trial as Ctrl-C would, and begin no other."""
        self._stopped = True
        if self.last:
            with suppress(KeyboardInterrupt):
                self.last.end(KeyboardInterrupt())

    @contextmanager
    def _world(self, plan: TrialPlan) -> Iterator[World | None]:
        """The factory sees the clock that the tools will."""
        given, key = self.setup.world_of(plan.case), (plan.world_key, plan.now)
        with process_turn(plan.now, alone=is_world(given)):
            if self.haunted.is_set():
                raise Haunted
            with _clock.pinned(plan.now), self.worlds.lend(key, given) as world:
                yield world


def _seeded(world: World | None, plan: TrialPlan) -> Any:
    """Replay starts no server."""
    return None if world is None or plan.mode == "replay" else to_seed(world)


class OpenTrial:
    """One thread plays it, and any may end it, which gives up what is `held` for it."""

    def __init__(
        self,
        player: Player,
        plan: TrialPlan,
        cassette: Path | None,
        world: World | None,
        held: ExitStack,
    ) -> None:
        self.setup, self.plan = player.setup, plan
        self._slot, self._haunted = player.worlds, player.haunted
        setup, broken = player.setup, plan.broken
        policy = Policy(
            halts=True,
            max_steps=setup.max_steps,
            blocks_external=bool(broken and not broken.external),
            around=self._slot.calling,
            notes_requests=setup.notes_requests,
            branch=self._branch if broken else None,
        )
        options = {**setup.options, "http": plan.http, "now": plan.now, "trial": plan.number}
        mode = None if setup.offline else plan.mode
        self.box = control.TrialSandbox(policy, cassette, mode=mode, world=world, **options)
        self.session = session_of(self.box)
        self.reply: Reply | None = None
        stores = world is not None and plan.mode not in ("replay", "live")
        stores &= not broken or setup.keeps_failures
        self._verdicts = Verdicts(self.session, stores=stores)
        self._found: dict[str, Any] = {}  # of the trial's fields
        self._failure: tuple[TrialOutcome, BaseException] | None = None
        self._outage: str | None = None
        self._asked: int | None = None  # how many requests came before those of the checks
        self._loop: loop.Loop | None = None  # once the agent has proved async
        self._tasks = loop.Tasks()
        self._entered = self._ended = False
        self._played: Played | None = None
        self._thread, self._returned = threading.get_ident(), threading.Event()
        self._lock, self._held = threading.RLock(), held.pop_all()

    def wait(self, awaitable: Awaitable[Any]) -> Any:
        self._loop = self._loop or loop.current()
        return self._loop.run(awaitable, self._tasks)

    def drive(self, work: Resumable[Any]) -> Any:
        """An async app's tools are run again on the loop that its clients belong to."""
        coder = self.session.coder
        return self.wait(adrive(work, coder)) if self._loop else drive(work, coder)

    def play(self, timer: AbstractContextManager[object]) -> None:
        """Checks run inside too, so that they see the pinned clock and a judge is recorded."""
        pipeline = self.session.pipeline
        try:
            with self._lock:
                if self._ended or not self._open():
                    return
            with timer:
                self._ask()
                if self.reply and not (pipeline.errors or pipeline.halted):
                    self._score()
                if self._tasks and any(step.seconds is None for step in pipeline.steps.entries):
                    self.wait(loop.cancel(self._tasks))  # or that call would reach the next trial
        finally:
            self._returned.set()

    def end(self, interrupt: BaseException | None = None, *, expired: bool = False) -> Played:
        """Only the first call ends it. Any other gets what that one gave."""
        with self._lock, self._held:
            if self._played:
                return self._played
            if self._ended:
                raise KeyboardInterrupt
            self._ended = True
            if expired:
                at = self._loop.runner_for(self._thread) if self._loop else self._thread
                self._failure = ("error", timed_out(self.setup, at))
                self._found["seconds"] = self.setup.timeout
            if self._entered:
                self._close(abandon=bool(interrupt) or (expired and self.plan.mode == "refresh"))
            if interrupt:
                raise interrupt
            played = self._pack(expired=expired)
            if expired:
                self._leave_behind()
            elif self.plan.mode == "refresh":
                checks = [*self.plan.case.chain._checks(), *filter(None, [self.setup.abstained])]
                self._verdicts.refresh(checks, self._new_run)
            elif self.plan.mode == "replay" and self.session.seed:
                self._slot.use(None)
                to_seed(self.box.world)  # it was caught up, and a replay resets none on entry
            self._played = replace(played, verdicts=[*map(CASSETTE.line, self._verdicts.made)])
            return self._played

    def _branch(self) -> str:
        assert self.plan.broken is not None
        return self.plan.broken.branch(self.box.trace, self.session.pipeline.requests)

    def _open(self) -> bool:
        session, broken = self.session, self.plan.broken
        self._slot.use(session)
        try:
            for injection in *self.plan.case._injections(), *(broken.injections if broken else ()):
                injection.into(self.box)
            session.open()
            self._entered = True
        except Exception as error:
            self._failure = ("broken", error)
        return self._entered

    def _ask(self) -> None:
        case = self.plan.case
        with suppress(TypeError, copy.Error, RecursionError):  # an agent may append to its input
            case = replace(case, input=copy.deepcopy(case.input), meta=copy.deepcopy(case.meta))
        started = time.perf_counter()
        with self._failing("error"):
            answer = self.setup.run(case, self.box)
            answer = self.wait(answer) if inspect.isawaitable(answer) else answer
            self.reply = answer if isinstance(answer, Reply) else Reply(answer)
        self._found |= {"reply": self.reply, "seconds": time.perf_counter() - started}
        self._asked = len(self.session.pipeline.requests)

    def _new_run(self) -> Run:
        reply, given = self.reply or Reply(None), self.plan.case.input
        run = Run(self.box.trace, reply.answer, reply=reply, input=given, messages=reply.messages)
        run._wait = self.wait  # type: ignore[method-assign]
        if self.box.world is not None:  # what a catch-up reads is not the check's
            run._guard = lambda: within(None, self.drive, self.session.catching_up())
        return run

    def _score(self) -> None:
        box, path, decide = self.box, self.session.pipeline.path, self._verdicts.decide
        with self._failing("broken"):
            run = self._new_run()
            self._found["messages"] = run.messages
            score = self.plan.case.chain._score(run, lambda _, check, run: decide(check, run))
            self._found |= {"score": score, "outcome": self.setup.outcome_of(score, run, decide)}
        with suppress(Exception):  # they are kept if no tool has to run to tell them
            if not path.is_behind and len(found := path.arranged.agents_changes()) <= _MOST_CHANGES:
                self._found["changes"] = tuple(found)
            elif hasattr(box.world, "changes") and control.end_state(self.session) == "seed":
                self._found["changes"] = ()

    @contextmanager
    def _failing(self, outcome: TrialOutcome) -> Iterator[None]:
        """After a `Halt`, the sandbox holds the cause."""
        try:
            yield
        except (Exception, SystemExit, asyncio.CancelledError, Halt, BaseExceptionGroup) as error:
            if isinstance(error, BaseExceptionGroup) and error.subgroup(KeyboardInterrupt):
                raise KeyboardInterrupt from error
            if not self._ended:
                self._failure = ("broken" if isinstance(error, SandboxError) else outcome, error)

    def _close(self, *, abandon: bool) -> None:
        """A crash is kept from the sandbox, so that it replays, and so is a check's error."""
        session, (outcome, error) = self.session, self._failure or (None, None)
        if self._found.get("outcome") != "correct" and not isinstance(error, TrialStopped):
            injected = any(made.faults for made in session.pipeline.requests[-1:])
            self._outage = session.outage or _outage_behind(None if injected else error, self.box)
        outage = bool(self._outage)
        closing = session.closing(
            error if outcome == "broken" and not self.reply else None,
            cut_short=outage or bool(error or session.pipeline.halted),
            outage=outage,
        )
        try:
            if abandon:
                session.abandon()
            elif self.plan.mode == "refresh":  # which has other paths to take
                self.drive(closing)
            else:
                drive(closing, session.coder)
        except Exception as found:
            self._failure, self._outage = ("broken", found), None

    def _leave_behind(self) -> None:
        self._slot.use(None)
        shared = is_world(self.setup.world_of(self.plan.case)) or self.session.patches
        stop = self._loop.stop if self._loop else loop.halt
        lost_the_loop = not self._returned.is_set() and stop(self._thread)
        if lost_the_loop or (not self._returned.wait(0.2) and shared):
            self._haunted.set()

    def _pack(self, *, expired: bool) -> Played:
        plan, session = self.plan, self.session
        try:
            trial = self._saved(self._trial())
        except (SandboxError, ValueError, RecursionError) as error:
            problem = SandboxError(f"What the agent did can't be saved: {error}")
            trial = unplayed(self.setup, plan, "error", problem).trial
        trial.outage = bool(self._outage)
        lines = session.used_lines() if plan.mode == "record" else []
        source, copy = plan.cassette, None
        if source and source.copy and session.path and session.path != source.path:
            copy = Recordings.read(session.path)
        if plan.mode == "refresh":
            saved = bool(session.refreshed)
        elif "record" in (plan.mode, plan.http):  # which replaces nothing with nothing
            reseeded = source and source.copy and copy and copy.calls != source.copy.calls
            asked = "live" in trial.requests and not trial.outage
            saved = session.clean and bool(lines or asked or reseeded)
        else:
            saved = "extend" in (plan.mode, plan.http)
        judged = names_of([*self._verdicts.used, *self._verdicts.made], None)
        return Played(
            trial,
            save_text(str(plan.broken or ""), session.redactor),
            saved,
            copy if saved else None,
            judged | (session.used() or set()) if trial.score else set(),
            control.end_state(self.session),
            control.external_tools(self.session),
            frozenset(line.tool for line in lines if line.effect == "unknown"),
            "timeout" if expired else session.pipeline.halted,
            tuple(session.pipeline.requests[: self._asked]),
            control.moves(session),
        )

    def _trial(self) -> Trial:
        found: dict[str, Any] = self._found | {"requests": self.session.requests()}
        failure = self._failure
        try:
            found["trace"] = Trace(self.box.trace)
        except Exception as error:  # the user's status= function runs only now
            failure = ("broken", error)
        if self.session.pipeline.halted and not self.box.errors:
            failure = ("error", self._halt(found["trace"]))
        elif self._outage:
            problem = f"The model's provider failed: {self._outage}. Resume once it is back."
            failure = ("broken", SandboxError(problem))
        if failure:
            outcome = "miss" if isinstance(failure[1], CassetteMiss) else failure[0]
            found |= {"outcome": outcome, "score": None, "error": describe(failure[1])}
            if outcome == "miss" and (score := self.plan.case.chain._lost(self.box.trace)):
                found |= {"outcome": "wrong", "score": score, "error": None, "reply": Reply(None)}
        return self.plan.trial(**found)

    def _halt(self, trace: Trace) -> TrialStopped:
        if self.session.pipeline.halted == "steps":
            limit = plural(self.setup.max_steps or 0, "step")
            return TrialStopped(f"The trial was stopped at its limit of {limit} (max_steps=).")
        step = next(step for step in reversed(trace) if isinstance(step.error, SandboxError))
        args = clip(", ".join(f"{name}={value!r}" for name, value in step.args.items()), 300)
        return TrialStopped(
            f"{step.tool}({self.session.redactor.text(args)}) is a new external call, and was not "
            "made. Give that tool one of wrap's stand_ins=, or sweep with external=True."
        )

    def _saved(self, trial: Trial) -> SavedTrial:
        """Written and read back here, so that what a results file can't hold stops no other."""
        coder, redactor = self.session.coder, self.session.redactor
        save_meta(self.setup.meta, coder, redactor)  # it may name a secret that the trial repeats
        saved = save_trial(trial, coder, redactor)
        if (trial.error or "").startswith(TrialStopped.__name__):
            _thin_out(saved.trace)
        line = RESULTS.line(saved)
        if cassette := self.plan.cassette:  # a miss names the file that was opened
            line = line.replace(_in_json(self.session.path), _in_json(cassette.name))
        return msgspec.json.decode(line, type=SavedTrial)


def _outage_behind(error: BaseException | None, box: Sandbox) -> str | None:
    """A provider's failure as its own library raises it, for requests that were not watched."""
    for _ in range(10):  # a chain of causes may be a circle
        if error is None:
            break
        if type(error).__module__.partition(".")[0] in _MODEL_SDKS:
            status = getattr(error, "status_code", None) or getattr(error, "code", None)
            refused = type(status) is int and (status in (401, 402, 403, 404, 429) or status >= 500)
            if refused or type(error).__name__ in ("APIConnectionError", "APITimeoutError"):
                from_tool = any(step.error is error for step in box.trace)
                return None if from_tool else f"{type(error).__name__}: {clip(str(error), 300)}"
        error = error.__cause__
    return None


def _thin_out(steps: list[SavedStep]) -> None:
    """A trial that looped keeps every step, but only its first and last results."""
    room = _STOPPED_TRACE_BYTES
    for step in steps[-3:] + steps[:-3]:
        room -= (size := len(msgspec.json.encode(step.result)))
        if room < 0 and size > 100:
            step.result = f"[{size:,} bytes left out]"


def _in_json(path: Path | None) -> bytes:
    return msgspec.json.encode(str(path))[1:-1]
