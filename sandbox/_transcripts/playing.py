"""Playing a transcript through a recording sandbox, so that it is stored as a real run is."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from sandbox._calls import Outcome, Status
from sandbox._codec import ignore
from sandbox._core.sandbox import Sandbox, session_of
from sandbox._redaction import Rule
from sandbox._shapes import is_empty
from sandbox._trace import Step, Trace
from sandbox._transcripts.transcript import LoggedCall, Transcript, TranscriptError, from_json


@dataclass(frozen=True, slots=True)
class Settings:
    """What a transcript does not say. `defaults` holds each tool's default arguments."""

    writes: Sequence[str] | None = None
    ignore: Sequence[str] = ()
    redact: Sequence[Rule] = ()
    defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    error_prefixes: tuple[str, ...] = ()
    parse_json: bool = False
    now: str | None = None

    def may_write(self, tool: str) -> bool:
        return self.writes is None or any(tool == w or fnmatchcase(tool, w) for w in self.writes)


@dataclass(frozen=True, slots=True)
class Played:
    recorded: int
    answer: str | None
    notes: list[str]


def play(transcript: Transcript, cassette: Path, trace: Path, settings: Settings) -> Played:
    """The trace gets every call. The cassette gets those whose state and outcome are known."""
    calls = [_completed(call, settings) for call in transcript.calls]
    left_out, notes = _left_out(calls, transcript.timed, settings)
    steps = [_step(call, transcript.timed, settings) for call in calls]
    recorded = [call for index, call in enumerate(calls) if index not in left_out]
    outcomes = (call.outcome for call in recorded if call.outcome)

    def answer(name: str, args: Any) -> Any:
        outcome = next(outcomes)
        if outcome.error is not None:
            raise outcome.error
        return outcome.result

    with Sandbox(cassette, mode="record", now=settings.now, redact=settings.redact) as box:
        dispatch = box.wrap_dispatcher(answer, writes=settings.writes, ignore=settings.ignore)
        for call in recorded:
            with suppress(Exception):  # the sandbox raises its own errors again at exit
                dispatch(call.tool, call.args)
        # Before the exit, so that a secret named only in a left-out call leaves the cassette too.
        coder, redactor = session_of(box).coder, session_of(box).redactor
        redactor.tree([coder.encode(calls[index].args) for index in left_out])
        last_word = transcript.answer and redactor.text(transcript.answer)
        Trace._of_run(lambda: steps, coder, redactor).save(trace)
    last_word = last_word and redactor.text(last_word)
    return Played(len(recorded), last_word, [*map(redactor.text, transcript.notes + notes)])


def _completed(call: LoggedCall, settings: Settings) -> LoggedCall:
    """The call as the tool itself got it and answered it."""
    hidden = sorted(filter(settings.may_write, call.inner))
    if hidden and not settings.may_write(call.tool):
        raise TranscriptError(f"{call.tool} calls {hidden[0]}, a write. Add it to --writes too.")
    if call.args is not None:
        defaults = settings.defaults.get(call.tool, {})
        omitted = {name: value for name, value in defaults.items() if name not in call.args}
        call = replace(call, args=call.args | omitted)
    if settings.parse_json and call.outcome and call.outcome.error is None:
        call = replace(call, outcome=Outcome(from_json(call.outcome.result)))
    return call


def _left_out(
    calls: list[LoggedCall], timed: bool, settings: Settings
) -> tuple[set[int], list[str]]:
    left_out, notes = set[int](), []
    overlapping = _overlapping(calls, settings)
    for index, call in enumerate(calls):
        label = f"call {index + 1}, {call.tool},"
        if call.args is None or call.outcome is None:
            reason = f"has no logged {'arguments' if call.args is None else 'result'}"
        elif index in overlapping and timed:
            reason = "overlapped a write"
        else:
            if index in overlapping:
                notes.append(f"{label} shares a turn with a write; their logged order is assumed")
            continue
        if settings.may_write(call.tool):
            notes.append(f"{label} {reason} and may have written, so the cassette ends before it")
            return left_out | set(range(index, len(calls))), notes
        notes.append(f"{label} {reason}, so it is in the trace but not the cassette")
        left_out.add(index)
    return left_out, notes


def _overlapping(calls: list[LoggedCall], settings: Settings) -> set[int]:
    """The calls that were under way at the same time as another call's declared write."""
    if settings.writes is None:  # then only the logged order replays
        return set()
    found, busy_until, next_write = set(), 0, float("inf")
    for index, call in enumerate(calls):
        if call.start < busy_until:
            found.add(index)
        if settings.may_write(call.tool):
            busy_until = max(busy_until, call.end)
    for index, call in reversed(list(enumerate(calls))):
        if next_write < call.end:
            found.add(index)
        if settings.may_write(call.tool):
            next_write = call.start
    return found


def _step(call: LoggedCall, timed: bool, settings: Settings) -> Step:
    outcome = call.outcome or Outcome()
    if call.outcome is None and not timed:  # a span would have said if it failed
        outcome.error = RuntimeError("The transcript holds no result for this call.")
    return Step(
        tool=call.tool,
        args=ignore.without(call.args or {}, ignore.paths(settings.ignore)),
        result=outcome.result,
        error=outcome.error,
        status=_status(outcome, settings) if call.outcome or outcome.error else "ok",
        seconds=(call.end - call.start) / 1e9 if timed else 0.0,
        write=settings.may_write(call.tool),
    )


def _status(outcome: Outcome, settings: Settings) -> Status:
    result = outcome.result
    if outcome.error is not None or (
        isinstance(result, str) and result.startswith(settings.error_prefixes)
    ):
        return "error"
    return "empty" if is_empty(result) else "ok"
