"""`sandbox diff` and `merge`, which git can call too."""

import difflib
import html
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from sandbox import _files
from sandbox._cassette import branches, store
from sandbox._cassette.compare import Difference, compare, outline
from sandbox._cassette.format import CASSETTE
from sandbox._cli.cassettes import conversation, to_show
from sandbox._cli.common import AsJson, exit_unless, plain, say, say_json
from sandbox._errors import CassetteError, SandboxError
from sandbox._http import upkeep as http
from sandbox._text import one_line

_DIGEST = re.compile(r"[-+] (seed|world|code of .*?|digests.*?): ")
_STYLES = {"+": "green", "-": "red"}
_SHOWN = 20


def diff(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="OLD NEW | --base REV PATH...",
            help="Cassettes or .http files. One alone is printed, for git's textconv.",
        ),
    ],
    base: Annotated[
        str | None,
        typer.Option(metavar="REV", help="Show what changed in these files or folders since then."),
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Print every line that differs.")] = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="For a pull request.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the calls that were added, removed and changed. It exits 1 if there are any."""
    if base is None and len(paths) == 1:
        _textconv(paths[0])
        return
    if base is not None:
        files = dict(_since(base, paths, full))
    elif len(paths) == 2:
        files = {"": _compare(paths[0], paths[1], full, digests=True)}
    else:
        raise typer.BadParameter("give two files, or --base and any number of files or folders")
    changed = {name: found for name, found in files.items() if found.lines}
    if as_json:
        data = {name: found.data for name, found in changed.items()}
        say_json({"same": not changed, **({"files": data} if base else files[""].data)})
    elif markdown:
        say(*[_folded(name, found) for name, found in changed.items()] or ["No difference."])
    else:
        lines = [line for name, found in changed.items() for line in [name, *found.lines] if line]
        styled = [plain(line, _STYLES.get(line.lstrip()[:1], "")) for line in lines]
        say(*styled or [plain("No difference.")])
    exit_unless(not changed)


class _Found(NamedTuple):
    data: dict[str, Any]
    lines: list[str]  # none if the files are alike


def _compare(old: Path, new: Path, full: bool, *, digests: bool) -> _Found:
    if _kind(old, new) == "http":
        was, now = ("\n".join(conversation(path, full=True)).splitlines() for path in (old, new))
        lines = list(difflib.unified_diff(was, now, lineterm=""))[2:]
        return _Found({"lines": lines}, lines)
    found = list(compare(to_show(store.read(old)), to_show(store.read(new))))
    if not digests:
        found = [each for each in map(_less_digests, found) if each.lines or each.call != "header"]
    lines = []
    for each in found:
        shown = each.lines if full else each.lines[:_SHOWN]
        more = [f"... and {len(each.lines) - len(shown):,} more; see --full"] * (
            shown != each.lines
        )
        lines.append(one_line(f"{each.kind} {each.call}{each.after and f' after {each.after}'}"))
        lines += [f"    {one_line(line)}" for line in shown + more]
    kinds = Counter(each.kind for each in found if each.call != "header")
    counts = ", ".join(f"{kinds[kind]:,} {kind}" for kind in ("added", "removed", "changed"))
    return _Found({"differences": found}, [*lines, f"Calls: {counts}."] if found else [])


def _less_digests(found: Difference) -> Difference:
    """A digest tells a reader only that something changed, so that is all that is said of it."""
    signs: dict[str, set[str]] = {}
    for line in found.lines:
        if digest := _DIGEST.match(line):
            signs.setdefault(digest[1], set()).add(line[0])
    named = [f"~ {field} changed" for field in signs if len(signs[field]) == 2]
    return replace(found, lines=[line for line in found.lines if not _DIGEST.match(line)] + named)


def _since(revision: str, paths: list[Path], full: bool) -> Iterator[tuple[str, _Found]]:
    """The working files against the commit where this branch left `revision`, as in a review."""
    root = Path(os.fsdecode(_git("rev-parse", "--show-toplevel").rstrip(b"\n")))
    commit = _git("merge-base", "--end-of-options", revision, "HEAD").decode().strip()
    for path in paths:
        if not _git("ls-tree", commit, "--", path):
            path.stat()  # a mistyped path is not "no difference"
    edited = _git(
        "diff", "--name-only", "--no-renames", "--no-relative", "-z", commit, "--", *paths
    )
    edited += _git("ls-files", "--others", "--exclude-standard", "--full-name", "-z", "--", *paths)
    for raw in sorted(set(filter(None, edited.split(b"\0")))):
        name = os.fsdecode(raw)
        with tempfile.TemporaryDirectory() as folder:
            old, new = Path(folder, "old"), root / name
            held = _git("ls-tree", "--full-tree", commit, "--", name)
            old.write_bytes(held and _git("cat-file", "blob", f"{commit}:{name}"))
            new = new if new.exists() else Path(os.devnull)
            if _kind(old, new) in ("cassette", "http") and new.suffix != ".partial":
                try:
                    yield name, _compare(old, new, full, digests=False)
                except CassetteError as error:
                    problem = str(error).replace(str(old), f"{revision}:{name}")
                    yield name, _Found({"error": problem}, [problem])


def _git(*args: str | Path) -> bytes:
    ended = subprocess.run(["git", "--literal-pathspecs", *args], capture_output=True)
    if ended.returncode:
        said = ended.stderr.decode(errors="replace").strip() or "the histories don't meet"
        raise SandboxError(
            f"git {args[0]} failed: {said}. --base needs a clone that holds that revision and "
            "where this branch left it; in a shallow one, run `git fetch --unshallow`."
        )
    return ended.stdout


def _folded(name: str, found: _Found) -> str:
    """A sign must begin its line to be colored."""
    text = "\n".join(re.sub(r"^    ([-+~])", r"\1   ", line) for line in found.lines)
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    title = html.escape(one_line(name or "Differences"))
    return (
        f"<details open><summary>{title}</summary>\n\n{fence}diff\n{text}\n{fence}\n\n</details>\n"
    )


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
