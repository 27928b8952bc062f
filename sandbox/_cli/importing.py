"""`sandbox import`: playing transcripts through a recording sandbox, as if they were real runs."""

import json
import re
import sys
import tempfile
import warnings
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
import yaml

from sandbox import _files
from sandbox._calls import Outcome, matches
from sandbox._cassette import store
from sandbox._cli import common
from sandbox._cli.common import CODE, AsJson, Many, option
from sandbox._clock import normalize
from sandbox._codec import ignore
from sandbox._core.sandbox import Sandbox, session_of
from sandbox._errors import SandboxError, SandboxWarning, UnstorableValue
from sandbox._redaction import Redactor
from sandbox._shapes import is_empty, is_error
from sandbox._text import plural
from sandbox._trace import Step, Trace
from sandbox._transcripts import UNLOGGED, read_transcripts
from sandbox._transcripts.formats import from_json
from sandbox._transcripts.pairing import SHAPES, LoggedCall, Transcript
from sandbox.suite._running.cassettes import file_name

Entry = dict[str, Any]  # a case, as a case file holds it

_FLAGS = [("Pseudonym(", "--pseudonym"), ("reveal=", "--reveal")]
_SUFFIXES = (".jsonl", ".trace.jsonl", ".answer.txt")
_YAML: Any = partial(yaml.safe_dump, sort_keys=False, allow_unicode=True)
_WRITERS: dict[str, Callable[[list[Entry]], str]] = {
    **dict.fromkeys([".yaml", ".yml"], _YAML),
    ".json": partial(json.dumps, indent=2, ensure_ascii=False),
    ".jsonl": lambda cases: "".join(json.dumps(case, ensure_ascii=False) + "\n" for case in cases),
}


@dataclass(frozen=True)
class _Settings(common.Recording):
    """What a transcript does not say."""

    tools: Annotated[str | None, option("The real tools, read for their defaults.", CODE)] = None
    error_prefix: Annotated[Many, option("What errors start with.", "TEXT")] = None
    parse_json: Annotated[bool, option("Store a result that is JSON text as its value.")] = False
    now: Annotated[str | None, option("The cassettes' clock.", "TIME", parser=normalize)] = None
    name: Annotated[Many, option("Name each run by these fields.", "FIELD,...")] = None
    cases: Annotated[Path | None, option("Also write a case for each run.", "FILE")] = None

    def may_write(self, tool: str) -> bool:
        return self.writes is None or matches(tool, *self.wrapping["writes"])

    def redactor(self) -> Redactor:
        return Redactor(*self.redaction.values())

    @cached_property
    def defaults(self) -> dict[str, dict[str, Any]]:
        """By tool, those that a wrapped call would put in its key."""
        with redirect_stdout(sys.stderr), Sandbox() as box:
            if self.tools:
                box.wrap(common.load(self.tools), writes=self.wrapping["writes"])
        defaults: dict[str, dict[str, Any]] = {}
        for tool in session_of(box).tools.values():
            for name, value in tool.defaults.items():
                with suppress(UnstorableValue):
                    session_of(box).coder.encode(value)
                    defaults.setdefault(tool.name, {})[name] = value
        return defaults


