"""Saying why a call missed, and what fixes it."""

import json
import re
from collections.abc import Mapping
from difflib import get_close_matches
from itertools import islice
from typing import Any, Protocol

from sandbox._cassette.diff import brief, describe, describe_line, differences, shared_start
from sandbox._cassette.format import Line
from sandbox._cassette.matching import Declaration, Matcher
from sandbox._codec.stored import parse
from sandbox._errors import run_with
from sandbox._watch.surroundings import Reader
from sandbox._watch.values import Difference

_CANDIDATES = 20
_WORD = re.compile(rb"[^\W_]{1,4}")  # in pieces, so that ids which are nearly alike share some
_GENERATED = re.compile(r"[0-9a-f]{8}-?[0-9a-f]{4}|\d\d:\d\d:\d\d")
_REWORDED = re.compile(rf"^\w+ \w|{_GENERATED.pattern}")
_REMARK = re.compile(r"reason|note|comment|summary|explanation")
_SEARCH = re.compile(r"^q$|query|search|sql")


class Signed(Declaration, Protocol):
    @property
    def parameters(self) -> frozenset[str] | None: ...
    @property
    def defaults(self) -> Mapping[str, Any]: ...
    @property
    def reader(self) -> Reader: ...


def explain(
    matcher: Matcher, tool: Signed, call: Line, reasons: list[str], fix: str | None = None
) -> str:
    """The message for a miss. `call` holds the redacted arguments."""
    heading = f"{describe_line(call)} has no recording in {matcher.cassette.path}."
    if not reasons:
        reasons = _reasons(matcher, tool, call)
        if matcher.cassette.header and not tool.writes and tool.reader.touches_nothing():
            reasons.append(f'If it touches no data, pass passthrough=["{tool.name}"] to wrap.')
    return "\n  ".join([heading, *reasons, f"Fix: {fix or _fix(matcher)}"])


def other_data(found: list[Difference]) -> list[str]:
    """Name the values that differ, and give the line that leaves them out."""
    names = {each.name for each in found}
    outer = [each for each in found if each.shown or each.name.rpartition(".")[0] not in names]
    told = [
        f"{name}={brief(shown[0])}, which is now {brief(shown[1])}" if shown else f"another {name}"
        for name, shown in outer[:_CANDIDATES]
    ]
    return [
        f"It was recorded with {'; '.join(told)}.",
        f"If that does not affect the answer, pass ignore={json.dumps([n for n, _ in outer])} to "
        "wrap, or set it once in sandbox_options.",
    ]


def _fix(matcher: Matcher) -> str:
    if matcher.cassette.header is None:
        return f"record it with {run_with('record')}."
    if any(line.effect == "unknown" and matcher.is_write(line) for line in matcher.cassette.lines):
        return (
            "effects are unknown here, so only the recorded order replays. Name the tools that "
            "change state with wrap(..., writes=[...]), or writes=[] if none does. "
            f"For a new call, record again with {run_with('record')}."
        )
    return f"add it with {run_with('extend')}, or start afresh with --sandbox-mode=record."


def _reasons(matcher: Matcher, tool: Signed, call: Line) -> list[str]:
    cassette, key = matcher.cassette, call.key(tool.matched)
    if cassette.header is None:
        return ["That cassette does not exist yet, or is empty."]
    if slot := matcher.slot(tool, key, call.under):
        return [f"Its {len(slot)} recorded answers differ from each other, and all are used up."]
    recorded = [
        index
        for index, line in enumerate(cassette.lines)
        if line.tool == tool.name and line.under == call.under and not line.verdict
    ]
    if not recorded:
        close = get_close_matches(tool.name, cassette.tools - {tool.name}, 1)
        under = f" under {call.under}" if call.under else ""
        return [
            f"No call to {tool.name} is recorded{under}.",
            *(f"Nearest tool: {n}." for n in close),
        ]
    if same := [index for index in recorded if matcher.key(index, tool) == key]:
        return [min(_other_state(matcher, index) for index in same[:_CANDIDATES])[1]]
    return _nearest(matcher, tool, call, recorded)


def _other_state(matcher: Matcher, index: int) -> tuple[int, str]:
    """How far a recording's state is from the run's, and where their paths part."""
    cassette, ours = matcher.cassette, matcher.path
    theirs, line = list[Line](), cassette.lines[index]
    while line.after is not None:
        theirs.append(line := cassette.writes[line.after])
    theirs = list(filter(matcher.is_write, reversed(theirs)))
    shared = shared_start([write.id for write in ours], [write.id for write in theirs])
    distance = len(ours) + len(theirs) - 2 * shared
    opening = f"It was recorded (line {cassette.numbers[index]}) only"
    if shared < len(theirs):
        text = f"after `{describe_line(theirs[shared])}`, which this run has not made"
        if shared < len(ours):
            text += f" at that point; it made `{describe_line(ours[shared])}`"
    elif shared < len(ours):
        text = f"before `{describe_line(ours[shared])}`, which this run has made"
    else:
        text = "before a write that this run left unfinished"
    return distance, f"{opening} {text}."


def _nearest(matcher: Matcher, tool: Signed, call: Line, recorded: list[int]) -> list[str]:
    lines, here = matcher.cassette.lines, set(matcher.in_state(tool.name))
    args = _fields(call, tool)
    words = set(_WORD.findall(call.args))

    def distance(index: int) -> tuple[int, bool, int]:
        theirs = _fields(lines[index], tool)
        differing = sum(theirs.get(name) != args.get(name) for name in theirs | args)
        return differing, index not in here, len(words ^ set(_WORD.findall(lines[index].args)))

    index = min(recorded, key=distance)
    theirs = _fields(lines[index], tool)
    reasons = [f"Nearest, on line {matcher.cassette.numbers[index]}: {describe(tool.name, theirs)}"]
    reasons += [f"  {difference}" for difference in islice(differences(theirs, args), _CANDIDATES)]
    if index not in here:
        reasons.append(_other_state(matcher, index)[1])
    looks = _REWORDED if lines[index].effect in ("write", "external", "local") else _GENERATED
    if varying := [
        name for name, now in args.items() if _may_vary(theirs.get(name), now, looks, name)
    ]:
        reasons.append(f"If that does not matter, pass volatile={varying} or ignore= to wrap.")
    return reasons + _signature_changes(tool, theirs, args)


def _may_vary(recorded: object, now: object, looks: re.Pattern[str], name: str) -> bool:
    """Whether they differ as generated ids or times would, or as two wordings of a remark."""
    looks = _REWORDED if _REMARK.search(name) else _GENERATED if _SEARCH.search(name) else looks
    return recorded != now and all(looks.search(str(value)) for value in (recorded, now))


def _fields(line: Line, tool: Signed) -> dict[str, Any]:
    args = tool.matched(parse(line.args))
    return {**args, "<vary>": parse(line.vary)} if line.vary else dict(args)


def _signature_changes(tool: Signed, recorded: dict[str, Any], args: dict[str, Any]) -> list[str]:
    if tool.parameters is None:
        return []
    changes = [f"it no longer takes {n}" for n in recorded if n not in {*tool.parameters, "<vary>"}]
    changes += [f"it now takes {n}" for n in args if n in tool.parameters and n not in recorded]
    if changes:
        return [f"The signature of {tool.name} has changed since: {', '.join(changes)}."]
    return [
        f"This call has the default for {name}; the signature may have changed since."
        for name, default in tool.defaults.items()
        if name in args and args[name] == default != recorded.get(name)
    ]
