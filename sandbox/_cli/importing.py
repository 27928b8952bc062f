"""`sandbox import`: playing transcripts through a recording sandbox, as if they were real runs."""

import json
import re
import tempfile
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml
from msgspec import structs

from sandbox import _clock, _files
from sandbox._calls import Outcome, Status, matches
from sandbox._cassette import store
from sandbox._cli import common
from sandbox._cli.common import AsJson, Many, listing, plain, say, say_json, stdout_aside, target
from sandbox._codec import ignore
from sandbox._core.sandbox import Sandbox, session_of
from sandbox._errors import SandboxError, SandboxWarning, UnstorableValue
from sandbox._redaction import Redactor, Rule
from sandbox._shapes import is_empty, is_error
from sandbox._text import plural
from sandbox._trace import Step, Trace
from sandbox._transcripts import UNLOGGED, read_transcripts
from sandbox._transcripts.cases import Entry, case_of, sample_of, shape_of
from sandbox._transcripts.formats import from_json
from sandbox._transcripts.pairing import SHAPES, LoggedCall, Transcript, TranscriptError
from sandbox.suite._running.cassettes import file_name

_OPTIONS = {"Pseudonym(": "--pseudonym", "reveal=": "--reveal"}
_SUFFIXES = (".jsonl", ".trace.jsonl", ".answer.txt")
_YAML: Any = partial(yaml.safe_dump, sort_keys=False, allow_unicode=True)
_WRITERS: dict[str, Callable[[list[Entry]], str]] = {
    ".yaml": _YAML,
    ".yml": _YAML,
    ".json": partial(json.dumps, indent=2, ensure_ascii=False),
    ".jsonl": lambda cases: "".join(json.dumps(case, ensure_ascii=False) + "\n" for case in cases),
}


@dataclass(frozen=True, slots=True)
class _Settings:
    """What a transcript does not say. `defaults` holds each tool's default arguments."""

    writes: Sequence[str] | None
    ignore: Sequence[str]
    redact: Sequence[Rule]
    reveal: Sequence[str]
    defaults: Mapping[str, Mapping[str, Any]]
    error_prefixes: tuple[str, ...]
    parse_json: bool
    now: str | None
    with_cases: bool

    def may_write(self, tool: str) -> bool:
        return self.writes is None or matches(tool, *self.writes)


@dataclass(frozen=True, slots=True)
class _Imported:
    """One run's files. Of its `calls`, all are in the trace and `recorded` in the cassette."""

    name: str
    cassette: Path
    trace: Path
    answer: Path | None
    calls: int
    recorded: int
    notes: list[str]


def import_(
    files: Annotated[list[Path], typer.Argument(help="JSON or JSON Lines, plain or .gz.")],
    out: Annotated[Path, typer.Option(help="The folder for each run's cassette and trace.")],
    writes: common.Writes = None,
    tools: Annotated[str | None, target("The real tools, read for their defaults only.")] = None,
    ignore: common.Ignore = None,
    error_prefix: Annotated[
        Many, typer.Option(metavar="TEXT", help="What errors start with.")
    ] = None,
    parse_json: Annotated[
        bool, typer.Option("--parse-json", help="Store a result that is JSON text as its value.")
    ] = False,
    now: Annotated[str | None, typer.Option(metavar="TIME", help="The cassettes' clock.")] = None,
    name: Annotated[Many, listing("FIELD", "Name each run by these fields.")] = None,
    cases: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a case for each run.")
    ] = None,
    sample: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Only N cases, covering every shape.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace existing files.")] = False,
    redact: common.Redact = None,
    pattern: common.Pattern = None,
    secret: common.Secrets = None,
    pseudonym: common.Pseudonyms = None,
    reveal: common.Reveal = None,
    as_json: AsJson = False,
) -> None:
    """Turn transcripts into cassettes, traces and cases.

    Reads the messages of OpenAI, Anthropic, Bedrock, Gemini, LangChain, pydantic-ai and Inspect,
    and the spans of OpenTelemetry, OpenInference and Langfuse.
    """
    if sample and not cases:
        raise typer.BadParameter("it samples the cases, so give --cases too", param_hint="--sample")
    if cases and cases.suffix.lower() not in _WRITERS:
        raise typer.BadParameter(f"it must end in {', '.join(_WRITERS)}", param_hint="--cases")
    declared = None if writes is None else common.names(writes)
    with stdout_aside():
        defaults = _defaults(common.load(tools), declared) if tools else {}
    settings = _Settings(
        writes=declared,
        ignore=common.names(ignore),
        redact=common.rules(redact, pattern, secret, pseudonym),
        reveal=common.names(reveal),
        defaults=defaults,
        error_prefixes=tuple(error_prefix or ()),
        parse_json=parse_json,
        now=now and _instant(now),
        with_cases=cases is not None,
    )
    found = _by_name(files, common.names(name), settings)
    _check_tools({call.tool for run in found.values() for call in run.calls}, settings)
    targets = [out / f"{name}{suffix}" for name in found for suffix in _SUFFIXES]
    _check_targets([*targets, *filter(None, [cases])], files, force)
    # Nothing is written unless every run can be imported.
    with tempfile.TemporaryDirectory(prefix="tool-sandbox-") as folder:
        played = [_explained(name, run, Path(folder), out, settings) for name, run in found.items()]
        runs, entries = [run for run, _ in played], [case for _, case in played if case]
        chosen = sample_of(entries, sample or len(entries))
        if cases:
            _write_cases(cases, chosen, found.values(), settings)
        for path in targets:
            if (draft := Path(folder, path.name)).exists():
                _files.write(path, [draft.read_bytes()])
            else:
                path.unlink(missing_ok=True)  # an earlier import's answer
    calls, recorded = sum(run.calls for run in runs), sum(run.recorded for run in runs)
    if as_json:
        say_json({"calls": calls, "recorded": recorded, "cases": len(chosen), "runs": runs})
        return
    for run in runs:
        for note in run.notes:
            say(plain(f"{run.name}: {note}", "yellow"))
    left_out = f" ({calls - recorded:,} in traces only)" if recorded < calls else ""
    say(f"Imported {plural(len(runs), 'run')} with {plural(calls, 'call')}{left_out} into {out}.")
    if cases:
        shapes = (
            f"{len({*map(shape_of, chosen)})} of {plural(len({*map(shape_of, entries)}), 'shape')}"
        )
        say(f"Wrote {plural(len(chosen), 'case')}, of {shapes}, to {cases}.")
    if declared is None:
        say("Without --writes, effects are unknown, so only the logged order replays.")


