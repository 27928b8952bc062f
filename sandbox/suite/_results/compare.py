"""Several runs side by side."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from sandbox._text import one_line
from sandbox.scoring._chain import CAUSES
from sandbox.suite._results.gate import describe_changes
from sandbox.suite._results.results import MEASURES, Results, Summary, rate_text
from sandbox.suite._text import Table, amount, table


@dataclass(frozen=True, slots=True)
class Comparison:
    """Each run's `Summary` by its name, `overall` and in each of `categories` that it has.

    `notes` says where a run's cases are not the first run's, or where it is unfinished.
    """

    names: tuple[str, ...]
    overall: Mapping[str, Summary]
    categories: Mapping[str, Mapping[str, Summary]]
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        parts = [*self.categories.items(), ("overall", self.overall)]
        rates = [[c, *(rate_text(p[n]) if n in p else "-" for n in self.names)] for c, p in parts]
        *_, failures, (_, columns, usage) = self._tables()
        blocks = table([["", *self.names], *rates, *failures.rows]), table([columns, *usage])
        return "\n".join(["\n\n".join(blocks), *map(one_line, self.notes)])

    def _tables(self) -> list[Table]:
        """A column for each run. A cell holds text, a `Summary`, a share, or `None`."""
        names, runs = self.names, list(self.overall.values())
        parts = [*self.categories.items(), ("All", self.overall)]
        rates: list[Any] = [[label, *map(part.get, names)] for label, part in parts]
        earned = sorted(runs[0].checkpoints.items(), key=lambda pair: pair[1]) if runs else []
        checkpoints: list[Any] = [[c, *(s.checkpoints.get(c) for s in runs)] for c, _ in earned]
        failures: list[Any] = [
            ["mean reward", *(f"{s.mean_reward:.3f}" for s in runs)],
            ["wrong", *(s.outcomes["wrong"] for s in runs)],
            ["unstable cases", *(len(s.unstable) for s in runs)],
        ]
        for cause in (cause for cause in CAUSES if any(cause in s.causes for s in runs)):
            counts = (s.causes.get(cause, 0) if s.causes else "-" for s in runs)
            failures.append([f"cause: {cause}", *counts])
        usage = [["trials", *(f"{s.trials:,}" for s in runs)]]
        for measure in MEASURES:
            spreads = [getattr(s, measure) for s in runs]
            for name in ("mean", "p99", "total") if any(spreads) else ():
                figures = (amount(getattr(s, name)) if s else "-" for s in spreads)
                usage.append([f"{measure} {name}", *figures])
        return [
            Table("Pass rate by category", ["Category", *names], rates),
            Table("Pass rate by checkpoint", ["Checkpoint", *names], checkpoints),
            Table("Failures", ["Measure", *names], failures),
            Table("Cost and time", ["cost and time", *names], usage),
        ]


def compare(runs: Mapping[str, Results] | Iterable[Results]) -> Comparison:
    """Put runs side by side. Those of a list are named by their `meta["model"]`, or their suite."""
    if not isinstance(runs, Mapping):
        listed = list(runs)
        names = [str(results.meta.get("model") or results.suite or "run") for results in listed]
        names = [f"{it} #{n}" if names.count(it) > 1 else it for n, it in enumerate(names, 1)]
        runs = dict(zip(names, listed, strict=True))
    categories, notes, first = dict[str, dict[str, Summary]](), [], next(iter(runs), "")
    for name, results in runs.items():
        for category, part in results.by("category").items():
            categories.setdefault(category, {})[name] = part.summary()
        if difference := describe_changes(runs[first].cases, results.cases):
            notes.append(f"{name} ran other cases than {first} ({difference}).")
        notes += results._shortfall(name)
    overall = {name: results.summary() for name, results in runs.items()}
    return Comparison(tuple(runs), overall, categories, tuple(notes))
