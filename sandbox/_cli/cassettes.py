"""The commands that need only a cassette: `sandbox show`, `diff`, `merge` and `recover`."""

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
from typing import Annotated, Any

import msgspec
import typer
from msgspec import Raw

from sandbox import _files
from sandbox._cassette import branches, store
from sandbox._cassette.compare import Difference, compare, outline
from sandbox._cassette.diff import describe_line
from sandbox._cassette.format import CASSETTE, Cassette, Line
from sandbox._cli.common import AsJson, Styled, finish, option, styled
from sandbox._codec.stored import parse
from sandbox._errors import CassetteError, SandboxError
from sandbox._http import upkeep as http
from sandbox._http.file import Exchange
from sandbox._redaction import Redactor
from sandbox._text import clip, one_line, plural

_DIGEST = re.compile(r"[-+] (seed|world|code of .*?|digests.*?|requests\S*\.state): ")
_VERDICT = "stored verdict"
_COLORS = {"+": "green", "-": "red"}
_CHARACTERS_SHOWN, _LINES_SHOWN = 80, 20

Full = Annotated[bool, option("Shorten nothing.")]
Found = tuple[dict[str, Any], list[str]]  # how two files differ, as data and as lines of text


def show(
    cassette: Annotated[Path, typer.Argument(help="A cassette, or its .http file.")],
    full: Full = False,
    as_json: AsJson = False,
) -> None:
    """Show a cassette as a tree of states, or its .http file as a conversation."""
    if _files.marker_of(cassette) == "http":
        return finish(as_json, {"lines": (lines := _conversation(cassette, full))}, *lines)
    held = _legible(store.read_existing(cassette))
    header, states = held.header, [None, *held.writes]
    assert header is not None
    if as_json:
        return finish(True, {"header": header, "states": [_state(held, id) for id in states]})
    width = len(str(max(held.numbers, default=0)))
    rows = [_row(f"{held.numbers[n]:>{width}}  {at}", held.lines[n], full) for n, at in _walk(held)]
    verdicts = sum(line.verdict for line in held.lines)
    facts = [plural(len(rows) - verdicts, "call"), plural(len(states), "state")]
    facts += [plural(verdicts, _VERDICT)] if verdicts else []
    facts += [f"now {header.now}"] if header.now else []
    facts += [f"world {header.world.kind} {header.world.seed[:12]}"] if header.world else []
    return finish(False, None, styled(f"{cassette}: {', '.join(facts)}", bold=True), *rows)


def _legible(cassette: Cassette) -> Cassette:
    """With each of a suite's verdicts as a read in its state, so that a review does not miss it."""
    for index, line in enumerate(cassette.lines):
        if line.verdict:
            grounds = msgspec.json.decode(line.args) | msgspec.json.decode(line.digests or b"{}")
            check = {"of": line.tool.removeprefix("check ")}
            line.args, line.digests = (Raw(msgspec.json.encode(d)) for d in (check, grounds))
            line.tool = _VERDICT
            cassette.children.setdefault(line.after, []).append(index)
    # Format 1 kept credentials that no rule named, which are not to reach a terminal or a log.
    if cassette.header and cassette.header.format == 1:
        redactor = Redactor()
        for line in cassette.lines * 2:  # a secret that a later call names may be in an earlier one
            for name, raw in {"args": line.args, "vary": line.vary, **line.parts()}.items():
                setattr(line, name, raw and Raw(redactor.json(bytes(raw))))
    return cassette


def _conversation(path: Path, full: bool = True) -> list[str]:
    return list(map(Redactor().text, http.show(path, full)))


def _walk(cassette: Cassette) -> Iterator[tuple[int, str]]:
    """Each line's index, with the branches drawn before it.

    A state's largest branch comes last and is not indented, so n lines nest at most log2(n) deep.
    """
    lines, sizes = cassette.lines, Counter[str | None]()
    opens = [line.id is not None and cassette.writes[line.id] is line for line in lines]
    for index, line in reversed(list(enumerate(lines))):  # a write comes before what follows it
        sizes[line.after] += 1 + sizes[line.id] * opens[index]

    def rows(state: str | None, depth: int) -> list[tuple[int, int, bool]]:
        here = cassette.children.get(state, [])
        here = sorted(here, key=lambda index: opens[index] and 1 + sizes[lines[index].id])
        return [(index, depth, opens[index] and index != here[-1]) for index in reversed(here)]

    pending = rows(None, 0)
    while pending:
        index, depth, aside = pending.pop()
        yield index, "│ " * depth + "├─" * aside
        pending += rows(lines[index].id, depth + aside) if opens[index] else []


