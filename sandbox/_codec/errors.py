"""Tags for exceptions, which come back without a call to their constructor, and what they hold."""

import io
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any, NoReturn

from sandbox._codec.classes import STANDS_FOR, ClassChanged, attributes, is_inert, layout, restore
from sandbox._codec.tags import Fields, Items, Unfit, builds, define, inherits, lazy
from sandbox._errors import SandboxError
from sandbox._inspect.attributes import native_base

_RESPONSE_FIELDS = ("status_code", "reason", "url", "encoding", "request", "history")
_MESSAGE = "__recorded_message__"
_USES = "bool len iter next contains getitem call enter int float index bytes fspath eq lt le gt ge"
_SUBCLASSABLE = 1 << 10  # Py_TPFLAGS_BASETYPE
_SOURCE_FIELDS = b"FLR"  # where in PostgreSQL's own code an error arose, which each version moves
_ARGS = vars(BaseException)["args"]
_UNICODE_SUBJECT = {UnicodeDecodeError: bytes, UnicodeEncodeError: str, UnicodeTranslateError: str}


class Lost:
    """Holds the place of a part that could not be stored, and raises if it is used."""

    __slots__ = ("_parts", "_report")
    __hash__ = object.__hash__

    def __init__(self, what: str, shown: str | None = None, text: str | None = None) -> None:
        self._parts = what, shown, text
        self._report: Callable[[SandboxError], object] = id

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        error = SandboxError(
            f"{self._parts[0]} could not be stored when this call was recorded, and the replay "
            "uses it. Pass types=[Codec(...)] for the class that holds it, and record again."
        )
        self._report(error)
        raise error

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    def __repr__(self) -> str:
        return self._parts[1] or f"<{self._parts[0]} was not recorded>"

    def __str__(self) -> str:
        return self._refuse() if self._parts[2] is None else self._parts[2]

    def __reduce__(self) -> tuple[Any, ...]:
        return Lost, self._parts


for _use in _USES.split():
    setattr(Lost, f"__{_use}__", Lost._refuse)
define("!lost", "sandbox:Lost", lambda lost: lost._parts, Lost, str, str | None, str | None)


class _Likeness:
    """A base that takes an exception's message and finalizer out of its class's hands."""

    def __init_subclass__(cls) -> None:
        """Nor does that class hear of its subclass."""

    def __str__(self) -> str:
        return str(vars(self)[_MESSAGE])

    def __del__(self) -> None:
        """Its own would act on the file's data."""


@lru_cache(maxsize=512)
def _likeness(cls: type) -> type:
    space = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, STANDS_FOR: cls}
    for name in _native_fields(cls):
        space[name] = property(lambda error, name=name: vars(error)[name])  # type: ignore[misc]
    return type.__new__(type(cls), cls.__name__, (_Likeness, cls), space)


def _native_fields(cls: type) -> list[str]:
    """What an extension's exception holds where only its own code can write."""
    return [
        name
        for base in native_base(cls).__mro__
        if base.__module__ != "builtins"
        for name, item in vars(base).items()
        if type(item) in (GetSetDescriptorType, MemberDescriptorType) and name[:1] != "_"
    ]


def split(error: BaseException, storable: Callable[[Any], bool]) -> tuple[Any, ...]:
    """Its args and attributes, and its message if they are not enough to give it."""
    cls: type = vars(type(error)).get(STANDS_FOR, type(error))
    args, fields = list(_ARGS.__get__(error)), attributes(error)
    fields.pop(_MESSAGE, None)
    fields |= {name: getattr(error, name, None) for name in _native_fields(cls)}
    for name, slot in layout(cls)[0].items():
        # An unset built-in field reads as None, but OSError prints one that is set to None.
        if slot.__objclass__.__module__ == "builtins" and fields.get(name) is None:
            fields.pop(name, None)
    if isinstance(error, AttributeError):
        fields.pop("obj", None)  # whatever object lacked the attribute
    if isinstance(error, OSError) and hasattr(error, "characters_written"):
        fields["characters_written"] = error.characters_written
    match error, args:
        case BaseExceptionGroup(message=title, exceptions=members), [said, list() | tuple() as of]:
            if (said, tuple(of)) == (title, members):  # else each level would double the size
                del fields["message"], fields["exceptions"]
    if inherits(cls, "psycopg:Error") and fields.get("_info"):
        pickled: Any = error.__reduce__()  # it has a dict in place of the server's result
        told = pickled[2]["_info"]
        fields["_info"] = {int(k): v for k, v in told.items() if v and k not in _SOURCE_FIELDS}

    for place, item in enumerate(args):
        if not storable(item):
            args[place] = Lost(f"{cls.__name__}.args[{place}]", repr(item), str(item))
    for name, item in fields.items():
        if not storable(item):
            fields[name] = Lost(f"{cls.__name__}.{name}")
    message = str(error)
    unset = {"errno": None, "strerror": None}  # as in OSError(None, "text")
    for held in [fields, unset | fields] if isinstance(error, OSError) else [fields]:
        with suppress(Exception):  # its __str__ may use what was lost
            if str(_exception(cls, args, held, None)) == message:
                return args, held, None
    _exception(cls, args, fields, message)
    return args, fields, message


