"""Finding the runs in a log, wherever in its JSON they lie and in however many pieces."""

import json
import re
from collections import ChainMap, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from sandbox._shapes import from_json_text
from sandbox._transcripts import formats
from sandbox._transcripts.formats import Asked, Item, Part, Said, Stray, Told, fields_of, read_item

Fields = ChainMap[str, Any]

_REQUESTS = ("messages", "contents", "request", "inputs", "input", "history")
_RESPONSES = ("response", "outputs", "output", "final_output", "output_text")
_BODIES = (*_REQUESTS, *_RESPONSES, "body", "payload", "message", "data")  # may be JSON text
_THREADS = ("conversation", "conversation_id", "thread_id", "session_id")
_PREVIOUS = ("previous_response_id", "previous_interaction_id")
_UNIQUE_ID = 16  # a provider's ids are longer, and ids such as "call_1" are shared by chance
_ATTACHMENT = re.compile(r'"(?:attachment|tc)://(\w+)"')


@dataclass(slots=True)
class Run:
    items: list[Item]
    fields: Fields
    lone: bool = False  # a message by itself, which is part of the run around it
    open: bool = False  # a request, which the messages after it continue

    def story(self) -> list[str]:
        return [line for item in self.items for line in item.story()]

    def parts(self) -> list[Part]:
        return [p for item in self.items for p in item.parts if isinstance(p, Said | Asked | Told)]

    def calls(self) -> dict[str, Asked]:
        return {repr(part): part for part in self.parts() if isinstance(part, Asked)}

    def unique_ids(self) -> set[str | None]:
        return {call.id for call in self.calls().values() if len(call.id or "") >= _UNIQUE_ID}

    def waits(self) -> bool:
        """Whether it is the model's turn."""
        parts = (p for item in reversed(self.items) for p in reversed(item.parts))
        last = next((p for p in parts if isinstance(p, Said | Asked | Told)), None)
        return last is not None and not formats.is_from_model(last)

    def thread(self) -> object:
        return formats.first(self.fields, *_THREADS)


def is_span(item: object) -> bool:
    """In OTLP's names, the Python SDK's or Langfuse's."""
    found = fields_of(item) if isinstance(item, dict) else {}
    names = {*found, *fields_of(found.get("context"))}
    has_id = "span_id" in names or {"id", "type", "start_time"} <= names
    return "trace_id" in names and has_id and not formats.is_message(item)


def is_entry(node: object) -> bool:
    """Whether it is a message, and not a record that holds a request too."""
    keys = set(node) if isinstance(node, Mapping) else set()
    asks = "messages" in keys or ("type" not in keys and keys.intersection(_REQUESTS))
    return formats.is_message(node) and not asks


