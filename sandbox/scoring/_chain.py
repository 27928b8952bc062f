"""Chains of checkpoints, the score that they give a run, and where a failed one went wrong."""

import copy
import math
import operator
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from typing import Any, Literal, NamedTuple, get_args

from sandbox._calls import matches
from sandbox._text import clip, one_line
from sandbox._trace import Step
from sandbox.scoring._check import Ready, kind_of, require_function
from sandbox.scoring._judge import Judge
from sandbox.scoring._run import BadCheck, Check, Run, Said, Verdict
from sandbox.scoring._same import same
from sandbox.scoring._spelling import Spelled, label

_Verdicts = dict[str, Verdict]

_WIDTH = 100
_LONGEST_NAME = 36
_LONGEST_REASON = 4  # lines
_FOR_GOOD = ("never", "before", "max_calls", "max_retries", "no_duplicate_calls")  # once broken
Cause = Literal["planning", "arguments", "retrieval", "answer"]
CAUSES: tuple[Cause, ...] = get_args(Cause)

_WANT_A_CALL = ("succeeded", "called", "exactly_once")
_READ_THE_ANSWER = ("answer_has", "answer_lacks", "answer_json", "said")


@dataclass(frozen=True, slots=True)
class Score:
    """How a run did on a chain. `print(score)` gives a table, with a reason for each checkpoint.

    `reward` is the share of the weight earned, or 0 if a rule was broken, and `passed` means all
    of it. `first_failed` names the first weighted checkpoint not earned, else the first broken
    rule. `verdicts` and `weights` go by checkpoint, and `rules` by rule.

    `faulted` says that a fault changed something, `retried` that a faulted tool was called again,
    and `recovered` that the run was faulted and passed. `cause` is as for a suite's `Trial`.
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
    cause: Cause | None = field(default=None, compare=False)  # results of format 2 have none

    def __str__(self) -> str:
        rows = [["", "checkpoint", "weight", "step", "reason"]]
        rows += [_row(name, f"{self.weights[name]:g}", v) for name, v in self.verdicts.items()]
        rows += [_row(name, "rule", verdict) for name, verdict in self.rules.items()]
        return "\n".join([*_table(rows), self._summary()])

    def _summary(self) -> str:
        result = "passed" if self.passed else f"failed at {one_line(self.first_failed)}"
        # Rounding must not show a failed run as 1.00.
        summary = f"reward {self.reward if self.passed else min(self.reward, 0.99):.2f}, {result}"
        if not self.faulted:
            return summary
        retried, recovered = ("" if flag else "not " for flag in (self.retried, self.recovered))
        return f"{summary}; faulted, {retried}retried, {recovered}recovered"


def _row(name: str, weight: str, verdict: Verdict) -> list[str]:
    name, reason = (one_line(" ".join(text.split())) for text in (name, verdict.reason))
    step = "" if verdict.step is None else str(verdict.step + 1)
    return ["pass" if verdict.passed else "FAIL", clip(name, _LONGEST_NAME), weight, step, reason]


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


@dataclass(frozen=True, repr=False)
class Checkpoint(Spelled):
    """A named check, which earns `weight` when it holds. Weight 0 only reports.

    The checkpoints in `after` must be earned too, at steps or messages that had ended by then. A
    check that names neither, such as one on the answer, has no place in that order.
    """

    name: str
    check: Check
    weight: float = 1
    after: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise TypeError(f"A checkpoint takes its name first, not {label(self.name)}.")
        require_function(f"Checkpoint {self.name!r}", self.check, "a check, fn(run)")
        if not isinstance(self.weight, int | float) or not 0 <= self.weight < math.inf:
            raise ValueError(
                f"Checkpoint {self.name!r} takes a weight of 0 or more, not {self.weight!r}."
            )
        after = (self.after,) if isinstance(self.after, str) else tuple(self.after)
        object.__setattr__(self, "after", after)

    def _call(self) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
        named = {"weight": self.weight, "after": self.after or None}
        return "Checkpoint", (self.name, self.check), named


class Chain(Spelled):
    """What a good run does: `checkpoints` to earn, and `rules` not to break.

    Its `repr` is the same in every process, and changes when a check or a weight does.
    """

    def __init__(self, *checkpoints: Checkpoint, rules: Iterable[Check] = ()) -> None:
        self.checkpoints = checkpoints
        self.rules: tuple[Check, ...] = (rules,) if callable(rules) else tuple(rules)
        for checkpoint in checkpoints:
            if not isinstance(checkpoint, Checkpoint):
                raise TypeError(
                    f"A chain takes checkpoints, not {label(checkpoint)}. "
                    "Write Chain(Checkpoint(name, check), ..., rules=[check, ...])."
                )
        for rule in self.rules:
            require_function("rules=", rule, "a check, fn(run)")
        if not self.rules and not any(checkpoint.weight for checkpoint in checkpoints):
            raise ValueError("This chain can't fail. Give it a checkpoint with weight, or a rule.")
        self._in_order = _in_order(checkpoints)

    def score(
        self,
        trace: Iterable[Step],
        answer: Any = None,
        *,
        world: Any = None,
        reply: Any = None,
        messages: Any = None,
        input: Any = None,
    ) -> Score:
        """Score one run. A check that raises is broken, not failed, so its error propagates.

        `box.trace` brings its sandbox's world along. `messages` are the run's, in any form that
        `sandbox import` reads or as a framework's own objects.
        """
        if isinstance(trace, str) or not isinstance(trace, Iterable):
            raise TypeError(
                f"score takes box.trace, then the answer, not a {type(trace).__name__}."
            )
        messages = getattr(reply, "messages", None) if messages is None else messages
        run = Run(trace, answer, world=world, reply=reply, messages=messages, input=input)
        return self._score(run, lambda name, check, run: check(run))

    def _checks(self) -> list[Check]:
        """In the order of a score's verdicts and then its rules."""
        return [*(checkpoint.check for checkpoint in self.checkpoints), *self.rules]

    def _lost(self, trace: Iterable[Step]) -> Score | None:
        """The score of a run that was cut off, if no later call could have made it pass."""
        broken: list[str] = []

        def decide(name: str, check: Check, run: Run) -> bool | Verdict:
            if kind_of(check) not in _FOR_GOOD:
                return Verdict(name not in weights, "not checked, as the run was cut off")
            if not (verdict := check(run)) and weights.get(name, 1):
                broken.append(name)
            return verdict

        weights = {checkpoint.name: checkpoint.weight for checkpoint in self.checkpoints}
        with suppress(Exception):  # a check's own error shows once the run can be finished
            score = self._score(Run(trace), decide)
            return replace(score, first_failed=broken[0], cause="planning") if broken else None
        return None

    def _score(self, run: Run, decide: Callable[[str, Check, Run], bool | Verdict]) -> Score:
        run._redact(run.input)  # a reason may quote a secret that only the input names
        found: dict[str, Verdict] = {}
        later: dict[str, _Place] = {}  # what comes next after each checkpoint
        findings, misordered = list[_Finding](), False
        for checkpoint in self._in_order:
            name, start = checkpoint.name, _latest(later[name] for name in checkpoint.after)
            rest = copy.copy(run)
            rest.start, rest._first_message = start.step, start.message
            with _blaming(f"checkpoint {name!r}"):
                result = decide(name, checkpoint.check, rest)
                verdict = _as_verdict(result, len(run.trace))
                span = _span(result if isinstance(result, Said) else verdict, run)
                before = {name: (found[name], later[name]) for name in checkpoint.after}
                found[name] = _given_after(verdict, span and span[0], before)
            if checkpoint.weight or verdict:
                findings.append(_Finding(checkpoint.check, verdict))
            due = checkpoint.weight and verdict and all(map(found.get, checkpoint.after))
            misordered |= bool(due and not found[name])
            later[name] = start if span is None else span[1]
        rules = {}
        for name, rule in _named(self.rules, run._redact).items():
            with _blaming(f"rule {name}"):
                rules[name] = _as_verdict(decide(name, rule, run), len(run.trace))
            findings.append(_Finding(rule, rules[name], is_rule=True))
        for verdicts in found, rules:
            for name, verdict in verdicts.items():
                verdicts[name] = replace(verdict, reason=run._redact(verdict.reason))
        weights = {checkpoint.name: float(checkpoint.weight) for checkpoint in self.checkpoints}
        score = _total({name: found[name] for name in weights}, weights, rules, run.trace)
        if score.passed:
            return score
        return replace(score, cause="planning" if misordered else _cause_of(findings, run.trace))

    def _call(self) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
        return "Chain", self.checkpoints, {"rules": self.rules or None}


