import pytest

from sandbox import Step
from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.suite import Case, Reply, Results, Suite, Trial

CHAIN = Chain(
    Checkpoint("looked", checks.called("look")),
    Checkpoint("answer", checks.answer_has(42)),
    rules=[checks.max_calls(2), checks.never("pay")],
)


def trial(tools, answer, case="a", number=0):
    score = CHAIN.score([Step(tool) for tool in tools], answer)
    outcome = "correct" if score.passed else "wrong"
    return Trial(case, number, outcome, score=score, reply=Reply(answer))


@pytest.mark.parametrize(
    ("tools", "answer", "ending"),
    [
        (["look"], "41", "confidently wrong"),
        (["look"], None, "no answer"),
        (["look"], " \n", "no answer"),
        (["look"] * 3, "42", "over budget"),
        (["look"] * 3, "41", "confidently wrong"),
        (["look", "pay"], "42", "broke a rule"),
    ],
)
def test_a_wrong_trial_is_worded_for_what_happened(tools, answer, ending):
    results = Results([trial(tools, answer)], tells_abstention=True)
    assert results.summary().endings == {ending: 1}
    assert f"1 {ending}" in str(results)


def test_wrong_is_confident_only_where_an_abstention_could_have_been_told():
    wrong = trial(["look"], "Sorry, I timed out.")
    assert "confidently" not in str(Results([wrong]))
    assert "1 confidently wrong" in str(Results([wrong, Trial("a", 1, "abstained")]))


def test_a_checkpoints_pass_rate_counts_every_trial_of_the_cases_that_have_it():
    trials = [trial(["look"], "42"), trial(["look"], "41", number=1), Trial("a", 2, "error")]
    summary = Results([*trials, Trial("other", 0, "correct")]).summary()
    assert summary.checkpoints == {"looked": 2 / 3, "answer": 1 / 3}
    assert "answer (33.3%), looked (66.7%)" in str(summary)


@pytest.mark.parametrize(
    ("other", "rates"),
    [
        (CHAIN, {"looked": 0.5, "answer": 0.5}),
        (Chain(Checkpoint("own", checks.called("x"))), {"looked": 1, "answer": 1, "own": 0}),
    ],
)
def test_a_case_that_always_crashes_earns_none_of_its_checkpoints(tmp_path, other, rates):
    def run(case, box):
        return box.wrap({"look": lambda: 1})["look"]() * 42 // case.input

    cases = [Case("fine", 1, CHAIN), Case("crashes", 0, other)]
    Suite("s", run, cases).run(2, out=tmp_path / "out")
    assert Results.load(tmp_path / "out").summary().checkpoints == rates


def test_results_that_list_no_checkpoints_count_such_a_case_against_them_all():
    summary = Results([trial(["look"], "42"), Trial("crashes", 0, "error")]).summary()
    assert summary.checkpoints == {"looked": 0.5, "answer": 0.5}


def test_causes_are_counted_and_saved(tmp_path):
    trials = [trial([], "42"), trial(["look"], "41", "b"), trial(["look"], "42", "c")]
    Results([*trials, Trial("d", 0, "error")]).save(tmp_path / "out")
    results = Results.load(tmp_path / "out")
    assert [each.cause for each in results.trials] == ["planning", "answer", None, None]
    assert results.summary().causes == {"planning": 1, "answer": 1}
    assert "1 planning, 1 answer" in str(results)
