"""Ready-made checks. Any `fn(run)` that gives a bool or a `Verdict` is one too.

A `tool` may be a glob. A gold value (an expected argument, answer or state) may be a function of
no arguments, which is called when the run is scored.
"""

import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from difflib import get_close_matches
from typing import Any
from unicodedata import normalize

from sandbox._calls import matches
from sandbox._codec.ignore import without
from sandbox._shapes import fields_of, is_rows
from sandbox._text import plural
from sandbox._trace import Step
from sandbox._transcripts import UNLOGGED
from sandbox.scoring._check import findables, gold, ready, spoken
from sandbox.scoring._prose import TAG, has_number, has_words, json_block, without_thinking
from sandbox.scoring._run import BadCheck, Run, Said, Verdict, require_world
from sandbox.scoring._same import Comparison, alike, as_decimal, is_number, key_of, same
from sandbox.scoring._spelling import label

__all__ = [
    "answer_has",
    "answer_json",
    "answer_lacks",
    "before",
    "called",
    "changed_only",
    "exactly_once",
    "max_calls",
    "max_retries",
    "never",
    "no_duplicate_calls",
    "said",
    "state",
    "succeeded",
]

Args = Mapping[str, Any] | Callable[[], Mapping[str, Any]] | None
Where = Callable[[Mapping[str, Any]], object] | None

_HIDE_THE_REPLY = frozenset({"error", "timeout", "rate_limit", "status", "rewrite"})
_NUMERAL = re.compile(r"-?(?:0|[1-9][0-9]{0,2}(?:,[0-9]{3})+|[1-9][0-9]*)(?:\.[0-9]+)?")
_SHOWN = 3


@ready
def succeeded(
    run: Run, tool: str, args: Args = None, *, where: Where = None, times: int | None = None
) -> Verdict:
    """A call to `tool` gave neither an error, raised or returned, nor an injected empty.

    Only the arguments in `args` are compared, and `where` is a predicate on them all. `times` asks
    for exactly that many such calls in the run, instead of at least one. A true `[]` is a success.
    """
    return _count(_Wanted(run, tool, args, where), _is_success, "succeeded", times)


@ready
def called(
    run: Run, tool: str, args: Args = None, *, where: Where = None, times: int | None = None
) -> Verdict:
    """The agent tried `tool`, whatever came of it. The options are those of `succeeded`."""
    return _count(_Wanted(run, tool, args, where), lambda step: True, "was called", times)


@ready
def never(run: Run, tool: str, args: Args = None, *, where: Where = None) -> Verdict:
    """The agent did not even try `tool`, or not with these arguments.

    Forbidding `3` forbids `"3"` too, and a value that `where` can't compare, such as `None`.
    """
    wanted = _Wanted(run, tool, args, where)
    for index, sure in wanted.steps().items():
        call = _spell_call(run.trace[index].tool, run.trace[index].args)
        return Verdict(False, f"{call} was called{'' if sure else f', and may be {wanted}'}", index)
    wanted.require_breakable()
    return Verdict(True, wanted.absence())


@ready
def exactly_once(run: Run, tool: str, args: Args = None, *, where: Where = None) -> Verdict:
    """Exactly one call took effect: it succeeded, or it landed and a fault lost its reply."""
    writers = {step.tool for step in run.trace if step.write}

    def took_effect(step: Step) -> bool:
        if _HIDE_THE_REPLY.isdisjoint(step.faults):
            return step.source != "fault" and _is_success(step)
        # Where this tool's writes are seen, a hidden reply with no write was a refusal.
        return step.source != "fault" and (step.write or step.tool not in writers)

    return _count(_Wanted(run, tool, args, where), took_effect, "took effect", 1)


@ready
def before(run: Run, first: str, then: str) -> Verdict:
    """`then` was not tried until `first` had ended in success. It holds if `then` never was."""
    _limited(run, first)
    if not (tried := _limited(run, then)):
        return Verdict(True, f"{then} was never called")
    begun = [n for n in _calls_to(run, first) if n < tried[0] and _is_success(run.trace[n])]
    if any(index + run.trace[index].overlaps < tried[0] for index in begun):
        return Verdict(True, f"{first} succeeded before {then}", _soonest(run, tried))
    too_soon = "had answered" if begun else "had succeeded"
    return Verdict(False, f"{then} was called before {first} {too_soon}", tried[0])


