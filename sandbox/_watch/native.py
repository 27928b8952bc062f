"""Native code, whose reading and writing no hook of Python's sees."""

import builtins
import functools
import mmap
import os
import re
import struct
import sys
import threading
from collections.abc import Iterator, Mapping
from importlib.machinery import EXTENSION_SUFFIXES
from io import FileIO
from pathlib import Path
from types import ModuleType
from typing import Any

from sandbox._watch.hooks import is_loading, modules_but

# These link a library that has sockets, and only compute with it; or else we hook what they send.
_HARMLESS = re.compile(
    r"PIL|cryptography|cv2|lxml|matplotlib|numpy|onnxruntime|pandas|_?polars\w*|pyarrow|scipy"
    r"|tokenizers|torch|MySQLdb|asyncpg|psycopg\w*|uvloop"
)
# These write no file either, and are loaded wherever we are.
_OURS = frozenset({"_time_machine", "bson", "msgspec", "pydantic_core", "pymongo", "yaml"})
_SYSTEM = re.compile(r"ld-|lib(?:c|m|dl|rt|util|pthread|gcc_s|stdc\+\+|python[\d.]*)\.")
_SENDS = {b"connect", b"send", b"sendto", b"sendmsg", b"sendmmsg"}
_ACTS = re.compile(r"system|popen|send\w*|p?write\w*|unlink\w*|remove|rename\w*|kill")  # libc's
_OPAQUE_FUNCTIONS = ("cython_function_or_method", "nb_func")  # Cython's and nanobind's
_OPAQUE_METHODS = ("cython_function_or_method", "nb_method")
_DYNAMIC, _SYMBOLS, _NEEDED = 6, 11, 1  # ELF's names for two kinds of section, and one of entry

talkers: dict[object, str] = {}  # the package of each module's name and class that does its own I/O
writers: set[str] = set()  # the loaded modules that could write a file from C
_met: set[str] = set()
_foreign: set[type] = set()
_unopened: set[str] = set()


def look() -> Iterator[tuple[str, list[str]]]:
    """Judge the modules that are new, and give each new talker with its `_opaque` names."""
    for name, module in modules_but(_met):
        file, package = str(vars(module).get("__file__")), _package_of(name)
        if name in ("_dbm", "_gdbm"):
            writers.add(name)
        if package in sys.stdlib_module_names or package in _OURS or "lib-dynload" in file:
            continue
        if file.endswith(tuple(EXTENSION_SUFFIXES)):
            writers.add(name)
            if not _HARMLESS.fullmatch(package) and (sys.platform != "linux" or _can_send(file)):
                classes = [each for each in vars(module).values() if _is_its_class(each, package)]
                public = package.lstrip("_")  # as `duckdb` is for `_duckdb`
                talkers.update(dict.fromkeys([package, public, *classes], public))
                _unopened.add(public)
    for name in [*filter(sys.modules.__contains__, _unopened)]:
        if not is_loading(sys.modules[name]):
            _unopened.remove(name)
            yield name, list(_opaque(dict(vars(sys.modules[name]))))


def foreign_kinds() -> set[type]:
    """The class of the functions of each library that `ctypes` has newly loaded."""
    base = getattr(sys.modules.get("_ctypes"), "CFuncPtr", bool)
    new = {kind for kind in base.__subclasses__() if kind.__name__ == "_FuncPtr"} - _foreign
    _foreign.update(new)
    writers.update(["ctypes"] if len(_foreign) > 1 else [])  # the first is Python's own
    return new


def of_foreign(function: Any, caller: str) -> str | None:
    """The library of a function from `ctypes`, if that does its own I/O."""
    file = Path(getattr((function._objects or {}).get("0"), "_name", None) or "libc.so").name
    if _HARMLESS.fullmatch(_package_of(caller)):
        return None
    if _SYSTEM.match(file):
        return "libc" if _ACTS.fullmatch(getattr(function, "__name__", "")) else None
    return file.partition(".")[0] if _library_can_send(file) else None


@functools.cache
def _library_can_send(name: str) -> bool:
    return sys.platform != "linux" or any(map(_can_send, _loaded([name], "")))


