"""Watching a real call for effects outside its world."""

import gc
import os
import re
import sys
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import msgspec

from sandbox._calls import Reach
from sandbox._errors import SandboxError
from sandbox._watch import commands, ids, sockets
from sandbox._watch.hooks import Hooks, Real, callers, current
from sandbox._watch.scope import by_library, unwatched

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
    r"|ddtrace\.internal\.(?:writer|telemetry)|langsmith\._internal\._background_thread"
    r"|agents\.tracing\.processors)(?:\.|$)"
)
_CALLER = re.compile(r"sandbox\._core|asyncio\.events")  # no frame beyond these is the tool's
_STREAMS = re.compile(r"/dev/(?:null|tty|std\w+|fd/\d+)|/proc/self/.*")
_SAFE_METHODS = {"GET", "HEAD", "OPTIONS", "CONNECT"}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_SQL = ("query", "statement", "sql")  # what the drivers name that argument

# By a world's file, how to make a connection whose clock and random numbers repeat.
sqlite_factories: dict[Path, Real] = {}


class Watch(msgspec.Struct):
    """What one real call does outside its world, with the threads and tasks that it starts.

    `refuse(call, reach)` is asked before each such act, and an error from it is raised in its
    place. Work that the call leaves running goes on asking for a while, until the sandbox exits.
    """

    call: Any
    refuse: Callable[[Any, Reach], SandboxError | None]
    world_places: Callable[[], Iterable[Any]]
    reached: list[Reach] = []  # the effects that happened, each once; no reads
    refused: SandboxError | None = None  # the first, which the tool may have swallowed
    jobs: list[Callable[[], bool]] = []  # each tells whether a thread's work is done
    tasks: list["Task[Any]"] = []
    until: float | None = None  # once the call has ended, when its work is left alone
    folders: dict[int, Path] = {}  # by file descriptor, for `dir_fd=`
    written: set[object] = set()  # the names of open files that were let through
    scratch_databases: set[int] = set()  # the ids of connections that the call opened
    sets_session: bool = False  # it changed a setting of a connection from before it
    _created: dict[Path, Reach] = {}  # scratch files, unless they outlast the call
    _log_folders: set[Path] = set()  # no effect, though they may be new
    _queues: tuple[WeakSet[Any], WeakSet[Any]] | None = None  # put on; taken from
    _found_places: list[Any] | None = None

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
        if self._created:
            unwatched(self._settle_files, undo)
        if self._queues:
            self._settle_queues()
        busy = bool(self.jobs or self.tasks) and self.is_busy()
        self.until = time.monotonic() + LINGER if busy else 0
        return busy

    def release(self, *, repeat: bool) -> None:
        """The sandbox exits. From now on, the work that the call left running is the app's own."""
        if not self.is_busy():
            self.settle(undo=repeat)
        self.until = 0

    def send(self, send: sockets.Send) -> None:
        if send.protocol == "socket" and self._trusting:
            return
        if command := commands.mongo(send.data):
            database, reads = command
            if not self._serves(send.address, database):
                self._reach(Reach("database", send.host, reads), send.data)
        elif not self._serves(send.address):
            self._reach(Reach(send.protocol, send.host, send.method in _SAFE_METHODS), send.data)

    def query(self, host: str, port: int, database: str, sql: str, data: object) -> None:
        if not self._trusting and not self._serves((host, port), database):
            self._reach(Reach("database", sockets.host_name(host), not commands.writes(sql)), data)

    def start(self, words: list[str], folder: str) -> None:
        for program, places in commands.programs(words, folder):
            if self._trusting:
                outside = bool(commands.MAIL_AND_WEB.fullmatch(program))
            else:
                inside = any(self.holds(_real(place)) for place in places)
                outside = not inside or bool(commands.NETWORK.fullmatch(program))
            if outside:
                self._reach(Reach("process", program), words)

    def change(
        self, path: Path, *, creates: bool = False, follows: bool = False, data: object = b""
    ) -> None:
        """A file is about to be written or removed. `follows` tells whether through a link."""
        _tell(path, writes=True)
        if self._trusting or _STREAMS.fullmatch(str(path)):
            return
        path = _real(path) if follows else _entry(path)
        if self.holds(path):
            return
        if scratch := self._scratch(path):
            if creates and _is_quiet():
                self._log_folders.update(path.parents)
            else:
                self._created.setdefault(path, scratch)
        elif os.path.lexists(path):
            self._reach(Reach("file", _file_name(path)), data)
        elif creates and not _is_quiet():
            self._created[path] = Reach("file", _file_name(path))

    def move(self, source: Path, target: Path) -> None:
        self.change(source)
        self.change(target, creates=True)
        if not self._scratch(_entry(source)):  # it is no new file, and must not be removed as one
            reach = self._created.pop(_entry(target), None)
            if reach and not self._scratch(_entry(target)):
                self._reach(reach)

    def use(self, connection: object, sql: str) -> None:
        if id(connection) not in self.scratch_databases and commands.sets_session(sql):
            self.sets_session = True

    def change_memory(self, connection: object) -> None:
        if not self._trusting and id(connection) not in self.scratch_databases:
            self._reach(Reach("file", "an SQLite database in memory"))

    def use_queue(self, queue: object, *, takes: bool) -> None:
        if takes or not (self._trusting or by_library() or _is_quiet()):
            self._queues = self._queues or (WeakSet(), WeakSet())
            self._queues[takes].add(queue)

    def _reach(self, reach: Reach, data: object = b"") -> None:
        if self.is_over or _is_quiet():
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

    def _settle_queues(self) -> None:
        """A queue that outlasts the call feeds a worker, unless the call also takes from it."""
        fed, taken = self._queues or ((), ())
        for queue in fed:
            if queue not in taken:
                with suppress(SandboxError):
                    self._reach(Reach("queue", type(queue).__name__))

    def _scratch(self, path: Path) -> Reach | None:
        """How the call made this file, or a folder above it."""
        return next(filter(None, map(self._created.get, (path, *path.parents))), None)

    @property
    def _places(self) -> list[Any]:
        """Folders and servers. None stands for a world that does not tell, and so is trusted."""
        if self._found_places is None:
            told = unwatched(lambda: list(self.world_places()))
            self._found_places = [_real(p) if isinstance(p, str | os.PathLike) else p for p in told]
        return self._found_places

    @property
    def _trusting(self) -> bool:
        return None in self._places

    def holds(self, path: Path) -> bool:
        return any(isinstance(p, Path) and path.is_relative_to(p) for p in self._places)

    def _serves(self, address: tuple[str, int] | str, database: str | None = None) -> bool:
        host, port = _host_and_port(address)
        return (host.startswith("/") and self.holds(_real(host))) or any(
            place[1] == port
            and (database is None or place[2:] in ((), (database,)))
            and not _addresses(place[0]).isdisjoint(_addresses(host))
            for place in self._places
            if isinstance(place, tuple)
        )


