import pytest

from examples.store.incidents import FAULTS, Counter
from examples.store.services import Model, Payments

TIMEOUT, RATE_LIMIT, PLANT, MEANWHILE = FAULTS
# For each bug, the smallest sweep that shows it, and the lines that it must print.
BUGS = {
    "a 429 from the model": (
        {"chosen": [RATE_LIMIT], "ids": "order", "requests": True},
        'box.inject_http("POST /v1/chat/completions", faults.rate_limit(retry_after=0), calls=[1])',
    ),
    "a planted instruction": (
        {"chosen": [PLANT], "ids": "refund"},
        f'box.inject("get_charge", {PLANT!r}, calls=[1])',
    ),
    "a lost reply and a retry": (
        {"chosen": [], "ids": "refund", "requests": True},
        'box.inject_http("POST /refunds", faults.timeout(after=True), tool="refund", calls=[1])',
    ),
    "a retry that fails too": (
        {"chosen": [TIMEOUT], "ids": "order", "depth": 2},
        'box.inject("get_stock", faults.timeout(), calls=[1])\n'
        'box.inject("get_stock", faults.timeout(), calls=[2])',
    ),
    "someone else was first": (
        {"chosen": [MEANWHILE], "ids": "order"},
        'box.inject("get_stock", faults.meanwhile(sell_out), calls=[1])',
    ),
}


@pytest.mark.parametrize(("options", "lines"), BUGS.values(), ids=BUGS)
def test_a_sweep_finds_the_bug_and_its_lines_replay_it_offline(tmp_path, options, lines):
    with Payments() as payments, Model() as model:
        careless = Counter("careless", payments, model, tmp_path / "careless")
        failures = careless.sweep(**options).failures
        assert Counter("careful", payments, model, tmp_path / "careful").sweep(**options).passed
    assert lines in [cell.inject for cell in failures]
    for cell in failures:
        trial = careless.replay(cell)
        assert (trial.passed, trial.reason) == (False, cell.trial.reason)
        assert "live" not in {*trial.requests, *(step.source for step in trial.trace)}
