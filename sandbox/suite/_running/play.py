"""Playing one trial, on whichever thread or machine it was sent to."""

import asyncio
import contextvars
import copy
import inspect
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from sandbox import _clock
from sandbox._codec import Coder
from sandbox._core.catch_up import known_seed, to_seed
from sandbox._core.sandbox import Sandbox, session_of
from sandbox._core.session import Mode
from sandbox._errors import CassetteMiss, SandboxError
from sandbox._protocols import World
from sandbox._redaction import Redactor
from sandbox._trace import Trace
from sandbox.faults import Fault
from sandbox.scoring._run import Check, Lazy
from sandbox.suite._cases.case import Case, Reply, WorldFactory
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
from sandbox.suite._running.worlds import WorldPool, process_turn


@dataclass(frozen=True, slots=True)
class Setup:
    """What all the trials of a run share."""

    run: Callable[[Case, Sandbox], Any]
    world: WorldFactory | None
    options: Mapping[str, Any]
    meta: Mapping[str, Any]
    abstained: Check | None = None

    def coder(self) -> Coder:
        return Coder(self.options.get("types", ()))

    def redactor(self) -> Redactor:
        return Redactor(self.options.get("redact", ()), self.options.get("reveal", ()))


@dataclass(frozen=True, slots=True)
class Injection:
    """The fault that a sweep adds, on a tool's `call`-th call or on all of them."""

    tool: str
    fault: Fault
    call: int | None = None

    def __str__(self) -> str:
        calls = "" if self.call is None else f", calls=[{self.call}]"
        tool = msgspec.json.encode(self.tool).decode()
        return f"box.inject({tool}, {self.fault!r}{calls})"


@dataclass(frozen=True, slots=True)
class TrialPlan:
    case: Case
    number: int
    mode: Mode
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
    saved: bool = False  # whether the cassette holds its calls
    recordings: Recordings | None = None  # what the copy then held, if it worked on one
    end_state: str | None = None  # None if no world was watched
    external: frozenset[str] = frozenset()
    inject: str = ""  # the injection's line, redacted


def unplayed(setup: Setup, plan: TrialPlan, outcome: TrialOutcome, error: Exception) -> Played:
    """A trial of which nothing is known but `error`. No call has told its secrets from its data."""
    trial = plan.trial(outcome, error=_describe(error), input=None)
    redactor = setup.redactor()
    saved = save_trial(trial, setup.coder(), redactor)
    return Played(saved, inject=save_text(str(plan.injection or ""), redactor))


