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
_COMMANDS = {
    "run": "suites:run",
    "sweep": "suites:sweep",
    "rescore": "suites:rescore",
    "audit": "suites:audit",
    "gate": "verdicts:gate",
    "report": "verdicts:report",
    "history": "verdicts:history",
    "show": "cassettes:show",
    "diff": "upkeep:diff",
    "merge": "upkeep:merge",
    "verify": "cassettes:verify",
    "import": "importing:import_",
    "mcp": "mcp:mcp",
    "recover": "cassettes:recover",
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
        self.commands = _OnDemand(_COMMANDS)


app = typer.Typer(
    cls=_Group,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"tool-sandbox {version('tool-sandbox')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Record, replay, break and score the tools of an LLM agent.

    The exit status is 0 for success, 1 for a failed check, and 2 for a wrong call or unreadable
    input.
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe may not take every character
    try:
        app(prog_name="sandbox")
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
