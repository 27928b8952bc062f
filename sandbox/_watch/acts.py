"""The functions through which Python code has effects. Each reports to the watch of its caller."""

import gc
import os
import shlex
import sys
import weakref
from contextlib import suppress
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from sandbox._watch import commands, native, sessions
from sandbox._watch.effects import Watch, host_and_port, is_quiet, resolved, tell
from sandbox._watch.hooks import Hooks, Real, current, importer, within
from sandbox._watch.inputs import note_read
from sandbox._watch.scope import Muted, unwatched

__tracebackhide__ = True

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_SQL = ("query", "statement", "sql")  # what the drivers name that argument

# By a world's file, how to make a connection whose clock and random numbers repeat.
sqlite_factories: dict[Path, Real] = {}


def _hook_native() -> None:
    for package, names in native.look():
        hooks.on(package, *names)(partial(_enter, package))


def _enter(package: str, real: Real, /, *args: Any, **kwargs: Any) -> Any:
    if watch := _watching():
        watch.enter(package)
    return real(*args, **kwargs)


hooks = Hooks(on_import=_hook_native)


def _watching() -> Watch | None:
    watch = (scope := current.get()) and scope.watch
    return watch if watch and not watch.is_over else None


@hooks.on("logging", "Handler.handle")
@hooks.on("loguru._handler", "Handler.emit")
def _handle(real: Real, /, *args: Any, **kwargs: Any) -> Any:
    """A log is no effect. But it was sent when the call was recorded, so a repeat sends none.

    A handler may pass its work to a thread, whose frames would not show that it is logging.
    """
    scope, watch = current.get(), _watching()
    if not (scope and watch and watch.guarded):
        return unwatched(real, *args, **kwargs)
    muted = Watch(watch.call, watch.refuse, watch.world_places, watch.guarded, muting=True)
    with suppress(Muted):
        return within(replace(scope, watch=muted), real, *args, **kwargs)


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
            tell(path, writes=False)
    elif not writing and importer.get():
        note_read(file)
    return real(file, *args, **kwargs)


@hooks.on("io", "TextIOWrapper.write", "BufferedWriter.write", "BufferedRandom.write")
@hooks.on("io", "FileIO.write")
def _write(real: Real, file: Any, data: Any, /) -> Any:
    """The file may have been opened before the call, as a ledger that an app keeps open is."""
    if not current.get():
        return real(file, data)
    if (watch := _watching()) and (name := getattr(file, "name", None)) not in watch.written:
        streams = (getattr(stream, "name", None) for stream in (sys.stdout, sys.stderr))
        if isinstance(name, int):
            watch.write_to(name)
        elif isinstance(name, str | os.PathLike) and name not in streams and not is_quiet():
            watch.change(Path(name), follows=True)
            watch.written.add(name)
    size = real(file, data)
    if isinstance(file, FileIO):
        native.thread.written += size or 0
    return size


@hooks.on("os", "write", "writev", "pwrite", "sendfile")
@hooks.on("multiprocessing.connection", "Connection._send_bytes")
def _write_to(real: Real, target: Any, /, *args: Any, **kwargs: Any) -> Any:
    native.thread.untold += 1
    if watch := _watching():
        watch.write_to(target if isinstance(target, int) else target.fileno())
    return real(target, *args, **kwargs)


@hooks.on("os", "pipe", "pipe2", "openpty")
@hooks.on("socket", "socketpair")
def _pipe(real: Real, /, *args: Any, **kwargs: Any) -> Any:
    ends = real(*args, **kwargs)
    if watch := _watching():
        watch.descriptors.update(end if type(end) is int else end.fileno() for end in ends)
    return ends


