"""The score of one run, and its table."""

import textwrap
from dataclasses import dataclass

from sandbox.scoring._run import Verdict

_WIDTH = 100
_LONGEST_NAME = 36
_LONGEST_REASON = 4  # lines


@dataclass(frozen=True, slots=True)
class Score:
    """How a run did on a chain. `print(score)` gives a table, with a reason for each checkpoint.

    `reward` is the share of the weight earned, or 0 if a rule was broken, and `passed` means all
    of it. `first_failed` names the first weighted checkpoint not earned, else the first broken
    rule. `verdicts` and `weights` go by checkpoint, and `rules` by rule.

    `faulted` says that a fault changed something, `retried` that a faulted tool was called again,
    and `recovered` that the run was faulted and passed.
    """

    reward: float
    passed: bool
    first_failed: str | None
    verdicts: dict[str, Verdict]
    weights: dict[str, float]
    rules: dict[str, Verdict]
    faulted: bool
    retried: bool
    recovered: bool

    def __str__(self) -> str:
        rows = [["", "checkpoint", "weight", "step", "reason"]]
        rows += [_row(name, f"{self.weights[name]:g}", v) for name, v in self.verdicts.items()]
        rows += [_row(name, "rule", verdict) for name, verdict in self.rules.items()]
        return "\n".join([*_table(rows), self._summary()])

    def _summary(self) -> str:
        result = "passed" if self.passed else f"failed at {_printable(self.first_failed or '')}"
        # Rounding must not show a failed run as 1.00.
        summary = f"reward {self.reward if self.passed else min(self.reward, 0.99):.2f}, {result}"
        if not self.faulted:
            return summary
        retried, recovered = ("" if flag else "not " for flag in (self.retried, self.recovered))
        return f"{summary}; faulted, {retried}retried, {recovered}recovered"


def _row(name: str, weight: str, verdict: Verdict) -> list[str]:
    name = _printable(name)
    if len(name) > _LONGEST_NAME:
        name = name[: _LONGEST_NAME - 3] + "..."
    step = "" if verdict.step is None else str(verdict.step + 1)
    return ["pass" if verdict.passed else "FAIL", name, weight, step, _printable(verdict.reason)]


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    lines = []
    for *cells, reason in rows:
        start = "".join(f"{cell:{width}}  " for cell, width in zip(cells, widths, strict=True))
        first, *rest = textwrap.wrap(
            reason, _WIDTH - len(start), max_lines=_LONGEST_REASON, placeholder=" ..."
        ) or [""]
        lines += [(start + first).rstrip(), *(" " * len(start) + line for line in rest)]
    return lines


def _printable(text: str) -> str:
    """A reason may quote a tool or a model, whose control characters must not reach a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(text.split()))
