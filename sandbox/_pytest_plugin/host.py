"""What spans a whole pytest run: shared cassettes, secrets in reports and the summary."""

import hashlib
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from sandbox._pytest_plugin import paths
from sandbox._text import printable

if TYPE_CHECKING:
    from sandbox._cassette.format import Cassette
    from sandbox._core.sandbox import Session
    from sandbox._pytest_plugin.pruning import Pruner
    from sandbox._redaction import Redactor

_KEY = "tool_sandbox"
_REDACTORS_KEPT = 16


class Host:
    """Sees every sandbox that a test opens, with the fixture or without."""

    def __init__(self, config: pytest.Config, pruner: "Pruner | None") -> None:
        self._config, self._pruner = config, pruner
        self._calls, self._requests = Counter[str](), Counter[str]()
        self._refreshed: set[str] = set()  # what each refresh changed
        self._item: pytest.Item | None = None
        self._failed = False
        self._open: list[Session] = []
        self._redactors: list[Redactor] = []  # of the runs that ended in this test
        # Which test first recorded into each cassette. On disk, so that xdist's workers share it.
        self._ledger = Path(tempfile.gettempdir(), f"tool-sandbox-{os.urandom(8).hex()}")
        if hasattr(config, "workerinput"):
            self._ledger = Path(config.workerinput[_KEY])
        else:
            config.add_cleanup(lambda: shutil.rmtree(self._ledger, ignore_errors=True))

    def opened(self, session: "Session", cassette: "Cassette") -> AbstractContextManager[object]:
        if self._item is None or session.policy.halts:  # a suite looks after its own cassettes
            if self._pruner:
                self._pruner.ended(session, None)
            return ExitStack()
        self._open.append(session)
        session.undo.callback(self._open.remove, session)
        if session.test is None and any(line.tests for line in cassette.lines):
            session.test = paths.name_of(self._item)
        return self._saving(session, self._item)

    @contextmanager
    def _saving(self, session: "Session", item: pytest.Item) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._ended, session, item)
            if session.path and session.clean and "record" in (session.mode, session.http_mode):
                stack.enter_context(self._sharing(session, session.path, paths.name_of(item)))
            yield

    @contextmanager
    def _sharing(self, session: "Session", path: Path, test: str) -> Iterator[None]:
        """A cassette becomes a shared one when a second test of this run records into it."""
        from sandbox import _files
        from sandbox._cassette import store

        entry = self._ledger / hashlib.sha256(os.fsencode(path)).hexdigest()
        with _files.locked(entry):
            if not entry.exists():
                _files.write(entry, [os.fsencode(test)])
            elif (first := os.fsdecode(entry.read_bytes())) != test:
                session.test = test
                if session.mode == "record":
                    store.attribute(path, first)
            yield

    def _ended(self, session: "Session", item: pytest.Item) -> None:
        if not session.clean:
            session.trace._redact("")  # so that its redactor knows the secrets in every step
        self._redactors = [*self._redactors[1 - _REDACTORS_KEPT :], session.redactor]
        root = paths.root_of(item)
        homes = root.resolve(), (root / paths.FOLDER).resolve()
        is_kept = session.path and any(map(session.path.is_relative_to, homes))  # or scratch
        if self._pruner:
            self._pruner.ended(session, item if is_kept else None)
        if is_kept:
            self._calls.update(session.tally())
            self._requests.update(session.requests())
            if session.refreshed and "\n" in session.refreshed:  # else nothing changed
                self._refreshed.add(session.refreshed)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> None:
        self._item, self._redactors, self._failed = item, [], False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self._failed |= report.failed
        if self._failed and not report.skipped:  # the teardown's report repeats the test's output
            for session in self._open:
                _redact(report, session.trace._redact)
            for redactor in self._redactors:
                _redact(report, redactor.text)
        return report

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_KEY] = str(self._ledger)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if sent := getattr(node, "workeroutput", {}).pop(_KEY, None):
            self._calls.update(sent[0])
            self._requests.update(sent[1])
            self._refreshed.update(sent[2])

    def pytest_sessionfinish(self) -> None:
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_KEY] = (
                dict(self._calls),
                dict(self._requests),
                self._refreshed,
            )

    # Quoted, as pytest exports that class only from 8.4.
    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        calls, requests, pruned = self._calls, self._requests, self._pruner and self._pruner.summary
        if not (calls or requests or pruned):
            return
        terminalreporter.section("tool-sandbox")
        for report in sorted(self._refreshed):
            terminalreporter.line(printable(report))
        counts = ", ".join(f"{calls[kind]} {kind}" for kind in ("replayed", "recorded", "missed"))
        terminalreporter.line(f"Calls: {counts}.", red=bool(calls["missed"]))
        if requests.total():
            counts = ", ".join(f"{requests[k]} {k}" for k in ("replayed", "live", "missed"))
            terminalreporter.line(f"Requests: {counts}.", red=bool(requests["missed"]))
        if calls["missed"]:
            terminalreporter.line(
                "Add the missed calls with --sandbox-mode=extend. After a change to a tool or the "
                "seed, use --sandbox-mode=refresh."
            )
        if requests["missed"]:
            terminalreporter.line("Add the missed requests with --sandbox-http=extend.")
        if calls["unsaved"]:
            terminalreporter.line(
                f"{calls['unsaved']} more are kept in .partial files, as their tests did not pass."
            )
        if pruned:
            terminalreporter.line(pruned)


def _redact(report: pytest.TestReport, redact: Callable[[str], str]) -> None:
    """A failure shows arguments, locals, messages and output, any of which may hold a secret."""

    def each(lines: Any) -> list[str]:
        if lines and not lines[0].endswith("\n"):  # as they do under --tb=native
            return redact("\n".join(lines)).split("\n")
        return list(map(redact, lines))

    report.sections = [(title, redact(text)) for title, text in report.sections]
    failure: Any = report.longrepr
    if not hasattr(failure, "reprtraceback"):
        text = redact(report.longreprtext)
        report.longrepr = failure if text == report.longreprtext else text
        return
    for traceback, crash, *_ in getattr(
        failure, "chain", [(failure.reprtraceback, failure.reprcrash)]
    ):
        if crash:
            crash.message = redact(crash.message)
        for entry in traceback.reprentries:
            entry.lines = each(entry.lines)
            if local := getattr(entry, "reprlocals", None):
                local.lines = each(local.lines)
            if given := getattr(entry, "reprfuncargs", None):
                given.args = [(name, redact(value)) for name, value in given.args]
