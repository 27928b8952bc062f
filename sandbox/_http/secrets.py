"""Taking credentials, and the run's own secrets, out of requests and responses."""

import base64
import re
import struct
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from http.cookiejar import http2time  # type: ignore[attr-defined]
from itertools import count
from typing import Any, TypeVar
from urllib.parse import unquote_plus

import msgspec
from msgspec.structs import replace

from sandbox._calls import matches
from sandbox._http.file import FORM, Exchange, Message, Request, Response, events_in, json_in
from sandbox._http.wire import CHECKSUMS, grouped, pairs
from sandbox._redaction import Redactor, Secret, names, placeholders

M = TypeVar("M", bound=Message)
Login = dict[str, str]  # a request's credentials, by the header, cookie or field that holds each

HIDDEN = placeholders.shared("credential")

# In a body, these are the client's own. Any other credential there is matched as an argument is.
_CLIENTS_OWN = re.compile(
    "api[_-]?key|authorization|client[_-]?(?:secret|assertion)|assertion"
    "|(?:access|refresh|id|auth|authorization)[_-]?token|(?:x|x-goog)-api-key",
    re.IGNORECASE,
)
_PARAMETER = re.compile(r"(?<![^?&])([\w.-]+)=([^&#\s]*)")
_SIGNATURE = re.compile(r"sig|.*signature", re.IGNORECASE)  # of one request, so it names nobody
_SIGNER = re.compile(r'(?:Credential|oauth_token|username)="?([^/",]+)')
_USER = re.compile(r"(?<=://)[^/?#]*@")
_BALANCERS_COOKIE = re.compile(r"\s*(?:__?cf|AWSALB|ARRAffinity|GCLB)")
_EXPIRES = re.compile(r";\s*expires=([^;]*)", re.IGNORECASE)
_KEYS_EXPIRY = re.compile(rb"(Expiration\W{1,8})\d{4}(?=-\d\d-\d\d)")
_SHORTEST = 12  # a dummy key such as "test" is an ordinary word elsewhere

# In a model's API, a tool's own data lies under these keys, or in text.
_TOOL_DATA = frozenset({"args", "arguments", "input", "json", "metadata", "response"})
# These belong to the API, and mean something else than the user's field of the same name.
_PROTOCOL = frozenset(
    {"content", "data", "description", "id", "index", "input", "message", "model", "name"}
    | {"object", "output", "response", "role", "signature", "status", "text", "title", "type"}
)
_SHIELD = "\0"

_PIECES = frozenset(
    {"arguments", "content", "delta", "partial_json", "reasoning", "reasoning_content", "input"}
    | {"refusal", "response", "text", "thinking", "transcript", "completion", "generation"}
    | {"outputText"}
)
_POSITIONS = ("index", "output_index", "content_index", "summary_index", "contentBlockIndex")
_AWS_STREAM = "application/vnd.amazon.eventstream"


