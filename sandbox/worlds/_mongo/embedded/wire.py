"""pymongo's own client, with a function in place of its socket."""

import io
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import bson
from pymongo.network_layer import NetworkingInterface
from pymongo.synchronous.pool import Connection, Pool

from sandbox.worlds._mongo.backend import Backend
from sandbox.worlds._mongo.client import Client
from sandbox.worlds._mongo.query import Document, Refused
from sandbox.worlds._mongo.table import CODEC

Answer = Callable[[Document], Document]

# pymongo starts no thread to watch over a server that is behind a load balancer.
_URI = "mongodb://embedded/?loadBalanced=true&retryWrites=false"
_HELLO = {"ok": 1.0, "isWritablePrimary": True, "serviceId": bson.ObjectId(bytes(12))}
_HELLO |= {"maxWireVersion": 25, "maxMessageSizeBytes": 2**31 - 1}
# An OP_MSG starts with its size, its id, the id that it answers, its code, flags and a zero.
_HEADER = struct.Struct("<iiiiIB")
_OP_MSG = 2013


class EmbeddedClient(Client):
    """What `db.client` is in a world that has no `uri`."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # pymongo goes by the address

    def __init__(self, backend: Backend, answer: Answer) -> None:
        super().__init__(_URI, backend, _pool_class=partial(_Pool, answer))

    def _get_topology(self) -> Any:
        """Without the thread that closes cursors, since every answer comes in one batch."""
        self._backend.prepare()
        self._topology.open()
        return self._topology

    def start_session(self, *args: Any, **options: Any) -> Any:
        raise self._backend.stop(Refused("sessions and transactions (start_session)"))


class _Pool(Pool):
    def __init__(self, answer: Answer, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._answer = answer

    def connect(self, handler: Any = None) -> Connection:
        socket: Any = _Socket(self._answer)
        connection = Connection(NetworkingInterface(socket), self, ("embedded", 0), 0, False)
        connection.hello()
        connection.authenticate()
        return connection

    def _perished(self, conn: Connection) -> bool:
        return conn.closed  # there is no socket to ask


class _Socket:
    """Answers each message as it is sent."""

    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._reply = io.BytesIO()

    def sendall(self, message: bytes) -> None:
        command = _command_in(message)
        is_handshake = "hello" in command and "client" in command
        reply = bson.encode(_HELLO if is_handshake else self._answer(command), codec_options=CODEC)
        request = _HEADER.unpack_from(message)[1]
        header = _HEADER.pack(_HEADER.size + len(reply), 0, request, _OP_MSG, 0, 0)
        self._reply = io.BytesIO(header + reply)

    def recv_into(self, buffer: memoryview) -> int:
        return self._reply.readinto(buffer)

    def settimeout(self, seconds: float | None = None) -> None:
        """Nothing here waits, or needs closing."""

    gettimeout = close = settimeout


def _command_in(message: bytes) -> Document:
    """A write's documents follow it, after a one, their size and the name of their field."""
    end = _HEADER.size + int.from_bytes(message[_HEADER.size : _HEADER.size + 4], "little")
    command = bson.decode(message[_HEADER.size : end], CODEC)
    field, _, documents = message[end + 5 :].partition(b"\0")
    return command | {field.decode(): bson.decode_all(documents, CODEC)} if field else command
