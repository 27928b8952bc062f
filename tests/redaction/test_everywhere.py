"""Every way to label a secret, in every field of every file and message that we write.

Each pair of a way and a place has an invented secret of its own, so none is found through another.
A place gets a sample of the ways, or all of them with TOOL_SANDBOX_ROUNDS=10.
"""

import json
import os
import random
import urllib.request
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path

import pytest

from sandbox import CassetteMiss, Sandbox, faults, verify
from sandbox.scoring import Chain, Checkpoint, Verdict, checks
from sandbox.suite import Case, Suite, compare, gate
from sandbox.worlds import ObjectWorld, ServiceWorld
from tests.cli.command import sandbox
from tests.http.stub import Raw, Stub
from tests.redaction import ways

MARK = "Zq7xWv"
_numbers = count()


@cache
def values(place, share=min(1, int(os.environ.get("TOOL_SANDBOX_ROUNDS", "1")) / 8)):  # noqa: B008
    def secret():
        return f"{MARK}{next(_numbers)}-made-Up"

    named = [way("DB_PASSWORD", secret()) for way in ways.LABELLED.values()]
    every = [*named, *(way(secret()) for way in ways.UNNAMED.values())]
    kinds = [[value for value in every if (type(value) is str) == is_text] for is_text in (0, 1)]
    draw = random.Random(place)
    return [value for kind in kinds for value in draw.sample(kind, int(len(kind) * share))]


def texts(place):
    return [value for value in values(place) if type(value) is str]


def as_json(place):
    return [value for value in values(place) if type(value) is not bytes]


def assert_clean(folder, *messages):
    files = {path.name: path.read_text() for path in Path(folder).rglob("*") if path.is_file()}
    for name, text in *files.items(), *enumerate(map(str, messages)):
        plain = ways.decoded(text)
        assert MARK not in plain, f"{name}: {plain[: plain.find(MARK) + 40][-200:]}"
    assert all("~redacted." in text for name, text in files.items() if name.endswith("jsonl"))


def command(*args, status=0):
    return sandbox(*args, status=status).output


def take(value):
    return "taken"


def give(place):
    return values(place)


def fail(number):
    error = ValueError(texts("an error's message")[number])
    error.details = values("an error's attribute") if number == 0 else None
    error.add_note(texts("an error's note")[number])
    raise error


def stream():
    yield from values("a stream's items")
    return values("a stream's end")


def fill(basket):
    basket += values("an edited argument")


class Desk:
    note = ""

    def read(self):
        return len(self.note)


def agent(box):
    tools = box.wrap({tool.__name__: tool for tool in (take, give, fail, stream, fill)}, writes=[])
    for value in values("an argument"):
        tools["take"](value)
    for number in range(len(texts("an error's message"))):
        with suppress(ValueError):
            tools["fail"](number)
    tools["give"]("a result"), list(tools["stream"]()), tools["fill"]([])
    box.wrap({"who": lambda: 1}, writes=[], vary=lambda call: values("vary"))["who"]()
    read = box.wrap((desk := Desk()).read, writes=[])
    for desk.note in texts("a bound value"):
        read()


def test_the_scanner_sees_each_secret():
    assert len(values("a control", 1)) > 100
    assert all(MARK in ways.decoded(value) for value in values("a control", 1))


def test_a_cassette_its_journal_its_trace_and_what_shows_them(cassette):
    for mode in "live", "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            agent(box)
            assert_clean(cassette.parent)
            assert mode != "record" or any(cassette.parent.glob("*.partial"))
        box.trace.save(cassette.with_name(f"{mode}.jsonl"))
        score = Chain(rules=[checks.never("take"), checks.never("give")]).score(box.trace)
        assert_clean(cassette.parent, box.trace, list(box.trace), score)
    with Sandbox(other := cassette.with_name("other.jsonl"), mode="record") as box:
        box.wrap(give, writes=[])("another result")
    assert_clean(
        cassette.parent,
        command("show", cassette),
        command("diff", "--full", other, cassette, status=1),
    )


def test_a_miss_and_a_report_of_drift(cassette):
    with Sandbox(cassette, mode="record") as box:
        box.wrap(take, writes=[])(values("an argument")[0])
        box.wrap({"give": lambda: "nothing yet"}, writes=[])["give"]()
    misses = []
    for value in values("a missed argument"):
        with pytest.raises(CassetteMiss) as miss, Sandbox(cassette, mode="replay") as box:
            box.wrap(take, writes=[])(value)
        drift = verify(cassette, {"give": iter(values("drift")[len(misses) :]).__next__}, writes=[])
        assert drift.changed
        misses += [f"{miss.value} {drift}"]
    assert_clean(cassette.parent, *misses)


SETTINGS = {}


def test_what_a_tool_reads_and_the_misses_that_name_it(cassette, monkeypatch):
    def reads(number, key):
        return len(str((desk.note, SETTINGS["all"], SETTINGS.get(key), os.environ["DESK_NOTE"])))

    def run(mode, place):
        said = []
        with Sandbox(cassette, mode=mode) as box:
            tool = box.wrap(reads, writes=[])
            for number, desk.note in enumerate(texts(f"a scalar {place}")):
                key = texts("a row's key")[number]
                monkeypatch.setitem(
                    SETTINGS, "all", values(f"a global {place}")[number : number + 2]
                )
                monkeypatch.setitem(SETTINGS, key, place)
                monkeypatch.setenv("DESK_NOTE", texts(f"a variable {place}")[number])
                with suppress(CassetteMiss):
                    tool(number, key)
            said += box.errors
            box.errors.clear()
        return said

    desk = Desk()
    run("record", "then")
    misses = run("replay", "now")
    assert len(misses) == len(texts("a scalar now"))
    assert all("It was recorded with" in str(miss) for miss in misses)
    assert '"digests"' in cassette.read_text()
    assert_clean(cassette.parent, *misses, command("show", "--full", cassette))