class Scrubber:
    def __init__(self, redactor: Redactor, ignore_headers: Iterable[str]) -> None:
        self._redactor = redactor
        self._ignored = [name.lower() for name in ignore_headers]

    def take_login(self, request: Request) -> tuple[Request, Login]:
        """Split off who asks, so that CI's dummy key makes the same request."""
        login: Login = {}

        def take(name: str, value: str) -> str:
            if not value or self._redactor.revealed(name):
                return value
            if (rule := self._redactor.rule_for(name)) and rule.pseudonym:
                return str(self._redactor.tree({name: value})[name])
            if len(value) >= _SHORTEST and not placeholders.spans(value):
                self._redactor.add(Secret("credential", value))  # a body may repeat it
            if not (_SIGNATURE.fullmatch(name) or matches(name.lower(), *self._ignored)):
                login[name] = value
            return HIDDEN

        def parameters(text: str, counts: Callable[[str, str], object]) -> str:
            def hidden(found: re.Match[str]) -> str:
                name, value = found[1], unquote_plus(found[2])
                taken = take(name, value) if counts(name, value) else value
                return found[0] if taken == value else f"{name}={taken}"

            return _PARAMETER.sub(hidden, text)

        def fields(node: Any) -> Any:
            if type(node) is not dict:
                return [fields(item) for item in node] if type(node) is list else node
            taken = dict(node)
            for name, item in node.items():
                if type(item) is str and _CLIENTS_OWN.fullmatch(name):
                    taken[name] = take(name, item)
                elif not (model and name in _TOOL_DATA and _is_tool_data(item)):
                    taken[name] = fields(item)
            return taken

        model, headers = request.asks_model(), {}
        for name, value in pairs(request.headers):
            if name == "cookie":
                value = "" if model or matches(name, *self._ignored) else _cookies(value, take)
            elif name == "authorization" or _is_secret(name, value):
                signer = _SIGNER.search(value)
                value = take(name, signer[1] if signer else value.rpartition(" ")[2])
            if value and not matches(name, *self._ignored):
                headers[name] = value
        url, text = parameters(_USER.sub("", request.url, count=1), _is_secret), request.text
        if FORM.fullmatch(text):
            text = parameters(text, lambda name, _: _CLIENTS_OWN.fullmatch(name))
        json = fields(request.json)
        return replace(request, url=url, headers=dict(headers), text=text, json=json), login

    def less_ignored(self, exchange: Exchange) -> Exchange:
        """So that `ignore_headers=` mends a miss without a new recording."""

        def kept(named: dict[str, Any]) -> dict[str, Any]:
            return {n: value for n, value in named.items() if not matches(n, *self._ignored)}

        request = replace(exchange.request, headers=kept(exchange.request.headers))
        return replace(exchange, request=request, caller=kept(exchange.caller))

    def label(self, credential: str) -> str | None:
        """What tells it from others without its value: a `Secret`, a variable, or who issued it."""
        held = placeholders.spans(self._redactor.tree(credential, ambient=True))
        return "".join(found for *_, found in held if found != HIDDEN) or None

    def request(self, request: Request) -> Request:
        redacted = self._message(request, request.asks_model(), self._redactor.tree)
        return replace(redacted, url=self._redactor.text(request.url))

    def response(self, response: Response, request: Request, origin: bytes) -> Response:
        """A secret that a server gives out gets its own placeholder, which replay sends back."""
        model, numbers = request.asks_model(), count()

        def given_out(tree: Any) -> Any:
            return self._redactor.tree(tree, b"%b %d" % (origin, next(numbers)))

        headers = [
            (name, _EXPIRES.sub(_if_past, value) if name.lower() == "set-cookie" else value)
            for name, value in pairs(response.headers)
            if name.lower() != "set-cookie" or not (model or _BALANCERS_COOKIE.match(value))
        ]
        plain = replace(response, headers=grouped(headers))
        redacted = self._message(plain, model, self._redactor.tree if model else given_out)
        if redacted.body() == response.body():
            return redacted
        kept = {n: v for n, v in redacted.headers.items() if not CHECKSUMS.fullmatch(n)}
        return _unexpiring(replace(redacted, headers=kept))

    def _message(self, message: M, model: bool, redact: Callable[[Any], Any]) -> M:
        def tree(node: Any) -> Any:
            return _unshielded(redact(_shielded(node, model)))

        def events(stream: list[Any]) -> Any:
            _join_split_secrets(stream, redact)
            return tree(stream)

        def binary(data: bytes) -> bytes:
            return data and str(redact(data.decode("latin-1"))).encode("latin-1", "replace")

        if any(_AWS_STREAM in value for value in message.headers.values()) and (
            frames := _frames(message.body())
        ):
            body: dict[str, Any] = {"text": "", "base64": _reframed(frames, events, binary)}
        elif message.text:
            body = {"text": _text(message.text, events, redact)}
        else:
            body = {"json": tree(message.json), "base64": binary(message.base64)}
        return replace(message, headers=redact(message.headers), **body)


def _is_secret(name: str, value: str) -> bool:
    """A placeholder counts too, as on replay it stands where a token stood."""
    return bool(
        names.secrets_in(name, value)
        or (names.test_for(name) and placeholders.spans(value))
        or name.lower() in ("x-amz-credential", "x-goog-credential", "sig")
    )


def _cookies(header: str, take: Callable[[str, str], str]) -> str:
    kept = []
    for cookie in sorted(map(str.strip, header.split(";"))):
        name, _, value = cookie.partition("=")
        if not _BALANCERS_COOKIE.match(name):
            secret = _is_secret("cookie", cookie)
            kept.append(f"{name}={take(name, value.strip(chr(34))) if secret else value}")
    return "; ".join(kept)


def _if_past(expires: re.Match[str]) -> str:
    """A cookie that was good while recording must be good on any later day."""
    return expires[0] if (http2time(expires[1]) or 0) <= time.time() else ""


def _unexpiring(response: Response) -> Response:
    """An SDK would refuse the placeholders of temporary cloud keys once their hour is over."""
    line = msgspec.json.encode(response)
    if b"secretaccesskey" not in line.lower():
        return response
    return msgspec.json.decode(_KEYS_EXPIRY.sub(rb"\g<1>2999", line), type=Response)


