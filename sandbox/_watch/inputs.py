"""What a call takes from outside memory: the project's files, variables and a stopped clock."""

import functools
import hashlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import Context
from itertools import islice
from pathlib import Path
from types import CodeType
from typing import Any

import msgspec

from sandbox._inspect.project import in_project, installed_as
from sandbox._redaction.names import test_for
from sandbox._watch.hooks import Hooks, Real, callers, current, importer, within

__tracebackhide__ = True

FILE, VARIABLE = "file ", "os.environ."  # which start their names among a line's digests
_THERE, _MISSING = "there", "missing"
_GO_BETWEEN = re.compile(r"(os|_?collections.abc|genericpath|pathlib|glob|codecs|tokenize)\b")
_OWN_BUSINESS = re.compile(r"(importlib\.metadata|linecache|inspect|logging|coverage|sandbox)\b")
_NO_DATA = re.compile(r"\.env\..*|.*\.(env|pem|key|crt|pyc|partial|lock|tmp|DS_Store)|__pycache__")
_ASKS_FOR_OTHERS = ("get", "getenv", "__contains__", "expandvars")
_SETTINGS_FILE = re.compile(r"|\.(json|txt|ya?ml|toml|ini|cfg|conf|pickle|pkl)")
_SIZES = {"getsize", "st_size"}
_LARGE = 100_000  # bytes, past which a file is read again only if it was touched

# For each file, the digests that calls have read; and as what a real call last left it.
_read: dict[Path, set[str]] = {}
_left: dict[Path, str] = {}


class Folders(msgspec.Struct):
    """Where a tool's files count: in the project, and in the working folder."""

    project: Path
    working: Callable[[], str]  # as if no call had changed it
    written: set[Path]  # by this run's calls
    worlds: Callable[[], Iterable[Any]]  # the places of the run's world

    def name_of(self, path: Path, *, is_relative: bool) -> str | None:
        installed = installed_as(str(path)) or path.is_relative_to(sys.prefix)
        places = (os.path.realpath(p) for p in self.worlds() if isinstance(p, str | Path))
        is_others = installed not in (False, self.project) or any(map(path.is_relative_to, places))
        is_secret = _SETTINGS_FILE.fullmatch(path.suffix) and test_for(path.stem)
        if is_others or _NO_DATA.fullmatch(path.name) or is_secret:
            return None
        folders = [(self.project, ""), (Path(self.working()), "./")]
        for folder, mark in reversed(folders) if is_relative else folders:
            if path.is_relative_to(folder) and len(folder.parts) > 1 + (folder.name == "tmp"):
                return FILE + mark + path.relative_to(folder).as_posix()
        return None

    def has_code(self, file: str) -> bool:
        return Context().run(lambda: in_project(file) or installed_as(file) == self.project)

    def path_of(self, name: str) -> Path:
        name = name.removeprefix(FILE)
        return Path(self.working() if name.startswith("./") else self.project, name)

    def holds(self, name: str, was: str, *, earlier: bool) -> bool:
        """`earlier` also accepts a file as it was until an earlier real call changed it."""
        now = digest_of(path := self.path_of(name))
        if was == now or path in self.written or (was == _THERE and now != _MISSING):
            return True
        return earlier and _left.get(path) == now and was in _read[path]


class Inputs(msgspec.Struct):
    """The files and variables that one real call reads, which no source need name."""

    folders: Folders
    files: dict[Path, tuple[str, str]] = {}  # each with its name and digest
    variables: set[str] = set()
    written: set[Path] = set()

    def __call__(self, path: Path, writes: bool) -> None:
        if "\0" not in str(path):
            within(None, self.wrote if writes else self.read, path)

    def read(self, given: Path, *, whole: bool = True) -> None:
        path = Path(os.path.realpath(given))
        if path in self.folders.written or self.files.get(path, ("", _THERE))[1] != _THERE:
            return
        name = self.folders.name_of(path, is_relative=not given.is_absolute())
        # A call may well make a folder if it is missing.
        if name and not _OWN_BUSINESS.match(_asker()[0]) and (whole or not path.is_dir()):
            self.files[path] = name, _THERE if path.exists() and not whole else digest_of(path)

    def wrote(self, path: Path) -> None:
        self.written.add(path := Path(os.path.realpath(path)))
        self.folders.written.add(path)
        if _MISSING in self.files.get(path, ()):
            del self.files[path]

    def settled(self) -> dict[str, str]:
        """The digests of the files that it read, by name."""
        for path, (_, digest) in self.files.items():
            _read.setdefault(path, set()).add(digest)
        self.folders.written.update(folders := {path.parent for path in self.written})
        _left.update((path, digest_of(path)) for path in (self.written | folders) & _read.keys())
        return dict(self.files.values())


