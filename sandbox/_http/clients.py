"""Catching each client's requests, through vcrpy wherever its stubs can show all that happened.

They never hear of a request that fails, so each is wrapped. Those for aiohttp and tornado also
lose base URLs, redirects and streams, so they are stood in for.
"""

import asyncio
import copy
import io
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any
from urllib.error import URLError

from vcr.cassette import Cassette
from vcr.stubs import VCRConnection

from sandbox._errors import CassetteMiss, SandboxError, UnstorableValue
from sandbox._http.matching import Unanswered
from sandbox._http.wire import Received, Sent, grouped, pairs, received_from, response_from
from sandbox._watch import sockets
from sandbox._watch.hooks import Hooks, Real, in_place

if TYPE_CHECKING:
    from sandbox._http.recorder import HttpRecorder

__tracebackhide__ = True

_NAME = "tool-sandbox"  # vcrpy names its stubs after their cassette
_LAST_URL = "X-Effective-Url"  # tornado follows redirects out of sight

_hooks = Hooks()
_recorders: list["HttpRecorder"] = []  # one at most
_trip: ContextVar["_Trip | None"] = ContextVar("trip", default=None)
_canned: ContextVar[Received | None] = ContextVar("canned", default=None)


@contextmanager
def intercepted(recorder: "HttpRecorder", *, offline: bool) -> Iterator[None]:
    with ExitStack() as stack:
        cassette = stack.enter_context(_Cassette.use(path=_NAME, persister=_NoFile))
        _outlast_this_run(VCRConnection, cassette)
        stack.enter_context(in_place(_hooks))
        if offline:
            stack.enter_context(sockets.intercepted(_stop_at_the_socket))
        _recorders.append(recorder)
        stack.callback(_recorders.clear)
        yield


def _recorder() -> "HttpRecorder | None":
    """None for a tool's request, and for one that is already on its way through another client."""
    recorder = next(iter(_recorders), None)
    return None if recorder is None or recorder.exempt() or _trip.get() else recorder


class _Trip:
    """One request's way through a client."""

    def __init__(self, recorder: "HttpRecorder") -> None:
        self.recorder = recorder
        self.answer: Received | None = None
        self._keep: Callable[[Received | BaseException], None] | None = None

    def ask(self, sent: Sent) -> Received | None:
        """The recorded response, or `None` if the request is to be sent."""
        found = self.recorder.ask(sent)
        if isinstance(found, Received):
            self.answer = found
        else:
            self._keep = found
        return self.answer

    def keep(self, outcome: Received | BaseException) -> None:
        keep, self._keep = self._keep, None
        if keep:
            keep(outcome)

    @contextmanager
    def under_way(self) -> Iterator["_Trip"]:
        token = _trip.set(self)
        try:
            with self.recorder.reporting():
                try:
                    yield self
                except (Exception, asyncio.CancelledError) as error:
                    if not isinstance(error, SandboxError):
                        self.keep(error)
                    raise
        finally:
            _trip.reset(token)

    async def run(self, send: Real, *args: Any) -> Any:
        with self.under_way():
            try:
                return await send(*args)
            except Unanswered as miss:
                await asyncio.sleep(miss.seconds)  # the caller's own timeout should end this
                raise


def _stop_at_the_socket(send: sockets.Send) -> None:
    if (send.protocol == "http" or send.data.startswith(b"PRI * HTTP/2")) and (
        recorder := _recorder()
    ):
        with recorder.reporting():
            raise CassetteMiss(
                f"A request to {send.host} was stopped at the socket, as replay can't serve its "
                "client: a WebSocket, httpcore on its own, or a connection or a class taken from "
                "http.client before the sandbox opened. Make that request inside a wrapped tool, "
                "or through httpx, requests, urllib or aiohttp."
            )


class _NoFile:
    @staticmethod
    def load_cassette(*_: object, **__: object) -> tuple[list[Any], list[Any]]:
        return [], []