def _in_order(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Each checkpoint behind those that it comes after."""
    by_name = {checkpoint.name: checkpoint for checkpoint in checkpoints}
    counts = Counter(checkpoint.name for checkpoint in checkpoints)
    for checkpoint in checkpoints:
        if counts[checkpoint.name] > 1:
            raise ValueError(f"Two checkpoints are named {checkpoint.name!r}. Rename one.")
        if unknown := [name for name in checkpoint.after if name not in by_name]:
            raise ValueError(
                f"Checkpoint {checkpoint.name!r} comes after {unknown[0]!r}, which is not in the "
                f"chain. Its checkpoints are {list(by_name)}."
            )
    order = TopologicalSorter({checkpoint.name: checkpoint.after for checkpoint in checkpoints})
    try:
        return [by_name[name] for name in order.static_order()]
    except CycleError as error:
        circle = " -> ".join(error.args[1])
        raise ValueError(f"The checkpoints wait on each other: {circle}. Drop an after=.") from None


def _named(rules: Iterable[Check], redact: Callable[[str], str]) -> dict[str, Check]:
    named, seen = {}, Counter[str]()
    for rule in rules:
        seen[name := redact(label(rule))] += 1
        named[name if seen[name] == 1 else f"{name} #{seen[name]}"] = rule
    return named


@contextmanager
def _blaming(owner: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"Raised by the check of {owner}.")
        raise


def _as_verdict(result: Any, steps: int) -> Verdict:
    verdict = result if isinstance(result, Verdict) else Verdict(result, "")
    # Truthiness would pass a forgotten call or a message, and fail a forgotten `return`.
    if type(verdict.passed).__name__ not in ("bool", "bool_"):  # numpy's too
        raise TypeError(
            f"A check gives True, False or a Verdict of either, not {label(verdict.passed)}. "
            "If its truth is what you mean, wrap it in bool()."
        )
    step = verdict.step
    if step is not None and (step := operator.index(step)) not in range(steps):
        raise ValueError(
            f"A verdict's step is an index into the trace's {steps} steps, not {step}."
        )
    reason = verdict.reason or ("the check holds" if verdict.passed else "the check does not hold")
    return Verdict(bool(verdict.passed), str(reason), step)


class _Place(NamedTuple):
    """A point in a run, as the number of steps and of messages behind it."""

    step: int = 0
    message: int = 0
    unplaced: bool = False  # a message, of which it is not known how many steps are behind it


def _latest(places: Iterable[_Place]) -> _Place:
    steps, messages, unplaced = zip(_Place(), *places, strict=True)
    return _Place(max(steps), max(messages), any(unplaced))


def _span(verdict: Verdict, run: Run) -> tuple[_Place, _Place] | None:
    """Where the step or the message that decided a verdict begins and ends."""
    if isinstance(verdict, Said):
        step = run.messages[verdict.message].step
        begins = _Place(step or 0, verdict.message, step is None)
        return begins, begins._replace(message=verdict.message + 1)
    if (step := verdict.step) is None:
        return None
    return _Place(step, len(run.messages)), _Place(step + 1 + run.trace[step].overlaps)


def _given_after(
    verdict: Verdict, ours: _Place | None, before: dict[str, tuple[Verdict, _Place]]
) -> Verdict:
    for name, (earned, theirs) in before.items() if verdict.passed else ():
        if not earned:
            return Verdict(False, f"{verdict.reason}, but {name!r} was not earned", verdict.step)
        if ours is None:
            continue
        if verdict.step is None and theirs.message:  # two messages have an order of their own
            in_order = ours.message >= theirs.message
            in_order &= ours.unplaced or ours.step >= theirs.step
        elif theirs.unplaced or (ours.unplaced and theirs.step):
            raise BadCheck(
                "The messages don't show the run's tool calls, so their place among the steps is "
                "unknown. Pass them with their calls, or make each as it is said, with "
                "Message(role, text, step=len(box.trace))."
            )
        else:
            in_order = ours.step >= theirs.step
        if not in_order:
            return Verdict(False, f"{verdict.reason}, but not after {name!r}", verdict.step)
    return verdict


def _total(
    verdicts: _Verdicts, weights: dict[str, float], rules: _Verdicts, steps: Sequence[Step]
) -> Score:
    missed = [name for name, verdict in verdicts.items() if weights[name] and not verdict]
    broken = [name for name, verdict in rules.items() if not verdict]
    passed, first = not missed and not broken, next(iter(missed + broken), None)
    earned = sum(weights[name] for name in verdicts if verdicts[name])
    reward = earned / sum(weights.values()) if missed and not broken else float(passed)
    last = {step.tool: number for number, step in enumerate(steps)}
    retries = [last[step.tool] > number for number, step in enumerate(steps) if step.faults]
    faulted = bool(retries), any(retries), bool(retries) and passed
    return Score(reward, passed, first, verdicts, weights, rules, *faulted)


class _Finding(NamedTuple):
    """What a check said by itself, before `after` had its say."""

    check: Any
    verdict: Verdict
    is_rule: bool = False

    @property
    def kind(self) -> str | None:
        return "answer_has" if isinstance(self.check, Judge) else kind_of(self.check)


def _cause_of(findings: Sequence[_Finding], trace: Sequence[Step]) -> Cause:
    """The first that applies, for a run that failed with its checkpoints in order."""
    calls = [each for each in findings if each.kind in _WANT_A_CALL]
    # A call that one check asked for by its arguments is no wrong try at another's.
    claimed = {v.step for check, v, _ in calls if v and (check.args[1:] or check.named["where"])}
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


def _blame(failed: _Finding, trace: Sequence[Step], claimed: set[int | None]) -> Cause:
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


def _went_unanswered(trace: Sequence[Step], index: int) -> bool:
    """Whether a call came back empty or failed, and so did each retry. A write may say nothing."""
    call = trace[index]
    tries = (
        step for step in trace[index:] if step.tool == call.tool and same(step.args, call.args)
    )
    return not any(step.status == "ok" or (step.write and step.status == "empty") for step in tries)
