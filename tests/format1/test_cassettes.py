import json

import pytest

import sandbox
from sandbox import CassetteMiss, Sandbox, Trace
from tests.format1 import FILES, app


@pytest.fixture(params=app.DESKS)
def desk(request, old):
    world, tools = app.DESKS[request.param]()
    with world:
        yield old / f"{request.param}.jsonl", world, tools


def said(*credits):
    return [f"You said: The credit is {credit}." for credit in credits]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_every_frozen_file_is_in_format_1():
    headers = [path.read_text().partition("\n")[0] for path in FILES.rglob("*.jsonl*")]
    assert {json.loads(header)["format"] for header in headers} == {1}


@pytest.mark.usefixtures("any_key")
def test_a_cassette_replays_with_a_dummy_secret_and_is_left_as_it_is(desk, stub, old):
    cassette, _, tools = desk
    with app.sandbox(cassette, "replay") as box:
        assert app.agent(box.wrap(tools), stub, api_key="dummy-of-the-ci") == said(10, 15)
    assert [(step.source, step.write) for step in box.trace] == [
        ("cassette", False),
        ("cassette", True),
        ("cassette", False),
    ]
    assert stub.requests == []
    assert contents(old) == contents(FILES)


@pytest.mark.usefixtures("any_key")
def test_a_pseudonym_still_tells_people_apart(desk):
    cassette, _, tools = desk
    with pytest.raises(CassetteMiss, match="email"), app.sandbox(cassette, "replay") as box:
        box.wrap(tools)["grant"]("A1", 5, "bob@shop.example", app.API_KEY)


@pytest.mark.usefixtures("any_key")
def test_a_world_catches_up_with_a_cassette(desk, stub):
    cassette, world, tools = desk
    with app.sandbox(cassette, "replay", world) as box:
        app.agent(box.wrap(tools), stub)
    box.catch_up()
    assert tools["credit"]("A1") == 15


def test_a_cassette_extends_and_then_replays_both_paths(desk, stub, old, monkeypatch):
    monkeypatch.setenv("TOOL_SANDBOX_KEY", "a-key-that-the-team-set-later")
    cassette, world, tools = desk
    with app.sandbox(cassette, "extend", world) as box:
        assert app.agent(box.wrap(tools), stub, [5, 7]) == said(10, 15, 22)
    assert [step.source for step in box.trace] == ["cassette"] * 3 + ["live"] * 2

    for amounts, credits in ([5], (10, 15)), ([5, 7], (10, 15, 22)):
        with app.sandbox(cassette, "replay") as box:
            assert app.agent(box.wrap(tools), stub, amounts) == said(*credits)
    assert len(stub.requests) == 1
    stored = "".join(path.read_text() for path in old.glob(f"{cassette.name}*"))
    assert app.API_KEY not in stored
    assert app.EMAIL not in stored


@pytest.mark.usefixtures("any_key")
def test_a_cassette_verifies_and_shows_drift(desk):
    cassette, world, tools = desk
    options = {"redact": app.REDACT, "supply": {"api_key": app.API_KEY, "email": app.EMAIL}}
    drift = sandbox.verify(cassette, tools, world, **options)
    assert (drift.passed, drift.checked, list(drift.skipped)) == (True, 3, [])

    drift = sandbox.verify(cassette, tools | {"credit": lambda account: 10}, world, **options)
    assert len(drift.changed) == 1


def test_a_trace_loads(old):
    before, grant, after = Trace.load(old / "trace.jsonl")
    assert (before.tool, before.args, before.result) == ("credit", {"account": "A1"}, 10)
    assert (grant.write, grant.args["api_key"]) == (True, "~redacted.api_key~")
    assert type(grant.result["id"]).__name__ == "ObjectId"
    assert after.result == 15


CLERK_SAW = [
    "PermissionError('wrong password')",
    "first",
    "IndexError('list index out of range')",
    "second",
    ["first", "second"],
]


@pytest.fixture
def office(monkeypatch):
    monkeypatch.setattr(app, "EMAILS", [])
    return app.Office()


@pytest.mark.usefixtures("any_key")
@pytest.mark.parametrize("name", ["office.jsonl", "unknown-effects.jsonl"])
def test_errors_streams_and_credentials_in_the_clear_replay(name, office, old):
    with Sandbox(old / name, mode="replay") as box:
        assert app.clerk(box.wrap(office.tools)) == CLERK_SAW
    assert {step.source for step in box.trace} == {"cassette"}


@pytest.mark.usefixtures("any_key")
def test_a_cassette_with_credentials_in_the_clear_extends_and_sends_no_email_again(office, old):
    for mode in "extend", "replay":
        with Sandbox(old / "office.jsonl", mode=mode, world=office.world) as box:
            tools = box.wrap(office.tools, external=["email"])
            assert app.clerk(tools) == CLERK_SAW
            token = tools["log_in"]("ann", app.PASSWORD, app.API_KEY)["access_token"]
            assert tools["note"](token, -1) == "second"
            assert tools["email"]("ann") == "sent"
    assert app.EMAILS == []


def test_a_cassette_with_an_external_call_verifies_without_making_it(office, old):
    drift = sandbox.verify(old / "office.jsonl", office.tools, office.world)
    assert (drift.passed, drift.checked, len(drift.skipped), app.EMAILS) == (True, 7, 1, [])


@pytest.mark.usefixtures("any_key")
@pytest.mark.parametrize("api_key", [app.API_KEY, "dummy"])
def test_requests_replay_as_loosely_as_they_were_stored_also_once_extended(api_key, stub, old):
    for mode in "replay", "extend", "replay":
        with app.sandbox(old / "browser.jsonl", mode):
            numbers = [json.loads(reply)["number"] for reply in app.browser(stub, api_key)]
        assert numbers == [1, 2, 3, 4, 5, 6]
        with app.sandbox(old / "browser.jsonl", "extend"):
            app.ask(stub, "Something new.")
    assert len(stub.requests) == 1
