"""Playing one trial, on whichever thread or machine it was sent to."""

import asyncio
import contextvars
import copy
import ctypes
import inspect
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from sandbox import _clock
from sandbox._calls import matches
from sandbox._codec import Coder
from sandbox._core import prune
from sandbox._core.catch_up import known_seed, to_seed
from sandbox._core.sandbox import Sandbox, session_of
from sandbox._core.session import Mode
from sandbox._errors import CassetteMiss, Halt, SandboxError
from sandbox._protocols import World
from sandbox._redaction import Redactor
from sandbox._text import clip, plural
from sandbox._trace import SavedStep, Step, Trace
from sandbox.faults import Fault
from sandbox.scoring._run import Check
from sandbox.suite._cases.case import Case, Reply, WorldFactory, is_world
from sandbox.suite._results.judging import GuardedRun, outcome_of
from sandbox.suite._results.results import RESULTS
from sandbox.suite._results.trial import (
    SavedTrial,
    Trial,
    TrialOutcome,
    save_meta,
    save_text,
    save_trial,
)
from sandbox.suite._running.cassettes import Recordings, Source
from sandbox.suite._running.worlds import KeptWorld, WorldSlot, process_turn

_MODEL_SDKS = {"openai", "anthropic", "litellm", "pydantic_ai", "groq", "mistralai", "google"}
_AGAIN = "Resume the run once it is back."
_MOST_CHANGES = 10_000
_STOPPED_TRACE_BYTES = 2**20


@dataclass(frozen=True, slots=True)
class Setup:
    """What all the trials of a run share."""

    run: Callable[[Case, Sandbox], Any]
    world: World | WorldFactory | None
    options: Mapping[str, Any]
    meta: Mapping[str, Any]
    abstained: Check | None = None
    timeout: float | None = None
    max_steps: int | None = None

    def coder(self) -> Coder:
        return Coder(self.options.get("types", ()))

    def redactor(self) -> Redactor:
        return Redactor(self.options.get("redact", ()), self.options.get("reveal", ()))

    def world_of(self, case: Case) -> World | WorldFactory | None:
        return self.world if case.world is None else case.world


@dataclass(frozen=True, slots=True)
class Injection:
    """What a sweep adds: a fault on a tool's `call`-th call or on all of them. A control has none.

    From that call on, the model's answers are those of `sample` alone.
    """

    tool: str
    fault: Fault | None
    call: int | None = None
    sample: int = 0
    external: bool = False  # whether a new external call may be made

    def __str__(self) -> str:
        calls = "" if self.call is None else f", calls=[{self.call}]"
        tool = msgspec.json.encode(self.tool).decode()
        return f"box.inject({tool}, {self.fault!r}{calls})"

    def landed(self, trace: Sequence[Step]) -> bool:
        """Whether the fault has changed something or, for a control, its call has been made."""
        steps = [step for step in trace if matches(step.tool, self.tool)]
        if self.call is not None:
            steps = steps[self.call - 1 : self.call]
        return any(self.fault is None or self.fault.name in step.faults for step in steps)


@dataclass(frozen=True, slots=True)
class TrialPlan:
    case: Case
    number: int
    mode: Mode
    http: Mode
    now: str | None
    world_key: int
    cassette: Source | None = None
    injection: Injection | None = None

    def trial(self, outcome: TrialOutcome, **found: Any) -> Trial:
        case = self.case
        about = {"category": case.category, "tags": tuple(case.tags), "critical": case.critical}
        given: dict[str, Any] = about | {"input": case.input, "meta": case.meta or {}}
        return Trial(case.id, self.number, outcome, **given | found)


@dataclass(frozen=True, slots=True)
class Played:
    """Plain data, so that none of the user's classes has to travel back."""

    trial: SavedTrial
    inject: str = ""  # the injection's line, redacted
    saved: bool = False  # whether the cassette holds its calls
    recordings: Recordings | None = None  # what the copy then held, if it worked on one
    used: set[str] | None = None  # the recordings that a prune must keep
    end_state: str | None = None  # None if no world was watched
    external: frozenset[str] = frozenset()
    unknown: frozenset[str] = frozenset()  # the tools of which a recording can't tell the effect
    stopped: str | None = None  # at "timeout", at max "steps" or at an "external" call


def unplayed(setup: Setup, plan: TrialPlan, outcome: TrialOutcome, error: Exception) -> Played:
    """A trial of which nothing is known but `error`. No call has told its secrets from its data."""
    trial = plan.trial(outcome, error=_describe(error), input=None)
    redactor = setup.redactor()
    saved = save_trial(trial, setup.coder(), redactor)
    return Played(saved, save_text(str(plan.injection or ""), redactor))


def timed_out(setup: Setup) -> SandboxError:
    return TrialStopped(f"The trial was stopped at its limit of {setup.timeout:g} s (timeout=).")


