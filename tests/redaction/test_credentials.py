"""With no rule: how a credential matches, and how a real tool gets one again."""

import base64
import functools
import hashlib
import json
import os
import secrets
import urllib.request

import pydantic
import pytest

from sandbox import CassetteMiss, Pseudonym, Sandbox, SandboxError, verify
from sandbox.worlds import ObjectWorld
from tests.http.stub import Raw, Stub

PASSWORD, WRONG = "correct-horse-9", "wrong-horse-77"
KEY = "9f86d081884c7d659a2feaa0c55ad015"


@pytest.fixture
def no_key(monkeypatch):
    monkeypatch.delenv("TOOL_SANDBOX_KEY")


@pytest.fixture(params=["a key", "no key"])
def any_key(request):
    if request.param == "no key":
        request.getfixturevalue("no_key")


def run(cassette, mode, tool, *calls, **options):
    with Sandbox(cassette, mode=mode, **options) as box:
        wrapped = box.wrap({"tool": tool}, writes=[])["tool"]
        return [wrapped(*args) for args in calls]


def log_in(user, password):
    return "welcome" if password == PASSWORD else f"{password} is refused"


def jwt(**claims):
    parts = [json.dumps(part).encode() for part in ({"alg": "HS256"}, claims)] + [os.urandom(16)]
    return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)


@pytest.mark.usefixtures("any_key")
class TestOneThatTheAgentPassed:
    def test_a_wrong_password_and_the_right_one_each_get_their_own_answer(self, cassette):
        run(cassette, "record", log_in, ("ann", WRONG), ("ann", PASSWORD))
        assert "horse" not in cassette.read_text()
        right, wrong = run(cassette, "replay", log_in, ("ann", PASSWORD), ("ann", WRONG))
        assert (right, wrong.endswith("is refused")) == ("welcome", True)

    @pytest.mark.parametrize(
        "spell",
        [
            lambda secret: {"password": secret},
            lambda secret: {"Authorization": f"Bearer {secret}"},
            lambda secret: f"postgres://app:{secret}@db/shop",
            lambda secret: f"USER=ann\nPASSWORD={secret}\n",
            pydantic.SecretStr,
        ],
    )
    def test_another_value_is_a_miss(self, cassette, spell):
        def tool(request):
            return "ok"

        for mode in "record", "replay":
            assert run(cassette, mode, tool, [spell(PASSWORD)]) == ["ok"]
        assert "horse" not in cassette.read_text()
        with pytest.raises(CassetteMiss) as miss:
            run(cassette, "replay", tool, [spell(WRONG)])
        assert "horse" not in str(miss.value)

    def test_a_fresh_web_token_matches_for_the_same_person_only(self, cassette):
        def whoami(token):
            return json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["sub"]

        run(cassette, "record", whoami, [jwt(sub="ann", iat=1, exp=2, jti="a")])
        assert run(cassette, "replay", whoami, [jwt(sub="ann", iat=8, exp=9, jti="b")]) == ["ann"]
        with pytest.raises(CassetteMiss):
            run(cassette, "replay", whoami, [jwt(sub="bob", iat=1, exp=2, jti="a")])

    def test_two_key_ids_are_two_callers(self, cassette):
        def owner(key_id):
            return key_id[-1]

        for mode in "record", "replay":
            assert run(cassette, mode, owner, ["AKIA" + "Q7" * 8]) == ["7"]
        with pytest.raises(CassetteMiss):
            run(cassette, "replay", owner, ["AKIA" + "Q2" * 8])

    def test_it_still_matches_after_the_cassette_has_moved(self, cassette):
        run(cassette, "record", log_in, ("ann", PASSWORD))
        moved = cassette.rename(cassette.with_name("moved.jsonl"))
        run(moved, "extend", log_in, ("ann", WRONG))
        assert run(moved, "replay", log_in, ("ann", PASSWORD), ("ann", WRONG))[0] == "welcome"

    def test_it_matches_in_text_that_came_before_the_call_that_named_it(self, cassette):
        def agent(mode, told):
            with Sandbox(cassette, mode=mode) as box:
                tools = box.wrap({"note": lambda text: "noted", "log_in": log_in}, writes=[])
                return tools["note"](f"Ann uses {told} here"), tools["log_in"]("ann", PASSWORD)

        assert agent("record", PASSWORD) == agent("replay", PASSWORD) == ("noted", "welcome")
        assert "horse" not in cassette.read_text()
        with pytest.raises(CassetteMiss):
            agent("replay", WRONG)

    def test_it_matches_as_read_from_a_result_and_as_known_from_elsewhere(self, cassette):
        def agent(mode, known=None):
            with Sandbox(cassette, mode=mode) as box:
                tools = {"row": lambda: {"password": PASSWORD}, "log_in": log_in}
                tools = box.wrap(tools, writes=[])
                read = tools["row"]()["password"]
                return tools["log_in"]("ann", known or read)

        assert agent("record") == agent("replay") == agent("replay", PASSWORD) == "welcome"
        with pytest.raises(CassetteMiss):
            agent("replay", WRONG)

    def test_it_matches_by_value_though_an_ignored_context_holds_it_too(self, cassette):
        def agent(mode, password):
            with Sandbox(cassette, mode=mode) as box:
                tools = {"log_in": lambda password, context: log_in("ann", password)}
                tool = box.wrap(tools, writes=[], ignore=["context"])["log_in"]
                return tool(password, {"said": json.dumps({"password": password})})

        assert agent("record", PASSWORD) == agent("replay", PASSWORD) == "welcome"
        with pytest.raises(CassetteMiss):
            agent("replay", WRONG)

    def test_verify_runs_a_call_only_with_the_password_that_it_had(self, cassette):
        run(cassette, "record", log_in, ("ann", WRONG), ("ann", PASSWORD))
        drift = verify(cassette, {"tool": log_in}, writes=[], supply={"password": PASSWORD})
        assert (drift.checked, len(drift.changed), len(drift.skipped)) == (1, 0, 1)


