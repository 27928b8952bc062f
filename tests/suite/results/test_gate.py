import itertools
from dataclasses import replace

import pytest

from sandbox import SandboxError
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
    ("before", "after", "passed"),
    [
        ("+++++", "+++--", False),
        ("+++++", "++++-", True),
        ("++++-", "+++--", True),  # in floats, this drop is just over 0.2
        ("+++++", "+++ee", False),
        ("+++", "++++-", True),
        ("+", "-", False),
    ],
)
def test_a_case_regresses_when_it_falls_by_more_than_the_allowed_drop(before, after, passed):
    assert gate(results({"a": after}), results({"a": before})).passed is passed


def test_a_regression_is_named_even_when_the_mean_rises():
    before = results({"refund": "+++++", "lookup": "-----"})
    found = gate(results({"refund": "+++--", "lookup": "+++++"}), before)
    assert found.reasons == ["Regressed: refund: 5/5 to 3/5."]
    assert found.regressions == (CaseChange("refund", (5, 5), (3, 5)),)
    assert found.change == pytest.approx(0.3)
    assert not found
    assert "Improved: lookup: 0/5 to 5/5." in str(found)
    assert gate(results({"refund": "+++--", "lookup": "+++++"}), before, max_drop=0.4)


def test_the_weaker_agent_fails_against_the_better_and_not_the_other_way():
    better, weaker = bank.suite(bank.careful).run(5), bank.suite(bank.erratic).run(5)
    assert [change.case for change in gate(weaker, better).regressions] == ["pay-10", "pay-20"]
    assert gate(better, weaker).passed


def test_one_failed_trial_of_a_critical_case_fails():
    assert gate(results({"a": "++++a"})).passed
    assert gate(results({"a": "++++a"}, critical=True)).reasons == ["Critical: a failed 1 of 5."]


def test_any_miss_or_broken_trial_fails():
    assert gate(results({"a": "++m", "b": "bb+"}, error="Why.\nMore.")).reasons == [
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
    assert "+5.0 points, with a noise floor of 14.8: within the noise." in str(found)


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


@pytest.mark.parametrize("limit", [{"min_pass_rate": 80}, {"max_drop": -1}, {"max_cost": -1}])
def test_a_limit_out_of_range_is_refused(limit):
    with pytest.raises(SandboxError, match=next(iter(limit))):
        gate(singles(1), **limit)