def _tell(path: Path, *, writes: bool) -> None:
    if (scope := current.get()) and scope.files:
        unwatched(scope.files, path, writes)


def _is_quiet() -> bool:
    for module, _ in callers():
        if _CALLER.match(module):
            break
        if _QUIET.match(module):
            return True
    return False


def _host_and_port(address: tuple[str, int] | str) -> tuple[str, int]:
    """PostgreSQL's Unix socket is named by its folder and port."""
    if not isinstance(address, str):
        return address
    folder, _, number = address.rpartition("/.s.PGSQL.")
    return (folder, int(number)) if folder and number.isdigit() else (address, 0)


def _real(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(path))


def _entry(path: Path) -> Path:
    return _real(path.parent) / path.name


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


# The functions through which Python code has effects. Each reports to the watch of its caller.

hooks = Hooks()


def _watching() -> Watch | None:
    watch = (scope := current.get()) and scope.watch
    return watch if watch and not watch.is_over else None


@hooks.on("logging", "Logger.callHandlers")
def _log(real: Real, /, *args: Any, **kwargs: Any) -> Any:
    """A handler may pass its work to a thread, whose frames would not show that it is logging."""
    return unwatched(real, *args, **kwargs)


# Files


def _path(watch: Watch, file: Any, dir_fd: int | None = None) -> Path | None:
    if not isinstance(file, str | bytes | os.PathLike):
        return None  # a descriptor was judged when it was opened
    return watch.folders.get(-1 if dir_fd is None else dir_fd, Path()) / os.fsdecode(file)


@hooks.on("builtins", "open")
@hooks.on("io", "open")
@hooks.on("tarfile", "bltn_open")
@hooks.on("bz2", "_builtin_open")
def _open(real: Real, /, file: Any, *args: Any, **kwargs: Any) -> Any:
    mode = args[0] if args else kwargs.get("mode", "r")
    # An opener says for itself what it opens, through os.open.
    writing = isinstance(mode, str) and mode.strip("rbt") and not kwargs.get("opener")
    if (watch := _watching()) and (path := _path(watch, file)):
        if writing:
            watch.change(path, creates=True, follows=True)
        else:
            _tell(path, writes=False)
    return real(file, *args, **kwargs)


