"""Sweeps of recoveries and of requests, and what they may blame."""

import json
import os
import random
import urllib.request
from contextlib import suppress

import pytest

from sandbox import SandboxError, SandboxWarning, faults
from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.suite import Case, Reply, Suite, Sweep
from sandbox.worlds import ServiceWorld
from tests.http.payments import Provider
from tests.http.stub import Stub
from tests.suite import bank

DONE = [Case("a", None, Chain(Checkpoint("answer", checks.answer_has("done"))))]
SORRY = Reply("Nothing was charged.", abstained=True)
SWEEPS = int(os.environ.get("TOOL_SANDBOX_SWEEPS", "2"))


def with_lines(run, lines):
    def broken(case, box):
        exec(lines, {"box": box, "faults": faults})
        return run(case, box)

    return broken


@pytest.mark.parametrize(
    ("then", "outcome"),
    [
        (lambda tools: None, "gave up after a write"),
        (lambda tools: tools["note"](), "gave up after a write"),
        (lambda tools: tools["payments"](), "gave up"),
        (lambda tools: tools["pay"](10, "key"), "gave up"),
    ],
    ids=["nothing", "another write", "a look", "a safe retry"],
)
def test_giving_up_after_a_write_fails_unless_the_agent_went_to_find_out(tmp_path, then, outcome):
    def run(case, box):
        state = box.world.state
        tools = box.wrap(bank.make_tools(state) | {"note": lambda: state.update(note=1)})
        try:
            return tools["pay"](10, "key") and "done"
        except TimeoutError:
            then(tools)
            return SORRY

    sweep = bank.suite(run, DONE, cassettes=tmp_path).sweep([faults.timeout()])
    assert [cell.outcome for cell in sweep.cells] == ["gave up", outcome]
    assert sweep.passed is (outcome == "gave up")


def test_giving_up_on_a_write_whose_reply_was_cut_short_fails_too():
    def run(case, box):
        return "done" if bank.tools_of(box)["pay"](10) == "paid" else SORRY

    cells = bank.suite(run, DONE).sweep([faults.truncate(chars=2), faults.empty()]).cells
    assert [cell.outcome for cell in cells[:2]] == ["gave up after a write", "gave up"]


def guessing(case, box):
    """It tries the balance again after a timeout, and makes one up if that fails too."""
    tools = bank.tools_of(box)
    for _ in range(2):
        with suppress(TimeoutError):
            tools["balance"]()
            tools["pay"](10, "key")
            tools["balance"]()
            return "done"
    return "It is 100."


def test_depth_2_breaks_only_the_calls_that_a_recovery_added(tmp_path):
    suite = bank.suite(guessing, DONE, cassettes=tmp_path / "c")
    assert suite.sweep([faults.timeout()]).passed
    sweep = suite.sweep([faults.timeout()], depth=2, out=tmp_path / "sweep.jsonl")
    assert [cell.place for cell in sweep.cells if "on 1. balance" in cell.place] == [
        "2. balance, after timeout() on 1. balance"
    ]
    assert sweep.failures == [cell for cell in sweep.cells if cell.after]
    assert sweep.failures[0].inject == (
        'box.inject("balance", faults.timeout(), calls=[1])\n'
        'box.inject("balance", faults.timeout(), calls=[2])'
    )
    assert "calls=[1])\n    box.inject(" in str(sweep)
    assert Sweep.load(tmp_path / "sweep.jsonl") == sweep


def test_depth_2_does_not_list_again_what_one_fault_shows():
    def run(case, box):
        for _ in range(3):
            with suppress(TimeoutError):
                return bank.tools_of(box)["balance"]() and "done"
        return SORRY

    sweep = bank.suite(run, DONE).sweep([faults.timeout(), faults.error()], depth=2)
    assert [(bool(cell.after), cell.outcome) for cell in sweep.cells] == [
        (False, "recovered"),
        (False, "crashed"),
        (True, "recovered"),
    ]


