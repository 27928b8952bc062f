import gzip
import json
from pathlib import Path

import pytest

from sandbox import CassetteMiss, Sandbox, Trace
from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.worlds import ObjectWorld
from tests.cli.command import as_json, refusal, sandbox, write
from tests.transcripts.formats import ANSWER, CALLS, FORMATS, asks, chat, save, tells
from tests.values import planted

IMPORT = ("import", "run.json", "--out", "out")
each_format = pytest.mark.parametrize("write_as", FORMATS)


def balance(account):
    raise AssertionError("a real tool ran")


def pay(account, amount):
    raise AssertionError("a real tool ran")


@each_format
def test_a_transcript_imports_replays_and_scores(write_as):
    save(write_as())
    (run,) = as_json(*IMPORT, "--writes", "pay")["runs"]

    with Sandbox(run["cassette"]) as box:
        read, spend = box.wrap([balance, pay])
        assert [read("A"), read("A"), spend("A", 30), read("A")] == ["100", "100", "paid", "70"]

    trace, answer = Trace.load(run["trace"]), Path(run["answer"]).read_text()
    assert [(step.tool, step.args, step.result) for step in trace] == CALLS
    assert [step.write for step in trace] == [False, True, False]
    assert answer == ANSWER
    chain = Chain(
        Checkpoint("paid", checks.succeeded("pay", {"amount": 30})),
        Checkpoint("checked", checks.succeeded("balance"), after=["paid"]),
        Checkpoint("answer", checks.answer_has(70)),
    )
    assert chain.score(trace, answer).passed
    assert chain.score(trace[:2], answer).first_failed == "checked"


@pytest.mark.parametrize("world", [None, ObjectWorld(dict)], ids=["no world", "world"])
@pytest.mark.parametrize("made", [0, 1, 3])
@pytest.mark.parametrize("wrapped", [[balance, pay], [balance]], ids=["all", "one gone"])
@pytest.mark.filterwarnings("ignore:Refreshed")
def test_a_refresh_keeps_every_imported_answer_and_runs_no_tool(world, made, wrapped):
    save(chat())
    sandbox(*IMPORT, "--writes", "pay")
    for mode, count in ("refresh", made if pay in wrapped else 0), ("refresh", 0), ("replay", 3):
        with Sandbox("out/run.jsonl", mode=mode, world=world) as box:
            tools = box.wrap(
                {tool.__name__: tool for tool in (wrapped if count < 3 else [balance, pay])}
            )
            seen = [(tool, args, tools[tool](**args)) for tool, args, _ in CALLS[:count]]
        assert seen == CALLS[:count]


@pytest.mark.filterwarnings("ignore:Refreshed")
def test_a_refresh_renews_what_was_added_and_makes_no_call_after_an_imported_write():
    def run(mode, answer, *, paying=False, world=None):
        with Sandbox("out/run.jsonl", mode=mode, world=world) as box:
            call = box.wrap_dispatcher(lambda name, args: answer, writes=["pay"], ignore=["answer"])
            paying and call(*CALLS[1][:2])
            return [call("balance", {"account": name}) for name in "AB"]

    save(chat())
    sandbox(*IMPORT, "--writes", "pay")
    assert run("extend", "5") == ["100", "5"]
    assert run("refresh", "6") == run("replay", "") == ["100", "6"]
    with pytest.raises(CassetteMiss, match="imported from a log"):
        run("refresh", "7", paying=True, world=ObjectWorld(dict))


def test_without_writes_only_the_logged_order_replays():
    save(chat())
    assert "only the logged order" in sandbox(*IMPORT).stdout
    with pytest.raises(CassetteMiss, match="writes="), Sandbox("out/run.jsonl") as box:
        box.wrap(pay)("A", 30)


def test_empty_writes_says_that_no_tool_writes():
    save(chat([("balance", {"account": name}, name) for name in "AB"]))
    sandbox(*IMPORT, "--writes", "")
    with Sandbox("out/run.jsonl") as box:
        assert box.wrap(balance)("B") == "B"


def test_a_misspelled_write_gets_a_warning():
    save(chat())
    assert "Did you mean pay, which is imported as a read?" in (
        sandbox(*IMPORT, "--writes", "pays").stderr
    )


