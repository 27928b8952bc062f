"""A trial as redacted JSON: a line of a results file, and what a worker sends back."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import msgspec

from sandbox._codec import Coder
from sandbox._errors import UnstorableValue
from sandbox._redaction import Redactor
from sandbox._trace import SavedStep, Trace, load_step, load_value, save_steps, save_value
from sandbox.scoring import Score, Verdict
from sandbox.suite._cases.case import Reply
from sandbox.suite._results.trial import Outcome, Trial

Count = Annotated[int, msgspec.Meta(ge=0)]
Amount = Annotated[float, msgspec.Meta(ge=0)]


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


class SavedReply(msgspec.Struct, omit_defaults=True):
    answer: Any
    abstained: bool = False
    tokens: Count | None = None
    cost: Amount | None = None
    turns: Count | None = None


class SavedTrial(msgspec.Struct, omit_defaults=True):
    """`input`, the answer and the values of `meta` are stored trees."""

    case: str
    trial: Count
    outcome: Outcome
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
    recorded: bool = False  # `record` had replaced the case's cassette, so a resumed run must not


def save_trial(trial: Trial, coder: Coder, redactor: Redactor) -> SavedTrial:
    # Any part may name a secret that stands unnamed in another, so it goes on until none is new.
    while True:
        learned = redactor.learned
        saved = _save_trial(trial, coder, redactor)
        if redactor.learned == learned:
            return saved


def load_trial(saved: SavedTrial, coder: Coder) -> Trial:
    reply, steps = saved.reply, [load_step(step, coder) for step in saved.trace]
    return Trial(
        saved.case,
        saved.trial,
        saved.outcome,
        category=saved.category,
        score=_load_score(saved.score) if saved.score else None,
        reply=_load_reply(reply, coder) if reply else None,
        trace=Trace._of_run(lambda: steps, coder, _ALREADY_REDACTED),
        seconds=saved.seconds,
        error=saved.error,
        input=load_value(saved.input, coder),
        tags=saved.tags,
        critical=saved.critical,
        meta=load_meta(saved.meta, coder),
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


_ALREADY_REDACTED = Redactor()


def _save_trial(trial: Trial, coder: Coder, redactor: Redactor) -> SavedTrial:
    return SavedTrial(
        trial.case,
        trial.trial,
        trial.outcome,
        trial.category,
        round(trial.seconds, 6),
        trial.tags,
        trial.critical,
        trace=save_steps(trial.trace, coder, redactor),
        meta=save_meta(trial.meta, coder, redactor),
        input=redactor.tree(save_value(trial.input, coder)),
        reply=_save_reply(trial.reply, coder, redactor) if trial.reply else None,
        score=_save_score(trial.score, redactor) if trial.score else None,
        error=trial.error and save_text(trial.error, redactor),
    )


def _save_reply(reply: Reply, coder: Coder, redactor: Redactor) -> SavedReply:
    try:
        answer = coder.encode(reply.answer)
    except UnstorableValue:  # a framework's own object: its text is what a reader wants
        answer = coder.encode(str(reply.answer))
    return SavedReply(redactor.tree(answer), reply.abstained, reply.tokens, reply.cost, reply.turns)


def _load_reply(saved: SavedReply, coder: Coder) -> Reply:
    return Reply(**msgspec.structs.asdict(saved) | {"answer": load_value(saved.answer, coder)})


def _save_score(score: Score, redactor: Redactor) -> SavedScore:
    def rows(verdicts: Mapping[str, Verdict], weights: Mapping[str, float]) -> list[SavedVerdict]:
        return [
            SavedVerdict(
                save_text(name, redactor),
                verdict.passed,
                save_text(verdict.reason, redactor),
                verdict.step,
                weights.get(name),
            )
            for name, verdict in verdicts.items()
        ]

    return SavedScore(
        score.reward,
        score.passed,
        rows(score.verdicts, score.weights) + rows(score.rules, {}),
        score.first_failed and save_text(score.first_failed, redactor),
        score.faulted,
        score.retried,
        score.recovered,
    )


def _load_score(saved: SavedScore) -> Score:
    checkpoints = _by_name(row for row in saved.verdicts if row.weight is not None)
    rules = _by_name(row for row in saved.verdicts if row.weight is None)
    return Score(
        reward=saved.reward,
        passed=saved.passed,
        first_failed=saved.first_failed,
        verdicts={name: Verdict(v.passed, v.reason, v.step) for name, v in checkpoints.items()},
        weights={name: row.weight or 0.0 for name, row in checkpoints.items()},
        rules={name: Verdict(v.passed, v.reason, v.step) for name, v in rules.items()},
        faulted=saved.faulted,
        retried=saved.retried,
        recovered=saved.recovered,
    )


def _by_name(rows: Iterable[SavedVerdict]) -> dict[str, SavedVerdict]:
    """Two names that differed only in a secret are told apart by their place."""
    named: dict[str, SavedVerdict] = {}
    for place, row in enumerate(rows, 1):
        named[f"{row.name} #{place}" if row.name in named else row.name] = row
    return named
