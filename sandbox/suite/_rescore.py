"""Scoring saved trials by today's chains, with no agent, model or tool."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec

from sandbox._codec import key
from sandbox._errors import SandboxError
from sandbox._redaction import find_placeholder
from sandbox._trace import save_value
from sandbox.scoring import Judge, Run, Verdict
from sandbox.scoring._run import Check, NoWorld
from sandbox.suite._cases.case import Case
from sandbox.suite._results.gate import same_hash
from sandbox.suite._results.results import Results
from sandbox.suite._results.trial import Trial, load_trial, recast, save_again, save_trial
from sandbox.suite._running.plan import Setup, describe
from sandbox.suite._running.run import about_cases

_OUT_OF_ORDER = re.compile(r""", but (not after ['"].*|['"].* was not earned)$""")


def rescore(results: Results, cases: Sequence[Case], setup: Setup) -> Results:
    now, parts = replace(results, trials=[], **about_cases(cases, setup)), results.by("case")
    trials: list[Trial] = []
    for case in (case for case in cases if case.id in parts):
        hashes = now.checks[case.id]
        # Results of format 1 have only the case's hash to tell that its checks are unchanged.
        unchanged = same_hash(now.cases[case.id], results.cases[case.id])
        then = results.checks.get(case.id, hashes if unchanged else [])
        places = {
            id(check): place
            for check, digest in zip(case.chain._checks(), hashes, strict=True)
            for place, old in reversed(list(enumerate(then)))
            if same_hash(old, digest)
        }
        trials += [_rescored(trial, case, setup, places) for trial in parts[case.id].trials]
    return replace(now, trials=trials)


def _rescored(trial: Trial, case: Case, setup: Setup, places: Mapping[int, int]) -> Trial:
    """`places` has, by the `id` of each unchanged check, its place among the saved verdicts."""
    about = {name: getattr(case, name) for name in ("category", "critical", "tags", "meta")}
    coder, trial = setup.coder(), replace(trial, **about)
    try:
        then, now = (key(save_value(given, coder)) for given in (trial.input, case.input))
        if trial.input is not None and not find_placeholder(then) and then != now:
            raise SandboxError("The case's input has changed since this trial. Run it again.")
        if trial.score or (trial.reply and "Raised by the check of" in (trial.error or "")):
            trial = _scored(trial, case, setup, places if trial.score else {})
    except Exception as error:
        trial = replace(trial, outcome="broken", score=None, error=describe(error))
    return load_trial(save_trial(trial, coder, setup.redactor()), coder)


def _scored(trial: Trial, case: Case, setup: Setup, places: Mapping[int, int]) -> Trial:
    assert trial.reply is not None
    redacted = find_placeholder(msgspec.json.encode(save_again(trial)))
    then = [*trial.score.verdicts.values(), *trial.score.rules.values()] if trial.score else []
    has_world = setup.world_of(case) is not None

    def decide(name: str, check: Check, run: Run) -> bool | Verdict:
        place = places.get(id(check))
        try:
            # A check that saw the secrets knows better than one that sees placeholders.
            if not isinstance(check, Judge) and not (redacted and place is not None):
                return check(run)
        except NoWorld:
            if not has_world:
                raise
        if place is None:
            needs = "a model" if isinstance(check, Judge) else "the live world"
            raise SandboxError(
                f"{name} is new or edited, and needs {needs}, which rescoring lacks. Run the "
                "suite again; replay is enough."
            )
        reason, reordered = _OUT_OF_ORDER.subn("", then[place].reason)
        return Verdict(then[place].passed or bool(reordered), reason, then[place].step)

    run = recast(trial, Run, answer=trial.reply.answer)
    if has_world:
        run._guard = _no_world
    if isinstance(setup.abstained, Judge):
        setup = replace(setup, abstained=lambda _: trial.outcome == "abstained")
    score = case.chain._score(run, decide)
    return replace(trial, outcome=setup.outcome_of(score, run), score=score, error=None)


def _no_world() -> None:
    raise NoWorld("This reads the live world, which rescoring lacks. Run the suite again.")