def test_the_real_tools_supply_the_defaults_that_the_model_left_out():
    write(
        "shop.py",
        """
        def find(query, limit=10, clock=object()):
            raise AssertionError("a real tool ran")
        TOOLS = [find]
        """,
    )
    save(chat([("find", {"query": "x"}, "ten"), ("find", {"query": "x", "limit": 2}, "two")]))
    sandbox(*IMPORT, "--writes", "", "--tools", "shop.py:TOOLS")
    from shop import find

    with Sandbox("out/run.jsonl") as box:
        assert [box.wrap(find)("x", 2), box.wrap(find)("x")] == ["two", "ten"]

    sandbox(*IMPORT, "--writes", "", "--force")
    with pytest.raises(CassetteMiss, match="limit"), Sandbox("out/run.jsonl") as box:
        box.wrap(find)("x")


def test_a_frameworks_tools_supply_their_defaults_too():
    pytest.importorskip("langchain_core")
    source = """
        from langchain_core.tools import tool

        @tool
        def find(query: str, limit: int = 10):
            "Search."
        """
    write("shop.py", source)
    save(chat([("find", {"query": "x"}, "ten")]))
    sandbox(*IMPORT, "--writes", "", "--tools", "shop.py:find")
    from shop import find

    with Sandbox("out/run.jsonl") as box:
        assert box.wrap(find).invoke({"query": "x"}) == "ten"


def test_results_stay_text_unless_they_are_to_be_parsed():
    save(chat([("find", {}, '{"rows": []}'), ("find", {"id": 1}, "Oops: no such row")]))
    sandbox(*IMPORT)
    assert [(step.result, step.status) for step in Trace.load("out/run.trace.jsonl")] == [
        ('{"rows": []}', "empty"),
        ("Oops: no such row", "ok"),
    ]
    sandbox(*IMPORT, "--force", "--parse-json", "--error-prefix", "Oops")
    assert [(step.result, step.status) for step in Trace.load("out/run.trace.jsonl")] == [
        ({"rows": []}, "empty"),
        ("Oops: no such row", "error"),
    ]


def test_a_result_that_says_it_failed_did_not_succeed():
    save(chat([("pay", {}, '{"error": "declined"}'), ("pay", {}, "Error: declined")]))
    sandbox(*IMPORT)
    assert [step.status for step in Trace.load("out/run.trace.jsonl")] == ["error", "error"]


def test_calls_that_were_asked_for_together_come_in_no_order():
    together = [asks(("a", "verify", {}), ("b", "refund", {})), tells("a", "ok"), tells("b", "ok")]
    save([together, chat([("verify", {}, "ok"), ("refund", {}, "ok")])])
    chain = Chain(Checkpoint("safe", checks.before("verify", "refund")))
    traces = [Trace.load(run["trace"]) for run in as_json(*IMPORT)["runs"]]
    assert [chain.score(trace, "").passed for trace in traces] == [False, True]


@each_format
def test_a_credential_is_in_no_file_with_no_option_and_still_matches(write_as):
    word, token = "plum-Tree-7781", "9f8e7d6c5b4a39281706f5e4d3c2b1a0"
    calls = [("log_in", {"password": word}, json.dumps({"access_token": token}))]
    save(write_as(calls, f"I used {word} and got {token}."))
    shown = sandbox(*IMPORT, "--writes", "").output
    everything = shown + "".join(path.read_text() for path in Path("out").iterdir())
    assert (word in everything, token in everything) == (False, False)
    with Sandbox("out/run.jsonl") as box:
        assert "access_token" in box.wrap({"log_in": lambda password: 0})["log_in"](word)


def test_a_password_that_could_be_guessed_needs_a_key_or_to_be_revealed(monkeypatch):
    monkeypatch.delenv("TOOL_SANDBOX_KEY")
    save(chat([("log_in", {"password": "1234"}, "ok")]))
    message = refusal(*IMPORT)
    assert ("--reveal" in message, "1234" in message) == (True, False)
    sandbox(*IMPORT, "--reveal", "password")
    assert "1234" in Path("out/run.jsonl").read_text()


def test_a_key_in_a_tools_default_is_not_imported_and_a_dummy_replays():
    source = "def find(query, api_key={!r}):\n    raise AssertionError\n"
    write("real.py", source.format("plum-Tree-7781-real"))
    write("dummy.py", source.format("dummy"))
    save(chat([("find", {"query": "x"}, "found")]))
    sandbox(*IMPORT, "--writes", "", "--tools", "real.py:find")
    assert not any("plum" in path.read_text() for path in Path("out").iterdir())
    from dummy import find

    with Sandbox("out/run.jsonl") as box:
        assert box.wrap(find)("x") == "found"


