"""A cassette on disk: reading it, journalling a run's calls beside it, and saving them into it."""

import functools
import itertools
import os
import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from operator import itemgetter
from pathlib import Path

import msgspec
from msgspec import Raw, structs

from sandbox import _files
from sandbox._cassette.format import CASSETTE, Cassette, CassetteHeader, Line
from sandbox._cassette.merge import Merged, merge, release
from sandbox._errors import CassetteError, SandboxWarning
from sandbox._redaction import Redactor
from sandbox._redaction.placeholders import needs_its_value
from sandbox._watch.code import Code

# Each new secret costs a pass over the earlier calls, so past this many they wait for the exit.
_PROMPT_PASSES = 32
_MATCHED = ("args", "vary", "bound")
_SOURCE = b'{"source":'  # begins a journal's line whose code came too late for the header


def read(path: Path, *, partial: bool = False) -> Cassette:
    """A missing or empty file gives a cassette with no header; a damaged one raises."""
    cassette, code = Cassette(path, partial=partial), dict[str, Code]()

    def add_from_journal(text: bytes, number: int) -> None:
        if text.startswith(_SOURCE):
            fields = msgspec.json.decode(text, type=dict[str, Raw])
            code.update(msgspec.json.decode(fields.pop("source"), type=dict[str, Code]))
            text = msgspec.json.encode(fields)
        cassette.add(text, number)

    add = add_from_journal if partial else cassette.add
    header = _files.read_lines(path, CASSETTE, CassetteHeader, add, torn=partial)
    cassette.header = header and structs.replace(header, code=header.code | code)
    return cassette


@functools.lru_cache(maxsize=32)
def _read_version(path: Path, version: object) -> Cassette:
    """For a suite, whose trials open one file again and again."""
    return read(path)


def read_existing(path: str | os.PathLike[str]) -> Cassette:
    cassette = read(Path(path))
    if cassette.header is None:
        raise CassetteError(f"There is no cassette at {path}. Check the path, or record it first.")
    return cassette


def load(path: Path, mode: str, *, cached: bool = False) -> Cassette:
    """For a run. It is read even to record over it, so that a damaged file is never overwritten."""
    cassette = _read_version(path, _files.version(path)) if cached else read(path)
    if mode not in ("replay", "live"):
        _files.check_writable(path, CASSETTE)
    # Listing a large folder would cost more than the rest of a short run.
    if any(map(_files.exists, itertools.islice(_journals(path), 8))) and (
        partials := abandoned(path)
    ):
        otherwise = "a clean recording discards it" if mode == "record" else "delete that file"
        warnings.warn(
            f"An earlier run did not finish, and left its calls in {partials[-1]}. "
            f"`sandbox recover {path}` adds them to the cassette; or else {otherwise}.",
            SandboxWarning,
            stacklevel=4,
        )
    return cassette


def replace(
    path: Path, header: CassetteHeader, lines: Sequence[Line], ready: _files.Appender | None = None
) -> None:
    """`ready` is a file that holds just these lines already."""
    with _files.locked(path, CassetteError):
        if ready:
            _files.check_writable(path, CASSETTE)
            ready.move_to(path)
        else:
            _write(path, header, lines)
    for partial in abandoned(path):
        _files.remove(partial)


def extend(path: Path, header: CassetteHeader, lines: Sequence[Line]) -> int:
    """Merge `lines` into the file as it is now, and count those that were new."""
    with _files.locked(path, CassetteError):
        current = read(path)
        if current.header and not current.header.fits(header):
            raise CassetteError(
                f"{path} was recorded with another seed or clock than these calls, so they can't "
                "join it. Delete the cassette first if they should replace it."
            )
        merged = merge(current.lines, lines)
        if merged.lines != current.lines:
            _write(path, current.header or header, merged.lines, header)
    _warn_of_dropped(path, merged, "new")
    return len(merged.lines) - len(current.lines)


def replace_share(path: Path, header: CassetteHeader, lines: Sequence[Line], test: str) -> None:
    """Replace one test's calls in a cassette that other tests may use too."""
    lines = [structs.replace(line, tests=(test,)) for line in lines]
    with _files.locked(path, CassetteError):
        current = read(path)
        others = release(current.lines, test)
        fits = current.header is None or current.header.fits(header)
        merged = merge(lines, others) if fits else Merged(list(lines), others)
        _write(path, header, merged.lines, current.header)
    _warn_of_dropped(path, merged, "older")


def attribute(path: Path, test: str) -> None:
    """Mark the lines that are nobody's as `test`'s, so that recording it again replaces them."""
    with _files.locked(path, CassetteError):
        held = read(path)
        if held.header and not all(line.tests for line in held.lines):
            lines = [structs.replace(line, tests=line.tests or (test,)) for line in held.lines]
            _write(path, held.header, lines)


def renew(old: Cassette, header: CassetteHeader, lines: Sequence[Line]) -> None:
    """Replace what `old` held, keeping what another run has added since under the same header."""
    with _files.locked(old.path, CassetteError):
        current = read(old.path)
        if current.lines != old.lines and current.header and current.header.fits(header):
            before = set(map(CASSETTE.line, old.lines))
            lines = merge(lines, (n for n in current.lines if CASSETTE.line(n) not in before)).lines
        _write(old.path, header, lines, current.header, old.header)


def _write(
    path: Path, header: CassetteHeader, lines: Sequence[Line], *others: CassetteHeader | None
) -> None:
    _files.write_lines(path, CASSETTE, header.for_lines(lines, *others), lines)


