"""A run of a suite: which trials are left, in what order, and where each is written."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from sandbox._core.session import Mode
from sandbox.suite._cases.case import Case
from sandbox.suite._results import files as _files
from sandbox.suite._results.results import Header, Results, read_results, with_trials
from sandbox.suite._results.saved import SavedTrial, load_trial
from sandbox.suite._results.trial import Trial
from sandbox.suite._running.cassettes import Shelf
from sandbox.suite._running.play import Played
from sandbox.suite._running.progress import Watcher, reporting
from sandbox.suite._running.provenance import check_resumable, make_header
from sandbox.suite._running.schedule import Strand, drive
from sandbox.suite._running.workers import Stage


def run_trials(
    name: str,
    stage: Stage,
    cases: Sequence[Case],
    cassettes: Mapping[str, Path],
    *,
    count: int,
    mode: Mode,
    out: Path | None,
    resume: bool,
    progress: Watcher,
) -> Results:
    header = make_header(name, stage, cases, count, mode)
    earlier = _start(out, header, resume=resume) if out else []
    trials = [load_trial(saved, stage.coder) for saved in earlier]
    done = {(trial.case, trial.trial) for trial in trials}
    recorded = {saved.case for saved in earlier if saved.recorded}

    def strands(report: Callable[[Trial], object]) -> Iterator[Strand[Played]]:
        for case in cases:
            if not (left := [number for number in range(count) if (case.id, number) not in done]):
                continue
            shelf = Shelf(cassettes.get(case.id), "extend" if case.id in recorded else mode)
            if mode in ("record", "extend"):
                # In order, each from what the last recorded: no real call is made twice, and any
                # executor gives the same cassette.
                yield strand(case, left, shelf, report)
            else:
                yield from (strand(case, [number], shelf, report) for number in left)

    def strand(
        case: Case, numbers: list[int], shelf: Shelf, report: Callable[[Trial], object]
    ) -> Strand[Played]:
        for number in numbers:
            if shelf.mode == "extend" and mode == "record":
                shelf.require_known_effects()
            played = yield stage.task(case, number, shelf)
            trial = load_trial(played.trial, stage.coder)
            shelf.save(played.recordings, crashed=trial.reply is None)
            played.trial.recorded = mode == "record" and not shelf.replaces
            if out:
                _files.append(out, played.trial)
            trials.append(trial)
            report(trial)

    with reporting(progress, len(cases) * count, len(done)) as report:
        drive(strands(report), stage.executor)
    return with_trials(header, trials, stage.coder)


def _start(out: Path, header: Header, *, resume: bool) -> list[SavedTrial]:
    """Write the file as the run starts, less any torn line, and give the trials that it keeps."""
    earlier: list[SavedTrial] = []
    if resume and not _files.is_blank(out):
        old, earlier = read_results(out)
        check_resumable(out, old, header)
        header.started = old.started
    _files.write(out, "results", header, earlier)
    return earlier