def test_ignored_arguments_are_in_neither_file_and_the_clock_is_in_the_header():
    save(chat([("balance", {"account": "A", "meta": {"request": "r-77"}}, "100")]))
    sandbox(*IMPORT, "--ignore", "meta.request", "--now", "2026-05-01T09:00Z")
    assert not any("r-77" in path.read_text() for path in Path("out").iterdir())
    with Sandbox("out/run.jsonl", now="2026-05-01T09:00Z"):
        pass
    assert "--now" in refusal(*IMPORT, "--now", "soon")


@each_format
def test_planted_secrets_are_in_no_file_and_no_output(write_as, monkeypatch):
    texts = [text for text in planted.escaped(planted.PASSWORD) if isinstance(text, str)]
    person = {"email": planted.EMAIL, "note": f"{planted.SESSION} holds {planted.ACCOUNT}"}
    calls = [
        ("log_in", {"api_key": planted.API_KEY}, json.dumps({"session": planted.SESSION})),
        ("profile", {"session": planted.SESSION}, json.dumps(person)),
        ("send", {"to": planted.EMAIL, "text": texts}, f"sent with {planted.PROVIDER_KEY}"),
        ("settings", {}, f"{planted.DATABASE_URL} Bearer {planted.BEARER} {planted.PRIVATE_KEY}"),
    ]
    save(write_as(calls, f"I used {planted.API_KEY} and {planted.SESSION} for {planted.EMAIL}"))
    monkeypatch.setenv("PASSWORD", planted.PASSWORD)
    rules = ["--redact", "api_key,session", "--secret", "PASSWORD", "--pseudonym", "email"]
    result = sandbox(*IMPORT, "--writes", "send", *rules, "--redact-pattern", r"ACCT-[\d-]+")

    assert len(planted.leaks(Path("run.json").read_text())) == 9
    planted.assert_clean(Path("out"))
    planted.assert_clean(result.output)
    with Sandbox("out/run.jsonl", redact=planted.REDACT) as box:
        call = box.wrap_dispatcher(lambda name, args: None)
        session = json.loads(call("log_in", {"api_key": "dummy"}))["session"]
        assert "holds" in call("profile", {"session": session})


def test_a_secret_named_only_in_an_unanswered_call_leaves_the_cassette_too():
    calls = [("hint", {}, f"try {planted.SESSION}"), ("use", {"session": planted.SESSION}, "")]
    save(chat(calls)[:-2])
    sandbox(*IMPORT, "--redact", "session")
    planted.assert_clean(Path("out"))


def test_a_run_that_cannot_be_imported_leaves_no_file_of_any_run():
    save([chat(), chat([("charge", {"card": card}, card) for card in ("4111", "5500")])])
    message = refusal(*IMPORT, "--redact", "card", "--writes", "pay")
    assert "In run-2" in message
    assert "--pseudonym" in message
    assert not Path("out").exists()


def test_existing_files_are_replaced_only_with_force_and_the_input_never():
    save(chat())
    sandbox(*IMPORT)
    save(chat()[:3])
    assert "--force" in refusal(*IMPORT)
    sandbox(*IMPORT, "--force")
    assert sorted(path.name for path in Path("out").iterdir()) == ["run.jsonl", "run.trace.jsonl"]
    save(chat(), "log.jsonl")
    assert "would overwrite" in refusal("import", "log.jsonl", "--out", ".", "--force")


def lines(*values):
    return "".join(json.dumps(value) + "\n" for value in values)


LAST = chat()[-1]


