"""What is sent to wherever a trial is played, and what comes back."""

import operator
import os
import traceback
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sandbox._codec import Coder
from sandbox._core.sandbox import Sandbox
from sandbox._errors import CassetteMiss, SandboxError
from sandbox._http.traffic import Made
from sandbox._inspect.threads import frames_of
from sandbox._modes import Mode
from sandbox._protocols import World
from sandbox._redaction import Redactor
from sandbox._trace import Step
from sandbox.faults._plan import Injection
from sandbox.scoring import Score
from sandbox.scoring._run import Check, Run
from sandbox.suite._cases.case import Case, WorldFactory
from sandbox.suite._results.trial import (
    SavedTrial,
    Trial,
    TrialOutcome,
    recast,
    save_text,
    save_trial,
)
from sandbox.suite._running.cassettes import Recordings, Source
from sandbox.suite._running.loop import Lifespan


@dataclass(frozen=True, slots=True)
class Setup:
    """What all the trials of a run share."""

    run: Callable[[Case, Sandbox], Any]
    world: World | WorldFactory | None
    options: Mapping[str, Any]
    meta: Mapping[str, Any]
    abstained: Check | None = None
    lifespan: Lifespan | None = None
    timeout: float | None = None
    max_steps: int | None = None
    offline: bool = False  # replay was asked for from outside, and there are no cassettes
    notes_requests: bool = False  # for a sweep that breaks them
    keeps_failures: bool = False  # for a sweep that adds them to the cassettes

    def coder(self) -> Coder:
        return Coder(self.options.get("types", ()))

    def redactor(self) -> Redactor:
        return Redactor(self.options.get("redact", ()), self.options.get("reveal", ()))

    def world_of(self, case: Case) -> World | WorldFactory | None:
        return self.world if case.world is None else case.world

    def outcome_of(self, score: Score, run: Run, decide: Any = operator.call) -> TrialOutcome:
        if score.passed:
            return "correct"
        said_so = run.reply.abstained or (self.abstained and decide(self.abstained, run))
        return "abstained" if said_so else "wrong"


@dataclass(frozen=True, slots=True)
class Broken:
    """What a sweep adds to a trial. It prints as the lines that inject its faults."""

    injections: tuple[Injection, ...]
    branch: Callable[[Sequence[Step], Sequence[Made]], str]  # whose answers the model gives by now
    external: bool  # whether a new external call may be made

    def __str__(self) -> str:
        return "\n".join(map(str, self.injections))


@dataclass(frozen=True, slots=True)
class TrialPlan:
    case: Case
    number: int
    mode: Mode
    http: Mode
    now: str | None
    world_key: int
    cassette: Source | None = None
    broken: Broken | None = None

    def trial(self, outcome: TrialOutcome, **found: Any) -> Trial:
        given = {"case": self.case.id, "trial": self.number, "outcome": outcome}
        return recast(self.case, Trial, **given, **found)


@dataclass(frozen=True, slots=True)
class Played:
    """Plain data, so that none of the user's classes has to travel back."""

    trial: SavedTrial
    inject: str = ""  # a sweep's lines, redacted
    saved: bool = False  # whether the cassette holds its calls
    recordings: Recordings | None = None  # what the copy then held, if it worked on one
    used: Set[str] = frozenset()  # the recordings that a prune must keep
    end_state: str | None = None  # None if no world was watched
    external: frozenset[str] = frozenset()
    unknown: frozenset[str] = frozenset()  # the tools of which a recording can't tell the effect
    stopped: str | None = None  # at "timeout", at max "steps" or at an "external" call
    requests: tuple[Made, ...] = ()  # the agent's, and its tools' to a world
    moves: tuple[str, ...] | None = None  # the tool of each call that changed a watched world
    verdicts: Sequence[bytes] = ()  # new lines for the cassette
    process: int = field(default_factory=os.getpid)


def unplayed(setup: Setup, plan: TrialPlan, outcome: TrialOutcome, error: Exception) -> Played:
    """A trial of which nothing is known but `error`. No call has told its secrets from its data."""
    trial = plan.trial(outcome, error=describe(error), input=None)
    redactor = setup.redactor()
    saved = save_trial(trial, setup.coder(), redactor)
    return Played(saved, save_text(str(plan.broken or ""), redactor))


def timed_out(setup: Setup, thread: int = 0) -> SandboxError:
    error = TrialStopped(f"The trial was stopped at its limit of {setup.timeout:g} s (timeout=).")
    if frames := frames_of({thread}):
        stack = traceback.StackSummary.extract((each, each.f_lineno) for each in reversed(frames))
        error.add_note(f"It was at:\n{''.join(_users(stack).format())}".rstrip())
    return error


class TrialStopped(SandboxError):
    """A trial went past a limit."""


def describe(error: BaseException) -> str:
    """The error first, so that its first line can stand for it, and then where it came from."""
    if isinstance(error, SandboxError):
        notes = [note for note in getattr(error, "__notes__", ()) if "box.errors" not in note]
        text = str(error).replace("\n  ", " ", isinstance(error, CassetteMiss))  # with its cause
        return "\n".join([f"{type(error).__name__}: {text}", *notes])
    report = traceback.TracebackException.from_exception(error)
    report.stack = _users(report.stack)
    headline = "".join(traceback.format_exception_only(error)).strip()
    return f"{headline}\n\n{''.join(report.format())}".rstrip()


def _users(stack: traceback.StackSummary) -> traceback.StackSummary:
    """Less the frames above the user's code, which depend on the executor, and our hooks."""
    here = Path(__file__).parent
    hooks = str(here.parents[1] / "_watch")
    own = [n for n, frame in enumerate(stack) if Path(frame.filename).parent == here]
    theirs = (f for f in stack[own[-1] + 1 if own else 0 :] if not f.filename.startswith(hooks))
    return traceback.StackSummary.from_list(list(theirs))
