"""Reading logged runs. This file finds them in a log, wherever in its JSON they lie."""

import json
import re
import warnings
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from sandbox import _files
from sandbox._errors import SandboxWarning
from sandbox._text import plural
from sandbox._transcripts.formats import (
    Asked,
    Item,
    LeftOut,
    Said,
    holds_call,
    is_from_model,
    is_message,
    read_item,
)
from sandbox._transcripts.pairing import (
    SHAPES,
    LoggedCall,
    Message,
    Transcript,
    TranscriptError,
    pair,
)
from sandbox._transcripts.spans import is_span, read_spans

__all__ = [
    "SHAPES",
    "LoggedCall",
    "Message",
    "Transcript",
    "TranscriptError",
    "read_messages",
    "read_transcripts",
    "said",
]

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte order marks
_REQUESTS = ("messages", "contents", "request", "inputs", "input")
_RESPONSES = ("response", "outputs", "output")
_UNIQUE_ID = 16  # a provider's ids are longer, and ids such as "call_1" are shared by chance


@dataclass(slots=True)
class _Run:
    items: list[Item]
    fields: Mapping[str, Any]
    lone: bool = False  # a message outside any list, which may be one side of an exchange
    answered: bool = False  # a request, joined to its response

    def story(self) -> list[str]:
        """What a later request would repeat. A system prompt may change from one to the next."""
        return [
            repr(part._replace(text=part.text.strip()) if isinstance(part, Said) else part)
            for item in self.items
            for part in item.parts
            if not isinstance(part, LeftOut) and getattr(part, "role", None) != "system"
        ]

    def calls(self) -> dict[str, Asked]:
        return {repr(p): p for item in self.items for p in item.parts if isinstance(p, Asked)}


def read_transcripts(path: Path) -> list[Transcript]:
    if path.suffix == ".eval":
        raise TranscriptError(f"{path} is an archive. Use `inspect log convert --to json` first.")
    try:
        transcripts = _read(list(_values(_files.read_text(path))), str(path))
    except json.JSONDecodeError as error:
        raise TranscriptError(
            f"{path}, line {error.lineno}, column {error.colno}: not JSON ({error.msg}). "
            "A transcript is JSON or JSON Lines in UTF-8; it may have been cut short."
        ) from None
    except ValueError as error:  # an integer too long to read
        raise TranscriptError(f"{path}: {error}.") from None
    except RecursionError:
        raise TranscriptError(f"{path} is nested too deeply to be a transcript.") from None
    if not transcripts:
        raise TranscriptError(f"{path} holds no messages and no GenAI spans. {SHAPES}")
    return transcripts


def read_messages(messages: Any) -> Transcript:
    """One run: its messages, one message or response, or a framework's result that holds them."""
    spent = None
    if hasattr(messages, "to_input_list"):  # OpenAI Agents
        spent = sum(response.usage.total_tokens for response in messages.raw_responses)
        messages = messages.to_input_list()
    elif hasattr(messages, "all_messages"):  # pydantic-ai
        messages = messages.all_messages()
    if _is_entry(messages):
        messages = [messages]
    if isinstance(messages, list | tuple) and not messages:
        return Transcript({})
    found = _read(messages, "messages=")
    if len(found) != 1:
        held = plural(len(found), "run") if found else f"no message in a {type(messages).__name__}"
        raise TranscriptError(f"messages= takes one run's messages, and found {held}. {SHAPES}")
    found[0].tokens = spent or found[0].tokens
    return found[0]


def said(answer: object) -> str | None:
    """The assistant's last words in a message, a response, or a list of either or of their blocks.

    It is `None` for any other value, such as plain data.
    """
    entries = answer if isinstance(answer, list) else [answer]
    kinds = [e.get("type") if isinstance(e, dict) else getattr(e, "type", None) for e in entries]
    if "text" in kinds or "output_text" in kinds:
        entries = [{"role": "assistant", "content": entries}]
    parts = [part for entry in filter(is_message, entries) for part in read_item(entry).parts]
    spoken = list(filter(is_from_model, parts))
    return None if not spoken else next((p.text for p in spoken[::-1] if isinstance(p, Said)), "")


def _values(text: str) -> Iterator[Any]:
    """One JSON value, or several in a row, as in JSON Lines and a console exporter's output."""
    decode, position = json.JSONDecoder().raw_decode, 0
    while (space := _SPACE.match(text, position)) and space.end() < len(text):
        value, position = decode(text, space.end())
        yield value


def _read(log: object, where: str) -> list[Transcript]:
    finder = _Finder(where)
    found = _chained([run for run in finder.runs(log, ChainMap()) if not run.lone or run.calls()])
    runs = _longest(found)
    transcripts, first_in = [], dict[str, int]()
    for number, run in enumerate(runs, 1):
        transcripts.append(pair(run.items, run.fields, f"{where}, run {number}"))
        ids = [key for key, call in run.calls().items() if len(call.id or "") >= _UNIQUE_ID]
        if run.answered and (earlier := {first_in.setdefault(i, number) for i in ids} - {number}):
            transcripts[-1].notes.append(f"it repeats calls of run {min(earlier)}")
    if len(runs) < len(found):
        _warn(f"{where}: left out {plural(len(found) - len(runs), 'run')} that another continues.")
    return [*transcripts, *read_spans(finder.spans, where)]


