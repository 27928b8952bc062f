"""HTTP format 1: a header, then one exchange a line. docs/http.md is its specification."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec

from sandbox import _files
from sandbox._cassette.format import MAX_LINE_BYTES
from sandbox._codec import MAX_DEPTH
from sandbox._errors import CassetteError

HTTP = _files.Kind("http", "an HTTP file", "record again", MAX_LINE_BYTES, CassetteError)

_sorted_json = msgspec.json.Encoder(order="sorted").encode


class Message(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    """The body is in one of `json`, `text` and `base64`, or is empty."""

    headers: dict[str, str] = {}
    json: dict[str, Any] | list[Any] | None = None
    text: str = ""
    base64: bytes = b""


class Request(Message, frozen=True):
    method: str
    url: str

    def key(self) -> bytes:
        return _sorted_json(self)


class Response(Message, frozen=True):
    status: Annotated[int, msgspec.Meta(ge=100, le=999)]


class Exchange(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A model answers one prompt in many ways, so each test and trial keeps its own answers."""

    request: Request
    response: Response
    test: str = ""
    trial: int = 0


def path_beside(cassette: Path) -> Path:
    return cassette.with_name(f"{cassette.name}.http")


def read(path: Path) -> list[Exchange]:
    """A missing file holds no exchange; a damaged one raises."""
    exchanges: list[Exchange] = []
    _files.read_lines(path, HTTP, dict, lambda line, _: exchanges.append(_parse_exchange(line)))
    return exchanges


def replace(path: Path, exchanges: Sequence[Exchange], test: str) -> None:
    """Replace everything or, in a file that tests share, what is `test`'s."""
    _update(path, lambda held: [*(old for old in held if test and old.test != test), *exchanges])


def extend(path: Path, exchanges: Sequence[Exchange]) -> None:
    _update(path, lambda held: _merged(held, exchanges))


def merge_into(target: Path, source: Path) -> None:
    """Add another file's exchanges. Where the two answer a request differently, `target` wins."""
    if exchanges := read(source):
        extend(target, exchanges)


def too_deep(tree: Any) -> bool:
    level = [tree]
    for _ in range(MAX_DEPTH):
        nodes = (node for node in level if type(node) in (dict, list))
        level = [item for n in nodes for item in (n.values() if type(n) is dict else n)]
        if not level:
            return False
    return True


def _parse_exchange(line: bytes) -> Exchange:
    exchange = msgspec.json.decode(line, type=Exchange)
    for message in exchange.request, exchange.response:
        if (message.json is not None) + bool(message.text) + bool(message.base64) > 1:
            raise ValueError('a body is in only one of "json", "text" and "base64"')
        if too_deep(message.json):
            raise ValueError(f"a body may be nested {MAX_DEPTH} levels deep")
    return exchange


def _update(path: Path, change: Callable[[list[Exchange]], list[Exchange]]) -> None:
    with _files.locked(path, CassetteError):
        held = read(path)
        exchanges = sorted(change(held), key=_place)
        if not exchanges:
            path.unlink(missing_ok=True)
        elif _sorted_json(exchanges) != _sorted_json(held):
            _files.write_lines(path, HTTP, None, exchanges)


def _place(exchange: Exchange) -> tuple[str, int, int, bytes]:
    """Prompts grow, so this is a conversation's order, whatever the order of threads was."""
    key = exchange.request.key()
    return exchange.test, exchange.trial, len(key), key


def _merged(held: list[Exchange], incoming: Iterable[Exchange]) -> list[Exchange]:
    answers = defaultdict(list)
    for exchange in held:
        answers[_place(exchange)].append(exchange.response)
    merged, repeats, disputed = list(held), Counter[object](), set()
    for exchange in incoming:
        place = _place(exchange)
        if repeats[place] < len(answers[place]):
            if answers[place][repeats[place]] != exchange.response:
                disputed.add(place)
        elif place not in disputed:
            merged.append(exchange)
        repeats[place] += 1
    return merged