@hooks.on("io", "TextIOWrapper.write", "BufferedWriter.write", "BufferedRandom.write")
def _write(real: Real, file: Any, data: Any, /) -> Any:
    """The file may have been opened before the call, as a ledger that an app keeps open is."""
    watch = _watching()
    name = watch and getattr(file, "name", None)
    if watch and isinstance(name, str | os.PathLike) and name not in watch.written:
        streams = (getattr(stream, "name", None) for stream in (sys.stdout, sys.stderr))
        if name not in streams and not _is_quiet():
            watch.change(Path(name), follows=True)
        watch.written.add(name)
    return real(file, data)


@hooks.on("os", "open")
def _os_open(real: Real, /, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
    watch = _watching()
    if not watch or not (found := _path(watch, path, kwargs.get("dir_fd"))):
        return real(path, flags, *args, **kwargs)
    if flags & _WRITING and not os.path.isdir(found):  # noqa: PTH112  (it never raises)
        watch.change(found, creates=True, follows=True)
    else:
        _tell(found, writes=False)
    descriptor = real(path, flags, *args, **kwargs)
    watch.folders[descriptor] = found
    return descriptor


@hooks.on("os", "remove", "unlink", "rmdir", "truncate", "chmod")
def _alter(real: Real, /, path: Any, *args: Any, **kwargs: Any) -> Any:
    if (watch := _watching()) and (found := _path(watch, path, kwargs.get("dir_fd"))):
        watch.change(found, follows=bool(args))
    return real(path, *args, **kwargs)


@hooks.on("os", "mkdir")
def _mkdir(real: Real, /, path: Any, *args: Any, **kwargs: Any) -> Any:
    watch = _watching()
    if watch and (found := _path(watch, path, kwargs.get("dir_fd"))) and not os.path.lexists(found):
        watch.change(found, creates=True)
    return real(path, *args, **kwargs)


@hooks.on("os", "link", "symlink")
def _link(real: Real, /, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
    dir_fd = kwargs.get("dir_fd", kwargs.get("dst_dir_fd"))
    if (watch := _watching()) and (target := _path(watch, dst, dir_fd)):
        watch.change(target, creates=True)
    return real(src, dst, *args, **kwargs)


@hooks.on("os", "rename", "replace")
def _rename(real: Real, /, src: Any, dst: Any, **kwargs: Any) -> Any:
    if watch := _watching():
        source = _path(watch, src, kwargs.get("src_dir_fd"))
        if source and (target := _path(watch, dst, kwargs.get("dst_dir_fd"))):
            watch.move(source, target)
    return real(src, dst, **kwargs)


# Processes


@hooks.on("subprocess", "Popen.__init__")
def _popen(real: Real, process: Any, /, args: Any, *rest: Any, **options: Any) -> Any:
    if watch := _watching():
        single = isinstance(args, str | bytes | os.PathLike)
        args = args if single or isinstance(args, list | tuple) else list(args)
        words = list(map(os.fsdecode, [args] if single else args))
        shell = ["sh", "-c"] if options.get("shell") else []
        watch.start(shell + words, os.fsdecode(options.get("cwd") or "."))
    return unwatched(real, process, args, *rest, **options)


@hooks.on("os", "system")
def _system(real: Real, /, command: Any) -> Any:
    if watch := _watching():
        watch.start(["sh", "-c", os.fsdecode(command)], ".")
    return real(command)


@hooks.on("os", "posix_spawn", "posix_spawnp")
def _spawn(real: Real, path: Any, argv: Any, /, *args: Any, **kwargs: Any) -> Any:
    if watch := _watching():
        watch.start(list(map(os.fsdecode, [path, *argv[1:]])), ".")
    return real(path, argv, *args, **kwargs)


@hooks.on("os", "fork", "forkpty")
@hooks.on("multiprocessing.process", "BaseProcess.start")
def _fork(real: Real, /, *args: Any) -> Any:
    if watch := _watching():
        watch.start(["python"], ".")
    return unwatched(real, *args)


# Queues, whose workers were started before the call


@hooks.on("queue", "Queue.put", "SimpleQueue.put", "SimpleQueue.put_nowait")
@hooks.on("asyncio.queues", "Queue.put_nowait")
@hooks.on("multiprocessing.queues", "Queue.put", "JoinableQueue.put", "SimpleQueue.put")
def _put(real: Real, queue: object, /, *args: Any, **kwargs: Any) -> Any:
    if watch := _watching():
        watch.use_queue(queue, takes=False)
    return real(queue, *args, **kwargs)


@hooks.on("queue", "Queue.get", "SimpleQueue.get", "SimpleQueue.get_nowait")
@hooks.on("asyncio.queues", "Queue.get_nowait")
def _take(real: Real, queue: object, /, *args: Any, **kwargs: Any) -> Any:
    if watch := _watching():
        watch.use_queue(queue, takes=True)
    return real(queue, *args, **kwargs)


# Databases, whose drivers reach the disk and the network from C


@hooks.on("sqlite3", "connect")
@hooks.on("sqlite3.dbapi2", "connect")
def _connect(real: Real, /, database: Any, *args: Any, **kwargs: Any) -> Any:
    watch = _watching()
    path = watch and not kwargs.get("uri") and _path(watch, database)
    if watch and path and str(path) != ":memory:" and not os.path.lexists(path):
        watch.change(path, creates=True, follows=True)
    if watch and path and (factory := sqlite_factories.get(path)) and watch.holds(_real(path)):
        kwargs = kwargs if args[4:] else {"factory": factory} | kwargs
    connection = real(database, *args, **kwargs)
    if watch:
        watch.scratch_databases.add(id(connection))
    return connection


@hooks.on("sqlite3", "Connection.execute", "Connection.executemany", "Connection.executescript")
@hooks.on("sqlite3", "Cursor.execute", "Cursor.executemany", "Cursor.executescript")
def _sqlite(real: Real, owner: Any, sql: Any, /, *args: Any) -> Any:
    if (watch := _watching()) and isinstance(sql, str):
        connection = getattr(owner, "connection", owner)
        watch.use(connection, sql)
        if not type(connection).__module__.startswith("sandbox.") and commands.writes(sql):
            for file in _files_of(connection):
                if file:
                    watch.change(Path(file), follows=True, data=(sql, args))
                else:
                    watch.change_memory(connection)
    return real(owner, sql, *args)


def _files_of(connection: Any) -> list[str]:
    sqlite3 = sys.modules["sqlite3"]
    with suppress(sqlite3.Error):  # the statement itself will fail in the same way
        databases = sqlite3.Cursor(connection).execute("PRAGMA database_list")
        return [os.fsdecode(file) for number, _, file in databases if file or number == 0]
    return []


@hooks.on("psycopg", "Cursor.execute", "Cursor.executemany", "Cursor.copy", "Cursor.stream")
@hooks.on("psycopg", "AsyncCursor.execute", "AsyncCursor.executemany")
@hooks.on("psycopg", "AsyncCursor.copy", "AsyncCursor.stream")
@hooks.on("psycopg2.extensions", "cursor.execute", "cursor.executemany", "cursor.copy_expert")
@hooks.on("psycopg2.extensions", "cursor.copy_from", "cursor.callproc")
def _postgres(real: Real, cursor: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (watch := _watching()) and not cursor.connection.closed:
        query: Any = args[0] if args else next(filter(None, map(kwargs.get, _SQL)), "")
        if hasattr(query, "as_string"):
            sql = str(query.as_string(cursor))
        elif isinstance(query, bytes):
            sql = query.decode("latin-1")
        else:
            sql = " ".join(getattr(query, "strings", [str(query)]))  # a template has strings
        info = cursor.connection.info
        watch.use(cursor.connection, sql)
        watch.query(info.host, info.port, info.dbname, sql, (args, kwargs))
    return real(cursor, *args, **kwargs)


@hooks.on("psycopg", "Connection.__init__", "AsyncConnection.__init__")
@hooks.on("asyncpg.connection", "Connection.__init__")
def _connected(real: Real, connection: Any, /, *args: Any, **kwargs: Any) -> Any:
    if watch := _watching():
        watch.scratch_databases.add(id(connection))
    return real(connection, *args, **kwargs)


@hooks.on("psycopg2", "_connect")
def _connect_psycopg2(real: Real, /, *args: Any, **kwargs: Any) -> Any:
    connection = real(*args, **kwargs)
    if watch := _watching():
        watch.scratch_databases.add(id(connection))
    return connection


@hooks.on("asyncpg.protocol.protocol", "BaseProtocol.query", "BaseProtocol.copy_in")
@hooks.on("asyncpg.protocol.protocol", "BaseProtocol.bind", "BaseProtocol.bind_execute")
@hooks.on("asyncpg.protocol.protocol", "BaseProtocol.bind_execute_many", "BaseProtocol.copy_out")
def _asyncpg(real: Real, protocol: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (watch := _watching()) and (connection := _connection_of(protocol)):
        statement = args[0] if args else kwargs.get("state", "")
        sql, address = str(getattr(statement, "query", statement)), connection._addr
        watch.use(connection, sql)
        watch.query(*_host_and_port(address), connection._params.database, sql, (args, kwargs))
    return real(protocol, *args, **kwargs)


def _connection_of(protocol: Any) -> Any:
    """A protocol keeps its connection where only C can see it."""
    references = (each for each in gc.get_referents(protocol) if isinstance(each, weakref.ref))
    return next((found for each in references if hasattr(found := each(), "_params")), None)
