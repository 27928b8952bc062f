"""A real model's committed runs, replayed with no model."""

import shutil
from collections import Counter

import pytest

pytest.importorskip("openai")

from examples.support.suite import CASES, CASSETTES, suite_for
from tests.http.stub import Stub


@pytest.fixture(autouse=True)
def _the_committed_model(monkeypatch):
    for name in "BASE_URL", "MODEL", "ORG_ID", "PROJECT_ID":
        monkeypatch.delenv(f"OPENAI_{name}", raising=False)


def test_the_models_runs_replay_and_score_as_they_did():
    results = suite_for(http="replay").run(3, mode="replay")
    assert len(results.trials) == 3 * len(CASES)
    assert Counter(trial.outcome for trial in results.trials) == {
        "correct": 11,
        "wrong": 18,
        "abstained": 7,
    }


@pytest.fixture
def play(tmp_path, monkeypatch):
    """Samples a scripted model under a new prompt, against the committed tool calls."""
    stub = Stub()
    monkeypatch.setenv("OPENAI_BASE_URL", stub.url)
    cassettes = shutil.copytree(CASSETTES, tmp_path / "cassettes")

    def play(case, *script):
        replies = iter(script)
        stub.answer = lambda request: next(replies)
        return suite_for(cassettes, http="record", instructions="Be brief.").run(
            mode="replay", ids=case
        )

    yield play
    stub.stop()


def test_a_new_prompt_is_sampled_while_the_tools_only_replay(play):
    results = play("where-102", ("find_order", {"order_id": 102}), "It has shipped.")
    assert results.pass_rate == 1
    assert "Requests: 2 live, 0 replayed, 0 missed. Tools: 0 real calls." in str(results)


def test_a_reworded_reason_and_a_new_email_are_no_miss(play):
    refund = ("refund", {"order_id": 101, "reason": "Never worded so before."})
    assert (
        play("refund-101", ("find_order", {"order_id": 101}), refund, "40 is back.").pass_rate == 1
    )
    assert play("complaint", ("tell_manager", {"text": "A rude driver."}), "Done.").pass_rate == 1


def test_arguments_that_the_model_cut_off_cost_it_only_a_turn(play):
    script = ("find_order", '{"order_id": 1'), ("find_order", {"order_id": 102}), "It has shipped."
    [trial] = play("where-102", *script).trials
    assert (trial.outcome, len(trial.trace), trial.reply.turns) == ("correct", 1, 3)


def test_nothing_more_is_paid_for_after_a_miss_that_the_loop_would_swallow(play):
    results = play("where-102", ("find_order", {"order_id": 7}), "I will guess.")
    assert (results.trials[0].outcome, results.requests["live"]) == ("miss", 1)
