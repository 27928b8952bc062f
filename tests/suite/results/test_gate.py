import itertools
import json
from dataclasses import replace

import pytest

from benchmarks import gate as simulation
from sandbox import SandboxError, Step, Trace
from sandbox.suite import Reply, Results, Trial, gate
from sandbox.suite._results.gate import CaseChange
from tests.suite import bank

LETTERS = {"+": "correct", "-": "wrong", "a": "abstained", "e": "error", "m": "miss", "b": "broken"}


def results(cases, **fields):
    """Each case's trials are spelled as letters."""
    return Results(
        [
            Trial(case, number, LETTERS[letter], **fields)
            for case, letters in cases.items()
            for number, letter in enumerate(letters)
        ]
    )


def singles(passes, total=20):
    return results({f"case-{n}": "+" if n < passes else "-" for n in range(total)})


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        ("+++++", "+++--", "pass"),
        ("+++++", "+----", "fail"),
        ("+++++", "eeeee", "fail"),
        ("++++", "----", "fail"),
        ("+++", "---", "inconclusive"),
        ("+", "-", "inconclusive"),
        ("+", "-----", "inconclusive"),
        ("++-", "---", "pass"),
        ("-", "+", "pass"),
    ],
)
def test_a_case_fails_only_on_a_fall_that_chance_does_not_explain(before, after, status):
    found = gate(results({"a": after}), results({"a": before}))
    assert (found.status, found.passed) == (status, status == "pass")


def test_alpha_is_the_chance_that_is_tolerated():
    runs = results({"a": "---"}), results({"a": "+++"})
    assert gate(*runs, alpha=0.11).status == "fail"


def test_a_regression_is_named_even_when_the_mean_rises():
    before = results({"refund": "+++++", "lookup": "-----", "list": "-----"})
    found = gate(results({"refund": "-----", "lookup": "+++++", "list": "++++-"}), before)
    assert found.reasons == ["Regressed: refund: 5/5 to 0/5."]
    assert (found.regressions, found.suspects) == ((CaseChange("refund", (5, 5), (0, 5)),), ())
    assert found.change == pytest.approx(0.8 / 3)
    assert "Improved: lookup: 0/5 to 5/5." in str(found)


def test_many_cases_that_each_lose_a_little_fail_together():
    found = gate(*(results({str(n): run for n in range(100)}) for run in ("++++-", "+++++")))
    assert (found.status, found.trend, found.regressions) == ("fail", "loss", ())
    assert found.reasons == ["The suite as a whole fell by more than chance explains."]
    assert "Fell: 0: 5/5 to 4/5, 1: " in str(found)


def test_one_lost_pass_stops_a_scripted_agent_and_says_how_many_trials_would_tell():
    found = gate(singles(19), singles(20))
    assert (found.status, found.passed) == ("inconclusive", False)
    assert [change.case for change in found.suspects] == ["case-19"]
    assert "6 trials a case" in found.reasons[0]
    # Even if every other case is one that could have fallen as far by chance.
    others = {str(n): "+++---" for n in range(19)}
    assert gate(results(others | {"a": "-" * 6}), results(others | {"a": "+" * 6})).status == "fail"


def test_only_an_inconclusive_gate_can_be_allowed():
    found = gate(singles(19), singles(20), allow_inconclusive=True)
    assert (found.status, found.passed) == ("inconclusive", True)
    assert "Note: Suspect: case-19: 1/1 to 0/1." in str(found)
    found = gate(singles(19), singles(20), allow_inconclusive=True, min_pass_rate=1)
    assert (found.status, found.passed) == ("fail", False)


def test_max_drop_is_an_extra_rule():
    before = results({"a": "++++-"})
    assert gate(results({"a": "+++--"}), before, max_drop=0.2)  # in floats, it is just over
    found = gate(results({"a": "++---"}), before, max_drop=0.2)
    assert (found.status, found.reasons) == ("fail", ["Regressed: a: 4/5 to 2/5."])


@pytest.mark.parametrize("limits", [{}, {"max_cost": 9}, {"max_drop": 0.5}])
def test_with_no_baseline_and_no_minimum_every_trial_must_pass(limits):
    paid = {"reply": Reply("", cost=1)}
    assert gate(results({"a": "++"}, **paid), **limits).status == "pass"
    found = gate(results({"a": "++", "b": "+-"}, **paid), **limits)
    assert found.status == "fail"
    assert "Not every trial passed: b (1/2)." in found.reasons[0]


def test_the_weaker_agent_fails_against_the_better_and_not_the_other_way():
    better, weaker = bank.suite(bank.careful).run(5), bank.suite(bank.erratic).run(5)
    assert (gate(weaker, better).status, gate(better, weaker).trend) == ("fail", "gain")
    assert gate(better, weaker).passed


