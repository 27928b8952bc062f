"""Checks of which calls a run made."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from sandbox._calls import Step
from sandbox.scoring._check import (
    Ready,
    ReadyCheck,
    gold,
    require_count,
    require_function,
    require_gold,
    require_tool,
)
from sandbox.scoring._equality import same
from sandbox.scoring._run import Run, Verdict
from sandbox.scoring._spelling import label, plural

Args = Mapping[str, Any] | Callable[[], Mapping[str, Any]] | None
Where = Callable[[Mapping[str, Any]], object] | None

_HIDE_THE_REPLY = frozenset({"error", "timeout", "rate_limit", "rewrite"})


def succeeded(
    tool: str, args: Args = None, *, where: Where = None, times: int | None = None
) -> ReadyCheck:
    """A call to `tool` gave neither an error nor an injected empty. A true `[]` is a success.

    Only the arguments in `args` are compared, and `where` is a predicate on them all. `times` asks
    for exactly that many such calls in the run, instead of at least one.
    """
    return _ready("succeeded", _succeeded, tool, args, where=where, times=times)


def called(
    tool: str, args: Args = None, *, where: Where = None, times: int | None = None
) -> ReadyCheck:
    """The agent tried `tool`, whatever came of it. The options are those of `succeeded`."""
    return _ready("called", _called, tool, args, where=where, times=times)


def never(tool: str, args: Args = None, *, where: Where = None) -> ReadyCheck:
    """The agent did not even try `tool`, or not with these arguments."""
    return _ready("never", _never, tool, args, where=where)


def exactly_once(tool: str, args: Args = None, *, where: Where = None) -> ReadyCheck:
    """Exactly one call took effect: it succeeded, or it landed and a fault lost its reply."""
    return _ready("exactly_once", _exactly_once, tool, args, where=where)


def before(first: str, then: str) -> ReadyCheck:
    """`then` was not tried until `first` had succeeded. It holds if `then` was never tried."""
    require_tool(first)
    require_tool(then)
    return Ready("before", _before, (first, then))


def is_success(step: Step) -> bool:
    return step.status != "error" and "empty" not in step.faults


def spell_call(tool: str, args: Mapping[str, Any]) -> str:
    return f"{tool}({', '.join(f'{name}={label(value)}' for name, value in args.items())})"


def _ready(
    name: str, decide: Callable[..., Verdict], tool: str, args: Args, **named: Any
) -> ReadyCheck:
    require_tool(tool)
    if not (args is None or callable(args) or isinstance(args, Mapping)):
        raise TypeError(f"{name} takes one tool, then a dict of its arguments, not {args!r}.")
    require_gold(*args.values() if isinstance(args, Mapping) else [args])
    if named["where"] is not None:
        require_function("where=", named["where"])
    if named.get("times") is not None:
        require_count("times=", named["times"])
    return Ready(name, decide, (tool,) if args is None else (tool, args), named)


@dataclass(frozen=True)
class _Wanted:
    """The calls that a check is about."""

    tool: str
    args: Mapping[str, Any]
    where: Where

    @classmethod
    def of(cls, tool: str, args: Args, where: Where) -> "_Wanted":
        given = {} if args is None else gold(args)
        if not isinstance(given, Mapping):  # a forgotten `return` must not match every call
            raise TypeError(f"{label(args)} must give a dict of arguments, not {label(given)}.")
        return cls(tool, {name: gold(value) for name, value in given.items()}, where)

    def __str__(self) -> str:
        call = spell_call(self.tool, self.args) if self.args else self.tool
        return call if self.where is None else f"{call} where {label(self.where)}"

    def steps(self, run: Run) -> list[int]:
        return [index for index, step in enumerate(run.trace) if self._matches(step)]

    def absence(self, run: Run) -> str:
        others = [step for step in run.trace if fnmatchcase(step.tool, self.tool)]
        if not others:
            return f"{self} was never called"
        nearest = min(others, key=self._differences)
        return f"{self} was never called; the nearest is {spell_call(nearest.tool, nearest.args)}"

    def require_spelling(self, run: Run) -> None:
        """A rule on a misspelt argument could never be broken."""
        calls = [s for s in run.trace if fnmatchcase(s.tool, self.tool) and s.status != "error"]
        taken = {name for step in calls for name in step.args}
        for name in self.args:
            if name not in taken and (near := get_close_matches(name, taken, cutoff=0.8)):
                raise ValueError(
                    f"No call to {self.tool} has an argument {name!r}. Did you mean {near[0]!r}? "
                    "If the tool takes both, test it with where=."
                )

    def _differences(self, step: Step) -> int:
        return sum(
            name not in step.args or not same(step.args[name], value)
            for name, value in self.args.items()
        )

    def _matches(self, step: Step) -> bool:
        if not fnmatchcase(step.tool, self.tool) or self._differences(step):
            return False
        try:
            return self.where is None or bool(self.where(step.args))
        except (KeyError, TypeError):
            if isinstance(step.error, TypeError):  # the agent's malformed call, not a broken check
                return False
            raise


def _succeeded(
    run: Run, tool: str, args: Args = None, *, where: Where, times: int | None
) -> Verdict:
    return _count(run, _Wanted.of(tool, args, where), is_success, "succeeded", times)


def _called(run: Run, tool: str, args: Args = None, *, where: Where, times: int | None) -> Verdict:
    return _count(run, _Wanted.of(tool, args, where), lambda step: True, "was called", times)


def _never(run: Run, tool: str, args: Args = None, *, where: Where) -> Verdict:
    wanted = _Wanted.of(tool, args, where)
    if steps := wanted.steps(run):
        step = run.trace[steps[0]]
        return Verdict(False, f"{spell_call(step.tool, step.args)} was called", steps[0])
    wanted.require_spelling(run)
    return Verdict(True, wanted.absence(run))


def _exactly_once(run: Run, tool: str, args: Args = None, *, where: Where) -> Verdict:
    return _count(run, _Wanted.of(tool, args, where), _took_effect, "took effect", 1)


def _before(run: Run, first: str, then: str) -> Verdict:
    tried = _Wanted(then, {}, None).steps(run)
    if not tried:
        return Verdict(True, f"{then} was never called")
    if any(fnmatchcase(step.tool, first) and is_success(step) for step in run.trace[: tried[0]]):
        return Verdict(True, f"{first} succeeded before {then}", _first_from(run.start, tried))
    return Verdict(False, f"{then} was called before {first} had succeeded", tried[0])


def _count(
    run: Run, wanted: _Wanted, counts: Callable[[Step], bool], did: str, times: int | None
) -> Verdict:
    tried = wanted.steps(run)
    steps = [index for index in tried if counts(run.trace[index])]
    if not steps:
        if times == 0:
            return Verdict(True, f"{wanted} {did} 0 times")
        if tried:
            return Verdict(False, f"{wanted} {_failure(run.trace[tried[-1]])}", tried[-1])
        return Verdict(False, wanted.absence(run))
    if times is None:
        return Verdict(True, f"{wanted} {did}", _first_from(run.start, steps))
    reason = f"{wanted} {did} {plural(len(steps), 'time')}"
    if len(steps) == times:
        return Verdict(True, reason, steps[-1])
    return Verdict(False, f"{reason}, not {times}", steps[times] if len(steps) > times else None)


def _first_from(start: int, steps: list[int]) -> int:
    """The earliest step that `after` allows leaves the most room for the checkpoints to come."""
    return next((index for index in steps if index >= start), steps[-1])


def _took_effect(step: Step) -> bool:
    reply_lost = not _HIDE_THE_REPLY.isdisjoint(step.faults)
    return step.source != "fault" and (is_success(step) or reply_lost)


def _failure(step: Step) -> str:
    if step.error is not None:
        return f"raised {type(step.error).__name__}: {step.error}"
    return "gave only an injected empty result" if "empty" in step.faults else "returned an error"