class _Cassette(Cassette):  # type: ignore[misc]
    """What vcrpy's stubs ask. It keeps nothing, so a stub may hold on to it for good."""

    @property
    def write_protected(self) -> bool:
        return _recorder() is not None  # which keeps a stub from connecting ahead of its request

    def filter_request(self, request: Any) -> Any:
        return request if _trip.get() else None

    def can_play_response_for(self, request: Any) -> bool:
        if (trip := _trip.get()) is None or hasattr(request, "asked"):
            return False
        request.asked, body = True, request.body_bytes or b""
        sent = Sent(request.method, request.uri, list(pairs(request.headers)), bytes(body))
        return trip.ask(sent) is not None

    def play_response(self, request: Any) -> dict[str, Any]:
        trip = _trip.get()
        assert trip
        assert trip.answer
        status, reason, headers, body = trip.answer
        return {
            "status": {"code": status, "message": reason},
            "headers": {n: [v] if isinstance(v, str) else v for n, v in grouped(headers).items()},
            "body": {"string": body},
        }

    def append(self, request: Any, response: dict[str, Any]) -> None:
        if trip := _trip.get():
            status, body = response["status"], response["body"]["string"] or b""
            headers = list(pairs(response["headers"]))
            trip.keep(Received(status["code"], status["message"] or "", headers, body))

    _append_filtered_request = append


def _outlast_this_run(stub: Any, cassette: _Cassette) -> None:
    """A client may keep a connection, which vcrpy would tie to the run that opened it."""
    if stub.__name__.endswith(_NAME):
        stub.cassette = cassette
    for subclass in stub.__subclasses__():
        _outlast_this_run(subclass, cassette)


@_hooks.on("vcr.stubs", "VCRConnection.getresponse")
def _getresponse(stub: Real, /, *args: Any, **kwargs: Any) -> Any:
    if recorder := _recorder():
        with _Trip(recorder).under_way():
            return stub(*args, **kwargs)
    return stub(*args, **kwargs)


@_hooks.on("urllib.request", "AbstractHTTPHandler.do_open")
def _do_open(real: Real, /, *args: Any, **kwargs: Any) -> Any:
    """A stub connects late, where urllib no longer wraps the failure to."""
    try:
        return real(*args, **kwargs)
    except (ConnectionRefusedError, socket.gaierror, ssl.SSLCertVerificationError) as error:
        raise URLError(error) from error


def _unpatched(stub: Real) -> Real:
    return getattr(stub, "__wrapped__", stub)


@_hooks.on("httpx", "HTTPTransport.handle_request")
@_hooks.on("httpx2", "HTTPTransport.handle_request")
@_hooks.on("httpx_curl_cffi", "CurlTransport.handle_request")
@_hooks.on("pyreqwest.compatibility.httpx", "SyncHttpxTransport.handle_request")
def _handle(stub: Real, transport: Any, request: Any) -> Any:
    if recorder := _recorder():
        with _Trip(recorder).under_way():
            return stub(transport, request)
    return _unpatched(stub)(transport, request)


@_hooks.on("httpx", "AsyncHTTPTransport.handle_async_request")
@_hooks.on("httpx2", "AsyncHTTPTransport.handle_async_request")
@_hooks.on("httpx_curl_cffi", "AsyncCurlTransport.handle_async_request")
@_hooks.on("pyreqwest.compatibility.httpx", "HttpxTransport.handle_async_request")
async def _handle_async(stub: Real, transport: Any, request: Any) -> Any:
    if recorder := _recorder():
        return await _Trip(recorder).run(stub, transport, request)
    return await _unpatched(stub)(transport, request)


@_hooks.on("httpx", "WSGITransport.handle_request", "ASGITransport.handle_async_request")
@_hooks.on("httpx2", "WSGITransport.handle_request", "ASGITransport.handle_async_request")
@_hooks.on("httpx", "MockTransport.handle_request", "MockTransport.handle_async_request")
@_hooks.on("httpx2", "MockTransport.handle_request", "MockTransport.handle_async_request")
def _handle_in_process(stub: Real, transport: Any, request: Any) -> Any:
    """These call the user's own code, such as the app under test, which must run in replay too."""
    return _unpatched(stub)(transport, request)