@builds("!exception", lambda cls: BaseException in cls.__mro__, split)
def _exception(cls: Any, args: Items, fields: Fields, message: str | None) -> Any:
    base: Any = native_base(cls)
    fields = dict(fields)
    if not cls.__flags__ & _SUBCLASSABLE and base.__module__ != "builtins":
        error = base.__new__(cls, *args)  # all that there is to an extension's sealed class
        _ARGS.__set__(error, tuple(args))
        if str(error) != message:
            raise Unfit("its class keeps its state to itself")
        return error
    if message is not None:
        cls, fields[_MESSAGE] = _likeness(cls), message
    elif base.__module__ != "builtins" or not is_inert(cls):  # C may hold what Python can't see
        raise ClassChanged("it now has a finalizer, or is written in C")
    if issubclass(cls, BaseExceptionGroup):
        named = "exceptions" in fields
        title, members = (fields.pop("message"), fields.pop("exceptions")) if named else args
        if type(members) not in (list, tuple):
            raise Unfit("a group needs a list of exceptions")
        error = base.__new__(cls, title, members)
    else:
        error = base.__new__(cls)
    _ARGS.__set__(error, tuple(args))
    if issubclass(cls, OSError) and "characters_written" in fields:
        vars(OSError)["characters_written"].__set__(error, fields.pop("characters_written"))
    # Before 3.14, str() of these trusts their fields, and reads memory out of bounds.
    for subject in filter(None, map(_UNICODE_SUBJECT.get, cls.__mro__)):
        if not isinstance(fields.get("object", subject()), subject) or fields.get("start", 0) < 0:
            raise Unfit(f"its object must be {subject.__name__}, and its start at least 0")
    return restore(error, fields)


def _headers(pairs: Any) -> list[list[str]]:
    # Without the date, or no error could ever be raised again alike.
    return [[name, value] for name, value in pairs if name.lower() != "date"]


def _split_request(request: Any) -> tuple[Any, ...]:
    # Headers and bodies hold credentials under any name, and agents read neither.
    return request.method, str(request.url), Lost("A request's headers and body")


def _split_httpx_response(response: Any) -> tuple[Any, ...]:
    if not hasattr(response, "_content") and response.is_success:
        raise Unfit("its body has not been read")
    body = getattr(response, "_content", Lost("The unread body of a response"))
    more = response.reason_phrase, response._request, response.history or None
    return response.status_code, _headers(response.headers.multi_items()), body, *more


def _define_httpx(library: str) -> None:
    @builds(f"!{library}.request", f"{library}:Request", _split_request)
    def request(method: str, url: str, lost: Lost) -> Any:
        return restore(lazy(f"{library}:Request")(method, url), {"headers": lost, "_content": lost})

    @builds(f"!{library}.response", f"{library}:Response", _split_httpx_response)
    def response(
        status: int, pairs: Items, body: bytes | Lost, reason: str, sent: Any, history: Items | None
    ) -> Any:
        made = lazy(f"{library}:Response")(status, request=sent, history=history)
        made.extensions["reason_phrase"] = reason.encode()
        # Set afterwards, since the body is decoded already.
        made.headers, made._content = type(made.headers)(list(map(tuple, pairs))), body
        return made


_define_httpx("httpx")
_define_httpx("httpx2")


@builds("!requests.request", "requests:PreparedRequest", _split_request)
def _requests_request(method: str, url: str, lost: Lost) -> Any:
    fields = {"method": method, "url": url, "headers": lost, "body": lost}
    return restore(lazy("requests:PreparedRequest")(), fields)


def _split_requests_response(response: Any) -> tuple[Any, ...]:
    if response._content is False and response.raw is not None and response.ok:
        raise Unfit("its body has not been read")
    fields = {name: getattr(response, name) for name in _RESPONSE_FIELDS}
    lost = Lost("A response's raw stream, cookie jar and elapsed time")
    return fields, _headers(response.headers.items()), response.content, lost


@builds("!requests.response", "requests:Response", _split_requests_response)
def _requests_response(fields: Fields, headers: Items, body: bytes | None, lost: Lost) -> Any:
    response = lazy("requests:Response")()
    response.headers.update(headers)
    fields = {name: fields[name] for name in _RESPONSE_FIELDS}
    fields |= {"_content": body, "_content_consumed": True, "cookies": lost, "elapsed": lost}
    return restore(response, fields)


def _split_urllib_error(error: Any) -> tuple[Any, ...]:
    if type(error.fp) is not io.BytesIO:
        # A body can be read only once, and the agent has yet to.
        body = io.BytesIO(error.fp.read() if error.fp else b"")
        type(error).__init__(error, error.filename, error.code, error.msg, error.hdrs, body)
    headers = _headers(error.hdrs.items()) if error.hdrs else []
    return error.filename, error.code, error.msg, headers, error.fp.getvalue()


@builds("!urllib.error", "urllib:HTTPError", _split_urllib_error)
def _urllib_error(url: str, code: int, reason: str, pairs: Items, body: bytes) -> Any:
    headers = lazy("http.client:HTTPMessage")()
    for name, value in pairs:
        headers[name] = value
    return lazy("urllib.error:HTTPError")(url, code, reason, headers, io.BytesIO(body))
