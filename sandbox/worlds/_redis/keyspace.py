"""A seeded Redis database: hearing of its writes, keeping its keys alive, and putting it back."""

import math
import os
import re
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from typing import Any, NamedTuple

import redis

from sandbox._errors import SandboxError
from sandbox._protocols import Change
from sandbox._watch import hooks, memory
from sandbox.worlds._redis.values import Value, digest_of, in_order, is_ignored, shown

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
    ttl: int  # in whole seconds, as it was when it was set; 0 for none


_ABSENT = _Key(("none", []), 0, 0)


class Keyspace:
    """The server names each key that is written, so a look reads only those.

    Redis's clock can't be stopped. Instead each time to live is wound back: by a look, so that a
    call finds it as it was set, and by a thread, before it can run out.
    """

    def __init__(
        self, url: str, fill: Callable[[], object], globs: list[str], held: ExitStack
    ) -> None:
        self.lost, self._globs, self._lock = False, globs, threading.RLock()
        self._keys: dict[bytes, _Key] = {}
        self._total = 0  # of their digests
        self._written, self._cached = set[bytes](), set[bytes]()
        self._streams: set[bytes] = set()  # no word comes of a change to their groups
        self._count = b""  # of the server's writes
        self._deadlines: dict[bytes, int] = {}  # like every time here, in the server's milliseconds
        self._wound, self._due, self._expired = 0, math.inf, b""
        self._times: str | None = None  # how the times to live differ from the seed's
        self._server, self._listener = (held.enter_context(connect(url)) for _ in range(2))
        self._mark = f"tool_sandbox_db{self._server.db}"
        self._claim()
        held.callback(_give_back, url, self._mark)
        listener, _ = _ask(self._listener, ("CLIENT", "ID"), ("SUBSCRIBE", "__redis__:invalidate"))
        _ask(self._server, ("CLIENT", "TRACKING", "ON", "REDIRECT", listener, "BCAST"))
        closing = threading.Event()
        keeper = threading.Thread(target=self._keep_alive, args=[closing], daemon=True)
        hooks.within(None, keeper.start)
        held.callback(setattr, self, "lost", True)  # or a late look would connect again
        held.callback(keeper.join)
        held.callback(closing.set)
        fill()
        with self._looking():
            self._drop_cache()
            self._seeded, self.seed_state = dict(self._keys), str(self._total)
            dumps = _ask(self._server, *(("DUMP", key) for key in self._keys))
            self._dumps = dict(zip(self._keys, dumps, strict=True))
            self._written.clear()

    def state(self) -> str:
        with self._looking() as now:
            if self._expired:
                raise SandboxError(
                    f"The key {os.fsdecode(self._expired)!r} expired, as this process stood "
                    "still for all its time to live. Run again, or name it in ignore=."
                )
            if now - self._wound > 200:
                self._renew(list(islice(reversed(self._deadlines), _BATCH)), now)
                self._wound = now
            if self._times is None:
                moved = (each for each in self._differences() if each[1].ttl != each[2].ttl)
                self._times = "".join(f" {key!r} {after.ttl}" for key, _, after in moved)
            return f"{self._total}{self._times}"

    def changes(self) -> list[Change]:
        with self._looking():
            return [
                Change(os.fsdecode(key), "ttl", before.ttl or None, after.ttl or None)
                if before.digest == after.digest
                else Change(os.fsdecode(key), None, shown(before.value), shown(after.value))
                for key, before, after in self._differences()
            ]

    def restore(self) -> None:
        with self._looking():
            self._drop_cache()
            for batch in _batches(list(self._written)):
                seeded = (key for key in batch if key in self._seeded)
                again = (("RESTORE", k, self._seeded[k].ttl * 1000, self._dumps[k]) for k in seeded)
                _ask(self._server, ("DEL", *batch), *again)
                self._catch_up()
            self._written.clear()
            self._expired = b""

    def _claim(self) -> None:
        """A function marks the database as a world's, as a key would show in the app's answers.

        Its name holds a digest of the keys. So what a killed process left can be told from anything
        that was put there since.
        """
        server, mark = self._server, self._mark
        asks = ("CLIENT", "SETNAME", mark), ("CLIENT", "LIST"), ("DBSIZE",), ("INFO", "server")
        _, clients, size, info = _ask(server, *asks)
        if re.search(rb"redis_version:[1-6]\.", info):
            raise SandboxError("RedisWorld needs Redis 7 or later, or Valkey. Upgrade the server.")
        marks = str(_ask(server, ("FUNCTION", "LIST", "LIBRARYNAME", mark)))
        if size and mark in marks:
            self._read(*_ask(server, ("KEYS", "*")))
        in_use = clients.count(f" name={mark} ".encode()) > 1
        if in_use or (size and f"'{mark}_{self._total}'" not in marks):
            why = "Another world is using" if in_use else "No world is known to have filled"
            raise SandboxError(
                f"{why} Redis database {server.db}, so it is left alone. End url= in the number of "
                "an empty one, or leave url= out to get a private server."
            )
        if size:
            self._read(_ask(server, ("KEYS", "*"), ("FLUSHDB",))[0])
        self._mark_as_ours()

    def _mark_as_ours(self) -> None:
        code = f"redis.register_function('{self._mark}_{self._total}', function() end)"
        _ask(self._server, ("FUNCTION", "LOAD", "REPLACE", f"#!lua name={self._mark}\n{code}"))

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
        time, info = _ask(self._server, ("TIME",), ("INFO", "persistence"))
        now, total = int(time[0]) * 1000 + int(time[1]) // 1000, self._total
        count = info.partition(b"changes_since_last_save:")[2].split()[0]
        stale, self._count = set(self._streams if count != self._count else ()), count
        while (message := self._listener.read_response())[0] == b"message":
            stale.update(message[2] or self._keys)  # a flush names no key
        ends = self._deadlines.items() if now >= self._due else ()
        self._expired = next((key for key, end in ends if end <= now), self._expired)
        self._read(stale)
        if now >= self._due:
            for batch in _batches([key for key in self._deadlines if now >= self._due_of(key)]):
                self._renew(batch, now)
            self._due = min(map(self._due_of, self._deadlines), default=math.inf)
        if self._total != total:
            self._mark_as_ours()
        return now

    def _read(self, keys: Collection[bytes]) -> None:
        cached = {key for key in keys if is_ignored(key, self._globs)}
        if cached and not self._cached:
            memory.memos.append(self._forget_cache)
        self._cached |= cached
        for batch in _batches([key for key in keys if key not in cached]):
            [found] = _ask(self._server, ("EVAL", _READ, len(batch), *batch))
            for key, each in zip(batch, found, strict=True):
                self._note(key, *each)

    def _note(self, key: bytes, kind: bytes, left: int, deadline: int, items: list[Any]) -> None:
        old = self._keys.pop(key, _ABSENT)
        self._total, self._times = self._total - old.digest, None
        self._written.add(key)
        (self._streams.add if kind == b"stream" else self._streams.discard)(key)
        is_as_it_was = deadline == self._deadlines.pop(key, None)
        if kind != b"none":
            value = in_order(kind.decode(), items)
            ttl = old.ttl if is_as_it_was else 0 if left < 0 else math.ceil(left / 1000) or 1
            new = self._keys[key] = _Key(value, digest_of(key, value), ttl)
            self._total += new.digest
        if left >= 0:
            self._deadlines[key] = deadline
            self._due = min(self._due, self._due_of(key))

    def _due_of(self, key: bytes) -> int:
        """Late, since winding a key back breaks off a transaction that watches it."""
        return self._deadlines[key] - max(self._keys[key].ttl * 500, 900)

    def _renew(self, keys: list[bytes], now: int) -> None:
        if ends := {key: now + self._keys[key].ttl * 1000 for key in keys}:
            times = [time for key, end in ends.items() for time in (self._deadlines[key], end)]
            _ask(self._server, ("EVAL", _RENEW, len(keys), *keys, *times))
            self._deadlines |= ends

    def _differences(self) -> list[tuple[bytes, _Key, _Key]]:
        then, now = self._seeded, self._keys
        sides = ((key, then.get(key, _ABSENT), now.get(key, _ABSENT)) for key in self._written)
        return sorted(each for each in sides if each[1][1:] != each[2][1:])

    def _drop_cache(self) -> None:
        if self._cached:
            _ask(self._server, ("DEL", *self._cached))
            self._catch_up()
            self._cached.clear()

    def _forget_cache(self) -> None:
        """A run that only fills a cache leaves the world at its seed, so no reset follows."""
        with suppress(redis.RedisError), self._looking():
            self._drop_cache()


@contextmanager
def connect(url: str) -> Iterator[Any]:
    """A bare connection, as a client would hide a lost server by connecting again."""
    plain = {"protocol": 2, "decode_responses": False, "socket_timeout": 30}
    options = redis.connection.parse_url(url) | plain  # type: ignore[no-untyped-call]
    connection: Any = redis.ConnectionPool(
        **options | {"health_check_interval": 0}
    ).make_connection()
    try:
        connection.connect()
        yield connection
    finally:
        connection.disconnect()


def _ask(connection: Any, *commands: tuple[Any, ...]) -> list[Any]:
    connection.send_packed_command(connection.pack_commands(commands))
    return [connection.read_response() for _ in commands]


def _give_back(url: str, mark: str) -> None:
    with suppress(redis.RedisError), connect(url) as connection:  # the server may be gone
        _ask(connection, ("FUNCTION", "DELETE", mark))  # which fails if the database is not ours
        _ask(connection, ("FLUSHDB",))


def _batches(keys: list[bytes]) -> Iterator[list[bytes]]:
    return (keys[at : at + _BATCH] for at in range(0, len(keys), _BATCH))