@hooks.on("os", "open")
def _os_open(real: Real, /, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
    watch = _watching()
    if not watch or not (found := _path(watch, path, kwargs.get("dir_fd"))):
        return real(path, flags, *args, **kwargs)
    if flags & _WRITING and not os.path.isdir(found):  # noqa: PTH112  (it never raises)
        watch.change(found, creates=True, follows=True)
    else:
        tell(found, writes=False)
    descriptor = real(path, flags, *args, **kwargs)
    watch.folders[descriptor] = found
    watch.descriptors.add(descriptor)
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


def _starting(watch: Watch, words: Any, options: dict[str, Any], *, shell: bool = False) -> None:
    words = [*(["sh", "-c"] if shell else []), *map(os.fsdecode, words)]
    env = os.environ if options.get("env") is None else options["env"]
    if added := watch.start(words, os.fsdecode(options.get("cwd") or "."), env):
        options["env"] = {**env, **added}


@hooks.on("subprocess", "Popen.__init__")
def _popen(real: Real, process: Any, /, args: Any, *rest: Any, **options: Any) -> None:
    if watch := _watching():
        single = isinstance(args, str | bytes | os.PathLike)
        args = args if single or isinstance(args, list | tuple) else list(args)
        _starting(watch, [args] if single else args, options, shell=bool(options.get("shell")))
    unwatched(real, process, args, *rest, **options)
    if watch and process.stdin:
        watch.descriptors.add(process.stdin.fileno())


@hooks.on("uvloop.loop", "Loop.subprocess_exec", "Loop.subprocess_shell")
def _uv_spawn(real: Real, loop: Any, protocol: Any, /, *args: Any, **options: Any) -> Any:
    if watch := _watching():
        _starting(watch, args, options, shell="shell" in real.__name__)
    return real(loop, protocol, *args, **options)


@hooks.on("os", "system")
def _system(real: Real, /, command: Any) -> Any:
    watch = _watching()
    if watch and (added := watch.start(["sh", "-c", os.fsdecode(command)], ".", os.environ)):
        exported = shlex.join(f"{name}={value}" for name, value in added.items())
        command = f"export {exported}\n{os.fsdecode(command)}"
    return unwatched(real, command)


@hooks.on("os", "posix_spawn", "posix_spawnp")
def _spawn(real: Real, path: Any, argv: Any, env: Any, /, **kwargs: Any) -> Any:
    options = {"env": env}
    if watch := _watching():
        _starting(watch, [path, *argv[1:]], options)
    return real(path, argv, options["env"], **kwargs)


@hooks.on("os", "fork", "forkpty")
@hooks.on("multiprocessing.process", "BaseProcess.start")
def _fork(real: Real, /, *args: Any) -> Any:
    if watch := _watching():
        watch.start(["python"], ".", os.environ)
    return unwatched(real, *args)


# Queues, whose workers were started before the call


@hooks.on("queue", "Queue._put", "LifoQueue._put", "PriorityQueue._put")
@hooks.on("queue", "SimpleQueue.put", "SimpleQueue.put_nowait")
@hooks.on("asyncio.queues", "Queue._put", "LifoQueue._put", "PriorityQueue._put")
@hooks.on("multiprocessing.queues", "Queue.put", "JoinableQueue.put", "SimpleQueue.put")
@hooks.on("anyio.streams.memory", "MemoryObjectSendStream.send_nowait")
def _put(real: Real, queue: object, /, *args: Any, **kwargs: Any) -> Any:
    if watch := _watching():
        watch.use_queue(getattr(queue, "_state", queue), takes=False)
    return real(queue, *args, **kwargs)


@hooks.on("queue", "Queue.get", "SimpleQueue.get", "SimpleQueue.get_nowait")
@hooks.on("asyncio.queues", "Queue.get_nowait")
@hooks.on("anyio.streams.memory", "MemoryObjectReceiveStream.receive_nowait")
def _take(real: Real, queue: object, /, *args: Any, **kwargs: Any) -> Any:
    if watch := _watching():
        watch.use_queue(getattr(queue, "_state", queue), takes=True)
    return real(queue, *args, **kwargs)


# Databases, whose drivers reach the disk and the network from C


@hooks.on("sqlite3", "connect")
@hooks.on("sqlite3.dbapi2", "connect")
def _connect(real: Real, /, database: Any, *args: Any, **kwargs: Any) -> Any:
    watch = _watching()
    path = watch and not kwargs.get("uri") and _path(watch, database)
    if watch and path and str(path) != ":memory:" and not os.path.lexists(path):
        watch.change(path, creates=True, follows=True)
    if watch and path and (factory := sqlite_factories.get(path)) and watch.holds(resolved(path)):
        kwargs = kwargs if args[4:] else {"factory": factory} | kwargs
    connection = real(database, *args, **kwargs)
    if watch:
        watch.scratch_databases.add(id(connection))
    return connection


@hooks.on("sqlite3", "Connection.execute", "Connection.executemany", "Connection.executescript")
@hooks.on("sqlite3", "Cursor.execute", "Cursor.executemany", "Cursor.executescript")
def _sqlite(real: Real, owner: Any, sql: Any, /, *args: Any) -> Any:
    native.thread.untold += 1
    if (watch := _watching()) and isinstance(sql, str):
        connection = getattr(owner, "connection", owner)
        watch.use(connection, sql)
        if type(connection).__module__.startswith("sandbox."):
            return real(owner, sql, *args)
        if commands.writes(sql, functions=False):  # those are Python's
            for file in _files_of(connection):
                if file:
                    watch.change(Path(file), follows=True, data=(sql, args))
                else:
                    watch.change_memory(connection)
        elif watch.call is None:  # a fingerprint
            for file in filter(None, unwatched(_files_of, connection)):
                tell(Path(file), writes=False)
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
        connection, info = cursor.connection, cursor.connection.info
        sets = watch.use(connection, sql) and watch.serves((info.host, info.port), info.dbname)
        watch.query(info.host, info.port, info.dbname, sql, (args, kwargs))
        for statement in sessions.first(connection, f"{sql} {args[1:]} {kwargs}" if sets else ""):
            if pgconn := getattr(connection, "pgconn", None):  # an async connection has one too
                if not pgconn.pipeline_status:
                    pgconn.exec_(statement.encode())
            else:
                is_idle = not info.transaction_status
                unwatched(connection.cursor().execute, statement)
                if is_idle:
                    connection.commit()
    return real(cursor, *args, **kwargs)


@hooks.on("sqlalchemy.pool.base", "Pool.connect")
def _check_out(real: Real, pool: Any, /) -> Any:
    """A connection that a pool has just made outlasts the call, as any other of the pool's does."""
    pooled = real(pool)
    if (watch := _watching()) and "sqlite" not in type(pooled.driver_connection).__module__:
        watch.scratch_databases.discard(id(pooled.driver_connection))
    return pooled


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


@hooks.on("asyncpg.protocol.protocol", "BaseProtocol.prepare")
@hooks.on("asyncpg.protocol.protocol", "BaseProtocol.query", "BaseProtocol.copy_in")
@hooks.on("asyncpg.protocol.protocol", "BaseProtocol.bind", "BaseProtocol.bind_execute")
@hooks.on("asyncpg.protocol.protocol", "BaseProtocol.bind_execute_many", "BaseProtocol.copy_out")
def _asyncpg(real: Real, protocol: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (watch := _watching()) and (connection := _connection_of(protocol)):
        statement: Any = (
            "" if real.__name__ == "prepare" else args[0] if args else kwargs.get("state")
        )
        sql, address = str(getattr(statement, "query", statement)), connection._addr
        place, database = host_and_port(address), connection._params.database
        sets = watch.use(connection, sql) and watch.serves(place, database)
        watch.query(*place, database, sql, (args, kwargs))
        if first := list(sessions.first(connection, f"{sql} {args[1:]} {kwargs}" if sets else "")):

            async def after_first() -> Any:
                await unwatched(protocol.query, ";".join(first), None)
                if getattr(statement, "name", None) == "":  # which that query has displaced
                    statement.mark_unprepared()
                return await real(protocol, *args, **kwargs)

            return after_first()
    return real(protocol, *args, **kwargs)


@hooks.on("MySQLdb.connections", "Connection.query")
def _mysql(real: Real, connection: Any, /, query: Any) -> Any:
    native.thread.untold += 1
    if watch := _watching():
        sql = query if isinstance(query, str) else bytes(query).decode("latin-1")
        watch.use(connection, sql)
        watch.query(connection.get_host_info().split()[0], connection.port, None, sql, query)
    return real(connection, query)


def _connection_of(protocol: Any) -> Any:
    """A protocol keeps its connection where only C can see it."""
    references = (each for each in gc.get_referents(protocol) if isinstance(each, weakref.ref))
    return next((found for each in references if hasattr(found := each(), "_params")), None)
