"""A run, from its messages: what was said, and which result belongs to which call."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from sandbox._calls import Outcome
from sandbox._errors import SandboxError
from sandbox._transcripts.formats import (
    ARGUMENTS,
    CALL_LIKE,
    VALUES,
    Asked,
    Item,
    LeftOut,
    Said,
    Stray,
    Told,
    Unreadable,
    is_from_model,
)

SHAPES = "docs/import.md lists the shapes that can be read."
_PROSE = re.compile(r"text|content|message|value|output|result|response|answer|reply|completion")
_NO_ANSWER = re.compile(r"reason|think|thought|summary|compact|error|image|audio|file|document")
_Path = list[tuple[str, dict[str, Any]]]  # objects, each in the one before, with their names
_SIGNS = ("type", "kind", "event", "role", "from")


class TranscriptError(SandboxError):
    """A transcript can't be read, or can't be imported as asked."""


@dataclass(frozen=True, slots=True)
class Message:
    """What the system, the user or the assistant said, `after` that many calls."""

    role: str
    text: str
    after: int


@dataclass(slots=True)
class LoggedCall:
    """`start` and `end` are nanoseconds in a timed transcript, and positions in any other."""

    tool: str
    args: dict[str, Any] | None  # None where they were not logged
    start: int
    end: int
    outcome: Outcome | None = None
    id: str | None = None
    inner: set[str] = field(default_factory=set)  # the tools that it called


@dataclass(slots=True)
class Transcript:
    """One run. `fields` is what the file says beside its messages, such as an id."""

    fields: Mapping[str, Any]
    calls: list[LoggedCall] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    answer: str | None = None  # what came before a call was not the last word
    turns: int = 0  # the model's responses
    tokens: int | None = None
    timed: bool = False
    lost: list[str] = field(default_factory=list)  # results and answers that have no place in it


def outcome_of(told: Told) -> Outcome:
    return Outcome(error=RuntimeError(str(told.value))) if told.failed else Outcome(told.value)


@dataclass(slots=True)
class _Batch:
    """The calls of one turn that share an id, or lack one, and the results that name that id."""

    turn: int
    calls: list[LoggedCall] = field(default_factory=list)
    results: list[tuple[int, Told]] = field(default_factory=list)

    def is_open(self) -> bool:
        return len(self.results) < len(self.calls)


def pair(items: list[Item], fields: Mapping[str, Any], where: str) -> Transcript:
    """Real logs reuse ids, so a result belongs to the latest turn that used its id."""
    run, left_out, strays = Transcript(fields), Counter[str](), list[tuple[str, int, Stray]]()
    batches, latest = list[_Batch](), dict[str | None, _Batch]()
    tokens, seen, position, responding = dict[object, int](), set[str](), 0, False
    for number, item in enumerate(items, 1):
        here = f"{where}, message {number}"
        if item.tokens:  # one response may be logged in pieces, each with the whole usage
            tokens[item.id or number] = max(item.tokens, tokens.get(item.id, 0))
        if item.id and item.story():
            if (text := repr((item.id, item.story()))) in seen:
                left_out["message that was logged twice"] += 1
                continue
            seen.add(text)
        for part in item.parts:
            if isinstance(part, Said | Asked | Told):
                position += 1
                run.turns += is_from_model(part) and not responding
                responding = is_from_model(part)
            match part:
                case Said(role, text, aside):
                    run.messages.append(Message(role, text, len(run.calls)))
                    run.answer = text if role == "assistant" and not aside else run.answer
                case Asked(key, tool, args):
                    run.calls.append(LoggedCall(tool, args, position, position, id=key))
                    run.answer = None
                    if key not in latest or latest[key].turn != run.turns:
                        batches.append(_Batch(run.turns))
                        latest[key] = batches[-1]
                    latest[key].calls.append(run.calls[-1])
                case Told(key) if (
                    batch := latest.get(key) or _only(batches, part)
                ) and batch.is_open():
                    batch.results.append((position, part))
                case Told() if batch and part in (told for _, told in batch.results):
                    left_out["result that was logged twice"] += 1
                case Told(key):
                    run.lost.append(
                        f"{here}: this result answers no open call with "
                        f"{f'the id {key!r}' if key else 'no id'}. Restore its call, or remove it."
                    )
                case LeftOut(what):
                    left_out[what] += 1
                case Stray():
                    strays.append((here, position, part))
                case Unreadable(why):
                    raise TranscriptError(f"{here}: {why}. {SHAPES}")
    for batch in batches:
        run.lost += (f"{where}: {problem}" for problem in _answer(batch))
    run.lost += _lost_with(strays, run, None if responding and run.answer else position)
    run.notes = [f"left out: {count} {what}" for what, count in left_out.items()]
    run.tokens = sum(tokens.values()) or None
    return run


def _only(batches: list[_Batch], told: Told) -> _Batch | None:
    """For a result with no id, the one call of the last turn that it can answer."""
    last = takewhile(lambda batch: batch.turn == batches[-1].turn, reversed(batches))
    found = [
        batch for batch in last if batch.is_open() and told.tool in (None, batch.calls[0].tool)
    ]
    return found[0] if told.id is None and len(found) == 1 else None


def _answer(batch: _Batch) -> Iterator[str]:
    """In order, by name where results have one. If some are missing, no pairing is guessed."""
    by_name = len(batch.calls) > 1 and all(result.tool for _, result in batch.results)
    calls, results = defaultdict(list), defaultdict(list)
    for call in batch.calls:
        calls[call.tool if by_name else None].append(call)
    for position, result in batch.results:
        results[result.tool if by_name else None].append((position, result))
    for name, told in results.items():
        if len(told) != len(calls[name]):
            tools = ", ".join(call.tool for call in batch.calls)
            yield f"no id tells which of the calls to {tools} a result answers. Give each its own."
            continue
        for call, (position, result) in zip(calls[name], told, strict=True):
            call.end, call.outcome = position, outcome_of(result)


def _lost_with(
    strays: list[tuple[str, int, Stray]], run: Transcript, open_end: int | None
) -> Iterator[str]:
    """Logs repeat their calls in events of many kinds, so only what the run lacks is a loss.

    `open_end` is the run's last position, unless it ends in an answer.
    """
    placed = {call.id or call.tool for call in run.calls}
    unanswered = {call.id or call.tool for call in run.calls if call.outcome is None}
    tools, said = {call.tool for call in run.calls}, {m.text.strip() for m in run.messages}
    for here, position, (name, value, speaks) in strays:
        problem = f"{here}: {name!r} is in no known format, and seems to hold"
        for path in _objects("", {name: value}):
            node, texts = path[-1][1], _texts(path[-1:])
            asks, tells = {*ARGUMENTS, "function"} & {*node}, {*VALUES} & {*node}
            is_call = asks and {"name", "tool_name", "tool"} & {*node} and (speaks or tells)
            if is_call or any(map(CALL_LIKE.search, _signs(path[-1:]))):
                held = _texts([inner[-1] for inner in _objects("", node)])
                ids = {text for key, text in held + _texts(path) if key.lower().endswith("id")}
                is_echo = ids & placed or (placed if ids else tools) & {text for _, text in held}
                if held and not is_echo:
                    raise TranscriptError(f"{problem} a call or a result. {SHAPES}")
            if (tells or not asks) and unanswered & {*node, *(text for _, text in texts)}:
                yield f"{problem} a call's result. {SHAPES}"
            prose = {text.strip() for key, text in texts if _PROSE.search(key.lower())} - said
            is_other = _NO_ANSWER.search(" ".join(_signs(path)).lower())
            if speaks and position == open_end and any(prose) and not is_other:
                yield f"{problem} the answer. {SHAPES}"


def _objects(name: str, value: Any) -> Iterator[_Path]:
    """The path to each object in a value, but for the definitions of tools."""
    if isinstance(value, list):
        yield from (path for item in value for path in _objects(name, item))
    elif isinstance(value, dict) and name != "tools" and "description" not in value:
        yield (here := [(name, value)])
        yield from (here + path for key in value for path in _objects(str(key), value[key]))


def _signs(path: _Path) -> list[str]:
    """What the objects are called, and what they call themselves."""
    return [str(sign) for name, node in path for sign in (name, *map(node.get, _SIGNS)) if sign]


def _texts(path: _Path) -> list[tuple[str, str]]:
    fields = ((str(key), value) for _, node in path for key, value in node.items())
    lists = ((key, value if isinstance(value, list) else [value]) for key, value in fields)
    return [(key, item) for key, items in lists for item in items if isinstance(item, str)]
