"""What spans a whole pytest run: shared cassettes, secrets in reports and the summary."""

import os
import shutil
import tempfile
from collections import Counter, defaultdict, deque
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

Facts = defaultdict[str, list[Any]]  # under xdist, the workers' are added to the controller's

PASSED = pytest.StashKey[list[bool]]()  # a test's body, and each of its subtests
_KEY = "tool_sandbox"
_ADVICE = {
    "Calls": "Add the missed calls with --sandbox-mode=extend. After a change to a tool or the "
    "seed, use --sandbox-mode=refresh.",
    "Requests": "Add the missed requests with --sandbox-http=extend.",
}


class Host:
    """Sees every sandbox that a test opens, with the fixture or without."""

    def __init__(self, config: pytest.Config) -> None:
        self.facts: Facts = defaultdict(list)
        self._config, self._prunes = config, config.getoption("--sandbox-prune")
        self._item: pytest.Item | None = None
        self._failed = False
        self._open: list[Session] = []
        self._redactors = deque[Callable[[str], str]](maxlen=16)  # of this test's ended runs
        # Which test first recorded into each cassette. On disk, so that xdist's workers share it.
        self._ledger = Path(tempfile.gettempdir(), f"tool-sandbox-{os.urandom(8).hex()}")
        if hasattr(config, "workerinput"):
            self._ledger = Path(config.workerinput[_KEY])
        else:
            config.add_cleanup(lambda: shutil.rmtree(self._ledger, ignore_errors=True))

    def opened(self, session: "Session", cassette: "Cassette") -> AbstractContextManager[object]:
        if self._item is None or session.policy.halts:  # a suite looks after its own cassettes
            self.facts["spared"] += [str(session.path)] * self._prunes
            return ExitStack()
        self._open.append(session)
        session.undo.callback(self._open.remove, session)
        if session.test is None and any(line.tests for line in cassette.lines):
            session.test = paths.name_of(self._item)
        return self._saving(session, self._item)

    @contextmanager
    def _saving(self, session: "Session", item: pytest.Item) -> Iterator[None]:
        """A cassette becomes a shared one when a second test of this run records into it."""
        from sandbox import _files
        from sandbox._cassette import store

        with ExitStack() as stack:
            stack.callback(self._ended, session, item)
            if session.path and session.clean and "record" in (session.mode, session.http_mode):
                entry, test = self._ledger / paths.portable(str(session.path)), paths.name_of(item)
                stack.enter_context(_files.locked(entry))
                if not entry.exists():
                    _files.write(entry, [os.fsencode(test)])
                elif (first := os.fsdecode(entry.read_bytes())) != test:
                    session.test = test
                    if session.mode == "record":
                        store.attribute(session.path, first)
            yield

    def _ended(self, session: "Session", item: pytest.Item) -> None:
        if not session.clean:
            session.trace._redact("")  # so that its redactor knows the secrets in every step
        self._redactors.append(session.redactor.text)
        facts, root = self.facts, paths.root_of(item)
        homes = root.resolve(), (root / paths.FOLDER).resolve()
        is_kept = session.path and any(map(session.path.is_relative_to, homes))  # or scratch
        if self._prunes and is_kept and session.clean and (names := session.used()) is not None:
            facts["used"].append((paths.identity(item), str(session.path), names))
        elif self._prunes:
            facts["spared"].append(str(session.path))
        if is_kept:
            facts["Calls"] += session.tally().items()
            facts["Requests"] += session.requests().items()
            if session.refreshed and "\n" in session.refreshed:  # else nothing changed
                facts["refreshed"].append(session.refreshed)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> None:
        self._item, self._failed = item, False
        self._redactors.clear()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "call":
            item.stash.get(PASSED, []).append(report.passed)
        self._failed |= report.failed
        if self._failed and not report.skipped:  # the teardown's report repeats the test's output
            for redact in *(session.trace._redact for session in self._open), *self._redactors:
                report.sections = _redacted(report.sections, redact)
                report.longrepr = _redacted(report.longrepr, redact)
        return report

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_KEY] = str(self._ledger)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        for name, theirs in getattr(node, "workeroutput", {}).pop(_KEY, {}).items():
            self.facts[name] += theirs

    def pytest_sessionfinish(self) -> None:
        getattr(self._config, "workeroutput", {})[_KEY] = dict(self.facts)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        facts, say = self.facts, terminalreporter.line
        if facts["Calls"] or facts["Requests"] or facts["pruned"]:
            terminalreporter.section("tool-sandbox")
        for report in sorted({*facts["refreshed"]}):
            say(printable(report))
        for what, made in ("Calls", "recorded"), ("Requests", "live"):
            count = sum((Counter(dict([pair])) for pair in facts[what]), Counter[str]())
            if facts[what]:
                counts = (f"{count[kind]} {kind}" for kind in ("replayed", made, "missed"))
                say(f"{what}: {', '.join(counts)}.", red=bool(count["missed"]))
            if count["missed"]:
                say(_ADVICE[what])
            if unsaved := count["unsaved"]:
                say(f"{unsaved} more are kept in .partial files, as their tests did not pass.")
        for line in facts["pruned"]:
            say(line)


def _redacted(part: Any, redact: Callable[[str], str]) -> Any:
    """A failure shows arguments, locals, messages and output, any of which may hold a secret."""
    if type(part) is list and part and all(type(x) is str and "\n" not in x for x in part):
        return redact("\n".join(part)).split("\n")  # a secret may span lines
    if type(part) in (list, tuple):
        return type(part)(_redacted(item, redact) for item in part)
    if hasattr(part, "toterminal") and type(part).__module__.startswith("_pytest"):
        vars(part).update({name: _redacted(item, redact) for name, item in vars(part).items()})
    elif type(part) is str or hasattr(part, "toterminal"):
        return part if (text := redact(str(part))) == str(part) else text
    return part
