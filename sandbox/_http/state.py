"""The state of a host: which requests may change it, and which it has been sent."""

import hashlib
import re
from typing import Any, Literal
from urllib.parse import parse_qs, urlsplit

from sandbox._http.file import Request

# The ways in which a POST says that it only reads. Any other may write.
_READING_PATH = re.compile(r"[/:]_?(?:m?search|count|mget|embed\w*|rerank|moderations)/?$", re.I)
_READING_CALL = re.compile(r"(?:^|[./_])(?:[Gg]et|[Ll]ist|Describe|BatchGet|Query|Scan)(?![a-z])")
_OR_WRITES = re.compile(r"(?:And|Or)[A-Z]|[._/](?:and|or)[._/]")  # as in getOrCreate
_GRAPHQL_QUERY = re.compile(r"(?:\s|#.*\n)*+(?:\{|(?:query|fragment)\b)")
_GRAPHQL_MUTATION = re.compile(r"(?:^|\})(?:\s|,|#.*\n)*+mutation\b")
_LOGIN = re.compile(r"/(?:log[-_]?in|sign[-_]?in)/?$", re.I)
# A card is also authorised at such a path, so the fields have to say who asks and nothing else.
_MAY_LOG_IN = re.compile(r"/(?:auth|authenticate|sessions?|refresh|(\w*tokens?))/?$", re.I)
_PROOF = re.compile(r"pass|secret|token|key|assertion", re.I)
_WHO = re.compile(rf"{_PROOF.pattern}|user|login|mail|client|tenant|scope|audience|remember", re.I)


def role(request: Request) -> Literal["read", "write"] | None:
    """`None` if its answer does not depend on the host's state, as a model's or a login's."""
    if request.method in ("GET", "HEAD"):
        return "read"
    calls = _calls(request)
    if request.method == "OPTIONS" or request.asks_model() or "grant_type" in calls[0]:
        return None
    reads = _READING_PATH.search(urlsplit(request.url).path) or all(
        _is_graphql_query(str(call.get("query", request.text)), request)
        or _names_a_read(str(call.get("method", "") if "jsonrpc" in call else ""))
        or _names_a_read(str(request.headers.get("x-amz-target", "")))
        for call in calls
    )
    return "read" if reads and request.method == "POST" else "write"


def is_login(request: Request) -> bool:
    """Whether it only asks for a credential, so that sending it again does no harm."""
    fields, path = _calls(request)[0], urlsplit(request.url).path
    if request.method != "POST":
        return False
    if found := _MAY_LOG_IN.search(path):
        names_a_caller = any(map(_PROOF.search, fields)) and all(map(_WHO.search, fields))
        if names_a_caller or (found[1] and request.body() in (b"", b"{}")):
            return True
    return "grant_type" in fields or bool(_LOGIN.search(path))


def _calls(request: Request) -> list[dict[str, Any]]:
    """The fields of its body, or of each call in a batch."""
    form = {name: values[0] for name, values in parse_qs(request.text[:100_000]).items()}
    batch = request.json if isinstance(request.json, list) else [request.json or form]
    return [call if isinstance(call, dict) else {} for call in batch] or [{}]


def _is_graphql_query(document: str, request: Request) -> bool:
    says_so = document != request.text or "graphql" in request.headers.get("content-type", "")
    return bool(
        says_so and _GRAPHQL_QUERY.match(document) and not _GRAPHQL_MUTATION.search(document)
    )


def _names_a_read(call: str) -> bool:
    return bool(_READING_CALL.search(call) and not _OR_WRITES.search(call))


class History:
    """Digests of the writes that one host has been sent: in their order, and in any order."""

    def __init__(self, start: str = "0") -> None:
        self.in_order = self.in_any_order = start
        self.before_race = {start}  # the same, before the writes that have been racing since

    def add(self, write: Request, *, raced: bool = False) -> None:
        key = write.key()
        self.in_order = _digest(self.in_order.encode() + key)
        self.in_any_order = f"{(int(self.in_any_order or '0', 16) + int(_digest(key), 16)):x}"
        if not raced:
            self.before_race = {self.in_order, self.in_any_order}

    def __contains__(self, state: str) -> bool:
        return state in (self.in_order, self.in_any_order)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