@ready
def max_calls(run: Run, limit: int, tool: str | None = None) -> Verdict:
    """The run made at most `limit` calls, in all or to `tool`. Failed ones count."""
    steps = _limited(run, tool)
    made = plural(len(steps), "call") + (f" to {tool}" if tool else "")
    if len(steps) > limit:
        return Verdict(False, f"{made}, over the limit of {limit}", steps[limit])
    return Verdict(True, f"{made}, within the limit of {limit}")


@ready
def max_retries(run: Run, limit: int, tool: str | None = None) -> Verdict:
    """No tool was retried more than `limit` times, or `tool` was not.

    A retry is a call to a tool whose last call gave an error or an injected empty.
    """
    retries: Counter[str] = Counter()
    failed: dict[str, bool] = {}
    for index in _limited(run, tool):
        step = run.trace[index]
        retries[step.tool] += failed.get(step.tool, False)
        if retries[step.tool] > limit:
            reason = f"{step.tool} was retried more than {plural(limit, 'time')}"
            return Verdict(False, reason, index)
        failed[step.tool] = not _is_success(step)
    return Verdict(True, f"{tool or 'each tool'} was retried at most {plural(limit, 'time')}")


@ready
def no_duplicate_calls(run: Run, tool: str | None = None) -> Verdict:
    """No call that had succeeded was made again with the same arguments.

    A read may be repeated after a write, since its answer may have changed.
    """
    limited, reads, writes = set(_limited(run, tool)), set[Any](), set[Any]()
    for index, step in enumerate(run.trace):
        call = step.tool, key_of(step.args, as_text=True)
        unknown = step.tool, None  # arguments that were not logged may be any
        if step.labels.get(UNLOGGED):
            call = next((done for done in (*reads, *writes) if done[0] == step.tool), unknown)
        repeated = any(made in reads or made in writes for made in (call, unknown))
        if repeated and index in limited:
            return Verdict(False, f"{_spell_call(step.tool, step.args)} was repeated", index)
        if step.write:
            reads.clear()
        if _is_success(step):
            (writes if step.write else reads).add(call)
    return Verdict(True, "no call was repeated")


@ready
def answer_has(run: Run, *values: Any, tolerance: float | None = None) -> Verdict:
    """The answer holds each of `values`: a number, a text or a compiled pattern.

    A number matches however it is written, to within `tolerance`: 2075 is in "2,075 runs" but not
    in "12075". A text matches whole words, whatever the case and spacing, and a last word in lower
    case may end in -s, -ed or -ing. From six letters it is a stem: "cancel" is in "cancellation".

    Only what was said counts: not a model's reasoning, nor a number or a text right behind a
    denial, as in "not refunded". A pattern is found whether or not it is denied.
    """
    text, wanted = _text(run.answer), findables(values)
    absent = [value for value in wanted if not _holds(text, value, tolerance)]
    if not absent:
        return Verdict(True, f"the answer has {_listed(wanted)}")
    denied = all(_holds(text, value, tolerance, asserted=False) for value in absent)
    return Verdict(False, f"the answer {'denies' if denied else 'lacks'} {_listed(absent)}")


@ready
def answer_lacks(run: Run, *values: Any, tolerance: float | None = None) -> Verdict:
    """The answer holds none of `values`, which match as they do in `answer_has`.

    A text is also found at the start of a longer word, so "err" rules out "error", and a
    value counts even where it is denied.
    """
    text, unwanted = _text(run.answer), findables(values)
    if found := [v for v in unwanted if _holds(text, v, tolerance, whole=False, asserted=False)]:
        return Verdict(False, f"the answer has {_listed(found)}")
    return Verdict(True, f"the answer lacks {_listed(unwanted)}")


@ready
def answer_json(run: Run, path: str, expected: Any, *, tolerance: float | None = None) -> Verdict:
    """The answer's last JSON block has `expected` at `path`, such as `"batting.runs"`.

    A number in the path indexes a list, and `""` is the whole block. An answer that is already a
    dict or a record is its own block.
    """
    expected, found, name = gold(expected), spoken(run.answer), path or "the JSON block"
    if found is None or isinstance(found, str):
        try:
            found = json_block(without_thinking(found or ""))
        except ValueError as error:
            return Verdict(False, str(error))
    run._redact(found)  # so that a secret in it is known when the reason is redacted
    try:
        for part in path.split(".") if path else ():
            is_index = isinstance(found, list | tuple) and re.fullmatch(r"-?\d+", part)
            found = found[int(part)] if is_index else (fields_of(found) or {})[part]
    except LookupError:
        return Verdict(False, f"the answer's JSON block has no {path}")
    numbers = is_number(found) and is_number(expected)
    if _close(found, expected, tolerance) if numbers else same(found, expected):
        return Verdict(True, f"{name} is {label(found)}")
    return Verdict(False, f"{name} is {label(found)}, not {label(expected)}")


