"""A run, from its messages: which result belongs to which call, and what has no place in it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sandbox._calls import Outcome
from sandbox._errors import SandboxError
from sandbox._shapes import from_json_text
from sandbox._transcripts import formats
from sandbox._transcripts.formats import ASKS, Asked, Item, LeftOut, Said, Stray, Told, Unreadable

SHAPES = "docs/import.md lists the shapes that can be read."
_SIGNS = ("type", "kind", "event", "role", "from")  # by which an object says what it is
_PROSE = re.compile(r"[^\W\d],? [^\W\d]|[^\x00-\xff]")
_NOT_MADE = re.compile(  # where a record lists the calls that a run could or should have made
    r"(?i)(tools|functions)$|expect|gold|target|reference|truth|example|reward|task$"
)
_CALL_ID = re.compile(r"(?i)(\b|call_?|use_?|tool_?|invocation_?)id$")
_FINAL = re.compile(r"final|answer|delta")
_HARMLESS = re.compile(
    r"reason|think|thought|summary|compact|title|error|progress|prompt|instruction|context|user"
    r"|\b(input_\w+|image|file|document)\b"
)


class TranscriptError(SandboxError):
    """A transcript can't be read, or can't be imported as asked."""


class Message(NamedTuple):
    role: str
    text: str
    after: int  # so many calls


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
    unread: list[str] = field(default_factory=list)  # its span's attributes in no known format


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


_Turn = defaultdict[str | None, list[LoggedCall]]  # by id
Sent = dict[str, set[frozenset[str]]]  # each call's values, by its tool


def sent_in(calls: Iterable[Asked | LoggedCall]) -> Sent:
    sent = defaultdict(set)
    for call in calls:
        sent[call.tool].add(_texts(call.args))
    return sent


def pair(items: list[Item], fields: Mapping[str, Any], where: str, in_the_log: Sent) -> Transcript:
    """Real logs reuse ids, so a result belongs to the latest turn that used its id."""
    run, left_out, strays = Transcript(fields), list[LeftOut](), list[tuple[Stray, str, int, int]]()
    turns, latest, rivals = [_Turn(list)], _Turn(list), list[tuple[str, LoggedCall]]()
    tokens, position, responding = dict[object, int](), 0, False
    for number, item in enumerate(items, 1):
        here = f"{where}, message {number}"
        if item.tokens:  # one response may be logged in pieces, each with the whole usage
            tokens[item.id or number] = max(item.tokens, tokens.get(item.id, 0))
        is_reply = False
        for part in item.parts:
            is_reply = formats.is_from_model(part) or (is_reply and not isinstance(part, Said))
            if isinstance(part, Said | Asked | Told):
                if is_reply and not responding:
                    turns.append(_Turn(list))
                position, responding = position + 1, is_reply
            match part:
                case Said(role, text, aside):
                    run.messages.append(Message(role, text, len(run.calls)))
                    run.answer = text if role == "assistant" and not aside else run.answer
                case Asked(key, tool, args):
                    run.calls.append(LoggedCall(tool, args, position, position, id=key))
                    run.answer, latest[key] = None, turns[-1][key]
                    latest[key].append(run.calls[-1])
                case Told(key) if fitting := _open_calls(part, latest[key], turns[-1]):
                    fitting[0].end, fitting[0].outcome = position, part.outcome()
                    rivals += ((here, call) for call in fitting[1:2])
                case Told(key) if any(repr(c.outcome) == repr(part.outcome()) for c in latest[key]):
                    left_out.append(LeftOut("result that was logged twice"))
                case Told(key):
                    run.lost.append(
                        f"{here}: this result answers no open call with "
                        f"{f'the id {key!r}' if key else 'no id'}. Restore its call, or remove it."
                    )
                case LeftOut():
                    left_out.append(part)
                case Stray():
                    strays.append((part, here, position, len(turns) - 1))
                case Unreadable(why):
                    raise TranscriptError(f"{here}: {why}. {SHAPES}")
    for here, call in rivals:  # results come in order, unless one is missing
        if call.outcome is None:
            run.lost.append(f"{here}: no id tells which call this answers. Give each its own.")
    ledger = _Ledger(run, left_out, in_the_log)
    waits = [any(not c.outcome for calls in turn.values() for c in calls) for turn in turns]
    for stray, here, place, turn in strays:
        problem = f"{here}: {stray.name!r} is in no known format, and seems to hold"
        if ledger.lacks_a_call_in(stray):
            raise TranscriptError(f"{problem} a call or a result. {SHAPES}")
        if ledger.awaits(stray) or (waits[turn] and any(ledger.news(stray))):
            run.lost.append(f"{problem} a call's result. {SHAPES}")
        for signs in ledger.news(stray) if place == position else ():
            if not (responding and run.answer) or (stray.speaks and _FINAL.search(signs)):
                run.lost.append(f"{problem} the answer. {SHAPES}")
    run.notes = [f"left out: {n} {what}" for what, n in Counter(p.what for p in left_out).items()]
    run.turns, run.tokens = len(turns) - 1, sum(tokens.values()) or None
    return run


def _open_calls(told: Told, with_its_id: list[LoggedCall], turn: _Turn) -> list[LoggedCall]:
    """Those that a result may answer. One with no id may answer the only call that it fits."""
    calls = with_its_id or [call for each in turn.values() for call in each if told.id is None]
    name = told.tool if len(with_its_id) != 1 else None
    found = [call for call in calls if not call.outcome and name in (None, call.tool)]
    return found if with_its_id or len(found) == 1 else []


class _Ledger:
    """What a run holds. Logs repeat that in events of many kinds, so only the rest is a loss."""

    def __init__(self, run: Transcript, left_out: list[LeftOut], in_the_log: Sent) -> None:
        self._ids = {call.id or call.tool for call in run.calls} | {part.id for part in left_out}
        self._open = {call.id or call.tool for call in run.calls if not call.outcome}
        self._own, self._all = sent_in(run.calls), in_the_log
        self._known = {"", *_texts([[m.text for m in run.messages], [c.args for c in run.calls]])}

    def lacks_a_call_in(self, stray: Stray) -> bool:
        has_ids = any(_CALL_ID.search(path) for path, *_ in _leaves(stray.value))
        made = self._all if stray.name.startswith("record ") else self._own  # it lies between runs
        pending = [(stray.name, stray.value)]
        for name, node in pending:  # which grows
            if isinstance(node, list):
                pending += ((name, each) for each in node)
            elif isinstance(node, dict) and not _is_definition(name, node):
                if any(str(k).lower().endswith("id") and str(node[k]) in self._ids for k in node):
                    continue
                signs = [name, *(str(node.get(sign)) for sign in _SIGNS)]
                if any(map(formats.CALL_LIKE.search, signs)) or formats.is_call(node, stray.speaks):
                    texts = {text for text in _texts(node) if not text.isdecimal()}
                    if texts and not (texts & self._ids if has_ids else self._echoes(node, made)):
                        return True
                pending += ((str(key), value) for key, value in node.items())
        return False

    def _echoes(self, node: dict[str, Any], made: Sent) -> bool:
        """With no id, it must name a call of the run, whose arguments may lack the defaults."""
        asks = (node[key] for key in node.keys() - {"function"} if ASKS.fullmatch(key))
        sent = _texts([from_json_text(each) or each for each in asks])
        action = str(node.get("action")).strip()
        tools = made.keys() & {*_texts(node), action.partition(" ")[0]}
        calls = (own for tool in tools for own in made[tool])
        is_known = "action" in node and not sent and action in self._known  # as a shell's command
        return is_known or any(own <= sent or sent <= own for own in calls)

    def awaits(self, stray: Stray) -> bool:
        """Whether it names a call that has no result, and is no mere echo of that call."""
        leaves = [(path.split("."), text) for path, _, text in _leaves(stray.value)]
        names = {name for path, text in leaves for name in (*path, text)}
        echoes = names & {*formats.ARGUMENTS, "function", "tools"} and not names & {*formats.VALUES}
        return bool(names & self._open) and not echoes

    def news(self, stray: Stray) -> Iterator[str]:
        """What each value that could be a result or an answer is called. Doubt counts."""
        for path, signs, text in _leaves(stray.value, signs=stray.name):
            is_content = (formats.CONTENT.search if stray.speaks else formats.CONTENT.match)(path)
            is_new = text not in self._known and not formats.LABEL.fullmatch(path.split(".")[-1])
            counts = is_content or (stray.speaks and _PROSE.search(text))
            if counts and is_new and not _HARMLESS.search(signs):
                yield signs


def _is_definition(name: str, node: dict[str, Any]) -> bool:
    is_described = "description" in node and not node.keys() & {"arguments", "args", "tool_input"}
    return is_described or bool(_NOT_MADE.search(name))


def _texts(node: Any) -> frozenset[str]:
    return frozenset(text for *_, text in _leaves(node))


def _leaves(node: Any, path: str = "", signs: str = "") -> Iterator[tuple[str, str, str]]:
    """Each plain value's dotted path, every name for what it lies in, and its text."""
    if isinstance(node, list):
        yield from (leaf for each in node for leaf in _leaves(each, path, signs))
    elif isinstance(node, dict):
        signs += "".join(f" {node[sign]}" for sign in _SIGNS if isinstance(node.get(sign), str))
        for key, value in node.items():
            yield from _leaves(value, f"{path}.{key}".lstrip("."), f"{signs} {key}".lower())
    elif isinstance(node, str | int | float):
        yield path, signs, str(node).strip()
