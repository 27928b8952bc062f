"""Where a failed run went wrong: in its plan, its arguments, what came back, or its answer."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

from sandbox._calls import matches
from sandbox._trace import Step
from sandbox.scoring._check import Ready, kind_of, same
from sandbox.scoring._judge import Judge
from sandbox.scoring._run import Check, Verdict

Cause = Literal["planning", "arguments", "retrieval", "answer"]
CAUSES: tuple[Cause, ...] = get_args(Cause)

_WANT_A_CALL = ("succeeded", "called", "exactly_once")
_READ_THE_ANSWER = ("answer_has", "answer_lacks", "answer_json", "said")


class Finding(NamedTuple):
    """What a check said by itself, before `after` had its say."""

    check: Check
    verdict: Verdict
    is_rule: bool = False

    @property
    def kind(self) -> str | None:
        """A ready-made check's name. A judge reads the answer, and the user's own has none."""
        return "answer_has" if isinstance(self.check, Judge) else kind_of(self.check)


def cause_of(findings: Sequence[Finding], trace: Sequence[Step]) -> Cause:
    """The first that applies, for a run that failed with its checkpoints in order."""
    calls = [each for each in findings if each.kind in _WANT_A_CALL]
    # A call that one check asked for by its arguments is no wrong try at another's.
    claimed = {each.verdict.step for each in calls if each.verdict and _is_specific(each.check)}
    failed = [each for each in findings if not each.verdict]
    found = {_blame(each, trace, claimed) for each in failed if each.kind != "state"}
    right = {each.verdict.step for each in calls if each.verdict} if calls else range(len(trace))
    if any(_went_unanswered(trace, index) for index in right if index is not None):
        found.add("retrieval")
    if found <= {"answer"} and any(each.kind == "state" for each in failed):
        writes = [(step.tool, step.args) for step in trace if step.write]
        repeated = any(write in writes[:index] for index, write in enumerate(writes))
        return "arguments" if writes and not repeated else "planning"
    return min(found, key=CAUSES.index, default="answer")


def _blame(failed: Finding, trace: Sequence[Step], claimed: set[int | None]) -> Cause:
    check, verdict = failed.check, failed.verdict
    if failed.kind in _READ_THE_ANSWER:
        return "answer"
    if (failed.is_rule or failed.kind) and failed.kind not in _WANT_A_CALL:
        return "planning"
    if verdict.step is not None and trace[verdict.step].status != "ok":
        return "retrieval"
    if not isinstance(check, Ready):
        return "answer" if verdict.step is None else "arguments"
    tried = {index for index, step in enumerate(trace) if matches(step.tool, check.args[0])}
    return "arguments" if "was never called" in verdict.reason and tried - claimed else "planning"


def _is_specific(check: Check) -> bool:
    return isinstance(check, Ready) and bool(check.args[1:] or check.named["where"])


def _went_unanswered(trace: Sequence[Step], index: int) -> bool:
    """Whether a call came back empty or failed, and so did each retry. A write may say nothing."""
    call = trace[index]
    tries = (
        step for step in trace[index:] if step.tool == call.tool and same(step.args, call.args)
    )
    return not any(step.status == "ok" or (step.write and step.status == "empty") for step in tries)