@_hooks.on("aiohttp.client", "ClientSession._request")
async def _request(stub: Real, session: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _recorder():
        if not hasattr(session, "_middlewares"):
            raise SandboxError("http= needs aiohttp 3.12 or later. Upgrade it, or use httpx.")
        theirs = kwargs.get("middlewares")
        kwargs["middlewares"] = (
            *((session._middlewares or ()) if theirs is None else theirs),
            _hop,
        )
    return await _unpatched(stub)(session, *args, **kwargs)


async def _hop(request: Any, handler: Real) -> Any:
    """As the last middleware, this sees each redirect, with its whole URL, cookies and body."""
    if not (recorder := _recorder()) or "upgrade" in request.headers:
        return await handler(request)
    trip = _Trip(recorder)

    async def exchange() -> Received:
        body = await request.body.as_bytes() if request.body else b""
        sent = Sent(request.method, str(request.url), list(pairs(request.headers)), body)
        if answer := trip.ask(sent):
            return answer
        async with await handler(request) as response:
            headers = [(n.decode("latin-1"), v.decode("latin-1")) for n, v in response.raw_headers]
            answer = Received(response.status, response.reason, headers, await response.read())
        trip.keep(answer)
        return received_from(response_from(answer))  # as aiohttp has undone its framing

    token = _canned.set(await trip.run(exchange))
    try:
        return await handler(request)
    finally:
        _canned.reset(token)


class _NoTransport(asyncio.Transport):
    def write(self, *_: Any, **__: Any) -> None: ...

    writelines = close = abort = pause_reading = resume_reading = write

    def is_closing(self) -> bool:
        return False


@_hooks.on("aiohttp.connector", "BaseConnector.connect")
async def _connect(real: Real, connector: Any, /, req: Any, *args: Any, **kwargs: Any) -> Any:
    """A connection that has its response waiting, for aiohttp to parse as it would any other."""
    if (answer := _canned.get()) is None:
        return await real(connector, req, *args, **kwargs)
    from aiohttp.connector import Connection

    head = [f"HTTP/1.1 {answer.status} {answer.reason}", *map(": ".join, answer.headers), "", ""]
    protocol = connector._factory()
    protocol.connection_made(_NoTransport())
    protocol.data_received("\r\n".join(head).encode("latin-1", "replace") + answer.body)
    protocol.force_close()
    return Connection(connector, req.connection_key, protocol, asyncio.get_running_loop())


@_hooks.on("tornado.simple_httpclient", "SimpleAsyncHTTPClient.fetch_impl")
@_hooks.on("tornado.curl_httpclient", "CurlAsyncHTTPClient.fetch_impl")
def _fetch(stub: Real, client: Any, request: Any, callback: Real) -> Any:
    if not (recorder := _recorder()):
        return _unpatched(stub)(client, request, callback)
    from tornado import httpclient, httputil

    def deliver(answer: Received) -> None:
        headers, body = httputil.HTTPHeaders(), answer.body
        for name, value in answer.headers:
            headers.add(name, value)
        url = headers.pop(_LAST_URL, None)
        if request.header_callback:
            lines = [f"HTTP/1.1 {answer.status} {answer.reason}", *map(": ".join, answer.headers)]
            for line in *lines, "":
                request.header_callback(f"{line}\r\n")
        if request.streaming_callback:
            request.streaming_callback(body)
        buffer = io.BytesIO(b"" if request.streaming_callback else body)
        response = httpclient.HTTPResponse
        callback(response(request, answer.status, headers, buffer, url, reason=answer.reason))

    def arrived(response: Any) -> None:
        try:
            with trip.under_way():
                if response.code == 599:  # tornado's word for no response
                    raise response.error
                headers = list(response.headers.get_all())
                if response.effective_url != request.url:
                    headers.append((_LAST_URL, response.effective_url))
                answer = Received(response.code, response.reason, headers, response.body)
                trip.keep(answer)
        except Exception as error:
            callback(httpclient.HTTPResponse(request, 599, error=error))
        else:
            deliver(answer)

    with (trip := _Trip(recorder)).under_way():
        if request.body_producer:
            raise UnstorableValue("A body_producer can't be recorded. Pass body= in its place.")
        headers = list(request.headers.get_all())
        if request.auth_username:
            headers.append(("Authorization", f"{request.auth_username}:{request.auth_password}"))
        if not (
            answer := trip.ask(Sent(request.method, request.url, headers, request.body or b""))
        ):
            whole = copy.copy(request.request)
            whole.streaming_callback = whole.header_callback = None
            return _unpatched(stub)(client, type(request)(whole, request.defaults), arrived)
    return deliver(answer)
