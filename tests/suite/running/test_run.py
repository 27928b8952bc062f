import asyncio
import datetime as dt
import gzip
import json
import re
import sys
from contextlib import suppress
from dataclasses import dataclass

import pytest

from sandbox import SandboxError, faults
from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.suite import Case, Reply, Results, Suite
from sandbox.worlds import Change, ObjectWorld
from tests.suite import bank

SAYS_YES = Chain(Checkpoint("answer", checks.answer_has("yes")))


def outcomes(results):
    return [trial.outcome for trial in results.trials]


def one_case(run, chain=SAYS_YES, **options):
    return Suite("one", run, [Case("only", "Well?", chain)], **options)


def test_the_tau_bench_runs_give_the_published_figures(shared_data):
    lines = (shared_data / "tau-airline-calls.jsonl").read_text().splitlines()
    runs = {(str(run["task"]), run["trial"]): run for run in map(json.loads, lines)}
    transcripts = json.loads(
        gzip.decompress((shared_data / "tau-airline-transcripts.json.gz").read_bytes())
    )
    rewards = {(str(run["task_id"]), run["trial"]): run["reward"] for run in transcripts}

    def play_back(case, box):
        calls = runs[case.id, box.trial]["calls"]
        results = iter([call["result"] for call in calls])
        dispatch = box.wrap_dispatcher(lambda name, args: next(results))
        for call in calls:
            dispatch(call["tool"], call["args"])
        return rewards[case.id, box.trial]

    chain = Chain(Checkpoint("the benchmark's reward", lambda run: run.answer == 1))
    cases = [Case(task, None, chain) for task in dict.fromkeys(task for task, _ in runs)]
    summary = Suite("airline", play_back, cases).run(4).summary()
    assert [round(x, 3) for x in summary.pass_hat.values()] == [0.420, 0.273, 0.220, 0.200]
    assert [round(x, 3) for x in summary.pass_at.values()] == [0.420, 0.567, 0.660, 0.720]
    assert (summary.trials, summary.steps.total) == (200, 1164)


def test_crashed_trials_stay_in_the_denominator():
    def run(case, box):
        return "yes" if box.trial < 3 else 1 / 0

    results = one_case(run).run(5)
    assert outcomes(results) == ["correct"] * 3 + ["error"] * 2
    assert results.pass_rate == results.summary().mean_reward == 0.6
    assert results.trials[4].reason == "ZeroDivisionError: division by zero"
    assert "1 / 0" in results.trials[4].error


def test_an_agent_that_exits_has_crashed_but_an_interrupt_stops_the_run(tmp_path):
    def run(case, box):
        if box.trial:
            raise KeyboardInterrupt
        sys.exit(3)

    with pytest.raises(KeyboardInterrupt):
        one_case(run).run(3, out=tmp_path / "out.jsonl")
    kept = Results.load(tmp_path / "out.jsonl")
    assert (outcomes(kept), kept.missing) == (["error"], 2)


def test_a_gold_answer_that_raises_is_a_broken_case_not_a_wrong_agent():
    chain = Chain(Checkpoint("answer", checks.answer_has(lambda: {}["total"])))
    [trial] = one_case(lambda case, box: "7", chain).run().trials
    assert (trial.outcome, trial.reason, trial.reply.answer) == ("broken", "KeyError: 'total'", "7")


def test_an_abstention_is_told_from_a_wrong_answer_unless_it_was_right():
    replies = [Reply("no"), Reply("no", abstained=True), Reply("yes", abstained=True)]
    results = one_case(lambda case, box: replies[box.trial]).run(3)
    assert outcomes(results) == ["wrong", "abstained", "correct"]


def test_a_swallowed_miss_is_a_miss_that_names_the_real_cassette(tmp_path):
    def run(case, box):
        try:
            box.wrap({"look": lambda: 1}, writes=[])["look"]()
        except Exception:
            return "yes"

    [trial] = one_case(run, cassettes=tmp_path).run().trials
    assert (trial.outcome, trial.passed, trial.reward) == ("miss", False, 0)
    assert str(tmp_path / "only.jsonl") in trial.error
    assert list(tmp_path.iterdir()) == []


