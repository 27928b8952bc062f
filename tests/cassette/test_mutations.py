"""A cassette that is damaged at random works or is refused, and never fails in another way.

For a longer search from fresh seeds: `python -m tests.cassette.test_mutations SECONDS`.
"""

import json
import random
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path

from sandbox import CassetteError, CassetteMiss, Trace
from sandbox._codec.tags import BY_NAME
from tests.values import frozen

TAGS = [*BY_NAME, "!custom", "!unknown"]
FIELDS = ["tool", "args", "vary", "after", "effect", "id", "world", "tests", "now", "format"]
OUTCOMES = ["result", "items", "error", "returned"]
ODD_VALUES = [
    *(None, True, 0, -1, 1.5, 2**31, 2**63, -(10**30), 10**400, 1e308, [], {}, [[]], [None] * 3),
    *("", "a", "\0", "\ud800", "!tuple", ":", "9" * 5000, "0001-01-01", "9999-12-31T23:59:59Z"),
    *("write", "external", "unknown", "~redacted.a~", {"!dict": [1]}, {"!": 1, "a": 2}),
    *(f"builtins:{name}" for name in ("StopIteration", "SystemExit", "SyntaxError", "OSError")),
    *("builtins:BaseExceptionGroup", "builtins:object", "enum:Enum", "pydantic.main:BaseModel"),
]
CALLS = [
    *(("balance", user) for user in ("ann", "bob")),
    *[("poll",)] * 3,
    ("lookup", "k"),
    ("rows", False),
    ("rows", True),
    ("pay", 30, "dummy"),
    ("balance", "ann"),
    ("notify", "ann@example.com"),
    ("legacy",),
]


@cache
def frozen_lines():
    """The header and the calls of `CALLS`, and then each echoed value with its line."""
    lines = frozen.PATH.read_bytes().splitlines(keepends=True)
    echoes = [line for line in lines if line.startswith(b'{"tool":"echo"')]
    with frozen.sandbox() as box:
        values = [call.args["value"] for call in box.unused if call.tool == "echo"]
    return [line for line in lines if line not in echoes], list(zip(values, echoes, strict=True))


def places(tree):
    """Each container in a tree, with each of its keys."""
    for key in list(tree) if type(tree) is dict else range(len(tree)):
        yield tree, key
        if type(tree[key]) in (dict, list):
            yield from places(tree[key])


def mutate_tree(rng, text, other):
    tree = json.loads(text)
    found = list(places(tree))
    # Arguments that changed only miss, so most changes go to what is decoded.
    outcome = [place for name in OUTCOMES if name in tree for place in places([tree[name]])][1:]
    holder, key = rng.choice(outcome if outcome and rng.random() < 0.6 else found)
    donor, donated = rng.choice(list(places(json.loads(other))))
    match rng.randrange(6):
        case 0:
            del holder[key]
        case 1 if type(holder) is dict:
            holder[rng.choice(TAGS if key.startswith("!") else FIELDS + OUTCOMES)] = holder.pop(key)
        case 2:
            holder[key] = {rng.choice(TAGS): holder[key]}
        case 3:
            holder[key] = donor[donated]
        case _:
            holder[key] = rng.choice(ODD_VALUES)
    return json.dumps(tree).encode() + b"\n"


def mutate(rng, lines):
    # The echoed values come last, and get half of the changes.
    at = rng.randrange(len(lines)) if rng.random() < 0.5 else rng.randrange(-3, 0)
    text, other = lines[at], rng.choice(lines)
    cut = rng.randrange(len(text) + 1)
    match rng.randrange(16):
        case 0:
            lines[at] = text[:cut] + rng.choice([b"", b"\n"])
        case 1:
            lines[at] = text[:cut] + rng.randbytes(1) + text[cut + 1 :]
        case 2:
            lines.insert(rng.randrange(len(lines)), lines.pop(at))
        case 3:
            lines[at] = rng.choice([b"", other])
        case _:
            with suppress(ValueError, IndexError):  # an earlier change left no tree to change
                lines[at] = mutate_tree(rng, text, other)


def make_calls(box, calls):
    tools = frozen.wrap(box)
    for name, *args in calls:
        try:
            result = tools[name](*args) if name in tools else None
            if name == "rows":
                list(result)
        except (CassetteError, CassetteMiss):
            pass
        except Exception as error:
            if error is not box.trace[-1].error:
                raise


def try_mutant(seed, folder):
    """Load, replay or extend, and read back one damaged cassette, and say how that ended."""
    rng, (story, echoes) = random.Random(seed), frozen_lines()
    values, echoed = zip(*rng.sample(echoes, 3), strict=True)
    lines, mode = [*story, *echoed], "replay"
    if rng.random() < 0.1 and b"~redacted" not in b"".join(echoed):  # no real tool may get that
        mode = "extend"
        lines[0] = b'{"cassette":"tool-sandbox","format":1}\n'  # so that it needs no world
    for _ in range(rng.choice([1, 1, 2, 4])):
        mutate(rng, lines)
    (path := folder / "mutant.jsonl").write_bytes(b"".join(lines))
    try:
        with warnings.catch_warnings(action="ignore"), frozen.sandbox(path, mode) as box:
            try:
                make_calls(box, [*(("echo", value) for value in values), *CALLS])
                box.trace.save(folder / "trace.jsonl")
                assert len(Trace.load(folder / "trace.jsonl")) == len(box.trace)
                assert len(box.unused) < len(lines)
                refused = any(isinstance(error, CassetteError) for error in box.errors)
            finally:
                box.errors.clear()  # or the exit would raise one of these in place of a crash
    except CassetteError:
        return "refused as a whole"
    return "refused on a call" if refused else "ran"


def test_a_mutated_cassette_works_or_is_refused(tmp_path):
    endings = Counter()
    for seed in range(150):
        try:
            endings[try_mutant(seed, tmp_path)] += 1
        except BaseException as error:
            error.add_note(f"The seed was {seed}.")
            raise
    assert len(endings) == 3
    assert min(endings.values()) > 15


def search(seconds):
    endings, deadline = Counter(), time.monotonic() + seconds
    while time.monotonic() < deadline:
        seed = random.getrandbits(48)
        with tempfile.TemporaryDirectory() as folder:
            try:
                endings[try_mutant(seed, Path(folder))] += 1
            except Exception as error:
                endings["failed"] += 1
                print(f"seed {seed}: {error!r:.200}")
    print(f"{endings.total():,} mutants: {dict(endings)}")
    return endings["failed"] > 0


if __name__ == "__main__":
    sys.exit(search(float(sys.argv[1])))