def test_a_selected_run_is_held_against_those_cases_of_the_baseline():
    suite = bank.suite(cases=[bank.payment(10, tags=["smoke"]), bank.payment(20)])
    baseline = suite.run()
    for chosen in suite.run(tags="smoke"), suite.run(ids="pay-20"):
        found = gate(chosen, baseline)
        assert (found.status, found.notes) == ("pass", ())
    assert "added: pay-20" in gate(baseline, suite.run(tags="smoke")).reasons[0]


def test_notes_tell_what_else_moved():
    before = results({"a": "+aa", "b": "+--"}, reply=Reply("", tokens=100, cost=1))
    after = results({"a": "+--", "b": "+-e"}, reply=Reply("", tokens=150, cost=1.05), error="Late.")
    found = gate(replace(after, meta={"model": "b"}, seed="2"), replace(before, seed="1"))
    assert found.passed
    assert found.notes == (
        "1 trial of b ended in an error: Late.",
        "meta model went from None to 'b'.",
        "The seed changed: a world's seed, now= or fault_seed=.",
        "The tokens of a trial went from 100 to 150: +50%.",
        "Abstentions became wrong answers in a.",
    )


def test_one_failed_trial_of_a_critical_case_fails():
    assert gate(results({"a": "++++a"}), min_pass_rate=0.5).passed
    found = gate(results({"a": "++++a"}, critical=True), min_pass_rate=0.5)
    assert found.reasons == ["Critical: a failed 1 of 5."]


def test_any_miss_or_broken_trial_fails():
    assert gate(
        results({"a": "++m", "b": "bb+"}, error="Why.\nMore."), min_pass_rate=0
    ).reasons == [
        "Missed the cassette: a, in 1 trial. Why.",
        "Broken: b, in 2 trials. Why.",
    ]


def test_the_minimum_pass_rate_may_be_met_exactly():
    assert gate(singles(14), min_pass_rate=0.7).passed
    assert "65.0%, under the minimum of 70.0%" in gate(singles(13), min_pass_rate=0.7).reasons[0]


def test_a_cost_budget_covers_the_whole_run_and_needs_costs():
    paid = results({"a": "+++"}, reply=Reply("", cost=0.1))
    assert gate(paid, max_cost=0.3).passed
    assert gate(paid, max_cost=0.29).reasons == ["The run cost 0.3, over the budget of 0.29."]
    assert "no cost was reported for a" in str(
        gate(results({"a": "+"}, reply=Reply("")), max_cost=9)
    )


def test_a_changed_set_of_cases_fails():
    baseline = bank.suite().run()
    edited = replace(bank.payment(20), input={"amount": 20, "hint": "80"})
    cases = [bank.payment(10, tags=["smoke"]), edited, bank.payment(40)]
    [reason] = gate(bank.suite(cases=cases).run(), baseline).reasons
    assert "(added: pay-40; removed: pay-30; edited: pay-20)" in reason


def test_an_empty_results_file_never_passes(tmp_path):
    out = tmp_path / "out.jsonl"
    bank.suite().run(out=out)
    out.write_text(out.read_text().splitlines()[0])
    assert gate(Results.load(out)).reasons == ["The run holds no trial."]
    assert gate(singles(20), Results.load(out)).reasons == ["The baseline holds no trial."]
    out.write_text("")
    with pytest.raises(SandboxError, match="is empty"):
        Results.load(out)


def test_one_more_pass_in_twenty_is_not_a_gain():
    found = gate(singles(15), singles(14))
    assert (found.passed, found.trend) == (True, "noise")
    assert "+5.0 points, with a noise floor of 5.0: within the noise." in str(found)


def test_the_noise_floor_agrees_with_an_exact_sign_test():
    # Five cases that all flip one way have p = 0.0625, and six have p = 0.031.
    assert [gate(singles(10 + n), singles(10)).trend for n in (5, 6, -6)] == [
        "noise",
        "gain",
        "loss",
    ]


def test_an_unchanged_agent_is_seldom_called_better_or_worse():
    runs = ["".join(letters) for letters in itertools.product("+-", repeat=5)]
    trends = [gate(results({"a": a}), results({"a": b})).trend for a in runs for b in runs]
    assert 0 < 1 - trends.count("noise") / len(trends) <= 0.05


@pytest.mark.parametrize(
    "limit", [{"min_pass_rate": 80}, {"max_drop": -1}, {"max_cost": -1}, {"alpha": 5}]
)
def test_a_limit_out_of_range_is_refused(limit):
    with pytest.raises(SandboxError, match=next(iter(limit))):
        gate(singles(1), **limit)


def test_unchanged_agents_fail_at_most_one_time_in_twenty():
    """The benchmark has enough pairs to tell that of each shape by itself."""
    shapes = itertools.product(simulation.UNCHANGED.values(), (3, 5, 10))
    failed = sum(simulation.statuses(rates, rates, n, 50)["fail"] for rates, n in shapes)
    assert 0 < failed <= 0.05 * 12 * 50