def digest_of(path: Path) -> str:
    try:
        found = path.stat()
        is_large = found.st_size > _LARGE
        return (_digest if is_large else _digest.__wrapped__)(path, found.st_ctime_ns)
    except (OSError, ValueError):
        return _MISSING


@functools.lru_cache(maxsize=256)
def _digest(path: Path, _touched: int) -> str:
    if path.is_file():  # git may give a text file other line ends
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:12]
    names = sorted(each.name for each in path.glob("*") if not _NO_DATA.fullmatch(each.name))
    return hashlib.sha256(os.fsencode("/".join(names))).hexdigest()[:12]


def _asker() -> tuple[str, CodeType]:
    """The module and the code that asked the standard library."""
    return next(
        (module, frame.f_code)
        for module, frame in callers()
        if not _GO_BETWEEN.match(module) or frame.f_code.co_name in ("mkdir", "makedirs")
    )


def _inputs() -> Inputs | None:
    scope = current.get() or importer.get()
    return scope.files if scope and isinstance(scope.files, Inputs) else None


def note_read(file: Any, *, whole: bool = True) -> None:
    if (inputs := _inputs()) and isinstance(file, str | bytes | os.PathLike):
        with suppress(ValueError):  # which the real function raises too
            Context().run(inputs.read, Path(os.fsdecode(file)), whole=whole)  # outside the call


hooks = Hooks()


@hooks.on("os", "listdir", "scandir")
def _list(real: Real, /, path: Any = None) -> Any:
    note_read("." if path is None else path)
    return real(path)


@hooks.on("importlib.machinery", "SourceFileLoader.get_code")
def _load(real: Real, loader: Any, /, *args: Any) -> Any:
    """A file that is run by its path, as a migration is. A module counts by its code."""
    if current.get():
        note_read(loader.path)
    return real(loader, *args)


@hooks.on("os", "stat")
def _stat(real: Real, /, path: Any, *args: Any, **kwargs: Any) -> Any:
    """Jinja asks only for the age of a template that it has already compiled."""
    if (inputs := _inputs()) and kwargs.get("dir_fd") is None:
        module, code = _asker()
        if (is_jinja := module == "jinja2.loaders") or inputs.folders.has_code(code.co_filename):
            note_read(path, whole=is_jinja or not _SIZES.isdisjoint(code.co_names))
    return real(path, *args, **kwargs)


@hooks.on("os", "_Environ.__getitem__")
def _variable(real: Real, environ: Any, key: Any, /) -> Any:
    """It counts if the project's code asks for it, or names it to a library or by a prefix."""
    if (inputs := _inputs()) and type(key) is str:
        codes = (frame.f_code for _, frame in islice(callers(), 8))
        asker, *outer = (code for code in codes if code.co_name not in _ASKS_FOR_OTHERS)
        naming = [code for code in outer if key in code.co_consts]
        if asker.co_name == "__iter__":
            prefixes = (c for c in outer[0].co_consts if type(c) is str and c.endswith("_"))
            naming += outer[:1] if key.startswith(tuple(prefixes)) else []
        if any(inputs.folders.has_code(code.co_filename) for code in (asker, *naming)):
            inputs.variables.add(key)
    return real(environ, key)


def _age() -> float:
    """The seconds since this process began, or at least those that it has computed for."""
    with suppress(OSError):
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        return float(Path("/proc/uptime").read_text().split()[0]) - ticks / os.sysconf("SC_CLK_TCK")
    return time.process_time()


# No library that freezes time has a stand-in for os.times().
_UP, _WALL, MONOTONIC, _AGE = os.times().elapsed, time.time(), time.monotonic(), _age()


def is_in_life(seconds: float, clock: float = _WALL) -> bool:
    return -_AGE - 2 <= seconds - clock <= os.times().elapsed - _UP + 2


def frozen_time() -> str | None:
    """The minute at which a test has stopped the clock."""
    travel = getattr(sys.modules.get("time_machine"), "escape_hatch", None)
    is_fake = time.time.__name__ == "fake_time" or (travel and travel.is_travelling())
    if not is_fake or is_in_life(time.time()):
        return None
    return time.strftime("%Y-%m-%d %H:%M", time.gmtime(time.time()))
