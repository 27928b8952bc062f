"""Watching a real call for effects outside its world."""

import os
import re
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import msgspec

from sandbox._calls import Reach
from sandbox._errors import SandboxError
from sandbox._watch import commands, ids, inner, native, sockets, workers
from sandbox._watch.hooks import callers, current, within
from sandbox._watch.scope import Muted, Scope, unwatched

if TYPE_CHECKING:
    from asyncio import Task

__tracebackhide__ = True

LINGER = 10  # seconds for which work that a call left running is still watched

# What these modules do is no effect of the tool's. Tracers also wrap the app's own requests, so
# only the part of each that ships its reports is named.
_QUIET = re.compile(
    r"(?:_frozen_importlib\w*|importlib\._bootstrap\w*|platform|uuid|ctypes\.util|filelock"
    r"|logging|loguru\._handler|structlog\._output|sandbox\.(?:worlds|_files)"
    r"|sentry_sdk\.(?:transport|worker|client)|bugsnag\.delivery|honeybadger\.connection"
    r"|rollbar\.lib\.transport|opentelemetry\.(?:exporter|sdk\.\w+\.export)|posthog\.request"
    r"|statsd\.client\.(?:udp|stream)|datadog\.dogstatsd\.base|prometheus_client\.exposition"
    r"|ddtrace\.internal\.(?:writer|telemetry)|sentry_sdk\.utils"
    r"|langsmith\.(?:env|_internal\._background_thread)"
    r"|agents\.tracing\.processors)(?:\.|$)"
)
# These put work on queues of their own: for a job that we follow, a pool, a stream or a report.
_OWN_QUEUES = re.compile(
    r"(?:concurrent|multiprocessing\.pool|aiosqlite|anyio\._backends|urllib3|sqlalchemy|psycopg_pool"
    r"|asyncpg|redis|httpx2?|httpcore2?|starlette|langgraph|langchain_core|langsmith|langfuse|agents"
    r"|pydantic_ai|posthog|opentelemetry|sentry_sdk|ddtrace|loguru|mlflow)(?:\.|$)"
)
_QUEUES = re.compile(r"(?:queue|asyncio|multiprocessing\.queues|anyio\.streams)(?:\.|$)")
# No frame beyond these is the tool's, or the seed's.
_CALLER = re.compile(r"sandbox\._core|sandbox\.worlds\._function|asyncio\.events")
_STREAMS = re.compile(r"/dev/(?:null|tty|std\w+|fd/\d+)|/proc/self/.*")
_REQUEST = re.compile(rb"([A-Z]+) (/[^?\s]*)\S* HTTP/1")
_REDIS = re.compile(r"redis(?:\.asyncio)?\.connection")
_GIT_DATES = ("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE")
_STRAY = 64  # bytes, which native code may write to wake a thread
_WEB = Reach("process", "a program that uses the web")
_PROXIES = ("http_proxy", "https_proxy", "all_proxy")
_SAFE_METHODS = {"GET", "HEAD", "OPTIONS", "CONNECT"}


