"""From a run to a trial's outcome: as it ends, or later from what was saved of it."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import msgspec

from sandbox._codec import Coder, key
from sandbox._errors import SandboxError
from sandbox._redaction import Redactor, find_placeholder
from sandbox._trace import save_value
from sandbox.scoring import Chain, Judge, Run, Score, Verdict
from sandbox.scoring._run import Check, NoWorld
from sandbox.scoring._spelling import exact
from sandbox.suite._cases.case import Case
from sandbox.suite._results.trial import (
    Trial,
    TrialOutcome,
    load_trial,
    save_again,
    save_text,
    save_trial,
)

_OUT_OF_ORDER = re.compile(r""", but (not after ['"].*|['"].* was not earned)$""")


class GuardedRun(Run):
    """Calls `guard` before a check first reads the world."""

    guard: Callable[[], object] = object

    def _caught_up(self, given: Any) -> Any:
        self.guard()
        return super()._caught_up(given)

    def _changed(self) -> Iterable[Any]:
        self.guard()
        return super()._changed()


def outcome_of(score: Score, run: Run, abstained: Check | None) -> TrialOutcome:
    if score.passed:
        return "correct"
    return "abstained" if run.reply.abstained or (abstained and abstained(run)) else "wrong"


def check_hashes(chain: Chain, redactor: Redactor) -> list[str]:
    """In the order of a score's verdicts and then its rules. A name or a weight does not count."""
    spelled = [f"{exact(point.check)} {point.after}" for point in chain.checkpoints]
    spelled += [f"{exact(rule)} ()" for rule in chain.rules]
    return [hashlib.sha256(save_text(text, redactor).encode()).hexdigest()[:12] for text in spelled]


class Rescorer:
    """Scores one case's saved trials by today's chain, with no agent, model or tool."""

    def __init__(
        self,
        case: Case,
        hashes_then: list[str],
        abstained: Check | None,
        coder: Coder,
        redactor: Callable[[], Redactor],
        *,
        has_world: bool,
    ) -> None:
        self._case, self._abstained, self._has_world = case, abstained, has_world
        self._coder, self._redactor = coder, redactor
        chain = case.chain
        checks = [*(point.check for point in chain.checkpoints), *chain.rules]
        self._places = {  # of the unchanged checks, among the saved verdicts
            id(check): hashes_then.index(digest)
            for check, digest in zip(checks, check_hashes(chain, redactor()), strict=True)
            if digest in hashes_then
        }

    def rescore(self, trial: Trial) -> Trial:
        case = self._case
        found: dict[str, Any] = {"category": case.category, "critical": case.critical}
        found |= {"tags": tuple(case.tags), "meta": case.meta or {}}
        try:
            self._require_same_input(trial)
            if trial.score or (trial.reply and "Raised by the check of" in (trial.error or "")):
                found |= self._scored(trial)
        except Exception as error:
            text = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
            found |= {"outcome": "broken", "score": None, "error": text}
        saved = save_trial(replace(trial, **found), self._coder, self._redactor())
        return load_trial(saved, self._coder)

    def _require_same_input(self, trial: Trial) -> None:
        then, now = (save_value(given, self._coder) for given in (trial.input, self._case.input))
        saved, known = key(then), trial.input is not None
        if known and not find_placeholder(saved) and saved != key(now):
            raise SandboxError("The case's input has changed since this trial. Run it again.")

    def _scored(self, trial: Trial) -> Mapping[str, Any]:
        assert trial.reply is not None
        redacted = find_placeholder(msgspec.json.encode(save_again(trial)))
        then = [*trial.score.verdicts.values(), *trial.score.rules.values()] if trial.score else []

        def decide(name: str, check: Check, run: Run) -> bool | Verdict:
            place = self._places.get(id(check)) if then else None
            try:
                # A check that saw the secrets knows better than one that sees placeholders.
                if not isinstance(check, Judge) and not (redacted and place is not None):
                    return check(run)
            except NoWorld:
                if not self._has_world:
                    raise
            if place is None:
                needs = "a model" if isinstance(check, Judge) else "the live world"
                raise SandboxError(
                    f"{name} is new or edited, and needs {needs}, which rescoring lacks. Run the "
                    "suite again; replay is enough."
                )
            reason, reordered = _OUT_OF_ORDER.subn("", then[place].reason)
            return Verdict(then[place].passed or bool(reordered), reason, then[place].step)

        run = GuardedRun(
            trial.trace,
            trial.reply.answer,
            reply=trial.reply,
            input=trial.input,
            messages=trial.messages,
            changes=trial.changes,
        )
        if self._has_world:
            run.guard = _no_world
        score, abstained = self._case.chain._score(run, decide), self._abstained
        if isinstance(abstained, Judge):
            abstained = lambda _: trial.outcome == "abstained"  # noqa: E731
        return {"outcome": outcome_of(score, run, abstained), "score": score, "error": None}


def _no_world() -> None:
    raise NoWorld("This reads the live world, which rescoring lacks. Run the suite again.")
