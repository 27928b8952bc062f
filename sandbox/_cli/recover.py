"""`sandbox recover`."""

from pathlib import Path
from typing import Annotated

import typer

from sandbox._cassette import store
from sandbox._cli.output import AsJson, count, say, say_json


def recover(
    cassette: Annotated[Path, typer.Argument(help="The cassette, not its .partial file.")],
    as_json: AsJson = False,
) -> None:
    """Add an unfinished recording's calls to its cassette."""
    if cassette.suffix == ".partial":
        raise typer.BadParameter(f"name the cassette, {cassette.with_suffix('').with_suffix('')}")
    partials = store.abandoned(cassette)
    if not partials:
        store.read_existing(cassette)  # a mistyped path is not "nothing to recover"
    added = store.recover(cassette)
    if as_json:
        say_json({"cassette": cassette, "partials": partials, "added": added})
    elif partials:
        say(f"Added {count(added, 'call')} from {count(len(partials), 'recording')} to {cassette}.")
    else:
        say(f"{cassette} has no unfinished recording.")