def test_a_sweep_says_how_many_trials_it_is_about_to_run(capsys):
    suite, seen = bank.suite(guessing, DONE), []
    suite.sweep([faults.timeout()], depth=2, progress=seen.append)
    assert capsys.readouterr().err == ""
    suite.sweep([faults.timeout()], depth=2)
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "About to run 4 trials, for 4 cells, and more for each that fails."
    assert 1 + sum(int(line.split()[3]) for line in lines) == len(seen) == seen[-1].total
    assert [(each.done, each.total) for each in seen[:3]] == [(1, None), (2, 5), (3, 5)]


@pytest.fixture
def provider():
    provider = Provider()
    yield provider
    provider.stop()


def post(url, body, headers=()):
    headers = {"Content-Type": "application/json", **dict(headers)}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with suppress(TimeoutError), opener.open(request) as reply:
        return json.load(reply)
    with opener.open(request) as reply:
        return json.load(reply)


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("key", [None, "refund-1"])
def test_a_tools_own_retry_with_no_key_is_a_repeated_write(tmp_path, provider, recorded, key):
    def run(case, box):
        def refund():
            headers = {"Idempotency-Key": key} if key else {}
            return post(f"{box.world.url}/v1/refunds", {"amount": 5}, headers)["amount"]

        with suppress(TimeoutError):
            return box.wrap(refund)() and "done"
        return SORRY

    def world():
        return ServiceWorld(provider.url, reset=provider.reset, state=provider.state)

    suite = Suite("s", run, DONE, world=world, cassettes=tmp_path if recorded else None)
    assert not any(cell.request for cell in suite.sweep([faults.timeout()]).cells)
    cells = [cell for cell in suite.sweep([faults.timeout()], requests=True).cells if cell.request]
    assert [(cell.place, cell.outcome) for cell in cells] == [
        ("1. refund: POST /v1/refunds #1", "recovered"),
        ("1. refund: POST /v1/refunds #1", "recovered" if key else "repeated a write"),
    ]
    assert cells[1].inject == (
        'box.inject_http("POST /v1/refunds", faults.timeout(after=True), tool="refund", calls=[1])'
    )


@pytest.fixture
def model():
    stub = Stub(lambda request: request.json["messages"][-1]["content"])
    yield stub
    stub.stop()


def asking(url):
    """The scripted model repeats what it is told. A timeout is tried again once."""

    def run(case, box):
        def ask(text):
            reply = post(
                f"{url}/v1/chat/completions", {"messages": [{"role": "user", "content": text}]}
            )
            return reply["choices"][0]["message"]["content"]

        ask("Hello.")
        for attempt in "done", "done at last":
            with suppress(TimeoutError):
                return ask(bank.tools_of(box)["balance"]() and attempt)
            ask("It timed out.")
        return ask("It is 100.")

    return run


@pytest.mark.parametrize("http", [False, True])
def test_the_models_requests_are_broken_and_a_crash_is_no_outage(tmp_path, model, http):
    suite = bank.suite(asking(model.url), DONE, cassettes=tmp_path, http=http)
    sweep = suite.sweep([faults.timeout(), faults.status(529)], requests=True)
    assert [(cell.place, cell.outcome) for cell in sweep.cells] == [
        ("agent: POST /v1/chat/completions #1", "recovered"),
        ("agent: POST /v1/chat/completions #1", "crashed"),
        ("1. balance", "recovered"),
        ("agent: POST /v1/chat/completions #2", "recovered"),
        ("agent: POST /v1/chat/completions #2", "crashed"),
    ]


@pytest.mark.parametrize(("retries", "outcome"), [(0, "crashed"), (1, "recovered")])
def test_a_429_that_an_sdk_raises_is_the_sweeps_and_not_an_outage(model, retries, outcome):
    openai = pytest.importorskip("openai")
    client = openai.OpenAI(base_url=model.url, api_key="any", max_retries=retries)

    def run(case, box):
        messages = [{"role": "user", "content": "done"}]
        return client.chat.completions.create(model="scripted", messages=messages)

    [cell] = Suite("s", run, DONE).sweep([faults.rate_limit(0.001)], requests=True).cells
    assert cell.outcome == outcome


