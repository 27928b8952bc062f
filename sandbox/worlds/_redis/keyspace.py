"""A seeded Redis database: hearing of its writes, keeping its keys alive, and putting it back."""

import hashlib
import math
import re
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import redis

from sandbox._errors import SandboxError
from sandbox._protocols import Change
from sandbox._watch import hooks, memory
from sandbox.worlds._shared import portable, text_or_bytes

Value = tuple[str, list[Any]]  # a type, and its items in an order that every server gives alike

_NAME = "tool_sandbox"
_BATCH = 1000
_READ = """
local reads = {string = {'GET'}, list = {'LRANGE', 0, -1}, set = {'SMEMBERS'}, hash = {'HGETALL'},
    zset = {'ZRANGE', 0, -1, 'WITHSCORES'}, stream = {'XRANGE', '-', '+'}}
local found = {}
for at, key in ipairs(KEYS) do
    local kind = redis.call('TYPE', key).ok
    local read = reads[kind] or {'DUMP'}
    local items = redis.call(read[1], key, unpack(read, 2))
    if type(items) ~= 'table' then items = {items} end
    for _, group in ipairs(kind == 'stream' and redis.call('XINFO', 'GROUPS', key) or {}) do
        table.insert(items, {'group ' .. group[2], {'consumers', group[4], 'delivered', group[8],
            'pending', redis.call('XPENDING', key, group[2])}})
    end
    found[at] = {kind, redis.call('PTTL', key), redis.call('PEXPIRETIME', key), items}
end
return found
"""
# It leaves alone a deadline that the app has moved since the last look.
_RENEW = """
for at, key in ipairs(KEYS) do
    if redis.call('PEXPIRETIME', key) == tonumber(ARGV[2 * at - 1]) then
        redis.call('PEXPIREAT', key, ARGV[2 * at])
    end
end
"""


class _Key(NamedTuple):
    value: Value
    digest: int
    ttl: int | None  # in whole seconds, as it was when it was set


