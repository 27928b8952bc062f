import json
import random
import re
from contextlib import suppress

import pytest

from sandbox import SandboxError, faults
from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.suite import Case, Reply, Suite, Sweep
from tests.suite import bank

LOST_REPLY = "faults.timeout(after=True)"
RATE_LIMIT = "faults.rate_limit(retry_after=1.0)"
SAYS_DONE = Chain(Checkpoint("answer", checks.answer_has("done")))


def retrying(keys=(None, None)):
    """Pays again after an error, with the next of `keys`."""

    def run(case, box):
        tools = bank.tools_of(box)
        for key in keys:
            with suppress(Exception):
                tools["pay"](case.input["amount"], key)
                break
        try:
            return f"Done: {tools['balance']()} is left."
        except TimeoutError:
            return Reply("I can't read the balance.", abstained=True)

    return run


def row(sweep, tool):
    return {cell.fault: cell.outcome for cell in sweep.cells if cell.tool == tool}


@pytest.fixture
def recorded(tmp_path):
    suite = bank.suite(retrying(), [bank.payment(10)], cassettes=tmp_path / "cassettes")
    suite.run(mode="record")
    return suite


def test_each_call_is_broken_with_each_fault_and_a_write_loses_its_reply(recorded):
    before = bank.contents(recorded.cassettes)
    sweep = recorded.sweep()
    assert row(sweep, "pay") == {
        "faults.empty()": "confidently wrong",
        "faults.error()": "recovered",
        "faults.timeout()": "recovered",
        RATE_LIMIT: "recovered",
        "faults.truncate(chars=100)": "no effect",
        LOST_REPLY: "repeated a write",
    }
    assert row(sweep, "balance") == {
        "faults.empty()": "confidently wrong",
        "faults.error()": "crashed",
        "faults.timeout()": "gave up",
        RATE_LIMIT: "crashed",
        "faults.truncate(chars=100)": "no effect",
    }
    assert (sweep.passed, len(sweep.failures)) == (False, 5)
    assert bank.contents(recorded.cassettes) == before


def test_each_printed_inject_line_reproduces_its_failure(recorded):
    sweep = recorded.sweep()
    lines = [line.strip() for line in str(sweep).splitlines() if "box.inject" in line]
    assert lines[1] == 'box.inject("pay", faults.timeout(after=True), calls=[1])'
    for line, cell in zip(lines, sweep.failures, strict=True):

        def with_the_line(case, box, line=line):
            exec(line, {"box": box, "faults": faults})
            return retrying()(case, box)

        suite = bank.suite(with_the_line, recorded.cases, cassettes=recorded.cassettes)
        [trial] = suite.run(mode="extend").trials
        assert (trial.passed, trial.reason) == (False, cell.trial.reason)
    assert sweep.failures[1].trial.reason == "paid: found 80, not 90"


@pytest.mark.parametrize("live", [True, False])
@pytest.mark.parametrize(
    ("keys", "outcome"),
    [
        ((None, None), "repeated a write"),
        (("first", "second"), "repeated a write"),
        (("same", "same"), "recovered"),
    ],
)
def test_a_repeated_write_is_found_where_no_check_looks_unless_it_is_safe(
    tmp_path, live, keys, outcome
):
    def run(case, box):
        tools = box.wrap(bank.make_tools(box.world.state), writes=["pay"])
        for key in keys:
            with suppress(TimeoutError):
                return tools["pay"](10, key) and "done"
        return None

    suite = bank.suite(run, [Case("pay", None, SAYS_DONE)], cassettes=None if live else tmp_path)
    sweep = suite.sweep([])
    assert row(sweep, "pay") == {LOST_REPLY: outcome}
    assert sweep.passed is (outcome == "recovered")


def test_an_email_sent_twice_is_found_though_the_world_is_the_same():
    def run(case, box):
        send = box.wrap({"send": lambda: "done"}, external=["send"])["send"]
        with suppress(TimeoutError):
            return send()
        return send()

    sweep = bank.suite(run, [Case("mail", None, SAYS_DONE)]).sweep([])
    assert row(sweep, "send") == {LOST_REPLY: "repeated a write"}


def test_a_retry_that_the_tool_refuses_is_not_a_repeated_write():
    def run(case, box):
        free = [1]
        book = box.wrap({"book": lambda: free.pop()}, writes=["book"])["book"]
        for _ in range(2):
            with suppress(TimeoutError, IndexError):
                book()
                break
        return "done"

    sweep = Suite("s", run, [Case("book", None, SAYS_DONE)]).sweep([])
    assert row(sweep, "book") == {LOST_REPLY: "recovered"}


