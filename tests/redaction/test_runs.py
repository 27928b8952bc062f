"""Secrets through the public API: no writer leaks one, and replay still matches."""

import pickle
import re
import traceback
import warnings
from pathlib import Path

import pydantic
import pytest

from sandbox import (
    CassetteError,
    CassetteMiss,
    Pseudonym,
    Sandbox,
    SandboxError,
    SandboxWarning,
    Secret,
    Trace,
    faults,
    verify,
)
from tests.values import planted
from tests.values.planted import REDACT, TOOLS, WRITES, assert_clean
from tests.values.specimens import raised


def run_planted(cassette, mode, **options):
    with Sandbox(cassette, mode=mode, redact=REDACT) as box:
        answer = planted.agent(box.wrap(TOOLS, writes=WRITES), **options)
    return box, answer


def run(cassette, mode, redact, agent, *tools, **options):
    with Sandbox(cassette, mode=mode, redact=redact) as box:
        return agent(*box.wrap(list(tools), **{"writes": []} | options))


class TestNoWriterLeaks:
    def test_the_scanner_finds_every_secret_where_nothing_is_redacted(self, tmp_path):
        answer = planted.agent(TOOLS)
        assert len(planted.leaks(answer)) == 9
        assert all(planted.leaks(text) == {"API_KEY"} for text in planted.escaped(planted.API_KEY))
        (tmp_path / "deep").mkdir()
        (tmp_path / "deep" / "cut").write_text(planted.SESSION[:6])
        with pytest.raises(AssertionError, match="SESSION"):
            assert_clean(tmp_path)

    @pytest.mark.parametrize("mode", ["record", "extend"])
    def test_a_cassette(self, cassette, mode):
        _, answer = run_planted(cassette, mode)
        assert answer == planted.agent(TOOLS), "the agent itself sees the real values"
        assert len(cassette.read_text(encoding="utf-8").splitlines()) == 1 + len(TOOLS)
        assert_clean(cassette.parent)

    def test_a_partial_recording_after_each_call(self, cassette):
        def scanned(tool):
            def call(*args):
                try:
                    result = tool(*args)
                    return list(result) if tool.__name__ == "tail" else result
                finally:
                    assert_clean(cassette.parent)

            return call

        def crash():
            with Sandbox(cassette, mode="record", redact=REDACT) as box:
                tools = box.wrap(TOOLS, writes=WRITES)
                planted.agent({name: scanned(tool) for name, tool in tools.items()})
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            crash()
        [partial] = cassette.parent.glob("*.partial")
        assert len(partial.read_bytes().splitlines()) == 1 + len(TOOLS)
        assert_clean(cassette.parent)

    @pytest.mark.parametrize("mode", ["record", "replay", "live"])
    def test_a_saved_or_pickled_trace(self, cassette, mode):
        run_planted(cassette, "record")
        box, _ = run_planted(cassette, mode)
        box.trace.save(saved := cassette.with_name("trace.jsonl"))
        assert [step.tool for step in Trace.load(saved)] == list(TOOLS)
        assert_clean(saved)
        assert_clean(pickle.dumps(box.trace))

    @pytest.mark.parametrize("mode", ["record", "live"])
    @pytest.mark.parametrize(
        "name",
        ["API_KEY", "PASSWORD", "SESSION", "EMAIL", "ACCOUNT", "PROVIDER_KEY", "DATABASE_URL"],
    )
    def test_a_result_that_is_cut_at_any_character(self, cassette, mode, name):
        secret = getattr(planted, name)

        def read(api_key, part):
            return [
                *planted.escaped(secret)[:4],
                {"session": planted.SESSION, "email": planted.EMAIL},
            ]

        with Sandbox(cassette, mode=mode, redact=REDACT) as box:
            tool = box.wrap(read, writes=[])
            for chars in range(20, 300, 3):
                box.inject("read", faults.truncate(chars), where=lambda a, n=chars: a["part"] == n)
                tool(planted.API_KEY, chars)
        assert planted.leaks(str([step.result for step in box.trace]))
        box.trace.save(cassette.with_name("trace.jsonl"))
        assert_clean(cassette.parent)

    def test_a_validation_error_that_abridges_its_input(self, cassette):
        def check(api_key):
            pydantic.TypeAdapter(int).validate_python(["ab", api_key, api_key, "cd"])

        def quote(api_key):
            return f"Error: {raised(check, api_key)}"

        with Sandbox(cassette, mode="record", redact=REDACT) as box:
            tools = box.wrap([check, quote], writes=[])
            assert re.search(r"input_value=.*\.\.\.", tools[1](planted.API_KEY))
            raised(tools[0], planted.API_KEY)
        box.trace.save(cassette.with_name("trace.jsonl"))
        assert_clean(cassette.parent)

    def test_a_miss_and_its_traceback(self, cassette):
        run_planted(cassette, "record")
        text = " ".join([planted.PASSWORD, planted.DATABASE_URL, planted.PRIVATE_KEY])
        for call in (
            lambda log_in, send: log_in(f"{planted.API_KEY} {planted.ACCOUNT}", planted.API_KEY),
            lambda log_in, send: send({"email": planted.EMAIL}, text),
        ):
            with pytest.raises(CassetteMiss, match="Nearest") as miss:
                run(cassette, "replay", REDACT, call, planted.log_in, planted.send, writes=WRITES)
            assert_clean("".join(traceback.format_exception(miss.value)))

    def test_the_refusal_of_a_value_that_cannot_be_stored(self, cassette):
        def connect(api_key):
            return {planted.PASSWORD: {api_key: object()}}

        with pytest.raises(CassetteError, match="Can't store the object") as refusal:
            run(cassette, "record", REDACT, lambda tool: tool(planted.API_KEY), connect)
        assert_clean("".join(traceback.format_exception(refusal.value)))

    def test_the_warning_about_an_unrecorded_write(self, cassette):
        def send(email, api_key):
            raise KeyboardInterrupt

        def agent(send):
            with pytest.raises(KeyboardInterrupt):
                send(planted.EMAIL, planted.API_KEY)

        with pytest.warns(SandboxWarning, match=r"send\(email=") as caught:
            run(cassette, "record", REDACT, agent, send, writes=["send"])
        assert_clean(" ".join(str(warning.message) for warning in caught))

    def test_a_report_of_drift(self, cassette):
        run_planted(cassette, "record")

        def log_in(user, api_key):
            return {"moved": [planted.log_in(user, api_key), planted.settings()]}

        def settings():
            raise planted.Denied(planted.PASSWORD, headers=planted.profile("none"))

        changed = TOOLS | {"log_in": log_in, "settings": settings}
        supply = {"api_key": planted.API_KEY}
        drift = verify(cassette, changed, writes=WRITES, redact=REDACT, supply=supply)
        assert len(drift.changed) == 2
        assert_clean(f"{drift} {drift!r}")

    def test_a_value_that_only_a_later_call_shows_to_be_secret(self, cassette):
        def banner():
            return f"welcome, {planted.SESSION}"

        def agent(banner, log_in):
            banner()
            log_in("app", planted.API_KEY)
            assert_clean(cassette.parent)

        run(cassette, "record", REDACT, agent, banner, planted.log_in)
        assert_clean(cassette.parent)

    def test_an_ignored_argument_that_comes_back_in_a_result(self, cassette):
        def agent(log_in):
            return log_in("app", planted.API_KEY)

        run(cassette, "record", REDACT, agent, planted.log_in, ignore=["api_key"])
        assert_clean(cassette)

    def test_a_secret_does_not_print_its_value(self):
        assert_clean(repr(REDACT))


