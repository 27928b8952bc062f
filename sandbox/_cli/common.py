"""What every command shares: its options, the user's objects, printing and the exit status."""

import functools
import importlib.util
import inspect
import json
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, is_dataclass
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import msgspec
import typer

from sandbox._errors import SandboxError
from sandbox._redaction import Pseudonym, Redactor, Secret
from sandbox._text import printable

FAILED_CHECK, WRONG_CALL, INCONCLUSIVE = 1, 2, 3
CODE = "FILE.py:NAME"  # how an option names what `load` finds


def option(help: str, metavar: str | None = None, **more: Any) -> Any:
    return typer.Option(help=help, metavar=metavar, **more)


Many = list[str] | None
AsJson = Annotated[bool, option("Print one JSON value, for machines.")]


@dataclass(frozen=True)
class Recording:
    """The options of the commands that stand in for a test's `Sandbox` and `wrap`."""

    writes: Annotated[Many, option("Tools that change state, or '' for none.", "GLOB,...")] = None
    ignore: Annotated[Many, option("Arguments to leave out of key and file.", "NAME,...")] = None
    redact: Annotated[Many, option("Fields to redact.", "FIELD,...")] = None
    redact_pattern: Annotated[Many, option("Text to redact.", "REGEX")] = None
    secret: Annotated[Many, option("Environment variables to redact.", "VARIABLE,...")] = None
    pseudonym: Annotated[Many, option("Fields to keep as distinct digests.", "FIELD,...")] = None
    reveal: Annotated[Many, option("Credential fields that are test data.", "FIELD,...")] = None

    @functools.cached_property
    def wrapping(self) -> dict[str, Any]:
        return {"writes": self.writes and names(self.writes), "ignore": names(self.ignore)}

    @functools.cached_property
    def redaction(self) -> dict[str, Any]:
        rules = [*names(self.redact), *patterns(self.redact_pattern, "--redact-pattern")]
        rules += (Secret(name, variable(name, "--secret")) for name in names(self.secret))
        rules += map(Pseudonym, names(self.pseudonym))
        return {"redact": rules, "reveal": names(self.reveal)}


def names(values: Many) -> list[str]:
    """The names in an option that may be repeated or comma-separated."""
    return [name for value in values or () for part in value.split(",") if (name := part.strip())]


def variable(name: str, flag: str) -> str:
    if not os.environ.get(name):  # the name is not shown, in case it is the secret itself
        raise SandboxError(f"{flag} takes the name of an environment variable that is set.")
    return os.environ[name]


def patterns(texts: Many, flag: str) -> list[Any]:
    try:
        return list(map(re.compile, texts or ()))
    except re.error as error:
        raise SandboxError(f"{flag} {error.pattern!r}: {error}.") from None


def load(target: str) -> Any:
    """The user's object, named as `file.py:name` or `module:name`, or with no name its module."""
    source, colon, name = target.rpartition(":")
    if not colon or target.endswith(".py"):  # the colon may be a drive's
        source, name = target, ""
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise SandboxError(f"There is no file {source}.")
    if not (is_file or all(part.isidentifier() for part in source.split("."))):
        raise SandboxError(f"{source!r} is not file.py, file.py:name or module:name.")
    folders = [Path(source).resolve().parent] * is_file + [Path.cwd()]
    sys.path[:0] = [str(folder) for folder in folders if str(folder) not in sys.path]
    with _users_code(f"Can't load {source}."):
        found = _file(Path(source).resolve()) if is_file else importlib.import_module(source)
    for part in filter(None, name.split(".")):
        if not hasattr(found, part):
            hints = (f" Did you mean {close}?" for close in get_close_matches(part, dir(found), 1))
            raise SandboxError(f"{source} has no {name}.{''.join(hints)}")
        found = getattr(found, part)
    return found


def call(target: str, *args: object) -> Any:
    with _users_code(f"Calling {target} failed."):
        return load(target)(*args)


