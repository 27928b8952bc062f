"""Hearing of each send on a socket before it happens, as it reads before TLS."""

import ipaddress
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal
from weakref import WeakKeyDictionary

from sandbox._watch import commands, native
from sandbox._watch.hooks import Hooks, Real, callers, current, in_place

__tracebackhide__ = True

_REQUEST = re.compile(rb"([A-Z-]+) \S+ HTTP/1\.[01]\r\n")
_HOST = re.compile(rb"\r\nhost: *(?:\[([\w:.]+)\]|([\w.-]+))", re.IGNORECASE)
_UPGRADE = re.compile(rb"\r\nupgrade:", re.IGNORECASE)
_MAIL = re.compile(rb"(?:ehlo|helo|lhlo) |mail from:", re.IGNORECASE)
_TLS_RECORD = re.compile(rb"[\x14-\x17]\x03[\x00-\x04]")
_HEAD_BYTES = 65536
_DNS = 53
_WAKE_UP = 8  # bytes, which is the most that an event loop sends to itself
_LOOPS = re.compile(r"(?:asyncio|anyio|trio|tornado|twisted|zmq|gevent|selectors)\b")
_HTTP2 = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


@dataclass(frozen=True, slots=True)
class Send:
    address: tuple[str, int] | str  # the peer, or the path of a Unix socket
    host: str  # its name where that is known, and "localhost" for any on this machine
    protocol: Literal["http", "mail", "socket"]
    method: str  # of the HTTP request that the data begins or continues
    data: bytes


@dataclass(slots=True)
class _Connection:
    """What a socket's earlier sends told of it."""

    host: str
    protocol: Literal["http", "mail", "socket"] = "socket"
    method: str = ""
    upgraded: bool = False  # to a WebSocket, say
    encrypted: bool = False  # by an `SSLObject`, so that the socket itself sees only records


hooks = Hooks()
_listeners: list[Callable[[Send], None]] = []
_connections: WeakKeyDictionary[Any, _Connection] = WeakKeyDictionary()
_names: dict[str, str] = {}  # by IP address
_plain: ContextVar[bytes] = ContextVar("plain", default=b"")  # encrypted, and not yet sent
_uncompressed: ContextVar[bytes] = ContextVar("uncompressed", default=b"")


@contextmanager
def intercepted(listener: Callable[[Send], None]) -> Iterator[None]:
    """Tell `listener` of every thread's sends. It stops one by raising.

    Socket pairs, name lookups, TLS handshakes and a server's HTTP replies are left out.
    """
    _listeners.append(listener)
    try:
        with in_place(hooks):
            yield
    finally:
        _listeners.remove(listener)


def host_name(host: str) -> str:
    """One spelling for a host, which the next run will use too."""
    host = _names.get(host, host).lower().rstrip(".")
    try:
        address = ipaddress.ip_address(host.removeprefix("::ffff:"))
    except ValueError:
        return "localhost" if not host or host.startswith("/") else host
    return "localhost" if address.is_loopback or address.is_unspecified else host


def _tell(sock: Any, data: bytes, to: Any = None) -> None:
    native.thread.untold += type(sock).__name__ != "socket"  # TLS and uvloop write as to a file
    watch = (scope := current.get()) and scope.watch
    if not (watch or _listeners):
        return
    ask = getattr(sock, "get_extra_info", None)  # which a transport has
    try:
        peer = to or (ask("peername") if ask else sock.getpeername())
    except (OSError, AttributeError):
        return  # the send will fail too, or goes to memory
    if not peer and watch and (len(data) > _WAKE_UP or not _LOOPS.match(next(callers())[0])):
        watch.write_to((ask("socket") if ask else sock).fileno())
    if not peer or (isinstance(peer, tuple) and peer[1] == _DNS):
        return
    address = (str(peer[0]), peer[1]) if isinstance(peer, tuple) else str(peer)
    sock = ask("ssl_object") or sock if ask else sock  # uvloop's own takes no weak reference
    if to or (connection := _connections.get(sock)) is None:
        named = getattr(sock, "server_hostname", None)
        host = host_name(named or (address[0] if isinstance(address, tuple) else ""))
        connection = _connections[sock] = _Connection(host)
    if connection.encrypted or _TLS_RECORD.match(data):
        connection.encrypted, data = True, _plain.get()
        _plain.set(b"")
    if not data or data.startswith(b"HTTP/1."):
        return
    if commands.is_compressed(data):
        data = _uncompressed.get() or data
    _follow(connection, data)
    send = Send(address, connection.host, connection.protocol, connection.method, data)
    if watch:
        watch.send(send)
    for listener in tuple(_listeners):
        listener(send)