class Keyspace:
    """The server names each key that is written, so a look reads only those.

    Redis's clock can't be stopped. Instead each time to live is wound back: by a look, so that a
    call finds it as it was set, and by a thread, before it can run out.
    """

    def __init__(
        self,
        url: str,
        fill: Callable[[], object],
        ignores: Callable[[bytes], bool],
        held: ExitStack,
    ) -> None:
        self.lost, self._ignores, self._lock = False, ignores, threading.RLock()
        self._keys: dict[bytes, _Key] = {}
        self._total = 0  # of their digests
        self._stale, self._written, self._cached = set[bytes](), set[bytes](), set[bytes]()
        self._streams: set[bytes] = set()  # no word comes of a change to their groups
        self._deadlines: dict[bytes, int] = {}  # like every time here, in the server's milliseconds
        self._wound, self._due, self._count, self._expired = 0, math.inf, 0, b""
        self._times: str | None = None
        self._server, self._listener = connect(url), connect(url)
        held.callback(self._server.disconnect)
        held.callback(self._listener.disconnect)
        self._mark = f"{_NAME}_db{self._server.db}"
        self._claim()
        held.callback(_give_back, url, self._mark)
        [listener, _] = _ask(
            self._listener, ("CLIENT", "ID"), ("SUBSCRIBE", "__redis__:invalidate")
        )
        _ask(self._server, ("CLIENT", "TRACKING", "ON", "REDIRECT", listener, "BCAST", "NOLOOP"))
        closing = threading.Event()
        keeper = threading.Thread(target=self._keep_alive, args=[closing], daemon=True)
        hooks.within(None, keeper.start)
        held.callback(keeper.join)
        held.callback(closing.set)
        fill()
        with self._looking():
            self._drop_cache()
            self._seeded, self.seed_state = dict(self._keys), str(self._total)
            self._dumps = dict(zip(self._keys, self._each("DUMP", self._keys), strict=True))
            self._written.clear()

    def state(self) -> str:
        with self._looking() as now:
            if self._expired:
                raise SandboxError(
                    f"The key {text_or_bytes(self._expired)!r} expired, as this process stood "
                    "still for all its time to live. Run again, or name it in ignore=."
                )
            if now - self._wound > 200:
                self._renew(list(self._deadlines), now)
                self._wound = _milliseconds(*_ask(self._server, ("TIME",)))
            if self._times is None:
                pairs = self._differences()
                self._times = "".join(
                    f" {k!r} {b.ttl}" for k, a, b in pairs if _ttl(a) != _ttl(b) and b
                )
            return f"{self._total}{self._times}"

    def changes(self) -> list[Change]:
        with self._looking():
            return [
                Change(str(text_or_bytes(key)), "ttl", before.ttl, after.ttl)
                if before and after and before.digest == after.digest
                else Change(str(text_or_bytes(key)), None, _shown(before), _shown(after))
                for key, before, after in self._differences()
            ]

    def restore(self) -> None:
        with self._looking() as now:
            self._drop_cache()
            self._each("DEL", self._written)
            commands = []
            for key in list(self._written):
                seeded = self._seeded.get(key)
                deadline = now + seeded.ttl * 1000 if seeded and seeded.ttl else 0
                commands += (
                    [("RESTORE", key, deadline, self._dumps[key], "ABSTTL")] if seeded else []
                )
                self._note(key, seeded, deadline)
            _ask(self._server, *commands)
            self._mark_as_ours()
            self._written.clear()
            self._expired = b""

    def _claim(self) -> None:
        """A function marks the database as a world's, as a key would show in the app's answers.

        Its name holds a digest of the keys. So what a killed process left can be told from anything
        that was put there since.
        """
        server, number = self._server, self._server.db
        [_, clients, size, info] = _ask(
            server, ("CLIENT", "SETNAME", self._mark), ("CLIENT", "LIST"), ("DBSIZE",), ("INFO",)
        )
        if re.search(rb"redis_version:[1-6]\.", info):
            raise SandboxError("RedisWorld needs Redis 7 or later, or Valkey. Upgrade the server.")
        if clients.count(f" name={self._mark} ".encode()) > 1:
            raise SandboxError(
                f"Another world is using Redis database {number}. End url= in another number, or "
                "leave it out to get a private server."
            )
        marks = str(_ask(server, ("FUNCTION", "LIST", "LIBRARYNAME", self._mark)))
        if size and self._mark in marks:
            self._read(*_ask(server, ("KEYS", "*")))
        if size and f"'{self._mark}_{self._total}'" not in marks:
            raise SandboxError(
                f"Redis database {number} holds keys that no world is known to have made, so it is "
                "left alone. End url= in the number of an empty one, or leave url= out."
            )
        if size:
            self._read(_ask(server, ("KEYS", "*"), ("FLUSHDB",))[0])
        self._mark_as_ours()

    def _mark_as_ours(self) -> None:
        code = f"redis.register_function('{self._mark}_{self._total}', function() end)"
        _ask(self._server, ("FUNCTION", "LOAD", "REPLACE", f"#!lua name={self._mark}\n{code}"))
        self._count += 1

    def _keep_alive(self, closing: threading.Event) -> None:
        with suppress(redis.RedisError):  # which the next look reports
            while not closing.wait(0.1):
                with self._looking():
                    pass

    @contextmanager
    def _looking(self) -> Iterator[int]:
        with self._lock:
            if self.lost:
                raise redis.ConnectionError("the connection broke")
            try:
                yield self._catch_up()
            except BaseException as error:  # after which commands and replies may not pair up
                self.lost = not isinstance(error, SandboxError)
                raise

    def _catch_up(self) -> int:
        """Read what was written, renew what is due, and give the server's time."""
        self._listener.send_command("PING")
        now, count = self._time_and_count()
        while (message := self._listener.read_response())[0] == b"message":
            self._stale.update(message[2] or self._keys)  # a flush names no key
        stale = self._stale | (self._streams if count != self._count else set())
        self._stale, self._count, total = set(), count, self._total
        ends = self._deadlines.items() if now >= self._due else ()
        self._expired = next((key for key, end in ends if end <= now), self._expired)
        self._read(stale)
        if now >= self._due:
            self._renew([key for key in self._deadlines if now >= self._due_of(key)], now)
        if self._total != total:
            self._mark_as_ours()
        return now

    def _time_and_count(self) -> tuple[int, int]:
        time, info = _ask(self._server, ("TIME",), ("INFO", "persistence"))
        return _milliseconds(time), int(info.partition(b"changes_since_last_save:")[2].split()[0])

    def _read(self, keys: Collection[bytes]) -> None:
        if cached := set(filter(self._ignores, keys)):
            if not self._cached:
                memory.memos.append(self._forget_cache)
            self._cached |= cached
        for batch in _batches([key for key in keys if key not in cached]):
            [found] = _ask(self._server, ("EVAL", _READ, len(batch), *batch))
            for key, (kind, left, deadline, items) in zip(batch, found, strict=True):
                ttl = None if left < 0 else math.ceil(left / 1000) or 1
                if deadline == self._deadlines.get(key):
                    ttl = self._keys[key].ttl
                value = _in_order(kind.decode(), items)
                exists = kind != b"none"
                self._note(
                    key, _Key(value, digest_of(key, value), ttl) if exists else None, deadline
                )

    def _note(self, key: bytes, new: _Key | None, deadline: int) -> None:
        self._written.add(key)
        self._streams.discard(key)
        self._deadlines.pop(key, None)
        self._total -= old.digest if (old := self._keys.pop(key, None)) else 0
        self._times = None if new != old else self._times
        if new:
            self._keys[key] = new
            self._total += new.digest
            self._streams |= {key} if new.value[0] == "stream" else set()
        if new and new.ttl:
            self._deadlines[key] = deadline
            self._due = min(self._due, self._due_of(key))

    def _due_of(self, key: bytes) -> int:
        """Late, since winding a key back breaks off a transaction that watches it."""
        return self._deadlines[key] - max((self._keys[key].ttl or 0) * 500, 900)

    def _renew(self, keys: list[bytes], now: int) -> None:
        for batch in _batches(keys):
            ends = {key: now + (self._keys[key].ttl or 0) * 1000 for key in batch}
            times = [time for key, end in ends.items() for time in (self._deadlines[key], end)]
            _ask(self._server, ("EVAL", _RENEW, len(batch), *batch, *times))
            self._deadlines |= ends
        if keys and self._time_and_count()[1] != self._count + len(keys):
            self._stale.update(keys)  # our own write hides another that came at the same moment
        self._count += len(keys)
        self._due = min(map(self._due_of, self._deadlines), default=math.inf)

    def _differences(self) -> list[tuple[bytes, _Key | None, _Key | None]]:
        sides = ((key, self._seeded.get(key), self._keys.get(key)) for key in sorted(self._written))
        return [each for each in sides if each[1] != each[2]]

    def _drop_cache(self) -> None:
        self._each("DEL", self._cached)
        self._cached.clear()

    def _forget_cache(self) -> None:
        """A run that only fills a cache leaves the world at its seed, so no reset follows."""
        with suppress(redis.RedisError), self._looking():
            self._drop_cache()

    def _each(self, command: str, keys: Collection[bytes]) -> list[Any]:
        return _ask(self._server, *((command, key) for key in keys))