def _defaults(tools: Any, writes: list[str] | None) -> dict[str, dict[str, Any]]:
    """Those that a wrapped call would put in its key."""
    with Sandbox() as box:
        box.wrap(tools, writes=writes)
    defaults: dict[str, dict[str, Any]] = {}
    for tool in session_of(box).tools.values():
        for name, value in tool.defaults.items():
            with suppress(UnstorableValue):
                session_of(box).coder.encode(value)
                defaults.setdefault(tool.name, {})[name] = value
    return defaults


def _instant(now: str) -> str:
    try:
        return _clock.normalize(now)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--now") from None


def _check_targets(targets: list[Path], logs: list[Path], force: bool) -> None:
    if targets[-1].resolve() in map(Path.resolve, targets[:-1]):
        raise TranscriptError(f"{targets[-1]} is the name of a run's file. Choose another --cases.")
    for path in filter(Path.exists, targets):
        if any(map(path.samefile, logs)):
            raise TranscriptError(f"Importing would overwrite {path}. Choose another place.")
        if not force:
            raise TranscriptError(f"{path} exists. Choose another place, or pass --force.")


def _write_cases(
    path: Path, cases: list[Entry], runs: Iterable[Transcript], settings: _Settings
) -> None:
    if not cases:
        raise TranscriptError("Nothing was imported. No run holds a user's turn to make a case of.")
    # A user may type what only another run's calls show to be a secret or personal.
    redactor = Redactor(settings.redact, settings.reveal)
    redactor.tree([[c.args, c.outcome and c.outcome.result] for run in runs for c in run.calls])
    for case in cases:
        turns = redactor.tree(case["input"]["turns"])
        case["input"] = {"message": turns[0], "turns": turns}
    _files.write(path, [_WRITERS[path.suffix.lower()](cases).encode(errors="backslashreplace")])


def _by_name(paths: list[Path], fields: list[str], settings: _Settings) -> dict[str, Transcript]:
    runs, taken, redactor = {}, set(), Redactor(settings.redact, settings.reveal)
    for path in paths:
        for label, run in _labelled(path, fields, redactor):
            name = re.sub(r"[^\w-]+", "_", label).encode()[:120].decode(errors="ignore") or "_"
            if settings.with_cases:  # so that a suite finds each case's cassette
                name = file_name(name).removesuffix(".jsonl")
            if name.casefold() in taken:
                raise TranscriptError(
                    f"Two runs would be named {name}, the second in {path}. Give --name fields "
                    "that tell them apart, or import the files into separate folders."
                )
            taken.add(name.casefold())
            runs[name] = run
    return runs


def _labelled(
    path: Path, fields: Sequence[str], redactor: Redactor
) -> Iterator[tuple[str, Transcript]]:
    runs = read_transcripts(path)
    stem = Path(re.sub(r"(?i)\.gz$", "", path.name)).stem
    for number, run in enumerate(runs, 1):
        if missing := [field for field in fields if field not in run.fields]:
            raise TranscriptError(
                f"{path}, run {number} has no field {missing[0]!r} for --name. "
                f"It has {', '.join(run.fields) or 'none'}."
            )
        if fields:
            values = redactor.tree({field: run.fields[field] for field in fields}).values()
            yield "-".join(map(str, values)), run
        else:
            yield (stem if len(runs) == 1 else f"{stem}-{number:0{len(str(len(runs)))}}"), run