class Watch(msgspec.Struct):
    """What one real call does outside its world, with the threads and tasks that it starts.

    `refuse(call, reach)` is asked before each such act, and an error from it is raised in its
    place. Work that the call leaves running goes on asking for a while, until the sandbox exits.
    """

    call: Any
    refuse: Callable[[Any, Reach], SandboxError | None]
    world_places: Callable[[], Iterable[Any]]
    guarded: bool  # it is to have no effect, so not even what is trusted may send anything
    reached: list[Reach] = []  # the effects that happened, each once; no reads
    now: float | None = None  # where the clock is pinned
    refused: SandboxError | None = None  # the first, which the tool may have swallowed
    jobs: list[Callable[[], bool]] = []  # each tells whether a thread's work is done
    tasks: list["Task[Any]"] = []
    until: float | None = None  # once the call has ended, when its work is left alone
    folders: dict[int, Path] = {}  # by file descriptor, for `dir_fd=`
    passed: set[object] = set()  # files' names, descriptors and processes: its own, or let through
    scratch_databases: set[int] = set()  # the ids of connections that the call opened
    sets_session: bool = False  # it changed a setting of a connection from before it
    inboxes: dict[int, tuple[Any, int]] = {}  # of the app's workers, as the call found them
    timers: dict[Callable[[], bool], Callable[[], object]] = {}  # whether each is done; its cancel
    muting: bool = False  # it stands in for the watch inside a log handler of a guarded call
    route: Any = None  # of its requests, if they are recorded or broken
    _undo: ExitStack | None = None
    _created: dict[Path, Reach] = {}  # scratch files, unless they outlast the call
    _log_folders: set[Path] = set()  # no effect, though they may be new
    _queues: tuple[WeakSet[Any], WeakSet[Any]] | None = None  # put on; taken from
    _found_places: list[Any] | None = None

    def __post_init__(self) -> None:
        if self.call and not self.muting and (inboxes := workers.inboxes()) and not self._trusting:
            self.inboxes = inboxes

    def is_busy(self, *, tasks: bool = True) -> bool:
        """Whether a thread, job or task that the call started is still at work."""
        in_tasks = tasks and not all(task.done() for task in self.tasks)
        return in_tasks or not all(done() for done in self.jobs)

    @property
    def is_over(self) -> bool:
        return self.until is not None and time.monotonic() >= self.until

    def settle(self, *, undo: bool = True) -> bool:
        """Judge what can be judged only at the end, and tell whether work is left running.

        `undo` removes a new file that is refused.
        """
        if self._undo:
            self._undo.close()
        if self._created:
            unwatched(self._settle_files, undo)
        if self._queues or self.inboxes or self.timers:
            self._settle_work()
        busy = bool(self.jobs or self.tasks) and self.is_busy()
        self.until = time.monotonic() + LINGER if busy else 0
        return busy

    def release(self, *, repeat: bool) -> None:
        """The sandbox exits. From now on, the work that the call left running is the app's own."""
        if not self.is_busy():
            self.settle(undo=repeat)
        self.until = 0

    def imported(self) -> None:
        """The call has loaded a module, which may be the first native one to do its own I/O."""
        native.thread.untold += 1
        if native.talkers and self.until is None and not inner.is_on():
            self._until_settled().enter_context(inner.profiled())

    def enter(self, package: str) -> None:
        if (reach := Reach("native", package)) not in self.reached:
            self._reach(reach)

    def wrote_natively(self, size: int) -> None:
        """There is no telling where, so a scratch file or a folder of the world's explains it."""
        if size > _STRAY and not (self._created or any(isinstance(p, Path) for p in self._places)):
            with suppress(SandboxError):
                self._reach(Reach("file", "a file, from native code"))

    def write_to(self, descriptor: int) -> None:
        """By number, so it may be a pipe to a process that was started before the call."""
        if descriptor in self.passed or descriptor in _printed_to() or is_quiet():
            return
        with suppress(OSError):
            mode, path = os.fstat(descriptor).st_mode, resolved(f"/proc/self/fd/{descriptor}")
            if stat.S_ISREG(mode) and os.path.lexists(path):  # which only Linux tells
                self.change(path)
            elif stat.S_ISREG(mode):
                self._reach(Reach("file", "a file that was open before the call"))
            elif (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)) and not self._trusting:
                self._reach(Reach("queue", "pipe"))
        self.passed.add(descriptor)

    def send(self, send: sockets.Send) -> None:
        is_read_elsewhere = any(module.startswith("asyncpg.") for module, _ in callers())
        if send.protocol == "socket" and (self._trusting or is_read_elsewhere):
            return
        if command := commands.mongo(send.data):
            database, reads = command
            if not self.serves(send.address, database):
                self._reach(Reach("database", send.host, reads), send.data)
        elif not self.serves(send.address, _redis_database()):
            reads = send.method in _SAFE_METHODS or commands.is_redis_read(send.data)
            self._reach(Reach(send.protocol, send.host, reads), send.data)
        elif request := _REQUEST.match(send.data):
            self.asks(request[1].decode(), request[2].decode("latin-1"))

    def asks(self, method: str, path: str) -> None:
        """A sweep can break this request, as it goes to a world."""
        if self.call:
            self.call.noted().requests.append(f"{method} {path}")

    def query(self, host: str, port: int, database: str | None, sql: str, data: object) -> None:
        if not self._trusting and not self.serves((host, port), database):
            self._reach(Reach("database", sockets.host_name(host), not commands.writes(sql)), data)

    def start(self, words: list[str], folder: str, env: Mapping[Any, Any]) -> dict[str, str]:
        """Gives variables: the time for git, and those that keep a guarded process off the web."""
        added = {}
        for program, places in commands.programs(words, folder):
            inside = any(self.holds(resolved(place)) for place in places)
            if inside and self.now is not None:
                added = {name: f"@{int(self.now)} +0000" for name in _GIT_DATES if name not in env}
            if self._trusting:
                outside = bool(commands.MAIL_AND_WEB.fullmatch(program))
            else:
                outside = not inside or bool(commands.NETWORK.fullmatch(program))
            if outside:
                self._reach(Reach("process", program), words)
        if not self.guarded or self.muting or self.until is not None or is_quiet():
            return added
        harmless = self.call.tool.repeatable or self.call.only_reads
        return added if harmless else added | self._dead_proxy()

    def _dead_proxy(self) -> dict[str, str]:
        """It hangs up on whoever connects, and the call is stopped for that."""
        import socketserver

        def hang_up(*_: object) -> Any:
            with suppress(SandboxError):
                self._reach(_WEB)

        server = self._until_settled().enter_context(
            socketserver.TCPServer(("127.0.0.1", 0), hang_up)
        )
        thread = threading.Thread(target=server.serve_forever, args=(0.002,))
        within(None, thread.start)
        self._until_settled().callback(thread.join)
        self._until_settled().callback(server.shutdown)
        own = ",".join(f"{place[0]}:{place[1]}" for place in self._places if type(place) is tuple)
        proxies = dict.fromkeys(_PROXIES, f"http://127.0.0.1:{server.server_address[1]}")
        proxies |= {"no_proxy": own, "node_use_env_proxy": "1"}
        return proxies | {name.upper(): value for name, value in proxies.items()}

    def _until_settled(self) -> ExitStack:
        self._undo = self._undo or ExitStack()
        return self._undo

    def change(
        self, path: Path, *, creates: bool = False, follows: bool = False, data: object = b""
    ) -> None:
        """A file is about to be written or removed. `follows` tells whether through a link."""
        tell(path, writes=True)
        if self.muting or _STREAMS.fullmatch(str(path)):
            return
        path = resolved(path) if follows else _entry(path)
        if self.holds(path):
            return
        if scratch := self._scratch(path):
            if creates and is_quiet():
                self._log_folders.update(path.parents)
            else:
                self._created.setdefault(path, scratch)
        elif os.path.lexists(path):
            self._reach(Reach("file", _file_name(path)), data)
        elif creates and not is_quiet():
            self._created[path] = Reach("file", _file_name(path))

    def move(self, source: Path, target: Path) -> None:
        self.change(source)
        self.change(target, creates=True)
        if not self._scratch(_entry(source)):  # it is no new file, and must not be removed as one
            reach = self._created.pop(_entry(target), None)
            if reach and not self._scratch(_entry(target)):
                self._reach(reach)

    def use(self, connection: object, sql: str) -> bool:
        """Tells whether the statement sets something on a connection that outlasts the call."""
        sets = id(connection) not in self.scratch_databases and commands.sets_session(sql)
        self.sets_session |= sets
        return sets

    def change_memory(self, connection: object) -> None:
        if not self._trusting and id(connection) not in self.scratch_databases:
            self._reach(Reach("file", "an SQLite database in memory"))

    def use_queue(self, queue: object, *, takes: bool) -> None:
        if self.muting and not takes:
            raise Muted
        if takes or not (self._trusting or _is_own_queue() or is_quiet()):
            self._queues = self._queues or (WeakSet(), WeakSet())
            self._queues[takes].add(queue)

    def add_to(self, container: object) -> None:
        if id(container) in self.inboxes:
            self._reach(Reach("queue", type(container).__name__))

    def _reach(self, reach: Reach, data: object = b"") -> None:
        if self.muting and not reach.read:
            raise Muted
        if self.is_over or is_quiet():
            return
        error = unwatched(self.refuse, self.call, reach)
        if error := error or (None if reach.read else ids.leaving(data, str(reach))):
            self.refused = self.refused or error
            raise error
        if not reach.read and reach not in self.reached:
            self.reached.append(reach)

    def _settle_files(self, undo: bool) -> None:
        """Only now is a new file known to be more than scratch."""
        created, self._created = self._created, {}
        for path, reach in sorted(created.items(), reverse=True):  # a folder's files before it
            try:
                if os.path.lexists(path) and path not in self._log_folders:
                    self._reach(reach)
            except SandboxError:
                if undo:
                    with suppress(OSError):
                        path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()

    def _settle_work(self) -> None:
        """A queue that outlasts the call feeds a worker, unless the call also takes from it."""
        fed, taken = self._queues or ((), ())
        queues = [queue for queue in fed if queue not in taken]
        queues += [inbox for inbox, size in self.inboxes.values() if len(inbox) > size]
        pending = [
            cancel for done, cancel in dict(self.timers).items() if not (self.reached or done())
        ]
        self.inboxes, self.timers = {}, {}
        try:
            for name in [type(queue).__name__ for queue in queues] + ["timer"] * len(pending):
                self._reach(Reach("queue", name))
        except SandboxError:
            for cancel in pending:
                cancel()

    def _scratch(self, path: Path) -> Reach | None:
        """How the call made this file, or a folder above it."""
        return next(filter(None, map(self._created.get, (path, *path.parents))), None)

    @property
    def _places(self) -> list[Any]:
        """Folders and servers. None stands for a world that does not tell, and so is trusted."""
        if self._found_places is None:
            told = unwatched(lambda: list(self.world_places()))
            self._found_places = [
                resolved(p) if isinstance(p, str | os.PathLike) else p for p in told
            ]
        return self._found_places

    @property
    def _trusting(self) -> bool:
        return None in self._places

    def holds(self, path: Path) -> bool:
        return any(isinstance(p, Path) and path.is_relative_to(p) for p in self._places)

    def serves(self, address: tuple[str, int] | str, database: str | None = None) -> bool:
        host, port = host_and_port(address)
        return (host.startswith("/") and self.holds(resolved(host))) or any(
            place[1] == port
            and (database is None or place[2:] in ((), (database,)))
            and not _addresses(place[0]).isdisjoint(_addresses(host))
            for place in self._places
            if isinstance(place, tuple)
        )


