"""What one broken run shows, beside the run that it was forked from."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from sandbox._trace import Step
from sandbox.scoring._same import key_of
from sandbox.suite._results.results import wording
from sandbox.suite._sweep.breaking import CONTROL, Attempt, Spot, fired
from sandbox.suite._sweep.sweep import CellOutcome

_OUTCOMES: dict[str, CellOutcome] = {
    "correct": "recovered",
    "abstained": "gave up",
    "error": "crashed",
    "no answer": "no answer",
    "over budget": "over budget",
    "miss": "miss",
}


class Finding(NamedTuple):
    outcome: CellOutcome
    certain: bool = False  # no control could explain it


def judge(base: Attempt, run: Attempt) -> Finding:
    trial, played = run.trial, run.played
    injections = [one for one, _ in run.forks if one.fault != CONTROL]
    if trial.outcome == "broken":
        return Finding("broken", True)
    if not all(fired(one, trial.trace, played.requests) for one in injections):
        came = fired(replace(injections[-1], fault=CONTROL), trial.trace, played.requests)
        untried = played.stopped == "external" and not came  # the call differs from the start
        return Finding("external call", True) if untried else Finding("no effect")
    hits = {Spot(one.tool, one.request, *one.calls): one.fault for one in injections if one.tool}
    wrote = {spot: step for spot in hits if landed(step := trial.trace[run.spots[spot]])}
    if found := _repeated(base, run, wrote):
        return found
    if _blocked(run):
        return Finding("external call", True)
    outcome = _OUTCOMES.get(wording(trial, True), "confidently wrong")
    for spot, step in wrote.items() if outcome == "gave up" else ():
        lost = step.status == "error" and hits[spot].name != "meanwhile"
        spoiled = lost or not (spot.request or hits[spot].name in ("meanwhile", "plant"))
        later = trial.trace[run.spots[spot] + 1 :]
        looked = any(call.tool == step.tool or not call.write for call in later)
        if spoiled and _effects(run)[step.tool] and not looked:
            return Finding("gave up after a write", lost)
    return Finding(outcome, outcome == "miss")


def does_so_unfaulted(base: Attempt, control: Attempt, shown: set[CellOutcome]) -> bool:
    """Whether a control did what counts against a cell, though it is no failure without a fault."""
    gave_up = "gave up after a write" in shown and control.trial.outcome == "abstained"
    return gave_up or ("repeated a write" in shown and bool(_surplus(base, control)))


def added(base: Attempt, run: Attempt, hit: Spot) -> Iterator[Spot]:
    """What a run did after a fault, beyond what `base` did."""
    before, now = (
        {s: (s.tool, s.request or key_of(r.trial.trace[n].args)) for s, n in r.spots.items()}
        for r in (base, run)
    )
    extra = Counter(now.values()) - Counter(before.values())
    for spot in list(now)[list(now).index(hit) + 1 :]:
        if extra[now[spot]]:
            extra[now[spot]] -= 1
            yield spot


def landed(step: Step) -> bool:
    """A write that the tool refused did not land. One whose reply a fault spoiled did."""
    return step.write and (step.status != "error" or bool(step.faults))


def _repeated(base: Attempt, run: Attempt, wrote: dict[Spot, Step]) -> Finding | None:
    """It is certain where what was repeated is the very write that the fault hit."""
    before, now = (Counter((s.tool, key_of(s.args)) for s in _writes(r)) for r in (base, run))
    again = {call for call, count in now.items() if count > max(before[call], 1)}
    states, surplus = {base.played.end_state, run.played.end_state}, _surplus(base, run)
    idle = Counter(step.tool for step in _writes(run)) - _effects(run)  # as a keyed retry is
    # A retry may differ, as in a fresh request id.
    tools = {tool for tool, _ in again if tool in surplus or not idle[tool]}
    tools |= surplus & {spot.tool for spot in wrote}
    if len(states) == 1 and None not in states:
        tools &= run.played.external
    resent = (spot for spot in run.spots.keys() - base.spots.keys() if spot.sends)
    if before == now and len(states) > 1 and {s[:2] for s in resent} & {s[:2] for s in wrote}:
        return Finding("repeated a write", True)  # by the tool itself
    hit = {(step.tool, key_of(step.args)) for step in wrote.values()}
    same = any(tool in tools and not idle[tool] for tool, _ in hit & again)
    return Finding("repeated a write", same) if tools else None


def _surplus(base: Attempt, run: Attempt) -> set[str]:
    before = _effects(base)
    return {tool for tool, count in _effects(run).items() if count > max(before[tool], 1)}


def _effects(run: Attempt) -> Counter[str]:
    """How often each tool wrote or, where a world tells, changed something."""
    counts = Counter(step.tool for step in _writes(run))
    if (moves := run.played.moves) is not None:
        for tool in counts.keys() - run.played.external:
            counts[tool] = moves.count(tool)
    return counts


def _writes(run: Attempt) -> list[Step]:
    blocked = _blocked(run)
    return [step for step in run.trial.trace if landed(step) or step is blocked]


def _blocked(run: Attempt) -> Step | None:
    """The new external call at which the run ended, if it did."""
    last = run.trial.trace[-1] if run.trial.trace else Step("")
    missed = run.trial.outcome == "miss" and last.tool in run.played.external and last.error
    return last if missed or run.played.stopped == "external" else None