def _row(margin: str, line: Line, full: bool) -> Styled:
    def part(word: str, raw: Raw | bytes) -> str:
        text = bytes(raw).decode()
        return text and one_line(f" {word} {text if full else clip(text, _CHARACTERS_SHOWN)}")

    error = bytes(line.error)
    match parse(error or b"null"):
        case {"!exception": [str(name), list(args), *_]} if not full:
            error = b"%b(%b)" % (name.split(":")[-1].encode(), msgspec.json.encode(args)[1:-1])
    call = one_line(f"{line.tool}{bytes(line.args).decode()}" if full else describe_line(line))
    call += part("for", line.vary) + part("for", line.bound) + part("under", line.under.encode())
    effect = f" [{line.effect}]" if line.effect not in (None, "write") else ""
    for sent in msgspec.json.decode(line.requests or b"[]", type=list[Exchange]):
        effect += part("sends", str(sent.request).encode())
    return Styled(
        styled(margin, dim=True)
        + styled(f"{'●' if line.effect else '·'} {call}", bold=bool(line.effect))
        + styled(effect + part("->", line.result) + part("yields", line.items), dim=True)
        + styled(part("raises", error), fg="red")
    )


def _state(cassette: Cassette, id: str | None) -> dict[str, Any]:
    """In a flat list, since a long chain of writes would nest too deeply for a JSON reader."""
    calls = [
        {"line": cassette.numbers[index], "effect": None, "id": None}
        | msgspec.json.decode(msgspec.json.encode(cassette.lines[index]))
        for index in cassette.children.get(id, ())
    ]
    return {"id": id, "after": id and cassette.writes[id].after, "calls": calls}


