"""The fields that format 3 added to a line: `under`, `requests` and `verdict`."""

import pytest
from msgspec import Raw

from sandbox import CassetteError, CassetteMiss, Sandbox, verify
from sandbox._cassette import store
from sandbox._cassette.compare import compare
from sandbox._cassette.format import CassetteHeader, Line
from sandbox._redaction import Redactor

TOOLS = {"price": lambda item: 5}


def price(item="tea", result=5, **fields):
    return Line("price", Raw(f'{{"item":"{item}"}}'), result=Raw(str(result)), **fields)


def saved(path, *lines):
    store.extend(path, CassetteHeader(), lines)
    return store.read(path)


@pytest.mark.parametrize("fields", [{"under": "POST */prices:timeout()"}, {"verdict": True}])
def test_a_plain_call_neither_gets_nor_is_shown_such_a_line(cassette, fields):
    saved(cassette, price(result=0, **fields), price("rum", 0, **fields))
    with (
        pytest.raises(CassetteMiss, match="No call to price is recorded"),
        Sandbox(cassette) as box,
    ):
        box.wrap(TOOLS, writes=[])["price"]("tea")
    assert len(saved(cassette, price()).lines) == 3
    with Sandbox(cassette) as box:
        assert box.wrap(TOOLS, writes=[])["price"]("tea") == 5


def test_a_write_under_a_fault_leads_to_a_state_of_its_own():
    assert price(under="a").make_id(b"{}") != price().make_id(b"{}")


def test_a_verdict_is_no_call_to_verify(cassette):
    saved(cassette, price(), Line("check paid", Raw("{}"), result=Raw("true"), verdict=True))
    drift = verify(cassette, TOOLS, writes=[])
    assert (drift.passed, drift.checked) == (True, 1)


def test_requests_show_in_a_diff_and_make_no_two_recordings_disagree(cassette, tmp_path):
    old = saved(cassette, price(requests=Raw('[{"status":200}]')))
    assert saved(cassette, price(requests=Raw('[{"status": 200}]'))).lines == old.lines
    other = price(requests=Raw('[{"status":201}]'))
    assert saved(cassette, other).lines == old.lines
    [found] = compare(old, saved(tmp_path / "new.jsonl", other))
    assert found.lines == ["- requests[0].status: 200", "+ requests[0].status: 201"]


def test_a_secret_that_is_named_later_leaves_earlier_requests(cassette):
    journal = store.Journal(cassette, CassetteHeader(), redactor := Redactor(), None)
    journal.add(0, price(requests=Raw('[{"text":"correct-horse-9"}]')), None)
    redactor.tree({"password": "correct-horse-9"})
    assert bytes(journal.finish()[0].requests) == b'[{"text":"~redacted.password~"}]'
    journal.close(saved=True)


def test_requests_must_be_a_list(cassette):
    with pytest.raises(CassetteError, match='line 2: "requests" must be a list'):
        saved(cassette, price(requests=Raw("{}")))