def test_an_http_file_and_a_tools_own_requests(cassette):
    def answer(request):
        number = request.path.strip("/")
        return Raw(texts("a page")[int(number)].encode() if number else as_json("a reply"))

    def send(path, body):
        with urllib.request.urlopen(server.url + path, body.encode()) as reply:
            reply.read()

    def post():
        send("/", json.dumps(as_json("a tool's request")))
        for number, text in enumerate(texts("a tool's body")):
            send(f"/{number}", f" {text}" if text.startswith("{") else text)

    server = Stub(answer)
    try:
        own = cassette.with_name("own.jsonl")
        with Sandbox(own, mode="record", world=ObjectWorld(dict)) as box:
            box.wrap(post, writes=["post"], record_http=["post"])()
        assert '"requests":[{' in own.read_text()
        for mode in "record", "replay":
            with Sandbox(cassette, mode=mode, http=True):
                send("/", json.dumps(as_json("a request")))
                send("/", json.dumps({"messages": [{"content": t} for t in texts("a prompt")]}))
                for number, text in enumerate(texts("a body")):
                    send(f"/{number}", f" {text}" if text.startswith("{") else text)
    finally:
        server.stop()
    cassette.unlink(missing_ok=True)
    assert_clean(cassette.parent, command("diff", f"{cassette}.http"))


def test_results_a_sweep_and_their_reports(tmp_path):
    world = ObjectWorld(lambda: {"rows": {}})

    def save():
        world.state["rows"] = dict(enumerate(values("a change to the world")))
        return values("a result in a trial")

    def trial(case, box):
        box.wrap(save)()
        if box.trial == 1:
            raise RuntimeError("\n\n".join(texts("a trial's error")))
        return values("an answer")

    def verdict(run):
        return Verdict(True, "\n\n".join(texts("a verdict's reason")))

    case = Case(
        "a", values("an input"), Chain(Checkpoint("saved", verdict)), meta={"a": values("meta")}
    )
    options = {"cassettes": tmp_path / "cassettes", "meta": {"b": values("a suite's meta")}}
    suite = Suite("s", trial, [case], world=world, **options)
    results = suite.run(2, mode="record", out=tmp_path / "results.jsonl")
    plain = Case("b", None, Chain(Checkpoint("saved", checks.succeeded("save"))))
    sweep = Suite("s", trial, [plain], world=world).sweep(
        [faults.empty()], tries=1, out=tmp_path / "sweep.jsonl"
    )
    assert ([trial.outcome for trial in results.trials], len(sweep.cells)) == (
        ["correct", "error"],
        2,
    )
    outputs = [f"--{name}={tmp_path}/report.{name}" for name in ("out", "junit", "markdown")]
    said = command("report", tmp_path / "results.jsonl", tmp_path / "sweep.jsonl", *outputs)
    said += command("history", tmp_path, f"--html={tmp_path}/history.html")
    assert len([*tmp_path.glob("report.*"), *tmp_path.glob("*.html")]) == 4
    assert_clean(tmp_path, said, results, sweep, gate(results, results), compare([results]))


def test_a_stored_verdict(tmp_path):
    world = ObjectWorld(list)

    def save():
        world.state.append("saved")

    def quoting(text):
        return lambda run: Verdict(bool(run.world.state), text)

    points = [Checkpoint(str(n), quoting(text)) for n, text in enumerate(texts("a verdict"))]
    cases = [Case("a", None, Chain(*points))]
    suite = Suite("s", lambda case, box: box.wrap(save)(), cases, world=world, cassettes=tmp_path)
    assert suite.run(1, mode="record").trials[0].outcome == "correct"
    [stored] = tmp_path.glob("*.jsonl")
    assert stored.read_text().count('"verdict":true') > len(points) / 2
    assert MARK not in ways.decoded(stored.read_text() + command("show", "--full", stored))


def test_the_requests_inside_a_call_and_the_lines_with_which_a_sweep_breaks_them(tmp_path):
    key = f"{MARK}4b4N8k2V6mQ9r3T5y7U1i0O2p4A6s8D"
    paths = [f"/bot12345678:AA{key}1/send", f"/v1/token/{key}2/rows", f"/rows?api_key={key}3"]

    def fetch(password):
        for path in paths:
            urllib.request.urlopen(server.url + path, b"", 5).close()

    def trial(case, box):
        box.wrap(fetch)(f"{MARK}-made-Up7")

    server = Stub(lambda request: Raw(b"ok"))
    world = ServiceWorld(server.url, reset=lambda: None, state=dict)
    cases = [Case("a", None, Chain(Checkpoint("fetched", checks.succeeded("fetch"))))]
    suite = Suite("s", trial, cases, world=world, cassettes=tmp_path / "cassettes")
    try:
        sweep = suite.sweep(
            [faults.error()], tries=1, requests=True, mode="extend", out=tmp_path / "sweep.jsonl"
        )
    finally:
        server.stop()
    assert len(sweep.cells) > len(paths)
    assert all('"inside"' in path.read_text() for path in tmp_path.glob("cassettes/*.jsonl"))
    said = command("report", tmp_path / "sweep.jsonl", f"--out={tmp_path}/report.html")
    assert_clean(tmp_path, said, sweep)