class TrialStopped(SandboxError):
    """A trial went past a limit."""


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
            options = {**self.setup.options, "http": plan.http, "now": plan.now}
            box = Sandbox(path, mode=plan.mode, world=world, trial=plan.number, **options)
            trial = OpenTrial(self.setup, plan, box, self.worlds.kept)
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

    def __init__(self, setup: Setup, plan: TrialPlan, box: Sandbox, kept: KeptWorld | None) -> None:
        self.held = ExitStack()  # its turn, clock, world and cassette
        self.setup, self.plan, self.box, self.session = setup, plan, box, session_of(box)
        self.lingering: Callable[[], None]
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
                    if (reply := self._ask(loop)) and not (self.box.errors or self.session.halted):
                        self._score(reply, loop)
                    if self.plan.mode == "refresh" and loop.used:  # its other paths need this loop
                        timed.close()
                        self._close(lambda error: loop.run(self.box.__aexit__(None, error, None)))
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
                    self._failure = ("error", timed_out(self.setup))
                    self._found["seconds"] = self.setup.timeout
                if interrupt or (expired and self.plan.mode == "refresh"):
                    self._close(lambda _: self.session.abandon())
                self._close(self.session.close)
                if interrupt:
                    raise interrupt
                played = self._pack()
                self._played = self._left_behind(played) if expired else played
                if self._kept and (expired or self.plan.mode == "replay"):
                    self._kept.use(None)
                if not expired:
                    self.session.restore_seed()
                return self._played

    def _open(self) -> bool:
        session, injection = self.session, self.plan.injection
        session.run_as_trial(
            max_steps=self.setup.max_steps,
            block_external=bool(injection and not injection.external),
            alone=self._kept.calling if self._kept else nullcontext,
        )
        if self._kept:
            self._kept.use(session)
        if injection:
            name = save_text(f"{injection} #{injection.sample}", self.setup.redactor())
            session.lenient, session.branch = True, (name, lambda: injection.landed(session.trace))
            if injection.fault:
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
            run = GuardedRun(
                box.trace, reply.answer, reply=reply, input=case.input, messages=reply.messages
            )
            if loop.used and box.world is not None:  # the app's clients belong to that loop
                run.guard = lambda: loop.run(box.acatch_up())
            self._found["messages"] = run.messages
            self._found["score"] = score = case.chain._score(run, lambda _, check, run: check(run))
            self._found["outcome"] = outcome_of(score, run, self.setup.abstained)
        if hasattr(box.world, "changes") and self.session.is_caught_up() and not self._failure:
            with suppress(Exception):  # no check has asked for them
                changes = tuple(run.changes)
                self._found["changes"] = changes if len(changes) <= _MOST_CHANGES else None

    @contextmanager
    def _failing(self, outcome: TrialOutcome) -> Iterator[None]:
        """After a `Halt`, the sandbox holds the cause."""
        try:
            yield
        except (Exception, SystemExit, asyncio.CancelledError, Halt, BaseExceptionGroup) as error:
            if not self._ended:
                self._failure = ("broken" if isinstance(error, SandboxError) else outcome, error)

    def _close(self, close: Callable[[BaseException | None], object]) -> None:
        """A crash is kept from the sandbox, so that it replays, and so is a check's error."""
        with self._lock:
            if not self._entered:
                return
            self._entered, session = False, self.session
            outcome, error = self._failure or (None, None)
            stopped = outcome == "broken" and not self.reply
            if self._found.get("outcome") != "correct" and not isinstance(error, TrialStopped):
                self._outage = session.outage or _outage_behind(error, self.box)
            session.keeps_outage = not self._outage
            session.lenient |= bool(error or session.halted or self._outage)
            try:
                close(error if stopped else None)
            except Exception as found:
                self._failure, self._outage = ("broken", found), None

    def _left_behind(self, played: Played) -> Played:
        """A thread can't be killed, but it can be made to raise when it next runs any Python."""
        if not self._returned.is_set():
            halt = (ctypes.c_ulong(self._thread), ctypes.py_object(Halt))
            ctypes.pythonapi.PyThreadState_SetAsyncExc(*halt)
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
        if "record" in (plan.mode, plan.http):
            saved = session.clean and bool(lines)
            saved |= session.clean and "live" in trial.requests
        else:
            saved = bool(session.refreshed) or (plan.mode != "refresh" and plan.http == "extend")
            saved |= plan.mode == "extend"
        copy = (
            session.path if saved and plan.cassette and session.path != plan.cassette.path else None
        )
        return Played(
            trial,
            save_text(str(plan.injection or ""), session.redactor),
            saved,
            Recordings.read(copy) if copy else None,
            prune.used_by(session) if trial.score else None,
            session.end_state(),
            session.external_tools(),
            frozenset(line.tool for line in lines if line.effect == "unknown"),
            session.halted,
        )

    def _trial(self) -> Trial:
        found: dict[str, Any] = self._found | {"requests": self.session.requests()}
        failure = self._failure
        try:
            found["trace"] = Trace(self.box.trace)
        except Exception as error:  # the user's status= function runs only now
            failure = ("broken", error)
        if self.session.halted and not self.box.errors:
            failure = ("error", self._halt(found["trace"]))
        elif self._outage:
            failure = (
                "broken",
                SandboxError(f"The model's provider failed: {self._outage}. {_AGAIN}"),
            )
        if failure:
            outcome = "miss" if isinstance(failure[1], CassetteMiss) else failure[0]
            found |= {"outcome": outcome, "score": None, "error": _describe(failure[1])}
        return self.plan.trial(**found)

    def _halt(self, trace: Trace) -> TrialStopped:
        if self.session.halted == "steps":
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


def _describe(error: BaseException) -> str:
    """The error first, so that its first line can stand for it, and then where it came from."""
    if isinstance(error, SandboxError):
        notes = [note for note in getattr(error, "__notes__", ()) if "box.errors" not in note]
        return "\n".join([f"{type(error).__name__}: {error}", *notes])
    report = traceback.TracebackException.from_exception(error)
    # The frames above the user's code depend on the executor.
    own = [n for n, frame in enumerate(report.stack) if frame.filename == __file__]
    del report.stack[: own[-1] + 1 if own else 0]
    headline = "".join(traceback.format_exception_only(error)).strip()
    return f"{headline}\n\n{''.join(report.format())}".rstrip()
