"""Naming each run of some files, and writing all their cassettes and traces or none."""

import re
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path

from sandbox._errors import SandboxError, SandboxWarning
from sandbox._redaction import Redactor
from sandbox._transcripts.files import read_transcripts
from sandbox._transcripts.playing import Settings, play
from sandbox._transcripts.transcript import Transcript, TranscriptError

_SUFFIXES = (".jsonl", ".trace.jsonl", ".answer.txt")


@dataclass(frozen=True, slots=True)
class Imported:
    """One run's files. Of its `calls`, all are in the trace and `recorded` in the cassette."""

    name: str
    cassette: Path
    trace: Path
    answer: Path | None
    calls: int
    recorded: int
    notes: list[str]


def import_transcripts(
    paths: Sequence[Path],
    out: Path,
    settings: Settings,
    *,
    name_by: Sequence[str] = (),
    force: bool = False,
) -> list[Imported]:
    runs = _by_name(paths, name_by, Redactor(settings.redact))
    _check_tools({call.tool for run in runs.values() for call in run.calls}, settings)
    targets = [out / f"{name}{suffix}" for name in runs for suffix in _SUFFIXES]
    for target in filter(Path.exists, targets):
        if any(map(target.samefile, paths)):
            raise TranscriptError(f"Importing would overwrite {target}. Choose another --out.")
        if not force:
            raise TranscriptError(f"{target} exists. Choose another --out, or pass --force.")
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out, prefix=".import-") as folder:
        drafts = Path(folder)
        imported = [_write(name, run, drafts, out, settings) for name, run in runs.items()]
        for target in targets:
            if (draft := drafts / target.name).exists():
                draft.replace(target)
            else:
                target.unlink(missing_ok=True)  # an earlier import's answer
    return imported


def _write(name: str, run: Transcript, drafts: Path, out: Path, settings: Settings) -> Imported:
    cassette, trace, answer = (name + suffix for suffix in _SUFFIXES)
    try:
        played = play(run, drafts / cassette, drafts / trace, settings)
    except SandboxError as error:
        hint = " Here, that is --pseudonym FIELD." if "Pseudonym(" in str(error) else ""
        raise TranscriptError(f"Nothing was imported. In {name}: {error}{hint}") from None
    if played.answer is not None:
        (drafts / answer).write_bytes(played.answer.encode(errors="backslashreplace"))
    return Imported(
        name=name,
        cassette=out / cassette,
        trace=out / trace,
        answer=None if played.answer is None else out / answer,
        calls=len(run.calls),
        recorded=played.recorded,
        notes=played.notes,
    )


def _by_name(
    paths: Sequence[Path], fields: Sequence[str], redactor: Redactor
) -> dict[str, Transcript]:
    runs, taken = {}, set()
    for path in paths:
        for label, run in _labelled(path, fields, redactor):
            name = re.sub(r"[^\w-]+", "_", label).encode()[:120].decode(errors="ignore") or "_"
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


def _check_tools(called: set[str], settings: Settings) -> None:
    if not called:
        raise TranscriptError(
            "No run holds a tool call. docs/import.md lists the shapes that can be imported."
        )
    reads = [tool for tool in called if not settings.may_write(tool)]
    for pattern in settings.writes or ():
        if not any(tool == pattern or fnmatchcase(tool, pattern) for tool in called):
            # A misspelled write would pass for a read.
            close = get_close_matches(pattern, reads, 1)
            hint = f" Did you mean {close[0]}, which is imported as a read?" if close else ""
            message = f"--writes names {pattern}, which no run calls.{hint}"
            warnings.warn(message, SandboxWarning, stacklevel=2)
