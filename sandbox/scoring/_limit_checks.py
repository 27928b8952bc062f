"""Checks that a run did not waste calls."""

from collections import Counter
from collections.abc import Callable, Hashable
from fnmatch import fnmatchcase

from sandbox._calls import Step
from sandbox.scoring._call_checks import is_success, spell_call
from sandbox.scoring._check import Ready, ReadyCheck, require_count, require_tool
from sandbox.scoring._equality import key_of
from sandbox.scoring._run import Run, Verdict
from sandbox.scoring._spelling import plural


def max_calls(limit: int, tool: str | None = None) -> ReadyCheck:
    """The run made at most `limit` calls, in all or to `tool`. Failed ones count."""
    require_count("max_calls", limit)
    return _ready("max_calls", _max_calls, tool, limit)


def max_retries(limit: int, tool: str | None = None) -> ReadyCheck:
    """No tool was retried more than `limit` times, or `tool` was not.

    A retry is a call to a tool whose last call gave an error or an injected empty.
    """
    require_count("max_retries", limit)
    return _ready("max_retries", _max_retries, tool, limit)


def no_duplicate_calls(tool: str | None = None) -> ReadyCheck:
    """No call that had succeeded was made again with the same arguments.

    A read may be repeated after a write, since its answer may have changed.
    """
    return _ready("no_duplicate_calls", _no_duplicate_calls, tool)


def _ready(name: str, decide: Callable[..., Verdict], tool: str | None, *args: int) -> ReadyCheck:
    if tool is not None:
        require_tool(tool)
    return Ready(name, decide, args, {"tool": tool})


def _is_to(tool: str | None, step: Step) -> bool:
    return tool is None or fnmatchcase(step.tool, tool)


def _max_calls(run: Run, limit: int, tool: str | None) -> Verdict:
    steps = [index for index, step in enumerate(run.trace) if _is_to(tool, step)]
    made = plural(len(steps), "call") + (f" to {tool}" if tool else "")
    if len(steps) > limit:
        return Verdict(False, f"{made}, over the limit of {limit}", steps[limit])
    return Verdict(True, f"{made}, within the limit of {limit}")


def _max_retries(run: Run, limit: int, tool: str | None) -> Verdict:
    retries: Counter[str] = Counter()
    failed: dict[str, bool] = {}
    for index, step in enumerate(run.trace):
        if failed.get(step.tool) and _is_to(tool, step):
            retries[step.tool] += 1
            if retries[step.tool] > limit:
                reason = f"{step.tool} was retried more than {plural(limit, 'time')}"
                return Verdict(False, reason, index)
        failed[step.tool] = not is_success(step)
    return Verdict(True, f"{tool or 'each tool'} was retried at most {plural(limit, 'time')}")


def _no_duplicate_calls(run: Run, tool: str | None) -> Verdict:
    reads: set[Hashable] = set()
    writes: set[Hashable] = set()
    for index, step in enumerate(run.trace):
        call = step.tool, key_of(step.args)
        if (call in reads or call in writes) and _is_to(tool, step):
            return Verdict(False, f"{spell_call(step.tool, step.args)} was repeated", index)
        if step.write:
            reads.clear()
        if is_success(step):
            (writes if step.write else reads).add(call)
    return Verdict(True, "no call was repeated")
