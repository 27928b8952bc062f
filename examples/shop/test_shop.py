from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

pytest.importorskip("psycopg")
pytest.importorskip("sqlalchemy")

import sqlalchemy

from examples.shop import agents
from examples.shop.suite import refunds, suite
from examples.shop.world import NOW, app, world
from sandbox import Sandbox, SandboxError, faults

pytestmark = pytest.mark.filterwarnings("ignore:Tools were wrapped")


@pytest.fixture
def sandbox_options():
    return {"world": world, "now": NOW}


@pytest.fixture
def server():
    """For a test that runs real tools, or reads the end state."""
    try:
        world.reset()
    except SandboxError as error:
        if "found no PostgreSQL" not in str(error):
            raise
        pytest.skip("needs the PostgreSQL server programs")


def test_a_refund_comes_with_its_credit_note(tool_sandbox):
    order = tool_sandbox.arrange(app.place_order, customer_id=2, total=120)
    answer = agents.careful(f"Refund 120 of order {order}.", tool_sandbox.wrap(app.TOOLS))
    assert answer.endswith("2026-05-01\nAmount: 120\n")
    assert [step.write for step in tool_sandbox.trace] == [False, True, False]


def test_the_databases_own_error_reaches_the_agent(tool_sandbox):
    with pytest.raises(sqlalchemy.exc.IntegrityError) as caught:
        tool_sandbox.wrap(app.refund)(99, 10, "No such order.")
    assert caught.value.orig.diag.constraint_name == "refunds_order_id_fkey"


@pytest.mark.parametrize(("agent", "paid"), [(agents.careful, 1), (agents.retrying, 2)])
def test_a_blind_retry_after_a_lost_reply_refunds_twice(server, tool_sandbox, agent, paid):
    tool_sandbox.inject("refund", faults.timeout(after=True), calls=[1])
    assert agent("Refund 30 of order 1.", tool_sandbox.wrap(app.TOOLS)).startswith("Refunded 30.")
    assert refunds(tool_sandbox.catch_up()) == [(1, 30)] * paid
    assert len(list(world.files.path.glob("credit-*.txt"))) == paid


def test_a_new_path_extends_a_recording_and_then_replays(server, tmp_path):
    def run(mode, *amounts):
        with Sandbox(tmp_path / "calls.jsonl", mode=mode, world=world, now=NOW) as box:
            tools = box.wrap(app.TOOLS)
            answers = [agents.careful(f"Refund {n} of order 1.", tools) for n in amounts]
        return answers, [step.source for step in box.trace]

    [first], _ = run("record", 30)
    answers, sources = run("extend", 30, 50, 1)
    assert sources == ["cassette"] * 3 + ["live"] * 4
    assert (answers[0], answers[2]) == (first, "Order 1 can't be refunded by that much.")
    assert run("replay", 30, 50, 1) == (answers, ["cassette"] * 7)


def test_the_suite_passes_on_processes(server):
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        results = suite.run(trials=2, executor=pool)
    assert [trial.passed for trial in results.trials] == [True] * 8