def import_(
    files: Annotated[list[Path], typer.Argument(help="JSON or JSON Lines, plain or .gz.")],
    out: Annotated[Path, option("The folder for each run's cassette and trace.")],
    settings: _Settings,
    sample: Annotated[int | None, option("Only N cases, covering every shape.", "N", min=1)] = None,
    force: Annotated[bool, option("Replace existing files.")] = False,
    as_json: AsJson = False,
) -> None:
    """Turn transcripts into cassettes, traces and cases.

    Reads the messages of OpenAI, Anthropic, Bedrock, Gemini, LangChain, pydantic-ai and Inspect,
    and the spans of OpenTelemetry, OpenInference and Langfuse.
    """
    if sample and not settings.cases:
        raise SandboxError("--sample samples the cases, so give --cases too.")
    if (cases := settings.cases) and cases.suffix.lower() not in _WRITERS:
        raise SandboxError(f"--cases must end in {', '.join(_WRITERS)}.")
    found = dict(_named(files, settings))
    calls = [call for run in found.values() for call in run.calls]
    _check_tools({call.tool for call in calls}, settings)
    targets = [out / f"{name}{suffix}" for name in found for suffix in _SUFFIXES]
    if cases and cases.resolve() in map(Path.resolve, targets):
        raise SandboxError(f"{cases} is the name of a run's file. Choose another --cases.")
    for path in filter(Path.exists, [*targets, *filter(None, [cases])]):
        if any(map(path.samefile, files)):
            raise SandboxError(f"Importing would overwrite {path}. Choose another place.")
        if not force:
            raise SandboxError(f"{path} exists. Choose another place, or pass --force.")
    # Nothing is written unless every run can be imported.
    with tempfile.TemporaryDirectory(prefix="tool-sandbox-") as drafts:
        runs = []
        for name, run in found.items():
            try:
                runs.append(_play(name, run, Path(drafts), out, settings))
            except SandboxError as error:
                hints = "".join(f" Here, that is {f} FIELD." for t, f in _FLAGS if t in str(error))
                raise SandboxError(f"Nothing was imported. In {name}: {error}{hints}") from None
        entries = [case for run in runs if (case := run.pop("case"))]
        chosen = _sample_of(entries, sample or len(entries))
        if cases:
            _write_cases(cases, chosen, calls, settings.redactor())
        for path in targets:
            if (draft := Path(drafts, path.name)).exists():
                _files.write(path, [draft.read_bytes()])
            else:
                path.unlink(missing_ok=True)  # an earlier import's answer
    recorded = sum(run["recorded"] for run in runs)
    notes = (f"{run['name']}: {note}" for run in runs for note in run["notes"])
    counts = f"{plural(len(runs), 'run')} with {plural(len(calls), 'call')}"
    counts += f" ({len(calls) - recorded:,} in traces only)" if recorded < len(calls) else ""
    lines: list[str] = [common.styled(note, fg="yellow") for note in notes]
    lines.append(f"Imported {counts} into {out}.")
    if cases:
        kept, every = (len({*map(_shape_of, each)}) for each in (chosen, entries))
        shapes = f"{kept} of {plural(every, 'shape')}"
        lines.append(f"Wrote {plural(len(chosen), 'case')}, of {shapes}, to {cases}.")
    if settings.writes is None:
        lines.append("Without --writes, effects are unknown, so only the logged order replays.")
    data = {"calls": len(calls), "recorded": recorded, "cases": len(chosen), "runs": runs}
    common.finish(as_json, data, *lines)


def _write_cases(path: Path, cases: list[Entry], calls: list[LoggedCall], rules: Redactor) -> None:
    if not cases:
        raise SandboxError("Nothing was imported. No run holds a user's turn to make a case of.")
    # A user may type what only another run's calls show to be a secret or personal.
    rules.tree([[call.args, call.outcome and call.outcome.result] for call in calls])
    for case in cases:
        turns = rules.tree(case["input"]["turns"])
        case["input"] = {"message": turns[0], "turns": turns}
    _files.write(path, [_WRITERS[path.suffix.lower()](cases).encode(errors="backslashreplace")])


def _named(paths: list[Path], settings: _Settings) -> Iterator[tuple[str, Transcript]]:
    fields, taken, redactor = common.names(settings.name), set(), settings.redactor()
    for path in paths:
        runs, stem = read_transcripts(path), Path(re.sub(r"(?i)\.gz$", "", path.name)).stem
        for number, run in enumerate(runs, 1):
            if missing := [field for field in fields if field not in run.fields]:
                raise SandboxError(
                    f"{path}, run {number} has no field {missing[0]!r} for --name. "
                    f"It has {', '.join(run.fields) or 'none'}."
                )
            values = redactor.tree({field: run.fields[field] for field in fields}).values()
            numbered = stem if len(runs) == 1 else f"{stem}-{number:0{len(str(len(runs)))}}"
            name = re.sub(r"[^\w-]+", "_", "-".join(map(str, values)) if fields else numbered)
            name = name.encode()[:120].decode(errors="ignore") or "_"
            if settings.cases:  # so that a suite finds each case's cassette
                name = file_name(name).removesuffix(".jsonl")
            if name.casefold() in taken:
                raise SandboxError(
                    f"Two runs would be named {name}, the second in {path}. Give --name fields "
                    "that tell them apart, or import the files into separate folders."
                )
            taken.add(name.casefold())
            yield name, run


