"""The trials of a run, with what they were run from."""

import os
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from sandbox import _files
from sandbox._codec import Codec, Coder
from sandbox._errors import CassetteMiss, SandboxError
from sandbox._redaction import Redactor
from sandbox._text import one_line, plural
from sandbox.scoring import pass_at_k, pass_hat_k
from sandbox.suite._results import trial as stored
from sandbox.suite._results.summary import Summary, mean_over_cases, rate_text, summarize, tally
from sandbox.suite._results.trial import Count, SavedTrial, Trial, recast
from sandbox.suite._text import Table, listed, table

H = TypeVar("H")

RESULTS = _files.Kind("results", "a results file", "run the suite again")

_FIELDS = ("case", "category", "cause", "critical", "outcome", "passed", "tags", "trial")
_FAILURES_SHOWN = 20


class ResultsHeader(msgspec.Struct):
    """`meta` holds stored trees, and `cases` each case's hash, in the order of the suite."""

    suite: str
    cases: dict[str, str]
    trials_per_case: Count | None = None
    mode: str | None = None
    commit: str | None = None
    seed: str | None = None
    started: str | None = None
    meta: dict[str, Any] = {}
    selected: bool = False
    tells_abstention: bool = False
    checks: dict[str, list[str]] = {}
    checkpoints: dict[str, list[str]] = {}
    planned: dict[str, Count] = {}
    seeds: dict[str, str] = {}
    sources: dict[str, dict[str, str]] = {}  # only for resuming, so `Results` has none


