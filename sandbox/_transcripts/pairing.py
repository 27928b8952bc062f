"""A run, from its messages: what was said, and which result belongs to which call."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sandbox._calls import Outcome
from sandbox._errors import SandboxError
from sandbox._transcripts.formats import Asked, Item, LeftOut, Said, Told, Unreadable, is_from_model

SHAPES = "docs/import.md lists the shapes that can be read."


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
    inner: set[str] = field(default_factory=set)  # the tools that it called


@dataclass(slots=True)
class Transcript:
    """One run. `fields` is what the file says beside its messages, such as an id."""

    fields: Mapping[str, Any]
    calls: list[LoggedCall] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    turns: int = 0  # the model's responses
    tokens: int | None = None
    timed: bool = False

    @property
    def answer(self) -> str | None:
        """What came before a call was not the last word."""
        last = (m for m in reversed(self.messages) if m.after == len(self.calls))
        return next((message.text for message in last if message.role == "assistant"), None)


@dataclass(slots=True)
class _Batch:
    """The calls of one turn that share an id, or lack one, and the results that name that id."""

    turn: int
    calls: list[LoggedCall] = field(default_factory=list)
    results: list[tuple[int, Told]] = field(default_factory=list)

    def is_open(self) -> bool:
        return len(self.results) < len(self.calls)


def pair(items: Iterable[Item], fields: Mapping[str, Any], where: str) -> Transcript:
    """Real logs reuse ids, so a result belongs to the latest turn that used its id."""
    run, left_out = Transcript(fields), Counter[str]()
    batches, latest = list[_Batch](), dict[str | None, _Batch]()
    tokens, seen, position, responding = dict[object, int](), set[str](), 0, False
    for number, item in enumerate(items, 1):
        if item.tokens:  # one response may be logged in pieces, each with the whole usage
            tokens[item.id or number] = max(item.tokens, tokens.get(item.id, 0))
        if item.id and item.parts:
            if (text := repr(item)) in seen:
                left_out["message that was logged twice"] += 1
                continue
            seen.add(text)
        for part in item.parts:
            position += 1
            if isinstance(part, Said | Asked | Told):
                run.turns += is_from_model(part) and not responding
                responding = is_from_model(part)
            match part:
                case Said(role, text):
                    run.messages.append(Message(role, text, len(run.calls)))
                case Asked(key, tool, args):
                    run.calls.append(LoggedCall(tool, args, position, position))
                    if key not in latest or latest[key].turn != run.turns:
                        batches.append(_Batch(run.turns))
                        latest[key] = batches[-1]
                    latest[key].calls.append(run.calls[-1])
                case Told(key) if key in latest and latest[key].is_open():
                    latest[key].results.append((position, part))
                case Told() if not run.calls:
                    left_out["result of a call from before the transcript starts"] += 1
                case Told(key):
                    raise TranscriptError(
                        f"{where}, message {number}: this result answers no open call with "
                        f"{f'the id {key!r}' if key else 'no id'}. Restore its call, or remove it."
                    )
                case LeftOut(what):
                    left_out[what] += 1
                case Unreadable(why):
                    raise TranscriptError(f"{where}, message {number}: {why}. {SHAPES}")
    for batch in batches:
        _answer(batch)
    run.notes = [f"left out: {count} {what}" for what, count in left_out.items()]
    run.tokens = sum(tokens.values()) or None
    return run


def _answer(batch: _Batch) -> None:
    """In order, by name where results have one. If some are missing, no pairing is guessed."""
    by_name = len(batch.calls) > 1 and all(result.tool for _, result in batch.results)
    calls, results = defaultdict(list), defaultdict(list)
    for call in batch.calls:
        calls[call.tool if by_name else None].append(call)
    for position, result in batch.results:
        results[result.tool if by_name else None].append((position, result))
    for name, named in calls.items():
        if len(named) == len(results[name]):
            for call, (position, told) in zip(named, results[name], strict=True):
                error = RuntimeError(str(told.value)) if told.failed else None
                call.end, call.outcome = position, Outcome(None if error else told.value, error)