class TestGuessing:
    @pytest.mark.usefixtures("no_key")
    def test_with_no_key_a_digest_is_salted(self, tmp_path):
        for name in "ab":
            run(tmp_path / name, "record", log_in, ("ann", PASSWORD))
        first, second = ((tmp_path / name).read_text().split("~")[1].split(".") for name in "ab")
        assert first[-1] != second[-1]

    @pytest.mark.usefixtures("no_key")
    @pytest.mark.parametrize("weak", ["hunter2", "123456789012", 123456])
    @pytest.mark.parametrize("mode", ["record", "extend"])
    def test_with_no_key_a_weak_one_stops_before_the_real_call(self, cassette, weak, mode):
        def tool(password):
            pytest.fail("it ran")

        with pytest.raises(SandboxError, match=r'TOOL_SANDBOX_KEY.*reveal=\["password"\]'):
            run(cassette, mode, tool, [weak])
        assert list(cassette.parent.iterdir()) == []

    @pytest.mark.usefixtures("no_key")
    def test_a_weak_one_is_no_obstacle_to_a_live_run_or_once_it_is_revealed(self, cassette):
        for mode, reveal in ("live", ()), ("record", "password"), ("replay", "password"):
            said = run(cassette, mode, log_in, ("ann", "abc"), reveal=reveal)
            assert said == ["abc is refused"]

    @pytest.mark.parametrize("redact", [[], [Pseudonym("pin")]])
    def test_a_pin_can_be_matched_only_with_the_key(self, cassette, monkeypatch, redact):
        def unlock(pin):
            return pin == "4821"

        for mode in "record", "replay":
            assert run(cassette, mode, unlock, ["4821"], ["1111"], redact=redact) == [True, False]
        assert hashlib.sha256(b"4821").hexdigest()[:12] not in cassette.read_text()
        for change in functools.partial(monkeypatch.setenv, value="other"), monkeypatch.delenv:
            change("TOOL_SANDBOX_KEY")
            with pytest.raises(CassetteMiss, match="set TOOL_SANDBOX_KEY as it was"):
                run(cassette, "replay", unlock, ["4821"], redact=redact)

    @pytest.mark.usefixtures("no_key")
    def test_with_no_key_a_pseudonym_is_refused_before_the_real_call(self, cassette):
        with pytest.raises(SandboxError, match=r"Pseudonym.*TOOL_SANDBOX_KEY"):
            run(cassette, "record", lambda: pytest.fail("it ran"), [], redact=[Pseudonym("pin")])

    def test_a_key_that_is_set_later_spoils_no_cassette(self, cassette, monkeypatch):
        with monkeypatch.context() as without:
            without.delenv("TOOL_SANDBOX_KEY")
            run(cassette, "record", log_in, ("ann", PASSWORD))
        assert run(cassette, "replay", log_in, ("ann", PASSWORD)) == ["welcome"]


def forecast(city, key):
    return {"high": 21, "source": f"https://weather.example/{key}/{city}"}


def with_default(default):
    return lambda city, key=default: forecast(city, key)


