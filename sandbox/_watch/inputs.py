"""The project's files and the variables that a real call reads, which no source need name."""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from sandbox._inspect.project import in_project, installed_as
from sandbox._redaction.names import test_for
from sandbox._watch.hooks import Hooks, Real, callers, current, within

__tracebackhide__ = True

FILE, VARIABLE = "file ", "os.environ."  # which start their names among a line's digests
_THERE, _MISSING = "there", "missing"
_GO_BETWEEN = re.compile(
    r"(os|_collections_abc|collections\.abc|genericpath|pathlib|glob|codecs|tokenize)\b"
)
_OWN_BUSINESS = re.compile(r"(importlib\.metadata|linecache|inspect|logging|coverage|sandbox)\b")
_NOT_DATA = re.compile(
    r"\.env(\..*)?|.*\.(env|pem|key|crt|pyc|partial|lock|tmp)|__pycache__|\.DS_Store"
)

# For each file, the digests that calls have read; and as what a real call last left it.
_read: dict[Path, set[str]] = {}
_left: dict[Path, str] = {}


class Folders(msgspec.Struct):
    """Where a run's files count: in the project, and in the folder where it began."""

    project: Path
    start: Path
    written: set[Path]  # by this run's calls
    worlds: Callable[[], Iterable[Any]]  # the places of the run's world

    def name_of(self, path: Path) -> str | None:
        installed = installed_as(str(path)) or path.is_relative_to(sys.prefix)
        if (
            _NOT_DATA.fullmatch(path.name)
            or test_for(path.stem)
            or (installed and installed != self.project)
        ):
            return None
        if any(
            isinstance(p, str | Path) and path.is_relative_to(os.path.realpath(p))
            for p in self.worlds()
        ):
            return None
        for folder, mark in (self.project, ""), (self.start, "./"):
            if path.is_relative_to(folder) and len(folder.parts) > 1 + (folder.name == "tmp"):
                return FILE + mark + path.relative_to(folder).as_posix()
        return None

    def path_of(self, name: str) -> Path:
        name = name.removeprefix(FILE)
        return (self.start if name.startswith("./") else self.project) / name

    def holds(self, name: str, was: str, *, earlier: bool) -> bool:
        """`earlier` also accepts a file as it was until an earlier real call changed it."""
        now = digest_of(path := self.path_of(name))
        if was == now or path in self.written or (was == _THERE and now != _MISSING):
            return True
        return earlier and _left.get(path) == now and was in _read[path]


class Inputs(msgspec.Struct):
    """One real call's."""

    folders: Folders
    files: dict[Path, str] = {}
    variables: set[str] = set()
    written: set[Path] = set()

    def __call__(self, path: Path, writes: bool) -> None:
        if "\0" not in str(path):
            within(None, self.wrote if writes else self.read, path)

    def read(self, path: Path, *, whole: bool = True) -> None:
        path = Path(os.path.realpath(path))
        known = path in self.folders.written or self.files.get(path, _THERE) != _THERE
        if not known and self.folders.name_of(path) and not _OWN_BUSINESS.match(_asker()[0]):
            if whole:
                self.files[path] = digest_of(path)
            elif not path.is_dir():  # which a call may well make if it is missing
                self.files[path] = _THERE if path.exists() else _MISSING

    def wrote(self, path: Path) -> None:
        self.written.add(path := Path(os.path.realpath(path)))
        self.folders.written.add(path)
        if self.files.get(path) == _MISSING:
            del self.files[path]

    def settled(self) -> dict[str, str]:
        """The digests of the files that it read, by name."""
        for path, digest in self.files.items():
            _read.setdefault(path, set()).add(digest)
        self.folders.written.update(folders := {path.parent for path in self.written})
        _left.update((path, digest_of(path)) for path in (self.written | folders) & _read.keys())
        return {str(self.folders.name_of(path)): digest for path, digest in self.files.items()}


def digest_of(path: Path) -> str:
    try:
        if path.is_dir():
            names = sorted(name for name in os.listdir(path) if not _NOT_DATA.fullmatch(name))  # noqa: PTH208
            data = os.fsencode("/".join(names))
        else:  # git may give a text file other line ends
            data = (
                path.read_bytes().replace(b"\r\n", b"\n")
                if path.is_file() or not path.exists()
                else b""
            )
    except (OSError, ValueError):
        return _MISSING
    return hashlib.sha256(data).hexdigest()[:12]


def _asker() -> tuple[str, str]:
    """The module and the file of the code that asked the standard library."""
    asking = (
        each
        for each in callers()
        if not _GO_BETWEEN.match(each[0]) or "mkdir" in each[1].f_code.co_name
    )
    module, frame = next(asking)
    return module, frame.f_code.co_filename


def _inputs() -> Inputs | None:
    return scope.files if (scope := current.get()) else None  # type: ignore[return-value]


def note_read(file: Any, *, whole: bool = True) -> None:
    if (inputs := _inputs()) and isinstance(file, str | bytes | os.PathLike):
        with suppress(ValueError):  # which the real function raises too
            within(None, inputs.read, Path(os.fsdecode(file)), whole=whole)


hooks = Hooks()


@hooks.on("os", "listdir", "scandir")
def _list(real: Real, /, path: Any = None) -> Any:
    note_read("." if path is None else path)
    return real(path)


@hooks.on("importlib.machinery", "SourceFileLoader.get_code")
def _load(real: Real, loader: Any, /, *args: Any) -> Any:
    """A file that is run by its path, as a migration is. An import is no part of a call."""
    note_read(loader.path)
    return real(loader, *args)


@hooks.on("os", "stat")
def _stat(real: Real, /, path: Any, *args: Any, **kwargs: Any) -> Any:
    """Jinja asks only for the age of a template that it has already compiled."""
    if _inputs() and kwargs.get("dir_fd") is None:
        module, file = _asker()
        if module == "jinja2.loaders" or in_project(file):
            note_read(path, whole=module == "jinja2.loaders")
    return real(path, *args, **kwargs)


@hooks.on("os", "_Environ.__getitem__")
def _variable(real: Real, environ: Any, key: Any, /) -> Any:
    if (inputs := _inputs()) and type(key) is str:
        frames = [frame for _, (_, frame) in zip(range(3), callers(), strict=False)]
        asker = next(
            (f for f in frames if f.f_code.co_name not in ("get", "getenv", "__contains__")), None
        )
        if asker and within(None, in_project, asker.f_code.co_filename):
            inputs.variables.add(key)
    return real(environ, key)
