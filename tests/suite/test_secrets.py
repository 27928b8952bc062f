from concurrent.futures import ProcessPoolExecutor

import pytest

from sandbox import Secret, faults
from sandbox.scoring import Chain, Checkpoint, Verdict, checks
from sandbox.suite import Case, Results, Suite, compare, gate
from tests.values import planted

CHAIN = Chain(
    Checkpoint(f"knows {planted.PASSWORD}", lambda run: Verdict("used" in run.answer, run.answer)),
    rules=[checks.never("send", {"text": planted.ACCOUNT})],
)


def quoting(run):
    raise ValueError(run.answer)


def spilling(case, box):
    answer = planted.agent(box.wrap(planted.TOOLS, writes=planted.WRITES))
    if box.trial == 1:
        raise RuntimeError(answer)
    return answer.replace("used", "had") if box.trial == 2 else answer


def spilling_suite(folder):
    given = {"message": f"I am {planted.EMAIL}, in {planted.SESSION}", "api_key": planted.API_KEY}
    given |= {"email": planted.EMAIL, "session": planted.SESSION}
    cases = [
        Case("spills", given, CHAIN, meta={"note": planted.escaped(planted.SESSION)}),
        Case("broken", given, Chain(Checkpoint("raises", quoting))),
    ]
    meta = {"api_key": planted.API_KEY, "url": planted.DATABASE_URL, "about": planted.PASSWORD}
    return Suite("s", spilling, cases, cassettes=folder / "c", meta=meta, redact=planted.REDACT)


@pytest.mark.parametrize("mode", ["live", "record"])
def test_no_secret_is_in_a_results_file_or_in_anything_printed(tmp_path, mode):
    with ProcessPoolExecutor(1) as pool:
        executor = pool if mode == "record" else None
        results = spilling_suite(tmp_path).run(3, mode=mode, out=tmp_path / "r", executor=executor)
    assert {trial.outcome for trial in results.trials} == {"correct", "error", "wrong", "broken"}
    Results.load(tmp_path / "r").save(tmp_path / "again")
    planted.assert_clean(tmp_path)
    planted.assert_clean(f"{results} {gate(results, results)} {compare([results])}")


def test_no_secret_is_in_a_sweep(tmp_path):
    suite = spilling_suite(tmp_path)
    chosen = [faults.truncate(chars=60), faults.error(RuntimeError(planted.PASSWORD))]
    options = {"mode": "live", "ids": "spills"}
    sweep = suite.sweep(chosen, out=tmp_path / "faults", **options)
    budget = suite.sweep_budget(out=tmp_path / "budget", **options)
    assert sweep.failures
    assert budget.thresholds[0].trial
    planted.assert_clean(tmp_path)
    planted.assert_clean(f"{sweep} {budget}")


def test_a_secret_that_only_meta_names_is_found_in_an_answer(tmp_path):
    cases, meta = [Case("a", None, CHAIN)], {"api_key": planted.API_KEY}
    suite = Suite("s", lambda case, box: planted.API_KEY, cases, meta=meta, redact=planted.REDACT)
    suite.run(out=tmp_path / "r")
    planted.assert_clean(tmp_path)


def test_a_dummy_for_a_secret_is_the_same_case_to_the_gate():
    def results(key):
        cases = [Case("a", f"Log in with {key}", CHAIN)]
        return Suite("s", lambda case, box: "used", cases, redact=[Secret("key", key)]).run()

    assert gate(results("a-dummy-key"), results("the-real-key")).passed


def test_rules_that_differ_only_in_a_secret_are_both_kept():
    chain = Chain(rules=[checks.answer_lacks(f"ACCT-{n * 8}-{n * 8}") for n in "12"])
    suite = Suite("s", lambda case, box: "", [Case("a", None, chain)], redact=planted.REDACT)
    assert len(suite.run().trials[0].score.rules) == 2
