"""The `sandbox` command. Each subcommand is a typer function."""

import atexit
import io
import os
import pkgutil
import sys
import threading
from collections import UserDict
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from sandbox._cli.common import as_command

_GRACE_SECONDS = 3
_MODULES = {
    "suites": ["run", "sweep", "rescore", "audit", "gate", "report", "history"],
    "cassettes": ["show", "diff", "merge", "recover"],
    "importing": ["import_"],
    "tools": ["verify", "mcp"],
}


class _OnDemand(UserDict[str, Any]):
    """Imports only the command that is asked for, since git starts `diff` for every file."""

    def __getitem__(self, name: str) -> Any:
        alone = typer.Typer(add_completion=False, rich_markup_mode=None)
        alone.command(name)(as_command(pkgutil.resolve_name(f"{__name__}.{self.data[name]}")))
        return typer.main.get_command(alone)


class _Group(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        places = {n.rstrip("_"): f"{at}:{n}" for at, names in _MODULES.items() for n in names}
        self.commands = _OnDemand(places)


app = typer.Typer(cls=_Group, add_completion=False, rich_markup_mode=None, no_args_is_help=True)


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"tool-sandbox {version('tool-sandbox')}")
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_version, help="Show the version and exit.")


@app.callback(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
def _root(version: Annotated[bool, _VERSION] = False) -> None:
    """Record, replay, break and score the tools of an LLM agent.

    The exit status is 0 for success, 1 for a failed check, and 2 for a wrong call or unreadable
    input.
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe may not take every character
    try:
        typer.main.get_command(app)(prog_name="sandbox")
    except SystemExit as ending:
        watchdog = threading.Timer(_GRACE_SECONDS, _leave, [ending.code])
        watchdog.daemon = True
        watchdog.start()
        raise


def _leave(status: int | None) -> None:
    """A thread that a hung agent started would keep the interpreter from ever ending."""
    if any(not t.daemon and t is not threading.main_thread() for t in threading.enumerate()):
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(status or 0)