def _check_tools(called: set[str], settings: _Settings) -> None:
    if not called:
        raise SandboxError(f"No run holds a tool call. {SHAPES}")
    reads = [tool for tool in called if not settings.may_write(tool)]
    for glob in common.names(settings.writes):
        if not any(matches(tool, glob) for tool in called):  # a misspelled write passes for a read
            close = get_close_matches(glob, reads, 1)
            hint = f" Did you mean {close[0]}, which is imported as a read?" if close else ""
            warnings.warn(f"--writes names {glob}, which no run calls.{hint}", SandboxWarning, 2)


def _play(name: str, run: Transcript, drafts: Path, out: Path, settings: _Settings) -> Any:
    """The trace gets every call. The cassette gets those whose state and outcome are known."""
    cassette, trace, said = (drafts / f"{name}{suffix}" for suffix in _SUFFIXES)
    starts = [call.start for call in run.calls]
    steps = [
        _step(call, bisect_left(starts, call.end, later) - later, run.timed, settings)
        for later, call in enumerate(run.calls, 1)
    ]
    recorded, notes = _recordable(run, steps, settings)
    turns = [m.text for m in run.messages if m.role == "user" and settings.cases]
    logged = iter(recorded.values())

    def answer(name: str, args: Any) -> Any:
        if (step := next(logged)).error is not None:
            raise step.error
        return step.result

    with Sandbox(cassette, mode="record", now=settings.now, **settings.redaction) as box:
        coder, redactor = session_of(box).coder, session_of(box).redactor
        # A key in a default is not the agent's, so any other matches it.
        redactor.arguments(coder.encode(settings.defaults), ambient=True)
        dispatch = box.wrap_dispatcher(answer, **settings.wrapping)
        for index, step in recorded.items():
            with suppress(Exception):  # the sandbox raises its own errors again at exit
                dispatch(step.tool, run.calls[index].args)
        # Before the exit, so that a secret named only in a left-out call leaves the cassette too.
        redactor.tree([coder.encode(c.args) for n, c in enumerate(run.calls) if n not in recorded])
        last_word, *turns = redactor.tree([run.answer, *turns])
        Trace._of_run(lambda: steps, coder, redactor).save(trace)
    if (written := store.read(cassette)).header:
        lines = [msgspec.structs.replace(line, imported=True) for line in written.lines]
        store.replace(cassette, written.header, lines)
    if last_word is not None:
        _files.write(said, [redactor.text(last_word).encode(errors="backslashreplace")])
    notes += ["it has no user's turn, so it gives no case"] if settings.cases and not turns else []
    return {
        "name": name,
        "cassette": out / cassette.name,
        "trace": out / trace.name,
        "answer": None if last_word is None else out / said.name,
        "calls": len(steps),
        "recorded": len(recorded),
        "notes": [*map(redactor.text, run.notes + notes)],
        "case": turns and _case_of(name, redactor.tree(turns), steps, len(recorded) == len(steps)),
    }