def test_five_trials_catch_one_lost_case_and_a_broad_fall():
    one, many = simulation.WORSE.values()
    assert simulation.statuses(*one, 5, 200)["fail"] >= 160
    assert simulation.statuses(*many, 5, 200)["fail"] >= 180
    assert [simulation.statuses(*one, trials, 50)["pass"] for trials in (1, 3)] == [0, 0]


def test_no_split_of_a_real_models_trials_fails_against_the_rest(shared_data):
    rows = list(map(json.loads, (shared_data / "tau-airline-calls.jsonl").read_text().splitlines()))
    trials = [
        Trial(str(r["task"]), r["trial"], "correct" if r["success"] else "wrong") for r in rows
    ]
    for half in itertools.combinations(range(4), 2):
        runs = (Results([t for t in trials if (t.trial in half) is side]) for side in (True, False))
        assert gate(*runs).status != "fail"
    assert Results(trials).summary().interval == pytest.approx((0.32, 0.53), abs=0.01)


def margin(amount, **changes):
    return replace(bank.payment(amount, tags=["margin"]), **changes)


@pytest.mark.parametrize(
    ("before", "after", "change"),
    [
        ([], [margin(20)], "added: pay-20"),
        ([margin(20)], [], "removed: pay-20"),
        ([margin(20)], [margin(20, input={"amount": 21})], "edited: pay-20"),
    ],
)
def test_a_case_on_the_margin_may_come_and_go_and_is_not_compared(before, after, change):
    old, new = (bank.suite(cases=[bank.payment(10), *more]).run(5) for more in (before, after))
    found = gate(new, old)
    assert (found.status, found.compared, found.change) == ("pass", 1, 0)
    assert found.notes == (f"The margin changed, and those cases are not compared ({change}).",)


def test_a_case_on_the_margin_that_stays_is_gated_and_a_tag_does_not_free_a_core_case():
    on_margin = {"tags": ("margin",)}
    assert not gate(results({"a": "-----"}, **on_margin), results({"a": "+++++"}, **on_margin))
    assert "No case is in both" in str(
        gate(results({"a": "+"}, **on_margin), results({"b": "+"}, **on_margin))
    )
    edited = bank.suite(cases=[margin(10, input={"amount": 11})]).run()
    assert "edited: pay-10" in str(gate(edited, bank.suite(cases=[bank.payment(10)]).run()).reasons)


def spending(case, number=0, steps=1, tokens=10, cost=0.1):
    trace, reply = Trace([Step("look")] * steps), Reply("", tokens=tokens, cost=cost)
    return Trial(case, number, "correct", trace=trace, reply=reply, tags=("margin",))


@pytest.mark.parametrize("grown", [{"steps": 3}, {"tokens": 30}, {"cost": 0.3}])
def test_max_growth_bounds_each_measure_on_the_shared_cases(grown):
    before = Results([spending("a"), spending("gone", steps=99, tokens=999, cost=99)])
    after = Results([spending("a", **grown), spending("new", steps=0, tokens=0, cost=0)])
    assert gate(after, before, max_growth=3)
    [reason] = gate(after, before, max_growth=2.9).reasons
    assert reason.startswith(f"The {next(iter(grown))} of a trial went from")


def test_a_dear_case_that_is_run_more_often_is_no_growth():
    before = Results([spending("cheap"), spending("dear", cost=9)])
    after = Results([spending("cheap"), *(spending("dear", n, cost=9) for n in range(20))])
    assert gate(after, before, max_growth=1)


def test_max_growth_needs_a_baseline_and_what_that_reported():
    with pytest.raises(SandboxError, match="max_growth"):
        gate(singles(20), max_growth=2)
    found = gate(Results([spending("a", cost=None)]), Results([spending("a")]), max_growth=2)
    assert "reports cost and the run does not" in found.reasons[0]


class FunctionSeeded:
    """As a world with a function for its seed, it can tell its hash only after a reset."""

    def __init__(self, build):
        self.reset = lambda: self.state.update(build())
        self.state = build()

    def fingerprint(self):
        return repr(self.state)


def test_the_seed_is_said_to_change_only_where_it_did(tmp_path):
    def run(amounts, mode, balance=100, **options):
        def world():
            return FunctionSeeded(lambda: {"balance": balance, "payments": []})

        cases = list(map(margin, amounts))
        suite = bank.suite(cases=cases, world=world, cassettes=tmp_path, **options)
        return suite.run(mode=mode)

    def notes(*args, **options):
        return [note for note in gate(run(*args, **options), baseline).notes if "seed" in note]

    baseline = run([10, 20], "record")
    assert notes([10, 20], "replay") == notes([10, 20, 30], "extend") == notes([10], "live") == []
    assert notes([10, 30], "live", balance=99) == ["The seed changed: the world of pay-10."]
    assert notes([10], "live", now=bank.NOW) == ["The seed changed: now=."]
