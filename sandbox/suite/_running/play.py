"""Playing one trial, on whichever thread or machine it was sent to."""

import asyncio
import contextvars
import copy
import ctypes
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from sandbox import _clock
from sandbox._core.call import Policy
from sandbox._core.real import Resumable, adrive, drive
from sandbox._core.sandbox import Sandbox, session_of
from sandbox._core.world import known_seed, to_seed
from sandbox._errors import CassetteMiss, Halt, SandboxError
from sandbox._protocols import World, is_world
from sandbox._text import clip, plural
from sandbox._trace import SavedStep, Trace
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
from sandbox.suite._running import control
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
from sandbox.suite._running.worlds import KeptWorld, WorldSlot, process_turn

_MODEL_SDKS = {"openai", "anthropic", "litellm", "pydantic_ai", "groq", "mistralai", "google"}
_MOST_CHANGES = 10_000
_STOPPED_TRACE_BYTES = 2**20


class Haunted(Exception):
    """A trial that was left behind may still be running in this process."""


class Player:
    """Plays trials one at a time, on one thread, as a world's connections may have to be used."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.worlds = WorldSlot()
        self.haunted = threading.Event()
        self.lingering: Callable[[], None] = lambda: None  # told of a thread that goes on
        self.last: OpenTrial | None = None
        # What a trial is played inside. A helper's ends the trial when its time is up.
        self.timer: Callable[[OpenTrial], AbstractContextManager[object]] = nullcontext
        self._stopped = False
        self._lock = threading.Lock()

    def seeds(self, plans: list[TrialPlan]) -> list[str | None]:
        """The hash of each plan's world, where that can be told."""
        seeds = []
        for plan in plans:
            with self._world(plan) as world:
                seed = None if world is None else known_seed(world)
                if seed is None and world is not None and plan.mode != "replay":
                    seed = to_seed(world)
                seeds.append(seed.seed if seed else None)
        return seeds

    def play(self, plan: TrialPlan) -> Played:
        with ExitStack() as stack:
            world = stack.enter_context(self._world(plan))
            path = stack.enter_context(plan.cassette.opened()) if plan.cassette else None
            trial = OpenTrial(self.setup, plan, path, world, self.worlds.kept)
            with self._lock:
                if self._stopped:
                    raise KeyboardInterrupt
                self.last, trial.held, trial.lingering = trial, stack.pop_all(), self.lingering
        try:
            trial.play(self.timer(trial))
        except BaseException as error:
            return trial.end(error)
        return trial.end()

    def stop(self) -> None:
        """From another thread: end the open trial as Ctrl-C would, and begin no other."""
        with self._lock:
            self._stopped = True
        if self.last:
            with suppress(KeyboardInterrupt):
                self.last.end(KeyboardInterrupt())

    @contextmanager
    def _world(self, plan: TrialPlan) -> Iterator[World | None]:
        """The factory sees the clock that the tools will."""
        given = self.setup.world_of(plan.case)
        with process_turn(plan.now, alone=plan.http != "live" or is_world(given)):
            if self.haunted.is_set():
                raise Haunted
            with (
                _clock.pinned(plan.now),
                self.worlds.lend((plan.world_key, plan.now), given) as world,
            ):
                yield world


