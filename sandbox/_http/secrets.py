"""Taking credentials, and the run's own secrets, out of requests and responses."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeVar
from urllib.parse import unquote_plus

import msgspec
from msgspec.structs import replace

from sandbox._http.file import Exchange, Message, Request, Response
from sandbox._http.wire import json_in
from sandbox._redaction import Redactor, Secret, placeholders

M = TypeVar("M", bound=Message)

_NAMES = (
    "api[_-]?key|authorization|password|client[_-]?(?:secret|assertion)|assertion"
    "|(?:access|refresh|id|auth|authorization)[_-]?token|(?:x|x-goog)-api-key"
)
_FIELD = re.compile(_NAMES, re.IGNORECASE)
_PARAMETER = re.compile(
    rf"(?<![^?&])({_NAMES}|key|token|sig|subscription-key"
    r"|x-(?:amz|goog)-(?:signature|credential|security-token))=([^&#\s>]*)",
    re.IGNORECASE,
)
_HEADER = re.compile(r"authorization|(?<!idempotency-)key$|token$|secret$|-auth$")
_FORM = re.compile(r"[\w.%\[\]-]+=\S*")
_LOGIN = re.compile(r"(?<=://)[^/?#]*@")
_SHORTEST = 12  # a dummy key such as "test" is an ordinary word elsewhere
_HIDDEN = placeholders.shared("credential")

# In a model's API, a tool's own data lies under these keys, or in text.
_TOOL_DATA = frozenset({"args", "arguments", "input", "json", "metadata", "response"})
# These belong to the API, and mean something else than the user's field of the same name.
_PROTOCOL = frozenset(
    {"content", "data", "description", "id", "index", "input", "message", "model", "name"}
    | {"object", "output", "response", "role", "signature", "status", "text", "title", "type"}
)
_SHIELD = "\0"

_EVENT = re.compile(r"^(data: ?)?(\{.*\})(?=\r?$)", re.MULTILINE)  # server-sent, or JSON Lines
_PIECES = frozenset(
    {"arguments", "content", "delta", "partial_json", "reasoning", "reasoning_content"}
    | {"refusal", "response", "text", "thinking", "transcript"}
)
_POSITIONS = ("index", "output_index", "content_index", "summary_index")


class Scrubber:
    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor

    def learn_from(self, headers: dict[str, str]) -> None:
        """These headers are never stored, but a body may repeat their values."""
        for name, value in headers.items():
            if _HEADER.search(name):
                self._hide(name, value.rpartition(" ")[2])

    def exchange(self, exchange: Exchange) -> Exchange:
        request = self.request(exchange.request)
        return replace(
            exchange, request=request, response=self.response(exchange.response, request)
        )

    def request(self, request: Request) -> Request:
        url = self._redactor.text(self._parameters(_LOGIN.sub("", request.url, count=1)))
        return replace(self._message(request, _asks_model(request)), url=url)

    def response(self, response: Response, request: Request) -> Response:
        return self._message(response, _asks_model(request))

    def _message(self, message: M, model: bool) -> M:
        text = self._redactor.text
        return replace(
            message,
            headers={name: text(self._parameters(v)) for name, v in message.headers.items()},
            json=self._tree(message.json, model),
            text=self._text(message.text, model),
            base64=text(message.base64.decode("latin-1")).encode("latin-1"),
        )

    def _hide(self, name: str, credential: str) -> str:
        if (field := self._redactor._rules.field((name,))) and field.pseudonym:
            (credential,) = self._redactor.tree({name: credential}).values()
        if len(credential) >= _SHORTEST and not placeholders.spans(credential):
            self._redactor.add(Secret("credential", credential))
        # One that a tool gave out keeps its own placeholder, which is what replay will send.
        held = (found for *_, found in placeholders.spans(self._redactor.text(credential)))
        return "".join(filter(placeholders.is_distinct, held)) or _HIDDEN

    def _parameters(self, text: str) -> str:
        return _PARAMETER.sub(
            lambda found: f"{found[1]}={self._hide(found[1], unquote_plus(found[2]))}", text
        )

    def _tree(self, tree: Any, model: bool) -> Any:
        return _unshielded(self._redactor.tree(self._prepared(tree, model)))

    def _prepared(self, node: Any, model: bool, *, schema: bool = False) -> Any:
        """Hide credentials, and shield from field rules the keys that name no field of the user's.

        Else `redact=["name"]` would take each tool's name for a secret.
        """
        if type(node) is list:
            return [self._prepared(item, model) for item in node]
        if type(node) is not dict:
            return node
        prepared = {}
        for name, item in node.items():
            if type(item) is str and _FIELD.fullmatch(name):
                item = self._hide(name, item)
            elif schema or not (model and name in _TOOL_DATA and _is_tool_data(item)):
                item = self._prepared(item, model, schema=name == "properties" and not schema)
            shielded = name.startswith(_SHIELD) or (model and (schema or name in _PROTOCOL))
            prepared[_SHIELD + name if shielded else name] = item
        return prepared

    def _text(self, text: str, model: bool) -> str:
        if _FORM.fullmatch(text):
            text = self._parameters(text)
        found = [(match, json_in(match[2])) for match in _EVENT.finditer(text)]
        found = [(match, event) for match, event in found if event is not None]
        if not found:
            return self._redactor.text(text)
        events = [event for _, event in found]
        before = [msgspec.json.encode(event) for event in events]
        self._join_split_secrets(events)
        parts, done = [], 0
        for (match, _), was, event in zip(found, before, self._tree(events, model), strict=True):
            now = msgspec.json.encode(event)
            between = self._redactor.text(text[done : match.start(2)])
            parts += [between, match[2] if now == was else now.decode()]
            done = match.end(2)
        return "".join([*parts, self._redactor.text(text[done:])])

    def _join_split_secrets(self, events: list[Any]) -> None:
        """A stream cuts a secret into pieces. Text that holds one goes whole into its first."""
        texts = defaultdict(list)
        for event in events:
            for place, holder, name in _pieces(event, (str(event.get("type")),)):
                texts[place].append((holder, name))
        for pieces in texts.values():
            whole = "".join(holder[name] for holder, name in pieces)
            if (redacted := self._redactor.text(whole)) != whole:
                for holder, name in pieces:
                    holder[name], redacted = redacted, ""


def _asks_model(request: Request) -> bool:
    body = request.json
    return isinstance(body, dict) and not body.keys().isdisjoint(("model", "messages", "contents"))


def _is_tool_data(node: object) -> bool:
    # The Responses API streams its own object under "response".
    return type(node) is dict and node.get("object") != "response"


def _unshielded(node: Any) -> Any:
    if type(node) is list:
        return [_unshielded(item) for item in node]
    if type(node) is dict:
        return {name.removeprefix(_SHIELD): _unshielded(item) for name, item in node.items()}
    return node


def _pieces(node: Any, place: tuple[str, ...]) -> Iterator[tuple[object, dict[str, Any], str]]:
    """Each piece of streamed text in an event, and which of the stream's texts it continues."""
    if type(node) is list:
        for item in node:
            yield from _pieces(item, place)
    elif type(node) is dict:
        place += tuple(str(node[name]) for name in _POSITIONS if name in node)
        for name, item in node.items():
            if type(item) is str and name in _PIECES:
                yield (*place, name), node, name
            else:
                yield from _pieces(item, (*place, name))