def files_of(fingerprint: Callable[[], object]) -> list[Path]:
    """Those that it reads, which are the world's though it does not say where it lives."""
    found: list[Path] = []
    watch = Watch(None, lambda *_: None, lambda: [None], guarded=False)
    within(Scope(None, None, watch, files=lambda path, _: found.append(path)), fingerprint)
    return found


def tell(path: Path, *, writes: bool) -> None:
    if (scope := current.get()) and scope.files:
        unwatched(scope.files, path, writes)


def _redis_database() -> str | None:
    frames = (frame for module, frame in callers() if _REDIS.fullmatch(module))
    return next((str(f.f_locals["self"].db) for f in frames if "send" in f.f_code.co_name), None)


def _is_own_queue() -> bool:
    modules = [module for module, _ in callers() if not _QUEUES.match(module)]
    # A wrapped MCP session is the tool itself, so its server is trusted as a world's is.
    user = next((each for each in modules if not each.startswith(("mcp.", "anyio."))), "")
    is_wrapped = user.startswith(("sandbox._adapters", "sandbox._mcp"))
    return is_wrapped or not modules or bool(_OWN_QUEUES.match(modules[0]))


def _printed_to() -> set[int]:
    found = {1, 2}
    for stream in sys.stdout, sys.stderr:
        with suppress(Exception):  # it may be no file
            found.add(stream.fileno())
    return found


def is_quiet() -> bool:
    for module, _ in callers():
        if _CALLER.match(module):
            break
        if _QUIET.match(module):
            return True
    return False


def host_and_port(address: tuple[str, int] | str) -> tuple[str, int]:
    """PostgreSQL's Unix socket is named by its folder and port."""
    if not isinstance(address, str):
        return address
    folder, _, number = address.rpartition("/.s.PGSQL.")
    return (folder, int(number)) if folder and number.isdigit() else (address, 0)


def resolved(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(path))


def _entry(path: Path) -> Path:
    return resolved(path.parent) / path.name


def _file_name(path: Path) -> str:
    if any(module == "tempfile" for module, _ in callers()):
        return "a temporary file"
    words = re.split(r"([\W_]+)", path.stem)
    stem = "".join("*" if any(map(str.isdigit, word)) else word for word in words)
    return re.sub(r"\*[\W_]*\*", "*", stem) + path.suffix


@cache
def _addresses(host: str) -> set[str]:
    name = sockets.host_name(host)
    if name != "localhost":
        import socket

        with suppress(OSError):
            return {name, *(str(found[4][0]) for found in socket.getaddrinfo(host, None))}
    return {name}
