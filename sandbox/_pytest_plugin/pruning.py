"""`--sandbox-prune`, which drops only what a whole, passing run shows that no test needs."""

import ast
import math
import os
import re
from collections import defaultdict
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from sandbox import _prune
from sandbox._calls import matches
from sandbox._errors import SandboxError
from sandbox._pytest_plugin import paths
from sandbox._pytest_plugin.host import Facts

_FILTERS = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "stepwise")
_ASKS_OUTSIDE = re.compile(r"\b(?:environ|getenv|getoption)\b")


class Pruner:
    """The host's facts say which cassettes were "used", and which are to be "spared"."""

    def __init__(self, config: pytest.Config, facts: Facts) -> None:
        self._config, self._facts = config, facts
        facts["processes"].append(os.getpid())
        if not hasattr(config, "workerinput"):
            self._openings = _prune.Openings()
            config.add_cleanup(self._openings.close)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        names = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
        for name in *names, getattr(item, "originalname", item.name):
            self._facts["collected"].append((str(item.path), name, paths.identity(item)))
        written = str([mark.args[:1] for mark in item.own_markers if mark.name == "parametrize"])
        if hasattr(item, "callspec") and not all(name in written for name in item.callspec.params):
            self._facts["varied"].append(paths.identity(item))  # by a fixture, a class or a hook
        self._facts["roots"].append(str(paths.root_of(item)))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._facts["skipped"] += [report.nodeid] * report.skipped

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.skipped or report.when == "call":
            self._facts["skipped" if report.skipped else "ran"].append(paths.identity(item))
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        try:
            if session.exitstatus != pytest.ExitCode.OK:
                raise SandboxError("Nothing was pruned, as the run did not pass.")
            if not hasattr(self._config, "workerinput"):
                self._facts["pruned"].append(self._prune())
        except SandboxError as error:
            self._facts["pruned"].append(str(error))
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def _prune(self) -> str:
        facts, varied = self._facts, {*self._facts["varied"]}
        had, used = defaultdict[tuple[Path, str], set[str]](set), defaultdict[str, set[str]](set)
        for module, name, test in facts["collected"]:
            had[Path(module), name].add(test)
        modules, tests = {module for module, _ in had}, set().union(*had.values())
        if tests.difference(facts["ran"], facts["skipped"]) or not self._is_whole():
            raise SandboxError("Nothing was pruned, as the run left tests out. Use no filter.")
        unsure = [
            (module, node.name, had[module, node.name])
            for module in self._modules()
            for node in _tests_in(module)
            if not _is_as_written(node, len(had[module, node.name]))
            or not varied.isdisjoint(had[module, node.name])
        ]
        theirs = {test for *_, some in unsure for test in some}
        spared = self._openings.by_others(facts["processes"]).union(
            facts["spared"], facts["skipped"]
        )
        for test, path, names in facts["used"]:
            used[path] |= names
            spared |= {path} if test in theirs else set()
        # There is no telling which of the other cassettes a test that did not run would open.
        left_out = facts["skipped"] or not all(some for *_, some in unsure)
        shared = used.keys() - tests if left_out else set()
        gone = [
            path
            for module, path in self._own_cassettes(modules)
            if str(path.resolve()) not in used and str(path.resolve()) not in spared
            if not any(module == home and _may_be_of(path, name) for home, name, _ in unsure)
        ]
        pruned = _prune.prune({Path(p): used[p] for p in used.keys() - spared - shared}, gone)
        why = " Cassettes that tests share were left alone, as a test was skipped."
        return f"{pruned}{why if shared else ''}"

    def _is_whole(self) -> bool:
        """Whether the command line leaves out no test."""
        config = self._config
        if any(config.getoption(name, None) for name in _FILTERS) or "::" in " ".join(config.args):
            return False
        given = [(config.invocation_params.dir / arg).resolve() for arg in config.args]
        inside = (any(map(path.resolve().is_relative_to, given)) for path in self._modules())
        return config.args_source == config.ArgsSource.TESTPATHS or all(inside)

    def _modules(self) -> Iterator[Path]:
        """Those on disk, whether or not they were collected."""
        root, setting = self._config.rootpath, self._config.getini
        for top in [top for glob in setting("testpaths") for top in root.glob(glob)] or [root]:
            for folder, inner, names in os.walk(top):
                inner[:] = [
                    name
                    for name in inner
                    if not matches(name, *setting("norecursedirs"))
                    and not Path(folder, name, "pyvenv.cfg").exists()
                ]
                yield from (Path(folder, n) for n in names if matches(n, *setting("python_files")))

    def _own_cassettes(self, collected: set[Path]) -> Iterator[tuple[Path, Path]]:
        """Each after its module, if that was collected or is gone. Of others, nothing is known."""
        for root in map(Path, {*self._facts["roots"]}):
            for path in sorted((root / paths.FOLDER).rglob("*.jsonl")):
                name = path.parent.relative_to(root / paths.FOLDER)
                module = root / f"{name}.py"
                is_test = matches(module.name, *self._config.getini("python_files"))
                is_gone = is_test and not module.exists() and "_up" not in name.parts
                if "test" in path.stem.lower() and (is_gone or module in collected):
                    yield module, path


def _may_be_of(cassette: Path, name: str) -> bool:
    """Whether it may be the own cassette of a test of that function or class."""
    words = re.sub(r"\W+", "-", name, flags=re.ASCII).strip("-")
    is_cut = len(cassette.stem) > paths.LONGEST and words[: paths.LONGEST // 4] in cassette.stem
    return is_cut or f"-{words}-" in f"-{cassette.stem}-"


def _tests_in(module: Path) -> list[Any]:
    """Its test functions and classes, at any depth."""
    try:
        nodes = ast.walk(ast.parse(module.read_bytes()))
    except (SyntaxError, ValueError):
        return []
    defined = (node for node in nodes if hasattr(node, "decorator_list"))
    return [node for node in defined if vars(node)["name"].startswith(("test", "Test"))]


def _is_as_written(node: Any, tests: int) -> bool:
    """Whether this run had all the tests that any run would, and none depends on a variable."""
    if isinstance(node, ast.ClassDef):
        return bool(tests) or not node.bases  # from which it may inherit some
    counts = []
    for decorator in node.decorator_list:
        if "fixture" in ast.unparse(getattr(decorator, "func", decorator)).split("."):
            return True
        if isinstance(decorator, ast.Call) and ast.unparse(decorator.func).endswith("parametrize"):
            counts.append(_length(*decorator.args[1:2]))
    return tests == math.prod(counts) and not _ASKS_OUTSIDE.search(ast.unparse(node))


def _length(values: ast.expr | None = None) -> float:
    """It equals no number, unless the values are written out."""
    match values:
        case ast.List(each) | ast.Tuple(each) if ast.Starred not in map(type, each):
            return len(each)
        case ast.Constant(str(text)):
            return len(text)
        case ast.Call(ast.Name("range"), [ast.Constant(int(stop))]):
            return stop
    return math.nan