def diff(
    paths: Annotated[list[Path], typer.Argument(metavar="OLD NEW | --base REV PATH...")],
    base: Annotated[str | None, option("What changed in the paths since then.", "REV")] = None,
    full: Full = False,
    markdown: Annotated[bool, option("For a pull request.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the calls that were added, removed and changed. It exits 1 if there are any.

    It takes cassettes and .http files. One alone is printed, for git's textconv.
    """
    if base is None and len(paths) == 1:
        return _textconv(paths[0])
    if base == "" or (base is None and len(paths) > 2):
        raise SandboxError("Give two files, or --base REV and any number of files or folders.")
    files = dict(_since(base, paths, full)) if base else {"": _compare(*paths[:2], full=full)}
    changed, text = {name: data for name, (data, lines) in files.items() if lines}, list[str]()
    for name in changed:
        lines = files[name][1]
        text += [_folded(name, lines)] if markdown else filter(None, [name, *lines])
    colored = [styled(line, fg=_COLORS.get(line.lstrip()[:1])) for line in text]
    data = {"same": not changed, **({"files": changed} if base else files[""][0])}
    return finish(as_json, data, *colored or [styled("No difference.")], passed=not changed)


def _compare(old: Path, new: Path, *, full: bool, digests: bool = True) -> Found:
    if _kind(old, new) == "http":
        was, now = ("\n".join(_conversation(path)).splitlines() for path in (old, new))
        lines = list(difflib.unified_diff(was, now, lineterm=""))[2:]
        return {"lines": lines}, lines
    found, lines = list(compare(_legible(store.read(old)), _legible(store.read(new)))), []
    if not digests:
        found = [each for each in map(_less_digests, found) if each.lines or each.call != "header"]
    for each in found:
        lines.append(one_line(f"{each.kind} {each.call}{each.after and f' after {each.after}'}"))
        lines += [f"    {one_line(line)}" for line in each.lines[: None if full else _LINES_SHOWN]]
        if not full and (more := len(each.lines[_LINES_SHOWN:])):
            lines.append(f"    ... and {more:,} more; see --full")
    kinds = Counter(e.kind for e in found if e.call.partition("(")[0] not in ("header", _VERDICT))
    counts = ", ".join(f"{kinds[kind]:,} {kind}" for kind in ("added", "removed", "changed"))
    return {"differences": found}, lines and [*lines, f"Calls: {counts}."]


def _less_digests(found: Difference) -> Difference:
    """A digest tells a reader only that something changed, so that is all that is said of it."""
    fields = Counter(digest[1] for line in found.lines if (digest := _DIGEST.match(line)))
    named = [f"~ {name} changed" for name, sides in fields.items() if sides > 1]
    return replace(found, lines=[line for line in found.lines if not _DIGEST.match(line)] + named)


def _since(revision: str, paths: list[Path], full: bool) -> Iterator[tuple[str, Found]]:
    """The working files against the commit where this branch left `revision`, as in a review."""
    root = Path(os.fsdecode(_git("rev-parse --show-toplevel").rstrip(b"\n")))
    commit = _git("merge-base --end-of-options", revision, "HEAD").decode().strip()
    for path in paths:
        if not _git(f"ls-tree {commit} --", path):
            path.stat()  # a mistyped path is not "no difference"
    edited = _git(f"diff --name-only --no-renames --no-relative -z {commit} --", *paths)
    edited += _git("ls-files --others --exclude-standard --full-name -z --", *paths)
    with tempfile.TemporaryDirectory() as folder:
        for name in sorted(map(os.fsdecode, set(edited.split(b"\0")) - {b""})):
            old, new = Path(folder, "old"), root / (name if (root / name).exists() else os.devnull)
            held = _git(f"ls-tree --full-tree {commit} --", name)
            old.write_bytes(held and _git("cat-file blob", f"{commit}:{name}"))
            try:
                if _kind(old, new) in ("cassette", "http") and new.suffix != ".partial":
                    yield name, _compare(old, new, full=full, digests=False)
            except CassetteError as error:
                problem = str(error).replace(str(old), f"{revision}:{name}")
                yield name, ({"error": problem}, [problem])


def _git(words: str, *args: str | Path) -> bytes:
    ran = subprocess.run(["git", "--literal-pathspecs", *words.split(), *args], capture_output=True)
    if ran.returncode:
        said = ran.stderr.decode(errors="replace").strip() or "the histories don't meet"
        raise SandboxError(
            f"git {words.split()[0]} failed: {said}. --base needs a clone that holds that revision "
            "and where this branch left it; in a shallow one, run `git fetch --unshallow`."
        )
    return ran.stdout


def _folded(name: str, lines: list[str]) -> str:
    """A sign must begin its line to be colored."""
    text = "\n".join(re.sub(r"^    ([-+~])", r"\1   ", line) for line in lines)
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    title = f"<summary>{html.escape(one_line(name or 'Differences'))}</summary>"
    return f"<details open>{title}\n\n{fence}diff\n{text}\n{fence}\n\n</details>\n"


def _textconv(path: Path) -> None:
    """git gives up on a whole diff if this fails, so what can't be read is printed as it is."""
    kind, lines = _files.marker_of(path), None
    with suppress(CassetteError):
        if kind == "http":
            lines = _conversation(path)
        elif kind == "cassette":
            lines = list(map(one_line, outline(_legible(store.read(path)))))
    text = _files.read_bytes(path) if lines is None else "\n".join([*lines, ""]).encode()
    sys.stdout.buffer.write(text)


def merge(base: Path, ours: Path, theirs: Path, as_json: AsJson = False) -> None:
    """Join two branches' versions of a cassette or an .http file, into OURS.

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
    way_on = "The rest is merged. Run in extend mode to record again what tests still need."
    lines = notes and [*notes, way_on]
    finish(as_json, {"clean": not notes, "notes": notes}, *lines, passed=not notes)


def _kind(*paths: Path) -> str | None:
    """git's temporary files have no telling names, and one may be empty."""
    for path in paths:
        path.stat()  # a mistyped path is not an empty file
    return next(filter(None, map(_files.marker_of, paths)), None)


def recover(cassette: Path, as_json: AsJson = False) -> None:
    """Add an unfinished recording's calls to its cassette."""
    if cassette.suffix == ".partial":
        raise SandboxError(f"Just name the cassette, {cassette.with_suffix('').with_suffix('')}.")
    if not (partials := store.abandoned(cassette)):
        store.read_existing(cassette)  # a mistyped path is not "nothing to recover"
    added = store.recover(cassette)
    done = f"Added {plural(added, 'call')} from {plural(len(partials), 'partial recording')}."
    data = {"cassette": cassette, "partials": partials, "added": added}
    finish(as_json, data, done if partials else f"{cassette} has no unfinished recording.")