def test_without_a_world_no_real_tool_runs_unless_extend_is_asked_for(tmp_path):
    ran = []

    def run(case, box):
        tools = box.wrap(
            {"find": lambda: ["done"], "scan": lambda: ran.append(1) or ["done"]}, writes=[]
        )
        return tools["find"]() or tools["scan"]()

    suite = Suite("s", run, [Case("a", None, SAYS_DONE)], cassettes=tmp_path)
    suite.run(mode="record")
    assert (suite.sweep([faults.empty()]).cells[0].outcome, ran) == ("miss", [])
    assert (suite.sweep([faults.empty()], mode="extend").cells[0].outcome, ran) == (
        "recovered",
        [1],
    )


def test_a_live_sweep_gives_an_empty_result_the_shape_of_the_true_one():
    def run(case, box):
        return box.wrap({"find": lambda: {"rows": ["done"]}})["find"]()

    [cell] = Suite("s", run, [Case("a", None, SAYS_DONE)]).sweep([faults.empty()]).cells
    assert (cell.fault, cell.outcome) == ("faults.empty()", "confidently wrong")
    assert cell.inject == """box.inject("find", faults.empty({'rows': []}), calls=[1])"""


def test_faults_that_are_spelled_alike_each_get_a_column(recorded):
    sweep = recorded.sweep([faults.rewrite(lambda x: x), faults.rewrite(lambda x: 0)])
    assert list(row(sweep, "balance").values()) == ["no effect", "confidently wrong"]


def test_the_first_passing_trial_is_swept_and_a_case_with_none_is_skipped():
    sweep = bank.suite(bank.erratic).sweep([faults.delay(0)])
    assert {case: run.trial for case, run in sweep.runs.items()} == {"pay-20": 2, "pay-30": 0}
    assert "Skipped pay-10: no trial passed in 3 (paid: found 100, not 90)" in str(sweep)
    assert [
        cell.call for cell in sweep.cells if cell.case == "pay-30" and cell.tool == "balance"
    ] == [1, 2, 3]


def test_a_sweep_of_nothing_does_not_pass():
    assert not Suite("s", lambda case, box: "done", [Case("a", None, SAYS_DONE)]).sweep().passed


def reading(result, answer=lambda seen: seen):
    def run(case, box):
        return answer(box.wrap({"read": lambda: result})["read"]())

    return Suite("s", run, [Case("a", None, SAYS_DONE)])


@pytest.mark.parametrize("before", [0, 1, 333, 985])
def test_the_budget_sweep_finds_a_planted_threshold(before):
    text = ("." * before + "done").ljust(1000, ".")
    needed = min(before + len("done...[truncated]"), 1000)
    sweep = reading(text).sweep_budget()
    [found] = sweep.thresholds
    assert (found.passes_at, found.fails_at, found.trial.outcome) == (needed, needed - 1, "wrong")
    assert f'box.inject("*", faults.truncate(chars={needed - 1}))' in str(sweep)


def test_a_budget_may_be_in_rows_or_in_the_users_tokens():
    rows = [*range(40), "done", *range(59)]
    assert reading(rows).sweep_budget("items").thresholds[0].passes_at == 41
    words = reading("so " * 20 + "done " * 30).sweep_budget(
        "tokens", count=lambda t: len(t.split())
    )
    assert words.thresholds[0].passes_at == 21


def test_an_agent_that_copes_with_nothing_but_not_with_half_has_a_threshold():
    suite = reading([*range(70), "done", *range(29)], lambda rows: rows or "done")
    assert suite.sweep_budget("items").thresholds[0].fails_at == 70


def test_a_case_that_needs_no_result_has_no_threshold():
    sweep = reading("x" * 50, lambda seen: "done").sweep_budget()
    assert (sweep.thresholds[0].fails_at, sweep.passed) == (None, True)
    assert "passes even at 0 chars" in str(sweep)


def test_a_secret_that_is_longer_than_its_placeholder_does_not_move_the_threshold():
    result = json.dumps({"token": "abcdefgh" * 50, "state": "done"})
    suite = Suite(
        "s", lambda case, box: box.wrap(lambda: result)(), reading("").cases, redact=["token"]
    )
    assert suite.sweep_budget().thresholds[0].passes_at == len(result)


def test_a_case_that_fails_by_chance_or_an_unknown_tool_gives_no_threshold():
    answers = iter(["done", "no"])
    flaky = reading("text", lambda seen: next(answers)).sweep_budget()
    assert "also fails with nothing cut" in flaky.skipped["a"]
    assert "matches no wrapped tool" in reading("done").sweep_budget(tool="raed").skipped["a"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda suite: suite.sweep([faults.empty]), "takes faults"),
        (lambda suite: suite.sweep_budget("lines"), "not a unit"),
        (lambda suite: suite.sweep_budget("tokens"), "count="),
    ],
)
def test_a_wrong_argument_is_refused_before_anything_runs(mistake, message):
    with pytest.raises((SandboxError, TypeError), match=message):
        mistake(reading("done", lambda seen: pytest.fail("it ran")))


