"""`--sandbox-prune`, which drops only what a whole, passing run shows that no test needs."""

import ast
import math
import os
import re
from collections import defaultdict
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

import msgspec
import pytest

from sandbox import _prune
from sandbox._errors import SandboxError
from sandbox._pytest_plugin import paths

if TYPE_CHECKING:
    from sandbox._core.sandbox import Session

Function = ast.FunctionDef | ast.AsyncFunctionDef

_KEY = "tool_sandbox_prune"
_FILTERS = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "stepwise")
_ASKS_OUTSIDE = re.compile(r"\b(?:environ|getenv|getoption)\b")


class _Seen(msgspec.Struct):
    """What one process saw. Under xdist, the workers' are added up. A test goes by its cassette."""

    used: set[tuple[str, str]] = set()  # each cassette, with the name of a call or request
    opened: set[tuple[str, str]] = set()  # each test, with a cassette
    spared: set[str] = set()  # cassettes of which no pruning is safe
    collected: set[tuple[str, str, str]] = set()  # module, function or class, test
    ran: set[str] = set()
    skipped: set[str] = set()  # tests and modules
    roots: set[str] = set()
    processes: set[int] = set()


class Pruner:
    def __init__(self, config: pytest.Config) -> None:
        self.summary = ""
        self._config, self._seen = config, _Seen(processes={os.getpid()})
        if not hasattr(config, "workerinput"):
            self._openings = _prune.Openings()
            config.add_cleanup(self._openings.close)

    def ended(self, session: "Session", item: pytest.Item | None) -> None:
        """With no `item`, the run was not a test's own, or its cassette is a scratch file."""
        if item and session.clean and (names := session.used()) is not None:
            self._seen.used.update((str(session.path), name) for name in names)
            self._seen.opened.add((_own(item), str(session.path)))
        else:
            self._seen.spared.add(str(session.path))

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        names = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
        for name in *names, getattr(item, "originalname", item.name):
            self._seen.collected.add((str(item.path), name, _own(item)))
        self._seen.roots.add(str(paths.root_of(item)))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped:
            self._seen.skipped.add(report.nodeid)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.skipped or report.when == "call":
            self._seen.ran.add(_own(item))
            self._seen.skipped.update([_own(item)] * report.skipped)
        return report

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if sent := getattr(node, "workeroutput", {}).pop(_KEY, None):
            for name, theirs in msgspec.structs.asdict(msgspec.convert(sent, _Seen)).items():
                getattr(self._seen, name).update(theirs)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_KEY] = msgspec.to_builtins(self._seen)
            return
        try:
            self.summary = self._prune(session)
        except SandboxError as error:
            self.summary = str(error)
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def _prune(self, session: pytest.Session) -> str:
        config, seen = self._config, self._seen
        collected = {test for *_, test in seen.collected}
        if session.exitstatus != pytest.ExitCode.OK:
            raise SandboxError("Nothing was pruned, as the run did not pass.")
        filtered = any(config.getoption(name, None) for name in _FILTERS)
        if filtered or seen.ran != collected or not paths.is_whole(config):
            raise SandboxError(
                "Nothing was pruned, as the run left tests out. Run them all, with no filter."
            )
        used: dict[str, set[str]] = defaultdict(set)
        for path, name in seen.used:
            used[path].add(name)
        unsure = list(self._unsure())
        theirs = {test for *_, tests in unsure for test in tests}
        spared = seen.spared | seen.skipped | self._openings.by_others(seen.processes)
        spared |= {path for test, path in seen.opened if test in theirs}
        # There is no telling which of the other cassettes a test that did not run would open.
        left_out = seen.skipped or not all(tests for *_, tests in unsure)
        opened = {path for _, path in seen.opened}
        shared = opened - collected if left_out else set()
        modules = {Path(module) for module, *_ in seen.collected}
        gone = [
            path
            for root in seen.roots
            for module, path in paths.of_no_test(config, Path(root), modules)
            if not any(module == home and paths.may_be_of(path, name) for home, name, _ in unsure)
        ]
        pruned = _prune.prune(
            {Path(path): used[path] for path in opened - spared - shared},
            [path for path in gone if str(path.resolve()) not in opened | spared],
        )
        why = " Cassettes that tests share were left alone, as a test was skipped."
        return f"{pruned}{why if shared else ''}"

    def _unsure(self) -> Iterator[tuple[Path, str, set[str]]]:
        """Each test function or class that another run may collect or play otherwise.

        It comes with its module, and with those of its tests that this run had.
        """
        had: dict[tuple[Path, str], set[str]] = defaultdict(set)
        for module, name, test in self._seen.collected:
            had[Path(module), name].add(test)
        for path in paths.test_modules(self._config):
            try:
                nodes = ast.walk(ast.parse(path.read_bytes()))
            except (SyntaxError, ValueError):
                continue
            for node in nodes:
                if isinstance(node, ast.ClassDef) and node.name.startswith("Test"):
                    if not had[path, node.name] and node.bases:  # it may inherit its tests
                        yield path, node.name, set()
                elif _is_test(node) and not _is_as_written(node, len(had[path, node.name])):
                    yield path, node.name, had[path, node.name]


def _is_test(node: ast.AST) -> TypeGuard[Function]:
    if not (isinstance(node, Function) and node.name.startswith("test")):
        return False
    return not any("fixture" in ast.unparse(each) for each in node.decorator_list)


def _is_as_written(function: Function, tests: int) -> bool:
    """Whether its own source shows all of its tests, and none depends on a variable."""
    counts = []
    for decorator in function.decorator_list:
        if isinstance(decorator, ast.Call) and ast.unparse(decorator.func).endswith("parametrize"):
            counts.append(_length(decorator.args[1]) if decorator.args[1:] else 0)
    return tests == math.prod(counts) and not _ASKS_OUTSIDE.search(ast.unparse(function))


def _length(values: ast.expr) -> int:
    """0 unless it is written out."""
    match values:
        case ast.List(each) | ast.Tuple(each):
            return 0 if any(isinstance(one, ast.Starred) for one in each) else len(each)
        case ast.Constant(str(text)):
            return len(text)
        case ast.Call(ast.Name("range"), [ast.Constant(int(stop))]):
            return stop
    return 0


def _own(item: pytest.Item) -> str:
    return str(paths.own_cassette(item).resolve())
