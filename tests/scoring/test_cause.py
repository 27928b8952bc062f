"""Where a failed run went wrong."""

import pytest

from sandbox import Step
from sandbox.scoring import Chain, Checkpoint, Judge, Verdict, checks

FIND = Step("find", {"id": 1}, {"total": 30})
PAY = Step("pay", {"amount": 30}, "paid", write=True)
WRONG_PAY = Step("pay", {"amount": 3}, "paid", write=True)
EMPTY = Step("find", {"id": 1}, [], status="empty")
FAILED = Step("find", {"id": 1}, error=TimeoutError(), status="error")
ASIDE = Step("weather", error=TimeoutError(), status="error")


@pytest.mark.parametrize("wants", [checks.succeeded, checks.called, checks.exactly_once])
@pytest.mark.parametrize(
    ("steps", "answer", "cause"),
    [
        ([FIND, PAY], "30", None),
        ([FIND], "30", "planning"),
        ([PAY, FIND], "30", "planning"),
        ([FIND, PAY, Step("delete")], "30", "planning"),
        ([WRONG_PAY], "3", "planning"),
        ([FIND, WRONG_PAY], "3", "arguments"),
        ([Step("find", {"id": 2}, [], status="empty"), PAY], "?", "arguments"),
        ([EMPTY, WRONG_PAY], "?", "arguments"),
        ([EMPTY, PAY], "?", "retrieval"),
        ([FAILED, PAY], "?", "retrieval"),
        ([FAILED, FIND, PAY], "?", "answer"),
        ([FIND, ASIDE, PAY], "?", "answer"),
        ([FIND, Step("pay", {"amount": 30}, status="empty", write=True)], "?", "answer"),
        ([FIND, PAY], "30, sorry", "answer"),
    ],
)
def test_the_cause_is_the_first_that_applies(wants, steps, answer, cause):
    chain = Chain(
        Checkpoint("answer", checks.answer_has(30)),
        Checkpoint("found", wants("find", {"id": 1})),
        Checkpoint("paid", wants("pay", where=lambda args: args["amount"] == 30), after="found"),
        Checkpoint("only reports", checks.called("thank"), weight=0),
        rules=[checks.never("delete"), checks.answer_lacks("sorry")],
    )
    assert chain.score(steps, answer).cause == cause


STATE = checks.state(lambda world: world, "right")


@pytest.mark.parametrize(
    ("wanted", "steps", "cause"),
    [
        ([checks.called("pay", {"amount": n}) for n in (30, 3)], [PAY], "planning"),
        ([checks.called("pay"), checks.called("pay", {"amount": 3})], [PAY], "arguments"),
        ([checks.exactly_once("pay")], [PAY, PAY], "planning"),
        ([checks.before("find", "pay")], [PAY, FIND], "planning"),
        ([STATE], [FIND], "planning"),
        ([STATE], [PAY, PAY], "planning"),
        ([STATE], [WRONG_PAY], "arguments"),
        ([STATE], [FAILED], "retrieval"),
        ([checks.answer_has(30)], [EMPTY], "retrieval"),
        ([Judge("Polite?", lambda prompt: "No.")], [FIND], "answer"),
        ([lambda run: False], [FIND], "answer"),
        ([lambda run: Verdict(False, "too little", 0)], [WRONG_PAY], "arguments"),
    ],
)
def test_every_kind_of_check_gives_a_cause(wanted, steps, cause):
    chain = Chain(*(Checkpoint(str(n), check) for n, check in enumerate(wanted)))
    assert chain.score(steps, "?", world="wrong").cause == cause
