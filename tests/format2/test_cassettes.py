import importlib.util
import json
import sys
from pathlib import Path

import pytest

import sandbox
from sandbox import CassetteMiss, Sandbox, SandboxError, Trace
from sandbox.worlds import ObjectWorld
from tests.format2 import FILES, app, partials


@pytest.fixture
def cassette(old, kind):
    return old / f"{kind}.jsonl"


@pytest.fixture
def desk(ledger, chat):
    return app.Desk(ledger, chat.url)


def said(*credits):
    return [f"You said: The credit is {credit}." for credit in credits]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def results(cassette):
    """What each line answered, in no order."""
    lines = [json.loads(line) for line in cassette.read_text().splitlines()[1:]]
    return sorted(json.dumps([line["tool"], line["result"]]) for line in lines)


def grant(desk, amount):
    return desk.grant(amount, app.EMAIL, app.API_KEY)


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Imports the app again, with one edit."""

    def edited(before, after):
        source = Path(app.__file__).read_text()
        assert source.count(before) == 1
        (path := tmp_path / "app.py").write_text(source.replace(before, after))
        spec = importlib.util.spec_from_file_location(app.__name__, path)
        monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return edited


def test_every_frozen_file_is_in_format_2():
    headers = [path.read_text().partition("\n")[0] for path in FILES.rglob("*.jsonl*")]
    assert {json.loads(header)["format"] for header in headers} == {2}


def test_a_cassette_replays_with_a_dummy_key_and_is_left_as_it_is(cassette, desk, model, chat, old):
    for amount in 5, 20:
        with app.sandbox(cassette, "replay") as box:
            assert app.agent(box.wrap(desk), model, [amount], "dummy") == said(10, 10 + amount)
        assert [step.write for step in box.trace] == [False, True, False, True]
        assert {step.source for step in box.trace} == {"cassette"}
    assert model.requests == chat.requests == []
    assert contents(old) == contents(FILES)


def test_a_world_catches_up_with_the_ids_that_were_pinned(cassette, desk, ledger):
    with app.sandbox(cassette, "replay", ledger.world) as box:
        ticket = grant(box.wrap(desk), 5)["ticket"]
    assert ticket in repr(box.catch_up().changes())
    assert desk.credit() == 15


def test_a_cassette_extends_and_then_replays_every_path(cassette, desk, ledger, model, chat, old):
    with app.sandbox(cassette, "extend", ledger.world) as box:
        assert app.agent(box.wrap(desk), model, [5, 7]) == said(10, 15, 22)
    assert [step.source for step in box.trace] == ["cassette"] * 3 + ["live"] * 3

    for amounts, credits in ([5], (10, 15)), ([20], (10, 30)), ([5, 7], (10, 15, 22)):
        with app.sandbox(cassette, "replay") as box:
            assert app.agent(box.wrap(desk), model, amounts) == said(*credits)
    assert len(model.requests) == len(chat.requests) == 1
    stored = "".join(path.read_text() for path in old.glob(f"{cassette.name}*"))
    assert not [secret for secret in (app.API_KEY, app.MODEL_KEY, app.EMAIL) if secret in stored]


def test_a_cassette_extends_past_an_external_call_without_making_it(
    cassette, desk, ledger, model, chat
):
    with app.sandbox(cassette, "extend", ledger.world) as box:
        app.agent(tools := box.wrap(desk), model)
        grant(tools, 7)
        assert tools.credit() == 22
    assert chat.requests == []


def test_a_cassette_verifies_and_shows_drift(cassette, desk, ledger, chat):
    options = {"redact": app.REDACT, "supply": {"api_key": app.API_KEY, "email": app.EMAIL}}
    drift = sandbox.verify(cassette, desk, ledger.world, **options)
    assert (drift.passed, drift.checked, len(drift.skipped)) == (True, 5, 2)

    tools = {"credit": lambda: 10, "grant": desk.grant, "notify": desk.notify}
    assert len(sandbox.verify(cassette, tools, ledger.world, **options).changed) == 2
    assert chat.requests == []


def test_a_refresh_keeps_every_answer_and_a_second_changes_no_byte(
    cassette, desk, ledger, model, chat, old
):
    def refreshed():
        with app.sandbox(cassette, "refresh", ledger.world) as box:
            assert app.agent(box.wrap(desk), model) == said(10, 15)
        return contents(old)

    assert refreshed() == refreshed()
    assert results(cassette) == results(FILES / cassette.name)
    with app.sandbox(cassette, "replay") as box:
        assert app.agent(box.wrap(desk), model, [20]) == said(10, 30)
    assert model.requests == chat.requests == []


def test_a_refresh_brings_the_other_path_to_an_edited_tool(old, edited, model, chat):
    new = edited("LIMIT = 50", "LIMIT = 8")
    desk = new.Desk(ledger := new.InObjects(), chat.url)
    with app.sandbox(old / "object.jsonl", "refresh", ledger.world) as box:
        assert app.agent(box.wrap(desk), model) == said(10, 15)
    with app.sandbox(old / "object.jsonl", "replay") as box:
        grant(tools := box.wrap(desk), 20)
        assert tools.credit() == 18
    assert chat.requests == []


def test_another_user_misses_also_once_the_cassette_was_extended(cassette, desk, ledger, chat):
    for _ in "as it was", "extended":
        with pytest.raises(CassetteMiss, match="user"), app.sandbox(cassette, "replay") as box:
            box.wrap(app.Desk(ledger, chat.url, "bob")).credit()
        with app.sandbox(cassette, "extend", ledger.world) as box:
            grant(box.wrap(desk), 1)


def test_another_user_extends_a_cassette_with_answers_of_their_own(cassette, ledger, chat):
    for mode in "extend", "replay":
        for user, credit in ("bob", 0), ("ann", 10):
            with app.sandbox(cassette, mode, ledger.world) as box:
                assert box.wrap(app.Desk(ledger, chat.url, user)).credit() == credit


def test_a_pseudonym_still_tells_people_apart(old):
    with (
        pytest.raises(CassetteMiss, match="email"),
        Sandbox(old / "object.jsonl", redact=app.REDACT) as box,
    ):
        box.wrap(app.Desk(app.InObjects(), None)).grant(5, "bob@shop.example", app.API_KEY)


def test_another_seed_is_still_noticed(old):
    world = ObjectWorld(lambda: {"credit": {"ann": 11, "bob": 0}, "grants": []})
    with pytest.raises(SandboxError, match="seed"), Sandbox(old / "object.jsonl", world=world):
        pass


@pytest.mark.parametrize(
    ("before", "after", "named"),
    [
        ("randint(1, 10**6)", "randint(1, 10**5)", "Desk.grant"),
        ("min(amount, LIMIT)", "max(amount, LIMIT)", "capped"),
        ("LIMIT = 50", "LIMIT = 2", "LIMIT"),
        ('["credit"][user] += amount', '["credit"][user] -= amount', "InObjects.add"),
    ],
)
def test_an_edited_tool_misses_and_the_others_are_served(old, edited, before, after, named):
    new = edited(before, after)
    desk = new.Desk(new.InObjects(), None)
    with app.sandbox(old / "object.jsonl", "replay") as box:
        assert box.wrap(desk).credit() == 10
    with (
        pytest.raises(CassetteMiss, match=named),
        app.sandbox(old / "object.jsonl", "replay") as box,
    ):
        grant(box.wrap(desk), 5)


def test_a_new_comment_and_layout_are_no_edit(old, edited):
    new = edited("min(amount, LIMIT)", "min(  # at most\n        amount,\n        LIMIT,\n    )")
    with app.sandbox(old / "object.jsonl", "replay") as box:
        assert grant(box.wrap(new.Desk(new.InObjects(), None)), 5)["email"]


def test_a_trace_loads(old):
    before, granted, after, notified = Trace.load(old / "trace.jsonl")
    assert (before.tool, before.result, before.source) == ("credit", 10, "cassette")
    assert granted.write
    assert granted.args["api_key"].startswith("~redacted.api_key.")
    assert (after.result, after.source, notified.args) == (15, "live", {"text": "Done."})


def test_errors_streams_edits_and_given_out_tokens_replay(old, monkeypatch):
    monkeypatch.chdir(old)
    prices = ["north: 5 EUR", "south: 5 EUR"]
    with Sandbox("office.jsonl") as box:
        seen = app.clerk(box.wrap(app.office()))
    assert seen == ["wrong password", "ann", prices, ["ann", "bob"], "Hello, Cy.", 1, 2]
    assert contents(old) == contents(FILES)


@pytest.mark.parametrize("other", [{"user": "bob"}, {"currency": "NOK"}, {"greeting": "Hi"}])
def test_another_value_in_a_closure_or_a_partial_misses(old, other):
    with pytest.raises(CassetteMiss, match=next(iter(other))), Sandbox(old / "office.jsonl") as box:
        app.clerk(box.wrap(app.office(**other)))


def test_another_password_misses(old):
    with pytest.raises(CassetteMiss, match="log_in"), Sandbox(old / "office.jsonl") as box:
        box.wrap(app.office())["log_in"]("a-third-password")


def test_a_partials_data_that_was_stored_as_an_argument_replays_and_catches_up(old):
    cassette = old / "partials.jsonl"
    assert partials.run(cassette, "replay", ("book", 3)) == [6]
    with pytest.raises(CassetteMiss):
        partials.run(cassette, "replay", ("book", 3), rate=5)
    assert partials.run(cassette, "extend", ("book", 3), ("count",)) == [6, 1]
    assert cassette.read_text().count('"tool":"book"') == 1
