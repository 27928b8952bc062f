"""A Redis database as a world."""

import os
import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

try:
    import redis
except ImportError as error:
    raise ImportError("RedisWorld needs redis-py: install tool-sandbox[redis].") from error

from sandbox import _clock
from sandbox._errors import SandboxError
from sandbox._watch import acts, hooks
from sandbox.worlds._function import SeedFunction
from sandbox.worlds._redis.keyspace import Keyspace, connect
from sandbox.worlds._redis.values import Value, digest_of, read_seed
from sandbox.worlds._seeded import SeededWorld
from sandbox.worlds._server import PrivateServer
from sandbox.worlds._shared import Place, temporary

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

    _errors = redis.RedisError

    def __init__(
        self,
        seed: Mapping[Any, Any] | str | os.PathLike[str] | Callable[[str], object] | None = None,
        url: str | None = None,
        *,
        ignore: str | Iterable[str] = (),
    ) -> None:
        if isinstance(seed, str) and "://" in seed:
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
        return [Path(self._options["path"]) if get("path") else address]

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
        return Keyspace(self.url, lambda: fill(self.url), self._globs, held)

    def _up(self) -> bool:
        with suppress(redis.ConnectionError), connect(self.url):
            return True
        return False

    def _fill(self, url: str) -> None:
        with redis.Redis.from_url(url) as client, client.pipeline(transaction=False) as pipeline:
            for key, (kind, items) in self._values.items():
                pipeline.execute_command(_ADD[kind], key, *items)
            pipeline.execute()

    @cached_property
    def _values(self) -> dict[bytes, Value]:
        return read_seed(self._seed, self._globs)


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