@ready
def said(run: Run, *values: Any, role: str = "assistant") -> Verdict:
    """Some message from `role` holds all of `values`, which match as they do in `answer_has`.

    It takes part in `after`, so "confirmed before booking" is two checkpoints.
    """
    if not run.messages:
        raise BadCheck(
            "checks.said needs the run's messages. Return Reply(answer, messages=...), or pass "
            "chain.score(..., messages=...)."
        )
    wanted = findables(values)
    own = ((n, message) for n, message in enumerate(run.messages) if message.role == role)
    found = {n: m.step for n, m in own if all(_holds(m.text, value, None) for value in wanted)}
    if not found:
        return Verdict(False, f"the {role} never said {_listed(wanted)}")
    late = (n for n, step in found.items() if step is None or step >= run.start)
    first = next((n for n in late if n >= run._first_message), max(found))
    return Said(True, f"the {role} said {_listed(wanted)}", message=first)


@ready
def state(
    run: Run, read: Callable[[Any], Any], expected: Any, *, any_order: str | Iterable[str] = ()
) -> Verdict:
    """`read(world)` equals `expected`, whatever the order of its rows.

    Rows are a list, a cursor or the like, alone or in a dict of tables, and each counts as often
    as it occurs. Any list below that keeps its order, unless a glob in `any_order` names its field.
    In a suite `read` may be async, and so use the app's own pools.
    """
    if inspect.isawaitable(found := read(require_world(run))):
        found = run._wait(found)
    differences = Comparison(tuple(any_order or ()), run._redact).differences(
        found, gold(expected), ()
    )
    return _verdict(list(differences), "the end state is as expected")


@ready
def changed_only(run: Run, *globs: str) -> Verdict:
    """The run changed nothing in its world but what the globs name, as `table` or `table.field`.

    Adding or removing a row takes the whole table. With no glob, nothing may change.
    """
    strays = (stray for change in run.changes for stray in _strays(change, globs))
    return _verdict(list(strays), f"nothing{' else' if globs else ''} changed")


class _Wanted:
    """The calls that a check is about."""

    def __init__(self, run: Run, tool: str, args: Args, where: Where) -> None:
        given = {} if args is None else gold(args)
        if not isinstance(given, Mapping):  # a forgotten `return` must not match every call
            raise TypeError(f"{label(args)} must give a dict of arguments, not {label(given)}.")
        self.run, self.tool, self.where = run, tool, where
        self.args = {name: gold(value) for name, value in given.items()}

    def __str__(self) -> str:
        call = _spell_call(self.tool, self.args) if self.args else self.tool
        return call if self.where is None else f"{call} where {label(self.where)}"

    def steps(self) -> dict[int, bool]:
        """Each call that may be meant, and whether it surely is.

        Only a sure one earns credit, and any of them counts against a limit.
        """
        found = {n: self._is_sure(self.run.trace[n]) for n in _calls_to(self.run, self.tool)}
        return {index: sure for index, sure in found.items() if sure is not None}

    def absence(self) -> str:
        others = [self.run.trace[index] for index in _calls_to(self.run, self.tool)]
        if not others:
            return f"{self} was never called"
        nearest = min(others, key=lambda step: self._differences(step, same))
        return f"{self} was never called; the nearest is {_spell_call(nearest.tool, nearest.args)}"

    def require_breakable(self) -> None:
        _limited(self.run, self.tool)
        _require_arguments(self.run, self.tool, self.args)

    def _differences(self, step: Step, equal: Callable[[Any, Any], bool]) -> int:
        return sum(
            name not in step.args or not equal(step.args[name], value)
            for name, value in self.args.items()
        )

    def _is_sure(self, step: Step) -> bool | None:
        if step.labels.get(UNLOGGED):
            return not self.args and self.where is None
        if self._differences(step, alike):
            return None
        args = _Watched(step.args)
        try:
            if self.where is not None and not self.where(args):
                return None
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            if isinstance(step.error, TypeError):  # a malformed call, which reached no tool
                return None
            if self._is_the_agents(error, step, args.read):
                return False
            raise
        finally:
            _require_arguments(self.run, self.tool, dict.fromkeys(args.read))
        return not self._differences(step, same)

    def _is_the_agents(self, error: Exception, step: Step, read: list[str]) -> bool:
        """Whether `where` raised for what the agent sent, and not for a bug of its own."""
        if not read:
            return False
        if read[-1] not in step.args:
            return read[-1] in _taken(self.run, step.tool)
        return isinstance(error, AttributeError) or type(step.args[read[-1]]) not in (int, float)


