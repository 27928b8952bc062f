"""Catching each client's requests, once for the whole process, and sending them on a trip.

vcrpy's stubs stand in for all that is built on http.client. Those that it has for the other
clients tie a request to a thread and lose its failures, redirects and streams.
"""

import asyncio
import copy
import http.client
import io
import socket
import ssl
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, aclosing, closing, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any
from urllib.error import URLError

from vcr.cassette import Cassette
from vcr.stubs import VCRConnection

from sandbox._errors import CassetteMiss, SandboxError, UnstorableValue
from sandbox._http.trip import Route, Trip, current_trip, route_here
from sandbox._http.wire import Received, Sent, grouped, pairs, received_from, response_from
from sandbox._watch import scope, sockets
from sandbox._watch.hooks import Hooks, Real, in_place, routes

__tracebackhide__ = True

_NAME = "tool-sandbox"  # vcrpy names its stubs after their cassette
_LAST_URL = "X-Effective-Url"  # tornado follows redirects out of sight
_CUT = "The connection broke before the whole body had come."

_hooks = Hooks()
_lock = threading.Lock()
_holders: list[object] = []
_stubs = ExitStack()
_canned: ContextVar[Received | None] = ContextVar("canned", default=None)


@contextmanager
def intercepted() -> Iterator[None]:
    """The stubs go in with the first such block and come out with the last, on any thread."""
    with _lock:
        if not _holders:
            others = "tornado", "aiohttp", "httpx", "httpx2"
            use = _Cassette.use(path=_NAME, persister=_NoFile, skip_patchers=others)
            _outlast_this_run(VCRConnection, _stubs.enter_context(use))
            _stubs.enter_context(in_place(_hooks, scope.hooks))
        _holders.append(None)
    try:
        yield
    finally:
        with _lock:
            _holders.pop()
            if not _holders:
                _stubs.close()


@contextmanager
def routed(route: Route, *, offline: bool) -> Iterator[None]:
    """Send a run's own requests that way. If it is `offline`, stop those that go round it."""
    with intercepted(), ExitStack() as stack:
        if offline:
            stack.enter_context(sockets.intercepted(partial(_stop_at_the_socket, route)))
        routes.append(route)
        stack.callback(routes.remove, route)
        yield


def _stop_at_the_socket(route: Route, send: sockets.Send) -> None:
    if (send.protocol == "http" or send.data.startswith(b"PRI * HTTP/2")) and route_here() is route:
        with route.reporting():
            raise CassetteMiss(
                f"A request to {send.host} was stopped at the socket, as replay can't serve its "
                "client: a WebSocket, httpcore on its own, or a connection or a class taken from "
                "http.client before the sandbox opened. Make that request inside a wrapped tool, "
                "or through httpx, requests, urllib or aiohttp."
            )


def _sent(method: str, url: object, headers: Any, body: bytes | None) -> Sent:
    return Sent(method, str(url), list(pairs(headers)), bytes(body or b""), headers.__setitem__)


# http.client, and so urllib, urllib3, requests, httplib2 and boto3


class _NoFile:
    @staticmethod
    def load_cassette(*_: object, **__: object) -> tuple[list[Any], list[Any]]:
        return [], []


class _Cassette(Cassette):  # type: ignore[misc]
    """What vcrpy's stubs ask. It keeps nothing, so a stub may hold on to it for good."""

    @property
    def write_protected(self) -> bool:
        return route_here() is not None  # which keeps a stub from connecting ahead of its request

    def filter_request(self, request: Any) -> Any:
        return request if current_trip.get() else None

    def can_play_response_for(self, request: Any) -> bool:
        sent = partial(_sent, request.method, request.uri, request.headers)
        return bool((trip := current_trip.get()) and trip.ask(sent(request.body_bytes)))

    def play_response(self, request: Any) -> dict[str, Any]:
        trip = current_trip.get()
        assert trip
        assert trip.answer
        status, reason, headers, body = trip.answer
        return {
            "status": {"code": status, "message": reason},
            "headers": {n: [v] if isinstance(v, str) else v for n, v in grouped(headers).items()},
            "body": {"string": body},
        }

    def _append_filtered_request(self, request: Any, response: dict[str, Any]) -> None:
        if trip := current_trip.get():
            status, body = response["status"], response["body"]["string"] or b""
            headers = list(pairs(response["headers"]))
            trip.keep(Received(status["code"], status["message"] or "", headers, body))


def _outlast_this_run(stub: Any, cassette: _Cassette) -> None:
    """A client may keep a connection, which vcrpy would tie to the thread that put it in."""
    if stub.__name__.endswith(_NAME):
        stub.cassette = cassette
    for subclass in stub.__subclasses__():
        _outlast_this_run(subclass, cassette)


