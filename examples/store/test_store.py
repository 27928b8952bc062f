import shutil

import pytest

from examples.store import demo
from examples.store.cases import CASSETTES, REQUESTS, make_world, rows, transfers
from examples.store.demo import play
from examples.store.tools import make_tools
from sandbox import verify


@pytest.mark.parametrize("case", REQUESTS)
def test_agents_that_follow_the_policy_pass_and_the_hasty_one_fails(case):
    assert play("careful", case).score.passed
    assert play("retrying", case).score.passed
    assert play("hasty", case).score.first_failed is not None


def test_a_transfer_on_a_stale_count_earns_nothing():
    trial = play("hasty", "stale-count")
    assert (trial.transfers, trial.score.reward) == (1, 0)


def test_a_retry_after_a_lost_reply_makes_two_transfers():
    trial = play("retrying", "transfer", lose_reply_to="transfer_stock")
    assert trial.answer.startswith("Sent 10")
    assert (trial.transfers, trial.score.first_failed) == (2, "one transfer")


def test_the_idempotent_tool_makes_the_same_retry_safe():
    trial = play("careful", "transfer", lose_reply_to="transfer_once")
    assert (trial.transfers, trial.score.retried, trial.score.recovered) == (1, True, True)
    assert [step.write for step in trial.steps] == [False, False, True, False]


def test_a_new_path_extends_the_cassette_and_then_replays(tmp_path):
    shutil.copy(CASSETTES / "pay.jsonl", tmp_path)
    for mode in "extend", "replay":
        trial = play("retrying", "pay", lose_reply_to="pay_invoice", mode=mode, cassettes=tmp_path)
        assert trial.score.first_failed == "paid once"


def test_the_demo_prints_the_same_from_the_cassettes_as_from_the_real_tools(tmp_path, capsys):
    demo.main()
    replayed = capsys.readouterr().out
    demo.main("extend", tmp_path)
    assert capsys.readouterr().out == replayed
    assert "Transfers in the database: 2. It fails at 'one transfer'." in replayed


@pytest.mark.parametrize("case", REQUESTS)
def test_the_cassettes_still_say_what_the_tools_say(case):
    with make_world() as world:
        drift = verify(CASSETTES / f"{case}.jsonl", make_tools(world.connection), world)
    assert (drift.passed, drift.skipped) == (True, ()), str(drift)


def test_a_refused_transfer_moves_nothing():
    stock = rows("SELECT * FROM stock")
    with make_world() as world:
        transfer, before = make_tools(world.connection)["transfer_stock"], stock(world)
        with pytest.raises(ValueError, match="only 2"):
            transfer("KETTLE", "Harbour", "Market", 3)
        with pytest.raises(LookupError, match="Airport"):
            transfer("KETTLE", "Market", "Airport", 3)
        assert (stock(world), transfers(world)) == (before, [])
