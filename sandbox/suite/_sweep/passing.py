"""What both sweeps do first: find a passing run of each case."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass

from sandbox.suite._cases.case import Case
from sandbox.suite._results.saved import load_trial
from sandbox.suite._results.trial import Trial
from sandbox.suite._running.cassettes import Shelf
from sandbox.suite._running.play import Injection, Played
from sandbox.suite._running.schedule import Strand, drive
from sandbox.suite._running.workers import Stage

Attempt = Generator[Callable[[], Played], Played, tuple[Trial, Played]]


@dataclass(frozen=True, slots=True)
class Passing:
    """A case's passing run, with the recordings that every broken run starts from."""

    case: Case
    trial: Trial
    played: Played
    shelf: Shelf


@dataclass(frozen=True, slots=True)
class Sweeper:
    stage: Stage
    report: Callable[[Trial], object]

    def find_passing(
        self, shelves: Iterable[tuple[Case, Shelf]], tries: int
    ) -> tuple[list[Passing], dict[str, str]]:
        """The passing runs, and the reason for each case that has none, in the cases' order."""
        found: dict[str, Passing | str] = {}

        def strand(case: Case, shelf: Shelf) -> Strand[Played]:
            for number in range(tries):
                trial, played = yield from self._play(case, number, shelf, None)
                shelf.hold(played.recordings)
                if trial.passed:
                    found[case.id] = Passing(case, trial, played, shelf)
                    return
                found.setdefault(case.id, f"no trial passed in {tries} ({trial.reason})")

        pairs = list(shelves)
        drive((strand(*pair) for pair in pairs), self.stage.executor)
        ordered = {case.id: found[case.id] for case, _ in pairs}
        return (
            [run for run in ordered.values() if isinstance(run, Passing)],
            {case: why for case, why in ordered.items() if isinstance(why, str)},
        )

    def again(self, run: Passing, injection: Injection) -> Attempt:
        """Play a passing run again with a fault. What that records is thrown away."""
        return self._play(run.case, run.trial.trial, run.shelf, injection)

    def _play(self, case: Case, number: int, shelf: Shelf, injection: Injection | None) -> Attempt:
        played = yield self.stage.task(case, number, shelf, injection)
        trial = load_trial(played.trial, self.stage.coder)
        self.report(trial)
        return trial, played