@pytest.mark.usefixtures("no_key")
class TestOneThatTheAgentDidNotChoose:
    @pytest.mark.parametrize("dummy", ["dummy", "0123456789abcdef0123", "", None])
    @pytest.mark.parametrize("make", [with_default, lambda k: functools.partial(forecast, key=k)])
    def test_a_default_or_a_partial_matches_a_dummy(self, cassette, make, dummy):
        run(cassette, "record", make(KEY), ["Oslo"], ["Pune"])
        assert KEY not in cassette.read_text()
        served = run(cassette, "replay", make(dummy), ["Pune"], ["Oslo"])
        assert [reply["source"][-4:] for reply in served] == ["Pune", "Oslo"]
        assert verify(cassette, {"tool": make(KEY)}, writes=[]).checked == 2

    @pytest.mark.parametrize("real", [KEY, "abc123", "3f2b8c1e-9d4a-4e6b-8a7c-5b1d2e3f4a5b"])
    @pytest.mark.parametrize("in_ci", ["dummy", None])
    def test_one_from_the_environment_matches_a_dummy(self, cassette, monkeypatch, real, in_ci):
        monkeypatch.setenv("WEATHER_API_KEY", real)
        run(cassette, "record", forecast, ("Oslo", real))
        assert real not in cassette.read_text()
        monkeypatch.delenv("WEATHER_API_KEY")
        if in_ci:
            monkeypatch.setenv("WEATHER_API_KEY", in_ci)
        assert run(cassette, "replay", forecast, ("Oslo", "dummy"))[0]["high"] == 21

    def test_one_that_a_tool_reads_for_itself_is_kept_out_of_its_reply(self, cassette, monkeypatch):
        monkeypatch.setenv("WEATHER_API_KEY", KEY)
        run(cassette, "record", lambda: forecast("Oslo", os.environ["WEATHER_API_KEY"]), [])
        assert KEY not in cassette.read_text()

    def test_two_variables_are_two_callers(self, cassette, monkeypatch):
        def whoami(access_token):
            return access_token[:3]

        def as_each(mode, suffix, *people):
            for person in "ann", "bob", "eve":
                monkeypatch.setenv(f"{person.upper()}_TOKEN", f"{person}-{suffix}")
            return run(cassette, mode, whoami, *([f"{person}-{suffix}"] for person in people))

        as_each("record", KEY, "ann", "bob")
        assert as_each("replay", "dummy", "bob", "ann") == ["bob", "ann"]
        with pytest.raises(CassetteMiss):
            as_each("replay", "dummy", "eve")

    def test_a_wrong_password_is_not_taken_for_a_dummy(self, cassette, monkeypatch):
        monkeypatch.setenv("SHOP_PASSWORD", PASSWORD)
        run(cassette, "record", log_in, ("ann", PASSWORD))
        said = run(cassette, "extend", log_in, ("ann", PASSWORD), ("ann", WRONG))
        assert said == ["welcome", f"{WRONG} is refused"]
        with pytest.raises(CassetteMiss):
            run(cassette, "replay", log_in, ("ann", "a-third-horse"))


class Shop:
    """Its tokens are new each time, and hold no state."""

    def __init__(self):
        self.world = ObjectWorld(lambda: {"logins": 0, "orders": []})
        self.issued = {}

    def log_in(self, user, counted=False):
        self.world.state["logins"] += counted
        self.issued[token := secrets.token_urlsafe(24)] = user
        return {"access_token": token, "link": f"https://shop.example/{user}?access_token={token}"}

    def order(self, headers, item):
        user = self.issued[headers["Authorization"].removeprefix("Bearer ")]
        self.world.state["orders"].append([user, item])
        return len(self.world.state["orders"])


def shopping(cassette, mode, counted, *items):
    shop = Shop()
    tools = {"log_in": lambda *args: shop.log_in(*args), "order": lambda *args: shop.order(*args)}
    with Sandbox(cassette, mode=mode, world=shop.world) as box:
        tools = box.wrap(tools)
        tokens = {user: tools["log_in"](user, counted)["access_token"] for user in ("ann", "bob")}
        for user, item in items:
            tools["order"]({"Authorization": f"Bearer {tokens[user]}"}, item)
    assert not any(token in cassette.read_text() for token in shop.issued)
    return box.catch_up().state["orders"]


