import pytest

from sandbox import SandboxError, Step, Trace, faults
from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.suite import Case, Reply, Results, Suite, Trial, compare
from sandbox.suite._results.results import Spread, ToolUse

CHAIN = Chain(
    Checkpoint("looked", checks.succeeded("look")),
    Checkpoint("answer", checks.answer_has("yes"), weight=3),
)
SCRIPTS = {
    "steady": ["look yes", "look yes", "look yes", "look yes"],
    "shaky": ["look yes", "look look yes", "look no", "look pass"],
    "lost": ["query query yes", "query crash", "no", "no"],
}


def scripted(case, box):
    labels = {"query": {"tier": "fallback"}}
    tools = box.wrap({"look": lambda: "found", "query": lambda *_: []}, labels=labels)
    *calls, answer = SCRIPTS[case.id][box.trial].split()
    for name in calls:
        tools[name]()
    if answer == "crash":
        raise RuntimeError("\x1b[2Jgone")
    return Reply(answer, abstained=answer == "pass", tokens=100 * len(calls), cost=0.25)


@pytest.fixture(scope="module")
def results():
    cases = [
        Case("steady", None, CHAIN, category="easy", tags=["smoke", "full"], meta={"lang": "en"}),
        Case("shaky", None, CHAIN, category="hard", tags=["full"]),
        Case("lost", None, CHAIN, category="hard"),
    ]
    return Suite("demo", scripted, cases, meta={"model": "small"}).run(4, meta={"prompt": 2})


def test_the_summary_holds_every_figure(results):
    summary = results.summary()
    assert (summary.cases, summary.trials, summary.passes, summary.pass_rate) == (3, 12, 6, 0.5)
    assert summary.interval == pytest.approx((0.150, 0.850), abs=0.001)
    assert summary.pass_at[2] == results.pass_at(2) == pytest.approx((1 + 5 / 6) / 3)
    assert summary.pass_hat[2] == results.pass_hat(2) == pytest.approx((1 + 1 / 6) / 3)
    assert summary.mean_reward == (6 + 0.25 + 0.25 + 0.75) / 12
    assert list(summary.outcomes.values()) == [6, 4, 1, 1, 0, 0]
    assert summary.unstable == ("shaky",)
    assert list(summary.first_breaks.items()) == [("looked", 3), ("answer", 2)]
    assert summary.steps == Spread(count=12, total=12, p50=1, p99=2, max=2, mean=1)
    assert summary.tokens == Spread(
        count=11, total=1100, p50=100, p99=200, max=200, mean=pytest.approx(97.2, abs=0.1)
    )
    assert summary.cost.total == 2.75
    assert summary.tools == {"look": ToolUse(9, 0, 0, 0), "query": ToolUse(3, 3, 0, 0)}


def test_percentiles_are_by_nearest_rank_and_what_is_unreported_is_none():
    summary = Results([Trial("a", n, "correct", seconds=n + 1) for n in range(200)]).summary()
    assert summary.seconds == Spread(count=200, total=20100, p50=100, p99=198, max=200, mean=100.5)
    assert summary.tokens is summary.cost is None


def test_k_may_not_exceed_the_trials(results):
    with pytest.raises(ValueError, match="from 1 to the 4 trials"):
        results.pass_hat(5)


def test_results_split_by_a_field_a_tag_or_a_key_of_meta(results):
    def rates(field):
        return {value: part.pass_rate for value, part in results.by(field).items()}

    assert rates("category") == {"easy": 1, "hard": 0.25}
    assert rates("tags") == {"smoke": 1, "full": 0.75}
    assert rates("lang") == {"en": 1, None: 0.25}
    assert list(results.by("category")["hard"].cases) == ["shaky", "lost"]
    with pytest.raises(SandboxError, match=r"no 'categry'\. Use case, category.*lang"):
        results.by("categry")


def test_cases_rank_by_their_failed_calls_to_labelled_tools(results):
    assert results.failed_calls(tier="fallback") == [("lost", 3)]
    assert results.failed_calls(tier="other") == []
    failed = Step("query", status="error")
    trials = [Trial(case, 0, "wrong", trace=Trace([failed] * len(case))) for case in ("a", "bb")]
    assert Results(trials).failed_calls() == [("bb", 2), ("a", 1)]


def test_a_fallbacks_call_that_worked_counts_where_its_trial_failed():
    trace = Trace([Step("query", result=1, labels={"tier": "fallback"}), Step("look", result=1)])
    found = Results([Trial("a", 0, "wrong", trace=trace), Trial("b", 0, "correct", trace=trace)])
    assert (found.failed_calls(tier="fallback"), found.failed_calls()) == ([("a", 1)], [])


def test_neither_a_fault_nor_a_miss_counts_against_a_tool(tmp_path):
    def run(case, box):
        box.inject("look", faults.empty([]), calls=[1])
        look = box.wrap({"look": lambda: 1})["look"]
        return look(), look()

    found = Suite("s", run, [Case("a", None, CHAIN)], cassettes=tmp_path).run()
    assert [step.status for step in found.trials[0].trace] == ["empty", "error"]
    assert found.failed_calls() == []


def test_results_print_their_figures_and_what_failed(results):
    lines = [" ".join(line.split()) for line in str(results).splitlines()]
    assert lines[0].endswith("model=small, prompt=2")
    assert "passed 6 of 12 trials, 50.0% (15% to 85%)" in lines
    assert "outcomes 6 correct, 4 confidently wrong, 1 abstained, 1 error" in lines
    assert "hard 2/8 25.0% (4% to 73%) 0.406" in lines
    assert "shaky 2/4 wrong answer: the answer lacks 'yes'" in [
        line.replace('"', "'") for line in lines
    ]


def test_printing_is_safe_for_a_terminal_and_for_no_trials(results):
    assert "\\x1b[2Jgone" in str(results.by("outcome")["error"])
    assert "0 of 0 trials" in str(Results([]))


def test_runs_compare_side_by_side_in_each_category(results):
    found = compare({"all": results, "hard only": results.by("category")["hard"]})
    assert {name: s.pass_rate for name, s in found.overall.items()} == {
        "all": 0.5,
        "hard only": 0.25,
    }
    assert list(found.categories["easy"]) == ["all"]
    lines = [" ".join(line.split()) for line in str(found).splitlines()]
    assert "easy 100.0% (21% to 100%) -" in lines
    assert lines[-1] == "hard only ran other cases than all (removed: steady)."
    assert compare([results, results, Results([])]).names == ("small #1", "small #2", "run")