def _follow(connection: _Connection, data: bytes) -> None:
    if request := _REQUEST.match(data):
        head = data[:_HEAD_BYTES].partition(b"\r\n\r\n")[0]
        connection.protocol, connection.method = "http", request[1].decode()
        connection.upgraded = bool(_UPGRADE.search(head))
        if host := _HOST.search(head):
            connection.host = host_name((host[1] or host[2]).decode())
    elif method := _http2_method(data.removeprefix(_HTTP2)):
        connection.protocol, connection.method = "http", method
    elif connection.upgraded:
        connection.method = ""
    elif _MAIL.match(data):
        connection.protocol, connection.method = "mail", ""


def _http2_method(frames: bytes) -> str | None:
    """Of whole HTTP/2 frames. Those that only keep the connection going count as a GET."""
    method, at = "GET", 0
    while at + 9 <= len(frames) and frames[at + 3] <= 9:
        size, kind = int.from_bytes(frames[at : at + 3]), frames[at + 3]
        # HPACK's table has `:method: GET` under 2, and clients send the method first.
        if (kind == 0 and size) or (kind == 1 and frames[at + 9 : at + 10] != b"\x82"):
            method = "POST"
        at += 9 + size
    return method if at == len(frames) else None


def _bytes(data: Any) -> bytes:
    return data if isinstance(data, bytes) else bytes(memoryview(data))


@hooks.on("socket", "socket.send", "socket.sendall")
@hooks.on("ssl", "SSLSocket.send", "SSLSocket.write")
@hooks.on("OpenSSL.SSL", "Connection.send", "Connection.sendall", "Connection.write")
def _send(real: Real, sock: Any, /, data: Any, *args: Any, **kwargs: Any) -> Any:
    _tell(sock, _bytes(data))
    return real(sock, data, *args, **kwargs)


@hooks.on("uvloop.loop", "UVStream.write", "UVStream.writelines", "UDPTransport.sendto")
@hooks.on("uvloop.loop", "_SSLProtocolTransport.write", "_SSLProtocolTransport.writelines")
def _write(real: Real, transport: Any, /, data: Any, *args: Any, **kwargs: Any) -> Any:
    is_list = real.__name__ == "writelines"
    data = list(data) if is_list else data
    _tell(transport, b"".join(data if is_list else [data]), *args, *kwargs.values())
    return real(transport, data, *args, **kwargs)


@hooks.on("uvloop.loop", "Loop.sock_sendall", "Loop.sock_sendto")
@hooks.on("asyncio.windows_events", "IocpProactor.send")
def _send_on_loop(real: Real, loop: Any, sock: Any, data: Any, /, *args: Any) -> Any:
    _tell(sock, _bytes(data), *args)
    return real(loop, sock, data, *args)


@hooks.on("socket", "socket.sendto")
def _sendto(real: Real, sock: Any, data: Any, /, *args: Any) -> Any:
    _tell(sock, _bytes(data), args[-1] if args else None)
    return real(sock, data, *args)


@hooks.on("socket", "socket.sendmsg")
def _sendmsg(real: Real, sock: Any, buffers: Any, /, *args: Any) -> Any:
    buffers = list(buffers)
    _tell(sock, b"".join(buffers), args[2] if len(args) > 2 else None)
    return real(sock, buffers, *args)


@hooks.on("socket", "socket.sendfile")
def _sendfile(real: Real, sock: Any, /, *args: Any, **kwargs: Any) -> Any:
    _tell(sock, b"a file")
    return real(sock, *args, **kwargs)


@hooks.on("ssl", "SSLObject.write")
def _encrypt(real: Real, tls: Any, /, data: Any) -> Any:
    """asyncio and anyio encrypt in memory, and the same task then sends the records."""
    _plain.set(_plain.get()[:_HEAD_BYTES] + _bytes(data))
    return real(tls, data)


@hooks.on("pymongo.message", "_compress")
def _compress(real: Real, operation: int, data: bytes, /, *args: Any) -> Any:
    _uncompressed.set(bytes(12) + operation.to_bytes(4, "little") + data)
    return real(operation, data, *args)


@hooks.on("socket", "getaddrinfo")
def _look_up(real: Real, /, host: Any, *args: Any, **kwargs: Any) -> Any:
    found = real(host, *args, **kwargs)
    name = host.decode() if isinstance(host, bytes) else host
    for *_, (address, *_) in found:
        if name and name != address and host_name(address) != "localhost":
            _names[address] = name
    return found
