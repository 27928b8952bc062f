"""What spans a whole pytest run: shared cassettes, secrets in reports, the summary and pruning."""

import hashlib
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import pytest
from msgspec import structs

from sandbox import _files
from sandbox._cassette import store
from sandbox._cassette.format import CASSETTE
from sandbox._core import prune
from sandbox._core.session import Session
from sandbox._errors import SandboxError
from sandbox._pytest_plugin import paths
from sandbox._redaction import Redactor
from sandbox._text import printable

_KEY = "tool_sandbox"
_FILTERS = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "stepwise")
_REDACTORS_KEPT = 16


@dataclass(slots=True)
class _Totals:
    """What one process saw. Under xdist, the workers' are added up. A test goes by its cassette."""

    calls: Counter[str] = field(default_factory=Counter)
    requests: Counter[str] = field(default_factory=Counter)
    refreshed: set[str] = field(default_factory=set)  # what each refresh changed
    used: dict[str, set[str]] = field(default_factory=dict)  # by cassette
    spared: set[str] = field(default_factory=set)  # cassettes of which no pruning is safe
    collected: set[str] = field(default_factory=set)
    ran: set[str] = field(default_factory=set)
    skipped: set[str] = field(default_factory=set)  # tests and modules
    modules: dict[str, str] = field(default_factory=dict)  # each with its root

    def add(self, other: dict[str, Any]) -> None:
        for path, names in other.pop("used").items():
            self.used.setdefault(path, set()).update(names)
        for name, value in other.items():
            getattr(self, name).update(value)


class Host:
    """Sees every sandbox that a test opens, with the fixture or without."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._totals = config, _Totals()
        self._prunes = config.getoption("--sandbox-prune")
        self._pruned = ""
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

    def opened(self, session: Session) -> AbstractContextManager[object]:
        is_trial = session.lenient or not session.warns  # a suite looks after its own cassettes
        if self._item is None or is_trial:
            self._spare(session)
            return ExitStack()
        self._open.append(session)
        session.undo.callback(self._open.remove, session)
        if session.test is None and any(line.tests for line in session.cassette.lines):
            session.test = paths.name_of(self._item)
        return self._saving(session, self._item)

    @contextmanager
    def _saving(self, session: Session, item: pytest.Item) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._ended, session, item)
            if session.path and session.clean and "record" in (session.mode, session.http_mode):
                stack.enter_context(self._sharing(session, session.path, paths.name_of(item)))
            yield

    @contextmanager
    def _sharing(self, session: Session, path: Path, test: str) -> Iterator[None]:
        """A cassette becomes a shared one when a second test of this run records into it."""
        entry = self._ledger / hashlib.sha256(os.fsencode(path)).hexdigest()
        with _files.locked(entry):
            if not entry.exists():
                _files.write(entry, [os.fsencode(test)])
            elif (first := os.fsdecode(entry.read_bytes())) != test:
                session.test = test
                if session.mode == "record":
                    _attribute(path, first)
            yield

    def _ended(self, session: Session, item: pytest.Item) -> None:
        if not session.clean:
            session.trace._redact("")  # so that its redactor knows the secrets in every step
        self._redactors = [*self._redactors[1 - _REDACTORS_KEPT :], session.redactor]
        root = paths.root_of(item)
        homes = root.resolve(), (root / paths.FOLDER).resolve()
        if not (session.path and any(map(session.path.is_relative_to, homes))):
            self._spare(session)  # a test's scratch file
            return
        self._totals.calls.update(session.tally())
        self._totals.requests.update(session.requests())
        if session.refreshed and "\n" in session.refreshed:  # else nothing changed
            self._totals.refreshed.add(session.refreshed)
        if self._prunes and session.clean and (names := prune.used_by(session)) is not None:
            self._totals.used.setdefault(str(session.path), set()).update(names)
        else:
            self._spare(session)

    def _spare(self, session: Session) -> None:
        if self._prunes:
            self._totals.spared.add(str(session.path))

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if self._prunes:
            self._totals.collected.add(_own(item))
            self._totals.modules[str(item.path)] = str(paths.root_of(item))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped:
            self._totals.skipped.add(report.nodeid)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> None:
        self._item, self._redactors, self._failed = item, [], False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self._failed |= report.failed
        if self._failed and not report.skipped:  # the teardown's report repeats the test's output
            for session in self._open:
                _redact(report, session.trace._redact)
            for redactor in self._redactors:
                _redact(report, redactor.text)
        if self._prunes and (report.skipped or report.when == "call"):
            self._totals.ran.add(_own(item))
            self._totals.skipped.update([_own(item)] * report.skipped)
        return report

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_KEY] = str(self._ledger)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if totals := getattr(node, "workeroutput", {}).pop(_KEY, None):
            self._totals.add(totals)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_KEY] = msgspec.to_builtins(self._totals)
        elif self._prunes:
            try:
                self._pruned = self._prune(session)
            except SandboxError as error:
                self._pruned = str(error)
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def _prune(self, session: pytest.Session) -> str:
        config, totals = self._config, self._totals
        if session.exitstatus != pytest.ExitCode.OK:
            raise SandboxError("Nothing was pruned, as the run did not pass.")
        filtered = any(config.getoption(name, None) for name in _FILTERS)
        if filtered or totals.ran != totals.collected or not paths.is_whole(config):
            raise SandboxError(
                "Nothing was pruned, as the run left tests out. Run them all, with no filter."
            )
        # There is no telling which of the other cassettes a skipped test would have opened.
        shared = totals.used.keys() - totals.collected if totals.skipped else set()
        spared = totals.spared | totals.skipped | shared
        used = {Path(path): names for path, names in totals.used.items() if path not in spared}
        gone = [
            path
            for root in set(totals.modules.values())
            for path in paths.of_no_test(config, Path(root), set(map(Path, totals.modules)))
            if str(path.resolve()) not in totals.used and str(path.resolve()) not in spared
        ]
        why = " Cassettes that tests share were left alone, as a test was skipped."
        return f"{prune.prune(used, gone)}{why if shared else ''}"

    # Quoted, as pytest exports that class only from 8.4.
    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        calls, requests = self._totals.calls, self._totals.requests
        if not (calls or requests or self._pruned):
            return
        terminalreporter.section("tool-sandbox")
        for report in sorted(self._totals.refreshed):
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
        if self._pruned:
            terminalreporter.line(self._pruned)


def _own(item: pytest.Item) -> str:
    return str(paths.own_cassette(item).resolve())


def _attribute(path: Path, test: str) -> None:
    """Mark the lines that are nobody's as `test`'s, so that recording it again replaces them."""
    with _files.locked(path):
        held = store.read(path)
        if not all(line.tests for line in held.lines):
            lines = (structs.replace(line, tests=line.tests or (test,)) for line in held.lines)
            _files.write_lines(path, CASSETTE, held.header, lines)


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
