"""Several runs side by side."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from sandbox._text import one_line
from sandbox.scoring._cause import CAUSES
from sandbox.suite._results.gate import describe_changes
from sandbox.suite._results.results import Results
from sandbox.suite._results.summary import MEASURES, Summary, rate_text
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
        rates = [("", *self.names)] + [
            (label, *(rate_text(parts[name]) if name in parts else "-" for name in self.names))
            for label, parts in [*self.categories.items(), ("overall", self.overall)]
        ]
        failures, usage = self._failures(), self._usage()
        blocks = table([*rates, *failures.rows]), table([usage.columns, *usage.rows])
        return "\n".join(["\n\n".join(blocks), *map(one_line, self.notes)])

    def _failures(self) -> Table:
        shown: dict[str, Callable[[Summary], str]] = {
            "mean reward": lambda s: f"{s.mean_reward:.3f}",
            "wrong": lambda s: str(s.outcomes["wrong"]),
            "unstable cases": lambda s: str(len(s.unstable)),
        }
        summaries = self.overall.values()
        rows = [[label, *map(show, summaries)] for label, show in shown.items()]
        rows += [
            [
                f"cause: {cause}",
                *(str(s.causes.get(cause, 0)) if s.causes else "-" for s in summaries),
            ]
            for cause in CAUSES
            if any(cause in s.causes for s in summaries)
        ]
        return Table("Failures", ["Measure", *self.names], rows)

    def _usage(self) -> Table:
        rows = [["trials", *(f"{summary.trials:,}" for summary in self.overall.values())]]
        for measure in MEASURES:
            spreads = [getattr(summary, measure) for summary in self.overall.values()]
            rows += [
                [f"{measure} {name}", *(amount(getattr(s, name)) if s else "-" for s in spreads)]
                for name in ("mean", "p99", "total")
                if any(spreads)
            ]
        return Table("Cost and time", ["cost and time", *self.names], rows)


def compare(runs: Mapping[str, Results] | Iterable[Results]) -> Comparison:
    """Put runs side by side. Those of a list are named by their `meta["model"]`, or their suite."""
    named = dict(runs) if isinstance(runs, Mapping) else _named(list(runs))
    categories: dict[str, dict[str, Summary]] = {}
    notes, first = [], next(iter(named), "")
    for name, results in named.items():
        for category, part in results.by("category").items():
            categories.setdefault(category, {})[name] = part.summary()
        if difference := describe_changes(named[first].cases, results.cases):
            notes.append(f"{name} ran other cases than {first} ({difference}).")
        notes += results._shortfall(name)
    overall = {name: results.summary() for name, results in named.items()}
    return Comparison(tuple(named), overall, categories, tuple(notes))


def _named(runs: list[Results]) -> dict[str, Results]:
    names = [str(results.meta.get("model") or results.suite or "run") for results in runs]
    uses = Counter(names)
    return {
        name if uses[name] == 1 else f"{name} #{number}": results
        for number, (name, results) in enumerate(zip(names, runs, strict=True), 1)
    }
