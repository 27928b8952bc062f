"""Exit statuses, and errors as messages."""

import functools
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import typer
from rich.text import Text

from sandbox._cli.output import plain, say, say_json
from sandbox._errors import SandboxError

FAILED_CHECK = 1
WRONG_CALL = 2


def exit_unless(passed: bool) -> None:
    if not passed:
        raise typer.Exit(FAILED_CHECK)


def explained(command: Callable[..., None]) -> Callable[..., None]:
    """Turn a command's errors into a message and status 2, so that 1 is always a failed check."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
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
        _note("error", "red", message)
        if options.get("as_json"):
            say_json({"error": message})
        raise typer.Exit(WRONG_CALL)

    return run


def _note(kind: str, color: str, message: object) -> None:
    say(Text.assemble((f"{kind}: ", f"bold {color}"), plain(message)), stderr=True)