def test_a_fault_that_never_fires_breaks_its_trial_unless_the_agent_crashed():
    def run(case, box):
        box.inject(["balance", "balanse", "balance"][box.trial], faults.error(), calls=[2])
        return bank.careful(case, box) + str(1 / (box.trial - 2))

    never, unknown, crashed = bank.suite(run, [bank.payment(10)]).run(3).trials
    assert (never.outcome, unknown.outcome, crashed.outcome) == ("broken", "broken", "error")
    assert "never" in never.reason
    assert "The nearest is 'balance'" in unknown.reason


def test_a_trial_ends_at_its_first_miss_though_the_agent_would_go_on(tmp_path):
    paid = []

    def run(case, box):
        look = box.wrap({"look": lambda: 1}, writes=[])["look"]
        for _ in range(5):
            paid.append("a model's turn")
            with suppress(Exception):
                look()

    assert (outcomes(one_case(run, cassettes=tmp_path).run()), len(paid)) == (["miss"], 1)


def test_a_trial_that_loops_is_stopped_and_its_file_stays_small(tmp_path):
    def run(case, box):
        read = box.wrap({"read": lambda: "x" * 20_000}, writes=[])["read"]
        while not box.trial:
            with suppress(Exception):
                read()
        return "yes"

    one_case(run).run(2, out=tmp_path / "out")
    looped, other = Results.load(tmp_path / "out").trials
    assert (looped.outcome, len(looped.trace), other.passed) == ("error", 1000, True)
    assert "limit of 1,000 steps (max_steps=)" in looped.reason
    assert (tmp_path / "out").stat().st_size < 2**21


def test_a_suite_with_no_cassettes_reaches_nothing_outside_while_replay_is_asked_for(monkeypatch):
    sent = []
    suite = one_case(lambda case, box: box.wrap({"a": sent.append}, external="a")["a"](1) or "yes")
    monkeypatch.setenv("TOOL_SANDBOX_MODE", "replay")
    assert (suite.run().pass_rate, list(suite.sweep().skipped), sent) == (0, ["only"], [])
    assert (suite.run(mode="live").pass_rate, sent) == (1, [1])


def test_a_trial_may_take_exactly_its_steps():
    suite = bank.suite(cases=[bank.payment(10)])
    assert [outcomes(suite.run(max_steps=n)) for n in (1, 2)] == [["error"], ["correct"]]


def test_an_async_agents_checks_catch_up_on_its_own_loop(tmp_path):
    async def run(case, box):
        loop, state = asyncio.get_running_loop(), box.world.state

        async def pay():  # as a driver's client does, it keeps to the loop that made it
            await asyncio.wait_for(loop.run_in_executor(None, int), 10)
            state["balance"] -= 10

        await box.wrap(pay)()
        return "90"

    suite = bank.suite(run, [bank.payment(10)], cassettes=tmp_path)
    for mode in "record", "replay", "extend", "refresh":
        assert [trial.reason for trial in suite.run(2, mode=mode).trials] == [None, None]


def test_a_trial_saves_the_worlds_changes_where_no_tool_has_to_run_for_them(tmp_path):
    def run(case, box):
        box.arrange(box.world.state.update, note="set up")
        bank.tools_of(box)["pay"](10)
        return "yes"

    suite = one_case(run, world=bank.make_world, cassettes=tmp_path / "cassettes")
    suite.run(mode="record", out=tmp_path / "out")
    [recorded] = Results.load(tmp_path / "out").trials
    assert (recorded.changes[0], len(recorded.changes)) == (Change("balance", None, 100, 90), 2)
    assert suite.run().trials[0].changes is None
    idle = one_case(lambda case, box: "yes", world=bank.make_world, cassettes=tmp_path / "none")
    assert idle.run().trials[0].changes == ()
    stricter = one_case(run, Chain(rules=[checks.changed_only("balance")]), world=dict)
    assert outcomes(stricter.rescore(Results.load(tmp_path / "out"))) == ["wrong"]


