"""Two runs extend one cassette at once: the inner one saves first, so the file's lines are its."""

import pytest

from sandbox import CassetteError, CassetteMiss, Sandbox, SandboxWarning
from tests.core.bank import Bank, flaky, lines, replay


def race(cassette, first, second, banks=None, **options):
    first_bank, second_bank = banks or (Bank(), Bank())
    with Sandbox(cassette, mode="extend") as late:
        second(late.wrap(second_bank, writes=["pay"]))
        with Sandbox(cassette, mode="extend", **options) as early:
            first(early.wrap(first_bank, writes=["pay"]))


def test_two_runs_through_one_write_share_its_state(cassette):
    race(cassette, lambda b: [b.pay(1), b.balance()], lambda b: [b.pay(1), b.find("x", 0)])
    assert [line["tool"] for line in lines(cassette)] == ["pay", "balance", "find"]
    assert replay(cassette, Bank(), lambda b: [b.pay(1), b.find("x", 0), b.balance()])[2] == 99


def test_two_paths_become_two_branches(cassette):
    race(cassette, lambda b: [b.pay(1), b.balance()], lambda b: [b.pay(2), b.balance()])
    for amount in (1, 2):
        assert (
            replay(cassette, Bank(), lambda b, n=amount: b.pay(n) and b.balance()) == 100 - amount
        )


def test_where_two_writes_disagree_the_files_wins_and_what_followed_the_other_goes(cassette):
    banks = flaky("paid")(), flaky("declined")()
    with pytest.warns(SandboxWarning, match="two recordings of pay disagree, so 2 new call"):
        race(cassette, lambda b: b.pay(1), lambda b: [b.pay(1), b.balance()], banks)
    assert [line["result"] for line in lines(cassette)] == ["paid"]
    with pytest.raises(CassetteMiss):
        replay(cassette, Bank(), lambda b: [b.pay(1), b.balance()])


@pytest.mark.parametrize(
    ("theirs", "merged"), [("abc", "abc"), ("a", "ab"), ("axc", "ab"), ("xbc", "ab")]
)
@pytest.mark.filterwarnings("ignore:.*disagree")
def test_a_poll_grows_only_from_a_recording_that_agrees_with_it(cassette, theirs, merged):
    def poller(answers):
        answers = iter(answers)
        return {"poll": lambda: next(answers), "pay": print}

    def poll(answers):
        return lambda tools: [tools["poll"]() for _ in answers]

    race(cassette, poll("ab"), poll(theirs), (poller("ab"), poller(theirs)))
    assert "".join(line["result"] for line in lines(cassette)) == merged


def test_calls_made_under_another_clock_do_not_join(cassette):
    with pytest.raises(CassetteError, match="another seed or clock"):
        race(cassette, lambda b: b.balance(), lambda b: b.find("x"), now="2026-05-01")
    assert [line["tool"] for line in lines(cassette)] == ["balance"]
