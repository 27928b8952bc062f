"""A run, from the messages that a model API or a framework keeps. Each shows its own format."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from sandbox._calls import Outcome
from sandbox._errors import SandboxError

T = TypeVar("T")


class TranscriptError(SandboxError):
    """A transcript can't be read, or can't be imported as asked."""


@dataclass(slots=True)
class LoggedCall:
    """`start` and `end` are nanoseconds in a timed transcript, and positions in any other."""

    tool: str
    args: dict[str, Any] | None  # None where they were not logged
    start: int
    end: int
    outcome: Outcome | None = None
    inner: set[str] = field(default_factory=set)  # the tools that it called


@dataclass(frozen=True, slots=True)
class Transcript:
    """One run. `fields` is what the file says beside its messages, such as an id."""

    calls: list[LoggedCall]
    answer: str | None
    fields: Mapping[str, Any]
    notes: list[str] = field(default_factory=list)
    timed: bool = False


def arguments(logged: Any) -> dict[str, Any]:
    """Arguments by name. What a model garbled is kept as it came, as a dispatcher keeps it."""
    args = {} if logged is None or logged == "" else from_json(logged)
    return args if isinstance(args, dict) else {"*args": logged}


def from_json(value: Any) -> Any:
    """What `value` spells, if it is JSON text; otherwise itself."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def checked(value: object, shape: type[T], where: str) -> T:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise TranscriptError(
            f"{where}: {error}. docs/import.md lists the shapes that can be imported."
        ) from None


_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_CALLS = ("function_call", "custom_tool_call", "tool_use")
_RESULTS = ("function_call_output", "custom_tool_call_output", "tool_result")
_TEXTS = ("text", "input_text", "output_text")


class _Call(Struct):
    name: Annotated[str, Meta(min_length=1)]
    id: str | int | None = None
    call_id: str | int | None = None
    arguments: Any = None
    input: Any = None


class _Result(Struct):
    tool_call_id: str | int | None = None
    tool_use_id: str | int | None = None
    call_id: str | int | None = None
    name: str | None = None
    content: Any = ""
    output: Any = None
    is_error: bool | None = None
    status: str | None = None


class _ChatCall(Struct):
    id: str | int | None = None
    function: dict[str, Any] | None = None
    custom: dict[str, Any] | None = None


class _Message(Struct):
    role: str | None = None
    type: str | None = None
    content: str | list[Any] | dict[str, Any] | None = None
    tool_calls: list[_ChatCall] | None = None
    function_call: dict[str, Any] | None = None


@dataclass(slots=True)
class _Batch:
    """The calls of one turn that share an id, or lack one, and the results that name that id."""

    turn: int
    calls: list[LoggedCall] = field(default_factory=list)
    results: list[tuple[int, _Result]] = field(default_factory=list)


def is_message(item: object) -> bool:
    item = _unwrapped(item)
    return isinstance(item, dict) and (
        item.get("role") in _ROLES or item.get("type") in _CALLS + _RESULTS
    )


def read_messages(items: list[Any], fields: Mapping[str, Any], where: str) -> Transcript:
    reader = _Reader()
    for number, item in enumerate(items, 1):
        place = f"{where}, message {number}"
        for kind, part in _parts(_unwrapped(item), place):
            reader.take(kind, part, place)
    for batch in reader.batches:
        _pair(batch)
    notes = [f"left out: {count} {kind}" for kind, count in reader.left_out.items()]
    return Transcript(reader.calls, reader.answer, fields, notes)


def _unwrapped(item: Any) -> Any:
    inner = item.get("message") if isinstance(item, dict) and "role" not in item else None
    return inner if isinstance(inner, dict) else item


