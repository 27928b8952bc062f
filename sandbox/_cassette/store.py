"""A cassette on disk: reading it, journalling a run's calls beside it, and saving them into it."""

import functools
import itertools
import os
import re
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from operator import itemgetter
from pathlib import Path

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


def read(path: Path, *, partial: bool = False) -> Cassette:
    """A missing or empty file gives a cassette with no header; a damaged one raises."""
    cassette = Cassette(path, partial=partial)
    cassette.header = _files.read_lines(path, CASSETTE, CassetteHeader, cassette.add, torn=partial)
    return cassette


def read_cached(path: Path) -> Cassette:
    """For a suite, whose trials open one file again and again."""
    try:
        found = path.stat()
    except OSError:
        return read(path)
    return _read_version(path, (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))


@functools.lru_cache(maxsize=32)
def _read_version(path: Path, version: object) -> Cassette:
    return read(path)


def read_existing(path: str | os.PathLike[str]) -> Cassette:
    cassette = read(Path(path))
    if cassette.header is None:
        raise CassetteError(f"There is no cassette at {path}. Check the path, or record it first.")
    return cassette


def load(path: Path, mode: str, *, cached: bool = False) -> Cassette:
    """For a run. It is read even to record over it, so that a damaged file is never overwritten."""
    cassette = (read_cached if cached else read)(path)
    if mode not in ("replay", "live"):
        _files.check_writable(path, CASSETTE)
    # Listing a large folder would cost more than the rest of a short run.
    if any(each.exists() for each in itertools.islice(_journals(path), 8)) and (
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


def replace(path: Path, header: CassetteHeader, lines: Sequence[Line]) -> None:
    with _files.locked(path, CassetteError):
        _write(path, header, lines)
    for partial in abandoned(path):
        partial.unlink(missing_ok=True)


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
        partial.unlink(missing_ok=True)
    return added


def abandoned(cassette: Path) -> list[Path]:
    """The journals of runs that are over, oldest first."""
    pattern = re.compile(rf"{re.escape(cassette.name)}\.[0-9a-f]{{8}}\.partial")
    found = []
    with suppress(OSError, CassetteError):  # no folder yet, or a read-only one
        for name in filter(pattern.fullmatch, os.listdir(cassette.parent)):  # noqa: PTH208
            path = cassette.with_name(name)
            with _files.locked(path, CassetteError, wait=False) as free, suppress(OSError):
                if free:
                    found.append((path.stat().st_mtime_ns, path))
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
        self._outdated = False  # the file must be written anew

    def name_code(self, name: str | None, code: Code | None) -> None:
        """Call it before adding a line with that `code`, so that the header on disk holds it."""
        if name and code and name not in self.header.code:
            with self._lock:
                self.header = structs.replace(self.header, code={**self.header.code, name: code})
                self._outdated = True

    def add(self, order: int, line: Line, *, new: bool) -> None:
        """Keep a call. Once there is a new one, all are on disk when this returns."""
        if self._tests:
            line = structs.replace(line, tests=self._tests)
        text = CASSETTE.line(line) if new or self._file else b""
        with self._lock:
            if self._closed:
                return
            self._lines.append((order, line))
            self.new += new
            if not new:
                self._served.add(order)
            spoiled = self._passes < _PROMPT_PASSES and self._redact_again()
            if self._file and not (spoiled or self._outdated):
                self._file.append(text or CASSETTE.line(line))
            elif self.new:
                self._start_file(line for _, line in self._lines)

    def finish(self) -> list[Line]:
        """Stop recording, and give the calls in the order that they began."""
        with self._lock:
            self._closed = True
            if self._redact_again() and self._file:
                self._start_file(line for _, line in self._lines)
            return [line for _, line in sorted(self._lines, key=itemgetter(0))]

    def close(self, *, saved: bool) -> None:
        with self._held:
            if self._file:
                self._file.close(sync=not saved)
                if saved:
                    self._file.path.unlink(missing_ok=True)

    def _start_file(self, lines: Iterable[Line]) -> None:
        """Or write it anew."""
        path = self._file.path if self._file else next(filter(self._claim, _journals(self.path)))
        texts = [CASSETTE.header(self.header), *map(CASSETTE.line, lines)]
        _files.write(path, texts, CassetteError, sync=False)
        if self._file:
            self._file.close(sync=False)
        self._file, self._outdated = _files.Appender(path, CassetteError), False

    def _claim(self, path: Path) -> bool:
        with ExitStack() as stack:
            free = stack.enter_context(_files.locked(path, CassetteError, wait=False))
            if free := free and not path.exists():
                self._held.enter_context(stack.pop_all())
            return free

    def _redact_again(self) -> bool:
        """Take newly learned secrets out of earlier calls, and tell whether there were any."""
        if self._learned == self._redactor.learned:
            return False
        self._learned = self._redactor.learned
        self._passes += 1
        changed = False
        for index, (order, line) in enumerate(self._lines):
            if order in self._served:
                continue
            parts = {"args": line.args, "vary": line.vary, **line.parts()}
            redacted = {n: Raw(self._redactor.json(bytes(raw))) for n, raw in parts.items() if raw}
            if any(raw != parts[name] for name, raw in redacted.items()):
                self._lines[index] = (order, structs.replace(line, **redacted))
                changed = True
            if needs_its_value(bytes(line.args), bytes(redacted["args"])):
                warnings.warn(
                    f"An argument of {line.tool} held a value that only later proved secret. It "
                    "is redacted, so replay will miss that call. Name it with Secret(name, value).",
                    SandboxWarning,
                    stacklevel=2,
                )
        return changed
