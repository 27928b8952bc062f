"""The HTTP file: a header, then one exchange a line. docs/http.md specifies it."""

import hashlib
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, repeat
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import parse_qsl, urlencode

import msgspec
from msgspec import structs

from sandbox import _files
from sandbox._cassette.diff import shared_start
from sandbox._cassette.format import MAX_LINE_BYTES, grouped
from sandbox._codec import MAX_DEPTH
from sandbox._errors import CassetteError, SandboxError

HTTP = _files.Kind("http", "an HTTP file", "record again", MAX_LINE_BYTES, CassetteError)
FORM = re.compile(r"[\w.%\[\]-]+=\S*")

_MAX_WHOLE_BYTES = 2**31  # of a file's lines, with their dittos filled in
_WORTH_A_DITTO = 64  # characters
_MODELS_PATH = re.compile(r"/model/[^?]+/(?:invoke|converse)|[gG]enerateContent|/chat/completions")
_PROMPTS = "messages", "contents", "input", "prompt", "query", "texts", "message"
_FLEETING = re.compile(r"^date$|request-?id|trace|ratelimit|cf-ray|timing|-time$|-ms$", re.I)
_REFUSALS = (401, 402, 403, 404, 408, 429)
# These errors are answers, as a 400 is.
_ASKED_WRONGLY = re.compile(r"(?i)invalid_|validation|context_length|content_filter|'code': 400")
_AWS_EXCEPTION = re.compile(r"(?s):exception-type\x07..(\w+)")
_EVENT = re.compile(r"^(data: ?)?(\{.*\})(?=\r?$)", re.MULTILINE)  # server-sent, or JSON Lines

_json = msgspec.json.Encoder().encode
_sorted_json = msgspec.json.Encoder(order="sorted").encode


