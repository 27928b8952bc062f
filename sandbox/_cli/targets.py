"""Finding the user's objects, named as `file.py`, `file.py:name` or `module:name`."""

import importlib
import importlib.util
import sys
import traceback
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType
from typing import Any

from sandbox._errors import SandboxError


def load(target: str) -> Any:
    """The named object, or the module itself where no name is given."""
    source, colon, name = target.rpartition(":")
    if not colon or target.endswith(".py"):  # the colon may be a drive's
        source, name = target, ""
    found: Any = _module(source)
    for part in filter(None, name.split(".")):
        if not hasattr(found, part):
            close = get_close_matches(part, dir(found), 1)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise SandboxError(f"{source} has no {name}.{hint}")
        found = getattr(found, part)
    return found


def call(target: str, *args: object) -> Any:
    factory = load(target)
    try:
        return factory(*args)
    except SandboxError:
        raise
    except Exception as error:
        raise SandboxError(f"Calling {target} failed. {_describe(error)}") from None


def _module(source: str) -> ModuleType:
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise SandboxError(f"There is no file {source}.")
    if not (is_file or all(part.isidentifier() for part in source.split("."))):
        raise SandboxError(f"{source!r} is not file.py, file.py:name or module:name.")
    _search_first(Path.cwd())
    try:
        return _file(Path(source).resolve()) if is_file else importlib.import_module(source)
    except SandboxError:
        raise
    except (Exception, SystemExit) as error:
        raise SandboxError(f"Can't load {source}. {_describe(error)}") from None


def _file(path: Path) -> ModuleType:
    """Under its dotted name where it has one, so that its classes match a cassette's."""
    _search_first(path.parent)
    for root in Path.cwd(), path.parent:
        spec = None
        with suppress(ValueError, ModuleNotFoundError):
            spec = importlib.util.find_spec(".".join(path.relative_to(root).with_suffix("").parts))
        if spec and spec.origin and Path(spec.origin).resolve() == path:
            return importlib.import_module(spec.name)
    # Another module has its name, or the name has a dot in it.
    name = "_file_" + "".join(c if c.isalnum() else "_" for c in str(path))
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _describe(error: BaseException) -> str:
    """An error in the user's code, with the last line of theirs that ran."""
    text = "".join(traceback.format_exception_only(error)).strip()
    libraries = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), "<")
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(libraries)]
    return f"{theirs[-1].filename}, line {theirs[-1].lineno}: {text}" if theirs else text