def _parts(item: Any, place: str) -> Iterator[tuple[str, Any]]:
    """A message as a flat run of calls, results and text, each with its kind."""
    if isinstance(item, dict) and item.get("role") in ("tool", "function"):
        yield "tool_result", item
        return
    message = checked(item, _Message, place)
    if message.role is None:
        yield message.type or "", item
        return
    if message.role not in _ROLES:
        raise TranscriptError(f"{place}: the role {message.role!r} is none of {', '.join(_ROLES)}.")
    blocks = message.content if isinstance(message.content, list) else [message.content]
    texts = [text for block in blocks if (text := _text(block))]
    if texts:
        yield f"{message.role} text", "".join(texts)
    yield from ((str(block.get("type")), block) for block in blocks if isinstance(block, dict))
    if message.function_call:
        yield "function_call", message.function_call
    for call in message.tool_calls or ():
        if not (call.function or call.custom):
            raise TranscriptError(f'{place}: an entry of "tool_calls" has no "function".')
        kind = "function_call" if call.function else "custom_tool_call"
        yield kind, {**(call.function or call.custom or {}), "id": call.id}


class _Reader:
    """Real logs reuse ids, so a result belongs to the latest turn that used its id."""

    def __init__(self) -> None:
        self.calls: list[LoggedCall] = []
        self.batches: list[_Batch] = []
        self.answer: str | None = None
        self.left_out: Counter[str] = Counter()
        self._latest: dict[object, _Batch] = {}
        self._position = 0
        self._turn = 0

    def take(self, kind: str, part: Any, place: str) -> None:
        self._position += 1
        if kind in _CALLS:
            self._call(kind, checked(part, _Call, place))
        elif kind in _RESULTS:
            self._turn += 1
            self._result(checked(part, _Result, place), place)
        elif kind == "assistant text":
            self.answer = part
        elif kind == "user text":
            self._turn += 1
        elif kind.endswith(("_call", "_tool_use")):
            self.left_out[f"{kind}, which is not a function tool"] += 1

    def _call(self, kind: str, call: _Call) -> None:
        if kind == "custom_tool_call":
            args = {"input": call.input}
        else:
            args = arguments(call.input if kind == "tool_use" else call.arguments)
        self.calls.append(LoggedCall(call.name, args, self._position, self._position))
        self.answer = None  # what came before a call was not the last word
        key = call.call_id or call.id or None
        if key not in self._latest or self._latest[key].turn != self._turn:
            self._latest[key] = _Batch(self._turn)
            self.batches.append(self._latest[key])
        self._latest[key].calls.append(self.calls[-1])

    def _result(self, result: _Result, place: str) -> None:
        key = result.tool_call_id or result.tool_use_id or result.call_id or None
        batch = self._latest.get(key)
        if result.status == "running":
            self.left_out["interim result"] += 1
        elif not self.calls:
            self.left_out["result of a call from before the transcript starts"] += 1
        elif batch is None or len(batch.results) == len(batch.calls):
            raise TranscriptError(
                f"{place}: this result answers no open call with "
                f"{'the id ' + repr(key) if key else 'no id'}. Restore its call, or remove it."
            )
        else:
            batch.results.append((self._position, result))


def _pair(batch: _Batch) -> None:
    """In order, by name where results have one. If some are missing, no pairing is guessed."""
    by_name = len(batch.calls) > 1 and all(result.name for _, result in batch.results)
    calls, results = defaultdict(list), defaultdict(list)
    for call in batch.calls:
        calls[call.tool if by_name else None].append(call)
    for position, result in batch.results:
        results[result.name if by_name else None].append((position, result))
    for name, named in calls.items():
        if len(named) == len(results[name]):
            for call, (position, result) in zip(named, results[name], strict=True):
                call.end, call.outcome = position, _outcome(result)


def _outcome(result: _Result) -> Outcome:
    value = result.content if result.output is None else result.output
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):
        value = value if (text := _text(value[0])) is None else text
    if result.is_error or result.status in ("failed", "error"):
        parts = value if isinstance(value, list) else [value]
        return Outcome(error=RuntimeError("\n".join(_text(part) or str(part) for part in parts)))
    return Outcome(value)


def _text(block: object) -> str | None:
    if isinstance(block, dict) and block.get("type") in _TEXTS:
        block = block.get("text")
    return block if isinstance(block, str) else None
