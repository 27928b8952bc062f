"""One run's calls, on their way to a cassette."""

import threading
import warnings
from operator import itemgetter
from pathlib import Path

from msgspec import Raw
from msgspec.structs import replace

from sandbox._cassette.format import Header, Line, render
from sandbox._cassette.journal import Journal
from sandbox._errors import SandboxWarning
from sandbox._redaction import Redactor

# Each new secret costs a pass over the earlier calls, so past this many they wait for the exit.
_PROMPT_PASSES = 32


class Recording:
    """Holds served calls as well as new ones, so that it can be merged into any cassette."""

    def __init__(self, path: Path, header: Header, redactor: Redactor, test: str | None) -> None:
        self.path = path
        self.header = header
        self.new = 0
        self._redactor = redactor
        self._tests = (test,) if test else ()
        self._lines: list[tuple[int, Line]] = []
        self._journal: Journal | None = None
        self._lock = threading.Lock()
        self._closed = False
        self._learned = redactor.learned
        self._passes = 0

    def add(self, order: int, line: Line, *, new: bool) -> None:
        """Keep a call. Once there is a new one, all are on disk when this returns."""
        if self._tests:
            line = replace(line, tests=self._tests)
        text = render(line) if new or self._journal else b""
        with self._lock:
            if self._closed:
                return
            self._lines.append((order, line))
            self.new += new
            spoiled = self._passes < _PROMPT_PASSES and self._redact_again()
            if self._journal and not spoiled:
                self._journal.append(text or render(line))
            elif self.new:
                self._start_journal()

    def finish(self) -> list[Line]:
        """Stop recording, and give the calls in the order that they began."""
        with self._lock:
            self._closed = True
            if self._redact_again() and self._journal:
                self._start_journal()
            return [line for _, line in sorted(self._lines, key=itemgetter(0))]

    def close(self, *, saved: bool) -> None:
        if self._journal:
            self._journal.close(keep=not saved)

    def _start_journal(self) -> None:
        old, self._journal = self._journal, Journal(self.path)
        texts = (render(line) for _, line in self._lines)
        self._journal.append(b"".join([render(self.header), *texts]))
        if old:
            old.close(keep=False)

    def _redact_again(self) -> bool:
        """Take newly learned secrets out of earlier calls, and tell whether there were any."""
        if self._learned == self._redactor.learned:
            return False
        self._learned = self._redactor.learned
        self._passes += 1
        changed = False
        for index, (order, line) in enumerate(self._lines):
            parts = {"args": line.args, "vary": line.vary, **line.parts()}
            redacted = {n: Raw(self._redactor.json(bytes(raw))) for n, raw in parts.items() if raw}
            if any(raw != parts[name] for name, raw in redacted.items()):
                self._lines[index] = (order, replace(line, **redacted))
                changed = True
            if redacted["args"] != line.args:
                warnings.warn(
                    f"An argument of {line.tool} held a value that only later proved secret. It "
                    "is redacted, so replay will miss that call. Name it with Secret(name, value).",
                    SandboxWarning,
                    stacklevel=2,
                )
        return changed