class _Finder:
    """Each list of messages is a run. Spans are set aside, to be grouped by trace."""

    def __init__(self, where: str) -> None:
        self.where = where
        self.spans: list[dict[str, Any]] = []

    def runs(self, node: Any, fields: ChainMap[str, Any]) -> list[_Run]:
        if is_span(node):
            self.spans.append(node)
        elif _is_entry(node):
            return [_Run([read_item(node)], fields, lone=True)]
        elif isinstance(node, list | tuple):
            among_messages = any(map(_is_entry, node))
            return self._in_messages(node, fields) if among_messages else self._in(node, fields)
        elif isinstance(node, Mapping):
            own = {key: value for key, value in node.items() if type(value) in (str, int, float)}
            return self._in_record(node, fields.new_child(own))
        return []

    def _in_messages(self, entries: Any, fields: ChainMap[str, Any]) -> list[_Run]:
        """Requests may be logged among them, each before its response."""
        runs = [_Run([], fields)]
        for entry in entries:
            is_request = isinstance(entry, dict) and entry.keys() & _REQUESTS
            if is_request and not _is_entry(entry) and (found := self.runs(entry, fields)):
                runs += found
            else:
                runs[-1].items.append(read_item(entry))
        return [run for run in runs if run.items]

    def _in(self, records: Any, fields: ChainMap[str, Any]) -> list[_Run]:
        """Beside records that hold runs, one that holds none is most likely in another format."""
        runs, unread, spans = [], [], len(self.spans)
        for number, record in enumerate(records, 1):
            runs += (found := self.runs(record, fields))
            if all(run.lone and not run.calls() for run in found) and len(self.spans) == spans:
                unread.append(number)
            spans = len(self.spans)
        if 0 < len(unread) < len(records):
            for number in unread:
                if holds_call(records[number - 1]):
                    problem = f"record {number} holds a call in no known format"
                    raise TranscriptError(f"{self.where}: {problem}. {SHAPES}")
            if runs:
                left_out = plural(len(unread), "record")
                _warn(f"{self.where}: left out {left_out} with no messages, from no. {unread[0]}.")
        return runs

    def _in_record(self, node: Mapping[str, Any], fields: ChainMap[str, Any]) -> list[_Run]:
        """A request, which holds the history, and its response are one run."""
        # An Inspect log repeats each sample's messages in its settings and its events.
        for sign, key in ("eval", "samples"), ("epoch", "messages"):
            if sign in node and key in node:
                return self.runs(node[key], fields)
        found = {key: self.runs(value, fields) for key, value in node.items()}
        if isinstance(text := node.get("input"), str):
            found["input"] = [_Run([Item([Said("user", text)])], fields, lone=True)]
        if is_message(node):  # the response's fields lie beside the request's
            found |= {"choices": [], "response": [_Run([read_item(node)], fields, lone=True)]}
        request, response = (
            next((found.pop(key)[0] for key in keys if len(found.get(key, ())) == 1), None)
            for keys in (_REQUESTS, _RESPONSES)
        )
        others = [run for runs in found.values() for run in runs]
        if request and response:
            request = _joined(request, response, fields)
        elif not request or request.lone:
            return [*filter(None, (request, response)), *others]
        known = request.calls().keys()
        return [request, *(run for run in others if run.calls().keys() - known)]


def _is_entry(node: object) -> bool:
    """Whether it is a message, and not a record that holds a request too."""
    asks = isinstance(node, Mapping) and "type" not in node and node.keys() & _REQUESTS
    return is_message(node) and not asks and not (isinstance(node, Mapping) and "messages" in node)


def _joined(request: _Run, response: _Run, fields: ChainMap[str, Any]) -> _Run:
    """Either side may repeat the other, as a graph's output repeats its input."""
    asked, answered = request.story(), response.story()
    if asked[-len(answered) :] == answered:
        items = request.items
    else:
        items = response.items if {*asked} <= {*answered} else request.items + response.items
    return _Run(items, ChainMap(fields, dict(request.fields)), answered=True)


def _chained(runs: list[_Run]) -> list[_Run]:
    """A Responses request may name the response before it, instead of holding the history."""
    whole, by_end = [], dict[object, _Run]()
    for run in runs:
        ends = run.items[-1].id, run.fields.get("id")
        if earlier := by_end.pop(run.fields.get("previous_response_id", ""), None):
            earlier.items += run.items
        else:
            whole.append(run)
        by_end |= dict.fromkeys(filter(None, ends), earlier or run)
    return whole


def _longest(runs: list[_Run]) -> list[_Run]:
    """A log of requests holds each conversation once a turn, and only the last is whole."""
    stages = [list(accumulate(run.story(), lambda a, b: hash((a, b)), initial=0)) for run in runs]
    continued = {stage for run in stages for stage in run[1:-1]}
    return [run for run, own in zip(runs, stages, strict=True) if own[-1] not in continued]


def _warn(message: str) -> None:
    warnings.warn(message, SandboxWarning, stacklevel=2)