class _BreaksOff(io.BytesIO):
    """A body that ends in an error, however it is read."""

    def __init__(self, body: bytes, error: Exception) -> None:
        super().__init__(body)
        for name in "read1", "readline", "readinto":
            setattr(self, name, partial(self._or_raise, getattr(super(), name)))
        self._error = error

    def read(self, size: int | None = -1) -> Any:
        return self._or_raise(super().read, max(size or 0, 0))

    def _or_raise(self, read: Real, *args: Any) -> Any:
        if not (found := read(*args)):
            raise self._error
        return found


@_hooks.on("vcr.stubs", "VCRConnection.getresponse")
def _getresponse(stub: Real, connection: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (route := route_here()):
        return stub(connection, *args, **kwargs)
    with (trip := Trip(route)).under_way():
        stub(connection, *args, **kwargs)
    time.sleep(trip.wait(connection.timeout))
    body = trip.seen({"timeout": TimeoutError, "error": http.client.RemoteDisconnected}).body
    with trip.under_way():
        response = stub(connection, *args, **kwargs)
    if trip.is_cut:
        error: Exception = http.client.IncompleteRead(body)
        if hasattr(connection, "socket_options"):  # it is urllib3's, which has words of its own
            error = sys.modules["urllib3"].exceptions.ProtocolError(_CUT, error)
            if connection._vcr_request_kwargs.get("preload_content"):
                raise error
        response._content = _BreaksOff(body, error)
    return response


@_hooks.on("vcr.stubs", "VCRHTTPResponse.close")
def _close(real: Real, response: Any) -> None:
    """It gives True, with which a `with` block around a response would swallow any error."""
    real(response)


@_hooks.on("urllib.request", "AbstractHTTPHandler.do_open")
def _do_open(real: Real, /, *args: Any, **kwargs: Any) -> Any:
    """A stub connects late, where urllib no longer wraps the failure to."""
    try:
        return real(*args, **kwargs)
    except (ConnectionRefusedError, socket.gaierror, ssl.SSLCertVerificationError) as error:
        raise URLError(error) from error


# httpx and its fork. A transport that calls the user's own app must run in replay too.


@_hooks.on("httpx", "HTTPTransport.handle_request")
@_hooks.on("httpx2", "HTTPTransport.handle_request")
@_hooks.on("httpx_curl_cffi", "CurlTransport.handle_request")
@_hooks.on("pyreqwest.compatibility.httpx", "SyncHttpxTransport.handle_request")
def _handle(real: Real, transport: Any, request: Any) -> Any:
    if not (route := route_here()):
        return real(transport, request)
    with (trip := Trip(route)).under_way():
        if not trip.ask(_sent(request.method, request.url, request.headers, request.read())):
            with closing(real(transport, request)) as response:
                trip.keep(_from_httpx(response, b"".join(response.stream)))
    time.sleep(trip.wait(request.extensions.get("timeout", {}).get("read")))
    return _to_httpx(trip, request)


@_hooks.on("httpx", "AsyncHTTPTransport.handle_async_request")
@_hooks.on("httpx2", "AsyncHTTPTransport.handle_async_request")
@_hooks.on("httpx_curl_cffi", "AsyncCurlTransport.handle_async_request")
@_hooks.on("pyreqwest.compatibility.httpx", "HttpxTransport.handle_async_request")
async def _handle_async(real: Real, transport: Any, request: Any) -> Any:
    if not (route := route_here()):
        return await real(transport, request)

    async def send() -> Received:
        async with aclosing(await real(transport, request)) as response:
            return _from_httpx(response, b"".join([part async for part in response.stream]))

    sent = _sent(request.method, request.url, request.headers, await request.aread())
    await (trip := Trip(route)).exchange(sent, send)
    if seconds := trip.wait(request.extensions.get("timeout", {}).get("read")):
        await asyncio.sleep(seconds)
    return _to_httpx(trip, request)


def _from_httpx(response: Any, body: bytes) -> Received:
    headers = response.headers.multi_items()
    return Received(response.status_code, response.reason_phrase, headers, body)


def _to_httpx(trip: Trip, request: Any) -> Any:
    httpx: Any = sys.modules[type(request).__module__.partition(".")[0]]
    answer = trip.seen({"timeout": httpx.ReadTimeout, "error": httpx.RemoteProtocolError})

    class BreaksOff(httpx.ByteStream):  # type: ignore[misc]
        def __iter__(self) -> Iterator[bytes]:
            yield answer.body
            raise httpx.RemoteProtocolError(_CUT)

        async def __aiter__(self) -> AsyncIterator[bytes]:
            for part in self:
                yield part

    return httpx.Response(
        answer.status,
        headers=[(name, text.encode(errors="surrogateescape")) for name, text in answer.headers],
        stream=(BreaksOff if trip.is_cut else httpx.ByteStream)(answer.body),
        extensions={"reason_phrase": answer.reason.encode()} if answer.reason else {},
    )


# aiohttp


@_hooks.on("aiohttp.client", "ClientSession._request")
async def _request(real: Real, session: Any, /, *args: Any, **kwargs: Any) -> Any:
    if route_here():
        if not hasattr(session, "_middlewares"):
            raise SandboxError("Requests need aiohttp 3.12 or later. Upgrade it, or use httpx.")
        theirs, timeout = kwargs.get("middlewares"), kwargs.get("timeout")
        patience = getattr(timeout, "sock_read", session.timeout.sock_read)
        before = (session._middlewares or ()) if theirs is None else theirs
        kwargs["middlewares"] = *before, partial(_hop, patience)
    return await real(session, *args, **kwargs)


async def _hop(patience: float | None, request: Any, handler: Real) -> Any:
    """As the last middleware, this sees each redirect, with its whole URL, cookies and body."""
    if not (route := route_here()) or "upgrade" in request.headers:
        return await handler(request)
    import aiohttp

    async def send() -> Received:
        async with await handler(request) as response:
            headers = [(n.decode("latin-1"), v.decode("latin-1")) for n, v in response.raw_headers]
            return Received(response.status, response.reason, headers, await response.read())

    body = await request.body.as_bytes() if request.body else b""
    trip = Trip(route)
    await trip.exchange(_sent(request.method, request.url, request.headers, body), send)
    await asyncio.sleep(trip.wait(patience))
    answer = trip.seen(
        {"timeout": aiohttp.SocketTimeoutError, "error": aiohttp.ServerDisconnectedError}
    )
    # aiohttp has undone its framing.
    token = _canned.set(answer if trip.is_cut else received_from(response_from(answer)))
    try:
        response = await handler(request)
    finally:
        _canned.reset(token)
    if trip.is_cut:  # once the caller has had a turn to read what came
        error = aiohttp.ClientPayloadError(_CUT)
        asyncio.get_running_loop().call_soon(response.content.set_exception, error)
    return response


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

    protocol = connector._factory()
    protocol.connection_made(_NoTransport())
    protocol.data_received("".join(_head(answer)).encode("latin-1", "replace") + answer.body)
    protocol.force_close()
    return Connection(connector, req.connection_key, protocol, asyncio.get_running_loop())


def _head(answer: Received) -> list[str]:
    lines = f"HTTP/1.1 {answer.status} {answer.reason}", *map(": ".join, answer.headers), ""
    return [f"{line}\r\n" for line in lines]


# tornado


@_hooks.on("tornado.simple_httpclient", "SimpleAsyncHTTPClient.fetch_impl")
@_hooks.on("tornado.curl_httpclient", "CurlAsyncHTTPClient.fetch_impl")
def _fetch(real: Real, client: Any, request: Any, callback: Callable[[Any], None]) -> Any:
    if not (route := route_here()):
        return real(client, request, callback)
    from tornado import httpclient, httputil, ioloop, simple_httpclient

    async def send() -> Received:
        whole, arrived = copy.copy(request.request), asyncio.Future[Any]()
        whole.streaming_callback = whole.header_callback = None
        real(client, type(request)(whole, request.defaults), arrived.set_result)
        if (response := await arrived).code == 599:  # tornado's word for no response
            raise response.error
        moved = [(_LAST_URL, response.effective_url)] * (response.effective_url != request.url)
        headers = [*response.headers.get_all(), *moved]
        return Received(response.code, response.reason, headers, response.body)

    async def fetched(trip: Trip) -> Any:
        if request.body_producer:
            raise UnstorableValue("A body_producer can't be recorded. Pass body= in its place.")
        sent = _sent(request.method, request.url, request.headers, request.body)
        if request.auth_username:
            sent.headers.append(
                ("Authorization", f"{request.auth_username}:{request.auth_password}")
            )
        await trip.exchange(sent, send)
        await asyncio.sleep(trip.wait(request.request_timeout))
        closed = simple_httpclient.HTTPStreamClosedError
        answer = trip.seen({"timeout": simple_httpclient.HTTPTimeoutError, "error": closed})
        headers, body = httputil.HTTPHeaders.parse("".join(_head(answer)[1:])), answer.body
        for line in _head(answer) if request.header_callback else ():
            request.header_callback(line)
        if request.streaming_callback:
            request.streaming_callback(body)
        if trip.is_cut:
            raise closed(_CUT)
        buffer = io.BytesIO(b"" if request.streaming_callback else body)
        url = headers.pop(_LAST_URL, None)
        return httpclient.HTTPResponse(
            request, answer.status, headers, buffer, url, reason=answer.reason
        )

    async def deliver() -> None:
        try:
            callback(await fetched(Trip(route)))
        except Exception as error:
            callback(httpclient.HTTPResponse(request, 599, error=error))

    return ioloop.IOLoop.current().spawn_callback(deliver)
