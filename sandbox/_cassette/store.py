"""A cassette on disk: reading it, journalling a run's calls beside it, and saving them into it."""

import os
import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache
from itertools import count, islice
from operator import itemgetter
from pathlib import Path

import msgspec
from msgspec import Raw, structs

from sandbox import _files
from sandbox._cassette.format import CASSETTE, Cassette, CassetteHeader, Line
from sandbox._cassette.merge import merge
from sandbox._errors import CassetteError, SandboxWarning
from sandbox._redaction import Redactor
from sandbox._redaction.placeholders import needs_its_value
from sandbox._watch.code import Code

# Each new secret costs a pass over the earlier calls, so past this many they wait for the exit.
_PROMPT_PASSES = 32
_MATCHED = ("args", "vary", "bound")
_JOURNAL = re.compile(r"\.[0-9a-f]{8}\.partial")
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


@lru_cache(maxsize=32)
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
    if any(map(_files.exists, islice(_journals(path), 8))) and (partials := abandoned(path)):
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
            _files.check_kind(path, CASSETTE)
            ready.move_to(path)
        else:
            _write(path, header, lines)
    for partial in abandoned(path):
        _files.remove(partial)


def extend(path: Path, header: CassetteHeader, lines: Sequence[Line]) -> int:
    """Merge `lines` into the file as it is now, and count those that were new."""
    with _files.locked(path, CassetteError):
        if not (held := read(path)).fits(header):
            raise CassetteError(
                f"{path} was recorded with another seed or clock than these calls, so they can't "
                "join it. Delete the cassette first if they should replace it."
            )
        merged, dropped = merge(held.lines, lines)
        if merged != held.lines:
            _write(path, held.header or header, merged, header)
    _warn_of_dropped(path, dropped, "new")
    return len(merged) - len(held.lines)


def replace_share(path: Path, header: CassetteHeader, lines: Sequence[Line], test: str) -> None:
    """Replace one test's calls in a cassette that other tests may use too."""
    ours = [structs.replace(line, tests=(test,)) for line in lines]
    with _files.locked(path, CassetteError):
        held = read(path)
        others = [
            structs.replace(line, tests=tuple(name for name in line.tests if name != test))
            for line in held.lines
            if line.tests != (test,)
        ]
        merged, dropped = merge(ours, others) if held.fits(header) else (ours, others)
        _write(path, header, merged, held.header)
    _warn_of_dropped(path, dropped, "older")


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
        if (held := read(old.path)).lines != old.lines and held.fits(header):
            before = set(map(CASSETTE.line, old.lines))
            lines, _ = merge(lines, (n for n in held.lines if CASSETTE.line(n) not in before))
        _write(old.path, header, lines, held.header, old.header)


def _write(
    path: Path, header: CassetteHeader, lines: Sequence[Line], *others: CassetteHeader | None
) -> None:
    _files.write_lines(path, CASSETTE, header.for_lines(lines, *others), lines)


def recover(path: Path) -> int:
    """Merge each abandoned journal into its cassette, and count the calls added."""
    added = 0
    for partial in reversed(abandoned(path)):
        if (found := read(partial, partial=True)).header:
            added += extend(path, found.header, found.lines)
        _files.remove(partial)
    return added


def abandoned(cassette: Path) -> list[Path]:
    """The journals of runs that are over, oldest first."""
    found, ours = [], cassette.name
    with suppress(OSError, CassetteError):  # no folder yet, or a read-only one
        for name in _files.names_in(cassette.parent):
            if name.startswith(ours) and _JOURNAL.fullmatch(name, len(ours)):
                with _files.locked(
                    path := cassette.with_name(name), CassetteError, wait=False
                ) as free:
                    found += [path] if free and _files.exists(path) else []
    return sorted(found, key=_files.version)


def _journals(cassette: Path) -> Iterator[str]:
    """A run takes the first of these names that is free."""
    return (f"{cassette}.{number:08x}.partial" for number in count())


def _warn_of_dropped(path: Path, dropped: list[Line], age: str) -> None:
    if dropped:
        warnings.warn(
            f"{path}: two recordings of {dropped[0].tool} disagree, so {len(dropped)} {age} "
            "call(s) were left out and a replay of them may miss. Make the tool repeatable "
            "(now=), or use separate cassettes.",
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
        self.path, self.header, self.new = path, header, 0
        self._redactor, self._learned, self._passes = redactor, redactor.learned, 0
        self._tests = (test,) if test else ()
        self._lines: list[tuple[int, bool, Line]] = []  # each with its order, and whether it is new
        self._file: _files.Appender | None = None
        self._held = ExitStack()  # the file's lock, which tells other runs that this one is alive
        self._lock = threading.Lock()
        self._closed = False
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
            self._lines.append((order, new, line))
            self.new += new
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
            return self._in_order()

    def replace_cassette(self) -> None:
        replace(self.path, self.header, self.finish(), self._file if self._is_final else None)

    def close(self, *, saved: bool) -> None:
        with self._held:
            if self._file:
                self._file.close(sync=not saved)
                if saved:
                    _files.remove(self._file.path)

    def _in_order(self) -> list[Line]:
        self._lines.sort(key=itemgetter(0))
        return [line for _, _, line in self._lines]

    def _start_file(self) -> None:
        """Or write it anew."""
        free = filter(self._claim, map(Path, _journals(self.path)))
        path, lines = self._file.path if self._file else next(free), self._in_order()
        texts = [CASSETTE.header(self.header.for_lines(lines)), *map(CASSETTE.line, lines)]
        _files.write(path, texts, CassetteError, sync=False)
        if self._file:
            self._file.close(sync=False)
        self._file, self._is_final = _files.Appender(path, CassetteError), True

    def _claim(self, path: Path) -> bool:
        self._held.close()  # the name before, which was taken
        had = self._held.enter_context(_files.locked(path, CassetteError, wait=False))
        return had and not _files.exists(path)

    def _redact_again(self) -> bool:
        """Take newly learned secrets out of the new calls, and tell whether there were any."""
        redactor, before = self._redactor, list(self._lines)
        self._learned, self._passes = redactor.learned, self._passes + 1
        for index, (order, is_new, old) in enumerate(before):
            line = old
            for name in (*_MATCHED, *old.parts(), "edits", "requests") if is_new else ():
                if (raw := bytes(getattr(old, name))) and (new := redactor.again(raw)) != raw:
                    new = redactor.with_digests(new, raw) if name in _MATCHED else new
                    line = structs.replace(line, **{name: Raw(new)})
                    self._lines[index] = order, is_new, line
            if line.args != old.args and needs_its_value(bytes(line.args), bytes(old.args)):
                warnings.warn(
                    f"An argument of {line.tool} held a value that only later proved secret. It "
                    "is redacted, so replay will miss that call. Name it with Secret(name, value).",
                    SandboxWarning,
                    stacklevel=2,
                )
        return self._lines != before