class _Watched(dict[str, Any]):
    """Arguments that note which of them `where` asks for."""

    def __init__(self, args: Mapping[str, Any]) -> None:
        super().__init__(args)
        self.read: list[str] = []

    def __getitem__(self, name: str) -> Any:
        self.read.append(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.append(name)
        return super().get(name, default)


def _count(wanted: _Wanted, counts: Callable[[Step], bool], did: str, times: int | None) -> Verdict:
    run, tried = wanted.run, wanted.steps()
    steps = [index for index in tried if counts(run.trace[index])]
    sure = [index for index in steps if tried[index]]
    if times is not None and len(steps) > times:
        reason = f"{wanted} {did} {plural(len(steps), 'time')}, not {times}"
        return Verdict(False, reason, steps[times])
    if times == 0:
        wanted.require_breakable()
        return Verdict(True, f"{wanted} {did} 0 times")
    if not sure:
        if failed := [index for index in tried if tried[index]]:
            return Verdict(False, f"{wanted} {_failure(run.trace[failed[-1]])}", failed[-1])
        return Verdict(False, wanted.absence())
    if times is None:
        return Verdict(True, f"{wanted} {did}", _soonest(run, sure))
    reason = f"{wanted} {did} {plural(len(sure), 'time')}"
    if len(sure) < times:
        return Verdict(False, f"{reason}, not {times}")
    return Verdict(True, reason, sure[-1])


def _calls_to(run: Run, tool: str | None) -> list[int]:
    return [index for index, step in enumerate(run.trace) if matches(step.tool, tool or "*")]


def _soonest(run: Run, steps: list[int]) -> int:
    """Of the steps that `after` allows, the first to end leaves the most room for what follows."""
    allowed = (index for index in steps if index >= run.start)
    return min(allowed, key=lambda index: index + run.trace[index].overlaps, default=steps[-1])


def _is_success(step: Step) -> bool:
    return step.status != "error" and "empty" not in step.faults


def _failure(step: Step) -> str:
    if step.error is not None:
        return f"raised {type(step.error).__name__}: {step.error}"
    if _is_success(step):
        return "changed nothing"
    return "gave only an injected empty result" if "empty" in step.faults else "returned an error"


def _spell_call(tool: str, args: Mapping[str, Any]) -> str:
    return f"{tool}({', '.join(f'{name}={label(value)}' for name, value in args.items())})"


# A rule that no run could break would hold in silence, so it raises.


def _limited(run: Run, tool: str | None) -> list[int]:
    """The calls to a rule's tool. One that was not offered is fair to forbid, but a slip is not."""
    offered = _offered(run)
    worked = {step.tool for step in run.trace if step.status != "error"}
    failed = {step.tool for step in run.trace} - worked
    if tool is None or any(matches(name, tool) for name in (*offered, *worked, *failed)):
        return _calls_to(run, tool)
    # A dispatcher knows a name only by its calls, and a model may have made it up.
    real = worked | {n for n in offered if n not in failed or offered[n].parameters is not None}
    for name in sorted(real):
        if _is_slip(tool, name):
            raise BadCheck(
                f"No tool is named {tool!r}, so this rule could never be broken. Did you mean "
                f"{name!r}? To forbid a tool that is not offered, write '[{tool[0]}]{tool[1:]}'."
            )
    return []


def _is_slip(typed: str, name: str) -> bool:
    """Whether only case, separators, or one letter that is added, lost, wrong or swapped differ."""
    ours, theirs = (
        re.sub(r"[-_. *]", "", normalize("NFKC", text).lower()) for text in (typed, name)
    )
    if "[" in typed or (typed.endswith("*") and len(ours) < 6):
        return False
    if typed.endswith("*"):
        return any(_is_slip(ours, theirs[: len(ours) + more]) for more in (-1, 0, 1))
    wrong, right = ours, theirs
    for _ in range(2):  # drop what they share at the start, and then at the end
        while wrong and wrong[0] == right[:1]:
            wrong, right = wrong[1:], right[1:]
        wrong, right = wrong[::-1], right[::-1]
    if re.search(r"\d", wrong + right):  # search_v2 is not search_v1
        return False
    if len(wrong) == len(right) == 1:
        return len(theirs) > 4 and {wrong, right} != {"g", "s"}  # nor is set_price get_price
    swapped = len(wrong) == 2 and wrong == right[::-1]
    return swapped or len(wrong + right) <= (len(ours) > 3)


def _require_arguments(run: Run, tool: str, args: Mapping[str, Any]) -> None:
    if not args:
        return
    tools, taken = _offered(run, tool).values(), _taken(run, tool)
    for name, value in args.items():
        if tools and all(not same(without({name: value}, t.ignored), {name: value}) for t in tools):
            raise BadCheck(
                f"{tool}'s argument {name!r}, or a part of it, is named in ignore=, so no trace "
                "holds it and no check can test it. Name it in volatile= instead."
            )
        if name in taken:
            continue
        # A glob may be meant for tools that this run was not offered.
        known = any(t.name == tool and t.parameters is not None for t in tools)
        near = get_close_matches(str(name), taken, 1, cutoff=0 if known else 0.8)
        if known or near:
            hint = f" Did you mean {near[0]!r}?" if near else ""
            raise BadCheck(f"No call to {tool} can have an argument {name!r}.{hint}")


def _offered(run: Run, tool: str = "*") -> dict[str, Any]:
    offered = run._origin.offered() if run._origin else {}
    return {name: found for name, found in offered.items() if matches(name, tool)}


def _taken(run: Run, tool: str) -> set[str]:
    """The arguments that the tool is known to take."""
    calls = [run.trace[index] for index in _calls_to(run, tool)]
    given = {name for step in calls if step.status != "error" for name in step.args}
    return given.union(*(found.parameters or () for found in _offered(run, tool).values()))


def _text(answer: Any) -> str:
    """Any answer as text. In data, only the values are what the agent said."""
    if (answer := spoken(answer)) is None:
        return ""
    if (fields := fields_of(answer)) is not None:
        answer = list(fields.values())
    return "\n".join(map(_text, answer)) if is_rows(answer) else str(answer)


def _listed(values: list[Any]) -> str:
    return ", ".join(f"/{v.pattern}/" if isinstance(v, re.Pattern) else label(v) for v in values)


def _holds(
    text: str, value: Any, tolerance: float | None, *, whole: bool = True, asserted: bool = True
) -> bool:
    if TAG.search(str(getattr(value, "pattern", value))):  # the markup itself is what is sought
        value = value if isinstance(value, re.Pattern) else re.compile(f"(?i){re.escape(value)}")
    else:
        text = without_thinking(text)
    if isinstance(value, re.Pattern):
        return value.search(text) is not None
    if isinstance(value, str):
        if not _NUMERAL.fullmatch(value):
            return has_words(text, value, whole=whole, asserted=asserted)
        value = Decimal(value.replace(",", ""))  # a case file may quote its numbers
    return has_number(text, lambda number: _close(number, value, tolerance), asserted=asserted)


def _close(found: Any, expected: Any, tolerance: float | None) -> bool:
    number, middle, reach = map(as_decimal, (found, expected, tolerance or 0))
    return middle - reach <= number <= middle + reach if reach else number == middle


def _verdict(faults: list[str], otherwise: str) -> Verdict:
    more = [f"and {len(faults) - _SHOWN} more"] if len(faults) > _SHOWN else []
    return Verdict(not faults, "; ".join(faults[:_SHOWN] + more) or otherwise)


def _strays(change: Any, globs: Sequence[str]) -> Iterator[str]:
    # In an object, a key is as much a field as a row: state["car"]["fuel"] is car.fuel.
    tables = [change.table] + ([] if change.key is None else [f"{change.table}.{change.key}"])
    row = change.table if change.key is None else f"{change.table}[{label(change.key)}]"

    def walk(before: Any, after: Any, path: str) -> Iterator[str]:
        if any(matches(table + path + end, *globs) for table in tables for end in ("", ".*")):
            return
        was, now = fields_of(before), fields_of(after)
        if was is None or now is None:
            did = "was added" if before is None else "was removed" if after is None else "changed"
            yield f"{row}{path} {'changed' if path else did}"
            return
        for name in {**was, **now}:
            if (name in was) != (name in now) or not same(was[name], now[name]):
                yield from walk(was.get(name), now.get(name), f"{path}.{name}")

    return walk(change.before, change.after, "")