def _step(call: LoggedCall, overlaps: int, timed: bool, settings: _Settings) -> Step:
    """The call as the tool itself got it and answered it."""
    hidden = sorted(filter(settings.may_write, call.inner))
    if hidden and not settings.may_write(call.tool):
        raise SandboxError(f"{call.tool} calls {hidden[0]}, a write. Add it to --writes too.")
    if call.args is not None:
        call.args |= settings.defaults.get(call.tool, {}) | call.args
    # A span would have said if it failed.
    lacking = None if timed else RuntimeError("The transcript holds no result for this call.")
    outcome = call.outcome or Outcome(error=lacking)
    result = outcome.result = from_json(outcome.result) if settings.parse_json else outcome.result
    prefixed = isinstance(result, str) and result.startswith(tuple(settings.error_prefix or ()))
    failed = outcome.error is not None or prefixed or is_error(result)
    return Step(
        tool=call.tool,
        args=ignore.without(call.args or {}, ignore.paths(settings.wrapping["ignore"])),
        result=result,
        error=outcome.error,
        status="error" if failed else "empty" if call.outcome and is_empty(result) else "ok",
        seconds=(call.end - call.start) / 1e9 if timed else 0.0,
        labels={UNLOGGED: True} if call.args is None or "*args" in call.args else {},
        write=settings.may_write(call.tool),
        overlaps=overlaps,
    )


def _recordable(
    run: Transcript, steps: list[Step], settings: _Settings
) -> tuple[dict[int, Step], list[str]]:
    """The steps that the cassette can hold, by their place, and a note on each doubt."""
    pairs = ((n, n + 1 + later) for n, step in enumerate(steps) for later in range(step.overlaps))
    beside_a_write = {a for pair in pairs for a, b in (pair, pair[::-1]) if steps[b].write}
    recorded, notes = {}, []
    for index, (call, step) in enumerate(zip(run.calls, steps, strict=True)):
        label = f"call {index + 1}, {call.tool},"
        overlaps = settings.writes and index in beside_a_write  # else only their order replays
        lacks = "arguments" if call.args is None else "result" if call.outcome is None else ""
        why = f"has no logged {lacks}" if lacks else "overlapped a write"
        if not (lacks or (overlaps and run.timed)):
            recorded[index] = step
            if overlaps:
                notes.append(f"{label} shares a turn with a write; their logged order is assumed")
        elif step.write:
            notes.append(f"{label} {why} and may have written, so the cassette ends before it")
            break
        else:
            notes.append(f"{label} {why}, so it is in the trace but not the cassette")
    return recorded, notes


def _case_of(name: str, turns: list[str], steps: Sequence[Step], is_whole: bool) -> Entry:
    """Its second tag is its shape: the tools that wrote, or else those that read."""
    writes = [step.tool for step in steps if step.write]
    tools = list(dict.fromkeys(writes or (step.tool for step in steps)))
    kind = "writes" if writes else "reads"
    tags = [kind, f"{kind}:{'+'.join(sorted(tools)) or 'nothing'}"]
    tags += ["error"] if any(step.status == "error" for step in steps) else []
    return {
        "id": name,
        "input": {"message": turns[0], "turns": turns},
        "expected": {"must_call_tools": tools} if tools else {"must_not_call_tools": ["*"]},
        "tags": tags if is_whole else [*tags, "incomplete"],
    }


def _shape_of(case: Entry) -> str:
    return str(case["tags"][1])


def _sample_of(cases: list[Entry], size: int) -> list[Entry]:
    """One of each shape, then the runs with an error, then the rest in proportion to its shape."""
    sizes, places, covered = Counter(map(_shape_of, cases)), Counter[str](), set[str]()
    ranks = {}
    # Where there is no room for every shape, each tool that writes still gets one.
    for case in sorted(cases, key=_preference):
        shape, tools = _shape_of(case), case["expected"].get("must_call_tools", ())
        is_new = "writes" in case["tags"] and not covered.issuperset(tools)
        covered.update(tools)
        later = places[shape] > 0
        is_urgent = "error" in case["tags"] if later else is_new
        ranks[case["id"]] = later, not is_urgent, (places[shape] + 0.5) / sizes[shape]
        places[shape] += 1
    taken = set(sorted(ranks, key=ranks.__getitem__)[:size])
    return [case for case in cases if case["id"] in taken]


def _preference(case: Entry) -> tuple[Any, ...]:
    tags = case["tags"]
    return "reads" in tags, -_shape_of(case).count("+"), "incomplete" in tags, "error" not in tags
