"""Finding the size of result below which a case fails."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, get_args

from sandbox import faults
from sandbox._calls import Outcome
from sandbox._errors import SandboxError
from sandbox.faults._fault import Target
from sandbox.suite._results.trial import Trial
from sandbox.suite._running.play import Injection, Played
from sandbox.suite._running.schedule import Strand, drive
from sandbox.suite._sweep.passing import Passing, Sweeper
from sandbox.suite._sweep.sweep import Threshold, Unit


@dataclass(frozen=True, slots=True)
class Budget:
    """Which tools' results are cut, and how they are measured."""

    tool: str
    unit: Unit
    count: Callable[[str], int] | None

    def __post_init__(self) -> None:
        if self.unit not in get_args(Unit):
            raise SandboxError(f"{self.unit!r} is not a unit. Use {', '.join(get_args(Unit))}.")
        if (self.unit == "tokens") != (self.count is not None):
            raise SandboxError('"tokens" and count= go together: count(text) gives a number.')

    def of(self, size: int) -> Injection:
        budget: dict[str, Any] = {self.unit: size}
        return Injection(self.tool, faults.truncate(**budget, count=self.count))

    def sizes(self, trial: Trial) -> list[int]:
        """The size of each result that the budget applies to."""
        cuts = (
            self.of(0).fault._apply(Outcome(step.result), Target(step.tool, False, list, list)).cut
            for step in trial.trace
            if step.error is None and fnmatchcase(step.tool, self.tool)
        )
        return [cut.total if cut else 0 for cut in cuts]


def sweep_budget(
    sweeper: Sweeper, runs: Sequence[Passing], budget: Budget
) -> tuple[list[Threshold], dict[str, str]]:
    """Each case's threshold, and the reason for each case that has none."""
    found: dict[str, Threshold | str] = {run.case.id: "" for run in runs}

    def strand(run: Passing) -> Strand[Played]:
        case = run.case.id
        passes_at: int | None = None
        size, failing = max(budget.sizes(run.trial), default=0), None
        while True:
            trial, played = yield from sweeper.again(run, budget.of(size))
            if trial.passed:
                passes_at = size
            elif trial.outcome == "broken":
                found[case] = f"broken at {size} {budget.unit} ({trial.reason})"
                return
            else:
                failing = Threshold(case, budget.unit, size + 1, size, played.inject, trial)
            if passes_at is None:  # redaction made a result look smaller than the agent sees it
                whole = max((step.cut.total for step in trial.trace if step.cut), default=0)
                if whole <= size:
                    found[case] = f"it also fails with nothing cut ({trial.reason})"
                    return
                size = whole
                continue
            # Halving comes down from above, as an agent may well cope with no result at all and
            # yet be misled by half of one.
            lowest = failing.passes_at if failing else 0
            if passes_at == lowest:
                found[case] = failing or Threshold(case, budget.unit, 0)
                return
            size = (lowest + passes_at) // 2

    drive(map(strand, runs), sweeper.stage.executor)
    return (
        [item for item in found.values() if isinstance(item, Threshold)],
        {case: why for case, why in found.items() if isinstance(why, str)},
    )