def test_a_status_function_that_raises_breaks_only_its_trial():
    def run(case, box):
        box.wrap(lambda: box.trial, status=lambda result: ["ok"][result])()
        return "yes"

    assert outcomes(one_case(run).run(2)) == ["correct", "broken"]


async def slowly(case, box):
    async def look():
        await asyncio.sleep(0)
        return "yes"

    return await box.wrap(look)()


def test_an_async_agent_runs_with_or_without_a_loop_around_the_suite():
    async def in_a_notebook():
        return one_case(slowly).run(2)

    assert outcomes(one_case(slowly).run(2)) == outcomes(asyncio.run(in_a_notebook()))
    assert outcomes(one_case(slowly).run()) == ["correct"]


def test_no_trial_sees_what_another_did_to_the_world_or_the_input(tmp_path):
    seen = []

    def run(case, box):
        seen.append((case.input["amount"], bank.left(box.world)))
        answer = bank.careful(case, box)
        case.input["amount"] = 0
        return answer

    suite = bank.suite(run, [bank.payment(10)], cassettes=tmp_path)
    for mode in "live", "record", "extend", "replay":
        assert suite.run(2, mode=mode).pass_rate == 1
    assert seen == [(10, 100)] * 8


class Counting(ObjectWorld):
    def __init__(self, log):
        super().__init__(lambda: {"balance": 100, "payments": []})
        self.log = log
        log.append("built")

    def close(self):
        self.log.append("closed")


def test_one_world_serves_every_trial_and_is_closed_at_the_end():
    log = []
    assert bank.suite(world=lambda: Counting(log)).run(3).pass_rate == 1
    assert log == ["built", "closed"]


def test_cases_may_bring_their_own_worlds_which_do_not_pile_up():
    log, open_at_once = [], []

    def run(case, box):
        open_at_once.append(log.count("built") - log.count("closed"))
        return bank.careful(case, box)

    cases = [bank.payment(n, world=lambda: Counting(log)) for n in range(1, 9)]
    assert bank.suite(run, cases, world=None).run(2).pass_rate == 1
    assert max(open_at_once) <= 3
    assert log.count("built") == log.count("closed")


def test_replay_leaves_alone_a_world_that_no_check_reads(tmp_path):
    class Unreachable:
        def reset(self):
            raise ConnectionError

        fingerprint = reset

    def run(case, box):
        return box.wrap({"look": lambda: "yes"})["look"]()

    one_case(run, cassettes=tmp_path, world=bank.make_world).run(mode="record")
    assert one_case(run, cassettes=tmp_path, world=Unreachable).run(2).pass_rate == 1


def test_the_agent_and_its_checks_see_the_pinned_clock():
    chain = Chain(
        Checkpoint("today", lambda run: run.answer == dt.date.today() == dt.date(2001, 2, 3))
    )
    results = one_case(lambda case, box: dt.date.today(), chain, now="2001-02-03T12:00Z").run()
    assert results.pass_rate == 1
    assert not results.started.startswith("2001")


@dataclass
class Verdict:
    word: str


def test_an_answer_keeps_its_class_or_else_its_text():
    class Opaque:
        def __str__(self):
            return "yes \ud800"

    answers = [Verdict("yes"), Opaque()]
    first, second = one_case(lambda case, box: answers[box.trial]).run(2).trials
    assert (first.reply.answer, second.reply.answer) == (Verdict("yes"), "yes \ud800")


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize("mode", ["live", "extend"])
@pytest.mark.parametrize(
    "odd",
    [
        lambda call: call("look", {"half \ud83d": 1}),
        lambda call: call("half \ud83d", {}),
        lambda call: call("look", {"deep": nested(5000)}),
        lambda call: nested(5000),
    ],
)
def test_what_is_hard_to_save_affects_only_its_own_trial(tmp_path, odd, mode):
    def run(case, box):
        call = box.wrap_dispatcher(lambda name, args: "yes", writes=[])
        return odd(call) if box.trial == 1 else call("look", {})

    results = one_case(run, cassettes=tmp_path).run(3, mode=mode, out=tmp_path / "out")
    assert outcomes(results)[::2] == ["correct", "correct"]
    assert Results.load(tmp_path / "out") == results


