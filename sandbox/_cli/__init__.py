"""The `sandbox` command. Each subcommand is a typer function."""

import atexit
import io
import os
import sys
import threading
from typing import Annotated

import typer

from sandbox._cli.cassettes import recover, show, verify
from sandbox._cli.common import explained
from sandbox._cli.importing import import_
from sandbox._cli.mcp import mcp
from sandbox._cli.suites import audit, rescore, run, sweep
from sandbox._cli.upkeep import diff, merge
from sandbox._cli.verdicts import gate, report

_GRACE_SECONDS = 3

app = typer.Typer(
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


_OF_SUITES = run, sweep, rescore, audit, gate, report
for _command in *_OF_SUITES, show, diff, merge, verify, import_, mcp, recover:
    app.command(_command.__name__.rstrip("_"))(explained(_command))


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
