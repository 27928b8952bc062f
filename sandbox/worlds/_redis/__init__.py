"""A Redis database as a world."""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

try:
    import redis
except ImportError as error:
    raise ImportError("RedisWorld needs redis-py: install tool-sandbox[redis].") from error

from sandbox import _clock
from sandbox._errors import SandboxError
from sandbox._files import read_text
from sandbox._watch import acts, hooks
from sandbox.worlds._function import SeedFunction
from sandbox.worlds._redis.keyspace import Keyspace, Value, connect, digest_of
from sandbox.worlds._seeded import SeededWorld
from sandbox.worlds._server import PrivateServer
from sandbox.worlds._shared import Place, SeedError, check_seed_file, temporary

_START = """
echo "requirepass $SECRET" > redis.conf
"$PROGRAM" redis.conf --bind 127.0.0.1 --port "$PORT" --save "" --loglevel warning
"""
_ADD = {"string": "SET", "list": "RPUSH", "set": "SADD", "hash": "HSET"}


class RedisWorld(SeededWorld[Keyspace]):
    """A Redis database, which sees a write from any client. Nothing in it expires.

    `seed` is `{key: text, list, set or dict}`, a JSON file of that, or a function that fills the
    database at the URL that it is given. `url` names a database that is empty; with none, a
    private server is started. `ignore` has globs for cache keys, which are no part of the state.

    Nothing connects until first use. An app that connects on import needs a `reset()` before that.
    """

    def __init__(
        self,
        seed: Mapping[Any, Any] | str | os.PathLike[str] | Callable[[str], object] | None = None,
        url: str | None = None,
        *,
        ignore: str | Iterable[str] = (),
    ) -> None:
        if "://" in str(seed if isinstance(seed, str) else ""):
            raise TypeError("RedisWorld takes the seed first. Write RedisWorld(url=...).")
        if isinstance(seed, str | os.PathLike):
            seed = Path(seed).absolute()
        super().__init__(SeedFunction(seed) if callable(seed) else {} if seed is None else seed)
        self._private = None if url else PrivateServer("redis://:{SECRET}@127.0.0.1:{PORT}/0")
        self._url = self._private.url if self._private else str(url)
        self._globs = [ignore] if isinstance(ignore, str) else list(ignore)
        self._options = redis.ConnectionPool.from_url(self._url).connection_kwargs

    @property
    def url(self) -> str:
        """The database's URL, for the app's settings. It is known before anything starts."""
        return self._url

    def places(self) -> list[Place]:
        """The server and the database's number."""
        get = self._options.get
        address = get("host", "localhost"), get("port", 6379), str(get("db", 0))
        return [Path(get("path")) if get("path") else address]

    def _explain(self, error: Exception) -> str | None:
        return self._server_trouble(error) if isinstance(error, redis.RedisError) else None

    def _seed_state(self) -> str | None:
        if isinstance(self._seed, SeedFunction):
            return None
        return str(sum(map(digest_of, self._values, self._values.values())))

    def _open(self, held: ExitStack) -> Keyspace:
        self._seed_state()  # a bad seed starts nothing
        if self._private:
            folder = temporary("tool-sandbox-redis-")
            held.enter_context(self._private.running(_program(), _START, "KILL", self._up, folder))
        fill = self._seed if isinstance(self._seed, SeedFunction) else self._fill
        return Keyspace(self.url, lambda: fill(self.url), self._ignores, held)

    def _up(self) -> bool:
        with suppress(redis.ConnectionError):
            connect(self.url).disconnect()
            return True
        return False

    def _ignores(self, key: bytes) -> bool:
        return any(fnmatchcase(os.fsdecode(key), glob) for glob in self._globs)

    def _fill(self, url: str) -> None:
        with redis.Redis.from_url(url) as client, client.pipeline(transaction=False) as pipeline:
            for key, (kind, items) in self._values.items():
                pipeline.execute_command(_ADD[kind], key, *items)
            pipeline.execute()

    @cached_property
    def _values(self) -> dict[bytes, Value]:
        seed, where = self._seed, "The seed"
        if isinstance(seed, Path):
            check_seed_file(where := seed)
            try:
                seed = json.loads(read_text(seed, error=SeedError), parse_float=str)
            except json.JSONDecodeError as error:
                raise SeedError(f"{where}, line {error.lineno}: {error.msg} in JSON.") from None
        if not isinstance(seed, Mapping):
            raise SeedError(f"{where} holds a {type(seed).__name__}, and not keys with values.")
        values = {}
        for name, given in seed.items():
            try:
                [key], value = _encoded([name]), _value(given)
            except redis.DataError:
                raise SeedError(
                    f"{where} has at {name!r} what Redis can't hold. Give text, bytes or a number, "
                    "or a flat list, set or dict of those. For anything else, seed with a function."
                ) from None
            if value[1] and not self._ignores(key):  # Redis keeps no empty collection
                values[key] = value
        return values


def _value(given: Any) -> Value:
    if isinstance(given, Mapping):
        fields = dict(zip(_encoded(given), _encoded(given.values()), strict=True))
        return "hash", [item for pair in sorted(fields.items()) for item in pair]
    if isinstance(given, set | frozenset):
        return "set", sorted(set(_encoded(given)))
    if isinstance(given, list | tuple):
        return "list", list(_encoded(given))
    return "string", list(_encoded([given]))


def _encoded(items: Iterable[Any]) -> Iterator[bytes]:
    return map(redis.connection.Encoder("utf-8", "surrogateescape", False).encode, items)


def _program() -> Path:
    if found := shutil.which("redis-server") or shutil.which("valkey-server"):
        return Path(found).absolute()
    raise SandboxError(
        "RedisWorld found no redis-server or valkey-server. Install one (apt install redis-server, "
        "or brew install redis), or pass the url= of a running server. Replay needs neither."
    )


@acts.hooks.on("redis.connection", "PythonRespSerializer.pack", "HiredisRespSerializer.pack")
@acts.hooks.on("redis.asyncio.connection", "AbstractConnection.pack_command")
def _pack(real: hooks.Real, packer: object, /, *given: Any) -> Any:
    """The server's clock runs on, so a deadline by the pinned one becomes a time to live."""
    words = list(given)
    first = {"EXPIREAT": 0, "PEXPIREAT": 0, "GETEX": 2, "SET": 3}.get(words[0])
    if first is not None and _clock.current() and hooks.current.get():
        for at in range(first, len(words) - 1) if first else [0]:
            if words[at] in ("EXPIREAT", "PEXPIREAT", "EXAT", "PXAT"):
                place = at + 1 if at else 2
                left = int(words[place]) * (1 if words[at][0] == "P" else 1000) - time.time() * 1000
                relative, absolute = ("PX", "PXAT") if at else ("PEXPIRE", "PEXPIREAT")
                words[at], words[place] = relative if left >= 1 else absolute, max(int(left), 1)
    return real(packer, *words)