class Finder:
    """Spans are set aside, to be grouped by trace. `unread` counts the records with no run."""

    def __init__(self) -> None:
        self.spans: list[dict[str, Any]] = []
        self.unread = 0

    def runs(self, node: Any, fields: Fields) -> list[Run]:
        if is_span(node):
            self.spans.append(node)
        elif is_entry(node):
            return [Run([read_item(node)], fields.new_child(_links(node)), lone=True)]
        elif isinstance(node, list | tuple):
            return self._in_list(node, fields)
        elif isinstance(node, Mapping):
            own = {key: value for key, value in node.items() if type(value) in (str, int, float)}
            return self._in_record(node, fields.new_child(own | _links(node)))
        return []

    def _in_list(self, entries: Any, fields: Fields) -> list[Run]:
        """Messages, each in any envelope, with requests among them; or else records of runs."""
        found, spans = dict[int, list[Run]](), len(self.spans)
        for number, entry in enumerate(entries):
            before = len(self.spans)
            if (runs := self.runs(entry, fields)) or len(self.spans) == before:
                found[number] = runs
        if not any(found.values()) and len(self.spans) == spans:
            return []
        of_messages = any(run.lone and not run.open for runs in found.values() for run in runs)
        pieces = []
        for number, runs in found.items():
            if of_messages:  # an event may quote some of them
                runs = [r for r in runs if r.lone or r.open or _is_piece(r) or r.calls()]
                pieces += runs or [Run([read_item(entries[number])], fields, lone=True)]
            else:
                stray = Stray(f"record {number + 1}", entries[number], speaks=False)
                pieces += runs or [Run([Item([stray])], fields, lone=True)]
                self.unread += not runs
        return chained(pieces, fields)

    def _in_record(self, node: Mapping[str, Any], fields: Fields) -> list[Run]:
        """A request, which holds the history, and its response are one run."""
        # Inspect and Langfuse repeat a run's messages in its settings, its events or its trace.
        if {"eval", "samples"} <= node.keys():
            return self.runs(node["samples"], fields)
        if {"epoch", "messages"} <= node.keys():
            return self.runs(_attached(node["messages"], node.get("attachments")), fields)
        if isinstance(spans := node.get("observations"), list) and any(map(is_span, spans)):
            return self.runs(spans, fields)
        rest, count = dict(node), len(self.spans)
        rest |= {key: from_json_text(node[key]) or node[key] for key in node.keys() & _BODIES}
        found = {key: runs for key, value in rest.items() if (runs := self.runs(value, fields))}
        if formats.is_message(node):  # the response's fields lie beside the request's
            found |= {"choices": [], "response": [Run([read_item(node)], fields, lone=True)]}

        def take(*keys: str) -> Run | None:
            for key in keys:
                if len(found.get(key, ())) == 1:
                    rest.pop(key, None)
                    return found.pop(key)[0]
            return None

        steps = () if "messages" in node else ["steps"]  # Gemini's reply, or another's echo
        response, request = take(*_RESPONSES, *steps), take(*_REQUESTS)
        if request:
            request = replace(request, open=True)
        elif len(found) == 1:
            request = take(*found)
        elif not found and (response or "model" in node or not {"type", "name"} & node.keys()):
            prompt = Item([p for p in _as("user", node.get("input")) if isinstance(p, Said)])
            request = Run([prompt], fields, lone=True, open=True) if prompt.parts else None
        if request and request.waits() and not response:
            texts = (node[key] for key in _RESPONSES if isinstance(node.get(key), str))
            response = next((Run([Item(_as("assistant", text))], fields) for text in texts), None)
        run = _joined(request, response, fields) if request and response else request or response
        if run is None or (run.lone and found):
            return [*filter(None, [run]), *(other for runs in found.values() for other in runs)]
        known = run.calls().keys()
        others = {k: [r for r in runs if r.calls().keys() - known] for k, runs in found.items()}
        if len(self.spans) == count and not formats.is_message(node):
            rest = {key: value for key, value in rest.items() if not others.get(key)}
            strays = formats.unread(rest)
            ends = ((k, p) for k in found for r in found[k] for p in r.parts()[-1:] if k in rest)
            strays += (Stray(key, end._asdict()) for key, end in ends if formats.is_from_model(end))
            run.items[-1] = run.items[-1]._replace(parts=[*run.items[-1].parts, *strays])
        return [run, *(other for runs in others.values() for other in runs)]


def _as(role: str, content: Any) -> list[Part]:
    return read_item({"role": role, "content": content}).parts


def _links(node: object) -> dict[str, str]:
    """What a record says of the conversation that it belongs to."""
    own = fields_of(node)
    named = {k: fields_of(own[k]).get("id", own[k]) for k in own.keys() & {*_THREADS, *_PREVIOUS}}
    return {key: value for key, value in named.items() if type(value) in (str, int)}


def _attached(messages: Any, attachments: Any) -> Any:
    """Inspect keeps long content apart, and refers to it."""

    def content(reference: re.Match[str]) -> str:
        if reference[1] not in (attachments or {}):
            raise ValueError(f"a message refers to {reference[0]}, which its sample lacks")
        return json.dumps(attachments[reference[1]])

    return json.loads(_ATTACHMENT.sub(content, json.dumps(messages)))


def _joined(request: Run, response: Run, fields: Fields) -> Run:
    """Either side may repeat the other, as a graph's output repeats its input."""
    asked, answered = request.story(), response.story()
    if asked[-len(answered) :] == answered:
        items = request.items
    else:
        items = response.items if {*asked} <= {*answered} else request.items + response.items
    own = ChainMap(fields, dict(request.fields), dict(response.fields))
    return Run(items, own, open=request.open)


