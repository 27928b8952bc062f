"""Dropping the recordings that a suite's whole run has shown it no longer needs."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from sandbox import _files
from sandbox import _prune as core
from sandbox._cassette import store
from sandbox._errors import CassetteError
from sandbox._http import file as http
from sandbox.suite._results.results import Results
from sandbox.suite._running.cassettes import file_name
from sandbox.suite._suite import Suite
from sandbox.suite._text import listed


def prune(suite: Suite, results: Results, passed: bool, openings: core.Openings) -> Iterator[str]:
    """Gives the lines to print: what went, and what was left alone and why."""
    if not (passed and all(trial.score for trial in results.trials)):
        yield "Nothing was pruned, as the run failed or a trial did not get to its end."
        return
    assert suite.cassettes is not None
    ran = Counter(trial.case for trial in results.trials)
    named = {file_name(case.id).lower() for case in suite.cases}
    left: dict[str | None, list[Path]] = defaultdict(list)  # by the reason, if there is one
    used = {}
    theirs = openings.by_others({pid for each in suite._opened.values() for pid in each.processes})
    for case, cassette in suite._opened.items():
        assert cassette.path is not None
        if why := _needed(cassette.path, suite._signature, theirs, ran[case]):
            left[why].append(cassette.path)
        else:
            used[cassette.path] = cassette.used
    for path in sorted(suite.cassettes.glob("*.jsonl")):
        if path.name.lower() not in named and _files.marker_of(path) == "cassette":
            left[_needed(path, suite._signature, theirs, None)].append(path)
    yield str(core.prune(used, left.pop(None, ())))
    for why, paths in left.items():
        yield f"Left alone {listed(path.name for path in paths)}: {why}"


def _needed(path: Path, signature: str, opened: set[str], trials: int | None) -> str | None:
    """Why more than this run may need a cassette. `trials` is `None` if no case has its name."""
    if str(path.resolve()) in opened:
        return "a child process opened it."
    try:
        held, requests = store.read(path), http.read(http.path_beside(path))
    except CassetteError as error:
        return str(error)
    suites = (held.header and held.header.suites) or {}
    if others := sorted(suites.keys() - {signature}):
        return (
            f"the suite {listed(others)} recorded there. If that suite is gone, delete its name "
            "from the file's first line."
        )
    if any(line.tests for line in held.lines) or any(exchange.test for exchange in requests):
        return "a test recorded there."
    if trials is None:
        return None if suites else "nothing shows that this suite recorded there."
    recorded = max([suites.get(signature, 0), *(exchange.trial + 1 for exchange in requests)])
    return (
        f"it was recorded for more trials. Pass --trials {recorded}." if recorded > trials else None
    )