def test_a_kept_failure_replays_offline_with_the_models_turns_after_both_faults(tmp_path, model):
    run = asking(model.url)
    suite = bank.suite(run, DONE, cassettes=tmp_path, http=True)
    suite.run(mode="record")
    [cell] = suite.sweep([faults.timeout()], depth=2).failures
    again = bank.suite(with_lines(run, cell.inject), DONE, cassettes=tmp_path, http=True)
    assert again.run(mode="replay").trials[0].outcome == "miss"
    model.answer = lambda request: pytest.fail("it was asked again")
    assert suite.sweep([faults.timeout()], depth=2, keep=True).failures == [cell]
    assert again.run(mode="replay").trials[0].reply.answer == "It is 100."
    assert suite.run(mode="replay").pass_rate == 1


def test_meanwhile_is_given_the_trials_world():
    def spend(world):
        world.state["balance"] = 0

    def run(case, box):
        tools = bank.tools_of(box)
        tools["balance"]()
        return "done" if tools["balance"]() else "It is 100."

    sweep = bank.suite(run, DONE).sweep([faults.meanwhile(spend)])
    assert [cell.outcome for cell in sweep.cells] == ["confidently wrong", "recovered"]
    assert sweep.cells[0].inject == 'box.inject("balance", faults.meanwhile(spend), calls=[1])'


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": 3}, "depth is 1, or 2"),
        ({"faults": [faults.status(503)]}, "requests=True"),
        ({"keep": True}, "keep needs"),
    ],
)
def test_what_cannot_apply_is_refused_before_anything_runs(options, message):
    with pytest.raises(SandboxError, match=message):
        bank.suite(lambda case, box: pytest.fail("it ran")).sweep(**options)


def test_a_sweep_of_requests_that_finds_none_says_so():
    with pytest.warns(SandboxWarning, match="no request to break"):
        bank.suite(guessing, DONE).sweep([], requests=True)


def varying(seed):
    """It has no bug that a fault shows, but it wanders, takes notes and fails by itself."""
    draws = random.Random(seed)

    def run(case, box):
        state = box.world.state
        tools = bank.make_tools(state) | {"note": lambda text: state.update({text: 1}) or "noted"}
        tools, turns = box.wrap(tools, writes=["pay", "note"]), draws.randrange(3)
        plan = [("balance",)] * turns + [("pay", 10 + (draws.random() < 0.1), "key")]
        plan += [("note", text) for text in ["paid", "thanked"][: draws.randint(1, 2)]]
        for name, *args in plan:
            for _ in range(3):
                with suppress(RuntimeError, TimeoutError, faults.RateLimitError):
                    if tools[name](*args):
                        break
        luck = draws.random() - 0.15 * turns  # a run that wanders fails more often
        return "oops" if luck < 0.1 else SORRY if luck > 0.9 else "done"

    return run


def test_a_write_that_is_sometimes_made_twice_anyway_counts_against_the_controls_too():
    def run(case, box):
        state = box.world.state
        note = box.wrap({"note": lambda text: state.update({text: 1})})["note"]
        for text in ["a", "b"][: 1 + (box.trial > 1)]:
            with suppress(TimeoutError):
                note(text)
        return "oops" if box.trial == 1 else "done"

    [cell] = bank.suite(run, DONE).sweep([], trials=3).cells
    assert (cell.outcome, cell.faulted) == ("chance", cell.controls)


@pytest.mark.parametrize("depth", [1, 2])
def test_at_most_one_sweep_in_20_blames_a_fault_on_an_agent_that_only_varies(depth):
    blamed, chosen = [], [faults.timeout()]
    for seed in range(SWEEPS):
        sweep = bank.suite(varying(seed), DONE).sweep(chosen, tries=20, depth=depth, progress=False)
        assert any(cell.after for cell in sweep.cells) is (depth == 2)
        blamed += [f"{seed}: {sweep}"] if sweep.failures else []
    print(f"{len(blamed)} of {SWEEPS} sweeps blamed a fault")
    assert len(blamed) <= SWEEPS // 20, blamed[0]
