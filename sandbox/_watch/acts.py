"""The functions through which Python code has effects. Each reports to the watch of its caller."""

import gc
import os
import shlex
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any, cast

from msgspec.structs import replace

from sandbox._watch import commands, native, sessions
from sandbox._watch.effects import Watch, host_and_port, is_quiet, resolved, tell
from sandbox._watch.hooks import Hook, Hooks, Real, callers, current, importer, look_again, within
from sandbox._watch.inputs import note_read
from sandbox._watch.scope import Muted, unwatched, watching

__tracebackhide__ = True

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_FORMS = ("csv", "parquet", "ipc", "ndjson")
_SQL = ("query", "statement", "sql")  # what the drivers name that argument

# By a world's file, how to make a connection whose clock and random numbers repeat.
sqlite_factories: dict[Path, Real] = {}


def _hook_native() -> None:
    for package, names in native.look():
        _before(package, *names)(partial(_enter, package))
    for kind in native.foreign_kinds():
        hooks.on_class(kind, "__call__", _call_foreign)


hooks = Hooks(on_import=_hook_native, on_exit=native.forget)


def _before(module: str, *names: str) -> Callable[[Hook], Hook]:
    """Have `notice(watch, *args, **kwargs)` hear of each call of these that a real call makes."""

    def register(notice: Hook) -> Hook:
        @hooks.on(module, *names)
        def hook(real: Real, /, *args: Any, **kwargs: Any) -> Any:
            if watch := watching():
                notice(watch, *args, **kwargs)
            return real(*args, **kwargs)

        return notice

    return register


def _enter(package: str, watch: Watch, /, *_: Any, **__: Any) -> None:
    watch.enter(package)


@hooks.on("logging", "Handler.handle")
@hooks.on("loguru._handler", "Handler.emit")
def _handle(real: Real, /, *args: Any, **kwargs: Any) -> Any:
    """A log is no effect. But it was sent when the call was recorded, so a repeat sends none.

    A handler may pass its work to a thread, whose frames would not show that it is logging.
    """
    scope, watch = current.get(), watching()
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
    if (watch := watching()) and (path := _path(watch, file)):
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
    if watch := current.get() and watching():
        _writing(watch, file)
    size = real(file, data)
    if isinstance(file, FileIO):
        native.thread.written += size or 0
    return size


@_before("io", "TextIOWrapper.truncate", "BufferedWriter.truncate", "BufferedRandom.truncate")
def _writing(watch: Watch, file: Any, /, *_: Any) -> None:
    if isinstance(name := getattr(file, "name", None), int):
        watch.write_to(name)
    elif isinstance(name, str | os.PathLike) and name not in watch.passed:
        streams = (getattr(stream, "name", None) for stream in (sys.stdout, sys.stderr))
        if name not in streams and not is_quiet():
            watch.change(Path(name), follows=True)
            watch.passed.add(name)


@_before("tempfile", "_TemporaryFileWrapper.__getattribute__")
def _write_wrapped(watch: Watch, wrapper: Any, name: str, /) -> None:
    """It keeps its file's `write` from the first use."""
    if name == "write" and name in vars(wrapper):
        _writing(watch, wrapper)


@_before("_csv", "Writer.writerow", "Writer.writerows")
def _write_row(watch: Watch, writer: Any, /, *_: Any) -> None:
    """It holds its file's `write` from the time when it was made."""
    for held in gc.get_referents(writer):
        _writing(watch, getattr(held, "__self__", None))


@hooks.on("os", "write", "writev", "pwrite", "sendfile", "ftruncate")
@hooks.on("multiprocessing.connection", "Connection._send_bytes")
def _write_to(real: Real, target: Any, /, *args: Any, **kwargs: Any) -> Any:
    native.thread.untold += 1
    if watch := watching():
        watch.write_to(target if isinstance(target, int) else target.fileno())
    return real(target, *args, **kwargs)


@hooks.on("os", "pipe", "pipe2", "openpty")
@hooks.on("socket", "socketpair")
def _pipe(real: Real, /, *args: Any, **kwargs: Any) -> Any:
    ends = real(*args, **kwargs)
    if watch := watching():
        watch.passed.update(end if type(end) is int else end.fileno() for end in ends)
    return ends