class Player:
    """Plays trials one at a time, on one thread, as a world's connections may have to be used."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.worlds = WorldPool()
        self._stopped = False
        self._open: _OpenTrial | None = None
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
            path = stack.enter_context(plan.cassette.opened(plan.mode)) if plan.cassette else None
            box = Sandbox(
                path, mode=plan.mode, world=world, trial=plan.number, **self.setup.options
            )
            trial = _OpenTrial(self.setup, plan, box)
            with self._lock:
                if self._stopped:
                    raise KeyboardInterrupt
                self._open, trial.held = trial, stack.pop_all()
        try:
            trial.play()
        except BaseException as error:
            trial.end(error)
            raise
        return trial.end()

    def stop(self) -> None:
        """From another thread: end the open trial as Ctrl-C would, and begin no other."""
        with self._lock:
            self._stopped = True
        if self._open:
            with suppress(KeyboardInterrupt):
                self._open.end(KeyboardInterrupt())

    @contextmanager
    def _world(self, plan: TrialPlan) -> Iterator[World | None]:
        """The factory sees the clock that the tools will."""
        alone = bool(self.setup.options.get("http")) and plan.mode != "live"
        factory = plan.case.world or self.setup.world
        with (
            process_turn(plan.now, alone=alone),
            _clock.pinned(plan.now),
            self.worlds.lend((plan.world_key, plan.now), factory) as world,
        ):
            yield world


class _OpenTrial:
    """One thread plays it, and any may end it."""

    def __init__(self, setup: Setup, plan: TrialPlan, box: Sandbox) -> None:
        self.held = ExitStack()  # its turn, clock, world and cassette
        self._setup, self._plan, self._box, self._session = setup, plan, box, session_of(box)
        self._found: dict[str, Any] = {}  # of the trial's fields
        self._failure: tuple[TrialOutcome, BaseException] | None = None
        self._entered = self._ended = False
        self._lock = threading.Lock()

    def play(self) -> None:
        """Checks run inside too, so that they see the pinned clock and a judge is recorded."""
        self._session.lenient = True
        if injection := self._plan.injection:
            calls = None if injection.call is None else [injection.call]
            self._box.inject(injection.tool, injection.fault, calls=calls)
        try:
            with self._lock:
                if self._ended:
                    return
                self._session.open()
                self._entered = True
        except Exception as error:
            self._failure = ("broken", error)
            return
        if (reply := self._ask()) and not self._box.errors:
            self._score(reply)

    def end(self, interrupt: BaseException | None = None) -> Played:
        with self._lock:
            if self._ended:
                raise KeyboardInterrupt
            self._ended = True
            with self.held:
                self._close(interrupt)
                if interrupt:
                    raise interrupt
                played = self._pack()
                self._session.restore_seed()
                return played

    def _ask(self) -> Reply | None:
        case = self._plan.case
        with suppress(TypeError, copy.Error, RecursionError):  # an agent may append to its input
            case = replace(case, input=copy.deepcopy(case.input), meta=copy.deepcopy(case.meta))
        started, reply = time.perf_counter(), None
        try:
            answer = self._setup.run(case, self._box)
            if inspect.isawaitable(answer):
                answer = _wait_for(answer)
            reply = answer if isinstance(answer, Reply) else Reply(answer)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            self._failure = ("broken" if isinstance(error, SandboxError) else "error", error)
        self._found |= {"reply": reply, "seconds": time.perf_counter() - started}
        return reply

    def _score(self, reply: Reply) -> None:
        box, chain = self._box, self._plan.case.chain
        try:
            run = GuardedRun(
                box.trace,
                reply.answer,
                world=None if box.world is None else Lazy(box.catch_up),
                reply=reply,
                input=self._plan.case.input,
                messages=reply.messages,
            )
            self._found["messages"] = run.messages
            self._found["score"] = score = chain._score(run, lambda _, check, run: check(run))
            self._found["outcome"] = outcome_of(score, run, self._setup.abstained)
        except Exception as error:
            self._failure = ("broken", error)

    def _close(self, interrupt: BaseException | None) -> None:
        """A crash is kept from the sandbox, so that it replays, and so is a check's error."""
        error = self._failure[1] if self._failure and not self._found.get("reply") else None
        try:
            if self._entered:
                self._session.close(
                    interrupt or (error if isinstance(error, SandboxError) else None)
                )
        except Exception as error:
            self._failure = ("broken", error)

    def _pack(self) -> Played:
        plan, session = self._plan, self._session
        try:
            trial = self._saved(self._trial())
        except (SandboxError, ValueError, RecursionError) as error:
            problem = SandboxError(f"What the agent did can't be saved: {error}")
            trial = unplayed(self._setup, plan, "error", problem).trial
        asked = bool(trial.trace or self._setup.options.get("http"))
        saved = plan.mode == "extend" or (plan.mode == "record" and session.clean and asked)
        copied = plan.cassette and session.path != plan.cassette.path
        return Played(
            trial,
            saved,
            Recordings.read(session.path) if saved and copied and session.path else None,
            session.end_state(),
            session.external_tools(),
            save_text(str(plan.injection or ""), session.redactor),
        )

    def _trial(self) -> Trial:
        found = dict(self._found)
        try:
            found["trace"] = Trace(self._box.trace)
        except Exception as error:  # the user's status= function runs only now
            self._failure = ("broken", error)
        if self._failure:
            outcome, failure = self._failure
            outcome = "miss" if isinstance(failure, CassetteMiss) else outcome
            found |= {"outcome": outcome, "score": None, "error": _describe(failure)}
        return self._plan.trial(**found)

    def _saved(self, trial: Trial) -> SavedTrial:
        """Written and read back here, so that what a results file can't hold stops no other."""
        coder, redactor = self._session.coder, self._session.redactor
        save_meta(self._setup.meta, coder, redactor)  # it may name a secret that the trial repeats
        line = RESULTS.line(save_trial(trial, coder, redactor))
        if cassette := self._plan.cassette:  # a miss names the file that was opened
            line = line.replace(_in_json(self._session.path), _in_json(cassette.name))
        return msgspec.json.decode(line, type=SavedTrial)


def _in_json(path: Path | None) -> bytes:
    return msgspec.json.encode(str(path))[1:-1]


def _wait_for(answer: Awaitable[Any]) -> Any:
    async def main() -> Any:
        return await answer

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # a notebook or an async test has taken this thread's loop
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(contextvars.copy_context().run, asyncio.run, main()).result()
    return asyncio.run(main())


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