def connect(url: str) -> Any:
    """A bare connection, as a client would hide a lost server by connecting again."""
    plain = {"protocol": 2, "decode_responses": False, "health_check_interval": 0}
    options = redis.connection.parse_url(url) | plain | {"socket_timeout": 30}
    connection = redis.ConnectionPool(**options).make_connection()
    connection.connect()
    return connection


def _ask(connection: Any, *commands: tuple[Any, ...]) -> list[Any]:
    connection.send_packed_command(connection.pack_commands(commands))
    return [connection.read_response() for _ in commands]


def _give_back(url: str, mark: str) -> None:
    with suppress(redis.RedisError), ExitStack() as stack:  # the server may be gone
        stack.callback((connection := connect(url)).disconnect)
        _ask(connection, ("FUNCTION", "DELETE", mark))  # which fails if the database is not ours
        _ask(connection, ("FLUSHDB",))


def _batches(keys: list[bytes]) -> Iterator[list[bytes]]:
    return (keys[at : at + _BATCH] for at in range(0, len(keys), _BATCH))


def _milliseconds(time: list[bytes]) -> int:
    return int(time[0]) * 1000 + int(time[1]) // 1000


def _ttl(key: _Key | None) -> int | None:
    return key.ttl if key else None


def digest_of(key: bytes, value: Value) -> int:
    return int.from_bytes(hashlib.sha256(portable(repr((key, value))).encode()).digest()[:16])


def _in_order(kind: str, items: list[Any]) -> Value:
    if kind == "hash":
        items = [item for pair in sorted(_pairs(items).items()) for item in pair]
    elif kind == "zset":  # versions spell a score differently
        items[1::2] = map(float, items[1::2])
    elif kind == "string" and items[0].startswith(b"HYLL"):  # PFCOUNT caches its answer there
        items = [items[0][:8] + items[0][16:]]
    return kind, sorted(items) if kind == "set" else items


def _pairs(items: list[Any]) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))


def _shown(key: _Key | None) -> Any:
    if key is None:
        return None
    kind, items = key.value
    if kind == "stream":
        return {_decoded(name): _pairs(_decoded(fields)) for name, fields in items}
    shape = {"list": list, "set": set, "hash": _pairs, "zset": _pairs}.get(kind)
    return shape(_decoded(items)) if shape else _decoded(items[0])


def _decoded(item: Any) -> Any:
    if isinstance(item, list):
        return list(map(_decoded, item))
    return text_or_bytes(item) if isinstance(item, bytes) else item
