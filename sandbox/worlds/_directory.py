"""A folder as a world."""

import hashlib
import os
import shutil
import stat
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from sandbox._errors import SandboxError
from sandbox._files import MAX_FILE_BYTES
from sandbox._protocols import Change
from sandbox.worlds._shared import (
    FOLDER_PREFIX,
    BaseWorld,
    Place,
    SeedError,
    fingerprint_of,
    portable,
    temporary,
    text_or_bytes,
)

_Kind = Literal["folder", "file", "program", "link", "special"]

_CACHES = (
    *("__pycache__", "*.pyc", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis"),
    *(".ipynb_checkpoints", ".cache", ".DS_Store", "Thumbs.db"),
)
_MODES = {"folder": 0o755, "program": 0o755, "file": 0o644}


class _Entry(NamedTuple):
    kind: _Kind
    content: bytes = b""  # a file's, or a link's target


class DirectoryWorld(BaseWorld):
    """A temporary copy of a folder, or of a dict from file names to their text or bytes.

    Its state is names, contents, run bits, links and empty folders. What `ignore` matches, as in
    a `.gitignore`, is neither copied nor watched, and a reset removes it.
    """

    def __init__(
        self,
        seed: str | os.PathLike[str] | Mapping[str, str | bytes],
        *,
        ignore: str | Iterable[str] = _CACHES,
    ) -> None:
        from pathspec import GitIgnoreSpec  # slow to import

        super().__init__()
        self._source = dict(seed) if isinstance(seed, Mapping) else Path(seed).absolute()
        self._ignore = GitIgnoreSpec.from_lines([ignore] if isinstance(ignore, str) else ignore)
        self._path = temporary(FOLDER_PREFIX)
        self._clean_up: weakref.finalize[..., DirectoryWorld] | None = None
        self._known: dict[str, tuple[tuple[int, ...], str]] = {}  # each entry's stamp and digest

    def __repr__(self) -> str:
        source = repr(str(self._source)) if isinstance(self._source, Path) else "{...}"
        return f"DirectoryWorld({source})"

    @property
    def path(self) -> Path:
        """The copy, made on first use. It stays where it is across a reset."""
        if self._clean_up is None:
            self.reset()
        return self._path

    def fingerprint(self) -> str:
        """Digest the folder, reading again only the files that were touched."""
        with self._using():
            return fingerprint_of(ascii(sorted(self._digests().items())), self._uuids)

    def seed_hash(self) -> str:
        """The fingerprint that `reset()` leads to."""
        return fingerprint_of(ascii(sorted(self._seed_digests.items())))

    def changes(self) -> list[Change]:
        """The files that differ from the seed, each as its text, or as bytes if it is not UTF-8.

        A link shows as `-> target`, and an empty folder as "" under `name/`.
        """
        with self._using():
            root, then, now = self.path, self._seed_digests, self._digests()
            parents = {name.rpartition("/")[0] for name in then | now}
            changes = []
            for name in sorted({name for name, _ in then.items() ^ now.items()}):
                sides = [self._seed.get(name), _read(root / name) if name in now else None]
                files = [_shown(side) if side and side.kind != "folder" else None for side in sides]
                if files != [None, None]:
                    changes.append(Change(name, None, *files))
                elif name not in parents:
                    changes.append(Change(f"{name}/", None, *(side and "" for side in sides)))
            return changes

    def reset(self) -> None:
        """Go back to the seed, by replacing what differs. No link is followed."""
        seed = self._seed
        with self._using():
            root, self._uuids = self._path, 0
            if root.is_symlink() or not root.is_dir():
                _remove(root)
                root.mkdir(0o700)
            self._clean_up = self._clean_up or weakref.finalize(self, _clean_up, root, os.getpid())
            root.chmod(0o700)
            kept = set()
            for name, status in _walk(root):
                if self._is_as_seeded(name, status):
                    kept.add(name)
                else:
                    _remove(root / name)
            for name, entry in seed.items():
                if name not in kept:
                    _create(root / name, entry)

    def close(self) -> None:
        """Delete the copy. Using the world again makes a new one at the same path."""
        with self._using():
            if self._clean_up is not None:
                self._clean_up()
            self._clean_up, self._uuids = None, 0

    def places(self) -> list[Place]:
        """The copy."""
        return [self._path]

    def placeholders(self) -> dict[str, str]:
        """The copy's path, by what is stored in its place."""
        return {"<world:path>": str(self._path)}

    @contextmanager
    def _using(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except OSError as error:
            raise SandboxError(
                f"{self!r} can't use {error.filename or 'its folder'}: {error.strerror}. Check "
                "that the disk has room and tools leave files readable, or name it in ignore=."
            ) from error

    @cached_property
    def _seed(self) -> dict[str, _Entry]:
        """Each folder comes before what is in it."""
        source = self._source
        try:
            entries = self._from_folder(source) if isinstance(source, Path) else _from_dict(source)
            return {name: entry for name, entry in entries if not self._ignores(name, entry.kind)}
        except OSError as error:
            raise SeedError(
                f"Can't read the seed {error.filename}: {error.strerror}. Give the path of a "
                "folder, or a dict from file names to their text."
            ) from None

    @cached_property
    def _seed_digests(self) -> dict[str, str]:
        return {name: _digest(name, entry) for name, entry in self._seed.items()}

    def _from_folder(self, folder: Path) -> Iterator[tuple[str, _Entry]]:
        folder, room = folder.resolve(), MAX_FILE_BYTES
        for name, status in _walk(folder, self._ignores):
            if (room := room - status.st_size) < 0:
                raise SeedError(
                    f"The seed {folder} holds more than the limit of {MAX_FILE_BYTES:,} bytes, "
                    f"which {name} takes it past. Leave some out with ignore=."
                )
            path = folder / name
            entry = _read(path)
            if entry.kind == "link" and path.readlink().is_absolute():
                target = Path(os.path.realpath(path))
                if target.is_relative_to(folder):  # or a write through it would reach the seed
                    entry = _Entry("link", os.fsencode(os.path.relpath(target, path.parent)))
            if entry.kind != "special":
                yield name, entry

    def _ignores(self, name: str, kind: str) -> bool:
        return self._ignore.match_file(f"{name}/" if kind == "folder" else name)

    def _digests(self) -> dict[str, str]:
        if (root := self.path).is_symlink() or not root.is_dir():
            return {".": "gone"}
        os.utime(root)
        now = root.stat().st_ctime_ns  # the disk's clock, which now= does not pin
        digests = {}
        for name, status in _walk(root, self._ignores):
            with suppress(FileNotFoundError):
                digests[name] = self._digest_of(name, status)
                if status.st_ctime_ns < now:  # or a write in this same tick would leave no mark
                    self._known[name] = _stamp(status), digests[name]
        return digests

    def _digest_of(self, name: str, status: os.stat_result) -> str:
        stamp, digest = self._known.get(name, ((), ""))
        if stamp == _stamp(status):
            return digest
        if status.st_size > MAX_FILE_BYTES:
            raise SandboxError(
                f"{name} in {self!r} has grown past the limit of {MAX_FILE_BYTES:,} bytes. "
                "Have the tool write less, or name the file in ignore=."
            )
        return _digest(name, _read(self._path / name))

    def _is_as_seeded(self, name: str, status: os.stat_result) -> bool:
        kind, mode = _kind(status), stat.S_IMODE(status.st_mode)
        return (
            name in self._seed
            and mode == _MODES.get(kind, mode)
            and status.st_size <= MAX_FILE_BYTES
            and self._digest_of(name, status) == self._seed_digests[name]
        )


def _from_dict(files: Mapping[str, str | bytes]) -> Iterable[tuple[str, _Entry]]:
    entries: dict[str, _Entry] = {}
    for name, text in files.items():
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in str(name):
            raise SeedError(f"seed[{name!r}]: a name is a path inside the folder, such as 'a/b'.")
        if not isinstance(text, str | bytes):
            raise SeedError(f"seed[{name!r}]: expected text or bytes, not a {type(text).__name__}.")
        file = _Entry("file", text.encode() if isinstance(text, str) else text)
        steps = [(parent, _Entry("folder")) for parent in reversed(path.parents[:-1])]
        for step, entry in [*steps, (path, _Entry("folder") if str(name)[-1] == "/" else file)]:
            if entries.setdefault(str(step), entry) != entry:
                raise SeedError(f"seed[{name!r}]: another entry is at {step}. Keep one.")
    return entries.items()


def _walk(
    root: Path, skip: Callable[[str, str], bool] = lambda name, kind: False
) -> Iterator[tuple[str, os.stat_result]]:
    """Everything under `root`, a folder first, which the caller may remove. No link is entered."""
    folders = [""]
    while folders:
        prefix = folders.pop()
        if prefix and not (root / prefix).exists():
            continue
        for item in sorted(os.scandir(root / prefix), key=lambda item: item.name):
            with suppress(FileNotFoundError):  # a process of the tool's is still tidying up
                name, status = prefix + item.name, item.stat(follow_symlinks=False)
                if not skip(name, kind := _kind(status)):
                    yield name, status
                    folders += [f"{name}/"] * (kind == "folder")


def _kind(status: os.stat_result) -> _Kind:
    mode = status.st_mode
    if stat.S_ISREG(mode):
        return "program" if mode & stat.S_IXUSR else "file"
    return "folder" if stat.S_ISDIR(mode) else "link" if stat.S_ISLNK(mode) else "special"


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino, status.st_mode


def _read(path: Path) -> _Entry:
    kind = _kind(path.lstat())
    if kind == "link":
        return _Entry(kind, os.fsencode(path.readlink()))
    return _Entry(kind, path.read_bytes() if kind in ("file", "program") else b"")


def _digest(name: str, entry: _Entry) -> str:
    content = entry.content
    if f"/{name}".endswith("/.git/index"):
        content = _without_times(content)
    if FOLDER_PREFIX.encode() in content:
        content = os.fsencode(portable(os.fsdecode(content)))
    return f"{entry.kind} {hashlib.sha256(content).hexdigest()}"


def _without_times(index: bytes) -> bytes:
    """What git has staged. Its index also holds file times, which even `git status` renews."""
    if not index.startswith((b"DIRC\0\0\0\2", b"DIRC\0\0\0\3")):
        return index
    staged, start = [], 12
    for _ in range(int.from_bytes(index[8:12])):
        flags = index[start + 60 : start + 61]
        end = index.find(b"\0", start + (64 if flags and flags[0] & 0x40 else 62))
        if end < 0:
            return index
        staged += [index[start + 24 : start + 28], index[start + 40 : end]]  # mode; hash and name
        start += (end - start + 8) // 8 * 8
    return b"".join(staged)


def _shown(entry: _Entry) -> str | bytes:
    return text_or_bytes(b"-> " * (entry.kind == "link") + entry.content)


def _create(path: Path, entry: _Entry) -> None:
    if entry.kind == "link":
        path.symlink_to(os.fsdecode(entry.content))
        return
    if entry.kind == "folder":
        path.mkdir()
    else:
        with path.open("xb") as file:
            file.write(entry.content)
    path.chmod(_MODES[entry.kind])


def _remove(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    path.chmod(0o700)
    for name, status in _walk(path):
        if _kind(status) == "folder":  # nothing can be taken out of a read-only one
            (path / name).chmod(0o700)
    shutil.rmtree(path)


def _clean_up(root: Path, pid: int) -> None:
    if pid == os.getpid():  # a forked child leaves its parent's folder alone
        _remove(root)
