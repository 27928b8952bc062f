"""The pytest plugin: the `tool_sandbox` fixture, its marker, its options and a closing summary."""

import hashlib
import inspect
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
from msgspec import structs

from sandbox import _files
from sandbox._cassette import store
from sandbox._cassette.format import CASSETTE
from sandbox._core.sandbox import Sandbox, session_of
from sandbox._core.session import MODE_VARIABLE, MODES, Session

__tracebackhide__ = True

_FOLDER = "cassettes"
_LONGEST = 80
# Lower case alone, as two names that differ in case are one file on macOS and Windows.
_PORTABLE = re.compile(rf"(?!(?:con|prn|aux|nul|com\d|lpt\d)$)[a-z0-9_]{{1,{_LONGEST}}}")


@dataclass(slots=True)
class _Use:
    """One test's use of the fixture."""

    box: Sandbox
    passed: bool | None = None  # None until the test's body has run


_USE = pytest.StashKey[_Use]()
_TALLY = "tool_sandbox_tally"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("tool-sandbox").addoption(
        "--sandbox-mode",
        choices=MODES,
        help=f"what sandboxes do with their cassettes (default: {MODE_VARIABLE}, else replay)",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "sandbox(cassette=None, **options): arguments for this test's tool_sandbox"
    )
    host, patch = _Host(config), pytest.MonkeyPatch()
    config.pluginmanager.register(host)
    config.add_cleanup(patch.undo)
    patch.setattr("sandbox._core.session.host", host.opened)
    if mode := config.getoption("--sandbox-mode"):
        # Through the environment it reaches every Sandbox, in any fixture or child process.
        patch.setenv(MODE_VARIABLE, mode)


class _Host:
    """Sees every sandbox that a test opens, with the fixture or without."""

    def __init__(self, config: pytest.Config) -> None:
        self._item: pytest.Item | None = None
        # Which tests have recorded into each cassette. On disk, so that xdist's workers share it.
        self._ledger = Path(tempfile.gettempdir(), f"tool-sandbox-{os.urandom(8).hex()}")
        if hasattr(config, "workerinput"):
            self._ledger = Path(config.workerinput["sandbox_ledger"])
        else:
            config.add_cleanup(lambda: shutil.rmtree(self._ledger, ignore_errors=True))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["sandbox_ledger"] = str(self._ledger)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._item = item

    def opened(self, session: Session) -> AbstractContextManager[object]:
        if self._item is None or session.path is None or session.lenient:
            return nullcontext()
        test = _name_of(self._item)
        if session.test is None and any(line.tests for line in session.cassette.lines):
            session.test = test
        return self._recording(session, test) if session.mode == "record" else nullcontext()

    @contextmanager
    def _recording(self, session: Session, test: str) -> Iterator[None]:
        """A cassette becomes a shared one when a second test of this run records into it."""
        assert session.path is not None
        entry = self._ledger / hashlib.sha256(os.fsencode(session.path)).hexdigest()
        with _files.locked(entry):
            if session.clean and not entry.exists():
                _files.write(entry, [os.fsencode(test)])
            elif session.clean and (first := os.fsdecode(entry.read_bytes())) != test:
                _attribute(session.path, first)
                session.test = test
            yield


def _attribute(path: Path, test: str) -> None:
    """Mark the lines that are nobody's as `test`'s, so that recording it again replaces them."""
    with _files.locked(path):
        held = store.read(path)
        if not all(line.tests for line in held.lines):
            lines = (structs.replace(line, tests=line.tests or (test,)) for line in held.lines)
            _files.write_lines(path, CASSETTE, held.header, lines)


@pytest.fixture
def sandbox_options() -> dict[str, Any]:
    """Arguments for every `tool_sandbox`. Override it to set `world`, `now` or `redact`."""
    return {}