def _check_tools(called: set[str], settings: _Settings) -> None:
    if not called:
        raise TranscriptError(f"No run holds a tool call. {SHAPES}")
    reads = [tool for tool in called if not settings.may_write(tool)]
    for pattern in settings.writes or ():
        if not any(matches(tool, pattern) for tool in called):
            # A misspelled write would pass for a read.
            close = get_close_matches(pattern, reads, 1)
            hint = f" Did you mean {close[0]}, which is imported as a read?" if close else ""
            message = f"--writes names {pattern}, which no run calls.{hint}"
            warnings.warn(message, SandboxWarning, stacklevel=2)


def _explained(name: str, *details: Any) -> tuple[_Imported, Entry | None]:
    try:
        return _play(name, *details)
    except SandboxError as error:
        options = (flag for text, flag in _OPTIONS.items() if text in str(error))
        hint = "".join(f" Here, that is {flag} FIELD." for flag in options)
        raise TranscriptError(f"Nothing was imported. In {name}: {error}{hint}") from None


def _play(
    name: str, transcript: Transcript, drafts: Path, out: Path, settings: _Settings
) -> tuple[_Imported, Entry | None]:
    """The trace gets every call. The cassette gets those whose state and outcome are known."""
    cassette, trace, said = (name + suffix for suffix in _SUFFIXES)
    calls = [_completed(call, settings) for call in transcript.calls]
    starts = [call.start for call in calls]
    steps = [
        _step(call, bisect_left(starts, call.end, later) - later, transcript.timed, settings)
        for later, call in enumerate(calls, 1)
    ]
    left_out, notes = _left_out(calls, steps, transcript.timed, settings)
    turns = [m.text for m in transcript.messages if m.role == "user" and settings.with_cases]
    recorded = [call for index, call in enumerate(calls) if index not in left_out]
    outcomes = (call.outcome for call in recorded if call.outcome)

    def answer(name: str, args: Any) -> Any:
        outcome = next(outcomes)
        if outcome.error is not None:
            raise outcome.error
        return outcome.result

    with Sandbox(
        drafts / cassette,
        mode="record",
        now=settings.now,
        redact=settings.redact,
        reveal=settings.reveal,
    ) as box:
        coder, redactor = session_of(box).coder, session_of(box).redactor
        # A key in a default is not the agent's, so any other matches it.
        redactor.arguments(coder.encode(settings.defaults), ambient=True)
        dispatch = box.wrap_dispatcher(answer, writes=settings.writes, ignore=settings.ignore)
        for call in recorded:
            with suppress(Exception):  # the sandbox raises its own errors again at exit
                dispatch(call.tool, call.args)
        # Before the exit, so that a secret named only in a left-out call leaves the cassette too.
        redactor.tree([coder.encode(calls[index].args) for index in left_out])
        last_word, *turns = redactor.tree([transcript.answer, *turns])
        Trace._of_run(lambda: steps, coder, redactor).save(drafts / trace)
    if (written := store.read(drafts / cassette)).header:
        lines = [structs.replace(line, imported=True) for line in written.lines]
        store.replace(written.path, written.header, lines)
    if last_word is not None:
        _files.write(drafts / said, [redactor.text(last_word).encode(errors="backslashreplace")])
    notes += ["it has no user's turn, so it gives no case"] * (settings.with_cases and not turns)
    notes = [*map(redactor.text, transcript.notes + notes)]
    spoken = None if last_word is None else out / said
    files = _Imported(name, out / cassette, out / trace, spoken, len(calls), len(recorded), notes)
    return files, case_of(name, redactor.tree(turns), steps, not left_out) if turns else None


def _completed(call: LoggedCall, settings: _Settings) -> LoggedCall:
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
    calls: list[LoggedCall], steps: list[Step], timed: bool, settings: _Settings
) -> tuple[set[int], list[str]]:
    left_out, notes = set[int](), []
    overlapping = _overlapping(steps) if settings.writes else ()  # else only their order replays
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


def _overlapping(steps: list[Step]) -> set[int]:
    """The calls that were under way at the same time as another call's write."""
    pairs = (
        (n, n + later) for n, step in enumerate(steps) for later in range(1, step.overlaps + 1)
    )
    return {one for pair in pairs for one, other in (pair, pair[::-1]) if steps[other].write}


def _step(call: LoggedCall, overlaps: int, timed: bool, settings: _Settings) -> Step:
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
        labels={UNLOGGED: True} if call.args is None or "*args" in call.args else {},
        write=settings.may_write(call.tool),
        overlaps=overlaps,
    )


def _status(outcome: Outcome, settings: _Settings) -> Status:
    result = outcome.result
    prefixed = isinstance(result, str) and result.startswith(settings.error_prefixes)
    if outcome.error is not None or prefixed or is_error(result):
        return "error"
    return "empty" if is_empty(result) else "ok"