@dataclass(frozen=True, repr=False)
class Results:
    """A run's `trials`, by case and then by number. `print(results)` gives its figures.

    The rest says what was run: the `commit`, the user's `meta`, a hash of each of the `cases` and
    of each of their `checks`, and the names of their `checkpoints`. `seed` is a hash of the worlds,
    `now` and `fault_seed`, and `seeds` has one for each of those that was known. `planned` holds
    the cases that were to have other than `trials_per_case` trials. `selected` says that tags or
    ids narrowed the run, and `tells_abstention` that the suite had `abstained=`.
    """

    trials: Sequence[Trial]
    _: KW_ONLY
    suite: str = ""
    meta: Mapping[str, Any] = field(default_factory=dict)
    commit: str | None = None
    mode: str | None = None
    started: str | None = None
    seed: str | None = None
    cases: Mapping[str, str] = field(default_factory=dict)
    trials_per_case: int | None = None
    selected: bool = False
    tells_abstention: bool = False
    checks: Mapping[str, list[str]] = field(default_factory=dict)
    checkpoints: Mapping[str, list[str]] = field(default_factory=dict)
    planned: Mapping[str, int] = field(default_factory=dict)
    seeds: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        trials = list(self.trials)
        cases = {**self.cases, **{t.case: "" for t in trials if t.case not in self.cases}}
        places = {case: place for place, case in enumerate(cases)}
        trials.sort(key=lambda trial: (places[trial.case], trial.trial))
        object.__setattr__(self, "trials", trials)
        object.__setattr__(self, "cases", cases)

    @property
    def missing(self) -> int:
        """How many of the planned trials are absent, as after a run was killed."""
        plan = {case: self.planned.get(case, self.trials_per_case or 0) for case in self.cases}
        return sum(plan.values()) - sum(trial.trial < plan[trial.case] for trial in self.trials)

    @property
    def pass_rate(self) -> float:
        """The share of trials that passed, or 0 if there are none."""
        return sum(trial.passed for trial in self.trials) / (len(self.trials) or 1)

    @property
    def requests(self) -> Counter[str]:
        """How many HTTP requests were `"live"`, `"replayed"` and `"missed"`."""
        return sum((Counter(trial.requests) for trial in self.trials), Counter())

    def pass_at(self, k: int) -> float:
        """The chance that at least one of `k` trials of a case passes, as a mean over cases."""
        return mean_over_cases(pass_at_k, tally(self.trials), k)

    def pass_hat(self, k: int) -> float:
        """The chance that all of `k` trials of a case pass, as a mean over cases."""
        return mean_over_cases(pass_hat_k, tally(self.trials), k)

    def summary(self) -> Summary:
        """Every figure of these trials."""
        return summarize(self.trials, self.tells_abstention, self.checkpoints)

    def by(self, field: str) -> dict[Any, "Results"]:
        """Split the trials by one of their fields, such as `"category"`, or a key of their `meta`.

        By `"tags"`, a trial is in the part for each tag that it has.
        """
        keys = dict.fromkeys(key for trial in self.trials for key in trial.meta)
        if self.trials and field not in _FIELDS and field not in keys:
            raise SandboxError(f"Trials have no {field!r}. Use {', '.join([*_FIELDS, *keys])}.")
        parts: dict[Any, list[Trial]] = {}
        for trial in self.trials:
            value = getattr(trial, field) if field in _FIELDS else trial.meta.get(field)
            for item in value if isinstance(value, tuple | list) else [value]:
                parts.setdefault(item, []).append(trial)
        return {value: self._part(trials) for value, trials in parts.items()}

    def failed_calls(self, **labels: Any) -> list[tuple[str, int]]:
        """Rank cases by their empty or failed calls to tools that have these `labels`.

        `failed_calls(tier="fallback")` tells which tools are worth building next. With labels,
        every such call in a trial that failed counts too. Injected faults and misses never do.
        """
        return Counter(
            trial.case
            for trial in self.trials
            for step in trial.trace
            if (step.status != "ok" or (labels and not trial.passed))
            and not (step.faults or isinstance(step.error, CassetteMiss))
            and labels.items() <= step.labels.items()
        ).most_common()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a results file, as `suite.run(out=...)` does."""
        header = recast(self, ResultsHeader, meta=stored.save_meta(self.meta, Coder(), Redactor()))
        _files.write_lines(Path(path), RESULTS, header, map(stored.save_again, self.trials))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, types: Iterable[Codec | type] = ()) -> "Results":
        """Read a results file. A value whose class is not at hand stays as tagged JSON."""
        (header, saved), coder = read_results(Path(path)), Coder(types)
        return with_trials(header, [stored.load_trial(row, coder) for row in saved], coder)

    def __repr__(self) -> str:
        passes = sum(trial.passed for trial in self.trials)
        return f"<Results of {self.suite!r}: {passes} of {len(self.trials)} trials passed>"

    def __str__(self) -> str:
        facts = [plural(len(self.cases), "case"), self.mode, self.commit and self.commit[:10]]
        facts += [f"{name}={value}" for name, value in self.meta.items()]
        title = f"{one_line(self.suite or 'Results')}: {listed(filter(None, facts))}"
        title = "\n".join([title, *self._shortfall("This run")])
        if asked := self.requests:
            real = sum(step.source == "live" for trial in self.trials for step in trial.trace)
            counts = (f"{asked[kind]:,} {kind}" for kind in ("live", "replayed", "missed"))
            title += f"\nRequests: {', '.join(counts)}. Tools: {plural(real, 'real call')}."
        summaries = {name: part.summary() for name, part in self.by("category").items()}
        rates = [["category", "passed", "rate", "reward"]] + [
            [name, f"{s.passes}/{s.trials}", rate_text(s), f"{s.mean_reward:.3f}"]
            for name, s in summaries.items()
        ]
        parts = [title, str(self.summary()), *[table(rates)] * (len(summaries) > 1)]
        if (failing := self._failing()).rows:
            rest = len(failing.rows[_FAILURES_SHOWN:])
            more = f"\nand {rest:,} more" if rest else ""
            parts.append(table([failing.columns, *failing.rows[:_FAILURES_SHOWN]]) + more)
        return "\n\n".join(parts)

    def _shortfall(self, subject: str) -> Iterator[str]:
        """A sentence on the trials that it lacks, if it does."""
        if self.missing:
            yield f"{subject} is unfinished: it lacks {plural(self.missing, 'trial')}."
        elif saved := sum(max(0, (self.trials_per_case or 0) - n) for n in self.planned.values()):
            yield f"{subject} stopped early to pass its gate, which saved {plural(saved, 'trial')}."

    def _only(self, cases: Container[str]) -> "Results":
        kept = {case: digest for case, digest in self.cases.items() if case in cases}
        return replace(self, trials=[t for t in self.trials if t.case in cases], cases=kept)

    def _part(self, trials: list[Trial]) -> "Results":
        cases = {trial.case: self.cases[trial.case] for trial in trials}
        return replace(self, trials=trials, cases=cases, trials_per_case=None, planned={})

    def _failing(self) -> Table:
        """The cases that did not always pass, worst first."""
        first = {trial.case: trial for trial in reversed(self.trials) if not trial.passed}
        counts = sorted(tally(self.trials).items(), key=lambda item: item[1][0] / item[1][1])
        rows = [
            [case, f"{passes}/{count}", first[case].outcome, first[case].reason]
            for case, (passes, count) in counts
            if case in first
        ]
        return Table("Failing cases", ["case", "passed", "first failure", ""], rows)


def read_records(
    path: Path, kind: _files.Kind, header_type: type[H], record_type: Any
) -> tuple[H, list[Any]]:
    """Only results grow line by line, so only there may a killed run have torn the last."""
    records, decode = list[Any](), msgspec.json.Decoder(record_type).decode
    header = _files.read_lines(
        path, kind, header_type, lambda text, _: records.append(decode(text)), torn=kind is RESULTS
    )
    if header is None:
        problem = "it is empty, or no line ends in LF" if path.exists() else "there is no such file"
        raise SandboxError(f"Can't read {path}: {problem}. Check the path, or {kind.remake}.")
    return header, records


def read_results(path: Path, record: type = SavedTrial) -> tuple[ResultsHeader, list[Any]]:
    header, saved = read_records(path, RESULTS, ResultsHeader, record)
    for (case, trial), count in Counter((row.case, row.trial) for row in saved).most_common(1):
        if count > 1:
            raise SandboxError(
                f"{path} holds trial {trial} of {case!r} {count} times, which would skew every "
                "figure. Give each run a file of its own."
            )
    return header, saved


def with_trials(header: ResultsHeader, trials: Sequence[Trial], coder: Coder) -> Results:
    return recast(header, Results, trials=trials, meta=stored.load_meta(header.meta, coder))