class OpenTrial:
    """One thread plays it, and any may end it."""

    def __init__(
        self,
        setup: Setup,
        plan: TrialPlan,
        cassette: Path | None,
        world: World | None,
        kept: KeptWorld | None,
    ) -> None:
        self.held = ExitStack()  # its turn, clock, world and cassette
        self.setup, self.plan = setup, plan
        self.lingering: Callable[[], None]
        branch = None
        if injection := plan.injection:
            name = save_text(f"{injection} #{injection.sample}", setup.redactor())
            branch = name, lambda: injection.landed(self.box.trace)
        policy = Policy(
            halts=True,
            max_steps=setup.max_steps,
            blocks_external=bool(injection and not injection.external),
            around=kept.calling if kept else nullcontext,
            branch=branch,
        )
        options = {**setup.options, "http": plan.http, "now": plan.now, "trial": plan.number}
        mode = None if setup.offline else plan.mode
        self.box: Sandbox = control.TrialSandbox(
            policy, cassette, mode=mode, world=world, **options
        )
        self.session = session_of(self.box)
        self._kept = kept
        self._found: dict[str, Any] = {}  # of the trial's fields
        self._failure: tuple[TrialOutcome, BaseException] | None = None
        self._outage: str | None = None
        self._entered = self._ended = False
        self._played: Played | None = None
        self._thread, self._returned = threading.get_ident(), threading.Event()
        self._lock = threading.RLock()

    @property
    def reply(self) -> Reply | None:
        return self._found.get("reply")

    def play(self, timer: AbstractContextManager[object]) -> None:
        """Checks run inside too, so that they see the pinned clock and a judge is recorded."""
        try:
            with self._lock:
                if self._ended or not self._open():
                    return
            with ExitStack() as timed:
                timed.enter_context(timer)
                with closing(_Loop()) as loop:
                    if (reply := self._ask(loop)) and not (
                        self.box.errors or self.session.pipeline.halted
                    ):
                        self._score(reply, loop)
                    if self.plan.mode == "refresh" and loop.used:  # its other paths need this loop
                        timed.close()
                        self._close(lambda work: loop.run(adrive(work, self.session.coder)))
        finally:
            self._returned.set()

    def end(self, interrupt: BaseException | None = None, *, expired: bool = False) -> Played:
        """Only the first call ends it. Any other gets what that one gave."""
        with self._lock:
            if self._played:
                return self._played
            if self._ended:
                raise KeyboardInterrupt
            self._ended = True
            with self.held:
                if expired:
                    self._failure = ("error", timed_out(self.setup, self._thread))
                    self._found["seconds"] = self.setup.timeout
                if interrupt or (expired and self.plan.mode == "refresh"):
                    self._close(lambda _: self.session.abandon())
                self._close(lambda work: drive(work, self.session.coder))
                if interrupt:
                    raise interrupt
                played = self._pack()
                self._played = self._left_behind(played) if expired else played
                if self._kept and (expired or self.plan.mode == "replay"):
                    self._kept.use(None)
                if not expired:
                    control.restore_seed(self.session)
                return self._played

    def _open(self) -> bool:
        session, injection = self.session, self.plan.injection
        if self._kept:
            self._kept.use(session)
        if injection and injection.fault:
            calls = None if injection.call is None else [injection.call]
            self.box.inject(injection.tool, injection.fault, calls=calls)
        try:
            session.open()
            self._entered = True
        except Exception as error:
            self._failure = ("broken", error)
        return self._entered

    def _ask(self, loop: "_Loop") -> Reply | None:
        case = self.plan.case
        with suppress(TypeError, copy.Error, RecursionError):  # an agent may append to its input
            case = replace(case, input=copy.deepcopy(case.input), meta=copy.deepcopy(case.meta))
        started, reply = time.perf_counter(), None
        with self._failing("error"):
            answer = self.setup.run(case, self.box)
            answer = loop.run(answer) if inspect.isawaitable(answer) else answer
            reply = answer if isinstance(answer, Reply) else Reply(answer)
        self._found |= {"reply": reply, "seconds": time.perf_counter() - started}
        return reply

    def _score(self, reply: Reply, loop: "_Loop") -> None:
        box, case = self.box, self.plan.case
        with self._failing("broken"):
            run = Run(
                box.trace, reply.answer, reply=reply, input=case.input, messages=reply.messages
            )
            if loop.used and box.world is not None:  # the app's clients belong to that loop
                run._guard = lambda: loop.run(box.acatch_up())
            self._found["messages"] = run.messages
            self._found["score"] = score = case.chain._score(run, lambda _, check, run: check(run))
            self._found["outcome"] = self.setup.outcome_of(score, run)
        if hasattr(box.world, "changes"):
            with suppress(Exception):  # no check has asked for them
                changes = control.known_changes(self.session)
                if changes is not None and len(changes) <= _MOST_CHANGES:
                    self._found["changes"] = tuple(changes)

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

    def _close(self, finish: Callable[[Resumable[None]], object]) -> None:
        """A crash is kept from the sandbox, so that it replays, and so is a check's error."""
        with self._lock:
            if not self._entered:
                return
            self._entered, session = False, self.session
            outcome, error = self._failure or (None, None)
            stopped = outcome == "broken" and not self.reply
            if self._found.get("outcome") != "correct" and not isinstance(error, TrialStopped):
                self._outage = session.outage or _outage_behind(error, self.box)
            outage = bool(self._outage)
            cut_short = outage or bool(error or session.pipeline.halted)
            try:
                finish(
                    session.closing(error if stopped else None, cut_short=cut_short, outage=outage)
                )
            except Exception as found:
                self._failure, self._outage = ("broken", found), None

    def _left_behind(self, played: Played) -> Played:
        """A thread can't be killed, but it can be made to raise when it next runs any Python."""
        if not self._returned.is_set():
            _halt(self._thread)
        shared = is_world(self.setup.world_of(self.plan.case))
        shared |= self.plan.http != "live" or bool(self.session.patches)
        if not self._returned.wait(0.2) and shared:
            self.lingering()
        return replace(played, stopped="timeout")

    def _pack(self) -> Played:
        plan, session = self.plan, self.session
        try:
            trial = self._saved(self._trial())
        except (SandboxError, ValueError, RecursionError) as error:
            problem = SandboxError(f"What the agent did can't be saved: {error}")
            trial = unplayed(self.setup, plan, "error", problem).trial
        trial.outage = bool(self._outage)
        lines = session.used_lines() if plan.mode == "record" else []
        if plan.mode == "refresh":
            saved = bool(session.refreshed)
        elif "record" in (plan.mode, plan.http):  # which replaces nothing with nothing
            saved = session.clean and bool(lines or ("live" in trial.requests and not trial.outage))
        else:
            saved = "extend" in (plan.mode, plan.http)
        copy = session.path if plan.cassette and session.path != plan.cassette.path else None
        return Played(
            trial,
            save_text(str(plan.injection or ""), session.redactor),
            saved,
            Recordings.read(copy) if saved and copy else None,
            session.used() if trial.score else None,
            control.end_state(self.session),
            control.external_tools(self.session),
            frozenset(line.tool for line in lines if line.effect == "unknown"),
            self.session.pipeline.halted,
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


class _Loop:
    """An async agent's event loop, which stays open for the checks."""

    def __init__(self) -> None:
        self.used = False
        self._runner = asyncio.Runner()
        self._aside: ThreadPoolExecutor | None = None
        with suppress(RuntimeError):  # a notebook or an async test has taken this thread's loop
            asyncio.get_running_loop()
            self._aside = ThreadPoolExecutor(1)

    def run(self, awaitable: Awaitable[Any]) -> Any:
        async def main() -> Any:
            return await awaitable

        self.used = True
        return self._call(partial(self._runner.run, main(), context=contextvars.copy_context()))

    def close(self) -> None:
        if self.used:
            self._call(self._runner.close)
        if self._aside:
            self._aside.shutdown()

    def _call(self, fn: Callable[[], Any]) -> Any:
        return self._aside.submit(fn).result() if self._aside else fn()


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


def _halt(thread: int) -> None:
    raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
    raise_in(ctypes.c_ulong(thread), ctypes.py_object(Halt))
    # Until some thread takes such an exception, Python 3.11 hangs any code under a tracer or
    # profiler. The sleeper may never wake, so take one here.
    with suppress(Halt):
        raise_in(ctypes.c_ulong(threading.get_ident()), ctypes.py_object(Halt))
