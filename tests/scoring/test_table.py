from sandbox.scoring import Chain, Checkpoint, Verdict, checks
from tests.scoring.steps import emptied, ok

CHAIN = Chain(
    Checkpoint("holder", checks.succeeded("best")),
    Checkpoint("answer", checks.answer_has(2075), weight=2.5),
    Checkpoint("mine", lambda run: bool(run.answer), weight=0),
    rules=[checks.never("pay")],
)


def table(reason, name="it"):
    return str(Chain(Checkpoint(name, lambda run: Verdict(False, reason))).score([]))


def test_a_score_prints_as_a_table_with_a_reason_for_each_checkpoint():
    assert str(CHAIN.score([emptied("best"), ok("best")])) == (
        "      checkpoint    weight  step  reason\n"
        "pass  holder        1       2     best succeeded\n"
        "FAIL  answer        2.5           the answer lacks 2075\n"
        "FAIL  mine          0             the check does not hold\n"
        "pass  never('pay')  rule          pay was never called\n"
        "reward 0.29, failed at answer; faulted, retried, not recovered"
    )


def test_a_run_without_faults_does_not_mention_them():
    printed = str(CHAIN.score([ok("best")], "2075"))
    assert printed.endswith("\nreward 1.00, passed")
    assert "mine          0             the check holds\n" in printed


def test_a_long_reason_wraps_under_its_column_and_is_cut():
    _, first, *rest, _ = table("a " * 500).splitlines()
    assert len(rest) == 3
    assert {line.index("a") for line in rest} == {first.index("a")}
    assert max(map(len, [first, *rest])) in (99, 100)
    assert rest[-1].endswith("a ...")


def test_a_long_name_is_cut():
    assert f"FAIL  {'n' * 36}  1" in table("why", "n" * 36)
    assert f"FAIL  {'n' * 33}...  1" in table("why", "n" * 37)


def test_control_characters_do_not_reach_the_terminal():
    printed = table("é\x1b[2J\nnext\ud800", name="a\x07")
    assert "é\\x1b[2J next\\ud800" in printed
    assert printed.replace("\n", "").isprintable()


def test_a_blank_reason_leaves_its_row():
    assert table(" ").splitlines()[1] == "FAIL  it          1"
