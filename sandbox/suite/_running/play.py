"""Playing one trial, on whichever thread or machine it was sent to."""

import asyncio
import contextvars
import copy
import inspect
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from sandbox import _clock
from sandbox._core.sandbox import Sandbox, session_of
from sandbox._core.session import Mode
from sandbox._errors import CassetteMiss, SandboxError
from sandbox._trace import Trace
from sandbox.faults import Fault
from sandbox.scoring import Score
from sandbox.scoring._run import Lazy
from sandbox.suite._cases.case import Case, Reply, WorldFactory
from sandbox.suite._results.saved import SavedTrial, save_meta, save_text, save_trial
from sandbox.suite._results.trial import Outcome, Trial
from sandbox.suite._running.cassettes import Recordings
from sandbox.suite._running.turns import process_turn
from sandbox.suite._running.worlds import Worlds


@dataclass(frozen=True, slots=True)
class Setup:
    """What all the trials of a run share."""

    run: Callable[[Case, Sandbox], Any]
    world: WorldFactory | None
    options: Mapping[str, Any]
    meta: Mapping[str, Any]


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
class Job:
    case: Case
    trial: int
    mode: Mode
    world_key: int
    cassette: str | None  # as the user knows it
    injection: Injection | None = None


@dataclass(frozen=True, slots=True)
class Played:
    """Plain data, so that none of the user's classes has to travel back."""

    trial: SavedTrial
    recordings: Recordings | None  # None if the trial saved nothing
    inject: str  # the injection's line, redacted
    end_state: str | None  # None if no world was watched
    external: frozenset[str]


@dataclass(slots=True)
class _Ending:
    """What is known of a trial so far."""

    reply: Reply | None = None
    score: Score | None = None
    seconds: float = 0.0
    failure: tuple[Outcome, BaseException] | None = None
    trace: Trace = field(default_factory=Trace)


def play(setup: Setup, worlds: Worlds, job: Job, recordings: Recordings) -> Played:
    now = setup.options.get("now") or recordings.now()
    with ExitStack() as stack:
        alone = bool(setup.options.get("http")) and job.mode != "live"
        stack.enter_context(process_turn(now, alone=alone))
        if setup.options.get("now"):  # the world's factory sees the clock that its tools do
            stack.enter_context(_clock.pinned(now))
        world = stack.enter_context(worlds.lend(job.world_key, job.case.world or setup.world))
        path = stack.enter_context(recordings.on_disk()) if job.cassette else None
        box = Sandbox(path, mode=job.mode, world=world, trial=job.trial, **setup.options)
        ending = _run_in(box, setup, job)
        played = _pack(box, setup, job, ending, path)
        session_of(box).restore_seed()
        return played


def _run_in(box: Sandbox, setup: Setup, job: Job) -> _Ending:
    session_of(box).lenient = True
    if injection := job.injection:
        calls = None if injection.call is None else [injection.call]
        box.inject(injection.tool, injection.fault, calls=calls)
    ending = _Ending()
    try:
        # Checks run inside too, so that they see the pinned clock and a judge's model is recorded.
        with box:
            _ask(box, setup, job.case, ending)
            _score(box, job.case, ending)
    except Exception as error:
        ending.failure = ("broken", error)
    return ending


def _ask(box: Sandbox, setup: Setup, case: Case, ending: _Ending) -> None:
    with suppress(TypeError, copy.Error):  # an agent may append to the messages that it was given
        case = replace(case, input=copy.deepcopy(case.input), meta=copy.deepcopy(case.meta))
    started = time.perf_counter()
    try:
        answer = setup.run(case, box)
        if inspect.isawaitable(answer):
            answer = _wait_for(answer)
        ending.reply = answer if isinstance(answer, Reply) else Reply(answer)
    except SandboxError:
        raise
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        ending.failure = ("error", error)  # kept from the sandbox, so that the crash replays
    finally:
        ending.seconds = time.perf_counter() - started


def _score(box: Sandbox, case: Case, ending: _Ending) -> None:
    if ending.reply is None or box.errors:
        return
    world = None if box.world is None else Lazy(box.catch_up)
    try:
        reply = ending.reply
        ending.score = case.chain.score(box.trace, reply.answer, world=world, reply=reply)
    except Exception as error:
        ending.failure = ("broken", error)  # the recording is good all the same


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


def _pack(box: Sandbox, setup: Setup, job: Job, ending: _Ending, path: Path | None) -> Played:
    run = session_of(box)
    save_meta(setup.meta, run.coder, run.redactor)  # it may name a secret that the trial repeats
    trial = msgspec.json.encode(save_trial(_trial(box, job, ending), run.coder, run.redactor))
    if path and job.cassette:  # a miss names the file, and the scratch copy will be gone
        scratch, real = (msgspec.json.encode(str(name))[1:-1] for name in (path, job.cassette))
        trial = trial.replace(scratch, real)
    saved = job.mode == "extend" or (job.mode == "record" and run.clean)
    return Played(
        msgspec.json.decode(trial, type=SavedTrial),
        Recordings.read(path) if path and saved else None,
        save_text(str(job.injection or ""), run.redactor),
        run.end_state(),
        run.external_tools(),
    )


def _trial(box: Sandbox, job: Job, ending: _Ending) -> Trial:
    try:
        trace = Trace(box.trace)
    except Exception as error:  # the user's status= function runs only now
        trace, ending.failure = Trace(), ("broken", error)
    outcome, case = _outcome(ending), job.case
    return Trial(
        case.id,
        job.trial,
        outcome,
        category=case.category,
        score=None if ending.failure else ending.score,
        reply=ending.reply,
        trace=trace,
        seconds=ending.seconds,
        error=ending.failure and _describe(ending.failure[1]),
        input=case.input,
        tags=tuple(case.tags),
        critical=case.critical,
        meta=case.meta or {},
    )


def _outcome(ending: _Ending) -> Outcome:
    if ending.failure:
        outcome, error = ending.failure
        return "miss" if isinstance(error, CassetteMiss) else outcome
    assert ending.score is not None
    assert ending.reply is not None
    if ending.score.passed:
        return "correct"
    return "abstained" if ending.reply.abstained else "wrong"


def _describe(error: BaseException) -> str:
    """The error first, so that its first line can stand for it, and then where it came from."""
    if isinstance(error, SandboxError):
        return f"{type(error).__name__}: {error}"
    report = traceback.TracebackException.from_exception(error)
    # The frames above the user's code depend on the executor.
    own = [n for n, frame in enumerate(report.stack) if frame.filename == __file__]
    del report.stack[: own[-1] + 1 if own else 0]
    headline = "".join(traceback.format_exception_only(error)).strip()
    return f"{headline}\n\n{''.join(report.format())}".rstrip()
