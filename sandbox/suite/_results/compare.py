"""Several runs side by side."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from sandbox._text import one_line
from sandbox.suite._results.gate import describe_changes
from sandbox.suite._results.results import Results
from sandbox.suite._results.summary import Summary, rate_text
from sandbox.suite._text import table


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
        def row(
            label: str, parts: Mapping[str, Summary], show: Callable[[Summary], str]
        ) -> list[str]:
            return [label, *(show(parts[name]) if name in parts else "-" for name in self.names)]

        rows = [["", *self.names]]
        rows += [row(name, parts, rate_text) for name, parts in self.categories.items()]
        rows += [row(label, self.overall, show) for label, show in MEASURES.items()]
        rows = [cells for cells in rows if set(cells[1:]) != {"-"}]
        return "\n".join([table(rows), *map(one_line, self.notes)])


MEASURES: dict[str, Callable[[Summary], str]] = {
    "overall": rate_text,
    "mean reward": lambda s: f"{s.mean_reward:.3f}",
    "wrong": lambda s: str(s.outcomes["wrong"]),
    "unstable cases": lambda s: str(len(s.unstable)),
    "tokens p50": lambda s: f"{s.tokens.p50:,.0f}" if s.tokens else "-",
    "cost a trial": lambda s: f"{s.cost.total / s.cost.count:.4g}" if s.cost else "-",
    "seconds p50": lambda s: f"{s.seconds.p50:.3g}" if s.seconds else "-",
}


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
        if results.missing:
            notes.append(f"{name} is unfinished.")
    overall = {name: results.summary() for name, results in named.items()}
    return Comparison(tuple(named), overall, categories, tuple(notes))


def _named(runs: list[Results]) -> dict[str, Results]:
    names = [str(results.meta.get("model") or results.suite or "run") for results in runs]
    uses = Counter(names)
    return {
        name if uses[name] == 1 else f"{name} #{number}": results
        for number, (name, results) in enumerate(zip(names, runs, strict=True), 1)
    }
