"""What every command shares: its options, the user's objects, printing and the exit status."""

import functools
import importlib
import importlib.util
import inspect
import json
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, redirect_stdout, suppress
from dataclasses import is_dataclass
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import msgspec
import typer
from rich.console import Console, RenderableType
from rich.text import Text

from sandbox._errors import SandboxError
from sandbox._redaction import Pseudonym, Redactor, Rule, Secret
from sandbox._text import printable

FAILED_CHECK = 1
WRONG_CALL = 2


def listing(metavar: str, help: str, *flags: str) -> Any:
    """An option that `names` reads."""
    return typer.Option(*flags, metavar=f"{metavar},...", help=help)


def target(help: str) -> Any:
    """An option that `load` reads."""
    return typer.Option(metavar="FILE.py:NAME", help=help)


Many = list[str] | None
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value, for machines.")]
Writes = Annotated[Many, listing("TOOL", "Tools that change state, by name or glob; '' for none.")]
Ignore = Annotated[Many, listing("ARGUMENT", "Arguments that are left out of key and file.")]
Redact = Annotated[Many, listing("FIELD", "Fields to redact.", "--redact")]
Pattern = Annotated[Many, typer.Option("--redact-pattern", metavar="REGEX", help="Text to redact.")]
Secrets = Annotated[Many, listing("VARIABLE", "Environment variables to redact.", "--secret")]
Reveal = Annotated[Many, listing("FIELD", "Credential fields that are only test data.", "--reveal")]
Pseudonyms = Annotated[Many, listing("FIELD", "Fields to keep as distinct digests.", "--pseudonym")]


def names(values: Many) -> list[str]:
    """The names in an option that may be repeated or comma-separated."""
    return [name for value in values or () for part in value.split(",") if (name := part.strip())]


def rules(fields: Many, patterns: Many, secrets: Many, pseudonyms: Many) -> list[Rule]:
    return [
        *names(fields),
        *map(pattern, patterns or ()),
        *(Secret(name, variable(name, "--secret")) for name in names(secrets)),
        *map(Pseudonym, names(pseudonyms)),
    ]


def variable(name: str, option: str) -> str:
    if not os.environ.get(name):
        # The name is not shown, in case it is the secret itself.
        raise typer.BadParameter(
            "it takes the name of an environment variable that is set", param_hint=option
        )
    return os.environ[name]


def pattern(text: str, option: str = "--redact-pattern") -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise typer.BadParameter(f"{text!r}: {error}", param_hint=option) from None


def load(target: str) -> Any:
    """The user's object, named as `file.py:name` or `module:name`, or with no name its module."""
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


def plain(value: object, style: str = "") -> Text:
    """Users' text is never markup or a terminal escape."""
    return Text(printable(value), style)


def verdict(passed: bool, text: str) -> Text:
    word = ("PASS ", "bold green") if passed else ("FAIL ", "bold red")
    return Text.assemble(word, plain(text))


def stdout_aside() -> AbstractContextManager[object]:
    """What the user's code prints goes to stderr, so that stdout is the command's own."""
    return redirect_stdout(sys.stderr)


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(*lines: RenderableType, stderr: bool = False) -> None:
    """Print without wrapping, so that a path or a line of code can be copied whole."""
    texts = (plain(line) if isinstance(line, str) else line for line in lines)
    console(stderr=stderr).print(*texts, sep="\n", soft_wrap=True)


def say_json(value: Any) -> None:
    # ASCII, so that neither the terminal nor its encoding can misread it.
    json.dump(msgspec.to_builtins(value, enc_hook=str), sys.stdout, indent=2)
    sys.stdout.write("\n")


def exit_unless(passed: bool) -> None:
    if not passed:
        raise typer.Exit(FAILED_CHECK)


def as_command(command: Callable[..., None]) -> Callable[..., None]:
    """A parameter that is a dataclass stands for its fields, so that commands can share options.

    An error becomes a message and status 2, so that 1 is always a failed check.
    """
    own = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        each.name: each.annotation for each in own if is_dataclass(each.annotation)
    }
    shared = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def run(**options: Any) -> None:
        as_json = options.get("as_json")
        for name, group in groups.items():
            options[name] = group(**{field: options.pop(field) for field in shared[name]})
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_: _note("warning", "yellow", message)
                return command(**options)
        except (typer.Exit, typer.Abort, typer.BadParameter, BrokenPipeError):
            raise
        except SandboxError as error:
            message = "\n".join([str(error), *getattr(error, "__notes__", ())])
        except OSError as error:
            message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
        except Exception:  # a bug, here or in the user's code, so its place matters
            message = traceback.format_exc().rstrip()
        message = Redactor().text(message)  # the user's own error may quote a key or a URL
        _note("error", "red", message)
        if as_json:
            say_json({"error": message})
        raise typer.Exit(WRONG_CALL)

    flat = [p for each in own for p in shared.get(each.name, {each.name: each}).values()]
    vars(run)["__signature__"] = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])
    return run


def _note(kind: str, color: str, message: object) -> None:
    say(Text.assemble((f"{kind}: ", f"bold {color}"), plain(message)), stderr=True)
