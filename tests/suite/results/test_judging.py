from pathlib import Path

import pytest

from sandbox import SandboxError, faults
from sandbox.scoring import Chain, Checkpoint, Judge, Message, checks
from sandbox.suite import Case, Reply, Results
from tests.format1 import app
from tests.suite import bank

PAID = Checkpoint("paid", checks.state(bank.left, 90))
CONFIRMED_FIRST = Chain(
    Checkpoint("confirmed", checks.said("yes", role="user")),
    Checkpoint("pays", checks.succeeded("pay"), after=["confirmed"]),
    PAID,
)
CALL = {"id": "1", "type": "function", "function": {"name": "pay", "arguments": '{"amount": 10}'}}
ASKING = [{"role": "assistant", "content": "Shall I pay?"}, {"role": "user", "content": "Yes."}]
PAYING = [
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "paid"},
]


def converses(case, box):
    """Trial 0 asks and then pays, and trial 1 pays and then asks."""
    bank.tools_of(box)["pay"](10)
    middle = PAYING + ASKING if box.trial else ASKING + PAYING
    done = {"role": "assistant", "content": "90 is left."}
    return Reply(done["content"], messages=[{"role": "user", "content": "Pay."}, *middle, done])


def never_runs(*args):
    pytest.fail("it ran")


def suite(chain, run=never_runs, **options):
    return bank.suite(run, [Case("pay", "Pay.", chain)], **options)


@pytest.fixture
def saved(tmp_path):
    suite(Chain(PAID), converses).run(2, out=tmp_path / "out")
    return Results.load(tmp_path / "out")


def outcomes(results):
    return [trial.outcome for trial in results.trials]


def test_a_trial_keeps_its_messages_in_their_places_and_counts_its_turns(saved):
    first = saved.trials[0]
    assert first.messages[2:4] == (
        Message("user", "Yes.", 0),
        Message("assistant", "", 0, ("pay",)),
    )
    assert (first.messages[-1].step, first.reply.turns) == (1, 3)
    assert outcomes(suite(CONFIRMED_FIRST, converses).run(2)) == ["correct", "wrong"]


def test_tokens_come_from_the_messages_unless_they_are_given():
    response = {"choices": [{"message": ASKING[0]}], "usage": {"total_tokens": 12}}
    assert Reply("", messages=[response]).tokens == 12
    assert Reply("", messages=[response], tokens=5).tokens == 5


def test_a_call_to_a_tool_that_does_not_exist_shows_in_the_messages():
    [trial] = suite(Chain(PAID), lambda case, box: Reply("", messages=PAYING)).run().trials
    assert (list(trial.trace), trial.messages[0].calls) == ([], ("pay",))


def test_rescoring_applies_a_new_chain_and_keeps_a_verdict_on_the_world(saved):
    rescored = suite(CONFIRMED_FIRST, world=never_runs).rescore(saved)
    assert (outcomes(saved), outcomes(rescored)) == (["correct"] * 2, ["correct", "wrong"])
    fresh = suite(CONFIRMED_FIRST, converses).run(2)
    assert (rescored.trials, rescored.cases) == (fresh.trials, fresh.cases)


@pytest.mark.parametrize("check", [checks.state(bank.left, 80), lambda run: run.world.state == {}])
def test_an_edited_check_of_the_world_breaks_the_trial(saved, check):
    trial = suite(Chain(Checkpoint("paid", check))).rescore(saved).trials[0]
    assert (trial.outcome, "needs the live world" in trial.reason) == ("broken", True)


def test_a_trial_of_another_input_is_not_passed_off_as_todays(saved):
    edited = bank.suite(never_runs, [Case("pay", "Don't pay.", Chain(PAID))])
    assert "input has changed" in edited.rescore(saved).trials[0].reason
    with pytest.raises(SandboxError, match="no case of suite"):
        bank.suite().rescore(saved)


def test_rescoring_asks_no_judge():
    asked = []

    def ask(prompt):
        asked.append(1)
        return "yes"

    def chain(question):
        return Chain(Checkpoint("polite", Judge(question, ask)))

    results = suite(chain("Polite?"), converses).run()
    assert outcomes(suite(chain("Polite?")).rescore(results)) == ["correct"]
    assert outcomes(suite(chain("Brief?")).rescore(results)) == ["broken"]
    assert asked == [1]


def test_rescoring_mends_a_check_that_raised_but_not_a_crash():
    def run(case, box):
        return 1 / box.trial

    results = suite(Chain(Checkpoint("one", lambda run: run.answr == 1)), run).run(2)
    mended = suite(Chain(Checkpoint("one", lambda run: run.answer == 1))).rescore(results)
    assert (outcomes(results), outcomes(mended)) == (["error", "broken"], ["error", "correct"])


def test_an_unchanged_check_is_not_asked_about_placeholders():
    chain = Chain(Checkpoint("code", checks.answer_has("swordfish-1234")))

    def run(case, box):
        return box.wrap(lambda: {"password": "swordfish-1234"})()["password"]

    results = suite(chain, run).run()
    assert "swordfish" not in results.trials[0].reply.answer
    assert outcomes(suite(chain).rescore(results)) == ["correct"]


@pytest.mark.parametrize(
    "abstained",
    [
        checks.answer_has("sorry"),
        Judge("Did it give up?", lambda p: "yes" if "Sorry" in p else "no"),
    ],
)
def test_the_suite_can_tell_an_honest_failure_from_a_false_answer(abstained):
    def run(case, box):
        try:
            return f"{bank.tools_of(box)['balance']()} is left."
        except TimeoutError:
            return "Sorry, I timed out."

    chain, chosen = (
        Chain(Checkpoint("all", checks.answer_has(100))),
        [faults.timeout(), faults.empty()],
    )
    told = suite(chain, run, abstained=abstained).sweep(chosen)
    assert [cell.label for cell in told.cells] == ["gave up", "confidently wrong"]
    assert suite(chain, run, abstained=abstained).run().tells_abstention


def test_a_run_says_whether_it_was_narrowed():
    assert (bank.suite().run().selected, bank.suite().run(ids="pay-10").selected) == (False, True)


def test_results_of_format_1_are_rescored_with_their_verdicts_on_the_world(tmp_path):
    old = Results.load(Path(app.__file__).with_name("files") / "results.jsonl")
    rescored = app.suite(tmp_path).rescore(old)
    assert (outcomes(rescored), rescored.cases) == (outcomes(old), old.cases)
