"""Checks of which calls a run made, and of how many."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from sandbox._calls import matches
from sandbox._text import plural
from sandbox._trace import Step
from sandbox.scoring._check import (
    Ready,
    ReadyCheck,
    gold,
    key_of,
    require_count,
    require_function,
    require_gold,
    require_tool,
    same,
)
from sandbox.scoring._run import Run, Verdict
from sandbox.scoring._spelling import label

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


def max_calls(limit: int, tool: str | None = None) -> ReadyCheck:
    """The run made at most `limit` calls, in all or to `tool`. Failed ones count."""
    require_count("max_calls", limit)
    return _limit("max_calls", _max_calls, tool, limit)


def max_retries(limit: int, tool: str | None = None) -> ReadyCheck:
    """No tool was retried more than `limit` times, or `tool` was not.

    A retry is a call to a tool whose last call gave an error or an injected empty.
    """
    require_count("max_retries", limit)
    return _limit("max_retries", _max_retries, tool, limit)


def no_duplicate_calls(tool: str | None = None) -> ReadyCheck:
    """No call that had succeeded was made again with the same arguments.

    A read may be repeated after a write, since its answer may have changed.
    """
    return _limit("no_duplicate_calls", _no_duplicate_calls, tool)


def _is_success(step: Step) -> bool:
    return step.status != "error" and "empty" not in step.faults


def _spell_call(tool: str, args: Mapping[str, Any]) -> str:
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
        call = _spell_call(self.tool, self.args) if self.args else self.tool
        return call if self.where is None else f"{call} where {label(self.where)}"

    def steps(self, run: Run) -> list[int]:
        return [index for index, step in enumerate(run.trace) if self._matches(step)]

    def absence(self, run: Run) -> str:
        others = [step for step in run.trace if matches(step.tool, self.tool)]
        if not others:
            return f"{self} was never called"
        nearest = min(others, key=self._differences)
        return f"{self} was never called; the nearest is {_spell_call(nearest.tool, nearest.args)}"

    def require_spelling(self, run: Run) -> None:
        """A rule on a misspelt argument could never be broken."""
        calls = [s for s in run.trace if matches(s.tool, self.tool) and s.status != "error"]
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
        if not matches(step.tool, self.tool) or self._differences(step):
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
    return _count(run, _Wanted.of(tool, args, where), _is_success, "succeeded", times)


def _called(run: Run, tool: str, args: Args = None, *, where: Where, times: int | None) -> Verdict:
    return _count(run, _Wanted.of(tool, args, where), lambda step: True, "was called", times)


def _never(run: Run, tool: str, args: Args = None, *, where: Where) -> Verdict:
    wanted = _Wanted.of(tool, args, where)
    if steps := wanted.steps(run):
        step = run.trace[steps[0]]
        return Verdict(False, f"{_spell_call(step.tool, step.args)} was called", steps[0])
    wanted.require_spelling(run)
    return Verdict(True, wanted.absence(run))


def _exactly_once(run: Run, tool: str, args: Args = None, *, where: Where) -> Verdict:
    return _count(run, _Wanted.of(tool, args, where), _took_effect, "took effect", 1)


def _before(run: Run, first: str, then: str) -> Verdict:
    tried = _Wanted(then, {}, None).steps(run)
    if not tried:
        return Verdict(True, f"{then} was never called")
    if any(matches(step.tool, first) and _is_success(step) for step in run.trace[: tried[0]]):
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
    return step.source != "fault" and (_is_success(step) or reply_lost)


def _failure(step: Step) -> str:
    if step.error is not None:
        return f"raised {type(step.error).__name__}: {step.error}"
    return "gave only an injected empty result" if "empty" in step.faults else "returned an error"


def _limit(name: str, decide: Callable[..., Verdict], tool: str | None, *args: int) -> ReadyCheck:
    if tool is not None:
        require_tool(tool)
    return Ready(name, decide, args, {"tool": tool})


def _max_calls(run: Run, limit: int, tool: str | None) -> Verdict:
    steps = [index for index, step in enumerate(run.trace) if matches(step.tool, tool or "*")]
    made = plural(len(steps), "call") + (f" to {tool}" if tool else "")
    if len(steps) > limit:
        return Verdict(False, f"{made}, over the limit of {limit}", steps[limit])
    return Verdict(True, f"{made}, within the limit of {limit}")


def _max_retries(run: Run, limit: int, tool: str | None) -> Verdict:
    retries: Counter[str] = Counter()
    failed: dict[str, bool] = {}
    for index, step in enumerate(run.trace):
        if failed.get(step.tool) and matches(step.tool, tool or "*"):
            retries[step.tool] += 1
            if retries[step.tool] > limit:
                reason = f"{step.tool} was retried more than {plural(limit, 'time')}"
                return Verdict(False, reason, index)
        failed[step.tool] = not _is_success(step)
    return Verdict(True, f"{tool or 'each tool'} was retried at most {plural(limit, 'time')}")


def _no_duplicate_calls(run: Run, tool: str | None) -> Verdict:
    reads: set[Hashable] = set()
    writes: set[Hashable] = set()
    for index, step in enumerate(run.trace):
        call = step.tool, key_of(step.args)
        if (call in reads or call in writes) and matches(step.tool, tool or "*"):
            return Verdict(False, f"{_spell_call(step.tool, step.args)} was repeated", index)
        if step.write:
            reads.clear()
        if _is_success(step):
            (writes if step.write else reads).add(call)
    return Verdict(True, "no call was repeated")
