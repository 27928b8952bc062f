"""One run of one case, and its redacted JSON: a line of a results file, or a worker's answer."""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cache
from inspect import signature
from typing import Annotated, Any, Literal, TypeVar, get_args

import msgspec

from sandbox._codec import Coder
from sandbox._errors import UnstorableValue
from sandbox._protocols import Change
from sandbox._redaction import Redactor
from sandbox._trace import SavedStep, Trace, load_step, load_value, save_steps, save_value
from sandbox.scoring import Message, Score, Verdict
from sandbox.scoring._chain import Cause
from sandbox.suite._cases.case import Reply

T = TypeVar("T")

TrialOutcome = Literal["correct", "wrong", "abstained", "error", "miss", "broken"]
OUTCOMES: tuple[TrialOutcome, ...] = get_args(TrialOutcome)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Trial:
    """How trial number `trial` of the case with the id `case` went, redacted as its cassette is.

    `outcome` is `"correct"` if it passed, else `"wrong"`, `"abstained"`, `"error"` (the agent
    crashed), `"miss"` or `"broken"` (a check raised, or the sandbox had to stop). The last three
    have no `score`, and `error` holds their text.

    `changes` are the world's, if they were known without running a tool. `requests` counts the HTTP
    requests that were live, replayed and missed. Equality leaves out those two, timing and each
    step's `source`, which all depend on what was recorded before.
    """

    case: str
    trial: int
    outcome: TrialOutcome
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
    messages: tuple[Message, ...] = ()
    changes: tuple[Change, ...] | None = None
    requests: Mapping[str, int] = field(default_factory=dict)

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

    @property
    def cause(self) -> Cause | None:
        """Where a trial that was scored and failed went wrong: the first of these that applies.

        `"planning"`: a call was never made, was out of order or broke a rule. `"arguments"`: the
        right tool got the wrong ones. `"retrieval"`: the right call came back empty or failed.
        `"answer"`: the calls were right.
        """
        return self.score.cause if self.score else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trial) and self._content() == other._content()

    def __repr__(self) -> str:
        return f"<Trial {self.trial} of {self.case!r}: {self.outcome}>"

    def _content(self) -> list[object]:
        # Exceptions are equal only to themselves.
        steps = [
            (replace(step, error=None, source="live"), repr(step.error)) for step in self.trace
        ]
        apart = ("trace", "seconds", "changes", "requests")
        names = [item.name for item in fields(self) if item.name not in apart]
        return [steps, *(getattr(self, name) for name in names)]


Count = Annotated[int, msgspec.Meta(ge=0)]
Amount = Annotated[float, msgspec.Meta(ge=0)]
_ALREADY_REDACTED = Redactor()


class SavedVerdict(msgspec.Struct, omit_defaults=True):
    name: str
    passed: bool
    reason: str
    step: Count | None = None
    weight: Amount | None = None  # a rule has none


class SavedScore(msgspec.Struct, omit_defaults=True):
    reward: Amount
    passed: bool
    verdicts: list[SavedVerdict]
    first_failed: str | None = None
    faulted: bool = False
    retried: bool = False
    recovered: bool = False
    cause: Cause | None = None


class SavedReply(msgspec.Struct, omit_defaults=True):
    answer: Any
    abstained: bool = False
    tokens: Count | None = None
    cost: Amount | None = None
    turns: Count | None = None


class SavedTrial(msgspec.Struct, omit_defaults=True):
    """`input`, the answer, the values of `meta` and the parts of a change are stored trees."""

    case: str
    trial: Count
    outcome: TrialOutcome
    category: str
    seconds: Amount
    tags: tuple[str, ...] = ()
    critical: bool = False
    meta: dict[str, Any] = {}
    input: Any = None
    reply: SavedReply | None = None
    score: SavedScore | None = None
    error: str | None = None
    trace: list[SavedStep] = []
    messages: tuple[Message, ...] = ()
    changes: tuple[Change, ...] | None = None
    requests: dict[str, Count] = {}
    outage: bool = False  # the model's provider failed it, so a resumed run plays it again
    recorded: bool = False  # `record` had replaced the case's cassette, so a resumed run must not


def recast(source: object, cls: type[T], **changed: Any) -> T:
    """A `cls` with the fields of `source` that have the same names, but for those `changed`."""
    shared = (name for name in _fields_of(cls) if name not in changed and hasattr(source, name))
    return cls(**{name: getattr(source, name) for name in shared}, **changed)