def _text(text: str, events: Callable[[list[Any]], Any], redact: Callable[[Any], Any]) -> str:
    """Redact the JSON in text by its fields, and leave its spelling alone if it holds no secret."""
    found = events_in(text)
    before = [msgspec.json.encode(tree) for *_, tree in found]
    parts, done = [], 0
    for (start, end, _), was, event in zip(
        found, before, events([tree for *_, tree in found]), strict=True
    ):
        now = msgspec.json.encode(event)
        parts += [redact(text[done:start]), text[start:end] if now == was else now.decode()]
        done = end
    return "".join([*parts, redact(text[done:])])


def _frames(stream: bytes) -> list[tuple[bytes, bytes]]:
    """The headers and payload of each message in one of AWS's event streams, if it is whole."""
    frames, start = [], 0
    while start + 16 <= len(stream):
        size, head = struct.unpack_from(">II", stream, start)
        if size < 16 + head:
            return []
        content, start = stream[start + 12 : start + size - 4], start + size
        frames.append((content[:head], content[head:]))
    return frames if start == len(stream) else []


def _reframed(
    frames: list[tuple[bytes, bytes]],
    events: Callable[[list[Any]], Any],
    binary: Callable[[bytes], bytes],
) -> bytes:
    def unwrapped(event: Any) -> Any:
        """InvokeModel sends each of a model's own events in base64."""
        if type(event) is dict and re.fullmatch(r"(?:[\w+/=]{4})+", str(event.get("bytes", ""))):
            return json_in(base64.b64decode(event["bytes"]))
        return None

    outer = [json_in(payload) for _, payload in frames]
    stream = bytearray()
    redacted = events([unwrapped(event) or event or {} for event in outer])
    for (head, payload), was, event in zip(frames, outer, redacted, strict=True):
        if unwrapped(was):
            event = was | {"bytes": msgspec.json.encode(event)}
        payload = binary(payload) if was is None else msgspec.json.encode(event)
        frame = struct.pack(">II", 16 + len(head) + len(payload), len(head))
        frame += zlib.crc32(frame).to_bytes(4) + head + payload
        stream += frame + zlib.crc32(frame).to_bytes(4)
    return bytes(stream)


def _join_split_secrets(events: list[Any], redact: Callable[[Any], Any]) -> None:
    """A stream cuts a secret into pieces. Text that holds one goes whole into its first."""
    texts = defaultdict(list)
    for event in events:
        kind = event.get("type") if type(event) is dict else None
        for place, holder, name in pieces(event, (str(kind),)):
            texts[place].append((holder, name))
    for parts in texts.values() if events[1:] else ():
        whole = "".join(holder[name] for holder, name in parts)
        if (redacted := redact(whole)) != whole:
            for holder, name in parts:
                holder[name], redacted = redacted, ""


def _shielded(node: Any, model: bool, *, schema: bool = False) -> Any:
    """Hide from field rules the keys that name no field of the user's.

    Else `redact=["name"]` would take each tool's name for a secret.
    """
    if type(node) is list:
        return [_shielded(item, model) for item in node]
    if type(node) is not dict:
        return node
    shielded = {}
    for name, item in node.items():
        users = not schema and name in _TOOL_DATA and _is_tool_data(item)
        item = _shielded(item, model and not users, schema=name == "properties" and not schema)
        hide = name.startswith(_SHIELD) or (model and (schema or name in _PROTOCOL))
        shielded[_SHIELD + name if hide else name] = item
    return shielded


def _is_tool_data(node: object) -> bool:
    # The Responses API streams its own object under "response".
    return type(node) is dict and node.get("object") != "response"


def _unshielded(node: Any) -> Any:
    if type(node) is list:
        return [_unshielded(item) for item in node]
    if type(node) is dict:
        return {name.removeprefix(_SHIELD): _unshielded(item) for name, item in node.items()}
    return node


def pieces(node: Any, place: tuple[str, ...] = ()) -> Iterator[tuple[object, dict[str, Any], str]]:
    """Each piece of streamed text in an event, and which of the stream's texts it continues."""
    if type(node) is list:
        for item in node:
            yield from pieces(item, place)
    elif type(node) is dict:
        place += tuple(str(node[name]) for name in _POSITIONS if name in node)
        for name, item in node.items():
            if type(item) is str and name in _PIECES:
                yield (*place, name), node, name
            else:
                yield from pieces(item, (*place, name))