def charge(card, amount=10):
    return f"{card[-1]}: paid {amount}"


def sign_in(user):
    return {"token": f"t0ken-of-{user}"}


def whoami(auth):
    return auth.rpartition("-")[2].upper()


class TestReplay:
    def test_it_matches_with_secrets_in_arguments_results_and_errors(self, cassette):
        recorded, _ = run_planted(cassette, "record")
        replayed, _ = run_planted(cassette, "replay")
        assert [(step.tool, step.status, step.source) for step in replayed.trace] == [
            (step.tool, step.status, "cassette") for step in recorded.trace
        ]
        assert str(replayed.trace[4].error).startswith("~redacted.api_key~ may not use postgres://")

    def test_a_dummy_is_served_in_place_of_a_named_argument(self, cassette):
        run_planted(cassette, "record")
        box, answer = run_planted(cassette, "replay", api_key="dummy-for-ci")
        assert not box.unused
        assert_clean(answer)

    @pytest.mark.parametrize(
        ("rules", "arguments"),
        [
            (lambda key: [Secret("key", key)], lambda key: {"url": f"/v1/{key}/rows"}),
            (lambda key: [re.compile(r"/v1/(?P<secret>[^/]+)")], lambda key: f"/v1/{key}/rows"),
            (lambda key: ["key"], lambda key: f"https://api.example/?key={key}&page=2"),
            (lambda key: ["key"], lambda key: [f"/v1/{key}", {"key": key}]),
        ],
        ids=["literal", "pattern", "query", "named later"],
    )
    def test_a_dummy_is_served_inside_an_argument(self, cassette, rules, arguments):
        def fetch(request):
            return "rows"

        for mode, key in ("record", planted.PROVIDER_KEY), ("replay", "dummy"):
            given = arguments(key)
            assert run(cassette, mode, rules(key), lambda f, a=given: f(a), fetch) == "rows"
        assert_clean(cassette)

    @pytest.mark.parametrize("writes", [[], ["charge"]], ids=["one state", "two states"])
    def test_two_calls_that_differ_only_in_a_secret_raise(self, cassette, writes):
        def agent(charge):
            return charge("4000-1111"), charge("4000-2222")

        with pytest.raises(SandboxError, match="Pseudonym") as error:
            run(cassette, "record", ["card"], agent, charge, writes=writes)
        assert "4000" not in str(error.value)
        assert not cassette.exists()

    def test_one_cards_answer_is_never_replayed_for_another(self, cassette):
        run(cassette, "record", ["card"], lambda charge: charge("4000-1111"), charge)
        with pytest.raises(SandboxError, match="Pseudonym"):
            run(cassette, "replay", ["card"], lambda f: (f("4000-1111"), f("4000-2222")), charge)

    def test_pseudonyms_keep_values_apart_in_any_order(self, cassette):
        redact = [Pseudonym("card")]
        run(cassette, "record", redact, lambda f: (f("card-one1"), f("card-two2")), charge)
        assert "card-" not in cassette.read_text()
        served = run(cassette, "replay", redact, lambda f: (f("card-two2"), f("card-one1")), charge)
        assert served == ("2: paid 10", "1: paid 10")
        with pytest.raises(CassetteMiss):
            run(cassette, "replay", redact, lambda f: f("card-six6"), charge)

    def test_a_pseudonym_is_the_same_under_every_name(self, cassette):
        def owner():
            return {"email": planted.EMAIL}

        def mail(to):
            return "sent"

        redact = [Pseudonym("email"), Pseudonym("to")]
        for mode in ("record", "replay"):
            assert run(cassette, mode, redact, lambda f, g: g(f()["email"]), owner, mail) == "sent"
        assert run(cassette, "replay", redact, lambda mail: mail(planted.EMAIL), mail) == "sent"

    @pytest.mark.parametrize("form", ["{}", "Bearer {}"])
    @pytest.mark.parametrize("redact", [["token"], ["token", "auth"]], ids=["unnamed", "named"])
    def test_each_secret_in_a_result_has_a_placeholder_that_later_calls_match(
        self, cassette, redact, form
    ):
        def agent(users):
            def act(sign_in, whoami):
                tokens = [sign_in(user)["token"] for user in users]
                return [whoami(form.format(token)) for token in tokens]

            return act

        # One token starts with the other.
        run(cassette, "record", redact, agent(["al", "alma"]), sign_in, whoami)
        assert "t0ken" not in cassette.read_text()
        served = run(cassette, "replay", redact, agent(["alma", "al"]), sign_in, whoami)
        assert served == ["ALMA", "AL"]

    def test_a_placeholder_says_nothing_of_the_secret_that_a_tool_gave_out(self, tmp_path):
        for token in ("first-token", "second-token"):
            with Sandbox(tmp_path / token, mode="record", redact=["token"]) as box:
                box.wrap({"issue": lambda token=token: {"token": token}}, ignore=["token"])[
                    "issue"
                ]()
        assert len({path.read_bytes() for path in Path(tmp_path).iterdir()}) == 1

    @pytest.mark.parametrize(
        "options",
        [{}, {"ignore": ["auth"]}, {"passthrough": ["whoami"]}],
        ids=["plain", "ignored", "passthrough"],
    )
    @pytest.mark.parametrize("spelling", range(len(planted.escaped(""))))
    def test_a_placeholder_never_reaches_a_real_tool(self, cassette, options, spelling):
        reached = []

        def whoami(auth):
            reached.append(auth)

        def forgetful(user):
            raise ConnectionError("the token is not to be had again")

        forgetful.__name__ = "sign_in"

        def agent(sign_in, whoami):
            whoami(planted.escaped(sign_in("al")["token"])[spelling])

        run(cassette, "record", ["token"], lambda sign_in: sign_in("al"), sign_in)
        with pytest.raises(SandboxError, match="would hand the placeholder"):
            run(cassette, "extend", ["token"], agent, forgetful, whoami, **options)
        assert reached == []

    def test_an_argument_that_only_later_proves_secret_matches_by_value(self, cassette):
        def whoami(text):
            return "al"

        def agent(whoami, sign_in, text="t0ken-of-al"):
            return whoami(text), sign_in("al")

        for mode in "record", "replay":
            assert run(cassette, mode, ["token"], agent, whoami, sign_in)[0] == "al"
        assert "t0ken" not in cassette.read_text()
        with pytest.raises(CassetteMiss):
            run(cassette, "replay", ["token"], lambda f: f("t0ken-of-bo"), whoami)

    def test_one_that_a_rule_then_matches_loosely_is_redacted_with_a_warning(self, cassette):
        def whoami(text):
            return "al"

        def agent(whoami, charge):
            whoami("card-4000-1111"), charge("card-4000-1111")

        with pytest.warns(SandboxWarning, match=r"Secret\(name, value\)"):
            run(cassette, "record", ["card"], agent, whoami, charge)
        assert "card-4000" not in cassette.read_text()
        with warnings.catch_warnings(action="error"):
            run(cassette, "record", [Secret("card", "card-4000-1111")], agent, whoami, charge)


def test_fields_that_only_resemble_a_named_one_are_untouched(cassette):
    row = {"token_count": 1234567, "author": "A. Writer", "password_hint_shown": "last week"}
    tools = {"read": lambda: row}
    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode, redact=["token", "auth", "password"]) as box:
            assert box.wrap(tools)["read"]() == row


@pytest.mark.parametrize("rule", [7, "", "_", re.compile(b"x"), Secret("pin", 1234), Pseudonym("")])
def test_a_rule_of_the_wrong_kind_is_refused_without_showing_it(rule):
    with pytest.raises(SandboxError, match="Pass field names") as error:
        Sandbox(redact=[rule])
    assert "1234" not in str(error.value)