_fields_of: Callable[[type], Iterable[str]] = cache(lambda cls: signature(cls).parameters)


def save_trial(trial: Trial, coder: Coder, redactor: Redactor) -> SavedTrial:
    def text(words: Any) -> Any:
        return words and save_text(words, redactor)

    def saved_change(change: Change) -> Change:
        # Under its name, which may be what tells that a lone value is a secret.
        name = change.key if isinstance(change.key, str) else change.table.rpartition("/")[2]
        sides = [{name: save_value(side, coder)} for side in (change.before, change.after)]
        key, before, after = redactor.tree([save_value(change.key, coder), *sides])
        return Change(text(change.table), key, *before.values(), *after.values())

    learned, reply, score, said = redactor.learned, trial.reply, trial.score, trial.messages
    rows = [
        SavedVerdict(text(name), held.passed, text(held.reason), held.step, weights.get(name))
        for named, weights in (score and [(score.verdicts, score.weights), (score.rules, {})]) or ()
        for name, held in named.items()
    ]
    first = text(score and score.first_failed)
    saved = recast(
        trial,
        SavedTrial,
        seconds=round(trial.seconds, 6),
        trace=save_steps(trial.trace, coder, redactor),
        meta=save_meta(trial.meta, coder, redactor),
        input=redactor.tree(save_value(trial.input, coder)),
        reply=reply and recast(reply, SavedReply, answer=redactor.tree(_answer_of(reply, coder))),
        score=score and recast(score, SavedScore, verdicts=rows, first_failed=first),
        error=text(trial.error),
        messages=tuple(replace(m, text=text(m.text), calls=(*map(text, m.calls),)) for m in said),
        changes=trial.changes and tuple(map(saved_change, trial.changes)),
        requests=dict(trial.requests),
    )
    # Any part may name a secret that stands unnamed in another, so it goes on until none is new.
    return saved if redactor.learned == learned else save_trial(trial, coder, redactor)


def load_trial(saved: SavedTrial, coder: Coder) -> Trial:
    reply, steps = saved.reply, [load_step(step, coder) for step in saved.trace]
    changes = saved.changes and tuple(
        Change(c.table, *(load_value(part, coder) for part in (c.key, c.before, c.after)))
        for c in saved.changes
    )
    return recast(
        saved,
        Trial,
        score=saved.score and _load_score(saved.score),
        reply=reply and recast(reply, Reply, answer=load_value(reply.answer, coder)),
        trace=Trace._of_run(lambda: steps, coder, _ALREADY_REDACTED),
        input=load_value(saved.input, coder),
        meta=load_meta(saved.meta, coder),
        changes=changes,
    )


def save_again(trial: Trial) -> SavedTrial:
    """Save a trial that has left its sandbox, with the classes that it was loaded with."""
    return save_trial(trial, trial.trace._coder, Redactor())


def save_meta(meta: Mapping[str, Any], coder: Coder, redactor: Redactor) -> dict[str, Any]:
    trees: dict[str, Any] = redactor.tree({n: save_value(v, coder) for n, v in meta.items()})
    return trees


def load_meta(trees: Mapping[str, Any], coder: Coder) -> dict[str, Any]:
    return {name: load_value(tree, coder) for name, tree in trees.items()}


def save_text(text: str, redactor: Redactor) -> str:
    return redactor.text(text).encode(errors="backslashreplace").decode()


def _answer_of(reply: Reply, coder: Coder) -> Any:
    with suppress(UnstorableValue):
        return coder.encode(reply.answer)
    with suppress(RecursionError):  # a framework's own object: its text is what a reader wants
        return coder.encode(str(reply.answer))
    return reprlib.repr(reply.answer)


def _load_score(saved: SavedScore) -> Score:
    score = recast(saved, Score, verdicts={}, weights={}, rules={})
    for row in saved.verdicts:
        named = score.rules if row.weight is None else score.verdicts
        # Two names that differed only in a secret are told apart by their place.
        name = f"{row.name} #{len(named) + 1}" if row.name in named else row.name
        named[name] = Verdict(row.passed, row.reason, row.step)
        if row.weight is not None:
            score.weights[name] = row.weight
    return score