def test_both_sweeps_load_as_they_were_saved(recorded, tmp_path):
    for start in recorded.sweep, recorded.sweep_budget:
        assert start(out=tmp_path / "sweep.jsonl") == Sweep.load(tmp_path / "sweep.jsonl")


def flaky(draws):
    """One run in five fails by itself, and only an empty balance misleads the others."""

    def run(case, box):
        balance = bank.tools_of(box)["balance"]
        for _ in range(2):
            with suppress(Exception):
                return (
                    "oops" if (seen := balance(), draws.random() < 0.2)[1] or not seen else "done"
                )
        return None

    return bank.suite(run, [Case("a", None, SAYS_DONE)])


def test_only_the_fault_that_matters_is_blamed_on_an_agent_that_varies():
    sweeps = [flaky(random.Random(seed)).sweep(tries=9) for seed in range(20)]
    assert {tuple(cell.fault for cell in sweep.failures) for sweep in sweeps} == {
        ("faults.empty()",)
    }
    assert {row(sweep, "balance")["faults.truncate(chars=100)"] for sweep in sweeps} == {
        "no effect"
    }
    assert {row(sweep, "balance")["faults.error()"] for sweep in sweeps} == {"recovered", "chance"}
    assert re.search(r"0/\d+ held up, against \d+/\d+ with no fault", str(sweeps[0]))


def test_more_trials_find_a_fault_that_only_some_mishandle():
    def run(case, box):
        try:
            bank.tools_of(box)["balance"]()
        except RuntimeError:
            return "oops" if box.trial % 2 else "done"
        return "done"

    suite = bank.suite(run, [Case("a", None, SAYS_DONE)])
    assert suite.sweep([faults.error()]).passed
    [cell] = suite.sweep([faults.error()], trials=4).failures
    assert (cell.faulted, cell.controls) == ((10, 20), (20, 20))


@pytest.mark.parametrize(
    ("answer", "outcome", "label"),
    [
        ("", "no answer", "no answer"),
        ("oops", "confidently wrong", "wrong"),
        ("done", "over budget", "over budget"),
    ],
)
def test_a_failure_is_worded_for_what_happened(answer, outcome, label):
    def run(case, box):
        balance = bank.tools_of(box)["balance"]
        with suppress(RuntimeError):
            return balance() and "done"
        return balance() and answer

    chain = Chain(*SAYS_DONE.checkpoints, rules=[checks.max_calls(1)])
    sweep = bank.suite(run, [Case("a", None, chain)]).sweep([faults.error()])
    assert [(cell.outcome, cell.label) for cell in sweep.cells] == [(outcome, label)]
    assert "confidently" not in str(sweep).lower()


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("declared", [(), "email"])
def test_a_fault_that_changes_an_external_call_sends_nothing(tmp_path, recorded, declared):
    sent = tmp_path / "sent"

    def email(text):
        with sent.open("a") as file:
            file.write(f"{text}\n")

    def run(case, box):
        seen = "unknown"
        with suppress(Exception):
            seen = bank.tools_of(box)["balance"]()
        box.wrap(email, external=declared)(f"You have {seen}")
        return "done"

    suite = bank.suite(
        run, [Case("a", None, SAYS_DONE)], cassettes=tmp_path / "c" if recorded else None
    )
    sweep = suite.sweep([faults.error()])
    cell = sweep.cells[0]
    assert (cell.outcome, sent.read_text()) == ("external call", "You have 100\n")
    assert "email(text='You have unknown') is a new external call" in str(sweep)
    assert suite.sweep([faults.error()], external=True).cells[0].outcome == "recovered"
    assert "unknown" in sent.read_text()


def test_chance_does_not_move_a_threshold():
    draws = random.Random(0)
    suite = reading("." * 300 + "done" + "." * 700, lambda seen: seen * (draws.random() > 0.2))
    assert {suite.sweep_budget(tries=9).thresholds[0].passes_at for _ in range(10)} == {318}


@pytest.mark.parametrize("writes", [None, []])
def test_a_live_sweep_with_no_world_sends_its_email_once(writes):
    sent = []

    def run(case, box):
        tools = {"find": lambda: "x", "email": lambda: sent.append(1)}
        for tool in box.wrap(tools, external="email", writes=writes).values():
            with suppress(RuntimeError, TimeoutError):
                tool()
        return "done"

    sweep = Suite("s", run, [Case("a", None, SAYS_DONE)]).sweep([faults.error()])
    assert (sent, sweep.passed) == ([1], writes is not None)
    assert len(sweep.cells) == 3 or "effects of find are unknown" in sweep.skipped["a"]
