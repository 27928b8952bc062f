"""A seed that is a function: running it, and knowing later, without a run, whether it changed."""

import ast
import inspect
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar, copy_context
from pathlib import Path
from typing import Any

from sandbox._calls import Reach
from sandbox._inspect.project import in_project, is_projects, root_of
from sandbox._redaction import Redactor
from sandbox._watch import acts, hooks, inputs, scope
from sandbox._watch.code import file_of
from sandbox._watch.effects import Watch
from sandbox._watch.surroundings import Sources
from sandbox.worlds._shared import SeedError, fingerprint_of

seeding: ContextVar["SeedFunction | None"] = ContextVar("seeding", default=None)
_hooks = hooks.Hooks()
_FILE, _MODEL = "the file ", "the model "  # which start the names of sources


class SeedFunction:
    """Its sources are its code and values, what it read of the project, and all in `depends_on`.

    Unless that is `None`, a function that starts a process must have some. `aliases` are the
    world's placeholders.
    """

    def __init__(
        self,
        fn: Callable[..., object],
        depends_on: list[Path] | None = None,
        aliases: Mapping[str, str] = {},
    ) -> None:
        self._fn, self._depends_on, self._aliases = fn, depends_on, aliases
        self._root = root_of(file) if in_project(file := file_of(fn)) else Path.cwd().resolve()
        self.found: set[str] = set()  # the names of the sources that only a run shows
        self.as_run: dict[str, str] = {}

    def __str__(self) -> str:
        return str(getattr(self._fn, "__name__", type(self._fn).__name__))

    def __call__(self, *args: object) -> None:
        def refuse(_: object, reach: Reach) -> SeedError | None:
            if reach.kind != "process" or self._depends_on != []:
                return None
            return SeedError(
                f"The seed {self} {reach}, so what it reads can't be seen, and replay would miss a "
                'change. Name those files and folders, as in depends_on=["migrations"].'
            )

        watch = Watch(None, refuse, list, guarded=False)
        reads = inputs.Inputs(inputs.Folders(self._root, os.getcwd, set(), list))
        inside = scope.Scope(None, None, watch, files=reads, is_worlds=True)
        own, token = self.own(), seeding.set(self)
        try:
            with hooks.in_place(scope.hooks, acts.hooks, inputs.hooks, _hooks):
                called(self._fn, *args, inside=inside)
        except Exception as error:
            frames = (f for f in traceback.extract_tb(error.__traceback__) if f.line)
            places = [f"{f.filename}, line {f.lineno}: " for f in frames if in_project(f.filename)]
            problem = f"the seed {self} raised {type(error).__name__}: {error}"
            raise watch.refused or SeedError("".join([*places[-1:], problem])) from error
        finally:
            seeding.reset(token)
        if watch.refused:
            raise watch.refused
        read = *reads.files, *_migrations(reads.files)
        self.found |= {_FILE + os.path.relpath(path, self._root) for path in read}
        self.as_run = own | self.files(())

    def own(self) -> dict[str, str]:
        redactor = Redactor()
        for placeholder, text in self._aliases.items():
            redactor.alias(placeholder, text)
        return {"the seed's name": str(self)} | Sources(self._fn, None, redactor).digests()

    def files(self, names: Iterable[str]) -> dict[str, str]:
        digests = {}
        for name in sorted({*self.found, *names}):
            if name.startswith(_FILE):
                digests[name] = inputs.digest_of(self._root / name.removeprefix(_FILE))
            elif name.startswith(_MODEL):
                with suppress(ImportError, AttributeError, ValueError, OSError):
                    model = pkgutil.resolve_name(name.removeprefix(_MODEL))
                    text = "".join(map(inspect.getsource, filter(is_projects, model.__mro__)))
                    digests[name] = fingerprint_of(text)[:12]
        for top in self._depends_on or ():
            if not top.exists():
                raise SeedError(f"depends_on= names {top}, which is not there. Correct the path.")
            for path in sorted([top, *top.rglob("*")]):
                name = path.relative_to(top.parent).as_posix()
                if "/." not in name and "__pycache__" not in name:
                    digests[f"{name}, in depends_on,"] = inputs.digest_of(path)
        return digests


def called(fn: Callable[..., Any], *args: object, inside: scope.Scope | None = None) -> Any:
    """Call a user's function, sync or async, as the world's own work, which no cassette holds.

    Under an event loop it gets a thread, since it may start a loop, as Alembic's `env.py` does.
    """
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    def run() -> Any:
        hooks.current.set(inside or scope.Scope(None, None, is_worlds=True))
        result = fn(*args)
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    context = copy_context()
    if asyncio._get_running_loop() is None:
        return context.run(run)
    with ThreadPoolExecutor(1) as pool:
        return hooks.within(None, pool.submit, context.run, run).result()


def _migrations(read: Collection[Path]) -> Iterator[Path]:
    """Those in a folder that the seed listed, which it may have imported, and what they import."""
    for folder in filter(Path.is_dir, read):
        for file in folder.glob("*.py"):
            if file in read or (folder / "__init__.py").exists():
                yield file
                modules = (sys.modules.get(name) for name in _imports(file))
                files = filter(None, (getattr(module, "__file__", None) for module in modules))
                yield from (Path(each).resolve() for each in files if in_project(each))


def _imports(file: Path) -> Iterator[str]:
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                for name in (f"{node.module}.{alias.name}" for alias in node.names):
                    yield name if name in sys.modules else str(node.module)


@_hooks.on("sqlalchemy.sql.schema", "MetaData.create_all")
def _create_all(real: hooks.Real, metadata: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The tables come from classes that the seed never names."""
    if seed := seeding.get():
        classes: list[type] = [object]
        for cls in classes:
            classes += type.__subclasses__(cls)
            if getattr(vars(cls).get("__table__"), "metadata", None) is metadata:
                seed.found.add(f"{_MODEL}{cls.__module__}:{cls.__qualname__}")
    return real(metadata, *args, **kwargs)