def _file(path: Path) -> ModuleType:
    """Under its dotted name where it has one, so that its classes match a cassette's."""
    for root in Path.cwd(), path.parent:
        spec = None
        with suppress(ValueError, ModuleNotFoundError):
            spec = importlib.util.find_spec(".".join(path.relative_to(root).with_suffix("").parts))
        if spec and spec.origin and Path(spec.origin).resolve() == path:
            return importlib.import_module(spec.name)
    # Another module has its name, or the name has a dot in it.
    if (name := "_file_" + re.sub(r"\W", "_", str(path))) not in sys.modules:
        own: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(own)
        own.loader.exec_module(sys.modules[name])
    return sys.modules[name]


@contextmanager
def _users_code(problem: str) -> Iterator[None]:
    """An error in it is told with the last line of theirs that ran."""
    try:
        yield
    except SandboxError:
        raise
    except (Exception, SystemExit) as error:
        libraries = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), "<")
        frames = traceback.extract_tb(error.__traceback__)
        places = [f"{frame.filename}, line {frame.lineno}: " for frame in frames]
        theirs = [place for place in places if not place.startswith(libraries)]
        text = "".join(theirs[-1:] + traceback.format_exception_only(error)).strip()
        raise SandboxError(f"{problem} {text}") from None


class Styled(str):
    """Text whose terminal escapes are our own. Those in any other are spelled out."""


def styled(text: object, rest: object = "", **style: Any) -> Styled:
    return Styled(typer.style(printable(text), **style) + printable(rest))


def verdict(passed: bool, text: str) -> Styled:
    return styled("PASS " if passed else "FAIL ", text, fg="green" if passed else "red", bold=True)


def say(*lines: object, stderr: bool = False) -> None:
    text = "\n".join(line if isinstance(line, Styled) else printable(line) for line in lines)
    typer.echo(text, err=stderr, nl=bool(lines), color=False if os.getenv("NO_COLOR") else None)


def finish(as_json: bool, data: Any, *lines: object, passed: bool = True) -> None:
    """Print what a command found, for machines or for people, and exit with its status."""
    if as_json:  # ASCII, so that neither the terminal nor its encoding can misread it
        print(json.dumps(msgspec.to_builtins(data, enc_hook=str), indent=2))
    else:
        say(*lines)
    if not passed:
        raise typer.Exit(FAILED_CHECK)


def as_command(command: Callable[..., None]) -> Callable[..., None]:
    """A parameter that is a dataclass stands for its fields, so that commands can share options.

    An error becomes a message and status 2, so that 1 is always a failed check.
    """
    own = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in own if is_dataclass(p.annotation)}
    shared = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def note(kind: str, color: str, message: object) -> None:
        say(styled(f"{kind}: ", message, fg=color, bold=True), stderr=True)

    @functools.wraps(command)
    def run(**options: Any) -> None:
        as_json = options.get("as_json")
        for name, group in groups.items():
            options[name] = group(**{field: options.pop(field) for field in shared[name]})
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_: note("warning", "yellow", message)
                return command(**options)
        except (typer.Exit, typer.Abort, BrokenPipeError):
            raise
        except SandboxError as error:
            message = "\n".join([str(error), *getattr(error, "__notes__", ())])
        except OSError as error:
            message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
        except Exception:  # a bug, here or in the user's code, so its place matters
            message = traceback.format_exc().rstrip()
        message = Redactor().text(message)  # the user's own error may quote a key or a URL
        note("error", "red", message)
        finish(bool(as_json), {"error": message})
        raise typer.Exit(WRONG_CALL)

    flat = [p for each in own for p in shared.get(each.name, {each.name: each}).values()]
    for switch in (p for p in flat if p.default is False):  # which needs no --no- form
        flag = "--" + switch.name.removeprefix("as_").replace("_", "-")
        switch.annotation.__metadata__[0].default = flag
    vars(run)["__signature__"] = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])
    return run