@pytest.mark.usefixtures("no_key")
class TestOneThatAToolGaveOut:
    @pytest.mark.parametrize("counted", [False, True], ids=["by a read", "by a write"])
    def test_extend_gets_the_real_one_and_goes_on(self, cassette, counted):
        items = [["bob", "cap"], ["ann", "hat"], ["bob", "pen"]]
        shopping(cassette, "record", counted, items[0])
        for mode in "extend", "replay":
            assert shopping(cassette, mode, counted, *items) == items

    def test_verify_passes_it_on(self, cassette):
        shopping(cassette, "record", False, ["bob", "cap"])
        shop = Shop()
        tools = {
            "log_in": lambda *args: shop.log_in(*args),
            "order": lambda *args: shop.order(*args),
        }
        drift = verify(cassette, tools, shop.world)
        assert (drift.checked, drift.changed, drift.skipped) == (3, (), ())

    def test_a_token_that_was_since_replaced_is_the_old_one(self, cassette):
        world = ObjectWorld(lambda: {"version": 1})

        def rotate():
            world.state["version"] += 1

        def current():
            return {"api_key": f"key-number-{world.state['version']}"}

        def accepts(api_key):
            return api_key == current()["api_key"]

        for mode in "record", "extend":
            with Sandbox(cassette, mode=mode, world=world) as box:
                tools = box.wrap({"rotate": rotate, "current": current, "accepts": accepts})
                old = tools["current"]()["api_key"]
                tools["rotate"]()
                new = tools["current"]()["api_key"]
                assert mode == "record" or [*map(tools["accepts"], (old, new))] == [False, True]

    def test_a_login_that_returns_the_token_alone(self, cassette):
        for mode in "record", "extend":
            with Sandbox(cassette, mode=mode) as box:
                tools = box.wrap({"log_in": lambda: KEY, "me": lambda sid: sid == KEY}, writes=[])
                token = tools["log_in"]()
                assert mode == "record" or tools["me"](token)
        assert KEY not in cassette.read_text()

    def test_a_pseudonym_comes_back_as_the_value_that_it_was(self, cassette, monkeypatch):
        monkeypatch.setenv("TOOL_SANDBOX_KEY", "a key")
        tools = {"first": lambda: {"customer": 7}, "doubled": lambda customer: customer * 2}
        for mode in "record", "extend":
            with Sandbox(cassette, mode=mode, redact=[Pseudonym("customer")]) as box:
                first, doubled = box.wrap(tools, writes=[]).values()
                customer = first()["customer"]
                assert mode == "record" or doubled(customer) == 14


@pytest.mark.usefixtures("no_key")
def test_a_page_token_and_a_key_are_data(cassette, monkeypatch):
    monkeypatch.setenv("SORT_COLUMN_KEY", "size")

    def rows(key, token):
        return {
            "key": key,
            "token": f"page-{int(token[-1]) + 1}",
            "next_page_token": "8e7d6c5b4a3f" * 3,
        }

    recorded = run(cassette, "record", rows, ("size", "page-1"), ("size", "page-2"))
    assert run(cassette, "replay", rows, ("size", "page-1"), ("size", "page-2")) == recorded
    with pytest.raises(CassetteMiss):
        run(cassette, "replay", rows, ("colour", "page-1"))


def test_a_field_cannot_be_both_redacted_and_revealed():
    with pytest.raises(SandboxError, match="both redact= and reveal="):
        Sandbox(redact=["api_key"], reveal=["apiKey"])


@pytest.mark.usefixtures("any_key")
def test_a_password_goes_from_the_prompt_through_the_model_to_a_tool(cassette):
    def scripted(request):
        told = request.json["messages"][0]["content"].split()[-1]
        arguments = json.dumps({"user": "ann", "password": told})
        return Raw({"choices": [{"message": {"tool_calls": [{"arguments": arguments}]}}]})

    def agent(mode, password):
        messages = [{"role": "user", "content": f"I am Ann, with {password}"}]
        body = json.dumps({"model": "scripted", "messages": messages}).encode()
        request = urllib.request.Request(model.url, body, {"Content-Type": "application/json"})
        with Sandbox(cassette, mode=mode, http=True) as box:
            with urllib.request.urlopen(request) as reply:
                [call] = json.load(reply)["choices"][0]["message"]["tool_calls"]
            return box.wrap(log_in, writes=[])(**json.loads(call["arguments"]))

    model = Stub(scripted)
    try:
        assert agent("record", PASSWORD) == agent("replay", PASSWORD) == "welcome"
        with pytest.raises(CassetteMiss):
            agent("replay", WRONG)
    finally:
        model.stop()
    assert not any("horse" in path.read_text() for path in cassette.parent.iterdir())


@pytest.mark.parametrize("count", [12, 24])
@pytest.mark.parametrize("spell", [lambda s: {"seedPhrase": s}, lambda s: f'MNEMONIC="{s}"'])
def test_a_wallets_words_stay_out_of_the_file(cassette, spell, count):
    words = " ".join(["abandon", "ability", "zoo"] * (count // 3))
    run(cassette, "record", lambda: spell(words), ())
    assert "abandon" not in cassette.read_text()
