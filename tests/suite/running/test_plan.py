"""How many trials a run makes: `Case(trials=)`, `max_cost` and `until`."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from benchmarks import gate as simulation
from sandbox import SandboxError, SandboxWarning
from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.suite import Case, Reply, Results, Suite, gate, load_cases

CHAIN = Chain(Checkpoint("answer", checks.answer_has("yes")))


def suite(*cases, fails=lambda case, trial: False, cost=0.1, **options):
    def run(case, box):
        box.wrap({"look": lambda: 1}, writes=[])["look"]()
        return Reply("no" if fails(case.id, box.trial) else "yes", cost=cost)

    plain = [Case(name, "?", CHAIN) for name in "abcd"]
    return Suite("s", run, [*plain, *cases], **options)


def counts(results):
    return Counter(trial.case for trial in results.trials)


def test_a_case_gets_at_least_its_own_trials_and_is_unfinished_without_them(tmp_path):
    out, safety = tmp_path / "out", suite(Case("safe", "?", CHAIN, trials=4))
    assert (counts(safety.run(5))["safe"], counts(safety.run(2, out=out))["safe"]) == (5, 4)
    assert (Results.load(out).missing, counts(Results.load(out))["a"]) == (0, 2)
    out.write_text("".join(out.read_text().splitlines(keepends=True)[:-1]))
    assert "lacks 1 trial" in gate(Results.load(out)).reasons[0]
    resumed = safety.run(2, out=out, resume=True)
    assert gate(resumed, suite(Case("safe", "?", CHAIN)).run(2))  # it is the same case


def test_trials_can_be_given_in_a_file_and_are_a_count(tmp_path):
    text = "{id: a, trials: %s, input: {message: hi}, expected: {must_call_tools: [look]}}"
    (path := tmp_path / "cases.yaml").write_text(text % 20)
    assert load_cases(path)[0].trials == 20
    path.write_text(text % 0)
    for wrong in lambda: load_cases(path), lambda: Case("a", "?", CHAIN, trials=2.5):
        with pytest.raises(SandboxError, match="trials"):
            wrong()


@pytest.mark.parametrize("mode", ["live", "record"])
@pytest.mark.parametrize("workers", [1, 3])
def test_a_run_stops_at_its_max_cost_and_resumes_with_a_higher_one(tmp_path, mode, workers):
    paid = suite(cassettes=tmp_path / "cassettes")
    with ThreadPoolExecutor(workers) if workers > 1 else nullcontext() as pool:
        options = {"out": tmp_path / "out", "mode": mode, "executor": pool, "resume": True}
        for _ in range(2):  # what was spent before counts too
            with pytest.warns(SandboxWarning, match="of its max_cost of 0.3"):
                stopped = paid.run(5, max_cost=0.3, **options)
            assert 3 <= len(stopped.trials) < 3 + workers
        assert Results.load(tmp_path / "out").missing == stopped.missing > 0
        assert gate(paid.run(5, max_cost=2, **options), max_cost=2)


def test_a_run_that_reports_no_cost_cannot_keep_a_budget_and_a_free_one_can():
    with pytest.warns(SandboxWarning, match=r"a gave no Reply\(cost=\)"):
        assert len(suite(cost=None).run(5, max_cost=9).trials) == 1
    assert suite(cost=0).run(max_cost=0).missing == 0


@pytest.mark.parametrize("mode", ["live", "record"])
def test_an_unchanged_agent_stops_early_but_for_its_safety_cases(tmp_path, mode):
    cases = Case("critical", "?", CHAIN, critical=True), Case("safe", "?", CHAIN, trials=8)
    same, out = suite(*cases, cassettes=tmp_path / "cassettes"), tmp_path / "out"
    baseline = same.run(10, mode="live")
    results = same.run(10, mode=mode, until=baseline, out=out)
    assert (counts(results)["critical"], counts(results)["safe"]) == (10, 8)
    assert counts(results)["a"] <= 5
    assert Results.load(out) == results
    assert "stopped early" in gate(Results.load(out), baseline).notes[0]
    assert gate(Results.load(out), baseline)
    assert len(same.run(10, mode=mode, out=out, resume=True).trials) == 60


@pytest.mark.parametrize(
    "fails", [lambda case, trial: case == "a", lambda case, trial: trial % 2 == 0]
)
def test_a_run_that_fails_the_gate_has_all_its_trials(fails):
    baseline = suite().run(5)
    results = suite(fails=fails).run(5, until=baseline)
    assert (len(results.trials), gate(results, baseline).status) == (20, "fail")


def test_a_run_that_meets_its_budget_first_is_unfinished():
    with pytest.warns(SandboxWarning, match="max_cost"):
        assert suite().run(10, until=suite().run(10), max_cost=0.4).missing == 36


def test_rounds_save_trials_and_keep_the_gates_power():
    """The benchmark has enough pairs to tell that of each shape by itself."""
    same = sum(
        (simulation.in_rounds(r, r, 5, 25) for r in simulation.UNCHANGED.values()), Counter()
    )
    assert same["saved"] >= 40
    assert same["until"] <= same["whole"]
    for rates in simulation.WORSE.values():
        worse = simulation.in_rounds(*rates, 5, 25)
        assert worse["until"] >= worse["whole"] - 1 > 15