def _opaque(exported: Mapping[str, Any]) -> Iterator[str]:
    """The functions and methods that a profiler is not told of."""
    for name, value in exported.items():
        if type(value).__name__ in _OPAQUE_FUNCTIONS:
            yield name
        elif isinstance(value, type) and value in talkers:
            members = [
                key for key, each in vars(value).items() if type(each).__name__ in _OPAQUE_METHODS
            ]
            yield from (f"{name}.{key}" for key in members if key[0] != "_")


def of_module(name: object) -> str | None:
    """The package that does its own I/O and has this module, if any."""
    return talkers.get(_package_of(name)) if type(name) is str else None


def of_function(builtin: Any) -> str | None:
    owner = builtin.__self__
    module = owner.__name__ if type(owner) is ModuleType else builtin.__module__
    return talkers.get(type(owner)) or of_module(module)


@functools.lru_cache(4096)
def _package_of(module: str) -> str:
    """Past a namespace that many packages share, such as `google`."""
    parts = module.split(".")
    names = (".".join(parts[:depth]) for depth in range(1, len(parts)))
    return next((name for name in names if _has_file(sys.modules.get(name))), module)


def _has_file(module: object) -> bool:
    return type(module) is not ModuleType or bool(vars(module).get("__file__"))


def _is_its_class(value: object, package: str) -> bool:
    """A class that was written in Rust may give no module."""
    if not isinstance(value, type) or getattr(builtins, value.__name__, None) is value:
        return False
    return str(value.__module__).partition(".")[0] in (package, "builtins")


@functools.cache
def _can_send(file: str) -> bool:
    """Whether it, or a library that it needs, takes a socket's functions from the system."""
    try:
        with Path(file).open("rb") as held, mmap.mmap(held.fileno(), 0, prot=mmap.PROT_READ) as elf:
            wants, needs = _linked(elf)
    except (OSError, ValueError, IndexError, struct.error):
        return True
    return not _SENDS.isdisjoint(wants) or any(map(_can_send, _loaded(needs, file)))


def _linked(elf: mmap.mmap) -> tuple[set[bytes], list[str]]:
    """The symbols and the libraries that a 64-bit ELF file asks for."""
    start, size, count = struct.unpack_from("=Q10xHH", elf, 40)
    sections = [struct.unpack_from("=4xI16xQQI", elf, start + n * size) for n in range(count)]
    if elf[:5] != b"\x7fELF\x02" or not sections:
        raise ValueError

    def entries(wanted: int, layout: str) -> Iterator[tuple[int, int, int]]:
        """Each with the place of the section that holds its name."""
        for kind, offset, length, link in sections:
            if kind == wanted:
                for first, second in struct.iter_unpack(layout, elf[offset : offset + length]):
                    yield sections[link][1], first, second

    def text(at: int) -> bytes:
        return elf[at : elf.find(b"\0", at)]

    wants = {text(names + at) for names, at, home in entries(_SYMBOLS, "=I2xH16x") if not home}
    needs = [text(names + at) for names, tag, at in entries(_DYNAMIC, "=qQ") if tag == _NEEDED]
    return wants, [name.decode() for name in needs]


def _loaded(libraries: list[str], by: str) -> set[str]:
    stems = tuple(name.partition(".so")[0] + ".so" for name in libraries if not _SYSTEM.match(name))
    paths = re.findall(r" (/.+)", Path("/proc/self/maps").read_text()) if stems else []
    return {path for path in paths if Path(path).name.startswith(stems)} - {by}


class _Counts(FileIO):
    __del__ = FileIO.close  # as its thread ends


class _Thread(threading.local):
    """What Python's own writes account for."""

    written = 0
    untold = 0  # how many it made through C, of which it does not know the size
    counts: tuple[int, _Counts] | None = None  # the kernel's, by an id that a fork changes


thread = _Thread()


def unexplained() -> tuple[int, int]:
    """The bytes that only the kernel saw this thread write, and `untold`. Only Linux tells."""
    try:
        if not (kept := thread.counts) or kept[0] != threading.get_native_id():
            kept = thread.counts = threading.get_native_id(), _Counts("/proc/thread-self/io")
        return int(os.pread(kept[1].fileno(), 64, 0).split()[3]) - thread.written, thread.untold
    except OSError:
        return 0, thread.untold


def forget() -> None:
    """Close each thread's counts."""
    global thread
    thread = _Thread()
