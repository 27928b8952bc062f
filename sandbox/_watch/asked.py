"""Libraries' objects that keep the app's data out of sight, such as settings and a web request.

Looking runs no other library's code. These only hand out what they hold, so they are asked.
"""

import re
from operator import getitem
from types import FunctionType
from typing import Any

from sandbox._inspect.attributes import by_class, keep
from sandbox._watch.snapshot import ABSENT, Ambient

# A tool that uses one of these may change what another asks for, as by logging a user in.
KEEPING = frozenset({"asgiref", "dynaconf", "flask", "flask_login", "starlette", "werkzeug"})

_KEEPER = re.compile(
    r"(django\.conf|dynaconf\.base|flask\.app|flask\.ctx)\.\w+"
    r"|(asgiref|flask|starlette|werkzeug)\..*\.(\w*Local|Request|State|URL|WebSocket)"
)
_HEADERS = re.compile(r"(starlette|werkzeug)\..*Headers")
_HTTP_CLIENT = re.compile(r"(httpx2?|requests|aiohttp)\..*(Client|Session)")
_OWN_HEADER = re.compile(r"x-(?!.*(request|correlation|trace|span|session|auth|token|key|secret))")

_asked: dict[object, Ambient] = {}  # so that all tools have the same holder for one attribute


@by_class
def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def can_ask(kind: type, name: str) -> bool:
    if name.startswith("_") or not _KEEPER.fullmatch(_name_of(kind)):
        return False
    return type(getattr(kind, name, None)) is not FunctionType


@by_class
def can_ask_by_key(kind: type) -> bool:
    """Whether `get("user")` and `["user"]` may be asked."""
    is_lazy = _KEEPER.fullmatch(_name_of(kind)) and hasattr(kind, "__getattr__")
    return bool(is_lazy or _HEADERS.fullmatch(_name_of(kind)))


def is_store(kind: type) -> bool:
    """Its ids may be random, so what it holds is not matched. But to change that is a write."""
    return bool(re.search("^InMemory.*(Store|History|Index)$", kind.__name__))


def asked(keeper: Any, name: str) -> Ambient:
    ask: Any = getitem if _HEADERS.fullmatch(_name_of(type(keeper))) else getattr
    last = ABSENT

    def get() -> Any:
        nonlocal last
        now: Any = ask(keeper, name)
        is_copy = type(now) is type(last) and ask(keeper, name) is not now  # a new one each time
        if not is_copy or now.__eq__(last) is False:
            last = now
        return last

    def put(value: Any) -> None:
        delattr(keeper, name) if value is ABSENT else setattr(keeper, name, value)

    return _once((id(keeper), name), Ambient(get, put))


def own_headers(client: Any) -> Ambient | None:
    """An HTTP client's `X-` headers, which may say whose it is. Its others differ by machine."""
    if not _HTTP_CLIENT.fullmatch(_name_of(type(client))):
        return None

    def text() -> str:
        headers = ((name.lower(), value) for name, value in client.headers.items())
        return "\n".join(sorted(f"{k}: {v}" for k, v in headers if _OWN_HEADER.match(k)))

    def put(new: str) -> None:
        for line in text().splitlines():
            del client.headers[line.partition(": ")[0]]
        client.headers.update(dict(line.split(": ", 1) for line in new.splitlines()))

    return _once(id(client), Ambient(text, put))


def _once(key: object, holder: Ambient) -> Ambient:
    if key not in _asked:
        keep(_asked, key, holder)
    return _asked[key]
