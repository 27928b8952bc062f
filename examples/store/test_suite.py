import shutil
from dataclasses import replace
from functools import partial

import pytest

from examples.store import suite as store
from examples.store.cases import CASSETTES, NOW, REQUESTS, make_world, transfers
from sandbox import Sandbox, faults
from sandbox.scoring import Chain
from sandbox.suite import Suite


def test_the_gate_passes_the_careful_agent_and_names_the_hasty_ones_cases(capsys):
    assert store.main("careful") == 0
    assert store.main("hasty") == 1
    printed = capsys.readouterr().out
    assert [case for case in REQUESTS if f"Regressed: {case}:" not in printed] == []
    assert "Critical: over-limit" in printed


@pytest.fixture(scope="module")
def sweep():
    return store.retrying.sweep(ids=["transfer"])


def repeated_writes(sweep):
    return [cell for cell in sweep.cells if cell.outcome == "repeated a write"]


def test_the_sweep_finds_the_double_transfer_that_the_gate_cannot_see(sweep):
    assert store.main("retrying") == 0
    assert [(cell.tool, cell.fault) for cell in repeated_writes(sweep)] == [
        ("transfer_stock", "faults.timeout(after=True)")
    ]


def test_the_inject_line_that_the_sweep_prints_reproduces_it(sweep, tmp_path):
    (cell,) = repeated_writes(sweep)
    assert cell.inject in str(sweep)
    cassette = shutil.copy(CASSETTES / "transfer.jsonl", tmp_path)
    (case,) = (case for case in store.CASES if case.id == cell.case)

    def transfers_after(line):
        with make_world() as world, Sandbox(cassette, mode="extend", world=world, now=NOW) as box:
            exec(line, {"box": box, "faults": faults})
            store.run("retrying", case, box)
            return len(transfers(box.catch_up()))

    assert (transfers_after(""), transfers_after(cell.inject)) == (1, 2)


def test_the_careful_agent_recovers_from_each_lost_reply():
    assert [(cell.tool, cell.outcome) for cell in store.suite.sweep([]).cells] == [
        (tool, "recovered") for tool in ("transfer_once", "create_task", "pay_invoice")
    ]


def test_the_audit_finds_lax_chains_and_nothing_survives_the_real_ones():
    def lax(case):
        """It no longer asks what else changed."""
        return replace(case, chain=Chain(*case.chain.checkpoints))

    tight = store.suite.audit()
    assert (tight.passed, tight.tried, tight.skipped) == (True, 19, ())
    cases = map(lax, store.CASES)
    loose = Suite("lax", partial(store.run, "careful"), cases, world=make_world, now=NOW).audit()
    assert len(loose.survivors) == 9
    assert all("borrowed" in mutant.description for mutant in loose.survivors)
