"""`sandbox diff` and `merge`, which git can call too."""

import difflib
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from sandbox import _files
from sandbox._cassette import branches, store
from sandbox._cassette.compare import compare, outline
from sandbox._cassette.format import CASSETTE
from sandbox._cli.cassettes import conversation, to_show
from sandbox._cli.common import AsJson, exit_unless, plain, say, say_json
from sandbox._errors import CassetteError
from sandbox._http import upkeep as http
from sandbox._text import one_line

_COLORS = {"+": "green", "-": "red"}
_SHOWN = 20


def diff(
    old: Annotated[Path, typer.Argument(help="A cassette or its .http file.")],
    new: Annotated[Path | None, typer.Argument(help="Else OLD is printed, for textconv.")] = None,
    full: Annotated[bool, typer.Option("--full", help="Print every line that differs.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the calls that were added, removed and changed."""
    if new is None:
        _textconv(old)
    elif _kind(old, new) == "http":
        was, now = (list(conversation(path, full=True)) for path in (old, new))
        lines = list(difflib.unified_diff(was, now, str(old), str(new), lineterm=""))
        if as_json:
            say_json({"same": not lines, "lines": lines})
        else:
            say(*(plain(line, _COLORS.get(line[0], "")) for line in lines or ["No difference."]))
        exit_unless(not lines)
    else:
        _diff_cassettes(old, new, full, as_json)


def _diff_cassettes(old: Path, new: Path, full: bool, as_json: bool) -> None:
    found = list(compare(to_show(store.read(old)), to_show(store.read(new))))
    if as_json:
        say_json({"same": not found, "differences": found})
    else:
        for each in found:
            after = each.after and f" after {each.after}"
            lines = each.lines if full else each.lines[:_SHOWN]
            more = [f"... and {len(each.lines) - len(lines):,} more; see --full"]
            say(
                plain(one_line(f"{each.kind} {each.call}{after}"), "bold"),
                *(
                    plain(f"    {one_line(line)}", _COLORS.get(line[0], ""))
                    for line in lines + more * (lines != each.lines)
                ),
            )
        kinds = Counter(each.kind for each in found if each.call != "header")
        counts = ", ".join(f"{kinds[kind]:,} {kind}" for kind in ("added", "removed", "changed"))
        say(f"Calls: {counts}." if found else "No difference.")
    exit_unless(not found)


def _textconv(path: Path) -> None:
    """git gives up on a whole diff if this fails, so what can't be read is printed as it is."""
    kind, lines = _files.marker_of(path), None
    with suppress(CassetteError):
        if kind == "http":
            lines = list(conversation(path, full=True))
        elif kind == "cassette":
            lines = list(map(one_line, outline(to_show(store.read(path)))))
    text = _files.read_bytes(path) if lines is None else "\n".join([*lines, ""]).encode()
    sys.stdout.buffer.write(text)


def merge(
    base: Annotated[Path, typer.Argument(help="The version that both sides began with.")],
    ours: Annotated[Path, typer.Argument(help="This side's, which gets the result.")],
    theirs: Annotated[Path, typer.Argument(help="The other side's.")],
    as_json: AsJson = False,
) -> None:
    """Join two branches' versions of a cassette or an .http file.

    It exits 1 if it had to leave something out. OURS is then a whole cassette all the same.
    """
    if _kind(ours, theirs, base) == "http":
        notes = http.merge(base, ours, theirs)
        ours.touch()  # a file with no exchange is removed, but git reads this one back
    else:
        with _files.locked(ours, CassetteError):
            held = store.read_existing(ours)
            joined = branches.join(store.read(base), held, store.read_existing(theirs))
            if (joined.header, joined.lines) != (held.header, held.lines):
                _files.write_lines(ours, CASSETTE, joined.header, joined.lines)
        notes = joined.notes
    if as_json:
        say_json({"clean": not notes, "notes": notes})
    elif notes:
        say(*notes, "The rest is merged. Run in extend mode to record again what tests still need.")
    exit_unless(not notes)


def _kind(*paths: Path) -> str | None:
    """git's temporary files have no telling names, and one may be empty."""
    for path in paths:
        path.stat()  # a mistyped path is not an empty file
    return next(filter(None, map(_files.marker_of, paths)), None)