def _is_piece(run: Run) -> bool:
    """Whether it is only a model's response, or starts with a result."""
    parts, items = run.parts(), (item for item in run.items if Run([item], run.fields).parts())
    is_reply = all(any(map(formats.is_from_model, item.parts)) for item in items)
    return bool(parts) and (isinstance(parts[0], Told) or is_reply)


def chained(pieces: list[Run], fields: Fields) -> list[Run]:
    """A piece continues the run that it names: by a response, a conversation or an open call."""
    whole: list[Run] = []
    ends: dict[object, tuple[Run, int]] = {}  # by the id of a response
    threads: dict[object, Run] = {}  # and the latest run of all, under None
    asking: dict[object, Run] = {}  # by the id of a call with no result yet
    loose = set[int]()  # the runs that began with a message by itself
    for piece in pieces:
        parts, thread, is_loose = piece.parts(), piece.thread(), piece.lone and not piece.open
        last = threads.get(None)
        last = threads.get(thread) or (last if last and not last.thread() else None)
        previous = formats.first(piece.fields, *_PREVIOUS)
        if previous in ends and not is_loose:
            run, length = ends[previous]
            if length < len(run.items):  # another piece went on from there
                whole.append(run := replace(run, items=run.items[:length]))
        elif parts and isinstance(parts[0], Told) and (thread, parts[0].id) in asking:
            run = asking[thread, parts[0].id]
        elif last and (
            (is_loose and (last.open or id(last) in loose))
            or (thread and thread == piece.fields.get("conversation") == last.thread())
            or (last.waits() and _is_piece(piece) and formats.is_from_model(parts[0]))
        ):
            run = last
        else:
            own = ChainMap(fields, dict(piece.fields)) if piece.lone else piece.fields
            whole.append(run := Run([], own, piece.lone and piece.open, piece.open))
            loose |= {id(run)} if is_loose else set()
        if run.items:
            run.lone = False
            if thread and not run.thread():
                run.fields = run.fields.new_child({"thread_id": thread})
        run.items += piece.items
        threads[thread] = threads[None] = run
        for key in filter(None, (piece.items[-1].id, piece.fields.get("id"))):
            ends[key] = run, len(run.items)
        for part in parts:
            if isinstance(part, Asked):
                asking[thread, part.id] = run
            elif isinstance(part, Told):
                asking.pop((thread, part.id), None)
    return whole


def once(run: Run, is_log: bool) -> list[Item]:
    """Its items, with a note in place of each that repeats a message's id or, in a log, a stretch.

    An agent can repeat a call, but not the whole history, nor an id that is its call's alone.
    """
    ids = [call.id for call in run.calls().values()]
    unique = {*ids} - {None} if 1 < len(ids) == len({*ids}) else run.unique_ids()
    told = [(item, story) for item in run.items if (story := item.story())]
    kept, places, repeats = list[object](), defaultdict[object, list[int]](list), set[int]()
    at = sure = 0  # `sure` is the latest place that a repeat may start from
    while is_log and at < len(told):
        item, story = told[at]
        own = {part.id for part in item.parts if isinstance(part, Asked)} - {None}
        for start in places[story][:1] + places[story][-1:]:
            stretch = range(len(kept) - start)
            fits = (start <= sure or (own and len(stretch) == 1)) and at + len(stretch) <= len(told)
            if fits and all(told[at + n][1] == kept[start + n] for n in stretch):
                repeats |= {id(told[at + n][0]) for n in stretch}
                at += len(stretch)
                break
        else:
            sure = len(kept) if own & unique else sure
            places[story].append(len(kept))
            kept.append(story)
            at += 1
    firsts = {(item.id, story): item for item, story in reversed(told)}
    repeats |= {id(item) for item, story in told if item.id and firsts[item.id, story] is not item}
    note = Item([formats.LeftOut("message that was logged twice")])
    return [note if id(item) in repeats else item for item in run.items]


def longest(runs: list[Run]) -> tuple[list[Run], list[Run]]:
    """The whole runs and the rest, since a log of requests holds a conversation once a turn."""
    stages = [list(accumulate(run.story(), lambda a, b: hash((a, b)), initial=0)) for run in runs]
    continued = {stage for run in stages for stage in run[1:-1]}
    parts: tuple[list[Run], list[Run]] = [], []
    for run, own in zip(runs, stages, strict=True):
        parts[own[-1] in continued].append(run)
    return parts
