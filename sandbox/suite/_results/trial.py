"""One run of one case."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any, Literal, get_args

from sandbox._trace import Trace
from sandbox.scoring import Score
from sandbox.suite._cases.case import Reply

Outcome = Literal["correct", "wrong", "abstained", "error", "miss", "broken"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Trial:
    """How trial number `trial` of the case with the id `case` went, redacted as its cassette is.

    `outcome` is `"correct"` if it passed, else `"wrong"`, `"abstained"`, `"error"` (the agent
    crashed), `"miss"` or `"broken"` (a check raised, or the sandbox had to stop). The last three
    have no `score`, and `error` holds their text. Trials that differ only in timing are equal.
    """

    case: str
    trial: int
    outcome: Outcome
    _: KW_ONLY
    category: str = "general"
    score: Score | None = None
    reply: Reply | None = None
    trace: Trace = field(default_factory=Trace)
    seconds: float = 0.0
    error: str | None = None
    input: Any = None
    tags: tuple[str, ...] = ()
    critical: bool = False
    meta: Mapping[str, Any] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        """Whether the trial earned the full reward."""
        return self.outcome == "correct"

    @property
    def reward(self) -> float:
        """The score's reward, or 0 for a trial that ended without a score."""
        return float(self.passed) if self.score is None else self.score.reward

    @property
    def reason(self) -> str | None:
        """One line on why the trial did not pass, or `None` if it did."""
        if self.passed:
            return None
        if self.score is not None and (name := self.score.first_failed) is not None:
            verdict = (self.score.rules | self.score.verdicts).get(name)
            text = name if verdict is None else f"{name}: {verdict.reason}"
        else:
            text = self.error or self.outcome
        return text.strip().partition("\n")[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trial) and self._content() == other._content()

    def __repr__(self) -> str:
        return f"<Trial {self.trial} of {self.case!r}: {self.outcome}>"

    def _content(self) -> list[object]:
        # Exceptions are equal only to themselves.
        steps = [(replace(step, error=None), repr(step.error)) for step in self.trace]
        names = [item.name for item in fields(self) if item.name not in ("trace", "seconds")]
        return [steps, *(getattr(self, name) for name in names)]