@pytest.fixture
def tool_sandbox(
    request: pytest.FixtureRequest, sandbox_options: dict[str, Any]
) -> Iterator[Sandbox]:
    """An open `Sandbox` on this test's cassette, `cassettes/<module>/<test>.jsonl`."""
    item = request.node
    options = _options(item, sandbox_options)
    if shared := options.pop("cassette", None):
        box = Sandbox(_root_of(item) / shared, **options)
        session_of(box).test = _name_of(item)
    else:
        box = Sandbox(_own_cassette(item), **options)
    session_of(box).open()
    use = item.stash[_USE] = _Use(box)
    yield box
    if use.passed:
        session_of(box).close(None)
    else:
        session_of(box).abandon()


def _options(item: pytest.Item, defaults: dict[str, Any]) -> dict[str, Any]:
    """The fixture's options, under the module's markers, under the class's, under the test's."""
    options, signature = dict(defaults), inspect.signature(Sandbox)
    try:
        signature.bind(**options)
        for marker in reversed(list(item.iter_markers("sandbox"))):
            given = signature.bind(*marker.args, **marker.kwargs).arguments
            options |= {k: v for k, v in given.items() if k != "cassette" or v is not None}
    except TypeError as error:
        raise TypeError(
            f"The sandbox marker or sandbox_options {error}. They take: "
            f"{', '.join(signature.parameters)}. Options such as writes= go to wrap()."
        ) from None
    return options


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """A swallowed miss fails the test here, while other fixtures may still use the sandbox."""
    failure = None
    try:
        yield
    except BaseException as error:
        failure = error
        raise
    finally:
        if use := item.stash.get(_USE, None):
            session_of(use.box).check(failure)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    use = item.stash.get(_USE, None)
    if use and call.when == "call":  # once more for each subtest
        use.passed = report.passed and use.passed is not False
    elif use and call.when == "teardown":
        tally = session_of(use.box).tally()
        setattr(report, _TALLY, dict(tally))  # a report travels from xdist workers
        del item.stash[_USE]
    return report


# Quoted, as pytest exports that class only from 8.4.
def pytest_terminal_summary(terminalreporter: "pytest.TerminalReporter") -> None:
    reports = (report for group in terminalreporter.stats.values() for report in group)
    tallies = [Counter(getattr(report, _TALLY)) for report in reports if hasattr(report, _TALLY)]
    if not tallies:
        return
    total = sum(tallies, Counter[str]())
    terminalreporter.section("tool-sandbox")
    counts = ", ".join(f"{total[kind]} {kind}" for kind in ("replayed", "recorded", "missed"))
    terminalreporter.line(f"Calls: {counts}.", red=bool(total["missed"]))
    if total["missed"]:
        terminalreporter.line(
            "Add the missed calls with --sandbox-mode=extend, or record afresh with "
            "--sandbox-mode=record."
        )
    if total["unsaved"]:
        terminalreporter.line(
            f"{total['unsaved']} more are kept in .partial files, since their tests did not pass."
        )


def _root_of(item: pytest.Item) -> Path:
    """With no configuration file, pytest's root follows the working folder. Ours stays put."""
    if item.config.inipath is None:
        for folder in item.path.parents:
            if (folder / _FOLDER).is_dir():
                return folder
    return item.config.rootpath


def _name_of(item: pytest.Item) -> str:
    """`<module>/<test>`, distinct for each test and valid on any file system."""
    module = Path(os.path.relpath(item.path.with_suffix(""), _root_of(item)))
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    folders = ["_up" if part == os.pardir else part for part in module.parts]
    return "/".join([*folders, _portable(".".join([*classes, item.name]))])


def _own_cassette(item: pytest.Item) -> Path:
    return _root_of(item) / _FOLDER / f"{_name_of(item)}.jsonl"


def _portable(name: str) -> str:
    if _PORTABLE.fullmatch(name):
        return name
    readable = re.sub(r"\W+", "-", name, flags=re.ASCII)[:_LONGEST].strip("-")
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
    return f"{readable}-{digest[:10]}"