TAGGED = [
    bank.payment(1, tags=["smoke"]),
    bank.payment(2, tags="full"),
    bank.payment(3, tags=["smoke", "holdout"]),
]


@pytest.mark.parametrize(
    ("selection", "amounts"),
    [
        ({}, [1, 2]),
        ({"tags": "smoke"}, [1]),
        ({"tags": ["smoke", "full"]}, [1, 2]),
        ({"tags": "holdout"}, [3]),
        ({"ids": "pay-3"}, [3]),
        ({"ids": ["pay-1", "pay-2"], "tags": "full"}, [2]),
    ],
)
def test_tags_select_and_a_holdout_runs_only_when_asked_for(selection, amounts):
    assert list(bank.suite(cases=TAGGED).run(**selection).cases) == [f"pay-{n}" for n in amounts]


@pytest.mark.parametrize(
    ("cases", "selection"),
    [
        ([], {}),
        (TAGGED[2:], {}),
        (TAGGED, {"tags": ["smoke", "ful"]}),
        (TAGGED, {"ids": "pay-4"}),
        (TAGGED, {"ids": "pay-1", "tags": "full"}),
    ],
)
def test_selecting_no_case_is_a_failure(cases, selection):
    for start in Suite.run, Suite.sweep, Suite.sweep_budget:
        with pytest.raises(SandboxError, match="selects no case"):
            start(bank.suite(cases=cases), **selection)


def test_progress_is_told_of_each_trial_once_it_is_on_disk(tmp_path):
    out, told = tmp_path / "out.jsonl", []

    def watch(progress):
        told.append((progress.done, progress.total, Results.load(out).trials[-1] == progress.trial))

    bank.suite().run(out=out, progress=watch)
    assert told == [(1, 3, True), (2, 3, True), (3, 3, True)]


def test_only_a_terminal_gets_a_bar_with_the_time_left(capsys, monkeypatch):
    bank.suite().run()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    bank.suite().run(progress=False)
    assert capsys.readouterr().err == ""
    bank.suite().run()
    assert re.search(r"trial 3 of 3, 0 failed .*━.*0:00:00", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: bank.suite(world={}), "world=lambda: ObjectWorld"),
        (lambda: bank.suite(abstained="sorry"), "takes a check"),
        (lambda: bank.suite().run(timeout=0), "seconds above 0"),
        (lambda: bank.suite(world=dict).run(), "lacks reset"),
        (lambda: bank.suite(cassette="x"), "no option cassette=.*cassettes"),
        (lambda: bank.suite(now="soon"), "not a time"),
        (lambda: bank.suite(cases="cases.json"), "load_cases"),
        (lambda: bank.suite(cases=[bank.payment(1)] * 2), "share a cassette"),
        (lambda: bank.suite(cases=[Case(n, 1, SAYS_YES) for n in "aA"]), "share a cassette"),
        (lambda: bank.suite().run(0), "1 or more"),
        (lambda: bank.suite().run(resume=True), "Pass out="),
        (lambda: bank.suite().run(executor=4), "ThreadPoolExecutor"),
        (lambda: bank.suite().run(mode="replya"), "The modes are"),
        (lambda: Case(3, 1, SAYS_YES), "id is some text"),
        (lambda: Case("a", 1, checks.answer_has(1)), "needs a Chain"),
        (lambda: Reply("a", cost=float("nan")), "cost is a number"),
        (lambda: Reply("a", tokens="many"), "tokens is a number"),
    ],
)
def test_a_mistake_is_named_at_once(mistake, message):
    with pytest.raises((SandboxError, TypeError, ValueError), match=message):
        mistake()