def recover(path: Path) -> int:
    """Merge each abandoned journal into its cassette, and count the calls added."""
    added = 0
    for partial in reversed(abandoned(path)):
        found = read(partial, partial=True)
        if found.header:
            added += extend(path, found.header, found.lines)
        _files.remove(partial)
    return added


def abandoned(cassette: Path) -> list[Path]:
    """The journals of runs that are over, oldest first."""
    pattern = re.compile(rf"{re.escape(cassette.name)}\.[0-9a-f]{{8}}\.partial")
    found = []
    with suppress(OSError, CassetteError):  # no folder yet, or a read-only one
        for name in filter(pattern.fullmatch, _files.names_in(cassette.parent)):
            path = cassette.with_name(name)
            with _files.locked(path, CassetteError, wait=False) as free:
                if free and (version := _files.version(path)):
                    found.append((version, path))
    return [path for _, path in sorted(found)]


def _journals(cassette: Path) -> Iterator[Path]:
    """A run takes the first of these names that is free."""
    return (cassette.with_name(f"{cassette.name}.{n:08x}.partial") for n in itertools.count())


def _warn_of_dropped(path: Path, merged: Merged, age: str) -> None:
    if merged.dropped:
        warnings.warn(
            f"{path}: two recordings of {merged.dropped[0].tool} disagree, so "
            f"{len(merged.dropped)} {age} call(s) were left out and a replay of them may miss. "
            "Make the tool repeatable (now=), or use separate cassettes.",
            SandboxWarning,
            stacklevel=3,
        )


class Journal:
    """One run's calls, kept in a `.partial` file beside the cassette until they are saved.

    It holds served calls as well as new ones, so that it can be merged into any cassette.
    """

    def __init__(
        self, path: Path, header: CassetteHeader, redactor: Redactor, test: str | None
    ) -> None:
        self.path = path
        self.header = header
        self.new = 0
        self._redactor = redactor
        self._tests = (test,) if test else ()
        self._lines: list[tuple[int, Line]] = []
        self._file: _files.Appender | None = None
        self._held = ExitStack()  # the file's lock, which tells other runs that this one is alive
        self._lock = threading.Lock()
        self._closed = False
        self._learned = redactor.learned
        self._passes = 0
        self._served: set[int] = set()  # these are in the cassette already, and must stay alike
        self._is_final = False  # the file is just what the cassette would be

    def add(self, order: int, line: Line, code: Code | None, *, new: bool = True) -> None:
        """Keep a call, and the `code` that it names. Once there is a new call, all are on disk."""
        if self._tests:
            line = structs.replace(line, tests=self._tests)
        text = CASSETTE.line(line) if new or self._file else b""
        with self._lock:
            if self._closed:
                return
            final, self._is_final = self._is_final and order > self._lines[-1][0], False
            if code and line.code and line.code not in self.header.code:
                known = {**self.header.code, line.code: code}
                self.header, final = structs.replace(self.header, code=known), False
                text = text and _SOURCE + msgspec.json.encode({line.code: code}) + b"," + text[1:]
            self._lines.append((order, line))
            self.new += new
            if not new:
                self._served.add(order)
            learned = self._learned != self._redactor.learned
            spoiled = learned and self._passes < _PROMPT_PASSES and self._redact_again()
            if self._file and not spoiled:
                self._file.append(text or CASSETTE.line(line))
                self._is_final = final
            elif self.new:
                self._start_file()

    def finish(self) -> list[Line]:
        """Stop recording, and give the calls in the order that they began."""
        with self._lock:
            self._closed = True
            if self._learned != self._redactor.learned and self._redact_again() and self._file:
                self._start_file()
            return [line for _, line in sorted(self._lines, key=itemgetter(0))]

    def replace_cassette(self) -> None:
        replace(self.path, self.header, self.finish(), self._file if self._is_final else None)

    def close(self, *, saved: bool) -> None:
        with self._held:
            if self._file:
                self._file.close(sync=not saved)
                if saved:
                    _files.remove(self._file.path)

    def _start_file(self) -> None:
        """Or write it anew."""
        path = self._file.path if self._file else next(filter(self._claim, _journals(self.path)))
        self._lines.sort(key=itemgetter(0))
        lines = [line for _, line in self._lines]
        texts = [CASSETTE.header(self.header.for_lines(lines)), *map(CASSETTE.line, lines)]
        _files.write(path, texts, CassetteError, sync=False)
        if self._file:
            self._file.close(sync=False)
        self._file, self._is_final = _files.Appender(path, CassetteError), True

    def _claim(self, path: Path) -> bool:
        with ExitStack() as stack:
            free = stack.enter_context(_files.locked(path, CassetteError, wait=False))
            if free := free and not _files.exists(path):
                self._held.enter_context(stack.pop_all())
            return free

    def _redact_again(self) -> bool:
        """Take newly learned secrets out of earlier calls, and tell whether there were any."""
        self._learned = self._redactor.learned
        self._passes += 1
        changed = False
        for index, (order, line) in enumerate(self._lines):
            if order in self._served:
                continue
            changes = {}
            for name in (*_MATCHED, *line.parts(), "edits", "requests"):
                raw = bytes(getattr(line, name))
                if raw and (new := self._redactor.again(raw)) != raw:
                    matched = name in _MATCHED
                    changes[name] = Raw(self._redactor.with_digests(new, raw) if matched else new)
            if changes:
                self._lines[index] = (order, structs.replace(line, **changes))
                changed = True
            if "args" in changes and needs_its_value(bytes(changes["args"]), bytes(line.args)):
                warnings.warn(
                    f"An argument of {line.tool} held a value that only later proved secret. It "
                    "is redacted, so replay will miss that call. Name it with Secret(name, value).",
                    SandboxWarning,
                    stacklevel=2,
                )
        return changed