@hooks.on("os", "open")
def _os_open(real: Real, /, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
    watch = watching()
    if not watch or not (found := _path(watch, path, kwargs.get("dir_fd"))):
        return real(path, flags, *args, **kwargs)
    if flags & _WRITING and not os.path.isdir(found):  # noqa: PTH112  (it never raises)
        watch.change(found, creates=True, follows=True)
    else:
        tell(found, writes=False)
    descriptor = real(path, flags, *args, **kwargs)
    watch.folders[descriptor] = found
    watch.passed.add(descriptor)
    return descriptor


@_before("os", "remove", "unlink", "rmdir", "truncate", "chmod", "chown", "utime")
def _alter(watch: Watch, /, path: Any, *args: Any, dir_fd: Any = None, **kwargs: Any) -> None:
    if found := _path(watch, path, dir_fd):
        watch.change(found, follows=bool(args or kwargs))


@_before("os", "mkdir", "mkfifo")
def _mkdir(watch: Watch, /, path: Any, *_: Any, dir_fd: Any = None, **__: Any) -> None:
    if (found := _path(watch, path, dir_fd)) and not os.path.lexists(found):
        watch.change(found, creates=True)


@_before("os", "link", "symlink")
def _link(watch: Watch, /, src: Any, dst: Any, *_: Any, **kwargs: Any) -> None:
    if target := _path(watch, dst, kwargs.get("dir_fd", kwargs.get("dst_dir_fd"))):
        watch.change(target, creates=True)


@_before("os", "rename", "replace")
def _rename(watch: Watch, /, src: Any, dst: Any, **kwargs: Any) -> None:
    source = _path(watch, src, kwargs.get("src_dir_fd"))
    if source and (target := _path(watch, dst, kwargs.get("dst_dir_fd"))):
        watch.move(source, target)


@_before("pyarrow.parquet", "ParquetWriter.__init__")
@_before("pyarrow.dataset", "write_dataset")
@_before("pyarrow.feather", "write_feather")
@_before("pyarrow.csv", "write_csv")
@_before("pyarrow.ipc", "RecordBatchFileWriter.__init__", "RecordBatchStreamWriter.__init__")
@_before("polars", *(f"DataFrame.write_{form}" for form in (*_FORMS, "json", "avro")))
@_before("polars", *(f"LazyFrame.sink_{form}" for form in _FORMS))
def _export(watch: Watch, /, *args: Any, **kwargs: Any) -> None:
    """These write from threads of their own, or to a bucket, so no count of bytes shows it."""
    for place in *args[1:2], *map(kwargs.get, ("file", "path", "base_dir", "dest", "output_file")):
        if type(place).__name__ == "OSFile":  # pyarrow's own, as pandas opens one
            watch.write_to(cast(Any, place).fileno())
        elif isinstance(place, str | os.PathLike):
            is_local = getattr(kwargs.get("filesystem"), "type_name", "local") == "local"
            if "://" in str(place) or not is_local:
                watch.enter("a client of a remote file system")
            watch.change(Path(place), creates=True, follows=True)


@_before("pyarrow.parquet", "read_table")
@_before("pyarrow.csv", "read_csv")
@_before("polars", *(f"{verb}_{form}" for verb in ("read", "scan") for form in _FORMS))
def _import_table(_: Watch, /, source: Any = None, *__: Any, **___: Any) -> None:
    note_read(source)


@hooks.on("ctypes", "CDLL.__init__")
def _load(real: Real, /, *args: Any, **kwargs: Any) -> None:
    real(*args, **kwargs)
    look_again()


def _call_foreign(real: Real, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (watch := watching()) and (library := native.of_foreign(function, next(callers())[0])):
        watch.enter(library)
    return real(function, *args, **kwargs)


# Processes


def _starting(watch: Watch, words: Any, options: dict[str, Any], *, shell: bool = False) -> None:
    words = [*(["sh", "-c"] if shell else []), *map(os.fsdecode, words)]
    env = os.environ if options.get("env") is None else options["env"]
    if added := watch.start(words, os.fsdecode(options.get("cwd") or "."), env):
        options["env"] = {**env, **added}


@hooks.on("subprocess", "Popen.__init__")
def _popen(real: Real, process: Any, /, args: Any, *rest: Any, **options: Any) -> None:
    if watch := watching():
        single = isinstance(args, str | bytes | os.PathLike)
        args = args if single or isinstance(args, list | tuple) else list(args)
        _starting(watch, [args] if single else args, options, shell=bool(options.get("shell")))
    unwatched(real, process, args, *rest, **options)
    if watch:
        watch.passed |= {("process", process.pid), process.stdin and process.stdin.fileno()}


@_before("os", "kill", "killpg")
def _signal(watch: Watch, process: int, signal: int, /) -> None:
    if signal and process != os.getpid() and ("process", process) not in watch.passed:
        watch.start(["kill"], "/", {})


@hooks.on("uvloop.loop", "Loop.subprocess_exec", "Loop.subprocess_shell")
def _uv_spawn(real: Real, loop: Any, protocol: Any, /, *args: Any, **options: Any) -> Any:
    if watch := watching():
        _starting(watch, args, options, shell="shell" in real.__name__)
    return real(loop, protocol, *args, **options)


@hooks.on("os", "system")
def _system(real: Real, /, command: Any) -> Any:
    watch = watching()
    if watch and (added := watch.start(["sh", "-c", os.fsdecode(command)], ".", os.environ)):
        exported = shlex.join(f"{name}={value}" for name, value in added.items())
        command = f"export {exported}\n{os.fsdecode(command)}"
    return unwatched(real, command)


@hooks.on("os", "posix_spawn", "posix_spawnp")
def _spawn(real: Real, path: Any, argv: Any, env: Any, /, **kwargs: Any) -> Any:
    options = {"env": env}
    if watch := watching():
        _starting(watch, [path, *argv[1:]], options)
    return real(path, argv, options["env"], **kwargs)


@_before("multiprocessing.pool", "Pool._check_running")
@_before("concurrent.futures.process", "ProcessPoolExecutor.submit")
def _give_to_pool(watch: Watch, pool: object, /, *_: Any, **__: Any) -> None:
    if type(pool).__name__ != "ThreadPool":  # whose jobs we follow
        watch.start(["python"], ".", os.environ)


@hooks.on("os", "fork", "forkpty")
@hooks.on("multiprocessing.process", "BaseProcess.start")
def _fork(real: Real, /, *args: Any) -> Any:
    if watch := watching():
        watch.start(["python"], ".", os.environ)
    return unwatched(real, *args)


# Queues, whose workers were started before the call


@_before("queue", "Queue._put", "LifoQueue._put", "PriorityQueue._put")
@_before("queue", "SimpleQueue.put", "SimpleQueue.put_nowait")
@_before("asyncio.queues", "Queue._put", "LifoQueue._put", "PriorityQueue._put")
@_before("multiprocessing.queues", "Queue.put", "JoinableQueue.put", "SimpleQueue.put")
@_before("anyio.streams.memory", "MemoryObjectSendStream.send_nowait")
@_before("sched", "scheduler.enterabs")
def _put(watch: Watch, queue: object, /, *_: Any, **__: Any) -> None:
    watch.use_queue(getattr(queue, "_state", queue), takes=False)


@_before("queue", "Queue.get", "SimpleQueue.get", "SimpleQueue.get_nowait")
@_before("asyncio.queues", "Queue.get_nowait")
@_before("anyio.streams.memory", "MemoryObjectReceiveStream.receive_nowait")
@_before("sched", "scheduler.run")
def _take(watch: Watch, queue: object, /, *_: Any, **__: Any) -> None:
    watch.use_queue(getattr(queue, "_state", queue), takes=True)


# Databases, whose drivers reach the disk and the network from C


@hooks.on("sqlite3", "connect")
@hooks.on("sqlite3.dbapi2", "connect")
def _connect(real: Real, /, database: Any, *args: Any, **kwargs: Any) -> Any:
    watch = watching()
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
    if (watch := watching()) and isinstance(sql, str):
        connection = getattr(owner, "connection", owner)
        files = unwatched(_files_of, connection) if watch.use(connection, sql) else ()
        is_worlds = any(watch.holds(resolved(file)) for file in files if file)
        unwatched(sessions.before_sqlite, connection, sql if is_worlds else "")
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
    if (watch := watching()) and not cursor.connection.closed:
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
    if (watch := watching()) and "sqlite" not in type(pooled.driver_connection).__module__:
        watch.scratch_databases.discard(id(pooled.driver_connection))
    return pooled


@hooks.on("psycopg", "Connection.__init__", "AsyncConnection.__init__")
@hooks.on("asyncpg.connection", "Connection.__init__")
@hooks.on("psycopg2", "_connect")
def _connected(real: Real, /, *args: Any, **kwargs: Any) -> Any:
    made = real(*args, **kwargs)
    if watch := watching():
        watch.scratch_databases.add(id(made or args[0]))
    return made


@hooks.on("asyncpg.protocol.protocol", "BaseProtocol.prepare")
@hooks.on("asyncpg.protocol.protocol", "BaseProtocol.query", "BaseProtocol.copy_in")
@hooks.on("asyncpg.protocol.protocol", "BaseProtocol.bind", "BaseProtocol.bind_execute")
@hooks.on("asyncpg.protocol.protocol", "BaseProtocol.bind_execute_many", "BaseProtocol.copy_out")
def _asyncpg(real: Real, protocol: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (watch := watching()) and (connection := _connection_of(protocol)):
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
    if watch := watching():
        sql = query if isinstance(query, str) else bytes(query).decode("latin-1")
        watch.use(connection, sql)
        watch.query(connection.get_host_info().split()[0], connection.port, None, sql, query)
    return real(connection, query)


def _connection_of(protocol: Any) -> Any:
    """A protocol keeps its connection where only C can see it."""
    references = (each for each in gc.get_referents(protocol) if isinstance(each, weakref.ref))
    return next((found for each in references if hasattr(found := each(), "_params")), None)
