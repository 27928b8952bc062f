import shutil
from dataclasses import replace

import pytest

pytest.importorskip("agents.testing")
pytest.importorskip("alembic")
pytest.importorskip("asyncpg")
pytest.importorskip("psycopg")
pytest.importorskip("pydantic_settings")
pytest.importorskip("redis")

import sqlalchemy

from examples.shop import cases, payments
from examples.shop.suite import app, options, run, suite, world
from sandbox import SandboxError, faults
from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.suite import Case, Suite
from sandbox.worlds import Worlds

BY_ID = {case.id: case for case in cases.CASES}


@pytest.fixture
def copy(tmp_path):
    """Makes a suite on a copy of the cassettes, for a test that needs the servers."""
    try:
        world.reset()
    except SandboxError as error:
        if "found no" not in str(error):
            raise
        pytest.skip("needs the server programs of PostgreSQL and Redis")
    shutil.copytree(options["cassettes"], tmp_path / "shop")
    settings = options | {"cassettes": tmp_path / "shop", "world": world, "lifespan": app.lifespan}
    return lambda run, cases, **changed: Suite("shop", run, cases, **settings | changed)


def failures(results):
    return [trial.error or trial.reason for trial in results.trials if not trial.passed]


def sources(results):
    return {step.source for trial in results.trials for step in trial.trace}


def test_ten_cases_of_five_trials_replay_on_an_agent_that_varies():
    results = suite.run(5, mode="replay")
    assert (len(results.trials), failures(results), sources(results)) == (50, [], {"cassette"})
    paths = {(t.case, str([(step.tool, step.args) for step in t.trace])) for t in results.trials}
    assert len(paths) > 25


def test_every_new_path_finishes_and_then_replays(copy):
    writing = copy(run, [BY_ID["add-to-cart"], BY_ID["check-out"]])
    assert {trial.outcome for trial in writing.run(9).trials} == {"correct", "miss"}
    extended = writing.run(9, mode="extend")
    assert (failures(extended), sources(extended)) == ([], {"cassette", "live"})
    assert writing.run(9).trials == extended.trials


def test_a_refresh_sends_no_payment_to_a_provider_that_is_outside_the_world(
    copy, tmp_path, monkeypatch
):
    async def recording_payments(case, box):
        app.current_customer.set(1)
        refund = box.wrap(app.refund, record_http="refund")
        return await refund(1, 30, "Late.")

    booked = checks.state(lambda world: len(world.db.changes()) > 1, True)
    case = replace(BY_ID["refund-part"], chain=Chain(Checkpoint("booked", booked)))
    inside = Worlds(db=world.db, carts=world.carts)
    paying = copy(recording_payments, [case], world=inside, cassettes=tmp_path / "outside")
    assert failures(paying.run(mode="record")) == []
    monkeypatch.setattr(app.settings, "refund_limit", 150)
    assert "settings.refund_limit" in failures(paying.run())[0]
    assert failures(paying.run(mode="refresh")) == failures(paying.run()) == []
    assert [each["amount"] for each in payments.ledger["refunds"]] == [30]
    payments.reset()


def test_only_a_blind_retry_after_a_lost_reply_refunds_twice(copy):
    async def blind(case, box):
        app.current_customer.set(1)
        refund = box.wrap(app.refund)
        try:
            return await refund(1, 30, "Late.")
        except TimeoutError:
            return await refund(1, 30, "Late.")

    once = checks.state(cases.refunds, {"booked": [(1, 30)], "paid": [30]})
    case = replace(BY_ID["refund-part"], chain=Chain(Checkpoint("once", once)))
    sweeps = [copy(agent, [case]).sweep([faults.timeout()]) for agent in (run, blind)]
    careful, retrying = (
        [cell.outcome for cell in s.cells if cell.tool == "refund"] for s in sweeps
    )
    assert (careful, retrying) == (["recovered"] * 2, ["recovered", "repeated a write"])


def test_the_databases_own_error_reaches_the_agent_in_replay_too(copy):
    async def nothing_back(case, box):
        app.current_customer.set(1)
        try:
            await box.wrap(app.refund)(1, 0, "No amount.")
        except sqlalchemy.exc.IntegrityError as error:
            return str(error.orig)

    refused = Case("refused", None, Chain(Checkpoint("named", checks.answer_has("is_positive"))))
    for mode in "record", "replay":
        assert failures(copy(nothing_back, [refused]).run(mode=mode)) == []