@pytest.mark.parametrize(
    ("content", "runs"),
    [
        (lines(*chat()), 1),
        (lines(*({"type": m["role"], "message": m} for m in chat())), 1),
        ({"request": {"messages": chat()[:-1]}, "response": {"choices": [{"message": LAST}]}}, 1),
        ({"request": {"messages": chat()[:-1]}, "response": LAST}, 1),
        ("\ufeff" + json.dumps(chat(), indent=2).replace("\n", "\r\n"), 1),
        ("\ufeff".join(["", *map(lines, chat())]).replace("\n", "\r"), 1),
        ([m | {"role": m["role"].upper()} for m in chat()], 1),
        (lines({"messages": chat()}, {"messages": chat()}), 2),
        ([chat(), chat()], 2),
        ({"data": [{"id": 1, "traj": chat()}, {"id": 2, "traj": chat()}]}, 2),
        ({"monday": chat(), "tuesday": chat()}, 2),
    ],
    ids=range(11),
)
def test_runs_are_found_however_the_file_holds_them(content, runs):
    save(content)
    found = as_json(*IMPORT)["runs"]
    assert [(run["recorded"], Path(run["answer"]).read_text()) for run in found] == [
        (3, ANSWER)
    ] * runs


def test_runs_are_named_by_their_fields_safely_and_distinctly():
    save([{"id": "../a/b", "n": 1, "messages": chat()}, {"id": "_A_B", "n": 2, "messages": chat()}])
    assert [run["name"] for run in as_json(*IMPORT, "--name", "id,n")["runs"]] == [
        "_a_b-1",
        "_A_B-2",
    ]
    assert "Two runs would be named" in refusal(*IMPORT, "--name", "id")
    assert "It has id, n" in refusal(*IMPORT, "--name", "task")


def test_a_secret_stays_out_of_a_file_name():
    save({"email": planted.EMAIL, "messages": chat()})
    sandbox(*IMPORT, "--name", "email", "--pseudonym", "email")
    planted.assert_clean(Path("out"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "holds no messages"),
        (b'{"contents": [{"parts": []}]}', "holds no messages"),
        (b'[{"role": "user", "content": "hi"}]', "No run holds a tool call"),
        (b'[{"role": "user"},\n{"role": ', "line 2, column 10: not JSON"),
        (json.dumps(chat()).encode("utf-16"), "not UTF-8"),
        (gzip.compress(b"[]", mtime=0), "end its name in .gz"),
        (b"[" * 100_000, "nested too deeply"),
        (b'[{"role": "user"}, 5]', "run 1, message 2: Expected `object`"),
        (b'[{"role": "assistant", "tool_calls": [{"id": "a"}]}]', "a call has no name"),
        (b'[{"type": "function_call"}]', "a call has no name"),
        (b'{"traceId": "a", "spanId": "b"}', "span 1 has no 'startTimeUnixNano'"),
        (b'[{"type": "function_call", "name": ""}]', "a call has no name"),
        (b'[{"role": "user"}, {"role": "robot"}]', "message 2: the role 'robot' is none of"),
    ],
    ids=range(13),
)
def test_an_unreadable_file_gets_a_message_that_names_the_cause(data, message):
    Path("run.json").write_bytes(data)
    assert message in refusal(*IMPORT)
    assert not Path("out").exists()


def test_a_compressed_file_is_held_to_the_size_limit():
    Path("run.json.gz").write_bytes(gzip.compress(json.dumps(chat()).encode()))
    assert as_json("import", "run.json.gz", "--out", "out")["runs"][0]["name"] == "run"
    Path("run.json.gz").write_bytes(gzip.compress(b" " * 2**20) * 1100)
    assert "more than the limit of 268,435,456 bytes" in refusal(
        "import", "run.json.gz", "--out", "out"
    )


def test_every_tau_bench_call_is_paired_with_its_result_and_replays(shared_data):
    writes = "book_reservation,cancel_reservation,send_certificate,update_reservation_*"
    options = ["--name", "task_id,trial", "--writes", writes]
    report = as_json(
        "import", shared_data / "tau-airline-transcripts.json.gz", "--out", "out", *options
    )
    assert (len(report["runs"]), report["calls"], report["recorded"]) == (200, 1164, 1164)

    for line in (shared_data / "tau-airline-calls.jsonl").read_text("utf-8").splitlines():
        run = json.loads(line)
        stem = f"out/{run['task']}-{run['trial']}"
        assert run["calls"] == [
            {"tool": s.tool, "args": s.args, "result": s.result}
            | {"write": s.write, "ok": s.status != "error"}
            for s in Trace.load(f"{stem}.trace.jsonl")
        ]
        with Sandbox(f"{stem}.jsonl") as box:
            call = box.wrap_dispatcher(lambda name, args: None)
            assert all(call(c["tool"], c["args"]) == c["result"] for c in run["calls"])