class Message(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    """The body is in one of `json`, `text` and `base64`, or is empty."""

    headers: dict[str, str | list[str]] = {}
    json: dict[str, Any] | list[Any] | None = None
    text: str = ""
    base64: bytes = b""

    def body(self) -> bytes:
        return self.base64 or self.text.encode() if self.json is None else _sorted_json(self.json)


class Request(Message, frozen=True):
    method: str
    url: str

    def __str__(self) -> str:
        return f"{self.method} {self.url}"

    def key(self) -> bytes:
        """The same in any order of JSON keys, and of the fields of a query or a form."""
        path, _, query = self.url.partition("?")
        text = _sorted_fields(self.text) if FORM.fullmatch(self.text) else self.text
        return _sorted_json(structs.replace(self, url=f"{path}?{_sorted_fields(query)}", text=text))

    def turns(self) -> list[Any]:
        """The conversation so far, where this asks a model."""
        body = self.json if isinstance(self.json, dict) else {}
        held = (body.get(name) for name in ("messages", "contents", "input"))
        return next((turns for turns in held if isinstance(turns, list)), [])

    def asks_model(self) -> bool:
        """A queue and an SMS gateway take `messages` too, but name no model and no role."""
        talks = any(type(t) is not dict or t.keys() & {"role", "parts"} for t in self.turns())
        return bool(
            (talks and self.has("messages", "contents"))
            or (self.has("model") and self.has(*_PROMPTS))
            or _MODELS_PATH.search(self.url)
        )

    def has(self, *fields: str) -> bool:
        return isinstance(self.json, dict) and not self.json.keys().isdisjoint(fields)


class Response(Message, frozen=True):
    status: Annotated[int, msgspec.Meta(ge=100, le=999)]
    reason: str | None = None  # where it is not the status's usual phrase
    layout: str = ""  # how `json` was spelled

    def breaks_off(self) -> bool:
        """Whether a model's provider gave up after it had sent its status, as a stream's can."""
        errors = _AWS_EXCEPTION.findall(self.base64.decode("latin-1") or self.text)
        trees = [self.json, *(tree for *_, tree in events_in(self.text))]
        for event in chain(*(tree if isinstance(tree, list) else [tree] for tree in trees)):
            match event:
                case {"error": error} | {"response": {"error": error}} if error:
                    errors.append(str(error))
                case {"type": "error"}:
                    errors.append(str(event))
        return not all(map(_ASKED_WRONGLY.search, errors))


class Exchange(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A request, and its `response`, the client's `error`, or the seconds until it was `cancelled`.

    A model answers one prompt in many ways, so each test and trial keeps its own answers.
    """

    request: Request
    response: Response | None = None
    error: Any = None
    cancelled: Annotated[int, msgspec.Meta(ge=0)] = 0
    test: str = ""
    trial: int = 0
    branch: str = ""  # a sweep's rerun, which is a fresh sample from the turn where it forks
    caller: dict[str, str] = {}  # digests of credentials, where a run showed one host several
    state: str = ""  # a digest of the writes that its host had been sent
    raced: bool = False  # it is one of several writes that were under way at once
    after: str = ""  # from format 2, which kept the state only for a GET
    loose: bool = False  # from format 1, which kept few headers, no caller and no order

    def place(self) -> tuple[str, int, int, bytes, bytes]:
        """Prompts grow, so this is a conversation's order, whatever the order of threads was."""
        key = self.request.key()
        rest = _sorted_json([self.branch, self.state or self.after, self.caller, self.loose])
        return self.test, self.trial, len(key), key, rest

    def name(self) -> str:
        """Shared by the answers to one request, in one test and trial."""
        return hashlib.sha256(_json(self.place())).hexdigest()[:10]

    def answer(self) -> object:
        """What tells it from another answer. Dates and ids in headers don't."""
        response = self.response
        return (response.status, response.body()) if response else _json(self.error)

    def failed(self) -> bool:
        """A bad key or an outage, as opposed to an answer."""
        response = self.response
        if response is None or response.status in _REFUSALS or response.status >= 500:
            return True
        return response.status < 300 and self.request.asks_model() and response.breaks_off()


def path_beside(cassette: Path) -> Path:
    return cassette.with_name(f"{cassette.name}.http")


def read(path: Path) -> list[Exchange]:
    """A missing file holds no exchange; a damaged one raises."""
    exchanges: list[Exchange] = []
    bases: dict[str, tuple[Any, int]] = {}
    total = 0

    def add(line: bytes, number: int) -> None:
        nonlocal total
        tree, size = msgspec.json.decode(line, type=dict), len(line)
        if _too_deep(tree, MAX_DEPTH + 2):
            raise RecursionError
        if (like := tree.pop("like", None)) is not None:
            if str(like) not in bases:
                raise ValueError("the line that this one continues was edited or removed")
            tree, size = _filled(tree, bases[like][0]), size + bases[like][1]
        if (total := total + size) > _MAX_WHOLE_BYTES:
            raise SandboxError(f"a file's requests may add up to {_MAX_WHOLE_BYTES:,} bytes.")
        exchanges.append(_checked(msgspec.convert(tree, Exchange)))
        bases[exchanges[-1].name()] = tree, size

    header = _files.read_lines(path, HTTP, dict, add)
    if header and header["format"] == 1:
        return [structs.replace(exchange, loose=True) for exchange in exchanges]
    return exchanges


def write(path: Path, exchanges: Iterable[Exchange]) -> None:
    if ordered := sorted(exchanges, key=Exchange.place):
        _files.write_lines(path, HTTP, None, _lines(ordered))
    else:
        path.unlink(missing_ok=True)


def replace(path: Path, exchanges: Sequence[Exchange], test: str = "") -> None:
    """Replace everything or, in a file that tests share, what is `test`'s."""
    with _editing(path) as held:
        unchanged = {_gist(old): old for old in held}  # these keep their lines, for a short diff
        held[:] = [old for old in held if test and old.test != test]
        held += [unchanged.get(_gist(new), new) for new in exchanges]


def extend(path: Path, exchanges: Iterable[Exchange], base: Iterable[Exchange] = ()) -> list[str]:
    """Add what `exchanges` changed since `base`, and tell where the file's own answer won."""
    notes = []
    with _editing(path) as held:
        was, here, there = by_name(base), by_name(held), by_name(exchanges)
        held.clear()
        for name in here | there:
            old, ours, theirs = (side.get(name, []) for side in (was, here, there))
            if old in (ours, theirs):
                held += theirs if ours == old else ours
            elif all(a.answer() == b.answer() for a, b in zip(ours, theirs, strict=False)):
                held += ours + theirs[len(ours) :]
            elif ends_in_outage(ours) and not ends_in_outage(theirs):
                held += theirs
            else:
                held += ours
                notes.append(f"{ours[0].request} has another answer on each side; kept ours")
    return notes


def prune(path: Path, used: Collection[str]) -> int:
    """Keep the exchanges with these names, and tell how many went."""
    with _editing(path) as held:
        before = len(held)
        held[:] = [kept for kept in held if kept.name() in used]
    return before - len(held)


def by_name(exchanges: Iterable[Exchange]) -> dict[str, list[Exchange]]:
    return grouped(exchanges, Exchange.name)


def ends_in_outage(answers: Sequence[Exchange]) -> bool:
    """Whether a model never did answer this request, so that it is worth asking again."""
    return answers[-1].failed() and answers[-1].request.asks_model()


def json_in(text: str | bytes) -> Any:
    """The object or list that `text` spells, else `None`."""
    with suppress(ValueError, RecursionError):
        tree = msgspec.json.decode(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        if type(tree) in (dict, list) and not _too_deep(tree):
            return tree
    return None


def events_in(text: str) -> list[tuple[int, int, Any]]:
    """Where each piece of JSON lies, in a stream or as the whole text, and its tree."""
    spans = [(0, len(text))] if json_in(text) else [m.span(2) for m in _EVENT.finditer(text)]
    return [(start, end, tree) for start, end in spans if (tree := json_in(text[start:end]))]


def _too_deep(tree: Any, limit: int = MAX_DEPTH) -> bool:
    level = [tree]
    for _ in range(limit):
        nodes = (node for node in level if type(node) in (dict, list))
        level = [item for n in nodes for item in (n.values() if type(n) is dict else n)]
        if not level:
            return False
    return True


def _sorted_fields(query: str) -> str:
    fields = parse_qsl(query, keep_blank_values=True, errors="surrogateescape")
    return urlencode(sorted(fields, key=lambda field: field[0]), errors="surrogateescape")


def _gist(exchange: Exchange) -> bytes:
    if response := exchange.response:
        lasting = {n: value for n, value in response.headers.items() if not _FLEETING.search(n)}
        exchange = structs.replace(exchange, response=structs.replace(response, headers=lasting))
    return hashlib.sha256(_json(exchange)).digest()


def _checked(exchange: Exchange) -> Exchange:
    if (exchange.response is not None) + bool(exchange.error) + bool(exchange.cancelled) != 1:
        raise ValueError('a line has one of "response", "error" and "cancelled"')
    for message in filter(None, (exchange.request, exchange.response)):
        if (message.json is not None) + bool(message.text) + bool(message.base64) > 1:
            raise ValueError('a body is in only one of "json", "text" and "base64"')
    return exchange


@contextmanager
def _editing(path: Path) -> Iterator[list[Exchange]]:
    """The file's exchanges, which are written back only if the block changes them."""
    with _files.locked(path, CassetteError):
        held = read(path)
        before = _json(sorted(held, key=Exchange.place))
        yield held
        if _json(sorted(held, key=Exchange.place)) != before:
            write(path, held)


def _lines(exchanges: Iterable[Exchange]) -> Iterator[Any]:
    """Each turn repeats the one before, so a line holds only what is new to its conversation."""
    latest: dict[object, tuple[str, Any]] = {}
    for exchange in exchanges:
        tree, run = msgspec.to_builtins(exchange), (exchange.test, exchange.trial)
        conversation = run, exchange.request.url, _json(exchange.request.turns()[:1])
        if not exchange.request.turns():
            yield tree
            continue
        name, base = latest.get(conversation) or latest.get(run) or ("", {})
        yield {"like": name} | {n: _dittoed(tree[n], base.get(n)) for n in tree} if name else tree
        latest[conversation] = latest[run] = exchange.name(), tree


def _dittoed(new: Any, old: Any) -> Any:
    """With "^" for what `old` has in the same place. docs/http.md lists the forms."""
    old = old if type(old) is type(new) else None
    if old and len(text := _json(new)) > len('"^"') and text == _json(old):
        return "^"
    if type(new) is dict:
        fields = {_escaped(name): _dittoed(new[name], old and old.get(name)) for name in new}
        if old and [*old] == [*new] and [*fields.values()].count("^") > 1:
            return {"^": "^"} | {name: item for name, item in fields.items() if item != "^"}
        return fields
    if type(new) is list:
        kept = shared_start([*map(_json, new)], [*map(_json, old or ())])
        rest = zip(new[kept:], chain((old or [])[kept:], repeat(None)), strict=False)
        return [f"^{kept}"] * bool(kept) + [_dittoed(*pair) for pair in rest]
    if type(new) is str:
        kept = shared_start(new, old or "")
        return f"^{kept} {new[kept:]}" if kept >= _WORTH_A_DITTO else _escaped(new)
    return new


def _escaped(text: str) -> str:
    return "^" * text.startswith("^") + text


def _filled(new: Any, old: Any) -> Any:
    if new == "^" and old is not None:
        return old
    old = old if type(old) is type(new) else None
    if type(new) is dict:
        fields = {name.removeprefix("^"): item for name, item in new.items() if name != "^"}
        fields = {name: _filled(item, old and old.get(name)) for name, item in fields.items()}
        return (old or {}) | fields if "^" in new else fields
    if type(new) is list:
        ditto = old and new and type(new[0]) is str and re.fullmatch(r"\^(\d+)", new[0])
        kept = int(ditto[1]) if ditto else 0
        rest = zip(new[bool(ditto) :], chain((old or [])[kept:], repeat(None)), strict=False)
        return (old or [])[:kept] + [_filled(*pair) for pair in rest]
    if type(new) is not str or not new.startswith("^"):
        return new
    if old and (ditto := re.match(r"\^(\d+) ", new)):
        return old[: int(ditto[1])] + new[ditto.end() :]
    if new.startswith("^^"):
        return new[1:]
    raise ValueError('a "^" stands for nothing in the line that this one continues')
