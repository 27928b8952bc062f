"""From a run to a trial's outcome."""

from collections.abc import Callable, Iterable
from typing import Any

from sandbox.scoring import Run, Score
from sandbox.scoring._run import Check
from sandbox.suite._results.trial import TrialOutcome


class GuardedRun(Run):
    """Calls `guard` before a check first reads the world."""

    guard: Callable[[], object] = object

    def _caught_up(self, given: Any) -> Any:
        self.guard()
        return super()._caught_up(given)

    def _changed(self) -> Iterable[Any]:
        self.guard()
        return super()._changed()


def outcome_of(score: Score, run: Run, abstained: Check | None) -> TrialOutcome:
    if score.passed:
        return "correct"
    return "abstained" if run.reply.abstained or (abstained and abstained(run)) else "wrong"
