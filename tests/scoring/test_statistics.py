import itertools
import json
import math
import random
from collections import Counter
from statistics import mean

import pytest

from sandbox.scoring import (
    Agreement,
    Judgement,
    agreement,
    cohen_kappa,
    pass_at_k,
    pass_hat_k,
    wilson,
)
from sandbox.scoring._statistics import chances_of_passes, clustered, fisher, fisher_corrected


def test_the_worked_examples():
    assert (pass_at_k(4, 2, 2), pass_hat_k(4, 2, 2)) == (5 / 6, 1 / 6)
    assert wilson(14, 15) == pytest.approx((0.70, 0.99), abs=0.005)


def test_both_estimates_equal_a_count_of_every_draw():
    for n in range(1, 7):
        for c, k in itertools.product(range(n + 1), range(1, n + 1)):
            draws = list(itertools.combinations([True] * c + [False] * (n - c), k))
            assert pass_at_k(n, c, k) == sum(map(any, draws)) / len(draws)
            assert pass_hat_k(n, c, k) == sum(map(all, draws)) / len(draws)


def test_many_trials_do_not_overflow():
    assert pass_at_k(2000, 1, 1000) == pass_hat_k(2000, 1999, 1000) == 0.5


def test_the_tau_bench_airline_runs_give_the_published_rows(shared_data):
    lines = (shared_data / "tau-airline-calls.jsonl").read_text(encoding="utf-8").splitlines()
    passes = Counter()
    for trial in map(json.loads, lines):
        passes[trial["task"]] += trial["success"]

    def row(estimate):
        return [round(mean(estimate(4, c, k) for c in passes.values()), 3) for k in (1, 2, 3, 4)]

    assert row(pass_hat_k) == [0.420, 0.273, 0.220, 0.200]
    assert row(pass_at_k) == [0.420, 0.567, 0.660, 0.720]


@pytest.mark.parametrize("estimate", [pass_at_k, pass_hat_k])
@pytest.mark.parametrize("counts", [(4, 2, 5), (4, 2, 0), (4, 5, 1), (4, -1, 1), (0, 0, 1)])
def test_impossible_counts_are_refused(estimate, counts):
    with pytest.raises(ValueError, match="trials run"):
        estimate(*counts)


@pytest.mark.parametrize(("passes", "n"), [(1, 2), (14, 15), (3, 100)])
def test_each_end_of_the_interval_is_196_standard_errors_from_the_rate(passes, n):
    distances = [(passes / n - p) / math.sqrt(p * (1 - p) / n) for p in wilson(passes, n)]
    assert distances == pytest.approx([1.959964, -1.959964])


def test_the_interval_stays_within_zero_and_one():
    assert {(wilson(0, n)[0], wilson(n, n)[1]) for n in range(50)} == {(0, 1)}
    with pytest.raises(ValueError, match="trials run"):
        wilson(3, 2)


def test_kappa_discounts_chance():
    # They agree on 70%, where chance gives 50%.
    assert cohen_kappa("y" * 25 + "n" * 25, "y" * 20 + "n" * 5 + "y" * 10 + "n" * 15) == 0.4
    assert (cohen_kappa("abc", "abc"), cohen_kappa("ab", "ba")) == (1, -1)
    assert math.isnan(cohen_kappa("yy", "yy"))


@pytest.mark.parametrize(("a", "b"), [("y", "yn"), ("", "")])
def test_kappa_needs_pairs(a, b):
    with pytest.raises(ValueError, match="two labels for each item"):
        cohen_kappa(a, b)


def test_an_unknown_is_right_for_neither_rate():
    judged = ["yes", True, " Yes", None, Judgement("no", ""), "unknown"]
    assert agreement(judged, ["yes"] * 4 + [False, "no"]) == Agreement(0.75, 0.5, 10 / 22, 2, 6)


def test_a_rate_with_no_reference_labels_of_its_kind_is_nan():
    assert math.isnan(agreement([True], [True]).true_negative_rate)


def test_a_label_that_is_not_one_is_refused():
    with pytest.raises(ValueError, match="not 'maybe'"):
        agreement(["maybe"], ["yes"])
    with pytest.raises(ValueError, match="index 1 is unknown"):
        agreement(["yes", "no"], ["yes", "unknown"])


def test_the_exact_tests_agree_with_scipy():
    stats, numpy = pytest.importorskip("scipy.stats"), pytest.importorskip("numpy")
    luck, cases, total = random.Random(1), [], [1.0]
    for _ in range(150):
        (a, m), (b, n) = case = [(luck.randint(0, k), k) for k in luck.choices(range(1, 21), k=2)]
        theirs = stats.fisher_exact([[b, n - b], [a, m - a]], alternative="less").pvalue
        assert fisher(*case) == pytest.approx(theirs)
        cases.append(case)
        total = numpy.convolve(total, stats.hypergeom.pmf(range(n + 1), m + n, a + b, n))
    chances = chances_of_passes(cases)
    assert [chances.get(n, 0) for n in range(len(total))] == pytest.approx(total, abs=1e-13)


def test_the_correction_for_many_cases_is_the_share_of_all_dealings_that_look_as_bad():
    cases = [((3, 3), (0, 3)), ((2, 3), (1, 3)), ((2, 2), (1, 4)), ((3, 3), (3, 3))]

    def dealings(before, after):
        passes = before[0] + after[0]
        for dealt in itertools.combinations(range(before[1] + after[1]), after[1]):
            won = sum(trial < passes for trial in dealt)
            yield fisher((passes - won, before[1]), (won, after[1]))

    lowest = list(map(min, itertools.product(*(dealings(*case) for case in cases))))
    shares = [sum(p <= fisher(*case) for p in lowest) / len(lowest) for case in cases]
    assert fisher_corrected(cases) == pytest.approx(shares)


def test_the_clustered_interval_is_wilsons_at_one_trial_a_case_and_never_narrower():
    assert clustered([(1, 1)] * 14 + [(0, 1)]) == wilson(14, 15)
    assert clustered([(2, 4)] * 50) == wilson(100, 200)
    assert clustered([(5, 5), (0, 5)] * 10) == pytest.approx(wilson(10, 20))
    assert clustered([(5, 5)] * 25) == pytest.approx(wilson(25, 25))


@pytest.mark.parametrize("cases", [5, 20, 50])
@pytest.mark.parametrize("shape", [(0.3, 0.4), (2, 0.3), (9, 1)])
def test_the_clustered_interval_covers_the_true_rate(cases, shape):
    luck, truth, covered = random.Random(cases), shape[0] / math.fsum(shape), 0
    for _ in range(400):
        rates = [luck.betavariate(*shape) for _ in range(cases)]
        low, high = clustered([(sum(luck.random() < r for _ in range(5)), 5) for r in rates])
        covered += low <= truth <= high
    assert covered >= 0.92 * 400
